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
    """Allocates what the op behind `flex_attention` does, in its fused or its unfused form.

    The fused form is only its outputs, and in backward one more buffer. The unfused form runs torch's own eager code.
    `options` holds the other arguments: the function on scores, the block mask, the scale and the kernel's options.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, is_fused: bool, options: Any) -> Any:
        ctx.is_fused = is_fused
        ctx.options = options
        ctx.set_materialize_grads(False)
        if is_fused:
            outputs = _fused_outputs(query, value)
        else:
            unfused_forward, _ = unfused_flex()
            outputs = unfused_forward(query, key, value, *options)
        output, logsumexp = outputs[:2]
        ctx.save_for_backward(query, key, value, output, logsumexp)
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_gradients: Any) -> Any:
        query, key, value, output, logsumexp = ctx.saved_tensors
        if ctx.is_fused:
            _row_sums = torch.empty_like(logsumexp)  # The kernel holds this buffer while it writes the gradients.
            return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), None, None

        score_function, *other_options = ctx.options
        _, unfused_backward = unfused_flex()
        # The two empty tuples are for tensors that the score function and the mask function capture.
        query_gradient, key_gradient, value_gradient = unfused_backward(
            query,
            key,
            value,
            output,
            logsumexp,
            *output_gradients[:2],
            score_function,
            _pass_gradient_through,
            *other_options,
            (),
            (),
        )[:3]
        return query_gradient, key_gradient, value_gradient, None, None


def _fused_outputs(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the fused kernel's output, and the log-sum-exp and the maximum of each query's scores."""
    rows_shape = query.shape[:-1]
    has_one_head_size = query.size(-1) == value.size(-1)
    output = torch.empty_like(query) if has_one_head_size else query.new_empty(*rows_shape, value.size(-1))
    logsumexp = query.new_empty(rows_shape, dtype=torch.float32)
    max_scores = query.new_empty(rows_shape, dtype=torch.float32)
    return output, logsumexp, max_scores


def _pass_gradient_through(
    score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor, gradient: Tensor
) -> list[Tensor | None]:
    """Stand in for the backward of the function on scores, as if that function left each score unchanged."""
    return [gradient, None, None, None, None]


def replace_op(flex_module: Any, context: TraceContext) -> AbstractContextManager[object]:
    """Make `flex_attention` call `_Attention`, fused if the real run would compile the code that calls it."""

    def attend(original: Any, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Any:
        is_fused = is_compiled_code(caller_of="flex_attention")
        outputs = _Attention.apply(query, key, value, is_fused, options)
        forget_blanks(outputs)
        return outputs

    return patch(Effect.LIBRARIES, flex_module, FLEX_OP, attend)
