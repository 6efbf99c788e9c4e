"""Times written as text or as bare numbers, under every format that could apply.

A time is a count of wall-clock microseconds since 1970. Text is split into a date and a time of day. Dates repeat, so
strptime reads each distinct one. Times of day seldom do, so numpy reads the digits of all the texts of one shape, which
is the text with 0 for each digit.
"""

from __future__ import annotations

import re
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from binned_monitor.core.arrays import Array
from binned_monitor.core.calendar import DAY, EPOCH_FORMATS, MONTH_NAMES, SECOND
from binned_monitor.parse.columns import factorize_column

# This is also numpy's NaT.
NO_TIME = np.iinfo(np.int64).min
# The years that every supported pandas can hold, with room for the last bin's end.
MIN_TIME, MAX_TIME = np.array(["1680", "2260"], "M8[us]").astype(np.int64)
MAX_TEXT_LENGTH = 80
# Databases and spreadsheets write these for a missing date.
_PLACEHOLDER_DAYS = np.array(["1753-01-01", "1899-12-30", "1900-01-01"], "M8[D]").astype(np.int64)
# The numbers that may pack a date and time into 4 to 14 digits, from 1900 to 2099, as alternate starts and ends.
_PACKED_BOUNDS = [year * 10.0**digit_count for digit_count in range(0, 12, 2) for year in (1900, 2100)]

ISO_DATE = "%Y-%m-%d"
YEAR_FIRST, DAY_FIRST, MONTH_FIRST, SHORT_YEAR_FIRST = "%Y %m %d", "%d %m %Y", "%m %d %Y", "%y %m %d"
DAY_BEFORE_NAME, YEAR_BEFORE_NAME, PACKED_DATE = "%d %b %Y", "%y %b %d", "%Y%m%d"
# Weeks without a W can be counted in several ways, so this format only serves to tell them from months.
YEAR_AND_WEEK = "%G %V"
# The formats that are inferred, with a space for any separator. Those of one entry may share a column, and go by the
# name of the first.
_INFERRED_FORMATS = (
    (YEAR_FIRST, "%Y %m", "%Y m %m"),
    (DAY_FIRST, "%d %m %y"),
    (MONTH_FIRST, "%m %d %y"),
    (DAY_BEFORE_NAME, "%d %b %y"),
    ("%b %d %Y", "%b %d %y"),
    ("%Y %b %d", "%Y %b"),
    ("%G w %V", "%G w %V %u", "%G w %V%u"),
    (YEAR_AND_WEEK, "%G%V"),
    *((name,) for name in (SHORT_YEAR_FIRST, YEAR_BEFORE_NAME, PACKED_DATE, "%Y%m", "%Y", "%b %Y", "%m %Y")),
)
# Each spelling of a month, and each quarter, with the abbreviation of its first month.
_MONTHS = {name[:length].lower(): name[:3] for name in MONTH_NAMES for length in range(3, 10)}
_MONTHS.update({f"q{index + 1}": name[:3] for index, name in enumerate(MONTH_NAMES[::3])})
# A weekday, the suffix of 31st, and the end of a weekly pandas period.
_IGNORED_IN_DATE = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? |(?<=\d)(st|nd|rd|th)|/\d{4}-\d\d-\d\d$")

DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
_NUMBER_SHAPE = re.compile(r"\s*-?0+([.,]0*)?\s*")
# A column of floats or decimals writes 20240131 as 20240131.0. In 2024.00, the zeros may be a week.
_ZERO_FRACTION = re.compile(r"[.,]((?<=\d{5}.)0+|(?<=\d{4}.)0) *$", re.MULTILINE)
# Line by line: the date; a separator after which no field of a date can follow; the clock; AM or PM; the zone and its
# offset; and a zone's full name, which is ignored, or the year that C's ctime puts last.
_SHAPE_WITH_CLOCK = re.compile(
    r"""\s*(?P<date>.{5,}?0[^ -~]?)
    (T | (?<=0{8})[ _]? | (?<=-00-00)(\s|-(?=00\.00)) | (,?\s+(at\s|-\s)?|[_:]) (?=00?([:.]00|\s?[ap]\.?m)))
    (?P<hour>00?) ([:.]?(?P<minute>00) ([:.]?(?P<second>00) ([.,:](?P<fraction>0{1,6})0*)? )? )?
    (\s?(?P<half>[ap])\.?m\.?)?
    \s?(?P<zone>z|[a-z]{3,4})? ((?P<sign>[-+]) (?P<offset_hours>00?) :? (?P<offset_minutes>00)?)?
    (\s[a-z]{3,4} | \[[\w/]+\] | \s\([a-z\s]+\))? (?P<year>\s0000)? \s*""",
    re.IGNORECASE | re.VERBOSE,
)
# The end of a TIMESTAMP_FORMAT that _SHAPE_WITH_CLOCK covers.
_CLOCK_FORMAT = re.compile(r"([ T]%[HI]:%M(:%S(\.%f)?)?( ?%p)?|(?<=%Y%m%d)T?%H(%M(%S)?)?)( ?%[zZ]|Z)?$")
_FORMAT_ALIASES = {"%F": ISO_DATE, "%D": "%m/%d/%y", "%T": "%H:%M:%S", "%R": "%H:%M", "%B": "%b", "%-": "%", "%#": "%"}


def read_text_times(texts: Array, given_format: str | None, zone: Any) -> dict[str, Array]:
    """Return the times in `zone` of `texts`, each of one line, under `given_format` or under each format that fits."""
    date_format = given_format and get_date_format(given_format)
    if date_format and re.search("%[HIMScX]", date_format):
        texts = np.array([str(_parse_with_strptime(text.strip(), date_format) or "") for text in texts], object)
        date_format = ISO_DATE
    lines, fraction_count = _ZERO_FRACTION.subn("", "\n".join(texts.tolist()))
    texts = np.array(lines.split("\n"), object) if fraction_count else texts
    dates, numbers = texts.copy(), np.full(len(texts), np.nan)
    times_of_day, is_utc = np.zeros(len(texts), np.int64), np.zeros(len(texts), bool)
    shapes = pd.Series(lines.translate(DIGITS_TO_ZERO).split("\n"), dtype=object)
    for shape, rows in shapes.groupby(shapes, sort=False).indices.items():
        if _NUMBER_SHAPE.fullmatch(shape):
            numbers[rows] = [float(text.replace(",", ".")) for text in texts[rows]]
        if len(shape) <= MAX_TEXT_LENGTH and (match := _SHAPE_WITH_CLOCK.fullmatch(shape)):
            dates[rows], times_of_day[rows] = _split_times(texts[rows], match, zone)
            is_utc[rows] = bool(zone and (match["zone"] or match["sign"]))
    readings = read_epoch_counts(numbers, given_format, zone)
    if given_format in EPOCH_FORMATS:
        return readings
    dates[times_of_day == NO_TIME] = ""
    if not given_format:
        # Other numbers are no dates, apart from a month and year such as 01.2024.
        dates[(numbers >= 13) & ~may_be_packed(numbers)] = ""
    codes, distinct_dates = factorize_column(pd.Series(dates, dtype=object))
    date_readings = [_read_date(text, date_format) for text in distinct_dates]
    for name in set().union(*date_readings):
        midnights = mask_placeholders(np.array([reading.get(name, NO_TIME) for reading in date_readings]))[codes]
        times = np.where(midnights == NO_TIME, NO_TIME, midnights + times_of_day)
        readings[given_format or name] = np.where(is_utc, convert_from_utc(times, zone), times) if zone else times
    return readings


def get_date_format(time_format: str) -> str:
    """Return `time_format` in the directives that strptime knows, without an ordinary time of day at its end."""
    for alias, expansion in _FORMAT_ALIASES.items():
        time_format = time_format.replace(alias, expansion)
    return _CLOCK_FORMAT.sub("", time_format)


def _split_times(texts: Array, match: re.Match[str], zone: Any) -> tuple[Array, Array]:
    """Return the dates and times of day of `texts`, whose shape is `match`. With a `zone`, offsets are subtracted."""
    characters = np.frombuffer("".join(texts.tolist()).encode("ascii", "replace"), np.uint8).reshape(len(texts), -1)

    def read_field(*names: str) -> Array:
        positions = [index for name in names for index in range(*match.span(name)) if match.string[index] == "0"]
        return (characters[:, positions] - ord("0")) @ 10 ** np.arange(len(positions), dtype=np.int64)[::-1]

    hour, minute, second = read_field("hour"), read_field("minute"), read_field("second")
    is_valid = (hour < 24) & (minute < 60) & (second <= 60)
    if match["half"]:
        is_pm = match["half"].lower() == "p"
        is_valid &= is_pm | (hour <= 12)
        hour = hour % 12 + 12 * is_pm
    minutes = 60 * hour + minute
    if zone and match["sign"]:
        minutes -= int(match["sign"] + "1") * (60 * read_field("offset_hours") + read_field("offset_minutes"))
    elif zone and match["zone"]:
        # Any other abbreviation, such as CST, has several meanings.
        is_valid &= match["zone"].upper() in ("Z", "UTC", "GMT")
    # A leap second stays in its minute.
    times = (60 * minutes + np.minimum(second, 59)) * SECOND
    times += read_field("fraction") * SECOND // 10 ** len(match["fraction"] or "")
    # Dates of one shape differ only in their digits, so one text serves all rows that have the same.
    codes, distinct_digits = pd.factorize(read_field("date", "year"))
    examples = np.empty(len(distinct_digits), object)
    examples[codes] = texts
    dates = [text[slice(*match.span("date"))] + text[slice(*match.span("year"))] for text in examples]
    return np.array(dates, object)[codes], np.where(is_valid, times, NO_TIME)


@lru_cache(maxsize=20_000)
def _read_date(text: str, given_format: str | None) -> dict[str, int]:
    """Return the midnight of the date `text` under `given_format`, or under each inferred format that reads it."""
    if given_format:
        dates = [(given_format, _parse_with_strptime(text.strip(), given_format))]
    else:
        text = _IGNORED_IN_DATE.sub("", text.strip().lower())
        if not re.fullmatch(r"[a-z0-9][-/., a-z0-9]{3,30}", text):
            return {}
        text = " ".join(_MONTHS.get(field, field) for field in re.findall(r"q\d|\d+|[a-z]+", text))
        dates = [(name, _parse_with_strptime(text, form)) for name, form in _list_formats(_get_date_shape(text))]
    return {name: (day - datetime(1970, 1, 1)) // timedelta(microseconds=1) for name, day in dates if day}


def _get_date_shape(text: str) -> str:
    """Return `text` with 0 for each one or two digits, and b for a month's abbreviation."""
    return re.sub("[A-Z][a-z][a-z]", "b", re.sub(r"\d\d?", "0", text))


@lru_cache(maxsize=100)
def _list_formats(date_shape: str) -> list[tuple[str, str]]:
    """Return each inferred format whose dates have `date_shape`, after its name."""
    formats = [(forms[0], form) for forms in _INFERRED_FORMATS for form in forms]
    return [(name, form) for name, form in formats if _get_date_shape(date(2024, 1, 1).strftime(form)) == date_shape]


def _parse_with_strptime(text: str, time_format: str) -> datetime | None:
    """Return the time of `text` under `time_format`, or None if it does not match. A week is its first day."""
    if text.isdigit() and re.fullmatch("(%[YymdjHMS])+", time_format):
        # As a number, 01022024 has lost its zero.
        text = text.zfill(len(date(2000, 1, 1).strftime(time_format)))
    text = re.sub("[A-Za-z]{4,}", lambda word: _MONTHS.get(word[0].lower(), word[0]), text)
    time_format = time_format.replace("%Y", "%G") if "%V" in time_format else time_format
    try:
        if not re.search("%[UVW]", time_format) or re.search("%[aAuwdj]", time_format):
            return datetime.strptime(text, time_format)
        # strptime ignores a week's number unless a weekday comes with it. Sunday is 0 and Monday is 1.
        first_day = datetime.strptime(f"{text} {0 if '%U' in time_format else 1}", f"{time_format} %w")
        # Week 0 holds only the days before the year's first full week.
        return first_day if "%V" in time_format else max(first_day, datetime.strptime(text, time_format))
    except (ValueError, re.error):
        return None


def may_be_packed(numbers: Array) -> Array:
    """Return True where `numbers` are in the range of a year, or of digits such as 202401 or 20240131140000."""
    return np.searchsorted(_PACKED_BOUNDS, numbers, side="right") % 2 == 1


def read_epoch_counts(numbers: Array, given_format: str | None, zone: Any) -> dict[str, Array]:
    """Return the times of `numbers` in `zone` under `given_format`, or under each epoch whose range holds any."""
    readings = {}
    for name, epoch in EPOCH_FORMATS.items():
        in_range = np.bool_(name == given_format) if given_format else (numbers >= epoch.low) & (numbers < epoch.high)
        if in_range.any():
            exact = (numbers - epoch.at_1970) * epoch.unit
            # A fraction of a day is only precise to the second.
            exact = np.round(exact / SECOND) * SECOND if epoch.unit == DAY else np.floor(exact)
            times = np.where(in_range & (exact >= MIN_TIME) & (exact < MAX_TIME), exact, NO_TIME).astype(np.int64)
            # Unix time is in UTC. Day counts and SAS times belong to no zone.
            is_utc = epoch.unit < DAY and not epoch.at_1970
            readings[name] = convert_from_utc(times, zone) if zone and is_utc else times
    return readings


def mask_placeholders(times: Array) -> Array:
    """Return `times` with NO_TIME for placeholder dates and for years outside MIN_TIME to MAX_TIME."""
    if times.min() > 0 and times.max() < MAX_TIME:
        return times
    is_valid = (times >= MIN_TIME) & (times < MAX_TIME) & ~np.isin(times // DAY, _PLACEHOLDER_DAYS)
    return np.where(is_valid, times, NO_TIME)


def convert_from_utc(times: Array, zone: Any) -> Array:
    """Return the wall-clock times in `zone` of the UTC `times`, with NO_TIME for placeholders."""
    instants = pd.DatetimeIndex(mask_placeholders(times).view("M8[us]")).tz_localize("UTC")
    return np.asarray(instants.tz_convert(zone).tz_localize(None).to_numpy("M8[us]")).view(np.int64)
