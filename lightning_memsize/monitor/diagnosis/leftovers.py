"""Memory that is in use when training starts and that the run does not explain."""

import gc
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import psutil
import torch
from lightning.pytorch import Trainer

from lightning_memsize._compat.torch_tensors import is_state_dict
from lightning_memsize.monitor.census import Census, ddp_of, resident
from lightning_memsize.units import MIB, format_bytes

_CHECKPOINT_BYTES = 16 * MIB
# Above cuBLAS's workspaces, which no census sees.
_UNKNOWN_BYTES = 128 * MIB
_SHARE = 0.1
# The weights, two moments of Adam, and an average.
_COPIES_IN_A_CHECKPOINT = 4
_NOTABLE_GROWTH_BYTES = 16 * MIB


class _Mark:
    """The size of the process when its heap was last searched, which takes tenths of a second."""

    def __init__(self) -> None:
        self._level_bytes = 0

    def set(self) -> None:
        self._level_bytes = _resident_bytes()

    def is_passed(self) -> bool:
        """Whether the process has grown notably since, from the lowest size that it was seen at."""
        level_bytes = _resident_bytes()
        self._level_bytes = min(self._level_bytes, level_bytes)
        return level_bytes - self._level_bytes >= _NOTABLE_GROWTH_BYTES


def _resident_bytes() -> int:
    with suppress(psutil.Error):  # A sandbox may hide the process.
        return int(psutil.Process().memory_info().rss)
    return 0


_found_nothing = _Mark()


def leftovers(trainer: Trainer, used_bytes: int) -> Iterator[str]:
    """A warning for each kind. `used_bytes` are outside the module, but the step is known to use them."""
    device = trainer.strategy.root_device
    checkpoint = _referenced_checkpoint(trainer, device)
    if checkpoint is not None:
        yield checkpoint
    if device.type != "cuda":
        return
    for index in range(torch.cuda.device_count()):
        # Reading a counter creates no context on that GPU.
        size_bytes = torch.cuda.memory_allocated(index) if index != device.index else 0
        if size_bytes >= _CHECKPOINT_BYTES:
            other = torch.device("cuda", index)
            # A module may place some of its own layers on another GPU.
            stray_bytes = size_bytes - resident(trainer, other).total_bytes
            if stray_bytes >= max(_CHECKPOINT_BYTES, _SHARE * size_bytes):
                yield (
                    f"This process trains on {device} but also holds {format_bytes(stray_bytes)} on {other}. "
                    'torch.load puts a checkpoint on the GPU that saved it: pass map_location="cpu".'
                )
    # Sharding engines keep flat buffers of their own, which would look unexplained.
    if checkpoint is None and (trainer.model is trainer.lightning_module or ddp_of(trainer) is not None):
        known_bytes = resident(trainer, device).total_bytes
        unknown_bytes = torch.cuda.memory_allocated(device) - known_bytes - used_bytes
        if unknown_bytes >= max(_UNKNOWN_BYTES, _SHARE * known_bytes):
            yield (
                f"{format_bytes(unknown_bytes)} on {device} belongs to neither the model nor its optimizers. If it is "
                "an earlier model, a checkpoint or results that you are done with, `del` them before fit()."
            )


def _referenced_checkpoint(trainer: Trainer, device: torch.device) -> str | None:
    if _largest_checkpoint(trainer, device) is None:
        return None
    gc.collect()  # It may only have been waiting for the collector.
    found = _largest_checkpoint(trainer, device)
    if found is None:
        return None
    size_bytes, name = found
    return (
        f"A checkpoint or state dict{f' (`{name}`)' if name else ''} is still referenced, and holds "
        f"{format_bytes(size_bytes)} on {device} for the whole run. After loading it, `del {name or 'checkpoint'}`"
        + ("." if device.type == "cpu" else ', or load it with map_location="cpu".')
    )


def _largest_checkpoint(trainer: Trainer, device: torch.device) -> tuple[int, str] | None:
    """The size of the copies of weights that dicts hold, and the variable that holds most of it if it has a name."""
    census = Census(device)
    census.add_training_state(trainer)
    for buffer in trainer.lightning_module.buffers():
        census.add(buffer)
    threshold_bytes = max(_CHECKPOINT_BYTES, _SHARE * census.total_bytes)
    # Callbacks keep copies on purpose: averaged weights, the best so far.
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for value in list(vars(callback).values()):
            if issubclass(type(value), dict):
                census.add(value)
    # Searching the heap takes a tenth of a second, and CUDA's counter can tell that there is nothing to find.
    if device.type == "cuda" and torch.cuda.memory_allocated(device) - census.total_bytes < threshold_bytes:
        return None
    # A small model's own would not count, and that of another would have made the process grow.
    is_small = census.total_bytes * _COPIES_IN_A_CHECKPOINT < threshold_bytes
    if device.type == "cpu" and is_small and not _found_nothing.is_passed():
        return None
    candidates = _checkpoint_like(trainer.lightning_module)
    sizes = [census.add(candidate) for candidate in candidates]
    if sum(sizes) < threshold_bytes:
        _found_nothing.set()
        return None
    return sum(sizes), _name_of(candidates[sizes.index(max(sizes))], trainer.lightning_module)


def _checkpoint_like(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """State dicts, after the dicts that hold them."""
    first = next((name for name, _ in module.named_parameters()), "")
    dicts = [item for item in gc.get_objects() if type(item) is dict or type(item) is OrderedDict]
    attributes = {id(value) for value in vars(module).values()}
    states = [
        item
        for item in dicts
        if (type(item) is not dict and is_state_dict(item))
        # A plain dict on the module is its own.
        or (first in item and issubclass(type(item[first]), torch.Tensor) and id(item) not in attributes)
    ]
    ids = set(map(id, states))
    keys = ("state_dict", "model", "model_state_dict")
    return [item for item in dicts if any(id(item.get(key)) in ids for key in keys)] + states if states else []


def _name_of(value: Any, module: torch.nn.Module) -> str:
    # Locals are left alone: before Python 3.13, reading them makes a snapshot that keeps them alive.
    for prefix, scope in (("self.", module), ("", sys.modules["__main__"])):
        for name, item in list(vars(scope).items()):
            if item is value:
                return prefix + name
    return ""
