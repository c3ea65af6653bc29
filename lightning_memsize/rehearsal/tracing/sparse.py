"""Ops on sparse COO tensors, such as the gradients of `Embedding(sparse=True)`.

A sparse tensor here is a real one over hollow indices and values, so its memory is that of its two parts. Each op is
spelled out in dense ops on those, after aten/src/ATen/native/sparse/SparseTensor.cpp and SparseTensorMath.cpp.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_memsize._compat.torch_dispatch import call_aten, next_node_number, running_node_number
from lightning_memsize._compat.torch_tensors import inner_tensors, no_torch_function, sparse_tensor
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.rehearsal.kernels import bind
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.op_plans import OpInfo

# They read or set only the tensor's description.
_DESCRIPTIVE = {
    *("_nnz", "sparse_dim", "dense_dim", "_dimI", "_dimV", "is_coalesced", "_coalesced_", "is_same_size"),
    *("_indices", "_values", "indices", "values", "detach", "detach_", "alias"),
    *("_sparse_coo_tensor_with_dims_and_tensors", "_sparse_coo_tensor_with_dims"),
}
# They change each stored value and leave the positions alone.
_ON_VALUES = {"clone", "_to_copy", "mul", "div", "neg", "abs", "sqrt", "pow"}
_PRODUCTS = {"mm", "addmm", "_sparse_addmm"}
# Multiples of it, modulo one, are spread evenly.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def applies(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> bool:
    if info.name == "_embedding_bag_backward":
        return bool(bind(info.op, args, kwargs)["sparse"])
    return info.name.startswith("_sparse_coo") or any(tensor.layout is not torch.strided for tensor in tensors)


def run(context: TraceContext, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = info.base_name
    if name in _DESCRIPTIVE:
        return info.op(*args, **kwargs)
    if any(isinstance(arg, Tensor) and arg.layout not in (torch.strided, torch.sparse_coo) for arg in args):
        raise Untraceable("of the sparse layouts, only COO is modelled")
    if context.target.gpu:
        context.note("Sparse ops are counted as a CPU runs them, without the buffers of cuSPARSE.")
    with context.recording:
        if name.startswith("_foreach_"):
            rows = zip(*(arg if isinstance(arg, list | tuple) else [arg] * len(args[0]) for arg in args), strict=True)
            results = [call_aten(name.removeprefix("_foreach_"), *row, **kwargs) for row in rows]
            return None if info.in_place else results
        if info.in_place and not args[0].is_sparse and name in ("add_", "sub_"):
            return _scatter(*args[:2])
        result = _compute(context, name.removesuffix("_"), info, args, kwargs)
        if not info.in_place:
            return result
        if name == "add_" and not context.in_backward:
            context.note("A sparse sum, such as SGD's momentum, can grow with every step. Two steps are counted.")
        args[0].data = result
        return args[0]


def _compute(context: TraceContext, name: str, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    first, operands = args[0], [arg for arg in args if isinstance(arg, Tensor) and arg.dim()]
    if name == "clone" and _is_being_stored(first):
        indices, values = inner_tensors(first)
        return sparse_tensor(indices, values, first.shape, first.is_coalesced())
    if name in _ON_VALUES and len(operands) == 1 and first.is_sparse:
        indices, values = inner_tensors(first)
        options = {key: value for key, value in kwargs.items() if key != "layout"}
        values = call_aten(name, values, *args[1:], **options)
        return sparse_tensor(indices.clone(), values, first.shape, first.is_coalesced())
    if name in ("add", "sub") and len(operands) == 2:
        return _concatenate(*operands) if first.is_sparse else _scatter(first.clone(), args[1])
    if name in _PRODUCTS and not (operands[-2].is_sparse and operands[-1].is_sparse):
        return _multiply(operands[-2], operands[-1], through_zeros=name == "mm")
    kernels: dict[str, Callable[[], Tensor]] = {
        "_coalesce": lambda: _coalesce(context, first),
        "sparse_mask": lambda: _gather(first, args[1]),
        "t": lambda: _transpose(first),
        "_to_dense": lambda: _scatter(inner_tensors(first)[1].new_zeros(first.shape), first),
        "zero": lambda: _resized(first, 0),
        "_embedding_bag_backward": lambda: _bag_gradient(bind(info.op, args, kwargs)),
    }
    if name not in kernels:
        raise Untraceable("this op is not modelled for sparse tensors")
    return kernels[name]()


def _is_being_stored(gradient: Tensor) -> bool:
    """Whether this clone is of a first gradient, which autograd keeps as it is except under a dispatch mode."""
    # Nodes that write `.grad` all have the largest possible number.
    storing = (running_node_number() or 0) > next_node_number()
    return storing and all(part.is_contiguous() for part in inner_tensors(gradient))


def _scatter(dense: Tensor, sparse: Tensor) -> Tensor:
    """Add into a dense tensor. That takes no memory, but its contents are no longer known."""
    values = inner_tensors(sparse)[1]
    return dense.add_(values.flatten()[0]) if values.numel() and values.is_contiguous() else dense


def _concatenate(left: Tensor, right: Tensor) -> Tensor:
    """A sum has room for the entries of both, and few of them merge unless both are sorted."""
    indices, values = zip(inner_tensors(left), inner_tensors(right), strict=True)
    return sparse_tensor(torch.cat(indices, 1), torch.cat(values), left.shape, False)


def _multiply(left: Tensor, right: Tensor, through_zeros: bool) -> Tensor:
    dense = right if left.is_sparse else left
    stages = [dense.new_empty((left.size(0), right.size(1))) for _ in range(1 + through_zeros)]
    # So that the product counts as depending on whatever the dense operand does.
    return stages[-1].copy_(dense[:1, :1]) if dense.numel() else stages[-1]


def _coalesce(context: TraceContext, tensor: Tensor) -> Tensor:
    """The result keeps room for every entry, however many of them merge."""
    indices, values = inner_tensors(tensor)
    sizes = tensor.shape[: tensor.sparse_dim()]
    merged, sums = indices.clone(), values.clone(memory_format=torch.contiguous_format)
    sorting = indices.new_empty((3, indices.size(1)))  # Sorted positions, their order, and the range that it permutes.
    real, contents = context.read(indices)
    count = min(indices.size(1), sizes.numel())
    if not contents.guessed:
        with context.paused():
            strides = torch.tensor([sizes[dim + 1 :].numel() for dim in range(len(sizes))])[:, None]
            distinct = (real * strides).sum(0).unique() // strides % torch.tensor(sizes)[:, None]
        count = distinct.size(1)
        merged[:, :count].copy_(distinct)
    del sorting
    return sparse_tensor(merged[:, :count], sums[:count], tensor.shape, True)


def _gather(dense: Tensor, mask: Tensor) -> Tensor:
    """It picks the entries out, and then multiplies them by the mask's (SparseBinaryOpIntersectionKernel.cpp)."""
    indices = inner_tensors(mask)[0]
    picked = dense[tuple(indices)]
    return sparse_tensor(indices.clone(), picked.clone(), mask.shape, mask.is_coalesced())


def _transpose(matrix: Tensor) -> Tensor:
    """A copy, although the op is a view for dense tensors. Rows of indices are swapped through a third."""
    indices, values = inner_tensors(matrix)
    stages = [indices.flip(0), values.clone(), torch.empty_like(indices[0])]
    return sparse_tensor(stages[0], stages[1], matrix.shape[::-1], False)


def _resized(tensor: Tensor, count: int) -> Tensor:
    indices, values = inner_tensors(tensor)
    parts = indices.new_empty((indices.size(0), count)), values.new_empty((count, *values.shape[1:]))
    return sparse_tensor(*parts, tensor.shape, False)


def _bag_gradient(arguments: dict[str, Any]) -> Tensor:
    """Each index gets a copy of its bag's gradient (EmbeddingBag.cpp, _embedding_bag_sparse_backward)."""
    gradient, indices = arguments["grad"], arguments["indices"]
    rows = gradient[:1].expand(indices.numel(), -1).clone(memory_format=torch.contiguous_format)
    return call_aten(
        "embedding_sparse_backward", rows, indices, arguments["num_weights"], arguments["padding_idx"], False
    )


def accumulate(context: TraceContext, weights: Iterable[Tensor], batches: int) -> None:
    """Turn each sparse gradient of one batch into that of `batches` others, which are not rehearsed.

    A sparse gradient grows with every batch. Real batches differ, so each is assumed to reach other rows.
    """
    with no_torch_function():
        for weight in weights:
            if weight.grad is None or not weight.grad.is_sparse:
                continue
            indices, values = inner_tensors(weight.grad)
            shape, rows = (batches * values.size(0), *values.shape[1:]), weight.size(0)
            with context.uncounted():
                shifts = [int(rows * _GOLDEN_RATIO * (index + 1)) for index in range(batches)]
                indices = torch.cat([indices + shift for shift in shifts], 1)
                indices[0].remainder_(rows)
                values = values[:1].clone().expand(shape)
            weight.grad = None
            with context.placing(True):
                weight.grad = sparse_tensor(indices.clone(), values.contiguous(), weight.shape, False)
