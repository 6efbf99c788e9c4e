"""Files as people and programs save them give the result of the table that they hold."""

import gzip
import json
import os
import re
import zipfile
from datetime import datetime
from functools import lru_cache

import numpy as np
import pandas as pd
import pytest
from helpers import assert_results_close, get_error_message, make_predictions, run_monitor

from binned_metrics import MonitorError, calculate_binned_metrics
from binned_monitor.io import arrow_tables, text_file

pytestmark = pytest.mark.filterwarnings("error")

ROWS = make_predictions(120, day_count=100).assign(
    Date=lambda rows: rows.Date.dt.strftime("%Y-%m-%d %H:%M:%S"),
    patient_age=lambda rows: rows.patient_age + 0.5,
    site=lambda rows: rows.site.map({"North": "NA", "South": "01", "East": "Zürich"}),
)
JOB = {
    "METRICS_TO_CALC": ["SEN", "AUC"],
    "PROBABILITY_COLUMN_NAME": "probability",
    "SEGMENT_COLUMNS": ["site"],
    "BINS_TO_CALC": ["MS"],
    "ALERT_METHOD": "none",
}


def format_csv(rows=ROWS, **options):
    return rows.to_csv(index=False, **options).replace("\r\n", "\n")


CSV = format_csv()
LINES = CSV.splitlines()
RECORDS = ROWS.to_json(orient="records", lines=True).splitlines()


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", 3001)
    monkeypatch.setattr(arrow_tables, "ROWS_AT_ONCE", 50)


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="rows.csv"):
        content = "\n".join(content) + "\n" if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_content


@lru_cache(maxsize=None)
def get_expected_result():
    return run_monitor(ROWS, **JOB)


def assert_as_in_memory(path, rows=ROWS, **parameters):
    expected = get_expected_result() if rows is ROWS else run_monitor(rows, **JOB, **parameters)
    assert_results_close(run_monitor(path, **JOB, **parameters), expected)


def replace_line(number, line):
    return [*LINES[: number - 1], line, *LINES[number:]]


QUOTED_ROWS = ROWS.assign(**{"free\ntext": np.resize(["a, b", 'said "no"', "two\nlines", "", "x;y"], len(ROWS))})
CSV_VARIANTS = {
    "tabs": format_csv(sep="\t"),
    "bars": format_csv(sep="|"),
    "semicolons": format_csv(sep=";"),
    "semicolons and decimal commas": format_csv(sep=";", decimal=","),
    "tabs and decimal commas": format_csv(sep="\t", decimal=","),
    "quoted decimal commas": format_csv(decimal=","),
    "everything quoted": "\ufeff" + format_csv(quoting=1),
    "quotes and spaces": format_csv(quoting=1).replace('","', '",  "'),
    "windows": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old mac": CSV.replace("\n", "\r"),
    "doubled line ends": CSV.replace("\n", "\r\r\n"),
    "no last line end": CSV.rstrip(),
    "titles": 'sep=,\nDate,2024-05-01\n"Export of label, score\n\n,,,,,\n' + CSV,
    "empty rows": CSV.replace("\n", '\n\n  \n,,,,,\n"",""\n', 70),
    "empty rows without quotes": CSV.replace("\n", "\n\n  \n,,,,,\n", 70),
    "trailing delimiter": CSV.replace("\n", ",\n"),
    "trailing delimiters below the header": [LINES[0], *(line + ", ," for line in LINES[1:])],
    "trailing delimiter in the header": replace_line(1, LINES[0] + ","),
    "leading delimiter": ["," + line for line in LINES],
    "spaces": CSV.replace(",", " , "),
    "quoted delimiters and line ends": format_csv(QUOTED_ROWS),
    "windows with quoted line ends": format_csv(QUOTED_ROWS).replace("\n", "\r\n"),
    "empty rows with every delimiter": CSV.replace("\n", '\n,,,,,\n , ,,,, \n"","","","","",""\n', 70),
    "quotes inside fields": [LINES[0] + ",height", *(line + ',5\'10" or  "so' for line in LINES[1:])],
    "Spark's quotes": [
        LINES[0] + ",remark",
        *map("{},{}".format, LINES[1:], ["fine"] * 60 + [r'"said \"no\", twice"', r'"5\""', r'"a, b\\"'] * 20),
    ],
    "Spark's quote before a delimiter": [LINES[0] + ",remark", *(line + r',"5\", wide"' for line in LINES[1:])],
    "a field that ends in a backslash": format_csv(ROWS.assign(a="C:\\", b='{"c": "\\"d\\""}'), quoting=1),
    "lines of prose with many commas": format_csv(
        ROWS.assign(remark="1, 2, 3\n12, High St, Flat 3, Leeds, UK, 5, 6, 7")
    ),
    "fields that end in a line end": format_csv(ROWS.assign(remark="a\n")),
    "row numbers and a trailing delimiter": [
        "id," + LINES[0],
        *(f"{row},{line}," for row, line in enumerate(LINES[1:])),
    ],
    "R's row names": [LINES[0], *(f'"{row}",{line}' for row, line in enumerate(LINES[1:], 1))],
}


@pytest.mark.parametrize("form", CSV_VARIANTS)
def test_a_way_of_saving_text_preserves_the_result(write_file, form):
    assert_as_in_memory(write_file(CSV_VARIANTS[form]))


@pytest.mark.parametrize("name", ["rows.csv.gz", "rows.csv.bz2", "rows.csv.xz", "rows.zip"])
def test_compression_preserves_the_result(tmp_path, name):
    ROWS.to_csv(tmp_path / name, index=False)
    assert_as_in_memory(str(tmp_path / name))


@pytest.mark.parametrize("orient, indent", [("records", 2), ("columns", 0), ("index", 2), ("split", 0), ("table", 0)])
def test_a_layout_of_json_preserves_the_result(write_file, orient, indent):
    assert_as_in_memory(write_file(ROWS.to_json(orient=orient, indent=indent), "rows.json"))


def test_json_records_may_lie_under_data_beside_other_keys(write_file):
    assert_as_in_memory(write_file(json.dumps({"count": 120, "data": list(map(json.loads, RECORDS))}), "rows.json"))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.ndjson", "ROWS.JSON", "rows.jsonl.gz"])
def test_json_lines_preserve_the_result(write_file, name):
    text = ("\ufeff" + "\r\n\r\n".join(RECORDS)).encode()
    assert_as_in_memory(write_file(gzip.compress(text) if name.endswith("gz") else text, name))


def test_a_key_that_only_late_records_hold_is_a_column(write_file):
    rows = ROWS.assign(patient_age=ROWS.patient_age.where(ROWS.index > 100))
    records = [json.dumps({k: v for k, v in row.items() if v == v}) for row in rows.to_dict("records")]
    assert_as_in_memory(write_file(records, "rows.jsonl"), rows)


@pytest.mark.parametrize(
    "column, early, late",
    [
        ("Date", "2024-01-31", "2024-02-29 23:30:00"),
        ("site", "Northern Territory", "007"),
    ],
)
def test_late_fields_need_not_look_like_early_ones(write_file, column, early, late):
    rows = ROWS.assign(**{column: [early] * 40 + [late] * 80})
    assert_as_in_memory(write_file(format_csv(rows)), rows)


def test_every_use_of_text_gives_the_result_in_memory(write_file):
    rows = ROWS.assign(Date=pd.to_datetime(ROWS.Date).dt.strftime("%Y day %j"), second=ROWS.score.to_numpy()[::-1])
    assert_as_in_memory(
        write_file(format_csv(rows)),
        rows,
        TIMESTAMP_FORMAT="%Y day %j",
        CHALLENGER_COLUMN_NAME="second",
        NUMERIC_AGGS_TO_CALC={"site": "nunique", "second": "count"},
        DRIFT_COLUMNS={"site": "category", "second": "category"},
        CORRELATION_COLUMNS=["patient_age", "probability"],
    )


@pytest.mark.parametrize("seed", range(2))
def test_blocks_never_end_inside_quoted_text(write_file, seed):
    random = np.random.default_rng(seed)
    remarks = ["".join(random.choice(list('a",\n '), random.integers(0, 12))) for _ in range(len(ROWS))]
    rows = ROWS.assign(remark=remarks, last=1)
    assert_as_in_memory(write_file(format_csv(rows, quoting=seed % 2)))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("writer", ["standard", "Spark"])
def test_backslashes_and_quotes_are_read_as_their_writer_meant(write_file, seed, writer):
    random = np.random.default_rng(seed)
    remarks = ["".join(random.choice(list('a",\n \\'), random.integers(0, 6))) for _ in range(len(ROWS))]
    if writer == "Spark":
        fields = [remark.replace("\\", "\\\\").replace('"', '\\"') for remark in remarks]
    else:
        fields = [remark.replace('"', '""') for remark in remarks]
    assert_as_in_memory(write_file([f"remark,{LINES[0]}", *map('"{}",{}'.format, fields, LINES[1:])]))


@pytest.mark.parametrize(("text", "line"), [(CSV, 122), (CSV[:-2], 121)], ids=["after a row", "in the last field"])
def test_a_zero_filled_end_of_file_is_rejected(write_file, text, line):
    assert f"line {line} ends in null characters" in get_error_message(write_file(text + "\0" * 512))


def test_a_late_block_determines_the_order_of_day_and_month(write_file):
    rows = ROWS.assign(Date=["03/04/2024"] * 119 + ["04/13/2024"])
    assert run_monitor(write_file(format_csv(rows)))["firstPredictionDate"] == "2024-03-04"


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize(
    "ages, total",
    [
        (["1.000"] * 60 + ["0,5"] * 60, 60030),
        (["0,5"] * 60 + ["1.000"] * 60, 60030),
        (["1"] * 40 + ["1.5"] * 79 + ["2,5"], 158.5),
    ],
)
def test_all_blocks_together_determine_the_decimal_separator(write_file, separator, ages, total):
    path = write_file(format_csv(ROWS.assign(patient_age=ages), sep=separator))
    assert run_monitor(path, NUMERIC_AGGS_TO_CALC={"patient_age": "sum"})["patient_age_sum_overall"] == total


def test_semicolons_imply_a_decimal_comma_unless_another_column_has_a_point(write_file):
    path = write_file(format_csv(ROWS.assign(patient_age="1,250"), sep=";"))
    assert run_monitor(path)["patient_age_mean_overall"] == 1.25
    assert "decimals or thousands" in get_error_message(path, **JOB)


def test_missing_values_and_a_repeated_header_are_counted(write_file):
    result = run_monitor(write_file([*LINES, LINES[0], "2022-02-01,,YES,0.5,,", "2022-02-01,NA,,0.5,NA,"]))
    counts = [result[f"rows_{part}"] for part in ("total", "without_time", "unrecognised", "unlabelled")]
    assert counts == [123, 1, 1, 1]


@pytest.mark.parametrize("name, content", [("a.csv", LINES[0]), ("a.json", "[]"), ("a.jsonl", "")])
def test_a_file_without_rows_is_no_error(write_file, name, content):
    assert run_monitor(write_file(content, name))["rows_total"] == 0


def append_remarks(remarks):
    return [line + "," + remarks.get(number, "text") for number, line in enumerate(LINES, 1)]


MALFORMED = {
    "truncated": ("rows.csv", CSV[:-20], "line 121 has"),
    "a long row": ("rows.csv", replace_line(90, LINES[89] + ",x"), "line 90 has 7 fields where 6"),
    "a long row and a short one": (
        "rows.csv",
        [*LINES[:89], LINES[89] + ",x", LINES[90].rsplit(",", 1)[0], *LINES[91:]],
        "line 90 has 7 fields where 6",
    ),
    "a row broken in two": (
        "rows.csv",
        replace_line(90, LINES[89].replace(",", "\n,", 1)),
        "line 90 has 1 field where",
    ),
    "two rows run together": ("rows.csv", [*LINES[:89], LINES[89] + LINES[90], *LINES[91:]], "line 90 has 11 fields"),
    "a short row beside a quoted delimiter": (
        "rows.csv",
        [line.replace(",gone", "") for line in append_remarks({90: "gone", 91: '"a,b"'})],
        "line 90 has 6 fields where 7",
    ),
    "a long row in windows": ("rows.csv", "\r\n".join(["Title", *replace_line(90, "a,b")]), "line 91 has 2 fields"),
    "a filled trailing field": (
        "rows.csv",
        [LINES[0], *append_remarks({**dict.fromkeys(range(200), ""), 90: "x"})[1:]],
        "line 90 has 7 fields where 6",
    ),
    "an open quote": ("rows.csv", append_remarks({90: '"text'}), "line 90 opens a quote"),
    "two unmatched quotes": ("rows.csv", append_remarks({90: '"text', 93: '"text'}), "line 90 opens a quote"),
    "unmatched quotes that pair up": (
        "rows.csv",
        append_remarks({40: '"big one', 93: '6 ft 2"'}),
        "line 40 opens a quote",
    ),
    "unmatched quotes among words": (
        "rows.csv",
        ["Date,label,score,x", *(f"1 Jan 24,Y,N,{x}" for x in ('"a', 'b"'))],
        "line 2",
    ),
    "a row above the header": ("rows.csv", ["Title", LINES[1], LINES[0], *LINES[2:]], "line 2 looks like a row"),
    "a narrower table above": (
        "rows.csv",
        [*(",".join(line.split(",")[:3]) for line in LINES[:9]), *LINES],
        "line 2 looks like a row",
    ),
    "a second header in another order": (
        "rows.csv",
        replace_line(90, LINES[0].replace("label,score", "score,label")),
        "line 90 is a header with the columns in another order",
    ),
    "lost line ends": ("rows.csv", "a," * 600_000, "more than 500,000 fields"),
    "ditto marks": ("rows.csv", append_remarks({90: '"', 91: '"'}), "line 90 opens a quote"),
    "unmatched quotes in the first column": (
        "rows.csv",
        [{90: '"a, b', 93: 'c"'}.get(number, "x") + "," + line for number, line in enumerate(LINES, 1)],
        "line 90 opens a quote",
    ),
    "a header without its last name": ("rows.csv", [LINES[0], *(line + ",x" for line in LINES[1:])], "line 2 has 7"),
    "unmatched quotes before a row without a time": (
        "rows.csv",
        [{41: ",,,,,,x"}.get(number, line) for number, line in enumerate(append_remarks({40: '"a', 44: 'b"'}), 1)],
        "line 40 opens a quote",
    ),
    "a quote that the last line leaves open": ("rows.csv", append_remarks({121: '"text'}), "line 121 opens a quote"),
    "not UTF-8": ("rows.csv", CSV.encode("cp1252"), "--encoding"),
    "not UTF-8 far down": ("rows.csv", CSV.encode() * 3 + b"\xe9", "--encoding"),
    "UTF-16": ("rows.csv", CSV.encode("utf-16"), "--encoding"),
    "empty": ("rows.csv", "\n", "is empty"),
    "gzip truncated": ("rows.csv.gz", gzip.compress(CSV.encode())[:-40], "cannot be read"),
    "not gzip": ("rows.csv.gz", CSV, "cannot be read"),
    "not xz": ("rows.csv.xz", CSV, "cannot be read"),
    "not zip": ("rows.zip", CSV, "cannot be read"),
    "a record truncated": ("rows.jsonl", "\n".join(RECORDS)[:-5], "line 120 is not"),
    "a line that is no record": ("rows.json", [*RECORDS[:70], "", "[1]", *RECORDS[70:]], "line 72 is not"),
    "JSON truncated": ("rows.json", "[\n" + ",\n".join(RECORDS)[:-5], "line 121 is not valid JSON"),
    "JSON that is no table": ("rows.json", "null", "is not a table"),
    "old Excel": ("rows.xls", CSV, "Save it as"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_file_is_rejected_by_name_and_line(write_file, case):
    name, content, expected = MALFORMED[case]
    message = get_error_message(write_file(content, name))
    assert name in message and expected in message


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_a_line_without_end_is_rejected(write_file, name):
    assert "line 1 has over 16 MiB" in get_error_message(write_file("x" * 17 * 2**20, name))


def test_a_list_saved_as_json_lines_is_read(write_file):
    assert_as_in_memory(write_file(ROWS.to_json(orient="records"), "rows.jsonl"))


def test_a_csv_holds_the_very_floats_of_its_frame(write_file):
    rows = ROWS.assign(dose=np.resize(np.random.default_rng(0).random(12), len(ROWS)))
    assert run_monitor(write_file(format_csv(rows)), rows, DRIFT_COLUMNS=["dose"])["likeness"][0]["distance"] == 0


def test_a_zip_of_several_files_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        archive.writestr("a.csv", CSV)
        archive.writestr("b.csv", CSV)
    assert "holds 2 files" in get_error_message(tmp_path / "rows.zip")


@pytest.mark.parametrize("path", ["absent.csv", CSV, "a\0b"], ids=["absent", "the text itself", "no name"])
def test_a_path_that_is_no_file_is_rejected(path):
    assert "There is no file" in get_error_message(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_rejected_as_it_cannot_be_read_twice(tmp_path):
    os.mkfifo(tmp_path / "rows.csv")
    assert "pipe" in get_error_message(tmp_path / "rows.csv")


def test_a_missing_column_lists_the_header_and_not_the_title(write_file):
    assert "'when', 'truth', 'said'" in get_error_message(write_file(["Export", "when;truth;said", "2024-01-01;1;1"]))


@pytest.mark.parametrize("name", ["rows.parquet", "rows.parquet.gzip"])
def test_parquet_preserves_the_result(tmp_path, name):
    pytest.importorskip("pyarrow")
    rows = ROWS.assign(Date=pd.to_datetime(ROWS.Date).dt.tz_localize("Asia/Tokyo"), site=ROWS.site.astype("category"))
    rows.set_index("Date").to_parquet(tmp_path / name, row_group_size=70)
    assert_as_in_memory(tmp_path / name)


@pytest.mark.parametrize("keys", [["site"], ["Date"], ["site", "score"]])
def test_a_directories_keys_are_columns(tmp_path, keys):
    pytest.importorskip("pyarrow")
    rows = ROWS.assign(Date=ROWS.Date.str[:8] + "01", site=ROWS.site.where(ROWS.site != "Zürich"))
    rows.to_parquet(tmp_path / "rows", partition_cols=keys)
    (tmp_path / "rows" / "_SUCCESS").touch()
    assert_as_in_memory(tmp_path / "rows", rows)


def test_a_directory_may_hold_the_only_column_needed_in_its_keys(tmp_path):
    pytest.importorskip("pyarrow")
    ROWS.assign(Date="2024-01-31").to_parquet(tmp_path / "rows", partition_cols=["Date"])
    assert run_monitor(tmp_path / "rows", METRICS_TO_CALC=[], NUMERIC_AGGS_TO_CALC={})["rows_total"] == 120


def test_the_year_9999_in_sparks_timestamps_is_a_placeholder(tmp_path):
    arrow, files = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    times = [datetime(2024, 1, 31)] * 39 + [datetime(9999, 12, 31)]
    rows = arrow.table({"Date": times, "label": [True] * 40, "score": ["YES"] * 40})
    files.write_table(rows, tmp_path / "rows.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    result = run_monitor(tmp_path / "rows.parquet")
    assert (result["rows_without_time"], result["firstPredictionDate"]) == (1, "2024-01-31")


def test_a_damaged_part_is_rejected_by_name(tmp_path):
    pytest.importorskip("pyarrow")
    assert "holds no CSV" in get_error_message(tmp_path)
    ROWS.to_parquet(tmp_path / "a.parquet")
    ROWS.drop(columns="label").to_parquet(tmp_path / "b.parquet")
    assert "b.parquet has no column 'label'" in get_error_message(tmp_path)
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-100])
    assert "b.parquet" in get_error_message(tmp_path)


def test_a_workbooks_table_is_found_under_titles_on_any_sheet(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Date", "of this export"])
    sheet = book.create_sheet("rows")
    for fields in (["Title"], [], [None, *ROWS.columns]):
        sheet.append(fields)
    for number, (time, *fields) in enumerate(ROWS.to_numpy().tolist()):
        sheet.append([None, datetime.fromisoformat(time) if number % 2 else time, *fields])
        if number % 50 == 0:
            sheet.append([" "])
    book.save(tmp_path / "rows.xlsx")
    assert_as_in_memory(tmp_path / "rows.xlsx")


def test_a_row_above_a_sheets_header_is_rejected(tmp_path):
    pytest.importorskip("openpyxl")
    lines = [ROWS.iloc[0].tolist(), list(ROWS), ROWS.iloc[1].tolist()]
    pd.DataFrame(lines).to_excel(tmp_path / "rows.xlsx", header=False, index=False)
    assert "line 1 of the sheet 'Sheet1' looks like a row" in get_error_message(tmp_path / "rows.xlsx")


def test_titles_with_dates_and_numbers_are_not_rows(write_file):
    titles = ["Exported,2024-05-03,by Ann", "From,2024-01-01,,", *["Rows,120,checked"] * 5]
    assert_as_in_memory(write_file([*titles, *LINES]))


def test_a_workbook_that_is_empty_or_damaged_is_rejected(tmp_path, write_file):
    pytest.importorskip("openpyxl").Workbook().save(tmp_path / "rows.xlsx")
    assert "rows.xlsx is empty" in get_error_message(tmp_path / "rows.xlsx")
    assert "cut.xlsx cannot be read" in get_error_message(
        write_file((tmp_path / "rows.xlsx").read_bytes()[:-100], "cut.xlsx")
    )


@pytest.fixture
def workbook(tmp_path):
    def write_content(hidden=(), **sheets):
        pytest.importorskip("openpyxl")
        with pd.ExcelWriter(tmp_path / "rows.xlsx") as book:
            for name, rows in sheets.items():
                rows.to_excel(book, sheet_name=name, index=False)
                book.sheets[name].sheet_state = "hidden" if name in hidden else "visible"
        return tmp_path / "rows.xlsx"

    return write_content


def test_sheet_name_chooses_among_sheets_that_fit(workbook):
    path = workbook(Template=ROWS[:0], Spring=ROWS[:50], Autumn=ROWS[50:].drop(columns="patient_age"))
    assert "sheets: 'Spring', 'Autumn'. Set SHEET_NAME" in get_error_message(path)
    assert run_monitor(path, SHEET_NAME="autumn")["rows_total"] == 70
    assert "no sheet 'Winter'" in get_error_message(path, SHEET_NAME="Winter")


def test_a_hidden_sheet_is_read_only_by_its_name(workbook):
    path = workbook(hidden=["Old"], New=ROWS[50:].drop(columns="patient_age"), Old=ROWS[:50])
    assert run_monitor(path)["rows_total"] == 70
    assert run_monitor(path, SHEET_NAME="Old")["rows_total"] == 50
    assert "hidden sheets: 'Old'" in get_error_message(workbook(hidden=["Old"], Cover=ROWS[["site"]], Old=ROWS))


def write_edited_workbook(path, edit_workbook):
    openpyxl = pytest.importorskip("openpyxl")
    ROWS.to_excel(path, index=False)
    workbook = openpyxl.load_workbook(path)
    edit_workbook(workbook)
    workbook.save(path)
    return path


@pytest.mark.parametrize("value", ["#REF!", "#DIV/0!", "=X1"])
def test_errors_are_unrecognised(tmp_path, value):
    def insert_values(workbook):
        for row_number in (2, 50, 121):
            workbook.active.cell(row_number, 2).value = value
        workbook.active["B3"] = None

    result = run_monitor(write_edited_workbook(tmp_path / "rows.xlsx", insert_values), MAX_UNUSABLE_SHARE=0.5)
    assert (result["rows_unrecognised"], result["rows_unlabelled"]) == (3, 1)


def test_a_row_of_uncalculated_formulas_is_counted_and_noted(tmp_path):
    path = write_edited_workbook(tmp_path / "rows.xlsx", lambda workbook: workbook.active.append(["=A2", "=B2", "=C2"]))
    result = run_monitor(path)
    assert (result["rows_total"], result["rows_without_time"]) == (121, 1)
    assert any("3 formulas with no stored value" in row["note"] for row in result["notes"])


@pytest.mark.parametrize("stored_text, expected_counts", [(b"<v></v>", (0, 1)), (b"", (1, 0))])
def test_formulas_give_their_stored_values(tmp_path, stored_text, expected_counts):
    def insert_formulas(workbook):
        workbook.active["B2"], workbook.active["B3"] = "=X1", "=X2"

    with zipfile.ZipFile(write_edited_workbook(tmp_path / "draft.xlsx", insert_formulas)) as draft:
        members = {name: draft.read(name) for name in draft.namelist()}
    sheet = "xl/worksheets/sheet1.xml"
    members[sheet] = re.sub(b'<c r="B2".*?</c>', b'<c r="B2" t="b"><f>X1</f><v>1</v></c>', members[sheet])
    members[sheet] = re.sub(b'<c r="B3".*?</c>', b'<c r="B3" t="str"><f>X2</f>%b</c>' % stored_text, members[sheet])
    with zipfile.ZipFile(tmp_path / "rows.xlsx", "w") as workbook:
        for name, content in members.items():
            workbook.writestr(name, content)
    result = run_monitor(tmp_path / "rows.xlsx")
    assert (result["rows_unrecognised"], result["rows_unlabelled"]) == expected_counts


def test_merged_ranges_keep_their_value_and_chart_sheets_are_ignored(tmp_path):
    def merge_sites(workbook):
        workbook.active.merge_cells("F2:F61")
        workbook.active.merge_cells("F62:F200")
        workbook.create_chartsheet("Chart").add_chart(pytest.importorskip("openpyxl.chart").BarChart())

    expected = ROWS.assign(site=np.repeat([ROWS.site[0], ROWS.site[60]], 60))
    assert_as_in_memory(write_edited_workbook(tmp_path / "rows.xlsx", merge_sites), expected)


@pytest.mark.parametrize("role", ["data", "reference", "outcomes"])
@pytest.mark.parametrize("name", ["rows.csv", "rows.xlsx"])
def test_the_first_row_of_a_headerless_file_is_not_quoted(tmp_path, name, role):
    rows = ROWS.assign(case=[f"Person {index}" for index in ROWS.index])
    headerless = rows[["case", "label"]] if role == "outcomes" else rows
    if name == "rows.xlsx":
        pytest.importorskip("openpyxl")
    getattr(headerless, "to_csv" if name == "rows.csv" else "to_excel")(tmp_path / name, header=False, index=False)
    parameters = {"JOIN_COLUMN_NAME": "case"} if role == "outcomes" else {}
    with pytest.raises(MonitorError, match="no header") as caught:
        calculate_binned_metrics(parameters=parameters, **{"data": rows, role: tmp_path / name})
    assert "Person" not in str(caught.value)


def test_small_parquet_row_groups_are_read_completely(tmp_path):
    pytest.importorskip("pyarrow")
    ROWS.to_parquet(tmp_path / "rows.parquet", row_group_size=7)
    assert_as_in_memory(tmp_path / "rows.parquet")
