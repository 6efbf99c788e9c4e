"""Assigns the rows of one parsed batch to groups and time buckets, and computes its Aggregate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from binned_monitor.aggregate.accumulators import Counts, Extremes, Labels
from binned_monitor.aggregate.aggregate import (
    ALL,
    CROSS_SEPARATOR,
    MISSING_SEGMENT,
    Accumulators,
    Aggregate,
    Group,
    make_segment,
    validate_segment_count,
)
from binned_monitor.aggregate.moments import MOMENT_ORDERS, Moments
from binned_monitor.aggregate.ordered import Run
from binned_monitor.aggregate.regrouping import Regrouping, SortedRows
from binned_monitor.aggregate.specs import STATES, AccumulatorSpec, AccumulatorSpecs, Kind, Model, Quantity, Subject
from binned_monitor.aggregate.values import Values
from binned_monitor.core.arrays import Array, factorize_keys
from binned_monitor.core.calendar import DAY, assign_time_buckets
from binned_monitor.core.errors import MonitorError
from binned_monitor.parse.rows import Rows

# Entities are hashed into this many internal groups, whose dispersion gives the design effect of repeated entities.
ENTITY_GROUP_COUNT = 32
ENTITY_COLUMN = "\0entity"  # cannot collide with a column of the table
WITHOUT_ENTITY = make_segment(ENTITY_COLUMN, "blank")

MIN_LONG_GAP = 62 * DAY
# Some metrics multiply four sums of weights, and the product must fit in a float.
MAX_WEIGHT = 1e60
MAX_DENSE_KEY_COUNT = 2000
CATEGORICAL_KINDS = (Kind.COUNTS, Kind.LABELS)


class Segmentation(NamedTuple):
    """A partition of the rows of a batch."""

    indices: Array  # each row's index into `groups`
    groups: list[Group]


def iter_segmentations(rows: Rows) -> Iterator[Segmentation]:
    """Yield a partition of `rows` for each entry of SEGMENT_COLUMNS, and one for ENTITY_COLUMN_NAME."""
    config = rows.config
    by_column = {column: _segment_by_column(rows, column) for column in config.segmented_columns}
    for columns in config.segment_column_sets:
        segmentation = by_column[columns[0]]
        for column in columns[1:]:
            segmentation = _cross_segmentations(segmentation, by_column[column])
            validate_segment_count(CROSS_SEPARATOR.join(columns), len(segmentation.groups))
        yield segmentation
    if config.entity_column_name:
        yield _segment_by_entity(rows.parser.parse_identities(config.entity_column_name))


def _segment_by_column(rows: Rows, column: str) -> Segmentation:
    cuts = rows.config.segment_bands.get(column)
    indices, names = _cut_bands(rows.numbers[column].values, cuts) if cuts else rows.categories(column, MISSING_SEGMENT)
    validate_segment_count(column, len(names))
    return Segmentation(indices, [make_segment(column, name) for name in names])


def _cut_bands(values: Array, cuts: Sequence[float]) -> tuple[Array, list[str]]:
    """Return the index of each of `values` among the nonempty bands between `cuts`, and the names of those bands."""
    texts = [f"{cut:.15g}" for cut in cuts]
    inner_names = [f"{low} to <{high}" for low, high in zip(texts, texts[1:])]
    names = [f"<{texts[0]}", *inner_names, f">={texts[-1]}", MISSING_SEGMENT]
    bands = np.where(np.isnan(values), len(names) - 1, np.searchsorted(cuts, values, side="right"))
    nonempty_bands, indices = factorize_keys(bands, len(names))
    return indices, [names[band] for band in nonempty_bands]


def _cross_segmentations(first: Segmentation, second: Segmentation) -> Segmentation:
    width = len(second.groups)
    pairs, indices = factorize_keys(first.indices * width + second.indices, len(first.groups) * width)
    groups = [Group(first.groups[pair // width].conditions + second.groups[pair % width].conditions) for pair in pairs]
    return Segmentation(indices, groups)


def _segment_by_entity(identities: Array) -> Segmentation:
    # Adding 0 maps -0 to 0.
    hashes = pd.util.hash_array(identities + 0.0, categorize=False)
    indices = (hashes % np.uint64(ENTITY_GROUP_COUNT)).astype(np.intp)
    indices[np.isnan(identities)] = ENTITY_GROUP_COUNT
    groups = [make_segment(ENTITY_COLUMN, f"{index:02d}") for index in range(ENTITY_GROUP_COUNT)]
    return Segmentation(indices, [*groups, WITHOUT_ENTITY])


class _Layer:
    """Assigns every row of a batch to one group bin, given the rows' `keys` in range(key_count).

    A batch has one layer for the time buckets alone, and one for each segmentation.
    """

    def __init__(self, keys: Array, key_count: int, weights: Array | None) -> None:
        # Empty group bins are only worth removing if there can be many.
        is_dense = key_count <= len(keys) // 4 + MAX_DENSE_KEY_COUNT
        self.keys: Array
        self.keys, self.indices = (np.arange(key_count), keys) if is_dense else factorize_keys(keys, key_count)
        self.size, self.weights = len(self.keys), weights
        self._sorted_rows: SortedRows | None = None
        self._last_selection: tuple[Array, SortedRows] | None = None

    def accumulate(self, quantity: Quantity, functions: Mapping[AccumulatorSpec, Callable[..., Array]]) -> Accumulators:
        """Return the accumulator of each spec in `functions`, whose subject is that function of `quantity`."""
        if all(spec.kind in CATEGORICAL_KINDS for spec in functions):
            return {spec: self._count_codes(spec, quantity) for spec in functions}
        rows = self._sort_rows(quantity.mask)
        rows = rows if all(spec.subject.weighted for spec in functions) else SortedRows(rows.order, rows.starts)
        values = rows.permute(quantity.data)
        has_both_losses = rows.weights is None and {np.abs, np.square} <= set(functions.values())
        error_moments = Moments.from_errors(rows, values) if has_both_losses else {}
        return {
            spec: error_moments[function]
            if spec.kind is Kind.MOMENTS and function in error_moments
            else _accumulate_numbers(spec.kind, rows, function(values))
            for spec, function in functions.items()
        }

    def _count_codes(self, spec: AccumulatorSpec, quantity: Quantity) -> Counts | Labels:
        if spec == STATES and not quantity.data.any():
            # All rows have the first state, as in a regression, whose sort gives their counts at no cost.
            return Counts(*(np.eye(spec.subject.width, 1) * array for array in self._sort_rows(None).totals.arrays))
        selected = slice(None) if quantity.mask is None else np.flatnonzero(quantity.mask)
        indices = self.indices[selected]
        weights = self.weights[selected] if self.weights is not None and spec.subject.weighted else None
        if spec.kind is Kind.COUNTS:
            return Counts.from_codes(indices, self.size, quantity.data[selected], spec.subject.width, weights)
        codes = [line[selected] for line in quantity.data]
        return Labels.from_entries(indices, self.size, codes, quantity.names or [], weights)

    def _sort_rows(self, mask: Array | None) -> SortedRows:
        if self._sorted_rows is None:
            self._sorted_rows = SortedRows.sort(self.indices, self.size, self.weights)
        if mask is None:
            return self._sorted_rows
        # Consecutive quantities usually have the same mask, that of the used rows.
        if self._last_selection is None or self._last_selection[0] is not mask:
            self._last_selection = mask, self._sorted_rows.select_rows(mask)
        return self._last_selection[1]


def _accumulate_numbers(kind: Kind, rows: SortedRows, values: Array) -> Moments | Extremes | Values:
    if kind in MOMENT_ORDERS:
        return Moments.from_values(rows, values, MOMENT_ORDERS[kind])
    if kind is Kind.EXTREMES:
        return Extremes.from_rows(rows, values, values)
    # Unbinned values are only evaluated for the entire table, so the first group bin holds all.
    starts = rows.starts if kind is Kind.VALUES else np.append(0, np.full(len(rows.row_counts), len(values)))
    return Values.from_run(Run(values, weights=rows.weights), starts)


def make_empty_aggregate(specs: AccumulatorSpecs) -> Aggregate:
    """Return the aggregate of no rows for `specs`."""
    empty = np.zeros(0, np.int64)
    layer, accumulators = _Layer(empty, 0, None), {}
    for spec in (STATES, *specs):
        quantity = Quantity([empty] * spec.subject.width if spec.kind is Kind.LABELS else empty)
        accumulators.update(layer.accumulate(quantity, {spec: np.asarray}))
    return Aggregate([ALL], empty, empty, accumulators, None, None)


def aggregate_rows(rows: Rows, specs: AccumulatorSpecs, by_segment: bool = True) -> Aggregate:
    """Return the aggregate of `rows` for `specs`. Without `by_segment`, its only group is ALL."""
    config, weights = rows.config, rows.weights
    unit_weight = 1.0
    if weights is not None:
        _validate_weight_scale(float(weights.max()), config.weight_column_name)
        unit_weight = min(float(weights.min() or weights.min(where=weights > 0, initial=1)), 1.0)
    first, last = rows.parser.time_range
    cuts = [time for time in (config.reference_start, config.reference_end) if time is not None]
    bucket_starts, buckets = assign_time_buckets(rows.times, first, last, config.bins_to_calc, cuts)
    bucket_count = len(bucket_starts)

    overall = _Layer(buckets, bucket_count, weights)
    groups, layers, keys = [ALL], [overall], [overall.keys]
    for indices, segments in iter_segmentations(rows) if by_segment else ():
        layers.append(_Layer(indices * bucket_count + buckets, len(segments) * bucket_count, weights))
        keys.append(layers[-1].keys + len(groups) * bucket_count)
        groups += segments
    group, bucket = np.divmod(np.concatenate(keys), bucket_count)
    accumulators = _accumulate_layers(rows, specs, layers)
    nonempty_buckets = overall.keys[accumulators[STATES].table[:, : overall.size].any(axis=0)]
    return Aggregate(
        groups=groups,
        group=group,
        time_bucket=bucket_starts[bucket],
        accumulators=accumulators,
        first=first,
        last=last,
        unit_weight=unit_weight,
        gap_boundaries=(first, last, *_find_gap_boundaries(rows.times, buckets, bucket_starts, nonempty_buckets)),
    )


def _accumulate_layers(rows: Rows, specs: AccumulatorSpecs, layers: Sequence[_Layer]) -> Accumulators:
    """Return the accumulator of `rows` for STATES and each of `specs`, concatenated over `layers`."""
    specs = {**specs, STATES: True}
    # Specs that derive from one quantity are computed together, so that it is extracted and sorted once.
    by_quantity: dict[tuple[Subject, Model], dict[AccumulatorSpec, Callable[..., Array]]] = {}
    for spec in specs:
        source, function = spec.subject.get_derivation(rows, spec.model)
        by_quantity.setdefault((source, spec.model), {})[spec] = function
    by_layer: dict[AccumulatorSpec, list[Any]] = {spec: [] for spec in specs}
    for (subject, model), functions in by_quantity.items():
        quantity = subject.extract(rows, model)
        for layer in layers:
            required = {spec: function for spec, function in functions.items() if specs[spec] or layer is layers[0]}
            for spec, accumulator in layer.accumulate(quantity, required).items():
                by_layer[spec].append(accumulator)
    if len(layers) == 1:
        return {spec: parts[0] for spec, parts in by_layer.items()}
    # A spec that is not kept by segment has empty group bins in the other layers.
    overall = np.arange(layers[0].size)
    padding = Regrouping(overall, overall, sum(layer.size for layer in layers))
    return {
        spec: parts[0].concatenate(parts) if specs[spec] else parts[0].regroup(padding)
        for spec, parts in by_layer.items()
    }


def _find_gap_boundaries(times: Array, buckets: Array, bucket_starts: Array, nonempty_buckets: Array) -> list[int]:
    """Return the extreme `times` of the buckets on either side of each long gap, beyond which lie outliers."""
    before, after = nonempty_buckets[:-1], nonempty_buckets[1:]
    is_long = bucket_starts[after] - bucket_starts[before + 1] >= MIN_LONG_GAP
    if not is_long.any():
        return []
    mask = np.isin(buckets, np.concatenate([before[is_long], after[is_long]]))
    by_bucket = pd.Series(times[mask]).groupby(buckets[mask])
    return [*by_bucket.min().tolist(), *by_bucket.max().tolist()]


def _validate_weight_scale(max_weight: float, column: str | None) -> None:
    if max_weight and not 1 / MAX_WEIGHT <= max_weight <= MAX_WEIGHT:
        raise MonitorError(
            f"WEIGHT_COLUMN_NAME: the largest weight in column {column!r} is {max_weight:.3g}, and it must lie from"
            f" {1 / MAX_WEIGHT:.0e} to {MAX_WEIGHT:.0e}. Divide all weights by a typical one."
        )
