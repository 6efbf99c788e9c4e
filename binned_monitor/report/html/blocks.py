"""The elements that the template lays out, and their builders. Their text is plain, and the template escapes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from binned_monitor.core.arrays import Array, Records
from binned_monitor.core.formatting import format_count, join_words
from binned_monitor.evaluate.bins import ABSENT, EMPTY, OK, STATUSES, SeriesGrid
from binned_monitor.report.charts import (
    MAX_SPARSE_BINS,
    SECOND_LINE,
    Axis,
    Chart,
    Curve,
    build_line,
    build_time_chart,
    build_value_axis,
)
from binned_monitor.report.text import (
    Cell,
    Table,
    build_interval_cell,
    build_table,
    format_bin_names,
    format_period,
    make_number_formatter,
    truncate,
)

MAX_DRAWN_BINS, MAX_LISTED_BINS, SHADE_COUNT = 400, 260, 5
# How a panel is displayed: always, or only in print and once the reader opens it, or only once the reader opens it.
EXPANDED, PRINTED, COLLAPSED = "expanded", "printed", "collapsed"
WITHHELD_CELL = Cell("withheld", style="withheld")


class Panel(NamedTuple):
    """A section, or a part of one. It is false, and is omitted, if it has neither charts nor rows at any depth."""

    title: str
    text: Sequence[str] = ()
    blocks: Sequence[Panel | Table] = ()
    notes: Sequence[str] = ()
    charts: Sequence[Chart] = ()  # above the blocks, with one legend
    display: str = EXPANDED
    anchor: tuple[str, str] | None = None  # the series and segment that the charts show, for Cell.link
    subtitle: str = ""

    def __bool__(self) -> bool:
        return bool(self.charts) or any(self.blocks)


def iter_anchors(blocks: Sequence[Panel | Table]) -> Iterator[tuple[str, str]]:
    """Yield the anchors of the panels in blocks, at any depth."""
    for block in blocks:
        if isinstance(block, Panel):
            yield from [block.anchor] if block.anchor else iter_anchors(block.blocks)


def collapse_rows(table: Table, max_count: int, noun: str) -> list[Panel | Table]:
    """Return the first max_count rows of table, and a collapsed panel of the others. noun names one row."""
    rest = table._replace(title="", rows=table.rows[max_count:], notes=())
    panel = Panel(format_count(len(rest.rows), f"more {noun}"), blocks=[rest], display=PRINTED)
    return [table._replace(rows=table.rows[:max_count]), panel]


def build_heatmap(title: str, names: Sequence[str], get_entry: Callable[[str, str], tuple[str, float]]) -> Table:
    """Return a matrix of names by names. get_entry(row, column) gives a cell's text and its intensity, -1 to 1."""

    def build_cell(text: str, intensity: float) -> Cell:
        shade = math.ceil(abs(intensity) * SHADE_COUNT - 0.25)
        return Cell(text, style=f"shade{shade}{' negative' * (intensity < 0)}")

    rows = [[Cell(row), *(build_cell(*get_entry(row, column)) for column in names)] for row in names]
    return Table(title, ["", *names], rows, style="matrix")


def build_curve_chart(
    curve: Curve, size: str = "full", title: str = "", y: Axis | None = None, second: Curve | None = None
) -> Chart:
    """Return the chart of curve in size, with the line of second. title and the axis y are derived by default."""
    y, others = y or build_value_axis(curve, second or curve), [second] if second else []
    chart, notes = build_time_chart(_select_extremes(curve), y), []
    layers = [*chart.layers, *(layer for other in others for layer in build_line(_select_extremes(other), SECOND_LINE))]
    if rows := _format_bins(curve, (curve.figures.value < y.low) | (curve.figures.value > y.high)):
        values = join_words([f"{row['value']} ({row['name']}, {row['status']})" for row in rows])
        notes.append(f"Off the scale: {values}.")
    if len(curve.bins) > MAX_DRAWN_BINS:
        bins = format_count(len(curve.bins), curve.calendar.frequency.period)
        notes.append(f"The {bins} are drawn by the lowest and highest value of adjacent ones.")
    # A pointer can select a bin only if it is a few pixels wide.
    is_selectable = len(curve.bins) <= (MAX_DRAWN_BINS if size == "full" else MAX_SPARSE_BINS)
    rows, ends = _format_bins(curve, is_selectable), chart.x.normalize(curve.edges).tolist()
    tooltips = [(ends[row["index"]], ends[row["index"] + 1], _format_tooltip(row)) for row in rows]
    return chart._replace(title=title or chart.title, layers=layers, size=size, tooltips=tooltips, notes=notes)


def _select_extremes(curve: Curve) -> Curve:
    """Return curve with the lowest and highest bin of MAX_DRAWN_BINS runs, which bounds its size and hides no spike."""
    run_length = math.ceil(len(curve.bins) / MAX_DRAWN_BINS)
    runs = np.arange(len(curve.bins)) // run_length
    kept = np.union1d(*(np.lexsort((key, runs))[::run_length] for key in (curve.line, -curve.line)))
    figures, edges = SeriesGrid(*(array[kept] for array in curve.figures)), curve.edges[[0, *kept[1:], -1]]
    return curve._replace(bins=curve.bins[kept], edges=edges, figures=figures, line=curve.line[kept])


def _format_bins(curve: Curve, mask: Array | bool = True) -> Records:
    """Return the text of each bin of curve that has rows and is in mask, with its index."""
    figures, format_value, rows = curve.figures, make_number_formatter(curve.figures.value), []
    indices = np.flatnonzero(mask & (figures.status != EMPTY) & (figures.status != ABSENT))
    names = format_bin_names(curve.calendar, curve.bins[indices])
    for index, name, value, n, low, high, _, status in zip(indices, names, *(a[indices].tolist() for a in figures)):
        text, interval, *_ = build_interval_cell(value, low, high, format_value)
        row = {"name": name, "value": text, "interval": interval, "n": "" if math.isnan(n) else f"{n:,.0f}"}
        rows.append({**row, "status": "" if status == OK else STATUSES[status], "index": index})
    return rows


def _format_tooltip(row: dict[str, str]) -> str:
    value = f"{row['name']}: {row['value']}" + (row["interval"] and f" ({row['interval']})")
    return ", ".join(filter(None, [value, row["n"] and f"n = {row['n']}", row["status"]]))


def build_figures_panel(curve: Curve, title: str = "", max_bins: int = MAX_LISTED_BINS) -> Panel:
    """Return the collapsed table of the last max_bins non-empty bins of curve, under title."""
    period, indices = format_period(curve.calendar), np.flatnonzero(~np.isin(curve.figures.status, (EMPTY, ABSENT)))
    listed, notes = truncate(indices[::-1].tolist(), max_bins, "bins, the latest")
    columns = {period.capitalize(): "name", curve.label: "value", curve.interval_label: "interval"}
    rows = _format_bins(curve, np.isin(np.arange(len(curve.bins)), listed))
    table = build_table(rows, {**columns, "Rows counted": "n", "Note": "status"}, notes=notes, style="figures")
    return Panel(title or f"Figures by {period}", blocks=[table], display=COLLAPSED)
