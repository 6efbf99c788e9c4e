"""Allows for rows that share an entity, by the method of random groups.

Every entity lies wholly in one hidden group, so the groups are independent however alike an entity's rows are. Their
variance, over what independent rows would give, is the design effect. See Wolter (2007), "Introduction to Variance
Estimation", chapter 2.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Aggregate, Rollup, roll_up
from binned_monitor.core.arrays import Array, divide, fill_non_finite
from binned_monitor.evaluate.bins import Bins, SeriesGrid
from binned_monitor.metrics.estimators import (
    compute_wilson_interval,
    get_normal_critical_value,
    get_student_critical_value,
)
from binned_monitor.metrics.formula import Formula
from binned_monitor.reference.reference import Reference
from binned_monitor.scan.batch import ENTITY_COLUMN, WITHOUT_ENTITY

# One bin gives a rough design effect. An interval also uses so many bins on each side, and an alert so many before.
NEIGHBOUR_COUNTS, PRECEDING_BIN_COUNT = (3, 3), 12
MIN_DEGREES_OF_FREEDOM = 3


class Entities(NamedTuple):
    """Aggregates of all rows and of the hidden groups, which no output shows."""

    monitored: Aggregate
    reference: Aggregate | None


def separate_entities(
    aggregate: Aggregate, reference: Reference | None
) -> tuple[Aggregate, Reference | None, Entities | None]:
    """Return `aggregate` and `reference` with the user's groups alone, and the hidden groups if there are any."""
    is_hidden = np.array([group.column == ENTITY_COLUMN for group in aggregate.groups])
    if not is_hidden.any():
        return aggregate, reference, None
    is_kept = np.append(True, is_hidden[1:])
    entities = Entities(aggregate.select_groups(is_kept), reference and reference.aggregate.select_groups(is_kept))
    reference = reference and reference._replace(aggregate=reference.aggregate.select_groups(~is_hidden))
    return aggregate.select_groups(~is_hidden), reference, entities


def estimate_design_effect(formula: Formula, entities: Entities, sources: Sequence[Bins]) -> Array:
    """Return the design effect of `formula` on `entities` in each bin of `sources`, from that bin and earlier ones.

    The last of `sources` are the bins of the monitored rows, and any before them are a separate reference's.
    """
    effect = _measure_design_effect(formula, entities.monitored, sources[-1], PRECEDING_BIN_COUNT, 0)[0]
    if len(sources) > 1 and entities.reference:
        reference_effect = _measure_design_effect(formula, entities.reference, sources[0], PRECEDING_BIN_COUNT, 0)[0]
        # A saved reference that lacks the hidden groups takes the effect of the first monitored bins.
        is_known = entities.reference.group.any()
        effect = np.append(np.where(is_known, reference_effect, effect[:PRECEDING_BIN_COUNT].mean()), effect)
    return np.maximum(effect, 1)


def _roll_up_entities(aggregate: Aggregate, bins: Bins) -> list[Rollup]:
    """Return the hidden groups of `aggregate` in `bins`, and as their reference all rows of the same bin.

    A change over time then adds nothing to the variance. The line of group 0 in the first rollup is empty.
    """
    bin_count, overall = bins.calendar.size, bins.select_overall()
    is_binned = np.isin(aggregate.time_bucket, overall.aggregate.time_bucket[overall.regrouping.source])
    bin_indices = np.where(is_binned, bins.calendar.find_bins(aggregate.time_bucket).clip(0, bin_count - 1), -1)
    hidden = roll_up(aggregate, np.where(aggregate.group > 0, bin_indices, -1), bin_count)
    by_bin = roll_up(aggregate, bin_indices, bin_count, 1)
    return [Rollup(aggregate, each.regrouping, np.arange(each.size) % bin_count) for each in (hidden, by_bin)]


def _measure_design_effect(
    formula: Formula, aggregate: Aggregate, bins: Bins, before: int, after: int
) -> tuple[Array, Array]:
    """Return the design effect of `formula` in each of `bins`, and its degrees of freedom.

    It compares the hidden groups of `aggregate` in that bin, and in so many bins `before` and `after` it.
    """
    signal = formula.compute_signal(*bins.rollup.memoize(Entities, lambda: _roll_up_entities(aggregate, bins)))
    deviation, sizes = np.reshape([signal.deviation, signal.size], (2, len(aggregate.groups), -1))[:, 1:]
    sizes = fill_non_finite(sizes, 0).clip(0) * (np.isfinite(deviation) | formula.is_total)
    deviation, row_variance = fill_non_finite(deviation, 0), fill_non_finite(signal.row_variance, 0)
    has_entity = np.array([group != WITHOUT_ENTITY for group in aggregate.groups[1:]], bool)
    # Rows without an entity are independent, and add the same to both sums.
    independent = row_variance * (np.abs(deviation) if formula.is_total else sizes)[~has_entity].sum(axis=0)
    sizes, deviation = sizes[has_entity], deviation[has_entity]
    proportions = fill_non_finite(divide(sizes, sizes.sum(axis=0)), 0)
    mean = (proportions * deviation).sum(axis=0)
    # A total of independent rows varies as a Poisson count does.
    expected = row_variance * (sizes * (1 - proportions)).sum(axis=0) * (np.abs(mean) if formula.is_total else 1)
    residuals = sizes * (deviation - mean)
    window = np.ones(before + 1 + after)
    observed, expected = (
        np.convolve(squares + independent, window)[after : after + len(mean)]
        for squares in ((residuals**2).sum(axis=0), expected)
    )
    degrees_of_freedom = np.maximum(np.count_nonzero(residuals, axis=0) - 1, MIN_DEGREES_OF_FREEDOM)
    return fill_non_finite(divide(observed, expected), 1), degrees_of_freedom


def widen_intervals(
    grid: SeriesGrid, formula: Formula, bins: Bins, entities: Entities | None, confidence: float
) -> SeriesGrid:
    """Return grid, which is formula in bins at the level confidence, with intervals that allow for entities.

    A segment takes the design effect of all rows.
    """
    if entities is None or np.isnan(grid.low).all():
        return grid
    effect, degrees_of_freedom = _measure_design_effect(formula, entities.monitored, bins, *NEIGHBOUR_COUNTS)
    critical_value, (lower, upper) = get_normal_critical_value(confidence), formula.bounds
    student_factor = (get_student_critical_value(confidence, degrees_of_freedom) / critical_value) ** 2
    design_effect = np.where(effect > 1, effect * student_factor, 1)
    ends = np.array([grid.low, grid.high])
    widened = np.clip(grid.value + (ends - grid.value) * np.sqrt(design_effect), lower, upper)
    if np.isfinite(lower) and np.isfinite(upper):
        # Each end is that of a proportion of some number of rows, and moves as it would with fewer.
        proportion, end = (grid.value - lower) / (upper - lower), (ends - lower) / (upper - lower)
        sizes = divide(critical_value**2 * end * (1 - end), (proportion - end) ** 2) / design_effect
        wilson = np.array([compute_wilson_interval(proportion, sizes[side], confidence)[side] for side in (0, 1)])
        widened = fill_non_finite(lower + (upper - lower) * wilson, widened)
    return grid._replace(low=widened[0], high=widened[1])
