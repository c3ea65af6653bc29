"""Private names behind what happens once in a process: a module's first import, and Lightning's choice of a logger."""

import importlib
import logging
import sys
from types import FrameType
from typing import Any

from lightning_utilities.core import rank_zero

_UNIFIED_PACKAGE = "lightning.pytorch"
_STANDALONE_PACKAGE = "pytorch_lightning"
_LIGHTNING_PACKAGES = (_UNIFIED_PACKAGE, _STANDALONE_PACKAGE)


def first_import() -> tuple[object, str]:
    """Return the function that the interpreter calls for a module that is not loaded yet, as (owner, attribute).

    No public hook runs when an import ends.
    """
    return importlib._bootstrap, "_find_and_load"


def import_both_lightnings() -> None:
    """Import `lightning.pytorch` and `pytorch_lightning`, without changing where the user's one logs.

    On import, each package points the one logger of `lightning_utilities` at itself. If the user has imported either
    package already, that choice is put back. Otherwise each message goes to the logger of the package that sends it.
    """
    user_has_chosen = any(name in sys.modules for name in _LIGHTNING_PACKAGES)
    previous_logger = rank_zero.log
    for name in _LIGHTNING_PACKAGES:
        importlib.import_module(name)
    if user_has_chosen:
        rank_zero.log = previous_logger
    else:
        rank_zero.log = _CallersLogger()  # type: ignore[assignment]


class _CallersLogger:
    """A proxy for the logger of whichever Lightning package is calling."""

    def __getattr__(self, name: str) -> Any:
        logger = logging.getLogger(f"{_calling_package()}.utilities.rank_zero")
        return getattr(logger, name)


def _calling_package() -> str:
    """Return the Lightning package that is innermost on the stack, or the unified one if neither is on it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module_name = frame.f_globals.get("__name__", "")
        for package in _LIGHTNING_PACKAGES:
            if module_name.startswith(package):
                return package
        frame = frame.f_back
    return _UNIFIED_PACKAGE
