import pytest
from fixtures.jobs import make_task_job
from helpers import get_timeline_points, make_predictions, run_monitor
from pytest import approx

from binned_monitor.core.tasks import TASKS
from binned_monitor.metrics.catalog import METRICS

CODES = ["ACC", "SEN", "PPV", "F1", "AUC"]
JOB = make_task_job("binary", METRICS_TO_CALC=CODES, ESTIMATE_WITHOUT_LABELS=True, ALERT_METHOD="none")
BEFORE = make_predictions(40_000, seed=1, day_count=90)
# More rows have probabilities near the threshold, and the calibration is unchanged.
HARDER = make_predictions(100_000, seed=2, day_count=90).query("0.25 < probability < 0.65 or patient_age < 30")
DISTORTIONS = {
    "none": lambda p: p,
    "overconfident": lambda p: p**3 / (p**3 + (1 - p) ** 3),
    "in steps": lambda p: ((p * 3).round() / 3 + p) / 2,
}


def get_overall_values(result, suffix=""):
    return {code: result[f"{code}{suffix}_overall"] for code in CODES}


@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_estimate_tracks_covariate_shift_under_miscalibration(distortion):
    before, after = (rows.assign(probability=DISTORTIONS[distortion](rows.probability)) for rows in (BEFORE, HARDER))
    result = run_monitor(after, before, **JOB)
    assert get_overall_values(result, "_estimated") == approx(get_overall_values(result), abs=0.012)
    assert result["ACC_overall"] < result["measures"][0]["reference"] - 0.04


def test_prediction_beyond_probability_is_used():
    before, after = (
        rows.assign(score=rows.label ^ (rows.patient_age < 25)) for rows in (BEFORE, make_predictions(20_000))
    )
    result = run_monitor(after, before, **JOB)
    assert result["ACC_estimated_overall"] == approx(result["ACC_overall"], abs=0.01)


def test_estimate_ignores_monitored_labels():
    rows = HARDER[:2000]
    labelled, unlabelled, inverted = (
        run_monitor(rows.assign(label=label), BEFORE, **JOB) for label in (rows.label, None, ~rows.label)
    )
    assert len(get_timeline_points(unlabelled, "F1_estimated")) == 3 and get_timeline_points(unlabelled, "F1") == {}
    for other in (unlabelled, inverted):
        assert get_overall_values(other, "_estimated") == approx(get_overall_values(labelled, "_estimated"))


def test_only_monitored_bins_have_estimates():
    result = run_monitor(BEFORE, **{**JOB, "BINS_TO_CALC": ["MS", "W"], "REFERENCE_END": "2022-01-31"})
    assert list(get_timeline_points(result, "ACC_estimated")) == ["2022-02-01", "2022-03-01"]
    assert min(get_timeline_points(result, "ACC_estimated", "weekly")) == "2022-02-13"


def test_every_metric_is_estimated_or_named_in_note():
    result = run_monitor(
        HARDER[:500], BEFORE[:2000], **make_task_job("binary", ESTIMATE_WITHOUT_LABELS=True, ALERT_METHOD="none")
    )
    codes = [metric.code for metric in METRICS if TASKS["binary"] in metric.tasks]
    unestimated = [code for code in codes if result.get(f"{code}_estimated_overall") is None]
    assert {"note": f"There is no estimate of {', '.join(unestimated)}."} in result["notes"]
    assert sum(result[f"{code}_estimated_overall"] for code in ("TP", "FP", "FN", "TN")) == approx(500)


@pytest.mark.parametrize(
    "reference", [BEFORE[:15], BEFORE[:500].assign(label=None), None], ids=["few", "unlabelled", "none"]
)
def test_estimates_are_null_without_enough_reference(reference):
    result = run_monitor(make_predictions(200, day_count=1), reference, **JOB)
    assert set(get_overall_values(result, "_estimated").values()) == {None}
    assert any("Nothing was estimated" in row["note"] for row in result["notes"])
