"""Private names behind `flex_attention`, and behind transformers' use of flash-attn."""

from collections.abc import Callable
from typing import Any

import torch

FLEX_OP = "flex_attention_hop"
"""The global through which `flex_attention` reaches its op. No dispatch mode may see that op without a rule."""

FLASH_CHECK = ("_flash_attn_can_dispatch", "_flash_attn_2_can_dispatch")
"""The methods by which a transformers model refuses flash attention where the package or the GPU is missing.

The name differs between releases of transformers.
"""


def unfused_flex() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the forward and the backward function that `flex_attention` runs outside `torch.compile`."""
    from torch._higher_order_ops.flex_attention import sdpa_dense, sdpa_dense_backward

    return sdpa_dense, sdpa_dense_backward


def flash_functions(utils: Any, whole: Any, variable: Any) -> tuple[Any, ...]:
    """Return what transformers' `lazy_import_flash_attention` would, with two functions in place of flash-attn's.

    `utils` is the module `transformers.modeling_flash_attention_utils`. `whole` replaces the kernel for sequences of
    one length, and `variable` the kernel for packed sequences of different lengths.

    The layout depends on the release. Later ones have a third kernel, for paged caches, which is left as None. The
    latest also have a second function that prepares keyword arguments, for that kernel.
    """
    prepare_arguments = utils._lazy_define_process_function(variable)
    pad = utils._pad_input
    unpad = utils._unpad_input
    if hasattr(utils, "_process_with_kvcache_kwargs_fn"):
        return (whole, variable, None, pad, unpad), (prepare_arguments, dict)
    if hasattr(utils, "_flash_with_kvcache_fn"):
        return (whole, variable, None, pad, unpad), prepare_arguments
    return (whole, variable, pad, unpad), prepare_arguments


def flash_attention(*heads: torch.Tensor, ends: Any, longest: Any, dropout: float, causal: bool) -> torch.Tensor:
    """Run torch's copy of the kernel of flash-attn 2, and return the attention's output.

    `heads` are the query, the key and the value, laid out as flash-attn takes them. `ends` and `longest` are pairs, for
    the queries and for the keys: the cumulative lengths of packed sequences (or None), and the longest length.
    """
    query_ends, key_ends = ends
    longest_query, longest_key = longest
    return_debug_mask = False
    results = torch.ops.aten._flash_attention_forward(
        *heads, query_ends, key_ends, int(longest_query), int(longest_key), dropout, causal, return_debug_mask
    )
    return results[0]
