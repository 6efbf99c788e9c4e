"""Spark, classic and Connect, with Python workers that have the package only because it ships itself."""

import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import (
    PROJECT_DIRECTORY,
    assert_results_close,
    get_error_message,
    make_predictions,
    run_command_line,
    run_monitor,
)
from pytest import approx

from binned_metrics import MonitorError, calculate_binned_metrics, spark_metrics

sql = pytest.importorskip("pyspark.sql")
pytestmark = pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java")

SPARK_MAJOR_VERSION = int(sys.modules["pyspark"].__version__.split(".")[0])
HAS_CONNECT_SERVER = SPARK_MAJOR_VERSION >= 4
JOB = {
    "METRICS_TO_CALC": ["SEN", "MCC", "AUC", "BRIER"],
    "PROBABILITY_COLUMN_NAME": "probability",
    "SEGMENT_COLUMNS": ["site"],
    "NUMERIC_AGGS_TO_CALC": {"patient_age": ["mean", "std", "median", "nunique"]},
    "DRIFT_COLUMNS": ["probability", "site"],
}


@pytest.fixture(scope="module")
def connect_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def spark(connect_port, tmp_path_factory):
    """A classic session, whose JVM also serves Spark Connect on loopback."""
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "ui.enabled": "false",
        "driver.host": "127.0.0.1",
        "driver.bindAddress": "127.0.0.1",
        "sql.shuffle.partitions": "2",
        # The tables are small, so compiling and planning take most of the time.
        "driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "sql.codegen.wholeStage": "false",
        "sql.codegen.factoryMode": "NO_CODEGEN",
        "sql.adaptive.enabled": "false",
    }
    if HAS_CONNECT_SERVER:
        settings["plugins"] = "org.apache.spark.sql.connect.SparkConnectPlugin"
        settings["connect.grpc.binding.address"] = "127.0.0.1"
        settings["connect.grpc.binding.port"] = str(connect_port)
    builder = sql.SparkSession.builder.master("local[1]")
    for name, value in settings.items():
        builder = builder.config(f"spark.{name}", value)
    # The workers inherit this directory, from which they cannot import the package.
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("spark"))
        session = builder.getOrCreate()
    yield session
    session.stop()


@pytest.fixture(scope="module")
def connect_client(spark, connect_port):
    if not HAS_CONNECT_SERVER:
        pytest.skip("pyspark includes the Connect server from version 4")
    from pyspark.sql.connect.session import SparkSession

    session = SparkSession(f"sc://127.0.0.1:{connect_port}")
    yield session
    session.client.close()


@pytest.fixture
def connect(connect_client, monkeypatch):
    # This is how pyspark.sql.functions chooses between the two kinds of session.
    monkeypatch.setenv("SPARK_CONNECT_MODE_ENABLED", "1")
    return connect_client


def load_as_text(spark, rows, path):
    rows.to_csv(path, index=False)
    return spark.read.csv(str(path), header=True)


def make_asset(path, role="BASELINE_DATA", form="CSV"):
    return {"fileUrl": path.as_uri(), "assetRole": role, "fileFormat": form}


def test_partitions_of_text_give_the_in_memory_result(connect, tmp_path):
    odd = "a.b `c`; drop"
    rows = make_predictions().assign(Date=lambda r: r.Date.dt.strftime("%d/%m/%Y")).rename(columns={"site": odd})
    job = {**JOB, "SEGMENT_COLUMNS": [odd], "DRIFT_COLUMNS": [odd]}
    distributed = load_as_text(connect, rows, tmp_path / "rows.csv").repartition(2)
    # The time becomes the field of a struct, and the score occurs twice.
    nested = distributed.selectExpr("struct(Date as time) event", "*", "score")
    assert_results_close(run_monitor(nested, TIMESTAMP_COLUMN="event.time", **job), run_monitor(rows, **job))


def test_weights_entities_crossed_segments_data_alerts_and_search_give_the_in_memory_result(spark, tmp_path):
    random = np.random.default_rng(0)
    rows = make_predictions(30_000).assign(
        Date=lambda r: r.Date.dt.strftime("%Y-%m-%d"),
        weight=random.integers(1, 4, 30_000),
        patient=random.integers(0, 3000, 30_000),
        channel=random.choice(["app", "desk"], 30_000),
    )
    failing = (rows.Date > "2023-06") & (rows.channel == "app") & (rows.patient_age >= 60)
    lost = (rows.Date > "2023-11") & (rows.index % 10 > 0)
    rows = rows.assign(score=rows.score.mask(failing, "NO"))[~lost]
    rows.to_parquet(tmp_path / "rows.parquet", index=False)
    job = {
        "BINS_TO_CALC": ["W"],
        "WEIGHT_COLUMN_NAME": "weight",
        "ENTITY_COLUMN_NAME": "patient",
        "SEGMENT_COLUMNS": ["site & channel"],
        "SEARCH_COLUMNS": ["channel", "patient_age"],
        "REFERENCE_END": "2022-12-31",
    }
    expected = run_monitor(rows, **job)
    assert expected["subgroups"] and any(alert["kind"] == "data" for alert in expected["alerts"])
    assert_results_close(run_monitor(spark.read.parquet(str(tmp_path / "rows.parquet")), **job), expected, 1e-6)


def test_auc_past_the_exact_limit_is_within_its_bound_in_any_session_time_zone(spark, tmp_path):
    rows = make_predictions(200_000, day_count=2).assign(
        Date=lambda r: (r.Date + pd.Timedelta(days=363)).dt.tz_localize("UTC"),
        probability=lambda r: r.probability + np.arange(len(r)) * 1e-12,
    )
    rows.to_parquet(tmp_path / "rows.parquet", coerce_timestamps="us")
    spark.conf.set("spark.sql.session.timeZone", "Pacific/Auckland")
    job = {"METRICS_TO_CALC": ["AUC"], "PROBABILITY_COLUMN_NAME": "probability", "BINS_TO_CALC": ["YS"]}
    result = run_monitor(spark.read.parquet(str(tmp_path / "rows.parquet")).repartition(2), **job)
    assert result["AUC_overall"] == approx(run_monitor(rows, **job)["AUC_overall"], abs=1e-4)
    assert any("1e-4" in row["note"] for row in result["notes"])
    assert result["lastPredictionDate"].startswith("2022-12-31")


def test_an_executors_error_reaches_the_user_as_it_is(spark, tmp_path):
    rows = make_predictions()
    rows.loc[len(rows) - 1, "probability"] = 7
    assert get_error_message(load_as_text(spark, rows, tmp_path / "rows.csv"), **JOB) == get_error_message(rows, **JOB)


def test_a_frame_with_no_rows_is_a_result_that_says_so(spark, tmp_path):
    result = run_monitor(load_as_text(spark, make_predictions(10), tmp_path / "rows.csv").where("false"), **JOB)
    assert (result["status"], result["rows_total"]) == ("unknown", 0)


def run_runtime(spark, directory, parameters, inputs, model_assets=()):
    spark.conf.set("spark.binned_metrics.parameters", json.dumps(parameters))
    spark_metrics(inputs, [make_asset(directory / "out", form="JSON")], model_assets)
    (part,) = (directory / "out").glob("part-*")
    return json.loads(part.read_text())


def test_the_runtimes_entry_takes_two_tables_or_an_attached_reference(spark, tmp_path):
    sites, wards = np.resize(["01", "1"], 300), np.resize(['the "new", big one', 'a"', "b"], 300)
    before, after = (make_predictions(300, seed).assign(site=sites, ward=wards) for seed in (1, 2))
    # Spark escapes quotes with a backslash, and the directories site=01 and site=1 must stay two sites.
    as_text = spark.createDataFrame(after.astype(str).to_numpy().tolist(), list(after))
    as_text.write.partitionBy("site").csv(str(tmp_path / "after"), header=True)
    before.to_json(tmp_path / "before now.json", orient="records", lines=True, date_format="iso")
    job = {"SEGMENT_COLUMNS": ["site", "ward"], "DRIFT_COLUMNS": ["probability"], "BINS_TO_CALC": ["YS"]}
    monitored = make_asset(tmp_path / "after", "COMPARATOR_DATA")
    inputs = [make_asset(tmp_path / "before now.json", "TRAINING_DATA", "UNKNOWN"), monitored]
    expected = run_monitor(after, before, **job)
    assert_results_close(run_runtime(spark, tmp_path, job, inputs), expected)

    (tmp_path / "job_parameters.json").write_text(json.dumps(job))
    run_command_line(tmp_path, "after", "--reference", "before now.json", "--save-reference", "kept.json")
    job["REFERENCE_FILE"] = "kept.json"
    attached = run_runtime(spark, tmp_path, job, [monitored], [make_asset(tmp_path / "kept.json")])
    assert_results_close(attached["likeness"], expected["likeness"])


def test_outcomes_are_joined_as_in_memory(spark, tmp_path):
    rows = make_predictions(400).assign(case=np.arange(400) * 1e6)
    known = rows[["case", "label"]][:300].assign(case=lambda r: r.case.astype(int).astype(str))
    unmatched = pd.DataFrame({"case": ["007", None], "label": True})
    outcomes = pd.concat(
        [known, known[:9].assign(label=lambda r: r.label.astype(int)), known.assign(label="NA"), unmatched]
    )
    rows.drop(columns="label").to_parquet(tmp_path / "rows.parquet", coerce_timestamps="us")
    distributed = spark.read.parquet(str(tmp_path / "rows.parquet"))

    def run_with_outcomes(data, outcomes):
        return calculate_binned_metrics(data, {"JOIN_COLUMN_NAME": "case"}, outcomes=outcomes).to_modelop()

    expected = run_with_outcomes(rows.drop(columns="label"), outcomes)
    assert expected["rows_unlabelled"] == 100
    assert_results_close(
        run_with_outcomes(distributed, load_as_text(spark, outcomes, tmp_path / "outcomes.csv")), expected
    )
    conflicting = pd.concat([known, known[5:6].assign(label=lambda r: ~r.label)])
    with pytest.raises(MonitorError, match="different outcomes for 1 key in 'case'\\."):
        run_with_outcomes(distributed, load_as_text(spark, conflicting, tmp_path / "conflicting.csv"))


def test_vectors_maps_and_intervals(spark):
    from pyspark.ml.linalg import Vectors, VectorUDT

    rows = make_predictions(300).assign(Date=lambda r: r.Date.dt.strftime("%Y-%m-%d"))
    rows.loc[0, "probability"] = 0
    vectors = [Vectors.sparse(2, {0: 1.0}), *(Vectors.dense(1 - value, value) for value in rows.probability[1:])]
    schema = sql.types.StructType().add("Date", "string").add("label", "boolean").add("site", "string")
    records = list(zip(rows.Date, rows.label.tolist(), rows.site, vectors))
    frame = spark.createDataFrame(records, schema.add("probability", VectorUDT())).selectExpr(
        "Date",
        "label",
        "probability",
        "probability AS features",
        "map('site', site) AS tags",
        "make_dt_interval(1) AS delay",
        # Older versions of pyspark cannot give the schema of a DataFrame with these.
        *(["make_ym_interval(1, 2) AS term", "make_interval(1, 2, 3) AS age"] if SPARK_MAJOR_VERSION >= 4 else []),
    )
    job = {"METRICS_TO_CALC": ["BRIER"], "PROBABILITY_COLUMN_NAME": "probability", "NUMERIC_AGGS_TO_CALC": {}}
    result = run_monitor(frame.coalesce(1), SEGMENT_COLUMNS=["tags.site"], DRIFT_COLUMNS="*", **job)
    assert result["BRIER_overall"] == approx(np.mean((rows.probability - rows.label) ** 2))
    assert {row["segment"] for row in result["segments"]} == set(rows.site)


def test_missing_outcome_value_labels_predictions_that_have_no_event(spark, tmp_path):
    rows = make_predictions(300).assign(case=[None, *map(str, range(299))])
    predicted = load_as_text(spark, rows.drop(columns="label"), tmp_path / "rows.csv")
    events = rows.loc[rows.label, ["case", "label"]].dropna()
    job = {"JOIN_COLUMN_NAME": "case", "MISSING_OUTCOME_VALUE": 0, "METRICS_TO_CALC": ["ACC"]}
    result = calculate_binned_metrics(predicted, job, outcomes=events).to_modelop()
    assert result["rows_unlabelled"] == 1
    assert result["ACC_overall"] == approx((rows.label == (rows.score == "YES"))[1:].mean())


def test_inputs_whose_roles_do_not_tell_them_apart_are_rejected(tmp_path):
    inputs = [make_asset(tmp_path / "a.csv", "TRAINING_DATA"), make_asset(tmp_path / "b.csv", "BASELINE_DATA")]
    with pytest.raises(MonitorError, match="COMPARATOR_DATA"):
        spark_metrics(inputs, [make_asset(tmp_path / "out")], [])


def test_a_delta_asset_or_an_output_inside_an_input_is_rejected(spark, tmp_path):
    (tmp_path / "table" / "_delta_log").mkdir(parents=True)
    for output, expected in {"out": "Delta", "table/out": "inside an input"}.items():
        with pytest.raises(MonitorError, match=expected):
            spark_metrics([make_asset(tmp_path / "table", form="PARQUET")], [make_asset(tmp_path / output)], [])


def test_a_file_that_repeats_the_others_is_rejected(spark, tmp_path):
    rows, directory = make_predictions(100), tmp_path / "rows"
    directory.mkdir()
    for name, part in {"all": rows[::-1], "first": rows[:60], "second": rows[60:]}.items():
        part.to_csv(directory / f"{name}.csv", index=False)
    with pytest.raises(MonitorError, match=r"all\.csv repeats rows"):
        run_runtime(spark, tmp_path, {}, [make_asset(directory)])


@pytest.mark.parametrize("case", ["truncated", "missing", "inside the output"])
def test_a_bad_asset_is_named_and_nothing_is_written(spark, tmp_path, case):
    path = tmp_path / ("out/rows.csv" if case == "inside the output" else "rows.csv")
    if case == "truncated":
        path.write_text(make_predictions(50).to_csv(index=False)[:-12])
    spark.conf.set("spark.binned_metrics.parameters", "{}")
    with pytest.raises(MonitorError, match="out" if case == "inside the output" else "rows.csv"):
        spark_metrics([make_asset(path)], [make_asset(tmp_path / "out")], [])
    assert not (tmp_path / "out").exists()


def test_the_one_file_build_ships_its_embedded_modules(connect_client, connect_port, tmp_path):
    subprocess.run(
        [sys.executable, PROJECT_DIRECTORY / "tools" / "build_one_file.py", tmp_path / "monitor.py"], check=True
    )
    make_predictions(50).to_csv(tmp_path / "rows.csv", index=False)
    script = f"""
import monitor, pyspark.sql
spark = pyspark.sql.SparkSession.builder.remote("sc://127.0.0.1:{connect_port}").getOrCreate()
rows = spark.read.csv({str(tmp_path / "rows.csv")!r}, header=True)
print(monitor.calculate_binned_metrics(rows).to_modelop()["rows_used"])
"""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment).strip() == b"50"
