"""Questions about strides that kernels ask before they decide whether to copy a tensor."""

import torch

from lightning_memsize.rehearsal.kernels.registry import Temporary

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def contiguous(tensor: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Temporary:
    """The copy that `tensor.contiguous()` makes, if any. An expanded gradient becomes full size here."""
    return Temporary(0 if tensor.is_contiguous(memory_format=memory_format) else tensor.nbytes)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether some order of its dimensions is contiguous."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def suggested_format(tensor: torch.Tensor) -> torch.memory_format:
    """`Tensor::suggest_memory_format`, which Python lacks (c10/core/MemoryFormat.h)."""
    if tensor.dim() not in CHANNELS_LAST or not tensor.stride(1) or not tensor.numel():
        return torch.contiguous_format
    least = tensor.stride(1)
    for dim in (1, *range(tensor.dim() - 1, 1, -1), 0):
        if tensor.stride(dim) < least or (dim == 0 and least == tensor.stride(1)):
            return torch.contiguous_format
        least = tensor.stride(dim) * tensor.size(dim)
    return CHANNELS_LAST[tensor.dim()]


def blas_can_read(matrix: torch.Tensor) -> bool:
    """Whether its last two dimensions are row-major or column-major, which is all that BLAS can describe."""
    (rows, columns), (row_stride, column_stride) = matrix.shape[-2:], matrix.stride()[-2:]
    row_major = (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1)
    column_major = (row_stride == 1 or rows == 1) and (column_stride >= rows or columns == 1)
    return row_major or column_major
