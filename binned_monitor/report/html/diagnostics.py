"""The sections on prediction errors: calibration, cut-offs, classes, residuals and comparisons.

Each builder takes the Findings and returns a Panel, which is empty if the job lacks that feature.
"""

from __future__ import annotations

from collections import Counter
from operator import itemgetter
from typing import Any

import numpy as np

from binned_monitor.config.job_config import FIT_SERIES
from binned_monitor.core.arrays import Array, Records
from binned_monitor.core.formatting import format_number
from binned_monitor.evaluate.tables import MAX_CONFUSION_CELLS
from binned_monitor.metrics.catalog import METRIC_BY_NAME
from binned_monitor.report import charts
from binned_monitor.report.charts import Chart, Layer, build_grid_curve, build_number_axis, build_probability_axis
from binned_monitor.report.findings import Findings
from binned_monitor.report.html.blocks import COLLAPSED, PRINTED, Panel, build_curve_chart, build_heatmap
from binned_monitor.report.overview import MAX_MEASURES
from binned_monitor.report.text import Cell, Columns, Table, build_interval_cell, build_table, truncate

MAX_BANDS, MAX_SCATTER_POINTS = 50, 1000
MAX_MATRIX_CLASSES, MAX_MISTAKES, MAX_LISTED_CLASSES, MAX_CLASS_METRICS = 10, 10, 25, 5
PERIOD_TITLES = {"reference": "Reference", "watched": "Monitored rows"}
OPERATING_PENS = {"SEN": charts.VALUE_LINE, "PPV": charts.SECOND_LINE, "FLAG_RATE": charts.DOTTED_LINE}


def _get_columns(records: Records, *keys: str) -> list[Array]:
    return [np.array([record[key] for record in records], float) for key in keys]


def _sort_by_size(records: Records) -> Records:
    return sorted(records, key=itemgetter("rows"), reverse=True)


def _get_title(code: str) -> str:
    return METRIC_BY_NAME[code].title if code in METRIC_BY_NAME else code


def build_calibration_section(findings: Findings) -> Panel:
    all_bands = [band for band in findings.tables.get("calibration", []) if band["observed"] is not None]
    axis = build_probability_axis(*_get_columns(all_bands, "predicted", "observed"), title="Mean probability")
    columns: Columns = {"Band": "band", "Rows": "rows", "Predicted": "predicted"}
    columns = {**columns, "Observed": lambda band: build_interval_cell(band["observed"], band["low"], band["high"])}
    plots, tables = [], []
    for period, title in PERIOD_TITLES.items():
        if bands := [band for band in all_bands if band["period"] == period]:
            x, y, low, high = _get_columns(bands, "predicted", "observed", "low", "high")
            whiskers = np.column_stack([low, high, np.full(len(x), np.nan)]).ravel()
            layers = [
                Layer(charts.REFERENCE_LINE, [axis.low, axis.high], [axis.low, axis.high], "Perfect calibration"),
                Layer(charts.OUTLINE, np.repeat(x, 3), whiskers, findings.interval_label),
                Layer(charts.VALUE_LINE, x, y, "Model"),
                Layer(charts.DOT._replace(width="large"), x, y),
            ]
            plots.append(Chart(f"{title}: share of outcomes that were true", axis, axis, layers, "square"))
            tables.append(build_table(bands, columns, title, style="compact"))
    notes = ["Both scales are logarithmic, and a share of 0 lies on the bottom edge."] if axis.is_logarithmic else []
    outcome = findings.subject.get("True outcome", "the outcome is true")
    text = f"Above the diagonal, {outcome} more often than the model predicts. Below it, less often."
    return Panel("Calibration", [text], [Panel("Figures by band", blocks=tables, display=COLLAPSED)], notes, plots)


def build_operating_points_section(findings: Findings) -> Panel:
    points, threshold = findings.tables.get("thresholds", []), np.array([findings.threshold] * 2, float)
    cutoffs, *rates = _get_columns(points, "threshold", *OPERATING_PENS)
    layers = [Layer(pen, cutoffs, rate, _get_title(code)) for (code, pen), rate in zip(OPERATING_PENS.items(), rates)]
    layers.append(Layer(charts.REFERENCE_LINE, threshold, [0, 1], "Cut-off in use"))
    x = build_probability_axis(cutoffs, threshold[np.isfinite(threshold)], title="Cut-off")
    plots = [Chart("Share", x, build_number_axis(0, 1), layers, "full")] if points else []
    metrics = {_get_title(code): code for code in ("FLAG_RATE", "SEN", "SP", "PPV", "NPV")}
    table = build_table(points, {"Cut-off": lambda point: f"{point['threshold']:g}", **metrics})
    text = "What the model would have given on the rows used, had its score been cut at each of these values."
    return Panel("Operating points", [text], [table], charts=plots, display=PRINTED)


def build_confusion_section(findings: Findings) -> Panel:
    pairs, classes = findings.tables.get("confusion_table", []), findings.tables.get("per_class", [])
    counts = {(pair["actual"], pair["predicted"]): pair["rows"] for pair in pairs}
    # A class that is only ever predicted is the actual class of no pair, and still needs a column.
    class_sizes = Counter(dict.fromkeys((record["class"] for record in classes), 0))
    for (actual, _), count in counts.items():
        class_sizes[actual] += count
    largest, notes = truncate([name for name, _ in class_sizes.most_common()], MAX_MATRIX_CLASSES, "classes")

    def get_entry(actual: str, predicted: str) -> tuple[str, float]:
        count = counts.get((actual, predicted), 0)
        text = f"{count:,.0f}" if count % 1 == 0 else format_number(count)
        # In a truncated table, the count of an absent pair is unknown.
        return text if count or len(pairs) < MAX_CONFUSION_CELLS else "", count / (class_sizes[actual] or 1)

    tables = [build_heatmap("Actual ↓ Predicted →", [name for name in class_sizes if name in largest], get_entry)]
    if notes:
        mistakes = _sort_by_size([pair for pair in pairs if pair["actual"] != pair["predicted"]])[:MAX_MISTAKES]
        columns = {"Actual": "actual", "Predicted": "predicted", "Rows": "rows"}
        tables.append(build_table(mistakes, columns, "The most frequent mistakes", style="compact"))
    if classes:
        rows, row_notes = truncate(_sort_by_size(classes), MAX_LISTED_CLASSES, "classes")
        all_codes = [key for key in rows[0] if key not in ("class", "rows")]
        codes, code_notes = truncate(all_codes, MAX_CLASS_METRICS, "measures")
        columns = {"Class": "class", "Rows": "rows", **{_get_title(code): code for code in codes}}
        tables.append(build_table(rows, columns, "Each class against the rest", row_notes + code_notes))
    text = "Used rows by actual and predicted class. The bluer a cell, the more of its actual class it holds."
    return Panel("Confusion matrix", [text], tables if any(counts.values()) else [], notes, display=PRINTED)


def build_predicted_against_actual_section(findings: Findings) -> Panel:
    all_bands = [record for record in findings.tables.get("band_means", []) if record["outcome"] is not None]
    bands, notes = truncate(all_bands, MAX_BANDS, "bands")
    columns = {"Band": "band", "Mean prediction": "prediction", "Mean outcome": "outcome"}
    panels = _build_regression_panels(findings) if findings.tables.get("residuals") else []
    return Panel("Predicted against actual", (), [build_table(bands, columns, style="compact"), *panels], notes)


def _build_regression_panels(findings: Findings) -> list[Panel]:
    calendar, grids = findings.primary
    # Only a metric's grid says which bins are pending.
    status = grids[findings.list_series("metric")[0].name].status
    outcome, prediction, residual, deviation = (
        build_grid_curve(findings, calendar, grids[name]._replace(status=status))._replace(label=name.capitalize())
        for name in FIT_SERIES
    )
    means = build_curve_chart(outcome, "half", second=prediction)
    axis, extent = means.y._replace(title="Mean prediction"), [means.y.low, means.y.high]
    dots = Layer(charts.DOT, prediction.line[-MAX_SCATTER_POINTS:], outcome.line[-MAX_SCATTER_POINTS:])
    title = f"Mean outcome, a dot for each of the last {min(len(outcome.line), MAX_SCATTER_POINTS):,} bins"
    scatter = Chart(title, axis, axis, [Layer(charts.REFERENCE_LINE, extent, extent, "Equal"), dots])

    figures = residual.figures._replace(low=residual.line - deviation.line, high=residual.line + deviation.line)
    by_bin = build_curve_chart(residual._replace(figures=figures, interval_label="One standard deviation"), "half")
    low, high, counts = _get_columns(findings.tables["residuals"], "from", "to", "rows")
    x = build_number_axis(low, high, title="The outer bars also hold all residuals beyond them")
    bars = charts.build_steps(charts.BAR, np.append(low, high[-1]), counts, "")
    histogram = Chart("Rows", x, build_number_axis(0, 3, counts), [bars])
    residuals = Panel("Residuals", charts=[by_bin, histogram], subtitle="the prediction less the outcome")
    return [Panel("Means", charts=[means, scatter]), residuals]


def build_naive_section(findings: Findings) -> Panel:
    all_metrics = [series for series in findings.list_series("metric") if np.isfinite(series.overall.naive[0, 0])]
    metrics, notes = truncate(all_metrics, MAX_MEASURES, "measures")
    rows = []
    for series in metrics:
        value, n, low, high, naive, _ = (array[0, 0] for array in series.overall)
        cells = build_interval_cell(value, low, high), Cell(format_number(naive)), Cell(f"{n:,.0f}")
        rows.append([Cell(series.info.title), *cells])
    table = Table("", ["Measure", "Model", "Naive", "Rows counted"], rows, style="compact")
    text = "What always giving the reference's majority class, prevalence or mean would score on the same rows."
    return Panel("Against the naive answer", [text], [table], notes, display=PRINTED)


def build_challenger_section(findings: Findings) -> Panel:
    columns: Columns = {
        "Measure": lambda record: findings.series[record["series"]].info.title,
        "Model": itemgetter("value"),
        "Challenger": itemgetter("challenger"),
        "Difference": lambda record: build_interval_cell(record["difference"], record["low"], record["high"]),
        "Challenger is": lambda record: _describe_difference(findings, record),
        "Rows": "rows",
    }
    text = f"Both on the same rows. The challenger's value less the model's has a paired {findings.interval_label}."
    return Panel("Challenger", [text], [build_table(findings.tables.get("comparison", []), columns, style="stacked")])


def _describe_difference(findings: Findings, record: dict[str, Any]) -> str:
    if record["low"] is None or record["high"] is None:
        return "not compared" if record["difference"] is None else "not tested"
    if record["low"] <= 0 <= record["high"]:
        return "not clearly different"
    value, challenger = map(findings.series[record["series"]].compute_quality, (record["value"], record["challenger"]))
    return "better" if challenger > value else "worse" if challenger < value else "different"
