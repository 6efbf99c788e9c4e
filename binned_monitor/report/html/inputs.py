"""The sections on the model's inputs: drift from the reference, and correlations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import itemgetter

import numpy as np

from binned_monitor.core.arrays import Records
from binned_monitor.core.formatting import format_number
from binned_monitor.evaluate.input_changes import CategoryChange, NumberChange
from binned_monitor.report.charts import BAR, OUTLINE, Chart, Curve, build_curve, build_number_axis, build_steps
from binned_monitor.report.findings import MAX_DRAWN_INPUTS, Findings, ReportedAlert
from binned_monitor.report.html.blocks import (
    COLLAPSED,
    PRINTED,
    WITHHELD_CELL,
    Panel,
    build_curve_chart,
    build_figures_panel,
    build_heatmap,
)
from binned_monitor.report.text import (
    Cell,
    Columns,
    Table,
    build_table,
    format_bin_names,
    format_percent,
    format_period,
    truncate,
)

MAX_LISTED_COLUMNS, MAX_EXPANDED_COLUMNS, MAX_PANEL_MESSAGES = 60, 4, 3
MAX_MATRIX_COLUMNS, MAX_PAIRS = 10, 15
DISTANCE_MEANINGS = {
    "KS": "KS, for numbers, is the widest gap between the shares of rows below any value.",
    "TV": "TV, for categories, is the share of rows that would have to change category for the two to match.",
    "PSI": "PSI is the population stability index, which is 0 when nothing has changed and has no upper end.",
    "JS": "JS is the Jensen-Shannon distance, from 0 to 1.",
    "WASSERSTEIN": "WASSERSTEIN is how far the values moved on average, in the column's unit.",
}


def build_drift_section(findings: Findings) -> Panel:
    """Return the distances of each drift column of findings, and charts of the most distant columns."""
    records = {f"{row['column']}_{row['metric']}": row for row in findings.tables.get("likeness", [])}
    alert_values = {alert.series: alert.value for alert in reversed(findings.open_alerts) if alert.is_overall}
    names = [name for name in findings.drift_series if name in records]
    metrics = dict.fromkeys(row["metric"] for row in records.values())
    optional = [metric for metric in metrics if metric not in ("KS", "TV")]
    listed, notes = truncate(names, MAX_LISTED_COLUMNS, "columns")
    rows = [{**records[name], "series": name, "alert": alert_values.get(name, "")} for name in listed]
    for row in rows:
        row.update({metric: records.get(f"{row['column']}_{metric}", {}).get("distance") for metric in optional})
    columns: Columns = {
        "Column": lambda row: Cell(row["column"], row["metric"], link=(row["series"], "all")),
        "Distance since the alert began": itemgetter("alert"),
        "Distance of all rows after the reference": itemgetter("distance"),
        "Against the bound": lambda row: "clearly above" if row["above"] else "",
        **{metric: itemgetter(metric) for metric in optional},
        "Missing": lambda row: format_percent(row["missing_share"]),
        "Rows": "rows",
    }
    notes += [DISTANCE_MEANINGS[metric] for metric in metrics]
    blocks: list[Panel | Table] = [build_table(rows, columns, notes=notes, style="stacked")]
    drawn, notes = truncate(names, MAX_DRAWN_INPUTS, "columns as charts")
    for index, name in enumerate(drawn):
        curve = build_curve(findings, findings.series[name])._replace(label=f"Distance ({records[name]['metric']})")
        panel = build_evidence_panel(findings, records[name]["column"], curve, (name, "all"))
        display, is_expanded = PRINTED if name in alert_values else COLLAPSED, index < MAX_EXPANDED_COLUMNS
        collapsed = Panel(f"Charts of {panel.title}", blocks=[panel], display=display)
        blocks.append(panel if is_expanded and name in alert_values else collapsed)
    text = "How far each input lies from the reference, from 0 (alike) to 1. Alerts allow for the noise of small bins."
    return Panel("Drift", [text], blocks, notes)


def build_evidence_panel(findings: Findings, title: str, curve: Curve, anchor: tuple[str, str]) -> Panel:
    """Return curve under title, with the alerts and any distributions that findings has for anchor."""
    charts = [build_curve_chart(curve, title=f"{curve.label} by {format_period(curve.calendar)}")]
    text = [alert.message for alert in findings.find_alerts(*anchor)[:MAX_PANEL_MESSAGES]]
    blocks: list[Panel | Table] = [build_figures_panel(curve)]
    if change := findings.input_changes.get(anchor):
        names = format_bin_names(findings.primary.calendar, [change.bins[0], change.bins[-1]])
        period = " to ".join(dict.fromkeys(names))
        text.append(f"The reference is compared with {period}. {_describe_change(change)}")
        if isinstance(change, CategoryChange):
            blocks.insert(0, _build_category_table(change, period))
        else:
            charts = [charts[0]._replace(size="half"), _build_histograms(change, period)]
    return Panel(title, text, blocks, charts=charts, anchor=anchor)


def describe_drift(findings: Findings, alert: ReportedAlert) -> str:
    """Return how the column of a drift alert moved, or "" if findings holds no comparison for that alert's bins."""
    change = findings.input_changes.get((alert.series, alert.segment))
    return _describe_change(change) if change and change.bins.start == alert.dates.since else ""


def _describe_change(change: NumberChange | CategoryChange) -> str:
    """Return a sentence on the two categories of change that moved furthest, or on its median or its quartiles."""
    if isinstance(change, CategoryChange):
        clauses = []
        for name, before, after in zip(change.names[:2], *change.shares):
            first, second = ("a few rows" if math.isnan(value) else format_percent(value) for value in (before, after))
            clauses.append(f"{name} {_choose_verb(before, after)} from {first} to {second}")
        return f"The share of {', and that of '.join(clauses)}." if clauses else "No category has enough rows to name."
    (low, before, high), (later_low, after, later_high) = quartiles = change.quartiles.tolist()
    # A change of dispersion can leave the median where it was.
    if abs((later_high - later_low) - (high - low)) >= abs(after - before):
        first, second = (f"{format_number(low, high)} to {format_number(high, low)}" for low, _, high in quartiles)
        return f"The middle half of the values ran from {first} in the reference, and from {second} later."
    relative = f" ({after / before - 1:+.0%})" if before > 0 and after >= 0 else ""
    values = f"from {format_number(before, after)} to {format_number(after, before)}"
    return f"The median {_choose_verb(before, after)} {values}{relative}."


def _choose_verb(before: float, after: float) -> str:
    return "rose" if after > before else "fell" if after < before else "went"


def _build_histograms(change: NumberChange, period: str) -> Chart:
    edges, (before, after) = change.edges, 100 * change.shares
    bars = build_steps(BAR, edges, after, f"Values, {period}")
    outline = build_steps(OUTLINE, edges, before, "Values in the reference")
    x = build_number_axis(edges, title="The outer bars also hold all values beyond them")
    return Chart("Percent of the values", x, build_number_axis(0, before, after), [bars, outline])


def _build_category_table(change: CategoryChange, period: str) -> Table:
    categories = list(zip(change.names, *change.shares.tolist()))
    remainders = 1 - np.nansum(change.shares, axis=1)
    if remainders.max() > 1e-9:
        categories.append(("All others", *remainders.clip(0).tolist()))
    rows = [
        [Cell(name), *(WITHHELD_CELL if np.isnan(value) else Cell(format_percent(value)) for value in proportions)]
        for name, *proportions in categories
    ]
    return Table("", ["Category", "Reference", period], rows, style="compact")


def build_correlations_section(findings: Findings) -> Panel:
    """Return the correlations of findings as heatmaps, and the strongest pairs if those omit a column."""
    pairs = findings.tables.get("correlations", [])
    all_names = list(dict.fromkeys(pair[side] for pair in pairs for side in ("first", "second")))
    names, notes = truncate(all_names, MAX_MATRIX_COLUMNS, "columns in the matrices")
    tables = [_build_correlation_heatmap(pairs, names, method) for method in ("pearson", "spearman")]
    if notes:
        strongest = sorted(pairs, key=lambda pair: -max(abs(pair["pearson"] or 0), abs(pair["spearman"] or 0)))
        columns = {key.capitalize(): key for key in ("first", "second", "pearson", "spearman")}
        tables.append(build_table(strongest[:MAX_PAIRS], columns, "The strongest of all pairs"))
    text = "The deeper the colour, the stronger the correlation. An empty cell is undefined, as for a constant."
    return Panel("Correlations", [text], tables, notes, display=PRINTED)


def _build_correlation_heatmap(pairs: Records, names: Sequence[str], method: str) -> Table:
    values = {frozenset((pair["first"], pair["second"])): pair[method] for pair in pairs}

    def get_entry(*pair: str) -> tuple[str, float]:
        value = values.get(frozenset(pair))
        return ("", 0) if value is None else (f"{round(value, 2) + 0.0:.2f}", value)

    return build_heatmap(method.capitalize(), names, get_entry)
