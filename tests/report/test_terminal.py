"""The summary that the command line prints."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import make_predictions
from report_pages import extract_text, render_report

from binned_metrics import main


@pytest.fixture
def run_terminal(tmp_path, monkeypatch, capsys):
    def run_job(rows, **parameters):
        monkeypatch.chdir(tmp_path)
        rows.to_csv("rows.csv", index=False)
        Path("job_parameters.json").write_text(json.dumps(parameters))
        assert main(["rows.csv", "--output", "out.json"]) == 0
        return json.loads(Path("out.json").read_text())[0], capsys.readouterr().out

    return run_job


def test_the_summary_opens_with_the_status_and_ends_with_the_files(run_terminal):
    result, text = run_terminal(make_predictions(), MODEL_NAME="Sepsis 3")
    assert text.startswith(f"Status: {result['status']}\n") and text.endswith("Wrote: out.json\n")
    assert "Model: Sepsis 3\nData: rows.csv, 4,000 rows from 2022-01-01" in text and "Outcomes" not in text


def test_a_job_without_a_reference_shows_overall_values(run_terminal):
    result, text = run_terminal(make_predictions(day_count=1))
    measure = result["measures"][0]
    assert "Sensitivity - {value:.3f} ({low:.3f} to {high:.3f})".format(**measure) in " ".join(text.split())
    assert "Overall" in text and "Recent" not in text


def test_the_reference_of_a_count_names_its_bin(run_terminal):
    _, text = run_terminal(make_predictions(), METRICS_TO_CALC=["N"], BINS_TO_CALC=["MS"])
    assert re.search(r"\nRows used +[\d.]+ a month", text)


def test_a_name_cannot_send_control_sequences(run_terminal):
    assert "\x1b" not in run_terminal(make_predictions(50), MODEL_NAME="\x1b[2J")[1]


def test_an_empty_table_has_no_table_of_measures(run_terminal):
    assert "Sensitivity" not in run_terminal(make_predictions()[:0])[1]


def test_the_terminal_and_the_report_show_the_change_and_the_remedy(run_terminal):
    rows = make_predictions(30_000)
    odds = rows.probability / (1 - rows.probability) * np.where(rows.Date >= "2023-07-01", 0.3, 1)
    rows = rows.assign(probability=odds / (1 + odds), score=odds > 1)
    parameters = {"PROBABILITY_COLUMN_NAME": "probability", "METRICS_TO_CALC": ["SEN"], "NUMERIC_AGGS_TO_CALC": {}}
    result, text = run_terminal(rows, **parameters)
    (measure,), remedy = result["measures"], result["remedies"][0]
    is_recent = rows.Date > rows.Date.max() - pd.Timedelta(weeks=13)
    assert measure["recent"] == pytest.approx(rows.score[rows.label & is_recent].mean(), abs=0.02)
    assert measure["change_low"] < measure["change"] < measure["change_high"] < 0
    assert result["recommended_action"] == remedy["action"] == "recalibrate" and "Action: recalibrate" in text
    expected_rows = [
        "{reference:.3f} {recent:.3f} {change:.3f} {change_low:.3f} to {change_high:.3f}".format(**measure),
        "Sensitivity {reference:.3f} {current:.3f} {expected:.3f}".format(**remedy),
        "intercept {intercept:.3g} and slope {slope:.3g} on the logit".format(**remedy),
    ]
    terminal = " ".join(re.sub("[()]", "", text).split())
    assert [row for row in expected_rows if row not in terminal] == []
    first_screen = extract_text(render_report(rows, **parameters).split("<nav")[0])
    assert [row for row in [*expected_rows, "Recommended action Recalibrate"] if row not in first_screen] == []
