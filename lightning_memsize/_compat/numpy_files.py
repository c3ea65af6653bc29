"""The private place where NumPy keeps its own reference to `open`."""

import sys
from collections.abc import Callable, Iterator
from typing import Any


def numpy_openers(current: Callable[[Any], Any]) -> Iterator[tuple[Any, str, Any]]:
    """Yield (owner, name, new value) for the table in which `savetxt` and `loadtxt` keep `open`, if NumPy is loaded.

    `current` returns the replacement of a function. The table has a function for each suffix of a file name.
    """
    datasource = sys.modules.get("numpy.lib._datasource")
    # The module has an object of this name, and that object has the table under the same name.
    owner: Any = getattr(datasource, "_file_openers", None)
    if hasattr(owner, "_file_openers"):
        openers = {suffix: current(opener) for suffix, opener in owner._file_openers.items()}
        yield owner, "_file_openers", openers
