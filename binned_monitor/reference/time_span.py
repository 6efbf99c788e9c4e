"""The time span of a table, without the outlier timestamps that lie far from all other rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Aggregate
from binned_monitor.aggregate.specs import STATES
from binned_monitor.core.arrays import Array, sum_by_index
from binned_monitor.core.calendar import DAY, YEAR, Calendar, build_calendar, find_partial_bins, parse_frequency

WEEKLY = parse_frequency("W")

# The maximum proportion of the rows that can be outliers at either end.
MAX_OUTLIER_PROPORTION = 0.05
# At the table's mean row rate, the gap before the outliers must have room for this many times their count.
MIN_GAP_CAPACITY = 20
# The gap must also be so long, so many times any other, and half the duration of the table or SUFFICIENT_GAP.
MIN_GAP, MIN_GAP_RATIO, SUFFICIENT_GAP = 62 * DAY, 3, 0.9 * YEAR


class TimeSpan(NamedTuple):
    """The first and last timestamps that are not outliers, and the row counts inside and outside that range."""

    first: int
    last: int
    row_count: int
    outlier_row_count: int

    def find_outside_bins(self, calendar: Calendar) -> Array:
        """Return a mask of the bins of `calendar` that lie entirely before or after the span."""
        return (calendar.edges[1:] <= self.first) | (calendar.edges[:-1] > self.last)

    def find_partial_bins(self, calendar: Calendar) -> Array:
        """Return a mask of the bins of `calendar` that the span does not cover completely."""
        is_partial = self.find_outside_bins(calendar)
        start, end = calendar.find_bins(np.array([self.first, self.last])) + np.array([0, 1])
        inside = calendar._replace(edges=calendar.edges[start : end + 1])
        is_partial[start:end] = find_partial_bins(inside, self.first, self.last, self.row_count)
        return is_partial


def find_time_span(aggregate: Aggregate) -> TimeSpan | None:
    """Return the span of `aggregate`, or None if no row has a timestamp. Outliers are found week by week."""
    if aggregate.first is None or aggregate.last is None:
        return None
    row_counts = aggregate.accumulators[STATES].table.sum(axis=0)
    is_populated = (aggregate.group == 0) & (row_counts > 0)
    bucket_starts, row_counts = aggregate.time_bucket[is_populated], row_counts[is_populated]
    total = int(row_counts.sum())
    if np.diff(np.sort(bucket_starts)).max(initial=0) < MIN_GAP:
        return TimeSpan(aggregate.first, aggregate.last, total, 0)

    calendar = build_calendar(WEEKLY, aggregate.first, aggregate.last)
    weekly_counts = sum_by_index(np.maximum(calendar.find_bins(bucket_starts), 0), row_counts, calendar.size)
    start, end = _find_inlier_bins(calendar, weekly_counts)
    row_count = int(weekly_counts[start:end].sum())
    start_time, end_time = int(calendar.edges[start]), int(calendar.edges[end])
    # Where the exact timestamps beside a gap are unknown, as in a saved reference, the edges of the weeks are used.
    exact = [
        time for time in (aggregate.first, aggregate.last, *aggregate.gap_boundaries) if start_time <= time < end_time
    ]
    first = min((time for time in exact if time < calendar.edges[start + 1]), default=start_time)
    last = max((time for time in exact if time >= calendar.edges[end - 1]), default=end_time - 1)
    return TimeSpan(first, last, row_count, total - row_count)


def _find_inlier_bins(calendar: Calendar, row_counts: Array) -> tuple[int, int]:
    """Return the start and end indices of the bins that no long gap separates from the central 90% of `row_counts`."""
    populated = np.flatnonzero(row_counts)
    starts, ends = calendar.edges[populated], calendar.edges[populated + 1]
    cumulative = np.cumsum(row_counts[populated])
    total = cumulative[-1]
    low = int(np.searchsorted(cumulative, MAX_OUTLIER_PROPORTION * total, side="right"))
    high = int(np.searchsorted(cumulative, (1 - MAX_OUTLIER_PROPORTION) * total))
    central_duration, gaps = float(ends[high] - starts[low]), starts[1:] - ends[:-1]
    # Neither an off-season nor an outage of a few months splits a table.
    max_central_gap = gaps[low:high].max(initial=0)
    is_long = gaps >= max(MIN_GAP, MIN_GAP_RATIO * max_central_gap, min(central_duration / 2, SUFFICIENT_GAP))
    has_capacity = gaps / central_duration * total >= MIN_GAP_CAPACITY * np.minimum(cumulative, total - cumulative)[:-1]
    splits = np.flatnonzero(is_long & has_capacity)
    first = splits[splits < low].max(initial=-1) + 1
    last = splits[splits >= high].min(initial=len(populated) - 1)
    return int(populated[first]), int(populated[last]) + 1
