"""Finding the state of a module that cutting a batch affects: its `batch_size`, and the tensors that steps update."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.objects import LONGEST, PLAIN, attributes_of
from lightning_memsize._compat.torch_tensors import is_batch_norm

_MAX_DEPTH = 32
# The path to a tensor leads through these attributes of torch's, but the name that the user knows has none of them.
_LEFT_OUT_OF_NAMES = ("_modules", "_parameters", "_buffers", "_orig_mod")


def batch_size_holders(size: int | None, *owners: Any) -> list[MutableMapping[str, Any]]:
    """Return the attribute dicts and hparams in which `batch_size` has this value.

    Each owner is a module, a DataModule or None.
    """
    holders = []
    for owner in owners:
        if owner is None:
            continue
        for place in (vars(owner), getattr(owner, "hparams", None)):
            if isinstance(place, MutableMapping) and holds_size(place, size):
                holders.append(place)
    return holders


def holds_size(place: MutableMapping[str, Any], size: int | None) -> bool:
    """Return whether the mapping's `batch_size` is an int of this value."""
    return "batch_size" in place and type(place["batch_size"]) is int and place["batch_size"] == size


@contextmanager
def with_batch_size(size: int, whole: int, trainer: Any) -> Iterator[None]:
    """Set each `batch_size` that equals `whole` to a micro-batch's `size` for a while, since a step may read it."""
    holders = batch_size_holders(whole, trainer.lightning_module, trainer.datamodule)
    for holder in holders:
        holder["batch_size"] = size
    try:
        yield
    finally:
        for holder in holders:
            holder["batch_size"] = whole


def tensors_by_name(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return every dense tensor that a module holds, by its dotted name, except those of metrics and batch norms."""
    tensors: dict[str, torch.Tensor] = {}
    seen_ids: set[int] = set()

    def walk(value: Any, path: tuple[str, ...]) -> None:
        kind = type(value)
        if kind in PLAIN or id(value) in seen_ids or len(path) > _MAX_DEPTH:
            return
        seen_ids.add(id(value))
        if issubclass(kind, torch.Tensor):
            if value.layout is torch.strided and not torch.nn.parameter.is_lazy(value):
                name = ".".join(key for key in path if key not in _LEFT_OUT_OF_NAMES)
                tensors[name] = value
        elif not _is_skipped(value):
            for key, part in _keyed_parts(value):
                walk(part, (*path, str(key)))

    walk(module, ())
    return tensors


def _is_skipped(value: Any) -> bool:
    """Return whether `tensors_by_name` leaves out this object and all that it holds."""
    if issubclass(type(value), Dataset | DataLoader | torch.optim.Optimizer | type):
        return True
    return is_batch_norm(value) or is_a(value, "Trainer", "Metric", "module", "function")


def _keyed_parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return a container's items or an object's attributes, each with its key.

    A long container holds data and not state, and gives nothing, unless its first item is a tensor or a module.
    """
    is_container = issubclass(type(value), dict | list | tuple)
    parts: Any = value if is_container else attributes_of(value)
    is_mapping = isinstance(parts, Mapping)
    if len(parts) > LONGEST:
        first = next(iter(parts.values())) if is_mapping else parts[0]
        if not isinstance(first, torch.Tensor | torch.nn.Module):
            return ()
    return list(parts.items()) if is_mapping else enumerate(parts)
