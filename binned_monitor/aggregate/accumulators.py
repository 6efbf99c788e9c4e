"""The accumulators of dense counts, of extremes and of sparse label counts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from binned_monitor.aggregate.regrouping import Regrouping, SortedRows
from binned_monitor.aggregate.specs import AccumulatorSpec
from binned_monitor.aggregate.totals import ANY_LENGTH, Saved, Totals, load_indices, to_integer_list
from binned_monitor.core.arrays import Array, compute_prefix_sums, factorize_keys, sum_by_index, to_optional_float


class Counts(Totals):
    """Totals with a line for each code and a column for each group bin."""

    @classmethod
    def from_codes(cls, indices: Array, size: int, codes: Array, width: int, weights: Array | None = None) -> Counts:
        """Count rows with `weights` by their group bin `indices` in range(size) and their `codes` in range(width)."""
        keys = indices * width
        keys += codes
        # Floats, because products of counts overflow int64 from about 110,000 rows a bin.
        return cls.from_rows(lambda values: sum_by_index(keys, values, size * width).reshape(size, width).T, weights)

    @property
    def table(self) -> Array:
        """The row counts, as a contingency table."""
        return self.count

    def regroup(self, regrouping: Regrouping) -> Counts:
        return self.apply(lambda table: np.array([regrouping.add(line) for line in table]))

    def serialize(self, spec: AccumulatorSpec) -> Saved:
        return self.serialize_totals("table")

    @classmethod
    def deserialize(cls, saved: Saved, spec: AccumulatorSpec, size: int) -> Counts:
        return cls.load_totals(saved, "table", spec.subject.width, size)


class Extremes(NamedTuple):
    """The minimum and maximum of each group bin, or NaN if it has no row of positive weight."""

    lowest: Array
    highest: Array

    @classmethod
    def from_rows(cls, rows: SortedRows, lowest: Array, highest: Array) -> Extremes:
        """Return the minimum of `lowest` and the maximum of `highest`, which are in the order of `rows`."""
        return cls(rows.find_extreme(lowest, np.fmin), rows.find_extreme(highest, np.fmax))

    @classmethod
    def concatenate(cls, parts: Sequence[Extremes]) -> Extremes:
        return cls(*map(np.concatenate, zip(*parts)))

    def regroup(self, regrouping: Regrouping) -> Extremes:
        by_target = SortedRows.sort(regrouping.target, regrouping.size)
        source = by_target.permute(regrouping.source)
        return self.from_rows(by_target, self.lowest[source], self.highest[source])

    def serialize(self, spec: AccumulatorSpec) -> Saved:
        return {name: list(map(to_optional_float, values)) for name, values in self._asdict().items()}

    @classmethod
    def deserialize(cls, saved: Saved, spec: AccumulatorSpec, size: int) -> Extremes:
        return cls(*(np.array(saved[name], np.float64).reshape(size) for name in cls._fields))


class Labels(NamedTuple):
    """Sparse totals: an entry for each name, or tuple of names, that occurs in a group bin.

    The entries are sorted by group bin, and then by their codes.
    """

    size: int  # the number of group bins
    names: list[str]
    group_bin_index: Array  # of each entry
    codes: Array  # indices into `names`, with a line for each position in the tuple and a column for each entry
    totals: Totals  # of each entry

    @classmethod
    def from_entries(
        cls, indices: Array, size: int, codes: Sequence[Array], names: list[str], totals: Totals | Array | None = None
    ) -> Labels:
        """Sum the entries that have equal group bin `indices`, in range(size), and equal `codes` into `names`.

        If each entry is a single row, `totals` may be just the weights, or None if there are none.
        """
        width, keys = max(len(names), 1), indices.astype(np.int64, copy=False)
        for line in codes:
            keys = keys * width + line
        keys, key_indices = factorize_keys(keys, size * width ** len(codes))
        key_count = len(keys)

        def sum_entries(values: Array | None) -> Array:
            return sum_by_index(key_indices, values, key_count)

        summed = totals.apply(sum_entries) if isinstance(totals, Totals) else Totals.from_rows(sum_entries, totals)
        lines = []
        for _ in codes:
            keys, line = np.divmod(keys, width)
            lines.append(line)
        return cls(size, names, keys, np.array(lines[::-1]), summed)

    @classmethod
    def concatenate(cls, parts: Sequence[Labels]) -> Labels:
        names = sorted({name for part in parts for name in part.names})
        offsets = compute_prefix_sums(np.array([part.size for part in parts]))
        return cls(
            int(offsets[-1]),
            names,
            np.concatenate([part.group_bin_index + offset for part, offset in zip(parts, offsets)]),
            np.hstack([part.translate_codes(names) for part in parts]),
            Totals.concatenate([part.totals for part in parts]),
        )

    def regroup(self, regrouping: Regrouping) -> Labels:
        entries, targets = regrouping.map_entries(self.group_bin_index, self.size)
        totals = self.totals.apply(lambda values: values[entries])
        return Labels.from_entries(targets, regrouping.size, list(self.codes[:, entries]), self.names, totals)

    def serialize(self, spec: AccumulatorSpec) -> Saved:
        used_codes, codes = np.unique(self.codes, return_inverse=True)
        return {
            "names": [self.names[code] for code in used_codes],
            "slot": to_integer_list(self.group_bin_index),
            "codes": to_integer_list(codes.reshape(self.codes.shape)),
            **self.totals.serialize_totals("counts"),
        }

    @classmethod
    def deserialize(cls, saved: Saved, spec: AccumulatorSpec, size: int) -> Labels:
        names = [str(name) for name in saved["names"]]
        if len(set(names)) < len(names):
            raise ValueError("a name occurs twice")
        totals = Totals.load_totals(saved, "counts", ANY_LENGTH, min_count=1)
        indices = load_indices(saved["slot"], len(totals.count), below=size)
        codes = load_indices(saved["codes"], spec.subject.width, len(totals.count), below=len(names))
        return cls.from_entries(indices, size, list(codes), names, totals)

    def drop_zero_weights(self) -> Labels:
        """Return the entries that have a positive weight."""
        mask = self.totals.weight > 0
        totals = self.totals.apply(lambda values: values[mask])
        return Labels(self.size, self.names, self.group_bin_index[mask], self.codes[:, mask], totals)

    def translate_codes(self, names: list[str]) -> Array:
        """Return the codes as indices into `names`, with -1 for a name that is not in it."""
        indices = {name: index for index, name in enumerate(names)}
        return np.array([indices.get(name, -1) for name in self.names], np.intp)[self.codes]

    @property
    def n(self) -> Array:
        """The row count of each group bin. `total_weight` and `total_squared_weight` are by group bin too."""
        return sum_by_index(self.group_bin_index, self.totals.count, self.size)

    @property
    def total_weight(self) -> Array:
        return sum_by_index(self.group_bin_index, self.totals.weight, self.size)

    @property
    def total_squared_weight(self) -> Array:
        return sum_by_index(self.group_bin_index, self.totals.squared_weight, self.size)
