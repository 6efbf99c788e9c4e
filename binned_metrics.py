"""A model's performance by week, month and year, and whether it has degraded, since when, for whom and why.

ModelOp Center calls init and metrics. On a laptop, run this file or call calculate_binned_metrics.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from binned_monitor.config.build import build_config, parse_parameter_object
from binned_monitor.config.schema import PlatformJob, parse_platform_job
from binned_monitor.core.errors import MonitorError
from binned_monitor.pipeline import compute_sequence_metrics, run_job
from binned_monitor.platform_runtime import run_platform_job
from binned_monitor.result import Result
from binned_monitor.stats.detectors import Cusum

__all__ = [
    "Cusum",
    "MonitorError",
    "Result",
    "calculate_binned_metrics",
    "calculate_metrics",
    "init",
    "main",
    "metrics",
    "spark_metrics",
]

# The platform keeps nothing between init and metrics but this module.
_job: PlatformJob | None = parse_platform_job(None)


# modelop.init
def init(init_param: Mapping[str, Any] | None = None) -> None:
    """Parse and validate the job parameters in init_param["rawJson"]. Each call starts from the defaults."""
    global _job
    # If the parameters are invalid, metrics must not run on an earlier job's.
    _job = None
    _job = parse_platform_job(init_param)


# modelop.metrics
def metrics(baseline: Any, comparator: Any = None) -> Iterator[dict[str, Any]]:
    """Yield the result. baseline alone is monitored; with comparator, baseline is the reference for comparator."""
    if _job is None:
        raise MonitorError("init rejected this job's parameters. Correct them and call init again.")
    monitored, reference = (baseline, None) if comparator is None else (comparator, baseline)
    yield run_platform_job(_job, monitored, reference).to_modelop()


def calculate_binned_metrics(
    data: Any, parameters: Mapping[str, Any] | None = None, reference: Any = None, outcomes: Any = None
) -> Result:
    """Run one job, without global state, and return its Result.

    Each table is a pandas, Polars or Spark DataFrame, an Arrow table, a path, or a list of paths.

    Args:
        data: the table of predictions to monitor.
        parameters: the job parameters, as in docs/parameters.md.
        reference: a table to compare with. By default, the reference is the start of data.
        outcomes: a table of labels, if they are stored apart from the predictions.
    """
    config = build_config({} if parameters is None else parse_parameter_object(parameters, "parameters"))
    return run_job(data, config, reference, outcomes=outcomes).result


def calculate_metrics(labels: Iterable[Any], predictions: Iterable[Any], metrics: Iterable[str]) -> dict[str, float]:
    """Return each of metrics for labels and predictions, two sequences of 0 and 1. An undefined value is NaN."""
    return compute_sequence_metrics(labels, predictions, metrics)


def spark_metrics(
    external_inputs: Sequence[Mapping[str, Any]],
    external_outputs: Sequence[Mapping[str, Any]],
    external_model_assets: Sequence[Mapping[str, Any]],
) -> None:
    """Run the job on ModelOp's Spark runtime, whose setting spark.binned_metrics.parameters holds the parameters.

    The tables are read from external_inputs, and the result is written to the first of external_outputs.
    external_model_assets lists the monitor's attached files.
    """
    from binned_monitor.spark_runtime import run_spark_job

    run_spark_job(external_inputs, external_outputs, external_model_assets)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line with arguments, by default those of the process, and return the exit code."""
    from binned_monitor.command_line import run_command

    return run_command(arguments, Path(main.__code__.co_filename).resolve().parent)


# The platform may run this source as __main__ too, but then not from a file of this name.
if __name__ == "__main__" and Path(globals().get("__file__", "")).name == "binned_metrics.py":
    sys.exit(main())
