"""Bins are those of resample in current pandas, on every pandas."""

import time

import numpy as np
import pandas as pd
import pytest
from helpers import compute_by_bin, get_error_message, make_predictions, run_monitor

from binned_metrics import calculate_binned_metrics
from binned_monitor.core.calendar import HOUR, PANDAS_HAS_NEW_UNITS, Delay, assign_time_buckets, parse_frequency
from binned_monitor.io import source

pytestmark = pytest.mark.filterwarnings("error:::binned_monitor")


def make_rows(*times):
    return pd.DataFrame({"Date": list(times), "label": True, "score": "YES"})


def count_by_bin(rows, frequency):
    result = run_monitor(rows, BINS_TO_CALC=[frequency], METRICS_TO_CALC=["N"], ALERT_METHOD="none")
    (graph,) = [graph for key, graph in result.items() if "_time_line_graph_" in key]
    return dict(graph["data"]["N"])


SHORT = ["h", "5h", "36h", "90min", "1h30min", "7min"]
LONG = ["D", "2D", "10D", "B", "3B", "W", "2W", "3W-WED", "MS", "ME", "2MS", "5ME", "QS", "QE", "2QS-FEB", "QE-NOV"]
LONG += ["YS", "YE", "2YS", "YS-JUL", "YE-JUN", "BMS", "BME", "BQE", "BYS", "SMS", "SME", "WOM-2TUE"]


@pytest.mark.skipif(not PANDAS_HAS_NEW_UNITS, reason="older pandas resamples differently")
@pytest.mark.parametrize("frequency", SHORT + LONG)
def test_bins_are_those_of_resample_whatever_the_first_day_and_the_batches(frequency, monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 25)
    random = np.random.default_rng(0)
    days, label_format = (5, "%Y-%m-%dT%H:%M:%S") if frequency in SHORT else (500, "%Y-%m-%d")
    for start in ("2023-12-31", "2024-02-29T13:00"):
        seconds = np.append(random.integers(0, days * 86400, 40), 0)
        rows = make_rows(*np.datetime64(start, "ns") + seconds.astype("m8[s]"))
        sizes = rows.set_index("Date").sort_index().resample(frequency).size()
        assert count_by_bin(rows, frequency) == {
            label.strftime(label_format): size for label, size in sizes.items() if size
        }


# A Sunday's last second, the Monday after it, a leap day, and the first instant of a quarter.
EDGES = make_rows("2023-12-31 23:59:59", "2024-01-01 00:00:00", "2024-02-29 12:00:00", "2024-04-01 00:00:00")


@pytest.mark.parametrize(
    "aliases, expected",
    [
        ("W w W-SUN", {"2023-12-31": 1, "2024-01-07": 1, "2024-03-03": 1, "2024-04-07": 1}),
        ("W-MON w-mon", {"2024-01-01": 2, "2024-03-04": 1, "2024-04-01": 1}),
        ("2W", {"2023-12-31": 1, "2024-01-14": 1, "2024-03-10": 1, "2024-04-07": 1}),
        ("MS", {"2023-12-01": 1, "2024-01-01": 1, "2024-02-01": 1, "2024-04-01": 1}),
        ("M ME", {"2023-12-31": 1, "2024-01-31": 1, "2024-02-29": 1, "2024-04-30": 1}),
        ("2M 2ME", {"2023-12-31": 1, "2024-02-29": 2, "2024-04-30": 1}),
        ("BM BME", {"2024-01-31": 2, "2024-02-29": 1, "2024-04-30": 1}),
        ("QS", {"2023-10-01": 1, "2024-01-01": 2, "2024-04-01": 1}),
        ("Q QE Q-DEC", {"2023-12-31": 1, "2024-03-31": 2, "2024-06-30": 1}),
        ("YS AS", {"2023-01-01": 1, "2024-01-01": 3}),
        ("Y YE A", {"2023-12-31": 1, "2024-12-31": 3}),
        ("YE-JUN Y-JUN A-JUN", {"2024-06-30": 4}),
        ("YS-APR AS-APR", {"2023-04-01": 3, "2024-04-01": 1}),
        ("45D 45d", {"2023-12-31": 2, "2024-02-14": 1, "2024-03-30": 1}),
        ("1000H 1000h 60000T 60000min", {"2023-12-31T00:00:00": 2, "2024-02-10T16:00:00": 1, "2024-03-23T08:00:00": 1}),
    ],
)
def test_old_and_new_aliases_give_the_same_labelled_bins(aliases, expected):
    for alias in aliases.split():
        assert count_by_bin(EDGES, alias) == expected


def test_business_hours_keep_the_rows_of_the_night():
    rows = make_rows("2024-01-08 03:00", "2024-01-08 10:30", "2024-01-08 23:00")
    assert count_by_bin(rows, "bh") == {"2024-01-05T17:00:00": 1, "2024-01-08T10:00:00": 1, "2024-01-08T16:00:00": 1}


def test_frequencies_asked_for_together_are_as_each_alone():
    rows = make_predictions(500, day_count=200)
    together = run_monitor(rows, BINS_TO_CALC=["2W", "MS", "7h"], METRICS_TO_CALC=["N"])
    for name, frequency, label_format in (("2w", "2W", "%Y-%m-%d"), ("monthly", "MS", "%Y-%m-%d")):
        actual = dict(together[f"baseline_time_line_graph_{name}"]["data"]["N"])
        assert actual == compute_by_bin(rows, frequency, len, label_format)


def test_graphs_are_named_for_their_frequency():
    result = run_monitor(EDGES, BINS_TO_CALC=["H", "D", "W", "MS", "QE", "YS", "2W", "ME", "W-MON", "B"])
    names = [key.split("_graph_")[1] for key in result if "_time_line_graph_" in key]
    assert names == ["hourly", "daily", "weekly", "monthly", "quarterly", "yearly", "2w", "me", "w_mon", "b"]


def test_only_an_end_bin_that_the_rows_cover_in_part_is_partial():
    rows = make_rows(*pd.date_range("2024-01-10", "2024-03-31"))
    table = calculate_binned_metrics(rows, {"BINS_TO_CALC": ["MS"], "METRICS_TO_CALC": ["N"]}).table
    assert list(table[table.frequency == "MS"].status) == ["partial", "ok", "ok"]


@pytest.mark.parametrize("frequency", ["us", "ms", "s", "min", "h"])
def test_too_many_bins_are_rejected_quickly_and_by_name(frequency):
    start_time = time.process_time()
    message = get_error_message(make_rows("2004-01-01", "2024-01-01"), BINS_TO_CALC=["W", frequency])
    assert f"BINS_TO_CALC: {frequency!r}" in message and "100,000" in message
    assert time.process_time() - start_time < 1


def test_the_limit_itself_is_allowed():
    start = pd.Timestamp("2024-01-01")
    assert len(count_by_bin(make_rows(start, start + pd.Timedelta(minutes=99_999)), "min")) == 2
    assert "100,001" in get_error_message(make_rows(start, start + pd.Timedelta(minutes=100_000)), BINS_TO_CALC=["min"])


@pytest.mark.parametrize(
    "frequency", ["weekly", "0D", "-1W", "W-XYZ", "1.5W", "ns", "500YS", "100000D", f"{10**30}D", f"{10**15}W"]
)
def test_what_makes_no_bins_is_rejected_by_name(frequency):
    assert f"BINS_TO_CALC: {frequency!r}" in get_error_message(EDGES, BINS_TO_CALC=[frequency])


@pytest.mark.parametrize(
    "given, label, expected",
    [
        ("MS", "2022-10-01", "in October 2022"),
        ("ME", "2022-10-31", "in October 2022"),
        ("YS", "2022-01-01", "in 2022"),
        ("YS-JUL", "2022-07-01", "in the year from 2022-07-01"),
        ("W", "2022-10-02", "in the week ending 2022-10-02"),
    ],
)
def test_a_calendar_month_or_year_is_called_by_its_name(given, label, expected):
    assert parse_frequency(given).describe_bin(label) == expected


def test_lowercase_m_with_a_count_is_ambiguous():
    message = get_error_message(EDGES, BINS_TO_CALC=["30m"])
    assert "'30min'" in message and "'30MS'" in message


@pytest.mark.parametrize("aliases", [["MS"], ["YS", "W-WED"], ["10D"], ["5h"]])
def test_time_buckets_cross_neither_a_week_nor_a_cut(aliases):
    days = pd.date_range("2023-12-27", "2024-05-01")
    times, cut = days.to_numpy("M8[us]").astype(np.int64), 50
    frequencies = [parse_frequency(alias) for alias in aliases]
    _, buckets = assign_time_buckets(times, times[0], times[-1], frequencies, [times[cut]])
    is_boundary = np.diff(buckets, prepend=-1) > 0
    assert is_boundary[days.day_name() == "Monday"].all() and is_boundary[cut]


@pytest.mark.parametrize(
    "delay, expected",
    [(Delay("1M", months=1), "2024-02-29T10"), (Delay("36h", length=36 * HOUR), "2024-03-29T22")],
)
def test_a_delay_is_subtracted_in_calendar_months_or_exactly(delay, expected):
    actual = delay.subtract_from(np.datetime64("2024-03-31T10", "us").astype(np.int64))
    assert np.datetime64(int(actual), "us") == np.datetime64(expected)


def test_a_delay_beyond_the_calendar_precedes_every_row():
    assert np.datetime64(Delay("9999Y", months=12 * 9999).subtract_from(0), "us") < np.datetime64("1678")
