"""Writes the synthetic sample: a sepsis model at three sites, with a story for the monitor to find.

- Weekly volume is uneven.
- From July 2023 the model misses many more cases at the East site.
- From 2024 patients are older.
- Many of the last weeks' labels have not arrived.
- The second model is a little sharper, and is not hurt at the East site.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd

SAMPLE = Path(__file__).resolve().parent.parent / "synthetic_2021_2024_prediction_data.csv"
CUT = 0.3


def _chance(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-log_odds))


def make_sample(seed: int = 2021) -> pd.DataFrame:
    # RandomState, because numpy promises that its stream never changes.
    random = np.random.RandomState(seed)
    days = pd.date_range("2021-01-01", "2024-12-31")
    week = (np.arange(len(days)) + 4) // 7
    busy = np.exp(random.uniform(np.log(6), np.log(52), week.max() + 1))
    dates = days.repeat(random.poisson(busy[week]))
    rows = len(dates)
    site = random.choice(["North", "South", "East"], rows, p=[0.4, 0.3, 0.3])
    age = random.normal(58 + 7 * (dates.year == 2024), 15).clip(18, 99).round().astype(int)
    label = random.uniform(size=rows) < 0.22
    # With signals of unit variance this far apart, these are the true log odds.
    apart, prior = 2.1, np.log(0.22 / 0.78)
    noise = random.normal(size=rows)
    blunted = label & (site == "East") & (dates >= "2023-07-01")
    probability = _chance(prior + apart * (noise + apart * (label - 0.5) - 0.95 * blunted)).round(3)
    second = _chance(prior + 2.25 * (0.8 * noise + 0.6 * random.normal(size=rows) + 2.25 * (label - 0.5)))
    waiting = random.uniform(size=rows) < np.clip(1 - (days[-1] - dates).days / 24, 0, 0.95)
    return pd.DataFrame(
        {
            "Date": dates.strftime("%Y-%m-%d"),
            "label": np.where(waiting, "", label.astype(str)),
            "score": np.where(probability >= CUT, "YES", "NO"),
            "patient_age": age,
            "probability": probability,
            "site": site,
            "challenger_score": np.where(second >= CUT, "YES", "NO"),
        }
    )


if __name__ == "__main__":
    SAMPLE.write_bytes(make_sample().to_csv(index=False).replace("\r\n", "\n").encode())
