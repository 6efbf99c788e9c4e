"""The search's passes over the rows: parsing them, discretising their columns, and caching them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, Dict, NamedTuple

import numpy as np
import pandas as pd

from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.arrays import Array
from binned_monitor.core.names import normalize_name
from binned_monitor.core.threads import map_in_threads
from binned_monitor.inference.profiles import Profile
from binned_monitor.io.headers import find_column_index, find_column_indices
from binned_monitor.io.source import Request, Source
from binned_monitor.parse.columns import factorize_column
from binned_monitor.parse.format_counts import FormatCounts, merge_format_counts
from binned_monitor.parse.numbers import choose_decimal_separators, parse_numbers
from binned_monitor.parse.options import ParseOptions, get_verbatim_columns
from binned_monitor.parse.rows import Batch, BatchParser
from binned_monitor.scan.scan import read_batch
from binned_monitor.subgroups.losses import Grader
from binned_monitor.subgroups.quantiles import build_sketch
from binned_monitor.subgroups.rules import Feature, build_category_feature, build_number_feature, find_missing_tokens

# The labelled rows of one batch that lie in a step, by column. Once encoded, a searched column holds levels.
SearchRows = Dict[str, Any]
# Its other keys, which no column of the user's can have. WEIGHT is absent from an unweighted job.
STEP, WEIGHT, GRADE, AMOUNT, MISSING_TOKENS = "\0step", "\0weight", "\0grade", "\0amount", "\0missing tokens"
EXCLUDED_STEP = -1
# The rows of a file are read again for each pass if caching them would take more memory than this.
MAX_CACHE_BYTES = 200_000_000
NUMBER_BYTES = 8
TEXT_KINDS = ("string", "mixed", "mixed-integer", "categorical")


class TableReader(NamedTuple):
    """All that is needed to parse a batch of one table. It is sent to Spark's executors."""

    config: JobConfig
    parse_options: ParseOptions
    step_edges: Array  # the start and the end of each of the table's steps, in turn
    first_step: int
    number_columns: Sequence[str]
    is_untyped: bool

    def build_request(self, source: Source, columns: Sequence[str]) -> Request:
        """Return the request to source for the job's columns and for columns."""
        has_timestamp = find_column_index(self.config.timestamp_column, source.columns) is not None
        parameters = {**dict.fromkeys(columns, "SEARCH_COLUMNS"), **self.config.list_columns(has_timestamp)}
        indices = find_column_indices(parameters, source.columns, "the table")
        separators = {**dict.fromkeys(self.number_columns, "."), **self.parse_options.decimal_separators}
        verbatim = [name for name in get_verbatim_columns(self.config, self.parse_options) if name in indices]
        verbatim += [name for name in columns if name not in self.number_columns]
        return Request(indices, {name: separators[name] for name in indices if name in separators}, verbatim)

    def resolve_separators(self, source: Source, profiles: Mapping[str, Profile]) -> tuple[TableReader, list[str]]:
        """Return the reader with the decimal separators of source, and the columns of profiles that both fit."""
        known, given = self.parse_options.decimal_separators, self.config.decimal_mark
        default = source.default_decimal_separator
        names = [name for name in self.number_columns if profiles[name].has_commas or "," in (given, default)]
        unresolved = {name: "SEARCH_COLUMNS" for name in names if name not in known}
        if not unresolved:
            return self, []
        request = Request.for_verbatim(find_column_indices(unresolved, source.columns, "the table"))
        choices = choose_decimal_separators(source.fold(request, _count_formats, _merge_formats), given, default)
        separators = {**known, **{name: choice.separator for name, choice in choices.items()}}
        reader = self._replace(parse_options=self.parse_options._replace(decimal_separators=separators))
        return reader, [name for name, choice in choices.items() if choice.undecided]

    def find_steps(self, times: Array) -> Array:
        """Return the step of each of times, or EXCLUDED_STEP."""
        index = np.arange(len(self.step_edges) + 1, dtype=np.int32)
        steps = np.where(index % 2, self.first_step + index // 2, EXCLUDED_STEP)
        return steps.take(np.searchsorted(self.step_edges, times, side="right"))

    def parse_column(self, parser: BatchParser, name: str) -> Any:
        """Return column name of the batch of parser, as a Categorical or as numbers."""
        column = parser.batch[name]
        if name not in self.number_columns:
            codes, values = factorize_column(column)
            return pd.Categorical.from_codes(codes, pd.Index(list(values), dtype=object))
        # A query compares floats in their stored precision, and takes infinity for a number.
        is_float = isinstance(column.dtype, np.dtype) and column.dtype.kind == "f"
        return column.to_numpy() if is_float else parser.parse_numbers(name).values

    def parse_rows(self, names: Sequence[str], grader: Grader, batch: Batch) -> SearchRows:
        """Return the SearchRows of batch, with the columns of names and with the cells and amounts of grader."""
        rows = read_batch(batch, self.config, self.parse_options, FormatCounts())
        if rows is None:
            return {}
        columns = {name: self.parse_column(rows.parser, name) for name in names}
        columns[STEP], columns[WEIGHT] = self.find_steps(rows.times), rows.weights
        columns[GRADE], columns[AMOUNT] = grader.extract(rows)
        is_used = (columns[STEP] != EXCLUDED_STEP) & (True if rows.used is None else rows.used)
        is_used &= True if rows.weights is None else rows.weights > 0
        index = slice(None) if is_used.all() else np.flatnonzero(is_used)
        tokens = {
            name: [None, *find_missing_tokens(factorize_column(rows.batch[name])[1])]
            for name in names
            if name in self.number_columns and not self.is_untyped
            if pd.api.types.infer_dtype(rows.batch[name]) in TEXT_KINDS
        }
        return {MISSING_TOKENS: tokens, **{name: data[index] for name, data in columns.items() if data is not None}}


class RowStore:
    """The encoded SearchRows of all tables. They are cached if they fit, and otherwise parsed again for each pass."""

    def __init__(
        self,
        tables: Sequence[tuple[Source, TableReader]],
        grader: Grader,
        profiles: Mapping[str, Profile],
        steps: range,
        row_count: int,
    ) -> None:
        """Fit a feature to each searched column, and grader to the reference.

        Args:
            tables: the monitored table, and then any reference table.
            grader: the unfitted grader.
            profiles: the profile of each searched column.
            steps: the monitored steps, which follow those of the reference.
            row_count: the number of rows in all tables.
        """
        self.tables, self.grader, self.columns, self.steps = tables, grader, list(profiles), steps
        self.features: dict[str, Feature] = {}
        self.cache: list[SearchRows] | None = None
        reader = tables[0][1]
        encoded_bytes = row_count * (len(profiles) + NUMBER_BYTES * (1 + bool(reader.config.weight_column_name)))
        self._fill_cache(encoded_bytes + row_count * NUMBER_BYTES * len(reader.number_columns))
        amounts, *summaries = self.fold(partial(_summarize_rows, self.columns, steps.start))
        special_values = {normalize_name(name): values for name, values in reader.config.special_values.items()}
        is_untyped = any(source.is_untyped for source, _ in tables)
        for (name, profile), sketch, counts in zip(profiles.items(), summaries[::2], summaries[1::2]):
            special = special_values.get(normalize_name(name), ())
            if profile.is_numeric:
                self.features[name] = build_number_feature(profile, sketch, counts, special)
            else:
                self.features[name] = build_category_feature(name, counts, special, is_untyped)
        self.grader = grader.fit(amounts)
        self.cache = self.cache and list(map_in_threads(partial(_encode_rows, self.features, self.grader), self.cache))
        self._fill_cache(encoded_bytes)

    def fold(self, function: Callable[[SearchRows], list]) -> list:
        """Return the elementwise sum of the lists that function makes of each batch."""
        if self.cache:
            return _add_lists(map_in_threads(function, self.cache))
        process = partial(_process_batch, self.columns, self.features, self.grader, function)
        return _add_lists(
            source.fold(reader.build_request(source, self.columns), partial(process, reader), _add_lists)
            for source, reader in self.tables
        )

    def _fill_cache(self, byte_count: int) -> None:
        """Cache the rows if they are local, and are in memory already or need only byte_count."""
        if all(source.is_local and (byte_count <= MAX_CACHE_BYTES or not source.streamed) for source, _ in self.tables):
            (self.cache,) = self.fold(lambda rows: [[rows]])


def _count_formats(batch: Batch) -> dict[str, Any]:
    return {name: parse_numbers(column, None)[1] for name, column in batch.items()}


def _merge_formats(parts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return reduce(merge_format_counts, parts, {})


def _add_lists(parts: Iterable[list]) -> list:
    total: list = []
    for part in filter(None, parts):
        total = [first + second for first, second in zip(total, part)] if total else part
    return total


def _process_batch(
    columns: list[str], features: dict, grader: Grader, function: Callable, reader: TableReader, batch: Batch
) -> list:
    rows = reader.parse_rows(columns, grader, batch)
    return function(_encode_rows(features, grader, rows) if features else rows) if rows else []


def _encode_rows(features: Mapping[str, Feature], grader: Grader, rows: SearchRows) -> SearchRows:
    encoded = {name: feature.encode(rows[name]) for name, feature in features.items()}
    encoded[GRADE] = grader.assign_grades(rows[GRADE], rows.get(AMOUNT))
    return {**encoded, **{key: rows[key] for key in (STEP, WEIGHT) if key in rows}}


def _summarize_rows(columns: Sequence[str], reference_step_count: int, rows: SearchRows) -> list:
    """Return the sketch of the reference's amounts, then a sketch and a Counter of values for each of columns."""
    index, empty = np.flatnonzero(rows[STEP] < reference_step_count), build_sketch(np.zeros(0))
    summaries: list = [build_sketch(rows[AMOUNT].take(index)) if AMOUNT in rows else empty]
    for name in columns:
        if isinstance(rows[name], pd.Categorical):
            summaries += [empty, +Counter(dict(rows[name].value_counts().items()))]
        else:
            summaries += [build_sketch(rows[name].take(index)), Counter(rows[MISSING_TOKENS].get(name, ()))]
    return summaries
