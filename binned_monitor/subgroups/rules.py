"""Features, and rules on them in the syntax of DataFrame.query.

A feature is a searched column discretised into a few levels. A condition is a set of one feature's levels, and a rule
is a conjunction of one or two conditions.
"""

from __future__ import annotations

import keyword
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from binned_monitor.aggregate.aggregate import MAX_SEGMENTS
from binned_monitor.core.arrays import Array
from binned_monitor.core.names import MISSING_KEYS
from binned_monitor.inference.profiles import Profile
from binned_monitor.subgroups.quantiles import Sketch

MISSING_LEVEL = 0
# In a column with at most this many distinct integers, equality with each is a condition too.
MAX_CODE_COUNT = 50
# A float holds every integer below this.
MAX_EXACT_INTEGER = 2**53
BOOLEANS = {"true": True, "false": False}


class Condition(NamedTuple):
    """One comparison, such as age >= 60."""

    column: str
    text: str
    level_mask: Array  # whether each level of the column's feature satisfies it


class Rule(NamedTuple):
    """A conjunction of conditions."""

    conditions: Sequence[Condition]

    @property
    def text(self) -> str:
        """The query, with equalities first and upper bounds last."""
        texts = sorted((part.text for part in self.conditions), key=lambda text: (" == " not in text, " <" in text))
        return " and ".join(texts)

    @property
    def columns(self) -> set[str]:
        """The columns that the rule reads."""
        return {condition.column for condition in self.conditions}

    def match(self, levels: Mapping[str, Array]) -> Array:
        """Return a mask of the rows that satisfy the rule, given their levels in each column."""
        return np.logical_and.reduce([part.level_mask.take(levels[part.column]) for part in self.conditions])


class Feature(NamedTuple):
    """A searched column. Level 0 holds its missing values."""

    level_count: int
    encode: Callable[[Any], Array]  # from a Categorical or an array of numbers to the level of each row
    conditions: list[Condition]  # of two that select the same rows, the better worded is first
    is_ordered: bool = False


def build_number_feature(
    profile: Profile, sketch: Sketch, missing_tokens: Counter[Any], special_values: Sequence[Any]
) -> Feature:
    """Return the feature of a numeric column. Level 1 lies below its first edge, and each later one starts at an edge.

    Args:
        profile: the profile of the column.
        sketch: its values in the reference.
        missing_tokens: if a DataFrame holds the column as text, None and its other spellings of a missing value.
        special_values: the values that stand for a missing one.
    """
    column, name, cuts = profile.name, _quote_name(profile.name), sketch.choose_decile_cuts()
    tokens = _select_finite(special_values)
    if missing_tokens:
        tokens = list(dict.fromkeys([*special_values, *map(str, special_values), *find_missing_tokens(missing_tokens)]))
    if tokens:
        name += f".mask({name}.isin({_quote_value(tokens)}))"
    if missing_tokens:
        name += ".astype('float')"
    has_codes = profile.is_integer and len(profile.values or ()) <= MAX_CODE_COUNT
    codes = [code for code in _select_finite(profile.values or ()) if has_codes and abs(code) < MAX_EXACT_INTEGER]
    edges = sorted(cuts | {(code + step, False) for code in codes for step in (0, 1)})
    levels = np.arange(len(edges) + 2)
    comparisons = [("==", code, levels == edges.index((code, False)) + 2) for code in codes]
    for number, is_strict in sorted(cuts):
        is_above = levels >= edges.index((number, is_strict)) + 2
        comparisons.append((">" if is_strict else ">=", number, is_above))
        comparisons.append(("<=" if is_strict else "<", number, ~is_above & (levels != MISSING_LEVEL)))
    conditions = [Condition(column, f"{name} {sign} {_quote_value(value)}", mask) for sign, value, mask in comparisons]
    conditions += _list_missing_conditions(column, tokens, levels)
    return Feature(len(levels), partial(_encode_numbers, edges), conditions, is_ordered=True)


def build_category_feature(
    column: str, row_counts: Counter[Any], special_values: Sequence[Any], is_untyped: bool
) -> Feature:
    """Return the feature of a categorical column, whose rules match what pandas reads from the source.

    Args:
        column: the name of the column.
        row_counts: the number of rows of each value, as the source spells it.
        special_values: the values that stand for a missing one.
        is_untyped: whether the source stores every value as text, as a CSV file does.
    """
    # pandas.read_csv makes these tokens missing, and a column that holds only true and false boolean.
    tokens = find_missing_tokens(row_counts) if is_untyped else []
    present = sorted(row_counts.keys() - set(tokens), key=lambda value: (-row_counts[value], repr(value)))
    is_boolean = is_untyped and all(str(value).lower() in BOOLEANS for value in present)
    text_by_value = {
        value: _format_equality(column, BOOLEANS[str(value).lower()] if is_boolean else value)
        for value in present[:MAX_SEGMENTS]
    }
    texts = list(dict.fromkeys(text_by_value.values()))
    level_by_value = {value: texts.index(text) + 1 for value, text in text_by_value.items()}
    level_by_value.update(dict.fromkeys(tokens, MISSING_LEVEL))
    # The last level holds all other values.
    levels = np.arange(len(texts) + 2)
    conditions = [Condition(column, text, levels == level) for level, text in enumerate(texts, 1)]
    conditions += _list_missing_conditions(column, [*special_values, *filter(None, tokens)], levels)
    return Feature(len(levels), partial(_encode_categories, level_by_value, levels[-1]), conditions)


def find_missing_tokens(values: Iterable[Any]) -> list[str]:
    """Return those of values that spell a missing value, such as "NA", sorted."""
    return sorted(value for value in values if isinstance(value, str) and value.strip().casefold() in MISSING_KEYS)


def _encode_numbers(edges: Sequence[tuple[float, bool]], data: Array) -> Array:
    levels = (~np.isnan(data)).view(np.uint8)
    # With so few edges this is several times faster than a binary search.
    for number, is_strict in edges:
        levels += (data > number if is_strict else data >= number).view(np.uint8)
    return levels


def _encode_categories(level_by_value: Mapping[Any, int], other_level: int, data: pd.Categorical) -> Array:
    levels = [level_by_value.get(value, other_level) for value in data.categories]
    return np.array([*levels, MISSING_LEVEL], np.uint8).take(data.codes)


def _list_missing_conditions(column: str, tokens: list[Any], levels: Array) -> list[Condition]:
    """Return the conditions for a missing and a present value. tokens are missing, although a DataFrame holds them."""
    name, quoted = _quote_name(column), _quote_value(tokens)
    missing = f"({name}.isna() or {name} in {quoted})" if tokens else f"{name}.isna()"
    present = f"{name}.notna() and {name} not in {quoted}" if tokens else f"{name}.notna()"
    return [Condition(column, missing, levels == MISSING_LEVEL), Condition(column, present, levels != MISSING_LEVEL)]


def _format_equality(column: str, value: Any) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, (str, int, float)):
        return f"{_quote_name(column)} == {_quote_value(value)}"
    # A query has no literal for values such as the intervals of pandas.cut.
    return f"{_quote_name(column)}.astype('str') == {_quote_value(str(value))}"


def _select_finite(values: Iterable[Any]) -> list[Any]:
    numbers = pd.to_numeric(pd.Series(list(values), dtype=object), errors="coerce").to_numpy(np.float64)
    return list(np.unique(numbers[np.isfinite(numbers)]).tolist())


def _quote_name(column: str) -> str:
    return column if column.isidentifier() and not keyword.iskeyword(column) else f"`{column.replace('`', '``')}`"


def _quote_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_quote_value, value))}]"
    if isinstance(value, float) and value.is_integer() and abs(value) < MAX_EXACT_INTEGER:
        return f"{value:.0f}"
    # Older versions of pandas take a backtick for the start of a name, even inside quotes.
    return repr(value).replace("`", r"\x60")
