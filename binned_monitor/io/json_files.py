"""The readers of JSON Lines, which is streamed, and of JSON documents, which are loaded into memory.

Python's parser defines the result. pyarrow's parses a block of JSON Lines wherever it is certain to agree.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, Dict, List

import numpy as np
import pandas as pd

from binned_monitor.config.job_config import WILDCARD
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.names import normalize_name
from binned_monitor.core.threads import MAX_THREADS
from binned_monitor.io.arrow_tables import convert_arrow_columns, flatten_table, import_arrow
from binned_monitor.io.headers import count_matching_columns
from binned_monitor.io.nested_fields import FieldPath, extract_values, iter_paths, select_leaf_paths
from binned_monitor.io.source import Batch, MemorySource, PendingBatch, ReadOptions, Request, Source
from binned_monitor.io.text_file import HEAD_BYTES, SAMPLE_BYTES, Block, TextFile

Records = List[Dict[str, Any]]

HAS_ARROW = find_spec("pyarrow") is not None
# Parsed JSON takes about ten times the space of its text, and is twice as fast while it fits in the CPU cache.
LINES_PER_CHUNK = 500
# The records in this much of each end of a block determine the types that pyarrow expects.
TYPE_SAMPLE_BYTES = 2**13
# Records that use identifiers as keys have an unbounded number of fields.
MAX_FIELDS = 10_000
MAX_EXACT_INTEGER = 2**53
# In order of precedence, for a field whose values have several types.
ARROW_TYPES = {str: "string", bool: "bool", float: "float64", int: "int64"}


def open_json(path: Path, options: ReadOptions) -> Source:
    """Return a source for the JSON Lines file or JSON document at `path`."""
    # The suffix is not enough: ModelOp Center writes JSON Lines as .json, and a list is often saved as .jsonl.
    file = TextFile(path, options.encoding)
    first_line, _, other_lines = file.read_text(HEAD_BYTES).strip().partition("\n")
    first = _parse_objects(first_line.encode())
    paths = select_leaf_paths(iter_paths(first))
    scalars = [".".join(path) for path in paths if not isinstance(extract_values(path, first)[0], list)]
    is_record = first and (other_lines or count_matching_columns(scalars, options.expected_columns))
    if is_record or not (first_line.startswith("[") or ".json" in map(str.lower, path.suffixes)):
        return JsonLinesSource(file, options)
    return JsonDocumentSource(file, options)


def _parse_objects(*texts: bytes) -> Records:
    """Return the JSON objects in `texts`, or [] unless they hold one each."""
    try:
        values = json.loads(b"[%b]" % b",".join(texts))
    except (ValueError, RecursionError):
        return []
    return values if len(values) == len(texts) and set(map(type, values)) <= {dict} else []


def _needs_all_fields(options: ReadOptions) -> bool:
    return WILDCARD in (*options.config.drift_columns, *options.config.search_columns) and not options.is_outcomes


def _list_paths(chunks: Iterable[Records], file: TextFile, options: ReadOptions) -> list[FieldPath]:
    """Return the paths of the fields in `chunks`."""
    paths: dict[FieldPath, None] = {}
    for records in chunks:
        paths.update(dict.fromkeys(iter_paths(records)))
        if _needs_all_fields(options) and len(paths) > MAX_FIELDS:
            raise MonitorError(f'{file.path} has over {MAX_FIELDS:,} fields, too many for "*". Name the columns.')
    return select_leaf_paths(paths)


def _extract_columns(paths: Sequence[FieldPath], request: Request, chunks: Iterable[Records]) -> Batch:
    columns: dict[str, list[Any]] = {name: [] for name in request.indices}
    for records in chunks:
        for name, index in request.indices.items():
            columns[name] += extract_values(paths[index], records)
    return {name: pd.Series(values, name=name, dtype=object) for name, values in columns.items()}


class JsonDocumentSource(MemorySource):
    """A list of records, or any other layout in which DataFrame.to_json keeps the column names."""

    def __init__(self, file: TextFile, options: ReadOptions) -> None:
        text, names = file.read_text(), options.expected_columns
        try:
            self.records = _convert_to_records(json.loads(text), [*names, *(name.split(".")[0] for name in names)])
        except json.JSONDecodeError as error:
            raise file.make_line_error(error.lineno - 1, f"is not valid JSON ({error.msg})") from None
        except (ValueError, TypeError, AttributeError, RecursionError):
            problem = "is not a table, or is nested too deeply"
            raise MonitorError(f"{file.path} {problem}. Save it as a list with an object for each row.") from None
        self.paths, self.row_count = _list_paths([self.records], file, options), len(self.records)
        self.columns = list(map(".".join, self.paths))

    def select_rows(self, rows: slice, request: Request) -> Callable[[], Batch]:
        return partial(_extract_columns, self.paths, request, [self.records[rows]])


def _convert_to_records(document: Any, keys: Sequence[str]) -> Records:
    """Return the rows of `document`, whose layout is told by where the top-level `keys` of a row occur."""
    if isinstance(document, list):
        return [{**row} for row in document]
    match_count, rows = count_matching_columns(document, keys), list(document.values())
    if isinstance(document.get("data"), list) and match_count <= count_matching_columns(["data"], keys):
        return [dict(zip(document["columns"], row)) if isinstance(row, list) else {**row} for row in document["data"]]
    if not match_count and rows and isinstance(rows[0], dict) and count_matching_columns(rows[0], keys):
        return [{**row} for row in rows]
    # As objects, or a long identifier beside a null would be rounded to a float.
    return pd.DataFrame(document, dtype=object).to_dict("records")


class JsonLinesSource(Source):
    """Its columns are the fields of the first records and any expected field, or else the fields of all records."""

    def __init__(self, file: TextFile, options: ReadOptions) -> None:
        self.file = file
        self.paths = _list_paths(self._iter_new_records(options), file, options)
        self.columns = list(map(".".join, self.paths))
        self.max_threads = MAX_THREADS if HAS_ARROW else 1  # Python's parser holds the GIL.

    def _iter_new_records(self, options: ReadOptions) -> Iterator[Records]:
        """Yield the first records, and those that may hold an expected column that earlier ones omit as null."""
        absent, needs_all, has_records = list(options.expected_columns), _needs_all_fields(options), False
        for block in self.file.iter_blocks(HEAD_BYTES):
            if needs_all or not has_records or any(_may_hold_key(block.text.lower(), name) for name in absent):
                records = list(chain.from_iterable(self._iter_records(block)))
                names = list(map(".".join, iter_paths(records))) if absent else []
                absent = [name for name in absent if not count_matching_columns(names, [name])]
                has_records = has_records or bool(records)
                yield records
            if has_records and not absent and not needs_all:
                break

    def iter_batches(self, request: Request, is_sample: bool = False) -> Iterator[PendingBatch]:
        for block in self.file.iter_blocks(SAMPLE_BYTES if is_sample else None):
            yield PendingBatch(block.progress, partial(self._parse_block, block, request))

    def _parse_block(self, block: Block, request: Request) -> Batch:
        paths = {name: self.paths[index] for name, index in request.indices.items()}
        batch = _parse_with_arrow(block, paths, request) if HAS_ARROW else None
        return batch or _extract_columns(self.paths, request, self._iter_records(block))

    def _iter_records(self, block: Block) -> Iterator[Records]:
        lines = block.text.splitlines()
        for start in range(0, len(lines), LINES_PER_CHUNK):
            chunk = lines[start : start + LINES_PER_CHUNK]
            records = _parse_objects(*filter(bytes.strip, chunk))
            for index, line in enumerate([] if records else chunk, block.first_line + start):
                if line.strip() and not _parse_objects(line):
                    raise self.file.make_line_error(index, "is not one complete JSON object, or is nested too deeply")
            yield records


def _may_hold_key(lowercase_text: bytes, name: str) -> bool:
    """Return False if the key for the column `name` is certainly not in `lowercase_text`."""
    key = normalize_name(name).split(".")[-1]
    if not (key.isascii() and key.replace("_", "").isalnum()):
        return True  # Any other character may be written as an escape.
    prefix = "" if "." in name else '"'
    return any(f'{prefix}{variant}"'.encode() in lowercase_text for variant in {key, key.replace("_", " ")})


def _parse_with_arrow(block: Block, paths: Mapping[str, FieldPath], request: Request) -> Batch | None:
    """Return the fields at `paths`, or None if Python's parser must read `block`."""
    arrow, reader, text = import_arrow(), import_arrow("json"), block.text
    first_lines = text[: text.find(b"\n", TYPE_SAMPLE_BYTES) + 1 or None].splitlines()
    sample = _parse_objects(*first_lines, *text[-TYPE_SAMPLE_BYTES:].splitlines()[1:])
    if not sample:
        return None
    # Without a schema, pyarrow would parse every field, and convert some text to timestamps by different rules.
    types = {}
    for name, path in paths.items():
        found = {*map(type, extract_values(path, sample)), float if name in request.decimal_separators else None}
        types[path] = next((ARROW_TYPES[value_type] for value_type in ARROW_TYPES if value_type in found), "string")
    try:
        table = reader.read_json(
            arrow.BufferReader(text),
            reader.ReadOptions(use_threads=False, block_size=len(text) + 1),
            reader.ParseOptions(arrow.schema(_nest_fields(types)), unexpected_field_behavior="ignore"),
        )
        # Only an escape, of half a surrogate pair, can give invalid text.
        table.validate(full=b"\\" in text)
        table = flatten_table(table)
        columns = {name: table[".".join(path)] for name, path in paths.items()}
    except (arrow.ArrowException, UnicodeError, KeyError):
        return None
    floats = [column for name, column in columns.items() if name in request.verbatim and column.type == "float64"]
    may_be_rounded = any((np.abs(column.to_numpy()) >= MAX_EXACT_INTEGER).any() for column in floats)
    # pyarrow also accepts several records on a line.
    return None if may_be_rounded or len(table) != block.line_count else convert_arrow_columns(columns, request)


def _nest_fields(types: Mapping[FieldPath, Any]) -> list[tuple[str, Any]]:
    """Return the Arrow fields, with structs, that have `types` at their paths."""
    fields = []
    for key in dict.fromkeys(path[0] for path in types):
        children = {path[1:]: data_type for path, data_type in types.items() if path[0] == key}
        fields.append((key, children[()] if () in children else import_arrow().struct(_nest_fields(children))))
    return fields
