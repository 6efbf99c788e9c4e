"""Arrow tables and Parquet files as sources, and the conversion of Arrow columns to pandas without changing a value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from binned_monitor.core.errors import MonitorError, import_extra
from binned_monitor.io.nested_fields import has_vector_fields
from binned_monitor.io.source import (
    ROWS_AT_ONCE,
    SAMPLE_ROW_COUNT,
    Batch,
    MemorySource,
    PendingBatch,
    ReadOptions,
    Request,
    Source,
)

# Text that takes fewer bytes a row is stored as a dictionary, and is read in half the time as categories.
MAX_CATEGORY_BYTES = 2


def import_arrow(submodule: str | None = None) -> Any:
    """Return pyarrow, or its `submodule`."""
    return import_extra(f"pyarrow.{submodule}" if submodule else "pyarrow", "parquet")


def gather_tables(record_batches: Iterable[Any], min_rows: int) -> Iterator[Any]:
    """Yield `record_batches` as tables, of which all but the last have at least `min_rows`."""
    pending = []
    for record_batch in record_batches:
        pending.append(record_batch)
        if sum(map(len, pending)) >= min_rows:
            yield import_arrow().Table.from_batches(pending)
            pending = []
    if pending:
        yield import_arrow().Table.from_batches(pending)


def flatten_table(table: Any) -> Any:
    """Return `table` with each field of a struct as a column under its dotted path. A vector stays one column."""
    leaves = [leaf for name, column in zip(table.schema.names, table.columns) for leaf in _iter_leaves(name, column)]
    return import_arrow().table([column for _, column in leaves], names=[name for name, _ in leaves])


def _iter_leaves(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    if import_arrow().types.is_struct(column.type) and not _is_vector_type(column.type):
        for field, child in zip(column.type, column.flatten()):
            yield from _iter_leaves(f"{name}.{field.name}", child)
    else:
        yield name, column


def _is_vector_type(data_type: Any) -> bool:
    fields = {field.name: field.type for field in data_type} if import_arrow().types.is_struct(data_type) else {}
    return has_vector_fields(fields) and hasattr(fields["values"], "value_type")


def convert_arrow_columns(columns: Mapping[str, Any], request: Request) -> Batch:
    """Return the Arrow `columns`, by name, as the batch that `request` asks for."""
    batch = {}
    for name, column in columns.items():
        try:
            batch[name] = _convert_to_series(column, is_verbatim=name in request.verbatim)
        except (import_arrow().ArrowException, ValueError) as error:
            raise MonitorError(
                f"Column {name!r} has the type {column.type}, which cannot be read. Store it as text or numbers."
            ) from error
        batch[name].name = name
    return batch


def _convert_to_series(column: Any, is_verbatim: bool) -> pd.Series:
    arrow = import_arrow()
    column = _cast_to_plain_type(column, is_verbatim)
    if arrow.types.is_integer(column.type) and column.null_count and is_verbatim:
        # Beside a null they would become floats, in which integers above 2**53 collide.
        nullable = pd.UInt64Dtype() if column.type == arrow.uint64() else pd.Int64Dtype()
        return pd.Series(nullable.__from_arrow__(column.cast(nullable.name.lower())))
    try:
        return column.to_pandas(integer_object_nulls=arrow.types.is_nested(column.type))
    except arrow.ArrowInvalid:
        # pandas 1 has only nanoseconds, which do not reach a placeholder such as the year 9999.
        return column.to_pandas(timestamp_as_object=True)


def _cast_to_plain_type(column: Any, is_verbatim: bool) -> Any:
    arrow, data_type = import_arrow(), column.type
    if arrow.types.is_dictionary(data_type):
        if data_type.value_type == arrow.string() and arrow.types.is_signed_integer(data_type.index_type):
            return column
        chunks = getattr(column, "chunks", [column])
        return arrow.chunked_array(_cast_to_plain_type(chunk.dictionary, True).take(chunk.indices) for chunk in chunks)
    if arrow.types.is_date(data_type):
        return column.cast(arrow.timestamp("ms"))
    if arrow.types.is_decimal(data_type):
        with suppress(arrow.ArrowInvalid):
            return column.cast(arrow.int64())
        # Through text, as the direct cast does not round to the nearest float.
        return column if is_verbatim else column.cast(arrow.string()).cast(arrow.float64())
    if str(data_type) == "string_view":
        return column.cast(arrow.large_string())
    if getattr(data_type, "extension_name", None) == "arrow.uuid":
        return arrow.array([value and str(value) for value in column.to_pylist()], arrow.string())
    return column


class ParquetSource(Source):
    """One Parquet file. Only the requested columns are decoded."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        # pandas registers its period type with Arrow on first conversion. Until then periods are read as integers.
        import_arrow().array(pd.PeriodIndex([], freq="D").array)
        with self._open_file() as file:
            self.metadata = file.metadata
            self.columns = flatten_table(import_arrow().Table.from_batches([], file.schema_arrow)).column_names

    @contextmanager
    def _open_file(self, categorical_columns: Sequence[str] = ()) -> Iterator[Any]:
        parquet = import_arrow("parquet")
        try:
            with parquet.ParquetFile(
                self.path.resolve(),
                # Reading ahead would hold the whole file for a slow consumer.
                pre_buffer=False,
                # In nanoseconds, the year 9999 in Spark's timestamps would overflow to 1816.
                coerce_int96_timestamp_unit="us",
                read_dictionary=list(categorical_columns),
            ) as file:
                yield file
        except (import_arrow().ArrowException, OSError, ValueError) as error:
            raise MonitorError(f"{self.path} cannot be read as Parquet: {str(error).strip()}") from error

    def iter_batches(self, request: Request, is_sample: bool = False) -> Iterator[PendingBatch]:
        if not self.metadata.num_rows:
            return
        names = list(dict.fromkeys(self.columns[index] for index in request.indices.values()))
        group, rows_read, batch_size = self.metadata.row_group(0), 0, SAMPLE_ROW_COUNT if is_sample else ROWS_AT_ONCE
        small_columns = [
            column.path_in_schema
            for column in map(group.column, range(group.num_columns))
            if column.total_uncompressed_size < MAX_CATEGORY_BYTES * group.num_rows
        ]
        with self._open_file([name for name in names if name in small_columns and "." not in name]) as file:
            # With categories, pyarrow also ends a batch at each row group. Gathering copies, so half a batch will do.
            for rows in gather_tables(file.iter_batches(batch_size, columns=names), batch_size // 2):
                rows_read += rows.num_rows
                yield PendingBatch(rows_read / self.metadata.num_rows, partial(self._convert_rows, rows, request))

    def _convert_rows(self, rows: Any, request: Request) -> Batch:
        table = flatten_table(rows)
        columns = {}
        for name, index in request.indices.items():
            # A name that the file repeats selects all its columns, in their order.
            copies = table.schema.get_all_field_indices(self.columns[index])
            columns[name] = table.column(copies[self.columns[:index].count(self.columns[index])])
        return convert_arrow_columns(columns, request)


class ArrowSource(MemorySource):
    """An Arrow table in memory. Only the requested columns are converted."""

    def __init__(self, table: Any) -> None:
        self.table = flatten_table(table)
        self.columns, self.row_count = self.table.column_names, len(table)

    def select_rows(self, rows: slice, request: Request) -> Callable[[], Batch]:
        columns = {name: self.table.column(index)[rows] for name, index in request.indices.items()}
        return partial(convert_arrow_columns, columns, request)


def open_arrow_table(data: Any) -> Source:
    """Return a source for `data`: a Polars frame, an Arrow table, or any object that exports an Arrow stream."""
    arrow = import_arrow()
    try:
        if hasattr(data, "collect"):  # Polars' LazyFrame
            data = data.collect()
        if hasattr(data, "scanner"):  # Arrow's Dataset
            data = data.to_table()
        table = data.to_arrow() if hasattr(data, "to_arrow") else data
        return ArrowSource(table if isinstance(table, (arrow.Table, arrow.RecordBatch)) else arrow.table(table))
    except (arrow.ArrowException, TypeError, ValueError) as error:
        raise MonitorError(f"This {type(data).__name__} is not a table. Give a table with named columns.") from error
