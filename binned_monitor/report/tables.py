"""The result's tables as records, and the long table of every figure."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from binned_monitor.core.arrays import Array, Records, divide, to_optional_float
from binned_monitor.evaluate.bins import ABSENT, STATUSES, UNDEFINED
from binned_monitor.report.findings import MEASURE_ROLES, SEGMENT_ROLES, Findings, Series

# The tables of Findings.tables that the result has too, in its order.
DIAGNOSIS_TABLES = ("subgroups", "causes", "comparison", "calibration", "thresholds")
OPTIONAL_TABLES = (*DIAGNOSIS_TABLES, "confusion_table", "per_class", "band_means", "likeness", "correlations")
CHANGE_COLUMNS = ("recent", "change", "change_low", "change_high", "detectable")
ALERT_COLUMNS = ("kind", "series", "segment", "since", "detected", "until", "reference", "value", "message")
# The columns of the tables that are often empty, so that their DataFrames can be filtered all the same.
COLUMNS_IF_EMPTY = {
    "alerts": (*ALERT_COLUMNS, "explained_by"),
    "measures": ("series", "value", "n", "low", "high", "naive", "reference", *CHANGE_COLUMNS),
    "remedies": ("action", "series", "reference", "current", "expected", "intercept", "slope", "threshold", "segment"),
    "segments": ("column", "segment", "rows"),
    "subgroups": ("series", "rule", "since", "rows", "reference", "value", "rest_reference", "rest_value"),
    "causes": ("series", "column", "segment", "mix_effect", "within_effect"),
    "notes": ("note",),
}
FIGURE_COLUMNS = ("value", "n", "low", "high", "naive")
LONG_TABLE_COLUMNS = ("frequency", "bin", "start", "end", "segment", "series", *FIGURE_COLUMNS, "status")


def build_tables(findings: Findings) -> dict[str, Records]:
    """Return every table of findings by its key in the result, untruncated."""
    has_bins = findings.primary.calendar.size > 0
    return {
        "alerts": build_alert_records(findings),
        "measures": [_build_measure_record(series) for series in findings.list_series(*MEASURE_ROLES) if has_bins],
        "remedies": findings.tables.get("remedies", []),
        "segments": list(_iter_segment_records(findings)),
        **{key: findings.tables[key] for key in OPTIONAL_TABLES if key in findings.tables},
        "notes": [{"note": note} for note in findings.notes],
    }


def build_dataframes(findings: Findings) -> dict[str, pd.DataFrame]:
    """Return build_tables(findings) with each table as a DataFrame."""
    tables = build_tables(findings).items()
    return {key: pd.DataFrame(rows, columns=None if rows else COLUMNS_IF_EMPTY.get(key)) for key, rows in tables}


def build_alert_records(findings: Findings) -> Records:
    """Return the table `alerts` of findings."""
    return [{column: getattr(alert, column) for column in COLUMNS_IF_EMPTY["alerts"]} for alert in findings.alerts]


def _build_measure_record(series: Series) -> dict[str, Any]:
    figures = {column: getattr(series.overall, column)[0, 0] for column in FIGURE_COLUMNS}
    figures.update(reference=series.reference[0], **{name: getattr(series.change, name) for name in CHANGE_COLUMNS})
    record = {column: to_optional_float(value) for column, value in figures.items()}
    return {"series": series.name, **record, "n": int(record["n"] or 0)}


def _iter_segment_records(findings: Findings) -> Iterator[dict[str, Any]]:
    row_counts = findings.group_row_counts
    values = {series.name: series.overall.value[:, 0] for series in findings.list_series(*SEGMENT_ROLES)}
    for column, groups in findings.list_segments().items():
        groups.sort(key=lambda group: -np.nan_to_num(row_counts[group]))
        for group in groups:
            row_count = None if np.isnan(row_counts[group]) else int(row_counts[group])
            record: dict[str, Any] = {"column": column, "segment": findings.groups[group].value, "rows": row_count}
            for name, by_group in values.items():
                record[name] = to_optional_float(by_group[group])
                record[f"{name}_ratio"] = to_optional_float(float(divide(by_group[group], by_group[groups[0]])))
            yield record


def build_long_table(findings: Findings) -> pd.DataFrame:
    """Return a row for each frequency, bin, segment and series of findings."""
    parts = list(_iter_long_table_parts(findings))
    if not parts:
        return pd.DataFrame(columns=LONG_TABLE_COLUMNS)
    return pd.DataFrame({column: np.concatenate([part[column] for part in parts]) for column in LONG_TABLE_COLUMNS})


def _iter_long_table_parts(findings: Findings) -> Iterator[dict[str, Array]]:
    segments = np.array([group.name for group in findings.groups], object)
    for timeline in findings.timelines:
        calendar = timeline.calendar
        labels, edges = np.array(calendar.format_labels(), object), calendar.edges.astype("M8[us]")
        for name, grid in timeline.grids.items():
            statuses = np.array(STATUSES, object)
            statuses[UNDEFINED] = f"undefined: {findings.series[name].info.undefined_reason}"
            groups, bins = np.nonzero(grid.status != ABSENT)
            yield {
                "frequency": np.full(len(bins), calendar.frequency.given, object),
                "bin": labels[bins],
                "start": edges[bins],
                "end": edges[bins + 1],
                "segment": segments[groups],
                "series": np.full(len(bins), name, object),
                **{column: getattr(grid, column)[groups, bins] for column in FIGURE_COLUMNS},
                "status": statuses[grid.status[groups, bins]],
            }


def format_csv(long_table: pd.DataFrame) -> str:
    """Return long_table as CSV text in which no field is a spreadsheet formula."""
    escaped = long_table.assign(n=long_table["n"].astype(np.float64).round().astype("Int64"))
    for column in ("frequency", "segment", "series"):
        escaped[column] = long_table[column].map({name: _escape_formula(name) for name in long_table[column].unique()})
    return escaped.to_csv(index=False).replace("\r\n", "\n")


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that starts with =, +, - or @, which a spreadsheet would evaluate."""
    # Older versions of Python leave a carriage return unquoted, and what follows it would start a new field.
    text = re.sub("\r\n?", "\n", text)
    return "'" + text if re.match(r"\s*[-=+@]|[\t\n]", text) else text
