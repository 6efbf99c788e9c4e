"""The parameters and warnings that are suggested when a table lacks the main columns."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import PROJECT_DIRECTORY, get_error_message, make_predictions, run_monitor

from binned_metrics import MonitorError, calculate_binned_metrics

ROWS = make_predictions(1000, day_count=100).sort_values("Date", ignore_index=True)
WHEN, TRUTH, PROBABILITY, FLAG = ROWS.Date, ROWS.label * 1, ROWS.probability, (ROWS.score == "YES") * 1
RANDOM = np.random.default_rng(1)
NOISE, COIN = RANDOM.normal(size=len(ROWS)), RANDOM.integers(0, 2, len(ROWS))
INPUT = (PROBABILITY + NOISE / 4 > 0.4) * 1  # which goes with the probability, as a model's inputs do
AMOUNT = (PROBABILITY * 900).round()
ESTIMATE = AMOUNT + 20 * NOISE
MOOD = ROWS.site.map({"North": "positive", "South": "neutral", "East": "negative"})
MODEL = {"outcome": TRUTH, "prob": PROBABILITY}
SAMPLE_JOB = json.loads((PROJECT_DIRECTORY / "job_parameters.json").read_text())


def get_suggestion(data, **given):
    return json.loads(get_error_message(data, **given).split("may fit: ")[1])


def run_suggestion(data, **given):
    return run_monitor(data, **{**given, **get_suggestion(data, **given), "ALERT_METHOD": "none"})


def map_flags(flags, true, false):
    return np.where(flags, true, false)


TIMES = {
    "a constant is no time of a row": {"run_date": "2024-07-01", "applied": WHEN},
    "nor is a date that few rows have": {"event_date": WHEN.where(TRUTH == 1), "applied": WHEN},
    "nor a later date": {"maturity_date": WHEN + pd.Timedelta(days=900), "applied": WHEN},
    "nor an identifier": {"event_id": 1_700_000_000 + ROWS.index, "applied": WHEN.dt.strftime("%Y%m%d")},
    "scoring outranks other dates": {"order_date": WHEN - pd.Timedelta(days=9), "scored": WHEN},
}


@pytest.mark.parametrize("case", TIMES)
def test_time_of_the_prediction_is_suggested(case):
    assert get_suggestion(pd.DataFrame({**TIMES[case], **MODEL}))["TIMESTAMP_COLUMN"] == list(TIMES[case])[-1]


MODELS = {
    "longer forms of a word": ({"readmitted": TRUTH, "lace": (PROBABILITY * 19).round()}, "readmitted", "lace"),
    "a name that the score does not predict": (
        {"status": COIN, "sepsis": TRUTH, "prob": PROBABILITY},
        "sepsis",
        "prob",
    ),
    "a constant": ({"result": "OK", "sepsis": TRUTH, "prob": PROBABILITY}, "sepsis", "prob"),
    "an earlier outcome": ({"repaid": TRUTH, "prior_default": INPUT, "prob": PROBABILITY}, "repaid", "prob"),
    "a shared word": ({"died": COIN, "los": AMOUNT, "predicted_los": ESTIMATE + 60 * NOISE}, "los", "predicted_los"),
    "a bound": ({"y": AMOUNT, "yhat": ESTIMATE + 9, "yhat_lower": ESTIMATE}, "y", "yhat"),
    "the model's decision": ({**MODEL, "pred": FLAG}, "outcome", "pred"),
    "a cut that moved": ({**MODEL, "pred": (np.where(COIN, 0.3, 0.7) < PROBABILITY) * 1}, "outcome", "pred"),
    "a prediction called label": ({"label": MOOD.shift(1), "human": MOOD.shift(1).bfill()}, "human", "label"),
    "a confidence": (
        {
            "bought": TRUTH,
            "prediction_label": (PROBABILITY > 0.7) * 1,
            "prediction_score": 0.5 + abs(0.6 * PROBABILITY - 0.5),
        },
        "bought",
        "prediction_label",
    ),
}


@pytest.mark.parametrize("case", MODELS)
def test_outcome_and_its_prediction_are_suggested(case):
    columns, label, score = MODELS[case]
    suggested = get_suggestion(pd.DataFrame({"ts": WHEN, **columns}))
    named = suggested.get("SCORE_COLUMN_NAME") or suggested["PROBABILITY_COLUMN_NAME"]
    assert (suggested["LABEL_COLUMN_NAME"], named) == (label, score)


@pytest.mark.parametrize("accuracy, task", [(0.8, "multiclass"), (0.2, "regression")])
def test_many_integers_are_codes_only_if_accuracy_is_high(accuracy, task):
    codes = ROWS.index % 15
    rows = pd.DataFrame({"ts": WHEN, "actual": codes, "pred": codes + (ROWS.index >= accuracy * len(ROWS))})
    assert get_suggestion(rows)["TASK"] == task


def test_file_sorted_by_outcome_is_sampled_beyond_its_first_rows(tmp_path):
    rows = pd.DataFrame({"ts": WHEN, "status": map_flags(TRUTH, "Lapsed", "In force"), "prob": PROBABILITY})
    pd.concat([rows] * 4).sort_values("status").to_csv(tmp_path / "rows.csv", index=False)
    assert get_suggestion(tmp_path / "rows.csv")["LABEL_TRUE_VALUE"] == "Lapsed"


def test_suggestion_is_made_beside_a_table_of_outcomes():
    given = {"JOIN_COLUMN_NAME": "key"}
    rows, outcomes = pd.DataFrame({"ts": WHEN, "prob": PROBABILITY}), ROWS[["label"]]
    with pytest.raises(MonitorError, match='"PROBABILITY_COLUMN_NAME": "prob"'):
        calculate_binned_metrics(rows.assign(key=ROWS.index), given, outcomes=outcomes.assign(key=ROWS.index))


@pytest.mark.parametrize(
    "columns, key",
    [
        ({"outcome": map_flags(TRUTH, "bad", "good"), "pred": map_flags(FLAG, "bad", "good")}, "SEN_overall"),
        ({"outcome": TRUTH, "points": AMOUNT}, "AUC_overall"),
        ({"outcome": TRUTH, "score": PROBABILITY / 3}, "AUC_overall"),
        ({"actual": AMOUNT, "forecast": ESTIMATE}, "MAE_overall"),
    ],
)
def test_parameters_for_another_table_are_replaced(columns, key):
    rows = pd.DataFrame({"ts": WHEN, **columns})
    assert run_suggestion(rows, **SAMPLE_JOB)[key] == run_suggestion(rows)[key]
    assert "replaced or left empty" in get_error_message(rows, **SAMPLE_JOB)


def test_parameters_that_fit_stay():
    rows = pd.DataFrame({"ts": WHEN, "outcome": map_flags(TRUTH, "bad", "good"), "points": AMOUNT, "site": ROWS.site})
    given = {"LABEL_TRUE_VALUE": "good", "METRICS_TO_CALC": "KS", "SEGMENT_COLUMNS": "site"}
    assert not given.keys() & get_suggestion(rows, **given).keys()


@pytest.mark.parametrize(
    "columns, expected_text, is_suggested",
    [
        ({"year": WHEN.dt.year, "month": WHEN.dt.month, **MODEL}, "Join 'year' and 'month'", False),
        (MODEL, "No column seems to hold times", False),
        ({"ts": WHEN, "age": ROWS.patient_age, "income": AMOUNT}, "Name them in LABEL_COLUMN_NAME", True),
        ({"ts": WHEN, "smoker": COIN, "has_loan": INPUT, "prob": PROBABILITY}, '{"prob": "mean"}', True),
        ({"ts": WHEN, "paid": WHEN, **MODEL}, "It could also be 'paid'", True),
        ({"ts": WHEN, "died": INPUT, **MODEL}, "is the outcome. It could also be", True),
        ({"ts": WHEN, "qc_result": TRUTH, "camera_result": FLAG}, "is the outcome. It could also be", True),
        ({"ts": WHEN, "fraud": map_flags(TRUTH, "Y", ""), "prob": PROBABILITY}, "Fill in any that mean no", True),
        (
            {
                "ts": WHEN,
                "outcome": map_flags(ROWS.index > 800, "open", map_flags(TRUTH, "won", "lost")),
                "prob": PROBABILITY,
            },
            "does not hold two values. List each",
            True,
        ),
    ],
)
def test_undecided_choice_is_reported(columns, expected_text, is_suggested):
    message = get_error_message(pd.DataFrame(columns))
    assert expected_text in message and ("may fit" in message) == is_suggested


@pytest.mark.parametrize("given", [{}, {"BINS_TO_CALC": "MS"}])
def test_default_columns_may_hold_something_else(given):
    rows = ROWS[["Date", "label"]].assign(score=PROBABILITY)
    assert get_suggestion(rows, **given) == {"PROBABILITY_COLUMN_NAME": "score", "THRESHOLD": 0.5}


def test_rejection_that_is_not_about_the_model_gets_no_suggestion():
    assert "may fit" not in get_error_message(ROWS.assign(Date=WHEN.where(COIN == 1), prob=PROBABILITY))


@pytest.mark.parametrize("columns, given", [(MODEL, {}), ({}, {}), (MODEL, {"TIMESTAMP_COLUMN": "scored_at"})])
def test_time_is_not_taken_for_a_misspelt_score(columns, given):
    assert "Did you mean 'scored_at'" not in get_error_message(pd.DataFrame({"scored_at": WHEN, **columns}), **given)


def test_classes_that_start_like_json_stay_text():
    rows = pd.DataFrame({"ts": WHEN, "outcome": map_flags(TRUTH, "[spam]", "[ham]"), "prob": PROBABILITY})
    assert run_suggestion(rows)["SEN_overall"] == pytest.approx((PROBABILITY[TRUTH == 1] >= 0.5).mean())


@pytest.mark.parametrize("times", [WHEN, WHEN.dt.strftime("%b-%y")])
def test_file_without_a_header_is_told_so_without_its_first_row(tmp_path, times):
    pd.DataFrame({"name": "Ada", "ts": times, **MODEL}).to_csv(tmp_path / "rows.csv", index=False, header=False)
    message = get_error_message(tmp_path / "rows.csv")
    assert "no header" in message and "Ada" not in message


@pytest.mark.parametrize(
    "columns, key, expected",
    [
        (
            {
                "dob": "1970-02-03",
                "scored_at": WHEN.dt.strftime("%Y-%m-%d"),
                "smoker": FLAG,
                "p_default": PROBABILITY,
                "defaulted": TRUTH,
            },
            "SEN_overall",
            (PROBABILITY[TRUTH == 1] >= 0.5).mean(),
        ),
        (
            {
                "ts": WHEN,
                "actual": np.where(TRUTH, "fraud", "legit"),
                "predicted": np.where(FLAG, "fraud", "legit"),
            },
            "SEN_overall",
            FLAG[TRUTH == 1].mean(),
        ),
        (
            {"day": WHEN.dt.strftime("%d %b %Y"), "sales": PROBABILITY * 900, "forecast": PROBABILITY * 900 + 4},
            "MAE_overall",
            4,
        ),
        ({"Date": WHEN, "price": PROBABILITY * 900, "predicted_price": PROBABILITY * 900 - 2}, "MAE_overall", 2),
        ({"created": WHEN.dt.strftime("%Y-%m-%d"), "y_true": ROWS.site, "y_pred": ROWS.site}, "ACC_overall", 1),
        (
            {
                "app_date": WHEN.dt.strftime("%Y%m%d").astype(int),
                "bad": TRUTH,
                "points": 500 + 90 * TRUTH + ROWS.index % 80,
            },
            "AUC_overall",
            1,
        ),
        (
            {"ts": WHEN, "target": TRUTH, "prob_yes": PROBABILITY, "prob_no": 1 - PROBABILITY},
            "SEN_overall",
            (PROBABILITY[TRUTH == 1] >= 0.5).mean(),
        ),
        ({"ts": WHEN, "bad": TRUTH, "bureau_score": 700 - 75 * TRUTH + ROWS.index % 2 * 75}, "AUC_overall", 0.875),
        (
            {
                "ts": WHEN,
                "status": np.where(TRUTH, "Charged Off", "Paid"),
                "pd": PROBABILITY,
                "term": 36 + ROWS.index % 2,
            },
            "SEN_overall",
            (PROBABILITY[TRUTH == 1] >= 0.5).mean(),
        ),
        (
            {"ts": WHEN, "died": TRUTH, "risk": np.where(FLAG, np.where(COIN, "High", "Medium"), "Low")},
            "SEN_overall",
            FLAG[TRUTH == 1].mean(),
        ),
        (
            {"ts": WHEN, "rooms": ROWS.index % 7, "price": PROBABILITY * 900, "avm": PROBABILITY * 900 + 4},
            "MAE_overall",
            4,
        ),
        (
            {"ts": WHEN, "sepsis": TRUTH, "risk": PROBABILITY, "paged": PROBABILITY > 0.3},
            "SEN_overall",
            (PROBABILITY[TRUTH == 1] >= 0.5).mean(),
        ),
        ({"ts": WHEN, "fraud": TRUTH, "risk": 0.1 + 0.2 * TRUTH + PROBABILITY / 10}, "AUC_overall", 1),
        ({"timestamp": WHEN, "rides": ROWS.patient_age, "label": TRUTH}, "rides_mean_overall", ROWS.patient_age.mean()),
    ],
)
def test_parameters_that_are_suggested_give_a_result_on_the_second_try(columns, key, expected):
    rows = pd.DataFrame(columns)
    assert run_suggestion(rows)[key] == pytest.approx(expected, abs=0.03 if key == "AUC_overall" else 1e-9)


def test_unrelated_error_does_not_hide_the_suggestion(tmp_path):
    rows = pd.DataFrame({"ts": WHEN, **MODEL})
    assert "may fit" in get_error_message(rows.assign(Patient_Age=1, PATIENT_AGE=2), SPECIAL_VALUES={"lab": [-1]})
    text = (
        pd.concat([rows] * 12).to_csv(index=False) + "2024-01-01,1,0.5,a,b,c\n" + rows.to_csv(index=False, header=False)
    )
    (tmp_path / "rows.csv").write_text(text)
    assert "may fit" in get_error_message(tmp_path / "rows.csv")


def test_special_values_apply_to_the_suggestion():
    rows = pd.DataFrame({"ts": WHEN, "outcome": TRUTH.mask(ROWS.index % 3 == 0, 9), "prob": PROBABILITY})
    assert get_suggestion(rows, SPECIAL_VALUES={"outcome": [9]})["THRESHOLD"] == 0.5


def test_documented_example_gets_the_documented_suggestion():
    rows = pd.DataFrame({"scored_at": ["2024-01-31"], "status": "Cancelled", "churn_prob": 0.81})
    documented = (PROJECT_DIRECTORY / "docs" / "input.md").read_text("utf-8").split("```json")[1].split("```")[0]
    assert get_suggestion(rows) == json.loads(documented)
