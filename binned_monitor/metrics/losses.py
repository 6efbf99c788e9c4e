"""Metrics that are the mean of a loss over rows, and the accumulators from which their change is diagnosed.

Outcomes and predictions are arrays with a row for each band or class. Regression and binary tasks have one row.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.specs import (
    AccumulatorSpec,
    Derivation,
    Kind,
    Model,
    ParsedBatch,
    Quantity,
    Subject,
    get_predictions,
    select_finite,
)
from binned_monitor.aggregate.values import Values
from binned_monitor.core.arrays import Array, divide, fill_non_finite, subtract_weights
from binned_monitor.core.names import BINARY_NAMES
from binned_monitor.metrics.confusion import CLASS_PAIRS, get_classes
from binned_monitor.metrics.estimators import (
    compute_mean_size,
    estimate_mean,
    floor_variance,
    get_student_critical_value,
    make_mean_signal,
)
from binned_monitor.metrics.formula import Estimates, Formula, Influence, Signal

PRIOR_ROW_COUNT = 10
MAX_SQUARE_CORRELATION = 0.9
EPSILON = np.finfo(np.float64).eps


class Loss(NamedTuple):
    compute_by_band: Callable[[Array, Array], Array]  # from the outcome and the prediction
    from_error: Callable[[Array], Array] | None = None  # the same from prediction - outcome, if that is sufficient
    is_cumulative: bool = False  # whether it compares cumulative sums over the bands

    def compute(self, actual: Array, predicted: Array) -> Array:
        """Return the loss of each column of actual and predicted, summed over the bands."""
        if self.is_cumulative and self.from_error:
            # One band at a time, so that the arrays stay in the processor's cache.
            cumulative_errors = accumulate(map(np.subtract, predicted, actual))
            return reduce(np.add, map(self.from_error, cumulative_errors))
        by_band = self.compute_by_band(actual, predicted)
        return by_band[0] if len(by_band) == 1 else by_band.sum(axis=0)


def _compute_symmetric_error(actual: Array, predicted: Array) -> Array:
    magnitude = np.abs(actual) + np.abs(predicted)
    return np.where(magnitude == 0, 0, divide(2 * abs(predicted - actual), magnitude))


def _compute_log_loss(actual: Array, predicted: Array) -> Array:
    if len(actual) == 1:
        # A binary task has only the probability of the true class.
        actual, predicted = np.ones(1), np.where(actual == 1, predicted, 1 - predicted)
    return -actual * np.log(np.clip(predicted, EPSILON, 1 - EPSILON))


_SQUARED = Loss(lambda actual, predicted: (predicted - actual) ** 2, np.square)
_ABSOLUTE = Loss(lambda actual, predicted: abs(predicted - actual), np.abs)
# Saved references hold these keys.
LOSSES = {
    "error": Loss(lambda actual, predicted: predicted - actual),
    "squared": _SQUARED,
    "absolute": _ABSOLUTE,
    "relative": Loss(lambda actual, predicted: abs(divide(predicted - actual, actual))),
    "symmetric": Loss(_compute_symmetric_error),
    "surprise": Loss(_compute_log_loss),
    "divergence": Loss(lambda actual, predicted: actual * np.log(np.where(actual > 0, divide(actual, predicted), 1))),
    "running absolute": _ABSOLUTE._replace(is_cumulative=True),
    "running squared": _SQUARED._replace(is_cumulative=True),
    # The denominator of WAPE, and a sum whose variance gives its covariance with the numerator.
    "absolute outcome": Loss(lambda actual, predicted: np.abs(actual)),
    "absolute plus outcome": Loss(lambda actual, predicted: np.abs(predicted - actual) + np.abs(actual)),
}


@dataclass(frozen=True)
class RowLoss(Subject):
    loss: str  # a key of LOSSES
    band: str  # an index, or "all"
    saved_as = "loss"

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        actual, (predicted, mask) = rows.actual.values, get_predictions(rows, model)
        if rows.task.is_classification:
            challenger_probabilities = rows.challenger_ranks if model is Model.CHALLENGER else None
            predicted = rows.probability.values if challenger_probabilities is None else challenger_probabilities
            one_hot = actual[None] if len(predicted) == 1 else actual == np.arange(len(predicted))[:, None]
            actual = one_hot.astype(np.float64)
        bands = slice(None) if self.band == "all" else slice(int(self.band), int(self.band) + 1)
        return select_finite(LOSSES[self.loss].compute(actual[bands], predicted[bands]), mask)

    def get_derivation(self, rows: ParsedBatch, model: Model) -> Derivation:
        from_error = LOSSES[self.loss].from_error
        if from_error is None or not rows.task.is_regression:
            return Derivation(self)
        return Derivation(RowLoss("error", self.band), from_error)


@dataclass(frozen=True)
class Outcome(Subject):
    band: int
    saved_as = "outcome"

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        return Quantity(rows.actual.values[self.band], get_predictions(rows, model)[1])


@dataclass(frozen=True)
class CumulativeOutcome(Subject):
    """The sum of the outcome over the bands up to and including band."""

    band: int
    saved_as = "running outcome"

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        return Quantity(rows.actual.values[: self.band + 1].sum(axis=0), rows.used)

    def get_derivation(self, rows: ParsedBatch, model: Model) -> Derivation:
        return Derivation(Outcome(0) if self.band == 0 and model is Model.MONITORED else self)


def make_loss_spec(loss: str, band: object = "all") -> AccumulatorSpec:
    """Return the spec of the moments of loss, a key of LOSSES, in one band or summed over all."""
    return AccumulatorSpec(Kind.MOMENTS, RowLoss(loss, str(band)))


def make_outcome_spec(band: int, kind: Kind = Kind.MOMENTS, is_cumulative: bool = False) -> AccumulatorSpec:
    """Return the spec of an accumulator of this kind for the outcome in band, or up to it if is_cumulative."""
    return AccumulatorSpec(kind, CumulativeOutcome(band) if is_cumulative else Outcome(band))


def serves_naive_only(spec: AccumulatorSpec) -> bool:
    """Return whether spec is needed only to score the naive prediction on the monitored rows."""
    subject = spec.subject
    return isinstance(subject, CumulativeOutcome) or (spec.kind is Kind.VALUES and isinstance(subject, Outcome))


class MeanLoss(Formula):
    """The mean over rows of loss, summed over band_count bands and divided by divisor.

    These are BIAS, MAE, MAPE and SMAPE (Hyndman and Koehler, 2006), the earth mover's distance (Rubner and others,
    2000), the ranked probability score (Epstein, 1969) and the divergence of Kullback and Leibler (1951).
    """

    def __init__(
        self, loss: str, band_count: int, divisor: float = 1, undefined_reason: str = Formula.undefined_reason
    ) -> None:
        self.loss, self.band_count, self.divisor, self.undefined_reason = loss, band_count, divisor, undefined_reason
        self.loss_spec = make_loss_spec(loss)
        self.band_specs, self.is_location = [self.loss_spec], loss == "error"
        self.bounds = (-np.inf if loss == "error" else 0, 2 if loss == "symmetric" else np.inf)
        # The squared or signed error of a constant prediction follows from moments. Other losses need every outcome.
        kind = Kind.MOMENTS if loss in ("error", "squared", "running squared") else Kind.VALUES
        self.outcome_specs = [make_outcome_spec(band, kind, LOSSES[loss].is_cumulative) for band in range(band_count)]
        self.specs = (self.loss_spec, *self.outcome_specs, *map(make_outcome_spec, range(band_count)))

    def _compute_derivative(self, rollup: Rollup) -> Array:
        """Return the derivative of the value with respect to the mean loss."""
        return np.full(rollup.size, 1 / self.divisor)

    def _combine_bands(self, mean_losses: Array, rollup: Rollup) -> Array:
        """Return the value in each bin of rollup from mean_losses, which has a line for each band or one for all."""
        return mean_losses.sum(axis=0) * self._compute_derivative(rollup)

    def compute_values(self, rollup: Rollup) -> Array:
        # An infinite loss is excluded from the moments, and makes the mean undefined.
        moments = rollup[self.loss_spec]
        is_complete = (moments.n == rollup.used) | (subtract_weights(rollup.used_weight, moments.weight) == 0)
        values = self._combine_bands(np.array([rollup[spec].mean for spec in self.band_specs]), rollup)
        return np.where(is_complete, values, np.nan)

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        _, _, *ends = estimate_mean(rollup[self.loss_spec], rollup.group, confidence)
        low, high = (np.clip(end / self.divisor, *self.bounds) for end in ends)
        return Estimates(self.compute_values(rollup), rollup.used, low, high)

    def _compute_naive_loss(self, rollup: Rollup, reference: Rollup, spec: AccumulatorSpec, prediction: Array) -> Array:
        """Return the mean loss of a constant prediction for the outcomes in spec."""
        compute_loss = LOSSES[self.loss].compute_by_band
        if spec.kind is Kind.MOMENTS:
            variance = 0 if self.loss == "error" else rollup[spec].compute_central(2)
            return compute_loss(rollup[spec].mean, prediction) + variance
        outcomes = rollup.get_by_bucket(spec)

        def sum_by_bucket() -> tuple[Values, Array]:
            # The outcomes are cached with their totals, so that no other object can reuse their id.
            return outcomes, outcomes.compute_sum(lambda actual: compute_loss(actual, prediction))

        # Totals are additive, so they are computed once for the time buckets and serve every frequency.
        _, totals = reference.memoize((self.loss, id(outcomes)), sum_by_bucket)
        return divide(rollup.regrouping.add(totals), rollup.used_weight)

    def compute_naive(self, rollup: Rollup, reference: Rollup) -> Array:
        means = np.array([reference[make_outcome_spec(band)].mean[0] for band in range(self.band_count)])
        predictions = zip(self.outcome_specs, np.cumsum(means) if LOSSES[self.loss].is_cumulative else means)
        losses = [self._compute_naive_loss(rollup, reference, spec, mean) for spec, mean in predictions]
        return self._combine_bands(np.array(losses), rollup)

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        signal = make_mean_signal(rollup[self.loss_spec], reference[self.loss_spec], rollup.group)
        return signal._replace(scale=self._compute_derivative(reference))

    def make_influence(self, overall: Rollup) -> Influence:
        scale, loss = self._compute_derivative(overall)[0] / overall.used_weight[0], self.loss_spec.subject
        return lambda rows, model: scale * loss.extract(rows, model).data


class ProbabilityLoss(MeanLoss):
    """The score of Brier (1950), or the log loss (Good, 1952), of the probabilities of classes."""

    def __init__(self, loss: str, classes: list[str]) -> None:
        super().__init__(loss, 0)
        self.classes, self.binary = classes, len(classes) == 1
        self.specs += () if self.binary else (CLASS_PAIRS,)
        if loss == "squared" and self.binary:
            self.bounds = (0, 1)

    def _compute_prevalences(self, rollup: Rollup) -> Array:
        """Return a row for each class, with the false class last in a binary task."""
        classes = get_classes(rollup, self.binary)
        pairs, names = classes.pairs, BINARY_NAMES[::-1] if self.binary else self.classes
        outcomes = pairs.translate_codes(names)[0]
        weights = [classes.sum_pairs(pairs.totals.weight * (outcomes == index)) for index in range(len(names))]
        return divide(weights, classes.n)

    def compute_naive(self, rollup: Rollup, reference: Rollup) -> Array:
        prediction = self._compute_prevalences(reference)[: len(self.classes), :1]
        one_hot_outcomes = np.eye(len(self.classes), max(len(self.classes), 2))
        return LOSSES[self.loss].compute(one_hot_outcomes, prediction) @ self._compute_prevalences(rollup)


class WeightedAbsoluteError(MeanLoss):
    """WAPE: the mean absolute error over the mean absolute outcome (Kolassa and Schütz, 2007).

    As for any ratio, its linearised variance is that of the residual |error| - WAPE * |outcome| (Cochran, 1977, 6.3).
    """

    def __init__(self) -> None:
        super().__init__("absolute", 1, undefined_reason="every outcome is 0, or there is none")
        self.denominator_spec, self.sum_spec = map(make_loss_spec, ("absolute outcome", "absolute plus outcome"))
        self.specs += (self.denominator_spec, self.sum_spec)

    def _compute_derivative(self, rollup: Rollup) -> Array:
        return fill_non_finite(divide(1, rollup[self.denominator_spec].mean), np.nan)

    def _compute_variances(self, rollup: Rollup) -> tuple[Array, Array]:
        """Return the variance of |error|, and that of the residual."""
        specs, ratio = (self.loss_spec, self.denominator_spec, self.sum_spec), self.compute_values(rollup)
        error, outcome, total = (rollup[spec].compute_central_by_squared_weight(2) for spec in specs)
        return error, np.maximum(error - ratio * (total - error - outcome) + ratio**2 * outcome, 0)

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        """Scale the interval of the mean absolute error in rollup to the variance of the residual."""
        mean, n, *ends = estimate_mean(rollup[self.loss_spec], rollup.group, confidence)
        value, (error_variance, residual_variance) = self.compute_values(rollup), self._compute_variances(rollup)
        error_ratio = np.sqrt(fill_non_finite(divide(residual_variance, error_variance), 1))
        low, high = value + (np.array(ends) - mean) * error_ratio * self._compute_derivative(rollup)
        return Estimates(value, n, np.maximum(low, 0), high)

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        """Use the ratio of each bin of rollup, so that a change of scale in errors and outcomes alike has no effect."""
        baseline, scale = self.compute_values(reference), self._compute_derivative(reference)
        return Signal(
            deviation=self.compute_values(rollup) - baseline[rollup.group],
            size=rollup[self.loss_spec].kish_size,
            row_variance=floor_variance(self._compute_variances(reference)[1] * scale**2, baseline),
            reference_size=reference[self.loss_spec].kish_size * np.isfinite(baseline),
        )

    def make_influence(self, overall: Rollup) -> Influence:
        numerator = super().make_influence(overall)
        scale = self.compute_values(overall) / overall[self.denominator_spec].total
        return lambda rows, model: numerator(rows, model) - scale * np.abs(rows.actual.values[0])


class RootMeanSquare(MeanLoss):
    """RMSE, averaged over the bands. Its interval is that of the squared error summed over the bands."""

    power = 0.5

    def __init__(self, band_count: int) -> None:
        super().__init__("squared", band_count)
        if band_count > 1:
            self.band_specs = [make_loss_spec("squared", band) for band in range(band_count)]
            self.specs += tuple(self.band_specs)

    def _combine_bands(self, mean_losses: Array, rollup: Rollup) -> Array:
        return np.sqrt(np.maximum(mean_losses, 0)).mean(axis=0)

    def _compute_derivative(self, rollup: Rollup) -> Array:
        return fill_non_finite(divide(self.compute_values(rollup), 2 * rollup[self.loss_spec].mean), 0)

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        mean, n, *ends = estimate_mean(rollup[self.loss_spec], rollup.group, confidence)
        value = self.compute_values(rollup)
        low, high = (value * np.sqrt(np.where(mean == 0, end, np.maximum(divide(end, mean), 0))) for end in ends)
        return Estimates(value, n, low, high)


class RSquared(RootMeanSquare):
    """One minus the mean squared error over the outcomes' variance, with the delta method on log(1 - R2)."""

    power = 1.0

    def __init__(self, band_count: int) -> None:
        super().__init__(band_count)
        self.undefined_reason, self.bounds = "the outcomes do not vary", (-np.inf, 1)
        self.kurtosis_specs = [make_outcome_spec(band, Kind.FOURTH_MOMENTS) for band in range(band_count)]
        self.specs += tuple(self.kurtosis_specs)

    def _combine_bands(self, mean_losses: Array, rollup: Rollup) -> Array:
        return (1 - divide(mean_losses, [rollup[spec].compute_central(2) for spec in self.outcome_specs])).mean(axis=0)

    def _compute_derivative(self, rollup: Rollup) -> Array:
        return fill_non_finite(divide(1 - self.compute_values(rollup), rollup[self.loss_spec].mean), 0)

    def _compute_log_variance(self, rollup: Rollup, min_variation: float) -> Array:
        """Return the variance of log(1 - R2) for one row, from the variation of a squared error and a squared outcome.

        The correlation of those two is a little under 1 - R2. Each coefficient of variation is at least min_variation.
        """
        squares, outcomes = rollup[self.loss_spec], [rollup[spec] for spec in self.kurtosis_specs]
        kurtosis = np.mean([divide(band.compute_central(4), band.compute_central(2) ** 2) for band in outcomes], axis=0)
        relative_variances = [fill_non_finite(divide(squares.variance, squares.mean**2), 0), kurtosis - 1]
        error, outcome = np.sqrt(np.maximum(relative_variances, min_variation**2))
        unexplained = 1 - self.compute_values(rollup)
        correlation = MAX_SQUARE_CORRELATION * np.minimum(unexplained, divide(1, unexplained))
        return error**2 + outcome**2 - 2 * error * outcome * correlation

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        value, n = self.compute_values(rollup), compute_mean_size(rollup[self.loss_spec], rollup.group)
        # Small samples understate their tails, so the variation is at least that of squared normal values.
        log_error = np.sqrt(divide(self._compute_log_variance(rollup, np.sqrt(2)), n - 2))
        factor = np.exp(get_student_critical_value(confidence, n - 2) * log_error)
        return Estimates(value, rollup.used, 1 - (1 - value) * factor, 1 - (1 - value) * divide(n - 1, n) / factor)

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        """Use the squared error over the outcomes' variance in rollup, each relative to reference.

        R2 itself is far too low in a small bin, so the variance is pooled with PRIOR_ROW_COUNT rows of reference.
        """
        variances = [np.sum([bins[spec].variance for spec in self.outcome_specs], 0) for bins in (rollup, reference)]
        size, group = compute_mean_size(rollup[self.loss_spec], rollup.group) - 1, rollup.group
        pooled = (size * divide(variances[0], variances[1][group]) + PRIOR_ROW_COUNT) / (size + PRIOR_ROW_COUNT)
        return Signal(
            deviation=1 - divide(rollup[self.loss_spec].mean, reference[self.loss_spec].mean[group]) / pooled,
            size=size,
            row_variance=self._compute_log_variance(reference, 0),
            reference_size=compute_mean_size(reference[self.loss_spec], reference.group),
            scale=1 - self.compute_values(reference),
        )

    def make_influence(self, overall: Rollup) -> Influence:
        numerator, outcomes = super().make_influence(overall), [overall[spec] for spec in self.outcome_specs]
        means, variance = np.array([band.mean for band in outcomes]), sum(band.compute_central(2) for band in outcomes)
        scale = (1 - self.compute_values(overall)) / (variance * overall.used_weight)
        return lambda rows, model: scale * ((rows.actual.values - means) ** 2).sum(axis=0) - numerator(rows, model)


@dataclass(frozen=True)
class Prediction(Subject):
    band: int
    saved_as = "prediction"

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        return Quantity(rows.predicted.values[self.band], rows.used)


@dataclass(frozen=True)
class AbsoluteErrorTimesPrediction(Subject):
    saved_as = "absolute error times prediction"

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        prediction = rows.predicted.values[0]
        return select_finite(np.abs(prediction - rows.actual.values[0]) * prediction, rows.used)


# A regression's mean absolute error, and the cross moment that shows how it grows with the prediction.
ERROR_GROWTH_SPECS = (make_loss_spec("absolute"), AccumulatorSpec(Kind.MOMENTS, AbsoluteErrorTimesPrediction()))


def make_prediction_spec(band: int) -> AccumulatorSpec:
    """Return the spec of the moments of the prediction for band."""
    return AccumulatorSpec(Kind.MOMENTS, Prediction(band))


def make_error_specs(band_count: int) -> list[list[AccumulatorSpec]]:
    """Return the specs of the outcome, the prediction and the squared error, each for all band_count bands."""
    bands = range(band_count)
    return [
        [make_outcome_spec(band) for band in bands],
        [make_prediction_spec(band) for band in bands],
        [make_loss_spec("squared", band if band_count > 1 else "all") for band in bands],
    ]
