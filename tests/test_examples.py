"""The code in docs/examples.md and docs/schedule.md runs, and does what those pages say."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
from helpers import PROJECT_DIRECTORY

from binned_metrics import main


def test_the_examples_print_what_the_page_shows(capsys):
    text = (PROJECT_DIRECTORY / "docs" / "examples.md").read_text(encoding="utf-8")
    steps = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", text, re.DOTALL)
    assert len(steps) == text.count("```python") > 0
    namespace = {}
    for code, expected in steps:
        exec(code, namespace)
        # The padding of columns differs between versions of pandas.
        assert capsys.readouterr().out.split() == expected.split(), code


def test_the_weekly_job_fails_on_a_fall_or_a_stale_log_and_passes_once_the_reference_is_moved(tmp_path, monkeypatch):
    text = (PROJECT_DIRECTORY / "docs" / "schedule.md").read_text(encoding="utf-8")
    original, retrained = map(json.loads, re.findall(r"```json\n(.*?)```", text, re.DOTALL))
    commands = re.findall("^binned-metrics (.*)", text.replace(" --report report.html", ""), re.MULTILINE)
    weekly, save, with_saved = map(shlex.split, commands)
    rng, dates = np.random.default_rng(0), pd.date_range("2023-01-01", "2025-06-30").repeat(60)
    label = rng.random(len(dates)) < 0.4
    score = rng.random(len(dates)) < np.where(label, np.where(dates < "2024-07-01", 0.9, 0.6), 0.1)
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()
    for year, rows in pd.DataFrame({"Date": dates, "label": label, "score": score}).groupby(dates.year):
        rows.to_csv(f"logs/{year}.csv", index=False)

    def run_command(arguments, parameters, max_age="99Y"):
        Path("job_parameters.json").write_text(json.dumps({**parameters, "MAX_DATA_AGE": max_age}))
        return main([*arguments, "--output", "result.json"]), json.loads(Path("result.json").read_text())[0]["status"]

    assert run_command(weekly, original) == (1, "degraded")
    assert run_command(save, original) == (0, "degraded")
    assert run_command(with_saved, original) == (1, "degraded")
    assert run_command(weekly, retrained) == (0, "ok")
    assert run_command(weekly, retrained, retrained["MAX_DATA_AGE"]) == (1, "unknown")
