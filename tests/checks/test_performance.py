"""The status and the performance alerts, on logs whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from fixtures.weekly_logs import FIRST_YEAR, get_measure, get_week, list_alerts, make_levels, make_log, run_job
from pytest import approx

FALL = make_levels(100, (70, 0.62))


def test_sound_log_is_ok_and_a_fall_is_dated():
    assert run_job(make_log(0)).status == "ok"
    rows = make_log(0, sensitivity=FALL)
    result = run_job(rows)
    (alert,) = result.alerts
    assert (result.status, alert["series"], get_week(alert["since"])) == ("degraded", "SEN", 70)
    positives = rows[rows.label == 1]
    assert alert["reference"] == approx(positives.score[positives.week < 50].mean())
    assert alert["value"] == approx(positives.score[positives.week >= 70].mean())
    measure = get_measure(result, "SEN")
    assert measure.recent == approx(positives.score[positives.week >= 87].mean())
    assert measure.change_low < -0.18 < measure.change_high < measure.change_low + 0.07


@pytest.mark.parametrize("frequency, since", [("D", "2021-05-10"), ("MS", "2021-05-01"), ("YS", "2021-01-01")])
def test_chart_frequency_only_dates_the_alert(frequency, since):
    rows = make_log(1, sensitivity=FALL)
    (alert,), (weekly,) = run_job(rows, BINS_TO_CALC=[frequency]).alerts, run_job(rows).alerts
    assert (alert["since"], alert["value"], alert["reference"]) == (since, weekly["value"], weekly["reference"])


def test_season_seen_before_is_ok_and_hides_no_fall():
    season = 0.75 + 0.12 * np.cos(2 * np.pi * np.arange(135) / 52.18)
    assert run_job(make_log(2, 135, 1000, season)).status == "ok"
    assert run_job(make_log(2, 110, 1000, season[:110] - 0.1 * (np.arange(110) >= 96))).status == "degraded"


def test_eight_week_incident_closes_within_a_month():
    result = run_job(make_log(3, 72, sensitivity=make_levels(72, (60, 0.55), (68, 0.8))))
    (alert,) = result.alerts
    assert result.status == "ok" and get_week(alert["since"]) == 60


def test_retrained_model_that_falls_back_is_degraded():
    result = run_job(make_log(4, 110, sensitivity=make_levels(110, (60, 0.87), (95, 0.72), start=0.71)))
    (alert,) = result.alerts
    assert result.status == "degraded" and alert["reference"] == approx(0.87, abs=0.015)


def test_retired_version_closes_its_alert():
    rows = make_log(5, sensitivity=make_levels(100, (58, 0.55), (74, 0.8)))
    result = run_job(rows.assign(version=np.where(rows.week < 74, "v1", "v2")), SEGMENT_COLUMNS=["version"])
    assert result.status == "ok" and "version=v1" in [alert["segment"] for alert in list_alerts(result, is_open=False)]


def test_worse_new_version_is_compared_with_all_rows():
    rows = make_log(6, sensitivity=FALL)
    result = run_job(rows.assign(version=np.where(rows.week < 70, "v1", "v2")), SEGMENT_COLUMNS=["version"])
    assert "version=v2" in [alert["segment"] for alert in list_alerts(result, "performance", True)]


@pytest.mark.parametrize("metric", ["RMSE", "MAE", "MAPE", "R2"])
def test_wild_labels_in_the_reference_hide_no_tripled_error(metric):
    rows = make_log(7)
    rows = rows.assign(label=rows.amount, score=rows.amount + 3 * rows.noise * np.where(rows.week >= 80, 3, 1))
    rows.loc[np.random.default_rng(7).choice(20_000, 14), "label"] = 9999
    assert run_job(rows, TASK="regression", METRICS_TO_CALC=[metric]).status == "degraded"


def test_lost_ranking_behind_a_high_threshold_is_degraded():
    rows = make_log(8)
    probability = 1 / (1 + np.exp(3 - rows.noise - 1.2 * rows.label * (rows.week < 70)))
    result = run_job(rows.assign(risk=probability), PROBABILITY_COLUMN_NAME="risk", THRESHOLD=0.8)
    assert "AUC" in [alert["series"] for alert in list_alerts(result, "performance", True)]


def test_jump_in_the_outcome_rate_is_a_shift():
    result = run_job(make_log(9, outcome_rate=make_levels(100, (80, 0.95), start=0.36)))
    (alert,) = result.alerts
    assert (alert["kind"], alert["series"]) == ("shift", "outcome_rate") and alert["message"] in result.summary
    assert (alert["reference"], alert["value"]) == approx((0.36, 0.95), abs=0.01)


@pytest.mark.parametrize("fault", ["format", "missing", "gap"])
def test_collapse_in_rows_that_are_left_out_is_not_ok(fault):
    def get_status(sensitivity):
        rows = make_log(10, sensitivity=make_levels(100, (97, sensitivity)))
        is_new = rows.week >= 97
        dates = {
            "format": rows.Date.dt.strftime("%Y-%m-%d").mask(is_new, rows.Date.dt.strftime("%d/%m/%Y")),
            "missing": rows.Date.mask(is_new),
            "gap": rows.Date + pd.to_timedelta(700 * is_new, unit="D"),
        }
        return run_job(rows.assign(Date=dates[fault])).status

    assert (get_status(0.8), get_status(0.3)) == ("ok", "unknown")


def test_collapse_in_the_last_week_is_not_ok():
    assert run_job(make_log(11, sensitivity=make_levels(100, (99, 0.2)))).status == "degraded"
    with_outages = make_levels(100, (20, 0), (21, 0.8), (40, 0), (41, 0.8), (99, 0.2))
    assert run_job(make_log(11, sensitivity=with_outages)).status in ("unknown", "degraded")


def test_fall_straight_after_the_first_week_is_not_ok():
    assert run_job(make_log(12, 40, sensitivity=make_levels(40, (1, 0.4)))).status != "ok"


def test_too_few_rows_are_unknown():
    result = run_job(make_log(13, 30, row_count=3, outcome_rate=0.1))
    assert result.status == "unknown" and "too few" in result.summary


def test_perfect_model_survives_one_miss_but_not_a_fall():
    rows = make_log(14, sensitivity=1, specificity=1)
    rows.loc[rows.index[(rows.week == 99) & (rows.label == 1)][0], "score"] = 0
    assert run_job(rows).status == "ok"
    assert run_job(make_log(14, sensitivity=make_levels(100, (90, 0.95), start=1))).status == "degraded"


def test_min_change_decides_what_is_material():
    rows = make_log(15, 40, 5000, sensitivity=make_levels(40, (25, 0.75)))
    assert (run_job(rows).status, run_job(rows, MIN_CHANGE=0.5).status) == ("degraded", "ok")


def test_bias_that_is_mended_is_no_degradation():
    rows, parameters = make_log(16), {"TASK": "regression", "METRICS_TO_CALC": ["BIAS"], **FIRST_YEAR}

    def get_status(is_biased):
        return run_job(
            rows.assign(label=rows.amount, score=rows.amount + rows.noise + 2 * is_biased), **parameters
        ).status

    assert (get_status(rows.week >= 70), get_status(rows.week < 70)) == ("degraded", "ok")


def test_model_that_stops_flagging_degrades_its_precision():
    rows = make_log(17)
    assert run_job(rows.assign(score=rows.score * (rows.week < 90)), METRICS_TO_CALC=["PPV"]).status == "degraded"


def test_model_below_chance_is_unknown():
    rows = make_log(18)
    result = run_job(rows.assign(score=1 - rows.score))
    assert result.status == "unknown" and "SCORE_TRUE_VALUE" in result.summary


@pytest.mark.parametrize("aggregation", ["mean", "median", "p90", "sum", "std", "max"])
def test_aggregation_shifts_only_when_its_column_does(aggregation):
    rows, parameters = make_log(19), {"METRICS_TO_CALC": [], "NUMERIC_AGGS_TO_CALC": {"amount": aggregation}}
    assert run_job(rows, **parameters).alerts == []
    (alert,) = run_job(rows.assign(amount=rows.amount * np.where(rows.week >= 80, 4, 1)), **parameters).alerts
    assert alert["kind"] == "shift" and alert["value"] / alert["reference"] == approx(4, rel=0.2)


def test_weights_and_entities_keep_the_verdict():
    rows = make_log(20, row_count=150, sensitivity=FALL).rename_axis("case").reset_index()
    repeated = rows.loc[rows.index.repeat(6)].assign(weight=lambda table: 1 + table.uniform)
    result = run_job(repeated, ENTITY_COLUMN_NAME="case", WEIGHT_COLUMN_NAME="weight")
    plain = get_measure(run_job(rows), "SP")
    assert result.status == "degraded" and get_measure(result, "SP").detectable == approx(plain.detectable, rel=0.3)


@pytest.mark.parametrize("method", ["cusum", "ewma", "window", "zscore", "holt_winters", "mahalanobis"])
def test_classic_method_reports_a_collapse(method):
    result = run_job(make_log(21, sensitivity=make_levels(100, (80, 0.4))), ALERT_METHOD=method, **FIRST_YEAR)
    assert [(alert["series"], get_week(alert["since"])) for alert in list_alerts(result, is_open=True)] == [("SEN", 80)]


def test_collapse_in_every_third_week_is_not_ok():
    sensitivity = make_levels(100)
    sensitivity[56::3] = 0.2
    assert run_job(make_log(22, sensitivity=sensitivity)).status != "ok"


@pytest.mark.parametrize("metric, expected", [("SP", -0.09), ("FPR", 0.09), ("FP", 25.2)])
def test_large_change_in_a_rare_event_is_reported_in_its_units(metric, expected):
    result = run_job(make_log(23, specificity=make_levels(100, (70, 0.9), start=0.99)), METRICS_TO_CALC=[metric])
    assert get_measure(result, metric).change == approx(expected, rel=0.12)


def test_bias_that_changes_sign_and_doubles_is_degraded():
    rows = make_log(24)
    rows = rows.assign(label=rows.amount, score=rows.amount + rows.noise + np.where(rows.week > 70, -4, 2))
    assert run_job(rows, TASK="regression", METRICS_TO_CALC=["BIAS"]).status == "degraded"


def test_entities_and_segments_work_with_the_default_reference():
    rows = make_log(25, 60).assign(patient=lambda table: table.index % 3000)
    assert run_job(rows, SEGMENT_COLUMNS=["site"], ENTITY_COLUMN_NAME="patient").status == "ok"


def test_ratios_of_counts_raise_no_false_alert_in_thin_weeks():
    results = [
        run_job(make_log(seed, row_count=120, outcome_rate=0.1), METRICS_TO_CALC=["LIFT", "LRP"]) for seed in range(8)
    ]
    assert sum(bool(result.alerts) for result in results) <= 1
