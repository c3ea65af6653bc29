"""Cheap garbage collections during a rehearsal, without starving the process of its own."""

import ctypes
import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch

from lightning_memsize.units import MIB

# Full collections get at most this share of the time. The first is due this long after the first rehearsal.
_SHARE, _FIRST_SECONDS = 0.05, 5.0
_NOTABLE_BYTES = 16 * MIB
# Python 3.12 counts the few hundred objects that it never frees as frozen.
_MOST_IMMORTAL = 1000

_due: float | None = None


class Mark:
    """The memory of the process when its heap was last gone through, which takes tenths of a second."""

    def __init__(self) -> None:
        self._level_bytes, self._due = 0, _due

    def set(self) -> None:
        self._level_bytes, self._due = _level_bytes(), _due

    def is_passed(self) -> bool:
        """Whether it has grown notably since, from the lowest that it was seen at. A collection would hide that."""
        level_bytes = _level_bytes()
        self._level_bytes = min(self._level_bytes, level_bytes)
        return level_bytes - self._level_bytes >= _NOTABLE_BYTES or self._due != _due


def _level_bytes() -> int:
    level_bytes = 0
    # A sandbox may hide the process, and a pluggable allocator has no counters. Neither may cost the estimate.
    with suppress(psutil.Error, RuntimeError):
        level_bytes += psutil.Process().memory_info().rss
        level_bytes += torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
    return level_bytes


_collected = Mark()


def collect_if_due() -> None:
    """Each collection in a rehearsal restarts Python's count towards a full one, so earlier runs would never go."""
    global _due
    start = time.monotonic()
    if _due is None:
        _due = start + _FIRST_SECONDS
        _collected.set()
    elif start >= _due and gc.isenabled() and _collected.is_passed():
        gc.collect()
        # glibc keeps the holes that they leave, unless it is asked to return them.
        with suppress(AttributeError, OSError, TypeError):
            ctypes.CDLL(None).malloc_trim(0)
        _due = start + (time.monotonic() - start) / _SHARE
        _collected.set()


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
