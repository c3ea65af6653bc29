"""The dispatch mode that takes the place of every kernel: it makes hollow outputs and records what they would cost."""

from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import (
    DispatchMode,
    Op,
    dense_kernel,
    is_inferring_shapes,
    next_node_number,
    run_kernel,
    running_node_number,
)
from lightning_memsize._compat.torch_tensors import (
    intercepts_dispatch,
    is_view,
    no_torch_function,
)
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.records.trace import Alloc, Block, Free, NeedsWorkspace
from lightning_memsize.rehearsal.kernels.registry import Output, Temporary, Workspace
from lightning_memsize.rehearsal.tracing import dynamic, sparse
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.foreign import Foreign, run_in_place_of_a_kernel
from lightning_memsize.rehearsal.tracing.hollow import Slot, slot_of
from lightning_memsize.rehearsal.tracing.op_plans import META, Fresh, OpInfo, OpPlan, OpPlanner, filled, signature
from lightning_memsize.rehearsal.tracing.remembering import remember
from lightning_memsize.rehearsal.tracing.source_lines import current_line
from lightning_memsize.rehearsal.tracing.values import Call, Layout, Result

# Backward formulas run these in place on a fresh tensor of zeros, except under a dispatch mode.
_REALLY_IN_PLACE = {"index_put", "scatter", "scatter_add", "index_add", "masked_scatter"}
_COLLECTIVES = ("c10d::", "_c10d_functional")
# Asked in this order whether an op is theirs, before its outputs are worked out from shapes alone.
_HANDLERS = (sparse, dynamic)


class Recorder(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, context: TraceContext, watchdog: Watchdog) -> None:
        super().__init__()
        self._context, self._ledger = context, context.ledger
        self._planner = OpPlanner(context.target, context.note)
        self._watchdog, self._foreign = watchdog, Foreign(context)
        self._node: int | None = None
        self._node_sources: dict[int | None, str] = {}
        self._workspaces = context.workspaces
        context.recording, context.on_progress = self, watchdog.restart

    def __torch_dispatch__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_inferring_shapes():
            return op(*args, **kwargs)
        if not isinstance(op, Op):
            return run_in_place_of_a_kernel(self._context, dense_kernel(op), args, kwargs)
        if types and any(map(intercepts_dispatch, types)):
            return self._foreign.run_subclass(op, args, kwargs)
        info = self._planner.info(op)
        if info.schema.composite:  # Only under inference mode, which skips the level that splits these up.
            with self:
                return run_kernel(op, "CompositeImplicitAutograd", args, kwargs)
        self._watchdog.count_op()
        self._ledger.settle()
        if self._context.in_backward and (node := running_node_number()) != self._node:
            self._node = node
            if node is not None:
                self._context.on_node(node)
        try:
            if "::" in info.name and (result := self._foreign.run_op(info, args, kwargs)) is not NotImplemented:
                return result
            with no_torch_function():
                return self._dispatch(info, args, kwargs)
        except Exception as error:
            self._context.failed_ops.setdefault(str(error), op.name())
            raise

    def _dispatch(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, context = info.base_name, self._context
        if name == "lift_fresh":  # torch.tensor(...) has made a real tensor, and hands it over.
            on_target = context.target.kind != "cuda" or bool(context.placement)
            return context.adopt(args[0], context.counting and on_target)
        if name in ("resize_", "resize_as_"):
            return self._resize(args[0], torch.empty(args[1].shape if name == "resize_as_" else args[1], device="meta"))
        if info.is_view:  # Some copy a sparse tensor.
            return sparse.run(context, info, args, kwargs) if args[0].is_sparse else info.op(*args, **kwargs)
        if (kwargs and kwargs.get("device") == META) or name.startswith("profiler::"):
            return info.op(*args, **kwargs)
        if name.startswith(_COLLECTIVES):
            raise Untraceable("it communicates with other processes")
        if context.real_integers and name == "empty" and kwargs.get("dtype") is torch.int64:
            return info.op(*args, **kwargs)
        return self._run(info, args, kwargs)

    def _run(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors: list[torch.Tensor] = []
        key = (signature(args, tensors), signature(kwargs, tensors) if kwargs else None)
        for handler in _HANDLERS:
            if handler.applies(info, args, kwargs, tensors):
                return handler.run(self._context, info, args, kwargs)
        if info.is_foreach:
            # One by one, so that tensors of one shape share a plan and each keeps its own value.
            count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
            if count > 1 and not any(isinstance(arg, torch.Tensor) and arg.dim() for arg in args):
                rows = (
                    tuple(arg[at : at + 1] if isinstance(arg, list | tuple) else arg for arg in args)
                    for at in range(count)
                )
                return [self._run(info, row, kwargs)[0] for row in rows]
        try:
            plan = self._planner.plan(info, key, args, kwargs)
        except (NotImplementedError, RuntimeError):
            if not dynamic.can_run_for_real(info, tensors):
                raise
            return dynamic.run_for_real(self._context, info, args, kwargs)
        return self._carry_out(info, plan, tensors, args, kwargs)

    def _carry_out(
        self, info: OpInfo, plan: OpPlan, tensors: list[torch.Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        for index, layout in plan.resized:
            self._resize(tensors[index], torch.empty_strided(layout.shape, layout.stride, device="meta"))
        slots = [self._context.slot(tensor) for tensor in tensors]
        made = [self._ledger.hollow(layout) for layout in plan.layouts]
        remember(info, plan, tensors, slots, [slot for _, slot in made], args, kwargs)
        if self._context.guessed:
            for layout, (_, slot) in zip(plan.layouts, made, strict=True):
                slot.guessed_rows = dynamic.guessed_rows(info, tensors, slots, layout.shape)
            if info.base_name == "randperm" and made:
                dynamic.keep_samples_apart(self._context, made[0][0])
        if self._context.lands_on_target(slots):
            if not self._context.in_backward and self._ledger.category == "activations":
                self._context.flops += plan.flops
            since = len(self._ledger.events)
            self._allocate(info, plan, [slot for _, slot in made])
            if self._context.in_backward and made:
                self._watch_for_reuse(info, tensors, slots, made[0], since)
        result = plan.result
        if type(result) is Fresh:
            return made[0][0]
        return filled(result, [tensor for tensor, _ in made], tensors)

    def _allocate(self, info: OpInfo, plan: OpPlan, outputs: list[Slot]) -> None:
        if not plan.steps:
            return
        ledger = self._ledger
        if self._context.in_backward and not torch.is_grad_enabled():
            source = self._node_sources.get(self._node, "")
        else:  # Autograd has just made this op's node, if it needs one.
            source = current_line()
            self._node_sources.setdefault(next_node_number() - 1, source)
        category = ledger.category
        if self._context.in_backward and torch.is_grad_enabled():  # Recomputation, or a graph for a second backward.
            ledger.category = "activations"
        held: dict[Temporary, Block] = {}
        for step in plan.steps:
            if isinstance(step, Output):
                outputs[step.position].node = self._node if self._context.in_backward else None
                ledger.allocate(outputs[step.position], plan.layouts[step.position], info.base_name, source)
            elif not step.size_bytes:
                continue
            elif isinstance(step, Temporary):
                if step in held:
                    ledger.events.append(Free(held.pop(step)))
                else:
                    block = Block(step.size_bytes, "temporaries", ledger.module, info.base_name, source=source)
                    block.stream = ledger.stream
                    if step.optional:
                        block.category, block.optional = "workspace", True
                    held[step] = block
                    ledger.events.append(Alloc(block))
            else:
                self._use(step)
        ledger.category = category

    def _use(self, workspace: Workspace) -> None:
        # Each stream has a workspace of its own, and so does backward's thread.
        key, events = (workspace.library, self._context.in_backward, self._ledger.stream), self._ledger.events
        if (block := self._workspaces.get(key)) is None:
            block = self._workspaces[key] = Block(workspace.size_bytes, "workspace", name=workspace.library)
            events.append(Alloc(block))
        elif block not in self._context.workspaces_of_step:
            events.append(NeedsWorkspace(block))
        self._context.workspaces_of_step.add(block)

    def _watch_for_reuse(
        self, info: OpInfo, tensors: list[torch.Tensor], slots: list[Slot], made: tuple[torch.Tensor, Slot], since: int
    ) -> None:
        """Note a possible sum in place: autograd adds into a gradient that nothing else holds, except under a mode."""
        if not slots or (old := slots[0].block) is None or torch.is_grad_enabled():
            return
        summed = info.name == "add.Tensor" and slots[0].node != self._node and not is_view(tensors[0])
        scattered = info.base_name in _REALLY_IN_PLACE and slots[0].node == self._node
        if (summed or scattered) and made[1].block and old.size_bytes == made[1].block.size_bytes:
            self._ledger.maybe_in_place = (old, made[1], since)

    def _resize(self, tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        layout = Layout.of(torch.empty_strided(like.shape, like.stride(), dtype=tensor.dtype, device="meta"))
        if layout.size_bytes + tensor.storage_offset() * tensor.element_size() <= tensor.untyped_storage().nbytes():
            return tensor.as_strided_(layout.shape, layout.stride)
        old = slot_of(tensor)
        if old is None and tensor.numel():
            raise Untraceable("it resizes a tensor from outside the module")
        blank = Call(torch.ops.aten.zeros.default, (layout.shape,), {"dtype": layout.dtype}, [], (layout,), [])
        larger, slot = self._ledger.hollow(layout, Result(blank, 0))
        if self._context.lands_on_target([old] if old else []):
            self._ledger.allocate(slot, layout, "resize_", current_line())
        return tensor.set_(larger)  # type: ignore[call-overload]
