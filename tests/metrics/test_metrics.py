"""Each metric against an independent answer. The laws run over the whole table, so a new metric inherits them."""

from functools import lru_cache

import numpy as np
import pandas as pd
import pytest
from fixtures.jobs import (
    CLASSES,
    EVERY_METRIC,
    FORECASTS,
    OUTCOMES,
    PROBABILITY_COLUMNS,
    REFERENCE_END,
    compute_expected_values,
    get_label_columns,
    get_score_columns,
    get_task_result,
    group_by_month_and_site,
    make_task_job,
    make_task_rows,
    predict_naively,
    select_labelled,
)
from helpers import get_error_message, get_timeline_points, make_confusion_rows, make_predictions, run_monitor
from pytest import approx

from binned_metrics import calculate_binned_metrics, calculate_metrics
from binned_monitor.core.tasks import TASKS
from binned_monitor.metrics.catalog import METRIC_BY_NAME, METRICS

# The independent answers are slow, so each column is checked in one segment.
SEGMENTS = {"value": "site=South", "naive": "all"}


@lru_cache(maxsize=None)
def compute_expected(task, column):
    rows = make_task_rows(task)
    if column == "naive":
        rows = predict_naively(task, rows, rows[rows.Date < pd.Timestamp(REFERENCE_END) + pd.Timedelta(days=1)])
    parts = dict(group_by_month_and_site(rows))
    return {key: compute_expected_values(task, part) for key, part in parts.items() if key[1] == SEGMENTS[column]}


def get_figures(task, code, column):
    figures = get_task_result(task).table
    figures = figures[(figures.series == code) & (figures.segment == SEGMENTS[column])]
    return dict(zip(zip(figures["bin"], figures.segment), figures[column]))


@pytest.mark.parametrize("task, code", EVERY_METRIC)
def test_every_bin_of_a_segment_agrees_to_twelve_digits(task, code):
    expected = {key: values[code] for key, values in compute_expected(task, "value").items()}
    assert get_figures(task, code, "value") == approx(expected, rel=1e-12, abs=1e-12, nan_ok=True)


@pytest.mark.parametrize("task, code", [case for case in EVERY_METRIC if case.values[1] != "N"])
def test_naive_is_what_the_references_constant_prediction_scores(task, code):
    expected = {key: values[code] for key, values in compute_expected(task, "naive").items()}
    assert get_figures(task, code, "naive") == approx(expected, rel=1e-12, abs=1e-12, nan_ok=True)


@pytest.mark.parametrize("task", TASKS)
def test_the_reference_level_is_the_metric_on_the_references_rows(task):
    before = make_task_rows(task, seed=1)
    result = run_monitor(
        make_task_rows(task),
        before.drop(columns="Date"),
        **make_task_job(task, NUMERIC_AGGS_TO_CALC={}, ALERT_METHOD="none"),
    )
    totals, expected = ("TP", "FP", "FN", "TN", "N"), compute_expected_values(task, before)
    for row in result["measures"]:
        assert row["reference"] == (None if row["series"] in totals else approx(expected[row["series"]], rel=1e-12))


@pytest.mark.parametrize("task", TASKS)
def test_a_perfect_model_is_better_in_each_metrics_good_direction(task):
    rows = select_labelled(task, make_task_rows(task, 300, days=20))
    best = rows.assign(**{score: rows[label] for score, label in zip(get_score_columns(task), get_label_columns(task))})
    best = best.assign(probability=rows.label) if task == "binary" else best
    if task == "multiclass":
        best = best.assign(**{column: (rows.label == name) * 1.0 for name, column in zip(CLASSES, PROBABILITY_COLUMNS)})
    ordinary, perfect = (run_monitor(model, **make_task_job(task, ALERT_METHOD="none")) for model in (rows, best))
    for metric in (metric for metric in METRICS if TASKS[task] in metric.tasks and metric.direction):
        value = perfect[f"{metric.code}_overall"]
        value = np.inf if metric.code in ("DOR", "LRP") and value is None else value
        assert (value - ordinary[f"{metric.code}_overall"]) * metric.direction > 0, metric.code


@pytest.mark.parametrize("task", TASKS)
def test_in_tiny_bins_a_figure_has_a_value_or_a_reason(task):
    job = make_task_job(task, BINS_TO_CALC=["D"], ALERT_METHOD="none", NUMERIC_AGGS_TO_CALC={})
    figures = calculate_binned_metrics(select_labelled(task, make_task_rows(task, 400)), job).table
    has_value = figures.value.notna()
    assert set(figures.status[has_value]) <= {"ok", "partial"}
    assert figures.status[~has_value].str.match("empty$|undefined: .").all()
    assert np.isfinite(figures.value[has_value]).all()
    assert figures[["low", "high"]][~has_value].isna().all(axis=None)


def test_a_synonym_gives_its_metrics_figures_under_its_name():
    names = [name for name, metric in METRIC_BY_NAME.items() if TASKS["binary"] in metric.tasks]
    result = run_monitor(
        make_task_rows("binary"),
        **make_task_job("binary", ALERT_METHOD="none", METRICS_TO_CALC=[name.lower() for name in names]),
    )
    for name in names:
        assert get_timeline_points(result, name) == get_timeline_points(result, METRIC_BY_NAME[name].code) != {}


def test_finleys_tornado_forecasts_score_as_published():
    published = {
        "SEN": 0.549020, "SP": 0.973837, "PPV": 0.28, "NPV": 0.991491, "ACC": 0.966108, "PR": 0.018195,
        "F1": 0.370861, "MCC": 0.376764, "INF": 0.522857, "MK": 0.271491, "PT": 0.179182, "TS": 0.227642,
        "DOR": 45.314010, "LRP": 20.984749, "LRN": 0.463096,
    }  # fmt: skip
    rows = make_confusion_rows(28, 72, 23, 2680)
    assert calculate_metrics(rows.label, rows.score, published) == approx(published, abs=1e-6)


def test_n_is_each_figures_denominator():
    expected = {"SEN": 8, "SP": 10, "PPV": 7, "NPV": 11, "TS": 10, "ACC": 18, "MCC": 18}
    result = run_monitor(make_confusion_rows(5, 2, 3, 8), METRICS_TO_CALC=list(expected))
    assert {row["series"]: row["n"] for row in result["measures"]} == expected


def test_matthews_correlation_does_not_overflow_in_a_large_bin():
    counts = [160_000, 40_000, 40_000, 160_000]
    assert calculate_metrics(np.repeat([1, 0, 1, 0], counts), np.repeat([1, 1, 0, 0], counts), ["MCC"]) == {"MCC": 0.6}


def test_a_week_of_only_misses_scores_zero_rather_than_vanishing():
    result = run_monitor(make_confusion_rows(0, 2, 3, 0), METRICS_TO_CALC=["F1", "MCC", "DOR"])
    assert [get_timeline_points(result, code) for code in ("F1", "MCC", "DOR")] == [
        {"2024-01-01": v} for v in (0, -1, 0)
    ]


@pytest.mark.parametrize(
    "code, counts, reason",
    [
        ("SEN", (0, 2, 0, 3), "no outcome is true"),
        ("PPV", (0, 0, 2, 3), "no prediction is true"),
        ("F1", (0, 0, 0, 3), "no outcome or prediction is true"),
        ("MCC", (2, 3, 0, 0), "all of one class"),
        ("BACC", (2, 0, 3, 0), "all of one class"),
        ("DOR", (2, 0, 1, 3), "no false positive"),
        ("LRP", (2, 0, 1, 3), "no false positive"),
        ("AUC", (2, 0, 3, 0), "all of one class"),
        ("AUC_PR", (0, 2, 0, 3), "no outcome is true"),
    ],
)
def test_an_undefined_value_is_never_shown_as_zero(code, counts, reason):
    result = calculate_binned_metrics(
        make_confusion_rows(*counts).assign(probability=0.5), make_task_job("binary", METRICS_TO_CALC=[code])
    )
    assert result.to_modelop()[f"{code}_overall"] is None and get_timeline_points(result.to_modelop(), code) == {}
    assert reason in result.table.status[0]


def test_a_missing_label_is_not_a_negative():
    rows = pd.concat([make_confusion_rows(1, 1, 1, 1), make_confusion_rows(0, 5, 0, 5).assign(label=None)])
    result = run_monitor(rows, METRICS_TO_CALC=["TN", "FP", "N"])
    assert [result[key] for key in ("TN_overall", "FP_overall", "N_overall", "rows_unlabelled")] == [1, 1, 4, 10]


def test_a_mistyped_or_misfitting_metric_is_rejected_rather_than_dropped():
    assert "Did you mean 'SEN'" in get_error_message(make_predictions(50), METRICS_TO_CALC=["SP", "SENS"])
    assert "RMSE does not fit" in get_error_message(make_predictions(50), METRICS_TO_CALC=["RMSE"])


def test_a_probability_on_the_threshold_predicts_true():
    rows = make_confusion_rows(1, 0, 1, 0).drop(columns="score").assign(p=[0.7, 0.69])
    assert run_monitor(rows, PROBABILITY_COLUMN_NAME="p", THRESHOLD=0.7)["SEN_overall"] == 0.5


def test_a_certain_and_wrong_probability_costs_a_finite_log_loss():
    result = run_monitor(make_confusion_rows(1, 1, 0, 0).assign(probability=[0.0, 1.0]), **make_task_job("binary"))
    assert result["LOG_LOSS_overall"] == approx(-np.log(np.finfo(float).eps), abs=1e-12)


def test_probabilities_that_cannot_be_are_rejected_by_column():
    assert "'probability'" in get_error_message(
        make_confusion_rows(1, 1, 0, 0).assign(probability=[0.2, 1.2]), **make_task_job("binary")
    )
    assert "'p_cat'" in get_error_message(
        make_task_rows("multiclass", 50).assign(p_cat=0.9), **make_task_job("multiclass")
    )
    assert "add up to 1" in get_error_message(
        make_task_rows("distribution", 50).assign(d=0.9), **make_task_job("distribution")
    )


def test_regression_keeps_its_digits_when_values_dwarf_their_variance():
    rows = select_labelled("regression", make_task_rows("regression"))
    # Eighths are exact beside a trillion, so both tables hold the same errors.
    small = rows.assign(label=(rows.label * 8).round() / 8, score=(rows.score * 8).round() / 8)
    job = make_task_job("regression", METRICS_TO_CALC=["RMSE", "MAE", "R2", "BIAS"])
    near, far = (
        run_monitor(small, **job),
        run_monitor(small.assign(label=small.label + 1e12, score=small.score + 1e12), **job),
    )
    for code in job["METRICS_TO_CALC"]:
        assert get_timeline_points(far, code) == approx(get_timeline_points(near, code), rel=1e-12)


@pytest.mark.parametrize(
    "label, score, undefined",
    [([0, 10], [1, 11], {"MAPE"}), ([0.1, 0.1], [1, 2], {"R2"}), ([1, 2], [1e200, 2], {"RMSE", "R2"})],
)
def test_an_awkward_outcome_costs_only_the_metrics_that_cannot_take_it(label, score, undefined):
    job = make_task_job("regression")
    result = run_monitor(pd.DataFrame({"Date": "2024-01-10", "label": label, "score": score}), **job)
    assert {code for code in job["METRICS_TO_CALC"] if result[f"{code}_overall"] is None} == undefined


def test_a_band_that_was_ruled_out_and_occurred_costs_only_the_divergence():
    rows = pd.DataFrame([["2024-01-10", 0.5, 0.5, 0, 1, 0, 0]], columns=["Date", *OUTCOMES, *FORECASTS])
    result = run_monitor(rows, **make_task_job("distribution"))
    assert (result["KL_overall"], result["EMD_overall"], result["RPS_overall"]) == (None, 0.5, 0.125)


def test_the_tables_of_classes_agree_with_scikit_learn():
    sk, rows = pytest.importorskip("sklearn.metrics"), select_labelled("multiclass", make_task_rows("multiclass"))
    result = get_task_result("multiclass").to_modelop()
    per_class = pd.DataFrame(result["per_class"]).set_index("class").loc[CLASSES, ["PPV", "SEN", "F1", "rows"]]
    expected = sk.precision_recall_fscore_support(rows.label, rows.score, zero_division=0)
    assert approx(np.array(expected)) == per_class.fillna(0).to_numpy().T
    cells = {(row["actual"], row["predicted"]): row["rows"] for row in result["confusion_table"]}
    assert cells == rows.groupby(["label", "score"]).size().to_dict()


def test_the_reliability_curve_has_ten_bins_of_equal_count():
    rows = make_predictions(1000).assign(probability=np.random.default_rng(0).uniform(size=1000))
    expected = rows.groupby(rows.probability.rank().sub(1) // 100)[["probability", "label"]].mean().to_numpy()
    assert np.array(run_monitor(rows, **make_task_job("binary"))["reliability_graph"]["data"]["model"]) == approx(
        expected
    )
