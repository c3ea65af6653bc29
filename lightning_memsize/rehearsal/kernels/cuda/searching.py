"""Looking values up in a set or a sorted sequence on a GPU. Paths are under aten/src/ATen/native/."""

import torch

from lightning_memsize.rehearsal.kernels.registry import OpCall, Proceed, decomposition

# TensorCompare.cpp: `isin` compares every pair if the set has fewer than 10 * n ** 0.145 items, for n elements.
_SMALL_SET_FACTOR = 10
_SMALL_SET_EXPONENT = 0.145


@decomposition("cuda", "searchsorted.Tensor", "bucketize.Tensor")
def binary_search(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """The values and the boundaries are made contiguous, and given a common dtype (BucketizationUtils.h)."""
    result = proceed()
    values = call["self"]
    boundaries = call["boundaries"] if "boundaries" in call.arguments else call["sorted_sequence"]
    dtype = torch.result_type(values, boundaries)
    _prepared = [tensor.contiguous().to(dtype) for tensor in (values, boundaries)]
    return result


@decomposition("cuda", "isin.Tensor_Tensor")
def isin(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Each element is compared with all of a small set (cuda/TensorCompare.cpp), or sorted together with a large one.

    The sort is of the distinct elements. A meta tensor has no values, so all are taken to be distinct.
    """
    result = proceed()
    elements = call["elements"]
    members = call["test_elements"]
    if elements.numel() == 0:
        return result
    if members.numel() < int(_SMALL_SET_FACTOR * elements.numel() ** _SMALL_SET_EXPONENT):
        matches = result.new_empty((*elements.shape, members.numel()))
        matches.any(-1)
        return result

    if call["assume_unique"]:
        flat = [elements.ravel(), members.ravel()]
    else:
        flat = [tensor.new_empty(tensor.numel()) for tensor in (elements, members)]
        _positions_among_distinct = torch.empty_like(elements, dtype=torch.int64)
    torch.cat(flat).sort(stable=True)
    return result
