"""Result.plot: timelines as a matplotlib figure."""

from __future__ import annotations

import io
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from binned_monitor.core.arrays import Array
from binned_monitor.core.errors import MonitorError, import_extra
from binned_monitor.core.formatting import format_suggestion
from binned_monitor.report.charts import (
    DOTTED_LINE,
    PERIOD_LABELS,
    Chart,
    build_curve,
    build_time_chart,
    build_value_axis,
)
from binned_monitor.report.findings import MEASURE_ROLES, SEGMENT_ROLES, Findings, Series, Timeline
from binned_monitor.report.text import format_period

MAX_SEGMENT_LINES, TICK_AREA_WIDTH = 10, 320
PEN_COLORS = {"first": "#1f5490", "pale": "#c3d6ec", "ink": "#1d2733", "grey": "#56616e", "red": "#a8261d"}
PERIOD_COLORS = dict(zip(PERIOD_LABELS, ("#e8ebef", "#c4cad2", "#f9e2de", "#fbedc6", "#e9e4f3")))
LINE_WIDTHS = {"thin": 0.9, "regular": 1.1, "thick": 2}
MARKERS = {"dot": ".", "ring": "o", "square": "s"}


def plot_timelines(findings: Findings, names: str | Sequence[str] | None, frequency: str | None, by: str | None) -> Any:
    """Return a Figure of findings with a row for each series and a column for each frequency. See Result.plot."""
    figure_module = import_extra("matplotlib.figure", "plot")
    rows = [(series, _select_timelines(findings, series, frequency)) for series in _select_series(findings, names, by)]
    all_groups = [0] if by is None else _select_segments(findings, by)
    groups, column_count = sorted(all_groups[:MAX_SEGMENT_LINES]), max(len(timelines) for _, timelines in rows)
    # A Figure that pyplot does not manage needs no display, and is freed with its last reference.
    figure = figure_module.Figure((max(4.2 * column_count, 8.5), 2.4 * len(rows) + 0.7), constrained_layout=True)
    figure._repr_png_ = partial(_render_png, figure)
    for row_index, (series, timelines) in enumerate(rows):
        for index, timeline in enumerate(timelines, row_index * column_count + 1):
            axes = figure.add_subplot(len(rows), column_count, index)
            curves = [build_curve(findings, series, timeline, group) for group in groups]
            y = build_value_axis(*curves)
            for rank, (group, curve) in enumerate(zip(groups, curves)):
                # matplotlib omits a label that starts with an underscore from the legend.
                label = " " + _escape_math(findings.groups[group].name) if group else curve.label
                _draw_chart(axes, build_time_chart(curve._replace(label=label), y), f"C{rank}" if group else None)
            axes.set_title(_escape_math(f"{series.info.title} by {format_period(curve.calendar)}"), loc="left", size=10)
    entries = {label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels())}
    note = f"{len(groups)} of {len(all_groups)} segments: those with an alert, then the largest"
    note = note if len(all_groups) > len(groups) else ""
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=5, frameon=False, fontsize=8, title=note)
    return figure


def _render_png(figure: Any) -> bytes:
    """Return figure as PNG, which lets a notebook show it even if pyplot was never imported."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _validate_choice(parameter: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        advice = format_suggestion(value, choices) if choices else "The job has none."
        raise MonitorError(f"{parameter} {value!r} is not in this result. {advice}")


def _select_series(findings: Findings, names: str | Sequence[str] | None, by: str | None) -> list[Series]:
    default = [series.name for series in findings.list_series(*(MEASURE_ROLES if by is None else SEGMENT_ROLES))]
    names = default if names is None else [names] if isinstance(names, str) else list(names)
    for name in names:
        _validate_choice("series" if by is None else "By segment, series", name, default if by else findings.series)
    if not names or not findings.primary.calendar.size:
        raise MonitorError("There is nothing to plot: the result has no series, or no row with a usable time.")
    return [findings.series[name] for name in names]


def _select_timelines(findings: Findings, series: Series, frequency: str | None) -> list[Timeline]:
    """Return the timelines that have series, or only the one of frequency."""
    timelines = {item.calendar.frequency.given: item for item in findings.timelines if series.name in item.grids}
    if frequency is None:
        return list(timelines.values())
    _validate_choice(f"For {series.name!r}, frequency", frequency, timelines)
    return [timelines[frequency]]


def _select_segments(findings: Findings, column: str) -> list[int]:
    """Return the groups of the segment column: those with an open alert first, then the largest."""
    _validate_choice("by: the segment column", column, findings.list_segments())
    alerted, row_counts = {alert.group for alert in findings.open_alerts}, np.nan_to_num(findings.group_row_counts)
    return sorted(findings.list_segments()[column], key=lambda group: (group not in alerted, -row_counts[group]))


def _draw_chart(axes: Any, chart: Chart, segment_color: str | None) -> None:
    """Draw chart on axes. A segment shares them with others, so it is drawn in segment_color and without intervals."""
    for style, *ends in chart.periods:
        axes.axvspan(*_to_datetimes(ends), facecolor=PERIOD_COLORS[style], zorder=0, label=PERIOD_LABELS[style])
    for pen, times, y, label, bottom in chart.visible_layers:
        x, color = _to_datetimes(times), segment_color or PEN_COLORS[pen.color]
        if pen.shape in MARKERS:
            face = color if pen.shape == "dot" else "white"
            axes.plot(x, y, MARKERS[pen.shape], color=color, markerfacecolor=face, markersize=4, label=label)
        elif pen.shape == "line" and pen != DOTTED_LINE:  # The naive answer would crowd these small panels.
            axes.plot(x, y, color=color, linestyle=pen.dash, linewidth=LINE_WIDTHS[pen.width], label=label)
        elif pen.shape == "area" and not segment_color:
            axes.fill_between(x, bottom, y, facecolor=color, label=label)
    ticks = dict(chart.x.fit_ticks(TICK_AREA_WIDTH))
    axes.set_xticks(_to_datetimes(list(ticks)), list(ticks.values()))
    axes.set(xlim=_to_datetimes([chart.x.low, chart.x.high]), ylim=(chart.y.low, chart.y.high))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def _to_datetimes(times: ArrayLike) -> Array:
    return np.asarray(times).astype(np.int64).astype("M8[us]")


def _escape_math(text: str) -> str:
    """matplotlib parses text between two dollar signs as a formula."""
    return text.replace("$", r"\$")
