"""Files that earlier releases saved give the figures that those releases gave."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fixtures.reference_jobs import EARLIER, LATER, VERSION_1_JOBS, VERSION_2_JOBS, collect_figures, get_tables
from fixtures.saved_references import join_notes, save_reference
from helpers import assert_results_close, get_error_message, run_monitor

FIXTURES = Path(__file__).parents[1] / "fixtures"


def get_path(version, name):
    return FIXTURES / f"references_version_{version}" / f"{name}.json"


def assert_released_figures(result, version, name):
    expected, actual = json.loads(get_path(version, "figures").read_text())[name], collect_figures(result)
    assert_results_close({key: actual[key] for key in expected}, expected)


@pytest.mark.parametrize("name", VERSION_1_JOBS)
def test_version_1_file_gives_released_figures(name):
    assert_released_figures(run_monitor(LATER, REFERENCE_FILE=str(get_path(1, name)), **VERSION_1_JOBS[name]), 1, name)


@pytest.mark.parametrize("name", VERSION_2_JOBS)
def test_version_2_file_gives_released_figures(name):
    result = run_monitor(get_tables(name)[1], REFERENCE_FILE=str(get_path(2, name)), **VERSION_2_JOBS[name])
    assert_released_figures(result, 2, name)


@pytest.mark.parametrize(("version", "name"), [(1, "binary"), (2, "monthly")])
def test_released_file_can_be_saved_again(version, name, tmp_path):
    job = (VERSION_1_JOBS if version == 1 else VERSION_2_JOBS)[name]
    path = save_reference(tmp_path, None, {**job, "REFERENCE_FILE": str(get_path(version, name))}, LATER)
    assert json.loads(Path(path).read_text())["split_by_week"] is False
    assert_released_figures(run_monitor(LATER, REFERENCE_FILE=path, **job), version, name)


def test_weights_in_released_file_are_not_corrected_twice():
    before, after = get_tables("audited")
    result = run_monitor(
        after.assign(weight=1), REFERENCE_FILE=str(get_path(2, "audited")), **VERSION_2_JOBS["audited"]
    )
    positives = before[before.label == 1]
    assert "Corrected" in join_notes(result)
    assert result["measures"][0]["reference"] == pytest.approx(np.average(positives.score, weights=positives.weight))


def test_file_without_scores_serves_default_metrics_without_auc():
    job = {**VERSION_2_JOBS["monthly"], "REFERENCE_FILE": str(get_path(2, "monthly"))}
    result = run_monitor(LATER, **job)
    assert [row["series"] for row in result["measures"]] == ["SEN", "SP", "amount_sum"]
    assert "cannot serve AUC" in join_notes(result)
    assert "cannot serve AUC" in get_error_message(LATER, METRICS_TO_CALC=["SEN", "AUC"], **job)


def test_file_in_monthly_bins_detects_degradation():
    inverted = pd.concat([LATER.assign(score=~LATER.score)] * 5)
    job = {"BINS_TO_CALC": ["MS"], "METRICS_TO_CALC": ["ACC"], "REFERENCE_FILE": str(get_path(2, "monthly"))}
    assert run_monitor(inverted, **job)["status"] == "degraded"


@pytest.mark.parametrize(("value_count", "expected_alerts"), [(40, []), (4, ["patient_age_nunique"])])
def test_file_in_monthly_bins_compares_distinct_counts_by_month(value_count, expected_alerts, tmp_path):
    def make_rows(start, value_count):
        dates = pd.date_range(start, periods=365).repeat(10)
        return pd.DataFrame({"Date": dates, "patient_age": np.random.default_rng(0).integers(0, value_count, 3650)})

    job = {"BINS_TO_CALC": ["MS"], "METRICS_TO_CALC": [], "NUMERIC_AGGS_TO_CALC": {"patient_age": "nunique"}}
    path = Path(save_reference(tmp_path, make_rows("2021-01-01", 40), job, make_rows("2022-01-01", 40)))
    # Format version 1 has no checksum, and its time buckets start with their months.
    document = json.loads(path.read_text())
    del document["checksum"], document["split_by_week"]
    month_starts = np.array(document["slot_start"], "M8[us]").astype("M8[M]").astype("M8[us]").astype(np.int64)
    document.update(format_version=1, groups=[["", ""]], slot_start=month_starts.tolist())
    path.write_text(json.dumps(document))
    result = run_monitor(make_rows("2022-01-01", value_count), REFERENCE_FILE=str(path), **job)
    assert [alert["series"] for alert in result["alerts"]] == expected_alerts


def test_version_1_file_serves_job_that_needs_less():
    job = {**VERSION_1_JOBS["binary"], "METRICS_TO_CALC": ["F1", "AUC_PR"], "SEGMENT_COLUMNS": []}
    from_file = collect_figures(run_monitor(LATER, REFERENCE_FILE=str(get_path(1, "binary")), **job))
    from_rows = collect_figures(run_monitor(LATER, EARLIER, **job))
    keys = [key for key in from_file if not key.startswith("calibration")]
    assert_results_close([from_file[key] for key in keys], [from_rows[key] for key in keys])


def generate_truncations(value):
    """Yield copies of value with one key removed or one list shortened."""
    if isinstance(value, dict):
        for key in value:
            yield {name: inner for name, inner in value.items() if name != key}
            yield from ({**value, key: inner} for inner in generate_truncations(value[key]))
    elif isinstance(value, list) and isinstance(value[0], dict):
        for index, part in enumerate(value):
            yield from ([*value[:index], inner, *value[index + 1 :]] for inner in generate_truncations(part))
    elif isinstance(value, list):
        yield value[:-1]


def test_structural_damage_is_detected_without_checksum(tmp_path):
    document, path = json.loads((FIXTURES / "reference_version_1.json").read_text()), tmp_path / "reference.json"
    job = {
        "METRICS_TO_CALC": ["SEN", "AUC", "BRIER"],
        "BINS_TO_CALC": ["MS"],
        "PROBABILITY_COLUMN_NAME": "probability",
        "NUMERIC_AGGS_TO_CALC": {"patient_age": ["max", "std", "count", "nunique"]},
        "SEGMENT_COLUMNS": ["site"],
        "DRIFT_COLUMNS": ["patient_age", "site"],
        "ESTIMATE_WITHOUT_LABELS": True,
        "REFERENCE_FILE": str(path),
    }
    rows = LATER.assign(patient_age=np.arange(len(LATER)))
    path.write_text(json.dumps(document))
    assert run_monitor(rows, **job)["patient_age_max_overall"] == 119
    damaged = [other for other in generate_truncations(document) if other.get("drift_kinds") != {"site": "category"}]
    changes = {"last": 10**30, "lead_frequency": "x", "drift_kinds": {"site": "x"}, "format_version": 0}
    for other in [*damaged, *({**document, key: value} for key, value in changes.items())]:
        path.write_text(json.dumps(other))
        assert get_error_message(rows, **job).startswith("REFERENCE_FILE"), other
