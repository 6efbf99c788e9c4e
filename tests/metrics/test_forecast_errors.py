"""WAPE and SMAPE. The tests over the whole catalog cover their values, naive values and weights."""

import numpy as np
import pandas as pd
import pytest
from helpers import run_monitor
from pytest import approx

JOB = {"TASK": "regression", "METRICS_TO_CALC": ["WAPE", "SMAPE"], "BINS_TO_CALC": ["W"]}


def make_forecasts(error_scale=1.0, volume=1.0):
    """60 weeks of demand. In the last 15, relative errors grow by error_scale and all amounts by volume."""
    random, week = np.random.default_rng(0), np.repeat(np.arange(60), 150)
    demand = random.lognormal(3, 0.7, len(week)) * np.where(week < 45, 1, volume)
    errors = random.normal(0, 0.15, (2, len(week))) * np.where(week < 45, 1, error_scale)
    dates = pd.Timestamp("2023-01-02") + pd.to_timedelta(7 * week + random.integers(0, 7, len(week)), "D")
    score, second = demand * (1 + errors * [[1], [0.8]])
    return pd.DataFrame({"Date": dates, "label": demand, "score": score, "second": second})


@pytest.mark.parametrize(
    "labels, scores, expected",
    [
        ([0, 10, 30, 0], [2, 8, 36, 0], (10 / 40, (2 + 4 / 18 + 12 / 66 + 0) / 4)),
        ([-10, 10], [-8, -10], (22 / 20, (4 / 18 + 2) / 2)),
        ([0, 0], [1, 0], (None, 1)),
    ],
)
def test_zero_and_negative_outcomes(labels, scores, expected):
    result = run_monitor(pd.DataFrame({"Date": "2024-01-10", "label": labels, "score": scores}), **JOB)
    assert (result["WAPE_overall"], result["SMAPE_overall"]) == approx(expected)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_wape_intervals_match_the_linearised_variance_of_a_ratio(is_weighted):
    rows = make_forecasts()
    weight = np.random.default_rng(1).uniform(0.2, 3, len(rows)) if is_weighted else np.ones(len(rows))
    weighting = {"WEIGHT_COLUMN_NAME": "weight"} if is_weighted else {}
    result = run_monitor(rows.assign(weight=weight), CHALLENGER_COLUMN_NAME="second", **weighting, **JOB)
    errors, total = (rows.score - rows.label).abs(), (weight * rows.label).sum()
    differences = (rows.second - rows.label).abs() - errors
    for record, numerator in ((result["measures"][0], errors), (result["comparison"][0], differences)):
        residuals = weight * (numerator - (weight * numerator).sum() / total * rows.label)
        expected_margin = 1.96 * np.sqrt((residuals**2).sum()) / total
        assert (record["high"] - record["low"]) / 2 == approx(expected_margin, rel=0.03)


@pytest.mark.parametrize("code", ["WAPE", "SMAPE"])
def test_larger_relative_errors_alert_and_larger_amounts_do_not(code):
    job = {**JOB, "METRICS_TO_CALC": [code]}
    assert run_monitor(make_forecasts(error_scale=1.4), **job)["status"] == "degraded"
    assert run_monitor(make_forecasts(volume=3), **job)["status"] == "ok"
