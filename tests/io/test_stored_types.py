"""Parquet, Arrow, Polars and nested JSON give the values that were stored."""

import json
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from helpers import assert_results_close, get_error_message, make_predictions, run_command_line, run_monitor

from binned_monitor.io import json_files, text_file

ROWS = make_predictions(120, day_count=100).assign(Date=lambda rows: rows.Date.dt.strftime("%Y-%m-%d"))
SITES = ["North", "South", "East"]
JOB = {
    "METRICS_TO_CALC": ["SEN", "AUC"],
    "PROBABILITY_COLUMN_NAME": "probability",
    "SEGMENT_COLUMNS": ["site"],
    "BINS_TO_CALC": ["MS"],
    "ALERT_METHOD": "none",
}


@pytest.fixture
def arrow():
    pytest.importorskip("pyarrow.parquet")
    return pytest.importorskip("pyarrow")


@pytest.fixture(params=["in memory", "Parquet"])
def store_columns(request, arrow, tmp_path):
    """The rows with some columns replaced, as an Arrow table or as its file."""

    def build_table(**columns):
        table = arrow.table({**{name: ROWS[name].tolist() for name in ROWS}, **columns})
        if request.param == "in memory":
            return table
        arrow.parquet.write_table(table, tmp_path / "rows.parquet")
        return tmp_path / "rows.parquet"

    return build_table


def test_decimals_are_the_nearest_floats(arrow, store_columns):
    def convert_to_decimals(values):
        return arrow.array([Decimal(str(value)) for value in values], arrow.decimal128(38, 18))

    data = store_columns(
        probability=convert_to_decimals(ROWS.probability), label=convert_to_decimals(ROWS.label.astype(int))
    )
    assert_results_close(run_monitor(data, **JOB), run_monitor(ROWS, **JOB))
    assert run_monitor(data, ROWS, DRIFT_COLUMNS=["probability"])["likeness"][0]["distance"] == 0


@pytest.mark.parametrize("kind", ["binary", "string_view"])
def test_any_type_of_text_is_text(arrow, store_columns, kind):
    if not hasattr(arrow, kind):
        pytest.skip("needs a newer pyarrow")
    texts = {name: arrow.array(list(map(str, ROWS[name].tolist())), getattr(arrow, kind)()) for name in ROWS}
    assert_results_close(run_monitor(store_columns(**texts), **JOB), run_monitor(ROWS, **JOB))


@pytest.mark.parametrize("kind", ["int64", "uint64", "decimal", "bytes"])
def test_long_identifiers_beside_a_null_stay_distinct(arrow, store_columns, kind):
    values, storage = {
        "int64": (range(2**60, 2**60 + 119), arrow.int64()),
        "uint64": (range(2**63, 2**63 + 119), arrow.uint64()),
        "decimal": (map(Decimal, range(10**30, 10**30 + 119)), arrow.decimal128(38, 0)),
        "bytes": ((uuid.UUID(int=2**127 + number).bytes for number in range(119)), arrow.binary()),
    }[kind]
    data = store_columns(account=arrow.array([None, *values], storage))
    assert run_monitor(data, NUMERIC_AGGS_TO_CALC={"account": "nunique"})["account_nunique_overall"] == 119


def test_text_that_parquet_stores_once_for_many_rows_preserves_the_result(arrow, tmp_path):
    rows = pd.concat([ROWS] * 20).assign(
        site=np.resize(["a", None, "01"], 2400), score=lambda r: r.score.map(str.encode)
    )
    rows.to_parquet(tmp_path / "rows.parquet", index=False, row_group_size=1500)
    assert_results_close(run_monitor(tmp_path / "rows.parquet", **JOB), run_monitor(rows, **JOB))


def test_a_date_in_the_year_9999_is_a_placeholder(arrow, store_columns):
    result = run_monitor(store_columns(Date=arrow.array(np.array([*ROWS.Date[1:], "9999-12-31"], "M8[D]"))))
    assert (result["rows_without_time"], result["firstPredictionDate"]) == (1, ROWS.Date[1:].min())


def test_periods_are_read_by_a_process_that_has_never_written_any(arrow, tmp_path):
    ROWS.assign(Date=pd.PeriodIndex(ROWS.Date, freq="M")).to_parquet(tmp_path / "rows.parquet")
    (result,) = json.loads(run_command_line(tmp_path, "rows.parquet", "--output", "-").stdout)
    assert result["firstPredictionDate"] == "2022-01-01"


def test_polars_frames_are_tables(arrow):
    polars = pytest.importorskip("polars")
    frame = polars.from_pandas(ROWS).with_columns(
        polars.col("Date").str.to_date(), polars.col("site").cast(polars.Categorical)
    )
    for data in (frame, frame.lazy()):
        assert_results_close(run_monitor(data, **JOB), run_monitor(ROWS, **JOB))
    assert run_monitor(frame.head(0), **JOB)["rows_total"] == 0
    assert "not a table" in get_error_message(frame["site"])


NESTED = [
    {
        "event": {"time": row.Date, "who": None if row.Index < 70 else {"site": row.site}},
        "label": row.label,
        "score": row.score,
    }
    for row in ROWS.itertuples()
]
NESTED_JOB = {
    "TIMESTAMP_COLUMN": "event.time",
    "SEGMENT_COLUMNS": ["event.who.site"],
    "BINS_TO_CALC": ["MS"],
    "ALERT_METHOD": "none",
}


@pytest.mark.parametrize("form", ["frame", "rows.json", "rows.jsonl", "rows.parquet", "arrow"])
def test_a_nested_field_is_named_by_its_dotted_path(tmp_path, form, monkeypatch):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 5000)
    frame, data = pd.DataFrame(NESTED), tmp_path / form
    if form.startswith("rows.json"):
        frame.to_json(data, orient="records", lines=form.endswith("l"))
    elif form == "rows.parquet":
        pytest.importorskip("pyarrow")
        frame.to_parquet(data)
    else:
        data = frame if form == "frame" else pytest.importorskip("pyarrow").Table.from_pylist(NESTED)
    assert_results_close(run_monitor(data, **NESTED_JOB), run_monitor(pd.json_normalize(NESTED), **NESTED_JOB))


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl"])
def test_json_that_is_nested_without_end_is_rejected(tmp_path, name):
    (tmp_path / name).write_text('{"a":' * 200_000 + "1" + "}" * 200_000)
    assert "nested too deeply" in get_error_message(tmp_path / name)


ODD_LINES = {
    "a number among text": '{"Date": "2022-01-05", "label": true, "score": "YES", "site": 7, "patient_age": "40"}',
    "a fraction among integers": '{"Date": "2022-01-05", "label": 1.0, "score": "NO", "site": "x", "patient_age": 4.5}',
    "NaN": '{"Date": "2022-01-05", "label": null, "score": "NO", "patient_age": NaN}',
    "a key twice": '{"Date": "2022-01-05", "label": true, "label": false, "score": "NO"}',
    "an offset": '{"Date": "2022-01-31T23:00:00-05:00", "label": true, "score": "NO"}',
    "half an emoji": '{"Date": "2022-01-05", "label": true, "score": "NO", "site": "\\ude00"}',
    "a long number": '{"Date": "2022-01-05", "label": true, "score": "NO", "patient_age": 123456789012345678901234}',
    "no fields": "{}",
    "blank": " ",
    "null": "null",
    "two records": '{"Date": "2022-01-05"} {"Date": "2022-01-06"}',
    "a list": '{"Date": "2022-01-05", "label": true, "score": "NO", "site": ["a"]}',
}


@pytest.mark.parametrize("odd", ODD_LINES)
def test_json_lines_give_the_same_with_pyarrow_as_without(arrow, tmp_path, monkeypatch, odd):
    lines = ROWS.to_json(orient="records", lines=True).splitlines()
    (tmp_path / "rows.jsonl").write_text("\n".join([*lines[:60], ODD_LINES[odd], *lines[60:]]))
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(json_files, "TYPE_SAMPLE_BYTES", 500)
    results = []
    for has_arrow in (True, False):
        monkeypatch.setattr(json_files, "HAS_ARROW", has_arrow)
        outcome = get_error_message if odd in ("null", "two records", "a list") else run_monitor
        results.append(
            outcome(tmp_path / "rows.jsonl", SEGMENT_COLUMNS=["site"], BINS_TO_CALC=["MS"], ALERT_METHOD="none")
        )
    assert_results_close(*results)


def test_long_identifiers_among_floats_in_json_lines_stay_distinct(tmp_path):
    accounts = pd.Series([0.5, *range(2**60, 2**60 + 119)], dtype=object)
    records = ROWS.assign(account=accounts).to_dict("records")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert (
        run_monitor(tmp_path / "rows.jsonl", NUMERIC_AGGS_TO_CALC={"account": "nunique"})["account_nunique_overall"]
        == 120
    )


def build_vector(elements, is_sparse):
    if not is_sparse:
        return {"type": 1, "size": None, "indices": None, "values": list(elements)}
    indices = [index for index, element in enumerate(elements) if element]
    return {"type": 0, "size": len(elements), "indices": indices, "values": [elements[index] for index in indices]}


def store_as(rows, layout, directory):
    if layout == "frame":
        return rows
    if layout.startswith("rows.json"):
        rows.to_json(directory / layout, orient="records", lines=layout.endswith("l"))
        return directory / layout
    table = pytest.importorskip("pyarrow").Table.from_pandas(rows)
    pytest.importorskip("pyarrow.parquet").write_table(table, directory / "rows.parquet")
    return table if layout == "arrow" else directory / layout


LAYOUTS = ["frame", "rows.json", "rows.jsonl", "rows.parquet", "arrow"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_spark_ml_vector_is_the_probability_of_class_1(tmp_path, layout):
    rows = ROWS.assign(probability=[np.nan, 0.0, 1.0, *ROWS.probability[3:]])
    vectors = [
        build_vector([1 - value, value], is_sparse=index < 9) if index else None
        for index, value in enumerate(rows.probability)
    ]
    data = store_as(rows.assign(probability=vectors), layout, tmp_path)
    assert_results_close(run_monitor(data, **JOB), run_monitor(rows, **JOB))


@pytest.mark.parametrize("layout", ["rows.jsonl", "rows.parquet"])
def test_the_elements_of_a_longer_vector_are_named_by_index(tmp_path, layout):
    rows = ROWS.assign(label=ROWS.site, score="East", a=ROWS.probability, b=0.0, c=1 - ROWS.probability)
    vectors = [build_vector([row.a, row.b, row.c], is_sparse=row.Index % 2) for row in rows.itertuples()]
    data = store_as(rows.assign(p=vectors), layout, tmp_path)
    results = [
        run_monitor(
            data, TASK="multiclass", METRICS_TO_CALC=["BRIER"], PROBABILITY_COLUMN_NAME=dict(zip(SITES, columns))
        )
        for columns in (["p.0", "p.1", "p.2"], "abc")
    ]
    assert results[0]["BRIER_overall"] == pytest.approx(results[1]["BRIER_overall"])
    assert "'p.0'" in get_error_message(store_as(ROWS.assign(p=vectors), layout, tmp_path), PROBABILITY_COLUMN_NAME="p")


def test_a_dotted_path_reaches_an_entry_of_a_map(arrow, store_columns):
    entries = [[("other", "x"), *[("site.name", site)] * (index > 5)] for index, site in enumerate(ROWS.site)]
    data = store_columns(tags=arrow.array(entries, arrow.map_(arrow.string(), arrow.string())))
    expected = ROWS.assign(**{"tags.site.name": ROWS.site.where(ROWS.index > 5)})
    assert_results_close(
        run_monitor(data, SEGMENT_COLUMNS=["tags.site.name"]), run_monitor(expected, SEGMENT_COLUMNS=["tags.site.name"])
    )
    assert "no column 'tags.ward'" in get_error_message(data, SEGMENT_COLUMNS=["tags.ward"])


@pytest.mark.parametrize("layout", LAYOUTS[:4])
def test_a_nested_field_that_starts_late_is_found(tmp_path, layout):
    rows = pd.concat([ROWS] * 100, ignore_index=True)
    extras = [{"a": 1, "age": 30} if index == 6000 else {"a": 1} for index in rows.index]
    job = {"NUMERIC_AGGS_TO_CALC": {"extra.age": "mean", "extra.a": "sum"}, "ALERT_METHOD": "none"}
    result = run_monitor(store_as(rows.assign(extra=extras), layout, tmp_path), **job)
    assert [value for key, value in result.items() if key.startswith("extra") and "overall" in key] == [12000, 30]


def test_json_documents_may_differ_in_their_nested_fields(tmp_path):
    early = [{**record, "event": {"time": record["event"]["time"]}} for record in NESTED[:70]]
    (tmp_path / "a.json").write_text(json.dumps(early))
    (tmp_path / "b.json").write_text(json.dumps(NESTED[70:]))
    assert_results_close(
        run_monitor(tmp_path, **NESTED_JOB)["segments"],
        run_monitor(pd.json_normalize(NESTED), **NESTED_JOB)["segments"],
    )


def test_the_wildcard_passes_over_intervals_maps_and_vectors(arrow):
    columns = {
        "interval": arrow.array([arrow.MonthDayNano([index % 3, 1, 0]) for index in range(120)]),
        "duration": arrow.array(range(120), arrow.duration("s")),
        "tags": arrow.array([[("a", 1)]] * 120, arrow.map_(arrow.string(), arrow.int8())),
        "features": arrow.array([build_vector([1.0, 2.0], is_sparse=False)] * 120),
    }
    table = arrow.table({**{name: ROWS[name].tolist() for name in ROWS}, **columns})
    result = run_monitor(table, table, DRIFT_COLUMNS="*", SEARCH_COLUMNS="*")
    monitored = {row["column"] for row in result["likeness"]}
    assert "patient_age" in monitored and not any(name.startswith(("tags", "features")) for name in monitored)
