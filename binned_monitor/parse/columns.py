"""Distinct values and stored numbers of a column of any dtype."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from binned_monitor.core.arrays import Array
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.names import make_value_key

# The number of leading rows from which to tell whether a column's values repeat.
REPETITION_SAMPLE_SIZE = 4000
# The powers of ten that are exact in a float64.
_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])


def factorize_column(column: pd.Series) -> tuple[Array, Any]:
    """Return each row's index among the distinct values of `column`, or -1 where it is missing, and those values."""
    if column.dtype == np.bool_:
        flags = column.to_numpy()
        if flags.any() and not flags.all():
            return flags.view(np.uint8), np.array([False, True])
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, used_codes = pd.factorize(column.cat.codes.to_numpy(), sort=True)
        if len(used_codes) and used_codes[0] < 0:
            codes, used_codes = codes - 1, used_codes[1:]
        values = column.dtype.categories.take(used_codes)
        return codes, get_stored_numbers(pd.Series(values)) if _is_narrow_float(values.dtype) else values
    if _is_narrow_float(column.dtype):
        return pd.factorize(get_stored_numbers(column))
    holds_objects = column.dtype == object or getattr(column.dtype, "storage", None) == "python"
    try:
        return _factorize_objects(np.asarray(column.array, object)) if holds_objects else pd.factorize(column)
    except (TypeError, NotImplementedError) as error:
        raise MonitorError(
            f"Column {column.name!r} holds lists or other nested values. Give one value a row."
        ) from error


def _factorize_objects(objects: Array) -> tuple[Array, Array]:
    """Factorize `objects`, by their addresses first if rows share objects, as they do after pandas.read_csv.

    Hashing an address is several times faster than hashing the text behind it.
    """
    address_codes = None
    sample = objects[:REPETITION_SAMPLE_SIZE]
    if len(objects) > len(sample) > 2 * len(pd.unique(np.frombuffer(sample.tobytes(), np.intp))):
        address_codes, addresses = pd.factorize(np.frombuffer(objects.tobytes(), np.intp), size_hint=len(sample))
        example_rows = np.empty(len(addresses), np.intp)
        example_rows[address_codes] = np.arange(len(objects))
        objects = objects[example_rows]
    # pandas compares an array of only strings as C strings, which merges those with a lone surrogate.
    codes, values = pd.factorize(np.append(objects, np.array([None])))
    return codes[:-1] if address_codes is None else codes.take(address_codes), values


def get_objects(column: pd.Series) -> Array:
    """Return the values of `column` as Python objects, with "" for each missing one."""
    # to_numpy(na_value=...) is wrong on pandas 1.2 for a short column whose index does not start at 0.
    return np.where(column.isna().to_numpy(), "", column.astype(object).to_numpy())


def expand_to_rows(values: Array, codes: Array, missing: float) -> Array:
    """Return the entry of `values` for each of `codes`, and `missing` for the code -1."""
    return np.append(values, np.array(missing, values.dtype)).take(codes)


def count_codes(codes: Array, value_count: int) -> Array:
    """Return how often each of `value_count` values occurs in `codes`."""
    return np.bincount(codes.astype(np.intp) + 1, minlength=value_count + 1)[1:]


def merge_equal_names(codes: Array, names: Iterable[str], missing_name: str | None) -> tuple[Array, list[str]]:
    """Return `codes` renumbered so that equal `names` share one code, and the distinct names.

    Missing and empty values are named `missing_name`, or get the code -1 if that is None.
    """
    has_missing = len(codes) and codes.min() < 0
    # The last entry serves the code -1.
    all_names = [name or missing_name for name in names] + [missing_name if has_missing else None]
    distinct_names = [name for name in dict.fromkeys(all_names) if name is not None]
    indices: dict[str | None, int] = {name: index for index, name in enumerate(distinct_names)}
    return np.array([indices.get(name, -1) for name in all_names]).take(codes), distinct_names


def get_stored_numbers(column: pd.Series) -> Array | None:
    """Return `column` as float64 with NaN for missing values, or None if its dtype is not numeric."""
    if column.dtype.kind not in "biuf":
        return None
    dtype = _get_numpy_dtype(column.dtype) if _is_narrow_float(column.dtype) else np.dtype(np.float64)
    if isinstance(column.dtype, (np.dtype, pd.SparseDtype)):
        values = np.asarray(column, dtype)
    else:
        values = column.to_numpy(dtype, na_value=np.nan)
    return values if dtype == np.float64 else _widen_floats(values)


def round_to_dtype(number: float, dtype: Any) -> float:
    """Return `number` as it would be read from a column of `dtype`."""
    return float(_widen_floats(np.array([number], _get_numpy_dtype(dtype)))[0]) if _is_narrow_float(dtype) else number


def _is_narrow_float(dtype: Any) -> bool:
    return bool(dtype.kind == "f" and _get_numpy_dtype(dtype).itemsize < 8)


def _get_numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return np.dtype(dtype.subtype if isinstance(dtype, pd.SparseDtype) else getattr(dtype, "numpy_dtype", dtype))


def _widen_floats(narrow: Array) -> Array:
    """Return the shortest decimal that each value of `narrow` stands for: 0.7, where a cast gives 0.699999988.

    From 1e-13 to 1e7 this equals float(str(value)), which takes ten times as long.
    """
    wide = shortest = narrow.astype(np.float64)
    with np.errstate(all="ignore"):
        integer_digits = np.floor(np.log10(np.abs(wide))) + 1
        min_digits = np.finfo(narrow.dtype).precision
        for digits in range(min_digits + 3, min_digits - 1, -1):
            scale = _POWERS_OF_TEN.take((digits - integer_digits).astype(np.intp), mode="clip")
            rounded = np.rint(wide * scale) / scale
            shortest = np.where(rounded.astype(narrow.dtype) == narrow, rounded, shortest)
    return shortest


def prepare_column(column: pd.Series, special_values: Sequence[Any] = ()) -> pd.Series:
    """Return `column` in a dtype that can be indexed, with each of `special_values` replaced by a missing value."""
    arrow_type = str(getattr(column.dtype, "pyarrow_dtype", ""))
    if arrow_type in ("string_view", "binary_view"):
        # Arrow cannot take rows from its view types.
        values = column.array.__arrow_array__().cast("large_" + arrow_type[: -len("_view")])
        column = pd.Series(pd.arrays.ArrowExtensionArray(values), name=column.name)
    if not special_values or not (is_special := _find_special_values(column, special_values)).any():
        return column
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biu":
        # A nullable dtype, because long identifiers would merge as floats.
        column = column.convert_dtypes()
    return column.mask(is_special)


def _find_special_values(column: pd.Series, special_values: Sequence[Any]) -> Array:
    """Return True where `column` holds one of `special_values`, whether either is a number or text."""

    def make_key(value: object) -> str:
        # A date equals its midnight.
        return make_value_key(value).replace(" 00:00:00", "")

    keys = set(map(make_key, special_values))
    numbers = get_stored_numbers(column)
    if numbers is None or column.dtype.kind == "b":
        codes, values = factorize_column(column)
        return expand_to_rows(np.array([make_key(value) in keys for value in values], bool), codes, False)
    numeric_keys = [key for key in keys if not np.isnan(pd.to_numeric(key, errors="coerce"))]
    return np.isin(numbers, [round_to_dtype(float(key), column.dtype) for key in numeric_keys])
