"""The devices that the command plans for, and the GPU that the script is shown meanwhile."""

from functools import partial

import torch

from lightning_memsize.cli.options import CommandError, Options
from lightning_memsize.gpus import find_card
from lightning_memsize.inputs.devices import Device, resolve_target
from lightning_memsize.isolation.forking import apart
from lightning_memsize.records.target import Target

# A modest card, so that a forgotten --gpu errs towards "does not fit". It has bf16 and flash attention, as larger
# cards do, so the tensor figures hold for those too.
ASSUMED_GPU = "L4"
ASSUMED = f"The script asks for a GPU and there is none here, so {ASSUMED_GPU} is assumed. Use --gpu."


class Targets:
    """Build it before the script runs, while `torch.cuda` still describes this machine."""

    def __init__(self, options: Options) -> None:
        names = _distinct(options.gpus)
        self.names = names if options.only is None else [names[options.only]]
        self.real_gpus = torch.cuda.device_count()
        self.named = [resolved(name) for name in self.names]
        self.wants_a_card = bool(self.named[0].card) if self.named else None
        """None leaves it to the script."""
        self.shown = self.named[0] if self.wants_a_card else resolved("cuda:0" if self.real_gpus else ASSUMED_GPU)
        self.shown_count = self.real_gpus if not self.named else (options.devices or 1) * bool(self.wants_a_card)


def resolved(device: Device, resident_bytes: int = 0, local_ranks: int = 1) -> Target:
    """In a fork, if it would start this machine's GPU."""
    work = partial(resolve_target, device, resident_bytes, local_ranks)
    try:
        return work() if device == "cpu" else apart(work)
    except ValueError as error:
        raise CommandError(str(error)) from None


def _distinct(names: list[str]) -> list[str]:
    """The first spelling of each device."""
    spellings: dict[object, str] = {}
    for name in names:
        spellings.setdefault(find_card(name) or "".join(name.lower().split()).removesuffix(":0"), name)
    return list(spellings.values())
