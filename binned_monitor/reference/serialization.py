"""Saves a Reference as JSON, and loads one for a job. docs/saved-reference.md describes the format."""

from __future__ import annotations

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from binned_monitor.aggregate.accumulators import Counts, Extremes, Labels
from binned_monitor.aggregate.aggregate import ALL, Aggregate, Condition, Group
from binned_monitor.aggregate.moments import Moments
from binned_monitor.aggregate.regrouping import Regrouping
from binned_monitor.aggregate.specs import STATES, AccumulatorSpecs, Kind
from binned_monitor.aggregate.totals import ANY_LENGTH, Saved, load_counts, load_indices, load_numbers
from binned_monitor.aggregate.values import Values
from binned_monitor.config.job_config import JobConfig
from binned_monitor.core.calendar import Frequency, build_calendar, parse_frequency
from binned_monitor.core.errors import MonitorError
from binned_monitor.core.formatting import format_values
from binned_monitor.core.names import ClassPair, make_value_key
from binned_monitor.metrics.drift import METRICS_BY_KIND
from binned_monitor.metrics.scores import RankedScore
from binned_monitor.parse.options import ParseOptions
from binned_monitor.reference.compatibility import (
    CLASS_ROLES,
    adapt_config,
    describe_job,
    find_incompatibilities,
    find_special_value_columns,
    has_same_probabilities,
    select_job_groups,
)
from binned_monitor.reference.reference import Origin, ProbabilityBands, Reference
from binned_monitor.reference.specs import get_saved_specs
from binned_monitor.reference.time_span import WEEKLY

FORMAT_VERSION = 2
ACCUMULATOR_TYPES: dict[Kind, Any] = {
    Kind.COUNTS: Counts,
    Kind.LABELS: Labels,
    Kind.MOMENTS: Moments,
    Kind.FOURTH_MOMENTS: Moments,
    Kind.EXTREMES: Extremes,
    Kind.VALUES: Values,
    Kind.UNBINNED_VALUES: Values,
}
# The keys that identify a saved reference occur within this many bytes of the start of the file.
HEADER_BYTES = 2**17
HEADER_PATTERNS = (rb"\A(\xef\xbb\xbf)?\s*\{", rb'"format_version"\s*:\s*\d', rb'"drift_kinds"\s*:\s*\{')


def serialize_reference(reference: Reference, config: JobConfig) -> str:
    """Return the text of the file that holds `reference` for jobs like `config`."""
    options, bands = reference.parse_options, reference.calibration
    document = {
        "format_version": FORMAT_VERSION,
        "calibration": {name: values.tolist() for name, values in bands._asdict().items()} if bands else None,
        "drift_kinds": options.kinds,
        "set_aside": list(map(int, reference.excluded_bin_starts)),
        "split_by_week": reference.stored_frequency is None,
        **describe_job(config, options.label, options.score),
        **_serialize_aggregate(reference.aggregate, get_saved_specs(config, options.kinds)),
    }
    if reference.defects:
        document["doubts"] = [defect.description for defect in reference.defects]
    text = _dump_canonical(document)
    return f'{{"checksum":"{_compute_checksum(text)}",{text[1:]}\n'


def is_saved_reference(path: object) -> bool:
    """Return whether `path` is a file that begins like a saved reference. Damage is detected when it is loaded."""
    # Reading from a pipe would consume its content.
    if not isinstance(path, (str, os.PathLike)) or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        header = file.read(HEADER_BYTES)
    return all(re.search(pattern, header) for pattern in HEADER_PATTERNS)


def load_reference(config: JobConfig) -> tuple[JobConfig, Reference]:
    """Return `config`, with its implicit settings adapted to REFERENCE_FILE, and the reference in that file.

    Raises MonitorError if the file is unreadable, or cannot serve the parameters that were given.
    """
    path = Path(config.reference_file or "")
    try:
        document = _read_document(path, config)
        config = adapt_config(config, document)
        options = _restore_parse_options(document, config)
        if problems := "; it ".join(find_incompatibilities(document, config, options.kinds)):
            raise MonitorError(f"The file {problems}. Save the reference again with this job's parameters.")
        return config, _build_reference(document, options, config)
    except MonitorError as error:
        raise MonitorError(f"REFERENCE_FILE: {path}: {error}") from None
    except OSError as error:
        raise MonitorError(f"REFERENCE_FILE: {path} cannot be read: {error.strerror}.") from error
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise MonitorError(
            f"REFERENCE_FILE: {path} is damaged or is not a saved reference ({error!r:.200})."
            " Save it again with --save-reference."
        ) from error


def _read_document(path: Path, config: JobConfig) -> Saved:
    """Return the content of the file at `path` in the current format. `config` names the classes for version 1."""
    document = json.loads(path.read_text(encoding="utf-8-sig"))
    version = document["format_version"]
    if version > FORMAT_VERSION:
        raise MonitorError(
            f"The file is in the newer format version {version}, and this monitor reads up to version {FORMAT_VERSION}."
            " Update the monitor, or save the reference again with this one."
        )
    if version == 1 and "checksum" not in document:
        return _upgrade_version_1(document, config)
    if document.pop("checksum") != _compute_checksum(_dump_canonical(document)):
        raise ValueError("its checksum does not match")
    return document


def _dump_canonical(document: Saved) -> str:
    return json.dumps(document, allow_nan=False, separators=(",", ":"), sort_keys=True)


def _compute_checksum(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def _upgrade_version_1(document: Saved, config: JobConfig) -> Saved:
    """Return a version 1 `document` with the keys of version 2, and with class names as `config` spells them.

    Version 1 had no weights, entities, bands, special values, numeric scores or crossed segments.
    """
    parameters: Saved = {**document["parameters"], "SCORE_DIRECTION": None, "WEIGHT_COLUMN_NAME": ""}
    for role in CLASS_ROLES:
        true_value = parameters[f"{role}_TRUE_VALUE"]
        parameters[f"{role}_TRUE_VALUE"] = None if true_value is None else [true_value]
        parameters[f"{role}_FALSE_VALUE"] = []

    class_names = {make_value_key(name): name for name in config.probabilities}
    columns = parameters["PROBABILITY_COLUMN_NAME"]
    columns = columns and {class_names.get(name, name): column for name, column in columns.items()}
    for part in document["parts"]:
        if part["of"][1] == RankedScore.saved_as:
            part["of"][2] = class_names.get(part["of"][2], part["of"][2])
    return {
        **document,
        "parameters": {**parameters, "PROBABILITY_COLUMN_NAME": columns},
        "groups": [[[column, value]] if column else [] for column, value in document["groups"]],
        "probability_columns": columns,
        "entity_column": None,
        "segment_bands": {},
        "special_values": {},
        "set_aside": [],
        "unit_weight": 1.0,
    }


def _serialize_aggregate(aggregate: Aggregate, specs: AccumulatorSpecs) -> Saved:
    """Return the keys of the file that hold the accumulators of `aggregate` in `specs`."""
    overall = np.flatnonzero(aggregate.group == 0)
    pooling = Regrouping(overall, np.zeros_like(overall), len(aggregate.group))
    parts = []
    for spec in sorted(filter(aggregate.has_accumulator, specs), key=lambda spec: spec.saved_as):
        part, is_binned = aggregate.accumulators[spec], specs[spec] and spec not in aggregate.pooled_only
        # Values that are only used pooled are stored pooled, so that nothing links them to a time.
        part = part.regroup(pooling) if isinstance(part, Values) and not is_binned else part
        parts.append({"of": list(spec.saved_as), "binned": is_binned, **part.serialize(spec)})
    saved_groups, group_indices = np.unique(aggregate.group, return_inverse=True)
    return {
        "first": aggregate.first,
        "last": aggregate.last,
        "unit_weight": aggregate.unit_weight,
        "groups": [aggregate.groups[index].conditions for index in saved_groups],
        "slot_group": group_indices.tolist(),
        "slot_start": aggregate.time_bucket.tolist(),
        "parts": parts,
    }


def _deserialize_aggregate(document: Saved, specs: AccumulatorSpecs) -> Aggregate:
    """Return the aggregate in `document`, with those of `specs` that it holds."""
    groups = [Group(tuple(Condition(*map(str, pair)) for pair in conditions)) for conditions in document["groups"]]
    group = load_indices(document["slot_group"], ANY_LENGTH, below=len(groups))
    parts_by_name = {tuple(part["of"]): part for part in document["parts"]}
    parts = {spec: parts_by_name[spec.saved_as] for spec in specs if spec.saved_as in parts_by_name}
    has_timestamps = document["first"] is not None
    if groups[0] != ALL or STATES not in parts:
        raise ValueError("groups does not begin with all rows, or parts lacks their states")
    return Aggregate(
        groups=groups,
        group=group,
        time_bucket=np.array(document["slot_start"], np.int64).reshape(len(group)),
        accumulators={
            spec: ACCUMULATOR_TYPES[spec.kind].deserialize(part, spec, len(group)) for spec, part in parts.items()
        },
        first=int(document["first"]) if has_timestamps else None,
        last=int(document["last"]) if has_timestamps else None,
        unit_weight=float(load_numbers(document["unit_weight"], min_value=0)),
        pooled_only=frozenset(spec for spec, part in parts.items() if not part["binned"]),
    )


def _find_stored_frequency(document: Saved, aggregate: Aggregate) -> Frequency | None:
    """Validate the time buckets of `aggregate`. Return the frequency in `document` if they cross the ends of weeks."""
    if aggregate.first is None or aggregate.last is None:
        return None
    frequency = parse_frequency(document["lead_frequency"])
    edges, week_edges = (build_calendar(f, aggregate.first, aggregate.last).edges for f in (frequency, WEEKLY))
    is_split = document.get("split_by_week") or np.isin(week_edges[1:-1], edges).all()
    if not np.isin(aggregate.time_bucket, [*edges[:-1], *week_edges[:-1]]).all():
        raise ValueError("slot_start is inconsistent with first, last and lead_frequency")
    # One monthly bin may hold rows of a single week, and still start before that week.
    return None if is_split and aggregate.time_bucket.min() >= week_edges[0] else frequency


def _restore_parse_options(document: Saved, config: JobConfig) -> ParseOptions:
    """Return the true classes and the kinds of drift columns in `document`, unless `config` gives them."""
    saved_kinds = document["drift_kinds"]
    if not set(saved_kinds.values()) <= set(METRICS_BY_KIND):
        raise ValueError("drift_kinds holds an unknown kind")
    kinds = {name: kind or saved_kinds.get(name, "number") for name, kind in config.drift_columns.items()}
    true_values = {role: document["parameters"][f"{role}_TRUE_VALUE"] or [None] for role in CLASS_ROLES}
    label, score = (
        ClassPair(None, config.get_class_pair(role).true or values[0]) for role, values in true_values.items()
    )
    return ParseOptions(None, label, score, {}, kinds, set())


def _deserialize_bands(saved: Saved) -> ProbabilityBands:
    edges = load_numbers(saved["edges"], ANY_LENGTH)
    shape = (2, len(edges) + 1)
    sums = (load_numbers(saved[name], *shape, min_value=0) for name in ("weight", "squared_weight", "probability"))
    return ProbabilityBands(edges, load_counts(saved["rows"], *shape), *sums)


def _build_reference(document: Saved, options: ParseOptions, config: JobConfig) -> Reference:
    """Return the Reference that `document` holds for `config` and `options`, with its defects."""
    aggregate = _deserialize_aggregate(document, get_saved_specs(config, options.kinds))
    aggregate = select_job_groups(aggregate, document, config)
    # A probability column that only serves the calibration table may differ. That table then omits the reference.
    has_calibration = document.get("calibration") and has_same_probabilities(document, config)
    reference = Reference(
        aggregate,
        options,
        Origin.FILE,
        excluded_bin_starts=tuple(map(int, document["set_aside"])),
        format_version=document["format_version"],
        stored_frequency=_find_stored_frequency(document, aggregate),
        calibration=_deserialize_bands(document["calibration"]) if has_calibration else None,
    )
    for text in document.get("doubts", ()):
        reference = reference.add_defect(str(text), "Save the reference again from a period that you have checked.")
    if columns := list(find_special_value_columns(document, aggregate, config)):
        reference = reference.add_defect(
            f"REFERENCE_FILE may count special values as real ones in {format_values(columns, 20)}",
            "This job reads them as missing. Save the reference again with the same SPECIAL_VALUES.",
        )
    return reference
