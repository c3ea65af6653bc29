"""This module has the context in which the user's datasets, samplers and loader hooks run in a sealed process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed as dist

from lightning_memsize._compat.collectives import silent_collectives
from lightning_memsize._compat.patching import ignore
from lightning_memsize.isolation import seal
from lightning_memsize.isolation.device_memory import data_on_the_host
from lightning_memsize.isolation.state import Escape


class Unreadable(Exception):
    """Data code was about to do what it cannot do in a sealed process. Its batches are seen once the run starts."""


@contextmanager
def reading_data() -> Iterator[None]:
    """Run data code so that it waits for no other rank and touches no GPU.

    Raises `Unreadable` if the code tries to reach outside the sealed process, or to end it.
    """
    assert seal.current() is not None, "data code must not run in the user's process"
    with ExitStack() as stack:
        stack.enter_context(data_on_the_host())
        if dist.is_available() and dist.is_initialized():
            stack.enter_context(silent_collectives(ignore))
        try:
            yield
        except (Escape, SystemExit, KeyboardInterrupt) as error:
            first_clause, _, _ = str(error).partition(",")
            raise Unreadable(first_clause or type(error).__name__) from error
