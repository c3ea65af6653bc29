"""Python imports this at start-up in a process that a planned script starts. It keeps that process from training."""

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
    """Importing torch here would take seconds from every small tool that the script runs."""

    def find_spec(self, name: str, *args: Any) -> Any:
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        if spec := importlib.util.find_spec(name):
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_guard(torch: Any) -> None:
                execute(torch)
                torch.autograd.backward = torch.autograd.grad = _refuse
                sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(_refuse)

            loader.exec_module = execute_and_guard
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _GuardTorch())
    if hidden := importlib.machinery.PathFinder.find_spec(__name__, [path for path in sys.path if path != _FOLDER]):
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))  # type: ignore[union-attr]
