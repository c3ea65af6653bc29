"""A spinner for work that takes a while. It imports neither torch nor Lightning, whose loading it may be for."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def progress(activity: str, *, after_seconds: float = 0.0) -> Iterator[None]:
    """Show the activity and the time so far, on a terminal only. It leaves nothing behind."""
    if not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty()):
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn("line"), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    # Redirection stays off, as whatever is imported meanwhile would keep rich's proxy for its log handlers.
    display = Progress(
        *columns, console=Console(file=sys.stderr), transient=True, redirect_stdout=False, redirect_stderr=False
    )
    display.add_task(activity, total=None)
    timer, process = threading.Timer(after_seconds, display.start), os.getpid()
    timer.start()
    try:
        yield
    finally:
        if os.getpid() == process:  # A fork that goes on with a script passes through here.
            timer.cancel()
            timer.join()
            if display.live.is_started:
                display.stop()


def while_planning() -> AbstractContextManager[None]:
    """Most plans are ready too soon to need one."""
    return progress("Planning memory", after_seconds=2.0)
