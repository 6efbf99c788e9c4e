"""Reads a source into an Aggregate.

Parse options are guessed from a sample, and the scan counts the formats in all rows. If those counts give other
options, the scan is repeated, so every batch is parsed with the same options.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from binned_monitor.aggregate.aggregate import Aggregate, merge_aggregates
from binned_monitor.aggregate.specs import AccumulatorSpecs, Category, Identity
from binned_monitor.aggregate.values import SpillFile, Values
from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.arrays import Array
from binned_monitor.core.errors import MonitorError
from binned_monitor.io.headers import find_column_indices
from binned_monitor.io.source import Request, Source
from binned_monitor.parse.columns import prepare_column
from binned_monitor.parse.format_counts import (
    FormatCounts,
    merge_format_counts,
    restore_separator_counts,
)
from binned_monitor.parse.options import ParseOptions, get_verbatim_columns, resolve_parse_options
from binned_monitor.parse.rows import Batch, Rows, count_rows
from binned_monitor.parse.validation import (
    get_time_format_error,
    validate_not_identifier,
    validate_parsed_rows,
)
from binned_monitor.scan.batch import aggregate_rows, make_empty_aggregate

# A streamed source keeps about this many values in memory, and the rest in a temporary file.
MAX_VALUES_IN_MEMORY = 2_000_000
# A bin of a streamed source with more distinct values than this is summarised before it is evaluated.
MAX_EXACT_VALUES = 500_000
# The number of partial scans that may wait to be merged, for a streamed source and for one in memory.
MAX_PENDING_STREAMED, MAX_PENDING_IN_MEMORY = 8, 32
# Time buckets are multiples of a step, so their remainders after a large prime are spread evenly.
BUCKET_HASH_MODULUS = 1_000_003
# A pass may reveal what the one before could not: first the time format, and then the other options.
MAX_PASSES = 5


class PartialScan(NamedTuple):
    """The result of scanning some batches."""

    aggregate: Aggregate | None
    format_counts: FormatCounts
    row_count: int
    untimed: Aggregate | None = None

    def list_values(self) -> list[Values]:
        """Return the accumulators that hold raw values."""
        aggregates = filter(None, (self.aggregate, self.untimed))
        return [part for item in aggregates for part in item.accumulators.values() if isinstance(part, Values)]

    def map_values(self, function: Callable[[Values], Values], max_exact_count: int) -> PartialScan:
        """Apply `function` to each Values, limited to `max_exact_count` unless its distinct values are counted."""

        def map_aggregate(aggregate: Aggregate) -> Aggregate:
            accumulators = dict(aggregate.accumulators)
            for spec, part in accumulators.items():
                if isinstance(part, Values):
                    limit = np.inf if isinstance(spec.subject, Identity) else max_exact_count
                    accumulators[spec] = function(part._replace(max_exact_count=limit))
            return aggregate._replace(accumulators=accumulators)

        timed, untimed = (aggregate and map_aggregate(aggregate) for aggregate in (self.aggregate, self.untimed))
        return self._replace(aggregate=timed, untimed=untimed)

    def split(self, part_count: int, max_values: int) -> list[PartialScan]:
        """Return `part_count` parts that merge to this scan, for Spark's shuffle.

        A time bucket always falls in the same part, and keeps at most `max_values` distinct values.
        """
        parts = [self]
        if self.aggregate:
            part_indices = self.aggregate.time_bucket % BUCKET_HASH_MODULUS % part_count
            first, *others = (self.aggregate.select_group_bins(part_indices == index) for index in range(part_count))
            parts = [self._replace(aggregate=first), *(PartialScan(a, FormatCounts(), 0) for a in others)]
        return [part.map_values(Values.compact, max_values) for part in parts]


class ScanResult(NamedTuple):
    """The result of scanning a source, and the options and request with which to read it again."""

    aggregate: Aggregate
    rows: int  # including those without a usable timestamp
    format_counts: FormatCounts
    parse_options: ParseOptions
    request: Request
    # The rows without a usable timestamp, as one time bucket of the group ALL. None if there are none.
    untimed: Aggregate | None = None


def scan_source(
    source: Source,
    config: JobConfig,
    get_specs: Callable[[ParseOptions], AccumulatorSpecs],
    name: str = "the table",
    timed: bool = True,
) -> ScanResult:
    """Return the validated scan of `source` under `config`, with the accumulators that `get_specs` returns.

    Errors call the source `name`. Unless `timed`, it needs no timestamp column.
    """
    format_counts = FormatCounts()
    options = resolve_parse_options(config, format_counts, source.default_decimal_separator)
    if not source.columns:
        # An empty JSON asset becomes a table without columns.
        aggregate = make_empty_aggregate(get_specs(options))
        return ScanResult(aggregate, 0, format_counts, options, _build_request(config, options, {}))
    indices = find_column_indices(config.list_columns(timed), source.columns, name)
    format_counts = source.map_sample(indices, partial(_scan_batch, config, options, None)).format_counts
    options = resolve_parse_options(config, format_counts, source.default_decimal_separator)
    for _ in range(MAX_PASSES):
        request, specs = _build_request(config, options, indices), get_specs(options)
        # Until the time format is known, a pass only counts formats, as a wrong one may give too many bins.
        has_time_format = get_time_format_error(config, format_counts) is None
        scan = _fold_scans(source, request, partial(_scan_batch, config, options, specs if has_time_format else None))
        earlier_counts, format_counts = format_counts, scan.format_counts
        if source.streamed:
            format_counts = restore_separator_counts(earlier_counts, format_counts)
        if error := get_time_format_error(config, format_counts):
            raise error
        used_options, options = options, resolve_parse_options(config, format_counts, source.default_decimal_separator)
        if has_time_format and options.reads_like(used_options):
            aggregate = scan.aggregate or make_empty_aggregate(specs)
            result = ScanResult(aggregate, scan.row_count, format_counts, options, request, scan.untimed)
            _validate_scan(result, config)
            return result
    raise MonitorError(f"The columns of {name} mix ways of writing numbers or classes. Write each column one way.")


def rescan_source(
    source: Source,
    request: Request,
    config: JobConfig,
    parse_options: ParseOptions,
    specs: AccumulatorSpecs,
    prepare: Callable[[Batch], Batch],
) -> Aggregate:
    """Return the aggregate for `specs` from another pass over `source`, in which `prepare` may add columns to a batch.

    `request`, `config` and `parse_options` determine how the rows are read.
    """
    scan = _fold_scans(source, request, lambda batch: _scan_batch(config, parse_options, specs, prepare(batch)))
    return scan.aggregate or make_empty_aggregate(specs)


def sum_over_batches(source: Source, scan: ScanResult, config: JobConfig, function: Callable[[Rows], Array]) -> Any:
    """Return the sum of `function` over the batches of `source`, parsed as in `scan`, or 0 if there are none.

    Only the columns of `config` are read.
    """

    def apply_to_batch(batch: Batch) -> Any:
        rows = read_batch(batch, config, scan.parse_options, FormatCounts())
        return function(rows) if rows else 0

    if not scan.rows:
        return 0
    indices = {name: scan.request.indices[name] for name in config.list_columns()}
    verbatim = [name for name in scan.request.verbatim if name in indices]
    sum_results: Callable[[Iterable[Any]], Any] = sum
    return source.fold(scan.request._replace(indices=indices, verbatim=verbatim), apply_to_batch, sum_results)


def read_batch(batch: Batch, config: JobConfig, options: ParseOptions, format_counts: FormatCounts) -> Rows | None:
    """Return the rows of `batch` that have a timestamp, or None, and record their formats in `format_counts`."""
    rows = Rows(batch, config, options, format_counts) if count_rows(batch) else None
    return rows if rows and rows.size else None


def _build_request(config: JobConfig, options: ParseOptions, indices: dict[str, int]) -> Request:
    verbatim = [name for name in get_verbatim_columns(config, options) if name in indices]
    return Request(indices, options.decimal_separators, verbatim)


def _scan_batch(config: JobConfig, options: ParseOptions, specs: AccumulatorSpecs | None, batch: Batch) -> PartialScan:
    """Parse `batch` and aggregate it for `specs`. If `specs` is None, only the format counts are collected."""
    format_counts, aggregate, untimed = FormatCounts(), None, None
    rows = Rows(batch, config, options, format_counts) if count_rows(batch) else None
    if rows and specs is not None:
        aggregate = aggregate_rows(rows, specs) if rows.size else None
        if rows.parser.untimed_mask is not None:
            untimed = _aggregate_untimed_rows(batch, rows.parser.untimed_mask, config, options, specs)
    return PartialScan(aggregate, format_counts, count_rows(batch), untimed)


def _aggregate_untimed_rows(
    batch: Batch, mask: Array, config: JobConfig, options: ParseOptions, specs: AccumulatorSpecs
) -> Aggregate | None:
    """Aggregate the rows of `batch` in `mask` as one time bucket, without segments. Return None if they are invalid."""
    columns = {name: prepare_column(column)[mask] for name, column in batch.items() if name != config.timestamp_column}
    if not columns:
        return None
    try:
        return aggregate_rows(Rows(columns, config, options, FormatCounts()), specs, by_segment=False)
    except MonitorError:
        # These rows are excluded from the results, so one such as a footer with totals must not stop the job.
        return None


def _fold_scans(source: Source, request: Request, scan_batch: Callable[[Batch], PartialScan]) -> PartialScan:
    return source.fold(request, scan_batch, partial(_combine_scans, source.streamed))


def _combine_scans(is_streamed: bool, scans: Iterable[PartialScan]) -> PartialScan:
    """Merge `scans` as they arrive. If `is_streamed`, values beyond MAX_VALUES_IN_MEMORY go to a temporary file."""
    pending, spill = [], partial(Values.spill, spill_file=SpillFile())
    max_pending = MAX_PENDING_STREAMED if is_streamed else MAX_PENDING_IN_MEMORY
    for scan in scans:
        pending.append(scan)
        in_memory_count = sum(part.in_memory_count for item in pending for part in item.list_values())
        sizes = [len(item.aggregate.group) if item.aggregate else 0 for item in pending]
        if is_streamed and in_memory_count > MAX_VALUES_IN_MEMORY:
            pending = [_merge_scans(pending).map_values(spill, MAX_EXACT_VALUES)]
        # A merge costs as much as its result holds, so it waits until the size has doubled.
        elif len(pending) > max_pending and sum(sizes) >= 2 * sizes[0]:
            pending = [_merge_scans(pending)]
    merged = _merge_scans(pending)
    return merged.map_values(lambda values: values, MAX_EXACT_VALUES) if is_streamed else merged


def _merge_scans(scans: Sequence[PartialScan]) -> PartialScan:
    return PartialScan(
        aggregate=_merge_present([scan.aggregate for scan in scans]),
        format_counts=reduce(merge_format_counts, [scan.format_counts for scan in scans], FormatCounts()),
        row_count=sum(scan.row_count for scan in scans),
        untimed=_merge_present([scan.untimed for scan in scans]),
    )


def _merge_present(aggregates: Sequence[Aggregate | None]) -> Aggregate | None:
    return merge_aggregates(list(filter(None, aggregates))) if any(aggregates) else None


def _validate_scan(scan: ScanResult, config: JobConfig) -> None:
    validate_parsed_rows(config, scan.parse_options, scan.format_counts)
    for spec, accumulator in scan.aggregate.accumulators.items():
        if isinstance(spec.subject, Category):
            row_count = int(accumulator.n[scan.aggregate.group == 0].sum())
            validate_not_identifier(config, spec.subject.column, len(accumulator.names), row_count)
