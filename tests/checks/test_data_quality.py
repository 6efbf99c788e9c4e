"""Data and drift alerts."""

import numpy as np
import pandas as pd
import pytest
from fixtures.weekly_logs import FIRST_MONDAY, FIRST_YEAR, get_week, list_alerts, make_levels, make_log, run_job
from pytest import approx


def test_lasting_loss_of_rows_stays_open():
    result = run_job(make_log(0, 120, make_levels(120, (60, 100), start=1000)))
    (alert,) = result.alerts
    assert (result.status, alert["series"], alert["until"]) == ("warning", "rows", None)
    assert (get_week(alert["since"]), alert["reference"], alert["value"]) == (60, 1000, 100)


def test_lasting_rise_in_rows_becomes_the_new_level():
    row_counts = make_levels(90, (60, 800), start=400)
    assert (run_job(make_log(1, 66, row_counts[:66])).status, run_job(make_log(1, 90, row_counts)).status) == (
        "warning",
        "ok",
    )


@pytest.mark.parametrize("week_count", [30, 60, 150])
def test_past_outage_stays_listed_as_the_table_grows(week_count):
    (alert,) = run_job(make_log(2, week_count, make_levels(week_count, (20, 0), (23, 400), start=400))).alerts
    assert (alert["series"], get_week(alert["since"]), get_week(alert["detected"])) == ("rows", 20, 20)
    assert alert["until"]


def test_growth_and_a_repeated_off_season_raise_nothing():
    assert run_job(make_log(3, 100, np.geomspace(50, 2000, 100))).alerts == []
    assert run_job(make_log(3, 100, np.where(np.arange(100) % 52 < 44, 400, 60))).status == "ok"


def test_segment_that_stops_is_named_unless_another_replaces_it():
    rows = make_log(4)
    is_lost = (rows.site == "East") & (rows.week >= 90)
    (alert,) = run_job(rows[~is_lost], SEGMENT_COLUMNS=["site"]).alerts
    assert (alert["series"], alert["segment"], alert["until"]) == ("rows", "site=East", None)
    assert run_job(rows.assign(site=rows.site.mask(is_lost, "West")), SEGMENT_COLUMNS=["site"]).alerts == []


@pytest.mark.parametrize("onset", [25, 95])
@pytest.mark.parametrize("column, series", [("amount", "amount_missing_share"), ("score", "unscored_share")])
def test_missing_values_are_dated(column, series, onset):
    rows = make_log(5)
    rows[column] = rows[column].mask((rows.week >= onset) & (rows.uniform < 0.4))
    (alert,) = run_job(rows, DRIFT_COLUMNS=["amount"]).alerts
    assert (alert["kind"], alert["series"], get_week(alert["since"])) == ("data", series, onset)
    assert (alert["reference"], alert["value"]) == approx((0, 0.4), abs=0.02)


def test_rise_of_one_point_in_missing_values_is_not_material():
    rows = make_log(6, row_count=3000)
    rows["amount"] = rows.amount.mask(rows.uniform < np.where(rows.week >= 70, 0.11, 0.1))
    assert run_job(rows, DRIFT_COLUMNS=["amount"]).alerts == []


def test_larger_audit_is_a_data_alert():
    rows = make_log(7, row_count=2000, outcome_rate=0.1)
    is_labelled = (rows.score == 1) | (rows.uniform < np.where(rows.week >= 70, 0.2, 0.1))
    result = run_job(rows.assign(label=rows.label.where(is_labelled)), **FIRST_YEAR)
    assert result.status == "warning" and [alert["series"] for alert in result.alerts] == ["labelled_share"]


def test_max_data_age_counts_from_today():
    rows = make_log(8, 30)
    stale = run_job(rows, MAX_DATA_AGE="14D")
    assert stale.status == "unknown" and [alert["series"] for alert in list_alerts(stale, "data", True)] == ["data_age"]
    rows["Date"] += pd.Timestamp.now().normalize() - rows.Date.max() - pd.Timedelta(days=13)
    assert run_job(rows, MAX_DATA_AGE="14D").status == "ok"


def test_new_category_drifts_after_a_reference_of_uneven_weeks():
    rows = make_log(9, 16, 1500)
    channel = np.where((rows.Date - FIRST_MONDAY).dt.days % 2, "web", "app")
    rows["channel"] = np.where((rows.week >= 8) & (rows.uniform < 0.5), "kiosk", channel)
    (alert,) = run_job(rows, METRICS_TO_CALC=[], DRIFT_COLUMNS=["channel"]).alerts
    assert (alert["kind"], get_week(alert["since"]), alert["value"]) == ("drift", 8, approx(0.5, abs=0.02))


def test_drift_needs_its_bound_and_names_its_segment():
    rows, parameters = make_log(10, row_count=1500), {"DRIFT_COLUMNS": ["noise"], "SEGMENT_COLUMNS": ["site"]}
    assert run_job(rows.assign(noise=rows.noise + 0.15 * (rows.week >= 70)), **parameters).alerts == []
    result = run_job(rows.assign(noise=rows.noise + ((rows.week >= 70) & (rows.site == "East"))), **parameters)
    assert [alert["segment"] for alert in result.alerts] == ["site=East"]


def test_segment_that_began_after_the_reference_and_stops_is_named():
    rows = make_log(11, 110)
    rows.loc[(rows.week > 60) & (rows.uniform < 0.2), "site"] = "West"
    result = run_job(rows[(rows.site != "West") | (rows.week < 100)], SEGMENT_COLUMNS=["site"])
    assert [(alert["series"], alert["segment"]) for alert in result.alerts] == [("rows", "site=West")]


def test_moderate_drift_inside_the_first_year_stays_open():
    rows = make_log(12, 120)
    result = run_job(rows.assign(amount=rows.amount * np.where(rows.week >= 30, 1.15, 1)), DRIFT_COLUMNS=["amount"])
    assert [get_week(alert["since"]) for alert in list_alerts(result, "drift", True)] == [30]


@pytest.mark.parametrize("bins", [["MS"], ["W", "MS", "YS"]])
def test_log_stamped_by_month_is_judged_by_months(bins):
    rows = make_log(13, 130)
    rows["Date"] = rows.Date.dt.to_period("M").dt.start_time
    assert run_job(rows, BINS_TO_CALC=bins, NUMERIC_AGGS_TO_CALC={"amount": "sum"}).alerts == []
    result = run_job(rows[(rows.Date < "2022-01-01") | (rows.uniform < 0.1)], BINS_TO_CALC=bins)
    assert [(alert["series"], alert["since"][:7]) for alert in list_alerts(result, "data", True)] == [
        ("rows", "2022-01")
    ]


def test_recent_monthly_sum_counts_empty_weeks():
    rows = make_log(14)
    result = run_job(
        rows[(rows.week < 70) | (rows.week % 2 == 0)], BINS_TO_CALC=["MS"], NUMERIC_AGGS_TO_CALC={"amount": "sum"}
    )
    measure = result.tables["measures"].set_index("series").loc["amount_sum"]
    assert measure.recent == approx(measure.reference / 2, rel=0.1)
