"""Columns that the user has not named: those from a generated schema, and those that "*" stands for."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import make_predictions, run_command_line, run_monitor
from pytest import approx

from binned_metrics import MonitorError, init, metrics

ROWS = make_predictions(3000).assign(
    Date=lambda rows: rows.Date.dt.strftime("%Y-%m-%d"),
    label=lambda rows: rows.label * 1,
    score=lambda rows: (rows.score == "YES") * 1,
)
SENSITIVITY = ROWS.score[ROWS.label == 1].mean()
NO_INPUTS = {
    "customer": [f"C{number}" for number in ROWS.index],
    "loan_id": ROWS.index + 10_000,
    "admitted": ROWS.Date,
    "year": ROWS.Date.str[:4].astype(int),
    "history": [[1, 2]] * len(ROWS),
}


@pytest.fixture(autouse=True)
def reset_job():
    yield
    init()


def run_on_platform(rows, described=None, methodology="Classification", changes=(), reference=None, **parameters):
    """Under a schema that is made as the platform's generator makes it, from names and types alone."""
    fields = [
        {
            "name": name,
            "role": name if name in ("label", "score") else "predictor",
            "dataClass": "numerical" if column.dtype.kind in "if" else "categorical",
            "protectedClass": name in ("age", "gender"),
            "driftCandidate": True,
            "scoringOptional": name in ("label", "score"),
            **dict(changes).get(name, {}),
        }
        for name, column in (rows if described is None else described).items()
    ]
    about = {
        "name": "Risk 2",
        "modelMethodology": methodology,
        "inputSchema": [{"schemaDefinition": {"fields": fields}}],
    }
    job = {
        "jobParameters": {"BINS_TO_CALC": ["MS"], "ALERT_METHOD": "none", **parameters},
        "referenceModel": {"storedModel": {"modelMetaData": about}},
    }
    init({"rawJson": json.dumps(job)})
    return next(metrics(rows) if reference is None else metrics(reference, rows))


def join_notes(result):
    return " ".join(row["note"] for row in result["notes"])


def test_what_cannot_be_an_input_is_left_out_by_name():
    rows = ROWS.assign(**NO_INPUTS)
    result = run_on_platform(rows, described=rows.assign(gender="F"), ALERT_METHOD="changepoint")
    assert (result["status"], result["model_name"]) == ("ok", "Risk 2")
    assert {row["column"] for row in result["likeness"]} == {"label", "score", "probability", "patient_age", "site"}
    assert all(f"'{name}'" in join_notes(result) for name in [*NO_INPUTS, "gender"])


def test_wildcard_means_every_input():
    result = run_monitor(ROWS.assign(**NO_INPUTS), DRIFT_COLUMNS="*", PROBABILITY_COLUMN_NAME="probability")
    assert [(row["column"], row["metric"]) for row in result["likeness"]] == [("patient_age", "KS"), ("site", "TV")]
    assert all(f"'{name}'" in join_notes(result) for name in NO_INPUTS)


@pytest.mark.parametrize("fraction", [0, ROWS.probability])
def test_age_is_banded(fraction):
    rows = ROWS.assign(age=ROWS.patient_age + fraction)
    row_counts = {row["segment"]: row["rows"] for row in run_on_platform(rows)["segments"]}
    assert len(row_counts) == 5 and row_counts[">=65"] == (rows.age >= 65).sum()


def test_logistic_regression_is_a_classifier():
    assert run_on_platform(ROWS, methodology="Logistic Regression")["SEN_overall"] == approx(SENSITIVITY)


def test_amounts_make_a_regression_whose_special_values_are_missing():
    rows = ROWS.assign(
        label=ROWS.probability * 100, score=(ROWS.probability * 100 + 3).mask(ROWS.index % 50 == 0, -9999)
    )
    special = {"score": {"specialValues": [{"values": [-9999]}]}}
    assert run_on_platform(rows, changes=special, METRICS_TO_CALC="MAE")["MAE_overall"] == approx(3)


def test_three_named_classes_make_a_multiclass_job():
    assert run_on_platform(ROWS.assign(label=ROWS.site, score="North"))["ACC_overall"] == (ROWS.site == "North").mean()


def test_score_is_a_probability_only_if_it_lies_from_0_to_1():
    by_probability = run_on_platform(ROWS.assign(score=ROWS.probability), METRICS_TO_CALC="SEN,AUC")
    assert by_probability["SEN_overall"] == approx((ROWS.probability[ROWS.label == 1] >= 0.5).mean())
    points = ROWS.assign(score=300 + 500 * ROWS.probability)
    assert run_on_platform(points)["AUC_overall"] == approx(by_probability["AUC_overall"])
    assert run_on_platform(points, THRESHOLD=550)["SEN_overall"] == approx(by_probability["SEN_overall"])


def test_schemas_weight_is_used_unless_it_cannot_be_one():
    rows, role = ROWS.assign(w=1 + 9 * ROWS.score), {"w": {"role": "weight"}}
    cases = rows[rows.label == 1]
    assert run_on_platform(rows, changes=role)["SEN_overall"] == approx(np.average(cases.score, weights=cases.w))
    negative = run_on_platform(rows.assign(w=rows.w - 2), changes=role)
    assert negative["SEN_overall"] == approx(SENSITIVITY) and "negative" in join_notes(negative)


def test_production_rows_without_the_optional_label_are_unknown():
    result = run_on_platform(ROWS.drop(columns="label"), described=ROWS, reference=ROWS, ALERT_METHOD="changepoint")
    assert (result["status"], result["rows_unlabelled"]) == ("unknown", len(ROWS))


WHEN, TRUTH, PROBABILITY = pd.to_datetime(ROWS.Date), ROWS.label == 1, ROWS.probability
EARLY = ROWS.index < len(ROWS) // 2


def test_columns_that_only_follow_the_calendar_do_not_drift():
    calendar_columns = {
        "application_number": 100_000 + 3 * ROWS.index,
        "batch": ROWS.index // 200,
        "month": WHEN.dt.month,
        "month_name": WHEN.dt.strftime("%B"),
        "created": WHEN.astype("M8[ns]").astype("int64") // 10**9,
        "*": "x",
        "": "y",
    }
    inputs = {
        "visits_last_month": 1 + ROWS.index % 5,
        "income": (PROBABILITY * 1e9).round() + ROWS.index,
        "day": ROWS.site,
    }
    rows = ROWS[["Date", "label", "score"]].assign(**calendar_columns, **inputs)
    result = run_on_platform(rows[~EARLY], reference=rows[EARLY])
    assert {row["column"] for row in result["likeness"]} == {"label", "score", *inputs}


@pytest.mark.parametrize(
    "name, monitored, referenced",
    [
        ("dose", PROBABILITY, PROBABILITY.astype(object).mask(ROWS.index % 12 == 0, "?")),
        ("age", 90 * PROBABILITY, (90 * PROBABILITY).astype(object).mask(ROWS.index % 12 == 0, "?")),
        ("code", "a", ROWS.index.astype(str) + "c"),
        ("history", ["a"] * 2999 + [[1]], "a"),
        ("patient_age", "20-29", "20-29"),
    ],
)
def test_column_that_is_invalid_in_one_table_does_not_stop_the_job(name, monitored, referenced):
    result = run_on_platform(ROWS.assign(**{name: monitored}), reference=ROWS.assign(**{name: referenced})[:100])
    assert result["SEN_overall"] == approx(SENSITIVITY)


def test_input_that_often_holds_text_is_still_monitored_unless_it_was_named():
    rows = ROWS.assign(dose=PROBABILITY.astype(object).mask(ROWS.index % 5 == 0, "<5"))
    assert ("dose", "KS") in {(row["column"], row["metric"]) for row in run_on_platform(rows)["likeness"]}
    with pytest.raises(MonitorError, match="'dose' holds '<5' in row 1, but should hold numbers"):
        run_on_platform(rows, DRIFT_COLUMNS="dose")


def test_booleans_that_became_numbers_in_one_table_are_still_two_classes():
    result = run_on_platform(ROWS.assign(label=ROWS.label * 1.0), reference=ROWS.assign(label=TRUTH))
    assert result["SEN_overall"] == approx(SENSITIVITY)


def test_rare_class_is_a_class_if_the_model_predicts_it():
    rare = ROWS.label.mask(ROWS.index % 100 == 0, 2)
    rows = ROWS.assign(label=rare, prediction=rare.mask(ROWS.index % 4 == 1, 0), score=PROBABILITY)
    result = run_on_platform(
        rows, changes={"prediction": {"role": "score"}}, methodology="Multinomial logistic regression"
    )
    assert result["ACC_overall"] == approx((rows.label == rows.prediction).mean())


def test_counts_that_seldom_pass_one_make_a_regression_if_the_model_is_called_one():
    rows = ROWS.assign(label=ROWS.label.mask(ROWS.index % 100 == 0, 2), score=PROBABILITY)
    assert run_on_platform(rows, methodology="Poisson regression")["MAE_overall"] == approx(
        (rows.label - PROBABILITY).abs().mean()
    )


def test_third_label_beside_a_probability_is_rejected():
    with pytest.raises(MonitorError, match="holds '-1'"):
        run_on_platform(ROWS.assign(label=ROWS.label.mask(ROWS.index > 2400, -1), score=PROBABILITY))


@pytest.mark.parametrize("score", [ROWS.score, np.where(ROWS.score, "bad", "good")])
def test_positive_class_is_the_scores_too_unless_that_says_yes_or_no(score):
    rows = ROWS.assign(label=np.where(TRUTH, "bad", "good"), score=score)
    assert run_on_platform(rows, changes={"label": {"positiveClassLabel": "bad"}})["SEN_overall"] == approx(SENSITIVITY)


def test_reference_without_the_optional_label_is_unknown():
    assert (
        run_on_platform(ROWS, reference=ROWS.drop(columns="label"), ALERT_METHOD="changepoint")["status"] == "unknown"
    )


def test_weeks_that_the_platform_took_for_months_are_weeks():
    weeks = "2023-" + (1 + ROWS.index // 300).astype(str).str.zfill(2)
    as_text = run_on_platform(ROWS.assign(Date=weeks), TIMESTAMP_FORMAT="%Y-%W")
    assert run_on_platform(ROWS.assign(Date=pd.to_datetime(weeks)), TIMESTAMP_FORMAT="%Y-%W") == as_text


def test_month_keeps_its_last_digit_though_stored_as_a_number():
    result = run_monitor(ROWS.assign(Date=np.where(EARLY, 2023.09, 2023.10)), TIMESTAMP_FORMAT="%Y.%m")
    months = result["baseline_time_line_graph_monthly"]["data"]["SEN"]
    assert [time[:7] for time, _ in months] == ["2023-09", "2023-10"]


@pytest.mark.parametrize("spelling", ["{:.2f}", "{:02.0f}"])
@pytest.mark.parametrize("text_comes_later", [True, False])
def test_stored_number_is_the_other_tables_text(spelling, text_comes_later):
    stored = ROWS.assign(grade=ROWS.index % 3 * 1.0, label=ROWS.label * 1.0)
    written = stored.assign(**{name: stored[name].map(spelling.format) for name in ("grade", "label", "score")})
    monitored, reference = (written, stored) if text_comes_later else (stored, written)
    job = {"TASK": "multiclass", "SEGMENT_COLUMNS": "grade", "DRIFT_COLUMNS": {"grade": "category"}}
    result = run_on_platform(monitored, described=ROWS[[]], reference=reference, **job)
    assert len(result["segments"]) == 3 and "lacks" not in join_notes(result)
    assert result["measures"][0]["naive"] == approx(1 - TRUTH.mean())


def test_codes_that_are_text_in_both_tables_keep_their_digits():
    result = run_on_platform(ROWS.assign(gender="250.10"), reference=ROWS.assign(gender="0250.1"))
    assert {row["column"]: row["distance"] for row in result["likeness"]}["gender"] == 1


def test_stored_number_is_neither_of_two_codes_that_fit_it():
    result = run_on_platform(ROWS.assign(gender=np.where(EARLY, "01", "001")), reference=ROWS.assign(gender=1))
    assert {row["column"]: row["distance"] for row in result["likeness"]}["gender"] == 1


def test_entity_and_numbers_that_read_both_ways_are_no_inputs():
    rows = ROWS[["Date", "label", "score"]].assign(ward=ROWS.index // 30, fee=np.where(EARLY, "1,250", "2,500"))
    result = run_on_platform(rows, ENTITY_COLUMN_NAME="ward")
    assert {row["column"] for row in result["likeness"]} == {"label", "score"} and "DECIMAL_MARK" in join_notes(result)


def test_bands_find_their_column_in_any_case():
    result = run_monitor(ROWS, SEGMENT_COLUMNS="patient_age", SEGMENT_BANDS={"Patient Age": [50]})
    assert {row["segment"] for row in result["segments"]} == {"<50", ">=50"}


def test_saved_reference_decides_the_bands_and_columns_that_no_parameter_names(tmp_path):
    rows = ROWS.assign(age=ROWS.patient_age + ROWS.probability)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    options = ["SEGMENT_COLUMNS=age", 'SEGMENT_BANDS={"age": [50]}', "DRIFT_COLUMNS=site"]
    run_command_line(
        tmp_path, "rows.csv", "--save-reference", "kept.json", *(part for one in options for part in ("--set", one))
    )
    result = run_on_platform(rows, REFERENCE_FILE=str(tmp_path / "kept.json"), BINS_TO_CALC="W")
    assert {row["segment"] for row in result["segments"]} == {"<50", ">=50"}
    assert [row["column"] for row in result["likeness"]] == ["site"] and "saved reference lacks" in join_notes(result)


def test_score_that_a_table_lacks_is_left_out_if_another_can_serve():
    role = {"probability": {"role": "score"}}
    result = run_on_platform(ROWS, changes=role, reference=ROWS.drop(columns="probability"))
    assert result["SEN_overall"] == approx(SENSITIVITY) and "absent from the data: 'probability'" in join_notes(result)


@pytest.mark.parametrize("lacking", ["rows", "reference"])
def test_no_other_score_replaces_the_one_that_is_measured(lacking):
    def assert_rejected(rows, other):
        tables = {"rows": rows, "reference": rows, lacking: rows.drop(columns="score")}
        with pytest.raises(MonitorError, match="has no column 'score'"):
            run_on_platform(**tables, described=rows, changes={other: {"role": "score"}})

    assert_rejected(ROWS, "probability")
    assert_rejected(ROWS.assign(label=ROWS.probability, score=ROWS.probability + 9, shadow=ROWS.probability), "shadow")


@pytest.mark.parametrize("job", [{"METRICS_TO_CALC": "AUC"}, {"THRESHOLD": 0.3}])
def test_predicted_classes_that_no_metric_needs_may_be_absent(job):
    result = run_on_platform(
        ROWS, changes={"probability": {"role": "score"}}, reference=ROWS.drop(columns="score"), **job
    )
    assert result["rows_used"] == len(ROWS) and "absent from the data: 'score'" in join_notes(result)


@pytest.mark.parametrize("is_separate", [False, True])
def test_missing_weights_from_the_schema_do_not_add_to_missing_predictions(is_separate):
    def run_job(every):
        rows = ROWS.assign(
            w=(1 + ROWS.label).mask(ROWS.index % 25 == 0), score=ROWS.score.mask(ROWS.index % every == 1)
        )
        monitored, reference = (ROWS.assign(w=1), rows) if is_separate else (rows, None)
        return run_on_platform(monitored, changes={"w": {"role": "weight"}}, reference=reference)

    assert run_job(every=25)["rows_unrecognised"] == (0 if is_separate else 240)
    with pytest.raises(MonitorError, match="no prediction in 'score'"):
        run_job(every=15)


def test_absent_score_stops_the_job_with_a_suggestion_that_works():
    rows = ROWS.drop(columns="score").assign(probability=PROBABILITY / 3)
    with pytest.raises(MonitorError, match=r"\(from the model's schema\): the table has no column 'score'") as caught:
        run_on_platform(rows, described=ROWS)
    suggested = json.loads(str(caught.value).split("may fit: ")[1])
    assert run_on_platform(rows, described=ROWS, **suggested)["AUC_overall"] > 0.7


def test_few_missing_weights_and_a_few_missing_times_leave_the_figures_weighted():
    rows = ROWS.assign(w=(1 + 9 * ROWS.score).mask(ROWS.index % 25 == 0), Date=ROWS.Date.mask(ROWS.index % 25 == 1))
    cases = rows[rows.label == 1].dropna()
    result = run_on_platform(rows, changes={"w": {"role": "weight"}})
    assert result["SEN_overall"] == approx(np.average(cases.score, weights=cases.w))
    with pytest.raises(MonitorError, match="has no weight"):
        run_on_platform(rows, WEIGHT_COLUMN_NAME="w")


def test_weight_that_is_often_missing_in_a_small_reference_is_left_out():
    rows = ROWS.assign(w=1 + 9 * ROWS.score)
    result = run_on_platform(rows, changes={"w": {"role": "weight"}}, reference=rows.assign(w=rows.w.shift(60))[:300])
    assert result["SEN_overall"] == approx(SENSITIVITY) and "too often missing" in join_notes(result)


def test_too_many_figures_name_the_schemas_segments():
    with pytest.raises(MonitorError, match="schema gave SEGMENT_COLUMNS: 'gender'"):
        run_on_platform(ROWS.assign(gender=ROWS.index % 150), BINS_TO_CALC="h")


def write_late_field(path, late):
    """One that begins far beyond the opening of the file."""
    records = ROWS.sort_values("Date").assign(inputs=[{"kind": "a"}] * len(ROWS)).to_dict("records")
    records[-300:] = [{**record, **late} for record in records[-300:]]
    path.write_text("\n".join(map(json.dumps, records)) if path.suffix == ".jsonl" else json.dumps(records))
    return path


@pytest.mark.parametrize("file", ["rows.jsonl", "rows.json"])
def test_wildcard_covers_fields_that_begin_late(tmp_path, file):
    path = write_late_field(tmp_path / file, {"channel": "app", "inputs": {"device": "phone"}})
    monitored = {row["column"] for row in run_monitor(path, DRIFT_COLUMNS="*")["likeness"]}
    assert {"channel", "inputs.kind", "inputs.device"} <= monitored


def test_only_a_wildcard_looks_through_every_field(tmp_path):
    path = write_late_field(tmp_path / "rows.jsonl", {})
    path.write_text(path.read_text() + "\n" + json.dumps({f"key {number}": 1 for number in range(10_000)}))
    assert run_monitor(path)["SEN_overall"] == approx(SENSITIVITY)
    with pytest.raises(MonitorError, match="over 10,000 fields"):
        run_monitor(path, SEARCH_COLUMNS="*")


def test_special_values_of_the_job_and_of_the_schema_are_merged():
    rows = ROWS.assign(lab=np.resize([-1, -2, 5, 7], len(ROWS)))
    changes = {"lab": {"specialValues": [{"values": [-1]}]}}
    result = run_on_platform(rows, changes=changes, SPECIAL_VALUES={"LAB": [-2]}, NUMERIC_AGGS_TO_CALC={"lab": "mean"})
    assert result["lab_mean_overall"] == 6


def test_wildcard_accepts_intervals_and_durations():
    rows = ROWS.assign(band=pd.cut(ROWS.patient_age, 4), stay=pd.to_timedelta(ROWS.index % 5, unit="D"))
    assert {"band", "stay"} <= {row["column"] for row in run_monitor(rows, DRIFT_COLUMNS="*")["likeness"]}


def test_private_field_appears_only_if_a_parameter_names_it():
    rows = ROWS.assign(gender="Person " + ROWS.site).drop(columns="site")
    rows.loc[(rows.gender == "Person East") & (rows.Date > "2023-06"), "score"] = 0
    changes = {"gender": {"pii": True}, "patient_age": {"phi": True}}
    for parameters in ({}, {"DRIFT_COLUMNS": "*", "SEARCH_COLUMNS": "*"}):
        result = run_on_platform(rows, changes=changes, ALERT_METHOD="changepoint", **parameters)
        assert "Person" not in json.dumps(result) and "patient_age_mean_overall" not in result
        assert "pii or phi" in join_notes(result)
    for parameter in ("SEGMENT_COLUMNS", "SEARCH_COLUMNS"):
        assert "Person East" in json.dumps(
            run_on_platform(rows, changes=changes, ALERT_METHOD="changepoint", **{parameter: ["gender"]})
        )


def test_private_field_is_not_suggested():
    rows = ROWS.assign(outcome=np.where(TRUTH, "HIV", "clear")).drop(columns="label")
    with pytest.raises(MonitorError) as caught:
        run_on_platform(rows, changes={"outcome": {"phi": True}})
    assert "HIV" not in str(caught.value)
