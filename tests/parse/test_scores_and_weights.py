"""Numeric scores, a challenger's scores, and weights, as they are read."""

from functools import partial

import helpers
import numpy as np
import pytest
from helpers import get_error_message, make_predictions
from pytest import approx

from binned_monitor.io import source

run_weekly = partial(helpers.run_monitor, ALERT_METHOD="none", BINS_TO_CALC=["W"])

ROWS = make_predictions(300).assign(points=lambda rows: (800 - 400 * rows.probability).round())
POINTS = {"SCORE_COLUMN_NAME": "points", "SCORE_DIRECTION": "lower"}


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 64)
    monkeypatch.setattr(source, "SAMPLE_ROW_COUNT", 1)


def compute_auc(scores):
    """AUC by its definition."""
    signs = np.sign(np.subtract.outer(scores[ROWS.label].to_numpy(), scores[~ROWS.label].to_numpy()))
    return (signs.mean() + 1) / 2


@pytest.mark.parametrize("direction, sign", [("higher", 1), ("lower", -1)])
def test_score_is_cut_and_ranked_from_the_end_that_means_true(direction, sign):
    cut = float(ROWS.points[ROWS.label].iloc[0])
    job = {"SCORE_COLUMN_NAME": "points", "SCORE_DIRECTION": direction, "THRESHOLD": cut}
    result = run_weekly(ROWS, METRICS_TO_CALC=["TP", "AUC"], **job)
    assert result["TP_overall"] == (ROWS.label & (sign * ROWS.points >= sign * cut)).sum()
    assert result["AUC_overall"] == approx(compute_auc(sign * ROWS.points))


@pytest.mark.parametrize("scores", [ROWS.score, (ROWS.score == "YES") * 1, ROWS.score == "YES"])
def test_two_classes_cannot_be_ranked(scores):
    assert "PROBABILITY_COLUMN_NAME" in get_error_message(ROWS.assign(score=scores), METRICS_TO_CALC=["AUC"])


def test_scores_without_a_cut_ask_for_one():
    assert "THRESHOLD and SCORE_DIRECTION" in get_error_message(ROWS, SCORE_COLUMN_NAME="points")


@pytest.mark.parametrize("convert", [float, lambda points: f"{points + 0.5}".replace(".", ",")])
def test_challengers_scores_are_cut_like_the_models(convert):
    rows = ROWS.assign(other=(ROWS.points + 20).map(convert))
    (sensitivity,) = run_weekly(
        rows, THRESHOLD=650.75, CHALLENGER_COLUMN_NAME="other", METRICS_TO_CALC=["SEN"], **POINTS
    )["comparison"]
    assert sensitivity["challenger"] == approx((ROWS.points[ROWS.label] <= 630).mean())


def test_challengers_zeros_and_ones_are_classes_beside_scores():
    rows = ROWS.assign(other=ROWS.label * 1)
    comparison = run_weekly(rows, THRESHOLD=650, CHALLENGER_COLUMN_NAME="other", METRICS_TO_CALC="SEN,SP", **POINTS)[
        "comparison"
    ]
    assert [row["challenger"] for row in comparison] == [1, 1]


def test_row_without_a_weight_is_unrecognised():
    rows = ROWS.assign(w=[None, *[2.0] * 299])
    result = run_weekly(rows, WEIGHT_COLUMN_NAME="w", METRICS_TO_CALC=["TP"])
    assert result["rows_unrecognised"] == 1
    assert result["TP_overall"] == 2 * (ROWS.label & (ROWS.score == "YES"))[1:].sum()
    assert "'w' has no weight in 299 rows" in get_error_message(
        ROWS.assign(w=[1, *[None] * 299]), WEIGHT_COLUMN_NAME="w"
    )


def test_negative_weight_is_rejected_by_its_column():
    assert "Column 'w' holds '-2'" in get_error_message(ROWS.assign(w=[1] * 299 + [-2]), WEIGHT_COLUMN_NAME="w")
