"""Whether a script that validates or tests goes on to `fit()`, as one does that first measures a baseline."""

import os
import time
from collections import defaultdict
from contextlib import closing
from typing import Any, Literal, NoReturn

from lightning_memsize.isolation import seal
from lightning_memsize.isolation.channel import answer_and_exit
from lightning_memsize.isolation.child import ChildFailed
from lightning_memsize.isolation.forking import Forked, fork
from lightning_memsize.isolation.sealed import settle_inner_fork

Sequel = Literal["fit", "end", "unknown"]
"""What a script comes to after its evaluations: a call of `fit()`, its end, or an error or a long wait."""

_LONGEST_SECONDS = 30.0


class LookAhead:
    """Finds out by letting the script go on in a fork, with no output, no network and no lasting write."""

    def __init__(self) -> None:
        self.is_in_the_fork = False

    def sequel(self) -> Sequel | None:
        """Return what the script comes to. In the fork this returns None, and the caller must let the script go on."""
        if not hasattr(os, "fork"):
            return "unknown"
        try:
            child = fork()
        except Forked as forked:
            self.is_in_the_fork = True
            settle_inner_fork(forked)
            seal.end_access()
            return None
        deadline = time.monotonic() + _LONGEST_SECONDS
        child.is_abandoned = lambda: time.monotonic() > deadline
        with closing(child):
            try:
                return child.receive()
            except ChildFailed:
                return "unknown"

    def report(self, sequel: Sequel) -> NoReturn:
        """End the fork with what the script has come to."""
        answer_and_exit(lambda: sequel)


def made_up_metrics() -> list[dict[str, Any]]:
    """Return results of `validate()` or `test()` that have every metric, so that printing one does not end the fork."""
    return [defaultdict(float)]
