"""Result.tables, Result.table and the exported CSV."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_predictions

from binned_metrics import calculate_binned_metrics, main


@pytest.fixture
def export_table(tmp_path, monkeypatch):
    def export(rows, *settings):
        monkeypatch.chdir(tmp_path)
        rows.to_json("rows.jsonl", orient="records", lines=True, date_format="iso")
        assert main(["rows.jsonl", "--table", "table.csv", *(f"--set={setting}" for setting in settings)]) == 0
        return pd.read_csv("table.csv")

    return export


def test_tables_has_a_dataframe_for_each_table_of_the_dict():
    result = calculate_binned_metrics(make_predictions(), {"SEGMENT_COLUMNS": ["site"], "DRIFT_COLUMNS": ["site"]})
    expected = {key: value for key, value in result.to_modelop().items() if isinstance(value, list)}
    assert list(result.tables) == list(expected) and {"measures", "segments", "likeness"} <= set(expected)
    for key, records in expected.items():
        if records:
            pd.testing.assert_frame_equal(result.tables[key], pd.DataFrame(records))


def test_an_empty_table_keeps_its_columns():
    tables = calculate_binned_metrics(make_predictions(300), {"ALERT_METHOD": "none"}).tables
    assert tables["alerts"].query("kind == 'performance' and explained_by != explained_by").empty
    assert tables["remedies"][["action", "series", "expected"]].empty


def test_a_result_has_only_documented_public_names():
    names = {name for name in dir(calculate_binned_metrics(make_predictions(50))) if not name.startswith("_")}
    attributes = {"status", "summary", "recommended_action", "alerts", "notes", "table", "tables"}
    assert names == attributes | {"plot", "to_html", "to_modelop"}


def test_the_csv_holds_the_long_table(export_table):
    exported, expected = export_table(make_predictions(500)), calculate_binned_metrics("rows.jsonl").table
    assert list(exported) == list(expected)
    for column in ("frequency", "bin", "segment", "series", "status"):
        assert exported[column].tolist() == expected[column].tolist()
    for column in ("value", "n", "low", "high", "naive"):
        np.testing.assert_allclose(exported[column], expected[column])


@pytest.mark.parametrize("prefix", "=+-@")
def test_no_field_of_the_csv_starts_a_formula(export_table, prefix):
    rows = make_predictions(100).assign(**{f"{prefix}site": "x\r=1+1", f"{prefix}age": 1})
    exported = export_table(rows, f"SEGMENT_COLUMNS={prefix}site", f'NUMERIC_AGGS_TO_CALC={{"{prefix}age": "mean"}}')
    assert set(exported.frequency) == {"W", "MS", "YS"}
    assert set(exported.segment) == {"all", f"'{prefix}site=x\n=1+1"} and f"'{prefix}age_mean" in set(exported.series)


def test_a_small_segment_stays_withheld_in_the_csv(export_table):
    rows = make_predictions(500)
    rows.loc[:3, ["site", "patient_age"]] = "Tiny", 777
    tiny = export_table(rows, "SEGMENT_COLUMNS=site").query("segment == 'site=Tiny' and status != 'empty'")
    assert set(tiny.status) == {"withheld"}
    assert tiny[["value", "n", "low", "high", "naive"]].isna().all(axis=None)
