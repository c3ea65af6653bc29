"""Each test fails when _compat/origins.py can no longer tell whose code a file is."""

import json
import sys
from types import ModuleType

import lightning
import numpy as np
import pytest
import torch

from lightning_memsize._compat import origins
from lightning_memsize._compat.origins import Origin


@pytest.mark.parametrize("module", [origins, torch, lightning, json], ids=lambda module: module.__name__)
def test_the_files_of_frameworks(module):
    assert origins.origin_of(module.__file__) is Origin.FRAMEWORK


def test_the_files_of_a_library_and_of_the_user(tmp_path):
    assert origins.origin_of(np.linalg.__file__) is Origin.LIBRARY
    assert origins.package_of_file(np.linalg.__file__) == "numpy"
    assert origins.origin_of(str(tmp_path / "train.py")) is Origin.USER
    assert origins.origin_of("<frozen importlib._bootstrap>") is Origin.FRAMEWORK


def test_the_caller_is_the_first_frame_outside_this_package():
    assert origins.is_called_by_user()
    assert not torch.no_grad()(origins.is_called_by_user)()


def test_a_new_import_is_noticed(tmp_path, monkeypatch):
    assert "project" not in origins.imported_packages().modules
    module = ModuleType("project.models")
    module.__file__ = str(tmp_path / "project" / "models.py")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    packages = origins.imported_packages()
    assert packages.modules["project"] == ["project.models"]
    assert "project" in packages.users_own
    assert packages.users_own.isdisjoint({"torch", "numpy", "sys"})
