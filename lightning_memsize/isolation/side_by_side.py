"""This module runs several pieces of work at once, each in a sealed fork."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

from lightning_memsize.isolation import forking
from lightning_memsize.isolation.channel import return_or_raise
from lightning_memsize.isolation.child import Child, children_to_attend_to, kill_deadline_from_now
from lightning_memsize.isolation.sealed import Sealed, call_subject
from lightning_memsize.units import GIB

R = TypeVar("R")
# So much of the host's free memory is allowed for each fork with its rehearsal. An 8B model's takes a few hundred MiB.
_BYTES_PER_FORK = GIB


def run_side_by_side(works: Sequence[Callable[[], R]], free_bytes: int) -> list[R]:
    """Return the result of each work, which must be plain data.

    As many run at a time as there are processors for, and room in the host's `free_bytes`. If that is one, they run in
    turn in this process. The first error ends them all.
    """
    processor_count = len(os.sched_getaffinity(0)) if forking.is_possible() else 1
    fork_count = min(processor_count, free_bytes // _BYTES_PER_FORK)
    if fork_count < 2 or len(works) < 2:
        return [work() for work in works]

    kill_deadline = kill_deadline_from_now()
    waiting = list(enumerate(works))
    running: dict[Child, int] = {}
    results: dict[int, R] = {}
    with ExitStack() as forks:
        while waiting or running:
            while waiting and len(running) < fork_count:
                index, work = waiting.pop(0)
                running[forks.enter_context(Sealed(work)).begin(call_subject)] = index
            for child in children_to_attend_to(list(running)):
                if (outcome := child.take_message(kill_deadline)) is not None:
                    results[running.pop(child)] = return_or_raise(outcome)
                    child.close()
    return [results[index] for index in range(len(works))]
