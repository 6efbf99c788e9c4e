"""Runs the subgroup search: chooses its rows and columns, screens the rules, and confirms them as segments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from binned_monitor.aggregate.aggregate import Rollup, make_segment
from binned_monitor.config.job_config import SeriesSpec
from binned_monitor.core.arrays import Array, to_optional_float
from binned_monitor.evaluate.binned import PRIMARY, BinnedData
from binned_monitor.evaluate.bins import Bins, SeriesGrid
from binned_monitor.evaluate.evaluation import Evaluation, get_monitored_specs
from binned_monitor.evaluate.monitor import Monitor
from binned_monitor.evaluate.observations import is_performance, observe_series
from binned_monitor.inference.inputs import describe_exclusions, select_input_columns
from binned_monitor.inference.profiles import Profile
from binned_monitor.io.headers import find_column_indices
from binned_monitor.io.source import Source
from binned_monitor.parse.format_counts import FormatCounts
from binned_monitor.parse.rows import Batch, BatchParser, count_rows
from binned_monitor.reference.alignment import align_reference
from binned_monitor.reference.reference import Reference, rebuild_reference
from binned_monitor.scan.scan import ScanResult, rescan_source
from binned_monitor.stats.contrast import MAJORITY_FACTOR
from binned_monitor.stats.episodes import Episode, find_episodes
from binned_monitor.subgroups.losses import choose_grader
from binned_monitor.subgroups.rows import RowStore, TableReader
from binned_monitor.subgroups.rules import Feature
from binned_monitor.subgroups.screen import Candidate, Screen

# No column of the user's can have these names. The first says whether a row satisfies one rule, and the second which
# rule it satisfies first.
RULE_COLUMN, PARTITION_COLUMN = "\0rule {}", "\0partition"
OUTSIDE, INSIDE = "outside", "inside"


class Subgroup(NamedTuple):
    """One episode of a metric in the rows of a rule. A value is None if it is undefined or withheld."""

    rule: str
    series: SeriesSpec
    episode: Episode  # in indices of the monitoring bins
    rows: Rollup  # of every group during the episode
    reference: float
    value: float
    rest_reference: float | None
    rest_value: float | None
    evaluation: Evaluation  # in which the subgroups are segments
    group: int  # the index of its rows among the groups of evaluation
    exclusive_group: int  # the same, without the rows of earlier subgroups
    rest_group: int  # the same for the other rows

    @property
    def grid(self) -> SeriesGrid:
        """The metric in the primary bins, with one line."""
        return SeriesGrid(*(field[[self.group]] for field in self.evaluation.grids[PRIMARY][self.series.name]))


def confirm_candidates(
    candidates: Sequence[Candidate], store: RowStore, scan: ScanResult, reference: Reference, alert_rate: float
) -> list[Subgroup]:
    """Return the episodes of each of candidates, in its first metric that fell much further than in the rest.

    Args:
        candidates: the rules that the screen accepted.
        store: their rows, whose tables are scanned once more.
        scan: the job's scan of the monitored table.
        reference: the job's reference, whose period and exclusions are kept.
        alert_rate: the yearly rate of false alerts.
    """
    evaluation = _evaluate_candidates(store, candidates, scan, reference)
    subgroups: list[Subgroup] = []
    for index, candidate in enumerate(candidates):
        # The screen has ruled out a global change only for the metrics of the candidate's loss.
        for series in (series for series in evaluation.series if series.name in candidate.series_names):
            if episodes := list(_measure_episodes(candidate, index, series, evaluation, alert_rate)):
                subgroups += [subgroup for subgroup in episodes if subgroup.episode.until is None] or episodes[-1:]
                break
    return subgroups


def _evaluate_candidates(
    store: RowStore, candidates: Sequence[Candidate], scan: ScanResult, reference: Reference
) -> Evaluation:
    """Return the job's metrics with the rows of candidates as segments."""
    used = {column: store.features[column] for candidate in candidates for column in candidate.rule.columns}
    columns = [*map(RULE_COLUMN.format, range(len(candidates))), PARTITION_COLUMN]
    job_config = store.tables[0][1].config
    config = replace(job_config, segment_columns=columns, segment_bands={}, bins_to_calc=[job_config.primary])
    scans = []
    for source, reader in store.tables:
        request, options = reader.build_request(source, list(used)), reader.parse_options
        prepare = partial(_add_segment_columns, reader, used, candidates, store.steps)
        aggregate = rescan_source(source, request, config, options, get_monitored_specs(config, options), prepare)
        scans.append(scan._replace(aggregate=aggregate, parse_options=options))
    scan, aligned = align_reference(scans[0], rebuild_reference(scans[-1], reference, config))
    return Evaluation(scan, BinnedData(scan.aggregate, aligned, config))


def _add_segment_columns(
    reader: TableReader, features: dict[str, Feature], candidates: Sequence[Candidate], steps: range, batch: Batch
) -> Batch:
    """Return the rows of batch that have a time, with the segment columns of candidates."""
    if not count_rows(batch):
        return {}
    parser = BatchParser(batch, reader.config, reader.parse_options, FormatCounts())
    levels = {column: feature.encode(reader.parse_column(parser, column)) for column, feature in features.items()}
    masks = [candidate.rule.match(levels) for candidate in candidates]
    for mask, candidate in zip(masks, candidates):
        if candidate.is_new:
            # Its few rows in the reference count as outside, so that it is compared with all rows of the reference.
            mask &= reader.find_steps(parser.times) >= steps.start
    segments = {RULE_COLUMN.format(index): (mask.view(np.int8), [OUTSIDE, INSIDE]) for index, mask in enumerate(masks)}
    first_match = np.select(masks, np.arange(len(masks), dtype=np.int8), np.int8(len(masks)))
    segments[PARTITION_COLUMN] = (first_match, [*map(str, range(len(masks))), OUTSIDE])
    columns = {name: pd.Series(pd.Categorical.from_codes(*segment), name=name) for name, segment in segments.items()}
    return {**parser.batch, **columns}


def _measure_episodes(
    candidate: Candidate, index: int, series: SeriesSpec, evaluation: Evaluation, alert_rate: float
) -> Iterator[Subgroup]:
    """Yield the episodes of series in which the candidate at index degraded far more than the rest."""
    column, groups, monitoring = RULE_COLUMN.format(index), evaluation.aggregate.groups, evaluation.monitoring
    segments = [make_segment(column, INSIDE), make_segment(column, OUTSIDE), make_segment(PARTITION_COLUMN, str(index))]
    if not set(segments) <= set(groups):
        return
    inside, outside, exclusive = map(groups.index, segments)
    baselines = evaluation.reference_values[series.name].tolist()
    reference, rest_reference = baselines[0 if candidate.is_new else inside], baselines[outside]
    monitor, first, bins = Monitor(evaluation), evaluation.first_monitored_bin, np.arange(monitoring.calendar.size)
    observations = observe_series(series, evaluation, monitor.timeline).observations.select([inside])
    (track,) = find_episodes(observations, monitor.timeline.periods, alert_rate, monitor.get_options())
    for episode in (episode for episode in monitor.select_episodes(track, inside) if episode.detected >= first):
        episode = episode._replace(since=max(episode.since, first))
        rows = monitoring.pool((bins >= episode.since) & (bins <= episode.last) & monitoring.get_evaluable_mask(series))
        estimates = series.formula.estimate(rows, evaluation.config.confidence)
        values = np.where(estimates.n >= evaluation.config.min_segment_rows, estimates.value, np.nan)
        value, rest_value = values[[inside, outside]].tolist()
        rest_change = max(episode.sign * np.nan_to_num(rest_value - rest_reference), 0)
        # A rule is not reported if earlier ones hold most of its rows.
        is_distinct = 2 * rows.used[exclusive] >= rows.used[inside]
        if is_distinct and episode.sign * (value - reference) > MAJORITY_FACTOR * rest_change:
            levels = reference, value, to_optional_float(rest_reference), to_optional_float(rest_value)
            yield Subgroup(candidate.rule.text, series, episode, rows, *levels, evaluation, inside, exclusive, outside)


class SearchResult(NamedTuple):
    """The subgroups, and the notes on what the search left out."""

    subgroups: list[Subgroup] | None  # the clearest first; None if the job has no search
    notes: list[str]


def search_subgroups(sources: Sequence[Source], scan: ScanResult, evaluation: Evaluation) -> SearchResult:
    """Return the subgroups of SEARCH_COLUMNS in which a metric has degraded more than a global change explains.

    Args:
        sources: the monitored table, and then the reference table if there is one.
        scan: the scan of the monitored table.
        evaluation: the job's series and reference.
    """
    config = evaluation.config
    is_requested = bool(config.given.get("SEARCH_COLUMNS")) and "SEARCH_COLUMNS" not in config.from_schema
    if not config.search_columns:
        return SearchResult([] if is_requested else None, [])
    for source, name in zip(sources, ("the table", "the reference table")):
        if is_requested and source.columns:
            find_column_indices(dict.fromkeys(config.search_columns, "SEARCH_COLUMNS"), source.columns, name)
    if obstacle := _find_obstacle(evaluation):
        return SearchResult([], [f"No subgroups were searched for, as {obstacle}."])

    profiles, excluded = select_input_columns(config.search_columns, sources, config)
    # A change in the slope of a regression's predictions is global, although it is largest in the extreme ones.
    controls = set(config.scores) - set(config.search_columns) if config.task.is_regression else set()
    profiles.update({name: Profile(name, present_count=1, number_count=1, values=None) for name in controls})
    readers, steps = _build_readers(sources, scan, evaluation, profiles)
    for index, source in enumerate(sources):
        readers[index], undecided = readers[index].resolve_separators(source, profiles)
        excluded.update(dict.fromkeys(undecided, "needs DECIMAL_MARK to be read"))
    profiles = {name: profile for name, profile in profiles.items() if name not in excluded}

    subgroups: list[Subgroup] = []
    if profiles.keys() - controls and evaluation.reference:
        series_list = list(filter(is_performance, evaluation.series))
        row_count = scan.rows + evaluation.reference.row_count * (len(sources) - 1)
        grader = choose_grader(series_list, config.task)
        store = RowStore(list(zip(sources, readers)), grader, profiles, steps, row_count)
        screen = Screen(store, config.min_segment_rows, controls)
        excluded.update({name: "only tracks time" for name in screen.time_columns if name not in controls})
        false_alert_rate = Monitor(evaluation).get_budget("search")
        if candidates := screen.find_candidates(series_list, false_alert_rate):
            subgroups = confirm_candidates(candidates, store, scan, evaluation.reference, false_alert_rate)
    return SearchResult(subgroups, describe_exclusions("SEARCH_COLUMNS", excluded))


def _find_obstacle(evaluation: Evaluation) -> str | None:
    """Return why evaluation cannot be searched, as a clause that can follow "as", or None if it can."""
    config, reference_bins = evaluation.config, evaluation.reference_bins
    if config.alert_method == "none":
        return "ALERT_METHOD is 'none'"
    if not any(map(is_performance, config.series)):
        return "METRICS_TO_CALC has no metric that can get worse"
    if config.reference_file:
        return "a saved reference holds no rows. Give them as a second table, or choose them with REFERENCE_END"
    if reference_bins is None or not len(_list_step_edges(reference_bins, evaluation.series)):
        return "there is no reference with labels"
    if not len(_list_step_edges(evaluation.monitoring, evaluation.series, evaluation.first_monitored_bin)):
        return "no bin after the reference has its labels"
    return None


def _list_step_edges(bins: Bins, series_list: Sequence[SeriesSpec], first: int = 0) -> Array:
    """Return the start and the end, in turn, of those bins from first in which a metric of series_list has labels."""
    masks = [bins.get_evaluable_mask(series)[0] for series in series_list if is_performance(series)]
    is_searched = np.any(masks, axis=0) & (bins.rollup.used[: bins.calendar.size] > 0)
    indices = first + np.flatnonzero(is_searched[first:])
    return bins.calendar.edges[np.ravel([indices, indices + 1], order="F")]


def _build_readers(
    sources: Sequence[Source], scan: ScanResult, evaluation: Evaluation, profiles: Mapping[str, Profile]
) -> tuple[list[TableReader], range]:
    """Return a reader for each of sources, and the monitored steps.

    Steps number the searched bins of the reference, and then the monitored ones.
    """
    reference, series_list = evaluation.reference, evaluation.series
    assert reference and evaluation.reference_bins
    before = _list_step_edges(evaluation.reference_bins, series_list)
    after = _list_step_edges(evaluation.monitoring, series_list, evaluation.first_monitored_bin)
    steps = range(len(before) // 2, (len(before) + len(after)) // 2)
    if len(sources) == 1:
        # The reference may end inside a bin, the rest of which is not monitored.
        layouts = [(scan.parse_options, np.append(np.minimum(before, evaluation.monitoring_start), after), 0)]
    else:
        # The rows of a reference without timestamps have the time 0.
        before = np.array([0, 1]) if reference.aggregate.first is None else before
        layouts = [(scan.parse_options, after, steps.start), (reference.parse_options, before, 0)]
    config = evaluation.config.restrict_to("metrics_to_calc", "entity_column_name")
    number_columns = [name for name, profile in profiles.items() if profile.is_numeric]
    readers = []
    for source, (options, edges, first_step) in zip(sources, layouts):
        options = options._replace(kinds={}, challenger_is_numeric=False)
        readers.append(TableReader(config, options, edges, first_step, number_columns, source.is_untyped))
    return readers, steps
