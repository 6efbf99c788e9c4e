"""Frequencies and their bins. A time is a wall-clock count of microseconds since 1970, on every pandas."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries import offsets
from pandas.tseries.frequencies import to_offset

from binned_monitor.core.arrays import Array, factorize_keys
from binned_monitor.core.errors import MonitorError

SECOND = 10**6
HOUR = 3600 * SECOND
DAY = 24 * HOUR
WEEK = 7 * DAY
YEAR = 365.25 * DAY
FIRST_MONDAY = 4 * DAY  # 1970-01-05
MAX_BIN_COUNT = 100_000
# The last time that every supported pandas can hold.
CALENDAR_END = pd.Timestamp.max.value // 1000

# pandas 2.2 renamed these units, and pandas 3 dropped the old names.
RENAMED_UNITS = {
    "M": "ME", "Q": "QE", "A": "YE", "Y": "YE", "AS": "YS", "BM": "BME", "BQ": "BQE", "BA": "BYE", "BY": "BYE",
    "BAS": "BYS", "SM": "SME", "CBM": "CBME", "H": "h", "BH": "bh", "CBH": "cbh", "T": "min", "MIN": "min",
    "S": "s", "L": "ms", "U": "us", "US": "us", "N": "ns", "NS": "ns",
}  # fmt: skip
FORMER_UNITS = {new: old for old, new in RENAMED_UNITS.items() if old not in ("Y", "BY", "MIN", "US", "NS")}
PANDAS_HAS_NEW_UNITS = tuple(map(int, re.findall(r"\d+", pd.__version__)[:2])) >= (2, 2)

# resample closes these bins on the right and labels them with their last day.
RIGHT_LABELLED_OFFSETS = (
    offsets.Week, offsets.MonthEnd, offsets.QuarterEnd, offsets.YearEnd, offsets.BMonthEnd, offsets.BQuarterEnd,
    offsets.BYearEnd,
)  # fmt: skip
PERIOD_BY_OFFSET = {
    offsets.Hour: "hour", offsets.Day: "day", offsets.Week: "week", offsets.MonthBegin: "month",
    offsets.MonthEnd: "month", offsets.QuarterBegin: "quarter", offsets.QuarterEnd: "quarter",
    offsets.YearBegin: "year", offsets.YearEnd: "year",
}  # fmt: skip
MONTH_NAMES = (
    "January", "February", "March", "April", "May", "June", "July", "August", "September", "October", "November",
    "December",
)  # fmt: skip
# An end bin is partial if the gap before or after its rows is a day, or exceeds both this proportion of its length and
# this multiple of the mean spacing of the rows.
MAX_GAP_PROPORTION, MAX_GAP_SPACINGS = 0.05, 5


class Frequency(NamedTuple):
    """An entry of BINS_TO_CALC."""

    given: str  # as in BINS_TO_CALC
    offset: Any  # a pandas DateOffset
    width: int  # in microseconds, if bins have a fixed length and start from the first day's midnight; otherwise 0
    name: str  # as in the key of the graph
    period: str  # the noun for one bin in a sentence

    def format_bin_name(self, label: str) -> str:
        """Return a name such as "October 2022" or "week ending 2022-10-09" for the bin with `label`."""
        if self.period == "day":
            return label
        if self.period == "month":
            return f"{MONTH_NAMES[int(label[5:7]) - 1]} {label[:4]}"
        if self.period == "year" and label[5:10] in ("01-01", "12-31"):
            return label[:4]
        return f"{self.period} {'ending' if isinstance(self.offset, RIGHT_LABELLED_OFFSETS) else 'from'} {label}"

    def describe_bin(self, label: str) -> str:
        """Return a phrase such as "in October 2022" for the bin with `label`."""
        name = self.format_bin_name(label)
        return f"{'on' if self.period == 'day' else 'in the' if name.startswith(self.period) else 'in'} {name}"


class Calendar(NamedTuple):
    """Consecutive bins of one frequency."""

    frequency: Frequency
    edges: Array  # bin i holds the times from edges[i] up to, and not including, edges[i + 1]

    @property
    def size(self) -> int:
        return len(self.edges) - 1

    @property
    def labels(self) -> Array:
        """The time that labels each bin, as in DataFrame.resample."""
        return self.edges[1:] - DAY if isinstance(self.frequency.offset, RIGHT_LABELLED_OFFSETS) else self.edges[:-1]

    def format_labels(self, bins: Sequence[int] | None = None) -> list[str]:
        """Return the ISO 8601 labels of `bins`, by default of all."""
        step = get_bucket_width([self.frequency])
        unit: Any = "D" if step == DAY else "us" if step % SECOND else "s"
        labels = self.labels if bins is None else self.labels[list(bins)]
        return np.datetime_as_string(labels.astype("M8[us]"), unit=unit).tolist()

    def find_bins(self, times: Array) -> Array:
        """Return the bin index of each of `times`: -1 before the first bin, and `size` after the last."""
        return np.searchsorted(self.edges, times, side="right") - 1


def format_day(time: int) -> str:
    """Return the ISO 8601 date of `time`."""
    return str(np.datetime64(int(time) // DAY, "D"))


def parse_frequency(given: str) -> Frequency:
    """Return the frequency for the alias `given`, as spelled in any pandas version, or raise MonitorError."""

    def translate_unit(unit: re.Match[str]) -> str:
        current = "ms" if unit[0] == "ms" else RENAMED_UNITS.get(unit[0].upper(), unit[0].upper())
        return current if PANDAS_HAS_NEW_UNITS else FORMER_UNITS.get(current, current)

    units, dash, anchor = given.partition("-")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            offset: Any = to_offset(re.sub("[A-Za-z]+", translate_unit, units) + dash + anchor.upper())
        width, nanoseconds = divmod(offset.nanos if isinstance(offset, (offsets.Tick, offsets.Day)) else 0, 1000)
        is_valid = offset.n > 0 and not nanoseconds and (width <= CALENDAR_END if width else offset.n <= MAX_BIN_COUNT)
    except (ValueError, TypeError, OverflowError, AttributeError):
        is_valid = False
    if not is_valid:
        raise MonitorError(
            f"{given!r} is not a pandas frequency of whole microseconds that fits in pandas' calendar."
            " Try 'h', 'D', 'W', '2W', 'MS', 'QS' or 'YS'."
        )
    period = PERIOD_BY_OFFSET.get(type(offset))
    if period is None or offset.n > 1:
        return Frequency(given, offset, width, make_frequency_key(given), "bin")
    return Frequency(given, offset, width, "daily" if period == "day" else period + "ly", period)


def parse_unambiguous_frequency(given: str) -> Frequency:
    """Return parse_frequency(given), unless `given` is like "30m", which could mean minutes or months."""
    if match := re.fullmatch(r"\s*(\d+)\s*m\s*", given):
        raise MonitorError(f"{given!r} is ambiguous. Use '{match[1]}min' for minutes or '{match[1]}MS' for months.")
    return parse_frequency(given)


def make_frequency_key(given: str) -> str:
    """Return the alias `given` in the form that result keys use."""
    return re.sub("[^a-z0-9]", "_", given.lower())


def get_bucket_width(frequencies: Sequence[Frequency]) -> int:
    """Return the longest time step, at most a day, that divides the bin edges of all `frequencies`."""
    widths = [HOUR if isinstance(f.offset, offsets.BusinessHour) else f.width for f in frequencies]
    return reduce(math.gcd, widths, DAY)


def build_calendar(frequency: Frequency, first: int, last: int) -> Calendar:
    """Return the bins of `frequency` that DataFrame.resample makes for the times from `first` to `last`."""
    if frequency.width:
        start = first - first % DAY % frequency.width
        count = (last - start) // frequency.width + 1
        _validate_bin_count(frequency, count, first, last)
        edges = start + frequency.width * np.arange(count + 1, dtype=np.int64)
    else:
        edges = _compute_anchored_edges(frequency.offset, int(first - first % DAY), int(last - last % DAY)).copy()
        edges = edges[np.searchsorted(edges, first, side="right") - 1 : np.searchsorted(edges, last, side="right") + 1]
        _validate_bin_count(frequency, len(edges) - 1, first, last)
    if not len(edges) or edges[-1] > CALENDAR_END:
        raise MonitorError(
            f"BINS_TO_CALC: {frequency.given!r} bins for {format_day(first)} to {format_day(last)} end outside pandas'"
            " calendar. Use narrower bins."
        )
    return Calendar(frequency, edges)


# The same few calendars are requested many times, and pandas' offsets are slow.
@lru_cache(maxsize=32)
def _compute_anchored_edges(offset: Any, first: int, last: int) -> Array:
    """Return bin edges of `offset` that cover the days that start at `first` and at `last`, or none on overflow."""
    shift = DAY if isinstance(offset, RIGHT_LABELLED_OFFSETS) else 0
    try:
        day, end = pd.Timestamp(first * 1000), pd.Timestamp((last + DAY) * 1000)
        label = day - offset if shift else offset.rollback(day)
        # date_range takes a Python call for each bin, and every job has weeks.
        if isinstance(offset, offsets.Week):
            return np.arange(label.value // 1000 + shift, last + 2 * offset.n * WEEK, offset.n * WEEK, dtype=np.int64)
        return pd.date_range(label, end + offset, freq=offset).to_numpy("M8[us]").astype(np.int64) + shift
    except (OverflowError, ValueError):
        return np.zeros(0, np.int64)


def _validate_bin_count(frequency: Frequency, count: int, first: int, last: int) -> None:
    if count > MAX_BIN_COUNT:
        raise MonitorError(
            f"BINS_TO_CALC: {frequency.given!r} makes {count:,} bins from {format_day(first)} to {format_day(last)},"
            f" and the limit is {MAX_BIN_COUNT:,}. Use wider bins, or check that both dates are real."
        )


def assign_time_buckets(
    times: Array, first: int, last: int, frequencies: Sequence[Frequency], cuts: Sequence[int]
) -> tuple[Array, Array]:
    """Return the start times of the buckets, and the bucket index of each of `times`, from `first` to `last`.

    A bucket crosses no Monday 00:00, no midnight in `cuts`, and no bin edge of `frequencies` wherever the table starts.
    """
    for frequency in frequencies:
        if frequency.width:
            _validate_bin_count(frequency, (last - first) // frequency.width + 1, first, last)
    step = get_bucket_width(frequencies)
    steps = times // step
    steps -= first // step
    if step < DAY or any(frequency.width for frequency in frequencies):
        distinct_steps, buckets = factorize_keys(steps, last // step - first // step + 1)
        return (distinct_steps.astype(np.int64) + first // step) * step, buckets
    starts, day_buckets = _bucket_days(tuple(frequencies), first - first % DAY, last - last % DAY, tuple(cuts))
    return starts, day_buckets.take(steps)


# The batches of an unsorted table all span the same days.
@lru_cache(maxsize=4)
def _bucket_days(
    frequencies: tuple[Frequency, ...], first: int, last: int, cuts: tuple[int, ...]
) -> tuple[Array, Array]:
    """Return the starts of the buckets for the days from `first` to `last`, and the bucket index of each day."""
    # Where a multiple such as 2W starts depends on the first row, but it is always on an edge of its unit.
    edges = [build_calendar(f._replace(offset=f.offset.base), first, last).edges for f in frequencies]
    mondays = np.arange(first - (first - FIRST_MONDAY) % WEEK, last + 1, WEEK, dtype=np.int64)
    starts = np.unique(np.concatenate([*edges, mondays, np.array(cuts, np.int64)]))
    day_buckets = np.searchsorted(starts, np.arange(first, last + 1, DAY, dtype=np.int64), side="right") - 1
    return starts[day_buckets[0] : day_buckets[-1] + 1], day_buckets - day_buckets[0]


def find_partial_bins(calendar: Calendar, first: int, last: int, row_count: int) -> Array:
    """Return a mask of the end bins of `calendar` that `row_count` rows from `first` to `last` cover in part."""
    is_partial = np.zeros(calendar.size, bool)
    has_dates_only = first % DAY == 0 and last % DAY == 0 and get_bucket_width([calendar.frequency]) == DAY
    end_time = last + DAY if has_dates_only else last
    lengths, spacing = np.diff(calendar.edges), (last - first) / max(row_count - 1, 1)
    for end, gap in ((0, first - calendar.edges[0]), (-1, calendar.edges[-1] - end_time)):
        is_partial[end] |= gap >= DAY or gap > max(MAX_GAP_PROPORTION * lengths[end], MAX_GAP_SPACINGS * spacing)
    return is_partial


class EpochFormat(NamedTuple):
    """A time as a count of some unit."""

    unit: float  # in microseconds
    low: float  # from low up to high, a bare number is taken to be in this format
    high: float
    at_1970: int = 0


EPOCH_FORMATS = {
    "excel": EpochFormat(unit=DAY, low=1e4, high=8e4, at_1970=25569),
    "epoch_d": EpochFormat(unit=DAY, low=1e4, high=25569),
    # An empty range is never inferred.
    "sas_d": EpochFormat(unit=DAY, low=0, high=0, at_1970=3653),
    "sas_s": EpochFormat(unit=SECOND, low=0, high=0, at_1970=3653 * 86400),
    "epoch_s": EpochFormat(unit=SECOND, low=1e8, high=5e9),
    "epoch_ms": EpochFormat(unit=1000, low=1e11, high=5e12),
    "epoch_us": EpochFormat(unit=1, low=1e14, high=5e15),
    "epoch_ns": EpochFormat(unit=1e-3, low=1e17, high=5e18),
}


class Delay(NamedTuple):
    """A duration, in calendar months or in microseconds."""

    given: str
    months: int = 0
    length: int = 0

    def subtract_from(self, time: int) -> int:
        """Return the time that is this duration before `time`, or the start of pandas' calendar if that overflows."""
        try:
            return (pd.Timestamp(time * 1000) - pd.DateOffset(months=self.months)).value // 1000 - self.length
        except (OverflowError, ValueError):
            return -CALENDAR_END
