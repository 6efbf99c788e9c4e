"""The aggregations of NUMERIC_AGGS_TO_CALC. Each summarises one column over every row that has a timestamp."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.ordered import Ordered
from binned_monitor.aggregate.specs import AccumulatorSpec, Identity, Kind, Number, Presence
from binned_monitor.aggregate.values import apply_to_sorted
from binned_monitor.core.arrays import Array, compute_prefix_sums, divide, fill_non_finite
from binned_monitor.metrics.estimators import (
    Proportion,
    compute_mean_size,
    compute_total_size,
    estimate_mean,
    floor_variance,
    make_count_signal,
    make_mean_signal,
    to_proportion,
)
from binned_monitor.metrics.formula import Estimates, Formula, Signal

# The mean of a signed column is taken as at least this fraction of its root mean square.
MIN_RELATIVE_MEAN = 0.01
# The reference's farthest row is taken to be this many standard deviations from its mean.
EXTREME_Z_SCORE = 3
PERCENTILE_PATTERN = r"p(100|\d{1,2}(\.\d+)?)"


class Aggregation(Formula):
    """A summary of column without an interval. spec is its main accumulator."""

    undefined_reason = "the column has no values here"
    kind = Kind.MOMENTS
    subject: type[Number | Presence | Identity] = Number

    def __init__(self, column: str) -> None:
        self.spec = AccumulatorSpec(self.kind, self.subject(column))
        self.specs = (self.spec,)

    def compute_values(self, rollup: Rollup) -> Array:
        raise NotImplementedError

    def count_rows(self, rollup: Rollup) -> Array:
        return rollup[self.spec].n if self.subject is Number else rollup.rows

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        return Estimates.without_interval(self.compute_values(rollup), self.count_rows(rollup))


class Mean(Aggregation):
    """The weighted mean. That of a column of zeros and ones is treated as a proportion."""

    is_location = True

    def compute_values(self, rollup: Rollup) -> Array:
        return rollup[self.spec].mean

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        moments = rollup[self.spec]
        if proportion := to_proportion(moments):
            return Estimates(moments.mean, moments.n, *proportion.compute_interval(rollup.group, confidence))
        return estimate_mean(moments, rollup.group, confidence)

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        proportion, baseline = to_proportion(rollup[self.spec]), to_proportion(reference[self.spec])
        if proportion and baseline:
            return proportion.compute_signal(baseline, rollup.group)
        return make_mean_signal(rollup[self.spec], reference[self.spec], rollup.group)


class Sum(Aggregation):
    """The weighted sum, whose signal is that of a compound Poisson total."""

    is_total = True

    def compute_values(self, rollup: Rollup) -> Array:
        return np.where(self.count_rows(rollup) > 0, rollup[self.spec].total, np.nan)

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        moments, baseline, group = rollup[self.spec], reference[self.spec], rollup.group
        # The mean and the mean square of a row's term, which is its weight times its value.
        mean = divide(baseline.total, baseline.n)
        mean_square = floor_variance(divide(baseline.sum_of_squared_terms, baseline.n), mean)
        # In this unit, a sum of independent rows has the variance of a count.
        unit = divide(mean_square, np.maximum(np.abs(mean), MIN_RELATIVE_MEAN * np.sqrt(mean_square)))
        relative_variance = np.maximum(1 - mean**2 / mean_square, 1e-12)
        weight, baseline_weight = (divide(sums.squared_weight, sums.weight) for sums in (moments, baseline))
        # Thinner sampling adds to the entire variance of a count, of which relative_variance is a fraction.
        added_variance = 1 / compute_total_size(weight, baseline_weight[group]) - 1
        return Signal(
            deviation=self.compute_values(rollup) / unit[group],
            size=divide(relative_variance[group], relative_variance[group] + added_variance),
            row_variance=relative_variance,
            reference_size=baseline.n,
            scale=unit,
        )


class ValueCount(Aggregation):
    """The weight of the rows that have a value."""

    is_total = True
    kind, subject = Kind.COUNTS, Presence

    def compute_values(self, rollup: Rollup) -> Array:
        return np.where(rollup.rows > 0, rollup[self.spec].weight[1], np.nan)

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        weight, unit = (divide(bins.totals.squared_weight, bins.totals.weight) for bins in (rollup, reference))
        signal = make_count_signal(self.compute_values(rollup) / unit[rollup.group], reference.rows)
        return signal._replace(size=compute_total_size(weight, unit[rollup.group]), scale=unit)


class DistinctCount(Aggregation):
    """The number of distinct values in rows with a positive weight."""

    is_total = True
    kind, subject = Kind.VALUES, Identity

    def compute_values(self, rollup: Rollup) -> Array:
        def count(ordered: Ordered) -> list[Array]:
            return [np.diff(compute_prefix_sums(ordered.weight > 0)[ordered.starts])]

        (counts,) = rollup.memoize((self.spec, "distinct"), lambda: apply_to_sorted(count, rollup[self.spec]))
        return np.where(rollup.rows > 0, counts, np.nan)

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        return make_count_signal(self.compute_values(rollup), reference.rows)


class Dispersion(Aggregation):
    """The sample variance raised to power, which is 0.5 for the standard deviation."""

    undefined_reason = "the column has fewer than two values here"
    kind = Kind.FOURTH_MOMENTS

    def __init__(self, column: str, power: float) -> None:
        super().__init__(column)
        self.power = power

    def compute_values(self, rollup: Rollup) -> Array:
        return rollup[self.spec].compute_sample_variance(rollup.aggregate.unit_weight) ** self.power

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        moments, baseline, group = rollup[self.spec], reference[self.spec], rollup.group
        variance = floor_variance(baseline.variance, baseline.mean)
        # The relative variance of a squared deviation is the kurtosis minus 1, here at least a normal sample's 2.
        relative_variance = np.maximum(fill_non_finite(divide(baseline.compute_central(4), variance**2), 0) - 1, 2)
        return Signal(
            deviation=(moments.variance - baseline.variance[group]) / variance[group],
            size=compute_mean_size(moments, group) - 1,
            row_variance=relative_variance,
            reference_size=compute_mean_size(baseline, reference.group),
            slope=relative_variance,
            scale=self.power * self.compute_values(reference),
        )


class Extreme(Aggregation):
    """The minimum or the maximum."""

    requires_similar_sizes = True
    is_location = True

    def __init__(self, column: str, is_maximum: bool) -> None:
        super().__init__(column)
        self.is_maximum, self.extremes_spec = is_maximum, AccumulatorSpec(Kind.EXTREMES, Number(column))
        self.specs += (self.extremes_spec,)

    def compute_values(self, rollup: Rollup) -> Array:
        extremes = rollup[self.extremes_spec]
        return extremes.highest if self.is_maximum else extremes.lowest

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        # An extreme is one row, whatever the bin's size.
        moments, extremes = reference[self.spec], reference[self.extremes_spec]
        baseline = self.compute_values(reference)
        max_distance = np.maximum(extremes.highest - moments.mean, moments.mean - extremes.lowest)
        return Signal(
            deviation=self.compute_values(rollup) - baseline[rollup.group],
            size=np.ones(rollup.size),
            row_variance=floor_variance(
                np.maximum(moments.variance, (max_distance / EXTREME_Z_SCORE) ** 2), moments.mean
            ),
            reference_size=moments.n,
            slope=np.sign(baseline - moments.mean) * EXTREME_Z_SCORE / max_distance,
        )


class Quantile(Aggregation):
    """The quantile at probability, interpolated linearly (definition 7 of Hyndman and Fan, 1996)."""

    is_location = True
    kind = Kind.VALUES

    def __init__(self, column: str, probability: float) -> None:
        super().__init__(column)
        self.probability = probability

    def compute_values(self, rollup: Rollup) -> Array:
        def compute(ordered: Ordered) -> list[Array]:
            return [ordered.quantile(self.probability, rollup.aggregate.unit_weight)]

        return rollup.memoize(self, lambda: apply_to_sorted(compute, rollup[self.spec])[0])

    def _compute_proportion_above(self, rollup: Rollup, cuts: Array) -> Proportion:
        powers, bin_cuts = (1, 2) if rollup.totals.is_weighted else (1,), cuts[rollup.group]
        # A value that equals its cut counts half on each side.
        sides = (lambda x, cut: (x > cut) + 0.5 * (x == cut), lambda x, cut: (x < cut) + 0.5 * (x == cut))
        return Proportion(*(rollup[self.spec].compute_sum(side, bin_cuts, power) for power in powers for side in sides))

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        """Use the proportion of rollup above the quantile of reference, which is binomial for any column."""
        cuts, group = self.compute_values(reference), rollup.group
        proportion, baseline = (self._compute_proportion_above(bins, cuts) for bins in (rollup, reference))
        signal, is_unchanged = proportion.compute_signal(baseline, group), self.compute_values(rollup) == cuts[group]
        return signal._replace(deviation=np.where(is_unchanged, 0, signal.deviation), scale=np.nan)


# Each name, with its title and a function of the column that makes its formula.
AGGREGATIONS: dict[str, tuple[str, Callable[[str], Formula]]] = {
    "mean": ("Mean", Mean),
    "median": ("Median", partial(Quantile, probability=0.5)),
    "sum": ("Sum", Sum),
    "min": ("Minimum", partial(Extreme, is_maximum=False)),
    "max": ("Maximum", partial(Extreme, is_maximum=True)),
    "std": ("Standard deviation", partial(Dispersion, power=0.5)),
    "var": ("Variance", partial(Dispersion, power=1)),
    "count": ("Count", ValueCount),
    "nunique": ("Distinct count", DistinctCount),
}


def make_aggregation(column: str, name: str) -> tuple[str, Formula]:
    """Return the title and the formula of the aggregation name of column."""
    title, make_formula = AGGREGATIONS.get(name) or (name.upper(), partial(Quantile, probability=float(name[1:]) / 100))
    return f"{title} of {column}", make_formula(column)
