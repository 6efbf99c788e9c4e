"""Hand-written DuckDB and Polars queries for the sums behind each job, without alerts or input validation.

Each query makes one pass to daily sums, and then sums the days into bins.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
import polars as pl

MAIN_SUMS = {
    "tp": "count_if(label and score = 'YES')",
    "fn": "count_if(label and score = 'NO')",
    "fp": "count_if(not label and score = 'YES')",
    "tn": "count_if(not label and score = 'NO')",
    "ages": "sum(patient_age)",
    "n": "count(patient_age)",
    "squares": "sum(patient_age * patient_age)",
    "cubes": "sum(patient_age * patient_age * patient_age)",
}
# An interval of weighted rows needs the sums of the squared weights too.
WEIGHTED_SUMS = {
    **{
        f"{name}{index}": sql.replace("count_if(", f"sum({weight}) filter (")
        for name, sql in list(MAIN_SUMS.items())[:4]
        for index, weight in enumerate(("weight", "weight * weight"))
    },
    "ages": "sum(weight * patient_age)",
    "n": "count(*)",
}
UNITS = {"week": "1w", "month": "1mo", "year": "1y"}
ISO_DAY = '"Date"::timestamp::date'


def _build_daily_query(sums: dict[str, str], day: str = ISO_DAY, splits: tuple[str, ...] = ("",)) -> str:
    """Return SQL for `sums` by `day` and then by bin, grouped also by the columns in each of `splits`."""
    inner, outer = ", ".join(f"{sql} as {name}" for name, sql in sums.items()), ", ".join(f"sum({n})" for n in sums)
    bins = ", ".join(f"date_trunc('{unit}', day) as {unit}" for unit in UNITS)
    return " union all ".join(
        f"(with days as (select {day} as day{split}, {inner} from frame group by all)"
        f" select {bins}{split}, {outer} from days"
        f" group by grouping sets ({', '.join(f'({unit}{split})' for unit in UNITS)}))"
        for split in (f", {columns}" if columns else "" for columns in splits)
    )


def _build_power_sums(max_powers: dict[str, int]) -> dict[str, str]:
    """Return SQL for the power sums of each expression in `max_powers`, up to its power."""
    products = [
        " * ".join([f"({sql})"] * power) for sql, max_power in max_powers.items() for power in range(1, max_power + 1)
    ]
    return {"n": "count(*)", **{f"s{index}": f"sum({product})" for index, product in enumerate(products)}}


SQL = {
    "main": _build_daily_query(MAIN_SUMS),
    "day first": _build_daily_query(MAIN_SUMS, "strptime(\"Date\", '%d/%m/%Y')::date"),
    "hourly": f"select date_trunc('hour', \"Date\"), {', '.join(MAIN_SUMS.values())} from frame group by all",
    "areas": _build_daily_query(MAIN_SUMS, splits=("region", "clinic", "payer")),
    "wards": _build_daily_query(MAIN_SUMS, splits=("ward",)),
    "classes": _build_daily_query({"n": "count(*)"}, splits=("grade, predicted_grade",)),
    "weighted": _build_daily_query(WEIGHTED_SUMS),
    "errors": _build_daily_query(
        _build_power_sums(
            {
                "abs(forecast - amount)": 3,
                "(forecast - amount) * (forecast - amount)": 3,
                "forecast - amount": 1,
                "amount": 2,
            }
        )
    ),
    "bands": _build_daily_query(
        _build_power_sums(
            {
                "abs(x - a) + abs(x + y - a - b)": 3,
                "(x - a) * (x - a) + (x + y - a - b) * (x + y - a - b)": 3,
                **dict.fromkeys(("a", "a + b"), 2),
                **dict.fromkeys("cxyz", 1),
            }
        )
    ),
}


def _aggregate_bins(frame: pl.LazyFrame, expression: pl.Expr) -> Any:
    return pl.collect_all([frame.group_by(pl.col("Date").dt.truncate(unit)).agg(expression) for unit in UNITS.values()])


def _compute_auc(frame: pl.LazyFrame) -> Any:
    true = pl.col("label").sum().cast(pl.Float64)
    ranks = pl.col("probability").rank().filter(pl.col("label")).sum()
    return _aggregate_bins(frame, (ranks - true * (true + 1) / 2) / (true * (pl.len() - true)))


def _compute_correlations(frame: pl.LazyFrame) -> Any:
    spearman = pl.corr("amount", "forecast", method="spearman").alias("spearman")
    return frame.select(pl.corr("amount", "forecast"), spearman).collect()


POLARS: dict[str, tuple[list[str], Callable[[pl.LazyFrame], Any]]] = {
    "auc": (["Date", "label", "probability"], _compute_auc),
    "median": (["Date", "amount"], lambda frame: _aggregate_bins(frame, pl.col("amount").median())),
    "correlations": (["amount", "forecast"], _compute_correlations),
}


def make_peer(name: str, frame: pd.DataFrame) -> tuple[str, Callable[[], Any]]:
    """Return the engine of the query `name`, and a function that runs it on the pandas `frame`."""
    if name in POLARS:
        columns, query = POLARS[name]
        return "Polars", lambda: query(pl.from_pandas(frame[columns]).lazy())
    connection = duckdb.connect()

    def run_query() -> Any:
        connection.register("frame", frame)
        return connection.sql(SQL[name]).fetchall()

    return "DuckDB", run_query


def copy_to_file(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` in the format that the suffix of `path` names."""
    connection = duckdb.connect()
    connection.register("frame", frame)
    # The last DuckDB for Python 3.8 takes no parameter here.
    quoted_path = str(path).replace("'", "''")
    connection.execute(f"copy frame to '{quoted_path}'")


def run_main_query(path: Path) -> Any:
    """Return the sums of the main job for the file at `path`."""
    reader = {".csv": "read_csv(?, types = {'score': 'text'})", ".parquet": "read_parquet(?)", ".jsonl": "read_json(?)"}
    return duckdb.execute(SQL["main"].replace("from frame", f"from {reader[path.suffix]}"), [str(path)]).fetchall()
