"""Pearson and Spearman coefficients over the rows that have both values.

A rank depends on all rows, so the scan keeps each column's values, and a second pass sums products of ranks.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from itertools import combinations, permutations

import numpy as np

from binned_monitor.aggregate.aggregate import pool_groups
from binned_monitor.aggregate.ordered import Ordered
from binned_monitor.aggregate.specs import (
    AccumulatorSpec,
    ColumnSubject,
    Kind,
    Model,
    Number,
    ParsedBatch,
    Quantity,
    select_finite,
)
from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.arrays import (
    Array,
    Records,
    divide,
    fill_non_finite,
    sort_with_order,
    subtract_weights,
    to_optional_float,
)
from binned_monitor.io.source import Source
from binned_monitor.parse.rows import Rows
from binned_monitor.scan.scan import ScanResult, sum_over_batches


@dataclass(frozen=True)
class NumberWithout(ColumnSubject):
    """The numbers of `column` in the rows where the column `other` is missing."""

    other: str
    saved_as = "number without"

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        values, present = rows.numbers[self.column].values, rows.numbers[self.other].present
        return Quantity(values, np.zeros(rows.size, bool)) if present is None else select_finite(values, ~present)


def _make_spec(column: str, without: str | None = None) -> AccumulatorSpec:
    return AccumulatorSpec(Kind.UNBINNED_VALUES, Number(column) if without is None else NumberWithout(column, without))


def get_correlation_specs(columns: list[str]) -> list[AccumulatorSpec]:
    """Return the accumulators that compute_correlations needs from the first pass, for `columns`."""
    return [*map(_make_spec, columns), *(_make_spec(*pair) for pair in permutations(columns, 2))]


def compute_correlations(source: Source, scan: ScanResult, config: JobConfig) -> Records:
    """Return a record for each pair of CORRELATION_COLUMNS in `config`, from `scan` and a second pass over `source`."""
    columns, overall = config.correlation_columns, pool_groups(scan.aggregate, 1)
    pairs = list(combinations(columns, 2))
    sums = np.zeros((len(pairs), 2, 7))
    if overall.rows[0]:
        ordered = {spec: overall[spec].to_ordered() for spec in get_correlation_specs(columns)}
        medians = {name: ordered[_make_spec(name)].quantile(0.5)[0] for name in columns}
        sum_pairs = partial(_sum_pairs, ordered, medians)
        sums += sum_over_batches(source, scan, config.restrict_to("correlation_columns"), sum_pairs)
    return [
        {
            "first": first,
            "second": second,
            "pearson": to_optional_float(pearson),
            "spearman": to_optional_float(spearman),
            "rows": int(row_count),
        }
        for (first, second), (pearson, spearman), row_count in zip(pairs, _compute_coefficients(sums), sums[:, 0, 0])
    ]


def _sum_pairs(ordered: dict[AccumulatorSpec, Ordered], medians: dict[str, float], rows: Rows) -> Array:
    """Return _sum_products of the values and of the ranks in `rows`, for each pair of the columns in `medians`."""
    numbers = rows.numbers
    ranks = {name: _compute_ranks(ordered[_make_spec(name)], numbers[name].values) for name in medians}
    centred = {name: numbers[name].values - median for name, median in medians.items()}
    sums = []
    for first, second in combinations(medians, 2):
        is_complete = numbers[first].present is None and numbers[second].present is None
        has_both = slice(None) if is_complete else ~np.isnan(centred[first] + centred[second])
        pair_ranks, weights = [], None if rows.weights is None else rows.weights[has_both]
        for name, other in ((first, second), (second, first)):
            # The rank among rows with both values is the rank among all, less that among rows without the other.
            excluded = ordered[_make_spec(name, other)]
            excluded_ranks = _compute_ranks(excluded, numbers[name].values[has_both]) if excluded.n[0] else 0
            pair_ranks.append(ranks[name][has_both] - excluded_ranks)
        value_sums = _sum_products(centred[first][has_both], centred[second][has_both], weights)
        sums.append([value_sums, _sum_products(pair_ranks[0], pair_ranks[1], weights)])
    return np.array(sums)


def _compute_ranks(population: Ordered, values: Array) -> Array:
    """Return the weighted midranks of `values` in `population`, centred on 0. That of NaN is arbitrary."""
    ascending, order = sort_with_order(fill_non_finite(values, 0))
    below, up_to = population.get_weight_bounds(
        ascending, population.values.searchsorted(ascending), len(population.values)
    )
    ranks = np.empty(len(values))
    ranks[order] = (below + up_to - population.total_weight[0]) / 2
    return ranks


def _sum_products(x: Array, y: Array, weights: Array | None) -> list[float]:
    """Return the row count, the weight, and the weighted sums of x, y, x², y² and xy."""
    weight, wx, wy = (len(x), x, y) if weights is None else (weights.sum(), weights * x, weights * y)
    return [len(x), weight, wx.sum(), wy.sum(), *(np.einsum("i,i", a, b) for a, b in ((wx, x), (wy, y), (wx, y)))]


def _compute_coefficients(sums: Array) -> Array:
    """Return the Pearson and Spearman coefficients for each pair in `sums`."""
    _, weight, x, y, xx, yy, xy = np.moveaxis(sums, 2, 0)
    x_squares, y_squares = subtract_weights(xx, divide(x**2, weight)), subtract_weights(yy, divide(y**2, weight))
    coefficients = divide(xy - divide(x * y, weight), np.sqrt(x_squares) * np.sqrt(y_squares))
    # A constant column is detected by its ranks, as rounding error may give its values a variance.
    is_defined = (x_squares[:, 1:] > 0) & (y_squares[:, 1:] > 0) & np.isfinite(coefficients)
    return np.where(is_defined, coefficients.clip(-1, 1), np.nan)
