"""Measures the subgroup search on synthetic logs: python -m tools.simulate_search [--runs 20] [--only TEXT]."""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from binned_metrics import calculate_binned_metrics

FIRST_DAY, REFERENCE_END = pd.Timestamp("2021-01-04"), "2022-01-02"
WEEK_COUNT, ONSET_WEEK = 104, 70
OLD_APP_USERS = "channel == 'app' and age >= 60"
# The Jaccard index of a reported and a planted subgroup.
CLOSE_OVERLAP, ROUGH_OVERLAP = 0.7, 0.15


class Scenario(NamedTuple):
    """Two years of a model whose inputs are x1, x2 and income. Every change starts in ONSET_WEEK."""

    planted: tuple[str, ...] = ()  # the rules of the subgroups that degrade
    severity: float = 0.4  # the proportion of their scores that are replaced by those of random rows
    score_offset: float = 0.0  # added to every logit
    score_slope: float = 1.0  # multiplies every logit
    outcome_offset: float = 0.0  # added to the true logit
    threshold: float = 0.4
    noise: float = 0.0  # the standard deviation of the noise that is added to every logit
    x1_scale: float = 1.0  # shifts the population
    stay: int = 1  # the weeks for which each entity is scored
    repeat_count: int = 1  # how often each row is logged, on average
    weekly_row_count: int = 1000
    extra_column_count: int = 14
    task: str = "binary"
    metrics: tuple[str, ...] = ("SEN", "SP")

    def generate_rows(self, seed: int) -> pd.DataFrame:
        """Return the log of the scenario for seed."""
        rng = np.random.default_rng(seed)
        count = self.weekly_row_count * (WEEK_COUNT - 1 + self.stay) // self.stay // self.repeat_count
        first_week = rng.integers(1 - self.stay, WEEK_COUNT, count)
        rows = pd.DataFrame(
            {
                "age": rng.integers(18, 90, count),
                "channel": rng.choice(["app", "web", "branch", "phone"], count, p=[0.25, 0.35, 0.3, 0.1]),
                "region": rng.choice(list("ABCDEFGH"), count),
                "income": rng.lognormal(10.5, 0.6, count).round(-1),
                "x1": (rng.standard_normal(count) * np.where(first_week < ONSET_WEEK, 1, self.x1_scale)).round(3),
                "x2": rng.standard_normal(count).round(3),
                **{
                    f"z{index}": rng.standard_normal(count).round(3) if index % 2 else rng.choice(list("uvwx"), count)
                    for index in range(self.extra_column_count)
                },
            }
        )
        rows = rows.assign(**self._generate_predictions(rng, rows, first_week >= ONSET_WEEK))
        rows = rows.loc[rows.index.repeat(self.stay)]
        week = first_week[rows.index] + np.tile(np.arange(self.stay), count)
        rows["Date"] = FIRST_DAY + pd.to_timedelta(7 * week + rng.integers(0, 7, len(week)), unit="D")
        rows = rows[(week >= 0) & (week < WEEK_COUNT)].reset_index(drop=True)
        return rows.loc[rows.index.repeat(rng.geometric(1 / self.repeat_count, len(rows)))].reset_index(drop=True)

    def _generate_predictions(self, rng: np.random.Generator, rows: pd.DataFrame, is_late: Any) -> dict[str, Any]:
        count = len(rows)
        true_logit = (-0.7 + 2.4 * rows.x1 + 1.2 * rows.x2 - 1.5 * (rows.income < 25_000)).to_numpy()
        logit = true_logit * np.where(is_late, self.score_slope, 1)
        logit += is_late * (self.score_offset + self.noise * rng.standard_normal(count))
        for rule in self.planted:
            is_corrupted = is_late & rows.eval(rule).to_numpy() & (rng.random(count) < self.severity)
            logit = np.where(is_corrupted, rng.permutation(true_logit), logit)
        outcome = true_logit + is_late * self.outcome_offset + rng.logistic(size=count)
        if self.task == "regression":
            return {"label": outcome, "score": logit}
        if self.task == "multiclass":
            return {"label": np.digitize(outcome, [-2, 1]), "score": np.digitize(logit, [-2, 1])}
        probability = (1 / (1 + np.exp(-logit))).round(5)
        score = probability >= np.where(is_late, self.threshold, 0.4)
        return {"label": outcome > 0, "score": score, "probability": probability}

    def build_parameters(self) -> dict[str, Any]:
        """Return the parameters of the job that searches the scenario's log."""
        return {
            "TASK": self.task,
            "METRICS_TO_CALC": list(self.metrics),
            "BINS_TO_CALC": ["W"],
            "REFERENCE_END": REFERENCE_END,
            "SEARCH_COLUMNS": "*",
            **({"PROBABILITY_COLUMN_NAME": "probability"} if self.task == "binary" else {}),
        }


def compute_overlap(rows: pd.DataFrame, rule: str, planted_rule: str) -> float:
    """Return the Jaccard index of the rows that rule and planted_rule select."""
    selected, planted = rows.eval(rule), rows.eval(planted_rule)
    return float((selected & planted).sum() / (selected | planted).sum())


UNCHANGED = Scenario(metrics=("SEN", "SP", "PPV", "AUC", "BRIER"))
LARGE = UNCHANGED._replace(weekly_row_count=3000, extra_column_count=2)
PLANTED = Scenario((OLD_APP_USERS,))
SCENARIOS = {
    "no change": UNCHANGED,
    "no change, each row logged 12 times": UNCHANGED._replace(repeat_count=12),
    "no change, entities scored for 26 weeks": UNCHANGED._replace(stay=26),
    "global: scores offset by 1": LARGE._replace(score_offset=1),
    "global: outcome odds times 2.7": LARGE._replace(outcome_offset=1),
    "global: threshold from 0.4 to 0.7": LARGE._replace(threshold=0.7),
    "global: population shift": LARGE._replace(x1_scale=0.4),
    "global: noise in every score": LARGE._replace(noise=2),
    "global: regression, offset": LARGE._replace(task="regression", metrics=("RMSE", "BIAS"), score_offset=1.5),
    "global: regression, slope": LARGE._replace(task="regression", metrics=("RMSE", "BIAS"), score_slope=1.5),
    "subgroup: 40% of scores random": PLANTED,
    "subgroup: 25% of scores random": PLANTED._replace(severity=0.25),
    "subgroup: 15% of scores random": PLANTED._replace(severity=0.15),
    "subgroup: on an input of the model": Scenario(("income < 25000",)),
    "subgroup: with a global offset": PLANTED._replace(score_offset=0.5),
    "subgroup: two": Scenario((OLD_APP_USERS, "region == 'C'")),
    "subgroup: AUC": PLANTED._replace(metrics=("AUC",)),
    "subgroup: Brier score": PLANTED._replace(metrics=("BRIER",)),
    "subgroup: multiclass": PLANTED._replace(task="multiclass", metrics=("ACC",)),
    "subgroup: regression": PLANTED._replace(task="regression", metrics=("RMSE",)),
    "subgroup: 100 columns": PLANTED._replace(extra_column_count=94),
}


def run_scenario(scenario: Scenario, seed: int) -> tuple[bool, bool, bool]:
    """Return whether all planted subgroups are found closely, whether roughly, and whether a false one is reported."""
    rows = scenario.generate_rows(seed)
    table = calculate_binned_metrics(rows, scenario.build_parameters()).to_modelop()["subgroups"]
    overlaps = [compute_overlap(rows, row["rule"], rule) for row in table for rule in scenario.planted]
    overlap = np.reshape(overlaps, (len(table), len(scenario.planted)))
    worst_match = overlap.max(axis=0, initial=0).min(initial=1)
    is_false = overlap.max(axis=1, initial=0) < ROUGH_OVERLAP
    return bool(worst_match >= CLOSE_OVERLAP), bool(worst_match >= ROUGH_OVERLAP), bool(is_false.any())


def main() -> None:
    """Print a Markdown table of the rates in each scenario."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--only", default="", help="text that the name of a scenario must contain")
    arguments = parser.parse_args()
    print("| Scenario | Found closely | Found at least roughly | False subgroup |\n|---|---|---|---|")
    for name, scenario in SCENARIOS.items():
        if arguments.only in name:
            rates = np.mean([run_scenario(scenario, seed) for seed in range(arguments.runs)], axis=0)
            close, rough, false = (f"{rate:.0%}" for rate in rates)
            print(f"| {name} | {f'{close} | {rough}' if scenario.planted else '|'} | {false} |", flush=True)


if __name__ == "__main__":
    main()
