"""The command's streams, signals and exit statuses. Only the plan goes to stdout."""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

FITS = 0
DOES_NOT_FIT = 1
ERROR = 2
"""The status after an error, and for a partial estimate that cannot tell whether the run fits."""
SIGNALLED = 128
"""As in a shell, the status after a signal is this plus the signal's number."""

# Windows has no SIGHUP.
_ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Turn a signal that would end the command on the spot into SystemExit, so that its scratch folder is removed."""

    def exit_for(number: int, frame: object) -> NoReturn:
        raise SystemExit(SIGNALLED + number)

    may_set_handlers = threading.current_thread() is threading.main_thread()
    with ExitStack() as handlers:
        for number in _ENDING_SIGNALS:
            if may_set_handlers and signal.getsignal(number) is signal.SIG_DFL:
                handlers.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, exit_for)
        yield


def reset_signals() -> None:
    """In the script's process, stop ignoring the signals that the command handles.

    A sealed process starts out ignoring them, but a script ends its workers with these signals.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def print_to_stderr() -> None:
    """In the script's process, send all output to stderr, that of C code and of child processes too.

    Nothing is buffered, since that process ends without flushing.
    """
    os.dup2(2, 1)
    unbuffered = open(2, "wb", buffering=0, closefd=False)  # noqa: SIM115
    stream = io.TextIOWrapper(unbuffered, errors="backslashreplace", write_through=True)
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        setattr(sys, name, stream)


def complain(message: str) -> None:
    """Print a message on stderr, after the command's name."""
    print(f"lightning-memsize: {message}", file=sys.stderr)
