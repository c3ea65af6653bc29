"""Ops on sparse COO tensors, such as the gradients of `Embedding(sparse=True)`.

A sparse tensor here is a real one over hollow indices and values, so its memory is that of its two parts. Each op is
written in dense ops on those, after aten/src/ATen/native/sparse/SparseTensor.cpp and SparseTensorMath.cpp.

Those dense ops are recorded, so they allocate what the real kernel does and in the same order. They need not compute
what it does. A variable that starts with an underscore holds a buffer for as long as the real kernel would.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_memsize._compat.torch_dispatch import call_aten, next_node_number, running_node_number
from lightning_memsize._compat.torch_tensors import inner_tensors, no_torch_function, sparse_tensor
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.rehearsal.kernels import bind
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.op_info import OpInfo
from lightning_memsize.rehearsal.tracing.values import LARGEST_BYTES

# These ops read or set only a tensor's description, so torch's own kernels can run them.
_METADATA_OPS = {
    "_nnz",
    "sparse_dim",
    "dense_dim",
    "_dimI",
    "_dimV",
    "is_coalesced",
    "_coalesced_",
    "is_same_size",
    "_indices",
    "_values",
    "indices",
    "values",
    "detach",
    "detach_",
    "alias",
    "_sparse_coo_tensor_with_dims_and_tensors",
    "_sparse_coo_tensor_with_dims",
}
# These ops change each stored value, and leave the positions alone.
_ELEMENTWISE_OPS = {"clone", "_to_copy", "mul", "div", "neg", "abs", "sqrt", "pow"}
_MATRIX_PRODUCT_OPS = {"mm", "addmm", "_sparse_addmm"}
_ONLY_COO = "of the sparse layouts, only COO is modelled"
# The multiples of this number, modulo one, are spread evenly.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def handles(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor]) -> bool:
    """Return whether this call takes or makes a sparse tensor, and so must go to `run`."""
    if info.name == "_embedding_bag_backward":
        return bool(bind(info.op, args, kwargs)["sparse"])
    makes_sparse = info.name.startswith("_sparse_coo") or info.base_name == "_to_sparse"
    return makes_sparse or any(tensor.layout is not torch.strided for tensor in inputs)


def run(context: TraceContext, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the result of an op that takes or makes a sparse tensor, and count what it allocates."""
    if info.base_name in _METADATA_OPS:
        return info.op(*args, **kwargs)
    if any(isinstance(arg, Tensor) and arg.layout not in (torch.strided, torch.sparse_coo) for arg in args):
        raise Untraceable(_ONLY_COO)
    if context.target.gpu:
        context.note("Sparse ops are counted as a CPU runs them, without the buffers of cuSPARSE.")

    with context.recorder:
        if info.base_name.startswith("_foreach_"):
            return _run_foreach(info, args, kwargs)
        if info.is_in_place:
            return _run_in_place(context, info, args, kwargs)
        return _new_result(context, info, args, kwargs)


def _run_foreach(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | None:
    """Run a foreach op as one plain op for each element of its lists."""
    plain_name = info.base_name.removeprefix("_foreach_")
    length = len(args[0])
    argument_lists = [arg if isinstance(arg, list | tuple) else [arg] * length for arg in args]
    results = [call_aten(plain_name, *plain_args, **kwargs) for plain_args in zip(*argument_lists, strict=True)]
    return None if info.is_in_place else results


def _run_in_place(context: TraceContext, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Run an op in place. A sparse tensor gets the new indices and values that the op's plain form would make."""
    destination = args[0]
    if not destination.is_sparse and info.base_name in ("add_", "sub_"):
        return _add_into_dense(destination, args[1])
    result = _new_result(context, info, args, kwargs)
    if info.base_name == "add_" and not context.in_backward:
        context.note("A sparse sum, such as SGD's momentum, can grow with every step. Two steps are counted.")
    destination.data = result
    return destination


def _new_result(context: TraceContext, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Return the op's result as a new tensor, even if the op works in place."""
    name = info.base_name.removesuffix("_")
    first = args[0]
    operands = [arg for arg in args if isinstance(arg, Tensor) and arg.dim() > 0]

    if name == "clone" and _is_being_stored(first):
        indices, values = inner_tensors(first)
        return sparse_tensor(indices, values, first.shape, first.is_coalesced())
    if name in _ELEMENTWISE_OPS and len(operands) == 1 and first.is_sparse:
        return _apply_to_values(name, first, args[1:], kwargs)
    if name in ("add", "sub") and len(operands) == 2:
        if first.is_sparse:
            return _add_sparse(*operands)
        return _add_into_dense(first.clone(), args[1])
    if name in _MATRIX_PRODUCT_OPS:
        left, right = operands[-2:]
        if not (left.is_sparse and right.is_sparse):
            return _matrix_product(left, right, adds_to_zeros=name == "mm")
    if name == "_coalesce":
        return _coalesce(context, first)
    if name == "sparse_mask":
        return _sparse_mask(first, args[1])
    if name == "t":
        return _transpose(first)
    if name == "_to_sparse" and not first.is_sparse:
        return _from_dense(first, bind(info.op, args, kwargs))
    if name == "_to_dense":
        return _to_dense(first)
    if name == "zero":
        return _without_entries(first)
    if name == "_embedding_bag_backward":
        return _embedding_bag_gradient(bind(info.op, args, kwargs))
    raise Untraceable("this op is not modelled for sparse tensors")


def _is_being_stored(gradient: Tensor) -> bool:
    """Return whether autograd is cloning a first gradient, which it keeps as it is except under a dispatch mode."""
    node = running_node_number()
    # Nodes that write `.grad` all have the largest possible number.
    writes_grad = node is not None and node > next_node_number()
    return writes_grad and all(part.is_contiguous() for part in inner_tensors(gradient))


def _apply_to_values(name: str, tensor: Tensor, other_args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Return a sparse tensor with a copy of the indices, and the named op's result for the values."""
    indices, values = inner_tensors(tensor)
    dense_kwargs = {keyword: value for keyword, value in kwargs.items() if keyword != "layout"}
    new_values = call_aten(name, values, *other_args, **dense_kwargs)
    return sparse_tensor(indices.clone(), new_values, tensor.shape, tensor.is_coalesced())


def _add_into_dense(dense: Tensor, sparse: Tensor) -> Tensor:
    """Add a sparse tensor into a dense one, which takes no memory."""
    _, values = inner_tensors(sparse)
    if values.numel() > 0 and values.is_contiguous():
        # This makes the dense tensor's contents depend on the values, and so unknown if those are.
        return dense.add_(values.flatten()[0])
    return dense


def _add_sparse(left: Tensor, right: Tensor) -> Tensor:
    """Return the sum of two sparse tensors, with room for the entries of both. Few merge unless both are sorted."""
    left_indices, left_values = inner_tensors(left)
    right_indices, right_values = inner_tensors(right)
    indices = torch.cat((left_indices, right_indices), 1)
    values = torch.cat((left_values, right_values))
    return sparse_tensor(indices, values, left.shape, coalesced=False)


def _matrix_product(left: Tensor, right: Tensor, adds_to_zeros: bool) -> Tensor:
    """Return the product of a sparse and a dense matrix. With `adds_to_zeros`, a matrix of zeros is made first."""
    dense = right if left.is_sparse else left
    shape = (left.size(0), right.size(1))
    _zeros = dense.new_empty(shape) if adds_to_zeros else None
    product = dense.new_empty(shape)
    if dense.numel() > 0:
        # This makes the product count as depending on whatever the dense operand does.
        product.copy_(dense[:1, :1])
    return product


def _coalesce(context: TraceContext, tensor: Tensor) -> Tensor:
    """Return the tensor with one entry for each position. The result keeps room for every entry, however many merge."""
    indices, values = inner_tensors(tensor)
    entry_count = indices.size(1)
    sparse_shape = tensor.shape[: tensor.sparse_dim()]
    new_indices = indices.clone()
    new_values = values.clone(memory_format=torch.contiguous_format)
    # The three rows are the sorted positions, their order, and the range that the order permutes.
    _sort_buffers = indices.new_empty((3, entry_count))

    real_indices, contents = context.read(indices)
    if contents.guessed:
        count = min(entry_count, sparse_shape.numel())
    else:
        with context.paused():
            distinct = _distinct_positions(real_indices, sparse_shape)
        count = distinct.size(1)
        new_indices[:, :count].copy_(distinct)
    del _sort_buffers
    return sparse_tensor(new_indices[:, :count], new_values[:count], tensor.shape, coalesced=True)


def _distinct_positions(indices: Tensor, shape: torch.Size) -> Tensor:
    """Return the distinct columns of a real tensor of COO indices into this shape, in order."""
    strides = torch.tensor([shape[dim + 1 :].numel() for dim in range(len(shape))])[:, None]
    sizes = torch.tensor(shape)[:, None]
    flat_positions = (indices * strides).sum(0).unique()
    return flat_positions // strides % sizes


def _sparse_mask(dense: Tensor, mask: Tensor) -> Tensor:
    """Return the dense tensor's entries at the positions of a sparse mask.

    The kernel picks the entries out, and then multiplies them by the mask's (SparseBinaryOpIntersectionKernel.cpp).
    """
    indices, _ = inner_tensors(mask)
    picked = dense[tuple(indices)]
    return sparse_tensor(indices.clone(), picked.clone(), mask.shape, mask.is_coalesced())


def _transpose(matrix: Tensor) -> Tensor:
    """Return a transposed copy, although the op makes a view of a dense tensor."""
    indices, values = inner_tensors(matrix)
    new_indices = indices.flip(0)
    new_values = values.clone()
    _swap_buffer = torch.empty_like(indices[0])  # The two rows of indices are swapped through a third.
    return sparse_tensor(new_indices, new_values, matrix.shape[::-1], coalesced=False)


def _from_dense(dense: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Return a dense tensor's entries that are not zero (../TensorConversions.cpp, dense_to_sparse)."""
    if arguments.get("layout") not in (None, torch.sparse_coo):
        raise Untraceable(_ONLY_COO)
    sparse_dims = arguments.get("sparse_dim", dense.dim() - (arguments.get("dense_dim") or 0))
    if sparse_dims == 0:
        raise Untraceable("a sparse tensor with no sparse dimension is not modelled")
    # Such a tensor's values are not kept. Taking all to be entries would refuse runs that fit many times over.
    if dense.nbytes > LARGEST_BYTES:
        raise Untraceable("the shape of its result depends on a tensor too large to compute")

    positions = dense.nonzero().t()
    if sparse_dims == dense.dim():
        indices = positions.clone()
    else:
        # The kernel finds the distinct leading coordinates with `unique`, which copies them and makes two more rows.
        positions.new_empty((sparse_dims + 2, positions.size(1)))
        indices = dense.flatten(sparse_dims).any(-1).nonzero().t()
    picked = dense[tuple(indices)]
    return sparse_tensor(indices, picked.clone(), dense.shape, coalesced=True)


def _to_dense(tensor: Tensor) -> Tensor:
    _, values = inner_tensors(tensor)
    return _add_into_dense(values.new_zeros(tensor.shape), tensor)


def _without_entries(tensor: Tensor) -> Tensor:
    """Return a sparse tensor of the same shape that is all zeros, and so has no entries."""
    indices, values = inner_tensors(tensor)
    no_indices = indices.new_empty((indices.size(0), 0))
    no_values = values.new_empty((0, *values.shape[1:]))
    return sparse_tensor(no_indices, no_values, tensor.shape, coalesced=False)


def _embedding_bag_gradient(arguments: dict[str, Any]) -> Tensor:
    """Return the sparse gradient of an EmbeddingBag's weight.

    Each index gets a copy of its bag's gradient (EmbeddingBag.cpp, _embedding_bag_sparse_backward).
    """
    indices = arguments["indices"]
    rows = arguments["grad"][:1].expand(indices.numel(), -1).clone(memory_format=torch.contiguous_format)
    scales_by_frequency = False
    return call_aten(
        "embedding_sparse_backward",
        rows,
        indices,
        arguments["num_weights"],
        arguments["padding_idx"],
        scales_by_frequency,
    )


def accumulate(context: TraceContext, weights: Iterable[Tensor], batches: int) -> None:
    """Replace each sparse gradient of one batch by the sum of those of `batches` others, which are not rehearsed.

    Under gradient accumulation, a sparse gradient grows with every batch.
    """
    with no_torch_function():
        for weight in weights:
            if weight.grad is None or not weight.grad.is_sparse:
                continue
            with context.uncounted():
                indices, values = _repeated_entries(weight.grad, batches)
            weight.grad = None  # The old gradient is freed before the new one is allocated.
            with context.placing(True):
                weight.grad = sparse_tensor(indices.clone(), values.contiguous(), weight.shape, coalesced=False)


def _repeated_entries(gradient: Tensor, batches: int) -> tuple[Tensor, Tensor]:
    """Return indices and values with `batches` times the gradient's entries, which share no storage with it.

    Real batches differ, so each is assumed to reach other rows.
    """
    indices, values = inner_tensors(gradient)
    row_count = gradient.size(0)
    shifts = [int(row_count * _GOLDEN_RATIO * (batch + 1)) for batch in range(batches)]
    all_indices = torch.cat([indices + shift for shift in shifts], 1)
    all_indices[0].remainder_(row_count)
    all_values = values[:1].clone().expand((batches * values.size(0), *values.shape[1:]))
    return all_indices, all_values
