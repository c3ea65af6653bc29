"""Keeping each op whose results could be computed, so that `values.Evaluator` can run it if the step asks."""

from typing import Any

import torch

from lightning_memsize.rehearsal.tracing.hollow import Slot
from lightning_memsize.rehearsal.tracing.op_plans import OpInfo, OpPlan
from lightning_memsize.rehearsal.tracing.values import Call, Ref, Result, map_arguments

# They take only the shape of their tensor argument, so their result is known even if it is not.
_SHAPE_ONLY = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}
# GradScaler skips the optimizer step if this op raises its flag. Left alone, the flag says "no overflow".
_KEEP_VALUES = {"_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_"}


def remember(
    info: OpInfo,
    plan: OpPlan,
    tensors: list[torch.Tensor],
    slots: list[Slot],
    outputs: list[Slot],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """Set the value of the op's `outputs` and of what it writes to. `slots` are those of its `tensors`."""
    if info.base_name in _KEEP_VALUES:
        return
    if info.base_name in _SHAPE_ONLY:
        blank = torch.zeros((), dtype=args[0].dtype).expand(args[0].shape)
        if not any(isinstance(arg, torch.Tensor) for arg in args[1:]):
            outputs[0].value = Result(Call(info.op, (blank, *args[1:]), kwargs, [], plan.layouts, []), 0)
        return
    known = None not in [slot.value for slot in slots]
    if not (known or info.schema.written or plan.makes_integers):
        return
    written: list[torch.Tensor] = []
    for position, name in info.schema.written:
        argument = args[position] if position < len(args) else kwargs.get(name)
        written += argument if isinstance(argument, list | tuple) else [] if argument is None else [argument]
    # Of a result that depends on the weights, only the integers are worth deriving from made-up floats.
    dtypes = [layout.dtype for layout in plan.layouts] + [tensor.dtype for tensor in written]
    wanted = [known or not dtype.is_floating_point for dtype in dtypes]
    targets = outputs
    if written:
        by_tensor = dict(zip(map(id, tensors), slots, strict=True))
        targets = [*outputs, *(by_tensor[id(tensor)] for tensor in written)]
    call = None
    if any(wanted):
        refs = {id(tensor): Ref(tensor, slot.value) for tensor, slot in zip(tensors, slots, strict=True)}
        args, kwargs = map_arguments(torch.Tensor, lambda tensor: refs[id(tensor)], args, kwargs)
        call = Call(info.op, args, kwargs, list(refs.values()), plan.layouts, [refs[id(item)] for item in written])
    for position, slot in enumerate(targets):
        slot.value = Result(call, position) if call and wanted[position] else None
