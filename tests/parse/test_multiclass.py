"""Which values are one class, when there are many."""

from decimal import Decimal
from functools import partial

import helpers
import pandas as pd
import pytest

run_weekly = partial(helpers.run_monitor, ALERT_METHOD="none", BINS_TO_CALC=["W"])


def run_accuracy(data, **parameters):
    return run_weekly(data, TASK="multiclass", METRICS_TO_CALC=["ACC"], **parameters)


def make_rows(labels, predictions):
    return pd.DataFrame({"label": labels, "score": predictions, "Date": "2024-01-10"})


def join_notes(result):
    return " ".join(row["note"] for row in result["notes"])


@pytest.mark.parametrize("label, prediction", [("250.1", "250.10"), ("250.0", "250.00"), ("01", "1"), ("1E1", "10")])
def test_codes_that_are_text_keep_their_digits(tmp_path, label, prediction):
    rows = make_rows([label, "7"], [prediction, "7"])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    assert run_accuracy(rows)["ACC_overall"] == run_accuracy(tmp_path / "rows.csv")["ACC_overall"] == 0.5


def test_codes_of_one_value_in_different_columns_get_a_note():
    assert "two classes" in join_notes(run_accuracy(make_rows(["01", "7"], ["1", "7"])))


def test_classes_that_differ_only_in_width_get_a_note():
    assert "only in width" in join_notes(run_accuracy(make_rows(["cat", "dog"], ["\uff43at", "dog"])))
    assert "only in width" not in join_notes(run_accuracy(make_rows(["cat", "dog"], ["CAT", "dog"])))


@pytest.mark.parametrize("label, prediction", [("Cat", "CAT "), ("1.0", "1"), (1, "1"), (Decimal("2.50"), "2.5")])
def test_case_and_the_type_of_a_number_make_no_other_class(label, prediction):
    assert run_accuracy(make_rows([label, "7"], [prediction, "7"]))["ACC_overall"] == 1


def test_stored_number_is_the_one_code_that_has_its_value():
    result = run_accuracy(make_rows(["01", "250.10", "7.0", "7.00"], [1, 250.1, 7, 7]))
    assert result["ACC_overall"] == 0.75
    assert "two classes" not in join_notes(result)


def test_stored_labels_find_the_probabilities_of_their_codes():
    rows = make_rows([1, 2], [1, 2]).assign(p=[1, 0.5], q=[0, 0.5])
    job = {"TASK": "multiclass", "METRICS_TO_CALC": ["AUC"], "PROBABILITY_COLUMN_NAME": {"01": "p", "02": "q"}}
    assert run_weekly(rows, **job)["AUC_overall"] == 1


@pytest.mark.parametrize("token", ["NA", "null", "None", "."])
def test_missing_token_in_only_one_column_is_missing(token):
    result = run_accuracy(make_rows(["a", "b", token], ["a", "b", "c"]))
    assert (result["ACC_overall"], result["rows_unlabelled"]) == (1, 1)
    result = run_accuracy(make_rows(["a", "b"] * 20 + ["c"], ["a", "b"] * 20 + [token]))
    assert (result["ACC_overall"], result["rows_unrecognised"]) == (1, 1)


def test_missing_token_in_labels_and_predictions_is_a_class():
    result = run_accuracy(make_rows(["a", "None", "None", "NA"], ["a", "none", "a", "a"]))
    assert (result["ACC_overall"], result["rows_unlabelled"]) == (pytest.approx(2 / 3), 1)
    assert "'None' was taken as a class" in join_notes(result)


def test_spreadsheet_error_is_unrecognised():
    result = run_accuracy(make_rows(["a", "b"] * 20 + ["#REF!"], ["a", "b"] * 20 + ["a"]))
    assert (result["ACC_overall"], result["rows_unrecognised"], result["rows_unlabelled"]) == (1, 1, 0)
