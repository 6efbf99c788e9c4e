"""Array operations that every package uses."""

from __future__ import annotations

from typing import Any, Dict, List

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

Array = np.ndarray
Records = List[Dict[str, Any]]


def divide(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """Return `numerator` / `denominator`, with NaN for 0/0 and infinity for x/0, and without a warning."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.true_divide(numerator, denominator)


def fill_non_finite(values: Array, default: ArrayLike) -> Array:
    """Return `values` with `default` in place of NaN and infinity."""
    return np.where(np.isfinite(values), values, default)


def to_optional_float(value: float) -> float | None:
    """Return `value` as a Python float, or None if it is not finite."""
    return float(value) if np.isfinite(value) else None


def subtract_weights(total: Array, part: Array) -> Array:
    """Return `total` - `part` for sums of weights, and exactly 0 where they differ only by rounding error."""
    return np.where(total - part > 1e-11 * total, total - part, 0)


def compute_kish_size(weight: Array, squared_weight: Array) -> Array:
    """Return the effective sample size (Kish, 1965) from the sums `weight` and `squared_weight`."""
    return fill_non_finite(divide(weight, squared_weight) * weight, 0)


def sum_by_index(indices: Array, values: Array | None, size: int) -> Array:
    """Return the sum of `values`, or the count if it is None, for each of `indices` in range(size), as floats."""
    return np.bincount(indices, values, size).astype(np.float64, copy=False)


def compute_prefix_sums(values: Array) -> Array:
    """Return the sum of values[:i] for each i from 0 to len(values)."""
    sums = np.zeros(len(values) + 1, np.result_type(values, np.int64))
    np.cumsum(values, out=sums[1:])
    return sums


class Partitions:
    """The slices starts[i]:starts[i + 1], which may be empty, of any number of arrays."""

    def __init__(self, starts: Array) -> None:
        self._count, self._nonempty = len(starts) - 1, np.flatnonzero(starts[1:] > starts[:-1])
        self._starts = starts.take(self._nonempty)

    def reduce(self, values: Array, combine: np.ufunc = np.add, if_empty: float = 0.0) -> Array:
        """Return each slice of `values` reduced with `combine`, or `if_empty`."""
        reduced = np.full(self._count, if_empty)
        if len(self._nonempty):
            reduced[self._nonempty] = combine.reduceat(values, self._starts)
        return reduced


def sum_partitions(values: Array, starts: Array) -> Array:
    """Return the sum of values[starts[i]:starts[i + 1]] for each i."""
    return Partitions(starts).reduce(values)


def concatenate_ranges(starts: Array, lengths: Array) -> Array:
    """Return the concatenation of range(start, start + length) over `starts` and `lengths`."""
    offsets = compute_prefix_sums(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def factorize_keys(keys: Array, key_count: int) -> tuple[Array, Array]:
    """Return the sorted distinct `keys`, which are in range(key_count), and each key's index among them."""
    if key_count <= 4 * len(keys) + 4096:
        is_present = np.zeros(key_count, bool)
        is_present[keys] = True
        return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[keys]
    indices, distinct = pd.factorize(keys, sort=True)
    return distinct, indices


def sort_with_order(values: Array) -> tuple[Array, Array]:
    """Return the finite `values` in ascending order, and the index that each had.

    numpy's sort is about three times as fast as its argsort, so the index is packed into each value's lowest bits.
    """
    if len(values) < 1000:
        order = values.argsort()
        return values.take(order), order
    index_mask = (1 << len(values).bit_length()) - 1
    order = values.astype(np.float64, copy=False).view(np.int64) & ~index_mask
    order |= np.arange(len(values))
    order.view(np.float64).sort()
    order &= index_mask
    ascending = values.take(order)
    if (ascending[1:] >= ascending[:-1]).all():
        return ascending, order
    # Some values differ only in the overwritten bits. A stable sort is linear on nearly sorted input.
    correction = ascending.argsort(kind="stable")
    return ascending.take(correction), order.take(correction)
