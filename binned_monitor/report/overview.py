"""What the report's first screen and the terminal both show: the job, its measures and the remedies."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Mapping
from itertools import cycle

import numpy as np

from binned_monitor.config.job_config import RATIO_SUFFIX
from binned_monitor.core.formatting import format_count, format_number
from binned_monitor.report.findings import MEASURE_ROLES, Findings, Series
from binned_monitor.report.text import (
    NO_VALUE,
    Cell,
    Table,
    build_interval_cell,
    build_table,
    make_number_formatter,
    truncate,
)

MAX_MEASURES, LINE_WIDTH = 100, 100
REMEDY_NOTE = "Expected values are estimated on rows that the remedy was not fitted to."


def describe_job(findings: Findings) -> dict[str, str]:
    """Return the subject of findings, and how much of the data was evaluated. What does not apply is None."""
    parts = ("used", "unlabelled", "unrecognised", "without_time")
    rows = ", ".join(f"{findings.verdict[f'rows_{part}']:,} {part.replace('_', ' ')}" for part in parts)
    return {**findings.subject, "Judged through": findings.verdict["judged_through"], "Rows": rows}


def build_measure_table(findings: Findings) -> Table:
    """Return a row for each measure of findings: its change if any series has one, or else its overall value."""
    all_measures = findings.list_series_by_severity(*MEASURE_ROLES) if findings.primary.calendar.size else []
    measures, notes = truncate(all_measures, MAX_MEASURES, "measures")
    has_changes = any(np.isfinite(series.change.recent) for series in measures)
    headings = ["Measure", "Reference", *(["Recent", "Change"] if has_changes else ["Overall"]), "Now"]
    rows = [_describe_measure(findings, series) for series in measures]
    notes.append(f"Each range is a {findings.interval_label}.")
    return build_table(rows, dict(zip(headings, headings)), notes=notes, style="measures stacked")


def _describe_measure(findings: Findings, series: Series) -> dict[str, Cell | str]:
    """Return the cells of series, by heading."""
    change, overall, values = series.change, series.overall, findings.primary.grids[series.name].value[0]
    format_value = make_number_formatter(values if series.info.is_total else np.append(values, series.reference[0]))

    def format_level(value: float) -> str:
        # The level of a count or sum is that of one bin, and must not be read as a total.
        has_unit = series.info.is_total and np.isfinite(value)
        return format_value(value) + (f" a {findings.primary.calendar.frequency.period}" if has_unit else "")

    def format_change(value: float) -> str:
        return ("+" if value > 0 and format_value(value) != format_value(0) else "") + format_value(value)

    detectable = f"detectable: {format_value(change.detectable)}" if np.isfinite(change.detectable) else ""
    return {
        "Measure": Cell(series.info.title, series.meaning, link=(series.name, "all")),
        "Reference": format_level(series.reference[0]),
        "Recent": format_level(change.recent),
        "Change": build_interval_cell(change.change, change.change_low, change.change_high, format_change),
        "Overall": build_interval_cell(overall.value[0, 0], overall.low[0, 0], overall.high[0, 0], format_value),
        "Now": _describe_state(findings, series, detectable),
    }


def _describe_state(findings: Findings, series: Series, detectable: str) -> Cell:
    alerts = [alert for alert in findings.open_alerts if alert.series in (series.name, series.name + RATIO_SUFFIX)]
    if alerts:
        first, segment_count = max(alerts, key=lambda alert: alert.is_overall), len({alert.segment for alert in alerts})
        text = "Alert open" if first.is_overall else f"Alert in {format_count(segment_count, 'group')}"
        return Cell(text, style="severe" if alerts[0].is_severe else "mild", link=(first.series, first.segment))
    if not series.is_tested:
        return Cell("Not judged", detectable)
    # The absence of an alert must not reassure where the verdict cannot.
    is_inconclusive = findings.verdict["status"] == "unknown" and series.info.role == "metric"
    return Cell("Inconclusive" if is_inconclusive else "No open alert", detectable)


def build_remedy_tables(findings: Findings, is_recommended: bool) -> list[Table]:
    """Return a table for each remedy of findings: of its recommended action if is_recommended, else of the others."""
    remedies: dict[str, list[list[Cell]]] = {}
    for record in findings.tables.get("remedies", []):
        is_identity = (record["intercept"], record["slope"]) == (0, 1)
        if is_identity or (record["action"] == findings.verdict["recommended_action"]) != is_recommended:
            continue
        title = f"With the cut-off at {format_number(record['threshold'])}"
        if record["slope"] is not None:
            intercept, slope = format_number(record["intercept"]), format_number(record["slope"])
            operand = "logit" if findings.is_classification else "prediction"
            title = f"With intercept {intercept} and slope {slope} on the {operand}"
        title += "" if record["segment"] == "all" else f", for {record['segment']}"
        format_value = make_number_formatter([record["current"]])
        cells = [Cell(format_value(record[column])) for column in ("reference", "current", "expected")]
        remedies.setdefault(title, []).append([Cell(findings.series[record["series"]].info.title), *cells])
    headings = ("", "Reference", "Current", "Expected")
    return [Table(title, headings, rows, [REMEDY_NOTE]) for title, rows in remedies.items()]


def format_terminal_summary(findings: Findings, files: Mapping[str, object]) -> str:
    """Return the text for findings. files maps labels such as "Wrote" to the run's files; empty ones are omitted."""
    verdict, tables = findings.verdict, [build_measure_table(findings), *build_remedy_tables(findings, True)]
    heading = {"Status": verdict["status"], "Action": verdict["recommended_action"]}
    facts = {"Model": verdict["model_name"], **describe_job(findings), **files}
    paragraphs = [
        [*_format_facts(heading), _wrap(verdict["summary"], indent="")],
        *([*_format_table(table), *(_wrap(note, indent="") for note in table.notes)] for table in tables if table),
        [_wrap(f"Note: {note}") for note in findings.notes],
        _format_facts(facts),
    ]
    text = "\n\n".join("\n".join(filter(None, lines)) for lines in paragraphs if lines) + "\n"
    # A name from the data must not be able to send control sequences to the terminal.
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text.replace(NO_VALUE, "-"))


def _format_facts(facts: Mapping[str, object]) -> list[str]:
    return [_wrap(f"{label}: {text}") for label, text in facts.items() if text]


def _wrap(text: str, indent: str = "  ") -> str:
    """Wrap text without splitting dates or paths."""
    return textwrap.fill(text, LINE_WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)


def _format_table(table: Table) -> Iterator[str]:
    """Yield the title of table and its aligned rows. Each cell after the first is followed by its detail."""
    yield table.title
    lines = [
        [name.text, *(field for cell in cells for field in (cell.text, cell.detail and f"({cell.detail})"))]
        for name, *cells in [list(map(Cell, table.headings)), *table.rows]
    ]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        fields = zip(cycle([str.ljust, str.rjust]), line, widths)
        yield "  ".join(align(field, width) for align, field, width in fields if width).rstrip()
