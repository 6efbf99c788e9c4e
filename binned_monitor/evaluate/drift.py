"""The distance of each drift column from the reference, for all rows and within each segment."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.accumulators import Labels
from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.ordered import Ordered
from binned_monitor.aggregate.values import apply_to_sorted
from binned_monitor.core.arrays import Array, compute_kish_size, divide, subtract_weights, sum_by_index
from binned_monitor.evaluate.binned import BinnedData
from binned_monitor.evaluate.bins import Bins, DerivedSeries, SeriesInfo
from binned_monitor.metrics.drift import Distances, ReferenceDistribution

# Within segments, a column is counted in this many bands, so that all segments are measured in one operation.
BAND_COUNT = 20
# The mean of the Kolmogorov distribution, and the mean of |N(0, 1)| / 2 raised by 5% for skewed counts.
NULL_KS, NULL_TV = 0.87, 0.42


class DriftGrid(NamedTuple):
    """KS or TV from each group's reference. The shape is (group, bin), with group 0 only unless has_segments."""

    distance: Array
    row_count: Array  # of the rows that have a value
    effective_size: Array


class _BandCounts(NamedTuple):
    """A column's values in the entries of a rollup."""

    proportions: Array  # (entry, band); NaN for an entry without values
    row_count: Array
    effective_size: Array


class ColumnDrift:
    """The drift of one column. Each result is computed when it is first read."""

    def __init__(self, column: str, kind: str, binned: BinnedData) -> None:
        """Prepare the reference distribution of `column` in `binned`. `kind` is "number" or "category"."""
        self._binned, reference = binned, binned.pool_overall_reference()
        self.distribution = ReferenceDistribution(column, kind, binned.config.drift_metrics, reference)
        self.series_name = f"{column}_{self.distribution.default_metric}"
        # A saved reference of version 1 holds the column only pooled.
        self._is_binned = bool(self.distribution.n) and reference.has_accumulator(self.distribution.spec, True)
        self.has_segments = self._is_binned and len(binned.aggregate.groups) > 1 and binned.span is not None

    @property
    def overall(self) -> Distances:
        """The distances of all rows after the reference."""
        return self._measure_monitored(self._binned.overall)[1]

    @cached_property
    def monitored(self) -> DriftGrid:
        """The distances in the monitoring bins. For group 0, the bins before the first monitored one are NaN."""
        bins = self._binned.monitoring
        return self._build_grid(self._measure_monitored(bins)[1], bins.rollup)

    @cached_property
    def reference(self) -> DriftGrid | None:
        """The distances of the reference's bins from the entire reference, or None if it holds the column pooled."""
        bins = self._binned.reference_bins
        if bins is None or not self._is_binned:
            return None
        return self._build_grid(self.distribution.compute_distances(bins.select_overall()), bins.rollup)

    @property
    def reference_row_count(self) -> Array:
        """Each group's number of reference rows that have a value."""
        return np.append(self.distribution.n, self._segments.row_count[1:] if self.has_segments else [])

    @property
    def reference_effective_size(self) -> Array:
        """Each group's effective number of reference rows that have a value."""
        return np.append(
            self.distribution.effective_size, self._segments.effective_size[1:] if self.has_segments else []
        )

    @property
    def null_distance(self) -> Array:
        """For each group, the mean distance between samples of n and m rows without drift, over sqrt(1/n + 1/m)."""
        if self.distribution.kind == "number" or not self.distribution.n:
            return np.full(len(self.reference_row_count), NULL_KS)
        by_group = [self.distribution.proportions, *(self._segments.proportions[1:] if self.has_segments else ())]
        return np.array([NULL_TV * np.sqrt(proportions * (1 - proportions)).sum() for proportions in by_group])

    def measure_pooled(self, mask: Array) -> DriftGrid:
        """Return the distances of the monitoring bins in `mask` together, as a grid with one bin."""
        bins = self._binned.monitoring
        return self._build_grid(self.distribution.compute_distances(bins.pool(mask, 1)), bins.pool(mask))

    def derive_series(self, bins: Bins) -> Iterator[DerivedSeries]:
        """Yield the series of each distance and of the missing rate, in the chart `bins`."""
        column, (rollup, distances) = self.distribution.column, self._measure_monitored(bins)
        reason = "the column has no values here" if self.distribution.n else "there are no reference values"
        for metric, values in distances.by_metric.items():
            info = SeriesInfo(f"Drift in {column} ({metric})", "drift", undefined_reason=reason)
            yield DerivedSeries(f"{column}_{metric}", info, values, distances.n)
        missing_rate = divide(subtract_weights(rollup.totals.weight, distances.weight), rollup.totals.weight)
        info = SeriesInfo(f"Missing share of {column}", "missing")
        yield DerivedSeries(f"{column}_missing_share", info, missing_rate, rollup.rows)

    def generate_notes(self) -> Iterator[str]:
        """Yield a note for each part of the column's drift that cannot be measured."""
        column, config = self.distribution.column, self._binned.config
        if self._binned.reference and not self.distribution.n:
            yield f"The reference has no value in {column!r}, so its drift is not measured."
        elif self._binned.reference and config.segment_columns and not self._is_binned:
            yield "The saved reference holds no drift within segments, so that is not judged. Save it again."
        if self.distribution.kind == "category" and "WASSERSTEIN" in config.drift_metrics:
            yield f"{column!r} holds categories, so it has no WASSERSTEIN distance."

    def _measure_monitored(self, bins: Bins) -> tuple[Rollup, Distances]:
        """Return the rows of group 0 in the `bins` after the reference, and their distances."""
        rollup = self._binned.select_monitored(bins)
        return rollup, bins.rollup.memoize(self.distribution, lambda: self.distribution.compute_distances(rollup))

    def _build_grid(self, exact: Distances, rollup: Rollup) -> DriftGrid:
        """Return the banded distances of `rollup`, with `exact` as the last bins of group 0."""
        grid = np.full((3, 1, rollup.size // len(self._binned.aggregate.groups)), np.nan)
        if self.has_segments:
            proportions, *sizes = self._count_bands(rollup)
            gaps, is_number = proportions - self._segments.proportions[rollup.group], self.distribution.kind == "number"
            distances = np.abs(gaps.cumsum(axis=1)).max(axis=1) if is_number else np.abs(gaps).sum(axis=1) / 2
            grid = np.reshape([distances, *sizes], (3, -1, grid.shape[2]))
        overall = [exact.by_metric[self.distribution.default_metric], exact.n, exact.effective_size]
        grid[:, 0] = np.pad(overall, [(0, 0), (grid.shape[2] - len(exact.n), 0)], constant_values=np.nan)
        return DriftGrid(*grid)

    @cached_property
    def _segments(self) -> _BandCounts:
        """The bands of every group in the reference."""
        assert self._binned.pooled_reference is not None
        return self._count_bands(self._binned.pooled_reference)

    def _count_bands(self, rollup: Rollup) -> _BandCounts:
        """Count `rollup` between the reference's quantiles, or in its most frequent categories and a remainder."""
        values, reference = rollup[self.distribution.spec], self.distribution.reference
        if self.distribution.kind == "number":
            quantiles = np.unique([reference.quantile(step / BAND_COUNT)[0] for step in range(BAND_COUNT + 1)])
            # The minimum is a separate band, so that a shift below it is measured.
            edges = np.append(np.nextafter(quantiles[0], -np.inf), quantiles)
            return _BandCounts(*apply_to_sorted(partial(_count_numbers, edges), values))
        codes = reference.codes[0][np.argsort(-reference.totals.weight, kind="stable")[:BAND_COUNT]]
        band = values.translate_codes([reference.names[code] for code in codes])[0] % (len(codes) + 1)
        return _sum_bands(values, values.totals.weight, values.group_bin_index, band, len(codes) + 1)


def _count_numbers(edges: Array, values: Ordered) -> _BandCounts:
    entry = values.repeat_for_entries(np.arange(len(values.n)))
    return _sum_bands(values, values.weight, entry, np.searchsorted(edges, values.values), len(edges) + 1)


def _sum_bands(values: Ordered | Labels, weight: Array, entry: Array, band: Array, band_count: int) -> _BandCounts:
    """Return `values` in `band_count` bands, given the `weight`, the `entry` and the `band` of each."""
    sums = sum_by_index(entry * band_count + band, weight, len(values.n) * band_count).reshape(-1, band_count)
    effective_size = compute_kish_size(values.total_weight, values.total_squared_weight)
    return _BandCounts(divide(sums, values.total_weight[:, None]), values.n, effective_size)
