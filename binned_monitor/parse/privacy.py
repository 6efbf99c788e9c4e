"""Recognizes identifiers, and describes a value for a message without quoting what may be private."""

from __future__ import annotations

import re
from itertools import groupby

import numpy as np

from binned_monitor.core.arrays import Array
from binned_monitor.core.formatting import format_count
from binned_monitor.core.names import normalize_category

# A column with more distinct values than this is not assumed to hold classes.
MAX_QUOTED_CLASSES = 12

_EMAIL_ADDRESS = re.compile(r"[^@\s]{1,64}@[^@\s]{1,250}\.[a-zA-Z]{2,24}")
_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DATE = re.compile(
    rf"(?:(?:19|20)\d\d|\d\d?)[-/. ]{{0,2}}(?:[-/.qmw]\d\d?|{_MONTH_NAME})(?:[-/., ]{{1,2}}(?:\d\d?|(?:19|20)\d\d))?"
    r"(?:[t ]\d\d?:[\d:.]+(?: ?[a-z]{1,4}|[-+][\d:]+)?)?",
    re.IGNORECASE,
)
# At most four digits before the decimal separator, and a sign or unit such as in "<5" or "90+".
_SMALL_NUMBER = re.compile(r"[^\w\s@]{0,2}(?:\d{1,4}(?:[.,]\d+)?|\d\d[.,]\d{3}|inf)(?:e-\d+)?[^\w\s@]{0,2}")
_CLASS_NAME = re.compile(r"[^@]{1,30}")
# An e-mail address, a UUID or hash, or at least seven digits, as in an account, card or telephone number.
_IDENTIFIER = re.compile(
    rf"{_EMAIL_ADDRESS.pattern}|(?=.*\d)[0-9a-f-]{{16,}}|"
    rf"[a-z]{{0,8}}[-+_#( ]{{0,2}}\d(?:[-() ]{{0,2}}\d){{6,}}[a-z]{{0,2}}",
    re.IGNORECASE,
)


def looks_like_identifier(text: str) -> bool:
    """Return whether `text` has the form of an e-mail address, a UUID, or an account or telephone number."""
    return _IDENTIFIER.fullmatch(text) is not None and _DATE.fullmatch(text) is None


def has_email_address(text: str) -> bool:
    """Return whether `text` contains an e-mail address."""
    return "@" in text and _EMAIL_ADDRESS.search(text) is not None


def count_account_numbers(numbers: Array) -> int:
    """Return how many `numbers` look like account numbers, or 0 if they are amounts.

    Account numbers are integers of seven or more digits, nearly all of one length, and seldom round. Zero and negative
    numbers are ignored, as they may stand for a missing value.
    """
    positive = numbers[numbers > 0]
    long_integers = positive[(positive >= 1e6) & (positive == np.floor(positive))]
    if not len(long_integers) or np.mean(long_integers % 100 == 0) > 0.5:
        return 0
    count = int(np.bincount(np.log10(long_integers).astype(np.intp)).max())
    return count if count >= 0.95 * len(positive) else 0


def describe_value(value: object, may_be_class: bool = False) -> str:
    """Return `value` in quotes if it may be a date or a small number, and else its form, such as "<9 digits>".

    With `may_be_class`, short text is quoted too. Pass it only for a column with few distinct values.
    """
    text = normalize_category(value)
    is_class = may_be_class and _CLASS_NAME.fullmatch(text) and sum(map(str.isdigit, text)) < 5
    if len(text) <= 40 and (is_class or _DATE.fullmatch(text) or _SMALL_NUMBER.fullmatch(text)):
        return repr(text)
    return describe_form(text)


def describe_form(text: str) -> str:
    """Return the form of `text`, such as "<2 letters, 1 symbol, 6 digits>", with none of its characters."""
    if _EMAIL_ADDRESS.fullmatch(text):
        return "<an e-mail address>"
    kinds = ("digit" if character.isdigit() else "letter" if character.isalpha() else "symbol" for character in text)
    runs = [format_count(len(list(run)), kind) for kind, run in groupby(kinds)]
    return f"<{', '.join(runs)}>" if 0 < len(runs) <= 4 else f"<text of {format_count(len(text), 'character')}>"
