"""The reader of CSV and TSV files. The job's column names identify the header and the delimiter, and pandas parses.

pandas alone would pad a short row, truncate a long one, and merge all rows between two unmatched quotes, in silence.
So a marker is appended to each line. Unless pandas finds it at the end of one row for each line that is not empty, the
csv module validates that block row by row.
"""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import pandas as pd

from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import format_count
from binned_monitor.core.names import MISSING_TOKENS, normalize_name
from binned_monitor.io.headers import (
    HEADER_SEARCH_ROWS,
    ROW_ABOVE_HEADER,
    classify_fields,
    count_matching_columns,
    find_row_above_header,
    score_header,
)
from binned_monitor.io.source import Batch, PendingBatch, ReadOptions, Request, Source
from binned_monitor.io.text_file import HEAD_BYTES, MAX_ROW_BYTES, SAMPLE_BYTES, Block, TextFile

DELIMITERS = (",", ";", "\t", "|")
MAX_COLUMNS = 500_000
# The first lines are candidates for the header even if they have none of the job's column names.
TITLE_LINES = 10
ROW_END_MARKER = "\x1f"
# An empty row holds only delimiters and these. DOS ends a file with the last one.
PADDING = ' \t"\x1a'
# In standard quoting, a quote after a backslash would be doubled or would end its field.
ESCAPED_QUOTE = re.compile(rb'\\"[^",;\t|\n]')

# Before version 3.1, pandas' default parser can be off in a float's last digit.
_PANDAS_VERSION = tuple(map(int, pd.__version__.split(".")[:2]))
_FLOAT_OPTIONS = {} if _PANDAS_VERSION >= (3, 1) else {"float_precision": "round_trip"}


class DelimitedSource(Source):
    """One CSV or TSV file."""

    is_untyped = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.file = TextFile(path, options.encoding)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        head = next((block.text for block in self.file.iter_blocks(HEAD_BYTES)), b"")
        if not head.strip():
            raise MonitorError(f"{path} is empty. It needs at least a header.")
        lines = [line.decode() for line in islice(io.BytesIO(head), 2 * HEADER_SEARCH_ROWS)]
        longest_line = max(lines, key=len)
        if max(map(longest_line.count, DELIMITERS)) >= MAX_COLUMNS:
            raise MonitorError(f"{path} has a line of more than {MAX_COLUMNS:,} fields. Look for lost line ends.")
        self.columns, self.delimiter, self.first_line = _find_header(lines, options.expected_columns)
        self.default_decimal_separator = "," if self.delimiter == ";" else None

        rows = [row for row, _, _ in _iter_records(lines[self.first_line :], self.delimiter) if "".join(row).strip()]
        titles = [line.split(self.delimiter) for line in lines[: self.first_line - 1]]
        misplaced_row = find_row_above_header(titles, rows)
        if misplaced_row is not None and count_matching_columns(self.columns, options.expected_columns):
            raise self.file.make_line_error(misplaced_row, ROW_ABOVE_HEADER)
        if _has_row_names(rows, self.columns):
            self.columns = ["", *self.columns]
        self.width = _infer_width(rows, self.columns)

    def iter_batches(self, request: Request, is_sample: bool = False) -> Iterator[PendingBatch]:
        for block in self.file.iter_blocks(SAMPLE_BYTES if is_sample else None, self.first_line, _read_quoted_lines):
            yield PendingBatch(block.progress, partial(self._parse_block, block, request))

    def _parse_block(self, block: Block, request: Request) -> Batch:
        # Null padding recurs in other rows. In the last line alone it is what an interrupted write leaves.
        if block.text.endswith(b"\0\n") and block.text.count(b"\0\n") == 1:
            problem = "ends in null characters, so rows may be lost. Export the file again"
            raise self.file.make_line_error(block.first_line + block.line_count - 1, problem)
        frame = self._parse_regular_rows(block.text, block.line_count, request)
        if frame is None:
            text, empty_count = re.subn(rf"\n[ {self.delimiter}]*(?=\n)".encode(), b"", block.text)
            frame = self._parse_regular_rows(text, block.line_count - empty_count, request) if empty_count else None
        if frame is None:
            text = self._select_valid_rows(block)
            if not text:
                return {}
            frame = self._read_csv(text, request)
        # A header line would have made every column text.
        if all(dtype.kind not in "biuf" for dtype in frame.dtypes):
            self._validate_repeated_headers(block)
        return {name: frame[index].rename(name) for name, index in request.indices.items()}

    def _read_csv(self, text: bytes, request: Request, extra_indices: Sequence[int] = ()) -> pd.DataFrame:
        """Return the columns of `request` and those at `extra_indices`, by their indices."""
        separators = {name: value for name, value in request.decimal_separators.items() if name in request.indices}
        # Given a decimal comma, the round-trip parser still takes the point in 1.500 for a decimal point too.
        decimal = "," if "," in separators.values() and self.delimiter != "," and not _FLOAT_OPTIONS else "."
        text_names = {*request.verbatim, *(name for name, value in separators.items() if value != decimal)}
        text_indices = {index for name, index in request.indices.items() if name in text_names}
        read_csv = partial(
            pd.read_csv,
            sep=self.delimiter,
            decimal=decimal,
            names=range(max([self.width - 1, *extra_indices]) + 1),
            index_col=False,
            skipinitialspace=b'"' in text and b' "' in text,
            keep_default_na=False,
            na_values=dict.fromkeys({request.indices[name] for name in separators} - text_indices, MISSING_TOKENS),
            low_memory=False,
            **_FLOAT_OPTIONS,
        )
        frame = read_csv(io.BytesIO(text), usecols=sorted({*request.indices.values(), *extra_indices}))
        # pandas infers text five times as fast as it reads dtype=str, so that is used only where it inferred numbers.
        if converted := sorted(index for index in text_indices if pd.api.types.infer_dtype(frame[index]) != "string"):
            frame[converted] = read_csv(io.BytesIO(text), usecols=converted, dtype=str)
        return frame

    def _parse_regular_rows(self, text: bytes, line_count: int, request: Request) -> pd.DataFrame | None:
        """Return the columns of `request`, or None unless `text` holds `line_count` rows of the right width."""
        if _unescape_quotes(text) != text:
            return None
        unnamed_indices = range(len(self.columns), self.width)
        marked_text = text.replace(b"\n", f"{self.delimiter}{ROW_END_MARKER}\n".encode())
        try:
            frame = self._read_csv(marked_text, request, [*unnamed_indices, self.width])
        except ValueError:
            return None
        is_regular = len(frame) == line_count and frame.pop(self.width).eq(ROW_END_MARKER).all()
        is_regular = is_regular and all(_is_blank(frame.pop(index)).all() for index in unnamed_indices)
        return frame if is_regular and not _has_blank_row(frame) else None

    def _select_valid_rows(self, block: Block) -> bytes:
        """Return the rows of `block` that are not empty. Raises MonitorError unless one style of quoting fits all."""
        errors, has_only_named_fields = [], self.width <= len(self.columns)
        for text in dict.fromkeys([block.text, _unescape_quotes(block.text)]):
            # An unclosed quote takes in the empty line that is added.
            lines = [*io.StringIO(text.decode()), "\n"]
            for fields, start, end in _iter_records(lines, self.delimiter):
                if not "".join(fields).strip(PADDING):
                    lines[start:end] = [""] * (end - start)
                elif end - start == 1 and len(fields) == self.width and has_only_named_fields:
                    continue
                elif problem := self._check_row(fields, lines[start:end], is_unclosed=end == len(lines)):
                    errors.append((block.first_line + start, problem))
                    break
            else:
                return "".join(lines).encode()
        raise self.file.make_line_error(*max(errors))

    def _check_row(self, fields: list[str], lines: list[str], is_unclosed: bool) -> str | None:
        """Return what is wrong with the `fields` that `lines` hold, or None."""
        if is_unclosed or (len(lines) > 1 and _encloses_rows(lines, self.delimiter, self.width)):
            return "opens a quote that its row does not close. Remove the quote, or save the table as Parquet"
        if len(fields) != self.width or "".join(fields[len(self.columns) :]).strip():
            return (
                f"has {format_count(len(fields), 'field')} where {min(self.width, len(self.columns))} are expected."
                " Look for a truncated row, or for unquoted text that holds the delimiter"
            )
        return None

    def _validate_repeated_headers(self, block: Block) -> None:
        """Raise MonitorError if `block` repeats the header in another order, as concatenated files may."""
        header = list(map(normalize_name, self.columns[: self.width]))
        longest_name = max(map(str.strip, self.columns), key=len).encode().lower()
        for index, line in enumerate(block.text.splitlines() if longest_name in block.text.lower() else []):
            if longest_name in line.lower():
                fields = [normalize_name(field.strip('"\ufeff')) for field in line.decode().split(self.delimiter)]
                if set(filter(None, header)) <= set(fields) and fields[: len(header)] != header:
                    problem = "is a header with the columns in another order. Save each table as a separate file"
                    raise self.file.make_line_error(block.first_line + index, problem)


def _unescape_quotes(text: bytes) -> bytes:
    r"""Return `text` with the standard "" for Spark's escaped quote \". An escaped backslash is no escape."""
    if b"\\" not in text:
        return text
    return rb"\\".join(piece.replace(rb"\"", b'""') for piece in text.split(rb"\\"))


def _read_quoted_lines(text: bytes, lines: Iterator[bytes]) -> bytes:
    """Return those of `lines` that close a quote that is open at the end of `text`, up to MAX_ROW_BYTES."""
    unescape = _unescape_quotes if b"\\" in text and ESCAPED_QUOTE.search(text) else bytes
    quote_count, rest = unescape(text).count(b'"') if b'"' in text else 0, bytearray()
    while quote_count % 2 and len(rest) < MAX_ROW_BYTES and (line := next(lines, b"")):
        quote_count += unescape(line).count(b'"')
        rest += line
    return bytes(rest)


def _is_blank(column: pd.Series) -> pd.Series:
    return column.isna() if column.dtype.kind in "biuf" else column.isna() | column.astype(str).str.strip().eq("")


def _has_blank_row(frame: pd.DataFrame) -> bool:
    # Numbers are the fastest to test, so they are first to rule out rows.
    for index in sorted(frame, key=lambda index: frame[index].dtype.kind not in "biuf"):
        is_blank = _is_blank(frame[index])
        if not is_blank.any():
            return False
        frame = frame[is_blank]
    return True


def _encloses_rows(lines: Sequence[str], delimiter: str, width: int) -> bool:
    """Return whether the first of `lines` and a later one are both complete rows, as wrapped prose is not.

    Two rows have a date, or most of their numbers, at the same indices from the start or from the end.
    """
    complete_lines = [line for line in lines if line.count(delimiter) >= width - 1]
    if len(complete_lines) < 2 or complete_lines[0] != lines[0]:
        return False
    first, *others = (classify_fields(line.split(delimiter)) for line in complete_lines)
    for other in others:
        for pairs in (zip(first, other), zip(reversed(first), reversed(other))):
            typed_pairs = [pair for pair in pairs if pair[0] != "text"]
            matches = [first_type for first_type, other_type in typed_pairs if first_type == other_type]
            if "date" in matches or ("date" not in first and 2 * len(matches) > len(typed_pairs)):
                return True
    return False


def _iter_records(lines: Sequence[str], delimiter: str) -> Iterator[tuple[list[str], int, int]]:
    """Yield the fields of each row in `lines`, and the start and the end of its lines."""
    # Before Python 3.11, the csv module rejects a null character. A line of them is lost data, not an empty row.
    reader = csv.reader((line.replace("\0", "?") for line in lines), delimiter=delimiter, skipinitialspace=True)
    start = 0
    for fields in reader:
        yield fields, start, reader.line_num
        start = reader.line_num


def _find_header(lines: Sequence[str], expected_columns: Sequence[str]) -> tuple[list[str], str, int]:
    """Return the header's fields, the delimiter, and the number of `lines` up to the header's end."""
    names, candidates = list(map(normalize_name, expected_columns)), []
    for index, line in enumerate(map(normalize_name, lines[:HEADER_SEARCH_ROWS])):
        for delimiter in DELIMITERS if index < TITLE_LINES or any(name in line for name in names) else ():
            fields, _, line_count = next(_iter_records(lines[index:], delimiter))
            candidates.append((fields, delimiter, index + line_count))
            if names and count_matching_columns(fields, names) == len(names):
                return candidates[-1]
    return max(candidates, key=lambda candidate: score_header(candidate[0], expected_columns))


def _has_row_names(rows: Sequence[list[str]], header: Sequence[str]) -> bool:
    """Return whether `rows` start with a number that has no name in `header`, as R's write.table writes them."""
    names = {row[0] for row in rows if len(row) == len(header) + 1 and re.fullmatch(r"\d+(\.\d+)?", row[0])}
    # If the last field is always empty, it is the extra one.
    return len(names) == len(rows) and any(row[-1].strip() for row in rows)


def _infer_width(rows: Sequence[list[str]], header: Sequence[str]) -> int:
    """Return the number of fields in a row. A trailing delimiter in `header`, or in all `rows`, adds an empty one."""
    named_width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=1)
    widths = Counter(len(row) for row in rows if len(row) >= named_width and not "".join(row[len(header) :]).strip())
    return widths.most_common(1)[0][0] if widths else len(header)
