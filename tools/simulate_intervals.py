"""Measures the coverage of the 95% intervals, and prints a Markdown table for docs/validation.md.

python -m tools.simulate_intervals [--jobs 5] [--only WORDS]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from binned_metrics import calculate_binned_metrics
from binned_monitor.core.arrays import Array

BIN_SIZES = (20, 50, 200, 1000)
POPULATION_SIZE = 500_000
# An interval borrows from the other bins of its series, so each segment of a job is a series of twelve bins.
SEGMENT_COUNT, BIN_COUNT = 40, 12
# Each paired comparison needs a job of its own.
COMPARISON_COUNT = 40


class Scenario(NamedTuple):
    name: str
    draw: Callable[[np.random.Generator, int], dict[str, Array]]  # returns that many rows
    metrics: str
    parameters: dict[str, Any]
    is_paired: bool = False


def draw_risks(random: np.random.Generator, count: int, slope: float = 1, intercept: float = 0) -> dict[str, Array]:
    """Return count rows of a risk model whose true logit is intercept + slope * its logit."""
    logit = random.normal(-1.8, 1.2, count)
    logits = [logit, logit + random.normal(0.1, 0.6, count), intercept + slope * logit]
    probability, challenger, risk = 1 / (1 + np.exp(-np.array(logits)))
    return {"label": random.uniform(size=count) < risk, "probability": probability, "challenger": challenger}


def draw_sampled_risks(random: np.random.Generator, count: int) -> dict[str, Array]:
    """Return count weighted rows of a log that keeps every true row and one false row in ten."""
    rows = draw_risks(random, 8 * count + 200, intercept=-1.5)
    kept = np.flatnonzero(rows["label"] | (random.uniform(size=len(rows["label"])) < 0.1))[:count]
    return {**{name: values[kept] for name, values in rows.items()}, "weight": np.where(rows["label"][kept], 1, 10)}


def draw_exposures(random: np.random.Generator, count: int) -> dict[str, Array]:
    """Return count rows with lognormal weights that are larger where the risk is low."""
    rows = draw_risks(random, count)
    return {**rows, "weight": random.lognormal(0, 0.7, count) * (1.2 - rows["probability"])}


def draw_classes(random: np.random.Generator, count: int) -> dict[str, Array]:
    """Return count rows of a calibrated model of four classes."""
    probabilities = random.dirichlet([0.8, 0.6, 0.4, 0.3], count)
    label = (probabilities.cumsum(axis=1)[:, :-1] < random.uniform(size=(count, 1))).sum(axis=1)
    return {"label": label, "score": probabilities.argmax(axis=1), **_split_columns("p", probabilities)}


def draw_amounts(random: np.random.Generator, count: int) -> dict[str, Array]:
    """Return count rows of a regression with t(5) errors, and two skewed inputs."""
    score = random.normal(100, 8, count)
    inputs = {"lognormal": random.lognormal(size=count), "rare_flag": 1.0 * (random.uniform(size=count) < 0.05)}
    label, challenger = score + 4 * random.standard_t(5, count), score + random.normal(1, 2, count)
    return {"label": label, "score": score, "challenger": challenger, **inputs}


def draw_demand(random: np.random.Generator, count: int) -> dict[str, Array]:
    """Return count long-tailed counts, about a quarter of them 0, and two forecasts of their mean."""
    mean = random.lognormal(0.7, 1, count)
    score, challenger = mean * random.lognormal(0, [[0.3], [0.2]], (2, count))
    return {"label": random.poisson(mean), "score": score, "challenger": challenger}


def draw_distributions(random: np.random.Generator, count: int) -> dict[str, Array]:
    """Return count outcomes and predictions that are proportions over four bands."""
    means = random.dirichlet([2, 3, 3, 2], count)
    outcomes, predictions = (random.gamma(1 + concentration * means) for concentration in (40, 60))
    outcomes, predictions = (values / values.sum(axis=1, keepdims=True) for values in (outcomes, predictions))
    return {**_split_columns("y", outcomes), **_split_columns("p", predictions)}


def _split_columns(prefix: str, values: Array) -> dict[str, Array]:
    return {f"{prefix}{index}": column for index, column in enumerate(values.T)}


RISK_METRICS = "SEN,PPV,F1,MCC,LRP,FLAG_RATE,AUC,AUC_PR,KS,OE,CAL_SLOPE,BRIER,LOG_LOSS"
RISK = {"PROBABILITY_COLUMN_NAME": "probability", "THRESHOLD": 0.2}
WEIGHTED = {**RISK, "WEIGHT_COLUMN_NAME": "weight"}
MULTICLASS = {"TASK": "multiclass", "PROBABILITY_COLUMN_NAME": {str(index): f"p{index}" for index in range(4)}}
REGRESSION = {"TASK": "regression"}
DISTRIBUTION = {"TASK": "distribution", "LABEL_COLUMN_NAME": "y0,y1,y2,y3", "SCORE_COLUMN_NAME": "p0,p1,p2,p3"}
SCENARIOS = (
    Scenario("Calibrated risks", draw_risks, RISK_METRICS, RISK),
    Scenario("Overconfident risks", partial(draw_risks, slope=0.5, intercept=-1), RISK_METRICS, RISK),
    Scenario("One negative in ten kept", draw_sampled_risks, RISK_METRICS, WEIGHTED),
    Scenario("Weighted by exposure", draw_exposures, RISK_METRICS, WEIGHTED),
    Scenario("Four classes", draw_classes, "ACC,SEN,PPV,F1,MCC,KAPPA,AUC,AUC_PR,KS,BRIER,LOG_LOSS", MULTICLASS),
    Scenario("Regression, t(5) errors", draw_amounts, "RMSE,MAE,R2,BIAS,MAPE,WAPE,SMAPE", REGRESSION),
    Scenario("Demand", draw_demand, "WAPE,SMAPE", REGRESSION),
    Scenario("Distribution", draw_distributions, "EMD,RPS,KL,RMSE,MAE,R2", DISTRIBUTION),
    Scenario("Means", draw_amounts, "", {"NUMERIC_AGGS_TO_CALC": {"lognormal": "mean", "rare_flag": "mean"}}),
    Scenario("Paired, risks", draw_risks, RISK_METRICS, RISK, is_paired=True),
    Scenario("Paired, one negative in ten kept", draw_sampled_risks, RISK_METRICS, WEIGHTED, is_paired=True),
    Scenario("Paired, regression", draw_amounts, "RMSE,MAE,R2,BIAS,WAPE,SMAPE", REGRESSION, is_paired=True),
    Scenario("Paired, demand", draw_demand, "WAPE,SMAPE", REGRESSION, is_paired=True),
)


def _run_job(scenario: Scenario, random: np.random.Generator, bin_size: int, is_binned: bool = False) -> pd.DataFrame:
    """Return the series, value, low and high of one sample, or of a sample in each bin of each segment."""
    index = np.repeat(np.arange(SEGMENT_COUNT * BIN_COUNT if is_binned else 1), bin_size)
    days = np.datetime64("2024-01-01", "ns") + (index % BIN_COUNT).astype("m8[D]")
    rows = pd.DataFrame({"Date": days, "segment": index // BIN_COUNT, **scenario.draw(random, len(index))})
    parameters = {
        "METRICS_TO_CALC": scenario.metrics,
        "BINS_TO_CALC": ["D"],
        "ALERT_METHOD": "none",
        "MIN_SEGMENT_ROWS": 0,
        "SEGMENT_COLUMNS": ["segment"] if is_binned else [],
        "CHALLENGER_COLUMN_NAME": "challenger" if scenario.is_paired else None,
    }
    result = calculate_binned_metrics(rows, {**parameters, **scenario.parameters})
    if scenario.is_paired:
        return result.tables["comparison"].assign(value=lambda table: table.difference)
    return result.table[result.table.segment != "all"] if is_binned else result.tables["measures"]


def estimate_true_values(
    scenario: Scenario, random: np.random.Generator, row_count: int = POPULATION_SIZE
) -> pd.Series:
    """Return the value of each series of scenario on row_count rows."""
    return _run_job(scenario, random, row_count).set_index("series").value


def measure_coverage(
    scenario: Scenario, true_values: pd.Series, random: np.random.Generator, bin_size: int, job_count: int
) -> pd.Series:
    """Return the proportion of each series' intervals over bin_size rows that hold true_values, in job_count jobs."""
    run_count = job_count * (COMPARISON_COUNT if scenario.is_paired else 1)
    samples = pd.concat([_run_job(scenario, random, bin_size, not scenario.is_paired) for _ in range(run_count)])
    names, low, high = samples.series.to_numpy(str), samples.low.to_numpy(float), samples.high.to_numpy(float)
    expected = true_values.reindex(names).to_numpy(float)
    # An interval with one missing end is unbounded on that side.
    is_covered, is_defined = ~(low > expected) & ~(high < expected), ~(np.isnan(low) & np.isnan(high))
    return pd.Series(is_covered[is_defined]).groupby(names[is_defined]).mean()[true_values.index]


def main() -> None:
    """Print, for each scenario and bin size, the mean coverage and the series with the lowest."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=5, help="each gives 480 bins or 40 comparisons")
    parser.add_argument("--only", default="", help="the scenarios with these words in their name")
    options = parser.parse_args()
    print("| Rows in a bin |", " | ".join(f"{size:,}" for size in BIN_SIZES), "|\n|---|" + "---|" * len(BIN_SIZES))
    for scenario in (scenario for scenario in SCENARIOS if options.only in scenario.name):
        random = np.random.default_rng(0)
        true_values = estimate_true_values(scenario, random)
        coverages = (measure_coverage(scenario, true_values, random, size, options.jobs) for size in BIN_SIZES)
        fields = (f"{coverage.mean():.1%} ({coverage.idxmin()} {coverage.min():.1%})" for coverage in coverages)
        print(f"| {scenario.name} | {' | '.join(fields)} |", flush=True)


if __name__ == "__main__":
    main()
