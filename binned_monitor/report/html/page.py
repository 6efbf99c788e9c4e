"""The report as one page: its first screen, the order of its sections, and what the template needs to draw them."""

from __future__ import annotations

import hashlib
import html
import json
import pkgutil
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from binned_monitor import VERSION
from binned_monitor.core.errors import import_extra
from binned_monitor.report.charts import (
    PERIOD_LABELS,
    Chart,
    Layer,
    build_alert_curve,
    build_curve,
    choose_segment_timeline,
    find_runs,
)
from binned_monitor.report.findings import SEGMENT_ROLES, Findings
from binned_monitor.report.html import alerts, diagnostics, inputs, timelines
from binned_monitor.report.html.blocks import COLLAPSED, Panel, build_curve_chart, collapse_rows, iter_anchors
from binned_monitor.report.overview import build_measure_table, build_remedy_tables, describe_job
from binned_monitor.report.summary import ACTION_TITLES
from binned_monitor.report.text import format_period

# The sections between the open alerts' charts and the closed alerts. Each builder takes the Findings.
SECTION_BUILDERS = (
    alerts.build_causes_section,
    timelines.build_series_section,
    timelines.build_estimates_section,
    inputs.build_drift_section,
    timelines.build_segments_section,
    diagnostics.build_calibration_section,
    diagnostics.build_predicted_against_actual_section,
    diagnostics.build_challenger_section,
    diagnostics.build_operating_points_section,
    diagnostics.build_confusion_section,
    diagnostics.build_naive_section,
    inputs.build_correlations_section,
    timelines.build_volume_section,
)
MAX_EXPANDED_MEASURES, MAX_NAME_LENGTH = 8, 200
VIEW_SIZE = 1000  # of a drawing in SVG units, which the page stretches to its box


def render_page(findings: Findings, is_framed: bool = False) -> str:
    """Return the report of findings as HTML. is_framed is for a page that is embedded in an iframe."""
    template = _compile_template(import_extra("jinja2", "report"))
    has_bins = findings.primary.calendar.size > 0
    alternatives = Panel("What other remedies would give", (), build_remedy_tables(findings, False), display=COLLAPSED)
    with np.errstate(all="ignore"):  # NaN stands for a missing value, and comparing it is no error.
        body = [build_section(findings) for build_section in SECTION_BUILDERS if has_bins]
        sections = list(filter(None, alerts.add_alert_sections(findings, body)))
        return template.render(
            findings=findings,
            facts=describe_job(findings),
            leading_panel=Panel("", charts=_build_leading_charts(findings) if has_bins else ()),
            action_title=ACTION_TITLES.get(findings.verdict["recommended_action"]),
            remedies=[*build_remedy_tables(findings, True), alternatives],
            measures=collapse_rows(build_measure_table(findings), MAX_EXPANDED_MEASURES, "measure"),
            sections=sections,
            anchor_ids={anchor: f"chart-{index}" for index, anchor in enumerate(iter_anchors(sections))},
            parameters=json.dumps(_to_json_value(findings.parameters), ensure_ascii=False, indent=2, default=str),
            style=_read_resource("style.css") + _build_running_header(findings),
            is_framed=is_framed,
        )


def render_frame(findings: Findings) -> str:
    """Return the report of findings in an iframe, which isolates its style from a notebook's."""
    page = html.escape(render_page(findings, is_framed=True))
    return (
        f'<iframe title="Model performance report" sandbox="allow-same-origin" srcdoc="{page}"'
        ' style="width:100%;height:760px;border:1px solid #d5dae0;resize:vertical"></iframe>'
    )


@lru_cache(maxsize=None)
def _compile_template(jinja2: Any) -> Any:
    env = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    env.filters.update(shorten=_shorten_name, path=_format_path, split_at_dates=re.compile(r"(\d{4}-\d\d-\d\d)").split)
    env.globals.update(VERSION=VERSION, VIEW_SIZE=VIEW_SIZE, PERIOD_LABELS=PERIOD_LABELS)
    return env.from_string(_read_resource("page.html.jinja"))


def _read_resource(name: str) -> str:
    return (pkgutil.get_data("binned_monitor.report.html", name) or b"").decode("utf-8")


def _shorten_name(name: str) -> str:
    """Return name, with the middle of a very long one replaced by a hash that keeps it distinct."""
    if len(name) <= MAX_NAME_LENGTH:
        return name
    return f"{name[:60]}…[{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}]…{name[-30:]}"


def _format_path(layer: Layer, chart: Chart) -> str:
    """Return the SVG path of layer in chart, with a subpath for each run of points that exist."""
    x, commands = chart.x.normalize(layer.x), []
    top, bottom = (np.column_stack(np.broadcast_arrays(x, 1 - chart.y.normalize(y))) for y in (layer.y, layer.bottom))
    for start, end in find_runs(np.isfinite(top + bottom).all(axis=1)):
        points = np.vstack([top[start:end], bottom[start:end][::-1]]) if layer.pen.shape == "area" else top[start:end]
        pairs = [f"{x} {y}" for (x, y), _ in groupby(np.rint(points * VIEW_SIZE).astype(int).tolist())]
        # A circle would stretch with the drawing. The cap of a very short stroke does not.
        commands += [" ".join(pairs)] if layer.pen.shape in ("line", "area") else [f"{pair}h.1" for pair in pairs]
    return "".join(f"M{command}" for command in commands)


def _build_leading_charts(findings: Findings) -> list[Chart]:
    """Return the first screen's chart: of the leading alert, in the rows that explain it, or else of any series."""
    alert, measures = findings.leading_alert, findings.list_series(*SEGMENT_ROLES)
    if alert:
        cause = findings.find_cause(alert)
        alert = cause if cause and cause.series == alert.series else alert
        title, curve = alert.title, build_alert_curve(findings, alert)
    elif measures:
        title, curve = measures[0].info.title, build_curve(findings, measures[0], choose_segment_timeline(findings))
    else:
        return []
    curve = curve._replace(figures=curve.figures._replace(naive=np.full(len(curve.bins), np.nan)))
    chart = build_curve_chart(curve, title=f"{title}, by {format_period(curve.calendar)}")
    return [chart._replace(notes=[inputs.describe_drift(findings, alert) if alert else "", *chart.notes])]


def _to_json_value(value: Any) -> Any:
    """Convert value, which from Python may also be a date, a path, a set or a numpy scalar."""
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(map(_to_json_value, sorted(value, key=str) if isinstance(value, (set, frozenset)) else value))
    return value.item() if isinstance(value, (np.number, np.bool_)) else value


def _build_running_header(findings: Findings) -> str:
    """Return the CSS that names the subject of findings on every printed page."""
    parts = [findings.verdict["model_name"], *(f"{label}: {text}" for label, text in findings.subject.items())]
    text = " · ".join(map(_shorten_name, filter(None, parts)))
    # Users' text must not be able to end the string or the style sheet.
    escaped = re.sub(r"[^A-Za-z0-9 ,.:_-]", lambda match: f"\\{ord(match[0]):06x} ", text)
    return f'@page {{ @top-left {{ content: "{escaped}"; }} }}\n'
