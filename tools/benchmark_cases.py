"""The synthetic rows and the jobs of the speed benchmark."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


def make_rows(row_count: int, seed: int = 11) -> pd.DataFrame:
    """Return `row_count` shuffled rows over four years, drawn with `seed`, with columns for every task."""
    random = np.random.default_rng(seed)
    probability, amount = random.beta(1.5, 3, row_count), random.lognormal(4, 0.6, row_count)
    grade, other_grade = random.integers(0, 5, (2, row_count))
    seconds = random.integers(0, 1461 * 86400, row_count).astype("m8[s]")
    grades, areas = ["prime", "good", "fair", "poor", "default"], [f"area {number}" for number in range(20)]

    def decode(names: list[str], codes: np.ndarray) -> pd.Series:
        return pd.Series(names).take(codes).reset_index(drop=True)

    return pd.DataFrame(
        {
            "Date": (np.datetime64("2021-01-01") + seconds).astype("M8[ns]"),
            "label": random.uniform(size=row_count) < probability,
            "score": decode(["NO", "YES"], (probability >= 0.4).astype(int)),
            "patient_age": random.integers(18, 95, row_count),
            "probability": probability,
            "second_score": decode(["NO", "YES"], (probability >= 0.45).astype(int)),
            "second_probability": (probability * random.lognormal(0, 0.3, row_count)).clip(max=1),
            **{name: decode(areas, random.integers(0, 20, row_count)) for name in AREAS},
            "ward": random.integers(0, 200, row_count),
            "amount": amount,
            "forecast": amount + random.normal(0, 9, row_count),
            "grade": decode(grades, grade),
            "predicted_grade": decode(grades, np.where(random.uniform(size=row_count) < 0.7, grade, other_grade)),
            "weight": random.choice([1.0, 2.5, 10.0], row_count),
            "patient": random.integers(0, row_count // 8 + 1, row_count),
            "points": (500 - 60 * np.log(probability / (1 - probability))).round(),
        }
    )


def _format_dates(date_format: str) -> Callable[[pd.DataFrame], pd.DataFrame]:
    def transform(rows: pd.DataFrame) -> pd.DataFrame:
        codes, days = pd.factorize(rows["Date"].dt.normalize())
        return rows.assign(Date=pd.Series(days.strftime(date_format)).take(codes).reset_index(drop=True))

    return transform


def _format_seconds(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(Date=pd.Series(np.datetime_as_string(rows["Date"].to_numpy(), "s").tolist()))


def _sample_labels(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the labels of all predicted positives, and of a tenth of the other `rows`."""
    return rows.assign(label=rows["label"].astype("boolean").where((rows["score"] == "YES") | (rows.index % 10 == 0)))


def _make_bands(rows: pd.DataFrame) -> pd.DataFrame:
    label, risk = rows["label"].astype(float), rows["probability"]
    return rows[["Date"]].assign(a=label / 2, b=0.5, c=(1 - label) / 2, x=risk / 2, y=0.5, z=(1 - risk) / 2)


class Case(NamedTuple):
    name: str
    parameters: dict[str, Any]
    columns: tuple[str, ...] = ()  # in addition to those of the main job
    transform: Callable[[pd.DataFrame], pd.DataFrame] = lambda rows: rows
    peer: str | None = None  # the name of a query in benchmark_peers

    def select_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return this case's table, from the `rows` of make_rows."""
        return self.transform(rows[["Date", "label", "score", "patient_age", *self.columns]])


MAIN = {"METRICS_TO_CALC": ["SEN", "SP", "ACC", "F1"]}
NO_AGGREGATIONS: dict[str, Any] = {"NUMERIC_AGGS_TO_CALC": {}}
PROBABILITY = {"PROBABILITY_COLUMN_NAME": "probability"}
AUC = {"METRICS_TO_CALC": ["AUC"], **PROBABILITY, **NO_AGGREGATIONS}
SCORECARD = {"METRICS_TO_CALC": ["GINI", "KS"], "SCORE_COLUMN_NAME": "points", "SCORE_DIRECTION": "lower"}
CROSSED = {**MAIN, "SEGMENT_COLUMNS": ["patient_age & region"], "SEGMENT_BANDS": {"patient_age": [40, 65]}}
CORRELATIONS = {"METRICS_TO_CALC": [], **NO_AGGREGATIONS, "CORRELATION_COLUMNS": ["amount", "forecast"]}
AREAS = ("region", "clinic", "payer")
GRADES = ("grade", "predicted_grade")


def _make_task(task: str, label: Any, score: Any) -> dict[str, Any]:
    return {"TASK": task, "LABEL_COLUMN_NAME": label, "SCORE_COLUMN_NAME": score, **NO_AGGREGATIONS}


CASES = (
    Case("main job", MAIN, peer="main"),
    Case("date text", MAIN, transform=_format_dates("%Y-%m-%d"), peer="main"),
    Case("day-first text", MAIN, transform=_format_dates("%d/%m/%Y"), peer="day first"),
    Case("text to the second", MAIN, transform=_format_seconds, peer="main"),
    Case("hourly bins", {**MAIN, "BINS_TO_CALC": ["h"]}, peer="hourly"),
    Case("3 segment columns", {**MAIN, "SEGMENT_COLUMNS": list(AREAS)}, AREAS, peer="areas"),
    Case("200 segments", {**MAIN, "SEGMENT_COLUMNS": ["ward"]}, ("ward",), peer="wards"),
    Case("crossed segments", CROSSED, ("region",)),
    Case("weights", {**MAIN, "WEIGHT_COLUMN_NAME": "weight"}, ("weight",), peer="weighted"),
    Case("entities", {**MAIN, "ENTITY_COLUMN_NAME": "patient"}, ("patient",)),
    Case("selective labels", MAIN, transform=_sample_labels, peer="main"),
    Case("challenger", {**MAIN, "CHALLENGER_COLUMN_NAME": "second_score"}, ("second_score",)),
    Case("AUC", AUC, ("probability",), peer="auc"),
    Case("weighted AUC", {**AUC, "WEIGHT_COLUMN_NAME": "weight"}, ("probability", "weight")),
    Case("paired AUC", {**AUC, "CHALLENGER_COLUMN_NAME": "second_probability"}, ("probability", "second_probability")),
    Case("scorecard", {**SCORECARD, **NO_AGGREGATIONS}, ("points",)),
    Case("calibration", {**AUC, "METRICS_TO_CALC": ["OE", "CAL_SLOPE"]}, ("probability",)),
    Case("subgroup search", {**MAIN, "SEARCH_COLUMNS": "*"}, (*AREAS, "amount")),
    Case("median", {"METRICS_TO_CALC": [], "NUMERIC_AGGS_TO_CALC": {"amount": "median"}}, ("amount",), peer="median"),
    Case("multiclass", _make_task("multiclass", *GRADES), GRADES, peer="classes"),
    Case("regression", _make_task("regression", "amount", "forecast"), ("amount", "forecast"), peer="errors"),
    Case("distribution", _make_task("distribution", list("abc"), list("xyz")), ("probability",), _make_bands, "bands"),
    Case("drift", {**MAIN, "DRIFT_COLUMNS": ["amount", "patient_age", "region"]}, ("amount", "region")),
    Case("estimates", {**MAIN, **PROBABILITY, "ESTIMATE_WITHOUT_LABELS": True}, ("probability",)),
    Case("correlations", CORRELATIONS, ("amount", "forecast"), peer="correlations"),
)
