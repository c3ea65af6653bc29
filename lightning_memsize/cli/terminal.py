"""The command's streams and exit statuses. Only the plan goes to stdout."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

FITS, DOES_NOT_FIT, ERROR, INTERRUPTED = 0, 1, 2, 130


def reserve_stdout() -> TextIO:
    """Take the real stdout for the plan, and point descriptor 1 at stderr for C code and child processes.

    It is never pointed back, because C's buffers and the script's exit handlers write after the plan.
    """
    sys.stdout.flush()
    stream = open(os.dup(1), "w", encoding=sys.stdout.encoding)  # noqa: SIM115
    os.dup2(2, 1)
    return stream


def complain(message: str) -> None:
    print(f"lightning-memsize: {message}", file=sys.stderr)


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """A spinner with the time so far, on a terminal only. It leaves nothing behind."""
    if not sys.stderr.isatty():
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
    display.start()
    process = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == process:  # A fork that goes on with the script passes through here.
            display.stop()
