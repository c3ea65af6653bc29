"""Finds the line of the user's code that is responsible for an op or an error.

A line is written as "file:number". Where there is none it is "", as in the records that hold these lines.
"""

import inspect
import traceback

from lightning_memsize._compat.origins import Origin, origin_of, package_of_file
from lightning_memsize.isolation.sealed import run_sealed

# A rehearsal is started through this file. The frames further out, which a fork inherits, are those of the code that
# asked for the estimate, and that code is not responsible for any op.
_SEALED_PROCESS_FILE = run_sealed.__code__.co_filename


def current_line() -> str:
    """Return the innermost running line outside torch, Lightning, this package and the standard library.

    For a model from a library, that is the library's own line. This function runs for most ops.
    """
    frame = inspect.currentframe()
    while frame is not None:
        filename = frame.f_code.co_filename
        if origin_of(filename) is not Origin.FRAMEWORK:
            return f"{filename}:{frame.f_lineno}"
        if filename == _SEALED_PROCESS_FILE:
            break
        frame = frame.f_back
    return ""


def failing_line(error: BaseException) -> str:
    """Return the innermost line of the user's own code in the error's traceback, or failing that of a library."""
    lines = _lines_from_the_inside(error)
    for origin in (Origin.USER, Origin.LIBRARY):
        for filename, number in lines:
            if origin_of(filename) is origin:
                return f"{filename}:{number}"
    # Cleaning up after a first error may have raised this one, far from the user's code.
    if error.__context__:
        return failing_line(error.__context__)
    return ""


def failing_library(error: BaseException) -> str:
    """Return the innermost package, other than torch and Lightning, that was running below the user's own code."""
    for filename, _ in _lines_from_the_inside(error):
        origin = origin_of(filename)
        if origin is Origin.USER:
            break
        if origin is Origin.LIBRARY:
            return package_of_file(filename)
    return ""


def definition_line(function: object) -> str:
    """Return the line at which a function is defined, past any decorators that wrap it."""
    code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
    if code is None:
        return ""
    return f"{code.co_filename}:{code.co_firstlineno}"


def _lines_from_the_inside(error: BaseException) -> list[tuple[str, int]]:
    """Return the file and line number of each frame in the error's traceback, starting where it was raised.

    A traceback ends where the rehearsal caught the error, so it has no frame of the code that asked for the estimate.
    """
    lines = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return lines[::-1]
