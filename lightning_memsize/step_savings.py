"""Putting `Savings` into effect for one call of a step. The live run and its rehearsals both do it in this way."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from lightning_memsize.checkpointing import checkpointing, has_block
from lightning_memsize.chunked_loss import chunking_loss
from lightning_memsize.records.savings import Savings


def call_with_savings(root: nn.Module, savings: Savings, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a step with its blocks checkpointed and its loss chunked. Before and after, the module is as it was."""
    with ExitStack() as stack:
        if savings.chunked_head is not None and has_block(root, savings.chunked_head):
            stack.enter_context(chunking_loss(root.get_submodule(savings.chunked_head)))
        stack.enter_context(checkpointing(root, savings.blocks))
        return step(*args, **kwargs)
