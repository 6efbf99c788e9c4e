"""Identifiers stay out of results and errors."""

import json

import numpy as np
import pytest
from helpers import get_error_message, make_predictions, run_monitor

from binned_monitor.io import source

ROWS = make_predictions(1500)[["Date", "label", "score"]]
RANDOM = np.random.default_rng(0)
PEOPLE = RANDOM.integers(0, 30, len(ROWS))
ACCOUNTS = RANDOM.integers(10**8, 10**9, 30)[PEOPLE]
IDENTIFIERS = {
    "contact": [f"user{person}@example.org" for person in PEOPLE],
    "channel": ["web" if person else "Ada <ada@example.org>" for person in PEOPLE],
    "payer": ACCOUNTS,
    "payee": np.where(PEOPLE < 10, 0, ACCOUNTS).astype(float),
    "holder": ACCOUNTS.astype(str),
    "padded": [f"00{account}" for account in ACCOUNTS],
    "caller": [f"+1 (555) 010-{1000 + person}" for person in PEOPLE],
    "session": [f"3f2b8c1e-9d4a-4e7b-a1c5-{person:012x}" for person in PEOPLE],
    "patient_id": [f"P{index % 80}" for index in ROWS.index],
}
INPUTS = {
    "price": RANDOM.integers(1000, 9999, len(ROWS)) * 1000,
    "account_balance": RANDOM.lognormal(14, 2, len(ROWS)).round(),
    "site_id": PEOPLE,
    "diagnosis": [f"E11.{person}" for person in PEOPLE],
}


def test_wildcard_excludes_identifiers_that_repeat():
    result = run_monitor(ROWS.assign(**IDENTIFIERS, **INPUTS), DRIFT_COLUMNS="*", SEARCH_COLUMNS="*")
    assert {row["column"] for row in result["likeness"]} == set(INPUTS)
    assert "example.org" not in json.dumps(result)


def test_named_identifier_is_monitored():
    result = run_monitor(ROWS.assign(**IDENTIFIERS), DRIFT_COLUMNS=["contact", "*"])
    assert [row["column"] for row in result["likeness"]] == ["contact"]


@pytest.mark.parametrize("column", ["contact", "payer", "caller"])
@pytest.mark.parametrize("parameter", ["LABEL_COLUMN_NAME", "PROBABILITY_COLUMN_NAME", "WEIGHT_COLUMN_NAME"])
def test_error_quotes_no_identifier(column, parameter):
    rows = ROWS.assign(**IDENTIFIERS).assign(payer=-ACCOUNTS)[:3]
    message = get_error_message(rows, **{parameter: column})
    assert repr(column) in message and not any(str(value).lstrip("-") in message for value in rows[column])


@pytest.mark.parametrize(
    "value, description",
    [
        ("ada@example.org", "<an e-mail address>"),
        ("AB-123456", "<2 letters, 1 symbol, 6 digits>"),
        ("Ada Lovelace, London", "<text of 20 characters>"),
        ("31/02/2024", "'31/02/2024'"),
        ("<5", "'<5'"),
    ],
)
def test_error_gives_the_form_and_the_row_in_the_table(value, description, monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 32)
    rows = ROWS[:200].assign(dose=["1"] * 170 + [value] + ["1"] * 29)
    rows.loc[165, "Date"] = None
    message = get_error_message(rows, NUMERIC_AGGS_TO_CALC={"dose": "mean"}, MAX_UNUSABLE_SHARE=0)
    assert f"{description} in row 171" in message
