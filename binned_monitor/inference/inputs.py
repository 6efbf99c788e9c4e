"""Resolves the columns of a job against its tables: "*" becomes names, and a default that does not fit is dropped."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from binned_monitor.aggregate.aggregate import CROSS_SEPARATOR
from binned_monitor.config.forms import parse_list
from binned_monitor.config.job_config import WILDCARD, JobConfig, find_unknown_limits, resolve_limits
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import format_values
from binned_monitor.core.names import normalize_name
from binned_monitor.inference.profiles import Profile, profile_columns
from binned_monitor.io.headers import find_column_index
from binned_monitor.io.source import Source
from binned_monitor.parse.numbers import parse_numbers
from binned_monitor.parse.rows import Batch, prepare_batch

PRIVATE_REASON, ABSENT_REASON = "is marked pii or phi", "is absent from the data"
# Words for a part of a date, and the ranges within which its numbers may stay.
_CALENDAR_RANGES = {
    **dict.fromkeys(("month", "mnth", "period"), ((1, 13),)),
    **dict.fromkeys(("week", "wk", "weekofyear"), ((0, 53),)),
    **dict.fromkeys(("quarter", "qtr"), ((1, 4),)),
    **dict.fromkeys(("day", "dayofyear", "doy"), ((1, 366),)),
    **dict.fromkeys(("year", "season", "fy", "vintage", "cohort"), ((1, 4), (1900, 2100))),
}
# Beside one of these, as in visits_last_month, such a word is not about the row's date.
_OTHER_DATE_WORDS = {"per", "last", "past", "prev", "previous", "prior", "since", "this", "count", "birth"}
_RUN_WORDS = {"batch", "run", "seq", "sequence"}


def resolve_columns(config: JobConfig, sources: Sequence[Source]) -> JobConfig:
    """Return `config` with the fields that depend on `sources`: the monitored table, then any reference table."""
    _validate_special_columns(config, sources)
    aggregations, notes = _resolve_aggregations(config, sources)
    search_columns = [name for name in config.search_columns if name != WILDCARD]
    if WILDCARD in config.search_columns:
        search_columns += _list_other_columns(config, sources, search_columns)
    drift_columns = {name: kind for name, kind in config.drift_columns.items() if name != WILDCARD}
    wildcard_drift_columns: dict[str, str] = {}
    if WILDCARD in config.drift_columns:
        candidates = _list_other_columns(config, sources, list(drift_columns))
        profiles, excluded = select_input_columns(candidates, sources, config, for_drift=True)
        wildcard_drift_columns = {name: choose_drift_kind(profile) for name, profile in profiles.items()}
        notes += describe_exclusions("DRIFT_COLUMNS", excluded)
    crossed = [name for name in config.segment_columns if CROSS_SEPARATOR in name]
    resolved = config.resolve(
        notes,
        numeric_aggs_to_calc=aggregations,
        search_columns=search_columns,
        drift_columns={**drift_columns, **wildcard_drift_columns},
        wildcard_drift_columns=list(wildcard_drift_columns),
        literal_segment_columns=[name for name in crossed if is_in_all_sources(name, sources)],
    )
    if WILDCARD in config.drift_columns and (errors := list(find_unknown_limits(resolved))):
        raise MonitorError("\n".join(errors))
    return resolved


def is_in_all_sources(name: str, sources: Sequence[Source]) -> bool:
    """Return whether each of `sources` has column `name`. An empty JSON asset has no columns, and is ignored."""
    return all(not source.columns or find_column_index(name, source.columns) is not None for source in sources)


def is_private_column(name: str, private_columns: Iterable[str]) -> bool:
    """Return whether column `name` is one of `private_columns`, or a field nested in one."""
    return any(f"{normalize_name(name)}.".startswith(f"{normalize_name(private)}.") for private in private_columns)


def select_input_columns(
    names: Sequence[str], sources: Sequence[Source], config: JobConfig, for_drift: bool = False
) -> tuple[dict[str, Profile], dict[str, str]]:
    """Return the profile of each of `names` that can be an input, and for each other one why, such as "is absent".

    `names` are candidates for drift if `for_drift`, and else for the subgroup search, in which a private column or an
    identifier is kept if the user named it in `config`.
    """
    is_given = not for_drift and "SEARCH_COLUMNS" not in config.from_schema
    named = parse_list(config.given.get("SEARCH_COLUMNS") or []) if is_given else []
    profiles = profile_columns(names, sources, config.special_values)
    excluded = {}
    for name in names:
        if name not in profiles or not is_in_all_sources(name, sources):
            excluded[name] = ABSENT_REASON
        elif reason := get_exclusion_reason(profiles[name], config.private_columns, for_drift, is_named=name in named):
            excluded[name] = reason
    return {name: profile for name, profile in profiles.items() if name not in excluded}, excluded


def get_exclusion_reason(
    profile: Profile, private_columns: Iterable[str], for_drift: bool = False, is_named: bool = False
) -> str | None:
    """Return why the column of `profile` cannot be an input, or None if it can.

    Every choice of columns passes through here. This keeps `private_columns` and identifiers out of all outputs, unless
    the column `is_named` by a parameter. `for_drift` also excludes columns that follow the calendar and always drift.
    """
    if normalize_name(profile.name) in ("", WILDCARD):
        return "has no name"
    if not is_named and is_private_column(profile.name, private_columns):
        return PRIVATE_REASON
    if profile.is_nested:
        return "holds nested values"
    if profile.is_time:
        return "holds times"
    if profile.is_unique or (profile.is_identifier and not is_named):
        return "holds identifiers or free text"
    if for_drift and _follows_calendar(profile):
        return "holds a part of the date or the number of a run"
    return None


def _follows_calendar(profile: Profile) -> bool:
    words = set(profile.words)
    if words & _RUN_WORDS and words <= {*_RUN_WORDS, "id", "no", "num", "number"}:
        return True
    units = words & _CALENDAR_RANGES.keys()
    if not units or words & _OTHER_DATE_WORDS or not profile.present_count:
        return False
    if profile.is_numeric:
        return profile.is_integer and any(profile.lies_in(_CALENDAR_RANGES[unit]) for unit in units)
    # As text these two are more often a time of day or the length of a contract.
    return bool(units - {"day", "period"})


def describe_exclusions(origin: str, excluded: Mapping[str, str]) -> list[str]:
    """Return a note for each reason in `excluded`, which lists the columns that it keeps out of `origin`."""
    groups = {reason: [name for name in excluded if excluded[name] == reason] for reason in set(excluded.values())}
    return [
        f"Left out of {origin}, as {'each' if len(names) > 1 else 'it'} {reason}: {format_values(names, 20)}."
        for reason, names in sorted(groups.items())
    ]


def choose_drift_kind(profile: Profile, data_class: str = "") -> str:
    """Return "number" or "category" for the column of `profile`: its `data_class` in the schema, where the rows fit."""
    is_number = profile.is_numeric or not profile.present_count
    return "number" if is_number and (data_class != "categorical" or profile.values is None) else "category"


def _list_other_columns(config: JobConfig, sources: Sequence[Source], named: Sequence[str]) -> list[str]:
    """Return the columns that "*" stands for: those in all `sources` that have no role and are not `named`."""
    taken = {"", WILDCARD, *map(normalize_name, (*config.columns_with_a_role, *named))}
    names: dict[str, str] = {}
    for name in map(str, sources[0].columns):
        names.setdefault(normalize_name(name), name)
    return [name for key, name in names.items() if key not in taken and is_in_all_sources(name, sources[1:])]


def _validate_special_columns(config: JobConfig, sources: Sequence[Source]) -> None:
    """A mistyped name would leave -9999 in the figures. A source only lists the nested fields that the job reads."""
    keys = {normalize_name(name) for source in sources for name in source.columns}
    if not keys or "SPECIAL_VALUES" not in config.given:
        return
    if absent := [name for name in config.special_values if normalize_name(name) not in keys and "." not in name]:
        raise MonitorError(f"SPECIAL_VALUES: the table has no column {format_values(absent)}. Correct the name.")


def _resolve_aggregations(config: JobConfig, sources: Sequence[Source]) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the aggregations of `config` and any note. The default one is dropped if its column cannot serve."""
    aggregations = config.numeric_aggs_to_calc
    default_series = {series.name for series in config.series if not series.metric}
    if "NUMERIC_AGGS_TO_CALC" in config.given or any(limit.name in default_series for limit in resolve_limits(config)):
        return aggregations, []
    for column, _ in aggregations:
        if not is_in_all_sources(column, sources):
            return [], []
        if is_private_column(column, config.private_columns):
            return [], describe_exclusions("NUMERIC_AGGS_TO_CALC", {column: PRIVATE_REASON})
        if any(_has_too_many_words(column, source, config) for source in sources):
            return [], describe_exclusions("NUMERIC_AGGS_TO_CALC", {column: "holds text such as age bands"})
    return aggregations, []


def _has_too_many_words(column: str, source: Source, config: JobConfig) -> bool:
    """Return whether words in `column` exceed MAX_UNUSABLE_SHARE. All rows are read only if a sample holds any."""
    index = find_column_index(column, source.columns)
    if index is None or not source.map_sample({column: index}, _has_words):
        return False
    profile = profile_columns([column], [source], config.special_values)[column]
    return profile.present_count - profile.number_count > config.max_unusable_share * profile.row_count


def _has_words(batch: Batch) -> bool:
    return any(parse_numbers(column, None)[1].words for column in prepare_batch(batch, {}).values())


def restrict_to_saved_columns(
    config: JobConfig, segment_columns: Sequence[str], bands: Mapping[str, list[float]], drift_kinds: Mapping[str, str]
) -> tuple[dict[str, Any], list[str]]:
    """Return the fields of `config` that the inferred columns take from a saved reference, and the notes on them.

    `segment_columns`, `bands` and `drift_kinds` are those of that reference.
    """
    inferred = config.unnamed_drift_columns
    absent = [name for name in inferred if name not in drift_kinds]
    kinds = {name: drift_kinds.get(name) if name in inferred else kind for name, kind in config.drift_columns.items()}
    segments, segment_bands = config.segment_columns, config.segment_bands
    if "SEGMENT_COLUMNS" in config.from_schema:
        absent += [entry for entry in segments if entry not in segment_columns]
        segments = [entry for entry in segments if entry in segment_columns]
        if "SEGMENT_BANDS" in config.from_schema or "SEGMENT_BANDS" not in config.given:
            segment_bands = dict(bands)
    kinds = {name: kind for name, kind in kinds.items() if name in drift_kinds or name not in inferred}
    notes = [f"Left out, as the saved reference lacks it: {format_values(absent, 20)}."] if absent else []
    return {"drift_columns": kinds, "segment_columns": segments, "segment_bands": segment_bands}, notes
