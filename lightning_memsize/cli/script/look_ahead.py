"""Finding out whether a script that validates or tests goes on to `fit()`, as one does that measures a baseline."""

import os
import time
from collections import defaultdict
from contextlib import closing
from typing import Any, Literal, NoReturn

from lightning_memsize.isolation import seal
from lightning_memsize.isolation.channel import answer_and_exit
from lightning_memsize.isolation.child import ChildFailed
from lightning_memsize.isolation.forking import Forked, fork
from lightning_memsize.isolation.sealed import detach_inner_fork
from lightning_memsize.records.trace import Stage

NextEvent = Literal["fit", "end", "unknown"]
"""What a script comes to after its evaluations: a call of `fit()`, its end, or else an error or a long wait."""

_LONGEST_SECONDS = 30.0


class LookAhead:
    """Lets the script go on in a fork, with no output, no network and no lasting write, to see what it comes to.

    The parent waits in `next_event`. In the fork every Trainer call goes to `skip`, until `report` ends the fork.
    """

    def __init__(self) -> None:
        self.is_in_the_fork = False

    def next_event(self) -> NextEvent | None:
        """Return what the script comes to. In the fork this returns None, and the caller must let the script go on."""
        if not hasattr(os, "fork"):
            return "unknown"
        try:
            child = fork()
        except Forked as forked:
            self.is_in_the_fork = True
            detach_inner_fork(forked)
            seal.end_access()
            return None
        deadline = time.monotonic() + _LONGEST_SECONDS
        child.is_abandoned = lambda: time.monotonic() > deadline
        with closing(child):
            try:
                return child.receive()
            except ChildFailed:
                return "unknown"

    def skip(self, stage: Stage) -> list[dict[str, Any]]:
        """In the fork, return made-up results for a Trainer call. A call of `fit()` ends the fork instead."""
        if stage == "fit":
            self.report("fit")
        if stage == "predict":
            return []
        # These results have every metric, so that a script which prints one gets past that line.
        return [defaultdict(float)]

    def report(self, event: NextEvent) -> NoReturn:
        """In the fork, tell the parent what the script has come to, and exit."""
        answer_and_exit(lambda: event)
