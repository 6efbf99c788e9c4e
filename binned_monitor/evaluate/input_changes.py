"""The distribution of a drift column in the reference beside that in later bins, without revealing single rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.accumulators import Labels
from binned_monitor.core.arrays import Array, sum_by_index
from binned_monitor.evaluate.evaluation import Evaluation
from binned_monitor.metrics.drift import ReferenceDistribution

MAX_BAR_COUNT, MAX_CATEGORY_COUNT = 24, 10
# The quartiles, between the ends of the bars. Rows may lie beyond those, so that outliers neither compress nor show.
QUANTILE_LEVELS = (0.02, 0.25, 0.5, 0.75, 0.98)


class NumberChange(NamedTuple):
    """Two histograms. In `shares` and `quartiles`, the reference comes first and the later rows second."""

    bins: range  # the primary bins of the later rows
    edges: Array  # the outer bars include the tails
    shares: Array
    quartiles: Array


class CategoryChange(NamedTuple):
    """The proportions of the categories that changed most."""

    bins: range
    names: list[str]
    shares: Array  # in the reference, then in the later rows; NaN where too few rows have the category


def compute_input_change(
    evaluation: Evaluation, distribution: ReferenceDistribution, group: int, bins: range
) -> NumberChange | CategoryChange | None:
    """Return how the column of `distribution` differs in `group` between the reference and the primary `bins`.

    Returns None if `evaluation` has no reference, or if either period has fewer values than MIN_SEGMENT_ROWS.
    """
    pooled, primary, min_rows = evaluation.pooled_reference, evaluation.primary, evaluation.config.min_segment_rows
    if pooled is None:
        return None
    is_later, is_number = np.isin(np.arange(primary.calendar.size), bins), distribution.kind == "number"
    rollups = pooled.merge(pooled.group == group), primary.pool_group(is_later, group)
    periods = [rollup[distribution.spec].to_ordered() if is_number else rollup[distribution.spec] for rollup in rollups]
    if any(values.n[0] < min_rows or not values.total_weight[0] for values in periods):
        return None
    if not is_number:
        return _compare_categories(periods, bins, max(min_rows, 1))
    unit_weight = min(rollup.aggregate.unit_weight for rollup in rollups)
    quantiles = np.array([[period.quantile(level, unit_weight)[0] for level in QUANTILE_LEVELS] for period in periods])
    edges = _choose_edges(quantiles.min(), quantiles.max(), not any((period.values % 1).any() for period in periods))
    cumulative = np.array([each.cumulative_weight[[0, *each.values.searchsorted(edges[1:-1]), -1]] for each in periods])
    return NumberChange(bins, edges, np.diff(cumulative) / cumulative[:, -1:], quantiles[:, 1:-1])


def _choose_edges(low: float, high: float, is_integer: bool) -> Array:
    """Return edges from `low` to `high` at a round width, which is at least 1 if `is_integer`."""
    min_width = (high / MAX_BAR_COUNT - low / MAX_BAR_COUNT) or abs(high) / MAX_BAR_COUNT or 1
    power = 10.0 ** np.floor(np.log10(min_width))
    width = max(next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_width), is_integer)
    # One more bar at each end holds the tail. A value on an edge belongs above it, despite rounding errors.
    steps = np.arange(np.floor(low / width) - 1, np.floor(high / width) + 3)
    return (steps - (0.5 if is_integer and width == 1 else 1e-9)) * width


def _compare_categories(periods: Sequence[Labels], bins: range, min_rows: int) -> CategoryChange:
    names = sorted({name for period in periods for name in period.names})
    counts, proportions = np.zeros((2, len(periods), len(names)))
    for index, period in enumerate(periods):
        codes = period.translate_codes(names)[0]
        counts[index] = sum_by_index(codes, period.totals.count, len(names))
        proportions[index] = sum_by_index(codes, period.totals.weight, len(names)) / period.total_weight
    frequent = np.flatnonzero(counts.max(axis=0) >= min_rows)
    changes = np.abs(proportions[1] - proportions[0])[frequent]
    selected = frequent[np.argsort(-changes, kind="stable")[:MAX_CATEGORY_COUNT]]
    proportions[(counts > 0) & (counts < min_rows)] = np.nan
    return CategoryChange(bins, [names[index] for index in selected], proportions[:, selected])
