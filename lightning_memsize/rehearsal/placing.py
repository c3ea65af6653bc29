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
from lightning_memsize.rehearsal.tracing.labels import attached_tensors


def materialise(root: nn.Module, dtypes: Mapping[nn.Parameter, torch.dtype | None] | None = None) -> None:
    """Bring what was built on the meta device to the host, and give floating-point weights these dtypes.

    A weight keeps its class, and one that several modules share stays shared.
    """
    replacements: dict[torch.Tensor, torch.Tensor] = {}
    for weight in root.parameters():
        if nn.parameter.is_lazy(weight):
            continue
        dtype = weight.dtype
        if dtypes and weight.is_floating_point():
            dtype = dtypes.get(weight) or dtype
        if not weight.is_meta and dtype == weight.dtype:
            continue
        data = torch.empty_like(weight, dtype=dtype, device="cpu")
        if wrapped_by(data):
            replacements[weight] = nn.Parameter(data, weight.requires_grad)
        elif weight.is_meta:
            replacements[weight] = as_class_of(weight, data)
            vars(replacements[weight]).update(vars(weight))
        else:
            weight.data = data  # A script's own optimizer holds this very object.

    for module in root.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in replacements:
                setattr(module, name, replacements[weight])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.is_meta:
                setattr(module, name, torch.empty_like(buffer, device="cpu"))


def move_to_device(
    module: nn.Module, resident_storages: Iterable[weakref.ref], context: TraceContext, device_mode: DeviceMode
) -> None:
    """Move a hollow module to the target device, and count its weights and buffers there.

    `resident_storages` are the hollow storages whose real ones are on the device already, and so need no copy.
    """
    ledger = context.ledger
    for reference in resident_storages:
        if (storage := reference()) is not None:
            with context.paused():
                ledger.place(torch.empty(0, dtype=torch.uint8).set_(storage))

    # Such a weight was quantized on the host for lack of a GPU. The real run's loader puts it straight on the device.
    for weight in _weights_of_other_libraries(module):
        if not weight.is_floating_point():
            for tensor in (weight, *attached_tensors(weight)):
                ledger.place(tensor)

    device_mode.counts_moved_tensors = True
    module.to(context.device)
    device_mode.counts_moved_tensors = False

    for weight in _weights_of_other_libraries(module):
        # The weight's class may have answered the move with the tensors that it had.
        ledger.place(weight)
        if weight.numel() > 0 and not blocks_of(weight):
            size_bytes = weight.numel() * weight.element_size()
            ledger.events.append(Alloc(Block(size_bytes, "parameters")))
    forget_weights(module, context)


def forget_weights(module: nn.Module, context: TraceContext) -> None:
    """Mark the values of a module's floating-point weights as unknown, since training changes them.

    A weight that was made or moved inside a rehearsal remembers the ops that made it, and would pass for a constant.
    """
    with context.paused():
        for weight in module.parameters():
            if nn.parameter.is_lazy(weight):
                continue
            for part in inner_tensors(weight):
                if part.is_floating_point() and (slot := slot_of(part)):
                    slot.value = None


def _weights_of_other_libraries(module: nn.Module) -> list[nn.Parameter]:
    """Return the weights whose class is not torch's own, such as the quantized ones of bitsandbytes."""
    return [weight for weight in module.parameters() if not type(weight).__module__.startswith("torch.")]
