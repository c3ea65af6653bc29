"""The private place where NumPy keeps its own reference to `open`."""

import sys
from collections.abc import Callable, Iterator
from typing import Any


def numpy_openers(current: Callable[[Any], Any]) -> Iterator[tuple[Any, str, Any]]:
    """Yield (owner, name, new value) for the table in which `savetxt` and `loadtxt` keep `open`, if NumPy is loaded."""
    owner: Any = getattr(sys.modules.get("numpy.lib._datasource"), "_file_openers", None)
    if hasattr(owner, "_file_openers"):
        yield owner, "_file_openers", {suffix: current(opener) for suffix, opener in owner._file_openers.items()}
