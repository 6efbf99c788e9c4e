"""Times each feature through each interface, beside hand-written DuckDB or Polars on the same rows.

Prints Markdown tables for docs/speed.md. Each interface is a column: `platform` is init and metrics, `call` is
calculate_binned_metrics with its table, and `shell` is the command line on a CSV file.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import binned_metrics
from tools.benchmark_cases import CASES, MAIN, PROBABILITY, Case, make_rows

INTERFACES = ("platform", "call", "shell")
RANKED = {
    "METRICS_TO_CALC": ["SEN", "AUC"],
    "NUMERIC_AGGS_TO_CALC": {"patient_age": "median"},
    "SEGMENT_COLUMNS": ["region"],
    **PROBABILITY,
}
# A child's peak memory starts from its parent's, so a small intermediate process measures it.
MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
# Repetition stops once a measurement has taken this long in total.
REPETITION_SECONDS = 1.0


def measure_seconds(function: Callable[[], Any]) -> float:
    """Return the shortest time of up to three calls of `function`."""
    durations: list[float] = []
    while len(durations) < 3 and sum(durations) < REPETITION_SECONDS:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure_process(*arguments: object) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of one Python process with `arguments`."""
    command = [sys.executable, "-c", MEASURE_SCRIPT, sys.executable, *map(str, arguments)]
    seconds, megabytes = map(float, subprocess.check_output(command).split())
    return seconds, megabytes


def measure_command_line(path: Path, parameters: dict[str, Any]) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of the command line on the file at `path`, with `parameters`."""
    parameter_path, output_path = path.with_name("parameters.json"), path.with_name("output.json")
    parameter_path.write_text(json.dumps(parameters))
    return measure_process(binned_metrics.__file__, path, "--parameters", parameter_path, "--output", output_path)


def run_on_platform(rows: pd.DataFrame, parameters: dict[str, Any]) -> None:
    """Run the job with `parameters` on `rows` as ModelOp Center does."""
    binned_metrics.init({"rawJson": json.dumps({"jobParameters": parameters})})
    next(binned_metrics.metrics(rows))


def write_file(rows: pd.DataFrame, path: Path) -> None:
    """Write `rows` in the format of the suffix of `path`. Without DuckDB, which is much faster, it must be CSV."""
    if importlib.util.find_spec("duckdb"):
        from tools.benchmark_peers import copy_to_file

        copy_to_file(rows, path)
    else:
        rows.to_csv(path, index=False)


def print_row(*fields: object, is_header: bool = False) -> None:
    """Print `fields` as a row of a Markdown table, with a rule below it if `is_header`."""
    rule = "\n" + "|---" * len(fields) + "|" if is_header else ""
    print("| " + " | ".join(map(str, fields)) + " |" + rule, flush=True)


def time_case(case: Case, all_rows: pd.DataFrame, interfaces: list[str], directory: Path) -> None:
    """Print the times of `case` on `all_rows` through `interfaces`, with temporary files in `directory`."""
    rows, seconds, ratio = case.select_rows(all_rows), {}, ""
    if "platform" in interfaces:
        seconds["platform"] = measure_seconds(partial(run_on_platform, rows, case.parameters))
        if case.peer and importlib.util.find_spec("duckdb") and importlib.util.find_spec("polars"):
            from tools.benchmark_peers import make_peer

            engine, run_peer = make_peer(case.peer, rows)
            ratio = f"{measure_seconds(run_peer) / seconds['platform']:.2f} {engine}"
    if "call" in interfaces:
        seconds["call"] = measure_seconds(lambda: binned_metrics.calculate_binned_metrics(rows, case.parameters).table)
    if "shell" in interfaces:
        write_file(rows, directory / "rows.csv")
        seconds["shell"] = measure_command_line(directory / "rows.csv", case.parameters)[0]
    print_row(case.name, *(f"{seconds[interface] * 1e3:,.0f}" for interface in interfaces), ratio)


def time_files(row_count: int, directory: Path) -> None:
    """Print the time and memory for a file of `row_count` rows in each format, written in `directory`."""
    from tools.benchmark_peers import run_main_query

    rows = make_rows(row_count)[["Date", "label", "score", "patient_age", "probability", "region"]]
    header = ("Python call", "DuckDB", "Command line", "With AUC, a median and 20 segments")
    print_row("Format", "Size", *header, is_header=True)
    for suffix in ("csv", "parquet", "jsonl"):
        path = directory / f"rows.{suffix}"
        write_file(rows.round({"probability": 6}), path)
        calls = partial(binned_metrics.calculate_binned_metrics, path, MAIN), partial(run_main_query, path)
        fields = [f"{measure_seconds(call):.2f} s" for call in calls]
        fields += ["{:.2f} s, {:,.0f} MB".format(*measure_command_line(path, job)) for job in (MAIN, RANKED)]
        print_row(suffix, f"{path.stat().st_size / 1e6:,.0f} MB", *fields)
        path.unlink()


def main() -> None:
    """Run the benchmarks that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=float, default=[5000, 1e6], help="the row counts")
    parser.add_argument("--cases", nargs="+", choices=[case.name for case in CASES], help="by default all")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--files", action="store_true", help="time each file format instead of the cases")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for row_count in map(int, options.rows):
            print(f"\n{row_count:,} rows, pandas {pd.__version__}\n")
            if options.files:
                time_files(row_count, Path(directory))
                continue
            print_row("Case", *(f"{interface} (ms)" for interface in options.interfaces), "Peer ratio", is_header=True)
            all_rows = make_rows(row_count)
            for case in CASES:
                if not options.cases or case.name in options.cases:
                    time_case(case, all_rows, options.interfaces, Path(directory))


if __name__ == "__main__":
    main()
