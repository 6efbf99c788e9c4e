"""Metrics that depend only on the order of the scores. With several classes, each is ranked against the rest."""

from __future__ import annotations

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.ordered import Ordered
from binned_monitor.core.arrays import (
    Array,
    Partitions,
    compute_kish_size,
    compute_prefix_sums,
    divide,
    fill_non_finite,
    sum_partitions,
)
from binned_monitor.metrics.estimators import (
    compute_bounded_interval,
    compute_wilson_interval,
    get_normal_critical_value,
    get_student_critical_value,
    make_proportion_signal,
)
from binned_monitor.metrics.formula import Estimates, Signal
from binned_monitor.metrics.scores import SortedScoreFormula

# Where negatives are sampled, the top positives often have none above them, which inflates their precision. So these
# fractions of a negative's excess weight are ranked first. Both come from simulation: the first about removes the bias,
# and the second keeps the interval's coverage.
MEAN_UNSAMPLED_FRACTION, MAX_UNSAMPLED_FRACTION = 1 / 6, 1 / 2

# With fewer rows than this in the minority class, DeLong's variance is unreliable.
MIN_DELONG_SIZE = 5
# The upward bias of KS, in units of variance ** (2 / 3) at a clear peak, and in standard errors on a flat ROC curve.
PEAK_OPTIMISM, FLAT_OPTIMISM = 1.3, 1.25


class Placements:
    """The position of each of positives among the negatives of its bin. An entry is a distinct score of positives."""

    def __init__(self, positives: Ordered, negatives: Ordered) -> None:
        self.positives, self.negatives, self.repeat = positives, negatives, positives.repeat_for_entries
        self.reduce_by_bin = Partitions(positives.starts).reduce
        self._first_tied = _search_sorted_by_bin(negatives, positives)
        is_tied = negatives.is_tied(positives.values, self._first_tied, self.repeat(negatives.starts[1:]))
        self._first_above = self._first_tied + is_tied
        # For each bin, with a line for the positives and one for the negatives.
        self.class_weights = np.array([positives.total_weight, negatives.total_weight], np.float64)
        self.class_squares = np.array([positives.total_squared_weight, negatives.total_squared_weight], np.float64)
        self.class_sizes = compute_kish_size(self.class_weights, self.class_squares)
        # For each entry.
        self.weight, prefix_sums = positives.weight.astype(np.float64, copy=False), positives.cumulative_weight
        self.positives_above = self.repeat(prefix_sums[positives.starts[1:]].astype(np.float64)) - prefix_sums[1:]
        self.negatives_below, self.negatives_tied = self.sum_negatives(negatives.cumulative_weight)
        self.outranked = self.negatives_below + 0.5 * self.negatives_tied

    def sum_negatives(self, prefix_sums: Array) -> tuple[Array, Array]:
        """Return the amount below each entry and tied with it, given its prefix_sums over the negatives."""
        below = prefix_sums.take(self._first_tied)
        tied = prefix_sums.take(self._first_above) - below
        below -= self.repeat(prefix_sums[self.negatives.starts[:-1]])
        return below.astype(np.float64, copy=False), tied.astype(np.float64, copy=False)

    def sum_flagged(self) -> tuple[Array, Array]:
        """Return the weight of the positives, and of all rows, from each entry's score upwards."""
        true_positives = self.positives_above + self.weight
        return true_positives, true_positives + self.repeat(self.class_weights[1]) - self.negatives_below

    def compute_precision_influences(self) -> tuple[Array, Array]:
        """Return the influence on the average precision of each entry, and of each distinct score of the negatives.

        Either row changes the precision of every positive that is not above it, and a positive adds a precision.
        """
        (true_positives, flagged), positives = self.sum_flagged(), self.positives
        precision, fraction = (fill_non_finite(divide(part, flagged), 0) for part in (true_positives, self.weight))
        average = divide(self.reduce_by_bin(self.weight * precision), self.class_weights[0])
        gains, losses = compute_prefix_sums(fraction * (1 - precision)), compute_prefix_sums(fraction * precision)
        if_true = precision + gains[1:] - self.repeat(gains[positives.starts[:-1]] + average)
        repeat, not_above = self.negatives.repeat_for_entries, _search_sorted_by_bin(positives, self.negatives, "right")
        if_false = repeat(losses[positives.starts[:-1]]) - losses[not_above]
        return divide(if_true, self.repeat(self.class_weights[0])), divide(if_false, repeat(self.class_weights[0]))


def _search_sorted_by_bin(table: Ordered, queries: Ordered, side: Any = "left") -> Array:
    """Return the index in table at which each of queries would be inserted into its bin, on this side of a tie."""
    indices = queries.repeat_for_entries(table.starts[:-1])
    query_starts, table_starts = queries.starts.tolist(), table.starts.tolist()
    for start, end, first, last in zip(query_starts, query_starts[1:], table_starts, table_starts[1:]):
        if start < end and first < last:
            indices[start:end] += table.values[first:last].searchsorted(queries.values[start:end], side)
    return indices


class Concordance(NamedTuple):
    """The AUC and the components of its variance (DeLong, DeLong and Clarke-Pearson, 1988).

    A row's placement is the proportion of the other class that it is ranked correctly against. With weights, a
    placement enters the variance by its squared weight, which is the Taylor linearisation.
    """

    auc: Array
    positive_size: Array  # Kish's effective sample size
    negative_size: Array
    positive_variance: Array  # of one row's placement
    negative_variance: Array

    @classmethod
    def compute(cls, positives: Ordered, negatives: Ordered) -> Concordance:
        """Return the statistic of each bin of positives and negatives."""
        placements = Placements(positives, negatives)
        weight, outranked, total = placements.weight, placements.outranked, placements.reduce_by_bin
        wins, sizes, other_weights = weight * outranked, placements.class_sizes, placements.class_weights[::-1]
        auc = divide(total(wins), other_weights.prod(axis=0)).clip(0, 1)
        losses, tied = wins, placements.negatives_tied
        if positives.is_weighted or negatives.is_weighted:
            below, tied = placements.sum_negatives(compute_prefix_sums(negatives.squared_weight))
            wins, losses = positives.squared_weight * outranked, weight * (below + 0.5 * tied)
        # Sums over the negatives are rewritten as sums over the positives, which are usually fewer. At each positive,
        # the square of the positive weight above a negative grows by weight * square_step.
        square_step, tie_correction = weight + 2 * placements.positives_above, 0.25 * weight**2 * tied
        means = divide([total(wins), total(losses)], placements.class_squares * other_weights)
        squares = [total(wins * outranked), total(losses * square_step - tie_correction)]
        variances = divide(squares, placements.class_squares * other_weights**2) - 2 * auc * means + auc**2
        variances = np.where(sizes > 1 + 1e-9, divide(np.maximum(variances, 0) * sizes, sizes - 1), np.nan)
        return cls(auc, *sizes, *variances)


class MeanPrecision(NamedTuple):
    """The average precision, with what its interval and its signal need."""

    value: Array
    prevalence: Array
    positive_size: Array  # the effective sample size
    conservative_value: Array  # less the inflation that sampling the negatives may have caused
    leave_one_out_value: Array  # with each positive excluded from its precision
    top_fraction: Array  # of the positives that no other row reaches, which count as 0 in leave_one_out_value

    @classmethod
    def compute(cls, positives: Ordered, negatives: Ordered) -> MeanPrecision:
        """Return the statistic of each bin of positives and negatives."""
        placements = Placements(positives, negatives)
        (weight, negative_weight), (true_positives, flagged) = placements.class_weights, placements.sum_flagged()

        def average(values: Array) -> Array:
            return divide(placements.reduce_by_bin(placements.weight * fill_non_finite(values, 0)), weight).clip(0, 1)

        positive_row, negative_row = divide(placements.class_squares, placements.class_weights)
        unsampled = placements.repeat(np.fmax(negative_row - positive_row, 0))
        row_weight = divide(positives.squared_weight, placements.weight)
        is_top = flagged <= row_weight * (1 + 1e-6)
        precision = divide(true_positives - row_weight, flagged - row_weight + MEAN_UNSAMPLED_FRACTION * unsampled)
        return cls(
            value=average(divide(true_positives, flagged)),
            prevalence=divide(weight, weight + negative_weight),
            positive_size=_compute_precision_size(placements) if positives.is_weighted else weight,
            conservative_value=average(divide(true_positives, flagged + MAX_UNSAMPLED_FRACTION * unsampled)),
            leave_one_out_value=average(np.where(is_top, 0, precision)),
            top_fraction=average(is_top),
        )


def _compute_precision_size(placements: Placements) -> Array:
    """Return the positives' weight, times the variance for repeated rows over the linearised variance."""
    sides = list(zip((placements.positives, placements.negatives), placements.compute_precision_influences()))
    repeated = sum(sum_partitions(side.weight * influences**2, side.starts) for side, influences in sides)
    linearised = sum(sum_partitions(side.squared_weight * influences**2, side.starts) for side, influences in sides)
    # A perfect ranking has no variance but rounding error.
    return np.where(
        linearised > 1e-18, placements.class_weights[0] * divide(repeated, linearised), placements.class_sizes[0]
    )


class BestCut(NamedTuple):
    """The lowest threshold that maximises sensitivity minus the false positive rate (Youden, 1950)."""

    score: Array
    sensitivity: Array
    false_positive_rate: Array
    positive_size: Array  # Kish's effective sample size
    negative_size: Array

    @classmethod
    def compute(cls, positives: Ordered, negatives: Ordered) -> BestCut:
        """Return the statistic of each bin of positives and negatives."""
        placements, repeat = Placements(positives, negatives), positives.repeat_for_entries
        sensitivity = divide(placements.positives_above + placements.weight, repeat(placements.class_weights[0]))
        specificity = divide(placements.negatives_below, repeat(placements.class_weights[1]))
        objective, has_entries = fill_non_finite(sensitivity + specificity, 0), np.diff(positives.starts) > 0
        # The tolerance keeps rounding, which depends on how the rows were batched, from choosing among equal values.
        optima = np.flatnonzero(objective >= repeat(placements.reduce_by_bin(objective, np.maximum) - 1e-12))
        best = optima[optima.searchsorted(positives.starts[:-1][has_entries])]
        fields = np.full((3, len(has_entries)), np.nan)
        fields[:, has_entries] = positives.values[best], sensitivity[best].clip(0, 1), 1 - specificity[best].clip(0, 1)
        return cls(*fields, *placements.class_sizes)


def _average_classes(values: Array) -> Array:
    """Return the mean of values over the classes for which it is finite."""
    return divide(fill_non_finite(values, 0).sum(axis=0), np.isfinite(values).sum(axis=0))


def _combine_class_variances(variances: Array, values: Array) -> Array:
    """Return the variance of the class average of values. Every row enters each class, which about doubles it."""
    is_defined = np.isfinite(values)
    return _average_classes(np.where(is_defined, variances, np.nan)) * np.minimum(1, divide(2, is_defined.sum(axis=0)))


class Ranking(SortedScoreFormula):
    undefined_reason = "the outcomes are all of one class"
    bounds = (0.0, 1.0)

    @property
    def auc(self) -> Auc:
        """The AUC of the same scores."""
        return Auc(self.classes)


class Auc(Ranking):
    """The probability that a positive outranks a negative (Hanley and McNeil, 1982), with DeLong's logit interval."""

    @classmethod
    def from_auc(cls, auc: Array) -> Array:
        """Return auc on the scale of this metric, which is linear in it."""
        return cls.bounds[0] + np.ptp(cls.bounds) * auc

    def count_rows(self, rollup: Rollup) -> Array:
        """Count the rows of rollup that have a score. An implicit AUC allows used rows without one."""
        return rollup.memoize("scored rows", lambda: rollup[self.specs[0]].n + rollup[self.specs[1]].n)

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        auc, positives, negatives, positive_variance, negative_variance = self._get_statistic(Concordance, rollup)
        value = _average_classes(auc)
        by_class = divide(positive_variance, positives) + divide(negative_variance, negatives)
        variance = _combine_class_variances(by_class, auc)
        minority_size = np.where(np.isfinite(auc), np.minimum(positives, negatives), 0).sum(axis=0)
        margin = get_student_critical_value(confidence, 2 * (minority_size - 1)) * np.sqrt(variance)
        # DeLong's variance is 0 for a perfect ranking. That of a proportion of the minority class is an upper bound.
        low, high = np.where(
            (variance > 1e-14) & (minority_size >= MIN_DELONG_SIZE - 1e-9),
            compute_bounded_interval(value, margin, 0, 1),
            compute_wilson_interval(value, minority_size, confidence),
        )
        return Estimates(self.from_auc(value), self.count_rows(rollup), self.from_auc(low), self.from_auc(high))

    def compute_naive(self, rollup: Rollup, reference: Rollup) -> Array:
        return np.where(
            np.isfinite(self._get_statistic(Concordance, rollup).auc).any(axis=0), np.mean(self.bounds), np.nan
        )

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        """Use the AUC of rollup itself: as a mean over pairs of rows, it is unbiased in any bin with both classes."""
        baseline: Concordance = self._get_statistic(Concordance, reference)
        current: Concordance = self._get_statistic(Concordance, rollup)
        minority_size = np.minimum(baseline.positive_size, baseline.negative_size)
        # One pseudo-row, so that a perfect reference still has a variance.
        positive_variance = fill_non_finite(baseline.positive_variance, 0) + divide(0.25, minority_size)
        negative_variance = fill_non_finite(baseline.negative_variance, 0) + divide(0.25, minority_size)

        def compute_variance(bins: Concordance, group: Array) -> Array:
            from_positives = divide(positive_variance[:, group], bins.positive_size)
            from_negatives = divide(negative_variance[:, group], bins.negative_size)
            return _combine_class_variances(from_positives + from_negatives, bins.auc)

        # The AUC is treated as a proportion of as many rows as would give that variance.
        auc, reference_variance = _average_classes(baseline.auc), compute_variance(baseline, np.arange(reference.size))
        row_variance = np.maximum(auc * (1 - auc), reference_variance * minority_size.max(axis=0))
        return Signal(
            deviation=_average_classes(current.auc - baseline.auc[:, rollup.group]),
            size=divide(row_variance[rollup.group], compute_variance(current, rollup.group)),
            row_variance=row_variance,
            reference_size=divide(row_variance, reference_variance),
            scale=np.ptp(self.bounds),
        )

    def compute_influences(self, positives: Ordered, negatives: Ordered) -> list[Array]:
        pair_weight = float(positives.total_weight[0]) * negatives.total_weight[0]
        wins, losses = Placements(positives, negatives).outranked, Placements(negatives, positives).outranked
        win_rate = (wins * positives.weight).sum() / pair_weight
        if_true = wins - win_rate * negatives.total_weight
        if_false = (1 - win_rate) * positives.total_weight - losses
        return [np.ptp(self.bounds) * influences / pair_weight for influences in (if_true, if_false)]


class Gini(Auc):
    """2 AUC - 1, which is the D of Somers (1962) for the score given the outcome."""

    bounds = (-1.0, 1.0)


class AveragePrecision(Ranking):
    """The mean precision at each positive's score, with a binomial interval (Boyd, Eng and Page, 2013)."""

    undefined_reason = "no outcome is true"

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        precision: MeanPrecision = self._get_statistic(MeanPrecision, rollup)
        value, class_count = _average_classes(precision.value), np.isfinite(precision.value).sum(axis=0)
        # Classes have equal weight in the average, so their harmonic mean size counts. They rank the same rows, which
        # makes one of them redundant.
        size = divide(np.maximum(class_count - 1, 1), _average_classes(divide(1, precision.positive_size)))
        low, _ = compute_wilson_interval(_average_classes(precision.conservative_value), size, confidence)
        return Estimates(value, rollup.used, low, compute_wilson_interval(value, size, confidence)[1])

    def compute_naive(self, rollup: Rollup, reference: Rollup) -> Array:
        prevalence = self._get_statistic(MeanPrecision, rollup).prevalence
        return _average_classes(np.where(prevalence > 0, prevalence, np.nan))

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        """Use leave-one-out precisions in rollup, as a positive that counts itself inflates a small bin's value."""
        baseline = self._get_statistic(MeanPrecision, reference).value

        def compute_value_and_size(bins: Rollup) -> tuple[Array, Array]:
            precision: MeanPrecision = self._get_statistic(MeanPrecision, bins)
            # The top row has no others. Its precision is taken as the geometric mean of the average and 1.
            by_class = precision.leave_one_out_value + precision.top_fraction * np.sqrt(baseline[:, bins.group])
            return _average_classes(by_class), fill_non_finite(precision.positive_size, 0).sum(axis=0)

        return make_proportion_signal(*compute_value_and_size(rollup), *compute_value_and_size(reference), rollup.group)

    def compute_influences(self, positives: Ordered, negatives: Ordered) -> tuple[Array, Array]:
        return Placements(positives, negatives).compute_precision_influences()

    def estimate_unsampled_error(self, overall: Rollup) -> float:
        """Allow for unsampled negatives in overall. The conservative value is about two such errors below the value."""
        precision: MeanPrecision = self._get_statistic(MeanPrecision, overall)
        return float(precision.value[0, 0] - precision.conservative_value[0, 0]) / 2


class KolmogorovSmirnov(Ranking):
    """The maximum of sensitivity minus the false positive rate over all thresholds.

    Its interval is that of Agresti and Caffo (2000) for the two rates at the best threshold, corrected for optimism.
    """

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        cut: BestCut = self._get_statistic(BestCut, rollup)
        by_class = np.maximum(cut.sensitivity - cut.false_positive_rate, 0)
        sizes = np.array([cut.positive_size, cut.negative_size])
        rates = (np.array([cut.sensitivity, cut.false_positive_rate]) * sizes + 1) / (sizes + 2)
        variances = (rates * (1 - rates) / (sizes + 2)).sum(axis=0)
        margin = get_normal_critical_value(confidence) * np.sqrt(_combine_class_variances(variances, by_class))
        at_peak = PEAK_OPTIMISM * variances ** (2 / 3) / np.maximum(by_class, 1e-9) ** (1 / 3)
        value, optimism = map(_average_classes, (by_class, np.minimum(FLAT_OPTIMISM * np.sqrt(variances), at_peak)))
        low = np.minimum(_average_classes(rates[0] - rates[1]) - optimism - margin, value)
        # A score with few distinct values has less optimism, so the upper end is corrected by half.
        high = np.maximum(value - optimism / 2 + margin, value)
        return Estimates(value, rollup.used, low.clip(0, 1), high.clip(0, 1))

    def compute_naive(self, rollup: Rollup, reference: Rollup) -> Array:
        return np.where(np.isfinite(self.compute_values(rollup)), 0.0, np.nan)

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        """Use the AUC's signal in rollup, in units of KS.

        KS is biased upwards in a small bin, so it would fall whenever bins grew. The difference at a fixed threshold
        would fall whenever the scores shifted.
        """
        auc = fill_non_finite(_average_classes(self._get_statistic(Concordance, reference).auc), 0.5).clip(0.5, 0.999)
        # For normal scores d standard deviations apart, AUC = Phi(d / sqrt 2) and KS = 2 Phi(d / 2) - 1.
        distance = np.sqrt(2) * np.array([NormalDist().inv_cdf(value) for value in auc.tolist()])
        return self.auc.compute_signal(rollup, reference)._replace(scale=np.sqrt(2) * np.exp(distance**2 / 8))

    def compute_influences(self, positives: Ordered, negatives: Ordered) -> tuple[Array, Array]:
        cut = BestCut.compute(positives, negatives)
        if_true = ((positives.values >= cut.score) - cut.sensitivity) / positives.total_weight
        return if_true, (cut.false_positive_rate - (negatives.values >= cut.score)) / negatives.total_weight
