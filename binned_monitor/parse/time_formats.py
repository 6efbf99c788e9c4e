"""Chooses the format of the timestamp column from the number of rows that each format reads."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from binned_monitor.core.arrays import Array
from binned_monitor.core.calendar import EPOCH_FORMATS, SECOND, YEAR, format_day
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.names import normalize_category
from binned_monitor.parse.format_counts import FormatMatches, TimeFormatCounts, count_true
from binned_monitor.parse.privacy import describe_value
from binned_monitor.parse.time_text import (
    DAY_BEFORE_NAME,
    DAY_FIRST,
    MONTH_FIRST,
    NO_TIME,
    PACKED_DATE,
    SHORT_YEAR_FIRST,
    YEAR_AND_WEEK,
    YEAR_BEFORE_NAME,
    YEAR_FIRST,
)

# A format that reads this proportion of another's rows may be the right one, and the rest typing errors.
MIN_COMPETING_PROPORTION = 0.9
# The days of a month, read as years, span 30 years. Rows that span much less may really have the year first.
MAX_PLAUSIBLE_SPAN = 20 * YEAR
# For each format, those that are more likely if they read about as many rows.
_MORE_LIKELY_FORMATS = {
    "excel": {"epoch_d"},  # as a spreadsheet's days, the rows would be before 1970
    "epoch_ms": {PACKED_DATE},  # as milliseconds, they would be in 1976
    SHORT_YEAR_FIRST: {DAY_FIRST, MONTH_FIRST},
    YEAR_BEFORE_NAME: {DAY_BEFORE_NAME},
    YEAR_AND_WEEK: {YEAR_FIRST, "%Y%m"},
}
# The formats that are inferred for bare numbers, though the digits do not prove them.
_NUMERIC_FORMAT_TITLES = {
    "excel": "a spreadsheet's days since 1900",
    "epoch_d": "days since 1970",
    "epoch_s": "seconds since 1970",
    "epoch_ms": "milliseconds since 1970",
    "epoch_us": "microseconds since 1970",
    "epoch_ns": "nanoseconds since 1970",
    "%Y": "years",
    "%Y%m": "year and month",
}
_SWAPPED_FORMATS = {DAY_FIRST: MONTH_FIRST, MONTH_FIRST: DAY_FIRST}
_FULL_YEAR = re.compile(r"[^:]*\d{4}")


def get_future_limit() -> int:
    """Return the time one year from now, after which a prediction is implausible."""
    return int(time.time() * SECOND + YEAR)


def count_format_matches(column: pd.Series, readings: Mapping[str, Array]) -> dict[str, FormatMatches]:
    """Return the matches of each format whose `readings` of `column` hold any time."""
    masks = {name: times != NO_TIME for name, times in readings.items()}

    def get_example(mask: Array) -> tuple[str, ...]:
        return (normalize_category(column.iloc[int(mask.argmax())]),) if mask.any() else ()

    def count_matches(name: str, mask: Array) -> FormatMatches:
        # Nothing competes with an ISO date, so its range does not matter.
        times = readings[name][mask] if name != YEAR_FIRST else readings[name][[mask.argmax()]]
        return FormatMatches(
            row_count=count_true(mask),
            future_count=count_true(times > get_future_limit()),
            examples=get_example(mask),
            bounds=frozenset([int(times.min()), int(times.max())]),
            exclusive_examples=get_example(mask & ~masks.get(_SWAPPED_FORMATS.get(name, ""), np.False_)),
        )

    return {name: count_matches(name, mask) for name, mask in masks.items() if mask.any()}


def choose_time_format(counts: TimeFormatCounts) -> str | None:
    """Return the most likely format in `counts`, or None if no format reads any row."""
    return next(iter(_find_candidates(counts.formats)), None)


def _find_competing_formats(formats: Mapping[str, FormatMatches]) -> set[str]:
    max_count = max((matches.row_count for matches in formats.values()), default=0)
    return {name for name, matches in formats.items() if matches.row_count >= MIN_COMPETING_PROPORTION * max_count}


def _find_candidates(formats: Mapping[str, FormatMatches]) -> list[str]:
    """Return the format that reads the most rows, followed by any that is as likely."""
    competing = _find_competing_formats(formats)
    likely = [name for name in competing if competing.isdisjoint(_MORE_LIKELY_FORMATS.get(name, ()))]
    max_count = max((formats[name].row_count for name in likely), default=0)
    candidates = sorted(name for name in likely if formats[name].row_count == max_count)
    # Nearly any 31/01/24 could also be 24 January 2031. That is as likely only if it brings the rows closer together,
    # which for monthly rows, each on day 01, it does by putting them all in 2001.
    for name in competing.intersection([SHORT_YEAR_FIRST, YEAR_BEFORE_NAME]).difference(candidates):
        years = {format_day(bound)[:4] for bound in formats[name].bounds}
        if 0 < formats[name].span < formats[candidates[0]].span and years != {"2001"}:
            candidates.append(name)
    return candidates


def get_ambiguous_format_error(column: str, counts: TimeFormatCounts) -> MonitorError | None:
    """Return the error to raise if the `counts` of `column` do not decide on a plausible format, or else None."""
    formats, candidates = counts.formats, _find_candidates(counts.formats)
    if not candidates:
        return None
    name, matches = candidates[0], formats[candidates[0]]
    example, weeks = matches.examples[0], formats.get(YEAR_AND_WEEK, FormatMatches())
    exclusive = [formats[order].exclusive_examples for order in _SWAPPED_FORMATS if order in formats]
    has_inferred_year = name in _NUMERIC_FORMAT_TITLES or not _FULL_YEAR.match(example)
    if name == YEAR_AND_WEEK or weeks.row_count > matches.row_count:
        problem = "may be a year and an ISO week (%V), a week from the first Monday (%W), or a month, but some pass 12"
        candidates = [YEAR_AND_WEEK, "%Y %W", "%Y %m"]
    elif name in _SWAPPED_FORMATS and len(exclusive) == 2 and all(exclusive):
        problem = f"are mixed: {exclusive[0][0]!r} has the day first and {exclusive[1][0]!r} the month"
        candidates = list(_SWAPPED_FORMATS)
    elif len(candidates) > 1:
        problem = "fit several formats"
    elif has_inferred_year and 2 * matches.future_count > matches.row_count:
        problem = f"put most rows over a year in the future, up to {format_day(max(matches.bounds))}"
        candidates = [*(other for other in formats if not formats[other].future_count), name]
    else:
        return None
    options = " or ".join([*_describe_sas_format(name, matches), *(_to_strftime(name, example) for name in candidates)])
    return MonitorError(
        f"Column {column!r}: values such as {describe_value(example)} {problem}. Set TIMESTAMP_FORMAT to {options}."
    )


def _describe_sas_format(name: str, matches: FormatMatches) -> Iterator[str]:
    """Yield the format that counts in the unit of format `name` from 1960, if any, and its first date in `matches`."""
    if sas_name := {"epoch_d": "sas_d", "epoch_s": "sas_s"}.get(name):
        epoch = EPOCH_FORMATS[sas_name]
        first_day = format_day(min(matches.bounds) - int(epoch.at_1970 * epoch.unit))
        yield f"{sas_name!r} (which counts from 1960, and gives dates such as {first_day})"


def _to_strftime(name: str, example: str) -> str:
    """Return, in quotes, the value of TIMESTAMP_FORMAT that reads `example` as the format `name` does."""
    separator = re.findall(r"\d([-/. ]+)\w|$", example)[0]
    return repr((name if _FULL_YEAR.match(example) else name.lower()).replace(" ", separator))


def collect_format_notes(column: str, counts: TimeFormatCounts) -> Iterator[str]:
    """Yield a note for each assumption behind the format that `counts` give for `column`."""
    name, formats = choose_time_format(counts), counts.formats
    if name in _NUMERIC_FORMAT_TITLES:
        options = ", or else to ".join([f"{name!r} to confirm that", *_describe_sas_format(name, formats[name])])
        yield (
            f"Column {column!r} holds bare numbers, which were read as {_NUMERIC_FORMAT_TITLES[name]}."
            f" Set TIMESTAMP_FORMAT to {options}."
        )
    others = _find_competing_formats(formats) - {name}
    # Weeks that ran into a second year would have passed 12.
    if YEAR_AND_WEEK in others and formats[YEAR_AND_WEEK].span < YEAR / 2:
        yield f"Column {column!r} was read as year and month. If it holds weeks, set TIMESTAMP_FORMAT to '%G-%V'."
    if any(formats[other].span < MAX_PLAUSIBLE_SPAN for other in others & {SHORT_YEAR_FIRST, YEAR_BEFORE_NAME}):
        yield f"In column {column!r}, the two-digit year was taken to come last. If it is first, set TIMESTAMP_FORMAT."


def validate_format_has_month(time_format: str) -> None:
    """Raise MonitorError if `time_format` lacks a month by mistake, as strptime would put every row in January."""
    directives = set(re.findall("%[-#]?(.)", time_format))
    has_minute_without_hour = "M" in directives and not directives & set("HI")
    if (directives & set("de") or has_minute_without_hour) and not directives & set("mbBhjUVWFDcx"):
        raise MonitorError(f"TIMESTAMP_FORMAT: {time_format!r} has no month. The month is %m, and %M is the minute.")
