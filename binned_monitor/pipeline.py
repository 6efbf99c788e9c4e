"""One job from start to end: open the tables, scan them, resolve the reference, evaluate, and check."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from binned_monitor.aggregate.aggregate import pool_groups
from binned_monitor.aggregate.values import Values
from binned_monitor.challenger import add_comparison
from binned_monitor.checks.attribution import make_subgroup_table
from binned_monitor.checks.reference_choice import resolve_reference
from binned_monitor.checks.remedies import is_local_change
from binned_monitor.checks.verdict import reach_verdict
from binned_monitor.config.build import build_config
from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.errors import MonitorError
from binned_monitor.evaluate.evaluation import Evaluation, get_monitored_specs
from binned_monitor.evaluate.tables import compute_reference_calibration
from binned_monitor.inference.inputs import resolve_columns
from binned_monitor.inference.suggestions import suggest_parameters_on_error, validate_columns_exist
from binned_monitor.io.headers import find_column_index
from binned_monitor.io.source import Source
from binned_monitor.io.tables import open_monitored, open_reference
from binned_monitor.parse.options import collect_parse_notes
from binned_monitor.reference.alignment import align_reference
from binned_monitor.reference.reference import Reference, build_reference_from_table, validate_reference_predictions
from binned_monitor.reference.serialization import load_reference
from binned_monitor.reference.specs import get_reference_specs
from binned_monitor.report.gather import collect_findings
from binned_monitor.result import Result
from binned_monitor.scan.correlations import compute_correlations
from binned_monitor.scan.scan import ScanResult, scan_source
from binned_monitor.subgroups.search import search_subgroups


class Finished(NamedTuple):
    """The result of a job, with what saving its reference needs."""

    result: Result
    reference: Reference | None
    config: JobConfig


def run_job(
    data: Any, config: JobConfig, reference_data: Any = None, encoding: str | None = None, outcomes: Any = None
) -> Finished:
    """Run the job config.

    Args:
        data: the monitored table, in any form that io/ opens.
        config: the parsed parameters, which are resolved against the tables here.
        reference_data: a second table that serves as the reference.
        encoding: that of text files.
        outcomes: a table of labels, if they are kept apart from the predictions.
    """
    # An undefined value arises as 0/0, and the Result gives the reason.
    with np.errstate(all="ignore"):
        sources = [open_monitored(data, outcomes, config, encoding)]
        if reference_data is not None:
            sources.append(open_reference(reference_data, outcomes, config, encoding))
        validate_columns_exist(config, sources[0])
        return _run_on_sources(sources, resolve_columns(config, sources))


def _run_on_sources(sources: list[Source], config: JobConfig) -> Finished:
    """Run the job config on the first of sources. A second one is the reference."""
    source, reference_source = sources[0], sources[1] if len(sources) > 1 else None
    config, separate, reference_scan = _load_separate_reference(config, reference_source)
    with suggest_parameters_on_error(config, source):
        scan = scan_source(source, config, partial(get_monitored_specs, config))
    tables = {"correlations": compute_correlations(source, scan, config)} if config.correlation_columns else {}
    parse_notes = collect_parse_notes(config, scan.parse_options, scan.format_counts)
    notes = [*config.notes, *parse_notes, *_list_approximation_notes(scan, source)]

    scan, separate = align_reference(scan, separate)
    reference, binned = resolve_reference(scan, separate, config)
    validate_reference_predictions(reference_scan or scan, reference, config)
    evaluation = add_comparison(source, scan, Evaluation(scan, binned))
    subgroups, search_notes = search_subgroups(sources, scan, evaluation)
    if subgroups is not None:
        subgroups = list(filter(is_local_change, subgroups))
        tables["subgroups"] = make_subgroup_table(subgroups, evaluation)

    verdict = reach_verdict(evaluation, scan.untimed and pool_groups(scan.untimed, 1), subgroups or ())
    findings = collect_findings(
        scan,
        evaluation,
        verdict,
        notes=[*notes, *source.notes, *search_notes],
        asset="comparator" if reference_source else "baseline",
        tables=tables,
        data_name=source.name,
        reference_name=reference_source.name if reference_source else config.reference_file,
    )
    if reference:
        reference = reference._replace(calibration=compute_reference_calibration(evaluation))
    return Finished(Result(findings), reference, config)


def _load_separate_reference(
    config: JobConfig, source: Source | None
) -> tuple[JobConfig, Reference | None, ScanResult | None]:
    """Return config as the second table source or REFERENCE_FILE resolves it, that reference, and the table's scan."""
    if source and config.reference_file:
        raise MonitorError("There are two references: a second table and REFERENCE_FILE. Give one of them.")
    if source:
        reference, notes, scan = _scan_reference(source, config)
    elif config.reference_file:
        (config, reference), notes, scan = load_reference(config), [], None
    else:
        return config, None, None
    if config.reference_end is not None:
        notes.append("REFERENCE_END has no effect, as a separate reference was given.")
    if config.reference_start is not None:
        notes.append("Rows before REFERENCE_START are not judged. The separate reference still serves for the rest.")
    return config.resolve(notes, drift_columns=reference.parse_options.kinds), reference, scan


def _scan_reference(source: Source, config: JobConfig) -> tuple[Reference, list[str], ScanResult]:
    """Return the reference that source gives for config, the notes on reading it, and its scan."""
    has_timestamps = find_column_index(config.timestamp_column, source.columns) is not None
    table_config = config.resolve(challenger_column_name=None, correlation_columns=[])
    scan = scan_source(
        source,
        table_config,
        lambda options: get_reference_specs(table_config, options.kinds),
        "the reference table",
        has_timestamps,
    )
    parse_notes = [*collect_parse_notes(table_config, scan.parse_options, scan.format_counts), *source.notes]
    notes = [f"In the reference: {note}" for note in parse_notes]
    reference = build_reference_from_table(scan, config, has_timestamps)
    if untimed_count := scan.rows - reference.row_count:
        notes.append(f"{untimed_count:,} of the reference's rows have no usable time and were left out.")
    return reference, notes, scan


def _list_approximation_notes(scan: ScanResult, source: Source) -> Iterator[str]:
    """Yield a note if the ranks in scan come from a summary of the values in source."""
    parts = [part for part in scan.aggregate.accumulators.values() if isinstance(part, Values)]
    limited = [part for part in parts if part.max_exact_count < np.inf]
    max_count = source.max_exact_values or min((part.max_exact_count for part in limited), default=0)
    if any(part.n[scan.aggregate.group == 0].sum() > max_count for part in limited):
        yield (
            f"Where a bin holds more than {max_count:,} distinct values, measures of rank come from a summary of them."
            " AUC, KS and a quantile's rank are then within 1e-4 of the exact value."
        )


def compute_sequence_metrics(
    labels: Iterable[object], predictions: Iterable[object], metrics: Iterable[str] | str
) -> dict[str, float]:
    """Return the value of each of metrics for the binary labels and predictions, or NaN where it is undefined."""
    if not all(isinstance(argument, Iterable) for argument in (labels, predictions, metrics)):
        raise MonitorError("Give three sequences, as in calculate_metrics([1, 0, 1], [1, 1, 1], ['SEN', 'PPV']).")
    # Lists, so that two Series are paired by position and not by index.
    actual, predicted = list(labels), list(predictions)
    if len(actual) != len(predicted):
        raise MonitorError(
            f"There are {len(actual):,} labels and {len(predicted):,} predictions. Give as many of each."
        )
    rows = pd.DataFrame({"Date": np.zeros(len(actual), "M8[ns]"), "labels": actual, "predictions": predicted})
    parameters = {
        "LABEL_COLUMN_NAME": "labels",
        "SCORE_COLUMN_NAME": "predictions",
        "MAX_UNUSABLE_SHARE": 0,
        "METRICS_TO_CALC": metrics if isinstance(metrics, str) else list(metrics),
        "BINS_TO_CALC": ["D"],
        "NUMERIC_AGGS_TO_CALC": {},
        "ALERT_METHOD": "none",
    }
    findings = run_job(rows, build_config(parameters)).result._findings
    return {name: float(series.overall.value[0, 0]) for name, series in findings.series.items()}
