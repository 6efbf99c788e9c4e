"""Parsers for the forms of a parameter value, as JSON or as typed into a form. Invalid values raise MonitorError."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from numbers import Integral
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from binned_monitor.core.calendar import DAY, HOUR, Delay
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import format_suggestion
from binned_monitor.core.names import make_binary_key

# A date, which may be followed by the first or the last second of its day.
ISO_DAY_PATTERN = r"(\d{4}-\d\d-\d\d)([ T](00:00(:00)?|23:59(:59)?)(\.\d+)?Z?)?"


def decode_json(value: Any) -> Any:
    """Return the decoded value of a string that starts like JSON, and any other value unchanged."""
    if not isinstance(value, str) or value.strip()[:1] not in ("[", "{", '"'):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise MonitorError(f"{value!r:.200} starts like JSON but is not ({error}). JSON needs double quotes.") from None


def is_unset(value: Any) -> bool:
    """Return whether value is None, empty text or the text "null"."""
    return value is None or (isinstance(value, str) and value.strip() in ("", "null"))


def is_sequence(value: Any) -> bool:
    """Return whether value is an ordered collection. A set is not: its order would vary between runs."""
    return isinstance(value, (list, tuple, pd.Index, pd.Series)) or (isinstance(value, np.ndarray) and value.ndim == 1)


def parse_each(parse: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    """Return the result of parse for each of values, or raise one error that lists every invalid value."""
    results, errors = [], []
    for value in values:
        try:
            results.append(parse(value))
        except MonitorError as error:
            errors.append(str(error))
    if errors:
        raise MonitorError("\n".join(errors))
    return results


def parse_text(value: Any) -> str:
    """Return value, a non-empty string, an integer or a path, as text."""
    if isinstance(value, str) and value.strip().startswith('"'):
        # A name may itself start with a quote.
        with suppress(MonitorError):
            value = decode_json(value)
    if isinstance(value, bool) or not isinstance(value, (str, Integral, PurePath)) or not str(value).strip():
        raise MonitorError(f"expected a name, not {value!r}.")
    return str(value)


def parse_list(value: Any) -> list[str]:
    """Return the distinct names in value, which is a sequence or comma-separated text."""
    value = decode_json(value)
    if isinstance(value, str):
        value = [part for part in value.split(",") if part.strip()]
    if not is_sequence(value):
        raise MonitorError(f"expected a list, not {value!r}.")
    return list(dict.fromkeys(parse_text(entry).strip() for entry in value))


def parse_mapping(value: Any, example: str, parse_entry: Callable[[Any], Any] = lambda entry: entry) -> dict[str, Any]:
    """Return the JSON object value with parse_entry applied to each entry. The error message shows example."""
    value = decode_json(value)
    if isinstance(value, list) and not value:
        return {}
    if not isinstance(value, Mapping):
        raise MonitorError(f"expected an object such as {example}, not {value!r}.")
    return dict(zip(map(str, value), parse_each(parse_entry, value.values())))


def make_number_parser(
    description: str, is_valid: Callable[[float], bool], dtype: type = float
) -> Callable[[Any], Any]:
    """Return a parser of finite numbers that dtype holds and that satisfy is_valid. Its error quotes description."""

    def parse(value: Any) -> Any:
        with suppress(TypeError, ValueError, OverflowError):
            number = math.nan if isinstance(value, bool) else float(decode_json(value))
            if math.isfinite(number) and dtype(number) == number and is_valid(number):
                return dtype(number)
        raise MonitorError(f"expected {description}, not {value!r}.")

    return parse


parse_number = make_number_parser("a number", math.isfinite)


def parse_boolean(value: Any) -> bool:
    """Return value, any spelling of true or false, as a bool."""
    key = make_binary_key(decode_json(value))
    if key not in ("true", "false"):
        raise MonitorError(f"expected true or false, not {value!r}.")
    return key == "true"


def make_choice_parser(choices: Iterable[str], noun: str) -> Callable[[Any], str]:
    """Return a parser that accepts one of choices in any letter case. Its error says the value is not noun."""
    by_upper_case = {choice.upper(): choice for choice in choices}

    def parse_choice(value: Any) -> str:
        word = parse_text(value).strip()
        if word.upper() not in by_upper_case:
            raise MonitorError(f"{word!r} is not {noun}. {format_suggestion(word, by_upper_case.values())}")
        return by_upper_case[word.upper()]

    return parse_choice


def parse_scalars(value: Any) -> list[Any]:
    """Return value, one scalar or a non-empty sequence of scalars, as a list."""
    value = decode_json(value)
    scalars = list(value) if is_sequence(value) else [value]
    if not scalars or not all(scalar is not None and pd.api.types.is_scalar(scalar) for scalar in scalars):
        raise MonitorError(f'expected one value, or a list such as ["High", "Medium"], not {value!r}.')
    return scalars


def parse_class_keys(value: Any) -> tuple[str, ...]:
    """Return the keys of the one or more values that value assigns to a class."""
    return tuple(dict.fromkeys(map(make_binary_key, parse_scalars(value))))


def parse_delay(value: Any) -> Delay:
    """Return value, such as "30D", as a duration."""
    text = str(decode_json(value)).strip()
    match = re.fullmatch(r"(\d{1,4}) *(h|hours?|d|days?|w|weeks?|m|months?|y|years?)", text.lower())
    if not match:
        raise MonitorError(f"expected a length of time such as 48h, 30D, 8W, 12M (months) or 2Y, not {value!r}.")
    count, unit = int(match[1]), match[2][0]
    if unit in "my":
        return Delay(text, months=count * (12 if unit == "y" else 1))
    return Delay(text, length=count * {"h": HOUR, "d": DAY, "w": 7 * DAY}[unit])


def parse_time_zone(value: Any) -> str:
    """Return value as the name of a time zone that pandas knows."""
    name = parse_text(value).strip()
    with suppress(KeyError, ValueError, TypeError, OSError, IndexError):
        if pd.Timestamp(0, tz="UTC").tz_convert(name).tz is not None:
            return name
    raise MonitorError(f"{name!r} is not a time zone. Use a name such as 'UTC' or 'Europe/Berlin'.")


def parse_day_start(value: Any) -> int:
    """Return the first microsecond of the day in value, an ISO 8601 date."""
    with suppress(ValueError):
        if match := re.fullmatch(ISO_DAY_PATTERN, str(decode_json(value)).strip()):
            return int(np.datetime64(match[1], "us").astype(np.int64))
    raise MonitorError(f"expected a date without a time of day, such as 2024-01-31, not {value!r}.")


def parse_day_end(value: Any) -> int:
    """Return the first microsecond after the day in value, an ISO 8601 date."""
    return parse_day_start(value) + DAY
