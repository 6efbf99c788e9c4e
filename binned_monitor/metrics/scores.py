"""What the metrics of probabilities and scores share: the scores by outcome, their sort, and a row's influence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from binned_monitor.aggregate.aggregate import Rollup
from binned_monitor.aggregate.ordered import Ordered
from binned_monitor.aggregate.specs import (
    AccumulatorSpec,
    Kind,
    Model,
    ParsedBatch,
    Quantity,
    Subject,
    get_predictions,
    select_finite,
)
from binned_monitor.aggregate.values import VALUE_CHUNK_SIZE, Values, apply_to_sorted
from binned_monitor.core.arrays import Array, sort_with_order
from binned_monitor.core.threads import map_in_threads
from binned_monitor.metrics.formula import Formula, Influence


@dataclass(frozen=True)
class RankedScore(Subject):
    """The probabilities or scores of one class, in the rows whose outcome is, or is not, that class."""

    class_name: str  # '' in a binary task
    outcome: str  # "true" or "false"
    saved_as = "probability"

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        scores = rows.challenger_ranks if model is Model.CHALLENGER else rows.ranks
        if scores is None:
            return Quantity(np.zeros(rows.size), np.zeros(rows.size, bool))
        class_index = rows.names.index(self.class_name) if self.class_name else 0
        mask = (rows.actual.values == (class_index if self.class_name else 1)) == (self.outcome == "true")
        _, used = get_predictions(rows, model)
        return select_finite(scores[class_index], mask if used is None else mask & used)


def make_score_specs(class_name: str = "", kind: Kind = Kind.VALUES) -> tuple[AccumulatorSpec, AccumulatorSpec]:
    """Return the specs of this kind for the scores of the positives of class_name, and of its negatives."""
    positives, negatives = (AccumulatorSpec(kind, RankedScore(class_name, outcome)) for outcome in ("true", "false"))
    return positives, negatives


def get_scores(rollup: Rollup, class_name: str = "") -> tuple[Values, Values]:
    """Return the scores in rollup of the positives of class_name, and of its negatives."""
    positives, negatives = make_score_specs(class_name)
    return rollup[positives], rollup[negatives]


def get_sorted_scores(overall: Rollup) -> tuple[Ordered, Ordered]:
    """Return the sorted scores of the positives and of the negatives in overall, for a binary task."""

    def sort() -> tuple[Ordered, ...]:
        sides = get_scores(overall)
        is_large = min(side.entries[0] for side in sides) > VALUE_CHUNK_SIZE / 2
        return tuple(map_in_threads(Values.to_ordered, sides) if is_large else map(Values.to_ordered, sides))

    return overall.memoize("ordered scores", sort)


class SortedScoreFormula(Formula):
    """A formula of the sorted scores of each of classes, in the rows with that outcome and in the others."""

    def __init__(self, classes: list[str]) -> None:
        self.classes, self.specs = classes, tuple(spec for name in classes for spec in make_score_specs(name))

    def _get_statistic(self, statistic: Any, rollup: Rollup) -> Any:
        """Return statistic, a NamedTuple with compute(positives, negatives), by class and then by bin of rollup."""

        def compute() -> Any:
            if rollup.size == 1 and len(self.classes) == 1:
                # The tables of thresholds and calibration reuse this sort.
                by_class = [statistic.compute(*get_sorted_scores(rollup))]
            else:
                by_class = [apply_to_sorted(statistic.compute, *get_scores(rollup, name)) for name in self.classes]
            return statistic(*map(np.array, zip(*by_class)))

        return rollup.memoize(statistic, compute)

    def compute_influences(self, positives: Ordered, negatives: Ordered) -> Sequence[Array]:
        """Return the influence of each distinct score of positives and of negatives, which have one bin."""
        raise NotImplementedError

    def make_influence(self, overall: Rollup) -> Influence:
        sides = get_sorted_scores(overall)
        tables = list(zip(self.specs, (side.values for side in sides), self.compute_influences(*sides)))

        def look_up_influence(rows: ParsedBatch, model: Model) -> Array:
            result = np.zeros(rows.size)
            for spec, distinct_scores, influences in (table for table in tables if len(table[1])):
                scores, mask, _ = spec.subject.extract(rows, model)
                assert mask is not None
                indices = np.flatnonzero(mask)
                # Ascending scores are found several times faster.
                ascending, order = sort_with_order(scores.take(indices))
                result[indices.take(order)] = np.interp(ascending, distinct_scores, influences)
            return result

        return look_up_influence
