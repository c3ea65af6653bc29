"""What a rehearsal must know of DeepSpeed, which is never imported here.

The attributes that DeepSpeed puts on partitioned weights have no public getter, and its optimizers compile and call
kernels of their own.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch

# DeepSpeed's optimizers, by module and class, with the number of moments that each keeps on the device for a weight.
# All of them update the weights in place.
_MOMENTS_ON_DEVICE = {
    "deepspeed.ops.adam": {"FusedAdam": 2, "DeepSpeedCPUAdam": 0},
    "deepspeed.ops.lion": {"FusedLion": 1, "DeepSpeedCPULion": 0},
    "deepspeed.ops.lamb": {"FusedLamb": 2},
    "deepspeed.ops.adagrad": {"DeepSpeedCPUAdagrad": 0},
}


def whole_shape(weight: torch.Tensor) -> torch.Size | None:
    """Return the full shape of a weight that ZeRO stage 3 has partitioned and so left empty, or None for any other."""
    return getattr(weight, "ds_shape", None)


def shard_addresses(module: torch.nn.Module) -> set[int]:
    """Return the addresses of the GPU storages that hold this rank's shards of a module's partitioned weights."""
    addresses = set()
    for weight in module.parameters():
        shard = getattr(weight, "ds_tensor", None)
        if shard is not None and shard.is_cuda:
            addresses.add(shard.untyped_storage().data_ptr())
    return addresses


def has_stage_3_hooks(module: torch.nn.Module) -> bool:
    """Return whether a stage 3 engine has taken the module over, which `zero.Init` alone does not do."""
    return any("ds_id" in vars(submodule) for submodule in module.modules())


class _StateOnlyOptimizer(torch.optim.Optimizer):
    """An optimizer that allocates its moments at the first step, and computes nothing."""

    moments = 0
    """The number of tensors that are kept for each weight. Each subclass sets its own."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight not in self.state:
                    self._allocate_state(weight)
        return loss

    def _allocate_state(self, weight: torch.Tensor) -> None:
        state = self.state[weight]
        for index in range(self.moments):
            state[f"moment{index}"] = torch.zeros_like(weight)


def _init_state_only(
    cls: type, moments: int, original_init: Callable[..., None], self: Any, *args: Any, **kwargs: Any
) -> None:
    """Stand in for the `__init__` of DeepSpeed's optimizer `cls`, and turn the new object into a state-only optimizer.

    The object's new class has the name of `cls`. An instance of a subclass of `cls` is built as usual.
    """
    if type(self) is not cls:
        original_init(self, *args, **kwargs)
        return
    bound = inspect.signature(original_init).bind(self, *args, **kwargs)
    bound.apply_defaults()
    # The weights come first after `self`, under a name that differs between the optimizers.
    _, weights_name, *option_names = bound.arguments
    weights = bound.arguments[weights_name]
    defaults = {name: bound.arguments[name] for name in option_names}

    state_only_class: Any = type(cls.__name__, (_StateOnlyOptimizer,), {"moments": moments})
    self.__class__ = state_only_class
    state_only_class.__init__(self, weights, defaults)


@contextmanager
def optimizers_without_kernels() -> Iterator[None]:
    """Make each new DeepSpeed optimizer one that only allocates its state. Only classes already imported are seen."""
    with ExitStack() as stack:
        for module_name, moments_by_class in _MOMENTS_ON_DEVICE.items():
            module = sys.modules.get(module_name)
            for class_name, moments in moments_by_class.items():
                if cls := getattr(module, class_name, None):
                    replacement = partial(_init_state_only, cls, moments)
                    stack.enter_context(patch(Effect.NO_KERNELS, cls, "__init__", replacement))
        yield
