"""transformers' `flash_attention_2`, with torch's copy of the same kernels, so that flash-attn need not be there."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from lightning_memsize._compat.attention import FLASH_CHECK, flash_attention, flash_functions
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, answer, patch


# transformers reads the names of these functions' parameters.
def _whole(q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, causal: bool = False, **options: Any) -> Tensor:
    longest = q.size(1), k.size(1)
    return flash_attention(q, k, v, ends=(None, None), longest=longest, dropout=dropout_p, causal=causal)


def _variable(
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
    ends, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    return flash_attention(q, k, v, ends=ends, longest=longest, dropout=dropout_p, causal=causal)


@contextmanager
def from_torch(utils: Any, context: object = None) -> Iterator[None]:
    def functions(*args: Any, **kwargs: Any) -> Any:
        return flash_functions(utils, _whole, _variable)

    name = "lazy_import_flash_attention"
    with patch(Effect.LIBRARIES, utils, name, functions) if hasattr(utils, name) else nullcontext():
        yield


def allowed(modeling: Any, context: object = None) -> AbstractContextManager[object]:
    """Let a model be built with flash attention."""
    stack = ExitStack()
    for owner, names in ((modeling.PreTrainedModel, FLASH_CHECK), (modeling, ["lazy_import_flash_attention"])):
        for name in names:
            if hasattr(owner, name):
                stack.enter_context(patch(Effect.LIBRARIES, owner, name, answer(True)))
    # Without the package, transformers would download a kernel under another name.
    if fallbacks := getattr(modeling, "FLASH_ATTN_KERNEL_FALLBACK", None):
        same = {name: name for name in fallbacks}
        stack.enter_context(Patch(Effect.HOST_FLAGS, modeling, "FLASH_ATTN_KERNEL_FALLBACK", same))
    return stack
