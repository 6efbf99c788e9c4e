"""Counts the rows that have labels by predicted class, and finds the bins that depart from the reference's rates."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.accumulators import Counts, Labels
from binned_monitor.aggregate.aggregate import Aggregate, Rollup, pool_groups
from binned_monitor.aggregate.specs import FN, FP, STATES, TN, TP, UNLABELLED, UNRECOGNISED
from binned_monitor.aggregate.totals import Totals
from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.arrays import Array, divide, sum_by_index
from binned_monitor.core.names import BINARY_NAMES
from binned_monitor.evaluate.bins import MAX_VALUE_COUNT, Bins
from binned_monitor.metrics.confusion import CLASS_PAIRS, get_classes
from binned_monitor.reference.reference import Reference
from binned_monitor.reference.specs import UNLABELLED_CLASSES, UNLABELLED_PREDICTIONS, get_label_specs
from binned_monitor.stats.observations import estimate_proportion, observe_proportions
from binned_monitor.stats.residuals import (
    OUTLIER_Z,
    get_single_test_limit,
    score_windows,
    standardize_residuals,
    sum_windows,
)

# The less frequent predicted classes form one stratum.
MAX_CLASS_COUNT = 20
# The relative change in a labelled proportion that makes a bin pending, and that makes it relabelled.
MIN_SHORTFALL, MIN_SURPLUS = 0.02, 0.05
# The probability that one window of all rows, or of any one segment, is significant by sampling error.
WINDOW_ALPHA = 1e-3
WINDOW_LENGTHS = 2 ** np.arange(8)
# A bin beside a pending one is pending too if it falls short by this z-score.
CONTINUATION_Z = 1.5
MIN_BASELINE_BINS = 8
# So many separate runs of low bins in the baseline are ordinary variation. Fewer are outages.
MIN_RECURRING_RUNS = 3
# A smaller shortfall counts if the minority outcome has a deficit of this z-score, and it is this part of that deficit.
MINORITY_Z, MINORITY_PROPORTION = 2.0, 1 / 3
# Stratum 0 is not tested if two predicted classes of at least so many rows have labelled proportions in this ratio.
MIN_CLASS_ROWS, UNEVEN_RATIO = 30, 0.9


class LabelCounts(NamedTuple):
    """Rows with a label, and rows with a prediction. Both have the shape (stratum, group, bin)."""

    labelled: Array
    total: Array


class Strata(NamedTuple):
    """Stratum 0 is all rows. Then come the predicted `classes`, and in a multiclass task one for all other classes."""

    classes: list[str]  # empty if the predictions of unlabelled rows are unknown
    is_binary: bool
    is_tested: Array = np.ones(1, bool)  # (stratum, group, 1): whether the labelled proportion is monitored

    def describe(self, stratum: int) -> str:
        """Return a noun phrase for the rows in `stratum`."""
        names = self.classes if self.is_binary else [*map(repr, self.classes), "as a rarer class"]
        return f"rows predicted {names[stratum - 1]}" if stratum else "rows"

    def count_labels(self, rollup: Rollup) -> LabelCounts:
        """Return the counts of `rollup`, whose entries are ordered by group and then by bin."""
        if self.classes:
            predictions = (labels._replace(codes=labels.codes[-1:]) for labels in get_labels(rollup, self.is_binary))
            by_class = (self.sum_by_class(labels).count for labels in predictions)
            labelled, unlabelled = (np.vstack([counts.sum(axis=0), counts]) for counts in by_class)
        else:
            labelled, unlabelled = rollup.used[None], rollup.unlabelled[None]
        shape = (len(labelled), len(rollup.aggregate.groups), -1)
        return LabelCounts(labelled.reshape(shape), (labelled + unlabelled).reshape(shape))

    def sum_by_class(self, labels: Labels) -> Totals:
        """Sum `labels` into an axis of these classes for each position in its tuples, and a last one of entries."""
        class_count = len(self.classes) + (not self.is_binary)
        shape = (class_count,) * len(labels.codes) + (labels.size,)
        keys = np.ravel_multi_index([*labels.translate_codes(self.classes), labels.group_bin_index], shape, "wrap")
        return labels.totals.apply(lambda amounts: sum_by_index(keys, amounts, math.prod(shape)).reshape(shape))


def get_labels(rollup: Rollup, is_binary: bool) -> tuple[Labels, Labels]:
    """Return the pairs of outcome and prediction in `rollup`, and the predictions of its unlabelled rows."""
    if not is_binary:
        return rollup[CLASS_PAIRS], rollup[UNLABELLED_CLASSES]
    entry, prediction = np.divmod(np.arange(2 * rollup.size), 2)
    totals = rollup[UNLABELLED_PREDICTIONS].apply(lambda table: table.T.ravel())
    return get_classes(rollup, True).pairs, Labels(rollup.size, BINARY_NAMES, entry, prediction[None], totals)


def build_strata(monitoring: Bins, reference: Bins | None, config: JobConfig) -> Strata | None:
    """Return the strata of the job `config`, or None if all rows of `monitoring` and `reference` have labels."""
    aggregates, specs = [bins.rollup.aggregate for bins in (monitoring, reference) if bins], get_label_specs(config)
    # If the job predicts classes, an unrecognised label counts as absent.
    states = [UNLABELLED, UNRECOGNISED] if specs else [UNLABELLED]
    if not monitoring.calendar.size or not any(each.accumulators[STATES].table[states].any() for each in aggregates):
        return None
    if not specs or not all(aggregate.has_accumulator(spec) for aggregate in aggregates for spec in specs):
        return Strata([], config.task.is_binary)
    if config.task.is_binary:
        return Strata(list(BINARY_NAMES), is_binary=True)
    overall = pool_groups(aggregates[0], 1)
    row_counts: Counter[str] = Counter()
    for labels in (overall[CLASS_PAIRS], overall[UNLABELLED_CLASSES]):
        row_counts.update(
            dict(zip(labels.names, sum_by_index(labels.codes[-1], labels.totals.count, len(labels.names))))
        )
    classes = sorted(+row_counts, key=lambda name: (-row_counts[name], name))
    return Strata(classes[: np.clip(MAX_VALUE_COUNT // monitoring.rollup.size, 2, MAX_CLASS_COUNT)], is_binary=False)


def impute_unlabelled_predictions(reference: Reference, monitored: Aggregate) -> Reference:
    """Return `reference` with the predictions of its unlabelled rows, which a binary job's file of version 1 lacks.

    They are imputed from each predicted class's odds of having no label in `monitored`.
    """
    spec, parts = UNLABELLED_PREDICTIONS, reference.aggregate.accumulators
    if spec in parts or spec not in monitored.accumulators:
        return reference
    overall, states = pool_groups(monitored, 1), parts[STATES].table
    labelled, overall_labelled = (table[[TN, FP]] + table[[FN, TP]] + 0.5 for table in (states, overall[STATES].table))
    expected = labelled * (overall[spec].table / overall_labelled + 1e-9)
    parts = {**parts, spec: Counts(states[UNLABELLED] * expected / expected.sum(axis=0))}
    return reference._replace(aggregate=reference.aggregate._replace(accumulators=parts))


def mark_label_changes(monitoring: Bins, reference: Bins | None, strata: Strata) -> tuple[Bins, Bins | None, Strata]:
    """Mark the bins in which the labelled proportion of a stratum differs from its baseline.

    Windows of 1, 2, 4, ... bins are tested in turn, each on the bins that no shorter window has marked. A large
    difference therefore marks exactly its bins, and a small one is found when it lasts.

    Args:
        monitoring: the monitored rows.
        reference: the reference's rows. If None, the first bins of `monitoring` are the baseline.
        strata: the sets of rows that are tested.

    Returns:
        `monitoring`, `reference` and `strata`, with their masks set.
    """
    tables, boundary = ([reference, monitoring], reference.calendar.size) if reference else ([monitoring], 0)
    is_usable = np.concatenate([~bins.is_outlier & ~bins.is_delayed for bins in tables])
    labelled, total = np.concatenate([strata.count_labels(bins.rollup) for bins in tables], axis=-1) * is_usable
    is_baseline = _select_baseline(labelled[0, 0], total[0, 0], boundary)

    # If the classes are labelled unevenly, the labelled proportion of all rows moves with the model's predictions.
    class_labelled, class_total = (counts[1:, :, is_baseline].sum(axis=-1) for counts in (labelled, total))
    proportions = np.where(class_total >= MIN_CLASS_ROWS, divide(class_labelled, class_total), np.nan)
    is_tested = np.ones((*total.shape[:2], 1), bool)
    is_tested[0, :, 0] = np.fmin.reduce(proportions, initial=1) >= UNEVEN_RATIO * np.fmax.reduce(proportions, initial=0)

    states = np.concatenate([bins.rollup[STATES].table.reshape(-1, *bins.is_pending.shape) for bins in tables], axis=-1)
    outcomes = (states[TN] + states[FP], states[FN] + states[TP])
    minority = min(outcomes, key=lambda counts: counts[0, is_baseline].sum()) * is_usable * strata.is_binary
    change = _find_changes(LabelCounts(labelled * is_tested, total * is_tested), minority, is_baseline, boundary)

    is_pending = (change < 0) | np.hstack([bins.is_pending for bins in tables])
    monitoring = monitoring._replace(is_pending=is_pending[:, boundary:], is_relabelled=change[:, boundary:] > 0)
    reference = reference and reference._replace(is_pending=is_pending[:, :boundary])
    return monitoring, reference, strata._replace(is_tested=is_tested)


def compute_group_limits(alpha: float, group_count: int) -> Array:
    """Return a critical z-score for each of `group_count` groups: at `alpha` for all rows, and for any one segment."""
    overall, segment = (get_single_test_limit(alpha / count) for count in (1, max(group_count - 1, 1)))
    return np.where(np.arange(group_count) == 0, overall, segment)


def _select_baseline(labelled: Array, total: Array, reference_count: int) -> Array:
    """Return a mask of the better labelled half of the first `reference_count` bins, or of the first half of all if 0.

    Only a half is used because the reference may itself end in pending bins, or begin before labels were collected.
    """
    candidates = np.flatnonzero(labelled[: reference_count or None])
    size = max((len(candidates) + 1) // 2, MIN_BASELINE_BINS)
    halves = [candidates[:size], candidates[-size:]] if reference_count else [candidates[:size]]
    best = max(halves, key=lambda half: labelled[half].sum() / max(total[half].sum(), 1))
    return np.isin(np.arange(len(total)), best)


def _find_changes(counts: LabelCounts, minority: Array, is_baseline: Array, boundary: int) -> Array:
    """Return, for each group and bin, -1 if it lies in a window with clearly fewer labels, 1 for more, or else 0.

    Args:
        counts: the labelled rows and all rows.
        minority: the (group, bin) counts of the rarer outcome of a binary task, or zeros.
        is_baseline: a mask of the bins that set the expected proportions.
        boundary: the index of the first monitored bin. No window crosses it.
    """
    stratum_count, group_count, bin_count = shape = counts.total.shape
    row_counts = counts.total.sum(axis=0)
    expected_rare = estimate_proportion(minority, row_counts, is_baseline) * row_counts * minority.any()
    labelled, total = np.reshape(counts, (2, -1, bin_count))
    is_baseline = _remove_outages(labelled, total, is_baseline)
    observations = observe_proportions(labelled, total, is_baseline)
    residuals = standardize_residuals(observations, is_baseline)
    in_sample = residuals._replace(level_variance=-residuals.level_variance)
    level = np.where(is_baseline.any(axis=1, keepdims=True), estimate_proportion(labelled, total, is_baseline), 1)
    expected = (level * total).reshape(shape)
    limit = compute_group_limits(WINDOW_ALPHA / stratum_count, group_count)[:, None]

    indices, dispersion, change = np.arange(bin_count), np.ones(1), np.zeros((group_count, bin_count))
    for length in WINDOW_LENGTHS[: bin_count.bit_length() + 1]:
        starts, is_unmarked = np.maximum(indices + 1 - length, np.where(indices < boundary, 0, boundary)), change == 0
        # Autocorrelation makes the baseline's windows vary more than its single bins imply.
        squares = score_windows(in_sample, observations.skew, is_baseline, starts) ** 2 * is_baseline
        dispersion = np.fmax(dispersion, divide(squares.sum(axis=1), is_baseline.sum(axis=1)))
        z_score = score_windows(residuals, observations.skew, np.tile(is_unmarked, (stratum_count, 1)), starts)
        z_score = (z_score / np.sqrt(dispersion[:, None])).reshape(shape)
        if (np.abs(z_score) <= limit).all():
            continue
        expected_sum, shortfall = sum_windows(np.array([expected, expected - counts.labelled]) * is_unmarked, starts)
        # If 1% of outcomes are true, a bin can lack most of them and still have 99% of its labels.
        rare_sum, deficit = sum_windows(np.array([expected_rare, expected_rare - minority]) * is_unmarked, starts)
        hides_minority = (deficit > MINORITY_Z * np.sqrt(rare_sum)) & (shortfall >= MINORITY_PROPORTION * deficit)
        is_shortfall = (z_score < -limit) & ((shortfall >= MIN_SHORTFALL * expected_sum) | hides_minority)
        is_surplus = (z_score > limit) & (-shortfall >= MIN_SURPLUS * expected_sum)
        for sign, is_significant in ((-1, is_shortfall), (1, is_surplus)):
            # A bin is covered if a significant window that ends with it or later starts with it or earlier.
            window_starts = np.where(is_significant.any(axis=0), starts, bin_count)
            change[(np.minimum.accumulate(window_starts[:, ::-1], axis=1)[:, ::-1] <= indices) & (change == 0)] = sign

    # Late labels taper off, so a pending run extends over the adjacent bins that show any shortfall.
    bin_z_score = score_windows(residuals, observations.skew, total > 0, indices).reshape(shape)
    is_short = (change < 0) | ((bin_z_score < -CONTINUATION_Z).any(axis=0) & (change == 0))
    run = np.cumsum(~is_short | (indices == 0) | (indices == boundary)).reshape(change.shape)
    change[is_short & np.isin(run, run[change < 0])] = -1
    # A segment may be too small to show what all rows show.
    agrees = change[:1] * (counts.labelled - expected).sum(axis=0) > 0
    return np.where(agrees & (change == 0), change[:1], change)


def _remove_outages(labelled: Array, total: Array, is_baseline: Array) -> Array:
    """Return `is_baseline` for each line of `labelled` and `total`, without empty bins and rare runs of low bins."""
    residuals = standardize_residuals(observe_proportions(labelled, total, is_baseline), is_baseline)
    is_low = is_baseline & (residuals.z_score < -OUTLIER_Z)
    run_count = (np.diff(is_low.astype(int), prepend=0) > 0).sum(axis=1, keepdims=True)
    return is_baseline & (total > 0) & ~(is_low & (run_count < MIN_RECURRING_RUNS))
