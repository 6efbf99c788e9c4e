"""Left-joins labels from a table of outcomes to the predictions. The outcomes are held in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import chain
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from binned_monitor.core.arrays import Array
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import format_count
from binned_monitor.core.names import MISSING_KEYS, decode_bytes, make_binary_key, make_class_key, normalize_name
from binned_monitor.core.tasks import Task
from binned_monitor.io.headers import count_matching_columns, find_column_indices
from binned_monitor.io.source import Batch, DerivedSource, Request, Source, Summary, concatenate_batches, count_rows

MAX_OUTCOMES = 20_000_000
# By its size in bytes, the magnitude from which a float may stand for several integers.
MIN_INEXACT_KEY = {4: 2**24, 8: 2**53}
# A table with a missing key stores integers as floats, and writes 7 as 7.0.
INTEGER_KEY_PATTERN = r"^(-?\d+)\.0+$"
# How a long number is written after a spreadsheet or a float has rounded it.
ROUNDED_KEY_PATTERN = r"^-?\d[.,]\d+[eE]\+\d\d$"
ROUNDED_KEYS_MESSAGE = (
    "JOIN_COLUMN_NAME: the keys are long numbers that were rounded, as floats or by a spreadsheet, so different keys"
    " may have merged. Save and load them as text."
)
# The key's name in a batch, which no column has.
_KEY = "\0key"


class JoinCounts(NamedTuple):
    """How the outcomes matched the predictions."""

    keys: int
    matched_keys: int
    keyless_rows: int


class Join(NamedTuple):
    """What a job takes from its outcomes."""

    key: str
    labels: Sequence[str]
    task: Task
    missing_value: str | None  # the label of a prediction whose key is not in the outcomes

    def find_outcome_indices(self, columns: Sequence[object]) -> dict[str, int]:
        """Return the indices of the key and the labels among the outcomes' `columns`."""
        parameters = {self.key: "JOIN_COLUMN_NAME", **dict.fromkeys(self.labels, "LABEL_COLUMN_NAME")}
        return find_column_indices(parameters, columns, "the table of outcomes")

    def find_prediction_indices(self, columns: Sequence[object]) -> tuple[int, list[int]]:
        """Return the index of the key among the predictions' `columns`, and those of all columns but the labels."""
        indices = find_column_indices({self.key: "JOIN_COLUMN_NAME"}, columns, "the table of predictions")
        kept = [index for index, column in enumerate(columns) if not count_matching_columns([column], self.labels)]
        return indices[self.key], kept

    def normalize_outcome(self, values: Iterable[object]) -> tuple[str, ...] | None:
        """Return the canonical form of one row's label `values`, or None if all are missing."""
        make_key = make_class_key if self.task.is_classification and not self.task.is_binary else make_binary_key
        labels = tuple("" if normalize_name(value) in MISSING_KEYS else make_key(value) for value in values)
        return labels if any(labels) else None

    def make_conflict_error(self, key_count: int, location: str = "") -> MonitorError:
        """Return the error for `key_count` keys with different outcomes. A key may be personal, so none is quoted."""
        return MonitorError(
            f"The table of outcomes has different outcomes for {format_count(key_count, 'key')} in"
            f" {self.key!r}{location}. Keep one outcome for each key, such as the latest."
        )

    def describe_result(self, columns: Sequence[object], outcome_notes: Sequence[str], counts: JoinCounts) -> list[str]:
        """Return the notes on a join to predictions that have `columns`.

        Raises MonitorError if every prediction would get the missing value because `counts` has no match.
        """
        remedy = "Write the keys alike in both tables, with any leading zeros."
        if self.missing_value is not None and counts.keys and not counts.matched_keys:
            raise MonitorError(
                f"JOIN_COLUMN_NAME: no key in {self.key!r} of the table of outcomes has a prediction, so every label"
                f" would be MISSING_OUTCOME_VALUE. {remedy}"
            )
        notes = [f"In the outcomes: {note}" for note in outcome_notes]
        if count_matching_columns(columns, self.labels):
            notes.append("The labels were taken from the table of outcomes, not from the predictions.")
        if unmatched := counts.keys - counts.matched_keys + counts.keyless_rows:
            notes.append(f"The table of outcomes has {format_count(unmatched, 'outcome')} with no prediction. {remedy}")
        return notes


def parse_keys(column: pd.Series) -> tuple[Array, Array]:
    """Return which rows of `column` have a key, and those keys: as integers if stored so, and otherwise as text.

    7, 7.0 and "7" are one key, and "007" is another.
    """
    has_key = column.notna().to_numpy(copy=True)
    column = pd.Series(np.asarray(column[has_key])) if column.dtype.name == "category" else column[has_key]
    if column.dtype.kind == "i":
        return has_key, column.to_numpy(np.int64)
    if column.dtype.kind == "f":
        if (column.abs() >= MIN_INEXACT_KEY.get(column.dtype.itemsize, 0)).any():
            raise MonitorError(ROUNDED_KEYS_MESSAGE)
        if (column.to_numpy(np.float64) % 1 == 0).all():
            return has_key, column.to_numpy(np.int64)
    is_binary = pd.api.types.infer_dtype(column) == "bytes"
    texts = (column.map(decode_bytes) if is_binary else column).astype(str).str.strip()
    if texts.str.contains("+", regex=False).any() and texts.str.match(ROUNDED_KEY_PATTERN).any():
        raise MonitorError(ROUNDED_KEYS_MESSAGE)
    if texts.str.contains(".0", regex=False).any():
        texts = texts.str.replace(INTEGER_KEY_PATTERN, r"\1", regex=True)
    is_missing = texts.str.lower().isin(MISSING_KEYS).to_numpy(bool)
    has_key[has_key] = ~is_missing
    return has_key, texts.to_numpy(object)[~is_missing]


def _format_keys(keys: Any) -> Array:
    return keys if keys.dtype == object else np.array(list(map(str, keys.tolist())), object)


def _collect_batches(batch_lists: Iterable[list[Batch]]) -> list[Batch]:
    collected, row_count = [], 0
    for batch in filter(count_rows, chain.from_iterable(batch_lists)):
        collected.append(batch)
        row_count += count_rows(batch)
        if row_count > MAX_OUTCOMES:
            raise MonitorError(f"The table of outcomes has more than {MAX_OUTCOMES:,} rows. Give both tables to Spark.")
    return collected


def load_outcomes(source: Source, join: Join) -> tuple[pd.DataFrame, int]:
    """Return the labels in `source`, indexed by distinct keys, and the number of its rows without a key.

    A repeated outcome counts once, and a missing one yields to any other.
    """
    batches = []
    if source.columns:  # An empty JSON file has none.
        request = Request.for_verbatim(join.find_outcome_indices(source.columns))
        batches = source.fold(request, lambda batch: [batch], _collect_batches)
    table = pd.DataFrame(concatenate_batches(batches), columns=[join.key, *join.labels])
    has_key, keys = parse_keys(table.pop(join.key))
    labels = table[has_key].set_index(pd.Index(keys, dtype=keys.dtype))
    if not labels.index.is_unique:
        texts = zip(*(map(str, labels[name].tolist()) for name in labels))
        outcomes = list(map(lru_cache(maxsize=None)(join.normalize_outcome), texts))
        rows = pd.DataFrame({"key": pd.factorize(keys)[0], "outcome": pd.Series(outcomes, dtype=object)})
        labelled = rows.dropna().drop_duplicates()
        conflicts = labelled["key"][labelled["key"].duplicated()]
        if len(conflicts):
            first, second = np.flatnonzero(has_key)[labelled.index[labelled["key"] == conflicts.iloc[0]][:2]] + 1
            raise join.make_conflict_error(conflicts.nunique(), f", as in its rows {first:,} and {second:,}")
        labels = labels.iloc[pd.concat([labelled["key"], rows["key"]]).drop_duplicates().index]
    return labels, int(np.count_nonzero(~has_key))


class JoinedSource(DerivedSource):
    """Every row of `predictions`, with its label from `outcomes`. Only the monitored table gets notes on the join."""

    def __init__(self, predictions: Source, outcomes: Source, join: Join, is_monitored: bool) -> None:
        self.join, self.is_monitored = join, is_monitored
        self.key_index, self.kept_indices = join.find_prediction_indices(predictions.columns)
        super().__init__(predictions, [*(predictions.columns[index] for index in self.kept_indices), *join.labels])
        labels, self.keyless_count = load_outcomes(outcomes, join)
        self.keys, self.outcome_notes = labels.index, outcomes.notes
        self.labels = dict(labels.items())
        for name in join.labels if join.missing_value is not None else []:
            self.labels[name] = pd.Series([*labels[name].tolist(), join.missing_value], dtype=object)
        self.is_matched = np.zeros(len(self.keys), bool)
        self.join_notes: list[str] = []  # set by a pass that reads the labels
        # pandas builds the hash table of an index on first use, which is not thread-safe.
        self.lookup_lock = Lock()

    def translate_request(self, request: Request) -> tuple[Request, Callable[[Batch], Batch]]:
        kept_count = len(self.kept_indices)
        indices = {name: self.kept_indices[index] for name, index in request.indices.items() if index < kept_count}
        labels = {name: self.columns[index] for name, index in request.indices.items() if index >= kept_count}
        if not labels:
            return request._replace(indices=indices), dict
        inner = request._replace(indices={**indices, _KEY: self.key_index}, verbatim=[*request.verbatim, _KEY])
        return inner, partial(self._add_labels, labels)

    def _add_labels(self, labels: dict[str, str], batch: Batch) -> Batch:
        rows = self._look_up_outcomes(batch[_KEY])
        joined = {name: column for name, column in batch.items() if name != _KEY}
        for name, label in labels.items():
            joined[name] = pd.Series(self.labels[label].array.take(rows, allow_fill=True), batch[_KEY].index, name=name)
        return joined

    def _look_up_outcomes(self, column: pd.Series) -> Array:
        """Return the index into the label arrays for each key in `column`, or -1 for no label."""
        has_key, keys = parse_keys(column)
        with self.lookup_lock:
            if keys.dtype != self.keys.dtype:
                keys = _format_keys(keys)
                self.keys = self.keys if self.keys.dtype == object else pd.Index(_format_keys(self.keys), dtype=object)
            matches = self.keys.get_indexer(pd.Index(keys, dtype=keys.dtype))
            self.is_matched[matches[matches >= 0]] = True
        rows = np.full(len(column), -1)
        rows[has_key] = matches if self.join.missing_value is None else np.where(matches < 0, len(self.keys), matches)
        return rows

    def fold(
        self, request: Request, work: Callable[[Batch], Summary], combine: Callable[[Iterable[Summary]], Summary]
    ) -> Summary:
        summary = super().fold(request, work, combine)
        if self.is_monitored and max(request.indices.values(), default=0) >= len(self.kept_indices):
            counts = JoinCounts(len(self.keys), int(self.is_matched.sum()), self.keyless_count)
            self.join_notes = self.join.describe_result(self.inner.columns, self.outcome_notes, counts)
        self.notes = [*self.inner.notes, *self.join_notes]
        return summary
