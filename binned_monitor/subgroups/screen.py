"""Screens all rules on counts, and tests the best against the null model of a global change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations_with_replacement
from math import prod
from typing import Dict, NamedTuple, Tuple

import numpy as np

from binned_monitor.config.job_config import SeriesSpec
from binned_monitor.core.arrays import Array, divide
from binned_monitor.metrics.estimators import get_normal_upper_quantile
from binned_monitor.stats.contrast import (
    GROUP,
    REST,
    STRATUM_COUNT,
    assign_strata,
    compute_contrast_z,
    compute_excess_z,
    estimate_level_dispersion,
    estimate_loss,
    estimate_step_dispersion,
    estimate_strata,
    fit_difficulty_effects,
)
from binned_monitor.subgroups.losses import GradedLoss
from binned_monitor.subgroups.rows import GRADE, STEP, WEIGHT, RowStore, SearchRows
from binned_monitor.subgroups.rules import Condition, Rule

# For one column or a pair of them: the counts of the rows by grade, by period and by their levels.
LevelCounts = Dict[Tuple[str, ...], Array]
# The columns that the screen derives.
PERIOD, TIME_SLICE, SIDE, STRATUM = "\0period", "\0slice", "\0side", "\0stratum"
MAX_SUBGROUP_COUNT, MAX_REJECTION_COUNT = 5, 6
# These bound the time and the memory of counting pairs of columns.
MAX_PAIR_COUNT, MAX_PAIR_LEVEL_COUNT = 45, 20_000
ONSET_COUNT = 10
# A second condition must raise the squared statistic by more than this factor.
SECOND_CONDITION_FACTOR = 1.15
# A subgroup is new if the reference has too few of its rows, and its proportion has grown by this factor.
NEW_GROWTH_FACTOR = 20
# A column tracks time if knowing which of TIME_SLICE_COUNT slices a row is in removes this proportion of the errors in
# guessing its level. Slices need MIN_SLICE_ROW_COUNT rows on average.
MAX_TIME_ASSOCIATION, TIME_SLICE_COUNT, MIN_SLICE_ROW_COUNT = 0.8, 64, 5
# A side of a rule needs so many rows, whatever MIN_SEGMENT_ROWS is.
MIN_ROW_COUNT = 10


class Candidate(NamedTuple):
    """A rule whose loss has risen more than that of the other rows."""

    rule: Rule
    loss: GradedLoss
    onset: int  # the period from which the contrast is largest
    is_new: bool  # whether the reference lacks its rows
    z_score: float  # as if the rows were independent
    z_limit: float  # Bonferroni's bound for the rules with as many conditions
    merit: float  # which ranks the candidates
    series_names: Sequence[str] = ()  # of the metrics that loss stands for


class Tabulator(NamedTuple):
    """Cross-tabulates the rows that no removed rule holds. It is sent to Spark's executors."""

    level_counts: Mapping[str, int]  # of every column
    levels_by_step: Mapping[str, Array]  # of the columns that follow from the step
    removed: list[Rule]

    def count_rows(self, tables: Sequence[Sequence[str]], rows: SearchRows) -> list[Array]:
        """Return the counts of rows by the columns of each of tables.

        A first axis holds the row count and, if there are weights, the sums of weights and of their squares.
        """
        if self.removed:
            index = np.flatnonzero(~np.any([rule.match(rows) for rule in self.removed], axis=0))
            rows = {name: column.take(index) for name, column in rows.items()}
        rows = {**rows, **{name: levels.take(rows[STEP]) for name, levels in self.levels_by_step.items()}}
        terms = [None, rows[WEIGHT], rows[WEIGHT] ** 2] if WEIGHT in rows else [None]
        counts = []
        for columns in tables:
            shape = [self.level_counts[column] for column in columns]
            # The narrowest integer type that can number the cells is the fastest.
            key = np.zeros(len(rows[STEP]), np.min_scalar_type(prod(shape)))
            for column, level_count in zip(columns, shape):
                key *= level_count
                key += rows[column].astype(key.dtype, copy=False)
            counts.append(np.array([np.bincount(key, term, prod(shape)).reshape(shape) for term in terms], float))
        return counts

    def count_sides(self, rule: Rule, effects: Mapping[str, Array], rows: SearchRows) -> list[Array]:
        """Return the counts of rows on each side of rule, by step and by the strata of difficulty that effects give."""
        strata = assign_strata(effects, rows, is_monitored=self.levels_by_step[PERIOD].take(rows[STEP]) > 0)
        tables = (GRADE, STEP, SIDE), (GRADE, PERIOD, SIDE, STRATUM)
        return self.count_rows(tables, {**rows, SIDE: ~rule.match(rows), STRATUM: strata})


class Screen:
    """Finds subgroups one at a time, each among the rows that no earlier one holds.

    Time is counted in steps, which are the searched bins. Period 0 is the reference, and each later period begins at
    a step that is tried as the onset. Onsets lie closer together towards the end.
    """

    def __init__(self, store: RowStore, min_segment_rows: int, controls: set[str]) -> None:
        """Select the conditions on the features of store that have min_segment_rows rows on each side.

        Rules on the columns in controls describe a global change, and so end the search if they rank first.
        """
        self.store, self.min_row_count, self.controls = store, max(min_segment_rows, MIN_ROW_COUNT), controls
        step_count, steps = store.steps.stop, np.arange(store.steps.stop)
        onsets = np.unique(step_count - np.geomspace(len(store.steps), 1, ONSET_COUNT).round())
        slice_count = min(TIME_SLICE_COUNT, step_count)
        levels_by_step = {
            PERIOD: np.searchsorted(onsets, steps, side="right").astype(np.uint8),
            TIME_SLICE: (steps * slice_count // step_count).astype(np.uint8),
        }
        self.level_counts = {column: feature.level_count for column, feature in store.features.items()}
        self.level_counts.update({GRADE: store.grader.grade_count, STEP: step_count, PERIOD: len(onsets) + 1})
        self.level_counts.update({TIME_SLICE: slice_count, SIDE: 2, STRATUM: STRATUM_COUNT})
        self.tabulator = Tabulator(self.level_counts, levels_by_step, removed=[])

        tables = [(GRADE, PERIOD), *((TIME_SLICE, column) for column in store.features)]
        by_grade, *by_slice = store.fold(partial(self.tabulator.count_rows, tables))
        self.reference_weights = by_grade[:2][-1, :, 0]
        self.time_columns: list[str] = []
        self.conditions: dict[str, list[Condition]] = {}
        for (column, feature), (row_counts, *_) in zip(store.features.items(), by_slice):
            if _tracks_time(row_counts):
                self.time_columns.append(column)
            elif conditions := _select_conditions(feature.conditions, row_counts.sum(axis=0), self.min_row_count):
                self.conditions[column] = conditions

    def find_candidates(self, series_list: Sequence[SeriesSpec], alpha: float) -> list[Candidate]:
        """Return the subgroups in which a loss of series_list rose. alpha bounds the probability of a false one."""
        losses = self.store.grader.list_losses(series_list, self.reference_weights)
        accepted: list[Candidate] = []

        def find_best_rules(counts: LevelCounts) -> list[Candidate]:
            return [
                self._find_best_rule(*item, loss, alpha / len(losses)) for loss in losses for item in counts.items()
            ]

        while self.conditions.keys() - self.controls and len(accepted) < MAX_SUBGROUP_COUNT:
            counts = self._count_levels([(column,) for column in self.conditions])
            candidates = find_best_rules(counts)
            candidates += find_best_rules(self._count_levels(self._choose_pairs(candidates)))
            best = self._choose_candidate([one for one in candidates if one.z_score > one.z_limit], counts)
            if best is None:
                break
            accepted.append(best._replace(series_names=losses[best.loss]))
            self.tabulator.removed.append(best.rule)
        return accepted

    def _count_levels(self, keys: Sequence[tuple[str, ...]]) -> LevelCounts:
        """Return the counts of the remaining rows for the columns of each of keys."""
        tables = [(GRADE, PERIOD, *columns) for columns in keys]
        return dict(zip(keys, self.store.fold(partial(self.tabulator.count_rows, tables))))

    def _choose_pairs(self, singles: Sequence[Candidate]) -> list[tuple[str, ...]]:
        """Return the pairs of columns with the largest contrasts in singles. A column with itself gives its ranges."""
        strength = dict.fromkeys(self.conditions, 0.0)
        for candidate in singles:
            (column,) = candidate.rule.columns
            strength[column] = max(strength[column], round(max(candidate.z_score, 0) ** 2, 6))
        pairs: list[tuple[str, ...]] = []
        capacity, features = MAX_PAIR_LEVEL_COUNT, self.store.features
        for pair in sorted(combinations_with_replacement(strength, 2), key=lambda p: -strength[p[0]] - strength[p[1]]):
            level_count = prod(self.level_counts[column] for column in pair)
            is_useful = features[pair[0]].is_ordered if pair[0] == pair[1] else self.controls.isdisjoint(pair)
            if is_useful and level_count <= capacity / 2:
                pairs.append(pair)
                capacity -= level_count
        return pairs[:MAX_PAIR_COUNT]

    def _find_best_rule(self, columns: tuple[str, ...], counts: Array, loss: GradedLoss, alpha: float) -> Candidate:
        """Return the rule with a condition on each of columns whose loss rose most in counts, at the level alpha."""
        # Rules of one and of two conditions each get half of alpha.
        rule_count = sum(map(len, self.conditions.values())) ** len(columns) / len(columns)
        z_limit = get_normal_upper_quantile(alpha / 2 / rule_count / (self.level_counts[PERIOD] - 1))
        inside = loss.sum_moments(counts)
        # Each period after the reference is pooled with all later ones.
        inside[:, :0:-1] = np.cumsum(inside[:, :0:-1], axis=1)
        total = inside.sum(axis=tuple(range(2, inside.ndim)), keepdims=True)
        for column in columns:
            membership = np.array([condition.level_mask for condition in self.conditions[column]], float)
            inside = np.tensordot(inside, membership, (2, 1))
        z_score, gain, is_new = _contrast_rules(inside, total, len(columns) == 1, self.min_row_count)
        merit = gain / SECOND_CONDITION_FACTOR ** (len(columns) - 1) - z_limit**2
        rank = np.where(z_score > z_limit, merit, -np.inf) if z_score.max() > z_limit else z_score
        # Rounding keeps the order of a sum from breaking a tie.
        best = np.unravel_index(rank.round(6).argmax(), rank.shape)
        rule = Rule([self.conditions[column][index] for column, index in zip(columns, best[1:])])
        return Candidate(rule, loss, int(best[0]) + 1, is_new[best], z_score[best], z_limit, merit[best])

    def _choose_candidate(self, candidates: list[Candidate], counts: LevelCounts) -> Candidate | None:
        """Return the best of candidates that passes its test. counts are those of the single columns.

        A rejection also rules out the other rules on its columns, except the same rule under another loss.
        """
        rejected: list[Rule] = []
        for candidate in sorted(candidates, key=lambda candidate: -round(candidate.merit, 6)):
            rule = candidate.rule
            if any(other.columns & rule.columns and other.text != rule.text for other in rejected):
                continue
            if rule.columns & self.controls or len(rejected) == MAX_REJECTION_COUNT:
                break
            if self._test_candidate(candidate, counts):
                return candidate
            rejected.append(rule)
        return None

    def _test_candidate(self, candidate: Candidate, counts: LevelCounts) -> bool:
        """Return whether neither overdispersion nor a global change explains candidate."""

        def pool_periods(table: Array) -> Array:
            moments = candidate.loss.sum_moments(table)
            return np.array([moments[:, 0], moments[:, candidate.onset :].sum(axis=1)])

        by_level = {column: pool_periods(table) for (column,), table in counts.items() if column not in self.controls}
        count_sides = partial(self.tabulator.count_sides, candidate.rule, fit_difficulty_effects(by_level))
        by_step, by_stratum = self.store.fold(count_sides)
        dispersion = max(
            estimate_step_dispersion(candidate.loss.sum_moments(by_step)),
            estimate_level_dispersion(list(by_level.values()), self.min_row_count),
        )
        # The counts are scaled, and not the result, because copies of a few rows also understate the variance.
        before, after = estimate_strata(*pool_periods(by_stratum) / dispersion)
        z_score = min(candidate.z_score / dispersion**0.5, compute_excess_z(before, after, candidate.loss.is_outcome))
        return bool(z_score > candidate.z_limit)


def _tracks_time(row_counts: Array) -> bool:
    """Return whether Goodman and Kruskal's (1954) lambda is large for row_counts, by time slice and level."""
    errors_alone = row_counts.sum() - row_counts.sum(axis=0).max()
    errors_with_time = row_counts.sum() - row_counts.max(axis=1).sum()
    has_enough_rows = row_counts.sum() >= MIN_SLICE_ROW_COUNT * len(row_counts)
    return bool(has_enough_rows and errors_with_time < (1 - MAX_TIME_ASSOCIATION) * errors_alone)


def _select_conditions(conditions: Sequence[Condition], row_counts: Array, min_row_count: int) -> list[Condition]:
    """Return the distinct conditions with min_row_count rows on each side, given row_counts by level."""
    distinct: dict[bytes, Condition] = {}
    for condition in conditions:
        mask = condition.level_mask
        if min(row_counts[mask].sum(), row_counts[~mask].sum()) >= min_row_count:
            distinct.setdefault(mask[row_counts > 0].tobytes(), condition)
    return list(distinct.values())


def _contrast_rules(inside: Array, total: Array, can_be_new: bool, min_row_count: int) -> tuple[Array, Array, Array]:
    """Return the contrast of each onset and rule, its gain, and whether the rule's rows are new since the reference.

    The gain is the squared contrast of untransformed means under one variance, as in a regression tree. It ranks the
    significant rules, because the contrast itself favours a subgroup's easiest rows.

    Args:
        inside: the moments of each rule's rows, in the reference and then from each onset on.
        total: the same for all rows.
        can_be_new: whether rules that the reference lacks are compared with all its rows.
        min_row_count: a rule with fewer rows on either side, before or after, has the contrast 0.
    """
    sides = np.stack([inside, total - inside], axis=1)
    reference_count, row_count = sides[0, :, :1].copy(), sides[0, :, 1:]
    expected_count = row_count[GROUP] * divide(total[0, :1], total[0, 1:])
    is_scarce = reference_count[GROUP] < min_row_count
    is_new = can_be_new & is_scarce & (expected_count >= NEW_GROWTH_FACTOR * (reference_count[GROUP] + 1))
    sides[:, GROUP, 0] = np.where(is_scarce, total[:, 0], inside[:, 0])
    before, after = estimate_loss(sides[:, :, :1]), estimate_loss(sides[:, :, 1:])
    rise, mean = after.mean - before.mean, estimate_loss(total[:, 1:]).mean
    variance = mean * (1 - mean) * (1 / before.size + 1 / after.size).sum(axis=0)
    gain = (rise[GROUP] - np.maximum(rise[REST], 0)) ** 2 / variance
    has_enough_rows = np.minimum(row_count.min(axis=0), reference_count[REST]) >= min_row_count
    return np.where(has_enough_rows & (is_new | ~is_scarce), compute_contrast_z(before, after), 0), gain, is_new
