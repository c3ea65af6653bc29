"""Private attributes of autograd's nodes and tensors, for going on after a backward pass has failed."""

from contextlib import suppress
from typing import Any, NoReturn

import torch

# A node has an attribute with this prefix for each tensor, or list of tensors, that it has saved for backward.
_SAVED_PREFIX = "_raw_saved_"


def release_graph(loss: torch.Tensor) -> set[torch.Tensor]:
    """Free the tensors that the loss's graph has saved, whoever holds the loss, and return the leaves of the graph.

    torch has no call for that. But it drops a saved tensor once a hook has packed it, and our hook packs it as None.
    """
    leaves = set()
    seen_nodes = set()
    pending_nodes: list[Any] = [loss.grad_fn]
    while pending_nodes:
        node = pending_nodes.pop()
        if node is None or node in seen_nodes:
            continue
        seen_nodes.add(node)
        pending_nodes += [input_node for input_node, _ in node.next_functions]
        if type(node).__name__ == "AccumulateGrad":
            leaves.add(node.variable)
        for name in dir(node):
            if name.startswith(_SAVED_PREFIX):
                _release_saved(node, name)
    return leaves


def _release_saved(node: Any, name: str) -> None:
    """Drop the tensor, or the list of tensors, that an autograd node has saved under this attribute."""
    # torch raises for a tensor that backward has freed already, and for one that checkpointing has packed.
    with suppress(RuntimeError):
        saved_tensors = getattr(node, name)
        if not isinstance(saved_tensors, tuple | list):
            saved_tensors = (saved_tensors,)
        for saved_tensor in saved_tensors:
            with suppress(RuntimeError, AttributeError):
                saved_tensor.register_hooks(_pack_as_none, _refuse_to_unpack)


def _pack_as_none(tensor: torch.Tensor) -> None:
    return None


def _refuse_to_unpack(packed: None) -> NoReturn:
    raise RuntimeError("This graph was freed after its step ran out of memory.")


def has_been_edited(loss: torch.Tensor) -> bool:
    """Return whether a fresh loss has been changed in place or given a hook. Neither has a public getter."""
    return bool(loss._version or loss._backward_hooks)


def has_gradient_hooks(weight: torch.Tensor) -> bool:
    """Return whether a weight has a hook from `register_hook` or from `register_post_accumulate_grad_hook`."""
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)
