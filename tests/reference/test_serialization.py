"""A saved reference stands in for its rows, and damage to it is detected."""

import hashlib
import json
import random
from pathlib import Path

import numpy as np
import pytest
from fixtures.jobs import get_score_columns, make_full_job, make_task_rows
from fixtures.label_logs import make_log
from fixtures.pages import page
from fixtures.saved_references import join_notes, save_reference
from helpers import assert_results_close, get_error_message, make_predictions, run_monitor

from binned_monitor.reference.serialization import is_saved_reference

ROWS = make_predictions(300, day_count=90)
JOB = {"BINS_TO_CALC": ["MS"], "DRIFT_COLUMNS": ["patient_age", "site"], "SEGMENT_COLUMNS": ["site"]}


def assert_same_result(from_file, from_rows):
    """Only the notes and the prefix of the graphs' keys depend on where the reference came from."""
    renamed = {key.replace("comparator_", "baseline_"): value for key, value in from_rows.items()}
    assert from_file["summary"] == from_rows["summary"]
    assert_results_close({**from_file, "notes": []}, {**renamed, "notes": []}, 1e-7)


def add_columns(rows):
    index = np.arange(len(rows))
    return rows.assign(w=index % 5 * 0.3, age=index * 7 % 60 + 20, sex=index % 2, patient=index * 13 % 170)


def make_small_job(task, **parameters):
    """Return a job with a few series, which together use every kind of accumulator."""
    job = make_full_job(task, CHALLENGER_COLUMN_NAME=None, CORRELATION_COLUMNS=[], **parameters)
    aggregations = {"amount": ["std", "max", "median"]}
    # The action needs the probabilities, which a file holds only for a ranking metric.
    metrics = {*job["METRICS_TO_CALC"][::-20], *({"AUC"} & set(job["METRICS_TO_CALC"]))}
    return {**job, "METRICS_TO_CALC": sorted(metrics), "NUMERIC_AGGS_TO_CALC": aggregations}


FEATURES = {
    "WEIGHT_COLUMN_NAME": "w",
    "SEGMENT_COLUMNS": ["age & sex"],
    "SEGMENT_BANDS": {"age": [50]},
    "BINS_TO_CALC": ["MS"],
}


@pytest.mark.parametrize(
    ("task", "features", "has_timestamps"),
    [
        ("binary", FEATURES, True),
        ("multiclass", {"WEIGHT_COLUMN_NAME": "w", "SEGMENT_COLUMNS": []}, True),
        ("regression", {"ENTITY_COLUMN_NAME": "patient", "SEGMENT_COLUMNS": []}, True),
        ("distribution", {"SEGMENT_COLUMNS": []}, False),
    ],
)
def test_file_gives_same_result_as_its_rows(task, features, has_timestamps, tmp_path):
    before, after = (add_columns(make_task_rows(task, 400, seed, days=60)) for seed in (0, 1))
    before = before if has_timestamps else before.drop(columns="Date")
    after[get_score_columns(task)] = after[get_score_columns(task)].to_numpy()[::-1]
    after["amount"] += 2
    job = make_small_job(task, **features)
    from_rows = run_monitor(after, before, **job)
    assert from_rows["alerts"]
    assert_same_result(
        run_monitor(after, REFERENCE_FILE=save_reference(tmp_path, before, job, after), **job), from_rows
    )


@pytest.mark.parametrize("frequency", ["3W", "2MS", "36h"])
def test_period_of_monitored_table_can_be_saved(frequency, tmp_path):
    rows, job = make_predictions(1000, day_count=200), {"BINS_TO_CALC": [frequency], "DRIFT_COLUMNS": ["probability"]}
    path = save_reference(tmp_path, None, {**job, "REFERENCE_END": "2022-03-10"}, rows)
    earlier, later = rows[rows.Date < "2022-03-11"], rows[rows.Date >= "2022-03-11"]
    from_file, from_rows = run_monitor(later, REFERENCE_FILE=path, **job), run_monitor(later, earlier, **job)
    assert_results_close([from_file["measures"], from_file["likeness"]], [from_rows["measures"], from_rows["likeness"]])


def test_outage_week_stays_excluded_in_file_with_monthly_charts(tmp_path):
    rows, job = make_log(), {"BINS_TO_CALC": ["MS"]}
    rows.loc[rows.week == 21, "score"] = 0
    before, after = rows[rows.week < 52], rows[rows.week >= 52]
    from_file = run_monitor(after, REFERENCE_FILE=save_reference(tmp_path, before, job, after), **job)
    positives = before[(before.week != 21) & (before.label == 1)]
    assert from_file["measures"][0]["reference"] == pytest.approx(positives.score.mean())
    assert_same_result(from_file, run_monitor(after, before, **job))


def test_file_does_not_depend_on_row_order(tmp_path):
    rows, job = make_task_rows("binary", 300), make_small_job("binary", ALERT_METHOD="none")
    documents = [json.loads(Path(save_reference(tmp_path, each, job)).read_text()) for each in (rows[::-1], rows)]
    assert_results_close(*({**document, "checksum": None} for document in documents))


def test_file_holds_no_identifier_that_was_only_counted(tmp_path):
    rows = ROWS.assign(name=[f"patient{n}" for n in range(300)], number=range(7_654_000, 7_654_300))
    path = save_reference(tmp_path, rows, {"NUMERIC_AGGS_TO_CALC": {"name": "nunique", "number": "nunique"}})
    assert "patient" not in Path(path).read_text() and "7654" not in Path(path).read_text()


def test_recorded_doubt_keeps_status_unknown(tmp_path):
    rows = make_log()
    path = Path(save_reference(tmp_path, rows[rows.week < 52], {}))
    assert run_monitor(rows[rows.week >= 52], REFERENCE_FILE=str(path))["status"] == "ok"
    document = {**json.loads(path.read_text()), "doubts": ["the first week was {far} better"]}
    del document["checksum"]
    digest = hashlib.sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    path.write_text(json.dumps({**document, "checksum": f"sha256:{digest}"}))
    result = run_monitor(rows[rows.week >= 52], REFERENCE_FILE=str(path))
    assert result["status"] == "unknown" and "the first week was {far} better" in join_notes(result)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"format_version": 3}', "newer format version 3"),
        *((text, "damaged") for text in ("", "[]", "{}", "null", "a,b\n1,2")),
        pytest.param("[" * 100_000, "damaged", id="deep nesting"),
    ],
)
def test_other_content_is_rejected(text, expected, tmp_path):
    (tmp_path / "reference.json").write_text(text)
    assert expected in get_error_message(ROWS, REFERENCE_FILE=str(tmp_path / "reference.json"))


def test_missing_file_and_second_reference_are_rejected(tmp_path):
    assert "cannot be read" in get_error_message(ROWS, REFERENCE_FILE=str(tmp_path / "none.json"))
    assert "two references" in get_error_message(ROWS, ROWS, REFERENCE_FILE=save_reference(tmp_path, ROWS, {}))


def test_any_changed_digit_fails_checksum(tmp_path):
    path, generator = Path(save_reference(tmp_path, ROWS, JOB)), random.Random(0)
    text = path.read_text()
    digits = [index for index, character in enumerate(text) if character.isdigit()]
    for index in generator.sample(digits, 10):
        path.write_text(text[:index] + str(int(text[index]) % 9 + 1) + text[index + 1 :])
        assert "checksum" in get_error_message(ROWS, REFERENCE_FILE=str(path), **JOB)
    path.write_text(text.replace('"format_version":2', '"format_version":1').replace('"unit_weight":1', '"x":1'))
    assert "checksum" in get_error_message(ROWS, REFERENCE_FILE=str(path), **JOB)


def test_file_may_be_indented_and_reordered(tmp_path):
    path = Path(save_reference(tmp_path, ROWS, JOB))
    expected = run_monitor(ROWS, REFERENCE_FILE=str(path), **JOB)
    path.write_text(json.dumps(dict(reversed(list(json.loads(path.read_text()).items()))), indent=2), "utf-8-sig")
    assert run_monitor(ROWS, REFERENCE_FILE=str(path), **JOB) == expected


def test_saved_reference_is_distinguished_from_table(tmp_path):
    table = tmp_path / "rows.json"
    ROWS.assign(format_version=2, checksum="x").to_json(table, orient="records", lines=True, date_format="iso")
    assert is_saved_reference(save_reference(tmp_path, ROWS, JOB))
    assert not any(map(is_saved_reference, [table, tmp_path / "none.json", tmp_path, ROWS, None]))


def test_manual_names_every_key(tmp_path):
    job = make_small_job("binary", WEIGHT_COLUMN_NAME="w", ALERT_METHOD="none")
    document = json.loads(Path(save_reference(tmp_path, add_columns(make_task_rows("binary", 100)), job)).read_text())
    keys = {key for record in (document, *document["parts"]) for key in record}
    assert [key for key in keys if f"`{key}`" not in page("saved-reference")] == []
