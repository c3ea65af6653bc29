"""Copies between the host and the target device, with the buffers that they take and the way back of their gradients.

All hollow tensors are on the CPU as far as torch knows, so neither its kernels nor autograd see that a copy changes
the device.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_memsize.rehearsal.kernels.layouts import is_dense
from lightning_memsize.rehearsal.tracing.context import TraceContext


def transfer(
    context: TraceContext, source: Tensor, *, to_target: bool, non_blocking: bool = False, **options: Any
) -> Tensor:
    """Return a copy of a tensor on the other side. `options` are other keywords for `Tensor.to`."""
    with context.placing(to_target):
        copy = Tensor.to(source, **{**options, "copy": True})
    if context.compiling:
        return copy
    count_buffers(context, source, copy, to_target=to_target, non_blocking=non_blocking)
    if copy.grad_fn is not None:
        copy.grad_fn.register_hook(partial(_send_gradients_back, context, not to_target))
    return copy


def count_buffers(
    context: TraceContext, source: Tensor, destination: Tensor, *, to_target: bool, non_blocking: bool
) -> None:
    """Allocate and free what a GPU needs for a copy from one side to the other (aten/src/ATen/native/cuda/Copy.cu).

    Unless both tensors are laid out alike, the bytes travel between contiguous tensors of one dtype. The dtype is
    changed on the GPU if the copy is non-blocking, and otherwise on the host.
    """
    if context.target.kind != "cuda" or context.compiling or _are_laid_out_alike(source, destination):
        return
    with context.placing(True), torch.no_grad():
        if to_target:
            sent_dtype = source.dtype if non_blocking else destination.dtype
            if sent_dtype != destination.dtype or not destination.is_contiguous():
                torch.empty(destination.shape, dtype=sent_dtype, device="cpu")
        else:
            sent_dtype = destination.dtype if non_blocking else source.dtype
            Tensor.to(source, sent_dtype).expand(destination.shape).contiguous()


def _are_laid_out_alike(source: Tensor, destination: Tensor) -> bool:
    """Return whether the bytes can be copied as they lie. The parts of a sparse or nested tensor are taken to be."""
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in (source, destination)):
        return True
    if source.dtype != destination.dtype or source.shape != destination.shape:
        return False
    if source.is_contiguous() and destination.is_contiguous():
        return True
    strides = zip(source.shape, source.stride(), destination.stride(), strict=True)
    return all(old == new for length, old, new in strides if length > 1) and is_dense(destination)


def _send_gradients_back(
    context: TraceContext, to_target: bool, gradients: tuple[Tensor | None, ...], _incoming: Any
) -> tuple[Tensor | None, ...]:
    """Put the gradient of a copy on the side of its source. This is a hook of the copy's node in the graph."""
    return tuple(
        None if gradient is None else transfer(context, gradient, to_target=to_target) for gradient in gradients
    )
