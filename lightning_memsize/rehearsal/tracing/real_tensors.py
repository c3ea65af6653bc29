"""Real tensors that a step reaches outside its module."""

import torch

from lightning_memsize._compat.torch_tensors import view_base
from lightning_memsize.isolation.device_memory import place_of
from lightning_memsize.records.target import Target
from lightning_memsize.rehearsal.tracing.hollow import Ledger, Slot
from lightning_memsize.rehearsal.tracing.values import Source


class RealTensors:
    """Real tensors from globals and class attributes. Ops on them are remembered, never run."""

    def __init__(self, ledger: Ledger, target: Target) -> None:
        self._ledger = ledger
        self._target = target
        self._slots: dict[int, tuple[torch.UntypedStorage, Slot]] = {}

    def slot(self, tensor: torch.Tensor) -> Slot:
        storage = tensor.untyped_storage()
        if id(storage) not in self._slots:
            base = view_base(tensor)
            is_trained = tensor.requires_grad or (base is not None and base.requires_grad)
            weight_like = tensor.is_meta or (is_trained and tensor.is_floating_point())
            slot = Slot(self._ledger.events, None if weight_like else Source(storage))
            slot.on_target = place_of(storage).device_type == self._target.kind
            self._slots[id(storage)] = (storage, slot)
        return self._slots[id(storage)][1]

    def addresses(self) -> set[int]:
        """Return where the storages that the step has reached are on the device."""
        return {place_of(storage).address for storage, slot in self._slots.values() if slot.on_target}

    def forget(self) -> None:
        self._slots.clear()
