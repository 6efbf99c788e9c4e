"""The ways in which the monitor reaches its users: the platform's loader, one file, a wheel, git and the notebook."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from xml.etree import ElementTree

import pandas as pd
import pytest
from helpers import PROJECT_DIRECTORY, assert_results_close, make_predictions, run_monitor

import binned_metrics
from tools.build_one_file import build_one_file, format_string_literal
from tools.make_sample import SAMPLE, make_sample

JOB = {
    "METRICS_TO_CALC": ["SEN", "F1", "AUC"],
    "PROBABILITY_COLUMN_NAME": "probability",
    "SEGMENT_COLUMNS": ["site"],
    "DRIFT_COLUMNS": ["patient_age"],
    "CORRELATION_COLUMNS": ["patient_age", "probability"],
    "ESTIMATE_WITHOUT_LABELS": True,
}
# As the platform does it: under another name, with no __file__ and no entry in sys.modules.
LOADER = """
import json, sys
for extra in ("pyarrow", "scipy", "sklearn", "matplotlib", "jinja2", "openpyxl", "pyspark"):
    sys.modules[extra] = None
import pandas
names = {"__name__": sys.argv[1]}
exec(compile(open("binned_metrics.py", encoding="utf-8").read(), "__model.py", "exec"), names)
names["init"]({"rawJson": json.dumps({"jobParameters": json.loads(sys.argv[3])})})
print(json.dumps(list(names["metrics"](pandas.read_csv(sys.argv[2]))), allow_nan=False))
"""


def run_process(*command, directory=None, **variables):
    environment = {**os.environ, "PYTHONPATH": "", **variables}
    process = subprocess.run(
        list(map(str, command)), cwd=directory, env=environment, capture_output=True, encoding="utf-8"
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize(("form", "name"), [("repository", "__main__"), ("one file", "__model")])
def test_the_platform_runs_it_with_only_pandas_and_numpy(tmp_path, form, name):
    directory, loader = PROJECT_DIRECTORY, LOADER
    make_predictions().to_csv(tmp_path / "rows.csv", index=False)
    if form == "one file":
        directory = tmp_path / "alone"
        directory.mkdir()
        (directory / "binned_metrics.py").write_text(build_one_file(), encoding="utf-8")
    stdout = run_process(
        sys.executable, "-c", loader, name, tmp_path / "rows.csv", json.dumps(JOB), directory=directory
    )
    assert_results_close(json.loads(stdout), [run_monitor(make_predictions(), **JOB)])


def test_the_platforms_markers_stand_in_one_file_only():
    markers = [f"# modelop.{name}\ndef {name}(" for name in ("init", "metrics")]
    sources = [
        path
        for pattern in ("*.py", "*.ipynb", "binned_monitor/**/*.py", "t*/*.py")
        for path in PROJECT_DIRECTORY.glob(pattern)
    ]
    for marker in markers:
        holders = [path.name for path in sources if marker.split("\n")[0] in path.read_text(encoding="utf-8")]
        assert holders == ["binned_metrics.py"]
        assert marker in (PROJECT_DIRECTORY / "binned_metrics.py").read_text(encoding="utf-8")
        assert build_one_file().count(marker) == 1


def test_each_init_starts_afresh_and_a_rejected_one_stops_the_job():
    binned_metrics.init({"rawJson": json.dumps({"jobParameters": {"METRICS_TO_CALC": ["PPV"]}})})
    with pytest.raises(binned_metrics.MonitorError):
        binned_metrics.init({"rawJson": "{"})
    with pytest.raises(binned_metrics.MonitorError, match="init"):
        next(binned_metrics.metrics(make_predictions()))
    binned_metrics.init()
    rows = make_predictions().astype({"Date": str})
    assert list(binned_metrics.metrics(rows)) == [run_monitor(rows)]


def test_the_sample_is_what_its_generator_makes():
    assert SAMPLE.stat().st_size < 1_500_000
    pd.testing.assert_frame_equal(
        pd.read_csv(SAMPLE, dtype={"label": str}).fillna(""), make_sample(), check_dtype=False
    )


def test_the_installed_command_works_outside_the_checkout(tmp_path):
    """pip builds a wheel from the git repository, so this covers both ways to install."""
    pytest.importorskip("hatchling")
    copy, pip = tmp_path / "copy", [sys.executable, "-m", "pip", "-q"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    shutil.copytree(
        PROJECT_DIRECTORY, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests", "docs", "dist", "*venv*")
    )
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-q", "--no-gpg-sign", "-m", "copy"]):
        run_process("git", *command, directory=copy)
    package = "git+" + copy.as_uri()
    run_process(*pip, "install", *offline, "--ignore-installed", "--prefix", tmp_path / "home", package)
    shutil.rmtree(copy, ignore_errors=True)
    paths = sysconfig.get_paths(vars={"base": str(tmp_path / "home"), "platbase": str(tmp_path / "home")})
    command = shutil.which("binned-metrics", path=paths["scripts"])
    stdout = run_process(command, "--report", "report.html", directory=tmp_path, PYTHONPATH=paths["purelib"])
    assert "Status: degraded" in stdout
    assert paths["purelib"] in stdout
    assert "<svg" in (tmp_path / "report.html").read_text(encoding="utf-8")


def list_dmn_failures(result):
    """Evaluate docs/thresholds.dmn, whose entries are "-", a string, or a comparison with an integer."""
    namespaces = {"": "https://www.omg.org/spec/DMN/20191111/MODEL/"}
    (table,) = ElementTree.parse(PROJECT_DIRECTORY / "docs" / "thresholds.dmn").findall("*/decisionTable", namespaces)
    assert table.get("hitPolicy") == "COLLECT"
    assert [output.get("name") for output in table.findall("output", namespaces)] == ["passes", "reason", "category"]
    inputs = table.findall("input/inputExpression", namespaces)
    values = [result[item.findtext("text", None, namespaces)] for item in inputs]
    assert [type(value) for value in values] == [{"string": str, "long": int}[item.get("typeRef")] for item in inputs]

    def matches_entry(entry, value):
        if comparison := re.fullmatch(r"([<>]) (\d+)", entry):
            return value < int(comparison[2]) if comparison[1] == "<" else value > int(comparison[2])
        return entry == "-" or json.loads(entry) == value

    rules = [[text.text for text in rule.findall("*/text", namespaces)] for rule in table.findall("rule", namespaces)]
    assert {rule[len(values)] for rule in rules} == {"false"}
    return [json.loads(rule[-1]) for rule in rules if all(map(matches_entry, rule, values))]


def test_the_threshold_table_fails_a_breached_limit_missing_labels_and_unrecognised_rows():
    rows = make_predictions()
    assert list_dmn_failures(run_monitor(rows)) == []
    assert list_dmn_failures(run_monitor(rows, LIMITS={"SEN": {"min": 0.99}})) == ["Performance"]
    assert list_dmn_failures(run_monitor(rows.assign(label=None))) == ["Coverage", "Coverage"]
    assert "Data quality" in list_dmn_failures(run_monitor(rows.assign(score=rows.score.mask(rows.index <= 100))))


def test_the_one_file_build_embeds_every_module_unchanged_and_writes_the_report(tmp_path):
    source = build_one_file()
    assert all(path.read_text("utf-8") in source for path in (PROJECT_DIRECTORY / "binned_monitor").rglob("*.py"))
    pytest.importorskip("jinja2")
    (tmp_path / "binned_metrics.py").write_text(source, encoding="utf-8")
    make_predictions(500).to_csv(tmp_path / "rows.csv", index=False)
    run_process(sys.executable, "binned_metrics.py", "rows.csv", "--report", "report.html", directory=tmp_path)
    expected = binned_metrics.calculate_binned_metrics(tmp_path / "rows.csv").to_html()
    assert (tmp_path / "report.html").read_text("utf-8") == expected


def test_a_source_with_triple_quotes_and_backslashes_can_be_embedded():
    text = "a = '''x'''\nb = '\\\\d'\n"
    assert ast.literal_eval(format_string_literal(text)) == text


def test_the_notebook_is_saved_with_its_outputs_and_runs():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    path = PROJECT_DIRECTORY / "binned_metrics_development.ipynb"
    notebook = nbformat.read(path, as_version=4)

    def list_output_types():
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return [sorted(output.data) for output in outputs if output.output_type != "stream"]

    saved_types = list_output_types()
    assert saved_types.count(["image/png", "text/plain"]) == 4
    assert path.stat().st_size < 600_000 and str(PROJECT_DIRECTORY) not in path.read_text(encoding="utf-8")
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": str(PROJECT_DIRECTORY)}}).execute()
    assert list_output_types() == saved_types
