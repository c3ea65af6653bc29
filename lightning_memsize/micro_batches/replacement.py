"""The base of the objects that take the place of a live Trainer's methods."""

from collections.abc import Callable
from functools import partial
from typing import Any


class Replacement:
    """A replacement for a method of the Trainer's, which is called with that method as its first argument.

    Spawned loader workers may be sent a pickle of the Trainer, and have no use for the replacement. So it is pickled as
    a function that only calls the original method.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_call,)


def _call(original: Callable[..., Any], *args: Any) -> Any:
    return original(*args)
