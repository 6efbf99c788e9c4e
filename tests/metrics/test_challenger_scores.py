"""A challenger that holds probabilities or scores."""

import numpy as np
import pytest
from fixtures.risk_rows import RISK_JOB, SCORE_METRICS, index_by_series, make_risk_rows
from helpers import assert_results_close, run_monitor
from pytest import approx

from binned_monitor.io import text_file
from binned_monitor.scan import scan

JOB = {**RISK_JOB, "METRICS_TO_CALC": [*SCORE_METRICS, "SEN", "FLAG_RATE"], "ALERT_METHOD": "none"}


def run_comparison(rows, **overrides):
    return index_by_series(run_monitor(rows, **{**JOB, "CHALLENGER_COLUMN_NAME": "second", **overrides})["comparison"])


def get_half_width(record):
    return (record["high"] - record["low"]) / 2


@pytest.mark.parametrize("weights", [None, "weight"])
def test_each_model_has_the_figures_that_it_has_alone_on_the_rows_that_both_scored(weights):
    rows = make_risk_rows(1500).assign(second=lambda r: r.second.mask(r.index < 100))
    actual = run_comparison(rows, WEIGHT_COLUMN_NAME=weights)
    for key, column in (("value", "risk"), ("challenger", "second")):
        alone = run_monitor(rows[100:], **{**JOB, "PROBABILITY_COLUMN_NAME": column, "WEIGHT_COLUMN_NAME": weights})
        assert {code: actual[code][key] for code in actual} == approx(
            {code: alone[f"{code}_overall"] for code in actual}
        )
    assert {record["rows"] for record in actual.values()} == {1400}


def test_the_paired_interval_of_the_auc_is_delongs_and_that_of_gini_twice_it():
    stats, rows = pytest.importorskip("scipy.stats"), make_risk_rows(600).round({"risk": 2, "second": 1})
    true, false = rows[rows.label == 1], rows[rows.label == 0]
    first, second = (np.sign(true[c].to_numpy()[:, None] - false[c].to_numpy()) / 2 for c in ("risk", "second"))
    differences = second - first
    variance = differences.mean(axis=1).var(ddof=1) / len(true) + differences.mean(axis=0).var(ddof=1) / len(false)
    actual = run_comparison(rows)
    assert get_half_width(actual["AUC"]) == approx(stats.t.ppf(0.975, 599) * variance**0.5, rel=0.005)
    assert get_half_width(actual["GINI"]) == approx(2 * get_half_width(actual["AUC"]))


def test_weights_that_are_all_alike_change_no_paired_interval():
    rows = make_risk_rows(600).assign(weight=0.01)
    assert_results_close(run_comparison(rows, WEIGHT_COLUMN_NAME="weight"), run_comparison(rows), 1e-6)


def test_the_paired_errors_are_those_of_a_bootstrap():
    rows, random = make_risk_rows(1500), np.random.default_rng(1)
    # Each segment is one resample, for the champion and then for the challenger.
    resamples = rows.iloc[random.integers(0, len(rows), 100 * len(rows))].assign(Date=rows.Date.min())
    resamples = resamples.assign(site=np.arange(len(resamples)) // len(rows))
    values = [
        run_monitor(resamples, **{**JOB, "PROBABILITY_COLUMN_NAME": column, "SEGMENT_COLUMNS": ["site"]})["segments"]
        for column in ("risk", "second")
    ]
    for code, record in run_comparison(rows).items():
        differences = [second[code] - first[code] for first, second in zip(*values)]
        # A maximum is steadier than the gap at any one cut-off.
        assert get_half_width(record) / 1.96 == approx(np.std(differences), rel=0.4 if code == "KS" else 0.2), code


def test_points_are_compared_on_their_own_scale_and_in_the_jobs_direction():
    sk, rows = pytest.importorskip("sklearn.metrics"), make_risk_rows(1000).assign(second=lambda r: 90 - 70 * r.second)
    job = {"SCORE_COLUMN_NAME": "points", "SCORE_DIRECTION": "lower", "METRICS_TO_CALC": ["AUC"]}
    (actual,) = run_monitor(rows, CHALLENGER_COLUMN_NAME="second", **job)["comparison"]
    assert actual["challenger"] == approx(sk.roc_auc_score(rows.label, -rows.second))
    assert actual["low"] < actual["difference"] < actual["high"] < 0


def test_probabilities_without_a_threshold_are_not_compared_as_classes():
    actual = run_comparison(make_risk_rows(500).assign(score=lambda r: r.risk > 0.2), THRESHOLD=None)
    assert [code for code, record in actual.items() if record["challenger"] is None] == ["SEN", "FLAG_RATE"]


def test_pending_bins_at_the_end_are_left_out_of_both_passes_but_not_of_the_flag_rate():
    rows = make_risk_rows()
    late = rows.Date >= "2023-10-02"
    actual, settled = (
        run_comparison(rows.assign(label=rows.label.mask(late & (rows.label == 0)))),
        run_comparison(rows[~late]),
    )
    assert actual.pop("FLAG_RATE")["rows"] == len(rows)
    assert_results_close(actual, {code: settled[code] for code in actual})


def test_a_file_in_many_batches_gives_the_in_memory_comparison(tmp_path, monkeypatch):
    rows = make_risk_rows()
    expected = run_comparison(rows, WEIGHT_COLUMN_NAME="weight")
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(scan, "MAX_VALUES_IN_MEMORY", 3000)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    assert_results_close(run_comparison(tmp_path / "rows.csv", WEIGHT_COLUMN_NAME="weight"), expected)


def test_copies_of_a_patients_row_do_not_narrow_the_paired_intervals():
    rows = make_risk_rows(3000).assign(patient=np.arange(3000))
    single, copied = run_comparison(rows), run_comparison(rows.loc[rows.index.repeat(9)], ENTITY_COLUMN_NAME="patient")
    for code, record in single.items():
        assert 0.7 < get_half_width(copied[code]) / get_half_width(record) < 1.6, code


def test_the_paired_interval_of_average_precision_allows_for_a_heavy_negative_that_the_sample_lacks():
    """The two models order the sampled rows alike, so those rows show no error at all."""
    rows = make_risk_rows(300).sort_values("risk")
    rows.iloc[-30:, rows.columns.get_loc("label")] = 1
    rows = rows.assign(second=rows.risk**2, weight=np.where(rows.label == 1, 1, 10))
    job = {**RISK_JOB, "METRICS_TO_CALC": ["AUC_PR"], "CHALLENGER_COLUMN_NAME": "second"}
    (plain,), (weighted,) = (
        run_monitor(rows, **job, WEIGHT_COLUMN_NAME=name)["comparison"] for name in (None, "weight")
    )
    assert plain["high"] == approx(0) and weighted["difference"] == approx(0) and weighted["high"] > 0.05
