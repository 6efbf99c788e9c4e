"""The Reference that monitored rows are compared with, built from a second table or a period of the monitored one."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Aggregate, build_regrouping, pool_groups
from binned_monitor.aggregate.regrouping import Regrouping
from binned_monitor.aggregate.specs import STATES, UNRECOGNISED
from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.arrays import Array, divide
from binned_monitor.core.calendar import Calendar, Frequency, build_calendar, format_day
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import format_count, format_values
from binned_monitor.metrics.estimators import Proportion
from binned_monitor.parse.options import ParseOptions
from binned_monitor.parse.validation import get_unusable_limit
from binned_monitor.reference.specs import get_reference_specs
from binned_monitor.reference.time_span import WEEKLY, find_time_span
from binned_monitor.scan.scan import ScanResult


class Origin(Enum):
    """The source of a reference. The value is its description in a note."""

    TABLE = "the separate table"
    FILE = "the saved one in REFERENCE_FILE"
    PERIOD = "the rows up to REFERENCE_END"
    DEFAULT = "a period near the start (set REFERENCE_END to choose it)"


class ReferenceDefect(NamedTuple):
    """A reason why a saved reference may not be comparable with the monitored rows. The status is at best unknown."""

    description: str  # a clause that can follow "as"; a saved reference stores it under the key `doubts`
    remedy: str


class ProbabilityBands(NamedTuple):
    """Sums over bands of probability. The field names are keys of the saved reference.

    A band includes its upper edge, and the last band has none. Each sum has the shape (outcome, band), with the true
    outcome first.
    """

    edges: Array
    rows: Array
    weight: Array
    squared_weight: Array
    probability: Array  # the weighted sum

    @property
    def observed(self) -> Proportion:
        """The proportion of true outcomes in each band."""
        return Proportion(*self.weight, *self.squared_weight)

    @property
    def predicted(self) -> Array:
        """The mean probability in each band."""
        return divide(self.probability.sum(axis=0), self.weight.sum(axis=0))


class Reference(NamedTuple):
    """The reference rows, aggregated in time buckets that lie within one primary bin and one week."""

    aggregate: Aggregate  # first and last are None if the rows have no timestamps
    parse_options: ParseOptions
    origin: Origin
    end: int | None = None  # the first instant after the reference, if it is part of the monitored table
    excluded_bin_starts: tuple[int, ...] = ()  # the time buckets whose rows were removed as outliers
    format_version: int | None = None  # of the file that it was loaded from
    stored_frequency: Frequency | None = None  # the bins of a file whose time buckets cross the ends of weeks
    defects: tuple[ReferenceDefect, ...] = ()
    calibration: ProbabilityBands | None = None  # as loaded from a file, or as computed for saving

    @property
    def is_saved(self) -> bool:
        """Whether it comes from a file whose outlying bins were excluded before saving, which version 1 did not do."""
        return (self.format_version or 0) > 1

    @property
    def row_count(self) -> int:
        return int(pool_groups(self.aggregate, 1).rows[0])

    def add_defect(self, description: str, remedy: str) -> Reference:
        """Return the reference with one more defect, of the given `description` and `remedy`."""
        return self._replace(defects=(*self.defects, ReferenceDefect(description, remedy)))

    def build_calendar(self, frequency: Frequency) -> Calendar | None:
        """Return the reference's bins at `frequency`, or at stored_frequency if set; None without timestamps."""
        first, last = self.aggregate.first, self.aggregate.last
        if first is None or last is None:
            return None
        return build_calendar(self.stored_frequency or frequency, first, last)

    def describe(self) -> str:
        """Return the note that gives the reference's origin, row count and dates."""
        first, last = self.aggregate.first, self.aggregate.last
        dates = "" if first is None or last is None else f" from {format_day(first)} to {format_day(last)}"
        return f"The reference is {self.origin.value}: {format_count(self.row_count, 'row')}{dates}."


def build_reference_from_table(scan: ScanResult, config: JobConfig, has_timestamps: bool) -> Reference:
    """Return the reference for `config` from the `scan` of a second table; in one bin unless `has_timestamps`."""
    if scan.aggregate.first is None:
        raise MonitorError("The reference table (the baseline, or --reference) has no usable rows. Give one that has.")
    span = find_time_span(scan.aggregate) if has_timestamps else None
    first, last = (span.first, span.last) if span else (None, None)
    return Reference(_select_period(scan, config, first, last), scan.parse_options, Origin.TABLE)


def build_reference_from_period(
    scan: ScanResult, config: JobConfig, first: int, last: int, end: int, origin: Origin
) -> Reference:
    """Return the rows of `scan` from `first` to `last` as a reference of `origin`. Monitoring starts at `end`."""
    return Reference(_select_period(scan, config, first, last), scan.parse_options, origin, end)


def rebuild_reference(scan: ScanResult, reference: Reference, config: JobConfig) -> Reference:
    """Return `reference` with the same period and exclusions, from another `scan` of its table under `config`."""
    aggregate = _select_period(scan, config, reference.aggregate.first, reference.aggregate.last)
    is_excluded = np.isin(aggregate.time_bucket, reference.excluded_bin_starts)
    return reference._replace(aggregate=_remove_buckets(aggregate, is_excluded))


def exclude_bins(reference: Reference, calendar: Calendar, bin_indices: Array) -> Reference:
    """Return `reference` without its rows in the bins of `calendar` at `bin_indices`."""
    aggregate = reference.aggregate
    is_excluded = np.isin(calendar.find_bins(aggregate.time_bucket), bin_indices)
    if aggregate.first is None or not is_excluded.any():
        return reference
    starts = sorted({*reference.excluded_bin_starts, *aggregate.time_bucket[is_excluded].tolist()})
    return reference._replace(aggregate=_remove_buckets(aggregate, is_excluded), excluded_bin_starts=tuple(starts))


def _select_period(scan: ScanResult, config: JobConfig, first: int | None, last: int | None) -> Aggregate:
    """Return the reference accumulators of `scan` from `first` to `last`, or of all rows in one bucket if None.

    Time buckets are merged up to the intersections of primary bins and weeks. They then do not depend on the other
    entries of BINS_TO_CALC, and serve both the charts and the checks.
    """
    aggregate = scan.aggregate
    is_selected = aggregate.accumulators[STATES].table.sum(axis=0) > 0
    bucket_starts = np.zeros(len(aggregate.time_bucket), np.int64)
    if first is not None and last is not None:
        primary, weekly = (build_calendar(frequency, first, last) for frequency in (config.primary, WEEKLY))
        edges = np.union1d(primary.edges, weekly.edges)
        starts = (primary.edges[0], weekly.edges[0], config.reference_start or edges[0])
        start = max(edge for edge in starts if edge <= first)
        is_selected &= (aggregate.time_bucket >= start) & (aggregate.time_bucket <= last)
        bucket_starts = edges[np.searchsorted(edges, aggregate.time_bucket, side="right") - 1]
    source = np.flatnonzero(is_selected)
    parts = {spec: aggregate.accumulators[spec] for spec in get_reference_specs(config, scan.parse_options.kinds)}
    aggregate = aggregate._replace(accumulators=parts, first=first, last=last)
    return aggregate.regroup(*build_regrouping(aggregate.group[source], bucket_starts[source], source))


def _remove_buckets(aggregate: Aggregate, is_excluded: Array) -> Aggregate:
    """Return `aggregate` without the entries in `is_excluded`. Accumulators that were saved pooled keep all rows."""
    source = np.flatnonzero(~is_excluded)
    remaining = aggregate.regroup(*build_regrouping(aggregate.group[source], aggregate.time_bucket[source], source))
    indices = np.arange(len(aggregate.time_bucket))
    into_first = Regrouping(indices, np.zeros_like(indices), len(remaining.time_bucket))
    pooled = {
        spec: part.regroup(into_first) for spec, part in aggregate.accumulators.items() if spec in aggregate.pooled_only
    }
    return remaining._replace(accumulators={**remaining.accumulators, **pooled})


def validate_reference_predictions(scan: ScanResult, reference: Reference | None, config: JobConfig) -> None:
    """Raise MonitorError if more rows of `reference` lack a prediction than `config` allows.

    Predictions that go missing after the reference raise a data alert instead. `scan` is that of the table that
    contains the reference; it is validated itself if there is no reference.
    """
    max_proportion = get_unusable_limit(config, scan.format_counts, scan.rows) / max(scan.rows, 1)
    aggregates = [reference.aggregate if reference else scan.aggregate, scan.aggregate]
    counts, table_counts = (each.accumulators[STATES].table[:, each.group == 0].sum(axis=1) for each in aggregates)
    unusable_count, row_count = int(counts[UNRECOGNISED]), int(counts.sum())
    # An outage may be a large proportion of a short reference and a small one of its table.
    is_brief = reference and reference.end is not None and table_counts[UNRECOGNISED] <= max_proportion * scan.rows
    if unusable_count <= max_proportion * row_count or is_brief:
        return
    columns = [*config.scores, *(config.probabilities.values() if config.needs_probability else ())]
    raise MonitorError(
        f"{unusable_count:,} of {'the reference' if reference else 'the table'}'s {format_count(row_count, 'row')}"
        f" cannot be used, which is more than MAX_UNUSABLE_SHARE ({config.max_unusable_share:g})."
        f" They have no prediction in {format_values(columns)}."
        " Leave out the rows that the model does not score, or raise MAX_UNUSABLE_SHARE."
    )
