"""Opens whatever the user gives as a table, and returns it as a Source."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import pandas as pd

from binned_monitor.config.forms import parse_list
from binned_monitor.config.job_config import WILDCARD, JobConfig
from binned_monitor.core.errors import MonitorError
from binned_monitor.io.arrow_tables import open_arrow_table
from binned_monitor.io.dataset import open_files
from binned_monitor.io.headers import count_matching_columns
from binned_monitor.io.nested_fields import ResolvedSource
from binned_monitor.io.outcomes import Join, JoinedSource
from binned_monitor.io.source import FrameSource, ReadOptions, Source
from binned_monitor.io.spark import SparkSource, join_on_spark, open_spark_frame


def open_monitored(data: Any, outcomes: Any, config: JobConfig, encoding: str | None) -> Source:
    """Return the predictions in `data`, with their labels from `outcomes` if that is not None."""
    join = _build_join(config, outcomes)
    options = _build_read_options(config, config.list_columns(), join, encoding, is_monitored=True)
    source = _open_table(data, options)
    return _join_outcomes(source, outcomes, join, options) if join and source.columns else source


def open_reference(data: Any, outcomes: Any, config: JobConfig, encoding: str | None) -> Source:
    """Return the reference table in `data`. It takes labels from `outcomes` only if it has the key and no labels."""
    join = _build_join(config, outcomes)
    options = _build_read_options(config, config.list_columns(monitored=False), join, encoding, is_monitored=False)
    source = _open_table(data, options)
    has_columns = partial(count_matching_columns, source.columns)
    if join and has_columns([join.key]) and not has_columns(join.labels):
        return _join_outcomes(source, outcomes, join, options)
    return source


def open_source(data: Any, config: JobConfig, columns: Sequence[str], encoding: str | None) -> Source:
    """Return `data` without a join, to inspect its `columns` before the job."""
    return _open_table(data, _build_read_options(config, columns, None, encoding, is_monitored=False))


def _build_join(config: JobConfig, outcomes: Any) -> Join | None:
    key = config.join_column_name
    if outcomes is None:
        if key is None and config.missing_outcome_value is None:
            return None
        raise MonitorError(
            f"{'JOIN_COLUMN_NAME' if key else 'MISSING_OUTCOME_VALUE'} is set, but there is no table of outcomes."
            " Give one with --outcomes or calculate_binned_metrics(outcomes=), or remove the parameter."
        )
    if key is None:
        raise MonitorError(
            "A table of outcomes needs JOIN_COLUMN_NAME. Set it to the key column that both tables have."
        )
    labels = config.labels or parse_list(config.label_column_name)
    if count_matching_columns(labels, [key]):
        raise MonitorError("JOIN_COLUMN_NAME names the label. Set it to the key column that both tables have.")
    return Join(key, labels, config.task, config.missing_outcome_value)


def _build_read_options(
    config: JobConfig, columns: Iterable[str], join: Join | None, encoding: str | None, is_monitored: bool
) -> ReadOptions:
    key = [join.key] if join else []
    predictions = [*config.scores, *config.probabilities.values()]
    weight = [config.weight_column_name] if config.weight_column_name else []
    expected = [name for name in dict.fromkeys([*columns, *config.search_columns, *key]) if name != WILDCARD]
    required = [config.timestamp_column, *(key or config.labels), *predictions, *weight]
    return ReadOptions(config, expected, required, encoding, is_monitored)


def _open_table(data: Any, options: ReadOptions) -> ResolvedSource:
    return ResolvedSource(_open_by_type(data, options), options)


def _open_by_type(data: Any, options: ReadOptions) -> Source:
    if isinstance(data, pd.DataFrame):
        return FrameSource(data)
    paths = data if isinstance(data, (list, tuple)) else [data]
    if paths and all(isinstance(path, (str, os.PathLike)) for path in paths):
        return open_files(paths, options)
    # By name, as importing these libraries takes seconds.
    library, type_name = type(data).__module__.split(".")[0], type(data).__name__
    if library == "pyspark" and type_name == "DataFrame":
        return open_spark_frame(data)
    if library in ("polars", "pyarrow") or (library != "pandas" and hasattr(type(data), "__arrow_c_stream__")):
        return open_arrow_table(data)
    raise MonitorError(
        f"The data must be a pandas DataFrame, a Spark, Polars or Arrow table, or one or more paths, not {type_name}."
    )


def _join_outcomes(predictions: ResolvedSource, outcomes: Any, join: Join, options: ReadOptions) -> Source:
    columns = [join.key, *join.labels]
    options_for_outcomes = options._replace(expected_columns=columns, required_columns=columns)
    table = _open_table(outcomes, options_for_outcomes._replace(is_monitored=False, is_outcomes=True))
    if isinstance(predictions.inner, SparkSource):
        return ResolvedSource(join_on_spark(predictions.inner, table, join, options.is_monitored), options)
    return JoinedSource(predictions, table, join, options.is_monitored)
