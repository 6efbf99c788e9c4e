"""Gives the monitored table and its reference the same groups, and the same name for each category and class."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Union

from binned_monitor.aggregate.accumulators import Labels
from binned_monitor.aggregate.aggregate import MISSING_SEGMENT, Aggregate, Condition, Group, collect_groups
from binned_monitor.aggregate.specs import AccumulatorSpec
from binned_monitor.core.formatting import format_values
from binned_monitor.core.names import make_value_key
from binned_monitor.reference.reference import Reference
from binned_monitor.scan.scan import ScanResult

# What has a set of names: a segment column, or an accumulator of categories or classes.
Namespace = Union[str, AccumulatorSpec]

BOOLEAN_NAMES = {"1": "True", "0": "False"}


def align_reference(scan: ScanResult, reference: Reference | None) -> tuple[ScanResult, Reference | None]:
    """Return `scan` and `reference` with one list of groups, and with equal values under equal names."""
    if reference is None:
        return scan, None
    monitored_names, renamings = _collect_names(scan.aggregate), {}
    for key, names in _collect_names(reference.aggregate).items():
        renamings[key] = renaming = _match_names(monitored_names[key], names, reference.format_version == 1)
        merged = sorted(monitored_names[key] & renaming.keys()) if renaming is not BOOLEAN_NAMES else []
        if merged:
            description = f"REFERENCE_FILE is of version 1, which could not tell {format_values(merged, 20)} apart"
            reference = reference.add_defect(description, "Save the reference again from its rows.")
    aggregates = [_rename_values(aggregate, renamings) for aggregate in (scan.aggregate, reference.aggregate)]
    groups = collect_groups(aggregates)
    monitored, reference_aggregate = (aggregate.reindex_groups(groups) for aggregate in aggregates)
    return scan._replace(aggregate=monitored), reference._replace(aggregate=reference_aggregate)


def _collect_names(aggregate: Aggregate) -> dict[Namespace, set[str]]:
    """Return the names in each namespace of `aggregate`, with an empty set as the default."""
    names: dict[Namespace, set[str]] = defaultdict(set)
    for group in aggregate.groups:
        for column, value in group.conditions:
            names[column] |= {value} - {MISSING_SEGMENT}
    names.update({spec: set(part.names) for spec, part in aggregate.accumulators.items() if isinstance(part, Labels)})
    return names


def _match_names(monitored: Set[str], reference: Set[str], is_version_1: bool) -> dict[str, str]:
    """Return the renaming that unifies the names in `monitored` and `reference`, where one has lost their format.

    A reference that `is_version_1` may have merged names. They are merged in `monitored` too, or the model would
    appear worse.
    """
    # pandas converts a boolean column with missing values to 1.0 and 0.0, possibly in only one of the tables.
    names, words = monitored | reference, set(BOOLEAN_NAMES.values())
    if names & words and names <= words.union(BOOLEAN_NAMES):
        return BOOLEAN_NAMES
    if not is_version_1 and (reference <= monitored or not any(map(_are_canonical_numbers, (monitored, reference)))):
        return {}
    # A number's 1 is the other table's 1.00 or 01.
    new_names, renaming = _group_by_value(monitored), {}
    for key, (old, *others) in _group_by_value(reference).items():
        if not others and len(new_names[key]) == 1 and old not in monitored:
            renaming[old] = new_names[key][0]
        elif not others and len(new_names[key]) > 1 and is_version_1:
            renaming.update(dict.fromkeys(new_names[key], old))
    return renaming


def _group_by_value(names: Set[str]) -> dict[str, list[str]]:
    """Return `names` by their value key, with an empty list as the default."""
    groups = defaultdict(list)
    for name in names:
        groups[make_value_key(name)].append(name)
    return groups


def _are_canonical_numbers(names: Set[str]) -> bool:
    return all(re.fullmatch(r"-?[\d.]+", name) and make_value_key(name) == name for name in names)


def _rename_values(aggregate: Aggregate, renamings: Mapping[Namespace, Mapping[str, str]]) -> Aggregate:
    """Return `aggregate` with the names in each namespace replaced according to `renamings`."""
    groups = [
        Group(tuple(Condition(column, renamings.get(column, {}).get(name, name)) for column, name in group.conditions))
        for group in aggregate.groups
    ]
    parts = dict(aggregate.accumulators)
    for spec, part in aggregate.accumulators.items():
        if renamings.get(spec):
            # Concatenation merges the names that have become equal.
            parts[spec] = Labels.concatenate([part._replace(names=[renamings[spec].get(n, n) for n in part.names])])
    return aggregate._replace(groups=groups, accumulators=parts)
