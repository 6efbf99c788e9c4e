"""The recommended action, the remedies, the causes and the summary of a degraded model."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from helpers import assert_results_close, run_command_line, run_monitor
from pytest import approx

ONSET = "2022-05-02"
COMMON = {"BINS_TO_CALC": ["W"], "NUMERIC_AGGS_TO_CALC": {}, "REFERENCE_END": "2022-01-02"}
BINARY = {**COMMON, "PROBABILITY_COLUMN_NAME": "probability", "METRICS_TO_CALC": ["SEN", "SP", "AUC", "BRIER"]}
REGRESSION = {**COMMON, "TASK": "regression"}


def compute_sigmoid(logit):
    return 1 / (1 + np.exp(-logit))


def generate_base(seed, row_count=20_000):
    rng = np.random.default_rng(seed)
    dates = pd.Timestamp("2021-01-04") + pd.to_timedelta(rng.integers(0, 700, row_count), unit="D")
    rows = pd.DataFrame({"Date": dates, "x": rng.normal(size=row_count), "site": rng.choice(list("ABC"), row_count)})
    return rows, np.asarray(dates >= ONSET), rng


def generate_binary(*causes, seed=0, site=None, initial_offset=0.0):
    """A classifier that flags a calibrated risk from 0.35. The causes start at ONSET, at one site or at all."""
    rows, is_after, rng = generate_base(seed)
    is_after = is_after & ((rows.site == site) if site else True)
    active = {cause: is_after & (cause in causes) for cause in ("harder", "odds", "offset", "concept", "cutoff")}
    x = rows.x * np.where(active["harder"], 0.45, 1)
    true_logit = 2 * np.where(active["concept"], 0.5 * x + 0.87 * rng.normal(size=len(x)), x) - 1 + active["odds"]
    logit = 2 * x - 1 + 1.2 * active["offset"]
    return rows.assign(
        label=rng.random(len(x)) < compute_sigmoid(true_logit),
        score=compute_sigmoid(logit) >= np.where(active["cutoff"], 0.65, 0.35),
        probability=compute_sigmoid(logit + initial_offset),
    )


def generate_regression(cause, seed=0):
    rows, is_after, rng = generate_base(seed, 8000)
    prediction = rng.gamma(6, 10, len(rows)) * np.where(is_after & (cause == "growth"), 1.7, 1)
    error = 0.1 * prediction * rng.normal(size=len(rows)) * np.where(is_after & (cause == "noise"), 2, 1)
    factor = np.where(is_after, {"inflated": 1.25, "constant": 0}.get(cause, 1), 1)
    return rows.assign(label=prediction + error, score=prediction * factor)


def get_remedy(result, action, series):
    (remedy,) = [row for row in result["remedies"] if (row["action"], row["series"]) == (action, series)]
    return remedy


def assert_account(result, action, *phrases):
    summary = result["summary"]
    assert (result["status"], result["recommended_action"]) == ("degraded", action), summary
    assert len(summary.split()) <= 90 and not re.search(r"[A-Z]{3,}_[A-Z]{2,}", summary)
    assert [phrase for phrase in phrases if phrase not in summary] == [], summary


def test_healthy_model_has_no_action():
    result = run_monitor(generate_binary(), **BINARY)
    assert (result["recommended_action"], result["remedies"], result["causes"]) == (None, [], [])


@pytest.mark.parametrize(
    ("cause", "action", "phrase"),
    [
        ("harder", "review_population", "harder to predict"),
        ("odds", "recalibrate", "understate"),
        ("offset", "recalibrate", "overstate"),
        ("concept", "retrain", "apart less well"),
        ("cutoff", "review_threshold", "cut-off has moved"),
    ],
)
def test_action_matches_cause_despite_initial_miscalibration(cause, action, phrase):
    assert_account(run_monitor(generate_binary(cause, initial_offset=1.5), **BINARY), action, phrase)


@pytest.mark.parametrize(("metrics", "action"), [(["CAL_SLOPE"], "recalibrate"), (["CAL_SLOPE", "AUC"], "retrain")])
def test_calibration_metric_decides_only_when_alone(metrics, action):
    assert_account(run_monitor(generate_binary("concept"), **{**BINARY, "METRICS_TO_CALC": metrics}), action)


def test_output_offset_is_not_taken_for_a_riskier_population():
    result = run_monitor(generate_binary("offset"), **{**BINARY, "METRICS_TO_CALC": ["SP"]})
    assert_account(result, "recalibrate", "The main cause")


def test_inverted_probabilities_are_named():
    rows = generate_binary()
    is_after = rows.Date >= ONSET
    rows = rows.assign(probability=(is_after - rows.probability).abs(), score=rows.score ^ is_after)
    assert_account(run_monitor(rows, **BINARY), "recalibrate", "a slope of -")


@pytest.mark.parametrize(("cause", "action"), [("offset", "recalibrate"), ("cutoff", "review_threshold")])
def test_rows_near_the_cutoff_are_no_subgroup_of_a_global_change(cause, action):
    result = run_monitor(generate_binary(cause), SEARCH_COLUMNS="*", **BINARY)
    assert_account(result, action)
    assert result["subgroups"] == []


def test_cutoff_that_moved_in_most_rows_is_a_subgroup():
    rows = generate_binary("cutoff")
    rows["score"] = rows.score.where(rows.site != "C", rows.probability >= 0.35)
    result = run_monitor(rows.assign(is_moved=rows.site != "C"), SEARCH_COLUMNS=["is_moved"], **BINARY)
    assert [row["rule"] for row in result["subgroups"]] == ["is_moved == True"]


def test_constant_outcomes_get_no_recalibration():
    rows = generate_regression("none")
    result = run_monitor(rows.assign(label=rows.label.where(rows.Date < ONSET, 0)), **REGRESSION)
    assert_account(result, "investigate")
    assert result["remedies"] == []


def test_two_causes_of_similar_size_are_both_named():
    result = run_monitor(generate_binary("cutoff", "concept"), **{**BINARY, "METRICS_TO_CALC": ["SEN"]})
    assert_account(result, "review_threshold", "from 0.35 to 0.65", "apart less well")


def test_recalibration_holds_on_new_rows():
    result = run_monitor(generate_binary("offset"), **BINARY)
    remedy, new_rows = get_remedy(result, "recalibrate", "BRIER"), generate_binary("offset", seed=1)
    assert (remedy["intercept"], remedy["slope"], remedy["threshold"]) == (approx(-1.2, abs=0.15), approx(1, 0.1), None)
    new_rows = new_rows[new_rows.Date >= ONSET]
    logit = np.log(new_rows.probability / (1 - new_rows.probability))
    probability = compute_sigmoid(remedy["intercept"] + remedy["slope"] * logit)
    assert remedy["expected"] == approx(((probability - new_rows.label) ** 2).mean(), rel=0.08)
    specificity = (probability < 0.35)[~new_rows.label].mean()
    assert get_remedy(result, "recalibrate", "SP")["expected"] == approx(specificity, abs=0.02)


def test_expected_value_is_estimated_on_other_weeks_than_the_fit():
    rows, is_after, rng = generate_base(0, 8000)
    bias = is_after * np.where((rows.Date - pd.Timestamp(ONSET)).dt.days // 7 % 2, 6, 10)
    result = run_monitor(rows.assign(score=rows.x, label=rows.x + bias + rng.normal(size=len(rows))), **REGRESSION)
    # A bias of 6 is corrected by 10, and one of 10 by 6. A fit on all rows would be wrong by only 2.
    assert get_remedy(result, "recalibrate", "RMSE")["expected"] == approx(np.hypot(4, 1), rel=0.05)


def test_threshold_restores_reference_sensitivity():
    rows = generate_binary("odds")
    remedy = get_remedy(run_monitor(rows, **BINARY), "review_threshold", "SEN")
    positives = rows[rows.label]
    expected = positives.score[positives.Date <= "2022-01-02"].mean()
    assert (positives.probability[positives.Date >= ONSET] >= remedy["threshold"]).mean() == approx(expected, abs=0.01)
    assert (remedy["reference"], remedy["intercept"]) == (approx(expected), None)


def test_remedies_of_a_descending_score_are_on_its_scale():
    rows = generate_binary("offset")
    rows["score"] = 500 - 50 * np.log(rows.probability / (1 - rows.probability))
    result = run_monitor(rows, THRESHOLD=530, SCORE_DIRECTION="lower", **COMMON)
    assert_account(result, "recalibrate")
    remedy = get_remedy(result, "recalibrate", "SP")
    assert remedy["intercept"] + remedy["slope"] * 470 == approx(530, abs=8)
    assert get_remedy(result, "review_threshold", "SP")["threshold"] == approx(470, abs=8)


def test_weights_decide_the_remedy():
    rows = pd.concat([generate_binary("offset").assign(weight=1.0), generate_binary(seed=1).assign(weight=1e-4)])
    result = run_monitor(rows, WEIGHT_COLUMN_NAME="weight", **BINARY)
    assert get_remedy(result, "recalibrate", "BRIER")["intercept"] == approx(-1.2, abs=0.15)


def test_segment_is_diagnosed_on_its_rows():
    result = run_monitor(generate_binary("cutoff", site="A"), SEGMENT_COLUMNS=["site"], **BINARY)
    assert_account(result, "review_threshold", "site=A", "to 0.65")
    assert {remedy["segment"] for remedy in result["remedies"]} == {"site=A"}


def test_subgroup_is_named_with_its_figures_and_needs_retraining():
    result = run_monitor(generate_binary("offset", site="A"), SEARCH_COLUMNS=["site", "x"], **BINARY)
    (subgroup,) = result["subgroups"]
    assert "site == 'A'" in subgroup["rule"] and subgroup["series"] == "BRIER"
    figures = f"whose Brier score went from {subgroup['reference']:.3g} to {subgroup['value']:.3g}"
    assert_account(result, "retrain", f"where {subgroup['rule']}, {figures}")


def test_estimates_belong_to_the_incident_of_their_metrics():
    parameters = {**BINARY, "METRICS_TO_CALC": ["ACC", "AUC", "PPV"], "ESTIMATE_WITHOUT_LABELS": True}
    alerts = run_monitor(generate_binary("harder"), **parameters)["alerts"]
    assert "AUC_estimated" in [alert["series"] for alert in alerts]
    assert [alert["series"] for alert in alerts if alert["explained_by"] is None] == ["ACC"]


def test_limit_that_recalibration_would_meet_asks_for_it():
    parameters = {**BINARY, "BINS_TO_CALC": ["QS"], "REFERENCE_END": "2021-12-31", "LIMITS": {"BRIER": {"max": 0.17}}}
    result = run_monitor(generate_binary(initial_offset=1.5), **parameters)
    assert_account(result, "recalibrate", "not clearly worse")
    assert get_remedy(result, "recalibrate", "BRIER")["intercept"] == approx(-1.5, abs=0.1)


def test_classes_that_depart_from_the_probability_are_no_moved_cutoff():
    rows = generate_binary()
    rows["score"] &= (rows.Date < ONSET) | (np.arange(len(rows)) % 3 > 0)
    result = run_monitor(rows, **BINARY)
    assert_account(result, "investigate", "no longer follow")
    assert [remedy["action"] for remedy in result["remedies"]] == ["review_threshold"]


@pytest.mark.parametrize(
    ("column", "value", "phrase"),
    [("x", np.nan, "x went missing"), ("x", 0.0, "x became stuck"), ("probability", 0.0, "output became stuck")],
)
def test_data_fault_at_the_onset_comes_first(column, value, phrase):
    rows = generate_binary("concept")
    rows.loc[rows.Date >= ONSET, column] = value
    assert_account(run_monitor(rows, DRIFT_COLUMNS=["x"], **BINARY), "fix_data", phrase)


def test_input_that_went_missing_long_after_the_onset_is_not_the_cause():
    rows = generate_binary("concept")
    assert_account(
        run_monitor(rows.assign(x=rows.x.where(rows.Date < "2022-10-01")), DRIFT_COLUMNS=["x"], **BINARY), "retrain"
    )


def test_data_alert_alone_asks_to_fix_the_data():
    rows = generate_binary()
    result = run_monitor(rows.assign(x=rows.x.where(rows.Date < ONSET)), DRIFT_COLUMNS=["x"], **BINARY)
    assert result["status"] != "degraded" and result["recommended_action"] == "fix_data"


def test_constant_predictions_report_no_gain():
    rows = generate_binary()
    result = run_monitor(rows.assign(score=rows.score & (rows.Date < ONSET)), **COMMON)
    assert_account(result, "fix_data", "stuck at one value")
    assert "specificity" not in result["summary"].lower()


def test_classes_alone_get_a_hint_in_the_notes():
    result = run_monitor(generate_binary("concept"), **COMMON)
    assert_account(result, "investigate", "do not show why")
    assert any("PROBABILITY_COLUMN_NAME" in row["note"] for row in result["notes"])


def test_rarer_outcomes_explain_a_fall_in_precision():
    rows = generate_binary()
    rows = rows[~rows.label | (rows.Date < ONSET) | (np.arange(len(rows)) % 3 == 0)]
    assert_account(run_monitor(rows, METRICS_TO_CALC=["PPV"], **COMMON), "investigate", "outcomes that are true fell")


@pytest.mark.parametrize(
    ("cause", "action"),
    [("inflated", "recalibrate"), ("noise", "retrain"), ("growth", "review_population"), ("constant", "fix_data")],
)
def test_regression_action_matches_cause(cause, action):
    assert_account(run_monitor(generate_regression(cause), **REGRESSION), action)


def test_errors_that_grow_with_one_shifted_input_are_harder_rows():
    rows, is_after, rng = generate_base(0, 8000)
    shifted_input = rng.normal(size=len(rows)) + 2.5 * is_after
    prediction, error = rows.x + 0.5 * shifted_input, (1 + 0.25 * shifted_input) * rng.normal(size=len(rows))
    assert_account(
        run_monitor(rows.assign(score=prediction, label=prediction + error), **REGRESSION), "review_population"
    )


def test_regression_remedy_holds_on_new_rows():
    result, new_rows = (
        run_monitor(generate_regression("inflated"), **REGRESSION),
        generate_regression("inflated", seed=1),
    )
    remedy, new_rows = get_remedy(result, "recalibrate", "RMSE"), new_rows[new_rows.Date >= ONSET]
    errors = remedy["intercept"] + remedy["slope"] * new_rows.score - new_rows.label
    assert (remedy["slope"], remedy["expected"]) == approx((0.8, np.sqrt((errors**2).mean())), rel=0.05)
    assert get_remedy(result, "recalibrate", "MAE")["expected"] == approx(errors.abs().mean(), rel=0.1)


@pytest.mark.parametrize("task", ["multiclass", "distribution"])
@pytest.mark.parametrize(("offset", "noise", "action"), [(1.2, 0, "recalibrate"), (0, 1.5, "retrain")])
def test_action_for_several_outputs(task, offset, noise, action):
    rows, is_after, rng = generate_base(0, 8000)
    output = 1.5 * rows.x + is_after * (offset + noise * rng.normal(size=len(rows)))
    actual, predicted = (np.exp(np.outer(logit, [-1, 0, 1])) for logit in (1.5 * rows.x, output))
    classes, columns = ["a", "b", "c"], ["p_a", "p_b", "p_c"]
    rows[columns] = predicted / predicted.sum(axis=1, keepdims=True)
    if task == "multiclass":
        rows["label"] = np.take(classes, (np.log(actual) + rng.gumbel(size=actual.shape)).argmax(axis=1))
        rows["score"] = np.take(classes, predicted.argmax(axis=1))
        parameters = {"PROBABILITY_COLUMN_NAME": dict(zip(classes, columns))}
    else:
        draws = rng.gamma(20 * actual / actual.sum(axis=1, keepdims=True))
        rows[classes] = draws / draws.sum(axis=1, keepdims=True)
        parameters = {"LABEL_COLUMN_NAME": classes, "SCORE_COLUMN_NAME": columns}
    assert_account(run_monitor(rows, TASK=task, **parameters, **COMMON), action)


def test_breached_limit_is_diagnosed_only_if_the_metric_changed():
    parameters = {**BINARY, "ALERT_METHOD": "none", "BINS_TO_CALC": ["QS"], "REFERENCE_END": "2021-12-31"}
    assert_account(
        run_monitor(generate_binary("offset"), LIMITS={"SP": {"min": 0.68}}, **parameters), "recalibrate", "limit"
    )
    assert_account(
        run_monitor(generate_binary(), LIMITS={"SP": {"min": 0.99}}, **parameters), "investigate", "not clearly"
    )


def test_ratio_limit_leads_with_the_large_segment():
    rows = generate_binary()
    rows.loc[rows.index[rows.Date >= "2022-10-01"][:28], ["site", "score"]] = "tiny", False
    rows.loc[rows.site == "C", "site"] = "A"
    rows["score"] &= (rows.site != "B") | (np.arange(len(rows)) % 2 > 0)
    parameters = {"METRICS_TO_CALC": ["FLAG_RATE"], "LIMITS": {"FLAG_RATE_ratio": {"min": 0.8}}, "MIN_SEGMENT_ROWS": 20}
    summary = run_monitor(rows, SEGMENT_COLUMNS=["site"], **parameters, **COMMON)["summary"]
    assert summary.index("site=B") < summary.index("site=tiny")


def test_long_segment_names_do_not_lengthen_the_summary():
    rows = generate_binary("offset", site="A")
    result = run_monitor(rows.assign(site=rows.site + " very long name" * 20), SEGMENT_COLUMNS=["site"], **BINARY)
    assert_account(result, "recalibrate", "Recalibrate")


@pytest.mark.parametrize(
    ("metrics", "action"), [(["SP", "AUC"], "recalibrate"), (["SP"], "investigate")], ids=["with scores", "without"]
)
def test_saved_reference_gives_the_same_diagnosis_if_it_holds_scores(tmp_path, metrics, action):
    rows = generate_binary("offset")
    before, after = rows[rows.Date < ONSET], rows[rows.Date >= ONSET]
    parameters = {key: value for key, value in BINARY.items() if key != "REFERENCE_END"}
    parameters["METRICS_TO_CALC"] = metrics
    before.to_csv(tmp_path / "before.csv", index=False)
    after.to_csv(tmp_path / "after.csv", index=False)
    (tmp_path / "job.json").write_text(json.dumps(parameters))
    arguments = ("--parameters", "job.json", "--reference", "before.csv", "--save-reference", "saved.json")
    assert run_command_line(tmp_path, "after.csv", *arguments, "--output", "-").returncode == 0
    result = run_monitor(str(tmp_path / "after.csv"), REFERENCE_FILE=str(tmp_path / "saved.json"), **parameters)
    assert_account(result, action)
    if action == "recalibrate":
        assert_results_close(result["remedies"], run_monitor(after, before, **parameters)["remedies"], tolerance=1e-6)


def test_causes_of_each_column_add_up_to_the_change():
    rows = generate_binary("concept", "odds", site="A")
    result = run_monitor(rows, SEGMENT_COLUMNS=["site"], ESTIMATE_WITHOUT_LABELS=True, **BINARY)
    (alert,) = [alert for alert in result["alerts"] if (alert["series"], alert["segment"]) == ("SEN", "all")]
    causes = pd.DataFrame(result["causes"]).query("series == 'SEN'")
    totals = (causes.mix_effect + causes.within_effect).groupby(causes.column).sum().to_dict()
    assert totals == approx(dict.fromkeys(["site", "probability"], alert["value"] - alert["reference"]))
    assert causes.segment.iloc[0] == "A" and causes.mix_effect.abs().max() < 0.015


def test_fall_from_a_better_level_is_diagnosed_against_that_level():
    rows = generate_binary("cutoff")
    earlier = generate_binary(seed=1)
    earlier = earlier.assign(Date=earlier.Date - pd.Timedelta(weeks=100), score=earlier.probability >= 0.65)
    rows = pd.concat([earlier, rows], ignore_index=True)
    result = run_monitor(
        rows,
        SEGMENT_COLUMNS=["site"],
        PROBABILITY_COLUMN_NAME="probability",
        NUMERIC_AGGS_TO_CALC={},
        METRICS_TO_CALC=["SEN"],
    )
    assert_account(result, "review_threshold", "from 0.35 to 0.65")
    (alert,) = [alert for alert in result["alerts"] if alert["until"] is None and alert["segment"] == "all"]
    total = sum(cause["mix_effect"] + cause["within_effect"] for cause in result["causes"])
    assert total == approx(alert["value"] - alert["reference"])


def test_growing_hard_segment_is_a_mix_effect_and_small_segments_are_pooled():
    rows, is_after, rng = generate_base(0)
    is_hard = rng.random(len(rows)) < np.where(is_after, 0.6, 0.2)
    rows = rows.assign(site=np.where(is_hard, "hard", "easy"), label=rng.random(len(rows)) < 0.4)
    rows["score"] = rows.label & (rng.random(len(rows)) < np.where(is_hard, 0.4, 0.9))
    rows.loc[:39, "site"] = "tiny"
    result = run_monitor(rows, SEGMENT_COLUMNS=["site"], METRICS_TO_CALC=["SEN"], MIN_SEGMENT_ROWS=30, **COMMON)
    assert sum(cause["mix_effect"] for cause in result["causes"]) == approx(-0.4 * 0.5, abs=0.03)
    assert "tiny" not in json.dumps(result["causes"]) and "different mix of site" in result["summary"]
