"""The figures of a finished job, as plain data without rows. Withheld and undefined values are NaN or None."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Group
from binned_monitor.checks.records import DEGRADING_KINDS, Alert, SeriesChange
from binned_monitor.core.arrays import Array, Records
from binned_monitor.core.calendar import Calendar
from binned_monitor.evaluate.bins import SeriesGrid, SeriesInfo
from binned_monitor.evaluate.input_changes import CategoryChange, NumberChange

# The roles of the series that have a row in the table `measures`, and of those that segments have too.
MEASURE_ROLES = ("metric", "aggregation", "estimate")
SEGMENT_ROLES = ("metric", "aggregation")
MAX_DRAWN_INPUTS = 12


@dataclass(frozen=True)
class ReportedAlert(Alert):
    """An Alert with its text."""

    message: str = ""
    title: str = ""  # of the series and its segment

    @property
    def is_severe(self) -> bool:
        """Whether the alert is of a kind that makes the status degraded."""
        return self.kind in DEGRADING_KINDS


class Series(NamedTuple):
    """What is known of one series, apart from its bins."""

    name: str
    info: SeriesInfo
    meaning: str
    target: float | None
    bounds: list[tuple[str, float]]  # from LIMITS and DRIFT_WARN_ABOVE, each with its label
    overall: SeriesGrid  # with one bin for the entire table
    reference: Array  # the value of each group; for a count or sum, its mean in a primary bin
    change: SeriesChange
    is_tested: bool  # whether it could have raised an alert

    def compute_quality(self, values: Array) -> Array:
        """Return values on a scale on which higher is better; 0 if the series has neither direction nor target."""
        return self.info.direction * values if self.target is None else -np.abs(values - self.target)


class Timeline(NamedTuple):
    """Every series in the bins of one frequency."""

    calendar: Calendar
    grids: Mapping[str, SeriesGrid]


class Period(NamedTuple):
    """A range of time that charts shade."""

    style: str  # reference, excluded, open, closed or pending
    start: float
    end: float


class Findings(NamedTuple):
    """Everything that an output may show."""

    verdict: dict[str, Any]  # the flat keys that open the platform's dict: status, summary, rows_used and so on
    sentences: list[str]  # of the summary; the first is the headline
    alerts: list[ReportedAlert]
    leading_alert: ReportedAlert | None  # the open alert that the summary is about
    notes: list[str]
    subject: dict[str, str]  # descriptions of the data, the reference and the outcome, by label
    asset: str  # baseline, or comparator if there is a separate reference table
    parameters: dict[str, Any]  # as given
    is_classification: bool
    threshold: float | None
    interval_label: str  # such as "95% interval"
    chart_span: tuple[int, int]  # the first and the last time, without outlier timestamps
    reference_periods: list[Period]
    groups: list[Group]  # all rows, then each segment: the lines of a SeriesGrid
    group_row_counts: Array
    series: dict[str, Series]
    timelines: list[Timeline]  # the primary frequency first; only it has drift, missing rates and bin means
    volumes: dict[str, Array]  # the counts of "rows" and of "unlabelled" rows in each primary bin
    drift_series: list[str]  # one for each drift column: those with an alert, then the most distant
    input_changes: Mapping[tuple[str, str], NumberChange | CategoryChange]  # by drift series and segment
    tables: dict[str, Records]  # those that the job has, such as causes, remedies and calibration

    @property
    def primary(self) -> Timeline:
        return self.timelines[0]

    @property
    def open_alerts(self) -> list[ReportedAlert]:
        return [alert for alert in self.alerts if alert.is_open]

    def find_alerts(self, series: str, segment: str) -> list[ReportedAlert]:
        """Return the open and closed alerts on series in segment."""
        return [alert for alert in self.alerts if (alert.series, alert.segment) == (series, segment)]

    def find_cause(self, alert: ReportedAlert) -> ReportedAlert | None:
        """Return the alert that explains alert, if both are open or both are closed."""
        cause = None if alert.explained_by is None else self.alerts[alert.explained_by]
        return cause if cause and cause.is_open == alert.is_open else None

    def list_series(self, *roles: str) -> list[Series]:
        """Return the series that have one of roles, in the job's order."""
        return [series for series in self.series.values() if series.info.role in roles]

    def list_series_by_severity(self, *roles: str) -> list[Series]:
        """Return list_series(*roles), starting with those that have a severe open alert."""
        alerted = {alert.series for alert in self.open_alerts if alert.is_severe}
        return sorted(self.list_series(*roles), key=lambda series: series.name not in alerted)

    def list_segments(self, include_empty: bool = False) -> dict[str, list[int]]:
        """Return the indices into groups by segment column. include_empty adds those that only the reference has."""
        indices: dict[str, list[int]] = {}
        for index, group in enumerate(self.groups[1:], 1):
            if include_empty or self.group_row_counts[index] != 0:
                indices.setdefault(group.column, []).append(index)
        return indices
