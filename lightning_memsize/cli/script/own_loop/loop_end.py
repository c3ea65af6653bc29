"""Noticing where a script leaves its training loop, so that what follows the loop never runs.

Python has no hook for the end of a loop. So the running loop statement is looked up in the syntax tree of its file, and
a trace function on its frame waits for the first line outside that statement.
"""

import ast
import inspect
import linecache
import sys
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any, NoReturn

from lightning_memsize._compat.origins import Origin, origin_of

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def at_end_of_loop(on_end: Callable[[BaseException | None], NoReturn]) -> None:
    """From inside the training loop, arrange for `on_end` to be called with the error that ends it, or with None.

    That loop is the outermost one that is running in the user's code. Where a library does the training, as
    transformers' Trainer does, it is the outermost one below the user's call. If there is none, nothing is arranged.
    """
    for frame in _candidate_frames():
        # A generator's frame is also left at each `yield`, which would look like the loop's end.
        if frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
            continue
        lines = _lines_of_running_loop(frame)
        if lines is not None:
            frame.f_trace = _LoopWatcher(lines, on_end)
            # A frame's trace function is called only while the thread has one too. This one traces no new frame.
            sys.settrace(lambda *event: None)  # Effect.END_OF_LOOP
            return


def _candidate_frames() -> list[FrameType]:
    """Return the user's running frames, then those of libraries below all of them. Each group is outermost first."""
    user_frames: list[FrameType] = []
    library_frames: list[FrameType] = []
    # The walk goes outwards, and ends where the script was started. It must keep none of our own frames: that would
    # make a reference cycle, which holds every calling frame and its tensors until the next garbage collection.
    for frame, _ in walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == "runpy":
            break
        origin = origin_of(frame.f_code.co_filename)
        if origin is Origin.USER:
            user_frames.append(frame)
        elif origin is Origin.LIBRARY and not user_frames:
            library_frames.append(frame)
    return [*reversed(user_frames), *reversed(library_frames)]


def _lines_of_running_loop(frame: FrameType) -> range | None:
    """Return the lines of the outermost loop statement that a frame is in, without its `else`, or None."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return None
    outermost_loop = None
    # The nodes around a line come from the outermost to the innermost.
    for node in ast.walk(tree):
        if isinstance(node, _SCOPES):
            if frame.f_lineno in _lines_between(node, node):
                # A loop around the definition of this function belongs to another frame.
                outermost_loop = None
        elif isinstance(node, ast.For | ast.While) and outermost_loop is None:
            lines = _lines_between(node, node.body[-1])
            if frame.f_lineno in lines:
                outermost_loop = lines
    return outermost_loop


def _lines_between(first_node: Any, last_node: Any) -> range:
    return range(first_node.lineno, last_node.end_lineno + 1)


class _LoopWatcher:
    """The trace function of the loop's frame, which calls `on_end` when the frame returns or leaves the loop."""

    def __init__(self, lines: range, on_end: Callable[[BaseException | None], NoReturn]) -> None:
        self._lines = lines
        self._on_end = on_end
        self._error: BaseException | None = None
        """The error that is on its way out of the loop, unless the loop catches it."""

    def __call__(self, frame: FrameType, event: str, argument: Any) -> "_LoopWatcher":
        if event == "exception":
            _, error, traceback = argument
            if isinstance(error, StopIteration):
                # This is how a `for` loop ends normally.
                self._error = None
            else:
                self._error = error.with_traceback(traceback)
        elif event == "return" or frame.f_lineno not in self._lines:
            self._on_end(self._error)
        elif self._error is not None and sys.exc_info()[1] is not self._error:
            # The loop has dealt with the error.
            self._error = None
        return self
