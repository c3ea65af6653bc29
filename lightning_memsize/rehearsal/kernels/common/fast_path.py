"""The fused inference kernels of `nn.TransformerEncoderLayer` and `nn.MultiheadAttention`, op by op.

Follows transformer.cpp, attention.cpp and cuda/attention.cu under aten/src/ATen/native/transformers/ (torch 2.6 to
2.14). Unlike the path that trains, they hold whole attention matrices: always on a CPU, and on a GPU given a mask.

`nn.TransformerEncoder` drops padding by making a nested tensor. Here that is one row of all the real tokens.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize.rehearsal.kernels.cuda.attention import choose_backend
from lightning_memsize.rehearsal.kernels.registry import OpCall, composite
from lightning_memsize.units import round_up

# On the dense tensor that takes a nested one's place: its batch size and its longest sequence.
_PADDED = "lightning_memsize_padded"
# CUDA pads nested sequences to this, and fuses attention only for heads that are a multiple of it.
_CUDA_ALIGNMENT = 8


def _padded_size(tensor: torch.Tensor) -> tuple[int, int] | None:
    return getattr(tensor, _PADDED, None)


def _nested_as(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if size := _padded_size(model):
        setattr(tensor, _PADDED, size)
    return tensor


@composite("any", "_nested_tensor_from_mask_left_aligned")
def padding_is_trailing(call: OpCall, proceed: Callable[[], Any]) -> bool:
    mask = call["mask"]
    return not (mask[:, 1:] & ~mask[:, :-1]).any().item()


@composite("any", "_nested_tensor_from_mask")
def drop_padding(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    padded, lengths = call["t"], call["mask"].sum(1)
    tokens = padded.new_empty((1, int(lengths.sum().item()), padded.size(2)))
    setattr(tokens, _PADDED, (padded.size(0), int(lengths.max().item())))
    return tokens


@composite("any", "to_padded_tensor")
def restore_padding(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    tokens = call["self"]
    if tokens.is_nested or call["output_size"] is None:
        return proceed()
    # The CPU pads each sequence, stacks them and pads the stack (nested/NestedTensorMath.cpp).
    stages = [tokens.new_empty(call["output_size"]) for _ in range(1 if call.target.gpu else 3)]
    return stages[-1]


def _is_fused(call: OpCall) -> bool:
    query, heads = call["query"], call["num_head"]
    plain = query is call["key"] is call["value"] and call["mask"] is None and not call["need_weights"]
    if not (call.target.gpu and plain and call["embed_dim"] // heads % _CUDA_ALIGNMENT == 0):
        return False
    split = query.unflatten(2, (heads, -1)).transpose(1, 2)
    arguments = dict.fromkeys(("query", "key", "value"), split)
    options = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "enable_gqa": False}
    return choose_backend(dataclasses.replace(call, arguments=arguments | options))[0] != "math"


def _fused_attention(call: OpCall) -> torch.Tensor:
    packed = F.linear(call["query"], call["qkv_weight"], call["qkv_bias"])
    parts = (part.unflatten(2, (call["num_head"], -1)).transpose(1, 2) for part in packed.chunk(3, -1))
    mixed = F.scaled_dot_product_attention(*parts)
    return F.linear(mixed.transpose(1, 2).flatten(2), call["proj_weight"], call["proj_bias"])


def _heads(call: OpCall) -> torch.Tensor:
    """Queries, keys and values in one tensor, padded and split into heads."""
    query, weight, width = call["query"], call["qkv_weight"], call["embed_dim"]
    if query is call["key"] is call["value"]:
        packed = torch.matmul(query, weight.t())
    else:
        inputs = query, call["key"], call["value"]
        packed = torch.cat([torch.matmul(x, part.t()) for x, part in zip(inputs, weight.chunk(3), strict=True)], 2)
    batch, length = _padded_size(query) or query.shape[:2]
    stages = [packed]
    if _padded_size(query) and call.target.gpu:
        length = round_up(length, _CUDA_ALIGNMENT)
    elif _padded_size(query):
        stages.append(packed.new_empty((batch, length, 3 * width)))
    return stages[-1].new_empty((3, batch * call["num_head"], length, width // call["num_head"]))


def _softmax(call: OpCall, scores: torch.Tensor) -> torch.Tensor:
    """In place, unless there is a mask or, on a CPU, padding to leave out."""
    if call["mask"] is not None:
        stages = [call["mask"].to(torch.bool), torch.empty_like(scores)]
    elif _padded_size(call["query"]) and not call.target.gpu:
        # One sequence at a time, each cut out into a copy and given a result of its own.
        stages = [scores.new_empty((2, call["num_head"], *scores.shape[1:])), torch.empty_like(scores)]
    else:
        return scores
    return stages[-1]


@composite("any", "_native_multi_head_attention")
def multi_head_attention(call: OpCall, proceed: Callable[[], Any]) -> tuple[torch.Tensor, torch.Tensor | None]:
    query = call["query"]
    # Autocast calls this op again once it has cast the arguments.
    if query.is_nested or not query.numel() or torch.is_autocast_enabled("cpu"):
        return proceed()
    if _is_fused(call):
        return _nested_as(query, _fused_attention(call)), None
    heads = _heads(call)
    scores = _softmax(call, torch.bmm(heads[0], heads[1].mT))
    weights = scores.unflatten(0, (-1, call["num_head"])) if call["need_weights"] else None
    del scores
    # The weighted values overwrite the queries, and are then put back in the order of the tokens.
    result = F.linear(heads.new_empty(query.shape), call["proj_weight"], call["proj_bias"])
    if weights is not None and call["average_attn_weights"]:
        weights = weights.sum(1)
    return _nested_as(query, result), weights


@composite("any", "_transformer_encoder_layer_fwd")
def encoder_layer(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    source, first = call["src"], call["norm_first"]
    if source.is_nested or not source.numel():
        return proceed()

    def norm(states: torch.Tensor, which: int) -> torch.Tensor:
        weight, bias = call[f"norm_weight_{which}"], call[f"norm_bias_{which}"]
        return F.layer_norm(states, (call["embed_dim"],), weight, bias, call["eps"])

    def feed_forward(states: torch.Tensor) -> torch.Tensor:
        """The activation is applied in place."""
        hidden = F.linear(states, call["ffn_weight_1"], call["ffn_bias_1"])
        return F.linear(hidden, call["ffn_weight_2"], call["ffn_bias_2"])

    states = norm(source, 1) if first else source
    projections = (
        call[name] for name in ("embed_dim", "num_heads", "qkv_weight", "qkv_bias", "proj_weight", "proj_bias")
    )
    states = call_aten("_native_multi_head_attention", states, states, states, *projections, call["mask"], False)[0]
    states.add_(source)
    if not first:
        states = norm(states, 1)
    result = feed_forward(norm(states, 2) if first else states).add_(states)
    return _nested_as(source, result if first else norm(result, 2))
