"""Which rows become the reference."""

import pytest
from fixtures.weekly_logs import FIRST_YEAR, get_measure, get_week, list_alerts, make_levels, make_log, run_job
from pytest import approx

from binned_metrics import MonitorError


@pytest.mark.parametrize("week_count, last_day", [(20, "2020-03-15"), (150, "2021-01-03")])
def test_default_is_the_first_half_up_to_a_year(week_count, last_day):
    assert f"from 2020-01-06 to {last_day}" in run_job(make_log(0, week_count)).notes[0]


def test_default_ends_before_a_fall():
    result = run_job(make_log(1, 200, sensitivity=make_levels(200, (15, 0.6))))
    assert result.status == "degraded" and get_measure(result, "SEN").reference == approx(0.8, abs=0.02)


def test_default_ends_before_an_input_changes_its_unit():
    rows = make_log(2)
    result = run_job(rows.assign(amount=rows.amount * (1 + 9 * (rows.week >= 18))), DRIFT_COLUMNS=["amount"])
    assert [get_week(alert["since"]) for alert in list_alerts(result, "drift", True)] == [18]


@pytest.mark.parametrize("parameters", [{}, FIRST_YEAR])
def test_outage_is_excluded_and_named(parameters):
    result = run_job(make_log(3, sensitivity=make_levels(100, (10, 0), (11, 0.8))), **parameters)
    assert result.alerts == [] and any("1 week (2020-03-22)" in note for note in result.notes)
    assert get_measure(result, "SEN").reference == approx(0.8, abs=0.012)


def test_chosen_reference_that_holds_a_fall_is_unknown():
    result = run_job(make_log(4, sensitivity=make_levels(100, (20, 0.6))), **FIRST_YEAR)
    assert result.status == "unknown" and "reference holds a lasting change" in result.summary


def test_reference_start_accepts_a_deliberate_change():
    rows = make_log(5, sensitivity=make_levels(100, (30, 0.6)))
    result = run_job(rows, REFERENCE_START="2020-08-03")
    assert (run_job(rows).status, result.status, result.alerts) == ("degraded", "ok", [])
    assert get_measure(result, "SEN").reference == approx(0.6, abs=0.02)
    with pytest.raises(MonitorError, match="REFERENCE_START is 2030-01-01"):
        run_job(rows, REFERENCE_START="2030-01-01")


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_second_table_finds_a_model_that_was_worse_from_its_first_week(has_timestamps):
    def get_status(sensitivity):
        rows = make_log(6, 60, sensitivity=make_levels(60, (52, sensitivity)))
        reference = rows[rows.week < 52].drop(columns=[] if has_timestamps else "Date")
        return run_job(rows[rows.week >= 52], reference).status

    assert (get_status(0.8), get_status(0.68)) == ("ok", "degraded")


def test_reference_of_three_weeks_is_never_ok():
    result = run_job(make_log(7, 30), REFERENCE_END="2020-01-26")
    assert result.status == "unknown" and "fewer than 4 weeks" in result.summary
