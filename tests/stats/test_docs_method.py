"""The table of constants in docs/alerts.md against the code."""

import re
from fractions import Fraction

from helpers import PROJECT_DIRECTORY

from binned_monitor.checks import coverage, data_quality, drift, performance, reference_choice
from binned_monitor.evaluate import monitor, observations
from binned_monitor.stats import episodes, inference, model, residuals
from binned_monitor.stats import observations as scales

MODULES = [coverage, data_quality, drift, performance, reference_choice, monitor, observations]
MODULES += [episodes, inference, model, residuals, scales]


def test_each_documented_constant_has_its_value():
    constants = {name: value for module in MODULES for name, value in vars(module).items()}
    table = (
        (PROJECT_DIRECTORY / "docs" / "alerts.md")
        .read_text(encoding="utf-8")
        .split("## Constants")[1]
        .split("\n## ")[0]
    )
    rows = re.findall(r"^\| (`.*?`) \| (.*?) \|", table, re.MULTILINE)
    assert len(rows) > 20
    for names, text in rows:
        numbers = [float(Fraction(number)) for number in re.findall(r"\d+(?:[./]\d+)?", text)]
        for name in re.findall(r"\w+", names):
            value = constants[name]
            assert not isinstance(value, (int, float)) or value in numbers or 100 * value in numbers, name
