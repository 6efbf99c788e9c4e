import numpy as np
import pytest
from helpers import make_predictions, run_monitor
from pytest import approx

from binned_monitor.io import source


def compute_pairs(rows, *columns):
    actual = run_monitor(rows, CORRELATION_COLUMNS=list(columns), METRICS_TO_CALC=["N"], BINS_TO_CALC=["YS"])[
        "correlations"
    ]
    return {(row["first"], row["second"]): (row["pearson"], row["spearman"], row["rows"]) for row in actual}


@pytest.mark.parametrize("batch", [70, 10_000])
def test_each_pair_matches_pandas_over_the_rows_that_have_both(batch, monkeypatch):
    monkeypatch.setattr(source, "ROWS_AT_ONCE", batch)
    rows = make_predictions(500)
    rows["x"] = (rows.probability * 5).round().mask(rows.patient_age > 80)
    rows["y"] = (rows.probability**3 + rows.patient_age / 300).mask(rows.site == "East")
    actual = compute_pairs(rows, "x", "y", "patient_age")
    assert list(actual) == [("x", "y"), ("x", "patient_age"), ("y", "patient_age")]
    for pair, figures in actual.items():
        both = rows[list(pair)].dropna()
        assert figures == approx((both.corr().iloc[0, 1], both.rank().corr().iloc[0, 1], len(both)), abs=1e-12)


def test_values_far_from_zero_keep_their_digits():
    rows = make_predictions(500).assign(far=lambda r: r.patient_age + 1e14)
    actual = compute_pairs(rows, "probability", "patient_age", "far")
    assert actual["probability", "far"] == approx(actual["probability", "patient_age"], abs=1e-12)


def test_a_column_that_is_constant_where_both_are_known_has_no_coefficient():
    rows = make_predictions(5000)
    rows["x"], rows["y"] = np.where(rows.site == "East", 0.1, 0.7), rows.probability.where(rows.site == "East")
    assert compute_pairs(rows, "x", "y")["x", "y"][:2] == (None, None)


def test_columns_that_never_meet_have_no_coefficient():
    rows = make_predictions(100).assign(
        x=lambda r: r.probability.where(r.label), y=lambda r: r.probability.mask(r.label)
    )
    assert compute_pairs(rows.assign(z=np.nan), "x", "y", "z") == dict.fromkeys(
        map(tuple, ["xy", "xz", "yz"]), (None, None, 0)
    )


def test_infinite_values_and_rows_without_a_time_are_left_out():
    rows = make_predictions(200)
    corrupted = rows.assign(
        Date=rows.Date.mask(rows.index == 0), probability=rows.probability.mask(rows.index == 1, np.inf)
    )
    actual, expected = (compute_pairs(variant, "probability", "patient_age") for variant in (corrupted, rows[2:]))
    assert actual["probability", "patient_age"] == approx(expected["probability", "patient_age"])
