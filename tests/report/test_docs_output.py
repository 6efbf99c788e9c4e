"""The output page says what a result holds."""

import re

from fixtures.jobs import get_score_columns, make_full_job, make_task_job, make_task_rows
from fixtures.pages import entries, page, quoted

from binned_metrics import calculate_binned_metrics
from binned_monitor.core.tasks import TASKS
from binned_monitor.evaluate.bins import STATUSES


def matches_pattern(name, documented):
    return re.fullmatch(re.sub(r"<\w+>", ".+", documented), name)


def test_the_output_page_has_exactly_the_keys_and_columns_that_are_yielded():
    documented, seen = entries(page("output").split("## The verdict")[1].split("## Result.table")[0]), set()
    for task in TASKS:
        before, after = make_task_rows(task, days=70), make_task_rows(task, seed=1, days=70)
        after[get_score_columns(task)] = after[get_score_columns(task)].to_numpy()[::-1]
        job = make_full_job(task, SEARCH_COLUMNS=["site"], NUMERIC_AGGS_TO_CALC={"amount": "mean"})
        job["METRICS_TO_CALC"] = ["SEN", "AUC"] if task == "binary" else job["METRICS_TO_CALC"][:2]
        result = calculate_binned_metrics(after, job, None if task == "regression" else before)
        for key, value in result.to_modelop().items():
            (name,) = [name for name in documented if matches_pattern(key, name)]
            seen.add(name)
            if isinstance(value, list) and value:
                columns = quoted(documented[name][-1])
                assert {column for column in columns if "<" not in column} <= set(value[0]), key
                assert all(any(matches_pattern(record, column) for column in columns) for record in value[0]), key
    assert seen == set(documented)


def test_the_output_page_has_the_long_tables_columns_and_statuses():
    assert set(entries(page("output").split("## Result.table")[1].split("\n## ")[0])) == {
        *calculate_binned_metrics(make_task_rows("binary", 50), make_task_job("binary")).table,
        *STATUSES,
    } - {"absent"}
