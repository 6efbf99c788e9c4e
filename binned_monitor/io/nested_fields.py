"""Values inside records, maps and Spark ML vectors as columns under their dotted paths, and repeated columns as one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Tuple

import numpy as np
import pandas as pd

from binned_monitor.core.errors import MonitorError
from binned_monitor.core.names import normalize_name
from binned_monitor.io.source import Batch, DerivedSource, ReadOptions, Request, Source

FieldPath = Tuple[str, ...]

# Anything deeper stays one nested value.
MAX_FIELD_DEPTH = 16
# The struct in which Spark ML stores a vector. A dense one has no size and no indices.
VECTOR_FIELDS = frozenset({"type", "size", "indices", "values"})
# No probability has more classes, and a sparse feature vector can be far too long to expand.
MAX_VECTOR_SIZE = 1000


def has_vector_fields(field_names: Collection[str]) -> bool:
    """Return whether a struct with `field_names` is a Spark ML vector, given that its "values" is a list."""
    return "type" in field_names and "values" in field_names and VECTOR_FIELDS.issuperset(field_names)


def _is_vector(value: Any) -> bool:
    if isinstance(value, dict):
        return has_vector_fields(value) and isinstance(value["values"], (list, np.ndarray))
    return hasattr(value, "toArray")  # What DataFrame.toPandas gives.


def _expand_vector(vector: Any) -> list[Any]:
    """Return the elements of a dense or sparse `vector`."""
    if not isinstance(vector, dict):
        return vector.toArray().tolist()
    if vector.get("indices") is None or str(vector["type"]) == "1":
        return list(vector["values"])
    stored = dict(zip(map(int, vector["indices"]), vector["values"]))
    return [stored.get(index, 0.0) for index in range(min(int(vector["size"]), MAX_VECTOR_SIZE))]


def _get_children(value: Any) -> Mapping[Any, Any]:
    """Return the fields of a record, the entries of a map or the elements of a vector, and {} for a scalar."""
    if _is_vector(value):
        return {str(index): element for index, element in enumerate(_expand_vector(value))}
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # Arrow's form of a map.
        return {str(key): entry for key, entry in value}
    return value if isinstance(value, dict) else {}


def iter_paths(records: Sequence[Any], parents: FieldPath = ()) -> Iterator[FieldPath]:
    """Yield the path of each field of the dicts in `records`, at any depth below `parents`. A vector is one field."""
    records = [record for record in records if type(record) is dict and not (parents and _is_vector(record))]
    may_nest = dict in map(type, chain.from_iterable(map(dict.values, records))) and len(parents) + 1 < MAX_FIELD_DEPTH
    children = defaultdict(list)
    for key, value in chain.from_iterable(map(dict.items, records if may_nest else [])):
        children[key].append(value)
    for key in dict.fromkeys(chain.from_iterable(records)):
        yield (*parents, key)
        yield from iter_paths(children[key], (*parents, key)) if may_nest else ()


def select_leaf_paths(paths: Iterable[FieldPath]) -> list[FieldPath]:
    """Return the distinct `paths` that are no prefix of another."""
    distinct = list(dict.fromkeys(paths))
    parents = {path[:depth] for path in distinct for depth in range(1, len(path))}
    return [path for path in distinct if path not in parents]


def extract_values(path: FieldPath, records: Sequence[Any]) -> Sequence[Any]:
    """Return the value at `path` in each of `records`, or None where it is absent."""
    for key in path:
        # A vector's elements have numbers as keys, so any other key needs no more than a dict's own lookup.
        plain_type = None if key.isdigit() else dict
        records = [(record if type(record) is plain_type else _get_children(record)).get(key) for record in records]
    return records


def _find_paths(names: Collection[str], batch: Batch) -> list[FieldPath]:
    """Return the paths in `batch` that have the normalised dotted `names`."""

    def visit_values(path: FieldPath, values: Iterable[Any]) -> Iterator[FieldPath]:
        prefix = normalize_name(".".join(path))
        if prefix in names:
            yield path
        if any(name.startswith(f"{prefix}.") for name in names):
            children = list(map(_get_children, values))
            for key in dict.fromkeys(chain.from_iterable(children)):
                yield from visit_values((*path, str(key)), (child.get(key) for child in children))

    return [path for name, column in batch.items() for path in visit_values((name,), column.tolist())]


def _merge_paths(path_lists: Iterable[list[FieldPath]]) -> list[FieldPath]:
    return list(dict.fromkeys(chain.from_iterable(path_lists)))


def _find_nested_columns(source: Source, expected_columns: Sequence[str]) -> list[FieldPath]:
    """Return the paths of those of `expected_columns` that lie inside the columns of `source`."""
    names = {normalize_name(name) for name in expected_columns if "." in name}
    names.difference_update(map(normalize_name, source.columns))
    parents = {
        str(column): index
        for index, column in enumerate(source.columns)
        if any(name.startswith(f"{normalize_name(column)}.") for name in names)
    }
    paths = source.map_sample(parents, partial(_find_paths, names)) if parents else []
    if parents and len(paths) < len(names):
        return source.fold(Request(parents, {}, []), partial(_find_paths, names), _merge_paths)
    return paths


class ResolvedSource(DerivedSource):
    """The table `inner` as a job sees it.

    A repeated column occurs once, and reading it fails if its copies differ. The dotted paths that `options` expects
    are columns, and a Spark ML vector among its prediction columns is the probability of class 1.
    """

    def __init__(self, inner: Source, options: ReadOptions) -> None:
        config = options.config
        self.prediction_columns = [*config.scores, *config.probabilities.values(), *config.challengers]
        self.copies: dict[str, list[int]] = {}  # the indices in `inner` of each name
        for index, column in enumerate(inner.columns):
            self.copies.setdefault(str(column), []).append(index)
        nested_paths = _find_nested_columns(inner, options.expected_columns)
        self.paths = [*((name,) for name in self.copies), *nested_paths]
        columns = [inner.columns[indices[0]] for indices in self.copies.values()]
        super().__init__(inner, [*columns, *map(".".join, nested_paths)])

    def translate_request(self, request: Request) -> tuple[Request, Callable[[Batch], Batch]]:
        paths = {name: self.paths[index] for name, index in request.indices.items()}
        indices, originals = {}, {}
        for name, path in paths.items():
            for order, index in enumerate(self.copies[path[0]]):
                copy = f"{name} (column {index + 1})" if order else name
                indices[copy], originals[copy] = index, name
        # A copy is parsed like its original, so that equal text gives equal values.
        given = request.decimal_separators
        separators = {copy: given[name] for copy, name in originals.items() if name in given}
        verbatim = [copy for copy, name in originals.items() if name in request.verbatim]
        transform = partial(_resolve_batch, paths, originals, self.prediction_columns)
        return Request(indices, separators, verbatim), transform


def _resolve_batch(
    paths: Mapping[str, FieldPath], originals: Mapping[str, str], prediction_columns: Sequence[str], batch: Batch
) -> Batch:
    for copy, name in originals.items():
        if copy != name and _list_values(batch[name]) != _list_values(batch[copy]):
            raise MonitorError(f"The table has several columns named {name!r}, and they differ. Keep only one.")
    resolved = {}
    for name, (_, *keys) in paths.items():
        column = batch[name]
        if keys:
            column = pd.Series(extract_values(tuple(keys), column.tolist()), column.index, object, name)
        if name in prediction_columns and _holds_vectors(column):
            column = pd.Series([_get_positive_element(name, value) for value in column], column.index, object, name)
        resolved[name] = column
    return resolved


def _list_values(column: pd.Series) -> list[Any]:
    return column.astype(object).where(column.notna(), "").tolist()


def _holds_vectors(column: pd.Series) -> bool:
    if column.dtype.kind not in "OV" or isinstance(column.dtype, (pd.CategoricalDtype, pd.StringDtype)):
        return False
    return _is_vector(next((value for value in column.array if pd.isna(value) is not True), None))


def _get_positive_element(column_name: str, value: Any) -> Any:
    elements = _expand_vector(value) if _is_vector(value) else [None, value]
    if len(elements) != 2:
        raise MonitorError(
            f"Column {column_name!r} holds vectors that do not have 2 elements. Name each element by its index, as in"
            f" {column_name + '.0'!r}."
        )
    return elements[1]
