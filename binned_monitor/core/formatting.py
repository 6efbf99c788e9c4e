"""Formats numbers and lists for messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence


def find_closest_match(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the one of `choices` most similar to `word`, ignoring case, or None if none reaches `cutoff`."""
    by_upper_case = {choice.upper(): choice for choice in choices}
    matches = difflib.get_close_matches(word.strip().upper(), list(by_upper_case), n=1, cutoff=cutoff)
    return by_upper_case[matches[0]] if matches else None


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `choices` to `word`, or else lists them all."""
    choices = list(choices)
    match = find_closest_match(word, choices)
    return f"Did you mean {match!r}?" if match else f"Choose from {', '.join(choices)}."


def format_values(values: Iterable[object], max_count: int = 5, max_length: int = 60) -> str:
    """Return up to `max_count` of `values` in quotes, each truncated to `max_length` characters."""
    texts = [str(value) for value in values]
    truncated = (text if len(text) <= max_length else text[: max_length - 3] + "..." for text in texts[:max_count])
    shown = ", ".join(map(repr, truncated))
    return shown + (f" and {len(texts) - max_count:,} more" if len(texts) > max_count else "")


def join_words(words: Sequence[str], max_count: int = 6) -> str:
    """Return `words` as "a, b and c", abbreviated to `max_count` items."""
    words = words if len(words) <= max_count else [*words[: max_count - 1], f"{len(words) - max_count + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def format_count(count: float, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`."""
    return f"{int(count):,} {noun}{'' if count == 1 else 's'}"


def format_number(value: float | None, compared_to: float | None = None) -> str:
    """Return `value` with three significant digits, or with as many as distinguish it from `compared_to`."""
    if value is None:
        return "no value"

    def format_digits(number: float, digits: int) -> str:
        return f"{number:,.0f}" if abs(number) >= 10 ** (digits - 1) else f"{number:.{digits}g}"

    for digits in range(3, 13):
        if compared_to is None or format_digits(value, digits) != format_digits(compared_to, digits):
            return format_digits(value, digits)
    return format_digits(value, 3)
