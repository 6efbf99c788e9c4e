"""Every parameter has the effect that its documentation promises."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_predictions, run_monitor

from binned_metrics import MonitorError, calculate_binned_metrics, main
from binned_monitor.config.parameters import PARAMETER_DEFAULTS

ROWS = make_predictions(12_000).assign(other=lambda rows: rows.site == "North", case=lambda rows: rows.index)
LATE = ROWS.Date >= "2023-06-01"
FALLEN = ROWS.assign(score=ROWS.score.mask(LATE & (ROWS.site == "East"), "NO"))
OLDER = ROWS.assign(patient_age=ROWS.patient_age + 25 * LATE)
CUT = {"PROBABILITY_COLUMN_NAME": "probability", "THRESHOLD": 0.5}
CASES = ROWS[ROWS.label]
SEN = (CASES.score == "YES").mean()


def measure(rows, **parameters):
    return run_monitor(rows, **{"ALERT_METHOD": "none", "BINS_TO_CALC": ["YS"], **parameters})


def get_sensitivity(rows=ROWS, **parameters):
    return measure(rows, **parameters)["SEN_overall"]


def get_interval_width(rows=ROWS, **parameters):
    record = measure(rows, **parameters)["measures"][0]
    return record["high"] - record["low"]


def get_alert_kinds(rows, **parameters):
    return {alert["kind"] for alert in run_monitor(rows, **parameters)["alerts"]}


def get_detection_date(**parameters):
    return run_monitor(FALLEN, **parameters)["alerts"][0]["detected"]


def is_rejected(rows, **parameters):
    try:
        measure(rows, **parameters)
    except MonitorError:
        return True
    return False


def is_close(actual, expected):
    return actual == pytest.approx(expected)


def check_sheet_name(directory):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(directory / "rows.xlsx") as book:
        ROWS[:30].to_excel(book, sheet_name="Spring")
        ROWS[:20].to_excel(book, sheet_name="Autumn")
    return run_monitor(directory / "rows.xlsx", SHEET_NAME="Autumn")["rows_total"] == 20


def check_reference_file(directory):
    ROWS[:300].assign(score="YES").to_csv(directory / "rows.csv", index=False)
    main(
        [
            str(directory / "rows.csv"),
            "--save-reference",
            str(directory / "kept.json"),
            "--output",
            str(directory / "out.json"),
        ]
    )
    return run_monitor(ROWS[:300], REFERENCE_FILE=directory / "kept.json")["measures"][0]["reference"] == 1


def check_season_length(_):
    days = pd.date_range("2024-01-01", periods=140)
    amount = (
        100 + 60 * (days.day_of_week < 5) - 45 * (days == "2024-05-07") + np.random.default_rng(0).normal(0, 2, 140)
    )
    job = {"METRICS_TO_CALC": [], "NUMERIC_AGGS_TO_CALC": {"amount": "mean"}, "BINS_TO_CALC": ["D"]}
    rows = pd.DataFrame({"Date": days, "amount": amount})
    kinds = [get_alert_kinds(rows, ALERT_METHOD="holt_winters", SEASON_LENGTH=length, **job) for length in (7, None)]
    return kinds == [{"shift"}, set()]


def check_join(_):
    job = {"JOIN_COLUMN_NAME": "case"}
    result = calculate_binned_metrics(ROWS.drop(columns="label"), job, outcomes=ROWS[["case", "label"]][::-1])
    return is_close(result.to_modelop()["SEN_overall"], SEN)


def check_missing_outcome_value(_):
    job = {"JOIN_COLUMN_NAME": "case", "MISSING_OUTCOME_VALUE": False}
    result = calculate_binned_metrics(ROWS.drop(columns="label"), job, outcomes=CASES[["case", "label"]])
    return is_close(result.to_modelop()["SP_overall"], (ROWS.score[~ROWS.label] == "NO").mean())


def check_label_sampling(_):
    audited = ROWS.assign(label=ROWS.label.where((ROWS.score == "YES") | (ROWS.index % 5 == 0)))
    corrected, uncorrected = (get_sensitivity(audited, LABEL_SAMPLING=name) for name in ("by_prediction", "random"))
    return abs(corrected - SEN) < 0.04 < uncorrected - SEN


NAMED = ROWS.assign(label=np.where(ROWS.label, "sick", "well"), score=np.where(ROWS.score == "YES", "hi", "lo"))
SIDES = {"LABEL_TRUE_VALUE": "sick", "SCORE_TRUE_VALUE": "hi"}
REPEATED = ROWS.loc[ROWS.index.repeat(9)]
EFFECTS = {
    "TIMESTAMP_COLUMN": lambda _: (
        measure(ROWS.assign(at="2020-02-03"), TIMESTAMP_COLUMN="at")["lastPredictionDate"] == "2020-02-03"
    ),
    "TIMESTAMP_FORMAT": lambda _: (
        measure(ROWS.assign(Date="03/04/2024"), TIMESTAMP_FORMAT="%d/%m/%Y")["lastPredictionDate"] == "2024-04-03"
    ),
    "TIMEZONE": lambda _: (
        measure(ROWS.assign(Date="2024-02-29T23:30Z"), TIMEZONE="Asia/Tokyo")["lastPredictionDate"] == "2024-03-01"
    ),
    "DECIMAL_MARK": lambda _: (
        measure(ROWS.assign(patient_age="1,250"), DECIMAL_MARK=",")["patient_age_mean_overall"] == 1.25
    ),
    "SHEET_NAME": check_sheet_name,
    "MAX_UNUSABLE_SHARE": lambda _: (
        [is_rejected(ROWS.assign(Date=ROWS.Date.mask(ROWS.other)), MAX_UNUSABLE_SHARE=limit) for limit in (0.4, 0.5)]
        == [True, False]
    ),
    "MODEL_NAME": lambda _: measure(ROWS, MODEL_NAME="Sepsis")["model_name"] == "Sepsis",
    "TASK": lambda _: measure(ROWS.assign(label=ROWS.site, score=ROWS.site), TASK="multiclass")["ACC_overall"] == 1,
    "LABEL_COLUMN_NAME": lambda _: is_close(
        get_sensitivity(LABEL_COLUMN_NAME="other"), (ROWS.score[ROWS.other] == "YES").mean()
    ),
    "LABEL_TRUE_VALUE": lambda _: is_close(get_sensitivity(NAMED, **SIDES), SEN),
    "LABEL_FALSE_VALUE": lambda _: is_close(
        get_sensitivity(NAMED, LABEL_FALSE_VALUE="well", SCORE_TRUE_VALUE="hi"), SEN
    ),
    "LABEL_DELAY": lambda _: run_monitor(ROWS, LABEL_DELAY="3M")["judged_through"] == "2023-08-27",
    "JOIN_COLUMN_NAME": check_join,
    "MISSING_OUTCOME_VALUE": check_missing_outcome_value,
    "LABEL_SAMPLING": check_label_sampling,
    "SPECIAL_VALUES": lambda _: is_close(
        measure(ROWS, SPECIAL_VALUES={"patient_age": [18, 19]})["patient_age_mean_overall"],
        ROWS.patient_age[ROWS.patient_age > 19].mean(),
    ),
    "REFERENCE_START": lambda _: is_close(
        measure(ROWS, REFERENCE_START="2022-04-01", REFERENCE_END="2022-06-30")["measures"][0]["reference"],
        (CASES.score[(CASES.Date >= "2022-04") & (CASES.Date < "2022-07")] == "YES").mean(),
    ),
    "MAX_DATA_AGE": lambda _: [get_alert_kinds(ROWS, MAX_DATA_AGE=age) for age in ("14D", "200Y")] == [{"data"}, set()],
    "SCORE_COLUMN_NAME": lambda _: is_close(get_sensitivity(SCORE_COLUMN_NAME="other"), CASES.other.mean()),
    "SCORE_TRUE_VALUE": lambda _: is_close(get_sensitivity(SCORE_TRUE_VALUE="NO"), 1 - SEN),
    "SCORE_FALSE_VALUE": lambda _: is_close(get_sensitivity(SCORE_FALSE_VALUE="YES"), 1 - SEN),
    "SCORE_DIRECTION": lambda _: is_close(
        get_sensitivity(SCORE_COLUMN_NAME="patient_age", THRESHOLD=40, SCORE_DIRECTION="lower"),
        (CASES.patient_age <= 40).mean(),
    ),
    "PROBABILITY_COLUMN_NAME": lambda _: is_close(
        measure(ROWS, METRICS_TO_CALC="BRIER", **CUT)["BRIER_overall"],
        ((ROWS.label - ROWS.probability) ** 2).mean(),
    ),
    "THRESHOLD": lambda _: is_close(get_sensitivity(**CUT), (CASES.probability >= 0.5).mean()),
    "WEIGHT_COLUMN_NAME": lambda _: is_close(
        get_sensitivity(WEIGHT_COLUMN_NAME="probability"), np.average(CASES.score == "YES", weights=CASES.probability)
    ),
    "ENTITY_COLUMN_NAME": lambda _: (
        2.2 < get_interval_width(REPEATED, ENTITY_COLUMN_NAME="case") / get_interval_width(REPEATED) < 3.8
    ),
    "METRICS_TO_CALC": lambda _: is_close(measure(ROWS, METRICS_TO_CALC="PR")["PR_overall"], ROWS.label.mean()),
    "CUSTOM_METRICS": lambda _: is_close(
        measure(ROWS, METRICS_TO_CALC="X", CUSTOM_METRICS={"X": {"formula": "TP / (TP + FN)", "better": "higher"}})[
            "X_overall"
        ],
        SEN,
    ),
    "BINS_TO_CALC": lambda _: (
        len(measure(ROWS, BINS_TO_CALC="QS")["baseline_time_line_graph_quarterly"]["data"]["SEN"]) == 8
    ),
    "NUMERIC_AGGS_TO_CALC": lambda _: measure(ROWS, NUMERIC_AGGS_TO_CALC={"case": "max"})["case_max_overall"] == 11_999,
    "CONFIDENCE": lambda _: abs(get_interval_width(CONFIDENCE=0.5) / get_interval_width() - 0.6745 / 1.96) < 0.001,
    "SEGMENT_COLUMNS": lambda _: len(measure(ROWS, SEGMENT_COLUMNS="site")["segments"]) == 3,
    "SEGMENT_BANDS": lambda _: (
        measure(ROWS, SEGMENT_COLUMNS="case", SEGMENT_BANDS={"case": [100]})["segments"][1]["rows"] == 100
    ),
    "MIN_SEGMENT_ROWS": lambda _: (
        measure(ROWS, SEGMENT_COLUMNS="site", MIN_SEGMENT_ROWS=3000)["segments"][2]["SEN"] is None
    ),
    "SEARCH_COLUMNS": lambda _: run_monitor(FALLEN, SEARCH_COLUMNS="site")["subgroups"][0]["rule"] == "site == 'East'",
    "CHALLENGER_COLUMN_NAME": lambda _: (
        measure(ROWS.assign(second=ROWS.label), CHALLENGER_COLUMN_NAME="second")["comparison"][0]["challenger"] == 1
    ),
    "CORRELATION_COLUMNS": lambda _: is_close(
        measure(ROWS, CORRELATION_COLUMNS="case,probability")["correlations"][0]["pearson"],
        ROWS.case.corr(ROWS.probability),
    ),
    "REFERENCE_END": lambda _: is_close(
        measure(ROWS, REFERENCE_END="2022-03-31")["measures"][0]["reference"],
        (CASES.score[CASES.Date < "2022-04"] == "YES").mean(),
    ),
    "REFERENCE_FILE": check_reference_file,
    "DRIFT_COLUMNS": lambda _: "drift" in get_alert_kinds(OLDER, DRIFT_COLUMNS="patient_age") - get_alert_kinds(OLDER),
    "DRIFT_METRICS": lambda _: (
        run_monitor(OLDER, DRIFT_COLUMNS="patient_age", DRIFT_METRICS="WASSERSTEIN")["patient_age_WASSERSTEIN_latest"]
        > 20
    ),
    "DRIFT_WARN_ABOVE": lambda _: (
        "drift" not in get_alert_kinds(OLDER, DRIFT_COLUMNS="patient_age", DRIFT_WARN_ABOVE=0.5)
    ),
    "ESTIMATE_WITHOUT_LABELS": lambda _: (
        abs(measure(ROWS, ESTIMATE_WITHOUT_LABELS=True, **CUT)["SEN_estimated_overall"] - get_sensitivity(**CUT)) < 0.03
    ),
    "ALERT_METHOD": lambda _: get_alert_kinds(FALLEN) and not get_alert_kinds(FALLEN, ALERT_METHOD="none"),
    "FALSE_ALERT_RATE": lambda _: get_detection_date(FALSE_ALERT_RATE=0.9) < get_detection_date(FALSE_ALERT_RATE=0.01),
    "MIN_CHANGE": lambda _: get_alert_kinds(FALLEN) and not get_alert_kinds(FALLEN, MIN_CHANGE=0.8),
    "SEASON_LENGTH": check_season_length,
    "LIMITS": lambda _: get_alert_kinds(ROWS, LIMITS={"SEN": {"min": 0.99}}) == {"limit"},
}


@pytest.mark.parametrize("name", PARAMETER_DEFAULTS)
def test_the_parameter_has_its_documented_effect(name, tmp_path):
    assert EFFECTS[name](tmp_path)
