"""ModelOp Center's Python runtime: completes a job from the model's schema, and repairs its assets.

The platform passes a JSON asset through pandas.read_json, which changes times and decimals.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from binned_monitor.config.build import build_config
from binned_monitor.config.job_config import JobConfig
from binned_monitor.config.schema import PlatformJob
from binned_monitor.core.arrays import Array
from binned_monitor.core.calendar import DAY, EPOCH_FORMATS, SECOND, YEAR
from binned_monitor.core.errors import MonitorError, TooManySegmentsError
from binned_monitor.core.formatting import format_values
from binned_monitor.inference.schema import build_config_from_schema
from binned_monitor.io.headers import find_column_index
from binned_monitor.io.tables import open_source
from binned_monitor.parse.format_counts import is_rare
from binned_monitor.parse.time_formats import get_future_limit
from binned_monitor.parse.time_text import PACKED_DATE, may_be_packed
from binned_monitor.parse.timestamps import parse_timestamps
from binned_monitor.pipeline import run_job
from binned_monitor.result import Result

# The number of evenly spaced rows from which to tell what read_json did to a column.
SAMPLE_SIZE = 1000
# read_json takes a long integer for Unix time. This is the unit, in microseconds, that each packed format gets.
_PACKED_FORMAT_UNITS = {"%Y%m%d%H%M%S": 1, "%Y%m%d%H%M": 1000, "%Y%m%d%H": SECOND}
# read_json converts only the columns with these names.
_DATE_COLUMN_NAME = re.compile("date|datetime|modified|timestamp.*|.*_at|.*_time", re.IGNORECASE)


def run_platform_job(job: PlatformJob, monitored: Any, reference: Any) -> Result:
    """Return the result of `job` on the `monitored` table and the `reference` table, which may be None."""
    field_names, sources = [field.name for field in job.schema.fields], []
    if field_names:
        given = build_config(job.parameters, complete=False)
        sources = [
            open_source(table, given, field_names, None) for table in (monitored, reference) if table is not None
        ]
    config = build_config_from_schema(job, sources)
    optional_labels = [field.name for field in job.schema.fields if field.is_optional and field.name in config.labels]
    monitored, notes = _repair_asset(monitored, config, optional_labels)
    reference, reference_notes = _repair_asset(reference, config, optional_labels)
    notes += [f"In the reference: {note}" for note in reference_notes]
    try:
        return run_job(monitored, config.resolve(notes, needs_report_tables=False), reference).result
    except TooManySegmentsError as error:
        if "SEGMENT_COLUMNS" not in config.from_schema:
            raise
        # Dropping protected groups unasked could hide a degradation in one, so the user must choose.
        raise TooManySegmentsError(
            f"{error}\nThe model's schema gave SEGMENT_COLUMNS: {format_values(config.segment_columns, 20)}."
            " Set it to fewer of them, or to [] for none."
        ) from None


def _repair_asset(table: Any, config: JobConfig, optional_labels: list[str]) -> tuple[Any, list[str]]:
    """Return `table` with what it lost on its way to a DataFrame, and notes on that. The original is not changed."""
    if not isinstance(table, pd.DataFrame) or not len(table.columns):
        return table, []
    names = list(table.columns)
    # Outcomes that have not arrived are often left out as a column. That is a job without labels, not a mistake.
    repaired: dict[Any, Any] = {name: np.nan for name in optional_labels if find_column_index(name, names) is None}
    notes = [f"The data lacks the optional label {name!r}, so no row has an outcome." for name in repaired]
    # Only a comparison for equality or with a cut point notices an error in the last digit.
    compared = [*config.segmented_columns, *config.special_values]
    if config.threshold is not None:
        compared += [*config.scores, *config.probabilities.values(), *config.challengers]
    for index in {find_column_index(name, names) for name in compared}:
        if index is not None and (numbers := _restore_decimals(table.iloc[:, index])) is not None:
            repaired[names[index]] = numbers
    index = find_column_index(config.timestamp_column, names)
    times = None if index is None else _restore_times(table.iloc[:, index], config.timestamp_format, notes)
    if index is not None and times is not None:
        repaired[names[index]] = times
    table = table.copy() if repaired else table
    for name, values in repaired.items():
        table[name] = values
    return table, notes


def _restore_decimals(column: pd.Series) -> Array | None:
    """Return `column` with 0.3 in place of 0.30000000000000004, or None if it shows no such error."""

    def round_near_decimals(values: Array) -> Array:
        with np.errstate(all="ignore"):
            rounded = values.round(6)
            return np.where(np.abs(rounded - values) <= 2 * np.finfo(float).eps * np.abs(values), rounded, values)

    if column.dtype != np.float64:
        return None
    sample = _take_sample(column).to_numpy()
    return None if (round_near_decimals(sample) == sample).all() else round_near_decimals(column.to_numpy())


def _restore_times(column: pd.Series, time_format: str | None, notes: list[str]) -> Array | None:
    """Return the values that `column` held before read_json misread them, or None if it did not.

    `time_format` is TIMESTAMP_FORMAT. An assumption is appended to `notes`. What cannot be undone is an error.
    """
    has_times = isinstance(column.dtype, np.dtype) and column.dtype.kind == "M"
    if not has_times or not _DATE_COLUMN_NAME.fullmatch(str(column.name)) or (sample := _take_sample(column)).empty:
        return None
    if unit := _find_numeric_unit(sample.to_numpy("M8[us]").view(np.int64), time_format):
        return np.where(column.isna(), np.nan, column.to_numpy("M8[us]").view(np.int64) / unit)
    time_format = time_format or ""
    if re.fullmatch("%[YG][-/.]%[UVW]", time_format) and (sample.dt.day == 1).all():
        # Weeks 1 to 12 were read as months.
        return np.asarray(column.dt.strftime(f"%Y{time_format[2]}%m"))
    if re.match("%y[-/. ]|%Y[-/.]%d", time_format):
        raise MonitorError(
            f"Column {column.name!r} arrived as times, so TIMESTAMP_FORMAT {time_format!r} cannot be applied. The"
            " platform misreads such dates in a JSON asset. Write them as 2024-04-03 and unset TIMESTAMP_FORMAT, or use"
            " a CSV asset."
        )
    is_day_first = re.match("%-?d[-/. ]%-?m", time_format) is not None
    if time_format and not is_day_first:
        return None
    is_swapped = _detect_swap(sample.to_numpy("M8[D]"))
    # pandas 1 reads each date month first if it can. Later versions keep the order that the first row proves.
    is_pandas_1 = pd.__version__.startswith("1.")
    if is_swapped is None and is_day_first:
        is_swapped = is_pandas_1 or sample.iloc[0].day <= 12
    elif is_swapped is None and is_pandas_1:
        notes.append(
            f"Column {column.name!r} arrived as times, so a date such as 03/04/2024 in a JSON asset has been read as"
            " 4 March. Set TIMESTAMP_FORMAT to the asset's format, such as '%d/%m/%Y' or '%Y-%m-%d'."
        )
    if not is_swapped:
        return None
    notes.append(f"In column {column.name!r}, the platform had read day-first dates month first. That was undone.")
    days = column.to_numpy("M8[D]")
    return np.asarray(column.to_numpy() + (_swap_day_and_month(days) - days))


def _take_sample(column: pd.Series) -> pd.Series:
    return column.iloc[:: len(column) // SAMPLE_SIZE + 1].dropna()


def _find_numeric_unit(times: Array, time_format: str | None) -> float | None:
    """Return the unit, in microseconds, under which read_json made `times` from numbers, if it evidently did."""
    if time_format in EPOCH_FORMATS and EPOCH_FORMATS[time_format].unit < DAY:
        return EPOCH_FORMATS[time_format].unit
    for name, unit in _PACKED_FORMAT_UNITS.items():
        # Ten digits give times around 2034, which are not suspect in themselves.
        if (time_format == name or (time_format is None and unit < SECOND)) and may_be_packed(times // unit).any():
            packed = parse_timestamps(pd.Series(times // unit))[1].formats.get(PACKED_DATE)
            if packed and packed.row_count > 0.9 * len(times):
                return unit
    # SAS seconds become times ten years ahead. As numbers, they get the error that names the formats that fit.
    is_sas_like = get_future_limit() < np.median(times) and times.max() < get_future_limit() + 9 * YEAR
    return SECOND if time_format is None and is_sas_like and (times % DAY).any() else None


def _swap_day_and_month(days: Array) -> Array:
    """Return `days` with day and month exchanged wherever the day is at most 12."""
    years, months = days.astype("M8[Y]").astype("M8[M]"), days.astype("M8[M]")
    day_indices, month_indices = (days - months).astype(np.int64), (months - years).astype(np.int64)
    return np.where(day_indices < 12, (years + day_indices).astype("M8[D]") + month_indices, days)


def _detect_swap(days: Array) -> bool | None:
    """Return whether day and month are exchanged in `days`, or None if the rows do not show it.

    Days after the 12th cannot be misread. The right reading keeps the others within a month of their range, and keeps a
    sorted table sorted.
    """
    readings = (days, _swap_day_and_month(days))
    certain = days[(days - days.astype("M8[M]")).astype(np.int64) >= 12]
    # A few such days among monthly rows, each on the 1st, would make those look like the first days of January.
    if is_rare(len(certain), len(days) - len(certain)):
        return None
    first, last = certain.min() - 31, certain.max() + 31
    outlier_counts = [len(np.unique(reading[(reading < first) | (reading > last)])) for reading in readings]
    steps = [np.diff(reading).astype(np.int64) for reading in readings]
    reversal_counts = [min(np.count_nonzero(step < 0), np.count_nonzero(step > 0)) for step in steps]
    for as_read, as_swapped in (outlier_counts, reversal_counts):
        if max(as_read, as_swapped) >= 3 + 4 * min(as_read, as_swapped):
            return bool(as_read > as_swapped)
    return None
