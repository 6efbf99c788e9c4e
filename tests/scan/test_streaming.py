"""Any batching of the rows gives the in-memory result, and ranks stay within their bound past the exact limit."""

import sys
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers import assert_results_close, get_error_message, get_timeline_points, make_predictions, run_monitor
from pytest import approx

from binned_monitor.aggregate.aggregate import merge_aggregates, pool_groups
from binned_monitor.aggregate.specs import STATES, AccumulatorSpec, Identity, Kind, Number
from binned_monitor.config.build import build_config
from binned_monitor.io import source, text_file
from binned_monitor.scan import scan

ALL_FEATURES = {
    "METRICS_TO_CALC": ["SEN", "MCC", "N", "AUC", "AUC_PR", "BRIER"],
    "PROBABILITY_COLUMN_NAME": "probability",
    "NUMERIC_AGGS_TO_CALC": {"patient_age": ["mean", "std", "median", "max", "nunique"], "probability": "p95"},
    "SEGMENT_COLUMNS": ["site"],
    "DRIFT_COLUMNS": ["probability", "site"],
    "DRIFT_METRICS": ["PSI", "WASSERSTEIN"],
    "CORRELATION_COLUMNS": ["probability", "patient_age"],
    "ESTIMATE_WITHOUT_LABELS": True,
    "BINS_TO_CALC": ["2W", "MS"],
}


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 10_000)
    monkeypatch.setattr(scan, "MAX_VALUES_IN_MEMORY", 3000)


@pytest.mark.parametrize("order, weight_column", [("Date", None), ("site", None), ("patient_age", "weight")])
def test_a_file_in_many_batches_with_values_on_disk_gives_the_in_memory_result(
    tmp_path, small_batches, order, weight_column
):
    rows = make_predictions(1500, day_count=250).assign(weight=lambda table: table.patient_age % 7 / 4)
    rows.sort_values(order).to_csv(tmp_path / "rows.csv", index=False)
    job = {**ALL_FEATURES, "WEIGHT_COLUMN_NAME": weight_column}
    assert_results_close(run_monitor(tmp_path / "rows.csv", **job), run_monitor(rows, **job), 1e-7)


def test_a_table_in_many_batches_gives_the_result_of_one(monkeypatch):
    rows = make_predictions(1000, day_count=250)
    expected = run_monitor(rows, **ALL_FEATURES)
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 130)
    assert_results_close(run_monitor(rows, **ALL_FEATURES), expected)


def test_only_the_last_batch_shows_the_days_first_and_the_false_class(tmp_path, small_batches):
    rows = make_predictions(4000).assign(Date=lambda r: r.Date.dt.normalize())
    rows = pd.concat([rows[(rows.Date.dt.day <= 12) & rows.label], rows[rows.Date.dt.day > 12].iloc[:40]])
    written = rows.assign(Date=rows.Date.dt.strftime("%d/%m/%Y"), label=np.where(rows.label, "sick", "well"))
    written.to_csv(tmp_path / "rows.csv", index=False)
    actual, expected = run_monitor(tmp_path / "rows.csv", LABEL_TRUE_VALUE="sick"), run_monitor(rows)
    assert actual["rows_used"] == len(rows)
    assert [get_timeline_points(actual, name) for name in ("SEN", "SP")] == [
        get_timeline_points(expected, name) for name in ("SEN", "SP")
    ]


def test_past_the_exact_limit_ranks_are_close_and_the_notes_say_so(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "MAX_EXACT_VALUES", 20_000)
    rows = make_predictions(50_000, day_count=100).assign(
        probability=lambda r: r.probability + np.arange(len(r)) * 1e-12
    )
    rows.to_csv(tmp_path / "rows.csv", index=False)
    job = {
        "METRICS_TO_CALC": ["AUC", "SEN"],
        "PROBABILITY_COLUMN_NAME": "probability",
        "DRIFT_COLUMNS": ["probability"],
    }
    streamed, exact = run_monitor(tmp_path / "rows.csv", **job), run_monitor(rows, **job)
    assert streamed["SEN_overall"] == exact["SEN_overall"]
    for key in ("AUC_overall", "probability_KS_overall"):
        assert streamed[key] == approx(exact[key], abs=1e-4)
        assert streamed[key] != exact[key]
    assert [any("1e-4" in row["note"] for row in result["notes"]) for result in (streamed, exact)] == [True, False]


def test_an_interrupted_scan_leaves_no_progress_bar_and_no_thread(tmp_path, small_batches, monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    make_predictions(3000).to_csv(tmp_path / "rows.csv", index=False)
    monkeypatch.setattr(source, "QUIET_SECONDS", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(scan, "merge_aggregates", interrupt)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt) as interruption:
        run_monitor(tmp_path / "rows.csv")
    # The traceback still holds the scan, as it does while the message is printed.
    assert interruption.tb and set(threading.enumerate()) <= before
    *bars, cleared, after = capsys.readouterr().err.split("\r")
    assert bars[-1].startswith("Reading [") and (cleared, after) == (" " * len(bars[-1]), "")


@pytest.mark.parametrize("batch_size", [100, 10_000])
def test_untimed_rows_have_their_own_confusion_counts(batch_size, monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", batch_size)
    rows, config = make_predictions(1000), build_config({"SEGMENT_COLUMNS": ["site"], "MAX_UNUSABLE_SHARE": 0.5})
    is_untimed = (rows.index >= 880) | (rows.index % 97 == 0)
    result = scan.scan_source(source.FrameSource(rows.assign(Date=rows.Date.mask(is_untimed))), config, lambda _: {})
    expected = np.bincount((2 * rows.label + (rows.score == "YES"))[is_untimed], minlength=6)
    assert pool_groups(result.untimed)[STATES].table.T.tolist() == [expected.tolist()]
    assert pool_groups(result.aggregate, 1).rows[0] == (~is_untimed).sum()
    assert scan.scan_source(source.FrameSource(rows), config, lambda _: {}).untimed is None


def test_the_parts_of_a_split_scan_summarise_ranked_values_but_not_counted_ones():
    rows = make_predictions(3000, day_count=20)
    ranked, counted = (AccumulatorSpec(Kind.VALUES, subject("probability")) for subject in (Number, Identity))
    config = build_config({"NUMERIC_AGGS_TO_CALC": {"probability": ["median", "nunique"]}})
    result = scan.scan_source(source.FrameSource(rows), config, lambda _: {ranked: False, counted: False})
    parts = scan.PartialScan(result.aggregate, result.format_counts, result.rows).split(3, 100)
    merged = merge_aggregates([part.aggregate for part in parts])
    assert sum(part.row_count for part in parts) == len(rows)
    assert merged.accumulators[ranked].entries.max() == 100
    ranked_values, counted_values = (pool_groups(merged)[spec].to_ordered() for spec in (ranked, counted))
    assert ranked_values.n[0] == len(rows)
    assert (rows.probability < ranked_values.quantile(0.5)[0]).mean() == approx(0.5, abs=1 / 100)
    assert len(counted_values.values) == rows.probability.nunique()


def measure_peak_bytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_the_main_job_takes_under_40_bytes_a_row_whatever_other_columns_there_are(monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 40_000)
    monkeypatch.setattr("binned_monitor.core.threads.HEAP_WARM_UP_BYTES", 0)
    rows = make_predictions(400_000, day_count=100)
    rows = rows.assign(**{f"unused {index}": rows.probability for index in range(8)})
    assert measure_peak_bytes(lambda: run_monitor(rows)) < 40 * len(rows)


def test_an_identifier_is_rejected_in_a_file_too(tmp_path):
    rows = make_predictions(300).assign(visit=lambda r: [f"visit {index}" for index in range(len(r))])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    assert "'visit' looks like an identifier" in get_error_message(tmp_path / "rows.csv", DRIFT_COLUMNS=["visit"])
