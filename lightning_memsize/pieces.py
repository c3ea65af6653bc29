"""Running one batch as several pieces: cutting it, what the step must find each time, and joining the outputs."""

import copy
import math
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.torch_tensors import is_batch_norm
from lightning_memsize.batches import batch_size_of, can_be_cut, rows_of, tensors_in
from lightning_memsize.process.objects import LONGEST, PLAIN, attributes_of
from lightning_memsize.records.additivity import Tokens
from lightning_memsize.records.choice import Choice, even_edges

_DEEPEST = 32
_UNNAMED = ("_modules", "_parameters", "_buffers", "_orig_mod")


class Piece(NamedTuple):
    batch: Any
    size: int
    whole: int
    """The size of the batch that it is from."""


def pieces_of(batch: Any, choice: Choice, most: float = math.inf) -> list[Piece]:
    """The largest comes first. A batch that cannot be cut is its own only piece, of size 0."""
    size = batch_size_of(batch)
    if not size or not can_be_cut(batch, size):
        return [Piece(batch, 0, 0)]
    # Fewer samples may be longer ones, so a short batch is cut as often. BatchNorm refuses a single sample.
    count = int(min(max(min(choice.factor, size // 2), math.ceil(size / choice.batch_size)), most))
    edges = even_edges(size, count)
    return [Piece(rows_of(batch, size, slice(start, end)), end - start, size) for start, end in pairwise(edges)]


def count_tokens(batch: Any, tokens: Tokens) -> torch.Tensor:
    tensor = tensors_in(batch)[tokens.position]
    return ((tensor[:, tokens.start :] if tokens.start else tensor) != tokens.ignored).sum()


def joined(outputs: Sequence[Any], sizes: Sequence[int], *, averages: bool = True) -> Any:
    """What a step would have returned for the whole batch, from what it did for pieces of these sizes.

    Of what has no row for each sample, `averages` takes the mean or the last. Otherwise all are kept, as a list.
    """
    first, kind = outputs[0], type(outputs[0])
    if len(outputs) == 1 or any(type(each) is not kind for each in outputs):
        return outputs[-1] if averages or len(outputs) == 1 else list(outputs)
    if isinstance(first, torch.Tensor | np.ndarray):
        if first.ndim and all(each.shape[1:] == first.shape[1:] for each in outputs) and _has_rows(outputs, sizes):
            return torch.cat(list(outputs)) if isinstance(first, torch.Tensor) else np.concatenate(outputs)
    elif isinstance(first, dict) and all(each.keys() == first.keys() for each in outputs):
        whole = copy.copy(first)
        for key in first:
            whole[key] = joined([each[key] for each in outputs], sizes, averages=averages)
        return whole
    elif isinstance(first, list | tuple):
        are_fields = all(map(_is_array_of, chain(*outputs), chain(*([n] * len(first) for n in sizes))))
        if isinstance(first, list) and _has_rows(outputs, sizes) and not are_fields:
            return list(chain(*outputs))
        if all(len(each) == len(first) for each in outputs):
            fields = [joined(field, sizes, averages=averages) for field in zip(*outputs, strict=True)]
            return kind(*fields) if hasattr(first, "_fields") else kind(fields)
    is_number = kind is float or (isinstance(first, torch.Tensor) and not first.dim() and first.is_floating_point())
    if averages and is_number:
        return sum(each * (size / sum(sizes)) for each, size in zip(outputs, sizes, strict=True))
    return outputs[-1] if averages or (kind in PLAIN and len(set(outputs)) == 1) else list(outputs)


def _has_rows(outputs: Sequence[Any], sizes: Sequence[int]) -> bool:
    """Whether each has the same whole number of rows for each sample, as flattened tokens do."""
    rows = len(outputs[0]) // max(sizes[0], 1)
    return rows > 0 and all(len(each) == rows * size for each, size in zip(outputs, sizes, strict=True))


def _is_array_of(value: Any, size: int) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray) and value.shape[:1] == (size,)


def holders_of(size: int | None, *owners: Any) -> list[MutableMapping[str, Any]]:
    """The attributes and hparams of a module or DataModule that hold this batch size."""
    places = [
        place for owner in owners if owner is not None for place in (vars(owner), getattr(owner, "hparams", None))
    ]
    return [place for place in places if isinstance(place, MutableMapping) and holds_size(place, size)]


def holds_size(place: MutableMapping[str, Any], size: int | None) -> bool:
    return "batch_size" in place and type(place["batch_size"]) is int and place["batch_size"] == size


@contextmanager
def sized_for(piece: Piece, trainer: Any) -> Iterator[None]:
    """A step may read `self.batch_size`, so for its duration that is the size of the piece."""
    holders = holders_of(piece.whole, trainer.lightning_module, trainer.datamodule)
    for holder in holders:
        holder["batch_size"] = piece.size
    try:
        yield
    finally:
        for holder in holders:
            holder["batch_size"] = piece.whole


def state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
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
