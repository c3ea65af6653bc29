"""The copies that torch makes for cuFFT, after aten/src/ATen/native/cuda/SpectralOps.cpp and CuFFTPlanCache.h."""

import itertools
from collections.abc import Sequence

import torch

from lightning_memsize.rehearsal.kernels.registry import OpCall, Proceed, decomposition

# cuFFT transforms up to this many dimensions in one call.
_MOST_DIMS = 3


@decomposition("cuda", "_fft_c2c")
def complex_to_complex(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """The innermost three dimensions are transformed first, and any others from an intermediate result."""
    result = proceed()
    tensor = call["self"]
    dims = call["dim"]
    if dims and tensor.numel() > 0:
        _copy_for_cufft(tensor, _innermost(tensor, dims))
    if len(dims) > _MOST_DIMS:
        _copy_for_cufft(torch.empty_like(result), dims[:-_MOST_DIMS])
    return result


@decomposition("cuda", "_fft_r2c")
def real_to_complex(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Where one call will not do, the last dimension is transformed first, and the others from the result of that."""
    result = proceed()
    dims = call["dim"]
    if _takes_one_call(dims):
        _copy_for_cufft(call["self"], dims)
    else:
        _copy_for_cufft(call["self"], dims[-1:])
        intermediate = result.new_empty(result.shape)
        _copy_for_cufft(intermediate, _innermost(intermediate, dims[:-1]))
    return result


@decomposition("cuda", "_fft_c2r")
def complex_to_real(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """cuFFT may overwrite the input of this transform, so it is always given a copy or an intermediate result."""
    result = proceed()
    tensor = call["self"]
    dims = call["dim"]
    if _takes_one_call(dims):
        _copy_for_cufft(tensor.clone(memory_format=torch.contiguous_format), dims)
    else:
        _copy_for_cufft(torch.fft.ifftn(tensor, dim=dims[:-1], norm="forward"), dims[-1:])
    return result


def _takes_one_call(dims: Sequence[int]) -> bool:
    """Return whether torch gives a real transform over these dimensions to cuFFT as a whole."""
    return len(dims) <= _MOST_DIMS and list(dims[:2]) != [0, 1]


def _innermost(tensor: torch.Tensor, dims: Sequence[int]) -> list[int]:
    """Return as many of `dims` as one call takes: those with the smallest strides, the very smallest last."""
    return sorted(dims, key=tensor.stride, reverse=True)[-_MOST_DIMS:]


def _copy_for_cufft(tensor: torch.Tensor, dims: Sequence[int]) -> None:
    """Make and drop the copies that one call of cuFFT needs, to transform the tensor over `dims`.

    The other dimensions are merged into one batch, which may copy. The signal must then be a slice of a dense array,
    or it is copied again.
    """
    batch_dims = [dim for dim in range(tensor.dim()) if dim not in dims]
    batch_dims.sort(key=tensor.stride, reverse=True)
    signal_shape = [tensor.size(dim) for dim in dims]
    signals = tensor.permute(*batch_dims, *dims).reshape(-1, *signal_shape)
    if not _is_slice_of_dense_array(signals):
        signals.clone()


def _is_slice_of_dense_array(signals: torch.Tensor) -> bool:
    """Return whether cuFFT can describe the strides of a batch of signals."""
    batch_stride, *signal_strides = signals.stride()
    if batch_stride == 0 and len(signals) != 1:
        return False
    if 0 in signal_strides:
        return False
    return all(outer % inner == 0 for outer, inner in itertools.pairwise(signal_strides))
