"""Remembers each op whose results could be computed, so that `values.Evaluator` can run it if the step asks."""

from typing import Any

import torch

from lightning_memsize.rehearsal.tracing.deferred import CallResult, DeferredCall, TensorRef, map_arguments
from lightning_memsize.rehearsal.tracing.hollow import Slot
from lightning_memsize.rehearsal.tracing.op_info import OpInfo
from lightning_memsize.rehearsal.tracing.op_plans import OpPlan

# These ops take only the shape of their tensor argument, so their result is known even if that argument's value is not.
_SHAPE_ONLY_OPS = {
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "rand_like",
    "randn_like",
    "randint_like",
    "new_empty",
    "new_empty_strided",
    "new_zeros",
    "new_ones",
    "new_full",
}
# GradScaler skips the optimizer step if its check raises a flag. Left as it was, the flag says "no overflow".
_VALUE_KEEPING_OPS = {"_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_"}


def remember(
    info: OpInfo,
    plan: OpPlan,
    inputs: list[torch.Tensor],
    input_slots: list[Slot],
    output_slots: list[Slot],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """Set the value of each new tensor of an op, and of each tensor that the op writes to.

    A result gets a value if all of the op's `inputs` have one, or if it does not hold floats. Of what depends on the
    weights, only the integers and booleans are worth deriving from placeholders.

    This function runs for each op, so it is written out in one piece.
    """
    if info.base_name in _VALUE_KEEPING_OPS:
        return
    if info.base_name in _SHAPE_ONLY_OPS:
        if not any(isinstance(arg, torch.Tensor) for arg in args[1:]):
            stand_in = torch.zeros((), dtype=args[0].dtype).expand(args[0].shape)
            call = DeferredCall(info.op, (stand_in, *args[1:]), kwargs, [], plan.layouts, [])
            output_slots[0].value = CallResult(call, 0)
        return

    inputs_are_known = None not in [slot.value for slot in input_slots]
    if not (inputs_are_known or info.schema.written or plan.makes_integers):
        return  # This is the usual case: new floats that depend on the weights. Their slots start without a value.

    written: list[torch.Tensor] = []
    for position, name in info.schema.written:
        argument = args[position] if position < len(args) else kwargs.get(name)
        if isinstance(argument, list | tuple):
            written += argument
        elif argument is not None:
            written.append(argument)

    # A call's results are its new tensors, and then those that it writes to.
    result_slots = output_slots
    result_dtypes = [layout.dtype for layout in plan.layouts]
    if written:
        slots_by_id = dict(zip(map(id, inputs), input_slots, strict=True))
        result_slots = output_slots + [slots_by_id[id(tensor)] for tensor in written]
        result_dtypes += [tensor.dtype for tensor in written]

    gets_value = [inputs_are_known or not dtype.is_floating_point for dtype in result_dtypes]
    if not any(gets_value):
        for slot in result_slots:
            slot.value = None
        return

    refs = {id(tensor): TensorRef(tensor, slot.value) for tensor, slot in zip(inputs, input_slots, strict=True)}
    ref_args, ref_kwargs = map_arguments(torch.Tensor, lambda tensor: refs[id(tensor)], args, kwargs)
    written_refs = [refs[id(tensor)] for tensor in written]
    call = DeferredCall(info.op, ref_args, ref_kwargs, list(refs.values()), plan.layouts, written_refs)
    for position, slot in enumerate(result_slots):
        slot.value = CallResult(call, position) if gets_value[position] else None
