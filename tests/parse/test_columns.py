"""Names and two classes in a table, and the account of its rows."""

import io
from decimal import Decimal
from functools import partial

import helpers
import numpy as np
import pandas as pd
import pytest
from helpers import assert_results_close, get_error_message, make_confusion_rows, make_predictions
from pytest import approx

from binned_metrics import MonitorError, calculate_binned_metrics, calculate_metrics
from binned_monitor.io import source

run_weekly = partial(helpers.run_monitor, ALERT_METHOD="none", BINS_TO_CALC=["W"])

pytestmark = pytest.mark.filterwarnings("error")

CONFUSION_JOB = {"METRICS_TO_CALC": ["TP", "FP", "FN", "TN"], "BINS_TO_CALC": ["D"]}


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 32)
    monkeypatch.setattr(source, "SAMPLE_ROW_COUNT", 4)


def count_confusion(rows, **parameters):
    result = run_weekly(rows, **CONFUSION_JOB, **parameters)
    return tuple(result[f"{code}_overall"] for code in CONFUSION_JOB["METRICS_TO_CALC"])


def get_row_counts(result):
    return [result[f"rows_{part}"] for part in ("total", "without_time", "unrecognised", "unlabelled", "used")]


def join_notes(result):
    return " ".join(row["note"] for row in result["notes"])


def make_spelled_table(true, false, dtype=object):
    """40 true positives, 3 false positives, 7 false negatives and 50 true negatives."""
    rows = make_confusion_rows(40, 3, 7, 50)
    flags = {"label": rows.label, "score": rows.score == "YES"}
    return rows.assign(**{k: pd.Series([true if f else false for f in v], dtype=dtype) for k, v in flags.items()})


def make_age_table(values, dtype=object):
    return make_confusion_rows(len(values), 0, 0, 0).assign(patient_age=pd.Series(values, dtype=dtype))


def test_exact_name_wins_over_one_in_another_case():
    assert count_confusion(make_confusion_rows(4, 3, 2, 1).assign(LABEL=False)) == (4, 3, 2, 1)


def test_names_match_without_case_or_outer_spaces():
    assert count_confusion(
        make_confusion_rows(4, 3, 2, 1).rename(columns={"label": " Label\xa0", "Date": "\ufeffDATE"})
    ) == (
        4,
        3,
        2,
        1,
    )


def test_space_in_a_name_matches_an_underscore_unless_a_closer_name_does():
    rows = make_age_table([50]).rename(columns={"patient_age": "Patient  Age"})
    assert run_weekly(rows)["patient_age_mean_overall"] == 50
    assert run_weekly(rows.assign(PATIENT_AGE=60))["patient_age_mean_overall"] == 60


def test_column_may_be_named_by_a_number():
    assert count_confusion(make_confusion_rows(4, 3, 2, 1).rename(columns={"label": 0}), LABEL_COLUMN_NAME=0) == (
        4,
        3,
        2,
        1,
    )


def test_two_columns_that_could_be_meant_are_rejected():
    rows = make_confusion_rows(4, 3, 2, 1)
    assert "2 columns" in get_error_message(rows.rename(columns={"label": "Label"}).assign(LABEL=False))


def test_every_missing_column_is_named_beside_those_there_are():
    message = get_error_message(
        make_confusion_rows(1, 1, 1, 1).rename(columns={"label": "labels"}), SEGMENT_COLUMNS=["ward"]
    )
    assert "LABEL_COLUMN_NAME" in message and "Did you mean 'labels'?" in message
    assert "SEGMENT_COLUMNS" in message and "'labels', 'score', 'Date'" in message


def test_callers_table_is_left_as_it_was():
    rows = make_predictions(100).rename(columns=str.upper).set_index("DATE")
    before = rows.copy()
    run_weekly(rows, SEGMENT_COLUMNS=["site"])
    pd.testing.assert_frame_equal(rows, before)
    assert rows["LABEL"].name == "LABEL"


@pytest.mark.parametrize(
    "true, false, dtype",
    [
        *((True, False, dtype) for dtype in (bool, "boolean", object, "category", "Sparse[bool]")),
        *((1, 0, dtype) for dtype in ("int8", "uint64", "Int64", "float32", "Float64", object, "category")),
        *((" Yes", "n ", dtype) for dtype in (object, str, "string", "category")),
        ("T", "False", object),
        ("1.0", "0,0", object),
        (1.0, -0.0, object),
        (Decimal("1.00"), Decimal("0"), object),
    ],
)
def test_each_family_of_true_and_false_needs_no_parameter(true, false, dtype):
    assert count_confusion(make_spelled_table(true, false, dtype)) == (40, 3, 7, 50)


@pytest.mark.parametrize(
    "true, false, given",
    [
        ("Sepsis", "None", " SEPSIS"),
        (2, 1, "2.0"),
        (0, 1, False),
        ("NA", "EU", "NA"),
        (0.5, 1.5, "0.50"),
        ("é", "e", "É"),
    ],
)
def test_one_other_value_is_the_false_one(true, false, given):
    assert count_confusion(make_spelled_table(true, false), LABEL_TRUE_VALUE=given, SCORE_TRUE_VALUE=given) == (
        40,
        3,
        7,
        50,
    )


def test_false_value_that_only_a_late_batch_holds_is_inferred_and_noted():
    rows = make_confusion_rows(100, 0, 0, 0).assign(label=["ill"] * 90 + ["well"] + ["ill"] * 9)
    assert count_confusion(rows, LABEL_TRUE_VALUE="ill") == (99, 1, 0, 0)
    assert "'well' was taken as the false value" in join_notes(run_weekly(rows, LABEL_TRUE_VALUE="ill"))


def test_class_that_never_occurs_beside_an_unknown_value_is_rejected_however_rare():
    message = get_error_message(make_confusion_rows(1, 0, 0, 200).assign(label=["pos"] + [False] * 200))
    assert "'pos' in row 1" in message and "LABEL_TRUE_VALUE" in message


@pytest.mark.parametrize("false_value", [{}, {"SCORE_FALSE_VALUE": ["low", "none"]}])
def test_several_values_may_count_as_one_class(false_value):
    rows = make_confusion_rows(40, 0, 0, 40).assign(score=["High", "Medium", "medium", "Low"] * 20)
    assert count_confusion(rows, SCORE_TRUE_VALUE=["High", "Medium"], **false_value) == (30, 30, 10, 10)


def test_listed_value_need_not_occur():
    rows = make_confusion_rows(1, 0, 0, 40).assign(score=["Medium"] + ["Low"] * 39 + ["?"])
    assert count_confusion(rows, SCORE_TRUE_VALUE=["High", "Medium"], SCORE_FALSE_VALUE="Low") == (1, 0, 0, 39)


def test_note_names_a_class_as_the_table_writes_it():
    assert "'1' was taken as the false value" in join_notes(
        run_weekly(make_spelled_table(2, 1), LABEL_TRUE_VALUE=2, SCORE_TRUE_VALUE=2)
    )


def test_lone_dot_is_a_label_that_has_not_arrived():
    assert run_weekly(make_confusion_rows(3, 0, 0, 0).assign(label=["1", ".", "0"]))["rows_unlabelled"] == 1


def test_missing_predictions_are_unrecognised_but_do_not_reject_the_job():
    rows = pd.concat(
        [
            make_confusion_rows(40, 10, 10, 40, "2024-01-10"),
            make_confusion_rows(50, 0, 0, 0, "2024-06-10").assign(score=None),
        ]
    )
    assert get_row_counts(run_weekly(rows, REFERENCE_END="2024-01-31")) == [150, 0, 50, 0, 100]


def test_probabilities_in_the_score_column_point_to_the_threshold():
    assert "THRESHOLD" in get_error_message(make_predictions(100), SCORE_COLUMN_NAME="probability")


def test_each_row_is_counted_once_under_the_first_reason():
    rows = make_confusion_rows(50, 50, 50, 50).astype(object)
    rows.loc[0, ["Date", "label", "score"]] = ["never", "?", None]
    rows.loc[1, ["label", "score"]] = [None, "MAYBE"]
    rows.loc[2, "score"] = " "
    rows.loc[3, "label"] = "?"
    rows.loc[4:8, "label"] = [None, np.nan, pd.NA, "", "NA"]
    assert get_row_counts(run_weekly(rows)) == [200, 1, 3, 5, 191]


def test_unusable_proportion_may_be_reached_but_not_passed():
    rows = make_confusion_rows(25, 25, 25, 25)
    rows.loc[:2, "Date"], rows.loc[3:4, "score"] = "soon", "MAYBE"
    assert run_weekly(rows)["rows_used"] == 95
    message = get_error_message(rows, MAX_UNUSABLE_SHARE=0.049)
    assert all(
        part in message for part in ("5 of 100", "MAX_UNUSABLE_SHARE", "<4 letters> in row 1", "'MAYBE' in row 4")
    )


@pytest.mark.parametrize(("column", "role", "other_role"), [("label", "LABEL", "SCORE"), ("score", "SCORE", "LABEL")])
def test_unrecognised_classes_name_the_parameters_of_their_column_alone(column, role, other_role):
    rows = make_confusion_rows(25, 25, 25, 25).astype({"label": str})
    rows.loc[::5, column] = "MAYBE"
    message = get_error_message(rows, DRIFT_COLUMNS=[column], TASK="binary")
    assert f"{role}_TRUE_VALUE" in message and f"{other_role}_TRUE_VALUE" not in message
    assert "should hold numbers" not in message


def test_aggregations_use_every_row_that_has_a_time():
    rows = make_age_table([10.0] * 47 + [60.0, 110.0, 1e6]).astype(object)
    rows.loc[47, "label"], rows.loc[48, "score"], rows.loc[49, "Date"] = None, "NO", None
    assert run_weekly(rows)["patient_age_mean_overall"] == approx(640 / 49)


@pytest.mark.filterwarnings("ignore")
def test_labels_with_missing_values_survive_read_json():
    rows = make_confusion_rows(40, 3, 7, 50).astype({"label": object})
    rows.loc[0, "label"] = None
    assert count_confusion(pd.read_json(io.StringIO(rows.to_json(orient="records")))) == (39, 3, 7, 50)


def test_probability_outside_the_unit_interval_is_rejected():
    rows = make_confusion_rows(1, 0, 0, 1).assign(p=[85, 0.2])
    assert "'85' in row 1" in get_error_message(rows, PROBABILITY_COLUMN_NAME="p", THRESHOLD=0.5)


def test_certainty_written_with_a_decimal_comma_is_not_a_thousand():
    rows = make_confusion_rows(1, 0, 0, 1).assign(p=["1,000", "0,200"])
    assert count_confusion(rows, PROBABILITY_COLUMN_NAME="p", THRESHOLD=0.5) == (1, 0, 0, 1)


@pytest.mark.parametrize("dtype", ["float64", "float32", "Float32", "float16", str])
def test_probability_at_the_threshold_is_true_in_any_precision(dtype):
    for threshold in (0.1, 0.7):
        rows = make_confusion_rows(1, 0, 0, 1).assign(p=pd.Series([threshold, 0.05]).astype(dtype))
        assert count_confusion(rows, PROBABILITY_COLUMN_NAME="p", THRESHOLD=threshold) == (1, 0, 0, 1)


def test_challenger_beside_a_threshold_may_give_probabilities_or_classes():
    rows = make_predictions(200)
    job = {"PROBABILITY_COLUMN_NAME": "probability", "THRESHOLD": 0.3, "CHALLENGER_COLUMN_NAME": "other"}
    job["METRICS_TO_CALC"] = ["SEN", "SP"]
    expected = run_weekly(rows.assign(other=np.where(rows.score == "YES", 0.9, 0.1)), **job)["comparison"]
    assert_results_close(run_weekly(rows.assign(other=rows.score), **job)["comparison"], expected)
    assert expected[0]["challenger"] == approx((rows.score[rows.label] == "YES").mean())


def test_segments_keep_na_and_leading_zeros_and_group_missing_values():
    rows = make_confusion_rows(70, 0, 0, 0).assign(
        site=pd.Series(["NA", "None", "01", 1, 1.0, None, " "] * 10, dtype=object)
    )
    row_counts = {row["segment"]: row["rows"] for row in run_weekly(rows, SEGMENT_COLUMNS=["site"])["segments"]}
    assert row_counts == {"NA": 10, "None": 10, "01": 10, "1": 20, "(missing)": 20}


def test_half_an_emoji_in_a_segment_is_a_replacement_character():
    rows = make_confusion_rows(64, 0, 0, 0).assign(site=pd.Series(["a\ud83d", "b\ud83d"] * 32, dtype=object))
    row_counts = {row["segment"]: row["rows"] for row in run_weekly(rows, SEGMENT_COLUMNS=["site"])["segments"]}
    assert row_counts == {"a\ufffd": 32, "b\ufffd": 32}


def test_bytes_that_are_no_text_stay_apart():
    rows = make_confusion_rows(3, 0, 0, 0).assign(who=[b"\xff\x01", b"\xfe\x01", b"\xfe\x01\x00"])
    assert run_weekly(rows, NUMERIC_AGGS_TO_CALC={"who": "nunique"})["who_nunique_overall"] == 3


def test_arrow_string_views_are_text():
    arrow = pytest.importorskip("pyarrow", "19")
    rows = make_confusion_rows(40, 3, 7, 50).astype(str)
    rows.loc[0, "Date"] = None
    views = {name: arrow.array(list(map(str, rows[name])), arrow.string_view()) for name in rows}
    assert count_confusion(
        pd.DataFrame({name: pd.arrays.ArrowExtensionArray(view) for name, view in views.items()})
    ) == (
        39,
        3,
        7,
        50,
    )


def test_distinct_values_are_counted_across_batches_and_types():
    rows = make_confusion_rows(100, 0, 0, 0).assign(who=["NA", "a", "7", None] * 25, long=2**60 + np.arange(100) % 40)
    result = run_weekly(rows, NUMERIC_AGGS_TO_CALC={"who": ["count", "nunique"], "long": "nunique"})
    assert (result["who_count_overall"], result["who_nunique_overall"], result["long_nunique_overall"]) == (75, 3, 40)


def test_limits_on_segments_and_classes_hold_over_all_batches():
    rows = make_confusion_rows(1001, 0, 0, 0).assign(code=range(1001))
    assert run_weekly(rows[:200], SEGMENT_COLUMNS=["code"])["rows_used"] == 200
    assert "200" in get_error_message(rows[:201], SEGMENT_COLUMNS=["code"])
    assert "1,000 classes" in get_error_message(
        rows, TASK="multiclass", LABEL_COLUMN_NAME="code", SCORE_COLUMN_NAME="code"
    )


@pytest.mark.parametrize("count", [1001, 5000])
def test_rejection_of_too_many_classes_quotes_no_value(count, monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 5000)
    rows = make_confusion_rows(count, 0, 0, 0).assign(code=[f"patient{number}" for number in range(count)])
    message = get_error_message(rows, TASK="multiclass", LABEL_COLUMN_NAME="code", SCORE_COLUMN_NAME="code")
    assert "1,000 classes" in message and "patient" not in message


def test_label_that_holds_identifiers_is_rejected_without_quoting_one():
    message = get_error_message(
        make_confusion_rows(400, 0, 0, 0).assign(label=[f"patient{number}" for number in range(400)])
    )
    assert "<7 letters, 1 digit> in row 1" in message and "patient" not in message


def test_nested_values_are_rejected_by_column():
    assert "'label'" in get_error_message(make_confusion_rows(2, 0, 0, 0).assign(label=[[1], [0]]))


@pytest.mark.parametrize("rows", [pd.DataFrame(), make_confusion_rows(0, 0, 0, 0)])
def test_table_without_rows_is_no_error(rows):
    assert get_row_counts(run_weekly(rows)) == [0, 0, 0, 0, 0]


def test_sequences_by_hand_pair_by_position():
    labels, predicted = pd.Series([1, 1, 0], index=[2, 1, 0]), pd.Series([1, 0, 0])
    assert calculate_metrics(labels, predicted, ["sen", "SP"]) == {"SEN": 0.5, "SP": 1.0}
    assert np.isnan(calculate_metrics([], [], ["SEN"])["SEN"])


@pytest.mark.parametrize("labels, predicted", [([1], [1, 0]), ([1, 0, 2], [1, 0, 1]), (1, 1), ([1, 0], [0.9, 0.2])])
def test_sequences_by_hand_that_are_not_two_of_0_and_1_are_rejected(labels, predicted):
    with pytest.raises(MonitorError):
        calculate_metrics(labels, predicted, ["SEN"])


def test_identifier_is_the_same_with_spaces_around_it_or_as_a_number():
    spellings = ["P-17", " P-17", "17", "17.0", 17, " 17 ", "017", "p-17", "1e5", "100000"]
    rows = make_confusion_rows(len(spellings), 0, 0, 0).assign(patient=pd.Series(spellings, dtype=object))
    assert run_weekly(rows, NUMERIC_AGGS_TO_CALC={"patient": "nunique"})["patient_nunique_overall"] == 6


@pytest.mark.parametrize("parameter", ["SEGMENT_COLUMNS", "DRIFT_COLUMNS"])
@pytest.mark.parametrize("variant", ["\uff2eEW  Yo\u200brk", "Boston"])
def test_values_that_differ_only_in_spelling_get_a_note(parameter, variant):
    first, second = (
        make_confusion_rows(5, 0, 0, 5).assign(site="New York"),
        make_confusion_rows(5, 0, 0, 5).assign(site=variant),
    )
    job = {parameter: ["site"], "ALERT_METHOD": "none"}
    for result in (
        calculate_binned_metrics(pd.concat([first, second]), job),
        calculate_binned_metrics(first, job, second),
    ):
        assert any("differ only in case" in row["note"] for row in result.to_modelop()["notes"]) == (
            variant != "Boston"
        )
