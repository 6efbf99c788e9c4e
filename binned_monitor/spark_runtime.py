"""ModelOp's Spark runtime: reads the input assets with Spark, and writes the result as one JSON record."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Mapping
from urllib.parse import unquote

from binned_monitor.config.build import build_config, parse_parameter_object
from binned_monitor.core.errors import MonitorError, import_extra
from binned_monitor.io.formats import detect_format
from binned_monitor.io.listing import validate_not_versioned
from binned_monitor.io.spark import validate_no_repeated_file
from binned_monitor.pipeline import run_job

Asset = Mapping[str, Any]

PARAMETERS_SETTING = "spark.binned_metrics.parameters"
READ_ERROR_PATTERN = (
    r"PATH_NOT_FOUND|Path does not exist|UNABLE_TO_INFER_SCHEMA|MALFORMED\w*|Malformed|FAILED_READ_FILE"
)
READ_SETTINGS = {
    # With pruning, Spark does not notice a row that has too few or too many fields.
    "spark.sql.csv.parser.columnPruning.enabled": "false",
    # Otherwise the directories site=01 and site=1 are one site.
    "spark.sql.sources.partitionColumnTypeInference.enabled": "false",
}
QUOTE_SAMPLE_LINES = 1000
# RFC 4180: quotes only around a field, and doubled inside it.
STANDARD_CSV_LINE = re.compile(r'(("([^"]|"")*"|[^",]*)(,|$))*')
PRODUCTION_ROLE = "COMPARATOR_DATA"
REFERENCE_ROLES = ("BASELINE_DATA", "TRAINING_DATA")


def run_spark_job(inputs: Sequence[Asset], outputs: Sequence[Asset], model_assets: Sequence[Asset]) -> None:
    """Monitor the one or two `inputs`, and write the result to the first of `outputs`.

    `model_assets` may hold the saved reference that REFERENCE_FILE names.
    """
    if not outputs or len(inputs) not in (1, 2):
        raise MonitorError(f"spark_metrics needs 1 or 2 inputs and an output, not {len(inputs)} and {len(outputs)}.")
    output_url = _get_url(outputs[0])
    monitored, baseline = _assign_roles(inputs)
    spark = import_extra("pyspark.sql", "spark").SparkSession.builder.appName("binned-metrics").getOrCreate()
    parameters = parse_parameter_object(spark.conf.get(PARAMETERS_SETTING, None) or "{}", PARAMETERS_SETTING)
    _validate_output(spark, output_url, inputs, model_assets)
    with _read_strictly(spark, inputs), tempfile.TemporaryDirectory() as directory:
        reference_file = _download_reference(spark, build_config(parameters).reference_file, model_assets, directory)
        config = build_config(parameters, reference_file=reference_file, needs_report_tables=False)
        reference = _read_asset(spark, baseline) if baseline else None
        record = run_job(_read_asset(spark, monitored), config, reference).result.to_modelop()
    line = spark.createDataFrame([(json.dumps(record, allow_nan=False),)], "record string")
    line.coalesce(1).write.mode("overwrite").text(output_url)


def _assign_roles(inputs: Sequence[Asset]) -> tuple[Asset, Asset | None]:
    """Return the monitored asset and the reference. The platform gives `inputs` in any order."""
    if len(inputs) == 1:
        return inputs[0], None
    roles = [str(asset.get("assetRole")).strip().upper() for asset in inputs]
    for is_monitored in ([role == PRODUCTION_ROLE for role in roles], [role not in REFERENCE_ROLES for role in roles]):
        if sum(is_monitored) == 1:
            return inputs[is_monitored.index(True)], inputs[is_monitored.index(False)]
    raise MonitorError(
        f"The input assets have the roles {roles[0]} and {roles[1]}, which do not say which one to monitor."
        f" Give the production data the assetRole {PRODUCTION_ROLE}, and the reference {REFERENCE_ROLES[0]}."
    )


@contextmanager
def _read_strictly(spark: Any, inputs: Sequence[Asset]) -> Iterator[None]:
    """Apply READ_SETTINGS to `spark` for the duration, and turn its errors on reading `inputs` into MonitorErrors."""
    previous = {name: spark.conf.get(name) for name in READ_SETTINGS}
    for name, value in READ_SETTINGS.items():
        spark.conf.set(name, value)
    try:
        yield
    except Exception as error:
        # Spark's message quotes the row, so only the error class is passed on.
        error_class = re.search(READ_ERROR_PATTERN, str(error))
        if isinstance(error, MonitorError) or not error_class:
            raise
        urls = [_get_url(asset) for asset in inputs]
        named_urls = [url for url in urls if _normalize_url(url).rstrip("/") in unquote(str(error))] or urls
        raise MonitorError(
            f"{' or '.join(named_urls)} is missing, truncated or malformed (Spark: {error_class[0]}). It should be CSV"
            " with commas and the header first, JSON Lines, or Parquet."
        ) from None
    finally:
        for name, value in previous.items():
            spark.conf.set(name, value)


def _get_url(asset: Asset) -> str:
    url = asset.get("fileUrl")
    if not isinstance(url, str) or not url:
        raise MonitorError("Each asset of spark_metrics needs a fileUrl.")
    # Spark takes a path literally, and a file URL writes a space as %20.
    return unquote(url) if url.startswith("file:") else url


def _normalize_url(url: str) -> str:
    return re.sub("^file:/*", "/", url).rstrip("/") + "/"


def _resolve_hadoop_path(spark: Any, url: str) -> tuple[Any, Any]:
    """Return the file system that Spark would use for `url`, and the qualified path. PySpark has no public API."""
    if type(spark).__module__.startswith("pyspark.sql.connect"):
        raise MonitorError("spark_metrics needs a classic session. On Spark Connect, call calculate_binned_metrics.")
    path = spark._jvm.org.apache.hadoop.fs.Path(url)
    file_system = path.getFileSystem(spark._jsc.hadoopConfiguration())
    return file_system, file_system.makeQualified(path)


def _validate_output(spark: Any, output_url: str, inputs: Sequence[Asset], model_assets: Sequence[Asset]) -> None:
    urls = [output_url, *map(_get_url, inputs)]
    output, *tables = (_normalize_url(_resolve_hadoop_path(spark, url)[1].toString()) for url in urls)
    attachments = [_normalize_url(_get_url(asset)) for asset in model_assets if asset.get("fileUrl")]
    if any(url.startswith(output) or output.startswith(url) for url in [*tables, *attachments]):
        raise MonitorError(f"The output {output_url} holds an input or lies inside an input. Choose another fileUrl.")


def _find_matches(spark: Any, directory: str, pattern: str) -> Any:
    file_system, path = _resolve_hadoop_path(spark, f"{directory.rstrip('/')}/{pattern}")
    return file_system.globStatus(path) or []


def _read_asset(spark: Any, asset: Asset) -> Any:
    """Return `asset` as a DataFrame. Text stays text, so that the monitor infers formats and classes, not Spark."""
    url = _get_url(asset)
    validate_not_versioned(url, partial(_find_matches, spark, url))
    format_name = str(asset.get("fileFormat") or "UNKNOWN").upper()
    if format_name == "UNKNOWN":
        formats = filter(None, map(detect_format, map(Path, spark.read.text(url).inputFiles())))
        format_name = next((file_format.name.upper() for file_format in formats), format_name)
    if format_name == "CSV":
        escape = _detect_quote_escape(spark, url)
        frame = spark.read.csv(url, header=True, escape=escape, mode="FAILFAST", enforceSchema=False)
    elif format_name in ("JSON", "JSONL"):
        frame = spark.read.json(url, primitivesAsString=True, mode="FAILFAST")
    elif format_name == "PARQUET":
        frame = spark.read.parquet(url, mergeSchema=True)
    else:
        raise MonitorError(f"The fileFormat of {url} is {format_name!r}. Use CSV, JSON or PARQUET.")
    validate_no_repeated_file(frame)
    return frame


def _detect_quote_escape(spark: Any, url: str) -> str:
    """Return the character before a quote inside a field: a backslash if Spark wrote `url`, and otherwise a quote."""
    lines = spark.read.text(url)
    sample = lines.where(lines["value"].contains('\\"')).take(QUOTE_SAMPLE_LINES)
    return '"' if all(STANDARD_CSV_LINE.fullmatch(row[0]) for row in sample) else "\\"


def _download_reference(spark: Any, path: str | None, model_assets: Sequence[Asset], directory: str) -> str | None:
    """Return the path of a copy in `directory` if one of `model_assets` has the name of `path`, and else `path`."""
    for asset in model_assets:
        if path and Path(str(asset.get("fileUrl"))).name == Path(path).name:
            copy = Path(directory, Path(path).name)
            copy.write_text(spark.read.text(_get_url(asset), wholetext=True).first()[0], encoding="utf-8")
            return str(copy)
    return path
