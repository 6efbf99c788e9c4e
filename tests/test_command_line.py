"""The command line: which files it reads and writes, and how it ends."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PROJECT_DIRECTORY, assert_results_close, make_predictions, run_monitor

from binned_metrics import main
from binned_monitor.config.parameters import PARAMETERS

ROWS = make_predictions(300, day_count=200).assign(site=lambda rows: rows.site.replace("East", "Zürich"))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.to_csv("rows.csv", index=False)


def load_result(name):
    (result,) = json.loads(Path(name).read_text())
    return result


def read_files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_no_arguments_run_the_sample_under_the_samples_parameters(capsys):
    Path("job_parameters.json").write_text("not these")
    assert main([]) == 0
    assert load_result("universal_performance_2021_2024_metrics_example_output.json")["rows_total"] > 30_000
    assert "synthetic_2021_2024_prediction_data.csv" in capsys.readouterr().out


@pytest.mark.parametrize("name, output", [("v1.2.csv", "v1.2_metrics.json"), ("packed.csv.gz", "packed_metrics.json")])
def test_the_output_is_named_for_the_data_and_holds_the_platforms_result(name, output, capsys):
    ROWS.to_csv(name, index=False)
    assert main([name]) == 0
    assert_results_close(load_result(output), run_monitor(ROWS))
    stdout = capsys.readouterr().out
    assert f"Data: {name}" in stdout and f"Parameters: the defaults\nWrote: {output}\n" in stdout


def test_set_overrides_the_parameters_file(capsys):
    Path("job_parameters.json").write_bytes(b'\xef\xbb\xbf{"metrics_to_calc": ["ACC"], "BINS_TO_CALC": ["QS"]}')
    assert main(["rows.csv", "--set", "METRICS_TO_CALC=ppv,F1", "--set", 'LIMITS={"F1": {"min": 0}}']) == 0
    assert list(load_result("rows_metrics.json")["baseline_time_line_graph_quarterly"]["data"])[:2] == ["PPV", "F1"]
    assert "Parameters: job_parameters.json and --set" in capsys.readouterr().out


def test_a_dash_sends_only_the_result_to_standard_output(capsys):
    assert main(["rows.csv", "--output", "-"]) == 0
    stdout, stderr = capsys.readouterr()
    assert (json.loads(stdout)[0]["rows_total"], stderr, list(read_files())) == (300, "", ["rows.csv"])


def test_bad_input_ends_with_2_and_no_traceback(capsys):
    assert main(["rows.csv", "--set", "METRICS_TO_CALC=SENS"]) == 2
    assert capsys.readouterr() == ("", "METRICS_TO_CALC: 'SENS' is not a metric. Did you mean 'SEN'?\n")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_named_encoding_is_read(encoding):
    ROWS.to_csv("rows.csv", index=False, encoding=encoding)
    assert main(["rows.csv", "--encoding", encoding, "--set", "SEGMENT_COLUMNS=site"]) == 0
    assert_results_close(load_result("rows_metrics.json"), run_monitor(ROWS, SEGMENT_COLUMNS=["site"]))


def test_a_saved_reference_stands_in_for_its_table(capsys):
    make_predictions(400, seed=1).to_csv("earlier.csv", index=False)
    assert main(["rows.csv", "--reference", "earlier.csv", "--output", "a.json", "--save-reference", "saved.json"]) == 0
    assert main(["rows.csv", "--set", "REFERENCE_FILE=saved.json", "--output", "b.json"]) == 0
    assert_results_close(load_result("b.json")["measures"], load_result("a.json")["measures"])
    assert "saved.json" in capsys.readouterr().out
    assert main(["rows.csv", "--reference", "saved.json", "--output", "c.json"]) == 0
    assert load_result("c.json") == load_result("b.json")
    assert main(["rows.csv", "--reference", "saved.json", "--output", "saved.json"]) == 2
    assert main(["rows.csv", "--reference", "saved.json", "--reference", "earlier.csv"]) == 2
    assert "two references" in capsys.readouterr().err


def test_several_files_and_their_outcomes_are_one_table():
    keyed = ROWS.assign(case=ROWS.index)
    keyed[:100].drop(columns="label").to_csv("a.csv", index=False)
    keyed[100:].drop(columns="label").to_csv("b.csv", index=False)
    keyed[["case", "label"]].to_csv("outcomes.csv", index=False)
    arguments = ["a.csv", "--outcomes", "outcomes.csv", "b.csv", "--set", "JOIN_COLUMN_NAME=case"]
    assert main(arguments) == 0
    assert_results_close(load_result("a_metrics.json"), run_monitor(ROWS))
    assert main([*arguments, "--table", "outcomes.csv"]) == main([*arguments, "--output", "b.csv"]) == 2


@pytest.mark.parametrize("flag", ["--output", "--report", "--table", "--save-reference"])
@pytest.mark.parametrize("given", [["weeks"], ["rows.csv", "--reference", "weeks"]])
def test_nothing_is_written_into_an_input_directory(flag, given, capsys):
    Path("weeks/old").mkdir(parents=True)
    ROWS.to_csv("weeks/a.csv", index=False)
    assert main([*given, flag, "weeks/a.csv"]) == main([*given, flag, "weeks/old/new.csv"]) == 2
    assert "is in an input directory" in capsys.readouterr().err
    assert Path("weeks/a.csv").read_bytes() == Path("rows.csv").read_bytes()


@pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell's quoting")
def test_the_suggested_command_can_be_pasted(capsys):
    names = {"Date": "scored at", "label": "it's the outcome", "score": "$prediction; x"}
    ROWS[list(names)].rename(columns=names).to_csv("my rows.csv", index=False)
    assert main(["my rows.csv", "--output", "out.json"]) == 2
    program, *arguments = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert (program, main(arguments)) == ("binned-metrics", 0)
    assert load_result("out.json")["SEN_overall"] == run_monitor(ROWS)["SEN_overall"]


def test_help_lists_every_parameter(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    output = capsys.readouterr().out
    assert all(f"  {parameter.name} " in output for parameter in PARAMETERS)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_on_standard_output_does_not_end_like_an_alert():
    command = [sys.executable, PROJECT_DIRECTORY / "binned_metrics.py", "rows.csv", "--output", "-"]
    with open("/dev/full", "w") as full:
        process = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (process.returncode, process.stderr) == (2, "Standard output cannot be written: No space left on device.\n")


def test_a_crash_does_not_end_like_an_alert(monkeypatch, capsys):
    monkeypatch.setattr("binned_monitor.command_line.run_job", lambda *_, **__: 1 / 0)
    assert main(["rows.csv"]) == 3
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_running_out_of_memory_exits_with_2_and_names_the_remedy(monkeypatch, capsys):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr("binned_monitor.command_line.run_job", raise_memory_error)
    assert main(["rows.csv"]) == 2
    assert "fewer bins" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (["--set", "SEN"], "KEY=VALUE"),
        (["--set", "SEGMENT_COLUMNS=ward"], "no column 'ward'"),
        (["--parameters", "absent.json"], "absent.json"),
        (["--parameters", "rows.csv"], "not valid JSON"),
        (["--reference", "absent.csv"], "absent.csv"),
        (["--encoding", "klingon"], "--encoding"),
        (["--encoding", "hex"], "--encoding"),
        (["--encoding", "ascii"], "is not ascii text"),
        (["--output", "./rows.csv"], "would be overwritten"),
        (["--table", "rows_metrics.json"], "would be overwritten"),
        (["--table", "-"], "Only --output"),
        (["--output", "."], "must be a file"),
        (["--save-reference", "absent/saved.json"], "directory that exists"),
        (["--table", "x" * 300], "cannot be written"),
    ],
)
def test_a_rejected_run_names_the_cause_and_leaves_every_file_as_it_was(arguments, expected, capsys):
    Path("rows_metrics.json").write_text("earlier")
    before = read_files()
    assert main(["rows.csv", *arguments]) == 2
    assert expected in capsys.readouterr().err
    assert read_files() == before


@pytest.mark.parametrize("failure, status", [(OSError(28, "No space left on device"), 2), (KeyboardInterrupt(), 130)])
def test_a_failure_while_writing_leaves_earlier_outputs_intact(failure, status, monkeypatch):
    Path("rows_metrics.json").write_text("earlier")
    before, write, written = read_files(), Path.write_bytes, []

    def fail_on_the_second(path, content):
        written.append(write(path, content[:100]))
        if len(written) == 2:
            raise failure

    monkeypatch.setattr(Path, "write_bytes", fail_on_the_second)
    assert main(["rows.csv", "--table", "table.csv"]) == status
    assert read_files() == before


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_an_output_keeps_its_link_and_its_mode():
    Path("private.json").touch(0o600)
    Path("link.json").symlink_to("private.json")
    assert main(["rows.csv", "--output", "link.json"]) == 0
    assert load_result("private.json")["rows_total"] == 300
    assert Path("link.json").is_symlink() and Path("private.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("case", "expected_status", "expected_codes"),
    [
        ("healthy", "ok", [0, 0, 0, 0]),
        ("degraded", "degraded", [0, 1, 1, 1]),
        ("shifted", "warning", [0, 0, 0, 1]),
        ("empty", "unknown", [0, 0, 1, 1]),
    ],
)
def test_the_exit_code_follows_the_status(case, expected_status, expected_codes):
    rows = make_predictions(4000, day_count=400)
    is_late = rows.Date >= "2022-11-01"
    rows["label"] = rows.label ^ (is_late & (case == "degraded"))
    rows["patient_age"] += 30 * (is_late & (case == "shifted"))
    rows[: 0 if case == "empty" else None].to_csv("rows.csv", index=False)
    flags = [[], ["--fail-on", "degraded"], ["--fail-on", "Degraded, unknown"], ["--fail-on-alert"]]
    assert [main([*flag, "rows.csv"]) for flag in flags] == expected_codes
    assert load_result("rows_metrics.json")["status"] == expected_status


def test_a_misspelled_status_is_bad_input(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["rows.csv", "--fail-on", "degraded,unkown"])
    assert exit_info.value.code == 2 and "'unkown' is not a status" in capsys.readouterr().err
