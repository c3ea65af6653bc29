"""The gradients of embeddings on a GPU, and the limit on their norm.

Follows Embedding.cu and EmbeddingBackwardKernel.cu under aten/src/ATen/native/cuda/. The indices are sorted, so that
equal ones form a segment. Each segment's rows of the gradient are added up ten at a time, into partial sums.
"""

import math

import torch

from lightning_memsize.rehearsal.kernels.cuda.platform import WARP_SIZE
from lightning_memsize.rehearsal.kernels.cuda.sorting import sort_with_positions
from lightning_memsize.rehearsal.kernels.dtypes import accumulator_bytes
from lightning_memsize.rehearsal.kernels.registry import OpCall, Proceed, decomposition
from lightning_memsize.units import round_up

_MOST_UNSORTED_INDICES = 3072
_ROWS_PER_PARTIAL_SUM = 10
_MOST_THREADS_PER_BLOCK = 1024
# The number of thread blocks that keeps a multiprocessor busy.
_BUSY_BLOCKS = 4
# The `mode` of an embedding bag that takes maxima.
_MAX_MODE = 2


@decomposition("cuda", "embedding_renorm_")
def limit_norm(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Under `max_norm` the indices are sorted, so that each row that is looked up is scaled only once.

    After torch 2.12, it is a flat copy of them that is sorted (pytorch/pytorch#183998).
    """
    indices = call["indices"]
    if call.target.torch_version >= (2, 13):
        indices = indices.new_empty(indices.numel())
    indices.sort()
    return proceed()


@decomposition("cuda", "embedding_dense_backward")
def embedding_backward(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """A few indices have a kernel that needs no sorting, unless the gradient is scaled by their frequency."""
    gradient = call["grad_output"].contiguous()
    if call["indices"].numel() <= _MOST_UNSORTED_INDICES and not call["scale_grad_by_freq"]:
        return proceed()
    return _add_up_segments(call, gradient, proceed, is_bag=False)


@decomposition("cuda", "_embedding_bag_backward")
def embedding_bag_backward(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """For sums and means, the indices are sorted however few they are (EmbeddingBag.cu)."""
    gradient = call["grad"].contiguous()
    if call["mode"] == _MAX_MODE:
        return proceed()
    return _add_up_segments(call, gradient, proceed, is_bag=True)


def _add_up_segments(call: OpCall, gradient: torch.Tensor, proceed: Proceed, *, is_bag: bool) -> torch.Tensor:
    """Return the gradient of the table, after making the tensors that the sort and the partial sums need."""
    indices = call["indices"].contiguous()
    index_count = indices.numel()
    _sorted = sort_with_positions(indices)
    if call["scale_grad_by_freq"]:
        _frequencies = indices.new_empty(index_count)
    result = proceed()

    # Like the kernel, this allows for the most segments and partial sums that the indices could have.
    segments = min(index_count, call["num_weights"])
    partial_sums = index_count // _ROWS_PER_PARTIAL_SUM + segments
    offsets = [indices.new_empty(length) for length in (index_count, segments, segments, partial_sums)]

    width = gradient.size(-1)
    sum_itemsize = accumulator_bytes(gradient.dtype)
    if is_bag or not _adds_atomically(call, segments, partial_sums, width):
        gradient.new_empty(partial_sums * width * sum_itemsize, dtype=torch.uint8)
        return result

    offsets.append(indices.new_empty(partial_sums))
    if sum_itemsize > gradient.itemsize:  # The sums go into a wider copy of the result.
        gradient.new_empty(call["num_weights"] * width * sum_itemsize, dtype=torch.uint8)
    return result


def _adds_atomically(call: OpCall, segments: int, partial_sums: int, width: int) -> bool:
    """Return whether the kernel adds each partial sum to its row at once, and so stores none.

    It does from torch 2.11, where too few segments would leave the GPU idle (pytorch/pytorch#172454).
    """
    if call.target.torch_version < (2, 11) or torch.are_deterministic_algorithms_enabled():
        return False
    threads_per_row = round_up(width, WARP_SIZE)
    threads_per_block = max(min(threads_per_row, _MOST_THREADS_PER_BLOCK), 1)
    blocks = math.ceil(segments * threads_per_row / threads_per_block)
    leaves_gpu_idle = blocks < call.gpu.multiprocessors * _BUSY_BLOCKS
    return leaves_gpu_idle and partial_sums > blocks * _BUSY_BLOCKS
