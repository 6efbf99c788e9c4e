"""The dict that ModelOp Center shows: plain values in the order of its headings, truncated to a size limit."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from binned_monitor.config.job_config import make_flat_keys
from binned_monitor.core.arrays import Array, Records, to_optional_float
from binned_monitor.core.formatting import format_count, join_words
from binned_monitor.evaluate.bins import OK, PENDING, SeriesGrid
from binned_monitor.report.findings import MEASURE_ROLES, SEGMENT_ROLES, Findings, Timeline
from binned_monitor.report.tables import build_tables

# The documented limit is 5 MB of JSON. The remainder is for the notes that say what was truncated.
MAX_BYTES, MAX_TABLE_BYTES = 4_950_000, 1_500_000
# The longest float with the brackets, quotes and commas of a point; and the keys and punctuation of a graph.
POINT_BYTES, GRAPH_BYTES = 24 + 8, 100
# The proportion of the graphs' budget that the timelines may take, and that of a length that each truncation keeps.
TIMELINE_PROPORTION, TRUNCATION_FACTOR = 0.85, 0.95


class _Graph(NamedTuple):
    title: str
    y_label: str
    times: Array
    lines: Mapping[str, Array]

    def count_bytes(self, bin_count: int) -> int:
        """Return an upper bound on the JSON size of to_dict(bin_count), and of its key."""
        point_count = int(np.isfinite([line[::-1][:bin_count] for line in self.lines.values()]).sum())
        text_size = len(json.dumps([self.title, self.title, self.y_label, [(name, []) for name in self.lines]]))
        return GRAPH_BYTES + text_size + (point_count and point_count * (POINT_BYTES + len(self.times[0])))

    def to_dict(self, bin_count: int) -> dict[str, Any]:
        """Return the platform's chart of the last bin_count bins."""
        start, data = max(len(self.times) - bin_count, 0), {}
        for name, line in self.lines.items():
            data[name] = np.column_stack([self.times[start:], line[start:]])[np.isfinite(line[start:])].tolist()
        return _build_chart(self.title, "Time", self.y_label, data)


def build_modelop_dict(findings: Findings) -> dict[str, Any]:
    """Return findings as the dict that metrics() yields."""
    series_keys = make_flat_keys(series.name for series in findings.list_series(*MEASURE_ROLES, "drift"))
    flat_values, reliability = {}, {}
    for name, key in series_keys.items():
        flat_values[f"{key}_overall"] = to_optional_float(findings.series[name].overall.value[0, 0])
        flat_values[f"{key}_latest"] = _find_latest_value(findings.primary.grids[name])
    if "reliability" in findings.tables:
        points = [[record["probability"], record["observed"]] for record in findings.tables["reliability"]]
        lines = {"model": points, "ideal": [[0, 0], [1, 1]]}
        reliability["reliability_graph"] = _build_chart("Reliability", "Mean probability", "Share true", lines)
    tables = _truncate_tables(build_tables(findings))

    budget = MAX_BYTES - len(json.dumps([findings.verdict, flat_values, reliability, tables]))
    timelines = dict(_build_timeline_graph(findings, timeline) for timeline in findings.timelines)
    details = dict(_iter_detail_graphs(findings, series_keys, next(iter(timelines.values())).times))
    charts, size = _truncate_graphs(timelines, TIMELINE_PROPORTION * budget, "the timelines", tables["notes"])
    charts.update(_truncate_graphs(details, budget - size, "the graphs after the timelines", tables["notes"])[0])
    # There can be hundreds of flat values, which serve threshold tables more than readers, so they come last.
    return {**findings.verdict, **charts, **reliability, **tables, **flat_values}


def _find_latest_value(grid: SeriesGrid) -> float | None:
    """Return the overall value in the last complete bin of grid, or else in a partial one, or else in a pending one."""
    values, status = grid.value[0], grid.status[0]
    candidates = np.concatenate([values, values[status != PENDING], values[status == OK]])
    return next(map(float, candidates[np.isfinite(candidates)][::-1]), None)


def _build_chart(title: str, x_label: str, y_label: str, data: dict[str, Any]) -> dict[str, Any]:
    return {"title": title, "x_axis_label": x_label, "y_axis_label": y_label, "data": data}


def _get_lines(findings: Findings, timeline: Timeline, *roles: str) -> dict[str, Array]:
    return {series.name: timeline.grids[series.name].value[0] for series in findings.list_series(*roles)}


def _build_timeline_graph(findings: Findings, timeline: Timeline) -> tuple[str, _Graph]:
    name, given = timeline.calendar.frequency.name, timeline.calendar.frequency.given
    title = f"{name.capitalize()} metrics" if name.endswith("ly") else f"Metrics by {given}"
    times, lines = np.array(timeline.calendar.format_labels(), object), _get_lines(findings, timeline, *MEASURE_ROLES)
    return f"{findings.asset}_time_line_graph_{name}", _Graph(title, "Value", times, lines)


def _iter_detail_graphs(findings: Findings, keys: Mapping[str, str], times: Array) -> Iterator[tuple[str, _Graph]]:
    """Yield the other graphs with their keys. keys are those of the series, and times label the primary bins."""
    primary, measures = findings.primary, findings.list_series(*SEGMENT_ROLES)
    for series in measures:
        grid, reference = primary.grids[series.name], np.full(len(times), series.reference[0])
        optional = {"low": grid.low[0], "high": grid.high[0], "reference": reference, "naive": grid.naive[0]}
        lines = {"value": grid.value[0], **{key: line for key, line in optional.items() if np.isfinite(line).any()}}
        yield f"{keys[series.name]}_detail_graph", _Graph(series.info.title, series.name, times, lines)
    segments = findings.list_segments(include_empty=True)
    for series in measures[:1]:
        for column, key in make_flat_keys(segments).items():
            lines = {
                findings.groups[group].value: primary.grids[series.name].value[group] for group in segments[column]
            }
            yield f"{key}_segment_graph", _Graph(f"{series.info.title} by {column}", series.name, times, lines)
    yield "volume_graph", _Graph("Rows", "Rows", times, findings.volumes)
    if distances := _get_lines(findings, primary, "drift"):
        yield "drift_graph", _Graph("Drift from the reference", "Distance", times, distances)
        yield "missing_graph", _Graph("Missing values", "Share", times, _get_lines(findings, primary, "missing"))


def _find_length(length: int, count_bytes: Callable[[int], int], max_bytes: float) -> tuple[int, int]:
    """Reduce length until count_bytes(length) is at most max_bytes, or to 0. Return the length and that size."""
    while (size := count_bytes(length)) > max_bytes and length:
        length = int(TRUNCATION_FACTOR * length)
    return length, size


def _truncate_tables(tables: dict[str, Records]) -> dict[str, Records]:
    """Return copies of tables, of which the longest may lose their last rows. The table `notes` then says so."""

    def copy_rows(row_count: int) -> dict[str, Records]:
        return {key: [dict(record) for record in records[:row_count]] for key, records in tables.items()}

    max_length = max(map(len, tables.values()))
    length, _ = _find_length(max_length, lambda row_count: len(json.dumps(copy_rows(row_count))), MAX_TABLE_BYTES)
    truncated = copy_rows(length)
    if keys := [key for key, records in tables.items() if len(records) > length]:
        note = f"To keep this result small, it holds the first {format_count(length, 'row')} of {join_words(keys)}."
        truncated["notes"].append({"note": note})
    return truncated


def _truncate_graphs(graphs: dict[str, _Graph], budget: float, title: str, notes: Records) -> tuple[Any, int]:
    """Return the charts of graphs without the oldest bins that exceed budget, and their size. Cuts extend notes."""

    def count_bytes(bin_count: int) -> int:
        return sum(graph.count_bytes(bin_count) for graph in graphs.values())

    max_length = max(len(graph.times) for graph in graphs.values())
    length, size = _find_length(max_length, count_bytes, budget)
    if length < max_length or size > budget:
        cut = f"{title} show the last {format_count(length, 'bin')}" if length else f"it leaves out {title}"
        notes.append({"note": f"To keep this result small, {cut}. The long table has every value."})
    return {key: graph.to_dict(length) for key, graph in graphs.items() if size <= budget}, size
