"""Intervals and alerts where rows share an entity."""

import numpy as np
import pandas as pd
import pytest
from fixtures.label_logs import make_log
from helpers import assert_results_close, run_monitor
from pytest import approx

from binned_metrics import calculate_binned_metrics

JOB = {"BINS_TO_CALC": ["W"], "REFERENCE_END": "2021-07-04"}
ENTITY_JOB = {**JOB, "ENTITY_COLUMN_NAME": "entity"}
ROWS = make_log(weekly_rows=500).query("week < 30")


def compute_interval_widths(rows, series, **job):
    bins = calculate_binned_metrics(rows, {"METRICS_TO_CALC": [series], "ALERT_METHOD": "none", **job}).table
    return (bins.high - bins.low)[bins.series == series].to_numpy()


def repeat_rows(rows, counts):
    """Return each of rows as an entity that is logged counts times."""
    return rows.assign(entity=rows.index).loc[rows.index.repeat(counts)].reset_index(drop=True)


def repeat_randomly(rows, mean_count):
    return repeat_rows(rows, np.random.default_rng(1).geometric(1 / mean_count, len(rows)))


def make_panel(stay_weeks, later_sensitivity=0.8):
    """Return a year of 500 patients at a time, each scored weekly for stay_weeks, and nine times in ten as before."""
    random, week = np.random.default_rng(0), np.arange(52).repeat(500)
    bed = np.arange(len(week)) % 500
    entity = (week + bed) // stay_weeks * 500 + bed
    label, entity_draw = random.random((2, entity.max() + 1))[:, entity]
    draw = np.where(random.random(len(week)) < 0.9, entity_draw, random.random(len(week)))
    score = draw < np.where(label < 0.2, np.where(week < 35, 0.8, later_sensitivity), 0.1)
    dates = pd.Timestamp("2021-01-04") + pd.to_timedelta(7 * week + bed % 7, unit="D")
    return pd.DataFrame({"Date": dates, "label": label < 0.2, "score": score, "entity": entity})


@pytest.mark.parametrize(
    ("series", "job"),
    [
        ("SEN", {}),
        ("MCC", {}),
        ("TP", {}),
        ("RMSE", {"TASK": "regression", "LABEL_COLUMN_NAME": "draw", "SCORE_COLUMN_NAME": "probability"}),
        ("AUC", {"PROBABILITY_COLUMN_NAME": "probability"}),
    ],
)
def test_copies_of_row_do_not_narrow_interval(series, job):
    rows = ROWS.assign(probability=(ROWS.score + 2 * ROWS.draw) / 3)
    copied = compute_interval_widths(repeat_rows(rows, 5), series, **job, **ENTITY_JOB) / (5 if series == "TP" else 1)
    assert np.median(copied / compute_interval_widths(rows, series, **job, **JOB)) == approx(1.04, abs=0.12)


def test_rows_with_missing_entity_count_as_independent():
    widths = compute_interval_widths(ROWS.assign(entity=np.nan), "SEN", **ENTITY_JOB)
    assert widths == approx(compute_interval_widths(ROWS, "SEN", **JOB))


def test_intervals_on_repeated_rows_have_nominal_coverage():
    logs = (repeat_randomly(make_log(seed, 150), 12) for seed in range(2))
    bins = pd.concat(calculate_binned_metrics(rows, {**ENTITY_JOB, "METRICS_TO_CALC": ["SP"]}).table for rows in logs)
    assert 0.91 <= ((bins.low <= 0.9) & (bins.high >= 0.9)).mean() <= 0.985


def test_alerts_allow_for_repeats_that_begin_after_reference():
    def count_alerts(seed, job):
        rows = make_log(seed, 200).query("week < 52")
        rows = pd.concat([repeat_rows(rows[rows.week < 26], 1), repeat_randomly(rows[rows.week >= 26], 30)])
        return sum(alert["kind"] == "performance" for alert in run_monitor(rows, **job)["alerts"])

    assert sum(count_alerts(seed, JOB) for seed in range(3)) >= 3
    assert sum(count_alerts(seed, ENTITY_JOB) for seed in range(3)) <= 1


def test_long_stays_raise_detectable_change():
    long, short = (run_monitor(make_panel(stay_weeks), **JOB)["measures"][0]["detectable"] for stay_weeks in (26, 1))
    assert long > 1.3 * short


def test_file_with_entities_gives_result_of_its_table(tmp_path):
    rows = make_panel(8, later_sensitivity=0.4)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    in_memory, streamed = run_monitor(rows, **ENTITY_JOB), run_monitor(tmp_path / "rows.csv", **ENTITY_JOB)
    assert in_memory["status"] == "degraded" and "entity" not in str(in_memory.get("segments"))
    assert_results_close(*({key: result[key] for key in ("alerts", "measures")} for result in (in_memory, streamed)))
