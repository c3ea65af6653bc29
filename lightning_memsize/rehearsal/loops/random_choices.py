"""Making the step's random choices, such as that of an image size, fall at one extreme or the other."""

import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import CodeType
from typing import Any

import numpy as np

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.origins import Origin, origin_of
from lightning_memsize._compat.patching import patches
from lightning_memsize.rehearsal.frames import caller_frame
from lightning_memsize.rehearsal.tracing.values import Evaluator

# An extreme is the largest or the smallest result of so many calls.
_DRAWS = 500
_PYTHON_DRAWS = ("choice", "randint", "randrange", "uniform", "random", "gauss", "betavariate", "expovariate")
_NUMPY_DRAWS = ("choice", "uniform", "random", "normal", "binomial", "poisson", "beta", "exponential")
_LEGACY_DRAWS = (*_NUMPY_DRAWS, "randint", "rand", "randn", "random_sample")
_RANDOM_FUNCTIONS = {random: _PYTHON_DRAWS, random.Random: _PYTHON_DRAWS, np.random: _LEGACY_DRAWS}
# The methods of NumPy's generators cannot be replaced, so each generator gives way to one of a subclass.
_NUMPY_GENERATORS = {np.random.Generator: (*_NUMPY_DRAWS, "integers"), np.random.RandomState: _LEGACY_DRAWS}
_NUMBERS = (int, float, np.number)


class RandomChoices:
    """Steers the numbers that the user's code draws from Python's or NumPy's generators to their highest or lowest.

    Draws are high, except inside `lowest`. The evaluator steers torch's draws in the same direction.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self.first_line: str | None = None
        """The ``file:line`` of the first draw that was steered here."""
        self._evaluator = evaluator
        self._steered_calls: set[tuple[CodeType, int]] | None = None
        """The places in the code that have drawn in this batch. Before the first batch, none is steered."""

    @property
    def has_drawn(self) -> bool:
        """Whether any draw has been steered so far, here or by the evaluator."""
        return self.first_line is not None or self._evaluator.has_drawn

    def start_batch(self) -> None:
        """Steer the next draw of every place in the code."""
        self._steered_calls = set()

    @contextmanager
    def lowest(self) -> Iterator[None]:
        """Inside this, draws give their lowest result."""
        self._evaluator.draws_high = False
        try:
            yield
        finally:
            self._evaluator.draws_high = True

    def installed(self, owners: Iterable[Any]) -> AbstractContextManager[None]:
        """Return a context inside which the random functions are replaced.

        The NumPy generators among the attributes of the `owners`, and among the globals of the user's files that define
        those, are replaced for good.
        """
        for namespace in _namespaces_of(owners):
            for name, value in list(namespace.items()):
                if type(value) in _NUMPY_GENERATORS:
                    namespace[name] = self._steered(value)

        replacements: dict[tuple[Any, str], Callable[..., Any]] = {}
        replacements[np.random, "default_rng"] = lambda original, *args, **kwargs: self._steered(
            original(*args, **kwargs)
        )
        for module, names in _RANDOM_FUNCTIONS.items():
            for name in names:
                replacements[module, name] = self._draw
        return patches(Effect.RANDOM_CHOICES, replacements)

    def _steered(self, generator: Any) -> Any:
        """Return a generator of NumPy's that goes on from the state of this one, and whose draws are steered."""
        base = type(generator)
        if base not in _NUMPY_GENERATORS:
            return generator

        def method_for(name: str) -> Callable[..., Any]:
            return lambda steered, *args, **kwargs: self._draw(partial(getattr(base, name), steered), *args, **kwargs)

        subclass = type(base.__name__, (base,), {name: method_for(name) for name in _NUMPY_GENERATORS[base]})
        if base is np.random.Generator:
            return subclass(generator.bit_generator)
        steered = subclass()
        steered.set_state(generator.get_state())
        return steered

    def _draw(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        value = original(*args, **kwargs)
        # One frame up is the patch, and the next is its caller.
        caller = caller_frame(2)
        if self._steered_calls is None or caller is None:
            return value
        if origin_of(caller.f_code.co_filename) is not Origin.USER or not _is_numeric(value):
            return value
        # Only a call's first draw in each batch is steered, so that a loop which waits for another value ends.
        call = (caller.f_code, caller.f_lasti)
        if call in self._steered_calls:
            return value
        self._steered_calls.add(call)
        if self.first_line is None:
            self.first_line = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        extreme = max if self._evaluator.draws_high else min
        try:
            return extreme((original(*args, **kwargs) for _ in range(_DRAWS)), key=_magnitude)
        except (TypeError, ValueError):
            # The choice is also among things that cannot be compared with a number.
            return value


def _namespaces_of(owners: Iterable[Any]) -> list[dict[str, Any]]:
    """Return the attributes of each owner, and the globals of each file of the user's that defines one's class."""
    namespaces = []
    module_names: set[str] = set()
    for owner in owners:
        namespaces.append(vars(owner))
        module_names.update(cls.__module__ for cls in type(owner).__mro__)
    for name in module_names:
        file = getattr(sys.modules.get(name), "__file__", None)
        if name == "__main__" or (file is not None and origin_of(file) is Origin.USER):
            namespaces.append(vars(sys.modules[name]))
    return namespaces


def _is_numeric(value: Any) -> bool:
    """Return whether a value is a number, or a list or tuple of numbers."""
    if isinstance(value, tuple | list):
        return all(isinstance(part, _NUMBERS) for part in value)
    return isinstance(value, _NUMBERS)


def _magnitude(value: Any) -> Any:
    """Return a number as it is, and the product of several, such as a height and a width."""
    if isinstance(value, tuple | list):
        return math.prod(value)
    return value
