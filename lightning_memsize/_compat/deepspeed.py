"""What a rehearsal must know of DeepSpeed, which is never imported here.

Its marks on partitioned weights have no public getter, and its optimizers compile and call kernels of their own.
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

# The moments that each keeps on the device. All of them update in place.
_OPTIMIZERS = {
    "adam": {"FusedAdam": 2, "DeepSpeedCPUAdam": 0},
    "lion": {"FusedLion": 1, "DeepSpeedCPULion": 0},
    "lamb": {"FusedLamb": 2},
    "adagrad": {"DeepSpeedCPUAdagrad": 0},
}


def whole_shape(weight: torch.Tensor) -> torch.Size | None:
    """Of a weight that stage 3 has partitioned, and so left empty."""
    return getattr(weight, "ds_shape", None)


def shard_addresses(module: torch.nn.Module) -> set[int]:
    shards = (getattr(weight, "ds_tensor", None) for weight in module.parameters())
    return {shard.untyped_storage().data_ptr() for shard in shards if shard is not None and shard.is_cuda}


def has_stage_3_hooks(module: torch.nn.Module) -> bool:
    """Whether an engine has taken the module over, which `zero.Init` alone does not."""
    return any("ds_id" in vars(part) for part in module.modules())


class _InPlace(torch.optim.Optimizer):
    moments = 0

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            if weight.grad is not None and weight not in self.state:
                self.state[weight].update({f"moment{index}": torch.zeros_like(weight) for index in range(self.moments)})
        return loss


def _stand_in(cls: type, moments: int, construct: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    if type(self) is not cls:
        return construct(self, *args, **kwargs)
    arguments = inspect.signature(construct).bind(self, *args, **kwargs)
    arguments.apply_defaults()
    _, (_, weights), *defaults = arguments.arguments.items()
    in_place: Any = type(cls.__name__, (_InPlace,), {"moments": moments})
    self.__class__ = in_place
    return in_place.__init__(self, weights, dict(defaults))


@contextmanager
def optimizers_without_kernels() -> Iterator[None]:
    """Make each new optimizer of DeepSpeed's one that only allocates its state."""
    with ExitStack() as stack:
        for family, classes in _OPTIMIZERS.items():
            for name, moments in classes.items():
                if cls := getattr(sys.modules.get(f"deepspeed.ops.{family}"), name, None):
                    stack.enter_context(patch(Effect.NO_KERNELS, cls, "__init__", partial(_stand_in, cls, moments)))
        yield
