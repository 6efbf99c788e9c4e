"""The timestamp column, in every way that it is written or stored."""

import io
import re
from collections import Counter
from datetime import date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from helpers import PROJECT_DIRECTORY, get_error_message, get_timeline_points, run_monitor

from binned_monitor.io import source

pytestmark = pytest.mark.filterwarnings("error")

TIMES = [datetime(2023, 12, 20) + timedelta(seconds=step * 50_007) for step in range(40)]
SINCE_1970 = np.array([(time - datetime(1970, 1, 1)).total_seconds() for time in TIMES])
COUNT = {"METRICS_TO_CALC": ["N"], "NUMERIC_AGGS_TO_CALC": {}, "ALERT_METHOD": "none"}


def make_rows(times, dtype=None):
    return pd.DataFrame({"Date": pd.Series(times, dtype=dtype), "label": True, "score": "YES"})


def count_daily_rows(rows, **parameters):
    return get_timeline_points(run_monitor(rows, BINS_TO_CALC=["D"], **COUNT, **parameters), "N", "daily")


def count_hourly_rows(rows, **parameters):
    return get_timeline_points(run_monitor(rows, BINS_TO_CALC=["h"], **COUNT, **parameters), "N", "hourly")


def count_by_day(times):
    return Counter(f"{time:%Y-%m-%d}" for time in times)


def count_by_hour(times):
    return Counter(f"{time:%Y-%m-%dT%H}:00:00" for time in times)


def format_times(spelling):
    return [spelling.format(t=time, hour=time.hour % 12 or 12) for time in TIMES]


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 32)
    monkeypatch.setattr(source, "SAMPLE_ROW_COUNT", 4)


@pytest.mark.parametrize(
    "spelling",
    [
        "{t:%Y-%m-%d}",
        " {t:%Y/%m/%d}\t",
        "{t.year}-{t.month}-{t.day}",
        "{t:%Y%m%d}",
        "{t:%d/%m/%Y}",
        "{t:%d-%m-%y}",
        "{t.month}/{t.day}/{t:%y}",
        "{t.day}. {t.month}. {t.year}",
        "{t:%d %b %Y}",
        "{t:%d-%b-%y}",
        "{t:%Y-%b-%d}",
        "{t:%A, %B} {t.day}, {t.year}",
        "{t:%b}. {t.day}th {t.year}",
    ],
)
def test_date_falls_on_its_day(spelling):
    assert count_daily_rows(make_rows(format_times(spelling))) == count_by_day(TIMES)


@pytest.mark.parametrize(
    "spelling",
    [
        "{t:%Y-%m-%dT%H}",
        "{t:%Y-%m-%d %H:%M}",
        "{t:%Y-%m-%dT%H:%M:%S}.999999999Z",
        "{t:%Y-%m-%d %H:%M:%S},5 -0800",
        "{t:%Y-%m-%d %H:%M:%S}+14",
        "{t:%Y-%m-%d %H:%M:%S} CEST",
        "{t:%Y-%m-%dT%H:%M:%S}+01:00[Europe/Paris]",
        "{t:%Y%m%dT%H%M%S}Z",
        "{t:%Y%m%d%H%M}",
        "{t:%Y%m%d%H%M%S}",
        "{t:%Y-%m-%d-%H.%M.%S}.000000",
        "{t:%b %d %Y} {hour:2}:{t:%M:%S}:123{t:%p}",
        "{t:%d.%m.%Y %H:%M}",
        "{t.month}/{t.day}/{t.year} {hour}:{t:%M:%S %p}",
        "{t.month}/{t.day}/{t:%y}, {hour}:{t:%M}\u202f{t:%p}",
        "{t:%B %d, %Y} at {hour}{t:%p}",
        "{t:%d%b%Y:%H:%M:%S}",
        "{t:%d-%b-%y %I.%M.%S}.000000 {t:%p}",
        "{t:%a, %d %b %Y %H:%M:%S} GMT",
        "{t:%a %b %d %H:%M:%S %Y}",
        "{t:%a %b %d %Y %H:%M:%S} GMT+0100 (Central European Time)",
    ],
)
def test_time_falls_in_the_hour_written_whatever_its_offset(spelling):
    assert count_hourly_rows(make_rows(format_times(spelling))) == count_by_hour(TIMES)


STORED = {
    "nanoseconds": lambda: pd.Series(np.array(TIMES, "M8[ns]")),
    "seconds": lambda: pd.Series(np.array(TIMES, "M8[s]")),
    "datetime objects": lambda: pd.Series(TIMES, dtype=object),
    "Timestamp objects": lambda: pd.Series(TIMES).astype(object),
    "numpy objects": lambda: pd.Series([np.datetime64(time) for time in TIMES], dtype=object),
    "periods": lambda: pd.Series(TIMES).dt.to_period("min"),
    "with a zone": lambda: pd.Series(TIMES).dt.tz_localize("Asia/Tokyo"),
    "categories with a zone": lambda: pd.Series(TIMES).dt.tz_localize("Asia/Tokyo").astype("category"),
    "objects with several zones": lambda: pd.Series(
        [time.replace(tzinfo=timezone(timedelta(hours=time.day % 9))) for time in TIMES], dtype=object
    ),
    "objects beside text": lambda: pd.Series([t if t.day % 2 else f"{t:%d/%m/%Y %H:%M}" for t in TIMES]),
    "objects beside serial days": lambda: pd.Series(
        [t if t.day % 2 else seconds / 86400 + 25569 for t, seconds in zip(TIMES, SINCE_1970)]
    ),
    "epoch seconds": lambda: pd.Series(SINCE_1970).astype("int64"),
    "nullable epoch milliseconds": lambda: pd.Series(SINCE_1970 * 1000).astype("Int64"),
    "epoch nanoseconds": lambda: pd.Series(SINCE_1970).astype("int64") * 10**9,
    "epoch as text": lambda: pd.Series(SINCE_1970).astype(str),
    "epoch as objects": lambda: pd.Series(SINCE_1970).astype(object),
    "serial days": lambda: pd.Series(SINCE_1970 / 86400 + 25569),
    "packed digits": lambda: pd.Series([int(f"{time:%Y%m%d%H%M%S}") for time in TIMES]),
}


@pytest.mark.parametrize("name", STORED)
def test_stored_time_falls_in_its_hour_and_a_missing_value_is_counted(name):
    result = run_monitor(make_rows(STORED[name]().reindex(range(-1, len(TIMES)))), BINS_TO_CALC=["h"], **COUNT)
    assert (get_timeline_points(result, "N", "hourly"), result["rows_without_time"]) == (count_by_hour(TIMES), 1)


@pytest.mark.parametrize("kind", ["date32", "date64", "timestamp[ms]", "zone", "string", "large_string", "dictionary"])
def test_arrow_types_change_nothing(kind):
    arrow = pytest.importorskip("pyarrow", "13")
    times = arrow.array([*TIMES, None])
    if kind == "zone":
        times = arrow.array(pd.Series([*TIMES, None]).dt.tz_localize("Asia/Tokyo"))
    else:
        times = times.cast("string").dictionary_encode() if kind == "dictionary" else times.cast(kind)
    assert count_daily_rows(make_rows(pd.arrays.ArrowExtensionArray(times))) == count_by_day(TIMES)


@pytest.mark.parametrize("dtype", [object, str])
@pytest.mark.parametrize("impossible", ["2024-13-01T10:00Z", "2024-02-30T10:00Z", "2024-02-01T24:00Z"])
def test_impossible_iso_time_is_a_row_without_time(impossible, dtype, monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 1000)
    times = [*(f"2024-01-31T{minute // 60:02}:{minute % 60:02}Z" for minute in range(900)), impossible]
    assert count_daily_rows(make_rows(times, dtype)) == {"2024-01-31": 900}


def test_times_may_be_the_index():
    assert count_daily_rows(make_rows(TIMES).set_index("Date")) == count_by_day(TIMES)


def test_iso_rows_of_any_precision_are_all_kept():
    times = ["2024-01-31", "2024-01-31T23:59", "2024-01-31 23:59:60", "2024-02-01T00:00:00.5+02:00", "2024-02"]
    assert count_daily_rows(make_rows(times)) == {"2024-01-31": 3, "2024-02-01": 2}


@pytest.mark.parametrize("late, first", [("13/04/24", "2024-04-03"), ("04/13/24", "2024-03-04")])
def test_one_row_in_a_late_batch_settles_day_and_month_for_all(late, first):
    times = ["03/04/24"] * 90 + [late] + ["03/04/24"] * 9
    assert count_daily_rows(make_rows(times)) == {first: 99, "2024-04-13": 1}


def test_dates_that_fit_both_orders_are_rejected_with_both_formats():
    rows = make_rows(["03.04.2024 10:00", "05.06.2024 11:00"])
    assert "TIMESTAMP_FORMAT to '%d.%m.%Y' or '%m.%d.%Y'" in get_error_message(rows)
    assert list(count_hourly_rows(rows, TIMESTAMP_FORMAT="%m.%d.%Y")) == ["2024-03-04T10:00:00", "2024-05-06T11:00:00"]


def test_dates_in_both_orders_are_rejected_with_one_of_each():
    message = get_error_message(make_rows(["13/04/2024"] * 99 + ["04/13/2024"]))
    assert "'13/04/2024' has the day first and '04/13/2024' the month" in message


def test_one_impossible_date_does_not_turn_the_days_into_years():
    assert count_daily_rows(make_rows([*format_times("{t:%d/%m/%y}"), "31/02/24"])) == count_by_day(TIMES)


@pytest.mark.parametrize("mistakes", [[], ["24/02/30"]])
def test_two_digit_year_in_front_is_ambiguous(mistakes):
    rows = make_rows(format_times("{t:%y/%m/%d}") + mistakes)
    assert "'%y/%m/%d'" in get_error_message(rows)
    assert count_daily_rows(rows, TIMESTAMP_FORMAT="%y/%m/%d") == count_by_day(TIMES)


@pytest.mark.parametrize(
    "given", ["%Y-%j", "%d%m%Y", "%Y|%d|%m", "%Y-W%W-%w", "%d. %B %Y", "%y%m%d", "%F", "%D", "%H:%M %d/%m/%Y"]
)
def test_any_strftime_format_can_be_given(given):
    spelling = {"%F": "%Y-%m-%d", "%D": "%m/%d/%y"}.get(given, given)
    assert count_daily_rows(
        make_rows([f"{time:{spelling}}" for time in TIMES]), TIMESTAMP_FORMAT=given
    ) == count_by_day(TIMES)


@pytest.mark.parametrize("fraction", [".0", ",0", ".0000000000"])
@pytest.mark.parametrize("spelling, given", [("%Y%m%d", None), ("%Y%m%d%H%M", None), ("%d%m%Y", "%d%m%Y")])
def test_packed_dates_may_be_saved_as_floats(tmp_path, spelling, given, fraction):
    times = [f"{int(time.strftime(spelling))}{fraction}" for time in TIMES]
    make_rows([*times, None]).to_csv(tmp_path / "rows.csv", sep=";", index=False)
    assert count_daily_rows(tmp_path / "rows.csv", TIMESTAMP_FORMAT=given) == count_by_day(TIMES)


def test_given_format_restores_the_leading_zero_of_a_number(tmp_path):
    rows = make_rows([1022024, 31012024])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    for data in (rows, rows.astype(str), tmp_path / "rows.csv"):
        assert count_daily_rows(data, TIMESTAMP_FORMAT="%d%m%Y") == {"2024-01-31": 1, "2024-02-01": 1}


@pytest.mark.parametrize("given, number", [("epoch_s", -86400), ("EPOCH_MS", -1), ("excel", 25568.5)])
def test_given_count_may_lie_outside_the_years_that_are_guessed(given, number):
    assert count_daily_rows(make_rows([number]), TIMESTAMP_FORMAT=given) == {"1969-12-31": 1}


def test_format_that_does_not_fit_is_rejected_with_examples():
    message = get_error_message(make_rows(["2024-01-31"]), TIMESTAMP_FORMAT="%d/%m/%Y")
    assert "'2024-01-31'" in message and "TIMESTAMP_FORMAT" in message


@pytest.mark.parametrize("times", [[1, 2], [True, False], ["soon", "later"], [[1], [2]], [timedelta(1)], [1e300]])
def test_what_is_no_time_is_rejected_and_never_lands_in_1970(times):
    assert "Column 'Date'" in get_error_message(make_rows(times))


PLACEHOLDERS = [date(1, 1, 1), date(1753, 1, 1), date(1899, 12, 30), date(1900, 1, 1), date(9999, 12, 31)]


@pytest.mark.parametrize("spell", [lambda day: day, str, lambda day: datetime(day.year, day.month, day.day, 12)])
def test_placeholder_dates_are_rows_without_time(spell):
    result = run_monitor(make_rows([spell(day) for day in [date(2024, 1, 31)] * 95 + PLACEHOLDERS], object))
    assert result["rows_without_time"] == 5
    assert result["firstPredictionDate"] == result["lastPredictionDate"] == "2024-01-31"


def test_zone_does_not_move_a_placeholder_to_a_real_date():
    rows = make_rows(pd.to_datetime(["2024-01-31 12:00"] * 30 + ["1900-01-01 00:00"], utc=True))
    assert count_daily_rows(rows, TIMEZONE="America/New_York") == {"2024-01-31": 30}


@pytest.mark.parametrize("zone", ["Australia/Lord_Howe"])
@pytest.mark.parametrize("name", ["dtype", "text", "epoch", "objects"])
def test_with_a_zone_every_instant_of_a_year_falls_on_that_zones_day(zone, name, monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 5000)
    instants = pd.Series(pd.date_range("2023-01-01", "2024-01-01", freq="397min", tz="UTC"))
    elsewhere = instants.dt.tz_convert("America/St_Johns")
    times = {
        "dtype": lambda: elsewhere,
        "text": lambda: elsewhere.astype(str),
        "epoch": lambda: (instants - pd.Timestamp(0, tz="UTC")).dt.total_seconds(),
        "objects": lambda: elsewhere.astype(object),
    }[name]()
    assert count_daily_rows(make_rows(times), TIMEZONE=zone) == count_by_day(instants.dt.tz_convert(zone).dt.date)


def test_repeated_hour_is_one_bin_and_the_skipped_hour_has_no_point():
    autumn = ["2023-10-29T00:30Z", "2023-10-29T01:30Z", "2023-10-29T02:30Z"]
    spring = ["2024-03-31T00:30Z", "2024-03-31T01:30Z"]
    assert count_hourly_rows(make_rows(autumn + spring), TIMEZONE="Europe/Berlin") == {
        "2023-10-29T02:00:00": 2,
        "2023-10-29T03:00:00": 1,
        "2024-03-31T01:00:00": 1,
        "2024-03-31T03:00:00": 1,
    }


def test_zone_leaves_times_without_an_offset_as_written():
    rows = make_rows(["2024-01-31 23:30:00", "2024-01-31 23:30:00Z", "2024-01-31 23:30:00 UTC"])
    assert count_daily_rows(rows, TIMEZONE="Asia/Tokyo") == {"2024-01-31": 1, "2024-02-01": 2}


@pytest.mark.parametrize("order", [1, -1])
def test_objects_with_and_without_a_zone_may_share_a_column(order):
    late = datetime(2024, 1, 31, 23, 30)
    rows = make_rows([late, late.replace(tzinfo=timezone(timedelta(hours=-5))), late.date()][::order] * 2, object)
    assert count_daily_rows(rows) == {"2024-01-31": 6}
    assert count_daily_rows(rows, TIMEZONE="UTC") == {"2024-01-31": 4, "2024-02-01": 2}


@pytest.mark.parametrize("dtype", [object, "string"])
@pytest.mark.parametrize(
    "endings, utc_hours",
    [
        (["+01:00", "+01:00"], [11, 11]),
        (["+01:00", "-02:45"], [11, 15]),
        ([".5-0100", "+0200"], [13, 10]),
        (["+01:00", "Z"], [11, 12]),
        (["+01:00", ".12345"], [11, 12]),
    ],
)
def test_each_row_is_converted_by_its_own_offset(endings, utc_hours, dtype):
    times = [f"2024-01-31T12:30:00{ending}" for ending in endings]
    rows = make_rows([*times, None, f"1900-01-01T00:00:00{endings[0]}"], dtype)
    assert count_hourly_rows(rows, MAX_UNUSABLE_SHARE=0.6) == {"2024-01-31T12:00:00": 2}
    expected = count_by_hour(datetime(2024, 1, 31, hour) for hour in utc_hours)
    assert count_hourly_rows(rows, MAX_UNUSABLE_SHARE=0.6, TIMEZONE="UTC") == expected


def test_z_in_the_given_format_is_utc():
    rows = make_rows(["2024-01-31T23:30:00Z"])
    assert count_daily_rows(rows, TIMEZONE="Asia/Tokyo", TIMESTAMP_FORMAT="%Y-%m-%dT%H:%M:%SZ") == {"2024-02-01": 1}


def test_zone_name_with_several_meanings_is_not_converted_by_guess():
    assert "CST" in get_error_message(make_rows(["2024-01-31 23:30:00 CST"]), TIMEZONE="UTC")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("endings", [("", ""), ("Z", "Z"), ("+01:00", "+01:00"), ("+01:00", "+02:00")])
def test_times_through_read_json_stay_on_the_date_written(endings):
    rows = make_rows([f"2024-02-01T00:30:00{ending}" for ending in endings])
    assert count_daily_rows(pd.read_json(io.StringIO(rows.to_json(orient="records")))) == {"2024-02-01": 2}


def join_notes(rows, **parameters):
    return " ".join(row["note"] for row in run_monitor(rows, **parameters)["notes"])


@pytest.mark.parametrize(
    "value, first_day",
    [
        ("2015", "2015-01-01"),
        (2015, "2015-01-01"),
        ("Sep2015", "2015-09-01"),
        ("Sep-2015", "2015-09-01"),
        ("2015-Sep", "2015-09-01"),
        ("09/2015", "2015-09-01"),
        ("2015M09", "2015-09-01"),
        ("2015Q3", "2015-07-01"),
        ("Q3 2015", "2015-07-01"),
        (pd.Period("2015Q3"), "2015-07-01"),
        (str(pd.Period("2015-09-03", "W")), "2015-08-31"),
    ],
)
def test_year_a_quarter_a_month_or_a_week_is_its_first_day(value, first_day):
    assert count_daily_rows(make_rows([value])) == {first_day: 1}


@pytest.mark.parametrize("spelling", ["{:%G-W%V-%u}", "{:%GW%V%u}"])
def test_iso_week_dates_fall_on_their_day_around_every_kind_of_new_year(spelling):
    around = [date(year, 1, 1) + timedelta(step) for year in range(2015, 2027) for step in range(-4, 5)]
    assert count_daily_rows(make_rows([spelling.format(day) for day in around])) == count_by_day(around)


@pytest.mark.parametrize(
    "value, given, first_day",
    [
        ("2025-W05", None, "2025-01-27"),
        ("2025-05", "%G-%V", "2025-01-27"),
        ("2025-01", "%Y-%V", "2024-12-30"),
        (202505, "%G%V", "2025-01-27"),
        ("2025-05", "%Y-%W", "2025-02-03"),
        ("2025-05", "%Y-%U", "2025-02-02"),
        ("2025-00", "%Y-%W", "2025-01-01"),
    ],
)
def test_week_without_a_day_is_its_first_day(value, given, first_day):
    assert count_daily_rows(make_rows([value]), TIMESTAMP_FORMAT=given) == {first_day: 1}


@pytest.mark.parametrize("week, late_week, suggested", [("2023-02", "2023-13", "'%G-%V'"), (202302, 202313, "'%G%V'")])
def test_weeks_that_could_pass_for_months_are_ambiguous(week, late_week, suggested):
    assert suggested in get_error_message(make_rows([week] * 99 + [late_week]))


def test_months_of_a_single_year_get_a_note_as_they_could_be_weeks():
    assert "If it holds weeks" in join_notes(make_rows(["2023-02", "2023-11"]))
    assert "If it holds weeks" not in join_notes(make_rows(["2023-02", "2024-01"]))


def test_two_digit_year_before_a_months_name_is_ambiguous():
    rows = make_rows(format_times("{t:%y-%b-%d}"))
    assert "'%y-%b-%d'" in get_error_message(rows)
    assert count_daily_rows(rows, TIMESTAMP_FORMAT="%y-%b-%d") == count_by_day(TIMES)


def test_two_digit_year_that_could_as_well_come_first_gets_a_note():
    assert "taken to come last" in join_notes(make_rows(["01-Jan-23", "01-Jun-24"]))
    assert "taken to come last" not in join_notes(make_rows(format_times("{t:%d-%b-%y}")))


@pytest.mark.parametrize(
    "number, name, words",
    [
        (19723, "epoch_d", "days since 1970"),
        (45292, "excel", "spreadsheet"),
        (1704067200, "epoch_s", "seconds since 1970"),
    ],
)
def test_bare_number_gets_a_note_until_its_format_is_set(number, name, words):
    rows = make_rows([number])
    assert count_daily_rows(rows) == count_daily_rows(rows, TIMESTAMP_FORMAT=name) == {"2024-01-01": 1}
    assert words in join_notes(rows)
    assert words not in join_notes(rows, TIMESTAMP_FORMAT=name)


def test_days_since_1970_belong_to_no_zone():
    assert count_daily_rows(make_rows([19723]), TIMESTAMP_FORMAT="epoch_d", TIMEZONE="America/New_York") == {
        "2024-01-01": 1
    }


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_1970_01_01_is_a_placeholder_far_from_the_other_rows(zone):
    rows = make_rows(["1970-01-01T00:00Z"] * 40 + ["2024-01-31T12:00Z"] * 60)
    assert count_daily_rows(rows, TIMEZONE=zone, MAX_UNUSABLE_SHARE=0.5) == {"2024-01-31": 60}


def test_1970_01_01_is_a_date_when_any_row_is_near_it():
    rows = make_rows(["1970-01-01"] + ["1990-01-01"] * 50 + ["1971-01-01"] + ["1990-01-01"] * 50)
    assert count_daily_rows(rows) == {"1970-01-01": 1, "1971-01-01": 1, "1990-01-01": 100}


def test_format_with_minutes_for_the_month_is_rejected():
    assert "The month is %m" in get_error_message(make_rows(["2024-05-02"]), TIMESTAMP_FORMAT="%Y-%M-%d")


def test_files_parser_does_not_turn_october_into_january(tmp_path):
    make_rows(["2024.10", "2025.01"]).to_csv(tmp_path / "rows.csv", index=False)
    assert count_daily_rows(tmp_path / "rows.csv") == {"2024-10-01": 1, "2025-01-01": 1}


@pytest.mark.parametrize("name, seconds", [("sas_d", 86400), ("sas_s", 1)])
def test_sas_counts_start_in_1960_and_have_no_zone(name, seconds):
    counts = [(time - datetime(1960, 1, 1)).total_seconds() // seconds for time in TIMES]
    assert count_daily_rows(make_rows(counts), TIMESTAMP_FORMAT=name, TIMEZONE="Asia/Tokyo") == count_by_day(TIMES)


@pytest.mark.parametrize("name, multiplier", [("sas_d", 1), ("sas_s", 86400)])
def test_inferred_reading_in_the_future_names_the_formats_that_fit(name, multiplier):
    day = min(date.today(), date(2029, 12, 1))
    message = get_error_message(make_rows([(day - date(1960, 1, 1)).days * multiplier]))
    assert f"'{name}' (which counts from 1960, and gives dates such as {day})" in message


def test_written_year_may_be_in_the_future_but_not_an_inferred_century():
    assert count_daily_rows(make_rows(["2150-01-31"])) == {"2150-01-31": 1}
    assert "future" in get_error_message(make_rows(["31/01/67"]))


def test_letters_in_a_given_format_must_match():
    assert count_daily_rows(make_rows(["2024M2"]), TIMESTAMP_FORMAT="%YM%m") == {"2024-02-01": 1}
    assert "TIMESTAMP_FORMAT" in get_error_message(make_rows(["2024Q2"]), TIMESTAMP_FORMAT="%YM%m")


def test_shared_string_objects_are_parsed_like_distinct_ones(monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 10_000)
    dates = np.array(["2024-01-31", "2024-02-01", "2024-01-" + str(31), None], object)
    rows = make_rows(dates[np.resize([0, 0, 0, 1, 2, 3], 9000)], object)
    assert count_daily_rows(rows, MAX_UNUSABLE_SHARE=0.5) == {"2024-01-31": 6000, "2024-02-01": 1500}


def test_each_documented_example_is_read_as_its_day():
    section = (
        (PROJECT_DIRECTORY / "docs" / "input.md").read_text("utf-8").split("## Times")[1].split("| Stored times")[0]
    )
    examples = re.findall(r"`([^`]*\d\d[^`]*)`", section)
    assert len(examples) > 10
    assert {day for example in examples for day in count_daily_rows(make_rows([example]))} == {"2024-01-31"}
