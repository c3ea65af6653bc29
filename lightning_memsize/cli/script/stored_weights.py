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


def _load(original: Callable[..., Any], file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """torch would put the storages on the GPU from C++. Here they are read on the host, and the tensors then moved."""
    if callable(map_location) or str(map_location) in ("cpu", "meta"):
        return original(file, map_location, *args, **kwargs)
    on_the_gpu = set()

    def place(storage: torch.UntypedStorage, saved: str) -> torch.UntypedStorage:
        if str(map_location.get(saved, saved) if isinstance(map_location, dict) else map_location or saved) != "cpu":
            on_the_gpu.add(storage.data_ptr())
        return storage

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cuda() if tensor.untyped_storage().data_ptr() in on_the_gpu else tensor

    loaded = original(file, place, *args, **kwargs)
    if isinstance(loaded, torch.nn.Module):
        return loaded.cuda() if on_the_gpu else loaded
    return tree_map_only(torch.Tensor, moved, loaded) if on_the_gpu else loaded


def _tensors_of(value: Any) -> Iterator[torch.Tensor]:
    yield from tensors_in(value)
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.nn.Module):
            yield from leaf.parameters()
        elif isinstance(leaf, torch.TypedStorage):  # Which is how pickle saves a tensor.
            yield torch.empty(0, dtype=torch.uint8, device="cpu").set_(leaf.untyped())


def _unless_hollow(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_hollow_state = flags.rehearsing or any(map(is_hollow, _tensors_of((args, kwargs))))
    return None if is_hollow_state else original(*args, **kwargs)


def _savers(owner: Any, names: tuple[str, ...], replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    return patches(Effect.SCRIPT_FILES, {(owner, name): replacement for name in names})


@contextmanager
def stored_weights() -> Iterator[None]:
    savers: dict[str, list[Callable[[Any], AbstractContextManager[object]]]] = {
        "safetensors.torch": [lambda module: _savers(module, ("save_file", "save_model"), _unless_hollow)],
        "accelerate.accelerator": [
            lambda module: _savers(module.Accelerator, ("save", "save_state", "save_model"), ignore)
        ],
    }
    with (
        patch(Effect.SCRIPT_GPU, torch, "load", _load),
        patch(Effect.SCRIPT_FILES, torch, "save", _unless_hollow),
        adapted(savers),
    ):
        yield
