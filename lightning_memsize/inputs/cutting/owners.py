"""What a module holds that a micro-batch must find in order: its `batch_size`, and the tensors that steps update."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.objects import LONGEST, PLAIN, attributes_of
from lightning_memsize._compat.torch_tensors import is_batch_norm

_DEEPEST = 32
_UNNAMED = ("_modules", "_parameters", "_buffers", "_orig_mod")


def holders_of(size: int | None, *owners: Any) -> list[MutableMapping[str, Any]]:
    """The attributes and hparams of a module or DataModule that hold this batch size."""
    places = [
        place for owner in owners if owner is not None for place in (vars(owner), getattr(owner, "hparams", None))
    ]
    return [place for place in places if isinstance(place, MutableMapping) and holds_size(place, size)]


def holds_size(place: MutableMapping[str, Any], size: int | None) -> bool:
    return "batch_size" in place and type(place["batch_size"]) is int and place["batch_size"] == size


@contextmanager
def sized_for(size: int, whole: int, trainer: Any) -> Iterator[None]:
    """A step may read `self.batch_size`, so for its duration that is the size of the micro-batch."""
    holders = holders_of(whole, trainer.lightning_module, trainer.datamodule)
    for holder in holders:
        holder["batch_size"] = size
    try:
        yield
    finally:
        for holder in holders:
            holder["batch_size"] = whole


def tensors_by_name(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Every tensor that a module holds, by name, apart from those of metrics and batch norms."""
    found: dict[str, torch.Tensor] = {}
    seen: set[int] = set()

    def walk(value: Any, path: tuple[str, ...]) -> None:
        kind = type(value)
        if kind in PLAIN or id(value) in seen or len(path) > _DEEPEST:
            return
        seen.add(id(value))
        if issubclass(kind, torch.Tensor):
            if value.layout is torch.strided and not torch.nn.parameter.is_lazy(value):
                found[".".join(key for key in path if key not in _UNNAMED)] = value
            return
        if issubclass(kind, Dataset | DataLoader | torch.optim.Optimizer | type) or is_batch_norm(value):
            return
        if is_a(value, "Trainer", "Metric", "module", "function"):
            return
        parts = value if issubclass(kind, dict | list | tuple) else attributes_of(value)
        pairs = list(parts.items() if isinstance(parts, Mapping) else enumerate(parts[:1]))
        if len(parts) <= LONGEST or isinstance(pairs[0][1], torch.Tensor | torch.nn.Module):
            for key, part in pairs if isinstance(parts, Mapping) else enumerate(parts):
                walk(part, (*path, str(key)))

    walk(module, ())
    return found
