"""The sections on alerts: their lists, a chart for each, and the subgroups and causes behind them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

from binned_monitor.core.arrays import Records
from binned_monitor.core.formatting import format_count, format_number
from binned_monitor.report.charts import build_alert_curve
from binned_monitor.report.findings import Findings, ReportedAlert
from binned_monitor.report.html.blocks import COLLAPSED, PRINTED, Panel, iter_anchors
from binned_monitor.report.html.inputs import build_evidence_panel, describe_drift
from binned_monitor.report.text import (
    Cell,
    Columns,
    Table,
    build_table,
    format_transition,
    make_number_formatter,
    truncate,
)

MAX_OPEN_ALERTS, MAX_CLOSED_ALERTS, MAX_EXPANDED_CHARTS = 60, 20, 4
MAX_SUBGROUPS, MAX_CAUSES, MAX_CAUSE_TABLES = 10, 10, 6
KIND_MEANINGS = {
    "performance": "a measure of the model got worse",
    "limit": "a figure passed a limit that was set for it",
    "data": "the supply of rows, values or labels changed",
    "shift": "a figure moved that is neither good nor bad in itself, or an estimate fell",
    "drift": "the values of an input changed",
}
DATES_NOTE = "Since is when the change most likely began. Detected is when enough rows had come to raise the alert."
SEGMENT_SPLIT_NOTE = "Mix is the part that comes from a segment growing or shrinking. Within is the change inside it."
PROBABILITY_SPLIT_NOTE = "Mix is the part of the change that harder rows explain. Within is the rest."


def add_alert_sections(findings: Findings, body: list[Panel]) -> list[Panel]:
    """Return the sections of body between the open and the closed alerts of findings, with the charts that it lacks."""
    open_alerts, open_section = _list_alerts(findings, "Open alerts", True, MAX_OPEN_ALERTS)
    closed_alerts, closed_section = _list_alerts(findings, "Closed alerts", False, MAX_CLOSED_ALERTS)
    panels = _build_alert_panels(findings, open_alerts, body)
    rest = Panel(format_count(len(panels[MAX_EXPANDED_CHARTS:]), "more chart"), blocks=panels[MAX_EXPANDED_CHARTS:])
    text = "Charts for the open alerts. Those of a measure or an input in all rows come in later sections."
    evidence = Panel("Evidence", [text], [*panels[:MAX_EXPANDED_CHARTS], rest._replace(display=COLLAPSED)])
    charts = Panel("Their charts", (), _build_alert_panels(findings, closed_alerts, body + panels), display=COLLAPSED)
    closed_section = closed_section._replace(blocks=[*closed_section.blocks, charts], display=PRINTED)
    return [open_section, evidence, *body, closed_section]


def _list_alerts(findings: Findings, title: str, is_open: bool, max_count: int) -> tuple[list[ReportedAlert], Panel]:
    """Return max_count of the alerts of findings whose state is is_open, and the section title that lists them."""
    alerts = [alert for alert in findings.alerts if alert.is_open == is_open]
    alerts.sort(key=lambda alert: bool(findings.find_cause(alert)))
    # The kinds take turns, so that one kind cannot displace another.
    turns = {kind: count() for kind in KIND_MEANINGS}
    indices = sorted(range(len(alerts)), key=lambda index: next(turns[alerts[index].kind]))
    selected_indices, notes = truncate(indices, max_count, f"{title.lower()}, the most severe of each kind")
    selected = [alerts[index] for index in sorted(selected_indices)]
    explained = [alert for alert in selected if findings.find_cause(alert)]
    kinds = dict.fromkeys(alert.kind for alert in selected)
    legend = " ".join([*(f"{kind.capitalize()}: {KIND_MEANINGS[kind]}." for kind in kinds), DATES_NOTE])
    table = _build_alert_table(findings, selected[: len(selected) - len(explained)])._replace(notes=[legend])
    summary = f"{len(explained)} more, accounted for by those above"
    rest = Panel(summary, blocks=[_build_alert_table(findings, explained)], display=PRINTED if is_open else COLLAPSED)
    return selected, Panel(title, (), [table, rest], notes)


def _build_alert_table(findings: Findings, alerts: Sequence[ReportedAlert]) -> Table:
    def describe_alert(alert: ReportedAlert) -> Cell:
        cause, text = findings.find_cause(alert), f"{alert.message} {describe_drift(findings, alert)}".rstrip()
        detail = f"Accounted for by: {cause.title}." if cause else ""
        return Cell(text, detail, "sentence", (alert.series, alert.segment), "See the chart")

    columns: Columns = {
        "Kind": lambda alert: Cell(alert.kind.capitalize(), style="kind severe" if alert.is_severe else "kind mild"),
        "What happened": describe_alert,
        "Since": lambda alert: _build_date_cell(findings, alert.since),
        "Detected": lambda alert: _build_date_cell(findings, alert.detected),
        "Closed": lambda alert: _build_date_cell(findings, alert.until) if alert.until else "",
    }
    return build_table(alerts, columns, style="alerts stacked")


def _build_date_cell(findings: Findings, label: str) -> Cell:
    return Cell(findings.primary.calendar.frequency.format_bin_name(label), style="date")


def _build_alert_panels(findings: Findings, alerts: Sequence[ReportedAlert], existing: list[Panel]) -> list[Panel]:
    """Return a panel for each series and segment of alerts that the existing panels do not draw."""
    by_anchor, drawn = {(alert.series, alert.segment): alert for alert in alerts}, set(iter_anchors(existing))
    return [
        build_evidence_panel(findings, alert.title, build_alert_curve(findings, alert), anchor)
        for anchor, alert in by_anchor.items()
        if anchor not in drawn
    ]


def build_causes_section(findings: Findings) -> Panel:
    """Return the subgroups of findings, and the splits of each open alert's change."""
    splits: dict[tuple[str, str], Records] = {}
    for cause in findings.tables.get("causes", []):
        splits.setdefault((cause["series"], cause["column"]), []).append(cause)
    # The most informative split is by a column in which a segment has an unexplained alert.
    alerts = [alert for alert in findings.open_alerts if alert.explained_by is None]
    alerted = {(alert.series, findings.groups[alert.group].column) for alert in alerts if alert.group}
    keys, notes = truncate(sorted(splits, key=lambda key: key not in alerted), MAX_CAUSE_TABLES, "splits")
    tables = [_build_split_table(findings, *key, splits[key]) for key in keys]
    others = Panel("Other splits", blocks=tables[1:], display=COLLAPSED)
    return Panel("For whom and why", (), [_build_subgroup_table(findings), *tables[:1], others], notes)


def _build_subgroup_table(findings: Findings) -> Table:
    columns: Columns = {
        "Subgroup": lambda row: Cell(row["rule"], link=(row["series"], row["rule"])),
        "Measure": lambda row: findings.series[row["series"]].info.title,
        "Since": lambda row: _build_date_cell(findings, row["since"]),
        "Rows": "rows",
        "In the subgroup": lambda row: Cell(format_transition(row["reference"], row["value"]), style="severe"),
        "In all other rows": lambda row: format_transition(row["rest_reference"], row["rest_value"]),
    }
    rows, notes = truncate(findings.tables.get("subgroups", []), MAX_SUBGROUPS, "subgroups")
    notes.append("Each pair of figures is the level in the reference, and the level since the change.")
    return build_table(rows, columns, "Subgroups that got worse, and clearly more than the rest", notes, "stacked")


def _build_split_table(findings: Findings, series: str, column: str, causes: Records) -> Table:
    effects = [cause[key] for cause in causes for key in ("mix_effect", "within_effect")]
    format_value = make_number_formatter([max(map(abs, effects))])
    columns: Columns = {
        "Segment": "segment",
        "Mix": lambda cause: format_value(cause["mix_effect"]),
        "Within": lambda cause: format_value(cause["within_effect"]),
    }
    title = f"{findings.series[series].info.title}: its change of {format_number(sum(effects))}, split by {column}"
    rows, notes = truncate(causes, MAX_CAUSES, "segments, the worst first")
    notes.append(SEGMENT_SPLIT_NOTE if column in findings.list_segments() else PROBABILITY_SPLIT_NOTE)
    return build_table(rows, columns, title, notes, "compact")
