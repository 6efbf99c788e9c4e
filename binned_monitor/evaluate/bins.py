"""Rows in the bins of one frequency, the masks of the evaluable bins, and the values of a series in them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Aggregate, Rollup, pool_groups, roll_up
from binned_monitor.aggregate.regrouping import Regrouping
from binned_monitor.aggregate.specs import STATES
from binned_monitor.config.job_config import JobConfig, SeriesSpec
from binned_monitor.core.arrays import Array, fill_non_finite
from binned_monitor.core.calendar import DAY, Calendar, Frequency, find_partial_bins, format_day, get_bucket_width
from binned_monitor.core.errors import MonitorError, TooManySegmentsError
from binned_monitor.reference.reference import Reference
from binned_monitor.reference.time_span import TimeSpan

# Every series has a value for each bin of each group, regardless of the row count.
MAX_VALUE_COUNT = 5_000_000
# A bin is sparse if it has under this proportion of the median row count of so many preceding bins.
SPARSE_PROPORTION, SPARSE_WINDOW = 0.25, 8

STATUSES = ("ok", "partial", "undefined", "pending", "empty", "withheld", "absent")
OK, PARTIAL, UNDEFINED, PENDING, EMPTY, WITHHELD, ABSENT = range(len(STATUSES))


class Bins(NamedTuple):
    """The rows of every group in the bins of one calendar. Group 0 is all rows."""

    calendar: Calendar
    rollup: Rollup  # an entry for each group and bin, ordered by group
    is_partial: Array  # (bin): the rows do not cover the complete bin
    is_outlier: Array  # (bin): outside the time span
    is_delayed: Array  # (bin): overlaps the last LABEL_DELAY
    is_pending: Array  # (group, bin): delayed, or fewer rows have labels than in the reference
    is_relabelled: Array  # (group, bin): more rows have labels than in the reference
    unbiased_series: frozenset[str] = frozenset()  # the series that a change in who gets labels cannot move

    @property
    def row_counts(self) -> Array:
        """The row counts, with the shape (group, bin)."""
        return self.rollup.rows.reshape(self.is_pending.shape)

    @property
    def start(self) -> int:
        """The index of the first bin that is not an outlier."""
        return int(np.argmin(self.is_outlier)) if self.calendar.size else 0

    @property
    def end(self) -> int:
        """The index after the last bin that is not an outlier."""
        return self.calendar.size - int(np.argmin(self.is_outlier[::-1])) if self.calendar.size else 0

    def get_mean_length(self) -> float:
        """Return the mean length of the bins that are not outliers."""
        return float(np.diff(self.calendar.edges)[~self.is_outlier].mean())

    def get_evaluable_mask(self, series: SeriesSpec) -> Array:
        """Return a (group, bin) mask of the bins in which `series` can open or close an alert."""
        mask = np.ones(self.is_pending.shape, bool) & ~self.is_outlier
        if series.needs_labels:
            mask &= ~self.is_pending
        if not series.formula.empty_is_zero:
            mask &= self.row_counts > 0
        return mask & ~self.is_partial if series.formula.is_total else mask

    def is_sparse(self, index: int) -> bool:
        """Return whether the bin at `index` is partial, or has far fewer rows than the preceding bins."""
        row_counts = self.row_counts[0]
        preceding = np.sort(row_counts[:index][row_counts[:index] > 0][-SPARSE_WINDOW:])
        median = preceding[len(preceding) // 2] if len(preceding) else 0
        return bool(self.is_partial[index] or row_counts[index] < SPARSE_PROPORTION * median)

    def find_trailing_pending(self) -> Array:
        """Return a (group, bin) mask of the pending bins at the end of each group, or at the end of all rows."""
        has_rows = self.row_counts > 0
        is_settled = has_rows & ~self.is_pending & ~self.is_outlier
        if self.end > 1 and self.is_sparse(self.end - 1):
            # A few rows that have their labels do not settle the bins before them.
            is_settled[:, self.end - 1] &= ~self.is_pending[:, self.end - 2]
        is_trailing = np.cumsum(is_settled[:, ::-1], axis=1)[:, ::-1] == 0
        is_trailing &= (is_trailing & self.is_pending & has_rows).any(axis=1, keepdims=True)
        return is_trailing | is_trailing[:1]

    def pool(self, mask: Array, group_count: int | None = None) -> Rollup:
        """Return the rows of the bins in `mask`, with one entry for each of the first `group_count` groups, or all."""
        groups = np.arange(len(self.is_pending))
        return self._regroup(
            np.where(np.broadcast_to(mask, self.is_pending.shape), groups[:, None], -1), groups[:group_count]
        )

    def pool_group(self, mask: Array, group: int) -> Rollup:
        """Return the rows of `group` in the bins that `mask` selects, as one entry."""
        return self.rollup.merge(np.outer(np.arange(len(self.is_pending)) == group, mask).ravel(), group)

    def select_overall(self, first: int = 0) -> Rollup:
        """Return the rows of group 0, with one entry for each bin from the index `first`."""
        bin_count = self.calendar.size - first
        if bin_count == self.rollup.size:
            return self.rollup
        return self._regroup(np.arange(self.rollup.size) - first, np.zeros(bin_count, np.intp))

    def _regroup(self, targets: Array, groups: Array) -> Rollup:
        """Return each group bin moved to its index in `targets`, if that is an index into the new entries' `groups`."""
        source, target = self.rollup.regrouping.source, targets.ravel()[self.rollup.regrouping.target]
        is_kept = (target >= 0) & (target < len(groups))
        return Rollup(self.rollup.aggregate, Regrouping(source[is_kept], target[is_kept], len(groups)), groups)


def build_bins(aggregate: Aggregate, calendar: Calendar, span: TimeSpan | None, config: JobConfig) -> Bins:
    """Return `aggregate`, whose time span is `span`, in `calendar`. Only LABEL_DELAY of `config` makes bins pending."""
    if calendar.frequency in config.bins_to_calc:
        _validate_value_count(aggregate, calendar, config)
    bins = _make_bins(calendar, roll_up(aggregate, calendar.find_bins(aggregate.time_bucket), calendar.size))
    if span is None:
        return bins
    is_delayed = _find_delayed_bins(calendar, span, config)
    return bins._replace(
        is_partial=span.find_partial_bins(calendar),
        is_outlier=span.find_outside_bins(calendar),
        is_delayed=is_delayed,
        is_pending=bins.is_pending | is_delayed,
    )


def build_reference_bins(reference: Reference, frequency: Frequency, span: TimeSpan | None, config: JobConfig) -> Bins:
    """Return `reference` in bins of `frequency`, or in one partial bin if it has no timestamps.

    Excluded bins are partial. LABEL_DELAY of `config` counts back from the end of the monitored `span`.
    """
    aggregate, calendar = reference.aggregate, reference.build_calendar(frequency)
    if calendar is None:
        return build_single_bin(aggregate, frequency)._replace(is_partial=np.ones(1, bool))
    is_partial = find_partial_bins(calendar, aggregate.first or 0, aggregate.last or 0, reference.row_count)
    is_partial[calendar.find_bins(np.array(reference.excluded_bin_starts, np.int64)).clip(0, calendar.size - 1)] = True
    is_delayed = _find_delayed_bins(calendar, span, config)
    # A reference that lies entirely after the monitored rows was extracted later, so its labels may be final.
    is_delayed &= ~is_delayed.all()
    bins = build_bins(aggregate, calendar, None, config)
    return bins._replace(is_partial=is_partial, is_delayed=is_delayed, is_pending=bins.is_pending | is_delayed)


def build_single_bin(aggregate: Aggregate, frequency: Frequency) -> Bins:
    """Return each group of `aggregate` as one bin. `frequency` only fills the calendar's field."""
    edges = np.array([aggregate.first or 0, aggregate.last or 0])
    return _make_bins(Calendar(frequency, edges), pool_groups(aggregate))


def _find_delayed_bins(calendar: Calendar, span: TimeSpan | None, config: JobConfig) -> Array:
    """Return a mask of the bins of `calendar` that overlap the last LABEL_DELAY of `span`, if `config` has labels."""
    if not (span and config.labels and config.label_delay):
        return np.zeros(calendar.size, bool)
    # A date stands for its entire day, so the last 7 days before a Sunday begin on Monday.
    has_dates_only = span.first % DAY == span.last % DAY == 0 and get_bucket_width([calendar.frequency]) == DAY
    return calendar.edges[1:] > config.label_delay.subtract_from(span.last + (DAY if has_dates_only else 1))


def _make_bins(calendar: Calendar, rollup: Rollup) -> Bins:
    """Return Bins of `calendar` and `rollup` in which every mask is False."""
    by_bin, by_group = np.zeros(calendar.size, bool), np.zeros((len(rollup.aggregate.groups), calendar.size), bool)
    return Bins(calendar, rollup, by_bin, by_bin, by_bin, by_group, by_group)


def inherit_pending(bins: Bins, monitoring: Bins) -> Bins:
    """Return the chart `bins` with the pending status that follows from the `monitoring` bins of the same rows.

    A bin is pending if most of its rows are, or if it includes trailing pending rows that LABEL_DELAY does not cover.
    """
    if not monitoring.is_pending.any():
        return bins
    row_counts = bins.rollup.aggregate.accumulators[STATES].table.sum(axis=0)

    def count_rows(mask: Array) -> Array:
        selected_counts = np.zeros(len(row_counts))
        source = monitoring.rollup.regrouping.source
        selected_counts[source] = row_counts[source] * mask.ravel()[monitoring.rollup.regrouping.target]
        return bins.rollup.regrouping.add(selected_counts).reshape(bins.is_pending.shape)

    is_overdue = monitoring.is_pending & ~monitoring.is_delayed & monitoring.find_trailing_pending()
    is_pending = (2 * count_rows(monitoring.is_pending) > bins.row_counts) | (count_rows(is_overdue) > 0)
    return bins._replace(is_pending=bins.is_pending | is_pending)


def _validate_value_count(aggregate: Aggregate, calendar: Calendar, config: JobConfig) -> None:
    """Raise MonitorError if the series of `config` have too many values in `calendar` for the groups of `aggregate`."""
    segment_count, series_count = len(aggregate.groups) - 1, max(len(config.series), 1) + len(config.drift_columns)
    if (segment_count + 1) * calendar.size * series_count > MAX_VALUE_COUNT:
        raise (TooManySegmentsError if segment_count else MonitorError)(
            f"BINS_TO_CALC: {calendar.frequency.given!r} makes {calendar.size:,} bins from"
            f" {format_day(aggregate.first or 0)} to {format_day(aggregate.last or 0)}. With {series_count:,} series"
            f" and {segment_count:,} segments, that is more than the limit of {MAX_VALUE_COUNT:,} figures."
            " Use wider bins, a shorter period, or fewer series or SEGMENT_COLUMNS."
        )


class SeriesGrid(NamedTuple):
    """One series. Each array has the shape (group, bin); a derived series has group 0 only. NaN marks no value."""

    value: Array
    n: Array
    low: Array
    high: Array
    naive: Array
    status: Array  # indices into STATUSES


class SeriesInfo(NamedTuple):
    """The description of a series."""

    title: str
    role: str  # metric, aggregation, estimate, drift, missing (rate in a drift column) or fit (means of a regression)
    direction: int = 0  # 1 if higher is better, -1 if lower is better
    is_total: bool = False
    undefined_reason: str = "the column has no values here"

    @classmethod
    def from_spec(cls, series: SeriesSpec) -> SeriesInfo:
        """Return the description of the metric or aggregation `series`."""
        role = "metric" if series.metric else "aggregation"
        return cls(series.title, role, series.direction, series.formula.is_total, series.formula.undefined_reason)


class DerivedSeries(NamedTuple):
    """A series of group 0 that no formula computes. Its `values` and `row_counts` are those of the last bins."""

    name: str
    info: SeriesInfo
    values: Array
    row_counts: Array


def is_below_min_rows(row_counts: Array, group: Array, config: JobConfig) -> Array:
    """Return True where `group` is a segment and `row_counts` is positive but under the minimum of `config`."""
    return (group > 0) & (row_counts > 0) & (row_counts < config.min_segment_rows)


def compute_grid(series: SeriesSpec, bins: Bins, config: JobConfig, reference: Rollup | None) -> SeriesGrid:
    """Return `series` in `bins`, at the confidence level of `config`. The naive values need the pooled `reference`."""
    rollup, formula, shape = bins.rollup, series.formula, bins.is_pending.shape
    value, n, low, high = formula.estimate(rollup, config.confidence)
    naive = formula.compute_naive(rollup, reference) if reference and reference.used[0] else np.nan
    is_withheld = is_below_min_rows(formula.count_rows(rollup), rollup.group, config)
    is_withheld |= is_below_min_rows(rollup.rows, rollup.group, config)
    is_empty, is_undefined = rollup.rows == 0, ~np.isfinite(value)
    # The bins after a group's last label are pending, even if they are too small for the test of labelled proportions.
    label_counts = rollup.used.reshape(shape).cumsum(axis=1)
    is_after_last_label = ((label_counts == label_counts[:, -1:]) & (label_counts > 0)).ravel() & (rollup.used == 0)
    is_pending = series.needs_labels & (bins.is_pending.ravel() | (is_after_last_label & (rollup.unlabelled > 0)))
    masks = [is_withheld, is_empty, is_pending, is_undefined, np.tile(bins.is_partial, shape[0])]
    status = np.select(masks, [WITHHELD, EMPTY, PENDING, UNDEFINED, PARTIAL], default=OK).astype(np.uint8)

    def hide(values: Array | float, is_hidden: Array) -> Array:
        return np.where(is_hidden | np.isinf(values), np.nan, values).reshape(shape)

    value, low, high = (hide(values, is_withheld | is_empty | is_undefined) for values in (value, low, high))
    n, naive = hide(n, is_withheld), hide(naive, is_withheld | is_empty)
    return SeriesGrid(value, n, low, high, naive, status.reshape(shape))


def build_derived_grid(values: Array, row_counts: Array, bins: Bins) -> SeriesGrid:
    """Return a grid of group 0 with `values` and `row_counts` in the last of `bins`. The earlier bins are absent."""
    bin_count = bins.calendar.size
    padding, no_values = np.full(bin_count - len(values), np.nan), np.full((1, bin_count), np.nan)
    value, n = (np.append(padding, fill_non_finite(array, np.nan)) for array in (values, row_counts))
    masks = [np.arange(bin_count) < len(padding), bins.row_counts[0] == 0, np.isnan(value), bins.is_partial]
    status = np.select(masks, [ABSENT, EMPTY, UNDEFINED, PARTIAL], default=OK)
    return SeriesGrid(value[None], n[None], low=no_values, high=no_values, naive=no_values, status=status[None])
