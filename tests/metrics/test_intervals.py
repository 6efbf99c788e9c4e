import numpy as np
import pandas as pd
import pytest
from fixtures.jobs import get_task_result, make_task_job, make_task_rows
from helpers import make_confusion_rows, make_predictions, run_monitor
from pytest import approx

from binned_metrics import calculate_binned_metrics
from binned_monitor.core.tasks import TASKS
from binned_monitor.metrics.estimators import get_student_critical_value
from tools.simulate_intervals import SCENARIOS, estimate_true_values, measure_coverage

CHECKED_SCENARIOS = (
    "Overconfident risks",
    "One negative in ten kept",
    "Four classes",
    "Regression, t(5) errors",
    "Means",
)


def get_interval(result, series):
    (row,) = [row for row in result["measures"] if row["series"] == series]
    return row["low"], row["high"]


@pytest.mark.parametrize(
    "hits, rows, published", [(81, 263, (0.255289, 0.366210)), (0, 20, (0, 0.161125)), (29, 29, (0.883030, 1))]
)
def test_the_interval_of_a_rate_is_wilsons(hits, rows, published):
    assert get_interval(run_monitor(make_confusion_rows(hits, 1, rows - hits, 1)), "SEN") == approx(published, abs=1e-6)


def test_the_auc_interval_uses_delongs_error():
    # Hanley and McNeil's 109 ratings, whose error by DeLong's method is 0.030724.
    counts = [33, 6, 6, 11, 2, 3, 2, 2, 11, 33]
    rows = make_confusion_rows(51, 0, 0, 58)[::-1].assign(probability=np.repeat(np.tile(np.arange(5) / 5, 2), counts))
    result = run_monitor(rows, **make_task_job("binary"))
    auc, (low, high) = result["AUC_overall"], get_interval(result, "AUC")
    error = (
        np.log(high / (1 - high) * (1 - low) / low)
        / 2
        * auc
        * (1 - auc)
        / get_student_critical_value(0.95, np.array(100))
    )
    assert (auc, error) == approx((0.893171, 0.030724), abs=1e-6)


@pytest.mark.parametrize("level", [0.8, 0.95, 0.99])
def test_students_quantiles_are_scipys(level):
    degrees_of_freedom = np.array([1, 2, 3, 5, 20, 1000])
    expected = pytest.importorskip("scipy.stats").t.ppf((1 + level) / 2, degrees_of_freedom)
    assert get_student_critical_value(level, degrees_of_freedom) == approx(expected, rel=0.01)


@pytest.mark.parametrize("task", TASKS)
def test_every_metric_and_mean_has_an_interval_that_narrows_with_the_level(task):
    figures, names = get_task_result(task).table, {*make_task_job(task)["METRICS_TO_CALC"], "patient_age_mean"} - {"N"}
    wide = figures[figures.series.isin(names) & figures.value.notna()]
    assert (wide.low < wide.high).all()
    narrow = calculate_binned_metrics(
        make_task_rows(task), make_task_job(task, SEGMENT_COLUMNS=["site"], ALERT_METHOD="none", CONFIDENCE=0.5)
    ).table
    assert ((narrow.high - narrow.low)[wide.index] < wide.high - wide.low).all()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("level", [0.5, 0.999])
def test_even_in_tiny_bins_an_interval_contains_its_value(task, level):
    actual = calculate_binned_metrics(
        make_task_rows(task, 200, days=60),
        make_task_job(task, BINS_TO_CALC=["D"], ALERT_METHOD="none", CONFIDENCE=level),
    ).table
    assert not (actual.low > actual.value + 1e-12).any() and not (actual.high < actual.value - 1e-12).any()


def test_a_few_correct_rows_of_one_class_have_a_wide_interval():
    rows = pd.DataFrame({"Date": "2024-01-10", "label": ["cat"] * 5, "score": "cat"})
    assert get_interval(run_monitor(rows, TASK="multiclass"), "F1")[0] < 0.7


def test_a_count_of_zero_does_not_look_certain():
    job = {"METRICS_TO_CALC": ["MISSED"], "CUSTOM_METRICS": {"MISSED": {"formula": "FN / N", "better": "lower"}}}
    assert get_interval(run_monitor(make_confusion_rows(10, 2, 0, 8), **job), "MISSED")[1] > 0.05


def test_one_mistyped_value_does_not_double_the_intervals_of_the_other_bins():
    rows = make_predictions(1000).sort_values("Date").reset_index(drop=True)
    typo = rows.assign(patient_age=rows.patient_age.mask(rows.index == 999, 99_999))
    widths = [
        (actual.high - actual.low)[actual.series == "patient_age_mean"].to_numpy()[:-1]
        for actual in (calculate_binned_metrics(part, {"BINS_TO_CALC": ["MS"]}).table for part in (rows, typo))
    ]
    assert (widths[1] < 2 * widths[0]).all()


@pytest.mark.parametrize(
    "scenario", [item for item in SCENARIOS if item.name in CHECKED_SCENARIOS], ids=lambda item: item.name
)
def test_intervals_keep_their_coverage_in_small_bins(scenario):
    random = np.random.default_rng(1)
    coverage = measure_coverage(scenario, estimate_true_values(scenario, random, 30_000), random, 50, job_count=1)
    # With 480 bins, a coverage of 0.93 has a standard error of 0.012.
    assert coverage[coverage < 0.89].to_dict() == {}
