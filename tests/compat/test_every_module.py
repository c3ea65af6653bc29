"""Fails when a module of _compat has no tests in this folder."""

import ast
from pathlib import Path

from lightning_memsize import _compat


def imported_names(path):
    """Return the dotted name of everything that a file imports, and of each module that it imports from."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def compat_modules():
    """Return the dotted name of each module in _compat, also in any folder below it."""
    folder = Path(_compat.__file__).parent
    names = set()
    for path in folder.rglob("*.py"):
        if path.name != "__init__.py":
            parts = path.relative_to(folder).with_suffix("").parts
            names.add(".".join([_compat.__name__, *parts]))
    return names


def test_every_module_is_imported_by_a_test():
    imported = set()
    for path in Path(__file__).parent.glob("test_*.py"):
        imported |= imported_names(path)
    modules = compat_modules()
    assert "lightning_memsize._compat.patching" in modules
    assert sorted(modules - imported) == []
