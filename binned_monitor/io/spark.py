"""A Spark DataFrame as a Source, on a classic session or on Spark Connect, and its join with the outcomes.

Only the DataFrame API is used. Executors summarise their partitions with mapInArrow, a shuffle merges the summaries,
and the driver receives them one part at a time. Each task carries this package's source, so executors need not have it.
"""

from __future__ import annotations

import json
import pickle
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial, reduce
from itertools import groupby
from operator import or_
from typing import Any

import numpy as np
import pandas as pd

from binned_monitor.core.errors import MonitorError, import_extra
from binned_monitor.core.names import MISSING_KEYS
from binned_monitor.io.arrow_tables import convert_arrow_columns, gather_tables, import_arrow
from binned_monitor.io.nested_fields import MAX_FIELD_DEPTH, ResolvedSource, has_vector_fields
from binned_monitor.io.outcomes import (
    INTEGER_KEY_PATTERN,
    MIN_INEXACT_KEY,
    ROUNDED_KEY_PATTERN,
    ROUNDED_KEYS_MESSAGE,
    Join,
    JoinCounts,
    load_outcomes,
)
from binned_monitor.io.overlap import MIN_VARIETY_SCORE
from binned_monitor.io.source import ROWS_AT_ONCE, SAMPLE_ROW_COUNT, Batch, Request, Source, Summary, reset_named_index

# A bin's values are summarised to this many twice, before and after the shuffle. Each time a rank moves by at most
# 1/80,000 of the rows, so an AUC, which has two classes, moves by at most 5e-5 in all.
MAX_SHIPPED_VALUES = 40_000
# A large summary is split by time into this many parts, so that no task and no message has to hold all of it.
PART_COUNT = 64
MIN_SPLIT_BYTES = 2**17
# A pickled part travels as rows of this size, which keeps Arrow batches and gRPC messages within their limits.
CHUNK_BYTES = 2**13
CHUNK_SCHEMA = "part long, task long, position long, chunk binary"
# Matches the JSON of a type that Arrow cannot carry, or that holds one. Such a column is read as text.
NON_ARROW_TYPE = re.compile(r'(^|(?<!"name"):)"(interval( year[^"]*| month)?|variant|udt)"')
# The size in bytes of each of Spark's float types.
FLOAT_SIZES = {"float": 4, "double": 8}


def import_functions() -> Any:
    """Return pyspark.sql.functions."""
    return import_extra("pyspark.sql.functions", "spark")


class SparkSource(Source):
    """The columns of `frame`, under the names `columns`."""

    is_local = False
    max_exact_values = MAX_SHIPPED_VALUES

    def __init__(self, frame: Any, columns: list[str]) -> None:
        import_extra("pyarrow", "spark")
        self.frame, self.columns = _number_columns(frame), columns

    def get_column(self, index: int) -> Any:
        """Return the Spark column at `index`."""
        return self.frame[f"c{index}"]

    def map_sample(self, indices: Mapping[str, int], work: Callable[[Batch], Summary]) -> Summary:
        rows = self._select_columns(indices).limit(SAMPLE_ROW_COUNT).coalesce(1)
        task = partial(_summarize_partition, Request.for_verbatim(indices), work, next, 1)
        for summary in _decode_summaries(_map_partitions(rows, task).collect()):
            return summary
        return work({})

    def fold(
        self, request: Request, work: Callable[[Batch], Summary], combine: Callable[[Iterable[Summary]], Summary]
    ) -> Summary:
        task = partial(_summarize_partition, request, work, combine, PART_COUNT)
        chunks = _map_partitions(self._select_columns(request.indices), task)
        shuffled = chunks.repartition("part").sortWithinPartitions("part", "task", "position")
        merged = _map_partitions(shuffled, partial(_merge_parts, combine))
        return combine(_decode_summaries(merged.toLocalIterator()))

    def _select_columns(self, indices: Mapping[str, int]) -> Any:
        return self.frame.selectExpr(*(f"c{index} AS s{order}" for order, index in enumerate(indices.values())))


def _number_columns(frame: Any) -> Any:
    """Rename the columns of `frame` to c0, c1 and so on, so that no user's name is ever parsed as an expression."""
    return frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))


def open_spark_frame(frame: Any) -> SparkSource:
    """Return a source for the Spark or pandas-on-Spark `frame`, with struct fields under their dotted paths."""
    if type(frame).__module__.startswith("pyspark.pandas"):
        frame = reset_named_index(frame).to_spark()
    numbered = _number_columns(frame)
    leaves = [
        leaf
        for index, field in enumerate(frame.schema.fields)
        for leaf in _iter_leaves(numbered[f"c{index}"], field.dataType, [field.name])
    ]
    return SparkSource(numbered.select([column for _, column in leaves]), [name for name, _ in leaves])


def validate_no_repeated_file(frame: Any) -> None:
    """Raise MonitorError if a file of `frame` has exactly the rows of another file, or of all the others.

    This is one pass inside the JVM. The probes of overlap.py would grow with the product of files and timestamps.
    """
    if len(frame.inputFiles()) < 2:
        return
    functions, numbered = import_functions(), _number_columns(frame)
    row_hash = functions.xxhash64(*(numbered[name].cast("string") for name in numbered.columns))
    hashes = numbered.select(functions.input_file_name().alias("url"), row_hash.cast("decimal(20)").alias("hash"))
    # The sum of its rows' hashes identifies a file's content in any order of rows.
    files = hashes.groupBy("url").agg(functions.sum("hash"), functions.approx_count_distinct("hash")).collect()
    file_counts = Counter(int(digest) for _, digest, _ in files)
    total = sum(file_counts.elements())
    for url, digest, distinct_count in sorted(files):
        if distinct_count >= MIN_VARIETY_SCORE and (file_counts[int(digest)] > 1 or 2 * int(digest) == total):
            raise MonitorError(f"{url} repeats rows of other files, so they would count twice. Move the repeats.")


def _iter_leaves(column: Any, data_type: Any, path: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and an Arrow-compatible expression for each field of `column`."""
    if hasattr(data_type, "sqlType"):
        column, data_type = _unwrap_user_type(column, data_type), data_type.sqlType()
    fields = {field.name: field.dataType for field in getattr(data_type, "fields", [])}
    if data_type.typeName() == "struct" and len(path) < MAX_FIELD_DEPTH and not _is_vector_struct(fields):
        for name, field_type in fields.items():
            yield from _iter_leaves(column.getField(name), field_type, [*path, name])
    else:
        yield ".".join(path), column.cast("string") if NON_ARROW_TYPE.search(data_type.json()) else column


def _is_vector_struct(fields: Mapping[str, Any]) -> bool:
    return has_vector_fields(fields) and fields["values"].typeName() == "array"


def _unwrap_user_type(column: Any, data_type: Any) -> Any:
    """Return a `column` of a user-defined type, such as a Spark ML vector, as the struct that stores it."""
    functions = import_functions()
    if hasattr(functions, "unwrap_udt"):
        return functions.unwrap_udt(column)
    # Spark 3.3 has no direct way.
    text = functions.to_json(functions.struct(column.alias("value")))
    return functions.from_json(text, f"value {data_type.sqlType().simpleString()}").getField("value")


def _map_partitions(frame: Any, task: Callable[[Iterator[Any]], Iterator[Any]]) -> Any:
    """Return the chunks that `task` yields for the record batches of each partition of `frame`."""
    package = __name__.partition(".")[0]
    archive = _archive_modules(tuple(sorted(name for name in list(sys.modules) if name.partition(".")[0] == package)))
    pickled_task = import_extra("pyspark.cloudpickle", "spark").dumps(task)

    # Spark pickles a nested function by value, so this one must use nothing from the package.
    def run_task(record_batches: Iterator[Any]) -> Iterator[Any]:
        import importlib.abc
        import importlib.util

        sources = json.loads(zlib.decompress(archive))

        class ArchiveImporter(importlib.abc.SourceLoader):
            monitor_archive = archive

            def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
                return importlib.util.spec_from_loader(name, self) if name in sources else None

            def get_filename(self, name: str) -> str:
                return sources[name][0]

            def get_data(self, path: str) -> bytes:
                return dict(sources.values())[path].encode()

        # A reused worker may have imported another version.
        if not any(getattr(finder, "monitor_archive", None) == archive for finder in sys.meta_path):
            other_finders = [finder for finder in sys.meta_path if not hasattr(finder, "monitor_archive")]
            sys.meta_path[:] = [ArchiveImporter(), *other_finders]
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]
        return pickle.loads(pickled_task)(record_batches)

    return frame.mapInArrow(run_task, CHUNK_SCHEMA)


@lru_cache(maxsize=1)
def _archive_modules(names: tuple[str, ...]) -> bytes:
    """Return compressed JSON that maps each of the imported modules `names` to its file name and source."""
    sources = {}
    for name in names:
        module: Any = sys.modules[name]
        file_name = name.replace(".", "/") + ("/__init__.py" if hasattr(module, "__path__") else ".py")
        sources[name] = file_name, module.__spec__.loader.get_source(name)
    return zlib.compress(json.dumps(sources).encode())


def _summarize_partition(
    request: Request,
    work: Callable[[Batch], Summary],
    combine: Callable[[Iterator[Summary]], Summary],
    part_count: int,
    record_batches: Iterable[Any],
) -> Iterator[Any]:
    """Yield the summary of one partition as the chunks of up to `part_count` parts. This runs on an executor."""
    parts = _pickle_parts(lambda: combine(map(work, _iter_batches(request, record_batches))), part_count)
    for part_index, part in enumerate(parts):
        yield _encode_chunks(part_index, part)


def _merge_parts(combine: Callable[[Iterable[Summary]], Summary], record_batches: Iterable[Any]) -> Iterator[Any]:
    """Yield the chunks of one merged summary for each part in the sorted `record_batches`. This runs on an executor."""
    rows = (row for batch in record_batches for row in zip(*batch.to_pydict().values()))
    for part_index, part_rows in groupby(rows, key=lambda row: row[0]):
        yield _encode_chunks(part_index, *_pickle_parts(partial(combine, _decode_summaries(part_rows)), 1))


def _iter_batches(request: Request, record_batches: Iterable[Any]) -> Iterator[Batch]:
    """Gather Spark's small `record_batches` into batches of about the standard size. The last is empty."""
    instant_type = import_arrow().timestamp("us", "UTC")
    for table in gather_tables(record_batches, ROWS_AT_ONCE):
        # Spark stores an instant and labels it with the session's time zone, which must not change the result.
        columns = {
            name: column.cast(instant_type) if getattr(column.type, "tz", None) else column
            for name, column in zip(request.indices, table.columns)
        }
        yield convert_arrow_columns(columns, request)
    yield {}


def _pickle_parts(summarize: Callable[[], Any], part_count: int) -> list[bytes]:
    """Return the result of `summarize`, pickled in up to `part_count` parts if it has a `split` method.

    A MonitorError is pickled in its stead. If it were raised, Spark would retry the task and wrap it in a Java trace.
    """
    try:
        with np.errstate(all="ignore"):
            summary = summarize()
            if not hasattr(summary, "split"):
                return [pickle.dumps(summary)]
            (summary,) = summary.split(1, MAX_SHIPPED_VALUES)
            pickled = pickle.dumps(summary)
            if part_count == 1 or len(pickled) < MIN_SPLIT_BYTES:
                return [pickled]
            return [pickle.dumps(part) for part in summary.split(part_count, MAX_SHIPPED_VALUES)]
    except MonitorError as error:
        return [pickle.dumps(MonitorError(str(error)))]


def _encode_chunks(part_index: int, pickled: bytes) -> Any:
    """Return `pickled` as a record batch in CHUNK_SCHEMA."""
    task_index = import_extra("pyspark", "spark").TaskContext.get().partitionId()
    chunks = [pickled[start : start + CHUNK_BYTES] for start in range(0, len(pickled), CHUNK_BYTES)]
    columns = [[part_index] * len(chunks), [task_index] * len(chunks), list(range(len(chunks))), chunks]
    return import_arrow().record_batch(columns, ["part", "task", "position", "chunk"])


def _decode_summaries(rows: Iterable[Any]) -> Iterator[Any]:
    """Yield the summary in each run of `rows` in CHUNK_SCHEMA. A pickled error is raised."""
    for _, chunk_rows in groupby(rows, key=lambda row: tuple(row[:2])):
        summary = pickle.loads(b"".join(row[3] for row in chunk_rows))
        if isinstance(summary, MonitorError):
            raise summary
        yield summary


def join_on_spark(predictions: SparkSource, outcomes: ResolvedSource, join: Join, is_monitored: bool) -> SparkSource:
    """Return every row of `predictions` with its label from `outcomes`, and notes on the join if `is_monitored`."""
    functions = import_functions()
    key_index, kept_indices = join.find_prediction_indices(predictions.columns)
    key = _parse_key_column(predictions, key_index)
    rows = predictions.frame.select(key.alias("key"), *map(predictions.get_column, kept_indices))
    label_names = [f"label{index}" for index in range(len(join.labels))]
    if isinstance(outcomes.inner, SparkSource):
        by_key, keyless_count = _select_unique_outcomes(outcomes.inner, join, label_names)
    else:
        labels, keyless_count = load_outcomes(outcomes, join)
        records = labels.astype(object).itertuples(name=None)
        texts = [[None if pd.isna(value) else str(value) for value in record] for record in records]
        by_key = rows.sparkSession.createDataFrame(texts, ", ".join(f"{name} string" for name in ["key", *label_names]))
    joined = rows.join(by_key.withColumn("is_matched", functions.lit(True)), on="key", how="left")
    is_absent = joined["key"].isNotNull() & joined["is_matched"].isNull()
    for name in label_names if join.missing_value is not None else []:
        label = functions.when(is_absent, join.missing_value).otherwise(functions.col(name).cast("string"))
        joined = joined.withColumn(name, label)
    columns = [*(predictions.columns[index] for index in kept_indices), *join.labels]
    source = SparkSource(joined.drop("key", "is_matched"), columns)
    if is_monitored:
        counts = JoinCounts(by_key.count(), by_key.join(rows, on="key", how="left_semi").count(), keyless_count)
        source.notes = join.describe_result(predictions.columns, outcomes.notes, counts)
    return source


def _strip_whitespace(column: Any) -> Any:
    return import_functions().regexp_replace(column.cast("string"), r"^\s+|\s+$", "")


def _is_present(column: Any) -> Any:
    return column.isNotNull() & ~import_functions().lower(_strip_whitespace(column)).isin(sorted(MISSING_KEYS))


def _parse_key_column(source: SparkSource, index: int) -> Any:
    """Return the keys in the column `index` of `source` as text, or null where they are missing."""
    functions, frame = import_functions(), source.frame
    column, type_name = source.get_column(index), frame.schema[index].dataType.typeName()
    text = _strip_whitespace(column)
    is_rounded = text.rlike(ROUNDED_KEY_PATTERN)
    if type_name in FLOAT_SIZES:
        is_rounded = ~functions.isnan(column) & (functions.abs(column) >= MIN_INEXACT_KEY[FLOAT_SIZES[type_name]])
    if type_name in ("string", *FLOAT_SIZES) and frame.where(is_rounded).select(functions.lit(1)).take(1):
        raise MonitorError(ROUNDED_KEYS_MESSAGE)
    if type_name in ("decimal", *FLOAT_SIZES):
        # Spark writes large and small numbers with an exponent.
        text = functions.when(column % 1 == 0, column.cast("decimal(38, 0)").cast("string")).otherwise(text)
    return functions.when(_is_present(column), functions.regexp_replace(text, INTEGER_KEY_PATTERN, "$1"))


def _select_unique_outcomes(outcomes: SparkSource, join: Join, label_names: list[str]) -> tuple[Any, int]:
    """Return a frame with one row of "key" and `label_names` for each key, and the number of rows without a key."""
    functions, indices = import_functions(), join.find_outcome_indices(outcomes.columns)
    labels = [outcomes.get_column(indices[label]) for label in join.labels]
    outcome = functions.struct(*(column.alias(name) for column, name in zip(labels, label_names)))
    rows = outcomes.frame.select(
        _parse_key_column(outcomes, indices[join.key]).alias("key"),
        functions.when(reduce(or_, map(_is_present, labels)), outcome).alias("outcome"),
    )
    distinct = functions.sort_array(functions.collect_set("outcome")).alias("outcomes")
    by_key = rows.where("key IS NOT NULL").groupBy("key").agg(distinct)
    # Only the distinct sets of labels that have one key reach the driver, which knows that 1 and true agree.
    repeated = by_key.where("size(outcomes) > 1").groupBy("outcomes").count().toLocalIterator()
    if conflicts := sum(count for values, count in repeated if len(set(map(join.normalize_outcome, values))) > 1):
        raise join.make_conflict_error(conflicts)
    unique = by_key.select("key", functions.array_max("outcomes").alias("outcome"))
    return unique.select("key", "outcome.*"), rows.where("key IS NULL").count()
