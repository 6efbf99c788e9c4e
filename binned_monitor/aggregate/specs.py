"""What a formula requests from the scan: a kind of accumulator, of some subject in the rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple, dataclass
from enum import Enum
from typing import Any, Dict, NamedTuple, Protocol

import numpy as np

from binned_monitor.core.arrays import Array
from binned_monitor.core.tasks import Task

# The states of a row. In tasks other than binary, every used row has the state TN.
TN, FP, FN, TP, UNLABELLED, UNRECOGNISED = range(6)


class ParsedColumn(NamedTuple):
    """Class codes, or numbers with a line for each band. A mask is None if it would be empty."""

    values: Array
    missing: Array | None = None
    unknown: Array | None = None


class Numbers(NamedTuple):
    """A numeric column. Both masks are None if every row has a number."""

    values: Array  # NaN where missing or unreadable
    present: Array | None
    unreadable: Array | None


class ParsedBatch(Protocol):
    """One batch, as subjects see it. Each array has an element for each row that has a timestamp."""

    task: Task
    size: int
    state: Array  # TN, FP, FN, TP, UNLABELLED or UNRECOGNISED
    used: Array | None  # the rows with both an outcome and a prediction; None for all
    unscored: Array | None  # the rows whose prediction is missing; None if there are none
    weights: Array | None  # 0 where missing; None without weights
    names: list[str]  # of the classes
    predicts_classes: bool
    actual: ParsedColumn
    predicted: ParsedColumn
    probability: ParsedColumn  # a line for each class that has a column
    ranks: Array  # the probabilities, or one line of numeric scores, signed so that higher means true
    challenger: ParsedColumn
    challenger_ranks: Array | None  # as `ranks`; None if the challenger only predicts classes
    paired: Array  # the used rows that the challenger predicts too
    numbers: dict[str, Numbers]
    identities: dict[str, Array]

    def categories(self, name: str, missing_name: str | None) -> tuple[Array, list[str]]:
        """Return the codes and categories of column `name`. A missing value is `missing_name`, or else the code -1."""


class Kind(str, Enum):
    """The type of an accumulator. The values are written to saved references."""

    COUNTS = "counts"
    LABELS = "labels"
    MOMENTS = "moments"
    FOURTH_MOMENTS = "fourth moments"
    EXTREMES = "extremes"
    VALUES = "values"
    UNBINNED_VALUES = "unbinned values"


class Model(str, Enum):
    """The source of the predictions. All but MONITORED cover only the rows that both models predict."""

    MONITORED = "monitored"
    CHAMPION = "champion"
    CHALLENGER = "challenger"


class Quantity(NamedTuple):
    """The value of a subject in each row of a batch."""

    data: Any  # an array, or for Kind.LABELS a list of code arrays
    mask: Array | None = None  # the rows to accumulate; None for all
    names: list[str] | None = None  # for Kind.LABELS


@dataclass(frozen=True)
class Subject:
    """Something that each row has. A subclass's `saved_as` and fields identify it in a saved reference."""

    saved_as = ""
    width = 1  # for Kind.COUNTS the number of codes, and for Kind.LABELS the length of a tuple of names
    weighted = True  # False to ignore the weights

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        """Return this subject's values in `rows`, for the predictions of `model`."""
        raise NotImplementedError

    def get_derivation(self, rows: ParsedBatch, model: Model) -> Derivation:
        """Return this subject as a function of another, for `rows` and `model`, so that one sort serves both."""
        return Derivation(self)


class Derivation(NamedTuple):
    source: Subject
    function: Callable[[Array], Array] = np.asarray


class AccumulatorSpec(NamedTuple):
    kind: Kind
    subject: Subject
    model: Model = Model.MONITORED

    def for_model(self, model: Model) -> AccumulatorSpec:
        """Return the same spec for the predictions of `model`."""
        return self if model is Model.MONITORED else AccumulatorSpec(self.kind, self.subject, model)

    @property
    def saved_as(self) -> tuple[str, ...]:
        """The key in a saved reference."""
        model = () if self.model is Model.MONITORED else (self.model.value,)
        return (self.kind.value, self.subject.saved_as, *map(str, astuple(self.subject)), *model)


# For each spec, whether it is accumulated for segments too.
AccumulatorSpecs = Dict[AccumulatorSpec, bool]


def get_predictions(rows: ParsedBatch, model: Model) -> tuple[Array, Array | None]:
    """Return the predictions of `model` in `rows`, and the mask of those that count."""
    predicted = rows.challenger if model is Model.CHALLENGER else rows.predicted
    return predicted.values, rows.used if model is Model.MONITORED else rows.paired


def select_finite(values: Array, mask: Array | None = None) -> Quantity:
    """Return the quantity of the finite `values` within `mask`."""
    is_finite = np.isfinite(values)
    if is_finite.all():
        return Quantity(values, mask)
    return Quantity(values, is_finite if mask is None else is_finite & mask)


# The subjects that several packages use. Any other is defined beside its formula.


@dataclass(frozen=True)
class RowState(Subject):
    saved_as = "state"
    width = UNRECOGNISED + 1

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        if model is Model.MONITORED:
            return Quantity(rows.state)
        predicted, mask = get_predictions(rows, model)
        return Quantity(rows.actual.values * 2 + predicted if rows.task.is_binary else rows.state, mask)


STATES = AccumulatorSpec(Kind.COUNTS, RowState())


@dataclass(frozen=True)
class ColumnSubject(Subject):
    column: str


@dataclass(frozen=True)
class Number(ColumnSubject):
    saved_as = "number"

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        numbers = rows.numbers[self.column]
        return Quantity(numbers.values, numbers.present)


@dataclass(frozen=True)
class Category(ColumnSubject):
    saved_as = "category"

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        codes, names = rows.categories(self.column, None)
        return Quantity([codes], codes >= 0, names)


@dataclass(frozen=True)
class Identity(ColumnSubject):
    """A value of any type, as a float that is equal where the values are."""

    saved_as = "identity"

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        return select_finite(rows.identities[self.column])


@dataclass(frozen=True)
class Presence(ColumnSubject):
    saved_as = "present"
    width = 2

    def extract(self, rows: ParsedBatch, model: Model) -> Quantity:
        return Quantity(np.isfinite(rows.identities[self.column]))
