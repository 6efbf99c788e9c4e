"""Prints the verdicts on logs whose labels come late or selectively, and the coverage of corrected intervals.

python -m tools.simulate_labels [--runs 200]
"""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from binned_metrics import calculate_binned_metrics

MONDAY, WEEK_COUNT, ONSET_WEEK = pd.Timestamp("2021-01-04"), 104, 65
JOB = {"BINS_TO_CALC": ["W"], "REFERENCE_END": "2022-01-02", "METRICS_TO_CALC": ["SEN", "SP", "PPV", "F1"]}
STATUSES = ("ok", "warning", "unknown", "degraded")


def make_log(seed: int, rows: int = 1000, prevalence: float = 0.05, later_sensitivity: float = 0.8) -> pd.DataFrame:
    """Two years with sensitivity 0.8 and specificity 0.9. draw is uniform, for choosing which rows get labels."""
    random, week = np.random.default_rng(seed), np.arange(WEEK_COUNT).repeat(rows)
    label, day = random.random(len(week)) < prevalence, 7 * week + random.integers(0, 7, len(week))
    flagged = np.where(label, np.where(week < ONSET_WEEK, 0.8, later_sensitivity), 0.1)
    return pd.DataFrame(
        {
            "Date": MONDAY + pd.to_timedelta(day, unit="D"),
            "day": day,
            "week": week,
            "label": 1.0 * label,
            "score": 1.0 * (random.random(len(week)) < flagged),
            "draw": random.random(len(week)),
            "daily_draw": random.random(7 * WEEK_COUNT)[day],
        }
    )


def keep_labels(rows: pd.DataFrame, mask: Any) -> pd.DataFrame:
    return rows.assign(label=rows.label.where(mask))


def delay_positives(rows: pd.DataFrame, interim_label: float = np.nan) -> pd.DataFrame:
    """True outcomes are reported after an exponential delay, with a mean of 30 days."""
    is_late = (rows.label == 1) & (rows.day - 30 * np.log(rows.draw) > 7 * WEEK_COUNT)
    return rows.assign(label=rows.label.mask(is_late, interim_label))


def audit_labels(rows: pd.DataFrame, before: float = 0.1, after: float | None = None) -> pd.DataFrame:
    """Keep the labels of all rows predicted true, and of the others at the rate before or after ONSET_WEEK."""
    rate = np.where(rows.week < ONSET_WEEK, before, before if after is None else after)
    return keep_labels(rows, (rows.score == 1) | (rows.draw < rate))


def _add_labels(rows: pd.DataFrame) -> pd.DataFrame:
    """Double the labelled proportion of rows twelve weeks before ONSET_WEEK."""
    return keep_labels(rows, rows.draw < np.where(rows.week < ONSET_WEEK - 12, 0.3, 0.6))


DELAY = {"LABEL_DELAY": "120D"}
CASES: dict[str, tuple[Callable[[pd.DataFrame], pd.DataFrame], dict[str, Any]]] = {
    "every row has a label": (lambda rows: rows, {}),
    "a steady 30% have labels": (lambda rows: keep_labels(rows, rows.draw < 0.3), {}),
    "30% and later 60% have labels": (_add_labels, {}),
    "one day in ten has none": (lambda rows: keep_labels(rows, rows.daily_draw > 0.1), {}),
    "positives come a month late": (delay_positives, {}),
    "the same, with LABEL_DELAY 120D": (delay_positives, DELAY),
    "false until reported, with LABEL_DELAY 120D": (lambda rows: delay_positives(rows, 0), DELAY),
    "alerts and a 10% audit": (audit_labels, {}),
    "the audit is halved": (lambda rows: audit_labels(rows, 0.1, 0.05), {}),
    "the audit is doubled": (lambda rows: audit_labels(rows, 0.05, 0.1), {}),
}


def _print_verdicts(seeds: range) -> None:
    print(f"| Labels | {' | '.join(STATUSES)} | degraded after a fall to 0.6 |\n|---|{'---:|' * 5}")
    for name, (change, parameters) in CASES.items():
        unchanged, degraded = (
            Counter(
                calculate_binned_metrics(change(make_log(seed, later_sensitivity=later)), {**JOB, **parameters}).status
                for seed in seeds
            )
            for later in (0.8, 0.6)
        )
        counts = [*(unchanged[status] for status in STATUSES), degraded["degraded"]]
        print(f"| {name} | {' | '.join(f'{count / len(seeds):.0%}' for count in counts)} |", flush=True)


def _print_coverage(seeds: range) -> None:
    truth = {"SEN": 0.8, "SP": 0.9, "F1": 0.08 / 0.185, "ACC": 0.895}
    print(f"\n| 95% intervals with a 10% audit | {' | '.join(truth)} |\n|---|{'---:|' * len(truth)}")
    for name, frequency in (("weekly", "W"), ("monthly", "MS"), ("yearly", "YS")):
        job = {**JOB, "METRICS_TO_CALC": list(truth), "BINS_TO_CALC": [frequency]}
        table = pd.concat(calculate_binned_metrics(audit_labels(make_log(seed)), job).table for seed in seeds)
        table = table[table.value.notna()]
        coverage = table.series.map(truth).astype(float).between(table.low, table.high).groupby(table.series).mean()
        print(f"| {name} bins | {' | '.join(f'{coverage[code]:.1%}' for code in truth)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    seeds = range(parser.parse_args().runs)
    _print_verdicts(seeds)
    _print_coverage(seeds)


if __name__ == "__main__":
    main()
