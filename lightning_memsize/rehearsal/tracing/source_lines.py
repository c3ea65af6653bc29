"""Finding the line of the user's code that is responsible for an op or an error."""

import inspect
import os
from collections.abc import Iterable, Iterator
from types import FrameType

from lightning_memsize._compat.origins import Origin, folder_of, origin_of, package_of_file

_ENTRY = os.path.join(folder_of("lightning_memsize"), "rehearsal", "attempt.py")


def _innermost(lines: Iterable[tuple[str, int]], wanted: Origin) -> str:
    for filename, number in lines:
        if filename == _ENTRY:
            break
        if origin_of(filename) is wanted:
            return f"{filename}:{number}"
    return ""


def current_line() -> str:
    """The innermost running line outside torch and Lightning: for a model from a library, the library's own."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and (filename := frame.f_code.co_filename) != _ENTRY:
        if origin_of(filename) is not Origin.FRAMEWORK:
            return f"{filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def failing_line(error: BaseException) -> str:
    """The innermost line of the user's own code in a traceback, or failing that of a library that they call."""
    lines = list(_lines(error))[::-1]
    line = _innermost(lines, Origin.USER) or _innermost(lines, Origin.LIBRARY)
    # Cleaning up after the first error may have raised another, far from the user's code.
    return line or (failing_line(error.__context__) if error.__context__ else "")


def failing_library(error: BaseException) -> str:
    """The innermost package, other than torch and Lightning, that was running below the user's own code."""
    for filename, _ in reversed(list(_lines(error))):
        if filename == _ENTRY or origin_of(filename) is Origin.USER:
            break
        if origin_of(filename) is Origin.LIBRARY:
            return package_of_file(filename)
    return ""


def _lines(error: BaseException) -> Iterator[tuple[str, int]]:
    traceback = error.__traceback__
    while traceback is not None:
        yield traceback.tb_frame.f_code.co_filename, traceback.tb_lineno
        traceback = traceback.tb_next


def definition_line(function: object) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
