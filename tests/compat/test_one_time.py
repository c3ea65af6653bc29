"""Each test fails when Python changes a private name in _compat/one_time.py."""

import sys
from pathlib import Path

from lightning_memsize._compat.one_time import first_import


def test_a_first_import_goes_through_one_function(monkeypatch):
    owner, name = first_import()
    seen = []
    original = getattr(owner, name)
    Path("never_imported.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(owner, name, lambda module, *args: seen.append(module) or original(module, *args))
    __import__("never_imported")
    del sys.modules["never_imported"]
    assert seen == ["never_imported"]
