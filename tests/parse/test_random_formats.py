"""Any spelling of a table gives the clean result or a MonitorError: never another number, never another exception."""

import csv
import io
import json
import random
from datetime import datetime, timedelta

import pandas as pd
import pytest
from helpers import assert_results_close, run_monitor

from binned_metrics import MonitorError
from binned_monitor.io import source, text_file

JOB = {
    "METRICS_TO_CALC": ["TP", "FP", "FN", "TN", "BRIER"],
    "PROBABILITY_COLUMN_NAME": "probability",
    "NUMERIC_AGGS_TO_CALC": {"amount": ["sum", "count"]},
    "SEGMENT_COLUMNS": ["site"],
    "MIN_SEGMENT_ROWS": 0,
    "BINS_TO_CALC": ["D"],
    "ALERT_METHOD": "none",
}
EPOCH = datetime(1970, 1, 1)
TIME_TEXTS = [
    "{t:%Y-%m-%d}", "{t:%Y-%m-%dT%H:%M:%S}-07:00", "{t:%Y/%m/%d %H:%M}", "{t:%d/%m/%Y}", "{t:%m/%d/%Y %I:%M %p}",
    "{t.month}/{t.day}/{t:%y}", "{t:%d.%m.%y %H:%M}", "{t:%y-%m-%d}", "{t:%d %b %Y}", "{t:%B} {t.day}, {t.year}",
    "{t:%Y%m%d}",
]  # fmt: skip
TIMES = [
    *(lambda time, text=text: text.format(t=time) for text in TIME_TEXTS),
    lambda time: time,
    lambda time: time.date(),
    lambda time: int(f"{time:%Y%m%d}"),
    lambda time: (time - EPOCH) // timedelta(seconds=1),
    lambda time: (time - EPOCH) / timedelta(milliseconds=1),
    lambda time: (time - EPOCH) / timedelta(days=1) + 25569,
]
CLASSES = [(False, True), (0, 1), (0.0, 1.0), ("no", " Yes"), ("F", "T"), ("0", "1.0"), ("FALSE", "true")]
SWAP_SEPARATORS = str.maketrans(".,", ",.")


def make_clean_rows(generator):
    start = datetime(2020, 1, 1) + timedelta(days=generator.randrange(1800))
    seconds, scale = generator.choice([3, 40, 100]) * 86400, generator.choice([1, 10, 10_000])
    return [
        {
            "Date": start + timedelta(seconds=generator.randrange(seconds)),
            "label": generator.choice([True, False, True, False, None]),
            "score": generator.random() < 0.5,
            "probability": generator.choice([1.0, round(generator.random(), 3), round(generator.random(), 3)]),
            "amount": generator.choice([None, generator.randrange(-8, 80) * scale / 8, float(scale)]),
            "site": generator.choice(["NA", "007", "St. Mary's, east", 'the "new" one', None]),
        }
        for _ in range(generator.randrange(8, 60))
    ]


def reformat_rows(rows, generator, stored_numbers):
    separators, missing = generator.choice([{}, SWAP_SEPARATORS]), generator.choice([None, None, "", " ", "NA", "null"])

    def choose_number_format():
        # A CSV file has no stored numbers, and one table has one decimal separator.
        text = generator.choice(["{}", "{:.3f}", "{:,.4f}", " {:.9e}"] + [None] * (stored_numbers or not separators))
        return lambda value: value if text is None else text.format(value).translate(separators)

    spell = {
        "Date": generator.choice(TIMES),
        "label": generator.choice(CLASSES).__getitem__,
        "score": generator.choice(CLASSES).__getitem__,
        "probability": choose_number_format(),
        "amount": choose_number_format(),
        "site": generator.choice([str, " {} ".format]),
    }
    names = {
        name: generator.choice([name, name.upper(), name + " "]) for name in generator.sample(list(spell), len(spell))
    }
    missing_by_column = {**dict.fromkeys(spell, missing), "site": None}
    return [
        {
            shown: missing_by_column[name] if row[name] is None else spell[name](row[name])
            for name, shown in names.items()
        }
        for row in generator.sample(rows, len(rows))
    ]


def to_frame(rows, generator, directory):
    frame = pd.DataFrame(rows, dtype=generator.choice([None, object]), index=[generator.randrange(5) for _ in rows])
    frame = frame.convert_dtypes() if generator.random() < 0.3 else frame
    return frame.astype({name: "category" for name in frame if generator.random() < 0.2})


def write_delimited(rows, generator, directory):
    text, trailing = io.StringIO(), [""] * generator.randrange(2)
    ends, quoting = generator.choice(["\n", "\r\n", "\r"]), generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=generator.choice(",;\t"), lineterminator=ends, quoting=quoting)
    writer.writerows([["Scores by date"], []][: generator.randrange(3)] + [list(rows[0])])
    for row in rows:
        writer.writerows([[*row.values(), *trailing]] + [[""] * generator.randrange(8)] * (generator.random() < 0.1))
    (directory / "rows.csv").write_bytes(text.getvalue().encode(generator.choice(["utf-8", "utf-8-sig"])))
    return directory / "rows.csv"


def write_json(rows, generator, directory):
    lines = [json.dumps(row, default=str) for row in rows]
    (directory / "rows.json").write_text("\n".join(lines) if generator.random() < 0.5 else f"[{','.join(lines)}]")
    return directory / "rows.json"


@pytest.mark.filterwarnings("error:::binned_monitor")
@pytest.mark.parametrize("container", [to_frame, write_delimited, write_json])
def test_any_format_gives_the_clean_result_or_an_error(container, tmp_path, monkeypatch):
    answered, seeds = 0, range(3)
    for seed in seeds:
        generator = random.Random(f"{container.__name__} {seed}")
        rows = make_clean_rows(generator)
        expected = run_monitor(pd.DataFrame(rows), **JOB)
        assert expected["TP_overall"] == sum(bool(row["label"] and row["score"]) for row in rows)
        with monkeypatch.context() as patch:
            patch.setattr(source, "ROWS_AT_ONCE", generator.randrange(5, 60))
            patch.setattr(source, "SAMPLE_ROW_COUNT", generator.randrange(1, 5))
            patch.setattr(text_file, "BLOCK_BYTES", generator.randrange(300, 3000))
            try:
                spelled = reformat_rows(rows, generator, container is not write_delimited)
                result = run_monitor(container(spelled, generator, tmp_path), **JOB)
            except MonitorError as problem:
                assert "TIMESTAMP_FORMAT to" in str(problem) or "decimals or thousands" in str(problem), seed
                continue
        # A first or last day is covered differently by dates than by times, so sentences about it may differ.
        compared = [key for key in expected if key not in ("status", "summary", "notes")]
        assert_results_close({k: result[k] for k in compared}, {k: expected[k] for k in compared}, path=f"seed {seed}")
        answered += 1
    assert answered >= 0.5 * len(seeds)
