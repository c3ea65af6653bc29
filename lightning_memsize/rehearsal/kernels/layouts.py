"""Questions about strides that kernels ask before they decide whether to copy a tensor."""

import torch

from lightning_memsize.rehearsal.kernels.registry import Temporary

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
"""The channels-last memory format for each number of dimensions that has one."""


def contiguous(tensor: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Temporary:
    """Return the copy that `tensor.contiguous()` makes, which is empty if none is needed.

    An expanded gradient becomes full size here.
    """
    if tensor.is_contiguous(memory_format=memory_format):
        return Temporary(0)
    return Temporary(tensor.nbytes)


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is contiguous in some order of its dimensions."""
    outermost_first = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(outermost_first).is_contiguous()


def suggested_format(tensor: torch.Tensor) -> torch.memory_format:
    """Return what `Tensor::suggest_memory_format` does, which Python lacks (c10/core/MemoryFormat.h).

    The format is channels last if the strides grow from the channels, through the spatial dimensions, to the batch.
    """
    if tensor.dim() not in CHANNELS_LAST:
        return torch.contiguous_format
    channel_stride = tensor.stride(1)
    if channel_stride == 0 or tensor.numel() == 0:
        return torch.contiguous_format

    spatial_dims = range(2, tensor.dim())
    least_stride = channel_stride
    for dim in (1, *reversed(spatial_dims)):
        if tensor.stride(dim) < least_stride:
            return torch.contiguous_format
        least_stride = tensor.stride(dim) * tensor.size(dim)

    # A shape such as (N, 1, 1, 1) fits both formats, and torch then prefers the default one.
    is_ambiguous = least_stride == channel_stride
    if tensor.stride(0) < least_stride or is_ambiguous:
        return torch.contiguous_format
    return CHANNELS_LAST[tensor.dim()]


def blas_can_read(matrix: torch.Tensor) -> bool:
    """Return whether the last two dimensions are row-major or column-major, which is all that BLAS can describe."""
    rows, columns = matrix.shape[-2:]
    row_stride, column_stride = matrix.stride()[-2:]
    is_row_major = (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1)
    is_column_major = (row_stride == 1 or rows == 1) and (column_stride >= rows or columns == 1)
    return is_row_major or is_column_major
