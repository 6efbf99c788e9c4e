"""docs/metrics.md agrees with the catalog."""

import json
import re

from helpers import PROJECT_DIRECTORY

from binned_monitor.config.build import build_config
from binned_monitor.metrics.aggregations import AGGREGATIONS
from binned_monitor.metrics.catalog import METRICS, SYNONYMS

PAGE = (PROJECT_DIRECTORY / "docs" / "metrics.md").read_text("utf-8")


def format_direction(metric):
    if metric.target is not None:
        return f"nearer {metric.target}"
    return {1: "higher", -1: "lower", 0: "neither"}[metric.direction]


def test_each_metric_is_listed_with_its_synonyms_and_direction():
    table_rows = re.findall(r"^\| `([^|]+)` \| ([^|]+) \| [^|]+ \|$", PAGE, re.MULTILINE)
    expected = {
        "` `".join([metric.code, *SYNONYMS.get(metric.code, ())]): format_direction(metric) for metric in METRICS
    }
    assert dict(table_rows) == expected


def test_each_aggregation_is_listed():
    assert set(AGGREGATIONS) <= set(re.findall(r"`(\w+)`", PAGE.split("## Aggregations")[1].split("##")[0]))


def test_each_example_job_is_accepted_without_a_note():
    jobs = re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)
    assert [list(build_config(json.loads(job)).notes) for job in jobs] == [[]] * 4
