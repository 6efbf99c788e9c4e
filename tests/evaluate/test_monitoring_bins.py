"""The monitoring bins, LABEL_DELAY and outlier timestamps."""

import pandas as pd
import pytest
from fixtures.label_logs import LABEL_JOB, make_log
from helpers import get_error_message, run_monitor

from binned_metrics import calculate_binned_metrics

ROWS = make_log(weekly_rows=150)


@pytest.mark.parametrize("frequencies", [["D"], ["MS"], ["10D"]])
def test_verdict_reads_weeks_at_any_chart_frequency(frequencies):
    rows, job = ROWS[ROWS.day < 700], {"LABEL_DELAY": "10D", "METRICS_TO_CALC": ["SEN"]}
    actual, expected = (run_monitor(rows, BINS_TO_CALC=bins, **job) for bins in (frequencies, ["W"]))
    assert actual["judged_through"] == expected["judged_through"] == "2022-11-20"
    assert actual["measures"] == expected["measures"]


@pytest.mark.parametrize(
    ("day_count", "method", "expected"), [(55, "changepoint", "2021-02-24"), (700, "ewma", "2022-12-01")]
)
def test_short_log_and_classic_detector_read_daily_bins(day_count, method, expected):
    result = run_monitor(ROWS[ROWS.day < day_count], BINS_TO_CALC=["D"], LABEL_DELAY="3D", ALERT_METHOD=method)
    assert result["judged_through"] == expected


def test_reference_value_of_total_is_per_primary_bin():
    result = run_monitor(ROWS, **{**LABEL_JOB, "BINS_TO_CALC": ["MS"], "NUMERIC_AGGS_TO_CALC": {"draw": "sum"}})
    complete_months = ROWS[ROWS.Date.between("2021-02-01", "2021-12-31")]
    assert result["measures"][-1]["reference"] == pytest.approx(complete_months.draw.sum() / 11)


@pytest.mark.parametrize(
    ("delay", "pending_count", "last_day"), [("7D", 1, "2022-12-25"), ("8D", 2, "2022-12-18"), ("3M", 14, "2022-09-25")]
)
def test_label_delay_makes_overlapping_bins_pending(delay, pending_count, last_day):
    result = calculate_binned_metrics(ROWS, {**LABEL_JOB, "LABEL_DELAY": delay})
    statuses = list(result.table[result.table.series == "SEN"].status)
    assert statuses == ["ok"] * (104 - pending_count) + ["pending"] * pending_count
    assert (result.status, result.to_modelop()["judged_through"]) == ("ok", last_day)


@pytest.mark.parametrize(("date", "frequency"), [("2099-12-31", "MS"), ("2025-03-01", "YS"), ("2001-01-01", "W")])
def test_outlier_timestamp_moves_neither_delay_nor_latest_bin(date, frequency):
    rows, job = ROWS[ROWS.day < 724], {**LABEL_JOB, "BINS_TO_CALC": [frequency], "LABEL_DELAY": "31D"}
    actual, expected = (
        run_monitor(pd.concat([rows, rows.head(1).assign(Date=pd.Timestamp(date))]), **job),
        run_monitor(rows, **job),
    )
    assert (actual["status"], actual["judged_through"]) == (expected["status"], expected["judged_through"])
    assert frequency == "YS" or actual["SP_latest"] == expected["SP_latest"]


def test_rows_after_outage_of_months_are_not_outliers():
    assert run_monitor(ROWS[(ROWS.week < 75) | (ROWS.week == 103)], **LABEL_JOB)["judged_through"] == "2023-01-01"


def test_too_many_values_are_rejected():
    rows = ROWS.head(2000).assign(site=range(2000), Date=pd.date_range("2014", "2024", periods=2000))
    message = get_error_message(rows.assign(site=rows.site % 200), BINS_TO_CALC=["h"], SEGMENT_COLUMNS=["site"])
    assert message.startswith("BINS_TO_CALC") and "200 segments" in message and "5,000,000" in message
