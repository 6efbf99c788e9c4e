"""Approximate quantiles that do not depend on the order or batching of the rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from binned_monitor.core.arrays import Array

MAX_BUCKET_COUNT = 4096
DECILES = np.arange(1, 10) / 10
# A cut is the number with the fewest digits whose rank is within this distance of its decile.
DECILE_TOLERANCE = 0.01
MAX_DIGIT_COUNT = 17


@dataclass(frozen=True)
class Sketch:
    """A histogram of floats that drops the fewest trailing bits that leave at most MAX_BUCKET_COUNT buckets."""

    values: Array  # ascending, and truncated towards 0
    counts: Array
    dropped_bit_count: int

    def __add__(self, other: Sketch) -> Sketch:
        values, counts = np.append(self.values, other.values), np.append(self.counts, other.counts)
        order = np.argsort(values)
        return _truncate_values(values[order], counts[order], max(self.dropped_bit_count, other.dropped_bit_count))

    def find_quantiles(self, probabilities: Array) -> Array:
        """Return the smallest and the largest value that each quantile at probabilities can have, as two lines."""
        truncated = self.values[np.searchsorted(np.cumsum(self.counts), probabilities * self.counts.sum())]
        filled = (truncated.view(np.int64) | ((1 << self.dropped_bit_count) - 1)).view(np.float64)
        return np.sort([truncated, filled], axis=0)

    def choose_decile_cuts(self) -> set[tuple[float, bool]]:
        """Return a round number near each decile, and whether a value must exceed it to lie above the cut.

        Both kinds of cut are made at 0 and at a value that is tied around its decile, which sets that value apart.
        """
        if not len(self.values):
            return set()
        lower, upper = (self.find_quantiles(DECILES + side * DECILE_TOLERANCE) for side in (-1, 1))
        numbers, is_tied = list(map(_find_shortest_decimal, lower[0], upper[1])), lower[0] == upper[0]
        strict_cuts = {(number, True) for number, tied in zip(numbers, is_tied) if tied or number == 0}
        return strict_cuts | {(number, False) for number in numbers}


def build_sketch(values: Array) -> Sketch:
    """Return the sketch of the finite entries of values."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    # Adding 0 turns -0 into 0.
    return _truncate_values(distinct.astype(np.float64) + 0.0, counts, 0)


def _truncate_values(ascending: Array, counts: Array, bit_count: int) -> Sketch:
    """Return the sketch of ascending values that occur counts times, with at least bit_count bits dropped."""
    bits = ascending.view(np.uint64)
    if len(bits) > MAX_BUCKET_COUNT:
        # Adjacent values stay distinct while the highest bit in which they differ is kept.
        difference = np.partition(bits[1:] ^ bits[:-1], -MAX_BUCKET_COUNT)[-MAX_BUCKET_COUNT]
        bit_count = max(bit_count, int(difference).bit_length())
    truncated = (bits >> bit_count << bit_count).view(np.float64)
    starts = np.flatnonzero(np.diff(truncated, prepend=np.nan))
    return Sketch(truncated[starts], np.add.reduceat(counts, starts), bit_count)


def _find_shortest_decimal(low: float, high: float) -> float:
    """Return the number with the fewest significant digits from low to high."""
    rounded = (float(f"{low / 2 + high / 2:.{digit_count}e}") for digit_count in range(MAX_DIGIT_COUNT))
    return next((number for number in (0.0, *rounded) if low <= number <= high), float(low))
