"""Infers what decides whether a row gets a label (LABEL_SAMPLING), and corrects the series for it.

The labelled rows of each predicted class represent all rows of that class. This is the correction for verification
bias of Begg and Greenes (1983), Biometrics 39. It assumes random sampling within each predicted class.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.accumulators import Labels
from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.specs import FN, STATES, TP, UNLABELLED
from binned_monitor.aggregate.totals import Totals
from binned_monitor.config.job_config import JobConfig, SeriesSpec
from binned_monitor.core.arrays import Array, compute_kish_size, divide, fill_non_finite, sum_by_index
from binned_monitor.core.formatting import join_words
from binned_monitor.evaluate.bins import Bins
from binned_monitor.evaluate.labelling import LabelCounts, Strata, compute_group_limits, get_labels
from binned_monitor.metrics.classification import Composite
from binned_monitor.metrics.confusion import Classes
from binned_monitor.metrics.formula import Estimates, Formula, Signal
from binned_monitor.metrics.ranking import Auc, Gini
from binned_monitor.stats.residuals import get_single_test_limit

# A predicted class that is mostly unlabelled needs so many labels in a bin, and so many in the reference.
MIN_BINARY_LABELS, MIN_MULTICLASS_LABELS = (5, 30), (1, 5)
# In a multiclass task, the classes with too few labels may hold this proportion of the rows.
MAX_UNVERIFIED_PROPORTION = 0.05
# An audit may have missed a rare error, so an interval also covers so many more errors among each class's labels.
UNSEEN_ERROR_COUNT = 0.5
# The variance of a bin grows with its rate of true labels, once that exceeds the reference's by this factor.
MIN_OUTCOME_GROWTH = 1.25

# An arbitrary (outcome, prediction) matrix and sampling rates, on which a binary formula is tested for bias.
PROBE_MATRIX, PROBE_RATES = np.array([[744.0, 90.0], [56.0, 140.0]]), np.array([0.3, 0.9])

RANDOM, BY_PREDICTION, BY_OUTCOME = "random", "by_prediction", "by_outcome"
# The probability of rejecting a sampling scheme that holds.
SAMPLING_ALPHA = 1e-3
# Labelled proportions within this relative difference count as equal.
MIN_RATE_DIFFERENCE = 0.01
# Sampling by outcome is rejected only beyond this relative misfit, as its rates may vary between periods and segments.
MAX_OUTCOME_MISFIT = 0.25
FIT_ITERATION_COUNT = 200
# A note is given if the labelled proportion is below this.
MIN_LABELLED_PROPORTION = 0.8


def correct_formula(formula: Formula, is_by_prediction: bool) -> Formula | None:
    """Return `formula` itself if sampling does not bias it, or else corrected, or None if it cannot be.

    The labels are sampled by predicted class if `is_by_prediction`, and otherwise by outcome.
    """
    if not isinstance(formula, Composite) or formula.is_total:
        return formula if isinstance(formula, (Auc, Gini)) and not is_by_prediction else None
    sampled = PROBE_MATRIX * (PROBE_RATES if is_by_prediction else PROBE_RATES[:, None])
    before, after = compute_from_matrices(formula, np.array([PROBE_MATRIX, sampled]))
    if formula.binary and np.isclose(before, after, rtol=1e-9, atol=0):
        return formula
    return CorrectedFormula(formula) if is_by_prediction else None


def compute_from_matrices(formula: Composite, matrices: Array) -> Array:
    """Return the value of `formula` for each of `matrices`, which have the shape (outcome, prediction)."""
    (entry, *codes), names = np.nonzero(matrices), list(map(str, range(matrices.shape[-1])))
    pairs = Labels.from_entries(entry, len(matrices), codes, names, Totals(matrices[matrices != 0]))
    return formula.compute_from_classes(Classes(pairs, formula.binary))


class CorrectedFormula(Formula):
    """A metric in which each labelled row is weighted by the inverse labelled proportion of its predicted class."""

    def __init__(self, uncorrected: Composite) -> None:
        self.uncorrected, self.bounds, self.specs = uncorrected, uncorrected.bounds, uncorrected.specs
        self.undefined_reason = f"too few rows of one predicted class have labels, or {uncorrected.undefined_reason}"

    def _get_sample(self, rollup: Rollup) -> _Sample:
        return rollup.memoize(_Sample, lambda: _Sample(rollup, self.uncorrected.binary))

    def compute_values(self, rollup: Rollup) -> Array:
        sample = self._get_sample(rollup)
        return np.where(sample.has_labels(), self.uncorrected.compute_values(sample.reweighted), np.nan)

    def estimate(self, rollup: Rollup, confidence: float) -> Estimates:
        sample = self._get_sample(rollup)
        seen, padded = (self.uncorrected.estimate(each, confidence) for each in (sample.reweighted, sample.padded))
        low, high = np.fmin(seen.low, padded.low), np.fmax(seen.high, padded.high)
        return Estimates(self.compute_values(rollup), seen.n, low, high)

    def compute_naive(self, rollup: Rollup, reference: Rollup) -> Array:
        sample = self._get_sample(rollup)
        naive = self.uncorrected.compute_naive(sample.reweighted, self._get_sample(reference).reweighted)
        return np.where(sample.has_labels(), naive, np.nan)

    def compute_signal(self, rollup: Rollup, reference: Rollup) -> Signal:
        """Return `rollup` linearised at `reference`. A rate is too, as its few heavy rows would bias a small bin."""
        sample, baseline = self._get_sample(rollup), self._get_sample(reference)
        signal = Composite.compute_signal(self.uncorrected, sample.reweighted, baseline.reweighted)
        # A size that depended on a bin's errors would favour the bins whose audit found none.
        ratios = divide(sample.compute_sizes(), baseline.compute_sizes()[:, rollup.group])
        size = signal.reference_size[rollup.group] * ratios.min(axis=0)
        if self.uncorrected.binary:
            rates = [divide(each[STATES].table[[FN, TP]].sum(axis=0), each.rows) for each in (rollup, reference)]
            size /= np.fmax(1, divide(rates[0], rates[1][rollup.group]) / MIN_OUTCOME_GROWTH)
        return signal._replace(
            deviation=np.where(sample.has_labels(1), signal.deviation, np.nan),
            size=fill_non_finite(size, 0),
            reference_size=signal.reference_size * baseline.has_labels(baseline.min_reference_count),
        )


class _Sample:
    """A rollup in which each stratum, a predicted class of one entry, has its weight moved to its labelled rows."""

    def __init__(self, rollup: Rollup, is_binary: bool) -> None:
        """Reweight `rollup`, whose task `is_binary` or multiclass."""
        pairs, unlabelled = get_labels(rollup, is_binary)
        self._rollup, self._is_binary, names = rollup, is_binary, sorted({*pairs.names, *unlabelled.names})
        self._min_count, self.min_reference_count = MIN_BINARY_LABELS if is_binary else MIN_MULTICLASS_LABELS
        keys = [part.group_bin_index * len(names) + part.translate_codes(names)[-1] for part in (pairs, unlabelled)]
        strata = np.union1d(*keys)
        self._entry, self._prediction = np.divmod(strata, len(names))
        stratum, unlabelled_stratum = (np.searchsorted(strata, each) for each in keys)
        self._labelled = pairs.totals.apply(partial(sum_by_index, stratum, size=len(strata)))
        self._missing = unlabelled.totals.apply(partial(sum_by_index, unlabelled_stratum, size=len(strata)))

        # Earlier releases saved no weights by class. The unlabelled rows then take their entry's mean weight.
        mean_weight = fill_non_finite(divide(rollup[STATES].weight[UNLABELLED], rollup.unlabelled), 1)[self._entry]
        missing_weight = self._missing.weight * (1 if self._missing.is_weighted else mean_weight)
        self._odds, cells = fill_non_finite(divide(missing_weight, self._labelled.weight), 0), pairs.totals
        # The size of a class is known, so sampling its labels adds little variance to the cell that holds most of them.
        uncertainty = np.fmin(2 * (1 - divide(cells.weight, self._labelled.weight[stratum])), 1)
        factor, variance_factor = 1 + self._odds[stratum], 1 + self._odds[stratum] * uncertainty
        cells = Totals(cells.count, cells.weight * factor, cells.squared_weight * factor * variance_factor)
        self._pairs = pairs._replace(names=names, codes=pairs.translate_codes(names), totals=cells)
        self.reweighted = self._build_rollup(self._pairs)

    @cached_property
    def padded(self) -> Rollup:
        """The reweighted rollup with UNSEEN_ERROR_COUNT more labels in each stratum, all of the next class."""
        row_weight = fill_non_finite(divide(self._labelled.squared_weight, self._labelled.weight), 0)
        pairs, weight = self._pairs, UNSEEN_ERROR_COUNT * row_weight * self._odds
        errors = Totals(np.zeros(len(weight)), weight, weight * row_weight * (1 + self._odds))
        codes = np.hstack([pairs.codes, [(self._prediction + 1) % len(pairs.names), self._prediction]])
        entry, cells = np.append(pairs.group_bin_index, self._entry), Totals.concatenate([pairs.totals, errors])
        return self._build_rollup(Labels.from_entries(entry, pairs.size, list(codes), pairs.names, cells))

    def compute_sizes(self) -> Array:
        """Return each entry's effective number of reweighted labels, and in a second line that of all its rows."""
        sum_strata, factor = partial(sum_by_index, self._entry, size=self._rollup.size), 1 + self._odds
        weight, squared_weight = sum_strata(self._labelled.weight * factor), self._labelled.squared_weight
        return np.array([compute_kish_size(weight, sum_strata(squared_weight * factor**power)) for power in (2, 1)])

    def has_labels(self, min_count: int | None = None) -> Array:
        """Return True for the entries whose mostly unlabelled classes have `min_count` labels, by default a bin's."""
        row_count, size = self._labelled.count + self._missing.count, self._rollup.size
        is_unverified = self._labelled.count < np.minimum(min_count or self._min_count, self._missing.count)
        max_count = sum_by_index(self._entry, row_count, size) * (0 if self._is_binary else MAX_UNVERIFIED_PROPORTION)
        return sum_by_index(self._entry, row_count * is_unverified, size) <= max_count

    def _build_rollup(self, pairs: Labels) -> Rollup:
        """Return a copy of the rollup whose confusion counts are those of `pairs`."""
        rollup = Rollup(self._rollup.aggregate, self._rollup.regrouping, self._rollup.group)
        rollup.memoize(Classes, lambda: Classes(pairs, self._is_binary))
        return rollup


class Selection(NamedTuple):
    """The two predicted classes of a group whose labelled proportions differ most clearly, the lower one first."""

    period: Rollup
    group: int
    strata: list[int]
    labelled: Array
    total: Array


class Labelling(NamedTuple):
    """Which rows get labels. The defaults describe a job in which all rows do."""

    strata: Strata | None = None
    selection: Selection | None = None  # with RANDOM sampling, one that the job's weights already compensate for
    sampling: str | None = RANDOM  # given or inferred; None if both by_prediction and by_outcome explain the counts
    is_ambiguous: bool = False  # whether `sampling` is None and the choice changes a metric materially
    corrected_series: frozenset[str] = frozenset()
    biased_series: frozenset[str] = frozenset()  # those that selective labels may bias, and that are not corrected

    def count_labels(self, bins: Bins) -> LabelCounts:
        """Return the counts in `bins`, with zeros for outlier bins and for strata that are not monitored."""
        assert self.strata is not None
        mask = self.strata.is_tested & ~bins.is_outlier
        return LabelCounts(*(counts * mask for counts in self.strata.count_labels(bins.rollup)))


def infer_sampling(strata: Strata, periods: Sequence[Rollup], config: JobConfig) -> Labelling:
    """Return the sampling scheme that `config` gives, or that the `strata` of the pooled `periods` support.

    Sampling by prediction can explain any counts. It is inferred only if random sampling and sampling by outcome
    are both rejected. Segments are examined only if all rows together leave no material ambiguity.
    """
    periods = periods if strata.classes and config.label_sampling != RANDOM else []
    selections = [selection for period in periods for selection in _find_selections(strata, period)]
    if not selections:
        return Labelling(strata, sampling=config.label_sampling or RANDOM)
    selections.sort(key=lambda selection: selection.group)
    if config.weight_column_name and _do_weights_compensate(strata, selections[0]):
        return Labelling(strata, selections[0], RANDOM)

    labelling = Labelling(strata, selections[0], config.label_sampling)
    for selection in [] if config.label_sampling else selections:
        period, group = selection.period, selection.group
        if labelling.is_ambiguous and group:
            break
        confusion, missing = map(strata.sum_by_class, get_labels(period, strata.is_binary))
        counts, weights, unlabelled = confusion.count[..., group], confusion.weight[..., group], missing.count[:, group]
        odds = _fit_outcome_odds(counts, unlabelled, SAMPLING_ALPHA / (period.size if group else 1))
        if odds is None:
            return Labelling(strata, selection, BY_PREDICTION)
        # The choice is material if it moves a metric of all rows, of which a segment may be a small part.
        class_odds = fill_non_finite(divide(unlabelled, counts.sum(axis=0)), 0)
        matrices = confusion.weight[..., 0] + np.array([weights * odds[:, None], weights * class_odds])
        if any(_differs_materially(series.formula, matrices, config.min_change) for series in config.series):
            labelling = Labelling(strata, selection, None, is_ambiguous=True)
    return labelling


def correct_series(
    series: list[SeriesSpec], labelling: Labelling
) -> tuple[list[SeriesSpec], Labelling, frozenset[str]]:
    """Return `series` corrected for `labelling`, `labelling` with the affected names, and the names now unbiased."""
    if labelling.sampling == RANDOM or not (labelling.sampling or labelling.is_ambiguous):
        return series, labelling, frozenset()
    formulas, unbiased = {spec.name: spec.formula for spec in series if spec.needs_labels}, {}
    is_by_prediction = labelling.sampling == BY_PREDICTION and bool(labelling.strata and labelling.strata.classes)
    if is_by_prediction or labelling.sampling == BY_OUTCOME:
        unbiased = {name: new for name, old in formulas.items() if (new := correct_formula(old, is_by_prediction))}
    labelling = labelling._replace(
        corrected_series=frozenset(name for name, formula in unbiased.items() if formula is not formulas[name]),
        biased_series=frozenset(formulas.keys() - unbiased.keys()),
    )
    corrected_series = [spec._replace(formula=unbiased.get(spec.name, spec.formula)) for spec in series]
    return corrected_series, labelling, frozenset(unbiased)


def describe_sampling(labelling: Labelling, settled: Rollup, config: JobConfig) -> Iterator[str]:
    """Yield the notes on `labelling`, which was inferred from the `settled` rows of the job `config`."""
    strata, selection = labelling.strata, labelling.selection
    proportion = settled.used[0] / max(settled.used[0] + settled.unlabelled[0], 1)
    if selection and selection.group and selection.total.min() < config.min_segment_rows:
        yield "Labels are selective in a segment whose shares are withheld (MIN_SEGMENT_ROWS)."
    elif selection and strata:
        segment = f" in {settled.aggregate.groups[selection.group].name}" if selection.group else ""
        (low, high), (rare, frequent) = selection.labelled / selection.total, map(strata.describe, selection.strata)
        yield f"Labels are selective{segment}: {low:.1%} of the {rare} have one, and {high:.1%} of the {frequent}."
    elif 0 < proportion < MIN_LABELLED_PROPORTION:
        yield f"Only {proportion:.1%} of the rows have labels. The metrics assume that those rows are typical."
    if selection and labelling.sampling == RANDOM:
        yield "The weights in WEIGHT_COLUMN_NAME already allow for who gets labels, so nothing more is corrected."
    if labelling.corrected_series:
        names = join_words(sorted(labelling.corrected_series), 12)
        yield f"Corrected so that the labelled rows of each predicted class stand for all of its rows: {names}."
    if labelling.sampling is None:
        yield (
            "Either the prediction or the outcome may decide which rows get labels, so no figure is corrected."
            " Set LABEL_SAMPLING to 'by_prediction' or 'by_outcome'."
        )
    elif labelling.sampling != RANDOM:
        names = join_words([*sorted(labelling.biased_series), "tables such as the confusion table"], 12)
        yield f"The selective labels may bias {names}, which rest on the labelled rows alone and are not corrected."


def _find_selections(strata: Strata, period: Rollup) -> Iterator[Selection]:
    """Yield the groups of the pooled `period` in which the predicted classes of `strata` are labelled unequally.

    The test is the binomial likelihood ratio of each class against all other classes.
    """
    labelled, total = (counts[:, :, 0] for counts in strata.count_labels(period))
    inside, outside = [labelled[1:], total[1:]], [labelled[0] - labelled[1:], total[0] - total[1:]]
    separate = _compute_log_likelihood(*inside) + _compute_log_likelihood(*outside)
    deviance = 2 * (separate - _compute_log_likelihood(labelled[0], total[0]))
    proportion, other_proportion = divide(*inside), divide(*outside)
    is_material = np.abs(proportion - other_proportion) >= MIN_RATE_DIFFERENCE * np.fmax(proportion, other_proportion)
    z_score = np.sign(proportion - other_proportion) * np.sqrt(np.maximum(deviance, 0))
    is_significant = np.abs(z_score) > compute_group_limits(SAMPLING_ALPHA / len(z_score), period.size)
    for group in np.flatnonzero((is_significant & is_material).any(axis=0)).tolist():
        pair = [1 + int(np.nanargmin(z_score[:, group])), 1 + int(np.nanargmax(z_score[:, group]))]
        yield Selection(period, group, pair, labelled[pair, group], total[pair, group])


def _compute_log_likelihood(hits: Array, totals: Array) -> Array:
    """Return the maximum binomial log likelihood of `hits` in `totals`."""
    counts = np.array([hits, totals - hits])
    return (counts * np.log(np.maximum(counts, 1) / np.maximum(totals, 1))).sum(axis=0)


def _do_weights_compensate(strata: Strata, selection: Selection) -> bool:
    """Return whether the weights in the `strata` of `selection` are inverse probabilities of being labelled.

    They are if unlabelled rows have the weight 0, or if each class's labelled weight is proportional to its rows.
    """
    period, group, pair, labelled, total = selection
    confusion = strata.sum_by_class(get_labels(period, strata.is_binary)[0])
    weight = confusion.weight[:, np.subtract(pair, 1), group].sum(axis=0)
    weighted_imbalance, imbalance = (np.ptp(np.log(amounts / total)) for amounts in (weight, labelled))
    tolerance = get_single_test_limit(SAMPLING_ALPHA) * np.sqrt((1 / labelled - 1 / total).sum())
    is_weightless = period.unlabelled[group] > 0 and not period[STATES].weight[UNLABELLED, group]
    return is_weightless or weighted_imbalance < min(tolerance, imbalance / 2)


def _fit_outcome_odds(confusion: Array, unlabelled: Array, alpha: float) -> Array | None:
    """Return each outcome's odds of having no label, or None if such odds are rejected at the level `alpha`.

    Under sampling by outcome, the `unlabelled` counts by prediction are a non-negative combination of the rows of
    `confusion`. The Poisson likelihood is maximised by the EM algorithm of Richardson (1972) and Lucy (1974).
    """
    # Half a row in each cell allows for an outcome that is never labelled.
    smoothed, odds = confusion + 0.5, np.ones(len(confusion))
    proportions = smoothed / smoothed.sum(axis=1, keepdims=True)
    for _ in range(FIT_ITERATION_COUNT):
        odds *= proportions @ (unlabelled / (odds @ smoothed))
    fitted = odds @ smoothed
    error = np.sqrt(fitted + odds**2 @ smoothed + 1)
    tolerance = np.maximum(get_single_test_limit(alpha / len(odds)) * error, MAX_OUTCOME_MISFIT * fitted)
    return odds if (np.abs(unlabelled - fitted) <= tolerance).all() else None


def _differs_materially(formula: Formula, matrices: Array, min_change: float) -> bool:
    """Return whether `formula` differs by the relative `min_change` between the two confusion `matrices`."""
    if not isinstance(formula, Composite) or formula.is_total:
        return False
    # A negligible weight in each cell keeps a binary metric defined.
    values = compute_from_matrices(formula, matrices + 1e-9 * matrices.sum() * formula.binary)
    lower, upper = formula.bounds
    scale = fill_non_finite(np.minimum(values - lower, upper - values), np.abs(values)).max()
    return bool(abs(values[0] - values[1]) > min_change * scale)
