"""The accumulator for means, variances and higher moments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import comb

import numpy as np

from binned_monitor.aggregate.regrouping import Regrouping, SortedRows
from binned_monitor.aggregate.specs import AccumulatorSpec, Kind
from binned_monitor.aggregate.totals import Saved, Totals, load_numbers
from binned_monitor.core.arrays import Array, divide, fill_non_finite, subtract_weights, sum_by_index

MOMENT_ORDERS = {Kind.MOMENTS: 3, Kind.FOURTH_MOMENTS: 4}
# Raw moments are faster to sum. They lose few digits while variance / mean square is at least this.
MIN_VARIANCE_RATIO = 1e-3
# An odd moment below this, in units of the standard deviation, is rounding error.
MIN_ODD_MOMENT = 1e-9


class Moments:
    """Power sums about an `origin` for each group bin, which is close enough to the values to avoid cancellation.

    Line k of sums.weight is the sum of weight * (value - origin) ** k. With weights, sums.squared_weight has such
    lines up to the highest even power, and sums.count has only line 0.
    """

    def __init__(self, origin: Array, sums: Totals) -> None:
        self.origin, self.sums = origin, sums
        self.totals = totals = sums.apply(lambda lines: lines[0])
        self.n, self.weight, self.squared_weight = totals.count, totals.weight, totals.squared_weight
        self.is_weighted, self.kish_size = totals.is_weighted, totals.kish_size
        self._mean_deviation = divide(sums.weight[1], totals.weight)

    @classmethod
    def from_values(cls, rows: SortedRows, values: Array, order: int) -> Moments:
        """Return the power sums up to `order` of `values`, which are in the order of `rows`."""
        sums = _sum_powers(rows, values, order)
        if _is_precise(sums.weight):
            return cls(np.zeros(len(rows.row_counts)), sums)
        origin = fill_non_finite(rows.find_extreme(values, np.fmin), 0)
        return cls(origin, _sum_powers(rows, values - origin.repeat(rows.row_counts), order))

    @classmethod
    def from_errors(cls, rows: SortedRows, errors: Array) -> dict[Callable[..., Array], Moments]:
        """Return the moments of the identity, np.abs and np.square of `errors` in unweighted `rows`, by function.

        The three have powers in common, which speeds up a regression. One that would be imprecise is omitted.
        """
        terms, squares = np.abs(errors), errors * errors
        first, absolute_first, second = rows.reduce(errors), rows.reduce(terms), rows.reduce(squares)
        third = rows.reduce(np.multiply(squares, errors, out=terms))
        absolute_third = rows.reduce(np.abs(terms, out=terms))
        fourth, sixth = rows.reduce(np.square(squares, out=squares)), rows.reduce(np.square(terms, out=terms))
        by_function: dict[Callable[..., Array], Array] = {
            np.asarray: np.array([rows.row_counts, first, second, third]),
            np.abs: np.array([rows.row_counts, absolute_first, second, absolute_third]),
            np.square: np.array([rows.row_counts, second, fourth, sixth]),
        }
        origin = np.zeros(len(first))
        return {function: cls(origin, Totals(sums)) for function, sums in by_function.items() if _is_precise(sums)}

    @classmethod
    def concatenate(cls, parts: Sequence[Moments]) -> Moments:
        return cls(np.concatenate([part.origin for part in parts]), Totals.concatenate([part.sums for part in parts]))

    def regroup(self, regrouping: Regrouping) -> Moments:
        source, target, size = regrouping
        origin, has_weight = np.zeros(size), self.weight[source] > 0
        origin[target[has_weight]] = self.origin[source[has_weight]]
        shift = self.origin[source] - origin[target]

        def merge_sums(sums: Array) -> Array:
            sums = sums.take(source, axis=1)
            shifted = (_shift_power_sum(sums, shift, power) for power in range(len(sums)))
            return np.array([sum_by_index(target, line, size) for line in shifted])

        return Moments(origin, self.sums.apply(merge_sums))

    def serialize(self, spec: AccumulatorSpec) -> Saved:
        """Return central moments, as the origin would disclose one row's value and depend on the row order."""
        deviation = np.sqrt(self.compute_central(2))

        def list_moments(sums: Array, min_power: int) -> list[list[float]]:
            powers = np.arange(min_power, len(sums))[:, None]
            # A moment that overflows is written as 0, and so is an odd one that is only rounding error.
            moments = fill_non_finite(
                np.array([self._center_moment(sums, power) for power in powers.ravel().tolist()]), 0
            )
            return np.where(np.abs(moments) > MIN_ODD_MOMENT * deviation**powers * (powers % 2), moments, 0).tolist()

        saved = self.totals.serialize_totals("n")
        saved.update(mean=fill_non_finite(self.mean, 0).tolist(), central=list_moments(self.sums.weight, 2))
        if self.is_weighted:
            saved["central_by_squares"] = list_moments(self.sums.squared_weight, 1)
        return saved

    @classmethod
    def deserialize(cls, saved: Saved, spec: AccumulatorSpec, size: int) -> Moments:
        order = MOMENT_ORDERS[spec.kind]
        totals, mean = Totals.load_totals(saved, "n", size), load_numbers(saved["mean"], size)
        central = np.vstack([np.ones(size), np.zeros(size), load_numbers(saved["central"], order - 1, size)])
        if not totals.is_weighted:
            return cls(mean, Totals(central * totals.count))
        by_squares = np.vstack([np.ones(size), load_numbers(saved["central_by_squares"], order // 2 * 2, size)])
        return cls(mean, Totals(totals.count[None], central * totals.weight, by_squares * totals.squared_weight))

    @property
    def total(self) -> Array:
        """The sum of weight * value."""
        return _shift_power_sum(self.sums.weight, self.origin, 1)

    @property
    def mean(self) -> Array:
        return self.origin + self._mean_deviation

    def compute_central(self, power: int) -> Array:
        """Return the weighted mean of (value - mean) ** power."""
        return self._center_moment(self.sums.weight, power)

    def compute_central_by_squared_weight(self, power: int) -> Array:
        """Return the mean of (value - mean) ** power under squared weights, as a sampling variance needs it."""
        return self._center_moment(self.sums.squared_weight, power)

    def _center_moment(self, sums: Array, power: int) -> Array:
        moment = divide(_shift_power_sum(sums, -self._mean_deviation, power), sums[0])
        return moment if power % 2 else np.maximum(moment, 0)

    @property
    def variance(self) -> Array:
        """The unbiased variance, for any scale of the weights. Without weights it equals that of pandas."""
        return _divide_by_excess(self.compute_central(2) * self.kish_size, self.kish_size, 1)

    def compute_sample_variance(self, unit_weight: float) -> Array:
        """Return the variance that pandas gives if a row of weight w is repeated w / `unit_weight` times."""
        return _divide_by_excess(self.compute_central(2) * self.weight, self.weight, unit_weight)

    @property
    def sum_of_squared_terms(self) -> Array:
        """The sum of (weight * value) ** 2."""
        return _shift_power_sum(self.sums.squared_weight, self.origin, 2)


def _divide_by_excess(numerator: Array, total: Array, unit: float) -> Array:
    """Return `numerator` / (`total` - `unit`), or NaN unless `total` exceeds `unit` by more than rounding error."""
    excess = subtract_weights(total, np.asarray(unit))
    return np.where(excess > 0, divide(numerator, excess), np.nan)


def _sum_powers(rows: SortedRows, deviations: Array, order: int) -> Totals:
    """Return the `sums` of a Moments up to `order`, for `deviations` from its origin in the order of `rows`."""

    def sum_lines(total: Array, weighted_deviations: Array, max_power: int) -> Array:
        terms = weighted_deviations * deviations
        lines = [total, rows.reduce(weighted_deviations), rows.reduce(terms)]
        for _ in range(2, max_power):
            terms *= deviations
            lines.append(rows.reduce(terms))
        return np.array(lines)

    totals = rows.totals
    if rows.weights is None:
        return Totals(sum_lines(totals.count, deviations, order))
    weighted = rows.weights * deviations
    by_squares = sum_lines(totals.squared_weight, weighted * rows.weights, order // 2 * 2)
    return Totals(totals.count[None], sum_lines(totals.weight, weighted, order), by_squares)


def _is_precise(sums: Array) -> bool:
    """Return whether the power `sums` of every group bin give its central moments without much cancellation."""
    weight, first, second = sums[:3]
    return bool((first**2 <= (1 - MIN_VARIANCE_RATIO) * weight * second).all())


def _shift_power_sum(sums: Array, shift: Array, power: int) -> Array:
    """Return sums[power] as it would be with `shift` added to every value, by the binomial theorem."""
    total = sums[0]
    for lower_power in range(1, power + 1):
        total = total * shift + comb(power, lower_power) * sums[lower_power]
    return total
