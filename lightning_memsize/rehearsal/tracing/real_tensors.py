"""Real tensors that a step reaches outside its module."""

import torch

from lightning_memsize._compat.torch_tensors import view_base
from lightning_memsize.isolation.device_memory import location_of
from lightning_memsize.records.target import Target
from lightning_memsize.rehearsal.tracing.deferred import RealData
from lightning_memsize.rehearsal.tracing.hollow import Ledger, Slot


class RealTensors:
    """Keeps a Slot for each real storage that the step uses, as through a global or a class attribute.

    Ops on such a tensor are remembered and never run, like those on a hollow one. A write in place therefore changes
    the value in the slot, and not the tensor.
    """

    def __init__(self, ledger: Ledger, target: Target) -> None:
        self._ledger = ledger
        self._target = target
        self._slots: dict[int, tuple[torch.UntypedStorage, Slot]] = {}
        """Each storage and its slot, by the storage's id. Holding the storage keeps that id from being reused."""

    def slot(self, tensor: torch.Tensor) -> Slot:
        """Return the slot of a real tensor's storage, which is made on first use."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._slots:
            value = None if _is_like_a_weight(tensor) else RealData(storage)
            slot = Slot(self._ledger.events, value)
            slot.on_target = location_of(storage).device_type == self._target.kind
            self._slots[id(storage)] = (storage, slot)
        _, slot = self._slots[id(storage)]
        return slot

    def addresses(self) -> set[int]:
        """Return the addresses of the storages on the target device that the step has reached."""
        return {location_of(storage).address for storage, slot in self._slots.values() if slot.on_target}

    def forget(self) -> None:
        """Let go of every storage, and of what was remembered about it."""
        self._slots.clear()


def _is_like_a_weight(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's contents count as unknown, because it has none or because training changes them."""
    base = view_base(tensor)
    is_trained = tensor.requires_grad or (base is not None and base.requires_grad)
    return tensor.is_meta or (is_trained and tensor.is_floating_point())
