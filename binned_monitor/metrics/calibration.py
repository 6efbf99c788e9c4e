"""The calibration of probabilities: observed over expected outcomes, and the calibration slope."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.moments import Moments
from binned_monitor.aggregate.ordered import Ordered, Run
from binned_monitor.aggregate.specs import FN, FP, STATES, TN, TP, Kind
from binned_monitor.aggregate.values import Values, apply_to_sorted
from binned_monitor.core.arrays import Array, Partitions, divide, fill_non_finite, sum_by_index
from binned_monitor.metrics.estimators import compute_total_size, get_normal_critical_value
from binned_monitor.metrics.formula import Estimates, Formula, Influence, Signal
from binned_monitor.metrics.scores import SortedScoreFormula, get_scores, make_score_specs

# A probability of exactly 0 or 1 has no logit, and is moved inwards by this much.
PROBABILITY_OFFSET = 1e-6
# In a bin with more distinct probabilities than this, those within one step of logit are fitted at their mean.
MAX_UNPOOLED_POINTS, POOLING_STEP = 1000, 1 / 32
# If pooling may have changed the slope by more than this, the bin is fitted again without it.
MAX_POOLING_ERROR = 0.002
# The step that falls below the tolerance is still taken, and leaves an error of about its square.
MAX_NEWTON_STEPS, NEWTON_TOLERANCE = 80, 1e-4
# The exponential of a larger number overflows.
MAX_LOG_ODDS = 700
# A smaller effective sample size is rounding error, as when all probabilities of a bin are equal.
MIN_SIZE = 1e-9


def _sum_squared_residuals(moments: Moments, outcome: int, ratio: Array) -> Array:
    """Return the sum over rows of (weight * (outcome - ratio * p)) ** 2."""
    at_mean = outcome - ratio * moments.mean
    first, second = moments.compute_central_by_squared_weight(1), moments.compute_central_by_squared_weight(2)
    return fill_non_finite(moments.squared_weight * (at_mean**2 - 2 * at_mean * ratio * first + ratio**2 * second), 0)


class ObservedOverExpected(Formula):
    """The true outcomes over the sum of the probabilities: the mean calibration of Van Calster and others (2016)."""

    undefined_reason = "every probability is 0, or there is none"
    bounds = (0.0, np.inf)
    specs = make_score_specs(kind=Kind.MOMENTS)

    def _compute_sums(self, rollup: Rollup) -> tuple[Array, Array, Array, Array]:
        """Return each bin's weight of true rows, sum of probabilities, typical row weight and Poisson unit.

        In that unit of weight, a Poisson count has the linearised variance of observed - ratio * expected.
        """
        true, false = (rollup[spec] for spec in self.specs)
        observed, expected = true.weight, true.total + false.total
        ratio = divide(observed, expected)
        variance = np.maximum(_sum_squared_residuals(true, 1, ratio) + _sum_squared_residuals(false, 0, ratio), 0)
        row_weight = divide(true.squared_weight + false.squared_weight, observed + false.weight)
        # One more true row, so that a bin without any has a unit.
        added = fill_non_finite(divide(true.squared_weight, observed), row_weight)
        return observed, expected, row_weight, (variance + added**2) / (observed + added)

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        """Use the score interval of a Poisson count, in the unit that gives rollup its linearised variance."""
        (observed, expected, _, unit), z = self._compute_sums(rollup), get_normal_critical_value(confidence)
        low, high = (unit * (np.sqrt(observed / unit + z**2 / 4) + step) ** 2 for step in (-z / 2, z / 2))
        ratio, low, high = divide([observed, np.minimum(low, observed), high], expected)
        return Estimates(ratio, rollup.used, low, high)

    def compute_naive(self, rollup: Rollup, reference: Rollup) -> Array:
        rate, baseline = (divide(bins[self.specs[0]].weight, bins.used_weight) for bins in (rollup, reference))
        return divide(rate, baseline[0])

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        """Use the ratio in rollup itself: given the probabilities it is a sum of outcomes, and so unbiased."""
        (observed, expected, row_weight, _), group = self._compute_sums(rollup), rollup.group
        baseline_observed, baseline_expected, baseline_weight, unit = self._compute_sums(reference)
        size = reference.used[group] * divide(expected, baseline_expected[group])
        return Signal(
            deviation=divide(observed, expected) - divide(baseline_observed, baseline_expected)[group],
            size=size * compute_total_size(row_weight, baseline_weight[group]),
            row_variance=reference.used * divide(unit * (baseline_observed + unit / 2), baseline_expected**2),
            reference_size=np.where(baseline_expected > 0, reference.used, 0),
        )

    def make_influence(self, overall: Rollup) -> Influence:
        (observed, expected, _, _), probability = self._compute_sums(overall), self.specs[0].subject
        ratio = observed / expected
        return lambda rows, model: (rows.actual.values - ratio * probability.extract(rows, model).data) / expected


def _compute_logits(probabilities: Array) -> Array:
    if len(probabilities) and not 0 < probabilities.min() <= probabilities.max() < 1:
        is_end = [probabilities <= 0, probabilities >= 1]
        probabilities = np.select(is_end, [PROBABILITY_OFFSET, 1 - PROBABILITY_OFFSET], probabilities)
    return np.log(probabilities / (1 - probabilities))


def _pool_logits(side: Ordered, outcome: float, is_pooled: Array) -> tuple[Array, ...]:
    """Return the fields of LogitPoints for the rows in side, which have this outcome, pooling the bins in is_pooled."""
    logits = _compute_logits(side.values)
    # In a bin that is not pooled every step is NaN, and so unequal to the previous one.
    steps = np.floor(logits * side.repeat_for_entries(np.where(is_pooled, 1 / POOLING_STEP, np.nan)))
    is_first = np.diff(steps, prepend=np.nan, append=np.nan) != 0
    is_first[side.starts] = True
    edges = np.flatnonzero(is_first)
    weight, squared_weight, total = map(
        Partitions(edges).reduce, (side.weight, side.squared_weight, side.weight * logits)
    )
    bin_index = side.starts.searchsorted(edges[:-1], "right") - 1
    return bin_index, np.full(len(weight), outcome), fill_non_finite(divide(total, weight), 0), weight, squared_weight


class LogitPoints:
    """The points of a logistic regression in each bin of positives and negatives. Those in is_pooled are pooled."""

    def __init__(self, positives: Ordered, negatives: Ordered, is_pooled: Array) -> None:
        sides = _pool_logits(positives, 1, is_pooled), _pool_logits(negatives, 0, is_pooled)
        self.bin_index, self.outcome, self.logit, self.weight, self.squared_weight = map(np.concatenate, zip(*sides))
        self.sum_by_bin = partial(sum_by_index, self.bin_index, size=len(is_pooled))

    def centre_logits(self, weight: Array) -> tuple[Array, Array]:
        """Return each bin's mean logit under weight, and each point's deviation from it."""
        mean = divide(self.sum_by_bin(weight * self.logit), self.sum_by_bin(weight))
        return mean, self.logit - mean[self.bin_index]

    def predict(self, intercept: Array, slope: Array) -> tuple[Array, Array, Array]:
        """Return each point's residual, weighted variance and weighted log loss, at each bin's intercept and slope."""
        sign, fitted = 2 * self.outcome - 1, intercept[self.bin_index] + slope[self.bin_index] * self.logit
        odds_against = np.exp(np.minimum(-sign * fitted, MAX_LOG_ODDS))
        miss = odds_against / (1 + odds_against)
        return sign * miss, self.weight * miss / (1 + odds_against), self.weight * np.log1p(odds_against)

    def maximise_likelihood(self, intercept: Array, slope: Array, fits_slope: bool) -> Array:
        """Return each bin's fitted intercept and slope, by Newton's method with step halving from those given."""
        best, total = np.array([intercept, slope]), self.sum_by_bin
        step, min_loss = np.zeros_like(best), np.full(len(slope), np.inf)
        for _ in range(MAX_NEWTON_STEPS):
            residual, variance, loss = self.predict(*(best + step))
            is_accepted = total(loss) <= min_loss * (1 + 1e-12)
            best, min_loss = np.where(is_accepted, best + step, best), np.where(is_accepted, total(loss), min_loss)
            # About the variance-weighted mean logit, the intercept and the slope are uncorrelated.
            (centre, deviation), score = self.centre_logits(variance), self.weight * residual
            slope_step = np.where(fits_slope, divide(total(score * deviation), total(variance * deviation**2)), 0)
            intercept_step = divide(total(score), total(variance)) - slope_step * centre
            step = np.where(is_accepted, [intercept_step, slope_step], step / 2)
            is_unconverged = (np.abs(step) > NEWTON_TOLERANCE * (1 + np.abs(best))).any(axis=0)
            if not is_unconverged.any():
                break
        return np.where(is_unconverged, np.nan, best + step)


class SlopeFit(NamedTuple):
    """Each bin's logistic regression, with the statistics of its slope when the intercept is free."""

    intercept: Array
    slope: Array
    centre: Array  # the variance-weighted mean logit
    logit_variance: Array  # about that centre, with the same weights
    information: Array
    correction: Array  # the one-step unbiased estimate of the true slope, minus this slope
    model_variance: Array  # if the fitted probabilities were right, with each outcome's rows at their typical weight
    variance: Array  # the larger of that and the sandwich variance (White, 1982)

    @classmethod
    def compute(cls, positives: Ordered, negatives: Ordered, slopes: Ordered | None = None) -> SlopeFit:
        """Return the maximum likelihood fit to each bin of positives and negatives, at the slopes if they are given."""
        is_pooled = np.diff(positives.starts + negatives.starts) > MAX_UNPOOLED_POINTS
        fit = cls._fit(positives, negatives, slopes, is_pooled)
        # Pooling takes a twelfth of the squared step from the logits' variance (Sheppard's correction), and the slope
        # grows in proportion. It may also separate outcomes that overlap, which leaves no slope.
        is_precise = divide(np.abs(fit.slope) * POOLING_STEP**2 / 12, fit.logit_variance) <= MAX_POOLING_ERROR
        return fit if is_precise[is_pooled].all() else cls._fit(positives, negatives, slopes, is_pooled & is_precise)

    @classmethod
    def _fit(cls, positives: Ordered, negatives: Ordered, slopes: Ordered | None, is_pooled: Array) -> SlopeFit:
        points = LogitPoints(positives, negatives, is_pooled)
        # The slope has an estimate only if the outcomes overlap (Albert and Anderson, 1984).
        has_overlap = (positives.quantile(0) < negatives.quantile(1)) & (negatives.quantile(0) < positives.quantile(1))
        slope, total = slopes.values if slopes else np.where(has_overlap, 0, np.nan), points.sum_by_bin
        log_odds = fill_non_finite(np.log(divide(positives.total_weight, negatives.total_weight)), np.nan)
        intercept = log_odds - slope * points.centre_logits(points.weight)[0]
        intercept, slope = points.maximise_likelihood(intercept, slope, fits_slope=slopes is None)

        residual, variance, _ = points.predict(intercept, slope)
        (centre, deviation), probability = points.centre_logits(variance), points.outcome - residual
        information = total(variance * deviation**2)
        positive_row, negative_row = (
            divide(side.total_squared_weight, side.total_weight) for side in (positives, negatives)
        )
        negative_fraction = divide(total(variance * deviation**2 * probability), information)
        row_weight = (1 - negative_fraction) * positive_row + negative_fraction * negative_row
        # Fitting the intercept on few rows biases the slope's score. This term makes it nearly the score conditional on
        # the number of true outcomes, by the saddlepoint approximation (Barndorff-Nielsen and Cox, 1979).
        bias = -row_weight * divide(total(variance * (1 - 2 * probability) * deviation), 2 * total(variance))
        correction = divide(total(points.weight * residual * deviation) - bias, information)
        sandwich = divide(total(points.squared_weight * (residual * deviation) ** 2), information**2)
        model_variance, logit_variance = divide(row_weight, information), divide(information, total(variance))
        slope_variance = np.maximum(sandwich, model_variance)
        return cls(intercept, slope, centre, logit_variance, information, correction, model_variance, slope_variance)


class CalibrationSlope(SortedScoreFormula):
    """The slope of a logistic regression of the outcome on the probability's logit (Cox, 1958)."""

    undefined_reason = "the outcomes are all of one class, or their probabilities do not overlap"

    def _get_fit(self, rollup: Rollup) -> SlopeFit:
        return SlopeFit(*(field[0] for field in self._get_statistic(SlopeFit, rollup)))

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        fit = self._get_fit(rollup)
        margin = get_normal_critical_value(confidence) * np.sqrt(fit.variance)
        return Estimates(fit.slope, rollup.used, fit.slope - margin, fit.slope + margin)

    def compute_naive(self, rollup: Rollup, reference: Rollup) -> Array:
        """Return 0, the slope of uninformative probabilities, where rollup has both outcomes."""
        weight = rollup[STATES].weight
        return np.where((weight[TP] + weight[FN] > 0) & (weight[TN] + weight[FP] > 0), 0.0, np.nan)

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        """Use the score statistic at the slope of reference, as a small bin's fitted slope is too steep or infinite.

        Each bin of rollup has a free intercept, so that a change in the odds of all rows shows only in OE.
        """
        baseline, group = self._get_fit(reference), rollup.group
        # With one value for each bin, the slopes are split into the same chunks as the probabilities.
        slopes = Values.from_run(Run(fill_non_finite(baseline.slope, 1)[group]), np.arange(rollup.size + 1))
        current = SlopeFit(*apply_to_sorted(SlopeFit.compute, *get_scores(rollup), slopes))
        size = divide((reference.used * baseline.model_variance)[group], current.model_variance)
        return Signal(
            deviation=np.where(size > MIN_SIZE, current.correction, np.nan),
            size=size,
            row_variance=reference.used * baseline.variance,
            reference_size=np.where(np.isfinite(baseline.slope), reference.used, 0),
        )

    def compute_influences(self, positives: Ordered, negatives: Ordered) -> list[Array]:
        fit, influences = SlopeFit.compute(positives, negatives), []
        for outcome, logit in ((1, _compute_logits(positives.values)), (0, _compute_logits(negatives.values))):
            probability = 1 / (1 + np.exp(-(fit.intercept + fit.slope * logit)))
            influences.append((outcome - probability) * (logit - fit.centre) / fit.information)
        return influences
