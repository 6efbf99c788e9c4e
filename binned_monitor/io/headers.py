"""Finds columns by name, and the header among the first rows of a CSV file or a sheet."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import find_closest_match, format_values
from binned_monitor.core.names import normalize_name, normalize_text
from binned_monitor.parse.privacy import describe_value, looks_like_identifier

HEADER_SEARCH_ROWS = 200
ROW_ABOVE_HEADER = "looks like a row, but lies above the header. Put the header first, or save each table separately"

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
# Enough to tell 2024-01-31, 2024-W05, 31.01.24, 31 Jan 2024 and Jan2024 from prose.
_DATE = re.compile(r"\d+[-/]W?\d|\d+\.\d+\.\d|\d*[-/. ]?[A-Za-z]{3,9}[-/. ]?\d\d")


def count_matching_columns(header: Iterable[object], expected_columns: Iterable[str]) -> int:
    """Return how many of `expected_columns` are in `header`, ignoring case and spacing."""
    names = set(map(normalize_name, header))
    return sum(normalize_name(name) in names for name in expected_columns)


def find_column_index(name: str, columns: Sequence[object]) -> int | None:
    """Return the index of `name` in `columns`, or None.

    An exact match is preferred to one in another case, and that to one with a space for an underscore.
    """
    normalizers: list[Callable[[object], str]] = [str, lambda text: normalize_text(text).casefold(), normalize_name]
    for normalize in normalizers:
        expected = normalize(name)
        indices = [index for index, column in enumerate(columns) if normalize(column) == expected]
        if len(indices) > 1:
            raise MonitorError(
                f"The table has {len(indices)} columns that could be {name!r}:"
                f" {format_values(columns[index] for index in indices)}. Rename or drop all but one."
            )
        if indices:
            return indices[0]
    return None


def find_column_indices(parameters: Mapping[str, str], columns: Sequence[object], table: str) -> dict[str, int]:
    """Return the index in `columns` of each key of `parameters`, which maps a column to the parameter that names it.

    Raises MonitorError, which names `table`, if a column is absent.
    """
    indices = {name: find_column_index(name, columns) for name in parameters}
    if None in indices.values():
        raise MonitorError(describe_missing_columns(parameters, columns, table))
    return {name: index for name, index in indices.items() if index is not None}


def describe_missing_columns(parameters: Mapping[str, str], columns: Sequence[object], table: str) -> str:
    """Return a message on the keys of `parameters` that are not among the `columns` of `table`."""
    indices = {name: find_column_index(name, columns) for name in parameters}
    used_by = {index: parameters[name] for name, index in indices.items()}
    is_headerless = not count_matching_columns(columns, parameters) and any(map(_looks_like_value, columns))
    lines = []
    for name in (name for name, index in indices.items() if index is None):
        # A column that another parameter uses is no candidate. A parameter's name may be followed by its origin.
        candidates = [
            str(column) for index, column in enumerate(columns) if parameters[name].startswith(used_by.get(index, ""))
        ]
        match = None if is_headerless else find_closest_match(name, candidates)
        suggestion = f" Did you mean {match!r}?" if match else ""
        lines.append(f"{parameters[name]}: {table} has no column {name!r}.{suggestion}")
    if is_headerless:
        lines.append("It seems to have no header, as its first row holds values. Add a row of column names.")
    else:
        lines.append(f"Its columns are {format_values(columns, 60)}.")
    return "\n".join(lines)


def _looks_like_value(name: object) -> bool:
    if type(name) is int and 0 <= name < 1000:
        return False  # pandas numbers the columns of a DataFrame that has no names.
    text = normalize_text(name)
    is_date_or_number = describe_value(text) == repr(text) or _NUMBER.fullmatch(text) is not None
    return is_date_or_number or looks_like_identifier(text) or text.lower() in ("true", "false", "yes", "no")


def score_header(row: Sequence[object], expected_columns: Sequence[str]) -> tuple[int, int]:
    """Return a sort key for `row` as the header: its count of `expected_columns` or, if that is 0, its width."""
    match_count = count_matching_columns(row, expected_columns)
    return match_count, 0 if match_count else len(row)


def classify_fields(fields: Iterable[object]) -> list[str]:
    """Return "number", "date" or "text" for each of `fields`."""
    texts = (str(field).strip(' "\n') for field in fields)
    return ["number" if _NUMBER.fullmatch(text) else "date" if _DATE.match(text) else "text" for text in texts]


def find_row_above_header(titles: Sequence[Sequence[object]], rows: Sequence[Sequence[object]]) -> int | None:
    """Return the index of the first of `titles` that is a data row, as when a file was sorted, or None.

    Such a line has the field types of one of the `rows` below the header, or holds a date like several other titles.
    """
    signatures = list(map(_get_type_signature, titles))
    row_signatures = set(map(_get_type_signature, rows[:20])) if any(signatures) else set()
    for index, signature in enumerate(signatures):
        if signature and (signature in row_signatures or ("date" in signature and signatures.count(signature) > 3)):
            return index
    return None


def _get_type_signature(row: Sequence[object]) -> tuple[str, ...]:
    """Return the types of the fields of `row`, or () if it is too short to be data, like "Exported,2024-05-03"."""
    types = classify_fields(field for field in row if field is not None and str(field).strip())
    return tuple(types) if len(types) > 2 and set(types) != {"text"} else ()
