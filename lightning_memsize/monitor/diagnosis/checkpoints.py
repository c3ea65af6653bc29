"""The search for a checkpoint or state dict that the user has loaded and still refers to.

Such a dict holds a second copy of the weights for the whole run. It can be referred to from anywhere, so the search
goes through every dict that the garbage collector knows. That takes tenths of a second, and is skipped where a cheaper
test shows that there is nothing to find.
"""

import gc
import sys
from collections import OrderedDict
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
import torch
from lightning.pytorch import Trainer

from lightning_memsize._compat.objects import live_instances
from lightning_memsize._compat.torch_tensors import is_state_dict
from lightning_memsize.monitor.census import Census
from lightning_memsize.units import MIB, format_bytes

NOTABLE_BYTES = 16 * MIB
"""The least leftover memory that is worth a warning."""
NOTABLE_SHARE = 0.1
"""The least leftover memory that is worth a warning, as a share of the memory beside which it is found."""

# The most copies of the weights in a usual checkpoint: the weights, two moments of Adam, and an average.
_COPIES_IN_A_CHECKPOINT = 4
# The keys under which checkpoints usually hold their state dict.
_STATE_DICT_KEYS = ("state_dict", "model", "model_state_dict")
# How much the process must have grown for the search to be repeated for a small model on a CPU.
_NOTABLE_GROWTH_BYTES = 16 * MIB


class _ForgottenCheckpoint(NamedTuple):
    size_bytes: int
    """The memory that all forgotten checkpoints hold together."""
    variable: str | None
    """The attribute or global that holds the largest, if one does."""


class _ProcessGrowth:
    """Tells whether the process has grown notably from the lowest size at which it was seen since `reset`."""

    def __init__(self) -> None:
        self._lowest_rss_bytes = 0

    def reset(self) -> None:
        self._lowest_rss_bytes = _rss_bytes()

    def is_notable(self) -> bool:
        rss_bytes = _rss_bytes()
        self._lowest_rss_bytes = min(self._lowest_rss_bytes, rss_bytes)
        return rss_bytes - self._lowest_rss_bytes >= _NOTABLE_GROWTH_BYTES


def _rss_bytes() -> int:
    """Return the resident memory of the process, or zero in a sandbox that hides it."""
    with suppress(psutil.Error):
        return int(psutil.Process().memory_info().rss)
    return 0


# The growth since the last search that found nothing, in any run of this process.
_growth_since_search = _ProcessGrowth()


def forgotten_checkpoint_warning(trainer: Trainer, device: torch.device) -> str | None:
    """Return the warning that a checkpoint or state dict still holds memory on the device, if one does."""
    if _find_forgotten_checkpoint(trainer, device) is None:
        return None
    # The checkpoint may only have been waiting for the garbage collector.
    gc.collect()
    checkpoint = _find_forgotten_checkpoint(trainer, device)
    if checkpoint is None:
        return None

    if checkpoint.variable is None:
        subject = "A checkpoint or state dict"
        remedy = "`del checkpoint`"
    else:
        subject = f"A checkpoint or state dict (`{checkpoint.variable}`)"
        remedy = f"`del {checkpoint.variable}`"
    if device.type != "cpu":
        remedy += ', or load it with map_location="cpu"'
    return (
        f"{subject} is still referenced, and holds {format_bytes(checkpoint.size_bytes)} on {device} for the whole "
        f"run. After loading it, {remedy}."
    )


def _find_forgotten_checkpoint(trainer: Trainer, device: torch.device) -> _ForgottenCheckpoint | None:
    module = trainer.lightning_module
    # Whatever the run needs is counted first, so that a state dict which shares the weights adds nothing.
    census = Census(device)
    census.add_training_state(trainer)
    for buffer in module.buffers():
        census.add(buffer)
    notable_bytes = max(NOTABLE_BYTES, NOTABLE_SHARE * census.total_bytes)
    # Callbacks keep copies on purpose, such as averaged weights or the best so far.
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for value in list(vars(callback).values()):
            if issubclass(type(value), dict):
                census.add(value)
    if not _is_worth_searching(device, census.total_bytes, notable_bytes):
        return None

    candidates = _checkpoint_like_dicts(module)
    sizes_bytes = [census.add(candidate) for candidate in candidates]
    if sum(sizes_bytes) < notable_bytes:
        _growth_since_search.reset()
        return None
    largest = candidates[sizes_bytes.index(max(sizes_bytes))]
    return _ForgottenCheckpoint(sum(sizes_bytes), _variable_holding(largest, module))


def _is_worth_searching(device: torch.device, counted_bytes: int, notable_bytes: float) -> bool:
    """Return whether the device may hold a checkpoint of `notable_bytes` besides the `counted_bytes` of the run."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device) - counted_bytes >= notable_bytes
    is_small_model = counted_bytes * _COPIES_IN_A_CHECKPOINT < notable_bytes
    if device.type == "cpu" and is_small_model:
        # This model's checkpoint would be too small to count, and that of a larger one would have grown the process.
        return _growth_since_search.is_notable()
    return True


def _checkpoint_like_dicts(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """Return every dict in the process that holds a state dict under a usual key, and after those every state dict."""
    all_dicts = [item for item in live_instances(dict) if type(item) is dict or type(item) is OrderedDict]
    state_dicts = _state_dicts_among(all_dicts, module)
    if not state_dicts:
        return []

    state_dict_ids = set(map(id, state_dicts))
    checkpoints = []
    for candidate in all_dicts:
        for key in _STATE_DICT_KEYS:
            if id(candidate.get(key)) in state_dict_ids:
                checkpoints.append(candidate)
                break
    return checkpoints + state_dicts


def _state_dicts_among(dicts: list[dict[Any, Any]], module: torch.nn.Module) -> list[dict[Any, Any]]:
    """Return the dicts that came from any module's `state_dict()`, or that have a copy of this module's weights."""
    first_weight_name = next((name for name, _ in module.named_parameters()), None)
    attribute_ids = {id(value) for value in vars(module).values()}
    state_dicts: list[dict[Any, Any]] = []
    for candidate in dicts:
        if type(candidate) is OrderedDict and is_state_dict(candidate):
            state_dicts.append(candidate)
        elif first_weight_name is not None and first_weight_name in candidate:
            has_weight = issubclass(type(candidate[first_weight_name]), torch.Tensor)
            # A plain dict that is an attribute of the module is kept on purpose.
            if has_weight and id(candidate) not in attribute_ids:
                state_dicts.append(candidate)
    return state_dicts


def _variable_holding(value: Any, module: torch.nn.Module) -> str | None:
    """Return the name of the module's attribute or of the script's global that is `value`, if there is one."""
    # Locals are not searched: before Python 3.13, reading them makes a snapshot that keeps them alive.
    for prefix, scope in (("self.", module), ("", sys.modules["__main__"])):
        for name, item in list(vars(scope).items()):
            if item is value:
                return prefix + name
    return None
