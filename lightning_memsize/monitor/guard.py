"""Keeps the monitor's own failures away from the run."""

import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from lightning_memsize.errors import MemSizeWarning

P = ParamSpec("P")
T = TypeVar("T")


def warn(message: str) -> None:
    warnings.warn(message, MemSizeWarning, stacklevel=2)


class Guard:
    """Runs named parts. A part that raises is reported once, and is not run again."""

    def __init__(self) -> None:
        self.failed: set[str] = set()

    def run(self, part: str, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        if part in self.failed:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            self.switch_off(part, error)
            return None

    def switch_off(self, part: str, error: Exception) -> None:
        """For code in every step, which catches the error itself to save a call."""
        if isinstance(error, MemSizeWarning):
            raise error  # The user's filters turned it into an error.
        self.failed.add(part)
        warn(f"{part} failed and is switched off; the run goes on. {type(error).__name__}: {error}")
