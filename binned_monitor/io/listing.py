"""Lists the files of a table that is given as paths, directories or glob patterns."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import format_values
from binned_monitor.io.formats import CSV, FORMAT_NAMES, PARQUET, FileFormat, detect_format, strip_compression_suffix
from binned_monitor.io.text_file import DECOMPRESSORS, HEAD_BYTES, TextFile

NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
# The directory of such a table also holds files that later writes replaced, and only its log tells them apart.
TRANSACTION_LOGS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json*"}
METADATA_NAME = re.compile(r"\..*|~\$.*|_[^.=]*|job_parameters\.json|(readme|license)(\.\w+)?|thumbs\.db", re.I)
# Spark and Hive ignore such names, unless they are key=value.
HIDDEN_NAME = re.compile(r"_[^=]*")


class TableFile(NamedTuple):
    """One file of a table."""

    path: Path
    format: FileFormat
    partition_values: Mapping[str, str | None]  # from the key=value directories above it


def expand_paths(names: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Return the paths for `names`, with ~ and glob patterns expanded unless a file has exactly that name."""
    paths: list[Path] = []
    for name in (os.fspath(name) for name in names):
        # Unlike the methods of Path, these functions accept text that cannot be a file name.
        literal = name if os.path.exists(name) else os.path.expanduser(name)
        matches = {Path(literal)} if os.path.exists(literal) else set()
        if not matches and "\0" not in name:
            matches = set(map(Path, glob.glob(literal, recursive=True)))
        if not matches:
            raise MonitorError(f"There is no file {format_values([name], 1, 300)}. Check its name and directory.")
        # The pattern ** also matches the directories that hold other matches.
        paths += sorted(matches.difference(*(path.parents for path in matches)))
    return paths


def list_files(paths: Sequence[Path]) -> tuple[list[TableFile], list[str]]:
    """Return the table's files under `paths`, each once, and the names of what was skipped."""
    is_one_file = len(paths) == 1 and not paths[0].is_dir()
    if is_one_file and _is_earlier_result(paths[0]):
        raise MonitorError(f"{paths[0]} is the result of an earlier run. Give rows, or a file from --save-reference.")
    if is_one_file:
        return [TableFile(paths[0], _detect_file_format(paths[0]) or CSV, {})], []
    for directory in {path if path.is_dir() else path.parent for path in paths}:
        _validate_directory(directory)
    files, skipped = {}, []
    for path in paths:
        if path.is_dir():
            formats = _list_directory(path)
        else:
            formats = {path: None if _is_metadata(path) else _detect_file_format(path) or CSV}
        for entry, file_format in formats.items():
            if file_format:
                files[os.path.realpath(entry)] = TableFile(entry, file_format, _parse_partition_values(entry.parent))
            # A checksum, or an empty file such as _SUCCESS, holds no data.
            elif entry.suffix != ".crc" and not (entry.is_file() and entry.stat().st_size == 0):
                skipped.append(entry.relative_to(path).as_posix() if path.is_dir() else entry.name)
    if not files:
        remedy = f" It skipped {format_values(skipped)}. Name the files to read." if skipped else ""
        raise MonitorError(f"{format_values(paths, max_length=300)} holds no {FORMAT_NAMES} files.{remedy}")
    return list(files.values()), skipped


def _is_metadata(path: Path) -> bool:
    return METADATA_NAME.fullmatch(path.name) is not None or _is_earlier_result(path)


def _is_earlier_result(path: Path) -> bool:
    """Return whether `path` is a result, which the command line writes beside the data by default."""
    head = TextFile(path, None).read_text(HEAD_BYTES) if path.name.endswith("_metrics.json") and path.is_file() else ""
    return head.startswith("[") and '"summary"' in head and '"open_alert_count"' in head


def _detect_file_format(path: Path, suffixless_format: FileFormat = CSV) -> FileFormat | None:
    """Return the format that the suffix of `path` names, `suffixless_format` if it has no suffix, or None."""
    if not path.is_file():
        raise MonitorError(f"{path} is a pipe, a device or a broken link. A table must be a file, to be read again.")
    name = strip_compression_suffix(path)
    # A rotated log has its number or date after its suffix, and Spark may end a name with a counter.
    name = name.with_suffix("") if re.fullmatch(r"\.c?[\d_-]+", name.suffix) else name
    if name.suffix:
        return detect_format(name)
    return CSV if path.suffix.lower() in DECOMPRESSORS else suffixless_format


def validate_not_versioned(directory: object, find_matches: Callable[[str], Iterable[object]]) -> None:
    """Raise MonitorError if `directory` is a Delta, Hudi or Iceberg table. `find_matches` globs a pattern in it."""
    for table_format, log_pattern in TRANSACTION_LOGS.items():
        if list(find_matches(log_pattern)):
            raise MonitorError(
                f"{directory} is a table in the {table_format} format, which also keeps replaced and deleted rows."
                f" Load it with a reader for {table_format}, and give that DataFrame or save it as plain Parquet."
            )


def _validate_directory(directory: Path) -> None:
    """Reject a versioned table, also if `directory` is one of its partitions or Iceberg's data directory."""
    absolute = Path(os.path.abspath(directory))
    for ancestor in (absolute, *absolute.parents):
        validate_not_versioned(ancestor, ancestor.glob)
        if "=" not in ancestor.name and ancestor.name != "data":
            return


def _list_directory(directory: Path) -> dict[Path, FileFormat | None]:
    """Return the format of each entry under `directory`, or None for one to skip."""
    formats = dict(_walk_directory(directory, visited=set()))
    examples = {file_format: path.name for path, file_format in formats.items() if file_format}
    # Either of these is usually the same rows saved twice.
    if len(examples) > 1:
        names = format_values(examples.values())
        raise MonitorError(f"The directory {directory} mixes formats, as in {names}. Name the files to read.")
    for path in filter(formats.get, formats):
        if strip_compression_suffix(path) != path and strip_compression_suffix(path) in formats:
            raise MonitorError(f"{path} lies beside its unpacked copy, so its rows would count twice. Move one.")
    return formats


def _walk_directory(directory: Path, visited: set[str]) -> Iterator[tuple[Path, FileFormat | None]]:
    """Yield the entries at any depth, in order. `visited` stops a cycle of symbolic links."""
    visited.add(os.path.realpath(directory))
    if not os.access(directory, os.R_OK | os.X_OK):
        raise MonitorError(f"{directory} cannot be read. Check its permissions.")
    validate_not_versioned(directory, directory.glob)
    for path in sorted(directory.iterdir()):
        if _is_metadata(path) or HIDDEN_NAME.fullmatch(path.name):
            yield path, None
        elif not path.is_dir():
            yield path, _detect_file_format(path, PARQUET)  # Hive gives its Parquet files no suffix.
        elif os.path.realpath(path) not in visited:
            yield from _walk_directory(path, visited)


def _parse_partition_values(directory: Path) -> dict[str, str | None]:
    """Return the key=value pairs in the absolute path of `directory`. They stay text, so site=01 is not site=1."""
    pairs = (name.split("=", 1) for name in Path(os.path.abspath(directory)).parts if "=" in name)
    return {unquote(key): None if value == NULL_PARTITION_VALUE else unquote(value) for key, value in pairs}
