"""Noticing where a script leaves its training loop, so that what follows it never runs."""

import ast
import inspect
import linecache
import sys
from collections.abc import Callable
from itertools import takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any, NoReturn

from lightning_memsize._compat.origins import Origin, origin_of

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def at_end_of_loop(on_end: Callable[[BaseException | None], NoReturn]) -> None:
    """Call this from inside the training loop. `on_end` is given the error that has ended the loop, if one has.

    That loop is the outermost one that is running in the user's code. Where a library does the training, as
    transformers' Trainer does, it is the outermost one below the user's call.
    """
    stack = (frame for frame, _ in walk_stack(inspect.currentframe()))
    frames = list(takewhile(lambda frame: frame.f_globals.get("__name__") != "runpy", stack))
    users = [frame for frame in frames if _origin(frame) is Origin.USER]
    below_the_user = takewhile(lambda frame: _origin(frame) is not Origin.USER, frames)
    libraries = [frame for frame in below_the_user if _origin(frame) is Origin.LIBRARY]
    for frame in (*reversed(users), *reversed(libraries)):
        # A generator's frame is also left at each `yield`.
        is_a_generator = frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
        if not is_a_generator and (lines := _lines_of_running_loop(frame)):
            frame.f_trace = _Watcher(lines, on_end)
            sys.settrace(lambda *event: None)  # Effect.END_OF_LOOP
            return


def _origin(frame: FrameType) -> Origin:
    return origin_of(frame.f_code.co_filename)


def _lines_of_running_loop(frame: FrameType) -> range | None:
    """Return the lines of the outermost loop statement that the frame is in."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return None
    lines = None
    # The nodes around a line come from the outermost to the innermost.
    for node in ast.walk(tree):
        if isinstance(node, _SCOPES) and frame.f_lineno in _lines_from(node, node):
            lines = None
        elif isinstance(node, ast.For | ast.While) and frame.f_lineno in _lines_from(node, node.body[-1]):
            lines = lines or _lines_from(node, node.body[-1])
    return lines


def _lines_from(first: Any, last: Any) -> range:
    return range(first.lineno, last.end_lineno + 1)


class _Watcher:
    """The trace function of the loop's frame."""

    def __init__(self, lines: range, on_end: Callable[[BaseException | None], NoReturn]) -> None:
        self._lines = lines
        self._on_end = on_end
        self._error: BaseException | None = None

    def __call__(self, frame: FrameType, event: str, argument: Any) -> "_Watcher":
        if event == "exception":
            self._error = None if isinstance(argument[1], StopIteration) else argument[1].with_traceback(argument[2])
        elif event == "return" or frame.f_lineno not in self._lines:
            self._on_end(self._error)
        elif self._error is not None and sys.exc_info()[1] is not self._error:
            self._error = None  # The loop has dealt with it.
        return self
