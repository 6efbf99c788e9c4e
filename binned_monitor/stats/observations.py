"""The input of the series model: values with a known sampling variance, on a scale that all series share.

One unit of that scale is about one unit of the logit for a proportion, a factor of 1.65 for a loss or a count, and
half a standard deviation of the rows for a mean. One set of priors therefore serves every series.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from binned_monitor.core.arrays import Array, divide, fill_non_finite

WEEKS_PER_YEAR = 365.25 / 7
# A period with this sampling variance is transformed halfway between linearly and exactly.
LINEARIZATION_VARIANCE = 0.1
MIN_VARIANCE = 1e-6


class Periods(NamedTuple):
    """The time axis, in units of one monitoring period. The reference's periods come first."""

    start: Array
    length: Array
    reference_count: int
    per_year: float = WEEKS_PER_YEAR


class Observations(NamedTuple):
    """Several series. value and variance have a line for each series and a column for each period."""

    value: Array  # NaN where the period is not observed
    variance: Array  # from sampling alone
    skew: Array  # of each line: the relative growth of the variance for each unit of value
    min_effect: Array  # of each line: the smallest change that is material
    worse: Array  # of each line: 1 if only a rise is harmful, -1 if only a fall is, 0 if both are
    target: Array  # of each line: the ideal value, or NaN; a change towards it is harmless

    def select(self, lines: Array | slice | list[int]) -> Observations:
        """Return the given lines."""
        return Observations(*(field[lines] for field in self))

    def compute_harm(self, change: Array) -> Array:
        """Return how much worse each line is after change, which has a line for each; negative if it is better."""
        worse, target = self.worse[:, None], self.target[:, None]
        directed = np.where(worse == 0, np.abs(change), worse * change)
        return np.where(np.isnan(target), directed, np.abs(change - target) - np.abs(target))


def stack_observations(parts: Sequence[Observations]) -> Observations:
    """Return the lines of all parts, which must share their periods."""
    return Observations(*(np.concatenate(field) for field in zip(*parts)))


class Scale:
    """A variance-stabilising transform that is 0 at level. Arrays are columns, with a line for each series."""

    lower: Array | float = -np.inf
    upper: Array | float = np.inf

    def __init__(self, level: Array, unit: Array, variance_slope: Array | float = 0.0) -> None:
        """variance_slope is the relative growth of the variance for each unit of the untransformed value."""
        self.level, self.unit, self._variance_slope = level, unit, variance_slope

    def transform(self, values: Array) -> Array:
        """Return values on the model's scale. Beyond one unit from level, the scale turns logarithmic."""
        return 2 * np.arcsinh((values - self.level) / self.unit)

    def invert(self, values: Array) -> Array:
        """Return values of the model's scale in the units of the series."""
        return self.level + self.unit * np.sinh(values / 2)

    def differentiate(self, values: Array) -> Array:
        """Return the derivative of transform at values."""
        return 2 / np.hypot(self.unit, values - self.level)

    def get_skew(self) -> Array:
        """Return the relative growth of the untransformed variance for each unit of the model's scale."""
        return self._variance_slope * self.unit / 2


class ProportionScale(Scale):
    """The arcsine transform of a value between lower and upper, with the slope of the logit at level."""

    def __init__(self, level: Array, lower: float = 0.0, upper: float = 1.0) -> None:
        self.level, self.lower, self.upper = level, lower, upper
        self._proportion = (level - lower) / (upper - lower)
        self._angle = np.arcsin(np.sqrt(self._proportion))
        self.unit = np.sqrt(self._proportion * (1 - self._proportion)) / 2

    def transform(self, values: Array) -> Array:
        proportion = np.clip((values - self.lower) / (self.upper - self.lower), 0, 1)
        return (np.arcsin(np.sqrt(proportion)) - self._angle) / self.unit

    def invert(self, values: Array) -> Array:
        angle = np.clip(self._angle + self.unit * values, 0, np.pi / 2)
        return self.lower + (self.upper - self.lower) * np.sin(angle) ** 2

    def differentiate(self, values: Array) -> Array:
        return 0.5 / (self.unit * np.sqrt((values - self.lower) * (self.upper - values)))

    def get_skew(self) -> Array:
        return 1 - 2 * self._proportion


class LogScale(Scale):
    """The logarithm of a positive value relative to level, times factor."""

    lower = 0.0

    def __init__(self, level: Array, factor: float = 2.0) -> None:
        self.level, self.factor = level, factor

    def transform(self, values: Array) -> Array:
        return self.factor * np.log(values / self.level)

    def invert(self, values: Array) -> Array:
        return self.level * np.exp(values / self.factor)

    def differentiate(self, values: Array) -> Array:
        return self.factor / values

    def get_skew(self) -> Array:
        return np.full_like(self.level, 2 / self.factor)


def observe(values: Array, variances: Array, scale: Scale, min_change: Array | float, worse: int = 0) -> Observations:
    """Put unbiased estimates on the model's scale.

    A transform biases an imprecise estimate. Each period is therefore transformed to first order about a point between
    the scale's level and its own value, as the working response of a generalised linear model is (McCullagh and
    Nelder, 1989).

    Args:
        values: a line for each series and a column for each period; NaN where there is no observation.
        variances: the sampling variance of each value, were the series at the scale's level.
        scale: the transform.
        min_change: the smallest material change, in the units of values, as a column or one number.
        worse: 1 if only a rise is harmful, -1 if only a fall is, and 0 if both are.
    """
    slope = scale.differentiate(scale.level)
    variance = np.maximum(variances * slope**2, MIN_VARIANCE)
    value, linearity = _compute_working_response(values, variance, scale)
    is_observed = np.isfinite(value) & np.isfinite(variance)
    mean_linearity = divide(np.where(is_observed, linearity, 0).sum(axis=1), is_observed.sum(axis=1))
    line_count = len(values)
    return Observations(
        value=np.where(is_observed, value, np.nan),
        variance=np.where(is_observed, variance, np.nan),
        skew=fill_non_finite(scale.get_skew()[:, 0] * mean_linearity, 0),
        min_effect=fill_non_finite(np.abs(min_change * slope)[:, 0], 0),
        worse=np.full(line_count, worse),
        target=np.full(line_count, np.nan),
    )


def _compute_working_response(values: Array, variance: Array | float, scale: Scale) -> tuple[Array, Array | float]:
    """Return values on scale, given their variance on it, and the proportion by which that was done linearly."""
    linearity = variance / (variance + LINEARIZATION_VARIANCE)
    # A linearised estimate can lie outside the range, which matters only where the period is imprecise.
    bounded = np.clip(values, scale.lower, scale.upper)
    point = bounded + linearity * (scale.level - bounded)
    return scale.transform(point) + scale.differentiate(point) * linearity * (values - scale.level), linearity


def invert_observed(observed: Array, variance: float, scale: Scale) -> Array:
    """Return the values that observe maps to observed in the first line of scale, in periods of this variance."""
    values = scale.invert(np.sinh(np.linspace(-7, 7, 401)))
    responses = _compute_working_response(values, variance, scale)[0][0]
    order = np.argsort(responses)[: np.count_nonzero(responses < np.inf)]
    return np.interp(observed, responses[order], values[0, order]) if len(order) else observed * np.nan


def observe_proportions(
    hits: Array, totals: Array, is_reference: Array, min_change: Array | float = 0.0, worse: int = 0
) -> Observations:
    """Observe binomial proportions.

    Args:
        hits: the numerators, with a line for each series and a column for each period.
        totals: the denominators; 0 where there is no observation.
        is_reference: a mask of the periods, for all lines or for each, that set the level of the scale.
        min_change: the smallest material change of the proportion, as a column or one number.
        worse: 1 if only a rise is harmful, -1 if only a fall is, and 0 if both are.
    """
    level = estimate_proportion(hits, totals, is_reference)
    return observe(divide(hits, totals), divide(level * (1 - level), totals), ProportionScale(level), min_change, worse)


def estimate_proportion(hits: Array, totals: Array, mask: Array) -> Array:
    """Return a column of hits over totals in the periods of mask, with half a row added to each side."""
    return ((hits * mask).sum(axis=1, keepdims=True) + 0.5) / ((totals * mask).sum(axis=1, keepdims=True) + 1)
