"""Tensors that cross the edge of a rehearsal: real ones that the step reaches, and hollow ones that it leaves."""

import gc

import torch

from lightning_memsize._compat.torch_tensors import (
    has_storage,
    intercepts_dispatch,
    is_view,
    no_torch_function,
    view_base,
)
from lightning_memsize.records.target import Target
from lightning_memsize.tracing.hollow import Ledger, Slot, slot_of
from lightning_memsize.tracing.values import Evaluator, Ref, Source
from lightning_memsize.units import GIB, MIB

# A table that the step caches in a global is needed by the real run, whatever its size. A tensor that depends on
# the weights (a loss in a global list) has no true value, so it only gets memory if that is cheap.
_LARGEST_KNOWN_BYTES = 4 * GIB
_LARGEST_UNKNOWN_BYTES = MIB


class RealTensors:
    """Real tensors from globals and class attributes. Ops on them are remembered, never run."""

    def __init__(self, ledger: Ledger, target: Target) -> None:
        self._ledger, self._target = ledger, target
        self._slots: dict[int, tuple[torch.UntypedStorage, Slot]] = {}
        self._leaves: dict[int, tuple[torch.Tensor, torch.Tensor, bool, torch.Tensor | None]] = {}

    def slot(self, tensor: torch.Tensor) -> Slot:
        if id(tensor) not in self._leaves and _is_leaf(tensor):
            self._leaves[id(tensor)] = (tensor, tensor.data, tensor.requires_grad, tensor.grad)
        base = view_base(tensor)
        if base is not None:
            self.slot(base)
        storage = tensor.untyped_storage()
        if id(storage) not in self._slots:
            weight_like = tensor.is_meta or (tensor.requires_grad and tensor.is_floating_point())
            slot = Slot(self._ledger.events, None if weight_like else Source(storage))
            slot.on_target = tensor.device.type == self._target.kind
            self._slots[id(storage)] = (storage, slot)
        return self._slots[id(storage)][1]

    def addresses(self) -> set[int]:
        """Of the storages that the step has reached."""
        return {storage.data_ptr() for storage, slot in self._slots.values() if slot.on_target}

    def restore(self) -> None:
        """Undo what autograd, `Module.to` and assignments did to them, above the level at which ops are stopped."""
        for tensor, data, requires_grad, grad in self._leaves.values():
            if not is_view(tensor) and not tensor.is_leaf:
                tensor.detach_()
            if _is_leaf(tensor):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = data
                    tensor.requires_grad_(requires_grad)
                    tensor.grad = grad
        self.forget()

    def forget(self) -> None:
        self._leaves.clear()
        self._slots.clear()


def _is_leaf(tensor: torch.Tensor) -> bool:
    """torch refuses to say so of a view that was made without gradients, once its base has been written to."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


def fill_survivors(ledger: Ledger, device: torch.device) -> None:
    """Turn hollow tensors that outlive the rehearsal, in an `lru_cache` say, into the real ones that they stand for."""
    gc.collect()  # Effect.SURVIVORS
    evaluator = Evaluator(generous=False, largest_bytes=_LARGEST_KNOWN_BYTES)
    storages: dict[int, tuple[Slot, torch.UntypedStorage]] = {}
    with no_torch_function(), torch.no_grad():
        for tensor in gc.get_objects():
            kind = type(tensor)
            if not issubclass(kind, torch.Tensor) or intercepts_dispatch(kind) or not has_storage(tensor):
                continue
            slot = slot_of(tensor)
            if slot is None or slot.events is not ledger.events:
                continue
            if not is_view(tensor) and tensor.grad_fn is not None:
                tensor.detach_()
            ref = Ref(tensor, slot.value)
            if id(slot) not in storages:
                if slot.value is None and ref.storage_bytes > _LARGEST_UNKNOWN_BYTES:
                    continue
                storage = evaluator.contents(ref).storage
                if storage is None:
                    continue
                # MPS has no 64-bit floats, so the real run cannot have had this one there.
                stays = slot.on_host or not slot.on_target or (device.type == "mps" and ref.dtype is torch.float64)
                storages[id(slot)] = (slot, _copy_to(storage, "cpu" if stays else device))
            storage = storages[id(slot)][1]
            with torch.inference_mode(tensor.is_inference()):
                real = torch.empty(0, dtype=ref.dtype, device=storage.device)
                tensor.data = real.set_(storage, ref.offset, ref.shape, ref.stride)


def _copy_to(storage: torch.UntypedStorage, device: torch.device | str) -> torch.UntypedStorage:
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return data.to(device, copy=True).untyped_storage()
