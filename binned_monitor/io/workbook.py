"""The reader of xlsx workbooks, which loads one sheet into memory."""

from __future__ import annotations

import warnings
import zipfile
import zlib
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import iterparse

import pandas as pd

from binned_monitor.core.errors import MonitorError, import_extra
from binned_monitor.core.formatting import format_count, format_values
from binned_monitor.core.names import normalize_name, normalize_text
from binned_monitor.io.headers import (
    HEADER_SEARCH_ROWS,
    ROW_ABOVE_HEADER,
    count_matching_columns,
    find_row_above_header,
    score_header,
)
from binned_monitor.io.source import FrameSource, ReadOptions, Source

# Replaces a formula that has no stored value. If it were missing, a row of formulas would be dropped as empty.
UNCALCULATED = "#FORMULA!"
_NAMESPACE = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_READ_ERRORS = (OSError, EOFError, ValueError, TypeError, LookupError, AttributeError, SyntaxError, zlib.error)


class Sheet(NamedTuple):
    """What the first rows of a worksheet show."""

    name: str
    is_visible: bool
    header_index: int
    header_score: tuple[int, int]
    required_column_count: int  # how many required columns its header has, or 0 if it is no table with rows


def open_workbook(path: Path, options: ReadOptions) -> Source:
    """Return a source for the sheet of the workbook at `path` that `options` names, or that has its columns."""
    openpyxl = import_extra("openpyxl", "xlsx")
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            # openpyxl warns of the styles and extensions that it drops, and only values are read here.
            warnings.simplefilter("ignore", UserWarning)
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as workbook:
                sheets = [sheet for worksheet in workbook.worksheets if (sheet := _inspect_sheet(worksheet, options))]
                sheet = _choose_sheet(path, sheets, options)
                rows = _read_rows(workbook[sheet.name])
                uncalculated_count = _fill_absent_values(workbook[sheet.name], rows, sheet.header_index)
    except MonitorError:
        raise
    except (*_READ_ERRORS, zipfile.BadZipFile) as error:
        raise MonitorError(f"{path} cannot be read as a workbook: {error}. Save it again as xlsx.") from error

    header = ["" if name is None else name for name in rows[sheet.header_index]]
    titles, body = rows[: sheet.header_index], list(filter(_has_values, rows[sheet.header_index + 1 :]))
    misplaced_row = find_row_above_header(titles, body)
    if misplaced_row is not None and count_matching_columns(header, options.expected_columns):
        raise MonitorError(f"{path}: line {misplaced_row + 1} of the sheet {sheet.name!r} {ROW_ABOVE_HEADER}.")
    source = FrameSource(pd.DataFrame(body, columns=header, dtype=object))
    if uncalculated_count:
        formulas = format_count(uncalculated_count, "formula")
        source.notes = [f"{path.name} has {formulas} with no stored value, read as {UNCALCULATED}. Recalculate it."]
    return source


def _read_rows(worksheet: Any, max_rows: int | None = None) -> list[list[Any]]:
    """Return the values of the first `max_rows` rows of `worksheet`, padded to one width unless empty."""
    worksheet.reset_dimensions()  # Some writers store wrong ones.
    rows = []
    for values in worksheet.iter_rows(max_row=max_rows, values_only=True):
        row = [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]
        while row and row[-1] is None:
            row.pop()
        rows.append(row)
    width = max(map(len, rows), default=0)
    return [row + [None] * (width - len(row)) if row else row for row in rows]


def _has_values(row: list[Any]) -> bool:
    return any(value is not None and normalize_text(value) for value in row)


def _fill_absent_values(worksheet: Any, rows: list[list[Any]], header_index: int) -> int:
    """Fill the merged ranges and uncalculated formulas in `rows` below `header_index`. Return the count of the latter.

    openpyxl's streaming reader gives None for both, so they are located in the XML of `worksheet`.
    """
    parse_range = import_extra("openpyxl.utils", "xlsx").range_boundaries
    uncalculated_count, width = 0, len(rows[header_index])
    with worksheet._get_source() as xml:
        for _, element in iterparse(xml):
            if element.tag == f"{_NAMESPACE}row":
                for cell in filter(_is_uncalculated, element.iterfind(f"*[{_NAMESPACE}f]")):
                    column, row_number, *_ = parse_range(cell.attrib["r"])
                    if row_number > header_index + 1 and column <= width:
                        rows[row_number - 1] = rows[row_number - 1] or [None] * width
                        rows[row_number - 1][column - 1] = UNCALCULATED
                        uncalculated_count += 1
                element.clear()
            elif element.tag == f"{_NAMESPACE}mergeCell":
                first_column, first_row, last_column, last_row = parse_range(element.attrib["ref"])
                merged_rows = rows[first_row - 1 : last_row] if first_row > header_index + 1 else []
                for row in filter(None, merged_rows if merged_rows and merged_rows[0] else []):
                    for index in range(first_column - 1, min(last_column, len(row))):
                        row[index] = merged_rows[0][first_column - 1]
    return uncalculated_count


def _is_uncalculated(formula_cell: Any) -> bool:
    """Return whether the XML element `formula_cell` has no stored value. Only a text result can be empty."""
    value, value_type = formula_cell.findtext(f"{_NAMESPACE}v"), formula_cell.get("t")
    return value is None if value_type == "str" else not value and value_type != "inlineStr"


def _inspect_sheet(worksheet: Any, options: ReadOptions) -> Sheet | None:
    """Return None for an empty sheet."""
    rows = _read_rows(worksheet, HEADER_SEARCH_ROWS)
    if not any(rows):
        return None
    scores = [score_header([value for value in row if value is not None], options.expected_columns) for row in rows]
    index = scores.index(max(scores))
    # One name alone, such as Date, is often only a title.
    is_table = scores[index][0] > 1 and any(map(_has_values, rows[index + 1 :]))
    required_count = count_matching_columns(rows[index], options.required_columns) if is_table else 0
    return Sheet(worksheet.title, worksheet.sheet_state == "visible", index, scores[index], required_count)


def _choose_sheet(path: Path, sheets: list[Sheet], options: ReadOptions) -> Sheet:
    """Return the sheet that SHEET_NAME names, or the one visible sheet with the most required columns."""
    if not sheets:
        raise MonitorError(f"{path} is empty. It needs at least a header.")
    sheet_name, max_count = options.config.sheet_name, max(sheet.required_column_count for sheet in sheets)
    matching = [sheet for sheet in sheets if sheet.required_column_count == max_count > 0]
    # A reference or a table of outcomes need not have the named sheet.
    for sheet in sheets if options.is_monitored else matching:
        if sheet_name is not None and normalize_name(sheet.name) == normalize_name(sheet_name):
            return sheet
    if sheet_name is not None and options.is_monitored:
        names = format_values((sheet.name for sheet in sheets), 20)
        raise MonitorError(f"SHEET_NAME: {path} has no sheet {sheet_name!r} with values. Choose from {names}.")
    visible = [sheet for sheet in matching if sheet.is_visible]
    if matching and len(visible) != 1:
        names = format_values((sheet.name for sheet in matching), 20)
        raise MonitorError(f"{path} has the job's columns on several or hidden sheets: {names}. Set SHEET_NAME to one.")
    return max(visible or sheets, key=lambda sheet: (sheet.is_visible, sheet.header_score))
