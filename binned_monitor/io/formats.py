"""The table of file formats. A new format needs a reader that returns a Source, and an entry in FORMATS."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from binned_monitor.core.errors import MonitorError
from binned_monitor.io.arrow_tables import ParquetSource
from binned_monitor.io.delimited import DelimitedSource
from binned_monitor.io.json_files import open_json
from binned_monitor.io.source import ReadOptions, Source
from binned_monitor.io.text_file import DECOMPRESSORS
from binned_monitor.io.workbook import open_workbook


class FileFormat(NamedTuple):
    """A file format and its reader."""

    name: str
    suffixes: tuple[str, ...]
    open_file: Callable[[Path, ReadOptions], Source]
    is_text: bool = False  # if so, a file that holds only whitespace has no rows
    omits_nulls: bool = False  # if so, a file lacks a column whose values are all null


CSV = FileFormat("CSV", (".csv", ".tsv", ".tab", ".psv", ".txt", ".dat"), DelimitedSource, is_text=True)
PARQUET = FileFormat("Parquet", (".parquet", ".parq", ".pq"), ParquetSource)
FORMATS = (
    CSV,
    FileFormat("JSON", (".json", ".jsonl", ".ndjson"), open_json, is_text=True, omits_nulls=True),
    PARQUET,
    FileFormat("xlsx", (".xlsx", ".xlsm"), open_workbook),
)
FORMAT_NAMES = f"{', '.join(file_format.name for file_format in FORMATS[:-1])} or {FORMATS[-1].name}"
UNSUPPORTED_SUFFIX = re.compile(r"\.(xls|xlsb|ods|pkl|feather|orc|avro|zst|7z|rar|tar|tgz)")
# Parquet files are often named for the compression inside them.
COMPRESSION_SUFFIXES = (*DECOMPRESSORS, ".gzip", ".snappy", ".zstd", ".lz4", ".br")


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without a last suffix such as .gz."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path


def detect_format(path: Path) -> FileFormat | None:
    """Return the format that the suffix of `path` names, or None. Raises MonitorError for an unsupported format."""
    suffix = strip_compression_suffix(path).suffix.lower()
    file_format = next((file_format for file_format in FORMATS if suffix in file_format.suffixes), None)
    if file_format is None and UNSUPPORTED_SUFFIX.fullmatch(suffix):
        raise MonitorError(f"{path}: {suffix} files are not read. Save it as {FORMAT_NAMES}.")
    return file_format
