"""The row losses that the screen compares instead of the job's metrics.

Each row gets one of a few grades, and a GradedLoss gives each grade a weight and a value. Counts by grade are then all
that the screen needs. They are integers, so they add up exactly in any order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.specs import FN, FP, TN, TP, Model, ParsedBatch, Subject
from binned_monitor.config.job_config import SeriesSpec
from binned_monitor.core.arrays import Array, divide, fill_non_finite, sum_by_index
from binned_monitor.core.tasks import Task
from binned_monitor.metrics.losses import MeanLoss, RowLoss
from binned_monitor.subgroups.quantiles import Sketch

# Amounts are binned at these quantiles of the reference. The outer bins are unbounded, so an outlier has little effect.
BIN_PROBABILITIES = np.array([0.005, 0.025, 0.08, 0.18, 0.33, 0.5, 0.67, 0.82, 0.92, 0.975, 0.995])
# The losses of binary metrics, each as the confusion cells of its numerator and the other cells of its denominator.
MISS, FALSE_ALARM = ((FN,), (TP,)), ((FP,), (TN,))
# A predictive value also follows the outcome rate. That is taken over all rows, as a global change of the predictions
# alters which rows of a group are flagged.
FALSE_OUTCOME, TRUE_OUTCOME = ((FP, TN), (FN, TP)), ((FN, TP), (FP, TN))
CELLS_BY_METRIC: dict[str, tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]] = {
    **dict.fromkeys(("SEN", "FNR"), (MISS,)),
    **dict.fromkeys(("SP", "FPR"), (FALSE_ALARM,)),
    **dict.fromkeys(("PPV", "FDR", "NNE"), (MISS, FALSE_ALARM, FALSE_OUTCOME)),
    **dict.fromkeys(("NPV", "FOR"), (MISS, FALSE_ALARM, TRUE_OUTCOME)),
}


class GradedLoss(NamedTuple):
    """A weighted mean over rows. weight and value have an entry for each grade."""

    weight: tuple[float, ...]  # 0 for the rows that are not in the denominator
    value: tuple[float, ...]  # from 0 to 1
    is_outcome: bool = False  # whether it is the outcome itself, and not the prediction given the outcome

    def sum_moments(self, counts: Array) -> Array:
        """Return the sums of 1, w, wx, ww, wwx and wwxx over rows with weight w and value x, on the first axis.

        The first axis of counts holds the row count and, in a weighted job, the weight and the squared weight. Its
        second axis is the grade.
        """
        w, x = np.array(self.weight), np.array(self.value)
        factors = ([w > 0], [w, w * x], [w * w, w * w * x, w * w * x * x])
        parts = np.broadcast_to(counts, (len(factors), *counts.shape[1:]))
        return np.concatenate([np.tensordot(np.array(factor), part, 1) for factor, part in zip(factors, parts)])


class Grader(NamedTuple):
    """Grades a row by its cell, which is its confusion cell or whether its class is wrong, and its amount's bin."""

    task: Task
    has_amount: bool
    subject: Subject | None  # the row loss that is the amount; None if the amount is a binary task's score
    cuts: Array = np.zeros(0)
    bin_means: Array = np.zeros(1)  # of the amounts in the reference

    @property
    def grade_count(self) -> int:
        """The number of grades."""
        cell_count = 4 if self.task.is_binary else 2 if self.task.is_classification else 1
        return cell_count * (len(self.cuts) + 1)

    def extract(self, rows: ParsedBatch) -> tuple[Array, Array | None]:
        """Return the cell and the amount of each of rows."""
        cell = rows.state
        if self.task.is_multiclass:
            cell = (rows.actual.values != rows.predicted.values).view(np.uint8)
        if self.subject is not None:
            return cell, self.subject.extract(rows, Model.MONITORED).data
        return cell, rows.ranks[0] if self.has_amount else None

    def fit(self, sketch: Sketch) -> Grader:
        """Return the grader with bins at the quantiles of sketch, which holds the reference's amounts."""
        if not len(sketch.values):
            return self
        amounts, cuts = sketch.values, np.unique(sketch.find_quantiles(BIN_PROBABILITIES)[1])
        margin = np.abs(cuts).max() / 2 or 1.0
        bins, clipped = np.searchsorted(cuts, amounts), amounts.clip(cuts[0] - margin, cuts[-1] + margin)
        totals, counts = (sum_by_index(bins, terms * sketch.counts, len(cuts) + 1) for terms in (clipped, 1))
        return self._replace(cuts=cuts, bin_means=fill_non_finite(divide(totals, counts), cuts[-1] + margin))

    def assign_grades(self, cell: Array, amount: Array | None) -> Array:
        """Return the grade of each row from its cell and amount."""
        grades = cell.astype(np.uint8) * np.uint8(len(self.cuts) + 1)
        for cut in self.cuts:
            grades += (amount > cut).view(np.uint8)
        return grades

    def list_losses(self, series_list: Sequence[SeriesSpec], reference_weights: Array) -> dict[GradedLoss, list[str]]:
        """Return each loss that rises if one of series_list degrades, with the names of those series.

        reference_weights has each grade's weight.
        """
        losses: dict[GradedLoss, list[str]] = {}
        for series in series_list:
            for loss in self._list_series_losses(series, reference_weights):
                losses.setdefault(loss, []).append(series.name)
        return losses

    def _list_series_losses(self, series: SeriesSpec, reference_weights: Array) -> list[GradedLoss]:
        assert series.metric
        cell, amount_bin = np.divmod(np.arange(self.grade_count), len(self.cuts) + 1)
        ones = np.ones(self.grade_count)
        if self.task.is_classification and not series.metric.needs_probability:
            if not self.task.is_binary:
                return [_make_loss(ones, cell)]
            pairs = CELLS_BY_METRIC.get(series.metric.code, (MISS, FALSE_ALARM))
            return [
                _make_loss(np.isin(cell, errors + others), np.isin(cell, errors), is_outcome=len(errors) > 1)
                for errors, others in pairs
            ]
        if not self.task.is_binary:
            amount = self.bin_means[amount_bin]
            sides = [np.abs(amount)] if series.metric.target is None else [amount - amount.min(), amount.max() - amount]
            return [_make_loss(ones, side) for side in sides]

        is_positive = np.isin(cell, (FN, TP))
        classes = (~is_positive, is_positive)
        class_weights = [sum_by_index(amount_bin, reference_weights * mask, len(self.cuts) + 1) for mask in classes]
        # Placement values (DeLong and others, 1988): the proportion of the other class that a row is misranked against.
        ranks = [
            fill_non_finite(divide(np.cumsum(weights) - weights / 2, weights.sum()), 0) for weights in class_weights
        ]
        placement = np.where(is_positive, 1 - ranks[0][amount_bin], ranks[1][amount_bin])
        if series.metric.ranks:
            # Both classes weigh the same, so that a shift of all scores cancels.
            return [_make_loss(np.where(is_positive, *(weights.sum() for weights in class_weights)), placement)]
        outcomes = [_make_loss(ones, mask, is_outcome=True) for mask in classes]
        return [*(_make_loss(mask, placement) for mask in classes), *outcomes]


def choose_grader(series_list: Sequence[SeriesSpec], task: Task) -> Grader:
    """Return the unfitted grader that serves every series of series_list in task."""
    if task.is_classification:
        has_amount = any(series.metric and series.metric.needs_probability for series in series_list)
        return Grader(task, has_amount, RowLoss("squared", "all") if has_amount and not task.is_binary else None)
    formulas = [series.formula for series in series_list if isinstance(series.formula, MeanLoss)]
    if task.is_regression and not (formulas and all(formula.loss in ("relative", "symmetric") for formula in formulas)):
        return Grader(task, True, RowLoss("error", "all"))
    return Grader(task, True, RowLoss(formulas[0].loss if formulas else "squared", "all"))


def _make_loss(weight: Array, value: Array, is_outcome: bool = False) -> GradedLoss:
    """Return the GradedLoss with weight and value each scaled to a maximum of 1."""
    weights, values = (tuple((field / (field.max() or 1)).tolist()) for field in (weight * 1.0, value * 1.0))
    return GradedLoss(weights, values, is_outcome)
