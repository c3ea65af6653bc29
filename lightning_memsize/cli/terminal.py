"""The command's streams and exit statuses. Only the plan goes to stdout."""

import os
import sys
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
