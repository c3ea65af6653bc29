"""Keeping the monitor's own failures from ending the user's run."""

import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from lightning_memsize.errors import MemSizeWarning

P = ParamSpec("P")
T = TypeVar("T")

MEASURING = "Measuring memory"
"""The name under which a `Guard` runs a meter."""


def warn(message: str) -> None:
    """Issue a MemSizeWarning."""
    warnings.warn(message, MemSizeWarning, stacklevel=2)


class Guard:
    """Runs named parts of the monitor. A part that raises is reported once, and is not run again.

    A part's name opens the warning, so it is a phrase such as "Measuring memory". Stored pickles of the callback name
    this class and its attribute `failed`, so neither can be renamed or moved.
    """

    def __init__(self) -> None:
        self.failed: set[str] = set()
        """The names of the parts that are switched off."""

    def run(self, part: str, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Return the result of `work(*args, **kwargs)`, or None if that raises or the part is already switched off."""
        if part in self.failed:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            self.switch_off(part, error)
            return None

    def switch_off(self, part: str, error: Exception) -> None:
        """Switch a part off and warn of its error.

        Code that runs in every step catches its own errors and calls this method, which saves it a call of `run`.
        """
        if isinstance(error, MemSizeWarning):
            # The part did not fail: the user's filters turned one of its warnings into an error.
            raise error
        self.failed.add(part)
        warn(f"{part} failed and is switched off; the run goes on. {type(error).__name__}: {error}")
