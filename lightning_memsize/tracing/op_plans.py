"""What an op allocates for given shapes. Worked out once on the meta device, then reused by every identical layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from lightning_memsize._compat.torch_dispatch import Op, schema_of, tree_map_only
from lightning_memsize.kernels import bind, short_name
from lightning_memsize.kernels.registry import OUTPUTS, POINTWISE, SCRATCH, OpCall, Output, ScratchStep, Temporary
from lightning_memsize.records.target import Target
from lightning_memsize.tracing.values import Layout

_META = torch.device("meta")
# They alias their input without saying so in their schema.
_HIDDEN_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_reshape_alias"}


class OpInfo:
    """What never changes about an op."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.name = short_name(op)
        self.base_name = self.name.partition(".")[0]
        self.schema = schema_of(op)
        self.is_view = op.is_view or torch.Tag.inplace_view in op.tags or self.base_name in _HIDDEN_VIEWS
        self.in_place = bool(self.schema.written) and self.schema.returns_written and not self.schema.has_out
        self.is_foreach = self.name.startswith("_foreach_") and not self.schema.written
        self.is_pointwise = torch.Tag.pointwise in op.tags
        self.reads_values = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})


class Fresh(NamedTuple):
    """In a plan's result: the n-th new tensor."""

    position: int


class Given(NamedTuple):
    """In a plan's result: the n-th tensor among the arguments."""

    position: int


class Plan(NamedTuple):
    result: Any
    layouts: tuple[Layout, ...]
    steps: tuple[ScratchStep, ...]
    """Every allocation and free in order. A Temporary appears twice."""
    resized: tuple[tuple[int, Layout], ...] = ()
    """`out=` arguments that the op gives another shape."""
    flops: int = 0


def signature(value: Any, tensors: list[torch.Tensor]) -> Any:
    """A hashable key for everything in `value` that shapes can depend on. Appends its tensors to `tensors`."""
    kind = type(value)
    if kind is tuple or kind is list:
        return tuple([signature(item, tensors) for item in value])
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return (value.shape, value.stride(), value.dtype) if value.layout is torch.strided else None
    if kind is dict:
        return tuple([(key, signature(item, tensors)) for key, item in value.items()])
    # 1, 1.0 and True are equal as keys, yet promote dtypes differently.
    return (kind, value) if kind is float or kind is bool else value


def to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


class Planner:
    def __init__(self, target: Target, note: Callable[[str], None]) -> None:
        self._target, self._note = target, note
        self._plans: dict[Any, Plan] = {}

    def plan(self, info: OpInfo, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
        # An op without a dtype argument follows the default, and an RNN keeps its workspace only for backward.
        key = (info, key, torch.get_default_dtype(), torch.is_grad_enabled())
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = self._work_out(info, args, kwargs)
        return plan

    def _work_out(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
        kind = self._target.kind
        scratch = SCRATCH.get((kind, info.name)) or (SCRATCH.get((kind, POINTWISE)) if info.is_pointwise else None)
        if info.in_place and scratch is None:
            return Plan(Given(0) if info.schema.returns else None, (), ())

        given: list[torch.Tensor] = []

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            given.append(to_meta(tensor))
            return given[-1]

        args, kwargs = tree_map_only(torch.Tensor, convert, (args, kwargs))
        kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"}
        if "device" in kwargs or (not given and "device" in bind(info.op, args, kwargs)):
            kwargs["device"] = _META
        if "generator" in kwargs:
            kwargs["generator"] = None
        shapes = [tensor.shape for tensor in given]
        arguments = bind(info.op, args, kwargs)
        rule = OUTPUTS.get((kind, info.name))
        if info.in_place:
            result = args[0] if info.schema.returns else None
        elif rule:
            result = rule(OpCall(info.name, arguments, self._target, self._note))
        else:
            result = info.op(*args, **kwargs)

        layouts: list[Layout] = []
        written = [arguments[name] for _, name in info.schema.written]

        def describe(tensor: torch.Tensor) -> Fresh | Given:
            # A meta kernel may hand back its input where the real one copies, so only trust the schema.
            if any(tensor is item for item in written):
                return Given(next(index for index, item in enumerate(given) if item is tensor))
            layout = Layout.of(tensor)
            # A rule may shrink a result as the kernel does, and then its storage stays large.
            layouts.append(layout._replace(size_bytes=tensor.untyped_storage().nbytes()) if rule else layout)
            return Fresh(len(layouts) - 1)

        template = tree_map_only(torch.Tensor, describe, tuple(result) if isinstance(result, tuple) else result)
        steps = list(scratch(OpCall(info.name, arguments, self._target, self._note, result))) if scratch else []
        formula = flop_registry.get(info.op.overloadpacket)
        return Plan(
            template,
            tuple(layouts),
            _complete(steps, len(layouts)),
            tuple((index, Layout.of(item)) for index, item in enumerate(given) if item.shape != shapes[index]),
            _flops(info, formula, args, kwargs, result),
        )


def _complete(steps: list[ScratchStep], outputs: int) -> tuple[ScratchStep, ...]:
    """Add what a rule leaves unsaid: outputs come first, and temporaries go when the op ends."""
    first = [Output(index) for index in range(outputs) if Output(index) not in steps]
    last = [step for step in reversed(steps) if isinstance(step, Temporary) and steps.count(step) == 1]
    return (*first, *steps, *last)


def _flops(info: OpInfo, formula: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    if info.base_name.startswith("_scaled_dot_product") and not info.base_name.endswith("backward"):
        # torch has no formula for the CPU kernel, and some releases' formula refuses grouped queries.
        query, key, value = args[:3]
        return int(2 * query.shape[:-1].numel() * key.size(-2) * (query.size(-1) + value.size(-1)))
    if formula is None or "backward" in info.name:
        return 0
    return int(formula(*args, **kwargs, out_val=result))
