"""The Aggregate of a table with its groups of rows, and the Rollup that sums it into bins or periods on demand."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, Dict, NamedTuple

import numpy as np

from binned_monitor.aggregate.regrouping import Regrouping
from binned_monitor.aggregate.specs import STATES, UNLABELLED, AccumulatorSpec, Model
from binned_monitor.aggregate.totals import Totals
from binned_monitor.core.arrays import Array, factorize_keys
from binned_monitor.core.errors import TooManySegmentsError

MAX_SEGMENTS = 200
MISSING_SEGMENT = "(missing)"
CROSS_SEPARATOR = " & "

Accumulators = Dict[AccumulatorSpec, Any]


class Condition(NamedTuple):
    column: str
    value: str


class Group(NamedTuple):
    """The rows that satisfy all conditions: none for all rows, one for a segment, several for a crossed segment."""

    conditions: tuple[Condition, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        """Groups with the same columns partition the rows."""
        return tuple(condition.column for condition in self.conditions)

    @property
    def column(self) -> str:
        return CROSS_SEPARATOR.join(self.columns)

    @property
    def value(self) -> str:
        return CROSS_SEPARATOR.join(condition.value for condition in self.conditions)

    @property
    def name(self) -> str:
        return f"{self.column}={self.value}" if self.conditions else "all"


ALL = Group()


def make_segment(column: str, value: str) -> Group:
    """Return the group of rows in which `column` has `value`."""
    return Group((Condition(column, value),))


def validate_segment_count(column: str, count: int) -> None:
    """Raise TooManySegmentsError if `count`, the number of values in `column`, exceeds MAX_SEGMENTS."""
    if count > MAX_SEGMENTS:
        raise TooManySegmentsError(
            f"SEGMENT_COLUMNS: {column!r} has more than {MAX_SEGMENTS} values, which is the limit."
            " Cut numbers into bands with SEGMENT_BANDS, or use the column in DRIFT_COLUMNS."
        )


class Aggregate(NamedTuple):
    """Accumulators over a list of group bins, each of which is one group's rows in one time bucket."""

    groups: list[Group]  # the first is ALL
    group: Array  # each group bin's index into `groups`
    time_bucket: Array  # the start time of each group bin's time bucket
    accumulators: Accumulators
    first: int | None  # the minimum and maximum timestamps; None if no row has one
    last: int | None
    # The weight of one row in a quantile or a sample variance: the minimum positive weight, and at most 1.
    unit_weight: float = 1.0
    # The accumulators of a saved reference that are valid only for all its rows together.
    pooled_only: frozenset[AccumulatorSpec] = frozenset()
    # The timestamps on either side of each long gap, and at the ends of each batch. They are not saved.
    gap_boundaries: tuple[int, ...] = ()

    def has_accumulator(self, spec: AccumulatorSpec, by_group_bin: bool = False) -> bool:
        """Return whether `spec` is available, and with `by_group_bin` whether it is so by segment and time."""
        return spec in self.accumulators and not (by_group_bin and spec in self.pooled_only)

    def regroup(self, regrouping: Regrouping, group: Array, bucket_starts: Array) -> Aggregate:
        """Apply `regrouping`, whose new group bins have the given `group` and `bucket_starts`."""
        accumulators = {spec: accumulator.regroup(regrouping) for spec, accumulator in self.accumulators.items()}
        return self._replace(group=group, time_bucket=bucket_starts, accumulators=accumulators)

    def select_group_bins(self, mask: Array) -> Aggregate:
        """Return the aggregate of the group bins in `mask`. Those with equal groups and time buckets are merged."""
        source = np.flatnonzero(mask)
        return self.regroup(*build_regrouping(self.group[source], self.time_bucket[source], source))

    def select_groups(self, mask: Array) -> Aggregate:
        """Return the aggregate of the groups in `mask`."""
        renumbered = self._replace(groups=list(compress(self.groups, mask)), group=(np.cumsum(mask) - 1)[self.group])
        return renumbered.select_group_bins(mask[self.group])

    def reindex_groups(self, groups: list[Group]) -> Aggregate:
        """Return this aggregate indexed by `groups`, a superset of its groups."""
        indices = {group: index for index, group in enumerate(groups)}
        new_indices = np.array([indices[group] for group in self.groups], np.intp)
        return self._replace(groups=groups, group=new_indices[self.group])


def collect_groups(aggregates: Sequence[Aggregate]) -> list[Group]:
    """Return the sorted union of the groups in `aggregates`, and validate their number."""
    groups = sorted({ALL}.union(*(aggregate.groups for aggregate in aggregates)))
    for column, count in Counter(group.column for group in groups).items():
        validate_segment_count(column, count)
    return groups


def build_regrouping(group: Array, bucket_starts: Array, source: Array) -> tuple[Regrouping, Array, Array]:
    """Map the group bins `source` to the sorted distinct pairs of their `group` and `bucket_starts`.

    Return the regrouping, and the group and the bucket start of each new group bin.
    """
    distinct_starts, bucket = np.unique(bucket_starts, return_inverse=True)
    width = max(len(distinct_starts), 1)
    keys, target = factorize_keys(group * width + bucket, (int(group.max(initial=0)) + 1) * width)
    return Regrouping(source, target, len(keys)), keys // width, distinct_starts[keys % width]


def merge_aggregates(aggregates: Sequence[Aggregate]) -> Aggregate:
    """Return the aggregate of all rows of `aggregates`, which have the same specs."""
    groups = collect_groups(aggregates)
    times = [time for aggregate in aggregates for time in (aggregate.first, aggregate.last) if time is not None]
    concatenated = Aggregate(
        groups=groups,
        group=np.concatenate([aggregate.reindex_groups(groups).group for aggregate in aggregates]),
        time_bucket=np.concatenate([aggregate.time_bucket for aggregate in aggregates]),
        accumulators={
            spec: accumulator.concatenate([aggregate.accumulators[spec] for aggregate in aggregates])
            for spec, accumulator in aggregates[0].accumulators.items()
        },
        first=min(times, default=None),
        last=max(times, default=None),
        unit_weight=min(aggregate.unit_weight for aggregate in aggregates),
        gap_boundaries=tuple(sorted({time for aggregate in aggregates for time in aggregate.gap_boundaries})),
    )
    return concatenated.select_group_bins(np.ones(len(concatenated.group), bool))


class Rollup:
    """The accumulators of `aggregate` for `model`, each regrouped when it is first indexed by its spec.

    `group` is the group index of each new group bin.
    """

    def __init__(self, aggregate: Aggregate, regrouping: Regrouping, group: Array, model: Model = Model.MONITORED):
        self.aggregate, self.regrouping, self.group, self.size = aggregate, regrouping, group, regrouping.size
        self._model = model
        self._cache: dict[Any, Any] = {}

    def __getitem__(self, spec: AccumulatorSpec) -> Any:
        return self.memoize(spec, lambda: self.get_by_bucket(spec).regroup(self.regrouping))

    def get_by_bucket(self, spec: AccumulatorSpec) -> Any:
        """Return the accumulator of `spec` before it is regrouped."""
        return self.aggregate.accumulators[spec.for_model(self._model)]

    def has_accumulator(self, spec: AccumulatorSpec, by_group_bin: bool = False) -> bool:
        """Return whether `spec` is available, and with `by_group_bin` whether it is so by segment and time."""
        return self.aggregate.has_accumulator(spec.for_model(self._model), by_group_bin)

    def memoize(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Return the result of `compute`, cached under `key` for all series that use this rollup."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def for_model(self, model: Model) -> Rollup:
        """Return the same group bins for `model`, on the rows that both models predict."""
        return self.memoize(model, lambda: Rollup(self.aggregate, self.regrouping, self.group, model))

    def merge(self, mask: Array, group: int = 0) -> Rollup:
        """Return the group bins that `mask` selects as one, which belongs to `group`."""
        source = self.regrouping.source[mask[self.regrouping.target]]
        return Rollup(self.aggregate, Regrouping(source, np.zeros_like(source), 1), np.array([group]))

    @cached_property
    def totals(self) -> Totals:
        """The totals of the rows in any state. `rows` is their count."""
        return Totals(*(table.sum(axis=0) for table in self[STATES].arrays))

    @property
    def rows(self) -> Array:
        return self.totals.count

    @cached_property
    def used(self) -> Array:
        """The count of rows that have both an outcome and a prediction."""
        return self[STATES].table[:UNLABELLED].sum(axis=0)

    @cached_property
    def used_weight(self) -> Array:
        return self[STATES].weight[:UNLABELLED].sum(axis=0)

    @property
    def unlabelled(self) -> Array:
        """The count of rows that have no outcome."""
        return self[STATES].table[UNLABELLED]


def roll_up(aggregate: Aggregate, bin_indices: Array, bin_count: int, groups: int | None = None) -> Rollup:
    """Sum each group bin of `aggregate` into index group * bin_count + bin, for the first `groups` or for all.

    `bin_indices` gives its bin. One that is outside range(bin_count) is omitted.
    """
    groups = len(aggregate.groups) if groups is None else groups
    source = np.flatnonzero((bin_indices >= 0) & (bin_indices < bin_count) & (aggregate.group < groups))
    regrouping = Regrouping(source, aggregate.group[source] * bin_count + bin_indices[source], groups * bin_count)
    return Rollup(aggregate, regrouping, np.repeat(np.arange(groups), bin_count))


def pool_overall(rollup: Rollup, since: int | None = None) -> Rollup:
    """Return one group bin with the rows of the group ALL in `rollup`, from the time `since` if it is given."""
    bin_indices = np.full(len(rollup.aggregate.time_bucket), -1)
    bin_indices[rollup.regrouping.source] = 0
    if since is not None:
        bin_indices[rollup.aggregate.time_bucket < since] = -1
    return roll_up(rollup.aggregate, bin_indices, 1, 1)


def pool_groups(aggregate: Aggregate, groups: int | None = None) -> Rollup:
    """Return one group bin, over all time, for each of the first `groups` of `aggregate` or for all."""
    return roll_up(aggregate, np.zeros(len(aggregate.time_bucket), np.intp), 1, groups)
