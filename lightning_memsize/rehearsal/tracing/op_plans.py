"""What an op allocates for given shapes. Worked out once on the meta device, then reused by every identical layer."""

import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from lightning_memsize._compat.torch_dispatch import (
    Op,
    parameters_of,
    portable_key,
    run_kernel,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from lightning_memsize.records.notes import Note
from lightning_memsize.records.target import Target
from lightning_memsize.rehearsal.kernels import bind, short_name
from lightning_memsize.rehearsal.kernels.registry import (
    OUTPUTS,
    POINTWISE,
    SCRATCH,
    SPELLED,
    OpCall,
    Output,
    ScratchStep,
    Temporary,
)
from lightning_memsize.rehearsal.kernels.unknown import omission_for
from lightning_memsize.rehearsal.tracing.composite_kernels import Accountant
from lightning_memsize.rehearsal.tracing.values import Layout

META = torch.device("meta")
# They alias their input without saying so in their schema.
_HIDDEN_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_reshape_alias"}
# Their portable kernels only allocate the result, or go on to pick a backend by the device of their arguments.
_NEVER_SPELLED = re.compile(r"(_to_copy|clone|copy_|_?convolution.*|_foreach_.*|_fused_.*|new_.*|.*_like|empty.*)")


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

    @functools.cached_property
    def portable_key(self) -> str | None:
        return (
            None if self.op.namespace != "aten" or _NEVER_SPELLED.fullmatch(self.base_name) else portable_key(self.op)
        )

    @functools.cached_property
    def rule_name(self) -> str:
        """An `out=` overload has the scratch memory of the overload that makes its own outputs."""
        if not self.schema.has_out:
            return self.name
        inputs = [*parameters_of(self.op)][: -len(self.schema.written)]
        siblings = (getattr(self.op.overloadpacket, name) for name in self.op.overloadpacket.overloads())
        return next((short_name(op) for op in siblings if [*parameters_of(op)] == inputs), self.name)


class Fresh(NamedTuple):
    """In a plan's result: the n-th new tensor."""

    position: int


class Given(NamedTuple):
    """In a plan's result: the n-th tensor among the arguments."""

    position: int


class OpPlan(NamedTuple):
    result: Any
    layouts: tuple[Layout, ...]
    steps: tuple[ScratchStep, ...]
    """Every allocation and free in order. A Temporary appears twice."""
    resized: tuple[tuple[int, Layout], ...] = ()
    """`out=` arguments that the op gives another shape."""
    flops: int = 0
    makes_integers: bool = False


def signature(value: Any, tensors: list[torch.Tensor]) -> Any:
    """A hashable key for everything in `value` that shapes can depend on. Appends its tensors to `tensors`."""
    kind = type(value)
    if kind is tuple or kind is list:
        return tuple([signature(item, tensors) for item in value])
    if kind is int or value is None:
        return value
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return (value.shape, value.stride(), value.dtype) if value.layout is torch.strided else None
    if kind is dict:
        return tuple([(key, signature(item, tensors)) for key, item in value.items()])
    # 1, 1.0 and True are equal as keys, yet promote dtypes differently.
    return (kind, value) if kind is float or kind is bool else value


def to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


class OpPlanner:
    def __init__(self, target: Target, note: Callable[[Note], None]) -> None:
        self._target, self._note = target, note
        self._plans: dict[Any, OpPlan] = {}
        self._infos: dict[int, OpInfo] = {}

    def info(self, op: Op) -> OpInfo:
        # By its id, since an op is hashed in Python.
        return self._infos.get(id(op)) or self._infos.setdefault(id(op), OpInfo(op))

    def plan(self, info: OpInfo, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any], spell: bool = True) -> OpPlan:
        # An op without a dtype argument follows the default, and an RNN keeps its workspace only for backward.
        key = (info, key, spell, torch.get_default_dtype(), torch.is_grad_enabled())
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = self._work_out(info, args, kwargs, spell)
        return plan

    def _work_out(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], spell: bool) -> OpPlan:
        if omission := omission_for(info.name, self._target):
            self._note(omission)
        kind = self._target.kind
        scratch = SCRATCH.get((kind, info.rule_name)) or (SCRATCH.get((kind, POINTWISE)) if info.is_pointwise else None)
        rule, spelling = OUTPUTS.get((kind, info.name)), SPELLED.get((kind, info.name)) if spell else None
        portable = info.portable_key if spell and kind == "cuda" and not (scratch or rule or spelling) else None
        if info.in_place and not (scratch or spelling or portable):
            return OpPlan(Given(0) if info.schema.returns else None, (), ())

        args, kwargs, given = _on_meta(info, args, kwargs)
        shapes = [tensor.shape for tensor in given]
        call = OpCall(info.name, bind(info.op, args, kwargs), self._target, self._note)
        steps: list[ScratchStep] | None = None
        if spelling:
            books = Accountant(self._run_inside)
            result, steps = books.follow(lambda: spelling(call, lambda: books.unspelled(info.op, args, kwargs)))
        elif portable and given:
            # It may read values, which meta tensors lack. Only its outputs are counted then.
            with contextlib.suppress(Exception):
                result, steps = Accountant(self._run_inside).follow(lambda: run_kernel(info.op, portable, args, kwargs))
        keeps_storage = rule is not None or steps is not None
        if steps is None:
            if info.in_place:
                result = args[0] if info.schema.returns else None
            else:
                result = rule(call) if rule else info.op(*args, **kwargs)
            steps = list(scratch(dataclasses.replace(call, name=info.rule_name, result=result))) if scratch else []

        layouts: list[Layout] = []
        written = tree_leaves([call[name] for _, name in info.schema.written])

        def describe(tensor: torch.Tensor) -> Fresh | Given:
            # A meta kernel may hand back its input where the real one copies, so only trust the schema.
            if any(tensor is item for item in written):
                return Given(next(index for index, item in enumerate(given) if item is tensor))
            layout = Layout.of(tensor)
            # A kernel may shrink a result, and then its storage stays large.
            layouts.append(layout._replace(size_bytes=tensor.untyped_storage().nbytes()) if keeps_storage else layout)
            return Fresh(len(layouts) - 1)

        template = tree_map_only(torch.Tensor, describe, tuple(result) if isinstance(result, tuple) else result)
        formula = flop_registry.get(info.op.overloadpacket)
        return OpPlan(
            template,
            tuple(layouts),
            _complete(steps, len(layouts)),
            tuple((index, Layout.of(item)) for index, item in enumerate(given) if item.shape != shapes[index]),
            _flops(info, formula, args, kwargs, result),
            not all(layout.dtype.is_floating_point for layout in layouts),
        )

    def _run_inside(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], spell: bool
    ) -> tuple[Any, list[torch.Tensor], tuple[ScratchStep, ...]]:
        """An op that another's kernel calls on meta tensors: its result, the new tensors in that, and its steps."""
        info = self.info(op)
        given: list[torch.Tensor] = []
        key = (signature(args, given), signature(kwargs, given) if kwargs else None)
        on_host = kwargs.get("device") != META and not any(tensor.is_meta for tensor in given)
        if info.is_view or on_host or info.base_name in ("resize_", "resize_as_", "set_"):
            return op(*args, **kwargs), [], ()
        plan = self.plan(info, key, args, kwargs, spell)
        for index, layout in plan.resized:
            given[index].resize_(layout.size_bytes // layout.dtype.itemsize).as_strided_(layout.shape, layout.stride)
        fresh = [
            torch.empty(size_bytes // dtype.itemsize, dtype=dtype, device=META).as_strided_(shape, stride)
            for shape, stride, dtype, size_bytes in plan.layouts
        ]
        return filled(plan.result, fresh, given), fresh, plan.steps


def filled(template: Any, fresh: list[torch.Tensor], given: list[torch.Tensor]) -> Any:
    """A plan's result with tensors in it."""
    kind = type(template)
    if kind is Fresh or kind is Given:
        return (fresh if kind is Fresh else given)[template.position]
    if kind is tuple or kind is list:
        return kind(filled(item, fresh, given) for item in template)
    return template


def _on_meta(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], list[torch.Tensor]]:
    """The arguments on the meta device, and the tensors among them."""
    given: list[torch.Tensor] = []

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        given.append(to_meta(tensor))
        return given[-1]

    args, kwargs = tree_map_only(torch.Tensor, convert, (args, kwargs))
    kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"}
    if "device" in kwargs or (not given and "device" in bind(info.op, args, kwargs)):
        kwargs["device"] = META
    if "generator" in kwargs:
        kwargs["generator"] = None
    return args, kwargs, given


def _complete(steps: list[ScratchStep], outputs: int) -> tuple[ScratchStep, ...]:
    """Add what a rule leaves unsaid: outputs come first, and temporaries go when the op ends."""
    steps = [step for step in steps if not isinstance(step, Output) or step.position < outputs]
    counts = collections.Counter(steps)
    first = [Output(index) for index in range(outputs) if Output(index) not in counts]
    last = [step for step in reversed(steps) if isinstance(step, Temporary) and counts[step] == 1]
    return (*first, *steps, *last)


def _flops(info: OpInfo, formula: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    if info.base_name.startswith("_scaled_dot_product") and not info.base_name.endswith("backward"):
        # torch has no formula for the CPU kernel, and some releases' formula refuses grouped queries.
        query, key, value = args[:3]
        return int(2 * query.shape[:-1].numel() * key.size(-2) * (query.size(-1) + value.size(-1)))
    if formula is None or "backward" in info.name:
        return 0
    try:
        return int(formula(*args, **kwargs, out_val=result))
    except AssertionError:  # Some refuse shapes that their op takes, which is no reason to lose the estimate.
        return 0
