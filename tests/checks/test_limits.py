"""LIMITS on distances, estimates and segments' ratios."""

import pandas as pd
import pytest
from helpers import get_error_message, make_predictions, run_monitor
from pytest import approx

ROWS = make_predictions(20_000)
LATE = ROWS.Date >= "2023-06-01"
JOB = {"BINS_TO_CALC": ["MS"], "REFERENCE_END": "2022-06-30"}


def limit_alerts(rows, **parameters):
    return [alert for alert in run_monitor(rows, **{**JOB, **parameters})["alerts"] if alert["kind"] == "limit"]


def test_a_limit_on_a_distance_is_tested_in_each_bin():
    job = {"DRIFT_COLUMNS": "*", "DRIFT_METRICS": ["PSI"], "LIMITS": {"patient_age_psi": {"max": 0.2}}}
    (alert,) = limit_alerts(ROWS.assign(patient_age=ROWS.patient_age + 20 * LATE), **job)
    assert (alert["series"], alert["since"], alert["until"]) == ("patient_age_PSI", "2023-06-01", None)
    assert not limit_alerts(ROWS, **job)


@pytest.mark.parametrize(("end", "is_tested"), [("2023-06-06", False), ("2023-06-24", True)])
def test_a_distance_is_tested_in_a_partial_bin_once_it_has_half_the_median_rows(end, is_tested):
    rows = ROWS.assign(patient_age=ROWS.patient_age + 20 * LATE)[ROWS.Date < end]
    job = {"DRIFT_COLUMNS": ["patient_age"], "LIMITS": {"patient_age_KS": {"max": 0.15}}}
    assert bool(limit_alerts(rows, **job)) == is_tested


def test_a_limit_with_nothing_to_test_is_named():
    result = run_monitor(ROWS.assign(site="North"), SEGMENT_COLUMNS=["site"], LIMITS={"SEN_ratio": {"min": 0.8}}, **JOB)
    assert "the ratio of sensitivity between segments could not be measured" in result["summary"]


def test_a_limit_on_an_estimate_needs_no_labels():
    harder = ROWS[~LATE | ROWS.probability.between(0.3, 0.55)]
    job = {"METRICS_TO_CALC": ["AUC"], "PROBABILITY_COLUMN_NAME": "probability", "ESTIMATE_WITHOUT_LABELS": True}
    rows = harder.assign(label=(harder.label * 1.0).mask(harder.Date >= "2022-07-01"))
    (alert,) = limit_alerts(rows, LIMITS={"AUC_estimated": {"min": 0.68}}, **job)
    assert alert["since"] == "2023-06-01"


def test_a_ratio_is_each_segments_pooled_value_over_the_largest_segments():
    rows = ROWS.assign(score=ROWS.score.mask((ROWS.site == "East") & (ROWS.patient_age > 60), "NO"))
    (alert,) = limit_alerts(rows, SEGMENT_COLUMNS=["site"], LIMITS={"SEN_ratio": {"min": 0.8}})
    cases = rows[rows.label & (rows.Date >= "2022-07-04")]
    rates = (cases.score == "YES").groupby(cases.site).mean()
    assert (alert["segment"], alert["value"]) == ("site=East", approx(rates.East / rates.North))


@pytest.mark.parametrize("onset", ["2022-01-01", "2022-03-01", "2022-11-01", "2023-09-01"])
def test_a_ratio_alert_starts_when_the_disparity_does(onset):
    rows = ROWS.assign(score=ROWS.score.mask((ROWS.site == "East") & (ROWS.Date >= onset), "NO"))
    job = {"METRICS_TO_CALC": ["FLAG_RATE"], "SEGMENT_COLUMNS": ["site"], "BINS_TO_CALC": ["W"]}
    (alert,) = limit_alerts(rows, LIMITS={"FLAG_RATE_ratio": {"min": 0.6}}, **job)
    assert abs(pd.Timestamp(alert["since"]) - pd.Timestamp(onset)) <= pd.Timedelta(weeks=4)
    assert alert["value"] < 0.2


@pytest.mark.parametrize("reference", [{}, {"REFERENCE_START": "2022-03-01"}])
def test_a_ratio_alert_is_dated_in_a_segment_whose_weeks_are_withheld(reference):
    is_annex = ROWS.index % 25 == 0
    rows = ROWS.assign(site=ROWS.site.mask(is_annex, "Annex"), score=ROWS.score.mask(is_annex & LATE, "NO"))
    (alert,) = limit_alerts(rows, SEGMENT_COLUMNS=["site"], LIMITS={"SEN_ratio": {"min": 0.5}}, **reference)
    assert (alert["segment"], alert["since"], alert["value"]) == ("site=Annex", "2023-06-01", 0)


def test_the_recent_ratio_of_monthly_batches_covers_a_quarter():
    rows = ROWS.assign(Date=ROWS.Date.dt.to_period("M").dt.start_time)
    onset = rows.Date.max() - pd.DateOffset(months=2)
    rows = rows.assign(score=rows.score.mask((rows.site == "East") & (rows.Date >= onset), "NO"))
    (alert,) = limit_alerts(rows, SEGMENT_COLUMNS=["site"], LIMITS={"SEN_ratio": {"min": 0.5}})
    assert pd.Timestamp(alert["since"]) == onset


def test_a_withheld_segment_has_no_ratio():
    rows = pd.concat([ROWS, ROWS[LATE & ROWS.label].head(4).assign(site="Annex", score="NO")])
    assert not limit_alerts(rows, SEGMENT_COLUMNS=["site"], LIMITS={"SEN_ratio": {"min": 0.8}})
    assert limit_alerts(rows, SEGMENT_COLUMNS=["site"], LIMITS={"SEN_ratio": {"min": 0.8}}, MIN_SEGMENT_ROWS=2)


@pytest.mark.parametrize(
    "key, more, advice",
    [
        ("SEN_ratio", {}, "SEGMENT_COLUMNS"),
        ("SEN_estimated", {}, "ESTIMATE_WITHOUT_LABELS"),
        ("site_TV", {}, "DRIFT_COLUMNS"),
        ("site_PSI", {"DRIFT_COLUMNS": ["site"]}, "DRIFT_METRICS"),
        ("site_KS", {"DRIFT_COLUMNS": ["site"]}, "'site_TV'"),
        ("site_KS", {"DRIFT_COLUMNS": "*"}, "DRIFT_METRICS"),
        ("SENS", {"DRIFT_COLUMNS": "*"}, "Did you mean 'SEN'"),
    ],
)
def test_a_limit_that_could_never_be_tested_is_rejected(key, more, advice):
    assert advice in get_error_message(ROWS, LIMITS={key: {"min": 0.5}}, **more)


def test_a_limit_that_no_bin_can_test_is_not_ok():
    job = {"BINS_TO_CALC": ["YS"], "REFERENCE_START": "2023-01-15"}
    assert run_monitor(ROWS, **job)["status"] == "ok"
    result = run_monitor(ROWS, LIMITS={"SEN": {"min": 0.99}}, **job)
    assert result["status"] == "unknown" and "against its limit" in result["summary"]
