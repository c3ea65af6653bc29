"""Cheap garbage collections during a rehearsal, without starving the process of its own."""

import ctypes
import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Full collections get at most this share of the time. The first is due this long after the first rehearsal.
_SHARE, _FIRST_SECONDS = 0.05, 5.0
# Python 3.12 counts the few hundred objects that it never frees as frozen.
_MOST_IMMORTAL = 1000
_due: float | None = None


def collect_if_due() -> None:
    """Each collection in a rehearsal restarts Python's count towards a full one, so earlier runs would never go."""
    global _due
    start = time.monotonic()
    if _due is None:
        _due = start + _FIRST_SECONDS
    elif start >= _due and gc.isenabled():
        gc.collect()
        # glibc keeps the holes that they leave, unless it is asked to return them.
        with suppress(AttributeError, OSError, TypeError):
            ctypes.CDLL(None).malloc_trim(0)
        _due = start + (time.monotonic() - start) / _SHARE


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Collections visit only the block's own objects, and not everything that the process imported."""
    if gc.get_freeze_count() > _MOST_IMMORTAL:  # The program has frozen objects itself, and would lose that.
        yield
        return
    gc.freeze()  # Effect.FROZEN_HEAP
    try:
        yield
    finally:
        gc.unfreeze()
