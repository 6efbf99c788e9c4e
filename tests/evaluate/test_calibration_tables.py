"""The tables of calibration and of operating points."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fixtures.risk_rows import RISK_JOB, make_risk_rows, repeat_by_weight
from fixtures.saved_references import save_reference
from helpers import run_monitor
from pytest import approx

POINTS = {"SCORE_COLUMN_NAME": "points", "METRICS_TO_CALC": ["GINI"], "ALERT_METHOD": "none"}


def get_table(name, rows, reference=None, **overrides):
    job = {**RISK_JOB, "METRICS_TO_CALC": ["AUC"], "ALERT_METHOD": "none", **overrides}
    return pd.DataFrame(run_monitor(rows, reference, **job)[name])


def test_calibration_uses_reference_deciles():
    rows = make_risk_rows(shift=-1).assign(risk=lambda r: r.risk.mask(r.Date >= "2023-01-01", r.risk**0.8))
    period = np.where(rows.Date < "2023-01-01", "reference", "watched")
    edges = np.quantile(rows.risk[period == "reference"], np.arange(1, 10) / 10)
    lower = np.sort(rows.risk[period == "reference"].to_numpy())
    band = 1 + np.searchsorted(lower[np.searchsorted(lower, edges, "right") - 1], rows.risk)
    expected = rows.groupby([period, band]).agg(
        rows=("label", "size"), predicted=("risk", "mean"), observed=("label", "mean")
    )
    actual = get_table("calibration", rows)
    assert list(actual) == ["period", "band", "rows", "predicted", "observed", "low", "high"]
    assert list(zip(actual.period, actual.band)) == list(expected.index)
    assert actual[list(expected)].to_numpy() == approx(expected.to_numpy())


def test_band_interval_is_wilson_interval():
    actual = get_table("calibration", make_risk_rows())
    for end in (actual.low, actual.high):
        # Each end is the proportion from which the observed one lies 1.96 standard errors.
        assert list(actual.rows * (actual.observed - end) ** 2) == approx(list(1.959964**2 * end * (1 - end)))
    assert (actual.low < actual.high).all()


def test_ties_stay_in_one_band_and_empty_band_is_listed():
    before = make_risk_rows().assign(risk=lambda r: np.where(r.risk > 0.2, 0.4, 0.1))
    actual = get_table("calibration", before.assign(risk=0.9), before)
    assert list(actual.rows) == [(before.risk == 0.1).sum(), (before.risk == 0.4).sum(), 0, len(before)]
    assert actual.iloc[2, 3:].isna().all()


@pytest.mark.parametrize("weights", [None, "weight"])
def test_same_rows_give_same_bands_in_both_periods(weights):
    rows = make_risk_rows().assign(risk=lambda r: r.risk.round(2))
    actual = get_table("calibration", rows, rows, WEIGHT_COLUMN_NAME=weights, REFERENCE_END=None).set_index("period")
    assert actual.loc["watched"].to_numpy() == approx(actual.loc["reference"].to_numpy())


def test_unlabelled_reference_leaves_monitored_deciles():
    actual = get_table(
        "calibration", make_risk_rows(1000), make_risk_rows(100).assign(label=np.nan), ALERT_METHOD="none"
    )
    assert set(actual.period) == {"watched"} and list(actual.rows) == [100] * 10


def test_tables_omit_trailing_pending_bins():
    rows = make_risk_rows()
    is_late = rows.Date >= "2023-10-02"
    pending = rows.assign(label=rows.label.mask(is_late & (rows.label == 0)))
    for name in ("calibration", "thresholds"):
        pd.testing.assert_frame_equal(get_table(name, pending), get_table(name, rows[~is_late]))


@pytest.mark.parametrize("direction", ["lower", "higher"])
def test_thresholds_are_on_score_scale(direction):
    rows = make_risk_rows()
    actual = run_monitor(rows, SCORE_DIRECTION=direction, **POINTS)["thresholds"]
    assert 18 <= len(actual) <= 21 and np.all(np.diff([row["threshold"] for row in actual]) > 0)
    for row in actual:
        flagged = rows.points <= row["threshold"] if direction == "lower" else rows.points >= row["threshold"]
        true = rows.label == 1
        expected = [
            flagged.mean(),
            flagged[true].mean(),
            1 - flagged[~true].mean(),
            true[flagged].mean(),
            1 - true[~flagged].mean(),
        ]
        assert [row[code] for code in ("FLAG_RATE", "SEN", "SP", "PPV", "NPV")] == approx(expected)


def test_every_value_of_short_scale_is_threshold():
    rows = make_risk_rows().assign(points=lambda r: (r.risk * 10).round())
    actual = run_monitor(rows, MIN_SEGMENT_ROWS=0, **POINTS)["thresholds"]
    assert [row["threshold"] for row in actual] == sorted(set(rows.points))
    assert (actual[0]["FLAG_RATE"], actual[0]["NPV"]) == (1, None)


def test_mostly_zero_scores_get_twenty_thresholds():
    rows = make_risk_rows(8000).assign(risk=lambda r: r.risk.where(r.risk > 0.5, 0))
    assert 18 <= len(get_table("thresholds", rows)) <= 21


def test_weight_equals_repeated_rows():
    rows = make_risk_rows()
    for name, columns in (("thresholds", slice(None)), ("calibration", ["predicted", "observed"])):
        weighted, unweighted = (
            get_table(name, rows, WEIGHT_COLUMN_NAME="weight"),
            get_table(name, repeat_by_weight(rows)),
        )
        assert weighted.loc[:, columns].to_numpy() == approx(unweighted.loc[:, columns].to_numpy())
    assert weighted.rows.sum() == len(rows)


def test_confusion_table_sums_weights():
    rows = make_risk_rows().assign(weight=lambda r: r.weight / 8)
    actual = get_table("confusion_table", rows, WEIGHT_COLUMN_NAME="weight", METRICS_TO_CALC=["SEN"])
    assert actual.rows[0] == approx(rows.weight[(rows.label == 1) & (rows.risk >= 0.2)].sum())


def test_small_band_shows_only_row_count():
    before = make_risk_rows()
    after = before[before.risk < 0.2].copy()
    after.iloc[:9, after.columns.get_loc("risk")] = 0.987654
    top = [get_table("calibration", after, before, MIN_SEGMENT_ROWS=minimum).iloc[-1] for minimum in (9, 10)]
    assert top[0].predicted == approx(0.987654)
    assert top[1].rows == 9 and top[1][["predicted", "observed", "low", "high"]].isna().all()


@pytest.mark.parametrize("direction", ["lower", "higher"])
@pytest.mark.parametrize("count", [25, 400])
def test_thresholds_are_min_rows_apart(direction, count):
    actual = run_monitor(make_risk_rows(count), SCORE_DIRECTION=direction, **POINTS)["thresholds"]
    flagged = np.unique([0, *(round(row["FLAG_RATE"] * count) for row in actual), count])
    assert len(flagged) > 2 and np.diff(flagged).min() >= 10


def test_small_table_has_fewer_reliability_bands():
    rows = make_risk_rows(50).sort_values("risk")
    curve = run_monitor(rows, METRICS_TO_CALC=["BRIER"], **RISK_JOB)["reliability_graph"]["data"]["model"]
    assert np.array(curve) == approx(rows[["risk", "label"]].to_numpy().reshape(5, 10, 2).mean(axis=1))


def test_saved_reference_holds_bands_and_no_probabilities(tmp_path):
    overrides = {"WEIGHT_COLUMN_NAME": "weight", "SEGMENT_COLUMNS": ["site"], "ALERT_METHOD": "none"}
    job = {**RISK_JOB, "METRICS_TO_CALC": ["BRIER"], "REFERENCE_END": None, **overrides}
    before, after = make_risk_rows(8000), make_risk_rows(2000, seed=1)
    is_late = before.Date >= "2023-10-30"
    path = save_reference(tmp_path, before.assign(label=before.label.mask(is_late & (before.label == 0))), job, after)
    assert "values" not in [part["of"][0] for part in json.loads(Path(path).read_text())["parts"]]
    saved = get_table("calibration", after, REFERENCE_FILE=path, **job)
    pd.testing.assert_frame_equal(saved, get_table("calibration", after, before[~is_late], **job))


def test_job_has_only_applicable_tables():
    rows = make_risk_rows(500)
    assert "calibration" not in run_monitor(rows, **POINTS)
    assert "thresholds" not in run_monitor(rows, METRICS_TO_CALC=["BRIER"], **RISK_JOB)
    assert {"calibration", "confusion_table"}.isdisjoint(run_monitor(rows, METRICS_TO_CALC=["FLAG_RATE"], **RISK_JOB))
