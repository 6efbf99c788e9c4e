"""Converts a timestamp column of any dtype to wall-clock times, under one format for all its rows."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from binned_monitor.core.arrays import Array
from binned_monitor.core.calendar import DAY, EPOCH_FORMATS, YEAR
from binned_monitor.core.names import normalize_category
from binned_monitor.parse.columns import (
    REPETITION_SAMPLE_SIZE,
    expand_to_rows,
    factorize_column,
    get_objects,
    get_stored_numbers,
)
from binned_monitor.parse.format_counts import TimeFormatCounts, count_true
from binned_monitor.parse.time_formats import choose_time_format, count_format_matches
from binned_monitor.parse.time_text import (
    DIGITS_TO_ZERO,
    ISO_DATE,
    MAX_TIME,
    NO_TIME,
    YEAR_FIRST,
    convert_from_utc,
    get_date_format,
    mask_placeholders,
    may_be_packed,
    read_epoch_counts,
    read_text_times,
)

# A row within this distance of 1970-01-01 makes that a real date. It covers yearly and five-yearly tables.
NEAR_EPOCH = int(6 * YEAR)
# The reading of values that are stored as times. They need no format, and may share a column with text in any one.
_STORED = "stored"
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d($|[T ]\d\d:\d\d(:\d\d(\.\d+)?)?)(?P<zone>Z|[-+]\d\d:?\d\d|)")


class Times(NamedTuple):
    values: Array  # wall-clock microseconds since 1970, or NO_TIME
    bounds: tuple[int, int] | None = None  # the first and the last, if they are known and every row has a time


def parse_timestamps(
    column: pd.Series,
    given_format: str | None = None,
    inferred_format: str | None = None,
    zone: Any = None,
    keep_epoch: bool = False,
) -> tuple[Times, TimeFormatCounts]:
    """Return the times of `column`, and counts of the rows that each format reads.

    Args:
        column: One or more rows.
        given_format: TIMESTAMP_FORMAT. No other format is then tried.
        inferred_format: The format chosen for the table. If None, the one that reads most rows of `column`.
        zone: TIMEZONE, to which times with an offset are converted.
        keep_epoch: Whether 1970-01-01 is a date, and not a placeholder.
    """
    readings = _read_column(column, given_format, zone)
    stored = readings.pop(_STORED, None)
    counts = TimeFormatCounts(count_format_matches(column, readings))
    times = readings.get(inferred_format or choose_time_format(counts) or "")
    if stored is not None:
        times = stored if times is None else np.maximum(times, stored)
    if times is None:
        return Times(np.full(len(column), NO_TIME)), counts
    first, last = int(times.min()), int(times.max())
    if first > NEAR_EPOCH and last < MAX_TIME:
        return Times(times, (first, last)), replace(counts, far_from_epoch=len(times))
    times = mask_placeholders(times)
    # West of Greenwich the epoch falls on the day before.
    is_on_epoch, is_near = ((times >= -distance) & (times < distance) for distance in (DAY, NEAR_EPOCH))
    counts = replace(
        counts,
        on_epoch=count_true(is_on_epoch),
        near_epoch=count_true(is_near & ~is_on_epoch),
        far_from_epoch=count_true(~is_near & (times != NO_TIME)),
    )
    return Times(times if keep_epoch else np.where(is_on_epoch, NO_TIME, times)), counts


def _read_column(column: pd.Series, given_format: str | None, zone: Any) -> dict[str, Array]:
    """Return the times of `column` under each format that applies. Values that repeat are parsed once."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    if column.dtype.kind == "M":
        return {_STORED: _read_datetime_dtype(column, zone)}
    if _is_arrow(column) and (readings := _cast_iso_text(column, given_format, zone)):
        return readings
    # Times with a zone are not counted: they are equal at one instant, whatever their wall-clock time.
    first_values = column.iloc[:REPETITION_SAMPLE_SIZE].tolist()
    sample = [value for value in first_values if type(value) in (str, date, int, float)]
    if 2 * len(set(sample)) >= len(sample) and not isinstance(column.dtype, pd.CategoricalDtype):
        return _read_values(column, given_format, zone)
    codes, values = factorize_column(column)
    readings = _read_values(pd.Series(values, dtype=values.dtype), given_format, zone) if len(values) else {}
    return {name: expand_to_rows(times, codes, NO_TIME) for name, times in readings.items()}


def _is_arrow(column: pd.Series) -> bool:
    return str(getattr(column.dtype, "storage", "")).startswith("pyarrow")


def _cast_iso_text(column: pd.Series, given_format: str | None, zone: Any) -> dict[str, Array]:
    """Return the reading of `column` if Arrow or numpy can cast all of it as ISO 8601 text, which is much faster."""
    first = _ISO_TIME.fullmatch(str(column.iloc[0]))
    if not first or get_date_format(given_format or ISO_DATE) != ISO_DATE:
        return {}
    name = given_format or YEAR_FIRST
    if _is_arrow(column):
        with suppress(AttributeError, ValueError, NotImplementedError):
            return {name: _cast_with_arrow(column, first["zone"], zone)}
    if zone and first["zone"]:
        return {}
    with suppress(TypeError, ValueError):
        texts, end = column.to_numpy(object).tolist(), first.start("zone")
        if "".join(texts).translate(DIGITS_TO_ZERO) == first[0].translate(DIGITS_TO_ZERO) * len(texts):
            return {name: np.array([text[:end] for text in texts], "M8[us]").view(np.int64)}
    return {}


def _cast_with_arrow(column: pd.Series, offset: str, zone: Any) -> Array:
    """Return the times in `zone` of `column`. Raises ValueError unless all are ISO text with a suffix like `offset`."""
    strings = (column.str[: -len(offset)] if offset else column).array.__arrow_array__()
    times: Array = strings.cast("timestamp[us]").to_numpy().view(np.int64)
    if not offset:
        return times
    is_uniform = column.str.endswith(offset).all()
    codes, offset_texts = (0, [offset]) if is_uniform else pd.factorize(column.str[-len(offset) :])
    offsets = np.array([datetime.strptime(text, "%z").utcoffset() for text in offset_texts], "m8[us]").view(np.int64)
    if not zone:
        return times
    return convert_from_utc(np.where(mask_placeholders(times) == NO_TIME, NO_TIME, times - offsets[codes]), zone)


def _read_values(column: pd.Series, given_format: str | None, zone: Any) -> dict[str, Array]:
    if readings := _cast_iso_text(column, given_format, zone):
        return readings
    numbers = get_stored_numbers(column)
    if numbers is not None:
        is_packed = not given_format and (numbers[may_be_packed(numbers)] % 1 == 0).any()
        if given_format in (None, *EPOCH_FORMATS) and not is_packed:
            return read_epoch_counts(numbers, given_format, zone)
        if re.fullmatch(r"%[YG]\.%[mUVW]", given_format or ""):
            # As a number, 2024.10 has lost its zero.
            column = pd.Series([f"{number:.2f}" for number in numbers])
    values = get_objects(column)
    if pd.api.types.infer_dtype(values) == "string" and "".join(values.tolist()).isprintable():
        return read_text_times(values, given_format, zone)
    # Times may share a column with numbers and text, as they do in a spreadsheet.
    texts = np.array([_get_text(value) for value in values], object)
    is_stored = np.array([isinstance(value, date) for value in values])
    readings = read_text_times(np.where(is_stored, "", texts), given_format, zone)
    stored = read_text_times(np.where(is_stored, texts, ""), ISO_DATE, zone)
    return {**readings, _STORED: stored[ISO_DATE]} if stored else readings


def _get_text(value: object) -> str:
    """Return `value` as one line of text. A float such as 2024.1 has none, as it may be January or October."""
    is_fractional_year = isinstance(value, float) and 1900 < value < 2100 and value % 1
    return "" if is_fractional_year else normalize_category(value).replace("\n", " ")


def _read_datetime_dtype(column: pd.Series, zone: Any) -> Array:
    arrow_type = getattr(column.dtype, "pyarrow_dtype", None)
    stored_zone = getattr(column.dtype if arrow_type is None else arrow_type, "tz", None)
    if arrow_type is not None:
        stored = column.array.__arrow_array__().to_numpy()
    else:
        stored = np.asarray(column.array if stored_zone is None else column.array.tz_convert(None))
    if stored.dtype == "M8[ns]":
        # Dividing is several times faster than numpy's cast. NaT becomes a time in 1677, which is not supported.
        times = stored.view(np.int64) // 1000
    else:
        times = stored.astype("M8[us]", copy=False).view(np.int64)
    if stored_zone is None:
        return times
    written = mask_placeholders(convert_from_utc(times, stored_zone))
    # A placeholder may have its date in the stored zone, and TIMEZONE would move it off that date.
    return convert_from_utc(np.where(written == NO_TIME, NO_TIME, times), zone) if zone else written
