"""Loading what was saved from a GPU while a script sets itself up, and never saving what is hollow."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.imports import adapted
from lightning_memsize._compat.patching import ignore, patch, patches
from lightning_memsize._compat.torch_dispatch import tree_leaves, tree_map_only
from lightning_memsize.inputs.batches import tensors_in
from lightning_memsize.isolation.state import flags
from lightning_memsize.rehearsal.tracing.hollow import is_hollow


@contextmanager
def guarded_loading_and_saving() -> Iterator[None]:
    """Inside this, `torch.load` can load onto the fake GPU, and nothing hollow is saved by torch or safetensors.

    Accelerate saves nothing at all.
    """
    adapters: dict[str, list[Callable[[Any], AbstractContextManager[object]]]] = {
        "safetensors.torch": [_guard_safetensors],
        "accelerate.accelerator": [_guard_accelerate],
    }
    with (
        patch(Effect.SCRIPT_GPU, torch, "load", _load),
        patch(Effect.SCRIPT_FILES, torch, "save", _save_unless_hollow),
        adapted(adapters),
    ):
        yield


def _guard_safetensors(module: Any) -> AbstractContextManager[None]:
    names = ("save_file", "save_model")
    return patches(Effect.SCRIPT_FILES, {(module, name): _save_unless_hollow for name in names})


def _guard_accelerate(module: Any) -> AbstractContextManager[None]:
    names = ("save", "save_state", "save_model")
    return patches(Effect.SCRIPT_FILES, {(module.Accelerator, name): ignore for name in names})


def _load(original: Callable[..., Any], file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `torch.load`: read every storage on the host, and then move the tensors that belong on the GPU.

    torch would put the storages on the GPU from C++, where the fake GPU does not exist.
    """
    if callable(map_location) or str(map_location) in ("cpu", "meta"):
        return original(file, map_location, *args, **kwargs)
    addresses_for_the_gpu: set[int] = set()

    def keep_on_host(storage: torch.UntypedStorage, saved_device: str) -> torch.UntypedStorage:
        if _destination(saved_device, map_location) != "cpu":
            addresses_for_the_gpu.add(storage.data_ptr())
        return storage

    def move_if_due(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.untyped_storage().data_ptr() in addresses_for_the_gpu:
            return tensor.cuda()
        return tensor

    loaded = original(file, keep_on_host, *args, **kwargs)
    if not addresses_for_the_gpu:
        return loaded
    if isinstance(loaded, torch.nn.Module):
        return loaded.cuda()
    return tree_map_only(torch.Tensor, move_if_due, loaded)


def _destination(saved_device: str, map_location: Any) -> str:
    """Return the name of the device on which `torch.load` would put a storage that was saved from this one."""
    if isinstance(map_location, dict):
        return str(map_location.get(saved_device, saved_device))
    return str(map_location or saved_device)


def _save_unless_hollow(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if flags.rehearsing or any(map(is_hollow, _tensors_to_be_saved((args, kwargs)))):
        return None
    return original(*args, **kwargs)


def _tensors_to_be_saved(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in a value, the weights of its modules, and a tensor over each of its storages."""
    yield from tensors_in(value)
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.nn.Module):
            yield from leaf.parameters()
        elif isinstance(leaf, torch.TypedStorage):
            # To pickle a tensor, torch saves its storage.
            yield torch.empty(0, dtype=torch.uint8, device="cpu").set_(leaf.untyped())
