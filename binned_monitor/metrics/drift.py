"""Distances between the distribution of a column in each bin and its distribution in the reference."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.accumulators import Labels
from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.ordered import Ordered
from binned_monitor.aggregate.specs import AccumulatorSpec, Category, Kind, Number
from binned_monitor.aggregate.values import apply_to_sorted
from binned_monitor.core.arrays import (
    Array,
    Partitions,
    compute_kish_size,
    compute_prefix_sums,
    divide,
    sum_by_index,
)

# The first distance of each kind lies from 0 to 1, and is always computed.
METRICS_BY_KIND = {"number": ("KS", "PSI", "JS", "WASSERSTEIN"), "category": ("TV", "PSI", "JS")}


def make_drift_spec(column: str, kind: str) -> AccumulatorSpec:
    """Return the spec of the accumulator for column, whose kind is "number" or "category"."""
    if kind == "number":
        return AccumulatorSpec(Kind.VALUES, Number(column))
    return AccumulatorSpec(Kind.LABELS, Category(column))


class Distances(NamedTuple):
    by_metric: dict[str, Array]
    n: Array  # the real rows that have a value
    weight: Array  # their weight
    effective_size: Array  # of Kish (1965)


def _compute_kish_size(sample: Labels | Ordered) -> Array:
    return compute_kish_size(sample.total_weight, sample.total_squared_weight)


class ReferenceDistribution:
    """The distribution of column, a number or a category by kind, in the one bin of reference.

    It computes the default distance of that kind, and those of requested_metrics that apply to it.
    """

    def __init__(self, column: str, kind: str, requested_metrics: list[str], reference: Rollup) -> None:
        self.column, self.kind, self.spec = column, kind, make_drift_spec(column, kind)
        self.default_metric, *optional_metrics = METRICS_BY_KIND[kind]
        self.metrics = [self.default_metric, *(metric for metric in requested_metrics if metric in optional_metrics)]
        self.reference = reference[self.spec].to_ordered() if kind == "number" else reference[self.spec]
        self.unit_weight, self.weight = reference.aggregate.unit_weight, float(self.reference.total_weight[0])
        # Rows that all have the weight 0 are not a reference.
        self.n = float(self.reference.n[0]) if self.weight else 0.0
        self.effective_size = float(_compute_kish_size(self.reference)[0])

    @cached_property
    def deciles(self) -> Array:
        """The upper edges of the bands. A value that several deciles share is a band, so that a move below it shows."""
        quantiles = [self.reference.quantile(tenth / 10, self.unit_weight)[0] for tenth in range(1, 10)]
        deciles, counts = np.unique(quantiles, return_counts=True)
        return np.union1d(deciles, np.nextafter(deciles[counts > 1], -np.inf))

    @cached_property
    def proportions(self) -> Array:
        """The proportion of each category, or of each band between deciles."""
        if self.kind == "number":
            return self._sum_by_band(self.reference)[0] / self.weight
        weights = sum_by_index(self.reference.codes[0], self.reference.totals.weight, len(self.reference.names))
        return divide(weights, self.weight)

    @cached_property
    def _areas(self) -> tuple[float, Array]:
        """The median, and the prefix sums of the values about it. That origin keeps the precision of large values."""
        median = self.reference.quantile(0.5)[0]
        return median, compute_prefix_sums((self.reference.values - median) * self.reference.weight) / self.weight

    @cached_property
    def _frequent_fractions(self) -> Array:
        """The non-integer values that more than one row in a thousand of the reference holds."""
        values = self.reference.values[self.reference.counts > max(1, self.n / 1000)]
        values = values[values != np.rint(values)]
        # If single precision merges a value with another one of the reference, its last digits are significant.
        singles = self.reference.values.astype(np.float32) if len(values) else values
        start, end = (np.searchsorted(singles, values.astype(np.float32), side) for side in ("left", "right"))
        return values[end - start == 1]

    def _match_single_precision(self, values: Array) -> Array:
        """Replace each of values that equals a frequent value of the reference in single precision."""
        frequent_singles, singles = self._frequent_fractions.astype(np.float32), values.astype(np.float32)
        indices = np.searchsorted(frequent_singles, singles).clip(max=len(frequent_singles) - 1)
        return np.where(frequent_singles[indices] == singles, self._frequent_fractions[indices], values)

    def compute_distances(self, rollup: Rollup) -> Distances:
        """Return the distances of each bin of rollup from the reference."""
        sample = rollup[self.spec]
        columns = apply_to_sorted(self._measure, sample) if self.kind == "number" else self._measure(sample)
        n, weight, kish_size, *distances = (column.astype(np.float64) for column in columns)
        by_metric = {metric: np.where(weight > 0, values, np.nan) for metric, values in zip(self.metrics, distances)}
        return Distances(by_metric, n, weight, kish_size)

    def _measure(self, sample: Labels | Ordered) -> list[Array]:
        """Return each bin's row count, weight and Kish's size, followed by its distances."""
        if not self.weight:
            distances = dict.fromkeys(self.metrics, np.full(len(sample.n), np.nan))
        elif isinstance(sample, Ordered):
            distances = self._compare_numbers(sample)
        else:
            expected = np.append(self.proportions, 0)[sample.translate_codes(self.reference.names)[0]]
            distances = self._compare_histograms(sample, sample.group_bin_index, sample.totals.weight, expected)
        return [sample.n, sample.total_weight, _compute_kish_size(sample), *map(distances.__getitem__, self.metrics)]

    def _compare_histograms(
        self, sample: Labels | Ordered, bin_index: Array, weight: Array, expected: Array
    ) -> dict[str, Array]:
        """Return the total variation, the Jensen-Shannon distance (Lin, 1991) and PSI (Jeffreys, 1946).

        The arrays describe categories or bands of sample, with their proportion in the reference as expected.
        """
        bin_index, weight, q = (array[weight > 0] for array in (bin_index, weight, expected))
        p, reference = weight / sample.total_weight[bin_index], self.proportions[self.proportions > 0]
        total = partial(sum_by_index, bin_index, size=len(sample.n))

        def sum_absent(function: Callable[[Array], Array]) -> Array:
            """Return the sum of function over the reference's proportions of the categories that each bin lacks."""
            present = total(np.where(q > 0, function(q), 0))
            return np.where(total(q > 0) < len(reference), function(reference).sum() - present, 0)

        absent, mixture = sum_absent(np.asarray), (p + q) / 2
        divergence = total(p * np.log2(p / mixture) + q * np.log2(np.where(q > 0, q / mixture, 1))) + absent
        # PSI gives half a row to a category that one side lacks. Over those that a bin lacks, the sum of
        # (half_row - q) log(half_row / q) is expanded.
        half_row, padded = divide(0.5, _compute_kish_size(sample)), np.where(q > 0, q, 0.5 / self.effective_size)
        stability = total((p - padded) * np.log(p / padded)) + sum_absent(lambda q: q * np.log(q))
        stability += (half_row * sum_absent(np.ones_like) - absent) * np.log(half_row) - half_row * sum_absent(np.log)
        variation = (total(np.abs(p - q)) + absent) / 2
        return {"TV": variation, "JS": np.sqrt(np.maximum(divergence, 0) / 2), "PSI": stability}

    def _sum_by_band(self, sample: Ordered) -> Array:
        width, bin_count = len(self.deciles) + 1, len(sample.n)
        keys = sample.repeat_for_entries(np.arange(bin_count) * width) + np.searchsorted(self.deciles, sample.values)
        return sum_by_index(keys, sample.weight, bin_count * width).reshape(-1, width)

    def _compare_numbers(self, sample: Ordered) -> dict[str, Array]:
        if len(self._frequent_fractions):
            sample = replace(sample, values=self._match_single_precision(sample.values))
        # The proportions of the reference, and then of the bin, that lie below and up to each value of sample.
        indices = self.reference.values.searchsorted(sample.values)
        bounds = self.reference.get_weight_bounds(sample.values, indices, len(self.reference.values))
        expected_below, expected_up_to = (weight / self.weight for weight in bounds)
        prefix_sums, repeat = sample.cumulative_weight, sample.repeat_for_entries
        offset, total = repeat(prefix_sums[sample.starts[:-1]]), repeat(sample.total_weight)
        below, up_to = (prefix_sums[:-1] - offset) / total, (prefix_sums[1:] - offset) / total
        # The two-sample Kolmogorov-Smirnov statistic is reached at, or just below, one of the sample's values.
        reduce_by_bin = Partitions(sample.starts).reduce
        distances = {"KS": reduce_by_bin(np.maximum(up_to - expected_up_to, expected_below - below), np.maximum)}
        if "WASSERSTEIN" in self.metrics:
            # The area between the two quantile functions (Vallender, 1974), with each step split where they cross.
            (median, areas), crossing = self._areas, np.clip(expected_up_to, below, up_to)
            integrate = partial(np.interp, xp=self.reference.cumulative_weight / self.weight, fp=areas)
            area = (sample.values - median) * (2 * crossing - below - up_to)
            area -= 2 * integrate(crossing) - integrate(below) - integrate(up_to)
            distances["WASSERSTEIN"] = np.maximum(reduce_by_bin(area), 0)
        if "PSI" in self.metrics or "JS" in self.metrics:
            by_band = self._sum_by_band(sample)
            bin_index, band = np.nonzero(by_band)
            distances.update(
                self._compare_histograms(sample, bin_index, by_band[bin_index, band], self.proportions[band])
            )
        return distances
