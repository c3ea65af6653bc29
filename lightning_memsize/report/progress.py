"""A spinner for work that takes a while.

This module imports neither torch nor Lightning, because the spinner is also shown while they load.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

# The spinners of the blocks that are running, each with the process that owns it. A fork inherits its parent's.
_displays: dict[Any, int] = {}


@contextmanager
def progress(activity: str, *, after_seconds: float = 0.0) -> Iterator[None]:
    """Show the activity and the time so far, if stderr is a terminal, and erase both when the block ends.

    Nothing is shown for a block that ends within `after_seconds`.
    """
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    if not is_terminal:
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    display = Progress(
        SpinnerColumn("line"),
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        console=Console(file=sys.stderr),
        transient=True,
        # With redirection, whatever is imported meanwhile would keep rich's proxy for its log handlers.
        redirect_stdout=False,
        redirect_stderr=False,
    )
    display.add_task(activity, total=None)
    owner_pid = os.getpid()
    timer = threading.Timer(after_seconds, display.start)
    timer.start()
    _displays[display] = owner_pid
    try:
        yield
    finally:
        del _displays[display]
        # A forked child that goes on with the user's script also leaves this block, but the spinner is its parent's.
        if os.getpid() == owner_pid:
            timer.cancel()
            timer.join()
            if display.live.is_started:
                display.stop()


@contextmanager
def progress_paused() -> Iterator[None]:
    """Take this process's spinners off the terminal, so that lines can be printed where they were."""
    shown = [display for display, pid in list(_displays.items()) if pid == os.getpid() and display.live.is_started]
    for display in shown:
        display.stop()
    try:
        yield
    finally:
        for display in shown:
            display.start()


def while_planning() -> AbstractContextManager[None]:
    """Return the spinner for planning. It starts late, because most plans are ready too soon to need one."""
    return progress("Planning memory", after_seconds=2.0)
