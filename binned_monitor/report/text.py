"""Figures as text, for the terminal, the HTML report and the plots: numbers, bins and tables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable, Mapping, NamedTuple, TypeVar, Union

import numpy as np
from numpy.typing import ArrayLike

from binned_monitor.core.calendar import Calendar
from binned_monitor.core.formatting import format_number

NO_VALUE = "–"
# Beyond these, fixed decimals would be too long.
MAX_DECIMALS, MAX_MAGNITUDE = 8, 1e15

Item = TypeVar("Item")
Columns = Mapping[str, Union[str, Callable[[Any], Any]]]


class Cell(NamedTuple):
    text: str = ""
    detail: str = ""  # a smaller second line
    style: str = ""  # classes of style.css
    link: tuple[str, str] | None = None  # the series and segment of the chart that flag, or else text, leads to
    flag: str = ""  # a prominent third line


class Table(NamedTuple):
    """The first cell of a row is its heading."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    style: str = ""

    def __bool__(self) -> bool:
        return bool(self.rows)


def build_table(
    records: Sequence[Any], columns: Columns, title: str = "", notes: Sequence[str] = (), style: str = ""
) -> Table:
    """Return a Table with a row for each of records. A column without any text is omitted.

    Args:
        columns: by heading, a key of the records, whose floats all get the same decimals, or a function of a record.
            Either gives a Cell, text, a number or None.
        title, notes, style: the fields of Table.
    """
    cells = {}
    for heading, column in columns.items():
        values = [column(record) if callable(column) else record[column] for record in records]
        floats = [value for value in values if isinstance(value, float)]
        format_value = format_number if callable(column) else make_number_formatter(floats)
        cells[heading] = [_build_cell(value, format_value) for value in values]
    cells = {heading: column for heading, column in cells.items() if any(cell.text for cell in column)}
    return Table(title, list(cells), list(zip(*cells.values())), notes, style)


def _build_cell(value: Any, format_value: Callable[[Any], str]) -> Cell:
    if isinstance(value, (Cell, str)):
        return value if isinstance(value, Cell) else Cell(value)
    return Cell(NO_VALUE if value is None else f"{value:,}" if isinstance(value, int) else format_value(value))


def build_interval_cell(value: Any, low: Any, high: Any, format_value: Callable[[Any], str] | None = None) -> Cell:
    """Return a cell with value, and the interval from low to high if it exists. format_value formats all three."""
    format_value = format_value or make_number_formatter([value, low, high])
    ends = format_value(low), format_value(high)
    return Cell(format_value(value), "" if NO_VALUE in ends else " to ".join(ends))


def truncate(items: Sequence[Item], max_count: int, noun: str) -> tuple[Sequence[Item], list[str]]:
    """Return the first max_count of items, and a list with a note if that omits any. noun names the items."""
    note = f"Showing {max_count:,} of {len(items):,} {noun}. The JSON result or the CSV table has the rest."
    return items[:max_count], [note] if len(items) > max_count else []


def make_number_formatter(values: ArrayLike) -> Callable[[Any], str]:
    """Return a formatter with fixed decimals: three digits of the median of values, or two of their range if finer."""
    numbers = np.asarray(values, float)
    finite = numbers[np.isfinite(numbers)]
    median = np.median(np.abs(finite[finite != 0])) if finite.any() else 0.5
    decimals = max(2 - math.floor(math.log10(median)), 0)
    if len(finite) and 1e-6 * median < np.ptp(finite) < math.inf:
        decimals = max(decimals, 1 - math.floor(math.log10(np.ptp(finite))))
    are_counts = median > 1 and (finite % 1 == 0).all()

    def format_value(value: Any) -> str:
        if value is None or not math.isfinite(value):
            return NO_VALUE
        if decimals > MAX_DECIMALS or abs(value) >= MAX_MAGNITUDE:
            return f"{value:.3g}"
        precision = 0 if are_counts and value % 1 == 0 else decimals
        return f"{round(float(value), precision) + 0.0:,.{precision}f}"

    return format_value


def format_percent(proportion: float | None) -> str:
    return NO_VALUE if proportion is None else f"{format_number(100 * proportion)}%"


def format_transition(before: float | None, after: float | None) -> str:
    return f"{format_number(before, after)} → {format_number(after, before)}"


def format_period(calendar: Calendar) -> str:
    """Return the name of one bin of calendar, as in "week" or "2W"."""
    return calendar.frequency.given if calendar.frequency.period == "bin" else calendar.frequency.period


def format_bin_names(calendar: Calendar, bins: ArrayLike) -> list[str]:
    """Return the names of the bins of calendar."""
    return list(map(calendar.frequency.format_bin_name, calendar.format_labels(np.asarray(bins).tolist())))
