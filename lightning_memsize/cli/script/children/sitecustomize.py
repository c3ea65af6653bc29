"""Keeps a Python process that a planned script starts from training.

Python imports this module at start-up, since `environment.py` has put its folder on PYTHONPATH.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any, NoReturn

_FOLDER = os.path.dirname(__file__)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    message = "lightning-memsize: stopped a process that was about to train. Name the script that holds the loop."
    print(message, file=sys.stderr, flush=True)
    os._exit(2)


class _GuardTorch:
    """An import hook that makes backward and optimizer steps end the process, once torch has been imported.

    Importing torch at start-up would take seconds from every small tool that the script runs.
    """

    def find_spec(self, name: str, *args: Any) -> Any:
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_guard(torch: Any) -> None:
            execute(torch)
            # Dynamo has different rules for these two, and cannot be imported if they are one object.
            torch.autograd.backward = lambda *args, **kwargs: _refuse()
            torch.autograd.grad = lambda *args, **kwargs: _refuse()
            sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(_refuse)

        loader.exec_module = execute_and_guard
        return spec


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, if it has one, which this module hides."""
    other_folders = [folder for folder in sys.path if folder != _FOLDER]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", other_folders)
    if spec is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))  # type: ignore[union-attr]


# Under its full name in the package, this module does nothing.
if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _GuardTorch())
    _run_hidden_sitecustomize()
