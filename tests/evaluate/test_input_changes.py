"""A column's distribution in the reference beside a later one."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_predictions

from binned_metrics import calculate_binned_metrics

JOB = {"BINS_TO_CALC": ["MS"], "REFERENCE_END": "2022-06-30"}


def get_changes(rows, **parameters):
    return calculate_binned_metrics(rows, {**JOB, **parameters})._findings.input_changes


def make_rows(**columns):
    rows = make_predictions(8000)
    return rows.assign(**{name: make(rows) for name, make in columns.items()})


def draw_doubling_values(rows):
    return np.random.default_rng(1).lognormal(0, 0.4, len(rows)) * np.where(rows.Date >= "2023-05-01", 2, 1)


def test_histograms_match_numpy_from_alert_onset():
    rows = make_rows(lab=draw_doubling_values)
    change = get_changes(rows, DRIFT_COLUMNS=["lab"])["lab_KS", "all"]
    for index, values in enumerate([rows.lab[rows.Date < "2022-07"], rows.lab[rows.Date >= "2023-05"]]):
        counts, _ = np.histogram(values, [-np.inf, *change.edges[1:-1], np.inf])
        assert change.shares[index] == pytest.approx(counts / len(values))
        assert change.quartiles[index] == pytest.approx(values.quantile([0.25, 0.5, 0.75]))


def test_outlier_does_not_stretch_bars():
    rows = make_rows(lab=draw_doubling_values)
    rows.loc[rows.Date.idxmax(), "lab"] = 1e9
    assert get_changes(rows, DRIFT_COLUMNS=["lab"])["lab_KS", "all"].edges.max() < 6


def test_weight_equals_repeated_rows():
    rows = make_rows(
        lab=draw_doubling_values, weight=lambda r: 1 + (r.patient_age > 50), kind=lambda r: r.patient_age // 30
    )
    columns = {"lab": "number", "kind": "category"}
    weighted = get_changes(rows, DRIFT_COLUMNS=columns, WEIGHT_COLUMN_NAME="weight")
    repeated = get_changes(pd.concat([rows, rows[rows.weight == 2]]), DRIFT_COLUMNS=columns)
    for key in (("lab_KS", "all"), ("kind_TV", "all")):
        assert weighted[key].shares == pytest.approx(repeated[key].shares)


def test_rare_category_is_not_named():
    rows = make_predictions(8000)
    rows.loc[rows.index[rows.Date >= "2023-09"][:12], "site"] = "Rare"
    assert "Rare" in get_changes(rows, DRIFT_COLUMNS=["site"])["site_TV", "all"].names
    assert "Rare" not in get_changes(rows, DRIFT_COLUMNS=["site"], MIN_SEGMENT_ROWS=13)["site_TV", "all"].names


def test_column_with_few_values_is_omitted():
    rows = make_rows(lab=draw_doubling_values)
    rows.loc[rows.Date.rank().between(3000, 7995), "lab"] = np.nan
    assert ("lab_KS", "all") not in get_changes(rows, DRIFT_COLUMNS=["lab"])
