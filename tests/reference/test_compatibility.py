"""Which jobs a saved reference serves, and how its names are matched with the monitored table's."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fixtures.saved_references import join_notes, save_reference
from helpers import get_error_message, run_monitor

import binned_metrics

REGRESSION = {"TASK": "regression", "LABEL_COLUMN_NAME": "amount", "SCORE_COLUMN_NAME": "forecast"}


def make_rows(start):
    """All weeks are identical, so no alert opens by sampling error."""
    index = np.arange(1680)
    label, amount = index % 7 < 3, 100.0 + index % 10
    return pd.DataFrame(
        {
            "Date": pd.Timestamp(start) + pd.to_timedelta(index // 20, unit="D"),
            "label": label,
            "score": (label ^ (index % 10 == 0)).astype(int),
            "amount": amount,
            "forecast": amount + index % 7 - 3,
            "w": 1 + index % 5,
            "age": 20 + index % 35,
            "site": np.where(index % 2, "North", "South"),
        }
    )


BEFORE, AFTER = make_rows("2021-01-04"), make_rows("2021-03-29")


def save_as_version_1(directory, rows, job):
    path = Path(save_reference(directory, rows, job))
    document = {key: value for key, value in json.loads(path.read_text()).items() if key != "checksum"}
    groups = [conditions[0] if conditions else ["", ""] for conditions in document["groups"]]
    parameters = document["parameters"]
    parameters.update({name: value[0] for name, value in parameters.items() if name.endswith("TRUE_VALUE") and value})
    path.write_text(json.dumps({**document, "format_version": 1, "groups": groups}))
    return str(path)


def run_with_schema(rows, job, *fields):
    model = {"modelMetaData": {"inputSchema": [{"schemaDefinition": {"fields": list(fields)}}]}}
    binned_metrics.init({"rawJson": json.dumps({"jobParameters": job, "referenceModel": {"storedModel": model}})})
    return next(binned_metrics.metrics(rows))


SAVED_JOB = {
    "METRICS_TO_CALC": ["SEN"],
    "BINS_TO_CALC": ["MS"],
    "LABEL_TRUE_VALUE": [1, 3],
    "LABEL_FALSE_VALUE": [0, 2],
    "SCORE_COLUMN_NAME": "forecast",
    "THRESHOLD": 104,
    "WEIGHT_COLUMN_NAME": "w",
    "SEGMENT_COLUMNS": ["age", "site & score"],
    "SEGMENT_BANDS": {"age": [50]},
    "DRIFT_COLUMNS": ["age"],
    "SPECIAL_VALUES": {"age": [-1]},
}


@pytest.fixture(scope="module")
def saved_job(tmp_path_factory):
    return {**SAVED_JOB, "REFERENCE_FILE": save_reference(tmp_path_factory.mktemp("saved"), BEFORE, SAVED_JOB)}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"BINS_TO_CALC": ["W"]}, "BINS_TO_CALC 'MS', and this job has 'W'"),
        ({"SEGMENT_COLUMNS": ["age", "site"]}, "cannot serve segments of 'site'"),
        ({"SEGMENT_BANDS": {"age": [40]}}, "SEGMENT_BANDS for 'age'"),
        ({"DRIFT_COLUMNS": ["amount"]}, "drift in 'amount'"),
        ({"DRIFT_COLUMNS": {"age": "category"}}, "'age' as a category"),
        ({"NUMERIC_AGGS_TO_CALC": {"amount": "median"}}, "amount_median"),
        ({"METRICS_TO_CALC": ["AUC"]}, "cannot serve AUC"),
        ({"THRESHOLD": 0}, "THRESHOLD 104"),
        ({"LABEL_TRUE_VALUE": [1]}, "LABEL_TRUE_VALUE"),
        ({"LABEL_FALSE_VALUE": [0, 4]}, "LABEL_FALSE_VALUE"),
        ({"LABEL_TRUE_VALUE": None, "LABEL_FALSE_VALUE": 3}, "LABEL_FALSE_VALUE=3"),
        ({"SCORE_COLUMN_NAME": "amount"}, "SCORE_COLUMN_NAME"),
        ({"SCORE_DIRECTION": "lower"}, "SCORE_DIRECTION 'higher'"),
        ({"WEIGHT_COLUMN_NAME": None}, "WEIGHT_COLUMN_NAME 'w', and this job has unset"),
        ({"TIMEZONE": "Asia/Tokyo"}, "TIMEZONE"),
        ({"SPECIAL_VALUES": {}}, "special values for 'age'"),
    ],
)
def test_incompatible_job_is_rejected_with_reason(change, expected, saved_job):
    message = get_error_message(AFTER, **{**saved_job, **change})
    assert expected in message and "REFERENCE_FILE" in message and "damaged" not in message


def test_order_of_true_values_and_unused_segments_do_not_matter(saved_job):
    result = run_monitor(AFTER, **{**saved_job, "LABEL_TRUE_VALUE": [3, 1], "SEGMENT_COLUMNS": ["age"]})
    assert result["measures"][0]["reference"] == pytest.approx(result["SEN_overall"])
    assert len(result["segments"]) == 2


def test_implicit_auc_is_dropped_for_another_probability_column(tmp_path):
    before, after = (rows.assign(p=rows.score * 0.8, q=0.5) for rows in (BEFORE, AFTER))
    path = save_reference(tmp_path, before, {"PROBABILITY_COLUMN_NAME": "p"})
    assert "AUC_overall" in run_monitor(after, REFERENCE_FILE=path, PROBABILITY_COLUMN_NAME="p")
    result = run_monitor(after, REFERENCE_FILE=path, PROBABILITY_COLUMN_NAME="q")
    assert "AUC_overall" not in result and {row["period"] for row in result["calibration"]} == {"watched"}


@pytest.mark.parametrize("saved_weight", [None, "w"])
def test_schema_weight_is_used_only_if_file_has_it(saved_weight, tmp_path):
    path = save_reference(tmp_path, BEFORE, {"WEIGHT_COLUMN_NAME": saved_weight})
    job = {"METRICS_TO_CALC": ["ACC"], "REFERENCE_FILE": path}
    result = run_with_schema(AFTER, job, {"name": "w", "role": "weight"})
    expected = np.average(AFTER.label == AFTER.score, weights=AFTER.w if saved_weight else None)
    assert result["ACC_overall"] == pytest.approx(expected)
    assert ("'w' is left out" in join_notes(result)) == (saved_weight is None)


def test_default_aggregation_is_dropped_if_file_lacks_it(tmp_path):
    after, path = AFTER.rename(columns={"age": "Patient Age"}), save_reference(tmp_path, BEFORE, {})
    assert run_monitor(after, REFERENCE_FILE=path)["status"] == "ok"
    assert "patient_age_mean" in get_error_message(
        after, REFERENCE_FILE=path, NUMERIC_AGGS_TO_CALC={"patient_age": "mean"}
    )


def test_schema_score_of_zeros_and_ones_is_cut_as_in_file(tmp_path):
    path = save_reference(tmp_path, BEFORE, {"PROBABILITY_COLUMN_NAME": "score", "THRESHOLD": 0.5})
    field = {"name": "score", "role": "score", "dataClass": "numerical"}
    assert run_with_schema(AFTER, {"REFERENCE_FILE": path}, field)["status"] == "ok"
    message = get_error_message(AFTER, REFERENCE_FILE=path, PROBABILITY_COLUMN_NAME="label", THRESHOLD=0.5)
    assert "PROBABILITY_COLUMN_NAME 'score', and this job has 'label'" in message


@pytest.mark.parametrize(
    ("column", "special", "job"),
    [
        ("age", -9999, {"NUMERIC_AGGS_TO_CALC": {"age": "mean"}}),
        ("age", 30.5, {"DRIFT_COLUMNS": ["age"]}),
        ("site", "?", {"DRIFT_COLUMNS": ["site"]}),
        ("site", "?", {"SEGMENT_COLUMNS": ["site"]}),
        ("label", -1, {}),
        ("amount", -9999, REGRESSION),
    ],
)
@pytest.mark.parametrize("is_present", [False, True])
def test_new_special_value_is_defect_only_if_file_may_contain_it(column, special, job, is_present, tmp_path):
    before = BEFORE.astype({column: object})
    if is_present:
        before.loc[::140, column] = special
    path = save_reference(tmp_path, before, {**job, "ALERT_METHOD": "none"})
    result = run_monitor(AFTER, REFERENCE_FILE=path, SPECIAL_VALUES={column: [special]}, **job)
    assert result["status"] == ("unknown" if is_present else "ok")
    assert (f"as real ones in {column!r}" in join_notes(result)) == is_present


def test_new_special_prediction_of_regression_is_always_defect(tmp_path):
    job = {**REGRESSION, "REFERENCE_FILE": save_reference(tmp_path, BEFORE, REGRESSION)}
    assert run_monitor(AFTER, SPECIAL_VALUES={"forecast": [-9999]}, **job)["status"] == "unknown"


def test_special_probability_is_defect_only_within_range(tmp_path):
    job = {"PROBABILITY_COLUMN_NAME": "score", "THRESHOLD": 0.5}
    job["REFERENCE_FILE"] = save_reference(tmp_path, BEFORE, job)
    assert (
        run_monitor(AFTER, SPECIAL_VALUES={"Date": ["1900-01-01", "31/12/9999", "n/a"], "score": [-1]}, **job)["status"]
        == "ok"
    )
    assert run_monitor(AFTER, SPECIAL_VALUES={"score": [0.5]}, **job)["status"] == "unknown"


def test_version_1_segments_and_categories_regain_trailing_zeros(tmp_path):
    job = {"SEGMENT_COLUMNS": ["site"], "DRIFT_COLUMNS": {"site": "category"}}
    path = save_as_version_1(tmp_path, BEFORE.replace({"North": "1", "South": "1.50"}), job)
    result = run_monitor(AFTER.replace({"North": "1.00", "South": "1.50"}), REFERENCE_FILE=path, **job)
    assert result["site_TV_overall"] == 0 and {row["segment"] for row in result["segments"]} == {"1.00", "1.50"}


def assign_classes(rows, *names):
    names, index = np.array(names), np.arange(len(rows))
    probability = 0.3 + index % 2 * 0.4
    return rows.assign(
        label=names[index % 2], score=names[(index + (index % 5 == 0)) % 2], p=probability, q=1 - probability
    )


def test_version_1_classes_regain_leading_zeros(tmp_path):
    job = {"TASK": "multiclass", "METRICS_TO_CALC": ["F1", "AUC"]}
    path = save_as_version_1(
        tmp_path, assign_classes(BEFORE, "1", "v3"), {**job, "PROBABILITY_COLUMN_NAME": {"1": "q", "v3": "p"}}
    )
    result = run_monitor(
        assign_classes(AFTER, "01", "v3"), REFERENCE_FILE=path, PROBABILITY_COLUMN_NAME={"01": "q", "v3": "p"}, **job
    )
    assert [row["reference"] for row in result["measures"]] == pytest.approx([0.8, 1])


def test_classes_that_version_1_merged_make_status_unknown(tmp_path):
    job = {"TASK": "multiclass", "METRICS_TO_CALC": ["ACC"]}
    before = pd.concat([assign_classes(BEFORE, "250.1", "250.1"), assign_classes(BEFORE, "a", "b")])
    after = pd.concat([assign_classes(AFTER, "250.1", "250.10"), assign_classes(AFTER, "a", "b")])
    result = run_monitor(after, REFERENCE_FILE=save_as_version_1(tmp_path, before, job), **job)
    assert result["status"] == "unknown" and result["ACC_overall"] == pytest.approx(0.9)
    assert "could not tell '250.1', '250.10' apart" in join_notes(result)


def test_booleans_match_numbers_that_missing_values_produced():
    after = pd.concat([BEFORE.assign(x=BEFORE.label * 1.0), BEFORE[:1].assign(x=np.nan)])
    assert run_monitor(after, BEFORE.assign(x=BEFORE.label), DRIFT_COLUMNS={"x": "category"})[
        "x_TV_overall"
    ] == pytest.approx(0)
