"""The four tasks. Code tests their properties, not their names."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    name: str
    title: str
    default_metrics: tuple[str, ...]
    is_classification: bool = False  # whether outcomes are classes, and not numbers
    is_binary: bool = False  # whether one class is the true one
    is_distribution: bool = False  # whether an outcome is a proportion for each of several ordered bands

    @property
    def is_multiclass(self) -> bool:
        return self.is_classification and not self.is_binary

    @property
    def is_regression(self) -> bool:
        return not self.is_classification and not self.is_distribution


BINARY = Task("binary", "Binary classification", ("SEN", "SP"), is_classification=True, is_binary=True)
MULTICLASS = Task("multiclass", "Multiclass classification", ("ACC", "F1"), is_classification=True)
REGRESSION = Task("regression", "Regression", ("RMSE", "MAE"))
DISTRIBUTION = Task("distribution", "Shares over ordered bands", ("EMD", "RPS"), is_distribution=True)

TASKS = {task.name: task for task in (BINARY, MULTICLASS, REGRESSION, DISTRIBUTION)}
