"""Private torch names for asking which CPU kernels a real run would get."""

from collections.abc import Sequence

import torch


def has_avx512() -> bool:
    """Return whether the processor has AVX-512.

    The public `get_cpu_capability` follows an environment variable that oneDNN ignores.
    """
    return torch.cpu._is_avx512_supported()


def has_avx512_bf16() -> bool:
    """Return whether the processor multiplies bfloat16. `torch.cpu.get_capabilities` is missing from older releases."""
    return torch.cpu._is_avx512_bf16_supported()


def onednn_computes_in(dtype: torch.dtype) -> bool:
    """Return whether torch hands matmuls of this 16-bit type to oneDNN. There is no public way to ask."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype is torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return False


def convolution_backend(
    image: torch.Tensor, weight: torch.Tensor, geometry: Sequence[Sequence[int] | bool | int]
) -> str:
    """Return the backend that torch picks for CPU tensors of these shapes, such as "Mkldnn" or "Slow2d".

    No kernel runs. `geometry` is stride, padding, dilation, transposed, output padding and groups.
    """
    bias = None
    backend = torch._C._select_conv_backend(_cpu_stand_in(image), _cpu_stand_in(weight), bias, *geometry)
    if backend.name == "???":
        # This is the only backend that the Python enum leaves out.
        return "MkldnnTranspose"
    return backend.name


def _cpu_stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor of the same shape and dtype, which takes the memory of one element."""
    return torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
