"""Tables and functions that the tests share."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from binned_metrics import MonitorError, calculate_binned_metrics

PROJECT_DIRECTORY = Path(__file__).resolve().parent.parent


def make_predictions(row_count=4000, seed=0, day_count=700):
    """A calibrated model that does not change, with its rows in no order."""
    random = np.random.default_rng(seed)
    probability = random.beta(1.5, 2.5, row_count).round(5)
    return pd.DataFrame(
        {
            "Date": np.datetime64("2022-01-01", "ns")
            + random.integers(0, day_count * 86400, row_count).astype("m8[s]"),
            "label": random.uniform(size=row_count) < probability,
            "score": np.where(probability >= 0.45, "YES", "NO"),
            "probability": probability,
            "patient_age": random.integers(18, 90, row_count),
            "site": random.choice(["North", "South", "East"], row_count, p=[0.45, 0.35, 0.2]),
        }
    )


def make_confusion_rows(tp, fp, fn, tn, date="2024-01-10"):
    """Rows with these confusion counts, in this order."""
    cells = [(True, "YES")] * tp + [(False, "YES")] * fp + [(True, "NO")] * fn + [(False, "NO")] * tn
    return pd.DataFrame(cells, columns=["label", "score"]).assign(Date=date)


def run_monitor(data, reference=None, **parameters):
    """The platform's dict, after a trip through strict JSON."""
    result = calculate_binned_metrics(data, parameters, reference)
    return json.loads(json.dumps(result.to_modelop(), allow_nan=False))


def get_error_message(data, reference=None, **parameters):
    with pytest.raises(MonitorError) as caught:
        run_monitor(data, reference, **parameters)
    return str(caught.value)


def get_timeline_points(result, series, frequency_name="monthly"):
    (graph,) = [graph for key, graph in result.items() if key.endswith(f"_time_line_graph_{frequency_name}")]
    return dict(graph["data"][series])


def compute_by_bin(rows, frequency, measure, label_format="%Y-%m-%d"):
    """measure in each of pandas' own bins, where it is defined."""
    bins = rows.set_index(pd.DatetimeIndex(rows["Date"]).rename("time")).sort_index().resample(frequency)
    values = {label.strftime(label_format): float(measure(part)) for label, part in bins if len(part)}
    return {label: value for label, value in values.items() if np.isfinite(value)}


def run_command_line(directory, *arguments):
    command = [sys.executable, str(PROJECT_DIRECTORY / "binned_metrics.py"), *map(str, arguments)]
    return subprocess.run(command, cwd=directory, capture_output=True, encoding="utf-8", check=False)


def assert_results_close(actual, expected, tolerance=1e-9, path=""):
    """Two results are equal, but for rounding."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key in expected:
            assert_results_close(actual[key], expected[key], tolerance, f"{path}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected)):
            assert_results_close(*pair, tolerance, f"{path}/{index}")
    elif isinstance(expected, float) and actual is not None:
        assert abs(actual - expected) <= tolerance * max(1, abs(expected)), (path, actual, expected)
    else:
        assert actual == expected, path
