"""Numbers from a column of any dtype, with counts of how they are written and the decimal separator that fits."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Set
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd

from binned_monitor.aggregate.specs import Numbers
from binned_monitor.core.arrays import Array
from binned_monitor.core.names import MISSING_KEYS, normalize_category, normalize_text
from binned_monitor.parse.columns import count_codes, expand_to_rows, factorize_column, get_stored_numbers
from binned_monitor.parse.format_counts import NumberFormatCounts, SeparatorCounts, count_true, is_rare

# The notations of a value. A STORED one is not text.
PLAIN, STORED, BOOLEAN, PERCENTAGE, ACCOUNTING_NEGATIVE, ACCOUNTING_AMOUNT = range(6)

_JSON_NUMBER_TYPES = {int, float, type(None)}
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
# Full-width forms from East Asian keyboards, and the typographic minus and apostrophe.
_ASCII_CHARACTERS = str.maketrans("\uff05\uff0b\uff0c\uff0d\uff0e\u2212\u2019", "%+,-.-'")
_ASCII_CHARACTERS.update({0xFF10 + digit: ord(str(digit)) for digit in range(10)})
# Digits with at most one separator, which cannot be a thousands separator.
_SIMPLE_NUMBER = re.compile(r"-?(?![1-9]\d{0,2}[.,]\d{3}$)\d+(?:[.,]\d+)?(?:e[-+]?\d+)?", re.ASCII)
_ANY_NUMBER = {
    decimal: re.compile(
        rf"(?P<sign>[-+]?)(?=[{decimal}]?\d)"
        rf"(?P<integer>[1-9]\d{{0,2}}(?P<thousands>[{thousands}' ])\d{{3}}(?:(?P=thousands)\d{{3}})*(?!e)|\d*)"
        rf"(?:[{decimal}](?P<fraction>\d*))?(?:e(?P<exponent>[-+]?\d{{1,3}}))?(?P<percent> ?%)?",
        re.ASCII,
    )
    for decimal, thousands in (".,", ",.")
}
# A number without a leading zero, which would mark a code, and with no more digits than a float holds.
_EXACT_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})([.,][0-9]+)?(e-[0-9]+)?")
# A typical identifier. It is neither missing nor changed by normalization.
_PLAIN_CODE = "[A-Za-z_-]*[0-9][0-9A-Za-z_-]*"
_HIGH_EXPONENT = np.uint64(0x6 << 60)


def parse_numbers(
    column: pd.Series, decimal_separator: str | None, rejected_notations: Collection[int] | None = None
) -> tuple[Numbers, NumberFormatCounts]:
    """Return the numbers in `column` and counts of their formats.

    Where `decimal_separator` or `rejected_notations` is None, the values of `column` decide it.
    """
    values, counts = get_stored_numbers(column), None
    if values is None and column.dtype == object and set(map(type, column.to_numpy())) <= _JSON_NUMBER_TYPES:
        with suppress(OverflowError):
            values = column.to_numpy().astype(np.float64)
    if values is None:
        values, counts = _parse_objects(column, decimal_separator, rejected_notations)
    present = None if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biu" else np.isfinite(values)
    present_count = len(values) if present is None else count_true(present)
    if counts is None:
        is_boolean = column.dtype.kind == "b"
        counts = NumberFormatCounts(booleans=present_count) if is_boolean else NumberFormatCounts(present_count)
    if present is None or present_count == len(values):
        return Numbers(values, None, None), counts
    unreadable = np.isinf(values)
    counts = replace(counts, unreadable=count_true(unreadable))
    return Numbers(np.where(present, values, np.nan), present, unreadable), counts


def get_rejected_notations(counts: NumberFormatCounts) -> frozenset[int]:
    """Return the notations that occur in `counts` too seldom to be the column's convention.

    Among plain numbers, "12%" or "90-" is a remark or a typing error, and not 0.12 or -90.
    """
    negative_count = counts.accounting_negatives
    is_rejected = {
        PERCENTAGE: 0 < counts.percentages < counts.numbers / 2,
        ACCOUNTING_NEGATIVE: negative_count > 0 and is_rare(negative_count, counts.numbers - negative_count),
    }
    return frozenset(filter(is_rejected.get, is_rejected))


def _parse_objects(
    column: pd.Series, decimal_separator: str | None, rejected_notations: Collection[int] | None
) -> tuple[Array, NumberFormatCounts]:
    """Return floats, with NaN for a missing value and infinity for what is not a number, and their counts."""
    codes, distinct = factorize_column(column)
    values = np.asarray(distinct, object)
    with_point, with_comma, notations = readings = read_numbers(values)
    counts = _count_formats(values, readings, count_codes(codes, len(values)))
    numbers = with_comma if (decimal_separator or _get_majority_separator(counts.separators)) == "," else with_point
    rejected = get_rejected_notations(counts) if rejected_notations is None else rejected_notations
    return expand_to_rows(np.where(np.isin(notations, list(rejected)), np.inf, numbers), codes, np.nan), counts


def read_numbers(values: Array) -> Array:
    """Return three rows: `values` with a decimal point, `values` with a decimal comma, and their notations.

    A missing value is NaN, and what is not a number is infinity.
    """
    return np.array([_read_value(value) for value in values.tolist()]).reshape(-1, 3).T


def _read_value(value: object) -> tuple[float, float, int]:
    # The numbers come from float, as pandas.to_numeric can be off in the last digit.
    if isinstance(value, str) and _SIMPLE_NUMBER.fullmatch(value):
        number = float(value.replace(",", "."))
        return np.inf if "," in value else number, np.inf if "." in value else number, PLAIN
    if isinstance(value, (int, float, Decimal, np.integer, np.floating)) and not isinstance(value, bool):
        number = float(str(value))
        return number, number, STORED
    text, notation = _normalize_notation(normalize_text(value))
    return _read_text(text, "."), _read_text(text, ","), notation


def _normalize_notation(text: str) -> tuple[str, int]:
    """Return `text` in ASCII with its sign in front, and its notation."""
    text = text.lower().translate(_ASCII_CHARACTERS)
    negative = re.fullmatch(r"\((.*\d%?)\)|(.*\d)-", text)
    if negative:
        text = "-" + (negative[1] or negative[2])
    if text.endswith("%"):
        return text, PERCENTAGE
    if negative:
        # An amount of money such as 12.50- is never rejected, however few there are.
        return text, ACCOUNTING_AMOUNT if re.search(r"[.,]\d\d$", text) else ACCOUNTING_NEGATIVE
    return text, BOOLEAN if text in _BOOLEAN_VALUES else PLAIN


def _read_text(text: str, decimal_separator: str) -> float:
    match = _ANY_NUMBER[decimal_separator].fullmatch(text)
    if not match:
        return np.nan if text in MISSING_KEYS else _BOOLEAN_VALUES.get(text, np.inf)
    integer = match["integer"].replace(match["thousands"] or "", "")
    # Dividing 1.1 by 100 would not give the float nearest to 0.011.
    exponent = int(match["exponent"] or 0) - (2 if match["percent"] else 0)
    return float(f"{match['sign']}{integer}.{match['fraction'] or 0}e{exponent}")


def _count_formats(values: Array, readings: Array, row_counts: Array) -> NumberFormatCounts:
    def count_rows(mask: Array) -> int:
        return int(row_counts[mask].sum())

    point, comma, notations = np.abs(readings)
    fits_point, fits_comma = np.isfinite(point), np.isfinite(comma)
    is_number = (fits_point | fits_comma) & (notations != BOOLEAN)
    is_ambiguous = fits_point & fits_comma & (point != comma)
    return NumberFormatCounts(
        numbers=count_rows(is_number),
        booleans=count_rows(notations == BOOLEAN),
        words=count_rows(np.isinf(point) & np.isinf(comma)),
        percentages=count_rows(is_number & (notations == PERCENTAGE)),
        accounting_negatives=count_rows(is_number & np.isin(notations, [ACCOUNTING_NEGATIVE, ACCOUNTING_AMOUNT])),
        separators=SeparatorCounts(
            total=count_rows(is_number & (notations != STORED)),
            only_point=count_rows(fits_point & ~fits_comma),
            only_comma=count_rows(fits_comma & ~fits_point),
            ambiguous=count_rows(is_ambiguous),
            # The character in the text gives the smaller value when it is the decimal separator.
            ambiguous_commas=count_rows(is_ambiguous & (comma < point)),
            ambiguous_examples=tuple(values[is_ambiguous][:1]),
        ),
    )


def parse_identities(column: pd.Series, is_numeric: bool) -> tuple[Array, NumberFormatCounts]:
    """Return floats that are equal where the values of `column` are, for counting them, and counts of their kinds.

    A word such as NA is missing if the column `is_numeric`, and a value otherwise.
    """
    numbers = get_stored_numbers(column)
    if numbers is not None and column.dtype.kind != "b" and not (np.abs(numbers) >= 1e15).any():
        return numbers, NumberFormatCounts(count_true(~np.isnan(numbers)))
    codes, values = factorize_column(column)
    names = np.array(values, object)
    is_plain, is_number, is_missing, has_comma = np.zeros((4, len(names)), bool)
    if pd.api.types.infer_dtype(values) == "string":
        # Where Arrow stores the text, this makes no Python call for a typical identifier.
        texts = pd.Series(values, dtype=values.dtype).str
        is_plain[:], is_number[:] = texts.fullmatch(_PLAIN_CODE), texts.fullmatch(_EXACT_NUMBER.pattern)
    names[~is_plain] = other_names = [normalize_category(value) for value in names[~is_plain]]
    has_comma[~is_plain] = ["," in name for name in other_names]
    is_number[~is_plain] = [_EXACT_NUMBER.fullmatch(name) is not None for name in other_names]
    is_missing[~is_plain] = [name.casefold() in MISSING_KEYS for name in other_names]
    is_float, identities = is_number & ~has_comma, np.empty(len(names))
    identities[is_float] = names[is_float].astype(np.float64)
    # A hash becomes a float that is far above any count or amount. pandas cannot hash an empty array.
    hashes = pd.util.hash_array(np.append(names[~is_float], ""), categorize=False)[:-1]
    identities[~is_float] = (hashes >> np.uint64(4) | _HIGH_EXPONENT).view(np.float64)
    identities[is_missing if is_numeric else names == ""] = np.nan
    row_counts = count_codes(codes, len(names))
    counts = NumberFormatCounts(int(row_counts[is_number].sum()), words=int(row_counts[~is_number & ~is_missing].sum()))
    return expand_to_rows(identities, codes, np.nan), counts


class SeparatorChoice(NamedTuple):
    separator: str
    assumed: bool = False  # the column's values do not prove it, so a note is due
    undecided: bool = False  # both separators fit, so the job must stop


def choose_decimal_separators(
    columns: Mapping[str, NumberFormatCounts], given: str | None, default: str | None
) -> dict[str, SeparatorChoice]:
    """Return a choice for each of `columns`. `given` is DECIMAL_MARK, and `default` is what the file format implies."""
    if given:
        return {name: SeparatorChoice(_apply_given(given, counts.separators)) for name, counts in columns.items()}
    table_separators = {
        _get_majority_separator(counts)
        for counts in (column.separators for column in columns.values())
        if _is_conclusive(counts) and not is_rare(counts.unambiguous, counts.total - counts.unambiguous)
    }
    return {name: _infer_separator(counts.separators, table_separators, default) for name, counts in columns.items()}


def _get_majority_separator(counts: SeparatorCounts) -> str:
    """Return the separator that reads more of the numbers in `counts`."""
    return "," if counts.only_comma > counts.only_point else "."


def _is_conclusive(counts: SeparatorCounts) -> bool:
    return not is_rare(max(counts.only_point, counts.only_comma), counts.ambiguous)


def _apply_given(given: str, counts: SeparatorCounts) -> str:
    """A column that only the other separator fits keeps that, because the reference may come from another system."""
    fitting_count = counts.ambiguous + (counts.only_point if given == "." else counts.only_comma)
    return _get_majority_separator(counts) if counts.unambiguous and not fitting_count else given


def _infer_separator(counts: SeparatorCounts, table_separators: Set[str], default: str | None) -> SeparatorChoice:
    if _is_conclusive(counts):
        separator = _get_majority_separator(counts)
        has_commas = separator == "," or counts.ambiguous_commas > 0
        return SeparatorChoice(separator, assumed=has_commas and counts.ambiguous > counts.unambiguous)
    implied = {default} if default else set()
    if not counts.ambiguous:
        return SeparatorChoice("," if (table_separators or implied) == {","} else ".")
    candidates = {*table_separators, *implied}
    if not counts.ambiguous_commas:
        # Many programs write decimal points between semicolons, so the file format alone does not rule them out.
        candidates = set(table_separators) or {".", *implied}
    # Rare values cannot choose a separator, but they can contradict one.
    rare_separators = {separator for separator, count in ((".", counts.only_point), (",", counts.only_comma)) if count}
    if not candidates or len(candidates | rare_separators) > 1:
        return SeparatorChoice(".", undecided=True)
    (separator,) = candidates
    is_confirmed = separator == "." and not counts.ambiguous_commas and bool(table_separators or rare_separators)
    return SeparatorChoice(separator, assumed=not is_confirmed)
