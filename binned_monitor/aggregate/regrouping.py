"""The two ways of summing into group bins: from the rows of a batch, and from other group bins."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.totals import Totals
from binned_monitor.core.arrays import Array, Partitions, compute_prefix_sums, concatenate_ranges, sum_by_index


class SortedRows:
    """The rows of a batch sorted by group bin, as summing a contiguous range is several times faster than scattering.

    Group bin i holds the rows order[starts[i]:starts[i + 1]]. `order` is None for the identity permutation.
    `weights` is in sorted order, or None if the rows are unweighted.
    """

    def __init__(self, order: Array | None, starts: Array, weights: Array | None = None) -> None:
        self.order, self.starts, self.weights = order, starts, weights
        self.row_counts = np.diff(starts)
        self.reduce = Partitions(starts).reduce

    @classmethod
    def sort(cls, indices: Array, size: int, weights: Array | None = None) -> SortedRows:
        """Sort rows with `weights` by their group bin `indices`, which are in range(size)."""
        # Logs are often sorted by time already. The short prefix rejects the others cheaply.
        is_sorted = all((part[1:] >= part[:-1]).all() for part in (indices[:100], indices))
        # For types of up to 16 bits, numpy's stable sort is a radix sort.
        order = None if is_sorted else indices.astype(np.min_scalar_type(size - 1)).argsort(kind="stable")
        starts = indices.searchsorted(np.arange(size + 1), sorter=order)
        return cls(order, starts, weights if weights is None or order is None else weights.take(order))

    @cached_property
    def totals(self) -> Totals:
        """The totals of each group bin."""
        counts = self.row_counts.astype(np.float64)
        return Totals.from_rows(lambda values: counts if values is None else self.reduce(values), self.weights)

    def permute(self, values: Array) -> Array:
        """Return `values`, which has an element for each row of the batch, in sorted order. It may not be a copy."""
        return values if self.order is None else values.take(self.order)

    def select_rows(self, mask: Array) -> SortedRows:
        """Return the rows in `mask`, which has an element for each row of the batch."""
        indices = np.flatnonzero(self.permute(mask))
        order = indices if self.order is None else self.order.take(indices)
        weights = None if self.weights is None else self.weights.take(indices)
        return SortedRows(order, indices.searchsorted(self.starts), weights)

    def find_extreme(self, values: Array, combine: np.ufunc) -> Array:
        """Return np.fmin or np.fmax, as `combine`, of each group bin's sorted `values` of positive weight, or NaN."""
        values = values if self.weights is None else np.where(self.weights > 0, values, np.nan)
        return self.reduce(values, combine, np.nan)


class Regrouping(NamedTuple):
    """Adds old group bin source[i] to new group bin target[i]. An old one may go to several new ones, or to none.

    Merging batches and rolling time buckets up to bins are both this operation.
    """

    source: Array
    target: Array
    size: int  # the number of new group bins

    def add(self, values: Array) -> Array:
        """Return the sum of `values`, an element for each old group bin, in each new group bin."""
        return sum_by_index(self.target, values[self.source], self.size)

    def map_entries(self, indices: Array, old_size: int) -> tuple[Array, Array]:
        """For sparse entries in the old group bins `indices`, of `old_size`, return pairs of entry and target."""
        starts = compute_prefix_sums(np.bincount(self.source, minlength=old_size))
        copy_counts = np.diff(starts)[indices]
        targets = self.target[np.argsort(self.source, kind="stable")]
        entries = np.repeat(np.arange(len(indices)), copy_counts)
        return entries, targets[concatenate_ranges(starts[indices], copy_counts)]
