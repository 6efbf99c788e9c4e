"""Numbers in a table: their decimal separator, their notation, their dtype, and values that are not numbers."""

from decimal import Decimal
from functools import partial

import helpers
import numpy as np
import pandas as pd
import pytest
from helpers import get_error_message, get_timeline_points, make_confusion_rows
from pytest import approx

from binned_monitor.io import source

run_weekly = partial(helpers.run_monitor, ALERT_METHOD="none", BINS_TO_CALC=["W"])

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", 32)
    monkeypatch.setattr(source, "SAMPLE_ROW_COUNT", 4)


def join_notes(result):
    return " ".join(row["note"] for row in result["notes"])


def make_age_table(values, dtype=object):
    return make_confusion_rows(len(values), 0, 0, 0).assign(patient_age=pd.Series(values, dtype=dtype))


def compute_mean_age(rows, **parameters):
    return run_weekly(rows, **parameters)["patient_age_mean_overall"]


def write_ages(directory, ages, separator=";"):
    make_age_table(ages).to_csv(directory / "rows.csv", sep=separator, index=False)
    return directory / "rows.csv"


@pytest.mark.parametrize(
    "values, mean",
    [
        (["1.5", " 2.5 ", "+5", "-1e0"], 2),
        (["1,5", "2,5", "", "NA", None], 2),
        (["1,234.5", "765.5"], 1000),
        (["1.234,5", "1.000", "765,5"], 1000),
        (["1 234,5", "1\xa0000", "765,5"], 1000),
        (["\u22121", "1'001", ".5", "1.5E+0"], 250.5),
        (["20%", "1.1 %", "-5%", "1e2%"], 0.29025),
        (["12,5%", ".", "37,5%"], 0.25),
        (["(1,234.5)", "5.5-", "\uff11\uff12\uff14\uff10"], 0),
        ([b"1.5", np.float32(0.5), np.int8(1)], 1),
        (["0,125", "1,875"], 1),
        ([1.125, "2,5", 2.375], 2),
        ([Decimal("1.125"), Decimal("2.875"), pd.NA], 2),
        (["true", False, None, "TRUE", True], 0.75),
        (["1.000"] * 60 + ["0,5"] * 10 + ["1.000"] * 30, 900.05),
    ],
)
def test_numbers_are_read_however_they_are_written(values, mean):
    assert compute_mean_age(make_age_table(values)) == approx(mean)


@pytest.mark.parametrize(
    "text",
    [
        "unknown",
        "1_0",
        "4x5",
        "1.2.3",
        "12 34",
        "-",
        "(-1)",
        "1,2,3",
        "inf",
        np.inf,
        "9" * 400,
        pytest.param(10**400, id="huge"),
    ],
)
def test_text_among_numbers_is_missing_and_counted_but_not_quoted(text):
    result = run_weekly(make_age_table([2.5] * 99 + [text]))
    assert result["patient_age_mean_overall"] == 2.5
    assert "no readable number in 1 row" in join_notes(result)


def test_comma_that_could_separate_thousands_is_ambiguous_unless_another_column_tells():
    rows = make_age_table(["1,234", "2,000"])
    assert "'1,234'" in get_error_message(rows)
    both = {"patient_age": "sum", "dose": "sum"}
    assert run_weekly(rows.assign(dose="0.5"), NUMERIC_AGGS_TO_CALC=both)["patient_age_sum_overall"] == 3234
    assert run_weekly(rows.assign(dose="0,5"), NUMERIC_AGGS_TO_CALC=both)["patient_age_sum_overall"] == approx(3.234)
    assert "a comma thousands" in join_notes(run_weekly(rows.assign(dose="0.5"), NUMERIC_AGGS_TO_CALC=both))
    assert "a point thousands" in join_notes(
        run_weekly(make_age_table(["1.234"]).assign(dose="0,5"), NUMERIC_AGGS_TO_CALC=both)
    )


@pytest.mark.parametrize("common, rare, mean", [("5.029", "2,5", 5.029), ("10,069", "1,25", 10_069)])
@pytest.mark.parametrize("rare_count, separator", [(1, "\t"), (4, None)])
def test_few_rare_values_do_not_choose_the_decimal_separator(tmp_path, common, rare, mean, rare_count, separator):
    ages = [common] * 96 + [rare] * rare_count
    rows = write_ages(tmp_path, ages, separator) if separator else make_age_table(ages)
    assert "DECIMAL_MARK" in get_error_message(rows)
    result = run_weekly(rows, DECIMAL_MARK=".")
    assert result["patient_age_mean_overall"] == approx(mean)
    assert f"no readable number in {rare_count} row" in join_notes(result)


def test_rare_value_among_clear_ones_is_only_counted():
    result = run_weekly(make_age_table(["2,5"] + ["5.25", "5.125"] * 50))
    assert result["patient_age_mean_overall"] == 5.1875
    assert "no readable number in 1 row" in join_notes(result)


def test_rare_value_in_one_column_does_not_choose_the_separator_of_another():
    rows = make_age_table(["1.250"] * 100).assign(dose=["2,5"] + ["3"] * 99)
    assert compute_mean_age(rows, NUMERIC_AGGS_TO_CALC={"patient_age": "mean", "dose": "mean"}) == 1.25


@pytest.mark.parametrize("plain_rows", [1, 5000])
def test_points_that_could_separate_thousands_between_semicolons_are_ambiguous(tmp_path, plain_rows):
    path = write_ages(tmp_path, ["850"] * plain_rows + ["12.345"])
    assert "'12.345'" in get_error_message(path)
    for mark, value in ((",", 12_345), (".", 12.345)):
        assert compute_mean_age(path, DECIMAL_MARK=mark) == approx((850 * plain_rows + value) / (plain_rows + 1))


@pytest.mark.parametrize(
    "ages, mean", [(["1,250", "2"], 1.625), (["1.25", "2.125"], 1.6875), (["1,5", "1.000"], 500.75)]
)
def test_between_semicolons_a_comma_marks_decimals_unless_the_values_show_a_point(tmp_path, ages, mean):
    assert compute_mean_age(write_ages(tmp_path, ages)) == mean


def test_another_column_shows_the_separator_however_long_the_file(tmp_path):
    (tmp_path / "rows.csv").write_text("Date\tpatient_age\tdose\n" + "2024-01-10\t1.250\t0,5\n" * 100_000)
    job = {"METRICS_TO_CALC": [], "NUMERIC_AGGS_TO_CALC": {"patient_age": "mean", "dose": "mean"}}
    assert compute_mean_age(tmp_path / "rows.csv", **job) == 1250


def test_point_that_nothing_confirms_gets_a_note_until_the_separator_is_set():
    rows = make_age_table(["12.345", "850"])
    assert "DECIMAL_MARK" in join_notes(run_weekly(rows))
    assert "DECIMAL_MARK" not in join_notes(run_weekly(rows, DECIMAL_MARK="."))
    assert "DECIMAL_MARK" not in join_notes(run_weekly(make_age_table(["12.345", "8.5"])))


def test_column_that_is_unambiguous_keeps_its_separator_beside_a_given_one():
    assert compute_mean_age(make_age_table(["1.5", "2.5"]), DECIMAL_MARK=",") == 2


def test_drift_column_with_decimal_commas_and_a_rare_word_holds_numbers():
    rows = make_confusion_rows(100, 0, 0, 0)
    result = run_weekly(
        rows.assign(x=["1,5", "2,5"] * 49 + ["?", "?"]), rows.assign(x=[1.5, 2.5] * 50), DRIFT_COLUMNS=["x"]
    )
    assert (result["likeness"][0]["metric"], result["likeness"][0]["distance"]) == ("KS", 0)


def test_rare_word_does_not_make_na_a_value_to_count():
    rows = make_confusion_rows(100, 0, 0, 0).assign(dose=["1", "NA"] * 49 + ["2", "?"])
    assert run_weekly(rows, NUMERIC_AGGS_TO_CALC={"dose": "count"})["dose_count_overall"] == 51


@pytest.mark.parametrize(
    "convert",
    [lambda x: x.astype("float32"), lambda x: x.astype("float32").astype(float), lambda x: np.nextafter(x, 1)],
)
def test_long_fractions_that_differ_only_in_precision_are_no_drift(convert):
    rows, thirds = make_confusion_rows(90, 0, 0, 0), np.resize([1 / 3, 2 / 3, 1 / 7], 90)
    for one, other in ((thirds, convert(thirds)), (convert(thirds), thirds)):
        result = run_weekly(rows.assign(x=one), rows.assign(x=other), DRIFT_COLUMNS=["x"])
        assert result["likeness"][0]["distance"] == approx(0, abs=1e-12)


DOSES = [0.1, 0.2, 0.7] * 30
STORED_DOSES = {
    "float32": pd.Series(DOSES, dtype="float32"),
    "nullable": pd.Series(DOSES, dtype="Float32"),
    "category": pd.Series(DOSES).astype(str).astype("category"),
    "decimal": pd.Series([Decimal(f"{dose:.4f}") for dose in DOSES]),
    "text": pd.Series(DOSES).astype(str),
    "objects": pd.Series(DOSES, dtype=object),
    "float32 objects": pd.Series(list(map(np.float32, DOSES)), dtype=object),
}


@pytest.mark.parametrize("form", STORED_DOSES)
def test_number_is_the_same_whichever_type_holds_it(form):
    rows = make_confusion_rows(90, 0, 0, 0)
    job = {"DRIFT_COLUMNS": {"dose": "category"}, "SEGMENT_COLUMNS": ["dose"], "SEGMENT_BANDS": {"dose": [0.7]}}
    result = run_weekly(rows.assign(dose=STORED_DOSES[form]), rows.assign(dose=DOSES), **job)
    assert result["likeness"][0]["distance"] == approx(0, abs=1e-12)
    assert {row["segment"]: row["rows"] for row in result["segments"]} == {"<0.7": 60, ">=0.7": 30}


def test_probability_that_rounding_put_past_an_end_is_that_end():
    job = {"PROBABILITY_COLUMN_NAME": "p", "METRICS_TO_CALC": ["BRIER"]}
    assert run_weekly(make_confusion_rows(1, 0, 0, 1).assign(p=[1.0000001, -1e-9]), **job)["BRIER_overall"] == 0
    assert "'1.01'" in get_error_message(make_confusion_rows(1, 0, 0, 1).assign(p=[1.01, 0]), **job)


@pytest.mark.parametrize("dtype", ["int64", "float32", "Int64", str, object, "category"])
def test_special_value_is_missing_whichever_type_holds_it(dtype):
    special = -9999 if dtype in (str, "category") else "-9999.00"
    rows = make_age_table([40, 60, -9999] * 20, "int64").astype({"patient_age": dtype})
    result = run_weekly(rows, SPECIAL_VALUES={"Patient Age": [special, "unknown"]})
    assert result["patient_age_mean_overall"] == 50
    assert "no readable number" not in join_notes(result)


def test_special_values_are_missing_in_labels_segments_and_times():
    rows = make_confusion_rows(60, 0, 0, 0).assign(label=[1, 1, -1] * 20, site=["a", "none given"] * 30)
    rows.loc[0, "Date"] = "2099-12-31"
    special = {"label": [-1], "site": ["None given"], "Date": ["2099-12-31"]}
    for dates in (rows.Date, pd.to_datetime(rows.Date)):
        result = run_weekly(
            rows.assign(Date=dates), SPECIAL_VALUES=special, SEGMENT_COLUMNS=["site"], MIN_SEGMENT_ROWS=1
        )
        assert (result["rows_without_time"], result["rows_unlabelled"]) == (1, 20)
        assert {row["segment"] for row in result["segments"]} == {"a", "(missing)"}


def get_daily_maxima(values, dtype=object):
    """Return each of values as the monitor reads it, by giving each its own day."""
    rows = make_age_table(values, dtype).assign(Date=pd.date_range("2024-01-01", periods=len(values)))
    result = run_weekly(rows, METRICS_TO_CALC=[], NUMERIC_AGGS_TO_CALC={"patient_age": "max"}, BINS_TO_CALC=["D"])
    return list(get_timeline_points(result, "patient_age_max", "daily").values())


@pytest.mark.parametrize("template", ["{!r}", "{:e}", "{:,.2f}", "{:.25f}"])
def test_text_gives_the_float_that_python_reads(template):
    random = np.random.default_rng(0)
    texts = [template.format(float(x)) for x in random.normal(size=100) * 10.0 ** random.integers(-8, 12, 100)]
    assert get_daily_maxima(texts) == [float(text.replace(",", "")) for text in texts]


def test_percentage_equals_the_float_of_its_fraction():
    assert get_daily_maxima(["1.1%", "57%"]) == [0.011, 0.57]


def test_float32_equals_the_number_that_it_prints_as():
    random = np.random.default_rng(0)
    values = (random.normal(size=200) * 10.0 ** random.integers(-12, 6, 200)).astype(np.float32)
    assert get_daily_maxima(values, "float32") == [float(str(value)) for value in values]


@pytest.mark.parametrize("text", ["90-", "12%", "(3)"])
def test_rare_notation_is_not_a_number_even_if_it_fills_the_sample(text, monkeypatch):
    monkeypatch.setattr(source, "SAMPLE_ROW_COUNT", 3)
    result = run_weekly(make_age_table([text] * 3 + ["50"] * 61))
    assert result["patient_age_mean_overall"] == 50
    assert "no readable number in 3 rows" in join_notes(result)


def test_rare_negative_amount_of_money_is_a_number():
    assert compute_mean_age(make_age_table(["1.00"] * 99 + ["99.00-"])) == 0
    assert compute_mean_age(make_age_table(["1.00"] * 80 + ["(4.00)"] * 19 + ["(4)"])) == 0


def test_text_in_the_default_column_drops_its_mean_unless_the_job_names_it():
    rows = make_age_table(["50"] * 9 + ["90+"])
    result = run_weekly(rows)
    assert "patient_age_mean_overall" not in result and "age bands" in join_notes(result)
    assert "'90+' in row 10" in get_error_message(rows, NUMERIC_AGGS_TO_CALC={"patient_age": "mean"})


def test_special_values_apply_to_probabilities_and_weights():
    rows = make_confusion_rows(2, 0, 0, 2).assign(p=[1, -1, 0.5, 0], w=[1, 1, 3, -9])
    job = {"PROBABILITY_COLUMN_NAME": "p", "WEIGHT_COLUMN_NAME": "w", "METRICS_TO_CALC": ["BRIER"]}
    result = run_weekly(rows, SPECIAL_VALUES={"p": [-1], "w": -9}, MAX_UNUSABLE_SHARE=0.5, **job)
    assert result["BRIER_overall"] == approx(3 * 0.25 / 4)


def test_special_values_for_an_absent_column_are_rejected():
    assert "no column 'pateint_age'" in get_error_message(make_age_table([1]), SPECIAL_VALUES={"pateint_age": [-1]})
