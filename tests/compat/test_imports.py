"""Each test fails when the interpreter's imports stop going through the function that _compat/imports.py patches."""

import importlib
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from lightning_memsize._compat.imports import adapted

NAME = "a_library_to_adapt"


@pytest.fixture(autouse=True)
def library(scratch_directory, monkeypatch):
    """A module that is not imported yet. It imports itself before its last line, as a cycle of imports would."""
    Path(f"{NAME}.py").write_text(f"import importlib\nimportlib.import_module({NAME!r})\nis_complete = True\n")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop(NAME, None)


@contextmanager
def marking(module):
    assert module.is_complete
    module.is_adapted = True
    yield
    del module.is_adapted


@pytest.mark.parametrize("import_module", [__import__, importlib.import_module])
def test_a_module_is_adapted_when_its_import_ends(import_module):
    with adapted({NAME: [marking]}):
        assert NAME not in sys.modules
        module = import_module(NAME)
        assert module.is_adapted
    assert not hasattr(module, "is_adapted")


def test_a_module_that_is_loaded_already_is_adapted_at_once():
    module = importlib.import_module(NAME)
    with adapted({NAME: [marking]}):
        assert module.is_adapted


def test_a_later_import_is_left_alone():
    with adapted({NAME: [marking]}):
        pass
    assert not hasattr(importlib.import_module(NAME), "is_adapted")
