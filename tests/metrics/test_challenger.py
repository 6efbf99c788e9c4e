import numpy as np
import pytest
from fixtures.jobs import (
    compute_expected_values,
    get_challenger_columns,
    get_score_columns,
    get_task_result,
    make_task_job,
    make_task_rows,
    select_labelled,
)
from helpers import make_confusion_rows, run_monitor
from pytest import approx

from binned_monitor.core.tasks import TASKS
from binned_monitor.metrics.catalog import METRIC_BY_NAME


def get_comparison(result):
    return {row["series"]: row for row in result["comparison"]}


def run_with_challenger(task, rows, **parameters):
    return run_monitor(
        rows,
        **make_task_job(task, ALERT_METHOD="none", CHALLENGER_COLUMN_NAME=get_challenger_columns(task), **parameters),
    )


@pytest.mark.parametrize("task", TASKS)
def test_both_models_are_scored_as_each_would_be_alone(task):
    rows = make_task_rows(task)
    swapped = rows.assign(
        **{score: rows[second] for score, second in zip(get_score_columns(task), get_challenger_columns(task))}
    )
    first, second = compute_expected_values(task, rows), compute_expected_values(task, swapped)
    for code, row in get_comparison(get_task_result(task).to_modelop()).items():
        if METRIC_BY_NAME[code].needs_probability:
            assert row["challenger"] is None
            continue
        expected = first[code], second[code], second[code] - first[code]
        assert (row["value"], row["challenger"], row["difference"]) == approx(expected, abs=1e-11), code
        assert row["low"] <= row["difference"] <= row["high"], code


@pytest.mark.parametrize("task", ["multiclass", "distribution"])
def test_a_row_that_the_challenger_skipped_is_left_out_for_both(task):
    rows = make_task_rows(task, 300, days=30)
    rows.loc[:99, get_challenger_columns(task)] = np.nan
    result = run_with_challenger(task, rows)
    for code, row in get_comparison(run_with_challenger(task, rows[100:])).items():
        assert get_comparison(result)[code] == approx(row)
    assert result["rows_used"] == len(select_labelled(task, rows))


def test_a_mean_losss_interval_is_the_paired_t_interval():
    stats, rows = pytest.importorskip("scipy.stats"), select_labelled("regression", make_task_rows("regression", 40))
    differences = (rows.second - rows.label).abs() - (rows.score - rows.label).abs()
    row = get_comparison(run_with_challenger("regression", rows))["MAE"]
    assert (row["low"], row["high"]) == approx(
        stats.t.interval(0.95, len(differences) - 1, differences.mean(), differences.sem()), 1e-6
    )


def test_the_paired_errors_of_a_regression_are_the_jackknifes():
    rows = select_labelled("regression", make_task_rows("regression"))
    rows = rows.assign(second=rows.label + 3 * (rows.second - rows.label))
    comparison = get_comparison(run_with_challenger("regression", rows, METRICS_TO_CALC=["RMSE", "R2"]))

    def average_others(values):
        return (values.sum() - values) / (len(values) - 1)

    champion, challenger = (average_others((rows[column] - rows.label) ** 2) for column in ("score", "second"))
    variance = average_others(rows.label**2) - average_others(rows.label) ** 2
    for code, differences in {
        "RMSE": challenger**0.5 - champion**0.5,
        "R2": (champion - challenger) / variance,
    }.items():
        margin = comparison[code]["high"] - comparison[code]["difference"]
        assert margin == approx(1.96 * differences.std() * len(rows) ** 0.5, rel=0.02), code


@pytest.mark.parametrize("task", TASKS)
def test_rows_without_weight_give_no_paired_interval(task):
    comparison = get_comparison(run_with_challenger(task, make_task_rows(task, 20).assign(w=0), WEIGHT_COLUMN_NAME="w"))
    assert {row["low"] for row in comparison.values()} == {None}


def test_a_rates_interval_is_the_paired_one_of_its_rows():
    stats, rows = pytest.importorskip("scipy.stats"), select_labelled("binary", make_task_rows("binary", 3000))
    rows = rows.assign(second=rows.score.mask(rows.index % 5 == 0, 1 - rows.score))
    differences = (rows.second - rows.score)[rows.label == 1]
    row = get_comparison(run_with_challenger("binary", rows))["SEN"]
    assert row["high"] - row["low"] == approx(2 * stats.norm.ppf(0.975) * differences.sem(), rel=0.01)


def test_pairing_shows_a_gain_that_separate_intervals_would_hide():
    rows = make_confusion_rows(400, 100, 100, 400).assign(
        second=lambda r: r.score.mask(r.index.isin(range(500, 515)), "YES")
    )
    result = run_monitor(rows, CHALLENGER_COLUMN_NAME="second")
    row = get_comparison(result)["SEN"]
    assert row["low"] > 0 and row["challenger"] < result["measures"][0]["high"]


def test_two_models_that_are_both_right_a_few_times_are_not_shown_to_be_equal():
    row = get_comparison(
        run_monitor(make_confusion_rows(2, 0, 0, 18).assign(second=lambda r: r.score), CHALLENGER_COLUMN_NAME="second")
    )["SEN"]
    assert -1 <= row["low"] < -0.2 and 0.2 < row["high"] <= 1


def test_beside_a_threshold_the_challenger_may_give_probabilities():
    rows = make_confusion_rows(2, 0, 0, 0).assign(probability=[0.9, 0.1], second=[0.9, 0.5])
    assert get_comparison(run_with_challenger("binary", rows, THRESHOLD=0.5))["SEN"]["difference"] == 0.5


def test_a_class_that_only_the_challenger_predicts_counts_against_it_alone():
    rows = make_confusion_rows(4, 0, 0, 4).assign(
        label=list("aabbccdd"), score=list("aabbccdd"), second=list("aabbccdz")
    )
    row = get_comparison(run_monitor(rows, TASK="multiclass", CHALLENGER_COLUMN_NAME="second"))["F1"]
    assert (row["value"], row["challenger"]) == approx((1, (3 + 2 / 3) / 5))
