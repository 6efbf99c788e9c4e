import numpy as np
import pandas as pd
import pytest
from fixtures.jobs import group_by_month_and_site, make_task_rows
from helpers import compute_by_bin, get_timeline_points, make_predictions, run_monitor
from pytest import approx

from binned_metrics import calculate_binned_metrics
from binned_monitor.metrics.aggregations import AGGREGATIONS

NAMES = [*AGGREGATIONS, "p0", "p2.5", "p95", "p100"]


def make_job(column, names, **parameters):
    return {
        "METRICS_TO_CALC": [],
        "ALERT_METHOD": "none",
        "BINS_TO_CALC": ["MS"],
        "NUMERIC_AGGS_TO_CALC": {column: names},
        **parameters,
    }


@pytest.mark.parametrize("column", ["amount", "patient_age"])
def test_every_aggregation_is_that_of_pandas_in_every_bin_and_segment(column):
    rows = make_task_rows("binary")
    actual = calculate_binned_metrics(rows, make_job(column, NAMES, SEGMENT_COLUMNS=["site"])).table
    values = dict(zip(zip(actual["bin"], actual.segment, actual.series), actual.value))
    for key, part in group_by_month_and_site(rows):
        for name in NAMES:
            expected = part[column].agg(name) if name in AGGREGATIONS else part[column].quantile(float(name[1:]) / 100)
            assert values[(*key, f"{column}_{name}")] == approx(expected, rel=1e-12), (key, name)


def test_rows_count_whether_or_not_their_label_has_arrived():
    rows = make_predictions(200).assign(label=None)
    assert run_monitor(rows)["patient_age_mean_overall"] == approx(rows.patient_age.mean())


def test_variance_keeps_its_digits_when_values_dwarf_it():
    rows = make_predictions(500)
    result = run_monitor(rows.assign(far=rows.patient_age + 1e14), **make_job("far", ["var"]))
    assert result["far_var_overall"] == approx(rows.patient_age.var(), rel=1e-12)


def test_a_constant_column_has_no_variance_at_all():
    assert set(
        get_timeline_points(
            run_monitor(make_predictions(500).assign(flat=0.1), **make_job("flat", ["std"])), "flat_std"
        ).values()
    ) == {0}


def test_a_bin_with_no_rows_has_no_point_and_one_with_no_values_only_counts_them():
    rows = pd.DataFrame({"Date": ["2024-01-10", "2024-03-10"], "x": [2.0, np.nan]})
    result = run_monitor(rows, **make_job("x", NAMES))
    for name in NAMES:
        expected = {"count": [1, 0], "nunique": [1, 0], "std": [], "var": []}.get(name, [2])
        assert get_timeline_points(result, f"x_{name}") == dict(zip(["2024-01-01", "2024-03-01"], expected)), name


def test_text_can_be_counted():
    result = run_monitor(make_predictions(200), **make_job("site", ["count", "nunique"]))
    assert (result["site_count_overall"], result["site_nunique_overall"]) == (200, 3)


@pytest.mark.parametrize("lowest", [-7, 10**12])
def test_integers_in_full_bins_give_pandas_mean_and_variance(lowest):
    rows = make_predictions(15_000, day_count=120).assign(
        level=lambda r: (lowest + r.patient_age % 9).mask(r.probability > 0.8)
    )
    for name in ("mean", "std"):
        actual = get_timeline_points(
            run_monitor(rows, BINS_TO_CALC=["MS"], NUMERIC_AGGS_TO_CALC={"level": name}), f"level_{name}"
        )
        shift = lowest * (name == "mean")
        expected = compute_by_bin(rows, "MS", lambda part, name=name: (part.level - lowest).agg(name))
        assert {time: value - shift for time, value in actual.items()} == approx(
            expected, abs=1e-3 if shift > 0 else 1e-9
        )
