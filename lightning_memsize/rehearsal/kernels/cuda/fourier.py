"""The copies that torch makes for cuFFT, after aten/src/ATen/native/cuda/SpectralOps.cpp and CuFFTPlanCache.h."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_memsize.rehearsal.kernels.registry import OpCall, spelled

_MOST_DIMS = 3


def _transform(tensor: torch.Tensor, dims: Sequence[int]) -> None:
    """The other dimensions are merged into one batch, and the signal must be a slice of a dense array."""
    batch = sorted((dim for dim in range(tensor.dim()) if dim not in dims), key=tensor.stride, reverse=True)
    merged = tensor.permute(*batch, *dims).reshape(-1, *(tensor.size(dim) for dim in dims))
    strides = merged.stride()
    nested = all(outer and inner and outer % inner == 0 for outer, inner in itertools.pairwise(strides[1:]))
    if not (nested and strides[-1] and (strides[0] or len(merged) == 1)):
        merged.clone()


def _in_one_call(dims: Sequence[int]) -> bool:
    return len(dims) <= _MOST_DIMS and list(dims[:2]) != [0, 1]


def _by_stride(tensor: torch.Tensor, dims: Sequence[int]) -> list[int]:
    return sorted(dims, key=tensor.stride, reverse=True)[-_MOST_DIMS:]


@spelled("cuda", "_fft_c2c")
def complex_to_complex(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    result, tensor, dims = proceed(), call["self"], call["dim"]
    if dims and tensor.numel():
        _transform(tensor, _by_stride(tensor, dims))
    if len(dims) > _MOST_DIMS:
        _transform(torch.empty_like(result), dims[:-_MOST_DIMS])
    return result


@spelled("cuda", "_fft_r2c")
def real_to_complex(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    result, dims = proceed(), call["dim"]
    _transform(call["self"], dims if _in_one_call(dims) else dims[-1:])
    if not _in_one_call(dims):
        halfway = result.new_empty(result.shape)
        _transform(halfway, _by_stride(halfway, dims[:-1]))
    return result


@spelled("cuda", "_fft_c2r")
def complex_to_real(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """cuFFT may overwrite this input, so it is always given a copy."""
    result, tensor, dims = proceed(), call["self"], call["dim"]
    if _in_one_call(dims):
        _transform(tensor.clone(memory_format=torch.contiguous_format), dims)
    else:
        _transform(torch.fft.ifftn(tensor, dim=dims[:-1], norm="forward"), dims[-1:])
    return result
