"""The dict for the platform: its keys, its graphs and its size."""

import json
import pickle
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from fixtures.jobs import get_challenger_columns, get_label_columns, make_full_job, make_task_job, make_task_rows
from helpers import (
    assert_results_close,
    compute_by_bin,
    get_timeline_points,
    make_confusion_rows,
    make_predictions,
    run_monitor,
)

from binned_metrics import calculate_binned_metrics
from binned_monitor.core.tasks import TASKS
from binned_monitor.io import source
from binned_monitor.metrics.catalog import METRIC_BY_NAME

EDGE_CASES = {
    "no rows": lambda task, rows: rows[:0],
    "no columns": lambda task, rows: pd.DataFrame(),
    "one row": lambda task, rows: rows[:1],
    "one row repeated": lambda task, rows: rows.iloc[[0] * 30].assign(Date=rows.Date[:30].to_numpy()),
    "one day": lambda task, rows: rows.assign(Date="2022-03-01"),
    "no labels": lambda task, rows: rows.assign(**dict.fromkeys(get_label_columns(task), np.nan)),
    "no values": lambda task, rows: rows.assign(
        **dict.fromkeys(["amount", "site", *get_challenger_columns(task)], np.nan)
    ),
    "huge values": lambda task, rows: rows.assign(amount=rows.amount * 1e300),
}


def collect_types(value):
    inner = [*value, *value.values()] if type(value) is dict else value if type(value) is list else []
    return {type(value)}.union(*map(collect_types, inner))


def make_reduced_job(task, frequency):
    """Every feature, with about six of the metrics."""
    job = make_full_job(task, BINS_TO_CALC=[frequency], NUMERIC_AGGS_TO_CALC={"amount": ["mean", "sum", "std", "p95"]})
    return {**job, "METRICS_TO_CALC": job["METRICS_TO_CALC"][:: len(job["METRICS_TO_CALC"]) // 6 + 1]}


def list_flat_keys(result):
    return [key for key, value in result.items() if not isinstance(value, (dict, list))]


@pytest.mark.parametrize("task", TASKS)
def test_edge_cases_give_plain_json_with_every_flat_key_and_no_warning(task):
    rows, job, keys = make_task_rows(task, 120, days=56), make_reduced_job(task, "W"), None
    # Each task tries half of the tables, in turn alone, against a reference and as the reference.
    task_index = list(TASKS).index(task)
    for turn, (name, corrupt) in enumerate(list(EDGE_CASES.items())[task_index % 2 :: 2], task_index):
        corrupted = corrupt(task, rows)
        pairs = [(corrupted, None), (corrupted, rows), *([(rows, corrupted)] if len(corrupted) else [])]
        data, reference = pairs[turn % len(pairs)]
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            result = calculate_binned_metrics(data, job, reference)
            output, figures = result.to_modelop(), result.table
        json.dumps(output, allow_nan=False)
        assert collect_types(output) <= {dict, list, str, int, float, bool, type(None)}, name
        keys = keys or list_flat_keys(output)
        assert list_flat_keys(output) == keys, name
        assert not figures[figures.value.isna()].status.isin(["ok", "partial"]).any(), name


@pytest.mark.parametrize("task", TASKS)
def test_neither_order_nor_index_nor_batch_size_changes_the_result(task, monkeypatch):
    rows, job = make_task_rows(task, 400, days=70), make_reduced_job(task, "MS")
    expected = run_monitor(rows, **job)
    shuffled = rows.sample(frac=1, random_state=0).set_index(np.zeros(len(rows), int))
    monkeypatch.setattr(source, "ROWS_AT_ONCE", len(rows) // 3 + 1)
    assert_results_close(run_monitor(shuffled, **job), expected, 1e-7)


def test_unsorted_rows_under_a_repeated_index_land_in_their_bins():
    rows = make_predictions(600).set_index(np.arange(600) % 7)
    expected = compute_by_bin(rows, "W", lambda part: (part.label == (part.score == "YES")).mean())
    assert get_timeline_points(run_monitor(rows, METRICS_TO_CALC=["ACC"]), "ACC", "weekly") == pytest.approx(expected)


def test_every_frequency_has_a_graph_of_every_series_in_time_order():
    result = run_monitor(
        make_predictions(300, day_count=40), BINS_TO_CALC=["W", "D", "12h", "MS", "ME", "2W", "QS", "YS"]
    )
    graphs = {key.split("graph_")[1]: graph for key, graph in result.items() if "time_line" in key}
    assert list(graphs) == ["weekly", "daily", "12h", "monthly", "me", "2w", "quarterly", "yearly"]
    for graph in graphs.values():
        assert list(graph) == ["title", "x_axis_label", "y_axis_label", "data"]
        assert list(graph["data"]) == ["SEN", "SP", "patient_age_mean"]
        assert graph["data"]["SP"] == sorted(graph["data"]["SP"]) != []
    assert graphs["12h"]["data"]["patient_age_mean"][1][0] == "2022-01-01T12:00:00"


def test_statuses_volume_and_latest_agree():
    months = [
        make_confusion_rows(3, 0, 1, 1, "2024-01-20"),
        make_confusion_rows(1, 0, 1, 1, "2024-02-10"),
        make_confusion_rows(0, 1, 0, 1, "2024-04-10"),
    ]
    rows = pd.concat([*months, make_confusion_rows(0, 2, 0, 2, "2024-05-31").assign(label=None)])
    result = calculate_binned_metrics(rows, {"METRICS_TO_CALC": ["SEN"], "BINS_TO_CALC": ["MS"]})
    output = result.to_modelop()
    assert list(result.table.status) == ["partial", "ok", "empty", "undefined: no outcome is true", "pending"]
    volumes = {name: [count for _, count in pairs] for name, pairs in output["volume_graph"]["data"].items()}
    assert volumes == {"rows": [5, 3, 0, 2, 4], "unlabelled": [0, 0, 0, 0, 4]}
    assert (output["SEN_latest"], output["SEN_overall"]) == (0.5, 4 / 6)


def test_a_detail_graph_has_only_the_lines_that_exist():
    result = run_monitor(make_predictions(), NUMERIC_AGGS_TO_CALC={"patient_age": ["max"]})
    assert list(result["SEN_detail_graph"]["data"]) == ["value", "low", "high", "reference", "naive"]
    assert list(result["patient_age_max_detail_graph"]["data"]) == ["value", "reference"]


def test_a_segment_that_only_the_reference_has_is_not_listed():
    rows = make_predictions(600)
    result = calculate_binned_metrics(rows[rows.site != "East"], {"SEGMENT_COLUMNS": ["site"]}, rows).to_modelop()
    assert {row["segment"] for row in result["segments"]} == {"North", "South"}


def test_odd_characters_in_a_flat_key_become_underscores():
    result = run_monitor(make_predictions(50).assign(**{"cost ($)": 2}), NUMERIC_AGGS_TO_CALC={"cost ($)": "p2.5"})
    assert result["cost_____p2_5_overall"] == 2 and get_timeline_points(result, "cost ($)_p2.5")


def test_changing_one_dict_leaves_the_next_alone():
    result = calculate_binned_metrics(make_predictions(200), {"DRIFT_COLUMNS": ["site"], "ALERT_METHOD": "none"})
    result.to_modelop()["likeness"][0].clear()
    assert result.to_modelop()["likeness"][0]


def test_every_metric_on_daily_bins_over_four_years_stays_under_5_mb():
    names = [name for name, metric in METRIC_BY_NAME.items() if TASKS["binary"] in metric.tasks]
    job = make_task_job("binary", METRICS_TO_CALC=names, BINS_TO_CALC=["D", "W", "MS", "YS"], ALERT_METHOD="none")
    result = run_monitor(make_predictions(30_000, day_count=1461), **job)
    assert len(json.dumps(result)) < 5_000_000 and len(get_timeline_points(result, "ACC", "daily")) == 1461
    assert any("To keep this result small" in row["note"] for row in result["notes"])


def test_the_verdict_and_the_timelines_come_first_however_many_inputs_there_are():
    rows = make_predictions(500).assign(**{f"x{index}": 1.0 for index in range(30)})
    keys = list(run_monitor(rows, DRIFT_COLUMNS=[f"x{index}" for index in range(30)], MODEL_NAME="Sepsis 3"))
    assert keys[:4] == ["model_name", "status", "summary", "recommended_action"]
    assert keys.index("baseline_time_line_graph_weekly") == 14


def test_the_latest_level_skips_a_partial_last_bin_unless_there_is_no_other():
    rows = pd.concat([make_confusion_rows(1, 0, 1, 1, "2024-01-01"), make_confusion_rows(1, 0, 3, 1, "2024-02-02")])
    assert run_monitor(rows, BINS_TO_CALC=["MS"])["SEN_latest"] == 0.5
    assert run_monitor(rows[3:], BINS_TO_CALC=["MS"])["SEN_latest"] == 0.25


def test_timelines_too_long_for_5_mb_keep_their_latest_bins_and_say_so():
    rows = pd.DataFrame({"Date": pd.date_range("2015-01-01", periods=60_000, freq="60min"), "load": np.pi})
    job = {"METRICS_TO_CALC": [], "NUMERIC_AGGS_TO_CALC": {"load": ["min", "max", "sum"]}, "ALERT_METHOD": "none"}
    result = calculate_binned_metrics(rows, {"BINS_TO_CALC": ["h", "YS"], **job}).to_modelop()
    assert 3_500_000 < len(json.dumps(result)) < 5_000_000
    assert max(get_timeline_points(result, "load_max", "hourly")) == rows.Date.max().isoformat()
    assert len(get_timeline_points(result, "load_max", "yearly")) == 7
    assert any("the timelines show the last" in row["note"] for row in result["notes"])


def test_a_table_too_long_for_5_mb_keeps_its_first_rows_and_says_so():
    rows = make_predictions(400).assign(site=lambda r: [f"{index % 200:0>30000}x" for index in r.index])
    result = run_monitor(rows, SEGMENT_COLUMNS=["site"], BINS_TO_CALC=["YS"])
    assert len(json.dumps(result)) < 5_000_000 and 0 < len(result["segments"]) < 200 and len(result["measures"]) == 3
    assert any(re.search(r"the first \d+ rows of segments", row["note"]) for row in result["notes"])


def test_withheld_figures_get_a_note_only_if_the_table_of_segments_has_one():
    rows, job = make_predictions(300), {"SEGMENT_COLUMNS": ["site"], "ALERT_METHOD": "none"}
    result = calculate_binned_metrics(rows, job)
    assert "withheld" in set(result.table.status) and "withheld" not in " ".join(result.notes)
    rows.loc[:3, "site"] = "Tiny"
    assert "fewer than 10 rows are withheld" in " ".join(calculate_binned_metrics(rows, job).notes)


def test_a_result_can_be_pickled_without_its_rows():
    sizes = [
        len(pickle.dumps(calculate_binned_metrics(make_predictions(count, day_count=70)))) for count in (2000, 20_000)
    ]
    assert sizes[1] < 1.2 * sizes[0]


def test_names_that_would_give_one_key_get_distinct_keys():
    rows = make_predictions(50).assign(**{"income (£)": 1.0, "income ($)": 2.0, "a b": "x", "a-b": "y"})
    aggregations = {"income (£)": "mean", "income ($)": "mean"}
    result = run_monitor(rows, NUMERIC_AGGS_TO_CALC=aggregations, SEGMENT_COLUMNS=["a b", "a-b"])
    assert sorted(value for key, value in result.items() if re.fullmatch("income.*_overall", key)) == [1, 2]
    assert sum(bool(re.fullmatch("income.*_detail_graph|a.*b_segment_graph", key)) for key in result) == 4
