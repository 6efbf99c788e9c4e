"""Detects files of one table that repeat each other's rows, such as all.csv beside its parts.

Equal rows alone prove nothing, as a log of dates and classes has few distinct rows. So the first rows of each
file are probes, and each probe is counted in every file. A file repeats another if nearly all of its probes occur
equally often in both, over the timestamps that both have, and those probes are too varied for that to be coincidence.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from pathlib import Path
from statistics import fmean
from threading import Lock

import numpy as np
import pandas as pd

from binned_monitor.core.arrays import Array
from binned_monitor.core.names import MISSING_KEYS
from binned_monitor.io.source import Batch, count_rows
from binned_monitor.parse.columns import get_stored_numbers

MIN_MATCH_RATE = 0.9
# Each distinct combination of values and count among the matching probes scores 1 + log10(count).
MIN_VARIETY_SCORE = 10
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_WORDS = {"true": 1.0, "false": 0.0, **dict.fromkeys(MISSING_KEYS, np.nan)}


class ProbeCounter:
    """Counts the rows of each file's sample in `samples`. The column `time_name` may be absent.

    If `is_screening`, the rows have only some of their columns, so a result must be confirmed on all columns.
    """

    def __init__(self, samples: Mapping[Path, Batch], time_name: str, is_screening: bool) -> None:
        self.time_name, self.is_screening, self.lock = time_name, is_screening, Lock()
        # For each file, the hashes of each distinct row's timestamp and of its other values.
        self.probes = {path: set(zip(*self._hash_rows(sample).tolist())) for path, sample in samples.items()}
        times, values = np.array(list(set().union(*self.probes.values())), np.int64).reshape(-1, 2).T
        self.time_hashes, self.row_hashes = pd.Index(np.unique(times)), pd.Index(np.unique(times + values))
        time_texts = (sample[time_name].astype(str).tolist() for sample in samples.values() if time_name in sample)
        self.time_texts = pd.Index(list(set().union(*time_texts)), dtype=object)
        self.files_by_time: dict[int, set[Path]] = defaultdict(set)
        self.counts: dict[tuple[int, int], Counter[Path]] = defaultdict(Counter)  # by probe and file

    def add_batch(self, path: Path, batch: Batch) -> None:
        """Count the probes in `batch`, which comes from the file at `path`."""
        # pandas builds the hash table of an index on first use, which is not thread-safe.
        with self.lock:
            if self.time_name in batch:
                # Hashing text is slow, so only the rows at the probes' timestamps are hashed.
                column = batch[self.time_name]
                if column.dtype.kind in "biufM":
                    matches = self.time_hashes.get_indexer(_hash_values(column))
                else:
                    matches = self.time_texts.get_indexer(pd.Index(column.astype(str).to_numpy(object), dtype=object))
                batch = {name: column[matches >= 0] for name, column in batch.items()}
            times, values = self._hash_rows(batch)
            for time in pd.unique(times).tolist():
                self.files_by_time[time].add(path)
            is_probe = self.row_hashes.get_indexer(times + values) >= 0
            for probe, count in Counter(zip(times[is_probe].tolist(), values[is_probe].tolist())).items():
                self.counts[probe][path] += count

    def find_overlap(self) -> str | None:
        """Return a clause that names a file and those whose rows it repeats, or None.

        Each file is compared with the one that has the most of its probes equally often, and with all others together.
        """
        for path, probes in self.probes.items():
            counts = [self.counts[probe] for probe in probes]
            holders = Counter(other for count in counts for other in count if count[other] == count[path])
            del holders[path]
            for others in [*({other} for other, _ in holders.most_common(1)), self.probes.keys() - {path}]:
                if self._is_repetition(path, others):
                    return f"{path} repeats rows of {others.pop() if len(others) == 1 else 'the other files'}"
        return None

    def _is_repetition(self, path: Path, others: Set[Path]) -> bool:
        matches_by_values, matched = defaultdict(list), []
        for time, values in self.probes[path]:
            if not self.files_by_time[time].isdisjoint(others):
                counts = self.counts[time, values]
                count = max(counts[path], 1)
                other_count = sum(counts[other] for other in counts if other in others)
                # In a few columns, further rows of the other files may equal a probe.
                is_match = other_count >= count if self.is_screening else other_count == count
                matches_by_values[values].append(is_match)
                matched += [(values, count)] if is_match else []
        # A screening uses the highest score that these rows could reach with all their columns.
        scores = [count for _, count in matched] if self.is_screening else [1 + math.log10(n) for _, n in set(matched)]
        # Each combination of values has equal weight, as the commonest one would match in any two files.
        return sum(scores) >= MIN_VARIETY_SCORE and fmean(map(fmean, matches_by_values.values())) >= MIN_MATCH_RATE

    def _hash_rows(self, batch: Batch) -> Array:
        """Return two arrays: the hash of each row's timestamp, and that of its other values."""
        values = np.zeros(count_rows(batch), np.int64)
        for name in sorted(batch.keys() - {self.time_name}):
            values = pd.util.hash_array(values + _hash_values(batch[name])).view(np.int64)
        return np.stack([_hash_values(batch[self.time_name]) if self.time_name in batch else 0 * values, values])


def _hash_values(column: pd.Series) -> Array:
    """Return a hash of each value in `column` that is the same whether or not the reader converted it to a number."""
    if (stored_numbers := get_stored_numbers(column)) is not None:
        return _hash_numbers(stored_numbers)
    if column.dtype.kind == "M":
        return _hash_numbers(column.values.astype("M8[us]").astype(np.float64))
    codes, distinct = pd.factorize(column.astype(str))
    texts = [str(value).strip() for value in [*distinct.tolist(), ""]]
    numbers = [float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else _WORDS.get(text.lower()) for text in texts]
    is_number = [number is not None for number in numbers]
    return np.where(is_number, _hash_numbers(np.array(numbers, float)), list(map(hash, texts)))[codes]


def _hash_numbers(numbers: Array) -> Array:
    # float32 absorbs differences in the last digit between parsers, and adding 0 removes the sign of -0.
    rounded = np.where(numbers == np.rint(numbers), numbers, numbers.astype(np.float32)) + 0.0
    return np.where(np.isnan(numbers), 0, pd.util.hash_array(rounded).view(np.int64))
