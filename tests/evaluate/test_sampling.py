"""The inference of LABEL_SAMPLING, and the correction for sampling by prediction."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fixtures.label_logs import LABEL_JOB, audit_labels, keep_labels, make_log
from fixtures.saved_references import join_notes, save_reference
from helpers import run_monitor
from pytest import approx

from binned_metrics import calculate_binned_metrics

ROWS = make_log(weekly_rows=400).assign(weight=lambda rows: 1 + rows.index % 3 + 2 * rows.score)
BY_OUTCOME = keep_labels(ROWS, (ROWS.label == 1) | (ROWS.draw < 0.2))
THREE_CLASSES = ROWS.assign(label=ROWS.site.where(ROWS.label == 0, np.roll(ROWS.site, 1)), score=ROWS.site)


def compute_corrected(rows, weight=1.0):
    """Return SEN, PPV and ACC of the labelled rows, scaled up to the weight of their predicted class."""
    weight = pd.Series(weight, rows.index)
    labelled_weight = weight * rows.label.notna()
    scaled = labelled_weight * weight.groupby(rows.score).transform("sum")
    scaled /= labelled_weight.groupby(rows.score).transform("sum")
    masks = [rows.label == 1, rows.score == 1, rows.label.notna()]
    return [scaled[mask & (rows.label == rows.score)].sum() / max(scaled[mask].sum(), 1e-9) for mask in masks]


def compute_sensitivity(rows):
    return rows[rows.label == 1].score.mean()


@pytest.mark.parametrize(("rate", "weight"), [(0.1, None), (0.9, None), (0.1, "weight")])
def test_audit_is_corrected_in_every_bin_segment_and_reference(rate, weight):
    rows, codes = audit_labels(ROWS, rate), ["SEN", "PPV", "ACC"]
    result = run_monitor(
        rows, SEGMENT_COLUMNS=["site"], WEIGHT_COLUMN_NAME=weight, **{**LABEL_JOB, "METRICS_TO_CALC": codes}
    )
    for actual, subset in (
        ([row["value"] for row in result["measures"]], rows),
        ([row["reference"] for row in result["measures"]], rows[rows.week < 52]),
        ([result[f"{code}_latest"] for code in codes], rows[rows.week == 103]),
        ([result["segments"][1][code] for code in codes], rows[rows.site == "B"]),
    ):
        assert actual == approx(compute_corrected(subset, subset.weight if weight else 1.0))
    assert "all of its rows: ACC and SEN." in join_notes(result) and result["status"] == "ok"


@pytest.mark.parametrize("weight", [None, "weight"])
def test_multiclass_audit_is_corrected(weight):
    rows = keep_labels(THREE_CLASSES, (ROWS.site != "A") | (ROWS.draw < 0.1))
    job = {"TASK": "multiclass", "METRICS_TO_CALC": ["ACC"], "BINS_TO_CALC": ["MS"], "WEIGHT_COLUMN_NAME": weight}
    result = calculate_binned_metrics(rows, job)
    assert result.to_modelop()["ACC_overall"] == approx(compute_corrected(rows, rows.weight if weight else 1.0)[2])
    assert (result.table[result.table.series == "ACC"].n.sum(), result.status) == (rows.label.count(), "ok")


@pytest.mark.parametrize(("row_count", "rate", "weight"), [(None, 0.1, 7.0), (1200, 0.9, 1.0)])
def test_constant_weights_change_nothing(row_count, rate, weight):
    rows = audit_labels(ROWS[:row_count], rate).assign(weight=weight)
    actual, expected = (
        pd.DataFrame(run_monitor(rows, WEIGHT_COLUMN_NAME=name, **LABEL_JOB)["measures"]) for name in ("weight", None)
    )
    columns = ["value", "low", "high", "reference"]
    assert actual[columns].to_numpy() == approx(expected[columns].to_numpy())


@pytest.mark.parametrize("is_unlabelled_weight_zero", [True, False])
def test_inverse_probability_weights_are_not_corrected_twice(is_unlabelled_weight_zero):
    rows = audit_labels(ROWS).assign(weight=np.where(ROWS.score == 1, 1, 10))
    rows.loc[rows.label.isna() & is_unlabelled_weight_zero, "weight"] = 0
    positives, result = rows[rows.label == 1], run_monitor(rows, WEIGHT_COLUMN_NAME="weight", **LABEL_JOB)
    assert result["SEN_overall"] == approx(np.average(positives.score, weights=positives.weight))


def test_weight_of_zero_for_unlabelled_rows_turns_correction_off():
    rows = audit_labels(ROWS).assign(weight=lambda rows: rows.weight * np.where(rows.score, 1, 10) * rows.label.notna())
    positives, result = rows[rows.label == 1], run_monitor(rows, WEIGHT_COLUMN_NAME="weight", **LABEL_JOB)
    assert result["SEN_overall"] == approx(np.average(positives.score, weights=positives.weight))
    assert "already allow for who gets labels" in join_notes(result)


def test_unrecognised_labels_count_as_absent():
    rows = audit_labels(ROWS, 0.5)
    result = run_monitor(
        rows.assign(label=rows.label.map({0: "no", 1: "yes"}).fillna("unreviewed")), MAX_UNUSABLE_SHARE=1, **LABEL_JOB
    )
    assert result["SEN_overall"] == approx(compute_corrected(rows)[0])
    unrecognised = BY_OUTCOME.assign(label=BY_OUTCOME.label.map({0: "no", 1: "yes"}).fillna("unreviewed"))
    assert run_monitor(unrecognised, MAX_UNUSABLE_SHARE=1, **LABEL_JOB)["status"] == "unknown"


@pytest.mark.parametrize("rate", [0.2, 0])
def test_sampling_that_outcome_explains_is_uncorrected_and_unknown(rate):
    result = run_monitor(keep_labels(ROWS, (ROWS.label == 1) | (ROWS.draw < rate)), **LABEL_JOB)
    assert result["SEN_overall"] == approx(compute_sensitivity(ROWS))
    assert result["status"] == "unknown" and "LABEL_SAMPLING" in result["summary"]


def test_multiclass_sampling_by_outcome_is_ambiguous():
    rows = keep_labels(THREE_CLASSES, (THREE_CLASSES.label != "A") | (ROWS.draw < 0.2))
    result = run_monitor(rows, TASK="multiclass")
    assert result["ACC_overall"] == approx((rows.label == rows.score).sum() / rows.label.count())
    assert result["status"] == "unknown"


def test_immaterial_ambiguity_leaves_status_ok():
    rows = keep_labels(ROWS, (ROWS.label == 1) | (ROWS.draw < 0.97))
    result = run_monitor(rows, **LABEL_JOB)
    assert (result["status"], result["SEN_overall"]) == ("ok", approx(compute_sensitivity(rows)))


@pytest.mark.parametrize("sampling", ["random", "by_prediction", "by_outcome"])
def test_given_sampling_decides_correction(sampling):
    result = run_monitor(BY_OUTCOME, LABEL_SAMPLING=sampling, **LABEL_JOB)
    expected = compute_corrected(BY_OUTCOME)[0] if sampling == "by_prediction" else compute_sensitivity(ROWS)
    assert (result["status"], result["SEN_overall"]) == ("ok", approx(expected))
    assert ("may bias F1, PPV and" in join_notes(result)) == (sampling == "by_outcome")


def test_count_is_biased_under_sampling_by_outcome():
    assert "may bias TP and" in join_notes(run_monitor(BY_OUTCOME, LABEL_SAMPLING="by_outcome", METRICS_TO_CALC=["TP"]))


def test_interval_of_sensitivity_matches_begg_and_greenes_variance():
    rows = audit_labels(ROWS)
    (tn, fp), (fn, tp) = pd.crosstab(rows.label, rows.score).to_numpy()
    flag_rate = rows.score.mean()
    logit_variance = 1 / (len(rows) * flag_rate * (1 - flag_rate)) + fp / (tp * (tp + fp)) + tn / (fn * (fn + tn))
    row = run_monitor(rows, **LABEL_JOB)["measures"][0]
    expected_width = 2 * 1.96 * np.sqrt(logit_variance) * row["value"] * (1 - row["value"])
    assert row["high"] - row["low"] == approx(expected_width, rel=0.05)


def test_interval_allows_for_false_negatives_that_audit_has_not_found():
    rows = audit_labels(make_log(0, 10, 0.05), 0.05)
    rows = keep_labels(rows, (rows.label == 0) | (rows.score == 1))
    row = run_monitor(rows, LABEL_SAMPLING="by_prediction", **LABEL_JOB)["measures"][0]
    assert row["value"] == 1 and row["low"] < 0.6


def test_ambiguity_in_small_segment_leaves_status_ok():
    rows = ROWS.assign(site=np.where(ROWS.index % 100, "Main", "Annex"))
    rows = keep_labels(rows, (rows.label == 1) | (rows.site == "Main") | (rows.draw < 0.2))
    result = run_monitor(rows, SEGMENT_COLUMNS=["site"], **LABEL_JOB)
    assert (result["status"], result["SEN_overall"]) == ("ok", approx(compute_sensitivity(ROWS)))
    assert "selective in site=Annex" in join_notes(result) and "LABEL_SAMPLING" in join_notes(result)


def test_intervals_cover_when_audit_finds_few_false_negatives():
    logs = (audit_labels(make_log(seed, 1000, 0.05)) for seed in range(2))
    table = pd.concat(calculate_binned_metrics(rows, {**LABEL_JOB, "ALERT_METHOD": "none"}).table for rows in logs)
    for code, truth in (("SEN", 0.8), ("SP", 0.9)):
        assert 0.92 <= ((table.low <= truth) & (truth <= table.high))[table.series == code].mean() <= 0.995


def test_small_audit_leaves_interval_of_specificity_narrow():
    rows, job = make_log(prevalence=0.05), {"METRICS_TO_CALC": ["SP"], "LABEL_SAMPLING": "by_prediction"}
    audited, complete = (run_monitor(each, **job)["measures"][0] for each in (audit_labels(rows, 0.05), rows))
    assert audited["high"] - audited["low"] == approx(complete["high"] - complete["low"], rel=0.1)


def test_change_is_unbiased_when_small_audit_grows():
    rows, job = make_log(weekly_rows=2000, prevalence=0.05), {**LABEL_JOB, "METRICS_TO_CALC": ["SEN"]}
    draws = np.random.default_rng(0).random((4, len(rows)))
    logs = (audit_labels(rows.assign(draw=draw), np.where(rows.week < 65, 0.05, 0.15)) for draw in draws)
    assert np.mean([run_monitor(each, **job)["measures"][0]["change"] for each in logs]) == approx(0, abs=0.04)


def test_degradation_is_detected_under_audit():
    rows = ROWS.assign(score=ROWS.score.mask((ROWS.week >= 65) & (ROWS.label == 1) & (ROWS.index % 3 == 0), 0))
    assert run_monitor(audit_labels(rows), **{**LABEL_JOB, "METRICS_TO_CALC": ["SEN"]})["status"] == "degraded"


def test_flagged_rows_alone_define_only_ppv():
    result = run_monitor(audit_labels(ROWS, 0), **LABEL_JOB)
    assert (result["status"], result["SEN_overall"], result["F1_overall"]) == ("unknown", None, None)
    assert run_monitor(audit_labels(ROWS, 0), **{**LABEL_JOB, "METRICS_TO_CALC": ["PPV"]})["status"] == "ok"


def test_notes_name_uncorrected_metrics_and_low_labelled_proportion():
    rows, job = ROWS.assign(probability=0.5 * ROWS.score + 0.2), {**LABEL_JOB, "METRICS_TO_CALC": ["SEN", "AUC"]}
    assert "may bias AUC" in join_notes(run_monitor(audit_labels(rows), PROBABILITY_COLUMN_NAME="probability", **job))
    notes = join_notes(run_monitor(keep_labels(ROWS, ROWS.draw < 0.3), **LABEL_JOB))
    assert "Only 30.0% of the rows have labels" in notes and "selective" not in notes


def test_rare_class_that_happens_to_be_labelled_is_no_selection():
    rows = ROWS.assign(score=ROWS.index < 5)
    assert "selective" not in join_notes(run_monitor(keep_labels(rows, rows.score | (rows.draw < 0.4)), **LABEL_JOB))


def test_audit_in_small_segment_is_corrected_and_its_proportions_withheld():
    rows = ROWS.assign(site=np.where(ROWS.index % 100, "Main", "Annex"))
    rows = keep_labels(rows, (rows.score == 1) | (rows.site == "Main") | (rows.draw < 0.3))
    assert "selective in site=Annex: " in join_notes(run_monitor(rows, SEGMENT_COLUMNS=["site"], **LABEL_JOB))
    notes = join_notes(run_monitor(rows, SEGMENT_COLUMNS=["site"], MIN_SEGMENT_ROWS=1000, **LABEL_JOB))
    assert "whose shares are withheld" in notes and "have one" not in notes and "Corrected" in notes


def test_file_without_predictions_of_unlabelled_rows_is_corrected(tmp_path):
    rows = audit_labels(ROWS)
    before, after, job = rows[rows.week < 52], rows[rows.week >= 52], {"METRICS_TO_CALC": ["ACC"]}
    path = Path(save_reference(tmp_path, before, job))
    document = {key: value for key, value in json.loads(path.read_text()).items() if key != "checksum"}
    document["parts"] = [part for part in document["parts"] if "without label" not in part["of"][1]]
    parameters = document["parameters"]
    parameters.update({name: value[0] for name, value in parameters.items() if name.endswith("TRUE_VALUE") and value})
    path.write_text(json.dumps({**document, "format_version": 1, "groups": [["", ""]]}))
    result = run_monitor(after, REFERENCE_FILE=str(path), **job)
    assert result["measures"][0]["reference"] == approx(compute_corrected(before)[2], abs=0.002)
