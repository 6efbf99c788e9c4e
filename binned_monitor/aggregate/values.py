"""The accumulator for rank statistics: the raw values of each group bin, sorted only when they are evaluated.

The values stay in the runs in which the batches gave them, or are moved to a temporary file.
"""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import IO, Any, NamedTuple

import numpy as np

from binned_monitor.aggregate.ordered import Ordered, Run, sort_run, summarize_values
from binned_monitor.aggregate.regrouping import Regrouping
from binned_monitor.aggregate.specs import AccumulatorSpec, Identity
from binned_monitor.aggregate.totals import Saved, Totals, load_indices, load_numbers, to_integer_list
from binned_monitor.core.arrays import Array, compute_prefix_sums, divide, fill_non_finite, sum_by_index, sum_partitions
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.threads import map_in_threads

# Group bins are evaluated in chunks of about this many values, which fit in the CPU cache.
VALUE_CHUNK_SIZE = 150_000
# Sums read a run in stretches of about this many values.
MAX_READ_LENGTH = 500_000
# A longer group bin is read from the temporary file in parts.
MAX_SORT_LENGTH = 1_500_000
# A spilled run whose mean piece is shorter than MIN_PIECE_LENGTH is merged with the later runs, once they are
# MERGE_RATIO times as long. Otherwise the number of pieces would grow with the rows.
MIN_PIECE_LENGTH = 2000
MERGE_RATIO = 5


class SpillFile:
    """An anonymous temporary file, which is created on first use and deleted with the last array that refers to it."""

    @cached_property
    def file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def append_arrays(self, arrays: Iterable[Array]) -> SpilledArray:
        """Write the concatenation of the float64 `arrays`, and return its location."""
        try:
            start = self.file.seek(0, 2)
            for array in arrays:
                # Producing an array may map the file, which moves its position.
                self.file.seek(0, 2)
                array.tofile(self.file)
        except OSError as error:
            raise MonitorError(
                f"Ranks of a long file need temporary space in {tempfile.gettempdir()}, and writing there failed"
                f" ({error}). Free some, or set TMPDIR to another directory."
            ) from error
        return SpilledArray(self, start, self.file.seek(0, 2))


class SpilledArray(NamedTuple):
    spill_file: SpillFile
    start: int  # in bytes
    end: int

    def load(self) -> Array:
        """Return a new mapping each time, so that its pages leave the resident set as soon as they have been read."""
        mapping = np.memmap(self.spill_file.file, np.uint8, "r", self.start, (self.end - self.start,))
        return np.asarray(mapping).view(np.float64)


class Values(NamedTuple):
    """A group bin is a list of pieces, which are slices of runs. Regrouping changes the lists and copies no value."""

    size: int  # the number of group bins
    runs: list[Run]  # those that are not empty have the same fields
    group_bin_index: Array  # of each piece, ascending
    pieces: Array  # three lines: each piece's index into `runs`, its start and its end
    max_exact_count: float = np.inf  # a group bin with more distinct values is summarised when it is sorted

    @classmethod
    def from_run(cls, run: Run, starts: Array) -> Values:
        """Return values in which group bin i is the slice of `run` from starts[i] to starts[i + 1]."""
        nonempty = np.flatnonzero(np.diff(starts))
        return cls(len(starts) - 1, [run], nonempty, np.array([nonempty * 0, starts[nonempty], starts[nonempty + 1]]))

    @classmethod
    def concatenate(cls, parts: Sequence[Values]) -> Values:
        offsets = compute_prefix_sums(np.array([part.size for part in parts]))
        run_offsets = compute_prefix_sums(np.array([len(part.runs) for part in parts]))
        return parts[0]._replace(
            size=int(offsets[-1]),
            runs=[run for part in parts for run in part.runs],
            group_bin_index=np.concatenate([part.group_bin_index + offset for part, offset in zip(parts, offsets)]),
            pieces=np.hstack([part.pieces + [[offset], [0], [0]] for part, offset in zip(parts, run_offsets)]),
        )

    def regroup(self, regrouping: Regrouping) -> Values:
        entries, targets = regrouping.map_entries(self.group_bin_index, self.size)
        # Sorted by run within a group bin, so that adjacent pieces are copied as one.
        order = np.argsort(targets * len(self.runs) + self.pieces[0].take(entries), kind="stable")
        pieces = self.pieces.take(entries[order], axis=1)
        return self._replace(size=regrouping.size, group_bin_index=targets[order], pieces=pieces)

    def serialize(self, spec: AccumulatorSpec) -> Saved:
        compacted = self.compact()
        values, *totals = compacted.runs[0]
        if isinstance(spec.subject, Identity):
            # A distinct count only needs to know which values are equal.
            values = np.unique(values, return_inverse=True)[1]
        saved = Totals(*totals).serialize_totals("counts")
        return {"lengths": to_integer_list(compacted.entries), "values": values.tolist(), **saved}

    @classmethod
    def deserialize(cls, saved: Saved, spec: AccumulatorSpec, size: int) -> Values:
        starts = compute_prefix_sums(load_indices(saved["lengths"], size, below=len(saved["counts"]) + 1))
        totals = Totals.load_totals(saved, "counts", starts[-1], min_count=1)
        return cls.from_run(Run(load_numbers(saved["values"], starts[-1]), *totals.arrays), starts)

    @property
    def entries(self) -> Array:
        """The number of stored values in each group bin."""
        return sum_by_index(self.group_bin_index, _get_lengths(self.pieces), self.size).astype(np.int64)

    @property
    def n(self) -> Array:
        """The row count of each group bin."""
        if all(run.counts is None for run in self.runs):
            return self.entries.astype(np.float64)
        return self.compute_sum(np.ones_like, weight_power=0)

    @property
    def in_memory_count(self) -> int:
        """The number of values that have not been spilled."""
        return sum(len(run.values) for run in self.runs if not isinstance(run.values, SpilledArray))

    def _build_run(self, make_field: Callable[[str], Any]) -> Run:
        """Return a run with the result of `make_field` for the name of each field that the runs have."""
        names = [name for name in Run._fields if any(getattr(run, name) is not None for run in self.runs)]
        return Run(**{name: make_field(name) for name in names})

    def _read_field(self, pieces: Array, name: str) -> Array:
        """Return the concatenation of `pieces` of the runs' field `name`. It is a view if they are contiguous."""
        run, start, end = pieces
        is_edge = np.ones(len(run) + 1, bool)
        is_edge[1:-1] = (run[1:] != run[:-1]) | (start[1:] != end[:-1])
        run, start, end = run[is_edge[:-1]].tolist(), start[is_edge[:-1]].tolist(), end[is_edge[1:]].tolist()
        stored = {index: getattr(self.runs[index], name) for index in set(run)}
        arrays = {index: array.load() if isinstance(array, SpilledArray) else array for index, array in stored.items()}
        slices = [arrays[index][low:high] for index, low, high in zip(run, start, end)]
        return np.asarray(slices[0], np.float64) if len(slices) == 1 else np.concatenate([np.zeros(0), *slices])

    def _map_chunks(self, function: Callable[[Run, Array], Array]) -> list[Array]:
        """Return the results of `function` on unsorted, read-only chunks and on the indices of their pieces."""

        def apply_to_chunk(indices: Array) -> Array:
            return function(self._build_run(partial(self._read_field, self.pieces[:, indices])), indices)

        # A chunk is a stretch of one run, which usually needs no copy.
        storage_order = np.lexsort(self.pieces[1::-1])
        run, start, _ = self.pieces[:, storage_order]
        is_boundary = np.diff([run, start // MAX_READ_LENGTH]).any(axis=0)
        return list(map_in_threads(apply_to_chunk, np.split(storage_order, np.flatnonzero(is_boundary) + 1)))

    def compute_sum(
        self, function: Callable[..., Array], argument: Array | None = None, weight_power: int = 1
    ) -> Array:
        """Return the sum of weight ** weight_power * function(value) in each group bin.

        If `argument` is given, it has an element for each group bin, which `function` receives after the value.
        """

        def sum_pieces(chunk: Run, indices: Array) -> Array:
            lengths, amount = _get_lengths(self.pieces[:, indices]), chunk.get_totals(weight_power)
            arguments = [] if argument is None else [argument[self.group_bin_index[indices]].repeat(lengths)]
            terms = function(chunk.values, *arguments)
            sums = sum_partitions(terms if amount is None else terms * amount, compute_prefix_sums(lengths))
            return np.array([self.group_bin_index[indices], sums])

        targets, sums = np.hstack(self._map_chunks(sum_pieces))
        return sum_by_index(targets.astype(np.intp), sums, self.size)

    def compute_histogram(self, edges: Array) -> Array:
        """Return the weight of all values between the evenly spaced `edges`. The outer bars are unbounded."""
        # The edges may have overflowed, or be too close to distinguish.
        origin, scale = fill_non_finite(edges[0], 0), fill_non_finite(divide(1, edges[1] - edges[0]), 1)

        def count_chunk(chunk: Run, _: Array) -> Array:
            bars = chunk.values - origin
            bars *= scale
            bars.clip(0, len(edges) - 2, out=bars)
            return np.bincount(bars.astype(np.intp), chunk.get_totals(1), len(edges) - 1)

        return np.sum(self._map_chunks(count_chunk), axis=0)

    def to_ordered(self, group_bins: slice = slice(None)) -> Ordered:
        """Return the sorted values of `group_bins`, by default of all."""
        start, end, _ = group_bins.indices(self.size)
        edges = np.searchsorted(self.group_bin_index, np.arange(start, end + 1))
        return self._sort_pieces(self.pieces[:, edges[0] : edges[-1]], edges - edges[0])

    def _sort_pieces(self, pieces: Array, edges: Array) -> Ordered:
        """Return sorted values in which group bin i consists of `pieces` from edges[i] up to edges[i + 1]."""
        starts = compute_prefix_sums(_get_lengths(pieces))[edges]
        if len(edges) == 2 and edges[1] > 1 and starts[1] > max(MAX_SORT_LENGTH, self.in_memory_count):
            halves = [self._sort_pieces(half, np.array([0, half.shape[1]])) for half in np.array_split(pieces, 2, 1)]
            run = Run(*map(np.concatenate, zip(*(half.arrays for half in halves))))
            starts = np.array([0, len(run.values)])
        else:
            run = self._build_run(lambda name: np.require(self._read_field(pieces, name), requirements=["OWNDATA"]))
        return summarize_values(sort_run(run, starts), self.max_exact_count)

    def compact(self) -> Values:
        """Return these values as one run in memory, which has each group bin's distinct values and their totals."""
        lengths, *arrays = apply_to_sorted(lambda ordered: [np.diff(ordered.starts), *ordered.arrays], self)
        return Values.from_run(Run(*arrays), compute_prefix_sums(lengths))

    def spill(self, spill_file: SpillFile) -> Values:
        """Return these values with every run in `spill_file`. The runs that are in memory become one."""
        lengths = sum_by_index(self.pieces[0], _get_lengths(self.pieces), len(self.runs))
        is_fragmented = lengths < MIN_PIECE_LENGTH * sum_by_index(self.pieces[0], None, len(self.runs))
        is_due = is_fragmented & (lengths.sum() - lengths.cumsum() >= MERGE_RATIO * lengths)
        is_final = [isinstance(run.values, SpilledArray) for run in self.runs] & ~is_due
        kept_count = np.logical_and.accumulate(is_final).sum()
        kept, moved = (
            self._replace(group_bin_index=self.group_bin_index[mask], pieces=self.pieces[:, mask])
            for mask in (self.pieces[0] < kept_count, self.pieces[0] >= kept_count)
        )
        chunks = [moved.pieces[:, chunk] for chunk in _split_into_chunks(_get_lengths(moved.pieces))]
        run = self._build_run(lambda name: spill_file.append_arrays(self._read_field(chunk, name) for chunk in chunks))
        written = Values.from_run(run, compute_prefix_sums(moved.entries))
        return concatenate_values([kept._replace(runs=self.runs[:kept_count]), written])


def concatenate_values(parts: Sequence[Values]) -> Values:
    """Return the union of `parts`, which have the same group bins, in each group bin."""
    targets = np.tile(np.arange(parts[0].size), len(parts))
    return Values.concatenate(parts).regroup(Regrouping(np.arange(len(targets)), targets, parts[0].size))


def _get_lengths(pieces: Array) -> Array:
    return pieces[2] - pieces[1]


def _split_into_chunks(lengths: Array) -> list[slice]:
    """Return at least one slice of `lengths`, each with a sum of about VALUE_CHUNK_SIZE or with one longer element."""
    large = np.flatnonzero(lengths > VALUE_CHUNK_SIZE)
    steps = np.flatnonzero(np.diff(np.cumsum(lengths) // VALUE_CHUNK_SIZE)) + 1
    edges = np.unique(np.concatenate([[0, len(lengths)], steps, large, large + 1])).tolist()
    return list(map(slice, edges, edges[1:])) or [slice(0, 0)]


def apply_to_sorted(function: Callable[..., Sequence[Array]], *parts: Values) -> list[Array]:
    """Apply `function` to the Ordered of each of `parts`, a chunk of group bins at a time, and join its results."""
    chunks = _split_into_chunks(np.sum([part.entries for part in parts], axis=0))
    results = map_in_threads(lambda chunk: function(*(part.to_ordered(chunk) for part in parts)), chunks)
    return [np.concatenate(arrays) for arrays in zip(*results)]
