"""Packages import one way, in the order that docs/architecture.md gives."""

import ast
import re

import pytest
from helpers import PROJECT_DIRECTORY

SOURCE_DIRECTORY = PROJECT_DIRECTORY / "binned_monitor"
PACKAGES = re.findall(
    r"^\| `(\w+)` \|", (PROJECT_DIRECTORY / "docs" / "architecture.md").read_text(encoding="utf-8"), re.M
)


def list_imports(path):
    """Return the names under binned_monitor that the module at path imports."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names.update([node.module, *(f"{node.module}.{alias.name}" for alias in node.names)])
    return {name for name in names if name.startswith("binned_monitor.")}


@pytest.fixture(scope="module")
def imports_by_module():
    return {
        ".".join(path.relative_to(PROJECT_DIRECTORY).with_suffix("").parts): list_imports(path)
        for path in SOURCE_DIRECTORY.rglob("*.py")
    }


def test_the_architecture_page_lists_every_package():
    assert sorted(PACKAGES) == sorted(path.parent.name for path in SOURCE_DIRECTORY.glob("*/__init__.py"))


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_earlier_packages(package, imports_by_module):
    allowed_names = {"VERSION", *PACKAGES[: PACKAGES.index(package) + 1]}
    for module, imports in imports_by_module.items():
        if module.split(".")[1] == package:
            assert not {name for name in imports if name.split(".")[1] not in allowed_names}, module


def test_imports_have_no_cycle(imports_by_module):
    remaining = imports_by_module
    while leaves := [module for module, imports in remaining.items() if not imports & remaining.keys()]:
        remaining = {module: imports for module, imports in remaining.items() if module not in leaves}
    assert not remaining
