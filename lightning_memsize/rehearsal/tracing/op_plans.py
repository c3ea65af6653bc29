"""What an op allocates for given shapes. Worked out once on the meta device, then reused by every identical layer."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from lightning_memsize._compat.torch_dispatch import Op, run_kernel, tree_leaves, tree_map_only
from lightning_memsize.records.notes import Note
from lightning_memsize.records.target import Target
from lightning_memsize.rehearsal.kernels import bind
from lightning_memsize.rehearsal.kernels.layouts import is_dense
from lightning_memsize.rehearsal.kernels.pointwise import real_strides
from lightning_memsize.rehearsal.kernels.registry import (
    DECOMPOSITIONS,
    OUTPUTS,
    POINTWISE,
    SCRATCH,
    CompositeRule,
    OpCall,
    Output,
    OutputRule,
    ScratchRule,
    ScratchStep,
    Temporary,
)
from lightning_memsize.rehearsal.kernels.unknown import omission_for
from lightning_memsize.rehearsal.tracing.composite_kernels import KernelFollower
from lightning_memsize.rehearsal.tracing.deferred import Layout
from lightning_memsize.rehearsal.tracing.op_info import OpInfo

META = torch.device("meta")


class NewTensor(NamedTuple):
    """Stands, in a plan's result, for the op's n-th new tensor."""

    position: int


class InputTensor(NamedTuple):
    """Stands, in a plan's result, for the n-th tensor among the op's arguments."""

    position: int


class OpPlan(NamedTuple):
    """What an op returns and allocates, for all calls with the same `signature`."""

    result_template: Any
    """What the op returns, with a NewTensor or an InputTensor in place of each tensor."""
    layouts: tuple[Layout, ...]
    """The layouts of the op's new tensors."""
    steps: tuple[ScratchStep, ...]
    """Every allocation and free, in order. A Temporary appears twice: where it is allocated, and where it is freed."""
    resized: tuple[tuple[int, Layout], ...] = ()
    """The position among the input tensors, and the new layout, of each `out=` argument that the op resizes."""
    flops: int = 0
    makes_integers: bool = False
    """Some new tensor has a dtype that is not floating-point."""


class _Rules(NamedTuple):
    """What is known of an op's kernel on the target. `kernels/registry.py` describes the kinds of rule."""

    scratch: ScratchRule | None
    outputs: OutputRule | None
    decomposition: CompositeRule | None
    """A rule that writes the kernel in other ops."""
    portable_key: str | None
    """The dispatch key of torch's own kernel in other ops, if that is to be followed for want of any rule."""


def signature(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Return a hashable key for everything in `value` that shapes can depend on, and add its tensors to `tensors`.

    This function runs for each argument of each op, so the most common types come first.
    """
    kind = type(value)
    if kind is tuple or kind is list:
        return tuple([signature(item, tensors) for item in value])
    if kind is int or value is None:
        return value
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        if value.layout is not torch.strided:
            return None  # An op on a sparse tensor gets no plan.
        return (value.shape, value.stride(), value.dtype)
    if kind is dict:
        return tuple([(key, signature(item, tensors)) for key, item in value.items()])
    if kind is float or kind is bool:
        return (kind, value)  # 1, 1.0 and True are equal as keys, yet promote dtypes differently.
    return value


def fill_template(template: Any, new_tensors: list[torch.Tensor], inputs: list[torch.Tensor]) -> Any:
    """Return a plan's `result_template` with the tensors of one call in it."""
    kind = type(template)
    if kind is NewTensor:
        return new_tensors[template.position]
    if kind is InputTensor:
        return inputs[template.position]
    if kind is tuple or kind is list:
        return kind(fill_template(item, new_tensors, inputs) for item in template)
    return template


class OpPlanner:
    """Works out the OpPlan for each call of an op, and caches it.

    A plan comes from running the op on meta tensors, in one of two ways. A kernel that is written in other ops is
    followed op by op, and each of those is planned in turn. That kernel is a decomposition rule of ours or, on CUDA and
    for an op without any rule, torch's own. For any other op, the outputs come from its `outputs` rule or from torch's
    meta kernel, and its temporaries and workspaces from its `scratch` rule.
    """

    def __init__(self, target: Target, note: Callable[[Note], None]) -> None:
        self._target = target
        self._note = note
        self._plans: dict[Any, OpPlan] = {}
        self._infos: dict[int, OpInfo] = {}
        """Each op's OpInfo, by the op's id. Hashing the op itself would run Python code."""

    def info(self, op: Op) -> OpInfo:
        """Return the op's OpInfo, which is the same object at every call."""
        info = self._infos.get(id(op))
        if info is None:
            info = OpInfo(op)
            self._infos[id(op)] = info
        return info

    def plan(
        self, info: OpInfo, arguments_key: Any, args: tuple[Any, ...], kwargs: dict[str, Any], decompose: bool = True
    ) -> OpPlan:
        """Return the plan for a call, where `arguments_key` holds the `signature` of its arguments.

        Without `decompose`, the op's kernel is not followed even if it is written in other ops.
        """
        # An op without a dtype argument follows the default, and an RNN keeps its workspace only for backward.
        key = (info, arguments_key, decompose, torch.get_default_dtype(), torch.is_grad_enabled())
        plan = self._plans.get(key)
        if plan is None:
            plan = self._new_plan(info, args, kwargs, decompose)
            self._plans[key] = plan
        return plan

    def _new_plan(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], decompose: bool) -> OpPlan:
        if omission := omission_for(info.name, self._target):
            self._note(omission)
        rules = self._rules_for(info, decompose)
        may_take_scratch = rules.scratch or rules.decomposition or rules.portable_key
        if info.is_in_place and not may_take_scratch:
            template = InputTensor(0) if info.schema.returns else None
            return OpPlan(template, layouts=(), steps=())

        args, kwargs, inputs = _on_meta(info, args, kwargs)
        shapes_before = [tensor.shape for tensor in inputs]
        call = OpCall(info.name, bind(info.op, args, kwargs), self._target, self._note)

        followed = None
        if rules.decomposition:
            followed = self._follow_decomposition(rules.decomposition, info.op, call, args, kwargs)
        elif rules.portable_key and inputs:
            followed = self._follow_portable_kernel(rules.portable_key, info.op, args, kwargs)
        result, steps = followed or _apply_rules(info, rules, call, args, kwargs)

        written = tree_leaves([call[name] for _, name in info.schema.written])
        has_true_storages = followed is not None or rules.outputs is not None
        template, layouts = _describe_result(result, inputs, written, has_true_storages)
        if layouts and not info.schema.written:
            layouts[0] = _with_real_strides(layouts[0], info, call)
        resized = []
        for position, tensor in enumerate(inputs):
            if tensor.shape != shapes_before[position]:
                resized.append((position, Layout.of(tensor)))
        return OpPlan(
            result_template=template,
            layouts=tuple(layouts),
            steps=_complete_steps(steps, len(layouts)),
            resized=tuple(resized),
            flops=_forward_flops(info, args, kwargs, result),
            makes_integers=not all(layout.dtype.is_floating_point for layout in layouts),
        )

    def _rules_for(self, info: OpInfo, decompose: bool) -> _Rules:
        kind = self._target.kind
        scratch = SCRATCH.get((kind, info.scratch_rule_name))
        if scratch is None and info.is_pointwise:
            scratch = SCRATCH.get((kind, POINTWISE))
        outputs = OUTPUTS.get((kind, info.name))
        if not decompose:
            return _Rules(scratch, outputs, decomposition=None, portable_key=None)

        decomposition = DECOMPOSITIONS.get((kind, info.name))
        has_rule = scratch or outputs or decomposition
        if has_rule or kind != "cuda":
            return _Rules(scratch, outputs, decomposition, portable_key=None)
        return _Rules(scratch, outputs, decomposition, info.portable_key)

    def _follow_decomposition(
        self, rule: CompositeRule, op: Op, call: OpCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, list[ScratchStep]]:
        """Return the result and the steps of a rule that writes the op's kernel in other ops."""
        follower = KernelFollower(self._run_inner_op)

        def proceed() -> Any:
            return follower.call_without_decomposing(op, args, kwargs)

        return follower.follow(lambda: rule(call, proceed))

    def _follow_portable_kernel(
        self, key: str, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, list[ScratchStep]] | None:
        """Return the result and the steps of torch's own kernel for the op, or None if it fails on meta tensors."""
        follower = KernelFollower(self._run_inner_op)
        try:
            return follower.follow(lambda: run_kernel(op, key, args, kwargs))
        except Exception:
            # The kernel may read values, which meta tensors lack. Only the op's outputs are counted then.
            return None

    def _run_inner_op(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], decompose: bool
    ) -> tuple[Any, list[torch.Tensor], tuple[ScratchStep, ...]]:
        """Run an op that another op's kernel calls, and return its result, the new tensors in that, and its steps."""
        info = self.info(op)
        inputs: list[torch.Tensor] = []
        args_key = signature(args, inputs)
        kwargs_key = signature(kwargs, inputs) if kwargs else None
        # Meta tensors stand for those on the device, so any others are the kernel's own on the host.
        is_on_device = kwargs.get("device") == META or any(tensor.is_meta for tensor in inputs)
        if info.is_view or not is_on_device or info.base_name in ("resize_", "resize_as_", "set_"):
            return op(*args, **kwargs), [], ()

        plan = self.plan(info, (args_key, kwargs_key), args, kwargs, decompose)
        for position, layout in plan.resized:
            element_count = layout.size_bytes // layout.dtype.itemsize
            inputs[position].resize_(element_count).as_strided_(layout.shape, layout.stride)
        new_tensors = [_meta_tensor(layout) for layout in plan.layouts]
        return fill_template(plan.result_template, new_tensors, inputs), new_tensors, plan.steps


def _with_real_strides(layout: Layout, info: OpInfo, call: OpCall) -> Layout:
    """Return the layout of an op's first result, with the strides that an elementwise kernel really gives it."""
    if len(layout.shape) < 3:
        return layout
    result = _meta_tensor(layout)
    if not is_dense(result):
        return layout
    return layout._replace(stride=real_strides(info.base_name, call.arguments, result, is_tagged=info.is_pointwise))


def _meta_tensor(layout: Layout) -> torch.Tensor:
    """Return a meta tensor whose storage has the layout's size, even if its shape needs less."""
    element_count = layout.size_bytes // layout.dtype.itemsize
    return torch.empty(element_count, dtype=layout.dtype, device=META).as_strided_(layout.shape, layout.stride)


def _on_meta(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], list[torch.Tensor]]:
    """Return the op's arguments for a call on the meta device, and a list of the tensors among them."""
    inputs: list[torch.Tensor] = []

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        meta_tensor = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)
        inputs.append(meta_tensor)
        return meta_tensor

    args, kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    kwargs = {keyword: value for keyword, value in kwargs.items() if keyword != "pin_memory"}
    is_factory = not inputs and "device" in bind(info.op, args, kwargs)
    if is_factory or "device" in kwargs:
        kwargs["device"] = META
    if "generator" in kwargs:
        kwargs["generator"] = None
    return args, kwargs, inputs


def _apply_rules(
    info: OpInfo, rules: _Rules, call: OpCall, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, list[ScratchStep]]:
    """Return the result of an op whose kernel is not followed, and the steps that its scratch rule gives."""
    if info.is_in_place:
        result = args[0] if info.schema.returns else None
    elif rules.outputs:
        result = rules.outputs(call)
    else:
        result = info.op(*args, **kwargs)

    if rules.scratch is None:
        return result, []
    finished_call = dataclasses.replace(call, name=info.scratch_rule_name, result=result)
    return result, list(rules.scratch(finished_call))


def _describe_result(
    result: Any, inputs: list[torch.Tensor], written: list[Any], has_true_storages: bool
) -> tuple[Any, list[Layout]]:
    """Return the template for an op's result on the meta device, and the layouts of the new tensors in it.

    `written` holds the arguments that the op writes to. `has_true_storages` says that the result's storages have the
    sizes of the real kernel's, which torch's meta kernels do not promise.
    """
    layouts: list[Layout] = []

    def describe(tensor: torch.Tensor) -> NewTensor | InputTensor:
        # A meta kernel may hand back its input where the real one copies, so only the schema is trusted.
        if any(tensor is argument for argument in written):
            input_ids = list(map(id, inputs))
            return InputTensor(input_ids.index(id(tensor)))
        layout = Layout.of(tensor)
        if has_true_storages:
            # A kernel may shrink a result, and then its storage stays large.
            layout = layout._replace(size_bytes=tensor.untyped_storage().nbytes())
        layouts.append(layout)
        return NewTensor(len(layouts) - 1)

    if isinstance(result, tuple):
        result = tuple(result)  # `fill_template` knows no named tuples.
    return tree_map_only(torch.Tensor, describe, result), layouts


def _complete_steps(steps: list[ScratchStep], output_count: int) -> tuple[ScratchStep, ...]:
    """Add what a rule leaves unsaid: outputs are allocated first, and temporaries are freed when the op ends."""
    # A rule may name more outputs than this call makes.
    steps = [step for step in steps if not isinstance(step, Output) or step.position < output_count]
    mentions = collections.Counter(steps)
    unnamed_outputs = [Output(position) for position in range(output_count) if Output(position) not in mentions]
    final_frees = [step for step in reversed(steps) if isinstance(step, Temporary) and mentions[step] == 1]
    return (*unnamed_outputs, *steps, *final_frees)


def _forward_flops(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """Return the floating-point operations of a call. An op of backward, or one without a formula, counts none."""
    if info.base_name.startswith("_scaled_dot_product") and not info.base_name.endswith("backward"):
        # torch has no formula for the CPU kernel, and some releases' formula refuses grouped queries.
        query, key, value = args[:3]
        score_count = query.shape[:-1].numel() * key.size(-2)
        return int(2 * score_count * (query.size(-1) + value.size(-1)))

    formula = flop_registry.get(info.op.overloadpacket)
    if formula is None or "backward" in info.name:
        return 0
    try:
        return int(formula(*args, **kwargs, out_val=result))
    except AssertionError:
        # Some formulas refuse shapes that their op takes, which is no reason to lose the estimate.
        return 0
