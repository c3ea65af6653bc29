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
        _release_attributes(node)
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
                _release_checkpoint(saved_tensor)
            with suppress(RuntimeError, AttributeError):
                saved_tensor.register_hooks(_pack_as_none, _refuse_to_unpack)


def _release_checkpoint(saved_tensor: Any) -> None:
    """If a checkpoint has packed this tensor, drop that checkpoint's inputs and whatever it has recomputed.

    They are in its frame, which only the hook's closure leads to. torch 2.6 does not show the hook.
    """
    for cell in saved_tensor.unpack_hook.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            if type(cell.cell_contents).__name__ == "_CheckpointFrame":
                vars(cell.cell_contents).clear()


def _release_attributes(node: Any) -> None:
    """Drop the tensors that a custom Function has kept as attributes of its context, and not by `save_for_backward`."""
    for name, value in list(getattr(node, "__dict__", {}).items()):
        items = value if isinstance(value, tuple | list) else [value]
        if any(isinstance(item, torch.Tensor) for item in items):
            delattr(node, name)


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
