"""The row count, weight and squared weight that every accumulator keeps, and the validation of saved arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Dict, TypeVar

import numpy as np

from binned_monitor.core.arrays import Array, compute_kish_size

Saved = Dict[str, Any]
ANY_LENGTH = -1

AnyTotals = TypeVar("AnyTotals", bound="Totals")


class Totals:
    """Three arrays of one shape: row counts, sums of weights and sums of squared weights.

    Without weights, all three are the array `count`, so callers need not distinguish the two cases.
    """

    def __init__(self, count: Array, weight: Array | None = None, squared_weight: Array | None = None) -> None:
        self.count, self.is_weighted = count, weight is not None
        self.weight = count if weight is None else weight
        self.squared_weight = count if squared_weight is None else squared_weight

    @classmethod
    def from_rows(cls: type[AnyTotals], sum_rows: Callable[[Any], Array], weights: Array | None) -> AnyTotals:
        """Return the totals of rows with `weights`. `sum_rows` sums a value of each row, or counts rows given None."""
        if weights is None:
            return cls(sum_rows(None))
        return cls(sum_rows(None), sum_rows(weights), sum_rows(weights * weights))

    @classmethod
    def concatenate(cls: type[AnyTotals], parts: Sequence[Totals]) -> AnyTotals:
        """Return `parts` joined along their last axis."""
        array_count = 3 if any(part.is_weighted for part in parts) else 1
        arrays = list(zip(*((part.count, part.weight, part.squared_weight) for part in parts)))
        return cls(*map(np.hstack, arrays[:array_count]))

    @property
    def arrays(self) -> list[Array]:
        """The distinct arrays, which are the arguments of the constructor."""
        return [self.count, self.weight, self.squared_weight] if self.is_weighted else [self.count]

    @property
    def kish_size(self) -> Array:
        """The effective sample size of Kish (1965)."""
        return compute_kish_size(self.weight, self.squared_weight) if self.is_weighted else self.count

    def apply(self: AnyTotals, function: Callable[[Array], Array]) -> AnyTotals:
        """Return the totals that result from applying `function` to each distinct array."""
        return type(self)(*map(function, self.arrays))

    def serialize_totals(self, count_key: str) -> Saved:
        """Return the arrays as JSON lists, with the counts under `count_key`."""
        saved = {count_key: to_integer_list(self.count)}
        if self.is_weighted:
            saved.update(weights=self.weight.tolist(), squares=self.squared_weight.tolist())
        return saved

    @classmethod
    def load_totals(cls: type[AnyTotals], saved: Saved, count_key: str, *shape: int, min_count: int = 0) -> AnyTotals:
        """Invert serialize_totals(count_key). Raise ValueError unless `saved` has `shape` and satisfies `min_count`."""
        count = load_counts(saved[count_key], *shape, min_value=min_count)
        weight_keys = ("weights", "squares") if "weights" in saved else ()
        return cls(count, *(load_numbers(saved[key], *count.shape, min_value=0) for key in weight_keys))


def to_integer_list(values: Array) -> list[Any]:
    """Return `values` as (nested) lists of Python integers."""
    return values.astype(np.int64).tolist()


def load_numbers(values: Any, *shape: int, min_value: float = -np.inf, below: float = np.inf) -> Array:
    """Return `values` as floats. Raise ValueError unless they have `shape`, are finite, and are within the bounds."""
    array = np.array(values, np.float64)
    has_shape = array.ndim == len(shape) and all(
        expected in (ANY_LENGTH, actual) for expected, actual in zip(shape, array.shape)
    )
    if not has_shape or not (np.isfinite(array) & (array >= min_value) & (array < below)).all():
        raise ValueError("a list has the wrong length or an impossible value")
    return array


def load_counts(values: Any, *shape: int, min_value: int = 0, below: float = 2**53) -> Array:
    """Return load_numbers of the same arguments, and raise ValueError if one of `values` is not an integer."""
    array = load_numbers(values, *shape, min_value=min_value, below=below)
    if (array % 1).any():
        raise ValueError("a count is not an integer")
    return array


def load_indices(values: Any, *shape: int, below: float) -> Array:
    """Return `values` as an integer array of `shape`. Raise ValueError unless all are in range(below)."""
    return load_counts(values, *shape, below=below).astype(np.int64)
