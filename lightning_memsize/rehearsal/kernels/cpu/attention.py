"""Scratch memory of flash attention on a CPU, where each thread works on one block of queries and keys at a time.

Follows aten/src/ATen/native/cpu/FlashAttentionKernel.cpp.
"""

from collections.abc import Iterator

import torch

from lightning_memsize.rehearsal.kernels.dtypes import HALF_DTYPES, accumulator_bytes
from lightning_memsize.rehearsal.kernels.layouts import contiguous
from lightning_memsize.rehearsal.kernels.registry import OpCall, ScratchStep, Temporary, scratch

_KEY_BLOCK = 512


@scratch("cpu", "_scaled_dot_product_flash_attention_for_cpu")
def attention(call: OpCall) -> Iterator[ScratchStep]:
    """Each thread holds a block of scores, their running maxima and sums, and its share of the result."""
    queries, keys = _block_shape(call)
    scores = queries * keys
    maxima_and_sums = 2 * queries
    results = queries * call["query"].size(3)
    yield _thread_buffers(call["query"].dtype, accumulators=scores + maxima_and_sums + results, half_copies=scores)


@scratch("cpu", "_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(call: OpCall) -> Iterator[ScratchStep]:
    """Each thread holds a block of scores and a block of their gradients."""
    queries, keys = _block_shape(call)
    scores_and_gradients = 2 * queries * keys
    yield contiguous(call["grad_out"].transpose(1, 2))
    yield _thread_buffers(call["query"].dtype, accumulators=scores_and_gradients, half_copies=scores_and_gradients)


def _block_shape(call: OpCall) -> tuple[int, int]:
    """Return the number of queries and the number of keys in one block."""
    query_length = call["query"].size(2)
    if query_length >= 768:
        query_block = 256
    elif query_length >= 192:
        query_block = 64
    else:
        query_block = 32
    return min(query_block, query_length), min(_KEY_BLOCK, call["key"].size(2))


def _thread_buffers(dtype: torch.dtype, accumulators: int, half_copies: int) -> Temporary:
    """Return the buffers of all threads. Each has so many accumulators, and in 16 bits so many numbers besides."""
    size_bytes = accumulators * accumulator_bytes(dtype)
    if dtype in HALF_DTYPES:
        size_bytes += half_copies * dtype.itemsize
    return Temporary(torch.get_num_threads() * size_bytes)
