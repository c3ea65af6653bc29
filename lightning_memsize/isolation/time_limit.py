"""This module puts one time limit on all the planning of a run, which every rehearsal inside it obeys."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_memsize.isolation.state import flags


class TimeLimit:
    """A budget of wall time that is spent over one or more `running` blocks. `seconds=None` sets no limit."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds_left = math.inf if seconds is None else seconds

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set this thread's deadline from the time that is left, and deduct the time that the block takes.

        Time between two blocks does not count. So planning that has to wait for a loader's first real batch gets what
        the planning before the run has left.
        """
        with deadline_at(time.monotonic() + self._seconds_left):
            try:
                yield
            finally:
                self._seconds_left = flags.deadline - time.monotonic()


@contextmanager
def deadline_at(moment: float) -> Iterator[None]:
    """Set this thread's deadline, by `time.monotonic`, for the length of a `with` block."""
    previous_deadline = flags.deadline
    flags.deadline = moment
    try:
        yield
    finally:
        flags.deadline = previous_deadline


def is_out_of_time() -> bool:
    """Tell whether this thread's deadline for planning has passed."""
    return time.monotonic() >= flags.deadline
