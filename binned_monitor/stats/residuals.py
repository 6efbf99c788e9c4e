"""Robust dispersion, isolated outliers and window tests, for many series at once."""

from __future__ import annotations

import math
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from binned_monitor.core.arrays import Array, divide, fill_non_finite
from binned_monitor.stats.observations import Observations

OUTLIER_Z = 4.0
OUTLIER_NEIGHBOUR_COUNT = 5
FIRST_CHECKPOINT = 8
ONSET_RADIUS = 8
# The median of a squared standard normal value, and the standard error of its logarithm for one observation.
CHI_SQUARE_MEDIAN, CHI_SQUARE_MEDIAN_ERROR = 0.455, 2.5
# Siegmund's correction for a random walk that overshoots its boundary.
OVERSHOOT = 0.583
MAX_CHUNK_SIZE = 2**16


class Residuals(NamedTuple):
    """Deviations from the reference's level. The first two fields have a column for each period."""

    deviation: Array  # 0 where there is no observation
    weight: Array  # one over the variance of deviation, overdispersion included; 0 where there is no observation
    level_variance: Array  # a column: the variance of the reference's level

    @property
    def z_score(self) -> Array:
        """Each period's deviation in standard errors; 0 where there is no observation."""
        return fill_non_finite(self.deviation / np.sqrt(divide(1, self.weight) + self.level_variance), 0)


class Screen(NamedTuple):
    """The window test of several series, or of one. Each field has a column for each observed period."""

    weight: Array  # 0 for an isolated outlier
    z_score: Array
    is_outlier: Array
    dispersion: Array


def compute_median(values: Array) -> Array:
    """Return the median of the last axis of values, ignoring NaN; NaN if nothing else is there."""
    if not values.size:
        return np.full(values.shape[:-1], np.nan)
    ordered, count = np.sort(values, axis=-1).ravel(), (~np.isnan(values)).sum(axis=-1)
    line_start = np.arange(0, values.size, values.shape[-1]).reshape(values.shape[:-1])
    return (ordered[line_start + np.maximum(count - 1, 0) // 2] + ordered[line_start + count // 2]) / 2


def standardize_residuals(observations: Observations, is_reference: Array, max_outlier_rate: float = 0.5) -> Residuals:
    """Return every period's deviation from the level of the reference, with a variance that allows for overdispersion.

    The variance between periods is DerSimonian and Laird's (1986) estimate, raised by its standard error so that a
    short reference demands more evidence. Periods far from the reference's median do not enter either estimate.

    Args:
        observations: the series.
        is_reference: a mask of the reference's periods, for all lines or for each.
        max_outlier_rate: if a larger proportion of the reference lies so far, as weekends may, that is normal.
    """
    value, variance = observations.value, observations.variance
    reference = np.where(is_reference, value, np.nan)
    squares = (reference - compute_median(reference)[:, None]) ** 2 / variance
    dispersion = np.fmax(compute_median(squares) / CHI_SQUARE_MEDIAN, 1)[:, None]
    is_outlier, is_typical = squares > OUTLIER_Z**2 * dispersion, np.isfinite(squares)
    is_typical &= ~is_outlier | (is_outlier.sum(axis=1) > max_outlier_rate * is_typical.sum(axis=1))[:, None]

    def pool(weight: Array) -> tuple[Array, Array, Array]:
        weight = np.where(is_typical, weight, 0)
        total = weight.sum(axis=1, keepdims=True)
        return weight, total, divide((weight * np.nan_to_num(value)).sum(axis=1, keepdims=True), total)

    weight, total, level = pool(1 / variance)
    degrees_of_freedom = is_typical.sum(axis=1, keepdims=True) - 1
    statistic = np.nansum(weight * (value - level) ** 2, axis=1, keepdims=True)
    excess = statistic * (1 + np.sqrt(divide(2, degrees_of_freedom))) - degrees_of_freedom
    between = fill_non_finite(divide(excess, total - divide((weight**2).sum(axis=1, keepdims=True), total)), 0).clip(0)
    _, total, level = pool(1 / (variance + between))
    is_observed = np.isfinite(value - level)
    return Residuals(
        deviation=np.where(is_observed, value - level, 0),
        weight=np.where(is_observed, 1 / (variance + between), 0),
        level_variance=divide(1, total),
    )


def estimate_running_dispersion(value: Array, variance: Array) -> tuple[Array, Array]:
    """Return how many times the variance of successive differences exceeds sampling, and the same where that is clear.

    Both have the shape of value, whose NaNs must come last in each line. An entry rests on the median of the periods
    before its checkpoint (8, 16, 32, ...), so later periods never change it. The first 8 use the first checkpoint.
    """
    squares = np.diff(value) ** 2 / (variance[:, 1:] + variance[:, :-1])
    estimate, significant = np.ones(value.shape), np.ones(value.shape)
    checkpoint = FIRST_CHECKPOINT
    while checkpoint < value.shape[1]:
        dispersion = compute_median(squares[:, : checkpoint - 1])[:, None] / CHI_SQUARE_MEDIAN
        if checkpoint == FIRST_CHECKPOINT:
            # Two outliers spoil most of so few differences, but not the distances from the median.
            distances = value[:, :checkpoint] - compute_median(value[:, :checkpoint])[:, None]
            about_median = compute_median(distances**2 / variance[:, :checkpoint])[:, None] / CHI_SQUARE_MEDIAN
            dispersion = np.minimum(dispersion, OUTLIER_Z * about_median)
        estimate[:, checkpoint * (checkpoint > FIRST_CHECKPOINT) :] = dispersion
        margin = math.exp(CHI_SQUARE_MEDIAN_ERROR / math.sqrt(checkpoint))
        significant[:, checkpoint:] = np.where(dispersion > margin**2, dispersion, 1)
        checkpoint *= 2
    return np.fmax(estimate, 1), significant


def find_outliers(value: Array, variance: Array, skew: Array) -> Array:
    """Return a mask of the periods that lie far from the median of the preceding ones, where the next period returns.

    variance includes overdispersion, and skew is that of Observations. The first period is never an outlier.
    """
    index = np.arange(value.shape[1])
    neighbours = np.maximum(index - OUTLIER_NEIGHBOUR_COUNT, 0)[:, None] + np.arange(OUTLIER_NEIGHBOUR_COUNT)
    step, is_long = np.diff(value, append=np.nan), np.isfinite(value).sum(axis=1, keepdims=True) > FIRST_CHECKPOINT
    is_outlier = (step**2 > variance * OUTLIER_Z**2 / 2) & (index > 0) & is_long
    lines, periods = np.nonzero(is_outlier)
    distance = value[lines, periods] - compute_median(value[lines[:, None], neighbours[periods]])
    has_returned = -step[lines, periods] / distance > 2 / 3
    variance = variance[lines, periods] * _compute_inflation(skew[lines], distance)
    is_outlier[lines, periods] = has_returned & (distance**2 > variance * OUTLIER_Z**2)
    return is_outlier


def _compute_inflation(skew: Array, difference: Array) -> Array:
    """Return the factor on a variance with which a z-score agrees with the signed root of the likelihood ratio."""
    return np.maximum(1 + skew * difference / 3, 1)


def get_window_lengths(max_length: int) -> Array:
    """Return 1, 2, 3, 4, 6, 8, 12, 16 and so on, up to max_length."""
    powers = 2 ** np.arange(max(max_length, 1).bit_length())
    lengths = np.unique(np.append(powers, powers * 3 // 2))
    return lengths[lengths <= max_length]


def scan_windows(value: Array, weight: Array, skew: Array, min_effect: Array, horizon: int | None = None) -> Array:
    """Return, for each period, the largest z-score of a window that ends with it against the periods before the window.

    This is the generalised likelihood ratio for a step of unknown size and onset. The sign is that of the step.

    Args:
        value: a line for each series and a column for each period.
        weight: one over the variance of value; 0 for a period that is left out.
        skew: see Observations.
        min_effect: for each line, the difference below which a window does not count.
        horizon: if given, a window is compared with only so many periods, and is at most half as long.
    """
    line_count, period_count = value.shape
    ends = np.arange(1, period_count + 1)
    starts = np.maximum(ends - get_window_lengths(horizon // 2 if horizon else period_count)[:, None], 0)
    z_scores = np.zeros(value.shape)
    chunk_size = max(MAX_CHUNK_SIZE // max(starts.size, 1), 1)
    for first in range(0, line_count if period_count else 0, chunk_size):
        lines = slice(first, first + chunk_size)
        sums = np.zeros((2, len(value[lines]), period_count + 1))
        np.cumsum([np.nan_to_num(value[lines]) * weight[lines], weight[lines]], axis=2, out=sums[..., 1:])
        before = sums.take(starts, axis=2)
        window = sums[:, :, None, 1:] - before
        if horizon:
            before -= sums.take(np.maximum(starts - horizon, 0), axis=2)
        difference = window[0] / window[1] - before[0] / before[1]
        inflation = _compute_inflation(skew[lines, None, None], difference)
        z_score = difference / np.sqrt((1 / window[1] + 1 / before[1]) * inflation)
        z_score[~(np.abs(difference) > min_effect[lines, None, None])] = 0
        rise, fall = np.fmax.reduce(z_score, axis=1), np.fmin.reduce(z_score, axis=1)
        z_scores[lines] = np.where(rise > -fall, rise, fall)
    return z_scores


def sum_windows(values: Array, starts: Array) -> Array:
    """Return, for each period, the sum of the last axis of values from its index in starts through that period."""
    cumulative = np.cumsum(values, axis=-1)
    return cumulative - (cumulative - values)[..., starts]


def score_windows(residuals: Residuals, skew: Array, is_included: Array, starts: Array) -> Array:
    """Return, for each period, the z-score of the window from its index in starts against the reference's level.

    Only the periods in is_included count, and skew is that of Observations. For windows inside the reference, which
    are nearer to its level, negate the level_variance of residuals.
    """
    weight = residuals.weight * is_included
    variance = divide(1, sum_windows(weight, starts))
    difference = sum_windows(residuals.deviation * weight, starts) * variance
    variance = np.maximum(variance + residuals.level_variance, variance / 2)
    return fill_non_finite(difference / np.sqrt(variance * _compute_inflation(skew[:, None], difference)), 0)


def screen_series(observations: Observations, order: Array, horizon: int | None) -> Screen:
    """Return the Screen of observations. order lists each line's observed periods first; scan_windows takes horizon."""
    value, variance = (np.take_along_axis(field, order, 1) for field in (observations.value, observations.variance))
    dispersion, clear_dispersion = estimate_running_dispersion(value, variance)
    is_outlier = find_outliers(value, variance * dispersion, observations.skew)
    weight = np.where(np.isnan(value) | is_outlier, 0, 1 / (variance * clear_dispersion))
    z_score = scan_windows(value, weight, observations.skew, observations.min_effect, horizon)
    return Screen(weight, z_score, is_outlier, dispersion)


def locate_step(value: Array, weight: Array, estimate: int, start: int, last: int) -> int:
    """Return the median of the likelihood of a step's onset, among the periods near estimate.

    Args:
        value: the observations of one series.
        weight: one over their variances.
        estimate: a rough onset.
        start, last: the first and the last period that may be used.
    """
    start, last = max(start, estimate - 2 * ONSET_RADIUS), min(last, estimate + 2 * ONSET_RADIUS)
    weights, totals = (np.cumsum(terms[start : last + 1]) for terms in (weight, weight * value))
    onsets = np.arange(start + 1, last + 1)
    before, after = weights[:-1], weights[-1:] - weights[:-1]
    squares = (totals[:-1] / before - (totals[-1:] - totals[:-1]) / after) ** 2 / (1 / before + 1 / after)
    squares = np.where(np.isfinite(squares) & (np.abs(onsets - estimate) <= ONSET_RADIUS), squares, -np.inf)
    if not np.isfinite(squares).any():
        return estimate
    cumulative = np.cumsum(np.exp((squares - squares.max()) / 2))
    return int(onsets[np.searchsorted(cumulative, cumulative[-1] / 2)])


def get_single_test_limit(alpha: float) -> float:
    """Return the z-score that a standard normal value exceeds with probability alpha, which is capped at 0.1."""
    return -NormalDist().inv_cdf(min(max(alpha, 1e-300), 0.1))


@lru_cache(maxsize=256)
def get_scan_limit(alpha: float) -> float:
    """Return the limit that scan_windows passes on one side at the rate alpha a period.

    Siegmund and Venkatraman (1995), "Using the generalized likelihood ratio statistic for sequential detection of a
    change-point", Annals of Statistics 23.
    """
    limits = get_single_test_limit(alpha) + np.linspace(0, 1.5, 31)
    points = limits * np.linspace(0.01, 1, 100)[:, None]
    integral = limits * (points * np.exp(-2 * OVERSHOOT * points)).mean(axis=0)
    rates = limits * np.exp(-(limits**2) / 2) / math.sqrt(8 * math.pi) * integral
    return float(np.interp(-math.log(alpha), -np.log(rates), limits))
