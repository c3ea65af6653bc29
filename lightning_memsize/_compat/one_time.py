"""Things that happen once in a process: imports, and the choice of Lightning's logger."""

import importlib
import logging
import sys
from typing import Any

from lightning_utilities.core import rank_zero

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")


def first_import() -> tuple[object, str]:
    """What the interpreter calls for a module that is not loaded yet. No public hook runs when an import ends."""
    return importlib._bootstrap, "_find_and_load"


class _CallersLog:
    """The logger of whichever Lightning is calling."""

    def __getattr__(self, name: str) -> Any:
        frame: Any = sys._getframe()
        while frame and not frame.f_globals.get("__name__", "").startswith(_LIGHTNINGS):
            frame = frame.f_back
        package = _LIGHTNINGS[bool(frame and frame.f_globals["__name__"].startswith(_LIGHTNINGS[1]))]
        return getattr(logging.getLogger(f"{package}.utilities.rank_zero"), name)


def import_both_lightnings() -> None:
    """Each package points one shared logger at itself, which must not move the user's."""
    is_chosen, log = any(name in sys.modules for name in _LIGHTNINGS), rank_zero.log
    for name in _LIGHTNINGS:
        importlib.import_module(name)
    rank_zero.log = log if is_chosen else _CallersLog()  # type: ignore[assignment]
