"""The errors that users see."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any


class MonitorError(ValueError):
    """An error that the user can fix. Its message names the parameter, the value and the remedy."""


class TooManySegmentsError(MonitorError):
    """A limit is exceeded, and fewer or coarser SEGMENT_COLUMNS are a remedy."""


class ColumnsNotFound(MonitorError):
    """The main columns are absent, as `problem` says. `suggested` has parameters that fit, which `offer` describes."""

    def __init__(self, problem: str, suggested: dict[str, Any], offer: str) -> None:
        super().__init__(problem, suggested, offer)
        self.problem, self.suggested, self.offer = problem, suggested, offer

    def __str__(self) -> str:
        return f"{self.problem}\n{self.offer}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Return the optional `module`, or raise a MonitorError that names the package and the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.split(".")[0]
        raise MonitorError(
            f"This needs {package}, which is not installed. Run: pip install {package}"
            f' (or, in the monitor\'s directory, pip install ".[{extra}]")'
        ) from error
