"""One limit on all the planning of a run, which every rehearsal inside it obeys."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_memsize.isolation.state import flags


class TimeLimit:
    def __init__(self, seconds: float | None) -> None:
        self._left_seconds = math.inf if seconds is None else seconds

    @contextmanager
    def running(self) -> Iterator[None]:
        """Only the time in here counts, so a stream's first batch gets what the set-up has left."""
        with deadline_at(time.monotonic() + self._left_seconds):
            try:
                yield
            finally:
                self._left_seconds = flags.deadline - time.monotonic()


@contextmanager
def deadline_at(moment: float) -> Iterator[None]:
    before, flags.deadline = flags.deadline, moment
    try:
        yield
    finally:
        flags.deadline = before


def is_out_of_time() -> bool:
    return time.monotonic() >= flags.deadline
