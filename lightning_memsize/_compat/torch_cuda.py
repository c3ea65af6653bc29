"""Private torch names through which `torch.cuda` reaches the driver."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import Patch, answer, ignore

_count_devices = getattr(torch._C, "_cuda_getDeviceCount", answer(0))


def has_driver() -> bool:
    """Whatever `without_driver` says."""
    return _count_devices() > 0


@contextmanager
def without_driver(properties: Any, count: int = 1) -> Iterator[None]:
    """Have `torch.cuda` describe these cards, also through names that were imported from it earlier.

    Libraries keep such answers, so this is only for a process that will never train.
    """
    values = {
        (torch._C, "_cuda_getDeviceCount"): answer(count),
        (torch._C, "_cuda_getDevice"): answer(0),
        (torch._C, "_cuda_setDevice"): ignore,
        (torch._C, "_cuda_synchronize"): ignore,
        (torch.cuda, "_is_compiled"): answer(True),
        (torch.cuda, "_cached_device_count"): count,
        (torch.cuda, "_lazy_init"): ignore,
        (torch.cuda, "_get_device_properties"): answer(properties),
        (torch.cuda, "_exchange_device"): answer(0),
        (torch.cuda, "_maybe_exchange_device"): answer(0),
    }
    with ExitStack() as stack:
        for (owner, name), value in values.items():
            stack.enter_context(Patch(Effect.NO_DRIVER, owner, name, value))
        yield
