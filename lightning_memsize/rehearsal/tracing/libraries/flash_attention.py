"""transformers' `flash_attention_2`, with torch's copy of the same kernels, so that flash-attn need not be there."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import Tensor

from lightning_memsize._compat.attention import FLASH_CHECK, flash_attention, flash_functions
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, answer, patch
from lightning_memsize.rehearsal.tracing.context import TraceContext

# transformers gets the functions of flash-attn through this function.
_IMPORTER = "lazy_import_flash_attention"
# This table names the kernel that transformers downloads when a package is missing.
_FALLBACKS = "FLASH_ATTN_KERNEL_FALLBACK"


# transformers reads the names of the next two functions' parameters, so those must stay as flash-attn has them.


def _fixed_length_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, causal: bool = False, **options: Any
) -> Tensor:
    """Stand in for `flash_attn_func`, which takes sequences of one length."""
    longest = (q.size(1), k.size(1))
    return flash_attention(q, k, v, ends=(None, None), longest=longest, dropout=dropout_p, causal=causal)


def _variable_length_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    """Stand in for `flash_attn_varlen_func`, which takes sequences that are joined end to end."""
    ends = (cu_seqlens_q, cu_seqlens_k)
    longest = (max_seqlen_q, max_seqlen_k)
    return flash_attention(q, k, v, ends=ends, longest=longest, dropout=dropout_p, causal=causal)


def use_torch_kernels(flash_utils: Any, context: TraceContext) -> AbstractContextManager[object]:
    """Give transformers our two functions when it asks for those of flash-attn."""

    def import_functions(*args: Any, **kwargs: Any) -> Any:
        return flash_functions(flash_utils, _fixed_length_attention, _variable_length_attention)

    if not hasattr(flash_utils, _IMPORTER):
        return nullcontext()
    return patch(Effect.LIBRARIES, flash_utils, _IMPORTER, import_functions)


def allow_without_package(modeling: Any, context: TraceContext) -> AbstractContextManager[object]:
    """Let a model be built with flash attention where the package or the GPU is missing."""
    checks = [(modeling.PreTrainedModel, name) for name in FLASH_CHECK]
    checks.append((modeling, _IMPORTER))
    stack = ExitStack()
    for owner, name in checks:
        if hasattr(owner, name):  # Each release has only some of them.
            stack.enter_context(patch(Effect.LIBRARIES, owner, name, answer(True)))
    # Without the package, transformers would download a kernel under another name.
    if fallbacks := getattr(modeling, _FALLBACKS, None):
        same_names = {name: name for name in fallbacks}
        stack.enter_context(Patch(Effect.HOST_FLAGS, modeling, _FALLBACKS, same_names))
    return stack
