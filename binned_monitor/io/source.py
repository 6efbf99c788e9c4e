"""Source, the interface through which every table is read in batches, and its in-memory implementations."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.threads import MAX_THREADS, map_in_threads
from binned_monitor.parse.rows import Batch as Batch
from binned_monitor.parse.rows import count_rows as count_rows

Summary = TypeVar("Summary")

# Large enough to hide Python's overhead, and small enough for a batch's arrays to stay in the CPU cache.
ROWS_AT_ONCE = 250_000
SAMPLE_ROW_COUNT = 1000
# A shorter pass shows no progress bar.
QUIET_SECONDS = 1


class ReadOptions(NamedTuple):
    """What a job tells the readers."""

    config: JobConfig
    expected_columns: Sequence[str]  # the names that identify the header; some may be absent
    required_columns: Sequence[str]  # those of the timestamp, labels, predictions and weight
    encoding: str | None
    is_monitored: bool  # False for the reference and the outcomes
    is_outcomes: bool = False


class Request(NamedTuple):
    """The columns to read in one pass, by the names that they get in each batch."""

    indices: Mapping[str, int]  # into Source.columns
    decimal_separators: Mapping[str, str]  # of the numeric columns
    verbatim: Sequence[str]  # the columns whose text must not be converted, so that 01 is not 1

    @staticmethod
    def for_verbatim(indices: Mapping[str, int]) -> Request:
        """Return a request for the columns at `indices`, with no conversion of their text."""
        return Request(indices, decimal_separators={}, verbatim=list(indices))


class PendingBatch(NamedTuple):
    """A batch that has not been parsed yet."""

    progress: float  # the proportion of the source up to the end of this batch
    read: Callable[[], Batch]  # may be called from another thread


class Source:
    """A table that can be read many times.

    A reader sets `columns` and implements `iter_batches`. Callers use `map_sample` and `fold`, which also work where
    rows are remote.
    """

    columns: list[Any]
    name: str | None = None  # of the file or directory, without its path
    notes: Sequence[str] = ()  # on what was assumed or skipped; a list that the first scan may extend
    default_decimal_separator: str | None = None  # the one that the file's delimiter implies
    streamed = True  # False if the whole table is in memory
    is_local = True  # whether the rows may be held in this process
    is_untyped = False  # whether every value is stored as text, so that "" is missing and "1" is a number
    max_threads = MAX_THREADS
    max_exact_values: int | None = None  # if set, the source summarises a bin that has more distinct values

    def iter_batches(self, request: Request, is_sample: bool = False) -> Iterator[PendingBatch]:
        """Yield the batches of the columns in `request`, in row order. If `is_sample`, they should be small."""
        raise NotImplementedError

    def read_sample(self, indices: Mapping[str, int]) -> Batch:
        """Return a few verbatim rows of the columns at `indices`, or {} if there are no rows."""
        batches = (batch.read() for batch in self.iter_batches(Request.for_verbatim(indices), is_sample=True))
        return next(filter(count_rows, batches), {})

    def map_sample(self, indices: Mapping[str, int], work: Callable[[Batch], Summary]) -> Summary:
        """Return the result of `work` on a sample of the columns at `indices`."""
        return work(self.read_sample(indices))

    def fold(
        self, request: Request, work: Callable[[Batch], Summary], combine: Callable[[Iterable[Summary]], Summary]
    ) -> Summary:
        """Apply `work` to each batch of `request`, and return `combine` of the summaries.

        On Spark both functions are pickled, and `combine` is also applied to its results.
        """

        def process_batch(batch: PendingBatch) -> tuple[float, Summary]:
            return batch.progress, work(batch.read())

        results = map_in_threads(process_batch, self.iter_batches(request), self.max_threads)
        # Closed here, so that the threads have stopped and the bar is erased before an error is shown.
        with closing(results), closing(_show_progress(results, self.streamed)) as summaries:
            return combine(summaries)


def _show_progress(results: Iterable[tuple[float, Summary]], is_enabled: bool) -> Generator[Summary, None, None]:
    start_time, is_shown = time.monotonic(), False
    try:
        for progress, summary in results:
            if is_enabled and time.monotonic() - start_time > QUIET_SECONDS and sys.stderr.isatty():
                is_shown = True
                bar = "#" * int(30 * progress)
                print(f"\rReading [{bar:<30}] {progress:4.0%}", end="", file=sys.stderr, flush=True)
            yield summary
    finally:
        if is_shown:
            print("\r" + " " * 45 + "\r", end="", file=sys.stderr, flush=True)


class MemorySource(Source):
    """A table of `row_count` rows that is in memory."""

    streamed = False
    row_count: int

    def select_rows(self, rows: slice, request: Request) -> Callable[[], Batch]:
        """Return a function that reads `rows` of the columns in `request`, and may be called from another thread."""
        raise NotImplementedError

    def read_sample(self, indices: Mapping[str, int]) -> Batch:
        request = Request.for_verbatim(indices)
        if self.row_count <= 10 * SAMPLE_ROW_COUNT:
            return self.select_rows(slice(0, self.row_count), request)()
        # From both ends, as a sorted table starts with dates that could have the day or the month first.
        ends = [self.select_rows(rows, request)() for rows in (slice(SAMPLE_ROW_COUNT), slice(-SAMPLE_ROW_COUNT, None))]
        return concatenate_batches(ends)

    def iter_batches(self, request: Request, is_sample: bool = False) -> Iterator[PendingBatch]:
        # Equal slices, in a multiple of the thread count so that no thread finishes alone.
        count = MAX_THREADS * math.ceil(self.row_count / (MAX_THREADS * ROWS_AT_ONCE))
        count = min(count, 1) if self.row_count <= ROWS_AT_ONCE else count
        for index in range(count):
            rows = slice(self.row_count * index // count, self.row_count * (index + 1) // count)
            yield PendingBatch(progress=0, read=self.select_rows(rows, request))


class FrameSource(MemorySource):
    """A pandas DataFrame. The named levels of its index are columns too."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame = reset_named_index(frame)
        self.columns, self.row_count = list(self.frame.columns), len(frame)
        # Indexing a frame is slow, and every batch needs the same columns.
        self._get_column = lru_cache(maxsize=None)(lambda index: frame.iloc[:, index])

    def select_rows(self, rows: slice, request: Request) -> Callable[[], Batch]:
        # Sliced here, as pandas does not promise that one column can be indexed from several threads.
        batch = {
            name: self._get_column(index).iloc[rows.start or 0 : rows.stop] for name, index in request.indices.items()
        }
        for name, column in batch.items():
            column.name = name  # The slice is a new object, so the caller's frame is unchanged.
        return batch.copy


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Return the rows of all `batches`. A column whose dtypes differ becomes objects, so that no value is converted."""
    concatenated = {}
    for name in batches[0] if batches else []:
        columns = [batch[name] for batch in batches]
        if any(column.dtype != columns[0].dtype for column in columns):
            columns = [column.astype(object) for column in columns]
        concatenated[name] = pd.concat(columns, ignore_index=True)
    return concatenated


def reset_named_index(frame: Any) -> Any:
    """Return the pandas or pandas-on-Spark `frame` with the named levels of its index as columns."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


class DerivedSource(Source):
    """Another source, whose batches are transformed where they are read."""

    def __init__(self, inner: Source, columns: list[Any]) -> None:
        self.inner, self.columns = inner, columns
        self.name, self.notes, self.default_decimal_separator = inner.name, inner.notes, inner.default_decimal_separator
        self.streamed, self.max_exact_values = inner.streamed, inner.max_exact_values
        self.is_local, self.is_untyped = inner.is_local, inner.is_untyped

    def translate_request(self, request: Request) -> tuple[Request, Callable[[Batch], Batch]]:
        """Return the request for the inner source, and the function that turns its batches into those of `request`."""
        raise NotImplementedError

    def map_sample(self, indices: Mapping[str, int], work: Callable[[Batch], Summary]) -> Summary:
        inner_request, transform = self.translate_request(Request.for_verbatim(indices))
        return self.inner.map_sample(inner_request.indices, partial(_apply_to_transformed, transform, work))

    def fold(
        self, request: Request, work: Callable[[Batch], Summary], combine: Callable[[Iterable[Summary]], Summary]
    ) -> Summary:
        inner_request, transform = self.translate_request(request)
        return self.inner.fold(inner_request, partial(_apply_to_transformed, transform, work), combine)


def _apply_to_transformed(
    transform: Callable[[Batch], Batch], work: Callable[[Batch], Summary], batch: Batch
) -> Summary:
    return work(transform(batch) if batch else batch)
