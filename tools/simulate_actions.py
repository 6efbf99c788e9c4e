"""Measures how often recommended_action is right, on a random population of tasks, causes, sizes and mixtures.

python -m tools.simulate_actions --runs 400 --seed 0 [--details]
"""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import pandas as pd

from binned_metrics import calculate_binned_metrics

# For each cause: the right action, and the tasks that it can occur in.
BINARY, ALL_TASKS = ("probability", "score"), ("probability", "score", "multiclass", "regression", "distribution")
CAUSES = {
    "missing_input": ("fix_data", ALL_TASKS),
    "constant_input": ("fix_data", ALL_TASKS),
    "threshold": ("review_threshold", ("probability",)),
    "harder_rows": ("review_population", (*BINARY, "multiclass", "regression")),
    "outcome_offset": ("recalibrate", ALL_TASKS),
    "output_offset": ("recalibrate", ALL_TASKS),
    "output_scale": ("recalibrate", (*BINARY, "regression")),
    "concept": ("retrain", ALL_TASKS),
    "output_noise": ("retrain", ALL_TASKS),
}
METRIC_CHOICES = {
    "probability": (
        ["SEN", "SP", "AUC"],
        ["SEN", "SP", "AUC", "BRIER"],
        ["F1", "ACC"],
        ["AUC", "LOG_LOSS", "CAL_SLOPE"],
    ),
    "score": (["SEN", "SP", "AUC"], ["GINI", "PPV", "SEN"]),
    "multiclass": (["ACC", "F1"], ["ACC", "LOG_LOSS"]),
    "regression": (["RMSE", "MAE"], ["MAE"], ["R2", "BIAS"]),
    "distribution": (["EMD", "RPS"],),
}
CLASSES = ["a", "b", "c"]


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the probabilities of logits, which has a column for each class."""
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def generate_job(task: str, causes: list[str], rng: np.random.Generator) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return two years of rows for task, in which causes start together in the second year, and their parameters."""
    row_count = int(np.exp(rng.uniform(np.log(10_000), np.log(100_000))))
    days, site = rng.integers(0, 728, row_count), rng.choice(["A", "B", "C"], row_count)
    is_local = rng.random() < 0.15 and "constant_input" not in causes
    is_affected = (days >= rng.integers(400, 640)) & ((site == "A") | (not is_local))
    # Each size is 0 in the rows that its cause does not affect.
    size = {cause: is_affected * (cause in causes) * rng.uniform(0.4, 1) for cause in CAUSES}
    sign = rng.choice([-1, 1])

    x1, x2, unobserved, noise = rng.standard_normal((4, row_count))
    if task == "regression":
        x2 = x2 + 3 * size["harder_rows"]
    else:
        x1, x2 = (1 - 0.7 * size["harder_rows"]) * np.array([x1, x2])
    strength, retained = rng.uniform(1, 2), 1 - 0.8 * size["concept"]
    truth = strength * (retained * x1 + np.sqrt(1 - retained**2) * unobserved + 0.6 * x2)
    truth = truth + 1.2 * sign * size["outcome_offset"]
    x1 = np.where(size["missing_input"] + size["constant_input"] > 0, 0, x1)
    output = strength * (x1 + 0.6 * x2 + 1.2 * size["output_noise"] * noise)
    output = output * 2.0 ** (sign * size["output_scale"]) + 1.2 * sign * size["output_offset"]
    if rng.random() < 0.3:  # miscalibrated from the start
        output = rng.uniform(0.7, 1.4) * output + rng.uniform(-0.7, 0.7)

    rows = pd.DataFrame({"Date": pd.Timestamp("2021-01-04") + pd.to_timedelta(days, unit="D"), "site": site})
    rows["x1"], rows["weight"] = np.where(size["missing_input"] > 0, np.nan, x1), rng.lognormal(0, 0.5, row_count)
    # A moved threshold is a degradation only for a job that monitors both kinds of error.
    choices = METRIC_CHOICES[task][: 2 if "threshold" in causes else None]
    parameters: dict[str, Any] = {
        "METRICS_TO_CALC": choices[rng.integers(len(choices))],
        "BINS_TO_CALC": ["MS"],
        "NUMERIC_AGGS_TO_CALC": {},
        "DRIFT_COLUMNS": ["x1"],
        "SEGMENT_COLUMNS": ["site"] if is_local else [],
        **({"WEIGHT_COLUMN_NAME": "weight"} if rng.random() < 0.2 else {}),
    }
    if task in BINARY:
        intercept = rng.uniform(-3.5, 0)
        rows["label"] = rng.logistic(size=row_count) < intercept + truth
        cutoff = rng.uniform(0, 1)
        if task == "score":
            rows["score"] = (600 - 40 * output).round()
            parameters.update(SCORE_DIRECTION="lower", THRESHOLD=round(600 - 40 * cutoff))
        else:
            rows["probability"] = 1 / (1 + np.exp(-intercept - output))
            rows["score"] = output >= cutoff + sign * size["threshold"]
            parameters["PROBABILITY_COLUMN_NAME"] = "probability"
    elif task == "regression":
        # Errors are of one size, or grow with the expected outcome, or grow with one input.
        driver = [truth, x2][rng.integers(2)] if "harder_rows" in causes or rng.random() < 0.5 else 0
        errors = rng.standard_t(rng.choice([4, 30]), row_count) * np.maximum(1 + 0.2 * driver, 0.1)
        rows["label"], rows["score"] = 100 + 10 * (truth + errors), 100 + 10 * output
        parameters["TASK"] = "regression"
    else:
        actual, predicted = (compute_softmax(np.outer(logit, [-1, 0, 1])) for logit in (truth, output))
        columns = {name: f"p_{name}" for name in CLASSES}
        rows[list(columns.values())] = predicted
        if task == "multiclass":
            rows["label"] = np.take(CLASSES, (np.log(actual) + rng.gumbel(size=actual.shape)).argmax(axis=1))
            rows["score"] = np.take(CLASSES, predicted.argmax(axis=1))
            parameters.update(TASK="multiclass", PROBABILITY_COLUMN_NAME=columns)
        else:
            draws = rng.gamma(10 * actual) + 1e-12
            rows[CLASSES] = draws / draws.sum(axis=1, keepdims=True)
            parameters.update(TASK="distribution", LABEL_COLUMN_NAME=CLASSES, SCORE_COLUMN_NAME=list(columns.values()))
    return rows, parameters


def run_trial(seed: int) -> dict[str, Any]:
    """Return the causes of the random job with this seed, and what the monitor made of it."""
    rng = np.random.default_rng(seed)
    first = str(rng.choice(list(CAUSES)))
    task = str(rng.choice(CAUSES[first][1]))
    others = [cause for cause, (_, tasks) in CAUSES.items() if task in tasks and cause != first]
    causes = [first, str(rng.choice(others))] if rng.random() < 0.25 else [first]
    result = calculate_binned_metrics(*generate_job(task, causes, rng)).to_modelop()
    return {
        "seed": seed,
        "task": task,
        "cause": causes[0] if len(causes) == 1 else "two causes",
        "causes": causes,
        "is_degraded": result["status"] == "degraded",
        "action": result["recommended_action"],
        "is_right": result["recommended_action"] in [CAUSES[cause][0] for cause in causes],
        "summary": result["summary"],
    }


def main() -> None:
    """Print the rate of right actions among the degraded runs, by cause and by task."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first run")
    parser.add_argument("--details", action="store_true", help="print the summary of each wrong run")
    arguments = parser.parse_args()
    trials = pd.DataFrame([run_trial(arguments.seed + index) for index in range(arguments.runs)])
    degraded = trials[trials.is_degraded]
    for trial in degraded[~degraded.is_right].itertuples() if arguments.details else ():
        print(f"{trial.seed} {trial.task} {trial.causes} -> {trial.action}: {trial.summary}")
    single = degraded[degraded.cause != "two causes"]
    for table in (degraded.groupby("cause"), single.groupby("task")):
        print(table.is_right.agg(degraded="size", right="mean").round(3), end="\n\n")
    print(f"Degraded: {len(degraded)} of {len(trials)}.")
    print(f"Right for a single cause: {single.is_right.mean():.1%} of {len(single)}.")
    print(f"Longest summary: {max(len(summary.split()) for summary in degraded.summary)} words.")


if __name__ == "__main__":
    main()
