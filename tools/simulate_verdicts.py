"""Measures the verdict on a random population of synthetic logs whose truth is known.

Usage: python -m tools.simulate_verdicts [--logs 600] [--seed 0] [--method changepoint]
"""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from binned_metrics import calculate_binned_metrics

FIRST_MONDAY = pd.Timestamp("2020-01-06")
# The sizes of a degradation, in units of the logit of a recall or of twice the logarithm of an error.
SIZES = {"none": 0.0, "small": 0.3, "medium": 0.6, "large": 1.2}
CONDITIONS = ("season", "wander", "outages", "repeats", "growth", "segments")


class Scenario(NamedTuple):
    """One log. Each of conditions is drawn independently."""

    task: str
    week_count: int
    weekly_row_count: int
    conditions: frozenset[str]
    size: str
    onset: int
    ramp_length: int


def draw_scenario(random: np.random.Generator) -> Scenario:
    """Return a scenario drawn with random. Half are sound. A degradation has been complete for at least 6 weeks."""
    week_count = int(np.exp(random.uniform(np.log(20), np.log(260))))
    onset = int(random.integers(6, week_count - 7))
    return Scenario(
        task=str(random.choice(["binary", "probability", "multiclass", "regression"])),
        week_count=week_count,
        weekly_row_count=int(np.exp(random.uniform(np.log(100), np.log(1500)))),
        conditions=frozenset(name for name in CONDITIONS if random.random() < 0.25),
        size=str(random.choice(list(SIZES), p=[1 / 2, 1 / 6, 1 / 6, 1 / 6])),
        onset=onset,
        ramp_length=int(random.integers(1, week_count - onset - 5)) if random.random() < 0.25 else 1,
    )


def draw_harm(scenario: Scenario, random: np.random.Generator) -> np.ndarray:
    """Return how much worse than its baseline the model of scenario is in each week."""
    weeks = np.arange(scenario.week_count)
    harm = SIZES[scenario.size] * np.clip((weeks - scenario.onset + 1) / scenario.ramp_length, 0, 1)
    if "season" in scenario.conditions:
        # A bump of random width, which no few harmonics describe exactly.
        bump = np.exp(random.uniform(0.5, 3) * np.cos(2 * np.pi * (weeks / 52.18 + random.random())))
        harm += random.uniform(0.2, 1) * (bump - bump.min()) / bump.max()
    if "wander" in scenario.conditions:
        window = int(random.integers(1, 9))
        steps = random.standard_t(5, len(weeks) + window - 1)
        harm += random.uniform(0.03, 0.15) * np.convolve(steps, np.ones(window), "valid") / np.sqrt(window)
    if "outages" in scenario.conditions:
        for start in random.integers(2, len(weeks) - 8, 1 + len(weeks) // 40):
            harm[start : start + random.integers(1, 3)] += 3
    return harm


def generate_log(scenario: Scenario, random: np.random.Generator) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the rows of scenario, drawn with random, and the parameters of its job."""
    volume = scenario.weekly_row_count * random.lognormal(0, 0.15, scenario.week_count)
    volume *= np.geomspace(0.5, 2, scenario.week_count) if "growth" in scenario.conditions else 1
    week = np.repeat(np.arange(scenario.week_count), volume.astype(int))
    harm, row_count = draw_harm(scenario, random)[week], len(week)
    rows = pd.DataFrame({"Date": FIRST_MONDAY + pd.to_timedelta(7 * week + random.integers(0, 7, row_count), unit="D")})
    parameters: dict[str, Any] = {"TASK": scenario.task.replace("probability", "binary")}
    if scenario.task == "regression":
        rows["score"] = random.lognormal(4, 0.5, row_count)
        rows["label"] = rows.score + random.laplace(0, 6, row_count) * np.exp(harm / 2)
    elif scenario.task == "multiclass":
        rows["label"] = random.choice(4, row_count, p=[0.4, 0.3, 0.2, 0.1])
        is_wrong = random.logistic(harm - 1.2) > 0
        rows["score"] = (rows.label + is_wrong * random.integers(1, 4, row_count)) % 4
    else:
        rows["label"] = random.random(row_count) < 0.3
        probability = 1 / (1 + np.exp(-random.logistic(np.where(rows.label, 1.4 - harm, -2))))
        rows["score"] = probability if scenario.task == "probability" else probability > 0.5
        parameters.update({"THRESHOLD": 0.5} if scenario.task == "probability" else {})
    if "repeats" in scenario.conditions:
        rows = rows.loc[rows.index.repeat(random.geometric(0.4, row_count))]
    if "segments" in scenario.conditions:
        rows["region"] = random.integers(0, 6, len(rows))
        parameters["SEGMENT_COLUMNS"] = ["region"]
    return rows, parameters


def run_scenario(seed: tuple[int, int], method: str) -> dict[str, Any]:
    """Return the truth and the verdict of the log drawn from seed, under the ALERT_METHOD method."""
    random = np.random.default_rng(seed)
    scenario = draw_scenario(random)
    rows, parameters = generate_log(scenario, random)
    result = calculate_binned_metrics(rows, {**parameters, "ALERT_METHOD": method})
    detected = [alert["detected"] for alert in result.alerts if alert["kind"] == "performance" and not alert["until"]]
    first_week = (pd.Timestamp(min(detected)) - FIRST_MONDAY).days // 7 if detected else np.nan
    return {
        **{name: name in scenario.conditions for name in CONDITIONS},
        "plain": not scenario.conditions,
        "season within a year": "season" in scenario.conditions and scenario.week_count < 60,
        "size": scenario.size,
        "status": result.status,
        "delay": first_week - scenario.onset + 1 if scenario.ramp_length == 1 else np.nan,
        "years": scenario.week_count / 52.18,
        "has_alert": bool(result.alerts),
    }


def main() -> None:
    """Print the rate of each status by the size of the degradation, and among sound logs by their condition."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--method", default="changepoint")
    arguments = parser.parse_args()
    runs = pd.DataFrame([run_scenario((arguments.seed, index), arguments.method) for index in range(arguments.logs)])

    def tabulate(selected: pd.DataFrame) -> dict[str, float]:
        statuses = {name: 100 * (selected.status == name).mean() for name in ("degraded", "unknown", "warning", "ok")}
        return {"logs": len(selected), **statuses, "median delay": selected.delay.median()}

    print(pd.DataFrame({size: tabulate(runs[runs["size"] == size]) for size in SIZES}).T.round(1).to_string())
    sound = runs[runs["size"] == "none"]
    by_condition = {name: tabulate(sound[sound[name]]) for name in ("plain", *CONDITIONS, "season within a year")}
    print(pd.DataFrame(by_condition).T.drop(columns="median delay").round(1).to_string())
    steady = sound[~sound.outages & ~sound.season]
    print(f"Sound logs without outages or a season: {steady.has_alert.sum()} alerted in {steady.years.sum():.0f} years")


if __name__ == "__main__":
    main()
