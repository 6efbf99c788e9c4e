"""The command line: its options, and one run from them to its output files and its exit code."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import traceback
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from binned_monitor import VERSION
from binned_monitor.config.build import build_config, parse_parameter_object
from binned_monitor.config.job_config import JobConfig
from binned_monitor.config.parameters import PARAMETER_GROUPS
from binned_monitor.core.errors import ColumnsNotFound, MonitorError, import_extra
from binned_monitor.io.formats import FORMAT_NAMES, strip_compression_suffix
from binned_monitor.io.listing import expand_paths, list_files
from binned_monitor.pipeline import run_job
from binned_monitor.reference.serialization import is_saved_reference, serialize_reference
from binned_monitor.report.overview import format_terminal_summary
from binned_monitor.report.tables import format_csv

PROGRAM, PARAMETERS_FILE = "binned-metrics", "job_parameters.json"
SAMPLE_FILE = "synthetic_2021_2024_prediction_data.csv"
SAMPLE_OUTPUT_FILE = "universal_performance_2021_2024_metrics_example_output.json"
STANDARD_OUTPUT = Path("-")
EXIT_FAILED_CHECK, EXIT_BAD_INPUT, EXIT_CRASH = 1, 2, 3
VERDICT_STATUSES = ("degraded", "unknown", "warning", "ok")
HELP_WIDTH, HELP_INDENT = 100, 28
DESCRIPTION = f"""\
A model's performance by week, month and year, and whether it has degraded.

  {PROGRAM} log.csv --set TIMESTAMP_COLUMN=scored_at --set LABEL_COLUMN_NAME=outcome \\
      --set SCORE_COLUMN_NAME=prediction --report report.html

If you give only the file, and its columns are not found, a command is suggested."""
EXIT_CODES = """\
Exit status: 0 done, 1 the condition of --fail-on or --fail-on-alert holds, 2 bad input, a failed
write or too little memory, 3 a fault in the monitor."""


def run_command(arguments: Sequence[str] | None, script_directory: Path) -> int:
    """Run the job that arguments describe and return the exit code. script_directory holds binned_metrics.py."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    options = _build_parser().parse_intermixed_args(arguments)
    # The garbage collection at exit would take a tenth of a short run.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _fill_defaults(options, script_directory)
        return _run_options(options)
    except ColumnsNotFound as error:
        command = _format_command(arguments, error.suggested)
        return _report_error(f"{error.problem}\n\nThe first rows suggest this command. Check it first:\n\n{command}")
    except MonitorError as error:
        return _report_error(str(error))
    except MemoryError:
        return _report_error("There is not enough memory for this job. Ask for fewer bins, segments or columns.")
    except KeyboardInterrupt:
        return _report_error("Interrupted.", 128 + signal.SIGINT)
    except Exception:
        # Python's exit code for an uncaught exception is 1, which means a failed check here.
        return _report_error(traceback.format_exc().rstrip(), EXIT_CRASH)


def _build_parser() -> argparse.ArgumentParser:
    formatter = partial(argparse.RawDescriptionHelpFormatter, width=HELP_WIDTH, max_help_position=HELP_INDENT)
    usage, epilog = "%(prog)s [DATA ...] [--set KEY=VALUE ...] [options]", "\n".join([*_list_parameters(), EXIT_CODES])
    parser = argparse.ArgumentParser(PROGRAM, usage, DESCRIPTION, epilog, formatter_class=formatter)
    add = parser.add_argument_group("Input").add_argument
    formats = f"{FORMAT_NAMES} files, or a directory of them, as one table (default: the sample)"
    add("data", metavar="DATA", nargs="*", type=Path, help=formats)
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="a parameter, over the file's; may be repeated")
    add("--parameters", metavar="FILE", type=Path, help=f"parameters as JSON (default: ./{PARAMETERS_FILE}, if any)")
    add_table = partial(add, metavar="FILE", type=Path, action="append")
    add_table("--outcomes", help="a table of labels, joined to DATA on JOIN_COLUMN_NAME; may be repeated")
    add_table("--reference", help="a table of rows to compare with, or a saved reference")
    add("--encoding", metavar="NAME", help="of text files (default: UTF-8)")

    add = parser.add_argument_group("Output").add_argument
    add("--output", metavar="FILE|-", type=Path, help="the result as JSON (default: <DATA's stem>_metrics.json)")
    add("--report", metavar="FILE.html", type=Path, help="also write the report")
    add("--table", metavar="FILE.csv", type=Path, help="also write every figure as one long table")
    add("--save-reference", metavar="FILE", type=Path, help="also write the reference, for later runs")
    fail_on_help = "exit with 1 for these statuses, such as degraded,unknown"
    add("--fail-on", metavar="STATUS[,STATUS]", type=_parse_statuses, action="extend", default=[], help=fail_on_help)
    add("--fail-on-alert", action="store_true", help="exit with 1 if any alert is open or the status is unknown")
    parser.add_argument("--version", action="version", version=VERSION)
    return parser


def _parse_statuses(text: str) -> list[str]:
    statuses = [status.strip().lower() for status in text.split(",")]
    if unknown := [status for status in statuses if status not in VERDICT_STATUSES]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not a status. Choose from {', '.join(VERDICT_STATUSES)}.")
    return statuses


def _list_parameters() -> Iterator[str]:
    """Yield the lines of --help on the job parameters."""
    for title, parameters in PARAMETER_GROUPS.items():
        yield f"{title} (parameters for --set):"
        for item in parameters:
            default = "" if item.default in (None, [], {}) else f" (default: {_format_value(item.default)})"
            line = f"  {item.name} ".ljust(HELP_INDENT) + item.meaning + default
            yield textwrap.fill(line, HELP_WIDTH, subsequent_indent=" " * HELP_INDENT)
        yield ""


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _format_command(arguments: Sequence[str], parameters: Mapping[str, Any]) -> str:
    """Return the command that was run with arguments, with a --set for each of parameters, quoted for the shell."""
    program = [sys.executable, sys.argv[0]] if Path(sys.argv[0]).name == "binned_metrics.py" else [PROGRAM]
    settings = [word for name, value in parameters.items() for word in ("--set", f"{name}={_format_value(value)}")]
    join_command = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join_command([*program, *arguments, *settings])


def _fill_defaults(options: argparse.Namespace, script_directory: Path) -> None:
    directory = Path()
    if not options.data:
        # A wheel keeps the sample inside the package.
        candidates = (script_directory, script_directory / "binned_monitor")
        directory = next((path for path in candidates if (path / SAMPLE_FILE).exists()), script_directory)
        options.data, options.output = [directory / SAMPLE_FILE], options.output or Path(SAMPLE_OUTPUT_FILE)
    if options.parameters is None and (directory / PARAMETERS_FILE).is_file():
        options.parameters = directory / PARAMETERS_FILE
    references = expand_paths(options.reference or [])
    options.saved_reference = next(filter(is_saved_reference, references), None)
    options.reference = [path for path in references if path != options.saved_reference] or None
    if options.output is None:
        first = Path(os.path.abspath(expand_paths(options.data)[0]))
        options.output = Path(f"{strip_compression_suffix(first).stem if first.name else 'table'}_metrics.json")


def _run_options(options: argparse.Namespace) -> int:
    config = _load_config(options)
    _validate_outputs(options, config.reference_file)
    result, reference, config = run_job(options.data, config, options.reference, options.encoding, options.outcomes)
    record = result.to_modelop()
    contents = {options.output: json.dumps([record], allow_nan=False) + "\n"}
    if options.report:
        contents[options.report] = result.to_html()
    if options.table:
        contents[options.table] = format_csv(result.table)
    if options.save_reference:
        if reference is None:
            raise MonitorError("--save-reference: this run has no reference. Set REFERENCE_END, or give --reference.")
        contents[options.save_reference] = serialize_reference(reference, config)
    piped_json = contents.pop(STANDARD_OUTPUT, None)
    _write_files_atomically(contents)
    parameters = f"{options.parameters or 'the defaults'}{' and --set' if options.set else ''}"
    files = {"Parameters": parameters, "Wrote": ", ".join(map(str, contents))}
    _write_stream(piped_json or format_terminal_summary(result._findings, files), sys.stdout)
    needs_attention = record["open_alert_count"] > 0 or result.status == "unknown"
    return EXIT_FAILED_CHECK if result.status in options.fail_on or (options.fail_on_alert and needs_attention) else 0


def _load_config(options: argparse.Namespace) -> JobConfig:
    parameters, overrides = {}, {}
    if options.parameters:
        try:
            parameters = parse_parameter_object(options.parameters.read_bytes(), str(options.parameters))
        except OSError as error:
            raise MonitorError(f"--parameters: {options.parameters} cannot be read: {error.strerror}.") from error
    for pair in options.set:
        key, separator, value = pair.partition("=")
        if not separator:
            raise MonitorError(f"--set takes KEY=VALUE, such as METRICS_TO_CALC=SEN,PPV, not {pair!r}.")
        overrides[key.strip().upper()] = value
    if options.saved_reference:
        overrides["REFERENCE_FILE"] = str(options.saved_reference)
    # Parameter names ignore case, so an override replaces every spelling of its name.
    parameters = {key: value for key, value in parameters.items() if key.upper() not in overrides}
    return build_config({**parameters, **overrides})


def _validate_outputs(options: argparse.Namespace, reference_file: str | None) -> None:
    """Check the output paths of options before the scan, which may take long."""
    tables = [expand_paths(paths) for paths in (options.data, options.reference, options.outcomes) if paths]
    used_paths = [path for paths in tables for path in (*paths, *(file.path for file in list_files(paths)[0]))]
    used_files = {_identify_file(path) for path in (*used_paths, options.parameters, reference_file) if path}
    for name in ("output", "report", "table", "save_reference"):
        path, flag = getattr(options, name), "--" + name.replace("_", "-")
        if path == STANDARD_OUTPUT and name != "output":
            raise MonitorError(f"{flag} takes a file name. Only --output takes -.")
        if path in (None, STANDARD_OUTPUT) or _is_device(path):
            continue
        real_path = Path(os.path.realpath(path))
        if os.path.isdir(real_path) or not os.path.isdir(real_path.parent):
            raise MonitorError(f"{flag}: {path} must be a file in a directory that exists.")
        if any(_identify_file(part) in used_files for part in (real_path, *real_path.parents)):
            raise MonitorError(f"{flag}: {path} is in an input directory or would be overwritten. Choose another path.")
        used_files.add(_identify_file(path))
    if options.report:
        import_extra("jinja2", "report")


def _is_device(path: Path) -> bool:
    """Return whether path is a device or a pipe, such as /dev/null, which must be written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _identify_file(path: Path | str) -> tuple[int, int] | str:
    """Return a key that is equal for all names of the file path, also on a file system that ignores case."""
    return (os.stat(path).st_dev, os.stat(path).st_ino) if os.path.exists(path) else os.path.realpath(path)


def _write_files_atomically(contents: Mapping[Path, str]) -> None:
    """Write each text of contents to a temporary file, and rename them only when all are written."""
    temporary_paths: dict[Path, Path] = {}
    try:
        for path, text in contents.items():
            if _is_device(path):
                path.write_bytes(text.encode(errors="replace"))
                continue
            temporary_paths[path] = path.resolve().with_name(f".{uuid.uuid4().hex}.part")
            temporary_paths[path].write_bytes(text.encode(errors="replace"))
            if path.exists():
                shutil.copymode(path, temporary_paths[path])
        for path, temporary_path in temporary_paths.items():
            os.replace(temporary_path, path.resolve())
    except OSError as error:
        raise MonitorError(f"{path} cannot be written: {error.strerror}.") from error
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


def _report_error(message: str, exit_code: int = EXIT_BAD_INPUT) -> int:
    _write_stream(message + "\n", sys.stderr)
    return exit_code


def _write_stream(text: str, stream: TextIO) -> None:
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        # Python would flush the remainder at exit, fail again and change the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # A broken pipe only means that the reader, such as head, has finished.
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise MonitorError(f"Standard output cannot be written: {error.strerror}.") from error
