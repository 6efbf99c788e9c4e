"""CUSTOM_METRICS: arithmetic over the confusion counts. The text is parsed, and never executed."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from functools import partial

import numpy as np

from binned_monitor.core.arrays import Array, divide
from binned_monitor.core.errors import MonitorError
from binned_monitor.metrics.catalog import Metric, make_composite
from binned_monitor.metrics.classification import Composite, Total
from binned_monitor.metrics.confusion import Confusion
from binned_monitor.metrics.formula import NEITHER

MAX_FORMULA_LENGTH = 300
MAX_BRACKET_PAIRS = 50
MAX_EXPONENT = 10
PER_ROW = "_PER_ROW"
COUNTS = ("TP", "FP", "FN", "TN", "N")
OPERATORS = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide}
SIGNS = {ast.UAdd: 1, ast.USub: -1}
# Arbitrary counts, so large that a constant that only guards against 0/0 makes no difference.
PROBE_COUNTS = np.array([[3.0, 13, 29], [5, 2, 7], [7, 11, 3], [17, 5, 19]]) * 1e6
UNDEFINED_REASON = "the formula has no value for these counts"
SYNTAX_HINT = "Use TP, FP, FN, TN, N, numbers, + - * / **, brackets and sqrt."


def _parse_formula(text: str) -> Callable[[Confusion], Array]:
    """Return the function of the counts that text, which has no leading space or line break, describes."""
    if len(text) > MAX_FORMULA_LENGTH:
        raise MonitorError(f"the formula has {len(text):,} characters, and the limit is {MAX_FORMULA_LENGTH}.")
    # Checked first, so that Python's parser never meets a comment, a quote or more brackets than it can hold.
    invalid_character = re.search(r"[^A-Za-z0-9_\s.+*/()-]", text)
    if invalid_character:
        raise MonitorError(f"the formula holds {invalid_character[0]!r}, which is not arithmetic. {SYNTAX_HINT}")
    if text.count("(") > MAX_BRACKET_PAIRS:
        raise MonitorError(f"the formula has more than {MAX_BRACKET_PAIRS} pairs of brackets, which is the limit.")
    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        raise MonitorError(f"the formula {text!r} is not complete arithmetic. {SYNTAX_HINT}") from None
    if not np.ndim(_evaluate_node(tree, text, Confusion(*PROBE_COUNTS))):
        raise MonitorError(f"the formula {text!r} uses none of the counts. {SYNTAX_HINT}")
    return partial(_evaluate_node, tree, text)


def _evaluate_node(node: ast.expr, text: str, counts: Confusion) -> Array:
    """Return the value at counts of node, a part of text. Raise MonitorError unless it is bounded arithmetic."""
    evaluate = partial(_evaluate_node, text=text, counts=counts)
    if isinstance(node, ast.Name) and node.id.upper() in COUNTS:
        return getattr(counts, node.id.lower())
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return np.array(node.value, np.float64)
    if isinstance(node, ast.UnaryOp) and type(node.op) in SIGNS:
        return SIGNS[type(node.op)] * evaluate(node.operand)
    with np.errstate(all="ignore"):
        if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
            return OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
            exponent = evaluate(node.right)
            if np.ndim(exponent) or not abs(exponent) <= MAX_EXPONENT:
                raise MonitorError(f"a power in a formula must be a number from -{MAX_EXPONENT} to {MAX_EXPONENT}.")
            return np.power(evaluate(node.left), exponent)
        is_root = isinstance(node, ast.Call) and getattr(node.func, "id", "").lower() == "sqrt" and not node.keywords
        if isinstance(node, ast.Call) and is_root and len(node.args) == 1:
            return np.sqrt(evaluate(node.args[0]))
    raise MonitorError(f"{ast.get_source_segment(text, node)!r} is not allowed in a formula. {SYNTAX_HINT}")


def _evaluate_per_row(formula: Callable[[Confusion], Array], counts: Confusion) -> Array:
    return formula(Confusion(*(divide(count, counts.n) for count in counts)))


def make_custom_metrics(code: str, text: str, direction: int) -> list[Metric]:
    """Return the metric named code with the formula text. A total passes direction to a per-row metric."""

    def make_metric(code: str, direction: int, kind: type[Composite], function: Callable[[Confusion], Array]) -> Metric:
        meaning = f"The formula {text}, over the confusion counts{', for each row' if code.endswith(PER_ROW) else ''}."
        return make_composite(code, code, direction, function, (-np.inf, np.inf), UNDEFINED_REASON, meaning, kind)

    formula = _parse_formula(" ".join(text.split()))
    values, scaled_values = (formula(Confusion(*factor * PROBE_COUNTS)) for factor in (1, 10))
    if np.allclose(values, scaled_values, 1e-3, 0, equal_nan=True):
        return [make_metric(code, direction, Composite, formula)]
    per_row = make_metric(code + PER_ROW, direction, Composite, partial(_evaluate_per_row, formula))
    return [make_metric(code, NEITHER, Total, formula), *([per_row] if direction != NEITHER else [])]
