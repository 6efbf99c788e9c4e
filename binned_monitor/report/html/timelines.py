"""The sections over time: each series in every frequency, estimates, segments and the volume of rows.

Each builder takes the Findings and returns a Panel, which is empty if the job lacks that feature.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np

from binned_monitor.checks.records import make_grid
from binned_monitor.core.formatting import format_count
from binned_monitor.evaluate.bins import EMPTY, UNDEFINED, WITHHELD
from binned_monitor.report.charts import (
    MAX_SPARSE_BINS,
    build_curve,
    build_grid_curve,
    build_value_axis,
    choose_segment_timeline,
)
from binned_monitor.report.findings import SEGMENT_ROLES, Findings, Series
from binned_monitor.report.html.blocks import (
    COLLAPSED,
    EXPANDED,
    MAX_LISTED_BINS,
    PRINTED,
    WITHHELD_CELL,
    Panel,
    build_curve_chart,
    build_figures_panel,
    collapse_rows,
)
from binned_monitor.report.text import (
    Cell,
    Columns,
    Table,
    build_interval_cell,
    build_table,
    format_period,
    format_transition,
    make_number_formatter,
    truncate,
)

MAX_SERIES, MAX_EXPANDED_SERIES, MAX_FREQUENCIES = 24, 4, 5
MAX_SEGMENT_COLUMNS, MAX_SEGMENT_SERIES, MAX_EXPANDED_SEGMENTS, MAX_DRAWN_SEGMENTS = 6, 20, 25, 6
MAX_FIGURE_COLUMNS = 5  # in one table, to fit a printed page
# The rows of all segments' tables of bins together, which would otherwise grow as segments × series × bins.
MAX_SEGMENT_BIN_ROWS = 6000
DIRECTION_TEXTS = {1: "higher is better", -1: "lower is better", 0: ""}


def build_series_section(findings: Findings) -> Panel:
    measures, notes = truncate(findings.list_series_by_severity(*SEGMENT_ROLES), MAX_SERIES, "series")
    notes += truncate(findings.timelines, MAX_FREQUENCIES, "frequencies")[1]
    panels = [_build_series_panel(findings, series) for series in measures]
    rest = [Panel(f"{panel.title} over time", (), [panel], display=PRINTED) for panel in panels[MAX_EXPANDED_SERIES:]]
    text = "A bin is partial if the rows cover only some of it, and pending, without alerts, while it waits for labels."
    return Panel("Over time", [text], [*panels[:MAX_EXPANDED_SERIES], *rest], notes)


def _build_series_panel(findings: Findings, series: Series) -> Panel:
    info, curves = series.info, [build_curve(findings, series, item) for item in findings.timelines[:MAX_FREQUENCIES]]
    sizes = ["full" if len(curve.bins) > MAX_SPARSE_BINS else "half" for curve in curves]
    if sizes.count("half") % 2:
        sizes[sizes.index("half")] = "full"
    figures, period = curves[0].figures, curves[0].calendar.frequency.period
    overall = make_number_formatter(figures.value)(series.overall.value[0, 0])
    text = f"{series.meaning} Over the entire period: {overall}."
    for status, reason in ((EMPTY, "there are no rows"), (UNDEFINED, info.undefined_reason)):
        if count := (figures.status == status).sum():
            text += f" No value in {format_count(count, period)}, as {reason}."
    optimum = DIRECTION_TEXTS[info.direction] if series.target is None else f"best at {series.target:g}"
    subtitle = " · ".join(filter(None, [series.name if info.role == "metric" else "", optimum]))
    charts, tables = list(map(build_curve_chart, curves, sizes)), list(map(build_figures_panel, curves))
    return Panel(info.title, [text], tables, charts=charts, anchor=(series.name, "all"), subtitle=subtitle)


def build_estimates_section(findings: Findings) -> Panel:
    (estimates, notes), panels = truncate(findings.list_series("estimate"), MAX_SERIES, "estimates"), []
    for series in estimates:
        metric = findings.series[series.name.rpartition("_")[0]]
        curve = build_curve(findings, series._replace(reference=metric.reference))._replace(label="Estimate")
        chart = build_curve_chart(curve, second=build_curve(findings, metric)._replace(label="Realised"))
        tables = [build_figures_panel(curve)]
        panels.append(Panel(metric.info.title, blocks=tables, charts=[chart], anchor=(series.name, "all")))
    text = "Estimates need only the probabilities. Where the lines diverge, a probability no longer means what it did."
    has_alert = {alert.series for alert in findings.open_alerts} & {series.name for series in estimates}
    return Panel("Estimated against realised", [text], panels, notes, display=EXPANDED if has_alert else PRINTED)


def build_volume_section(findings: Findings) -> Panel:
    rows, unlabelled = (
        build_grid_curve(findings, findings.primary.calendar, make_grid(findings.volumes[key]))._replace(label=label)
        for key, label in (("rows", "Rows"), ("unlabelled", "Without a label"))
    )
    panel = Panel("", blocks=[build_figures_panel(rows)], charts=[build_curve_chart(rows, second=unlabelled)])
    return Panel("Volume", ["The fewer rows a bin has, the wider its intervals."], [panel], display=PRINTED)


def build_segments_section(findings: Findings) -> Panel:
    measures, notes = truncate(findings.list_series_by_severity(*SEGMENT_ROLES), MAX_SEGMENT_SERIES, "series")
    columns, column_notes = truncate(_sort_segments(findings, measures), MAX_SEGMENT_COLUMNS, "segment columns")
    rows_per_segment = MAX_SEGMENT_BIN_ROWS // (sum(len(groups[:MAX_EXPANDED_SEGMENTS]) for groups in columns) or 1)
    bin_count = min(choose_segment_timeline(findings).calendar.size, MAX_SPARSE_BINS)
    drawn, chart_notes = truncate(measures, max(rows_per_segment // bin_count, 1), "series over time")
    max_bins = min(rows_per_segment // max(len(drawn), 1), MAX_LISTED_BINS)
    blocks: list[Panel | Table] = []
    for groups in columns:
        blocks += _iter_segment_tables(findings, groups, measures)
        blocks += [_build_segment_charts(findings, groups, series, max_bins) for series in drawn]
    text = (
        f"Each segment over the entire period, with {findings.interval_label}s and the levels before and since an open"
        " alert. Those with an alert come first, then the worst. A figure over too few rows is withheld."
    )
    return Panel("Segments", [text], blocks, notes + column_notes + chart_notes)


def _sort_segments(findings: Findings, measures: Sequence[Series]) -> list[list[int]]:
    """Return each segment column's groups: with an unexplained alert, then with any, then the worst in measures[0]."""
    alerted = {alert.group for alert in findings.open_alerts}
    unexplained = {alert.group for alert in findings.open_alerts if alert.explained_by is None}
    criteria = [series.compute_quality(series.overall.value[:, 0]) for series in measures[:1]]
    scores = np.nan_to_num([*criteria, -findings.group_row_counts], nan=np.inf).T
    keys = [(group not in unexplained, group not in alerted, *score) for group, score in enumerate(scores)]
    columns = [sorted(groups, key=keys.__getitem__) for groups in findings.list_segments().values()]
    return sorted(columns, key=lambda groups: keys[groups[0]][:2])


def _iter_segment_tables(findings: Findings, groups: list[int], measures: Sequence[Series]) -> Iterator[Panel | Table]:
    """Yield a row for each of groups. If measures do not fit the page, they are divided evenly among tables."""
    counts = findings.group_row_counts
    columns: Columns = {
        "Rows": lambda group: WITHHELD_CELL if np.isnan(counts[group]) else int(counts[group]),
        **{series.info.title: _make_cell_builder(findings, series) for series in measures},
    }
    width = math.ceil(len(columns) / math.ceil(len(columns) / MAX_FIGURE_COLUMNS))
    for start in range(0, len(columns), width):
        title = f"By {findings.groups[groups[0]].column}" + (", continued" if start else "")
        selected = dict(islice(columns.items(), start, start + width))
        table = build_table(groups, {"Segment": lambda group: findings.groups[group].value, **selected}, title)
        yield from collapse_rows(table._replace(style="stacked"), MAX_EXPANDED_SEGMENTS, "segment")


def _make_cell_builder(findings: Findings, series: Series) -> Callable[[int], Cell]:
    """Return a function that builds the cell of series for a group, with its most severe open alert in findings."""
    alerts = {alert.group: alert for alert in reversed(findings.open_alerts) if alert.series == series.name}
    figures = np.hstack([series.overall.value, series.overall.low, series.overall.high])
    # Similar segments need no more decimals than their intervals can distinguish.
    format_value = make_number_formatter(figures)

    def build_cell(group: int) -> Cell:
        is_withheld, (value, low, high) = series.overall.status[group, 0] == WITHHELD, figures[group]
        cell = WITHHELD_CELL if is_withheld else build_interval_cell(value, low, high, format_value)
        if not (alert := alerts.get(group)):
            return cell
        levels = "Alert" if None in (alert.reference, alert.value) else format_transition(alert.reference, alert.value)
        flag = f"{levels} since {findings.primary.calendar.frequency.format_bin_name(alert.since)}"
        return cell._replace(style="" if alert.is_severe else "warned", link=(alert.series, alert.segment), flag=flag)

    return build_cell


def _build_segment_charts(findings: Findings, groups: list[int], series: Series, max_bins: int) -> Panel:
    timeline, names = choose_segment_timeline(findings), [findings.groups[group].value for group in groups]
    curves = [build_curve(findings, series, timeline, group) for group in groups[:MAX_EXPANDED_SEGMENTS]]
    drawn_names, notes = truncate(names, MAX_DRAWN_SEGMENTS, "segments as charts")
    y = build_value_axis(*curves[:MAX_DRAWN_SEGMENTS])
    charts = [build_curve_chart(curve, "half", name, y) for name, curve in zip(drawn_names, curves)]
    tables = [build_figures_panel(curve, f"Figures for {name}", max_bins) for name, curve in zip(names, curves)]
    title = f"{series.info.title} by {findings.groups[groups[0]].column} and {format_period(timeline.calendar)}"
    return Panel(title, blocks=[Panel("", (), tables, notes, charts)], display=COLLAPSED)
