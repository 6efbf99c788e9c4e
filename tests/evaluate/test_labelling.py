"""Pending bins, and the figures that omit them."""

import numpy as np
import pandas as pd
import pytest
from fixtures.label_logs import LABEL_JOB, audit_labels, keep_labels, make_log
from fixtures.saved_references import join_notes, save_reference
from helpers import assert_results_close, run_monitor
from pytest import approx

from binned_metrics import calculate_binned_metrics

ROWS = make_log()
RATE_JOB = {**LABEL_JOB, "METRICS_TO_CALC": ["PR"]}


def find_pending_weeks(rows, reference=None, **parameters):
    table = calculate_binned_metrics(rows, {**RATE_JOB, "ALERT_METHOD": "none", **parameters}, reference).table
    return np.flatnonzero(table[table.series == table.series.iloc[0]].status == "pending").tolist()


def remove_labels(rows, mask, count):
    return keep_labels(rows, ~(mask & (mask.cumsum() <= count)))


def test_bin_is_pending_once_a_class_lacks_two_percent_of_its_labels():
    rows = make_log(weekly_rows=1000)
    is_unflagged = (rows.week == 80) & (rows.score == 0)
    count = int(np.ceil(0.02 * is_unflagged.sum()))
    assert find_pending_weeks(remove_labels(rows, is_unflagged, count - 1)) == []
    assert find_pending_weeks(remove_labels(rows, is_unflagged, count)) == [80]


def test_shortfall_in_one_of_many_classes_is_enough():
    rows = ROWS.assign(label=np.where(ROWS.draw < 0.8, ROWS.site, "A"), score=ROWS.site)
    rows = remove_labels(rows, (rows.week == 103) & (rows.score == "B"), 8)
    assert find_pending_weeks(rows, TASK="multiclass", METRICS_TO_CALC=["ACC"]) == [103]


@pytest.mark.parametrize(
    "select_labelled",
    [
        lambda rows: rows.draw < 0.3,
        lambda rows: rows.daily_draw > 0.1,
        # Each of 100 entities is replaced after eight weeks.
        lambda rows: rows.draw.to_numpy()[(rows.week + rows.index % 100) // 8 * 100 + rows.index % 100] < 0.7,
    ],
    ids=["30% of rows", "entire days", "entire entities"],
)
def test_steady_labelling_seldom_makes_bins_pending(select_labelled):
    logs = (make_log(seed, weekly_rows=100) for seed in range(10))
    assert np.mean([len(find_pending_weeks(keep_labels(rows, select_labelled(rows)))) for rows in logs]) < 10


def test_outage_in_reference_does_not_hide_later_shortfall():
    rows = keep_labels(ROWS, ROWS.draw > np.select([ROWS.week.isin([10, 11, 40, 41]), ROWS.week == 103], [0.6, 0.1], 0))
    assert find_pending_weeks(rows) == [10, 11, 40, 41, 103]


def test_small_bins_are_pending_together():
    rows = make_log(weekly_rows=8)
    weeks = find_pending_weeks(keep_labels(rows, (rows.draw < 0.3) & (rows.week < 84)))
    assert weeks == list(range(weeks[0], 104)) and 78 <= weeks[0] <= 84


def test_late_positives_are_not_a_degradation():
    rows = make_log(1, 3000, 0.005)
    rows = keep_labels(rows, (rows.label == 0) | (rows.day - 30 * np.log(rows.draw) <= 728))
    result = run_monitor(rows, **{**LABEL_JOB, "METRICS_TO_CALC": ["PPV", "F1", "PR"]})
    assert (result["status"], result["alerts"]) == ("unknown", []) and "LABEL_DELAY" in result["summary"]


def test_small_shortfall_is_pending_only_if_it_hides_the_rare_outcome():
    rows = make_log(2, 3000, 0.015).assign(probability=0.015)
    job = {"PROBABILITY_COLUMN_NAME": "probability", "METRICS_TO_CALC": ["OE"]}
    is_late = (rows.week >= 100) & (rows.label == 1) & (rows.draw < 0.7)
    assert find_pending_weeks(keep_labels(rows, ~is_late), **job) == [100, 101, 102, 103]
    assert find_pending_weeks(keep_labels(rows, (rows.week < 100) | (rows.draw > 0.01)), **job) == []


def test_fewer_flags_under_audit_are_not_a_shortfall():
    rows = ROWS.assign(score=ROWS.score.mask((ROWS.week >= 65) & (ROWS.index % 2 == 0), 0))
    assert find_pending_weeks(audit_labels(rows)) == []


@pytest.mark.parametrize(("onset", "expected"), [(65, "unknown"), (85, "degraded")])
def test_degradation_is_unknown_only_if_it_coincides_with_more_labels(onset, expected):
    error = np.random.default_rng(0).normal(0, 0.2, len(ROWS)) * np.where(ROWS.week >= onset, 2, 1)
    rows = keep_labels(ROWS.assign(score=ROWS.draw, label=ROWS.draw + error), (ROWS.draw < 0.5) | (ROWS.week >= 65))
    assert run_monitor(rows, **{**LABEL_JOB, "TASK": "regression", "METRICS_TO_CALC": ["RMSE"]})["status"] == expected


def test_overall_figures_omit_trailing_pending_bins_only_if_they_need_labels():
    rows, settled = keep_labels(ROWS, (ROWS.week < 90) | (ROWS.label == 1)), ROWS[ROWS.week < 90]
    result = run_monitor(rows, SEGMENT_COLUMNS=["site"], **{**LABEL_JOB, "METRICS_TO_CALC": ["PR", "FLAG_RATE"]})
    assert result["PR_overall"] == approx(settled.label.mean())
    assert result["PR_latest"] == approx(settled[settled.week == 89].label.mean())
    assert result["segments"][2]["PR"] == approx(settled[settled.site == "C"].label.mean())
    assert (result["FLAG_RATE_overall"], result["rows_used"]) == approx((ROWS.score.mean(), rows.label.count()))
    assert "leave out the 4,200 rows from 2022-09-26 on" in join_notes(result)


def test_overall_figures_keep_inner_gap_and_entirely_pending_table():
    rows = keep_labels(ROWS, ~ROWS.week.between(70, 75) | (ROWS.draw < 0.5))
    assert run_monitor(rows, **RATE_JOB)["PR_overall"] == approx(rows.label.mean())
    assert run_monitor(ROWS, LABEL_DELAY="36M", METRICS_TO_CALC=["PR"])["PR_overall"] == approx(ROWS.label.mean())


def test_slow_segment_is_pending_alone():
    rows = ROWS.assign(site=ROWS.site.mask((ROWS.site == "C") & (ROWS.draw < 0.6), "A"))
    rows = keep_labels(rows, (rows.site != "C") | (rows.week < 90) | (rows.label == 1))
    result = run_monitor(rows, SEGMENT_COLUMNS=["site"], **RATE_JOB)
    assert result["segments"][2]["PR"] == approx(rows[(rows.site == "C") & (rows.week < 90)].label.mean())
    assert "site=C leave out the last bins" in join_notes(result)


def test_chart_bins_take_pending_status_from_weeks():
    rows = keep_labels(ROWS, (ROWS.week < 90) & (ROWS.week != 70))
    for frequency, inner_count, first_trailing in (("D", 7, "2022-09-26"), ("MS", 0, "2022-09-01")):
        table = calculate_binned_metrics(rows, {**RATE_JOB, "BINS_TO_CALC": [frequency]}).table
        is_trailing = pd.to_datetime(table.bin) >= first_trailing
        assert set(table.status[is_trailing]) == {"pending"}
        assert (table.status[~is_trailing] == "pending").sum() == inner_count


def test_reference_omits_its_pending_bins(tmp_path):
    earlier = make_log(1).assign(Date=lambda rows: rows.Date - pd.Timedelta(weeks=104))
    maturing = keep_labels(earlier, (earlier.week < 60) | (earlier.label == 1))
    job = {"BINS_TO_CALC": ["W"], "METRICS_TO_CALC": ["PR", "PPV"]}
    result = run_monitor(ROWS, maturing, **job)
    assert result["measures"][0]["reference"] == approx(earlier[earlier.week < 60].label.mean())
    assert find_pending_weeks(keep_labels(ROWS, (ROWS.week < 103) | (ROWS.draw < 0.9)), maturing) == [103]
    from_file = run_monitor(ROWS, REFERENCE_FILE=save_reference(tmp_path, maturing, job, ROWS), **job)
    assert_results_close(from_file["measures"], result["measures"])
