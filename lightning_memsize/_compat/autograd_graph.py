"""Private attributes of autograd's nodes, for letting go of a graph whose backward pass has failed."""

from contextlib import suppress
from typing import Any, NoReturn

import torch


def release_graph(loss: torch.Tensor) -> set[torch.Tensor]:
    """Free the tensors that the loss's graph has saved, whoever holds the loss. Returns the leaves of the graph.

    torch has no call for that. But a saved tensor is dropped once a hook has packed it, here into nothing.
    """
    leaves, seen = set(), set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if type(node).__name__ == "AccumulateGrad":
            leaves.add(node.variable)
        for name in dir(node):
            if name.startswith("_raw_saved_"):
                _release(node, name)
    return leaves


def _release(node: Any, name: str) -> None:
    # torch raises for a tensor that backward has freed already, and for one that checkpointing has packed.
    with suppress(RuntimeError):
        saved = getattr(node, name)
        for each in saved if isinstance(saved, tuple | list) else (saved,):
            with suppress(RuntimeError, AttributeError):
                each.register_hooks(lambda tensor: None, _refuse)


def _refuse(packed: None) -> NoReturn:
    raise RuntimeError("This graph was freed after its step ran out of memory.")


def has_been_edited(loss: torch.Tensor) -> bool:
    """Return whether a fresh loss has been changed in place or given a hook."""
    return bool(loss._version or loss._backward_hooks)


def has_gradient_hooks(weight: torch.Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)
