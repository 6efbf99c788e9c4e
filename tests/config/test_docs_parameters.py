"""docs/parameters.md agrees with the table of parameters."""

import json
import re

import pytest
from helpers import PROJECT_DIRECTORY

from binned_monitor.config.parameters import ALERT_METHODS, DISTANCES, LABEL_SAMPLINGS, PARAMETER_DEFAULTS
from binned_monitor.core.calendar import EPOCH_FORMATS
from binned_monitor.core.tasks import TASKS
from binned_monitor.metrics.aggregations import AGGREGATIONS

PAGE = (PROJECT_DIRECTORY / "docs" / "parameters.md").read_text("utf-8")
TABLE_ROWS = re.findall(r"^\| `([A-Z_]+)` \| `(.+?)` \| (.+) \|$", PAGE, re.MULTILINE)


def test_each_parameter_is_listed_once_with_its_default():
    expected = sorted((name, json.dumps(default)) for name, default in PARAMETER_DEFAULTS.items())
    assert sorted((name, default) for name, default, _ in TABLE_ROWS) == expected


@pytest.mark.parametrize(
    "name, choices",
    [
        ("TASK", TASKS),
        ("ALERT_METHOD", ALERT_METHODS),
        ("LABEL_SAMPLING", LABEL_SAMPLINGS),
        ("DRIFT_METRICS", DISTANCES),
        ("TIMESTAMP_FORMAT", EPOCH_FORMATS),
        ("NUMERIC_AGGS_TO_CALC", AGGREGATIONS),
        ("METRICS_TO_CALC", [code for task in TASKS if task != "binary" for code in TASKS[task].default_metrics]),
    ],
)
def test_each_choice_is_listed(name, choices):
    (meaning,) = [meaning for listed_name, _, meaning in TABLE_ROWS if listed_name == name]
    assert set(choices) <= set(re.findall("`(.+?)`", meaning))
