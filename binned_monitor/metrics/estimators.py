"""The sampling error and the confidence interval of a proportion, a mean and a total of weighted rows.

Variances are Taylor linearisations (Woodruff, 1971), expressed as effective sample sizes. A small bin may have missed
the heavy rows or the long tail, so it borrows from the other bins of its group. group is always the group of each bin.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.moments import Moments
from binned_monitor.core.arrays import Array, compute_kish_size, divide, fill_non_finite, subtract_weights, sum_by_index
from binned_monitor.metrics.formula import Estimates, Signal

# The effective sample sizes at which a bin's own estimate and its group's get equal weight.
DESIGN_EFFECT_PRIOR_SIZE = 100
ROW_WEIGHT_PRIOR_SIZE = 15
# Up to this ratio, a bin's typical weight is assumed to exceed the reference's through sampling error.
MAX_RANDOM_WEIGHT_RATIO = 1.25
# When a group's bins are pooled, each variance is capped at this multiple of their geometric mean.
MAX_POOLED_VARIANCE_RATIO = 5


def get_normal_upper_quantile(alpha: float) -> float:
    """Return the value that a standard normal variable exceeds with probability alpha."""
    return -NormalDist().inv_cdf(alpha)


@lru_cache(maxsize=64)
def get_normal_critical_value(confidence: float) -> float:
    """Return the half-width, in standard errors, of a two-sided normal interval at the level confidence."""
    return get_normal_upper_quantile((1 - confidence) / 2)


def get_student_critical_value(confidence: float, degrees_of_freedom: Array) -> Array:
    """Return the two-sided critical value of Student's t at the level confidence, or NaN for no degrees_of_freedom.

    It is exact for one and two degrees of freedom, and otherwise Fisher's series (Abramowitz and Stegun, 26.7.5).
    """
    z, inverse = get_normal_critical_value(confidence), divide(1, degrees_of_freedom)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    series = z + inverse * (terms[0] + inverse * (terms[1] + inverse * (terms[2] + inverse * terms[3])))
    for_one, for_two = np.tan(np.pi * confidence / 2), confidence * np.sqrt(2 / (1 - confidence**2))
    # Weights give fractional degrees of freedom, which are rounded down to at least 1. The offset absorbs rounding.
    degrees = degrees_of_freedom + 1e-9
    return np.where(degrees < 3, np.where(degrees < 2, np.where(degrees > 2e-9, for_one, np.nan), for_two), series)


def compute_wilson_interval(proportion: Array, n: Array, confidence: float) -> tuple[Array, Array]:
    """Return the score interval of a proportion of n rows at the level confidence (Wilson, 1927)."""
    shrinkage = divide(get_normal_critical_value(confidence) ** 2, n)
    centre = (proportion + shrinkage / 2) / (1 + shrinkage)
    margin = np.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4) / (1 + shrinkage)
    return np.where(proportion == 0, 0, centre - margin), np.where(proportion == 1, 1, centre + margin)


def compute_bounded_interval(centre: Array, margin: Array, lower: float, upper: float) -> tuple[Array, Array]:
    """Return centre ± margin, on the log scale if lower is finite and on the logit scale if upper is too."""
    if np.isinf(lower):
        return centre - margin, centre + margin
    if np.isinf(upper):
        factor = np.exp(divide(margin, centre - lower))
        return lower + (centre - lower) / factor, lower + (centre - lower) * factor
    width = upper - lower
    proportion = (centre - lower) / width
    odds, factor = divide(proportion, 1 - proportion), np.exp(divide(margin / width, proportion * (1 - proportion)))
    return upper - width / (1 + odds / factor), upper - width / (1 + odds * factor)


def raise_towards_prior(estimate: Array, prior: Array, prior_size: Array | float, size: Array) -> Array:
    """Return the mean of estimate and prior, weighted by size and prior_size, but no less than estimate."""
    return estimate + prior_size / (prior_size + size) * np.maximum(prior - estimate, 0)


def _compute_group_ratio(numerator: Array, denominator: Array, group: Array) -> Array:
    """Return, for each bin, the ratio of the finite sums over its group."""
    group_count = int(group.max(initial=0)) + 1
    sums = (sum_by_index(group, fill_non_finite(values, 0), group_count) for values in (numerator, denominator))
    return divide(*sums)[group]


def estimate_row_weight(subset: Sequence[Array], entire: Sequence[Array], group: Array) -> Array:
    """Return the size-biased mean weight of a row in a subset of each bin, such as its misses.

    subset and entire are each a sum of weights and a sum of squared weights. A small subset is raised towards the
    weight of its entire bin, times the subset's relative weight in the group.
    """
    (weight, squared_weight), bin_weight = subset, fill_non_finite(divide(entire[1], entire[0]), 1)
    relative_weight = _compute_group_ratio(squared_weight / bin_weight**2, weight / bin_weight, group)
    prior = bin_weight * fill_non_finite(relative_weight, 1)
    estimate = fill_non_finite(divide(squared_weight, weight), prior)
    return raise_towards_prior(estimate, prior, ROW_WEIGHT_PRIOR_SIZE, compute_kish_size(weight, squared_weight))


def make_count_signal(counts: Array, reference_rows: Array) -> Signal:
    """Return the signal of counts that have a Poisson variance, for groups with reference_rows."""
    return Signal(counts, np.ones(len(counts)), np.ones(len(reference_rows)), reference_rows)


def compute_total_size(weight: Array, reference_weight: Array) -> Array:
    """Return the divisor of a total's variance, which is below 1 where the typical weight exceeds reference_weight.

    Once a log is sampled more thinly, the same total comes from fewer and heavier rows, and varies more.
    """
    return np.fmin(divide(MAX_RANDOM_WEIGHT_RATIO * reference_weight, weight), 1)


def make_proportion_signal(
    proportion: Array, size: Array, baseline: Array, baseline_size: Array, group: Array
) -> Signal:
    """Return the binomial signal of a proportion of size rows, against each group's baseline of baseline_size rows."""
    # Half a row on each side, so that a reference without a single miss still has a variance.
    smoothed = (baseline * baseline_size + 0.5) / (baseline_size + 1)
    variance = smoothed * (1 - smoothed)
    return Signal(proportion - baseline[group], size, variance, baseline_size, slope=(1 - 2 * smoothed) / variance)


class Proportion(NamedTuple):
    """hits / (hits + misses) in each bin, where both are sums of weights."""

    hits: Array
    misses: Array
    hits_squared: Array | None = None  # the sums of squared weights; None without weights
    misses_squared: Array | None = None

    @property
    def value(self) -> Array:
        return divide(self.hits, self.hits + self.misses)

    def compute_size(self, group: Array, proportion: Array | None = None) -> Array:
        """Return the size n for which the variance is proportion * (1 - proportion) / n (Korn and Graubard, 1998).

        proportion defaults to the observed one.
        """
        total = self.hits + self.misses
        if self.hits_squared is None or self.misses_squared is None:
            return total
        entire = total, self.hits_squared + self.misses_squared
        hit_weight = estimate_row_weight((self.hits, self.hits_squared), entire, group)
        miss_weight = estimate_row_weight((self.misses, self.misses_squared), entire, group)
        proportion = fill_non_finite(self.value if proportion is None else proportion, 0.5)
        return total / (hit_weight + proportion * (miss_weight - hit_weight))

    def compute_interval(self, group: Array, confidence: float) -> tuple[Array, Array]:
        """Return Wilson's interval at the level confidence, for the effective sample size."""
        return compute_wilson_interval(self.value, self.compute_size(group), confidence)

    def compute_signal(self, reference: Proportion, group: Array) -> Signal:
        """Return the signal against reference, which has one bin for each group."""
        size = self.compute_size(group, reference.value[group])
        reference_size = reference.compute_size(np.arange(len(reference.hits)))
        return make_proportion_signal(self.value, size, reference.value, reference_size, group)


def to_proportion(moments: Moments) -> Proportion | None:
    """Return the proportion of ones if moments are those of zeros and ones in every bin, or else None."""
    mean, variance = moments.mean, moments.mean * (1 - moments.mean)
    errors = [moments.compute_central(2) - variance, moments.compute_central(3) - variance * (1 - 2 * mean)]
    if not ((np.abs(errors) <= 1e-9 * variance + 1e-14 * mean) | (moments.weight == 0)).all():
        return None
    ones = np.clip(moments.total, 0, moments.weight)
    ones_squared = np.clip(moments.sum_of_squared_terms, 0, moments.squared_weight)
    zeros_squared = subtract_weights(moments.squared_weight, ones_squared)
    return Proportion(ones, subtract_weights(moments.weight, ones), ones_squared, zeros_squared)


def compute_mean_size(moments: Moments, group: Array) -> Array:
    """Return the effective sample size of each mean of moments.

    Kish's size assumes that weights and values are unrelated. It is divided by the design effect of their relation,
    shrunk towards that of the group.
    """
    if not moments.is_weighted:
        return moments.n
    size, variance = moments.kish_size, moments.compute_central(2)
    linearised = moments.compute_central_by_squared_weight(2)
    group_effect = _compute_group_ratio(size * linearised, size * variance, group)
    group_effect = np.where(np.isfinite(group_effect) & (group_effect > 0), group_effect, 1)
    bin_effect = fill_non_finite(divide(linearised, variance), group_effect)
    credibility = size / (size + DESIGN_EFFECT_PRIOR_SIZE)
    return size / (credibility * bin_effect + (1 - credibility) * group_effect)


def _pool_variance_and_skew(variance: Array, third_moment: Array, size: Array, group: Array) -> tuple[Array, Array]:
    """Return, for each bin, the variance and skewness of its group's bins together."""

    def pool(values: Array) -> Array:
        return fill_non_finite(_compute_group_ratio(values * size, np.isfinite(values) * size, group), 0)

    geometric_mean = np.exp(pool(np.log(np.where(variance > 0, variance, np.nan))))
    # Without the cap, one mistyped value would widen the interval of every bin.
    scale = np.fmin(divide(MAX_POOLED_VARIANCE_RATIO * geometric_mean, variance), 1)
    pooled_variance = pool(variance * scale)
    return pooled_variance, fill_non_finite(divide(pool(third_moment * scale**1.5), pooled_variance**1.5), 0)


def estimate_mean(moments: Moments, group: Array, confidence: float) -> Estimates:
    """Return the means of moments with Student's interval at the level confidence, extended towards the long tail.

    A sample that missed the tail has both a low mean and a low variance. So on that side the standard error is
    evaluated at the end of the interval, growing with the mean at the rate that the skewness implies.
    """
    mean, variance, size = moments.mean, moments.variance, compute_mean_size(moments, group)
    second, third = moments.compute_central(2), moments.compute_central(3)
    pooled_variance, pooled_skew = _pool_variance_and_skew(second, third, size, group)
    skew = fill_non_finite(divide(third, second**1.5), 0)
    skew = np.where(np.abs(skew) > np.abs(pooled_skew), skew, pooled_skew)
    # The longer the tail, the more rows a low variance needs to be credible. A variance of 0 never is.
    prior_size = 1 + pooled_skew**2 / 2
    variance = raise_towards_prior(variance, pooled_variance, prior_size, np.where(variance == 0, 0, size))
    critical_value = get_student_critical_value(confidence, np.minimum(size, moments.kish_size) - 1)
    margin = critical_value * np.sqrt(divide(variance, size))
    growth = np.minimum(np.abs(skew) * get_normal_critical_value(confidence) / (2 * np.sqrt(size)), 3)
    tail_margin = margin * (growth + np.sqrt(1 + growth**2))
    low, high = mean - np.where(skew < 0, tail_margin, margin), mean + np.where(skew > 0, tail_margin, margin)
    return Estimates(mean, moments.n, low, high)


def floor_variance(variance: Array, mean: Array) -> Array:
    """Return variance, raised to the rounding error of mean, so that a constant column has a finite z-score."""
    return np.maximum(variance, (1e-9 * mean) ** 2 + 1e-60)


def make_mean_signal(moments: Moments, reference: Moments, group: Array) -> Signal:
    """Return the signal of the means of moments against those of reference."""
    variance = floor_variance(reference.variance, reference.mean)
    # The standard deviation of a skewed quantity tends to grow in proportion to its mean.
    slope = fill_non_finite(divide(reference.compute_central(3), variance**2), 0)
    size, reference_size = compute_mean_size(moments, group), compute_mean_size(reference, np.arange(len(variance)))
    return Signal(moments.mean - reference.mean[group], size, variance, reference_size, slope)
