"""Private names behind `flex_attention`, and behind transformers' use of flash-attn."""

from collections.abc import Callable
from typing import Any

import torch

FLEX_OP = "flex_attention_hop"
"""The global through which `flex_attention` reaches its op. No dispatch mode may see that op without a rule."""
FLASH_CHECK = "_flash_attn_can_dispatch", "_flash_attn_2_can_dispatch"
"""The methods by which a transformers model refuses flash attention where the package or the GPU is missing."""


def unfused_flex() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The forward and backward that `flex_attention` runs outside `torch.compile`."""
    from torch._higher_order_ops.flex_attention import sdpa_dense, sdpa_dense_backward

    return sdpa_dense, sdpa_dense_backward


def flash_functions(utils: Any, whole: Any, variable: Any) -> tuple[Any, ...]:
    """What `lazy_import_flash_attention` returns, with these kernels. Later releases have one more for paged caches."""
    process = utils._lazy_define_process_function(variable)
    if hasattr(utils, "_process_with_kvcache_kwargs_fn"):
        return (whole, variable, None, utils._pad_input, utils._unpad_input), (process, dict)
    paged = (None,) * hasattr(utils, "_flash_with_kvcache_fn")
    return (whole, variable, *paged, utils._pad_input, utils._unpad_input), process


def flash_attention(*heads: torch.Tensor, ends: Any, longest: Any, dropout: float, causal: bool) -> torch.Tensor:
    """torch's copy of the kernel of flash-attn 2, on heads that are laid out as that package takes them."""
    return torch.ops.aten._flash_attention_forward(*heads, *ends, *map(int, longest), dropout, causal, False)[0]
