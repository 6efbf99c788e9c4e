"""Outcomes from a second table give the result of a left join."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from helpers import assert_results_close, make_predictions

from binned_metrics import MonitorError, calculate_binned_metrics
from binned_monitor.io import outcomes as outcomes_module
from binned_monitor.io import source

pytestmark = pytest.mark.filterwarnings("error")

ROWS = make_predictions(200, day_count=100).assign(case=np.arange(200))
PREDICTED = ROWS.drop(columns="label")
KNOWN = ROWS[["case", "label"]].sample(150, random_state=0)
PREMERGED_JOB = {"BINS_TO_CALC": ["MS"], "ALERT_METHOD": "none"}
JOB = {**PREMERGED_JOB, "JOIN_COLUMN_NAME": "case"}


def run_with_outcomes(data, outcomes, reference=None, **parameters):
    return calculate_binned_metrics(data, {**JOB, **parameters}, reference, outcomes=outcomes).to_modelop()


def run_premerged(data=PREDICTED, outcomes=KNOWN, reference=None, **parameters):
    rows = data.merge(outcomes, on="case", how="left")
    return calculate_binned_metrics(rows, {**PREMERGED_JOB, **parameters}, reference).to_modelop()


def join_notes(result):
    return " ".join(row["note"] for row in result["notes"])


KEYS = {
    "integers": lambda key: key,
    "nullable": lambda key: key.astype("Int64"),
    "unsigned": lambda key: key.astype("uint32"),
    "floats": lambda key: key.astype(float),
    "spaced text": lambda key: key.map(" {} ".format),
    "text of floats": lambda key: key.map("{}.0".format),
    "categories": lambda key: key.astype(str).astype("category"),
    "decimals": lambda key: key.map(lambda number: Decimal(f"{number}.00")),
}


@pytest.mark.parametrize("kind", KEYS)
def test_keys_match_across_types(kind):
    expected = run_premerged()
    assert_results_close(run_with_outcomes(PREDICTED.assign(case=KEYS[kind](PREDICTED.case)), KNOWN), expected)
    assert_results_close(run_with_outcomes(PREDICTED, KNOWN.assign(case=KEYS[kind](KNOWN.case))), expected)


def test_keys_in_files_keep_their_leading_zeros(tmp_path):
    def pad_keys(rows):
        return rows.assign(case=[("0" if case % 2 else "") + str(case // 2) for case in rows.case])

    pad_keys(PREDICTED).to_csv(tmp_path / "rows.csv", index=False)
    pad_keys(KNOWN).to_csv(tmp_path / "outcomes.csv", index=False)
    assert_results_close(run_with_outcomes(tmp_path / "rows.csv", tmp_path / "outcomes.csv"), run_premerged())
    assert "with any leading zeros" in join_notes(run_with_outcomes(PREDICTED, tmp_path / "outcomes.csv"))


def test_every_pass_over_many_batches_is_joined(monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 30)
    job = {"CORRELATION_COLUMNS": ["label", "probability"], "SEGMENT_COLUMNS": ["site"]}
    assert_results_close(run_with_outcomes(PREDICTED.set_index("Date"), KNOWN, **job), run_premerged(**job))


TASKS = {
    "multiclass": ({"label": ROWS.site}, {"score": ROWS.site.to_numpy()[::-1]}, {}),
    "regression": ({"label": ROWS.probability * 9}, {"score": ROWS.patient_age / 10}, {}),
    "distribution": (
        {"low": ROWS.probability, "high": 1 - ROWS.probability},
        {"p_low": 0.25, "p_high": 0.75},
        {"LABEL_COLUMN_NAME": ["low", "high"], "SCORE_COLUMN_NAME": ["p_low", "p_high"]},
    ),
}


@pytest.mark.parametrize("task", TASKS)
def test_every_task_takes_outcomes(task, tmp_path):
    labels, scores, job = TASKS[task]
    known, rows = ROWS[["case"]].assign(**labels)[:150], PREDICTED.assign(**scores)
    pd.concat([known, known[:9]]).to_csv(tmp_path / "outcomes.csv", index=False)
    for outcomes in (known, tmp_path / "outcomes.csv"):
        assert_results_close(
            run_with_outcomes(rows, outcomes, TASK=task, **job), run_premerged(rows, known, TASK=task, **job)
        )


def test_outcomes_without_a_prediction_are_counted_and_missing_keys_match_nothing():
    rows = PREDICTED.assign(case=[None, "NA", *PREDICTED.case[2:]])
    unmatched = pd.DataFrame({"case": [None, "NA", "NA", "x", "x"], "label": [True, True, False, True, True]})
    result = run_with_outcomes(rows, pd.concat([ROWS[["case", "label"]][2:], unmatched]))
    assert result["rows_unlabelled"] == 2 and "4 outcomes with no prediction" in join_notes(result)


def test_a_repeat_in_another_format_or_a_missing_value_is_no_conflict():
    again = KNOWN.assign(label=np.where(KNOWN.label, "Yes", "0.0"))
    assert_results_close(
        run_with_outcomes(PREDICTED, pd.concat([KNOWN.assign(label="NULL"), KNOWN, again])), run_premerged()
    )


def test_two_different_outcomes_for_a_key_are_rejected():
    with pytest.raises(MonitorError, match=f"for 1 key in 'case', as in its rows 4 and {len(KNOWN) + 1}\\."):
        run_with_outcomes(PREDICTED, pd.concat([KNOWN, KNOWN[3:4].assign(label=lambda rows: ~rows.label)]))


def test_predictions_that_have_one_key_get_its_outcome():
    rows = pd.concat([PREDICTED, PREDICTED[:50]])
    assert_results_close(run_with_outcomes(rows, KNOWN), run_premerged(rows))


def test_the_outcomes_replace_the_predictions_labels_with_a_note():
    result = run_with_outcomes(ROWS.assign(label=~ROWS.label), KNOWN)
    assert result["measures"] == run_premerged()["measures"] and "not from the predictions" in join_notes(result)


def test_a_reference_without_labels_takes_them_from_the_outcomes():
    earlier = ROWS.assign(case=ROWS.case + 1000, Date=ROWS.Date - pd.Timedelta(days=200))
    result = run_with_outcomes(PREDICTED, pd.concat([KNOWN, earlier[["case", "label"]]]), earlier.drop(columns="label"))
    assert result["measures"] == run_premerged(reference=earlier)["measures"]


@pytest.mark.parametrize("outcomes", [KNOWN[:0], pd.DataFrame()], ids=["a header", "nothing"])
def test_no_outcomes_yet_leave_every_row_unlabelled(outcomes):
    result = run_with_outcomes(PREDICTED, outcomes, ALERT_METHOD="changepoint")
    assert (result["rows_unlabelled"], result["status"]) == (200, "unknown")


@pytest.mark.parametrize(
    "data, outcomes, job, expected",
    [
        (ROWS, None, {}, "no table of outcomes"),
        (PREDICTED, KNOWN, {"JOIN_COLUMN_NAME": None}, "needs JOIN_COLUMN_NAME"),
        (PREDICTED, KNOWN, {"JOIN_COLUMN_NAME": "label"}, "names the label"),
        (PREDICTED.drop(columns="case"), KNOWN, {}, "table of predictions has no column 'case'"),
        (PREDICTED, KNOWN[["case"]], {}, "table of outcomes has no column 'label'"),
        (PREDICTED.assign(case=2.0**60), KNOWN, {}, "were rounded"),
        (PREDICTED.assign(case="1.23457E+17"), KNOWN, {}, "were rounded"),
    ],
)
def test_a_join_that_cannot_work_says_why(data, outcomes, job, expected):
    with pytest.raises(MonitorError, match=expected):
        run_with_outcomes(data, outcomes, **job)


def test_more_outcomes_than_are_held_in_memory_are_rejected(monkeypatch):
    monkeypatch.setattr(outcomes_module, "MAX_OUTCOMES", 149)
    with pytest.raises(MonitorError, match="more than 149 rows"):
        run_with_outcomes(PREDICTED, KNOWN)


@pytest.mark.parametrize("is_file", [False, True])
def test_missing_outcome_value_labels_predictions_that_have_no_event(tmp_path, is_file):
    events = ROWS.loc[ROWS.label, ["case", "label"]]
    events.to_csv(tmp_path / "events.csv", index=False)
    result = run_with_outcomes(PREDICTED, tmp_path / "events.csv" if is_file else events, MISSING_OUTCOME_VALUE=0)
    assert_results_close(result, run_premerged(outcomes=ROWS[["case", "label"]]))


def test_missing_outcome_value_leaves_a_missing_key_or_a_pending_outcome_unlabelled():
    outcomes = pd.DataFrame({"case": [5, 6], "label": [True, None]})
    rows = PREDICTED.assign(case=[None, *PREDICTED.case[1:]])
    assert run_with_outcomes(rows, outcomes, MISSING_OUTCOME_VALUE=False)["rows_unlabelled"] == 2


@pytest.mark.parametrize("dtype", ["float64", "Float64"])
def test_missing_outcome_value_in_a_regression(dtype):
    claims = pd.DataFrame({"case": [3, 4, 5], "label": pd.Series([100.5, 50, None], dtype=dtype)})
    result = run_with_outcomes(PREDICTED.assign(score=1), claims, TASK="regression", MISSING_OUTCOME_VALUE=0)
    assert result["MAE_overall"] == pytest.approx((99.5 + 49 + 197) / 199)


def test_missing_outcome_value_is_rejected_if_no_key_matches_or_there_is_no_join():
    with pytest.raises(MonitorError, match="no key in 'case'"):
        run_with_outcomes(PREDICTED, KNOWN.assign(case=KNOWN.case.map("0{}".format)), MISSING_OUTCOME_VALUE=0)
    with pytest.raises(MonitorError, match="MISSING_OUTCOME_VALUE is set, but there is no table"):
        run_with_outcomes(ROWS, None, JOIN_COLUMN_NAME=None, MISSING_OUTCOME_VALUE=0)
