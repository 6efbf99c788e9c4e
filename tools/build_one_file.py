"""Writes dist/binned_metrics.py, for installations that take a single source file.

It holds binned_metrics.py and every module that it imports at the top of a file, in the order of those imports.
What is imported inside a function (files, the report, Spark, the command line) is left out and says so when called.
"""

from __future__ import annotations

import argparse
import ast
from collections import defaultdict
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
PACKAGE = "binned_monitor"
LEFT_OUT = (
    'raise MonitorError("The one-file build takes DataFrames and gives the dict. Use the whole repository for this.")'
)


def _is_own(node: ast.AST) -> bool:
    return isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == PACKAGE


def _in_import_order(path: Path, ordered: list[Path]) -> list[Path]:
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ImportFrom) and _is_own(node):
            needed = PROJECT.joinpath(*(node.module or "").split("."))
            needed = needed / "__init__.py" if needed.is_dir() else needed.with_suffix(".py")
            if needed not in ordered:
                _in_import_order(needed, ordered)
    ordered.append(path)
    return ordered


def _defined_by(node: ast.stmt) -> list[str]:
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]


def _section(path: Path, imports: dict[str, set[str]], owners: dict[str, set[str]]) -> str:
    """The module's text without its imports, which are gathered with the origin of every top-level name."""
    source, title = path.read_text(encoding="utf-8"), path.relative_to(PROJECT).as_posix()
    tree, lines = ast.parse(source), source.splitlines()
    replaced: list[tuple[ast.stmt, list[str]]] = [(tree.body[0], [])]
    for node in tree.body:
        for name in _defined_by(node):
            owners[name].add(title)
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            replaced.append((node, []))
            for alias in [] if _is_own(node) else node.names:
                # Both offer Mapping and its kin, and only typing's take a subscript on Python 3.8.
                module = (getattr(node, "module", None) or "").replace("collections.abc", "typing")
                imports[module].add(alias.name + (f" as {alias.asname}" if alias.asname else ""))
                owners[alias.asname or alias.name].add(module or alias.name)
        for function in (inner for inner in ast.walk(node) if isinstance(inner, ast.FunctionDef)):
            if any(map(_is_own, ast.walk(function))):
                replaced += _without_extras(function.body)
    for node, text in sorted(replaced, key=lambda pair: -pair[0].lineno):
        lines[node.lineno - 1 : node.end_lineno] = text
    heading = [
        f"# {'-' * 20} {title}",
        *(f"# {line}".rstrip() for line in (ast.get_docstring(tree) or "").splitlines()),
    ]
    return "\n".join(heading) + "\n\n" + "\n".join(lines).strip() + "\n"


def _without_extras(body: list[ast.stmt]) -> list[tuple[ast.stmt, list[str]]]:
    """An import from the package becomes an error, and the rest of its block goes."""
    for place, node in enumerate(body):
        if _is_own(node):
            return [(node, [" " * node.col_offset + LEFT_OUT]), *((later, []) for later in body[place + 1 :])]
    return [change for node in body for change in _without_extras(getattr(node, "body", []))]


def one_file() -> str:
    imports: dict[str, set[str]] = defaultdict(set)
    owners: dict[str, set[str]] = defaultdict(set)
    sections = [_section(path, imports, owners) for path in _in_import_order(PROJECT / "binned_metrics.py", [])]
    clashes = {name: sorted(indices) for name, indices in owners.items() if len(indices) > 1}
    if clashes:
        raise SystemExit(f"These names would clash in one file. Rename them: {clashes}")
    header = [
        '"""The binned metrics monitor as one file. Made by tools/build_one_file.py; edit the sources instead."""',
        "",
    ]
    header += [f"from __future__ import {', '.join(imports.pop('__future__'))}", ""]
    header += [f"import {name}" for name in sorted(imports.pop(""))]
    header += [f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(imports.items())]
    header += ["", "# dataclasses looks for its module in sys.modules, where the platform's loader puts none."]
    header += ["sys.modules.setdefault(__name__, type(sys)(__name__))"]
    return "\n\n".join(["\n".join(header) + "\n", *sections])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", type=Path, default=PROJECT / "dist" / "binned_metrics.py")
    target = parser.parse_args().target
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(one_file(), encoding="utf-8")
    print(f"Wrote {target}")
