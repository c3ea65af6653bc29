"""Private torch names for asking which CPU kernels a real run would get."""

from collections.abc import Sequence

import torch


def has_avx512() -> bool:
    """Whether the hardware has it. The public `get_cpu_capability` follows a variable that oneDNN ignores."""
    return torch.cpu._is_avx512_supported()


def has_avx512_bf16() -> bool:
    """Whether the hardware multiplies bfloat16. `torch.cpu.get_capabilities` is missing from older releases."""
    return torch.cpu._is_avx512_bf16_supported()


def onednn_computes_in(dtype: torch.dtype) -> bool:
    """Whether torch hands matmuls of this 16-bit type to oneDNN. There is no public way to ask."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype is torch.float16 and bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def convolution_backend(
    image: torch.Tensor, weight: torch.Tensor, geometry: Sequence[Sequence[int] | bool | int]
) -> str:
    """torch's own choice, such as "Mkldnn" or "Slow2d", for CPU tensors of these shapes. It runs no kernel.

    `geometry` is stride, padding, dilation, transposed, output padding and groups.
    """
    image, weight = (torch.empty((), dtype=each.dtype, device="cpu").expand(each.shape) for each in (image, weight))
    name = torch._C._select_conv_backend(image, weight, None, *geometry).name
    return "MkldnnTranspose" if name == "???" else name  # The only one that the Python enum leaves out.
