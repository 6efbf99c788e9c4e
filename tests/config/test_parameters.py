"""Job parameters as JSON, as typed into a form, and as the model's schema implies them."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pytest
from helpers import get_error_message, make_confusion_rows, make_predictions, run_monitor
from pytest import approx

from binned_metrics import MonitorError, init, main, metrics
from binned_monitor.config.build import build_config
from binned_monitor.config.parameters import PARAMETERS

ROWS = make_confusion_rows(8, 1, 2, 9)


@pytest.fixture(autouse=True)
def restore_defaults():
    yield
    init()


def get_notes(result):
    return " ".join(row["note"] for row in result["notes"])


@pytest.mark.parametrize(
    "name, plain, forms",
    [
        ("METRICS_TO_CALC", ["SEN", "F1"], ['["SEN", "F1"]', " sen,f1, ", '"SEN,F1"', ("SEN", "sen", "F1")]),
        ("METRICS_TO_CALC", [], [None, "", "null", "[]"]),
        ("BINS_TO_CALC", ["W", "MS", "YS"], ["W, MS, YS", None, " "]),
        ("SEGMENT_COLUMNS", ["a", "b"], ["a,b", pd.Index(["a", "b"]), np.array(["a", "b"])]),
        ("NUMERIC_AGGS_TO_CALC", {"a": ["mean", "p95"]}, ['{"a": ["mean", "p95"]}', {"a": "Mean, P95"}]),
        ("NUMERIC_AGGS_TO_CALC", {}, [None, "", "{}", []]),
        ("LABEL_TRUE_VALUE", True, ["true", "Yes", 1, 1.0, '"1"', np.True_]),
        ("TIMESTAMP_COLUMN", "a, b", ['"a, b"']),
        ("CONFIDENCE", 0.9, ["0.9", " .90 ", '"0.9"', np.float64(0.9)]),
        ("MIN_SEGMENT_ROWS", 5, ["5", 5.0, np.int64(5)]),
        ("ESTIMATE_WITHOUT_LABELS", False, ["false", "No", 0]),
        ("ALERT_METHOD", "none", ["None", " NONE"]),
        ("REFERENCE_END", "2024-01-31", [date(2024, 1, 31), pd.Timestamp("2024-01-31"), "2024-01-31T00:00:00Z"]),
        ("DRIFT_COLUMNS", ["a"], ["a", {"a": None}]),
        ("DRIFT_METRICS", ["PSI"], ["psi, PSI"]),
        ("PROBABILITY_COLUMN_NAME", None, ["", "{}"]),
        ("LIMITS", {"SEN": {"min": 0.7}}, ['{"SEN": {"min": "0.7", "max": null}}']),
    ],
)
def test_every_form_of_a_value_means_the_same(name, plain, forms):
    expected = getattr(build_config({name: plain}), name.lower())
    assert [getattr(build_config({name: form}), name.lower()) for form in forms] == [expected] * len(forms)


ODD_VALUES = [True, -1, 1e400, 10**400, "[", "{}", "%Y%", "a\0", [], [None], [[1]], {"x": None}]
ODD_VALUES += [{"x": {"y": []}}, {1, 2}, b"x", object(), np.zeros((2, 2))]


@pytest.mark.parametrize("name", [parameter.name for parameter in PARAMETERS])
def test_any_value_is_accepted_or_rejected_and_never_crashes(name):
    for value in ODD_VALUES:
        try:
            assert (
                run_monitor(ROWS, **{"BINS_TO_CALC": ["YS"], "ALERT_METHOD": "none", name: value})["rows_total"] == 20
            )
        except MonitorError as error:
            assert name in str(error), value


def test_all_mistakes_are_reported_together_with_the_nearest_names():
    message = get_error_message(
        ROWS, METRICS_TO_CALC=["SENS", "F11"], BINS_TO_CALC="fortnight", CONFIDENCE=95, TIMEZONE="Mars", TRESHOLD=0.5
    )
    assert len(message.splitlines()) == 6
    assert all(part in message for part in ("'SEN'?", "'F1'?", "'fortnight'", "95", "'Mars'", "'THRESHOLD'?"))


@pytest.mark.parametrize("key", ["METRIC_TO_CALC", "METRICS", "metrics"])
def test_a_key_close_to_a_real_one_is_an_error(key):
    assert "Did you mean 'METRICS_TO_CALC'?" in get_error_message(ROWS, **{key: ["SEN"]})


def test_parameter_names_are_case_insensitive():
    assert run_monitor(ROWS, model_name="Sepsis")["model_name"] == "Sepsis"
    assert "F1_overall" in run_on_platform(ROWS, **{"Metrics_To_Calc ": "F1"})


def test_the_reference_period_includes_both_of_its_days():
    config = build_config({"REFERENCE_START": "2024-01-31", "REFERENCE_END": "2024-01-31 23:59:59"})
    times = np.array([config.reference_start, config.reference_end], "M8[us]").astype("M8[m]")
    assert times.astype(str).tolist() == ["2024-01-31T00:00", "2024-02-01T00:00"]


def test_similar_names_get_distinct_keys_that_limits_accept():
    rows = ROWS.assign(**{"income (£)": 1.0, "income ($)": 2.0, "a b": 3.0, "a_b": 4.0})
    expected = {"income_20__28__A3__29_": 1, "income_20__28__24__29_": 2, "a_20_b": 3, "a_b": 4}
    for columns in (rows.columns[-4:], rows.columns[:-5:-1]):
        result = run_monitor(rows, NUMERIC_AGGS_TO_CALC=dict.fromkeys(columns, "max"))
        assert {key: result[f"{key}_max_overall"] for key in expected} == expected
    job = {"NUMERIC_AGGS_TO_CALC": dict.fromkeys(rows.columns[-4:], "max")}
    for key in ("income_20__28__A3__29__max", "INCOME (£)_MAX"):
        assert [row["series"] for row in run_monitor(rows, LIMITS={key: {"max": 0}}, **job)["alerts"]] == [
            "income (£)_max"
        ]
    assert "not a series" in get_error_message(rows, LIMITS={"income_____max": {"max": 0}}, **job)


SCORED = make_predictions(300, day_count=100)


@pytest.mark.parametrize(
    "parameters, expected",
    [
        ({}, ["SEN", "SP"]),
        ({"PROBABILITY_COLUMN_NAME": "probability"}, ["SEN", "SP", "AUC"]),
        ({"SCORE_COLUMN_NAME": "patient_age", "THRESHOLD": 50}, ["SEN", "SP", "AUC"]),
        ({"PROBABILITY_COLUMN_NAME": "probability", "METRICS_TO_CALC": "SEN,SP"}, ["SEN", "SP"]),
        ({"PROBABILITY_COLUMN_NAME": "probability", "METRICS_TO_CALC": "BRIER"}, ["BRIER", "OE"]),
    ],
)
def test_implicit_metrics(parameters, expected):
    assert [row["series"] for row in run_monitor(SCORED, NUMERIC_AGGS_TO_CALC={}, **parameters)["measures"]][
        :3
    ] == expected


def test_implicit_auc_skips_rows_without_a_probability_and_other_metrics_keep_them():
    rows = SCORED.assign(probability=SCORED.probability.mask(SCORED.index % 3 == 0))
    result, complete = run_monitor(rows, PROBABILITY_COLUMN_NAME="probability"), rows.dropna()
    positives, negatives = (complete.probability[complete.label == label].to_numpy() for label in (True, False))
    assert result["AUC_overall"] == approx((np.sign(positives[:, None] - negatives).mean() + 1) / 2)
    assert (result["rows_used"], result["measures"][2]["n"]) == (len(rows), len(complete))


@pytest.mark.parametrize(
    "saved_settings, is_served",
    [
        (["PROBABILITY_COLUMN_NAME=probability"], True),
        (["PROBABILITY_COLUMN_NAME=probability", "METRICS_TO_CALC=SEN,SP"], False),
        (["PROBABILITY_COLUMN_NAME=other"], False),
    ],
)
def test_implicit_auc_is_dropped_if_the_saved_reference_cannot_serve_it(
    saved_settings, is_served, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    SCORED.assign(other=1 - SCORED.probability).to_csv(tmp_path / "rows.csv", index=False)
    main(["rows.csv", "--save-reference", "saved.json", *(f"--set={pair}" for pair in saved_settings)])
    result = run_monitor(SCORED, PROBABILITY_COLUMN_NAME="probability", REFERENCE_FILE=tmp_path / "saved.json")
    assert ("AUC_overall" in result, "cannot serve AUC" in get_notes(result)) == (is_served, not is_served)


def test_any_other_key_gets_a_note():
    assert "'OWNER' is not a parameter" in get_notes(run_monitor(ROWS, OWNER="risk"))


@pytest.mark.parametrize(
    "parameters, expected",
    [
        ({"METRICS_TO_CALC": ["AUC"]}, "PROBABILITY_COLUMN_NAME"),
        ({"THRESHOLD": 0}, "PROBABILITY_COLUMN_NAME"),
        ({"METRICS_TO_CALC": ["RMSE"]}, "TASK"),
        ({"LABEL_TRUE_VALUE": "yes", "LABEL_FALSE_VALUE": 1}, "the same value"),
        ({"LABEL_COLUMN_NAME": "[]"}, "one column, not 0"),
        ({"TASK": "distribution", "LABEL_COLUMN_NAME": "a,b,c", "SCORE_COLUMN_NAME": "x,y"}, "one length"),
        ({"TASK": "multiclass", "PROBABILITY_COLUMN_NAME": {"a": "p", "A": "q", "b": "r"}}, "one class twice"),
        ({"NUMERIC_AGGS_TO_CALC": {"patient_age": "mean"}}, "no column 'patient_age'"),
        ({"LIMITS": {"PPV": {"min": 0.5}}}, "not a series"),
        ({"TIMESTAMP_FORMAT": "dd/mm/yyyy"}, "%d/%m/%Y"),
        ({"TIMEZONE": "dateutil/Mars"}, "not a time zone"),
        ({"REFERENCE_END": "03/04/2024"}, "such as 2024-01-31"),
        ({"REFERENCE_END": "2024-01-31 14:00"}, "without a time of day"),
        ({"REFERENCE_END": "2024-02-30"}, "such as 2024-01-31"),
        ({"REFERENCE_START": "2024-02-01", "REFERENCE_END": "2024-01-31"}, "is after REFERENCE_END"),
        ({"WEIGHT": "w"}, "'WEIGHT_COLUMN_NAME'? If not, remove"),
        ({"model_name": "a", "MODEL_NAME": "b"}, "different values"),
        ({"SPECIAL_VALUES": {"lab": [[1]]}}, "SPECIAL_VALUES: expected one value"),
        ({"MISSING_OUTCOME_VALUE": [0, 1]}, "expected one outcome"),
    ],
)
def test_parameters_that_do_not_fit_say_what_to_change(parameters, expected):
    assert expected in get_error_message(ROWS, **parameters)


def test_the_default_aggregation_alone_is_dropped_without_a_note():
    assert "patient_age" not in get_notes(run_monitor(ROWS))


def test_without_metrics_no_label_or_score_is_needed():
    result = run_monitor(make_predictions(50)[["Date", "patient_age"]], METRICS_TO_CALC=None)
    assert result["patient_age_mean_overall"] == approx(make_predictions(50).patient_age.mean())


def run_on_platform(rows, *schemas, **parameters):
    listed = [{"schemaDefinition": {"fields": fields}} for fields in schemas]
    job = {"jobParameters": parameters, "referenceModel": {"storedModel": {"modelMetaData": {"inputSchema": listed}}}}
    init({"rawJson": json.dumps(job)})
    return next(metrics(rows))


@pytest.mark.parametrize("raw", ['{"secret": 1', "[]", "", None, '{"jobParameters": [1]}'])
def test_an_unreadable_job_is_an_error_and_never_a_run_on_defaults(raw):
    with pytest.raises(MonitorError) as caught:
        init({"rawJson": raw})
    assert "secret" not in str(caught.value)
    with pytest.raises(MonitorError):
        next(metrics(ROWS))


def test_each_init_starts_from_the_defaults():
    assert "F1_overall" in run_on_platform(ROWS, METRICS_TO_CALC="F1")
    init({"rawJson": '{"jobParameters": null, "referenceModel": {"storedModel": null}}'})
    assert "F1_overall" not in next(metrics(ROWS))


def make_field(name, role, kind="categorical", **attributes):
    return {"name": name, "role": role, "dataClass": kind, **attributes}


LOANS = pd.DataFrame(
    {
        "at": "2024-01-10",
        "truth": np.where(ROWS.label, 0, 1),
        "prediction": np.where(ROWS.score == "YES", 0, 1),
        "probability": np.where(ROWS.label, 0.5, 0.4),
        "sex": ["F", "M"] * 10,
        "amount": range(20),
    }
)
AT, PREDICTION, PROBABILITY = (
    make_field("at", "prediction_date"),
    make_field("prediction", "score"),
    make_field("probability", "score", "numerical"),
)
TRUTH = make_field("truth", "label", positiveClassLabel=0)


@pytest.mark.parametrize("positive", [0, False, "0"])
def test_a_positive_class_of_zero_counts(positive):
    result = run_on_platform(LOANS, [AT, {**TRUTH, "positiveClassLabel": positive}, PREDICTION])
    assert (result["SEN_overall"], result["SP_overall"]) == approx((0.8, 0.9))
    assert 'schema: TIMESTAMP_COLUMN = "at"' in get_notes(result)


def test_a_numerical_score_is_the_probability_and_is_cut_only_without_another_score():
    assert run_on_platform(LOANS, [AT, TRUTH, PROBABILITY])["SEN_overall"] == 1
    assert run_on_platform(LOANS, [AT, TRUTH, PROBABILITY], THRESHOLD=0.6)["SEN_overall"] == 0
    both = run_on_platform(LOANS, [AT, TRUTH, PROBABILITY, PREDICTION], METRICS_TO_CALC="SEN,AUC")
    assert (both["SEN_overall"], both["AUC_overall"]) == approx((0.8, 1))


def test_protected_classes_are_segments_and_drift_candidates_drift():
    extra_fields = [
        make_field("sex", "predictor", protectedClass=True),
        make_field("amount", "predictor", "numerical", driftCandidate=True),
    ]
    result = run_on_platform(LOANS, [{**AT, "driftCandidate": True}, TRUTH, PREDICTION, *extra_fields])
    assert [row["segment"] for row in result["segments"]] == ["F", "M"]
    assert 'DRIFT_COLUMNS = {"amount": "number"}' in get_notes(result)
    assert not run_on_platform(LOANS, [AT, TRUTH, PREDICTION, *extra_fields], SEGMENT_COLUMNS=[]).get("segments")


def test_the_positive_class_is_that_of_the_label_chosen():
    schema = [AT, make_field("other", "label", positiveClassLabel=1), TRUTH, PREDICTION]
    assert run_on_platform(LOANS, schema, LABEL_COLUMN_NAME="TRUTH")["SEN_overall"] == approx(0.8)


def test_several_schemas_configure_nothing():
    assert "several input schemas" in get_notes(run_on_platform(ROWS, [AT, TRUTH, PREDICTION], [AT]))


@pytest.mark.parametrize("name", ['"Early" warning', "[beta] Sepsis", "{v2}"])
def test_a_models_name_stays_text(name):
    assert run_monitor(ROWS, MODEL_NAME=name)["model_name"] == name
