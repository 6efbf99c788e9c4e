"""The metrics of scorecards and risk models, beyond the laws that test_metrics.py holds every metric to."""

import numpy as np
import pandas as pd
import pytest
from fixtures.jobs import compute_calibration_slope, compute_ks, fit_calibration
from fixtures.risk_rows import RISK_JOB, expit, index_by_series, make_risk_rows, repeat_by_weight
from helpers import assert_results_close, compute_by_bin, get_error_message, get_timeline_points, run_monitor
from pytest import approx

from binned_metrics import calculate_binned_metrics
from binned_monitor.aggregate.aggregate import roll_up
from binned_monitor.config.build import build_config
from binned_monitor.evaluate.evaluation import get_monitored_specs
from binned_monitor.io.source import FrameSource
from binned_monitor.metrics.catalog import METRICS
from binned_monitor.metrics.estimators import get_student_critical_value
from binned_monitor.pipeline import run_job
from binned_monitor.reference.serialization import serialize_reference
from binned_monitor.scan.scan import scan_source

RISK_METRICS = ["GINI", "KS", "OE", "CAL_SLOPE", "FLAG_RATE", "NNE", "LIFT"]


def get_measures(rows, codes, **overrides):
    return index_by_series(
        run_monitor(rows, **{**RISK_JOB, "METRICS_TO_CALC": codes, "ALERT_METHOD": "none", **overrides})["measures"]
    )


def get_alerted_series(rows, codes, **overrides):
    alerts = run_monitor(rows, **{**RISK_JOB, "METRICS_TO_CALC": codes, **overrides})["alerts"]
    return {alert["series"] for alert in alerts if alert["kind"] == "performance"}


def test_every_metric_has_a_meaning_in_a_sentence():
    assert [metric.code for metric in METRICS if not metric.meaning.endswith(".")] == []


def test_points_on_which_lower_is_riskier_rank_as_their_negatives_do():
    sk, rows = pytest.importorskip("sklearn.metrics"), make_risk_rows()
    job = {"SCORE_COLUMN_NAME": "points", "SCORE_DIRECTION": "lower", "BINS_TO_CALC": ["MS"]}
    result = run_monitor(rows, METRICS_TO_CALC=["GINI", "KS"], **job)
    assert get_timeline_points(result, "GINI") == approx(
        compute_by_bin(rows, "MS", lambda r: 2 * sk.roc_auc_score(r.label, -r.points) - 1)
    )
    assert get_timeline_points(result, "KS") == approx(
        compute_by_bin(rows, "MS", lambda r: compute_ks(r.label, -r.points))
    )


def test_a_reversed_score_has_a_negative_gini_and_next_to_no_ks():
    actual = index_by_series(
        run_monitor(make_risk_rows(), METRICS_TO_CALC=["GINI", "KS"], SCORE_COLUMN_NAME="points")["measures"]
    )
    assert actual["GINI"]["high"] < -0.4 and 0 <= actual["KS"]["value"] < 0.01


def test_fractional_weights_give_the_weighted_figures_of_scikit_learn_and_statsmodels():
    sk, rows = pytest.importorskip("sklearn.metrics"), make_risk_rows().assign(weight=lambda r: r.weight * r.second)
    y, p, w = rows.label, rows.risk, rows.weight
    expected = {
        "AUC": sk.roc_auc_score(y, p, sample_weight=w),
        "AUC_PR": sk.average_precision_score(y, p, sample_weight=w),
        "KS": compute_ks(y, p, w),
        "OE": (w * y).sum() / (w * p).sum(),
        "FLAG_RATE": np.average(p >= 0.2, weights=w),
    }
    actual = get_measures(rows, [*expected, "CAL_SLOPE"], WEIGHT_COLUMN_NAME="weight")
    assert {code: actual[code]["value"] for code in expected} == approx(expected, abs=1e-10)
    assert actual["CAL_SLOPE"]["value"] == approx(compute_calibration_slope(y[w > 0], p[w > 0], w[w > 0]), abs=1e-4)


def test_a_weight_counts_as_repeated_rows_and_its_scale_changes_no_interval():
    rows, codes = make_risk_rows(), [*RISK_METRICS, "AUC_PR"]
    weighted, plain = (
        get_measures(rows, codes, WEIGHT_COLUMN_NAME="weight"),
        get_measures(repeat_by_weight(rows), codes),
    )
    scaled = get_measures(rows.assign(weight=rows.weight / 1000), codes, WEIGHT_COLUMN_NAME="weight")
    for code in codes:
        assert weighted[code]["value"] == approx(plain[code]["value"], abs=1e-6), code
        assert (scaled[code]["low"], scaled[code]["high"]) == approx((weighted[code]["low"], weighted[code]["high"]))
        assert weighted[code]["high"] - weighted[code]["low"] > plain[code]["high"] - plain[code]["low"], code


def test_weighting_only_the_negatives_leaves_the_interval_of_the_auc_as_it_is():
    rows = make_risk_rows().assign(weight=lambda r: np.where(r.label == 1, 1, 10))
    weighted, plain = (
        get_measures(rows, ["AUC"], WEIGHT_COLUMN_NAME="weight")["AUC"],
        get_measures(rows, ["AUC"])["AUC"],
    )
    assert (weighted["low"], weighted["high"]) == approx((plain["low"], plain["high"]))


def test_the_weighted_variance_of_the_auc_is_the_linearised_one():
    # The heavy rows are the worst ranked, so the linearised variance is well above Kish's.
    rows = make_risk_rows(1500).assign(weight=lambda r: 1 + 9 * (r.label - r.risk) ** 2)
    true, false = rows[rows.label == 1], rows[rows.label == 0]
    wins = (np.sign(true.risk.to_numpy()[:, None] - false.risk.to_numpy()) + 1) / 2
    placements = np.average(wins, axis=1, weights=false.weight), np.average(wins, axis=0, weights=true.weight)
    auc = np.average(placements[0], weights=true.weight)
    fractions = (side.weight / side.weight.sum() for side in (true, false))
    variance = sum(((fraction * (placement - auc)) ** 2).sum() for fraction, placement in zip(fractions, placements))
    actual = get_measures(rows, ["AUC"], WEIGHT_COLUMN_NAME="weight")["AUC"]
    assert (actual["high"] - actual["low"]) / 2 == approx(
        get_student_critical_value(0.95, np.array(500)) * variance**0.5, rel=0.02
    )


@pytest.mark.parametrize(
    "logit_sd, slope",
    [(1.2, 1), (6, 0.2), (0.05, 20), (1.2, 8), (1.2, 40), (1.2, -1)],
    ids=["typical", "wide", "narrow", "steep", "nearly separated", "reversed"],
)
def test_the_slope_of_many_distinct_probabilities_is_within_a_hundredth(logit_sd, slope):
    random = np.random.default_rng(0)
    logit = random.normal(0, logit_sd, 20_000)
    rows = pd.DataFrame({"Date": "2022-01-10", "risk": expit(logit - 1)})
    rows["label"] = random.uniform(size=len(rows)) < expit(slope * logit - 1)
    assert get_measures(rows, ["CAL_SLOPE"])["CAL_SLOPE"]["value"] == approx(
        compute_calibration_slope(rows.label, rows.risk), abs=0.01
    )


def test_the_slopes_interval_is_that_of_statsmodels():
    rows = make_risk_rows()
    actual = get_measures(rows, ["CAL_SLOPE"])["CAL_SLOPE"]
    expected = fit_calibration(rows.label, rows.risk, cov_type="HC0").conf_int()[1]
    assert [actual["low"], actual["high"]] == approx(expected, abs=1e-3)


@pytest.mark.parametrize("labels", ["as drawn", "all true", "shuffled"])
def test_the_interval_of_oe_has_the_width_of_a_ratios_error(labels):
    rows = make_risk_rows()
    rows["label"] = {"as drawn": rows.label, "all true": 1, "shuffled": rows.label.to_numpy()[::-1]}[labels]
    actual = get_measures(rows, ["OE"])["OE"]
    error = (rows.label - actual["value"] * rows.risk).sem() / rows.risk.mean()
    assert [actual["value"] - actual["low"], actual["high"] - actual["value"]] == approx([1.96 * error] * 2, rel=0.05)


def test_probabilities_of_zero_and_one_leave_a_slope():
    rows = make_risk_rows(1000).assign(risk=lambda r: (r.risk * 1.5).clip(upper=1).round(1))
    assert {0, 1} <= set(rows.risk)
    assert get_measures(rows, ["CAL_SLOPE"])["CAL_SLOPE"]["value"] == approx(
        compute_calibration_slope(rows.label, rows.risk)
    )


@pytest.mark.parametrize(
    "code, labels, probabilities, reason",
    [
        ("CAL_SLOPE", [0, 0, 1, 1], [0.1, 0.2, 0.3, 0.4], "do not overlap"),
        ("CAL_SLOPE", [0, 0, 1, 1], [0.1, 0.3, 0.3, 0.4], "do not overlap"),
        ("CAL_SLOPE", [0, 1, 0, 1], [0.3, 0.3, 0.3, 0.3], "do not overlap"),
        ("CAL_SLOPE", [0, 0, 0, 0], [0.1, 0.2, 0.3, 0.4], "one class"),
        ("OE", [0, 1], [0.0, 0.0], "every probability is 0"),
        ("KS", [1, 1], [0.1, 0.3], "one class"),
        ("NNE", [0, 1], [0.9, 0.1], "no true positive"),
        ("LIFT", [0, 1], [0.1, 0.1], "no prediction is true"),
    ],
)
def test_a_figure_that_does_not_exist_says_why(code, labels, probabilities, reason):
    rows = pd.DataFrame({"Date": "2022-01-10", "label": labels, "risk": probabilities})
    figures = calculate_binned_metrics(rows, {**RISK_JOB, "METRICS_TO_CALC": [code]}).table
    assert figures.value.isna().all() and reason in figures.status[0]


@pytest.mark.parametrize("code", ["OE", "CAL_SLOPE", "FLAG_RATE"])
def test_a_metric_of_one_true_class_rejects_several_classes(code):
    assert f"{code} does not fit TASK 'multiclass'" in get_error_message(
        make_risk_rows(50), TASK="multiclass", METRICS_TO_CALC=[code]
    )


def test_the_flag_rate_counts_unlabelled_rows_and_is_never_pending():
    rows = make_risk_rows().assign(label=lambda r: r.label.mask(r.Date >= "2023-10-01"))
    rows.loc[:19, "risk"] = np.nan
    result = calculate_binned_metrics(rows, {**RISK_JOB, "METRICS_TO_CALC": ["FLAG_RATE", "SEN"]})
    last = result.table[result.table["bin"] == "2023-12-01"].set_index("series").status
    assert (last["FLAG_RATE"], last["SEN"]) == ("ok", "pending")
    overall = index_by_series(result.to_modelop()["measures"])["FLAG_RATE"]
    assert (overall["value"], overall["n"]) == approx(((rows.risk[20:] >= 0.2).mean(), len(rows) - 20))


def test_the_flag_rate_alerts_without_a_label_column():
    rows = make_risk_rows().drop(columns="label").assign(risk=lambda r: r.risk / (1 + (r.Date >= "2023-07-01")))
    alerts = run_monitor(rows, METRICS_TO_CALC=["FLAG_RATE"], **RISK_JOB)["alerts"]
    assert [(alert["kind"], alert["series"]) for alert in alerts] == [("shift", "FLAG_RATE")]


def test_halved_odds_alert_on_oe_and_flatter_risk_on_the_slope_and_the_ranks():
    codes = ["GINI", "KS", "OE", "CAL_SLOPE"]
    assert get_alerted_series(make_risk_rows(30_000, shift=-0.7), codes) == {"OE"}
    assert get_alerted_series(make_risk_rows(30_000, slope=0.6, shift=-0.5), codes) == {"GINI", "KS", "CAL_SLOPE"}


def test_bins_that_grow_are_no_fall_in_the_metrics_that_are_biased_in_small_ones():
    rows = make_risk_rows(60_000)
    rows = rows[(rows.Date >= "2023-01-01") | (rows.index % 25 == 0)]
    assert get_alerted_series(rows, ["KS", "AUC_PR"], BINS_TO_CALC=["W"]) == set()


def test_scores_that_all_move_up_alike_raise_no_alert_on_the_ranks():
    rows = make_risk_rows(30_000).assign(risk=lambda r: r.risk.mask(r.Date >= "2023-01-01", r.risk**0.3))
    assert get_alerted_series(rows, ["GINI", "KS"]) == set()


@pytest.mark.parametrize("is_sampled", [False, True], ids=["all rows", "one negative in five"])
def test_in_small_bins_each_signal_is_unbiased_and_varies_as_it_says(is_sampled):
    rows, days = make_risk_rows(100_000, days=2000), 2000
    if is_sampled:
        rows = rows[(rows.label == 1) | (rows.index % 5 == 0)].assign(weight=lambda r: 5 - 4 * r.label)
    job = {
        "METRICS_TO_CALC": [*RISK_METRICS, "AUC_PR"],
        "BINS_TO_CALC": ["D"],
        "WEIGHT_COLUMN_NAME": "weight" if is_sampled else None,
    }
    config = build_config({**RISK_JOB, **job})
    with np.errstate(all="ignore"):
        aggregate = scan_source(
            FrameSource(rows), config, lambda parse_options: get_monitored_specs(config, parse_options)
        ).aggregate
        day = np.unique(aggregate.time_bucket, return_inverse=True)[1]
        bins, reference = roll_up(aggregate, day, days), roll_up(aggregate, 0 * day, 1)
        signals = {series.name: series.formula.compute_signal(bins, reference) for series in config.series}
    for name, signal in signals.items():
        is_defined = np.isfinite(signal.deviation) & (signal.size > 0)
        deviation, precision = signal.deviation[is_defined], signal.size[is_defined] / signal.row_variance[0]
        # In standard errors of one bin. The correction to average precision is only approximate.
        bias = np.average(deviation, weights=precision) * precision.mean() ** 0.5
        assert abs(bias) < (0.2 if name == "AUC_PR" else 0.1), name
        assert 0.75 < (deviation**2 * precision).mean() < 1.2, name


def test_a_saved_reference_gives_the_results_of_its_rows(tmp_path):
    rows, job = make_risk_rows(6000, slope=0.5), {**RISK_JOB, "METRICS_TO_CALC": ["KS", "OE", "CAL_SLOPE", "FLAG_RATE"]}
    job = {**job, "WEIGHT_COLUMN_NAME": "weight", "REFERENCE_END": None}
    before, after = rows[rows.Date < "2023-01-01"], rows[rows.Date >= "2023-01-01"]
    _, reference, config = run_job(after, build_config(job), before)
    (tmp_path / "reference.json").write_text(serialize_reference(reference, config))
    saved, direct = (
        run_monitor(after, **job, REFERENCE_FILE=str(tmp_path / "reference.json")),
        run_monitor(after, before, **job),
    )
    assert direct["alerts"]
    for key in ("measures", "alerts", "calibration"):
        assert_results_close(saved[key], direct[key], 1e-7)
