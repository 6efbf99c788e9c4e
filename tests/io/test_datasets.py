"""Several paths, or a directory, are one table. No row is lost or counted twice."""

import gzip
import json
from functools import lru_cache
from itertools import cycle

import numpy as np
import pandas as pd
import pytest
from helpers import assert_results_close, get_error_message, make_predictions, run_monitor

from binned_metrics import MonitorError, calculate_binned_metrics

pytestmark = pytest.mark.filterwarnings("error")

ROWS = make_predictions(120, day_count=100).assign(
    Date=lambda rows: rows.Date.dt.strftime("%Y-%m-%d"), site=np.resize(["01", "1", "a/b"], 120)
)
JOB = {"SEGMENT_COLUMNS": ["site"], "BINS_TO_CALC": ["MS"], "ALERT_METHOD": "none"}


def write_table(rows, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".parquet" in path.name or not path.suffix:
        pytest.importorskip("pyarrow")
        rows.to_parquet(path, index=False)
    elif ".json" in path.name:
        rows.to_json(path, orient="records", lines=True)
    else:
        rows.to_csv(path, index=False)
    return path


@lru_cache(maxsize=None)
def get_expected_result():
    return run_monitor(ROWS, **JOB)


def join_notes(result):
    return " ".join(row["note"] for row in result["notes"])


@pytest.mark.parametrize("ending", [".csv", ".csv.gz", ".jsonl", ".parquet", ""])
def test_parts_are_matched_by_their_columns_names(tmp_path, ending):
    write_table(ROWS[:50], tmp_path / f"a{ending}")
    write_table(ROWS[50:50], tmp_path / f"b{ending}")
    write_table(ROWS[50:].iloc[:, ::-1].rename(columns=str.upper), tmp_path / "later" / f"c{ending}")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".a.crc").write_text("crc")
    assert_results_close(run_monitor(tmp_path, **JOB), get_expected_result())


def test_a_list_may_mix_formats_and_a_file_named_twice_counts_once(tmp_path):
    paths = [write_table(ROWS[:50], tmp_path / "a.csv"), write_table(ROWS[50:], tmp_path / "b.jsonl")]
    (tmp_path / "empty.csv").touch()
    assert_results_close(run_monitor([*paths, str(paths[0]), tmp_path / "empty.csv"], **JOB), get_expected_result())


def test_a_pattern_names_several_files(tmp_path):
    for name, rows in {"week1.csv": ROWS[:50], "week2.csv": ROWS[50:], "other.csv": ROWS}.items():
        write_table(rows, tmp_path / name)
    assert run_monitor(tmp_path / "week*.csv")["rows_total"] == 120
    assert "There is no file" in get_error_message(tmp_path / "month*.csv")


@pytest.mark.parametrize("ending", [".csv", ".jsonl", ".parquet"])
def test_the_keys_of_directories_keep_their_text(tmp_path, ending):
    for site, rows in ROWS.groupby("site"):
        write_table(rows.drop(columns="site"), tmp_path / f"site={site.replace('/', '%2F')}" / f"part{ending}")
    assert_results_close(run_monitor(tmp_path, **JOB), get_expected_result())


def test_a_column_that_only_later_files_have_is_null_before_and_noted(tmp_path):
    write_table(ROWS[:50].drop(columns="patient_age"), tmp_path / "a.csv")
    write_table(ROWS[50:], tmp_path / "b.csv")
    result = run_monitor(tmp_path)
    assert result["patient_age_mean_overall"] == pytest.approx(ROWS.patient_age[50:].mean())
    assert "'patient_age' is missing in 1 file without it: 'a.csv'" in join_notes(result)


def test_a_file_without_the_label_is_rejected_unless_json_left_out_its_nulls(tmp_path):
    first, later = write_table(ROWS[:50], tmp_path / "a.csv"), ROWS[50:].drop(columns="label")
    assert "b.csv has no column 'label'" in get_error_message([first, write_table(later, tmp_path / "b.csv")])
    assert run_monitor([first, write_table(later, tmp_path / "b.jsonl")])["rows_unlabelled"] == 70
    (tmp_path / "c.json").write_text(json.dumps([{"status": "ok"}]))
    assert "c.json has no column 'Date'" in get_error_message([first, tmp_path / "c.json"])


def test_everything_that_is_skipped_is_named_in_a_note(tmp_path):
    write_table(ROWS[:50], tmp_path / "a.csv")
    write_table(ROWS[50:], tmp_path / "a.csv.1")
    for name in ("a.csv.bak", "_a.csv", ".b.csv", "README.txt", "_2022/c.csv", "old/_2021/c.csv"):
        write_table(ROWS, tmp_path / name)
    result = run_monitor(tmp_path)
    assert result["rows_total"] == 120
    assert "'.b.csv', 'README.txt', '_2022', '_a.csv', 'a.csv.bak', 'old/_2021'" in join_notes(result)


def test_absolute_and_relative_paths_give_the_same_partition_columns(tmp_path, monkeypatch):
    directory = tmp_path / "env=prod" / "logs"
    write_table(ROWS, directory / "a.csv")
    monkeypatch.chdir(directory)
    results = [run_monitor(path, SEGMENT_COLUMNS=["env"]) for path in (directory, ".", "../logs")]
    assert results[0] == results[1] == results[2] and results[0]["segments"][0]["segment"] == "prod"


@pytest.mark.parametrize("date_format, cut", [("%d/%m/%Y", 10), ("%m/%d/%y", 115), ("%Y%m%d", 10), ("%d %b %Y", 115)])
def test_each_file_may_write_times_and_numbers_in_a_different_format(tmp_path, date_format, cut):
    rows = ROWS.assign(patient_age=ROWS.patient_age + 0.125)
    write_table(rows[:cut], tmp_path / "a.csv")
    resaved = rows.assign(Date=pd.to_datetime(rows.Date))[cut:]
    resaved.to_csv(tmp_path / "b.csv", index=False, sep=";", decimal=",", date_format=date_format)
    result, expected = run_monitor(tmp_path, **JOB), run_monitor(rows, **JOB)
    assert_results_close({**result, "notes": None}, {**expected, "notes": None})
    assert "some files were read with a decimal comma" in join_notes(result)


def test_a_file_whose_days_could_be_months_asks_for_its_format_alone(tmp_path):
    write_table(ROWS, tmp_path / "a.csv")
    write_table(ROWS[:2].assign(Date=["03/05/2022", "04/05/2022"]), tmp_path / "b.csv")
    assert "Set TIMESTAMP_FORMAT to '%d/%m/%Y' or '%m/%d/%Y'" in get_error_message(tmp_path)
    result = run_monitor(tmp_path, TIMESTAMP_FORMAT="%d/%m/%Y")
    assert (result["rows_used"], result["lastPredictionDate"]) == (122, "2022-05-04")


def test_two_files_whose_times_are_open_in_different_ways_are_named(tmp_path):
    write_table(ROWS.assign(Date="13/05/2022"), tmp_path / "a.csv")
    write_table(ROWS[:2].assign(Date=[202214, 202215]), tmp_path / "b.csv")
    assert "b.csv write the times in 'Date' differently" in get_error_message(tmp_path)


def test_a_file_whose_numbers_read_both_ways_follows_the_files_with_its_separator(tmp_path):
    write_table(ROWS[:40].assign(patient_age=2.5), tmp_path / "a.csv")
    ROWS[40:80].assign(patient_age="2,5").to_csv(tmp_path / "b.csv", index=False, sep=";")
    ROWS[80:].assign(patient_age="1.000").to_csv(tmp_path / "c.csv", index=False, sep=";")
    assert run_monitor(tmp_path)["patient_age_mean_overall"] == pytest.approx(335)


def test_a_file_with_a_different_time_format_is_read_in_the_jobs_zone(tmp_path):
    write_table(ROWS.assign(Date="13/05/2022"), tmp_path / "a.csv")
    write_table(ROWS[:5].assign(Date="2022-05-31T23:00:00Z"), tmp_path / "b.csv")
    assert run_monitor(tmp_path, TIMEZONE="Asia/Tokyo")["lastPredictionDate"].startswith("2022-06-01")


LOG = make_predictions(3000, day_count=40).sort_values("Date", ignore_index=True)
DAILY = LOG.assign(Date=LOG.Date.dt.strftime("%Y-%m-%d"))
CLASSES_ONLY = DAILY[["Date", "label", "score"]]


def split_by_site(rows):
    return [part for _, part in rows.groupby(LOG.site)]


OVERLAPPING = {
    "a copy": [DAILY, DAILY],
    "three copies": [CLASSES_ONLY] * 3,
    "parts by time": [rows.astype({"Date": str}) for rows in (LOG, LOG[:1000], LOG[1000:])],
    "one part of a shuffled table": [DAILY.sample(frac=1, random_state=0), split_by_site(DAILY)[0]],
    "rolling windows": [DAILY[:2000], DAILY[1700:]],
    "classes only, by time": [CLASSES_ONLY, CLASSES_ONLY[DAILY.Date < "2022-01-08"]],
    "classes only, by site": [CLASSES_ONLY, *split_by_site(CLASSES_ONLY)],
    "integers and floats": [DAILY.astype({"patient_age": float}), DAILY[2000:]],
}


@pytest.mark.parametrize("case, suffix", list(zip(OVERLAPPING, cycle([".csv", ".jsonl", ".parquet"]))))
def test_files_that_repeat_rows_are_rejected(tmp_path, case, suffix):
    for name, rows in zip(["all", "b", "c", "d"], OVERLAPPING[case]):
        write_table(rows, tmp_path / f"{name}{suffix}")
    message = get_error_message(tmp_path)
    assert f"all{suffix}" in message and "count twice" in message


def test_repeated_rows_are_rejected_with_decimal_commas_and_in_a_reference_without_timestamps(tmp_path):
    for name, rows in {"all.csv": DAILY, "b.csv": DAILY[2000:]}.items():
        rows.drop(columns="Date").to_csv(tmp_path / name, index=False, sep=";", decimal=",")
    with pytest.raises(MonitorError, match="count twice"):
        run_monitor(DAILY, tmp_path, PROBABILITY_COLUMN_NAME="probability")


def test_long_files_that_overlap_late_are_rejected(tmp_path):
    rows = (
        make_predictions(6000, day_count=40)
        .sort_values("Date")
        .assign(Date=lambda rows: rows.Date.dt.strftime("%Y-%m-%d"))
    )
    write_table(rows[:3500], tmp_path / "a.csv")
    write_table(rows[3200:], tmp_path / "b.csv")
    assert "b.csv repeats rows of" in get_error_message(tmp_path)


DAYS = pd.date_range("2020-01-01", periods=400).strftime("%Y-%m-%d")
DISJOINT = {
    "sites with classes only": split_by_site(CLASSES_ONLY),
    "many small parts": [CLASSES_ONLY[:1000][index::10] for index in range(10)],
    "one row a day, nearly always negative": [
        pd.DataFrame({"Date": DAYS, "label": np.arange(400) % period == 0, "score": "NO"}) for period in (97, 89)
    ],
    "one row, many times": [pd.concat([DAILY[:1]] * 500)] * 2,
    "two models that agree": [DAILY.assign(model="a"), DAILY.assign(model="b")],
    "the same cases on other days": [DAILY.assign(Date="2024-01-01"), DAILY.assign(Date="2024-01-02")],
}


@pytest.mark.parametrize("case", DISJOINT)
def test_files_whose_rows_are_equal_by_coincidence_are_read(tmp_path, case):
    for index, rows in enumerate(DISJOINT[case]):
        write_table(rows, tmp_path / f"{index}.csv")
    assert run_monitor(tmp_path, ALERT_METHOD="none")["rows_total"] == sum(map(len, DISJOINT[case]))


def test_a_word_stays_unreadable_in_a_file_with_a_different_decimal_separator(tmp_path):
    write_table(ROWS.assign(patient_age=1.5), tmp_path / "a.csv")
    ROWS[:3].assign(patient_age=["1,5", "1,5", "old"]).to_csv(tmp_path / "b.csv", index=False, sep=";")
    result = run_monitor(tmp_path)
    assert result["patient_age_mean_overall"] == 1.5 and "no readable number in 1 row" in join_notes(result)


@pytest.mark.parametrize("content", ["", "\n", '""\n', "\ufeff", "Date\n"])
def test_a_week_without_rows_preserves_the_result(tmp_path, content):
    write_table(ROWS, tmp_path / "a.csv")
    (tmp_path / "b.csv").write_text(content, encoding="utf-8")
    assert run_monitor(tmp_path, **JOB)["measures"] == get_expected_result()["measures"]


def test_a_row_without_a_header_is_not_taken_for_an_empty_week(tmp_path):
    write_table(ROWS, tmp_path / "a.csv")
    ROWS[:1].to_csv(tmp_path / "b.csv", index=False, header=False)
    assert "b.csv has no column 'Date'" in get_error_message(tmp_path)


def test_equal_files_in_different_partitions_are_read(tmp_path):
    for site in "AB":
        write_table(ROWS.drop(columns="site"), tmp_path / "sites" / f"site={site}" / "a.csv")
    assert run_monitor(tmp_path / "sites")["rows_total"] == 240


@pytest.mark.parametrize("given", ["", "*", "**/*.json"])
def test_an_earlier_result_is_left_out_and_data_with_such_a_name_is_not(tmp_path, given):
    (tmp_path / "a_metrics.json").write_text(json.dumps([run_monitor(ROWS)]))
    write_table(ROWS, tmp_path / "b_metrics.json")
    result = run_monitor(tmp_path / given)
    assert result["rows_total"] == 120 and "no part of the table: 'a_metrics.json'" in join_notes(result)
    assert "result of an earlier run" in get_error_message(tmp_path / "a_metrics.json")


def test_rows_that_may_be_saved_twice_in_a_directory_are_rejected(tmp_path):
    plain = write_table(ROWS, tmp_path / "a.csv")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(plain.read_bytes()))
    assert "count twice" in get_error_message(tmp_path)
    write_table(ROWS, tmp_path / "a.jsonl")
    assert "mixes formats" in get_error_message(tmp_path)


@pytest.mark.parametrize(
    "kind, log", [("Delta", "_delta_log/0.json"), ("Hudi", ".hoodie/x"), ("Iceberg", "metadata/v1.metadata.json")]
)
def test_a_versioned_table_is_rejected_by_name_from_any_of_its_directories(tmp_path, kind, log):
    table = tmp_path / "lake" / "table"
    parts = [table / "data" / "site=1" / name for name in ("old.parquet", "new.parquet")]
    for path in (*parts, table / log):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    for data in (table.parent, table, parts[0].parent, parts):
        assert kind in get_error_message(data)


def test_the_report_names_the_data_without_its_path(tmp_path):
    paths = [write_table(ROWS[:50], tmp_path / "weeks" / "a.csv"), write_table(ROWS[50:], tmp_path / "weeks" / "b.csv")]
    names = [
        calculate_binned_metrics(data)._findings.subject["Data"].split(", ")[0]
        for data in (paths[0], paths, tmp_path / "weeks")
    ]
    assert names == ["a.csv", "a.csv and 1 other", "weeks"]


def test_a_name_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    write_table(ROWS, tmp_path / "~rows.csv")
    assert run_monitor("~rows.csv")["rows_total"] == run_monitor("~/~rows.csv")["rows_total"] == 120


@pytest.mark.parametrize("kind", ["frame", "a.csv", "a.xlsx", "directory"])
def test_a_column_may_occur_twice_only_if_its_copies_agree(tmp_path, kind):
    def build_data(copy):
        rows = pd.concat([ROWS, copy], axis=1)
        if kind == "a.xlsx":
            pytest.importorskip("openpyxl")
            rows.to_excel(tmp_path / kind, index=False)
        elif kind == "directory":
            write_table(ROWS[:50], tmp_path / kind / "a.csv")
            write_table(rows[50:], tmp_path / kind / "b.csv")
        elif kind == "a.csv":
            write_table(rows, tmp_path / kind)
        return rows if kind == "frame" else tmp_path / kind

    copy = ROWS[["site", "patient_age", "probability"]]
    assert_results_close(run_monitor(build_data(copy.assign(probability=0)), **JOB), get_expected_result())
    assert "'site', and they differ" in get_error_message(build_data(copy.assign(site=[*ROWS.site[:-1], "x"])), **JOB)
