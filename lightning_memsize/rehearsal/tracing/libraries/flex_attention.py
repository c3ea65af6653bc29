"""`flex_attention`: one kernel under `torch.compile`, and outside it the whole matrix of scores, several times over."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lightning_memsize._compat.attention import FLEX_OP, unfused_flex
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch
from lightning_memsize._compat.torch_compile import is_compiled_code
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import forget_blanks


class _Attention(torch.autograd.Function):
    """`options` are the function on scores, the block mask, the scale and the kernel's options."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, fused: bool, options: Any) -> Any:
        ctx.fused, ctx.options = fused, options
        ctx.set_materialize_grads(False)
        if fused:
            same = query.size(-1) == value.size(-1)
            output = torch.empty_like(query) if same else query.new_empty(*query.shape[:-1], value.size(-1))
            outputs = output, *(query.new_empty(query.shape[:-1], dtype=torch.float32) for _ in range(2))
        else:
            outputs = unfused_flex()[0](query, key, value, *options)
        ctx.save_for_backward(query, key, value, *outputs[:2])
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        *heads, output, sums = ctx.saved_tensors
        if ctx.fused:
            _row_sums = torch.empty_like(sums)
            return *map(torch.empty_like, heads), None, None
        modify, *rest = ctx.options

        def joint(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor, gradient: Tensor) -> Any:
            return [gradient, None, None, None, None]

        return *unfused_flex()[1](*heads, output, sums, *gradients[:2], modify, joint, *rest, (), ())[:3], None, None


def followed(module: Any, context: TraceContext) -> AbstractContextManager[object]:
    def attend(original: Any, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Any:
        outputs = _Attention.apply(query, key, value, is_compiled_code(caller_of="flex_attention"), options)
        forget_blanks(outputs)
        return outputs

    return patch(Effect.LIBRARIES, module, FLEX_OP, attend)
