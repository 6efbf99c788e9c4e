"""The sorted distinct values of some group bins, from which every rank statistic is computed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from binned_monitor.core.arrays import Array, compute_prefix_sums, sort_with_order, sum_by_index, sum_partitions

# A summary has at most this many quantiles, however many values may be kept exactly.
MAX_SUMMARY_LENGTH = 200_000


class Run(NamedTuple):
    """Unsorted values with the totals of each, as arrays in memory or in a temporary file.

    Unlike Totals, it omits the arrays that follow from the others, to save memory.
    """

    values: Any
    counts: Any = None  # None if each value is one row
    weights: Any = None  # None without weights
    squared_weights: Any = None  # None unless there are both counts and weights

    def get_totals(self, weight_power: int) -> Array | None:
        """Return each value's sum of weight ** `weight_power`, or None if that is 1 for all."""
        if self.weights is None or weight_power == 0:
            return self.counts
        if weight_power == 1:
            return self.weights
        return self.weights * self.weights if self.squared_weights is None else self.squared_weights


@dataclass(frozen=True)
class Ordered:
    """Group bin i has the entries values[starts[i]:starts[i + 1]], which are distinct and ascending.

    Prefix sums run across group bins, and have one more element than there are entries.
    """

    starts: Array
    values: Array
    cumulative_counts: Array  # the prefix sums of the entries' row counts
    entry_weights: tuple[Array, ...] = ()  # each entry's weight and squared weight, if the rows are weighted

    @property
    def is_weighted(self) -> bool:
        return bool(self.entry_weights)

    @property
    def counts(self) -> Array:
        return np.diff(self.cumulative_counts)

    @property
    def weight(self) -> Array:
        return self.entry_weights[0] if self.is_weighted else self.counts

    @property
    def squared_weight(self) -> Array:
        return self.entry_weights[1] if self.is_weighted else self.counts

    @cached_property
    def cumulative_weight(self) -> Array:
        """The prefix sums of the entries' weights."""
        return compute_prefix_sums(self.weight) if self.is_weighted else self.cumulative_counts

    @property
    def n(self) -> Array:
        """The row count of each group bin. `total_weight` and `total_squared_weight` are by group bin too."""
        return np.diff(self.cumulative_counts[self.starts])

    @property
    def total_weight(self) -> Array:
        return np.diff(self.cumulative_weight[self.starts])

    @property
    def total_squared_weight(self) -> Array:
        return sum_partitions(self.squared_weight, self.starts) if self.is_weighted else self.n

    @property
    def arrays(self) -> list[Array]:
        """The values and their totals, as the arguments of a Run."""
        return [self.values, self.counts, *self.entry_weights]

    def repeat_for_entries(self, values: Array) -> Array:
        """Return `values`, an element for each group bin, repeated for each of its entries."""
        return np.repeat(values, np.diff(self.starts))

    def quantile(self, probability: float, unit_weight: float | None = None) -> Array:
        """Return each group bin's quantile at `probability`, interpolated linearly as in pandas.

        An entry of weight w counts as w / `unit_weight` rows. The default is the minimum positive weight, so that
        the scale of the weights has no effect.
        """
        before, total = self.cumulative_weight, self.total_weight
        if not total.any():
            return np.full(len(total), np.nan)
        unit = (unit_weight or self.weight[self.weight > 0].min()) if self.is_weighted else 1.0
        start, position = before[self.starts[:-1]], np.maximum(total - unit, 0) * probability
        # Entries of zero weight are skipped, also at the end of a group bin.
        last = np.maximum(np.searchsorted(before, before[self.starts[1:]], "left") - 1, 0)
        lower = np.minimum(self._find_entries(start + position), last)
        upper = np.minimum(self._find_entries(before[lower + 1]), last)
        # The fraction of the interval [position, position + unit) that lies beyond the lower entry.
        fraction = np.clip((position - (before[lower + 1] - start - unit)) / unit, 0, 1)
        # Rounding error in the weights must not move a quantile off an exact value.
        fraction = fraction.round(9) if self.is_weighted else fraction
        low, high = self.values[lower], self.values[upper]
        return np.where(total > 0, np.where(fraction < 1, low + (high - low) * fraction, high), np.nan)

    def _find_entries(self, weight: Array) -> Array:
        return np.searchsorted(self.cumulative_weight, weight.astype(self.cumulative_weight.dtype), "right") - 1

    def get_values_at_weight(self, weight: Array) -> Array:
        """Return the values at the cumulative `weight`, counted across group bins."""
        return self.values.take(self._find_entries(weight), mode="clip")

    def is_tied(self, values: Array, indices: Array, end: Array | int) -> Array | int:
        """Return whether each of `values` equals an entry, given its insertion `indices` and its group bin's `end`."""
        return (indices < end) & (self.values.take(indices, mode="clip") == values) if len(self.values) else 0

    def get_weight_bounds(self, values: Array, indices: Array, end: Array | int) -> tuple[Array, Array]:
        """Return the cumulative weight below and up to each of `values`, with `indices` and `end` as in is_tied."""
        below = self.cumulative_weight.take(indices)
        return below, self.cumulative_weight.take(indices + self.is_tied(values, indices, end))


def sort_run(run: Run, starts: Array) -> Ordered:
    """Sort the partitions of `run` between `starts` in place, and return them with equal values merged."""
    values, *amounts = (array for array in run if array is not None)
    unsorted = np.flatnonzero(np.diff(starts) > 1)
    for start, end in zip(starts[unsorted].tolist(), starts[unsorted + 1].tolist()):
        if amounts:
            values[start:end], order = sort_with_order(values[start:end])
            for amount in amounts:
                amount[start:end] = amount[start:end].take(order)
        else:
            values[start:end].sort()
    return _merge_duplicates(run, starts)


def _merge_duplicates(run: Run, starts: Array) -> Ordered:
    """Return the partitions of `run` between `starts`, which are sorted, with an entry for each distinct value."""
    is_first = np.ones(len(run.values) + 1, bool)
    np.not_equal(run.values[1:], run.values[:-1], out=is_first[1:-1])
    is_first[starts] = True
    edges = np.flatnonzero(is_first)
    cumulative_counts = edges if run.counts is None else compute_prefix_sums(run.counts.astype(np.int64))[edges]
    weights: tuple[Array, ...] = ()
    if run.weights is not None:
        entries = np.cumsum(is_first[:-1]) - 1
        weights = tuple(sum_by_index(entries, run.get_totals(power), len(edges) - 1) for power in (1, 2))
    return Ordered(np.searchsorted(edges, starts), run.values.take(edges[:-1]), cumulative_counts, weights)


def summarize_values(ordered: Ordered, max_exact_count: float) -> Ordered:
    """Return `ordered` with evenly spaced quantiles in each group bin that has over `max_exact_count` entries.

    The group bin is cut into slices of equal weight, and each entry moves to the median of the slice that holds its
    midpoint. So no rank moves by more than one slice.
    """
    large_bins = np.flatnonzero(np.diff(ordered.starts) > max_exact_count)
    if not len(large_bins):
        return ordered
    values, before = ordered.values.copy(), ordered.cumulative_weight
    for start, end in zip(ordered.starts[large_bins], ordered.starts[large_bins + 1]):
        edges = np.linspace(before[start], before[end], int(min(max_exact_count, MAX_SUMMARY_LENGTH)) + 1)
        medians = ordered.get_values_at_weight((edges[:-1] + edges[1:]) / 2).clip(values[start], values[end - 1])
        cuts = np.searchsorted((before[start:end] + before[start + 1 : end + 1]) / 2, edges[1:-1])
        values[start:end] = np.repeat(medians, np.diff(cuts, prepend=0, append=end - start))
    return _merge_duplicates(Run(values, *ordered.arrays[1:]), ordered.starts)
