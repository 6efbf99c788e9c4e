"""Banded and crossed segments are pandas' cut and groupby."""

import numpy as np
import pandas as pd
from helpers import get_error_message, make_predictions, run_monitor
from pytest import approx

ROWS = make_predictions().assign(patient_age=lambda rows: rows.patient_age.mask(rows.index % 40 == 0))
JOB = {"METRICS_TO_CALC": ["ACC"], "SEGMENT_BANDS": {"patient_age": [40, 65.5]}}


def test_each_pair_of_band_and_site_has_a_separate_value():
    bands = pd.cut(ROWS.patient_age, [-np.inf, 40, 65.5, np.inf], right=False, labels=["<40", "40 to <65.5", ">=65.5"])
    names = bands.astype(object).fillna("(missing)") + " & " + ROWS.site
    expected = (ROWS.label == (ROWS.score == "YES")).groupby(names).mean().to_dict()
    actual = run_monitor(ROWS, SEGMENT_COLUMNS="patient_age & site", **JOB)["segments"]
    assert {row["segment"]: row["ACC"] for row in actual} == approx(expected)


def test_crossed_segments_are_withheld_and_limited_like_plain_ones():
    actual = run_monitor(ROWS, SEGMENT_COLUMNS="patient_age & site", MIN_SEGMENT_ROWS=30, **JOB)["segments"]
    assert [row["segment"] for row in actual if row["ACC"] is None] == ["(missing) & East"]
    assert "'patient_age & site' has more than 200" in get_error_message(ROWS, SEGMENT_COLUMNS="patient_age & site")


def test_a_column_whose_name_holds_an_ampersand_is_not_crossed():
    actual = run_monitor(ROWS.rename(columns={"site": "A & E"}), SEGMENT_COLUMNS=["A & E"])["segments"]
    assert {row["segment"] for row in actual} == {"North", "South", "East"}
