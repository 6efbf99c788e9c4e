import numpy as np
import pandas as pd
import pytest
from fixtures.jobs import make_full_job, make_task_rows
from helpers import make_confusion_rows, make_predictions, run_monitor
from pytest import approx

from binned_metrics import calculate_binned_metrics
from binned_monitor.core.tasks import TASKS


def index_by_segment(result):
    return {row["segment"]: row for row in result["segments"]}


def test_each_column_splits_the_rows_independently_with_ratios_to_its_largest():
    rows = make_predictions(600, day_count=60).assign(old=lambda r: np.where(r.patient_age > 70, "yes", "no"))
    actual = index_by_segment(run_monitor(rows, SEGMENT_COLUMNS=["site", "old"]))
    for column, largest in (("site", "North"), ("old", "no")):
        means = rows.groupby(column).patient_age.mean()
        for segment, mean in means.items():
            row = actual[segment]
            assert (row["column"], row["rows"]) == (column, (rows[column] == segment).sum())
            assert (row["patient_age_mean"], row["patient_age_mean_ratio"]) == approx((mean, mean / means[largest]))


def test_missing_values_form_a_segment():
    rows = make_predictions(300, day_count=30)
    rows.loc[:19, "site"], rows.loc[20:29, "site"] = None, " "
    assert index_by_segment(run_monitor(rows, SEGMENT_COLUMNS=["site"]))["(missing)"]["rows"] == 30


def test_all_segments_share_one_calendar():
    rows = make_predictions()
    rows = rows[(rows.site != "East") | (rows.Date > "2023-01-05")]
    actual = calculate_binned_metrics(rows, {"SEGMENT_COLUMNS": ["site"], "BINS_TO_CALC": ["5W"]}).table
    assert actual.groupby("segment")["bin"].apply(tuple).nunique() == 1
    assert actual[actual.segment == "site=East"].status.iloc[0] == "empty"


@pytest.mark.parametrize("task", TASKS)
def test_a_small_segment_is_withheld_from_every_output(task):
    rows = make_task_rows(task).iloc[:300].copy()
    rows.loc[:8, "site"] = "Annex"
    result = calculate_binned_metrics(rows, make_full_job(task))
    annex, shown = result.table[result.table.segment == "site=Annex"], result.to_modelop()
    assert set(annex.status) == {"withheld", "empty"}
    assert annex[["value", "low", "high", "naive"]].isna().all(axis=None) and not (annex.n > 0).any()
    assert set(index_by_segment(shown)["Annex"].values()) == {"site", "Annex", None}
    assert shown["site_segment_graph"]["data"]["Annex"] == []
    assert any("MIN_SEGMENT_ROWS" in note for note in result.notes)


def test_only_a_segments_small_bins_are_withheld_and_never_all_rows_together():
    rows = pd.concat([make_confusion_rows(5, 0, 5, 0), make_confusion_rows(4, 0, 5, 0, "2024-02-10")]).assign(
        site="North"
    )
    result = run_monitor(rows, SEGMENT_COLUMNS=["site"], BINS_TO_CALC=["MS"])
    assert result["site_segment_graph"]["data"] == {"North": [["2024-01-01", 0.5]]}
    assert index_by_segment(result)["North"]["SEN"] == 9 / 19 and result["SEN_latest"] == 4 / 9


def test_a_figure_over_few_of_a_large_segments_rows_is_withheld_too():
    rows = make_confusion_rows(20, 0, 0, 0).assign(site="North", patient_age=40.0)
    few_labels, few_ages = (
        rows.assign(**{name: rows[name].where(rows.index < 3)}) for name in ("label", "patient_age")
    )
    actual = [
        index_by_segment(run_monitor(variant, SEGMENT_COLUMNS=["site"]))["North"] for variant in (few_labels, few_ages)
    ]
    assert [(row["SEN"], row["patient_age_mean"]) for row in actual] == [(None, 40), (1, None)]


def test_the_min_size_can_be_set():
    result = run_monitor(
        make_confusion_rows(1, 0, 1, 0).assign(site="North"), SEGMENT_COLUMNS=["site"], MIN_SEGMENT_ROWS=2
    )
    assert index_by_segment(result)["North"]["SEN"] == 0.5


def test_a_segment_that_only_the_reference_has_gets_no_row():
    rows = make_predictions(600, day_count=60)
    assert set(index_by_segment(run_monitor(rows[rows.site != "East"], rows, SEGMENT_COLUMNS=["site"]))) == {
        "North",
        "South",
    }


@pytest.mark.parametrize("space", ["\xa0", "\u202f"])
def test_a_space_that_does_not_break_makes_no_other_segment_or_column(space):
    rows = make_predictions(600, day_count=60).assign(**{"care site": lambda r: r.site + " wing"})
    pasted = rows.copy()
    pasted.loc[::2, "care site"] = rows.site + space + "wing"
    pasted = pasted.rename(columns={"care site": f"care{space}site"})
    assert run_monitor(pasted, SEGMENT_COLUMNS=["care site"]) == run_monitor(rows, SEGMENT_COLUMNS=["care site"])


def test_segments_that_differ_only_in_case_get_a_note():
    rows = make_predictions(200, day_count=30)
    rows.loc[:20, "site"] = "NORTH"
    assert any("differ only in case" in row["note"] for row in run_monitor(rows, SEGMENT_COLUMNS=["site"])["notes"])
