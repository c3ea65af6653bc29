"""Ops whose result, or its shape, depends on the contents of a tensor.

The meta device cannot answer for these ops, so the contents of their inputs are computed. Where those depend on the
weights, the answer errs towards more memory: every element passes a mask, and all values differ.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import Op, aten_op, tree_map_only
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.rehearsal.kernels import bind
from lightning_memsize.rehearsal.kernels.cuda.sorting import allocate_as_unique
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.deferred import (
    CallResult,
    Contents,
    DeferredCall,
    Layout,
    RealData,
    TensorRef,
    Value,
    map_arguments,
)
from lightning_memsize.rehearsal.tracing.hollow import slot_of
from lightning_memsize.rehearsal.tracing.op_info import OpInfo
from lightning_memsize.rehearsal.tracing.source_lines import current_line
from lightning_memsize.rehearsal.tracing.values import LARGEST_BYTES

aten = torch.ops.aten

_MASK_DTYPES = (torch.bool, torch.uint8)
_INDEXED_WRITE_OPS = {"index_put", "index_put_", "_index_put_impl_"}
_UNIQUE_OPS = {"_unique", "_unique2", "unique_consecutive"}
_UNIQUE_ALONG_A_DIMENSION_OPS = {"unique_dim", "unique_dim_consecutive"}
# The C++ body of each of these composite ops reads the named arguments through a pointer, and not through an op.
_ARGUMENTS_READ_DIRECTLY = {
    "_pad_packed_sequence": ("batch_sizes",),
    "_pack_padded_sequence_backward": ("batch_sizes",),
    "lstm.data": ("batch_sizes",),
    "gru.data": ("batch_sizes",),
    "rnn_tanh.data": ("batch_sizes",),
    "rnn_relu.data": ("batch_sizes",),
    "tensor_split.tensor_indices_or_sections": ("tensor_indices_or_sections",),
    "ctc_loss.Tensor": ("input_lengths", "target_lengths"),
}


def handles(info: OpInfo, args: tuple[Any, ...]) -> bool:
    """Return whether this call needs the contents of its inputs, and so must go to `run`."""
    if info.base_name == "index":
        return any(index is not None and index.dtype in _MASK_DTYPES for index in args[1])
    if info.base_name in _INDEXED_WRITE_OPS:  # The result has the shape of the input, whatever a mask holds.
        return False
    if info.name == "_ctc_loss":  # The op is tagged as dynamic, but its lengths are plain integers.
        return False
    return info.reads_values or info.name == "_pack_padded_sequence"


def run(context: TraceContext, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the result of a call that `handles` has accepted, and count what it allocates."""
    if info.name == "nonzero":
        return _nonzero(context, args[0])
    if info.name == "index.Tensor":
        return _index(context, args[0], args[1])
    if info.name == "masked_select":
        return _masked_select(context, *args)
    if info.name == "_pack_padded_sequence":
        return _pack_padded_sequence(context, *args)
    if info.name == "equal" and all(isinstance(arg, torch.nn.Parameter) for arg in args):
        # This is how BaseFinetuning asks whether an optimizer has a weight already.
        return context.slot(args[0]) is context.slot(args[1])
    is_unique = info.base_name in _UNIQUE_OPS or info.base_name in _UNIQUE_ALONG_A_DIMENSION_OPS
    if is_unique and context.target.kind == "cuda" and context.on_target(args[0]):
        with context.recorder, torch.no_grad():
            allocate_as_unique(info.base_name, bind(info.op, args, kwargs))
    if info.base_name in _UNIQUE_OPS and context.slot(args[0]).value is None:
        return _unique_of_unknown_values(context, info, bind(info.op, args, kwargs))
    if info.name == "allclose":
        with context.recorder, torch.no_grad():
            torch.isclose(*args, **kwargs)  # This call only records the temporaries that the real kernel makes.
    return run_for_real(context, info, args, kwargs)


def _new_output(
    context: TraceContext,
    op_name: str,
    layout: Layout,
    value: Value | None,
    *,
    beside: torch.Tensor,
    guessed_length: int | None = None,
) -> torch.Tensor:
    """Return a new hollow tensor on the device of `beside`, counted as an output of the named op."""
    tensor, slot = context.ledger.new_tensor(layout, value)
    slot.guessed_length = guessed_length
    if context.lands_on_target([context.slot(beside)]):
        context.ledger.allocate(slot, layout, op_name, current_line())
    return tensor


def _contiguous_layout(shape: Any, dtype: torch.dtype) -> Layout:
    return Layout.of(torch.empty(shape, dtype=dtype, device="meta"))


def _nonzero(context: TraceContext, mask: torch.Tensor) -> torch.Tensor:
    """Return the positions of the mask's true elements. If those cannot be known, every element counts as true."""
    real_mask, contents = context.read(mask)
    if contents.guessed:
        context.note_guessed_shapes()
    ref = TensorRef(mask, context.slot(mask).value)
    assumes_all_true = contents.storage is None or contents.thresholded or ref.value is None

    count = mask.numel() if assumes_all_true else int(real_mask.count_nonzero())
    # The real kernel's result is laid out by columns.
    layout = Layout.of(torch.empty((mask.dim(), count), dtype=torch.int64, device="meta").t())
    if assumes_all_true:
        all_true = torch.ones((), dtype=torch.bool).expand(mask.shape)
        call = DeferredCall(aten.nonzero.default, (all_true,), {}, inputs=[], layouts=(layout,), written=[])
        if contents.guessed:
            call.guessed = True
            context.full_selection_shuffles.setdefault(count, 0)
    else:
        call = DeferredCall(aten.nonzero.default, (ref,), {}, inputs=[ref], layouts=(layout,), written=[])

    guessed_length = count if contents.guessed and count > 0 else None
    return _new_output(context, "nonzero", layout, CallResult(call, 0), beside=mask, guessed_length=guessed_length)


def _index(context: TraceContext, tensor: torch.Tensor, indices: list[torch.Tensor | None]) -> torch.Tensor:
    """Index a tensor as the real kernel does: each mask first becomes the positions of its true elements."""
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in _MASK_DTYPES:
            positions += _nonzero(context, index).unbind(1)
        else:
            positions.append(index)
    with context.recorder:
        return aten.index.Tensor(tensor, positions)


def _masked_select(context: TraceContext, tensor: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if tensor.shape != mask.shape:
        tensor, mask = torch.broadcast_tensors(tensor, mask)
    return _index(context, tensor, [mask])


def _pack_padded_sequence(
    context: TraceContext, padded: torch.Tensor, lengths: torch.Tensor, batch_first: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the packed data, and the number of sequences that reach each time step."""
    real_lengths, _ = context.read(lengths)
    time_steps = torch.arange(int(real_lengths.max()))
    # This tensor stays real, because RNN kernels read it through a pointer.
    batch_sizes = (real_lengths[None, :] > time_steps[:, None]).sum(1)

    layout = _contiguous_layout((int(real_lengths.sum()), *padded.shape[2:]), padded.dtype)
    ref = TensorRef(padded, context.slot(padded).value)
    value = None
    if ref.value is not None:
        op = aten_op("_pack_padded_sequence")
        assert op is not None
        call = DeferredCall(op, (ref, real_lengths, batch_first), {}, inputs=[ref], layouts=(layout,), written=[])
        value = CallResult(call, 0)
    return _new_output(context, "pack_padded_sequence", layout, value, beside=padded), batch_sizes


def _unique_of_unknown_values(
    context: TraceContext, info: OpInfo, arguments: dict[str, Any]
) -> tuple[torch.Tensor, ...]:
    """Return the outputs of `unique` for values that depend on the weights, and so may all differ."""
    context.note_guessed_shapes()
    tensor = arguments["self"]
    if arguments.get("dim") is None:
        unique_count = tensor.numel()
        values_shape = (unique_count,)
        inverse_shape = tensor.shape
    else:
        unique_count = tensor.size(arguments["dim"])
        values_shape = tensor.shape
        inverse_shape = (unique_count,)

    # An output that was not asked for is an empty tensor.
    layouts = [
        _contiguous_layout(values_shape, tensor.dtype),
        _contiguous_layout(inverse_shape if arguments["return_inverse"] else (0,), torch.int64),
        _contiguous_layout((unique_count,) if arguments.get("return_counts") else (0,), torch.int64),
    ]
    returned_layouts = layouts[: info.schema.returns]
    return tuple(_new_output(context, "unique", layout, None, beside=tensor) for layout in returned_layouts)


def can_run_for_real(info: OpInfo, inputs: list[torch.Tensor]) -> bool:
    """Return whether the op's kernel is known to have no side effects, and has inputs, all of them small."""
    if info.op.namespace not in ("aten", "torchvision") or info.schema.written or not inputs:
        return False
    return all(tensor.untyped_storage().nbytes() <= LARGEST_BYTES for tensor in inputs)


def run_for_real(context: TraceContext, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the op's CPU kernel on the contents of its inputs, to learn its answer or the shapes of its results.

    The tensors in the result are hollow.
    """
    if info.schema.written:
        raise Untraceable("the shape of its `out=` argument depends on values")
    inputs: list[torch.Tensor] = []
    guessed = False

    def to_real(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal guessed
        real, contents = _read_input(context, info, tensor)
        inputs.append(tensor)
        guessed |= contents.guessed
        return real

    def to_hollow(real: torch.Tensor) -> torch.Tensor:
        if real.layout is not torch.strided:
            raise Untraceable(f"its result has the layout {real.layout}, which is not modelled")
        if guessed and info.reads_values:
            context.note_guessed_shapes()
        layout = Layout.of(real)
        is_unknown = guessed and real.is_floating_point()
        value = None if is_unknown else RealData(real, layout)
        return _new_output(context, info.base_name, layout, value, beside=inputs[0])

    real_args, real_kwargs = map_arguments(torch.Tensor, to_real, args, kwargs)
    if guessed and info.base_name in ("allclose", "equal") and real_args[0].is_floating_point():
        return _guess_equality(context, info, real_args[0], real_args[1])
    if guessed and info.name == "torchvision::nms":
        boxes, scores = real_args[:2]
        real_args = (boxes, scores, 1.0)  # At this threshold, no box suppresses another.

    result = info.op(*real_args, **real_kwargs)
    if isinstance(result, int | float):
        return result
    return tree_map_only(torch.Tensor, to_hollow, result)


def _read_input(context: TraceContext, info: OpInfo, tensor: torch.Tensor) -> tuple[torch.Tensor, Contents]:
    """Return the real tensor that the op's kernel gets for this input, and the record of how it was computed."""
    real, contents = context.read(tensor)
    is_too_large = contents.storage is None and tensor.numel() * tensor.element_size() > LARGEST_BYTES
    if is_too_large:
        gives_one_answer = info.schema.returns == 1 and torch.Tag.data_dependent_output in info.op.tags
        if not gives_one_answer:
            raise Untraceable("the shape of its result depends on a tensor too large to compute")
        # All elements are taken to be the same, so the first stands for them.
        if real.is_contiguous():
            real = real.flatten()[:1]
        else:
            first_element = (0,) * real.dim()
            real = real[first_element]
    if contents.rounded and info.base_name == "repeat_interleave":
        raise Untraceable("its length is predicted by the model, and has no upper bound")
    if contents.thresholded and context.evaluator.has_overruled and tensor.numel() == 1:
        context.branched = True
    return real, contents


def _guess_equality(context: TraceContext, info: OpInfo, left: torch.Tensor, right: torch.Tensor) -> bool:
    """Return the answer of `allclose` or `equal` for placeholder floats.

    Placeholders cannot tell an assertion that holds from a loop that has yet to converge. So the answer follows
    `thresholds_pass`, and counts as a branch, which has the step rehearsed both ways.
    """
    context.branched = True
    if info.base_name == "equal" and left.shape != right.shape:
        return False
    return context.evaluator.thresholds_pass


def pointer_reading_kernels(context: TraceContext) -> dict[Op, Callable[..., Any]]:
    """Return kernels, for `kernels.device_rules`, for the ops that read an argument through a pointer.

    Each kernel hands its op real tensors for those arguments, since a hollow one would read as zeros.
    """
    kernels: dict[Op, Callable[..., Any]] = {}
    for op_name, argument_names in _ARGUMENTS_READ_DIRECTLY.items():
        op = aten_op(op_name)
        if op is not None:
            kernels[op] = functools.partial(_call_with_real_arguments, context, op, argument_names)
    return kernels


def _call_with_real_arguments(
    context: TraceContext,
    op: Op,
    argument_names: tuple[str, ...],
    proceed: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    arguments = bind(op, args, kwargs)
    with context.paused():
        for name in argument_names:
            if slot_of(arguments[name]) is not None:
                real, _ = context.read(arguments[name])
                arguments[name] = real.contiguous()
    # This op also writes the lengths that it returns through a pointer.
    context.makes_real_integers = op is aten_op("_pad_packed_sequence")
    try:
        return proceed(**arguments)
    finally:
        context.makes_real_integers = False
