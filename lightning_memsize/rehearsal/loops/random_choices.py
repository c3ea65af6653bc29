"""The user's random choices, as of an image size, made to fall at one extreme or the other."""

import inspect
import math
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.origins import Origin, origin_of
from lightning_memsize._compat.patching import patches
from lightning_memsize.rehearsal.tracing.values import Evaluator

_DRAWS = 500
_FUNCTIONS = {
    random: ("choice", "randint", "randrange", "uniform", "random"),
    np.random: ("choice", "randint", "uniform", "random", "rand"),
}
_NUMBERS = (int, float, np.number)


class RandomChoices:
    def __init__(self, evaluator: Evaluator) -> None:
        """The `evaluator` does the same for torch's draws."""
        self.line = ""
        """Of the first choice that was made."""
        self._evaluator = evaluator
        self._sites: set[Any] | None = None

    @property
    def has_drawn(self) -> bool:
        return bool(self.line) or self._evaluator.has_drawn

    def start_batch(self) -> None:
        self._sites = set()

    @contextmanager
    def low(self) -> Iterator[None]:
        self._evaluator.draws_high = False
        try:
            yield
        finally:
            self._evaluator.draws_high = True

    def installed(self) -> AbstractContextManager[None]:
        return patches(
            Effect.RANDOM_CHOICES, {(module, name): self._draw for module in _FUNCTIONS for name in _FUNCTIONS[module]}
        )

    def _draw(self, draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only a line's first draw in each batch is steered, so that a loop which waits for another one ends."""
        value, frame = draw(*args, **kwargs), inspect.currentframe()
        frame = frame and frame.f_back and frame.f_back.f_back
        if self._sites is None or frame is None or origin_of(frame.f_code.co_filename) is not Origin.USER:
            return value
        parts = value if isinstance(value, tuple | list) else [value]
        site = frame.f_code, frame.f_lasti
        if site in self._sites or not all(isinstance(part, _NUMBERS) for part in parts):
            return value
        self._sites.add(site)
        self.line = self.line or f"{frame.f_code.co_filename}:{frame.f_lineno}"
        with suppress(TypeError, ValueError):
            pick = max if self._evaluator.draws_high else min
            return pick((draw(*args, **kwargs) for _ in range(_DRAWS)), key=_extent)
        return value


def _extent(value: Any) -> Any:
    return math.prod(value) if isinstance(value, tuple | list) else value
