"""Private names of Python itself."""

import pathlib
from typing import Any


def pathlib_functions() -> Any:
    """Python 3.10's pathlib keeps its own references to `io.open` and the functions of `os` here. Later ones: None."""
    return getattr(pathlib, "_normal_accessor", None)
