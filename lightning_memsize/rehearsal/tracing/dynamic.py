"""Ops whose result, or its shape, depends on the contents of a tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import Op, aten_op, tree_map_only
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.rehearsal.kernels import bind
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import Slot, slot_of
from lightning_memsize.rehearsal.tracing.op_plans import OpInfo
from lightning_memsize.rehearsal.tracing.source_lines import current_line
from lightning_memsize.rehearsal.tracing.values import (
    LARGEST_BYTES,
    Call,
    Layout,
    Ref,
    Result,
    Source,
    Value,
    map_arguments,
)

aten = torch.ops.aten

_MASKS = (torch.bool, torch.uint8)
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_UNIQUE = {"_unique", "_unique2", "unique_consecutive"}
# Composite ops whose C++ body reads these arguments through a pointer, and not through an op.
_READ_DIRECTLY = {
    "_pad_packed_sequence": ("batch_sizes",),
    "_pack_padded_sequence_backward": ("batch_sizes",),
    "lstm.data": ("batch_sizes",),
    "gru.data": ("batch_sizes",),
    "rnn_tanh.data": ("batch_sizes",),
    "rnn_relu.data": ("batch_sizes",),
    "tensor_split.tensor_indices_or_sections": ("tensor_indices_or_sections",),
    "ctc_loss.Tensor": ("input_lengths", "target_lengths"),
}


def applies(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> bool:
    if info.base_name in _INDEXING:
        return info.base_name == "index" and any(item is not None and item.dtype in _MASKS for item in args[1])
    if info.name == "_ctc_loss":  # Tagged as dynamic, but its lengths are plain integers.
        return False
    return info.reads_values or info.name == "_pack_padded_sequence"


def run(context: TraceContext, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if info.name == "nonzero":
        return _nonzero(context, args[0])
    if info.name == "index.Tensor":
        return _index(context, args[0], args[1])
    if info.name == "masked_select":
        tensor, mask = torch.broadcast_tensors(*args) if args[0].shape != args[1].shape else args
        return _index(context, tensor, [mask])
    if info.name == "equal" and all(isinstance(each, torch.nn.Parameter) for each in args):
        # This is how BaseFinetuning asks whether an optimizer has a weight already.
        return context.slot(args[0]) is context.slot(args[1])
    if info.name == "allclose":
        with context.recording, torch.no_grad():  # For the temporaries that it makes.
            torch.isclose(*args, **kwargs)
    if info.name == "_pack_padded_sequence":
        return _pack(context, *args)
    if info.base_name in _UNIQUE and context.slot(args[0]).value is None:
        return _unique(context, info, bind(info.op, args, kwargs))
    return run_for_real(context, info, args, kwargs)


def _new(
    context: TraceContext,
    like: torch.Tensor,
    value: Value | None,
    beside: torch.Tensor,
    name: str,
    guessed_rows: int = 0,
) -> torch.Tensor:
    layout = Layout.of(like)
    tensor, slot = context.ledger.hollow(layout, value)
    slot.guessed_rows = guessed_rows
    if context.lands_on_target([context.slot(beside)]):
        context.ledger.allocate(slot, layout, name, current_line())
    return tensor


def _nonzero(context: TraceContext, mask: torch.Tensor) -> torch.Tensor:
    real, contents = context.read(mask)
    ref = Ref(mask, context.slot(mask).value)
    inputs = [ref]
    unknown = contents.storage is None or contents.thresholded or ref.value is None
    if contents.guessed:
        context.note_guessed_shapes()
    if unknown:
        real, inputs = torch.ones((), dtype=torch.bool).expand(mask.shape), []
    count = mask.numel() if unknown else int(real.count_nonzero())
    like = torch.empty((mask.dim(), count), dtype=torch.int64, device="meta").t()
    call = Call(aten.nonzero.default, (real if unknown else ref,), {}, inputs, (Layout.of(like),), [])
    if unknown and contents.guessed:
        call.guessed = True
        context.full_selections.setdefault(count, 0)
    return _new(context, like, Result(call, 0), mask, "nonzero", count if contents.guessed else 0)


def guessed_rows(info: OpInfo, tensors: list[torch.Tensor], slots: list[Slot], shape: tuple[int, ...]) -> int:
    """The length in an output's `shape` that comes from a guessed length among the inputs, or 0."""
    lengths = [0]
    for tensor, slot in zip(tensors, slots, strict=True):
        rows = slot.guessed_rows
        if rows and rows not in tensor.shape:  # A view that merges it with other dimensions.
            rows = next((size for size in tensor.shape if size % slot.guessed_rows == 0), 0)
        if rows and info.base_name == "cat" and tensor.dim() == len(shape):
            rows = shape[tensor.shape.index(rows)]
        if rows in shape:
            lengths.append(rows)
    return max(lengths)


def keep_samples_apart(context: TraceContext, permutation: torch.Tensor) -> None:
    """Have successive shuffles of a selection in which everything passed start at opposite ends.

    Selections that really exclude each other, as positives and negatives do, are the same here. Random samples of
    them would overlap, and their union would be too small.
    """
    count = len(permutation)
    if count in context.full_selections:
        order = torch.arange(count, dtype=permutation.dtype)
        order = order.flip(0) if context.full_selections[count] % 2 else order
        context.full_selections[count] += 1
        context.slot(permutation).value = Source(order, Layout.of(order))


def _index(context: TraceContext, tensor: torch.Tensor, indices: list[torch.Tensor | None]) -> torch.Tensor:
    """As the real kernel does it: each mask becomes the positions of its True elements."""
    positions: list[torch.Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in _MASKS
        positions += _nonzero(context, index).unbind(1) if index is not None and is_mask else [index]
    with context.recording:
        return aten.index.Tensor(tensor, positions)


def _pack(context: TraceContext, padded: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[Any, ...]:
    real = context.read(lengths)[0]
    # Left real, because RNN kernels read it through a pointer.
    batch_sizes = (real[None, :] > torch.arange(int(real.max()))[:, None]).sum(1)
    like = torch.empty((int(real.sum()), *padded.shape[2:]), dtype=padded.dtype, device="meta")
    ref = Ref(padded, context.slot(padded).value)
    op = aten_op("_pack_padded_sequence")
    assert op is not None
    value = ref.value and Result(Call(op, (ref, real, batch_first), {}, [ref], (Layout.of(like),), []), 0)
    return _new(context, like, value, padded, "pack_padded_sequence"), batch_sizes


def _unique(context: TraceContext, info: OpInfo, arguments: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    """The outputs of `unique` for values that depend on the weights, which may all differ."""
    context.note_guessed_shapes()
    tensor = arguments["self"]
    flat = arguments.get("dim") is None
    values = torch.empty(tensor.numel() if flat else tensor.shape, dtype=tensor.dtype, device="meta")
    inverse_shape = (tensor.shape if flat else tensor.size(arguments["dim"])) if arguments["return_inverse"] else 0
    counts = (tensor.numel() if flat else tensor.size(arguments["dim"])) if arguments.get("return_counts") else 0
    extras = [torch.empty(shape, dtype=torch.int64, device="meta") for shape in (inverse_shape, counts)]
    return tuple(_new(context, like, None, tensor, "unique") for like in (values, *extras)[: info.schema.returns])


def can_run_for_real(info: OpInfo, tensors: list[torch.Tensor]) -> bool:
    """Whether the kernel is known to have no side effects, and its tensors are small."""
    small = all(tensor.untyped_storage().nbytes() <= LARGEST_BYTES for tensor in tensors)
    return info.op.namespace in ("aten", "torchvision") and small and bool(tensors) and not info.schema.written


def run_for_real(context: TraceContext, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the CPU kernel on the arguments' contents, to learn its answer or the shapes of its results."""
    if info.schema.written:
        raise Untraceable("the shape of its `out=` argument depends on values")
    tensors: list[torch.Tensor] = []
    guessed = False

    def real(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal guessed
        data, contents = context.read(tensor)
        if contents.storage is None and tensor.numel() * tensor.element_size() > LARGEST_BYTES:
            if info.schema.returns != 1 or torch.Tag.data_dependent_output not in info.op.tags:
                raise Untraceable("the shape of its result depends on a tensor too large to compute")
            data = data.flatten()[:1] if data.is_contiguous() else data[(0,) * data.dim()]
        if contents.rounded and info.base_name == "repeat_interleave":
            raise Untraceable("its length is predicted by the model, and has no upper bound")
        tensors.append(tensor)
        guessed |= contents.guessed
        context.branched |= contents.thresholded and context.evaluator.overruled and tensor.numel() == 1
        return data

    args, kwargs = map_arguments(torch.Tensor, real, args, kwargs)
    if guessed and info.base_name in ("allclose", "equal") and args[0].is_floating_point():
        # Made-up values cannot tell an assertion that holds from a loop that has yet to converge.
        context.branched = True
        return context.evaluator.thresholds_pass and (info.base_name == "allclose" or args[0].shape == args[1].shape)
    if guessed and info.name == "torchvision::nms":
        args = (*args[:2], 1.0)  # No box suppresses another.
    result = info.op(*args, **kwargs)

    def hollow(data: torch.Tensor) -> torch.Tensor:
        if guessed and info.reads_values:
            context.note_guessed_shapes()
        known = not (guessed and data.is_floating_point())
        return _new(context, data, Source(data, Layout.of(data)) if known else None, tensors[0], info.base_name)

    return result if isinstance(result, int | float) else tree_map_only(torch.Tensor, hollow, result)


def direct_readers(context: TraceContext) -> dict[Op, Callable[..., Any]]:
    """Kernels, for `kernels.device_rules`, that hand such ops real tensors in place of hollow ones."""

    def kernel(op: Op, names: tuple[str, ...], proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = bind(op, args, kwargs)
        for name in names:
            with context.paused():
                if slot_of(arguments[name]) is not None:
                    arguments[name] = context.read(arguments[name])[0].contiguous()
        context.real_integers = op is aten_op("_pad_packed_sequence")
        try:
            return proceed(**arguments)
        finally:
            context.real_integers = False

    ops = {aten_op(name): names for name, names in _READ_DIRECTLY.items()}
    return {op: functools.partial(kernel, op, names) for op, names in ops.items() if op is not None}
