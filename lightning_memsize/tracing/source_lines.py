"""Finding the line of the user's code that is responsible for an op or an error."""

import functools
import importlib.util
import inspect
import os
import site
import sysconfig
from collections.abc import Iterable, Iterator
from types import FrameType


def _folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    return os.path.dirname(spec.origin) + os.sep if spec and spec.origin else "<"


_OURS = _folder_of("lightning_memsize")
_FRAMEWORKS = tuple(map(_folder_of, ("torch", "lightning", "pytorch_lightning", "lightning_utilities")))
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
_ENTRY = os.path.join(_OURS, "rehearsal", "attempt.py")

_FRAMEWORK, _LIBRARY, _USER, _END = range(4)


@functools.lru_cache(maxsize=1024)
def _origin(filename: str) -> int:
    if filename == _ENTRY:
        return _END
    if filename.startswith((_OURS, *_FRAMEWORKS)):
        return _FRAMEWORK
    if filename.startswith(_INSTALLED):
        return _LIBRARY
    return _FRAMEWORK if filename.startswith(_STANDARD_LIBRARY) else _USER


def _innermost(lines: Iterable[tuple[str, int]], wanted: tuple[int, ...]) -> str:
    for filename, number in lines:
        origin = _origin(filename)
        if origin in wanted:
            return f"{filename}:{number}"
        if origin == _END:
            break
    return ""


def current_line() -> str:
    """The innermost running line outside torch and Lightning: for a model from a library, the library's own."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        origin = _origin(frame.f_code.co_filename)
        if origin != _FRAMEWORK:
            return "" if origin == _END else f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def failing_line(error: BaseException) -> str:
    """The innermost line of the user's own code in a traceback, or failing that of a library that they call."""
    lines = list(_lines(error))[::-1]
    line = _innermost(lines, (_USER,)) or _innermost(lines, (_LIBRARY,))
    # Cleaning up after the first error may have raised another, far from the user's code.
    return line or (failing_line(error.__context__) if error.__context__ else "")


def _lines(error: BaseException) -> Iterator[tuple[str, int]]:
    traceback = error.__traceback__
    while traceback is not None:
        yield traceback.tb_frame.f_code.co_filename, traceback.tb_lineno
        traceback = traceback.tb_next


def definition_line(function: object) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
