"""Several files as one table: columns matched by name, key=value directories, and one way of writing each value.

The scan infers one format for all rows. So where files disagree, each is converted by its format before the scan.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial, reduce
from itertools import combinations
from pathlib import Path
from typing import Any, Callable, NamedTuple, Tuple

import numpy as np
import pandas as pd

from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import format_count, format_values
from binned_monitor.core.names import normalize_name
from binned_monitor.io.headers import count_matching_columns
from binned_monitor.io.listing import TableFile, expand_paths, list_files
from binned_monitor.io.overlap import ProbeCounter
from binned_monitor.io.source import (
    Batch,
    PendingBatch,
    ReadOptions,
    Request,
    Source,
    Summary,
    concatenate_batches,
    count_rows,
)
from binned_monitor.io.text_file import HEAD_BYTES, TextFile
from binned_monitor.parse.format_counts import NumberFormatCounts, merge_format_counts
from binned_monitor.parse.numbers import SeparatorChoice, choose_decimal_separators, parse_numbers
from binned_monitor.parse.time_formats import collect_format_notes, get_ambiguous_format_error
from binned_monitor.parse.time_text import DAY_FIRST, MONTH_FIRST
from binned_monitor.parse.timestamps import parse_timestamps

# The normalised name, the exact name if a file has two that normalise alike, and the index among duplicates.
ColumnKey = Tuple[str, str, int]

# The first rows of each file show its formats, and are the probes for repeated rows.
SAMPLE_ROWS_PER_FILE = 200
# Includes the overhead of a compressed file.
MAX_EMPTY_FILE_BYTES = 1000
# A file is asked for its first column under this name when only its row count is needed.
_ANY_COLUMN = "\0any"


class Conversions(NamedTuple):
    """How one column is converted in each file."""

    converters: dict[Path, Callable[[pd.Series], pd.Series]]  # empty if the files agree
    notes: list[str]


def reconcile_time_formats(column: str, samples: Mapping[Path, pd.Series], config: JobConfig) -> Conversions:
    """Return the conversions of the timestamp `column`, for the files whose `samples` fit only one format.

    The order of day and month is left to the scan, which sees all rows.
    """
    parse = partial(parse_timestamps, zone=config.timezone, keep_epoch=True)
    counts, formats = {}, {}
    for path, values in samples.items():
        if config.timestamp_format and parse(values, config.timestamp_format)[1].formats:
            formats[path] = frozenset([config.timestamp_format])
        else:
            counts[path] = parse(values)[1]
            formats[path] = frozenset(DAY_FIRST if name == MONTH_FIRST else name for name in counts[path].formats)

    def convert_timestamps(time_format: str, values: pd.Series) -> pd.Series:
        return pd.Series(parse(values, inferred_format=time_format)[0].values.view("M8[us]"), values.index, name=column)

    conversions = Conversions({}, [])
    for path in counts if _find_conflicts(formats) else []:
        has_one_format = len(formats[path]) == 1 and DAY_FIRST not in formats[path]
        if has_one_format and get_ambiguous_format_error(column, counts[path]) is None:
            conversions.converters[path] = partial(convert_timestamps, *formats.pop(path))
            conversions.notes.extend(collect_format_notes(column, counts[path]))
    for first, second in _find_conflicts(formats):
        raise MonitorError(f"{first} and {second} write the times in {column!r} differently. Write them all one way.")
    return conversions


def _find_conflicts(formats: dict[Path, frozenset[str]]) -> list[tuple[Path, Path]]:
    """Return pairs of files that have no format in common."""
    examples = {names: path for path, names in formats.items() if names}
    return [(examples[first], examples[second]) for first, second in combinations(examples, 2) if not first & second]


def reconcile_decimal_separators(
    column: str, samples: Mapping[Path, pd.Series], defaults: Mapping[Path, str | None], config: JobConfig
) -> Conversions:
    """Return the conversions of the numeric `column`, if its `samples` show different decimal separators.

    A file whose sample is ambiguous follows the files whose delimiter implies the same one of `defaults`.
    """
    if not any("," in "".join(map(str, values.tolist())) for values in samples.values()):
        return Conversions({}, [])

    def choose_separator(counts: NumberFormatCounts, default: str | None) -> SeparatorChoice:
        return choose_decimal_separators({column: counts}, given=config.decimal_mark, default=default)[column]

    counts = {path: parse_numbers(values, None)[1] for path, values in samples.items()}
    choices = {}
    for default in {defaults[path] for path in samples}:
        group = {path: counts[path] for path in samples if defaults[path] == default}
        pooled_choice = choose_separator(reduce(merge_format_counts, group.values()), default)
        for path, file_counts in group.items():
            choice = choose_separator(file_counts, default)
            choices[path] = choice if file_counts.separators.unambiguous and not choice.undecided else pooled_choice
    affected = [path for path in samples if counts[path].separators.unambiguous or counts[path].separators.ambiguous]
    if len({choices[path].separator for path in affected}) < 2:
        return Conversions({}, [])
    for path in affected:
        if choices[path].undecided:
            raise MonitorError(
                f"In {path}, the numbers in {column!r} are ambiguous, and other files have a decimal comma."
                " Set DECIMAL_MARK to this file's decimal separator, or write all the files one way."
            )
    note = f"In column {column!r}, some files were read with a decimal comma and others with a decimal point."
    return Conversions({path: partial(_convert_numbers, choice.separator) for path, choice in choices.items()}, [note])


def _convert_numbers(decimal_separator: str, values: pd.Series) -> pd.Series:
    numbers, _ = parse_numbers(values, decimal_separator)
    # As infinity, a value that is not a number is still counted as unreadable.
    floats = numbers.values if numbers.unreadable is None else np.where(numbers.unreadable, np.inf, numbers.values)
    return pd.Series(floats, index=values.index, name=values.name)


def open_files(names: Sequence[str | os.PathLike[str]], options: ReadOptions) -> Source:
    """Return the files, directories and glob patterns in `names` as one source."""
    paths = expand_paths(names)
    files, skipped = list_files(paths)
    is_single = len(files) == 1 and not files[0].partition_values
    source = files[0].format.open_file(files[0].path, options) if is_single else DatasetSource(files, options)
    others = f" and {format_count(len(paths) - 1, 'other')}" if len(paths) > 1 else ""
    source.name = Path(os.path.abspath(paths[0])).name + others
    if skipped:
        source.notes = [*source.notes, f"Skipped, as no part of the table: {format_values(skipped, 50)}."]
    return source


def _is_empty(file: TableFile, options: ReadOptions) -> bool:
    """Return whether `file` has no header and no rows. Spark then writes no bytes, and pandas a line end or ""."""
    size = file.path.stat().st_size
    is_small_text = file.format.is_text and size <= MAX_EMPTY_FILE_BYTES
    return is_small_text and not (size and TextFile(file.path, options.encoding).read_text(HEAD_BYTES).strip(' \t\n"'))


class _Part(Source):
    """One file of a dataset, read by the dataset's column indices. A column that it lacks is null."""

    def __init__(self, file: TableFile, options: ReadOptions) -> None:
        self.file, self.path, self.source = file, file.path, file.format.open_file(file.path, options)
        stored = self.source.columns
        self.columns = [*stored, *(key for key in file.partition_values if not count_matching_columns(stored, [key]))]
        self.keys = _index_column_keys(self.columns)
        self.indices: list[int] = []  # into `columns` for each column of the dataset, or -1

    def iter_batches(self, request: Request, is_sample: bool = False) -> Iterator[PendingBatch]:
        indices = {name: self.indices[index] for name, index in request.indices.items()}
        stored = {name: index for name, index in indices.items() if 0 <= index < len(self.source.columns)}
        for batch in self.source.iter_batches(request._replace(indices=stored or {_ANY_COLUMN: 0}), is_sample):
            yield batch._replace(read=partial(self._add_constants, indices, batch))

    def _add_constants(self, indices: Mapping[str, int], pending: PendingBatch) -> Batch:
        batch = pending.read()
        row_count = count_rows(batch)
        for name in indices.keys() - batch.keys():
            value = self.file.partition_values.get(self.columns[indices[name]]) if indices[name] >= 0 else None
            constant = pd.Series([value], name=name, dtype=object if value is None else "category")
            batch[name] = constant.repeat(row_count).reset_index(drop=True)
        return {name: batch[name] for name in indices if row_count}


class DatasetSource(Source):
    """The rows of `files`, in order. Its columns are the union of theirs and of their partition keys."""

    def __init__(self, files: Sequence[TableFile], options: ReadOptions) -> None:
        self.config = options.config
        parts = [_Part(file, options) for file in [file for file in files if not _is_empty(file, options)] or files]
        self.parts = [part for part in parts if part.source.columns]
        names: dict[ColumnKey, Any] = {}
        for part in self.parts:
            names.update({key: part.columns[index] for key, index in part.keys.items() if key not in names})
        self.columns = list(names.values())
        required = [name for name in options.required_columns if count_matching_columns(self.columns, [name])]
        for part in self.parts:
            _validate_columns(part, required)
            # If another file repeats a column, one copy serves for both.
            part.indices = [part.keys.get(key, part.keys.get((*key[:2], 0), -1)) for key in names]
        separators = {part.source.default_decimal_separator for part in self.parts}
        self.default_decimal_separator = separators.pop() if len(separators) == 1 else None
        self.max_threads = min(part.source.max_threads for part in parts)
        self.is_untyped = all(part.source.is_untyped for part in parts)
        self.notes: list[str] = [note for part in parts for note in part.source.notes]
        self.read_samples = lru_cache(maxsize=1)(self._read_samples)
        self.conversions: dict[str, Conversions] = {}  # by column
        self.may_overlap = len(self.parts) > 1 and not options.is_outcomes
        self.probe_counter: ProbeCounter | None = None  # set during a pass that looks for repeated rows

    def _read_samples(self, indices: frozenset[tuple[str, int]]) -> dict[Path, Batch]:
        """Return the first rows of each file that has any, in the columns that `indices` pairs with their names."""
        samples = ((part.path, part.read_sample(dict(indices))) for part in self.parts)
        return {
            path: {name: column.iloc[:SAMPLE_ROWS_PER_FILE].copy() for name, column in sample.items()}
            for path, sample in samples
            if sample
        }

    def read_sample(self, indices: Mapping[str, int]) -> Batch:
        # From the first and the last file that have rows, as later files may have more columns.
        self._reconcile_columns(indices, indices)
        samples = list(self.read_samples(frozenset(indices.items())).items())
        return concatenate_batches([self._convert_batch(*item, indices) for item in samples[:1] + samples[1:][-1:]])

    def fold(
        self, request: Request, work: Callable[[Batch], Summary], combine: Callable[[Iterable[Summary]], Summary]
    ) -> Summary:
        # The first pass that reads the timestamps also screens for repeated rows. Only a candidate costs another pass.
        time_name = self.config.timestamp_column
        time_index = request.indices.get(time_name)
        if not self.may_overlap or (time_index is None and count_matching_columns(self.columns, [time_name])):
            return super().fold(request, work, combine)
        self.probe_counter = ProbeCounter(self.read_samples(frozenset(request.indices.items())), time_name, True)
        summary = super().fold(request, work, combine)
        if self.probe_counter.find_overlap():
            # An unnamed column is an index, which two exports of the same rows may number differently.
            shared = {
                "\0time" if index == time_index else f"\0{index}": index
                for index, column in enumerate(self.columns)
                if normalize_name(column) and all(part.indices[index] >= 0 for part in self.parts)
            }
            self.probe_counter = ProbeCounter(self.read_samples(frozenset(shared.items())), "\0time", False)
            super().fold(Request(shared, {}, []), count_rows, lambda row_counts: sum(row_counts))
            if overlap := self.probe_counter.find_overlap():
                raise MonitorError(f"{overlap}, so they would count twice. Move them, or name only the files to read.")
        self.may_overlap, self.probe_counter = False, None
        return summary

    def iter_batches(self, request: Request, is_sample: bool = False) -> Iterator[PendingBatch]:
        parsed = request.indices.keys() & {self.config.timestamp_column, *request.decimal_separators}
        self._reconcile_columns(parsed, request.indices)
        notes = [note for name in sorted(parsed) for note in self.conversions[name].notes]
        for name, index in request.indices.items():
            if absent := [part.path.name for part in self.parts if part.indices[index] < 0]:
                files = format_count(len(absent), "file")
                notes.append(f"Column {name!r} is missing in {files} without it: {format_values(absent, 3)}.")
        self.notes[:] = dict.fromkeys([*self.notes, *notes])

        def read_batch(path: Path, pending: PendingBatch) -> Batch:
            batch = pending.read()
            if self.probe_counter:
                self.probe_counter.add_batch(path, batch)
            return self._convert_batch(path, batch, parsed)

        for order, part in enumerate(self.parts):
            converted = [name for name in parsed if part.path in self.conversions[name].converters]
            for batch in part.iter_batches(request._replace(verbatim=[*request.verbatim, *converted])):
                yield PendingBatch((order + batch.progress) / len(self.parts), partial(read_batch, part.path, batch))

    def _reconcile_columns(self, names: Iterable[str], indices: Mapping[str, int]) -> None:
        """Decide the conversions of the columns `names`, which are among those at `indices`."""
        defaults = {part.path: part.source.default_decimal_separator for part in self.parts}
        for name in sorted(names - self.conversions.keys()):
            samples = {path: sample[name] for path, sample in self.read_samples(frozenset(indices.items())).items()}
            if name == self.config.timestamp_column:
                self.conversions[name] = reconcile_time_formats(name, samples, self.config)
            else:
                self.conversions[name] = reconcile_decimal_separators(name, samples, defaults, self.config)

    def _convert_batch(self, path: Path, batch: Batch, names: Iterable[str]) -> Batch:
        converters = {name: self.conversions[name].converters.get(path) for name in batch.keys() & names}
        return {**batch, **{name: convert(batch[name]) for name, convert in converters.items() if convert}}


def _index_column_keys(columns: Sequence[Any]) -> dict[ColumnKey, int]:
    """Return the index of each of `columns` by the key that identifies it in every file."""
    variant_counts = Counter(map(normalize_name, set(map(str, columns))))
    duplicate_counts: Counter[str] = Counter()
    indices = {}
    for index, name in enumerate(map(str, columns)):
        normalized = normalize_name(name)
        indices[normalized, name if variant_counts[normalized] > 1 else "", duplicate_counts[name]] = index
        duplicate_counts[name] += 1
    return indices


def _validate_columns(part: _Part, required_columns: Sequence[str]) -> None:
    """Raise MonitorError if `part` has rows without one of `required_columns`. A line with none may be a row."""
    absent = [name for name in required_columns if not count_matching_columns(part.columns, [name])]
    # In a format that omits nulls, a week whose labels have not arrived has no label column.
    may_lack = len(absent) < len(required_columns) and part.file.format.omits_nulls
    if absent and not may_lack and (absent == required_columns or part.source.read_sample({_ANY_COLUMN: 0})):
        raise MonitorError(f"{part.path} has no column {absent[0]!r}, which other files have. Correct it or move it.")
