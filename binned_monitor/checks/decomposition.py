"""Splits the change in a metric by cause, from summaries of two periods. Arrays in, numbers out.

The change counts as `population` only as far as the model's outputs and the outcomes both show it. What the outputs
alone or the outcomes alone show is `calibration`, unless the outputs separate the outcomes less well than before.
docs/actions.md gives the method.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from binned_monitor.core.arrays import Array, divide, fill_non_finite

POPULATION, THRESHOLD, CALIBRATION, DISCRIMINATION = "population", "threshold", "calibration", "discrimination"
UNEXPLAINED = "unexplained"

# The reference's calibration curve is piecewise linear, with knots at these quantiles and a ridge penalty on each.
KNOT_QUANTILES, KNOT_PENALTY = (0.1, 0.3, 0.5, 0.7, 0.9), 10.0
MAX_NEWTON_STEP_COUNT, MAX_NEWTON_STEP, NEWTON_TOLERANCE, MIN_RIDGE = 40, 2.0, 1e-9, 1e-6
# A shift of the population by this many standard deviations reaches rows of which the reference says little.
LARGE_SHIFT = 0.5
SLOPE_GRID = np.array([0, 0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 1, 1.2, 1.5, 2, 3, 5])


class Recalibration(NamedTuple):
    """The map from an output x to intercept + slope * x."""

    intercept: float = 0.0
    slope: float = 1.0


class Scores(NamedTuple):
    """The distribution of a binary model's scores by outcome. A probability is held as its logit."""

    values: Array  # distinct and ascending
    positives: Array  # the weight of the true outcomes at each value
    negatives: Array
    effective_size: float

    @property
    def weights(self) -> Array:
        return self.positives + self.negatives

    @property
    def outcome_rate(self) -> float:
        return float(self.positives.sum() / self.weights.sum())

    def recalibrate(self, update: Recalibration) -> Scores:
        """Return the same rows with update applied to their scores."""
        order = slice(None, None, -1 if update.slope < 0 else 1)
        values = update.intercept + update.slope * self.values
        return Scores(values[order], self.positives[order], self.negatives[order], self.effective_size)

    def simulate_outcomes(self, logits: Array) -> Scores:
        """Return the same scores with the outcomes that are expected if logits holds each one's true log odds."""
        risk = compute_sigmoid(logits)
        return self._replace(positives=self.weights * risk, negatives=self.weights * (1 - risk))

    def find_cutoff(self, weights: Array, rate: float) -> float:
        """Return the cut-off that the proportion rate of weights reaches. weights has an entry for each value."""
        reached = np.append(np.cumsum(weights[::-1])[::-1] / weights.sum(), 0)
        return float(np.append(self.values, np.inf)[np.abs(reached - rate).argmin()])

    def map_quantiles(self, source: Scores, target: Scores) -> Scores:
        """Return the same rows, each with the score that has the rank in target that its score has in source."""
        ranks = np.interp(self.values, source.values, np.cumsum(source.weights) - source.weights / 2)
        indices = np.searchsorted(np.cumsum(target.weights) / target.weights.sum(), ranks / source.weights.sum())
        return self._replace(values=target.values.take(indices, mode="clip"))


def merge_scores(values: Array, positives: Array, negatives: Array, effective_size: float) -> Scores:
    """Return Scores of effective_size from unsorted values, adding up the positives and negatives of equal ones."""
    distinct, index = np.unique(values, return_inverse=True)
    return Scores(distinct, np.bincount(index, positives), np.bincount(index, negatives), effective_size)


def compute_sigmoid(logits: Array) -> Array:
    """Return the probabilities of logits."""
    return 0.5 + 0.5 * np.tanh(logits / 2)


def compute_auc(scores: Scores) -> float:
    """Return the area under the ROC curve of scores."""
    outranked = np.cumsum(scores.negatives) - scores.negatives / 2
    return float(divide(scores.positives @ outranked, scores.positives.sum() * scores.negatives.sum()))


def _fit_logistic(scores: Scores, design: Array, penalties: Array | float = 0, offset: Array | float = 0) -> Array:
    """Return the coefficients of the lines of design in the log odds of scores beyond offset, with ridge penalties."""
    scale = scores.effective_size / scores.weights.sum()
    coefficients, ridge = np.zeros(len(design)), np.zeros(len(design)) + penalties + MIN_RIDGE
    for _ in range(MAX_NEWTON_STEP_COUNT):
        risk = compute_sigmoid(offset + coefficients @ design)
        information = scale * design * (scores.weights * risk * (1 - risk)) @ design.T + np.diag(ridge)
        gradient = scale * design @ (scores.positives - scores.weights * risk) - ridge * coefficients
        step = np.linalg.solve(information, gradient)
        coefficients += step / max(1, np.abs(step).max() / MAX_NEWTON_STEP)
        if np.abs(step).max() < NEWTON_TOLERANCE:
            break
    return coefficients


def fit_calibration_curve(scores: Scores, knot_quantiles: Sequence[float]) -> Callable[[Array], Array]:
    """Return the function from a value to the log odds of the outcome in scores, which bends at knot_quantiles."""
    mean = np.average(scores.values, weights=scores.weights)
    deviation = np.sqrt(np.average((scores.values - mean) ** 2, weights=scores.weights)) or 1.0
    balanced = np.cumsum(scores.positives / scores.positives.sum() + scores.negatives / scores.negatives.sum()) / 2
    knots = scores.values[np.searchsorted(balanced, knot_quantiles)]

    def build_design(values: Array) -> Array:
        hinges = np.maximum(values - knots[:, None], 0)
        return np.vstack([np.ones(len(values)), (values - mean) / deviation, hinges / deviation])

    coefficients = _fit_logistic(scores, build_design(scores.values), np.array([0, 0] + [KNOT_PENALTY] * len(knots)))
    return lambda values: coefficients @ build_design(values)


def fit_line(scores: Scores) -> Recalibration:
    """Return the logistic regression of the outcome on the values of scores (Cox, 1958)."""
    at_zero, at_one = fit_calibration_curve(scores, ())(np.arange(2))
    return Recalibration(float(at_zero), float(at_one - at_zero))


def fit_recalibration(current: Scores, baseline: Recalibration) -> Recalibration:
    """Return the update that gives the scores of current the meaning they had in a reference whose line is baseline."""
    line = fit_line(current)
    return Recalibration(*divide([line.intercept - baseline.intercept, line.slope], baseline.slope).tolist())


def _select_common_change(first: Array | float, second: Array | float) -> Array:
    """Return the smaller of the changes first and second if they have one sign, and otherwise 0."""
    return np.clip(first, np.minimum(second, 0), np.maximum(second, 0))


class BinaryChange:
    """The counterfactual distributions that lie between the Scores of a reference and those of a current period."""

    def __init__(self, reference: Scores, current: Scores) -> None:
        self.reference, self.current = reference, current
        curve = fit_calibration_curve(reference, KNOT_QUANTILES)
        self.recalibration = fit_recalibration(current, fit_line(reference))
        recalibrated = current.recalibrate(self.recalibration)
        # Two accounts of the present population: one trusts the scores, and the other trusts the outcomes.
        logits = curve(current.values)
        self.by_scores = current.simulate_outcomes(logits)
        self.by_outcomes = recalibrated.simulate_outcomes(curve(recalibrated.values))

        def simulate_slope(slope: float) -> Scores:
            offset = slope * (logits - np.average(logits, weights=current.positives))
            return current.simulate_outcomes(offset + _fit_logistic(current, np.ones((1, len(offset))), offset=offset))

        # Discrimination has changed only as far as the AUC is outside both the reference's and what the scores claim.
        aucs = np.maximum.accumulate([compute_auc(simulate_slope(slope)) for slope in SLOPE_GRID])
        observed_auc = 0.5 + abs(compute_auc(current) - 0.5)
        expected_auc = np.median([observed_auc, compute_auc(reference), np.interp(1, SLOPE_GRID, aucs)])
        self.with_observed_auc = simulate_slope(float(np.interp(observed_auc, aucs, SLOPE_GRID)))
        self.with_expected_auc = simulate_slope(float(np.interp(expected_auc, aucs, SLOPE_GRID)))

    def split(self, measure: Callable[[Scores], float]) -> dict[str, float]:
        """Return the change in measure by cause. The effects add up to its change between the two periods."""
        baseline = measure(self.reference)
        population = _select_common_change(measure(self.by_scores) - baseline, measure(self.by_outcomes) - baseline)
        discrimination = measure(self.with_observed_auc) - measure(self.with_expected_auc)
        calibration = measure(self.current) - baseline - population - discrimination
        return {POPULATION: float(population), CALIBRATION: float(calibration), DISCRIMINATION: discrimination}


class Errors(NamedTuple):
    """The moments of a regression in one period. An error is a mean, and each array has an entry for each output."""

    outcome_mean: Array
    prediction_mean: Array
    squared_error: Array
    outcome_variance: Array
    prediction_variance: Array
    absolute_error: Array
    absolute_error_times_prediction: Array

    @property
    def bias(self) -> Array:
        return self.prediction_mean - self.outcome_mean

    @property
    def covariance(self) -> Array:
        return (self.outcome_variance + self.prediction_variance - self.squared_error + self.bias**2) / 2

    def fit_line(self) -> tuple[Array, Array]:
        """Return the intercepts and slopes of the least-squares regression of the outcome on the prediction."""
        slope = fill_non_finite(divide(self.covariance, self.prediction_variance), 1)
        return self.outcome_mean - slope * self.prediction_mean, slope

    def compute_error_moments(self, intercept: Array | float, slope: Array | float) -> tuple[Array, Array]:
        """Return the mean error and the mean squared error of intercept + slope * prediction."""
        bias = intercept + slope * self.prediction_mean - self.outcome_mean
        variance = slope**2 * self.prediction_variance - 2 * slope * self.covariance + self.outcome_variance
        return bias, bias**2 + np.maximum(variance, 0)


def split_regression(reference: Errors, current: Errors, code: str | None) -> dict[str, float]:
    """Return the change from reference to current by cause, in a loss that has the form of the metric code."""
    noise_before, noise = (period.compute_error_moments(*period.fit_line())[1] for period in (reference, current))
    change = Errors(*map(np.subtract, current, reference))
    shift = _select_common_change(change.prediction_mean, change.outcome_mean)
    # Errors often grow with the prediction. The reference's regression of one on the other gives the expected growth.
    covariance = reference.absolute_error_times_prediction - reference.absolute_error * reference.prediction_mean
    growth = shift * fill_non_finite(divide(covariance, reference.prediction_variance * reference.absolute_error), 0)
    # The prediction shows only a part of what makes rows hard, so after a large shift the growth is a lower bound.
    is_large = (growth > 0) & (shift**2 > LARGE_SHIFT**2 * reference.prediction_variance)
    expected_noise = np.where(is_large, noise, noise_before * (1 + growth) ** 2)
    harder = _select_common_change(expected_noise - noise_before, noise - noise_before)
    # A relative metric also worsens if its denominator shrinks.
    scale: Array | float = 1.0
    if code == "R2":
        added_variance = _select_common_change(change.prediction_variance, change.outcome_variance)
        scale = divide(reference.outcome_variance, reference.outcome_variance + added_variance)
    elif code in ("MAPE", "WAPE", "SMAPE"):
        scale = divide(reference.outcome_mean, reference.outcome_mean + shift) ** 2
    errors = reference.squared_error + harder, reference.squared_error + noise - noise_before, current.squared_error
    losses = np.sum([reference.squared_error, *(scale * error for error in errors)], axis=1).clip(0)
    effects = np.diff(losses if code in ("R2", "RPS", "KL") else np.sqrt(losses))
    return dict(zip((POPULATION, DISCRIMINATION, CALIBRATION), effects.tolist()))
