"""Formulas of predicted classes: functions of the confusion counts, and the flag rate."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.specs import (
    FN,
    FP,
    STATES,
    TN,
    TP,
    AccumulatorSpec,
    Kind,
    Model,
    ParsedBatch,
    Quantity,
    Subject,
    get_predictions,
)
from binned_monitor.core.arrays import Array, divide, factorize_keys, fill_non_finite
from binned_monitor.metrics.confusion import (
    CLASS_PAIRS,
    Classes,
    Confusion,
    Pooling,
    add_pseudo_counts,
    get_classes,
    predict_majority_class,
)
from binned_monitor.metrics.estimators import (
    Proportion,
    compute_bounded_interval,
    compute_total_size,
    compute_wilson_interval,
    get_student_critical_value,
    make_count_signal,
)
from binned_monitor.metrics.formula import Estimates, Formula, Influence, Signal

# A bin's prevalence lowers its effective size once it multiplies the variance by more than this.
MAX_PREVALENCE_EFFECT = 1.5
# A variance below this is rounding error.
MIN_VARIANCE = 1e-18


@dataclass(frozen=True)
class Flag(Subject):
    """The prediction of every row that has one. For a comparison, both models must have one."""

    saved_as = "flag"
    width = 2

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        columns = [rows.predicted] if model is Model.MONITORED else [rows.predicted, rows.challenger]
        unusable = [mask for column in columns for mask in (column.missing, column.unknown) if mask is not None]
        return Quantity(get_predictions(rows, model)[0], ~np.any(unusable, axis=0) if unusable else None)


FLAGS = AccumulatorSpec(Kind.COUNTS, Flag())


class Composite(Formula):
    """Any smooth function of the confusion counts. Its variance is by the delta method (Oehlert, 1992)."""

    def __init__(self, pooling: Pooling, binary: bool, bounds: tuple[float, float], undefined_reason: str) -> None:
        self.pooling, self.binary, self.bounds, self.undefined_reason = pooling, binary, bounds, undefined_reason
        self.specs = () if binary else (CLASS_PAIRS,)

    def compute_from_classes(self, classes: Classes) -> Array:
        """Return the metric in each bin of classes."""
        return np.where(classes.n > 0, self.pooling.evaluate(classes), np.nan)

    def compute_values(self, rollup: Rollup) -> Array:
        return self.compute_from_classes(get_classes(rollup, self.binary))

    def _linearise(self, rollup: Rollup) -> tuple[Classes, Confusion, Array]:
        """Return the classes of rollup with pseudo-rows, the metric's gradient there, and each pair's influence."""
        smoothed = _get_smoothed_classes(rollup, self.binary)
        gradient, pairs = self.pooling.compute_gradient(smoothed), smoothed.pairs
        return smoothed, gradient, smoothed.compute_influence(gradient, pairs.group_bin_index, pairs.codes)

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        classes, (smoothed, _, influences) = get_classes(rollup, self.binary), self._linearise(rollup)
        value, (lower, upper) = self.compute_from_classes(classes), self.bounds
        variance = smoothed.sum_pairs(smoothed.pairs.totals.squared_weight * influences**2)
        degrees_of_freedom = np.maximum(smoothed.kish_size - smoothed.class_count, 1)
        margin = get_student_critical_value(confidence, degrees_of_freedom) * np.sqrt(variance)
        low, high = compute_bounded_interval(self.pooling.evaluate(smoothed), margin, lower, upper)
        if np.isfinite(upper):
            # A bin with a single class has no variance, as no mistake is possible. It gets a proportion's interval.
            fallback = compute_wilson_interval((value - lower) / (upper - lower), classes.kish_size, confidence)
            low, high = np.where(variance > MIN_VARIANCE, [low, high], lower + (upper - lower) * np.array(fallback))
        return Estimates(value, classes.rows, np.fmin(low, value), np.fmax(high, value))

    def compute_naive(self, rollup: Rollup, reference: Rollup) -> Array:
        classes, baseline = get_classes(rollup, self.binary), get_classes(reference, self.binary)
        if not baseline.n[0]:
            return super().compute_naive(rollup, reference)
        return self.compute_from_classes(rollup.memoize("majority", lambda: predict_majority_class(classes, baseline)))

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        """Linearise the metric at reference, as the mean influence of the rows of each bin of rollup.

        That mean is unbiased in the smallest bin, and exists where the metric itself is undefined. Every bin takes the
        row weight of its reference, or one that happens to lack a heavy error would count for more.
        """
        (smoothed, gradient, influences), group = self._linearise(reference), rollup.group
        classes, baseline = get_classes(rollup, self.binary), get_classes(reference, self.binary)

        def compute_mean_influence(bins: Classes, group: Array) -> Array:
            pairs, codes = bins.pairs, bins.pairs.translate_codes(smoothed.names)
            terms = pairs.totals.weight * smoothed.compute_influence(gradient, group[pairs.group_bin_index], codes)
            return divide(bins.sum_pairs(terms), bins.n) * smoothed.n[group]

        totals = smoothed.pairs.totals
        second, third = (smoothed.sum_pairs(totals.weight * influences**power) for power in (2, 3))
        row_weight = fill_non_finite(divide(smoothed.sum_pairs(totals.squared_weight * influences**2), second), 1)
        size = classes.n / row_weight[group]
        if classes.pairs.totals.is_weighted:
            size *= _compute_thinning(_get_smoothed_classes(rollup, self.binary), smoothed, influences, group)
        if self.binary:
            size /= np.fmax(1, _compute_prevalence_effect(classes, smoothed, gradient, group) / MAX_PREVALENCE_EFFECT)
        baseline_mean = compute_mean_influence(baseline, np.arange(reference.size))
        return Signal(
            deviation=compute_mean_influence(classes, group) - baseline_mean[group],
            size=size,
            row_variance=second * smoothed.n,
            reference_size=baseline.n / row_weight * np.isfinite(self.compute_from_classes(baseline)),
            slope=divide(third, second**2),
        )

    def make_influence(self, overall: Rollup) -> Influence:
        smoothed, gradient, _ = self._linearise(overall)

        def compute_influence(rows: ParsedBatch, model: Model) -> Array:
            translation, width = pd.Index(smoothed.names).get_indexer(rows.names), len(rows.names)
            # Rows without a class have arbitrary codes, and do not count.
            keys = (rows.actual.values.astype(np.intp) * width + get_predictions(rows, model)[0]).clip(0, width**2 - 1)
            keys, indices = factorize_keys(keys, width**2)
            return smoothed.compute_influence(gradient, np.array(0), translation.take(np.divmod(keys, width)))[indices]

        return compute_influence

    def estimate_unsampled_error(self, overall: Rollup) -> float:
        """Return the influence in overall of half a changed row, so that models that always agreed have a variance."""
        influences, pairs = self._linearise(overall)[2], get_classes(overall, self.binary).pairs
        return float(np.ptp(np.append(influences, 0)) * divide(pairs.total_weight, pairs.n)[0] / 2)


def _get_smoothed_classes(rollup: Rollup, binary: bool) -> Classes:
    return rollup.memoize("smoothed", lambda: add_pseudo_counts(get_classes(rollup, binary), rollup.group))


def _compute_thinning(classes: Classes, reference: Classes, influences: Array, group: Array) -> Array:
    """Return a factor of each bin's size, which is below 1 where classes has heavier rows than its group in reference.

    Each pair counts by its variance in reference, under influences, so the factor ignores how many errors a bin has.
    """
    pairs, baseline = classes.pairs, reference.pairs
    index = pd.MultiIndex.from_arrays([baseline.group_bin_index, *baseline.codes])
    keys = pd.MultiIndex.from_arrays([group[pairs.group_bin_index], *pairs.translate_codes(baseline.names)])
    # A pair that reference lacks has the index -1, which selects the appended 0.
    matches = index.get_indexer(keys)
    repeated_variance, reference_variance = (
        np.append(amounts * influences**2, 0)[matches]
        for amounts in (baseline.totals.weight, baseline.totals.squared_weight)
    )
    variance = repeated_variance * divide(pairs.totals.squared_weight, pairs.totals.weight)
    return compute_total_size(classes.sum_pairs(variance), classes.sum_pairs(reference_variance))


def _compute_prevalence_effect(classes: Classes, reference: Classes, gradient: Confusion, group: Array) -> Array:
    """Return the factor by which each bin's prevalence in binary classes changes the variance of its reference."""
    counts, baseline = classes.counts, reference.counts
    variance = Confusion(*(np.array(baseline) * np.array(gradient) ** 2))
    per_positive = divide(variance.tp + variance.fn, baseline.tp + baseline.fn)[group]
    per_negative = divide(variance.fp + variance.tn, baseline.fp + baseline.tn)[group]
    total = (counts.tp + counts.fn) * per_positive + (counts.fp + counts.tn) * per_negative
    return divide(total, counts.n * divide(variance.n, baseline.n)[group])


class Rate(Composite):
    """A proportion of some confusion cells among others, such as sensitivity. Its interval is Wilson's (1927)."""

    def get_proportion(self, rollup: Rollup) -> Proportion:
        """Return the weighted hits and misses of each bin of rollup."""
        classes, sums = get_classes(rollup, self.binary), []
        # The last of the arrays holds the squared weights, if there are any.
        for counts in [classes.counts, *map(classes.sum_cells, classes.pairs.totals.arrays[2:])]:
            hits, total = map(classes.sum_by_bin, self.pooling.terms(counts))
            sums += [hits, total - hits]
        return Proportion(*sums)

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        proportion, classes = self.get_proportion(rollup), get_classes(rollup, self.binary)
        # The rates of a multiclass task are over all rows.
        n = self.pooling.terms(classes.row_counts)[1] if self.binary else classes.rows
        return Estimates(proportion.value, n, *proportion.compute_interval(rollup.group, confidence))

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        return self.get_proportion(rollup).compute_signal(self.get_proportion(reference), rollup.group)


class Total(Composite):
    """A function of the confusion counts that grows with the number of rows, such as one of them or a cost."""

    is_total = True

    def compute_from_classes(self, classes: Classes) -> Array:
        return np.where(classes.rows > 0, self.pooling.evaluate(classes), np.nan)

    def _compute_variance(self, rollup: Rollup) -> tuple[Array, Array]:
        """Return each bin's variance if rows arrive at random, and the typical weight of the rows that cause it."""
        smoothed, _, influences = self._linearise(rollup)
        totals = smoothed.pairs.totals
        variance = smoothed.sum_pairs(totals.squared_weight * influences**2)
        return variance, fill_non_finite(divide(variance, smoothed.sum_pairs(totals.weight * influences**2)), 1)

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        (variance, baseline_weight), weight = self._compute_variance(reference), self._compute_variance(rollup)[1]
        # In this unit the total has the variance of a count.
        unit = divide(variance, np.maximum(np.abs(self.compute_values(reference)), np.sqrt(variance)))
        unit = np.where(unit > 0, unit, 1)
        signal = make_count_signal(self.compute_values(rollup) / unit[rollup.group], reference.used)
        return signal._replace(size=compute_total_size(weight, baseline_weight[rollup.group]), scale=unit)


class Count(Total):
    """The weight in one confusion cell. Its interval is Wilson's (1927), scaled by the bin's rows."""

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        value, maximum = self.compute_values(rollup), rollup.used * self._compute_variance(rollup)[1]
        low, high = compute_wilson_interval(np.minimum(divide(value, maximum), 1), rollup.used, confidence)
        return Estimates(value, rollup.used, low * maximum, np.maximum(high * maximum, value))


class RowCount(Formula):
    """The number of used rows, whatever their weights."""

    is_total = True
    empty_is_zero = True

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        return Estimates.without_interval(np.where(rollup.rows > 0, rollup.used, np.nan), rollup.used)

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        return make_count_signal(rollup.used, reference.used)

    def make_influence(self, overall: Rollup) -> Influence:
        return lambda rows, model: np.zeros(rows.size)


class FlagRate(Formula):
    """The proportion of predictions that are true, which needs no labels. Its interval is Wilson's (1927)."""

    undefined_reason = "no row has a prediction"
    bounds = (0.0, 1.0)
    specs = (FLAGS,)

    def __init__(self, has_labels: bool) -> None:
        self.has_labels = has_labels

    def _get_proportion(self, rollup: Rollup) -> Proportion:
        counts = rollup[FLAGS]
        return Proportion(*counts.weight[::-1], *(counts.squared_weight[::-1] if counts.is_weighted else ()))

    def count_rows(self, rollup: Rollup) -> Array:
        return rollup[FLAGS].table.sum(axis=0)

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        proportion, n = self._get_proportion(rollup), self.count_rows(rollup)
        return Estimates(proportion.value, n, *proportion.compute_interval(rollup.group, confidence))

    def compute_naive(self, rollup: Rollup, reference: Rollup) -> Array:
        weight = reference[STATES].weight[:, 0]
        majority_is_true = weight[TP] + weight[FN] > weight[TN] + weight[FP]
        return np.where(self.has_labels & (self.count_rows(rollup) > 0), float(majority_is_true), np.nan)

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        return self._get_proportion(rollup).compute_signal(self._get_proportion(reference), rollup.group)

    def make_influence(self, overall: Rollup) -> Influence:
        weight = overall[FLAGS].weight.sum()

        def compute_influence(rows: ParsedBatch, model: Model) -> Array:
            flags, mask, _ = FLAGS.subject.extract(rows, model)
            return flags / weight if mask is None else np.where(mask, flags / weight, np.nan)

        return compute_influence

    def estimate_unsampled_error(self, overall: Rollup) -> float:
        """Return the influence in overall of half a changed row, so that models that always agreed have a variance."""
        return float(divide(0.5, self.count_rows(overall)[0]))
