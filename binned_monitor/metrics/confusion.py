"""Confusion counts of each class against the rest, and the influence of one row on a function of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.accumulators import Labels
from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.specs import (
    STATES,
    AccumulatorSpec,
    Kind,
    Model,
    ParsedBatch,
    Quantity,
    Subject,
    get_predictions,
)
from binned_monitor.aggregate.totals import Totals
from binned_monitor.core.arrays import (
    Array,
    compute_kish_size,
    divide,
    fill_non_finite,
    subtract_weights,
    sum_by_index,
)
from binned_monitor.core.names import BINARY_NAMES
from binned_monitor.metrics.estimators import estimate_row_weight


@dataclass(frozen=True)
class OutcomeAndPrediction(Subject):
    saved_as = "classes"
    width = 2

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        predicted, mask = get_predictions(rows, model)
        actual = rows.actual.values
        return Quantity([actual, predicted if rows.predicts_classes else actual], mask, rows.names)


CLASS_PAIRS = AccumulatorSpec(Kind.LABELS, OutcomeAndPrediction())


class Confusion(NamedTuple):
    tp: Array
    fp: Array
    fn: Array
    tn: Array

    @property
    def n(self) -> Array:
        return self.tp + self.fp + self.fn + self.tn


class Classes:
    """The confusion counts in pairs of outcome and prediction, with an entry for each class that occurs in each bin.

    If binary, every bin has all four pairs, and an entry for the true class only.
    """

    def __init__(self, pairs: Labels, binary: bool) -> None:
        self.size, self.names, self.binary, self.rows = pairs.size, pairs.names, binary, pairs.n
        self.pairs, self._width = pairs if binary else pairs.drop_zero_weights(), max(len(pairs.names), 1)
        pair_keys = self.pairs.group_bin_index * self._width + self.pairs.codes
        self._keys = np.arange(self.size) * self._width + 1 if binary else np.unique(pair_keys)
        # The bin of each entry, and the index of its class in names.
        self.group_bin_index, self.code = np.divmod(self._keys, self._width)
        self._pair_entries = self.find_entries(self.pairs.group_bin_index, self.pairs.codes)
        self.n, self.counts = self.pairs.total_weight, self.sum_cells(self.pairs.totals.weight)

    @property
    def row_counts(self) -> Confusion:
        """The confusion counts in real rows, where counts has sums of weights."""
        return self.sum_cells(self.pairs.totals.count) if self.pairs.totals.is_weighted else self.counts

    @property
    def kish_size(self) -> Array:
        return compute_kish_size(self.n, self.pairs.total_squared_weight)

    @property
    def class_count(self) -> Array:
        return self.sum_by_bin(np.ones(len(self.code)))

    def find_entries(self, bin_index: Array, code: Array) -> Array:
        """Return the index of the entry for each bin_index and class code, or the number of entries if it has none."""
        keys = bin_index * self._width + code
        indices = np.searchsorted(self._keys, keys)
        return np.where((np.append(self._keys, -1)[indices] == keys) & (code >= 0), indices, len(self._keys))

    def sum_by_bin(self, values: Array) -> Array:
        """Return each bin's sum of values, which has an element for each entry."""
        return sum_by_index(self.group_bin_index, values, self.size)

    def sum_pairs(self, values: Array) -> Array:
        """Return each bin's sum of values, which has an element for each pair."""
        return sum_by_index(self.pairs.group_bin_index, values, self.size)

    def sum_cells(self, amounts: Array) -> Confusion:
        """Return the sum of amounts, which has an element for each pair, in the confusion cells of each entry."""
        (actual, predicted), is_correct = self._pair_entries, self.pairs.codes[0] == self.pairs.codes[1]
        tp, fp, fn = (
            sum_by_index(entries, amounts * mask, len(self._keys) + 1)[:-1]
            for entries, mask in ((actual, is_correct), (predicted, ~is_correct), (actual, ~is_correct))
        )
        return Confusion(tp, fp, fn, subtract_weights(self.sum_pairs(amounts)[self.group_bin_index], tp + fp + fn))

    def compute_influence(self, gradient: Confusion, bin_index: Array, codes: Array) -> Array:
        """Return the change in a metric with this gradient for a unit of weight in each of bin_index.

        codes has a line for the outcome of that unit, and one for its prediction.
        """
        actual, predicted = self.find_entries(bin_index, codes)
        # The unit is a true negative for every class except its outcome and its prediction.
        tp, fp, fn = (np.append(derivative - gradient.tn, 0) for derivative in gradient[:3])
        excess = np.where(actual == predicted, tp[actual], fn[actual] + fp[predicted])
        return self.sum_by_bin(gradient.tn)[bin_index] + excess


def _make_binary_pairs(states: Totals) -> Labels:
    """Return the pairs in states, which has a line for each of TN, FP, FN and TP, and a column for each bin."""
    size = states.count.shape[1]
    bin_index, state = np.divmod(np.arange(4 * size), 4)
    codes = np.array(np.divmod(state, 2))
    return Labels(size, BINARY_NAMES, bin_index, codes, Totals(*(table[:4].T.ravel() for table in states.arrays)))


def make_binary_classes(counts: Confusion) -> Classes:
    """Return the Classes of a binary task from its counts."""
    return Classes(_make_binary_pairs(Totals(np.array([counts.tn, counts.fp, counts.fn, counts.tp]))), binary=True)


def get_classes(rollup: Rollup, binary: bool) -> Classes:
    """Return the confusion counts of rollup, for a binary or a multiclass task."""
    return rollup.memoize(
        Classes, lambda: Classes(_make_binary_pairs(rollup[STATES]) if binary else rollup[CLASS_PAIRS], binary)
    )


def predict_majority_class(classes: Classes, reference: Classes) -> Classes:
    """Return the outcomes of classes, with the most common class in the first bin of reference as every prediction."""
    pairs, baseline = classes.pairs, reference.pairs
    outcomes = np.bincount(baseline.codes[0], baseline.totals.weight * (baseline.group_bin_index == 0))
    majority = baseline.names[outcomes.argmax()]
    names = list(dict.fromkeys([*pairs.names, majority]))
    codes = [pairs.codes[0], np.full(len(pairs.group_bin_index), names.index(majority))]
    constant = Labels.from_entries(pairs.group_bin_index, pairs.size, codes, names, Totals(pairs.totals.weight))
    return Classes(constant, classes.binary)


def add_pseudo_counts(classes: Classes, group: Array) -> Classes:
    """Return classes with two pseudo-rows in each bin, so that an empty confusion cell has a variance.

    This generalises Agresti and Coull (1998). group is the group of each bin.
    """
    pairs, rows = (classes.pairs, 1 / 2) if classes.binary else _spread_pseudo_rows(classes)
    (actual, predicted), bin_index, totals = pairs.codes, pairs.group_bin_index, pairs.totals
    is_weighted = classes.pairs.totals.is_weighted
    # A pseudo-row has the typical weight of its outcome's correct rows, or of its mistaken ones.
    kind = (group[bin_index] * len(pairs.names) + actual) * 2 + (actual == predicted)
    entire = classes.n[bin_index], classes.pairs.total_squared_weight[bin_index]
    weight = estimate_row_weight((totals.weight, totals.squared_weight), entire, kind) if is_weighted else 1
    totals = Totals(totals.count, totals.weight + rows * weight, totals.squared_weight + rows * weight**2)
    return Classes(pairs._replace(totals=totals), classes.binary)


def _spread_pseudo_rows(classes: Classes) -> tuple[Labels, Array]:
    """Return the pairs of classes, extended by those that get part of a pseudo-row, and the part that each gets.

    Each class gets part of a correct row, and of a row that is mistaken for the next class of its bin.
    """
    counts, pairs, bin_index = classes.counts, classes.pairs, classes.group_bin_index
    entries = np.arange(len(bin_index))
    next_entry = np.where(np.append(bin_index[1:], -1) == bin_index, entries + 1, np.searchsorted(bin_index, bin_index))
    actual, predicted = np.tile(entries, 2), np.append(entries, next_entry)
    # A class that is never an outcome, or never predicted, stays so, or it would enter averages that exclude it.
    is_possible = (counts.tp + counts.fn > 0)[actual] & (counts.tp + counts.fp > 0)[predicted]
    rows = is_possible / classes.class_count[bin_index[actual]]
    # The real rows keep their weights, and only the pseudo-rows are counted.
    real = Totals(np.zeros(len(pairs.group_bin_index)), pairs.totals.weight, pairs.totals.squared_weight)
    totals = Totals.concatenate([real, Totals(rows, 0 * rows, 0 * rows)])
    codes = list(np.hstack([pairs.codes, classes.code[np.array([actual, predicted])]]))
    pairs = Labels.from_entries(
        np.append(pairs.group_bin_index, bin_index[actual]), pairs.size, codes, pairs.names, totals
    )
    return pairs, pairs.totals.count


class Pooling(NamedTuple):
    """A metric as combine(*sums), where each of the terms of a class's counts is summed over a bin's classes."""

    terms: Callable[[Confusion], Sequence[Array]]
    combine: Callable[..., Array]

    def evaluate(self, classes: Classes) -> Array:
        """Return the metric in each bin of classes."""
        return self.combine(*map(classes.sum_by_bin, self.terms(classes.counts)))

    def compute_gradient(self, classes: Classes) -> Confusion:
        """Return the derivative with respect to each confusion cell of each entry of classes, by finite differences."""
        counts, terms = np.array(classes.counts), self.terms(classes.counts)
        step = 1e-6 * counts + 1e-9 * classes.counts.n
        sums = [classes.sum_by_bin(term)[classes.group_bin_index] for term in terms]
        value = self.combine(*sums)
        # Each of the four counts gets a row for each of the four steps.
        stepped_terms = self.terms(Confusion(*(counts[:, None] + np.eye(4)[:, :, None] * step)))
        change = self.combine(*(total + (new - old) for total, new, old in zip(sums, stepped_terms, terms))) - value
        # A step that makes an undefined class enter an average is a discontinuity, and has no derivative.
        is_continuous = np.abs(change) < 1e-3 * (1 + np.abs(value))
        return Confusion(*np.where(is_continuous, fill_non_finite(divide(change, step), 0), 0))


def make_macro_average(function: Callable[[Confusion], Array]) -> Pooling:
    """Return the mean of function over the classes for which it is finite."""

    def compute_terms(counts: Confusion) -> tuple[Array, Array]:
        values = function(counts)
        return fill_non_finite(values, 0), np.isfinite(values).astype(np.float64)

    return Pooling(compute_terms, divide)
