"""The fused inference kernels of `nn.TransformerEncoderLayer` and `nn.MultiheadAttention`, op by op.

Follows transformer.cpp, attention.cpp and cuda/attention.cu under aten/src/ATen/native/transformers/ (torch 2.6 to
2.14). Unlike the path that trains, these kernels hold whole attention matrices: always on a CPU, and on a GPU unless
`_can_fuse_attention`, which a mask is enough to rule out.

`nn.TransformerEncoder` drops padding by making a nested tensor. Here a dense tensor stands in for that, with one row of
all the real tokens. Sequences of 5 and 3 tokens of width 16 become a tensor of shape (1, 8, 16), which is marked with
the padded size (2, 5).
"""

import dataclasses

import torch
import torch.nn.functional as F

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize.rehearsal.kernels.cuda.attention_backends import choose_backend
from lightning_memsize.rehearsal.kernels.registry import OpCall, Proceed, composite
from lightning_memsize.units import round_up

# The attribute that marks the stand-in for a nested tensor. It holds the batch size and the longest sequence's length.
_PADDED_SIZE = "lightning_memsize_padded"
# CUDA pads nested sequences to a multiple of this, and fuses attention only for head sizes that are a multiple of it.
_CUDA_ALIGNMENT = 8


def _padded_size(tensor: torch.Tensor) -> tuple[int, int] | None:
    """Return the batch size and the longest length if the tensor stands in for a nested one, and otherwise None."""
    return getattr(tensor, _PADDED_SIZE, None)


def _nested_like(source: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Return `result`, marked as the stand-in for a nested tensor if `source` is one."""
    if padded_size := _padded_size(source):
        setattr(result, _PADDED_SIZE, padded_size)
    return result


@composite("any", "_nested_tensor_from_mask_left_aligned")
def padding_is_trailing(call: OpCall, proceed: Proceed) -> bool:
    """Return whether no real token follows padding."""
    mask = call["mask"]
    return not (mask[:, 1:] & ~mask[:, :-1]).any().item()


@composite("any", "_nested_tensor_from_mask")
def drop_padding(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Return the stand-in for a nested tensor of the tokens that the mask keeps."""
    padded = call["t"]
    lengths = call["mask"].sum(1)
    token_count = int(lengths.sum().item())
    tokens = padded.new_empty((1, token_count, padded.size(2)))
    longest = int(lengths.max().item())
    setattr(tokens, _PADDED_SIZE, (padded.size(0), longest))
    return tokens


@composite("any", "to_padded_tensor")
def restore_padding(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Turn the stand-in for a nested tensor back into a padded batch."""
    tokens = call["self"]
    shape = call["output_size"]
    if tokens.is_nested or shape is None:
        return proceed()
    if call.target.gpu is None:
        # The CPU pads each sequence, stacks them and pads the stack (nested/NestedTensorMath.cpp).
        _sequences_and_stack = [tokens.new_empty(shape), tokens.new_empty(shape)]
    return tokens.new_empty(shape)


@composite("any", "_native_multi_head_attention")
def multi_head_attention(call: OpCall, proceed: Proceed) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the result of `nn.MultiheadAttention`, and the attention weights if the call asks for them."""
    query = call["query"]
    # The CPU's autocast calls this op again once it has cast the arguments.
    if query.is_nested or query.numel() == 0 or torch.is_autocast_enabled("cpu"):
        return proceed()
    if _can_fuse_attention(call):
        return _nested_like(query, _fused_attention(call)), None

    qkv = _project_into_heads(call)
    scores = torch.bmm(qkv[0], qkv[1].mT)
    scores = _softmax(call, scores)
    weights = None
    if call["need_weights"]:
        weights = scores.unflatten(0, (-1, call["num_head"]))
    del scores
    # The weighted values overwrite the queries, and are then put back in the order of the tokens.
    result = F.linear(qkv.new_empty(query.shape), call["proj_weight"], call["proj_bias"])
    if weights is not None and call["average_attn_weights"]:
        weights = weights.sum(1)
    return _nested_like(query, result), weights


def _is_self_attention(call: OpCall) -> bool:
    return call["query"] is call["key"] is call["value"]


def _split_heads(states: torch.Tensor, heads: int) -> torch.Tensor:
    """View (batch, length, width) as (batch, heads, length, head size)."""
    return states.unflatten(2, (heads, -1)).transpose(1, 2)


def _can_fuse_attention(call: OpCall) -> bool:
    """Return whether the kernel hands the work to one of the fused backends of `scaled_dot_product_attention`."""
    if call.target.gpu is None or not _is_self_attention(call):
        return False
    if call["mask"] is not None or call["need_weights"]:
        return False
    head_size = call["embed_dim"] // call["num_head"]
    if head_size % _CUDA_ALIGNMENT != 0:
        return False

    heads = _split_heads(call["query"], call["num_head"])
    arguments = {
        "query": heads,
        "key": heads,
        "value": heads,
        "attn_mask": None,
        "dropout_p": 0.0,
        "is_causal": False,
        "enable_gqa": False,
    }
    backend, _ = choose_backend(dataclasses.replace(call, arguments=arguments))
    return backend != "math"


def _fused_attention(call: OpCall) -> torch.Tensor:
    packed = F.linear(call["query"], call["qkv_weight"], call["qkv_bias"])
    query, key, value = (_split_heads(part, call["num_head"]) for part in packed.chunk(3, -1))
    attended = F.scaled_dot_product_attention(query, key, value)
    return F.linear(attended.transpose(1, 2).flatten(2), call["proj_weight"], call["proj_bias"])


def _project(call: OpCall) -> torch.Tensor:
    """Return the projected queries, keys and values, side by side in the last dimension."""
    weight = call["qkv_weight"]
    if _is_self_attention(call):
        return torch.matmul(call["query"], weight.t())
    inputs = (call["query"], call["key"], call["value"])
    projections = [torch.matmul(states, part.t()) for states, part in zip(inputs, weight.chunk(3), strict=True)]
    return torch.cat(projections, 2)


def _project_into_heads(call: OpCall) -> torch.Tensor:
    """Return the projected queries, keys and values in one tensor, padded and split into heads."""
    width = call["embed_dim"]
    heads = call["num_head"]
    packed = _project(call)
    padded_size = _padded_size(call["query"])
    if padded_size is None:
        batch, length = call["query"].shape[:2]
    else:
        batch, length = padded_size
        if call.target.gpu is None:
            _padded = packed.new_empty((batch, length, 3 * width))
        else:
            length = round_up(length, _CUDA_ALIGNMENT)
    return packed.new_empty((3, batch * heads, length, width // heads))


def _softmax(call: OpCall, scores: torch.Tensor) -> torch.Tensor:
    """Return the softmax of the scores. It is in place, unless there is a mask or, on a CPU, padding to leave out."""
    if call["mask"] is not None:
        _boolean_mask = call["mask"].to(torch.bool)
        return torch.empty_like(scores)
    if call.target.gpu is None and _padded_size(call["query"]) is not None:
        # One sequence at a time, each cut out into a copy and given a result of its own.
        _copy_and_result = scores.new_empty((2, call["num_head"], *scores.shape[1:]))
        return torch.empty_like(scores)
    return scores


@composite("any", "_transformer_encoder_layer_fwd")
def encoder_layer(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Run attention and the feed-forward block of `nn.TransformerEncoderLayer`, adding each residual in place."""
    source = call["src"]
    if source.is_nested or source.numel() == 0:
        return proceed()

    def norm(states: torch.Tensor, number: int) -> torch.Tensor:
        weight = call[f"norm_weight_{number}"]
        bias = call[f"norm_bias_{number}"]
        return F.layer_norm(states, (call["embed_dim"],), weight, bias, call["eps"])

    def attend(states: torch.Tensor) -> torch.Tensor:
        names = ("embed_dim", "num_heads", "qkv_weight", "qkv_bias", "proj_weight", "proj_bias", "mask")
        arguments = [call[name] for name in names]
        need_weights = False
        return call_aten("_native_multi_head_attention", states, states, states, *arguments, need_weights)[0]

    def feed_forward(states: torch.Tensor) -> torch.Tensor:
        # The activation is applied in place, so it is left out.
        hidden = F.linear(states, call["ffn_weight_1"], call["ffn_bias_1"])
        return F.linear(hidden, call["ffn_weight_2"], call["ffn_bias_2"])

    if call["norm_first"]:
        states = attend(norm(source, 1)).add_(source)
        result = feed_forward(norm(states, 2)).add_(states)
    else:
        states = norm(attend(source).add_(source), 1)
        result = norm(feed_forward(states).add_(states), 2)
    return _nested_like(source, result)
