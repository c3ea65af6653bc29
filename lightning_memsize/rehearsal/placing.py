"""Bringing the hollow weights to the device, however they were built."""

import weakref
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from lightning_memsize._compat.torch_tensors import as_class_of, inner_tensors, wrapped_by
from lightning_memsize.records.trace import Alloc, Block
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.device_mode import DeviceMode
from lightning_memsize.rehearsal.tracing.hollow import blocks_of, slot_of
from lightning_memsize.rehearsal.tracing.labels import companions_of


def materialise(root: nn.Module, dtypes: Mapping[nn.Parameter, torch.dtype | None] | None = None) -> None:
    """Bring over what was built on the meta device, and give parameters these dtypes. Ties and classes are kept."""
    new: dict[torch.Tensor, torch.Tensor] = {}
    for weight in root.parameters():
        dtype = ((dtypes or {}).get(weight) if weight.is_floating_point() else None) or weight.dtype
        if not nn.parameter.is_lazy(weight) and (weight.is_meta or dtype != weight.dtype):
            data = torch.empty_like(weight, dtype=dtype, device="cpu")
            if not (weight.is_meta or wrapped_by(data)):
                weight.data = data  # A script's own optimizer holds this very object.
                continue
            new[weight] = nn.Parameter(data, weight.requires_grad) if wrapped_by(data) else as_class_of(weight, data)
            vars(new[weight]).update({} if wrapped_by(data) else vars(weight))
    for module in root.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in new:
                setattr(module, name, new[weight])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.is_meta:
                setattr(module, name, torch.empty_like(buffer, device="cpu"))


def move(module: nn.Module, resident: Iterable[weakref.ref], context: TraceContext, device_mode: DeviceMode) -> None:
    """`resident` are the storages whose originals are on the device already."""
    ledger = context.ledger
    for reference in resident:
        if (storage := reference()) is not None:
            with context.paused():
                ledger.place(torch.empty(0, dtype=torch.uint8).set_(storage))
    for weight in _of_other_classes(module):
        # Quantized for the lack of a GPU on the host, where the real run's loader puts it straight on the device.
        if not weight.is_floating_point():
            for tensor in (weight, *companions_of(weight)):
                ledger.place(tensor)
    device_mode.counts_what_moves = True
    module.to(context.device)
    device_mode.counts_what_moves = False
    for weight in _of_other_classes(module):
        ledger.place(weight)  # Its class may have answered the move with the tensors that it had.
        if weight.numel() and not blocks_of(weight):
            ledger.events.append(Alloc(Block(weight.numel() * weight.element_size(), "parameters")))
    forget_weights(module, context)


def forget_weights(module: nn.Module, context: TraceContext) -> None:
    """Those that were made or moved while their ops were remembered look like constants so far."""
    with context.paused():
        for part in (part for weight in module.parameters() for part in _parts(weight)):
            if part.is_floating_point() and (slot := slot_of(part)):
                slot.value = None


def _parts(weight: torch.Tensor) -> list[torch.Tensor]:
    return [] if nn.parameter.is_lazy(weight) else inner_tensors(weight)


def _of_other_classes(module: nn.Module) -> list[nn.Parameter]:
    return [each for each in module.parameters() if not type(each).__module__.startswith("torch.")]
