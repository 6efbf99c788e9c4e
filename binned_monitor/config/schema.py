"""The description of a ModelOp Center job: its parameters, and the input schema of the business model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from binned_monitor.config.build import build_config, parse_parameter_object
from binned_monitor.config.forms import is_unset
from binned_monitor.core.errors import MonitorError


class Field(NamedTuple):
    name: str
    role: str
    data_class: str  # numerical, categorical, or empty if the schema does not say
    is_protected: bool
    is_private: bool  # marked pii or phi
    is_drift_candidate: bool
    is_optional: bool
    positive_class: Any
    special_values: list[Any]  # sentinels for a missing value, such as -9999


class Schema(NamedTuple):
    model_name: str | None
    is_called_regression: bool  # False for a logistic regression, which classifies
    fields: list[Field]
    is_ambiguous: bool  # whether the model has several schemas, so that none is used


class PlatformJob(NamedTuple):
    parameters: dict[str, Any]
    schema: Schema


def parse_platform_job(init_param: Mapping[str, Any] | None) -> PlatformJob:
    """Return the job that init_param, the platform's argument to init, describes."""
    if init_param is not None and not isinstance(init_param, Mapping):
        raise MonitorError('init takes {"rawJson": "<the job as JSON text>"}.')
    if init_param and "rawJson" not in init_param:
        raise MonitorError('init found no rawJson. Give parameters as {"rawJson": \'{"jobParameters": {...}}\'}.')
    job = parse_parameter_object(init_param["rawJson"], "rawJson") if init_param else {}
    job_parameters = job.get("jobParameters")
    parameters = {} if is_unset(job_parameters) else parse_parameter_object(job_parameters, "jobParameters")
    schema = _parse_schema(job)
    # What a schema implies depends on the rows, so conflicts between parameters are found later.
    build_config(parameters, complete=not schema.fields)
    return PlatformJob(parameters, schema)


def _parse_schema(job: Mapping[str, Any]) -> Schema:
    """Return the schema in job, in which any node may be absent or of an unexpected type."""
    metadata = _get_nested(job, "referenceModel", "storedModel", "modelMetaData")
    schemas, name = _get_list(metadata, "inputSchema"), _get_nested(metadata, "name")
    entries = _get_list(schemas[0], "schemaDefinition", "fields") if len(schemas) == 1 else []
    methodology = str(_get_nested(metadata, "modelMethodology")).lower()
    return Schema(
        model_name=name if isinstance(name, str) and name.strip() else None,
        is_called_regression="regression" in methodology and "logistic" not in methodology,
        fields=[_parse_field(entry) for entry in entries if isinstance(_get_nested(entry, "name"), str)],
        is_ambiguous=len(schemas) > 1,
    )


def _parse_field(entry: dict[str, Any]) -> Field:
    def get_text(key: str) -> str:
        return str(entry.get(key) or "").lower()

    sentinels = [value for group in _get_list(entry, "specialValues") for value in _get_list(group, "values")]
    return Field(
        name=entry["name"],
        role=get_text("role"),
        data_class=get_text("dataClass"),
        is_protected=get_text("protectedClass") == "true",
        is_private="true" in (get_text("pii"), get_text("phi")),
        is_drift_candidate=get_text("driftCandidate") == "true",
        is_optional=get_text("scoringOptional") == "true",
        positive_class=entry.get("positiveClassLabel"),
        special_values=[value for value in sentinels if isinstance(value, (str, int, float))],
    )


def _get_nested(node: Any, *keys: str) -> Any:
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _get_list(node: Any, *keys: str) -> list[Any]:
    value = _get_nested(node, *keys)
    return value if isinstance(value, list) else []
