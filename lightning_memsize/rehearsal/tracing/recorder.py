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
from lightning_memsize._compat.torch_tensors import intercepts_dispatch, is_view, no_torch_function
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.records.trace import Alloc, Block, Free, NeedsWorkspace
from lightning_memsize.rehearsal.kernels.registry import Output, Temporary, Workspace
from lightning_memsize.rehearsal.tracing import dynamic, sparse
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.deferred import CallResult, DeferredCall, Layout
from lightning_memsize.rehearsal.tracing.foreign import ForeignOps, trace_in_place_of_kernel
from lightning_memsize.rehearsal.tracing.guessed_lengths import alternate_shuffles, inherited_guessed_length
from lightning_memsize.rehearsal.tracing.hollow import Slot, slot_of
from lightning_memsize.rehearsal.tracing.op_info import OpInfo
from lightning_memsize.rehearsal.tracing.op_plans import META, NewTensor, OpPlan, OpPlanner, fill_template, signature
from lightning_memsize.rehearsal.tracing.remembering import remember
from lightning_memsize.rehearsal.tracing.source_lines import current_line

# Backward formulas run these ops in place on a new tensor of zeros, except under a dispatch mode.
_SCATTERING_OPS = {"index_put", "scatter", "scatter_add", "index_add", "masked_scatter"}
_COLLECTIVE_PREFIXES = ("c10d::", "_c10d_functional")


class Recorder(DispatchMode):
    """Answers every op with hollow tensors, and writes down what the real kernel would have allocated.

    The recorder is a dispatch mode, so it sits below autograd and sees the ops of forward, backward and the optimizer
    alike. An ordinary op, such as `mm`, passes through these methods in turn:

    1. `__torch_dispatch__` notes which autograd node is running, and hands the ops and tensor classes of other
       packages to `ForeignOps`.
    2. `_dispatch` deals with the ops that need no plan. A view, for one, allocates nothing, so torch's own kernel runs.
    3. `_run` hands ops on sparse tensors to `sparse`, and those that read values to `dynamic`. For the others it asks
       the `OpPlanner` what the op allocates at these shapes.
    4. `_run_plan` makes the hollow outputs, and remembers how their contents could be computed.
    5. `_allocate` writes the plan's outputs, temporaries and workspaces to the ledger.

    The recorder never frees an output. That happens when the last reference to the output's storage goes.

    All of these methods run for each op. They are written out, since each further call slows every rehearsal.
    """

    supports_higher_order_operators = True

    def __init__(self, context: TraceContext, watchdog: Watchdog) -> None:
        super().__init__()
        self._context = context
        self._ledger = context.ledger
        self._watchdog = watchdog
        self._planner = OpPlanner(context.target, context.note)
        self._foreign_ops = ForeignOps(context)
        self._node: int | None = None
        """The number of the autograd node that was running at backward's latest op."""
        self._node_sources: dict[int | None, str] = {}
        """The user's line that made each autograd node, by the node's number. Backward's allocations name that line."""
        context.recorder = self
        context.on_progress = watchdog.restart

    def __torch_dispatch__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        context = self._context
        if is_inferring_shapes():
            return op(*args, **kwargs)
        if not isinstance(op, Op):  # A higher-order op, such as `torch.cond`.
            return trace_in_place_of_kernel(context, dense_kernel(op), args, kwargs)
        if types and any(map(intercepts_dispatch, types)):
            return self._foreign_ops.run_on_subclass(op, args, kwargs)

        info = self._planner.info(op)
        if info.schema.composite:
            # Such an op comes here only under inference mode, which skips the level that splits it into others.
            with self:
                return run_kernel(op, "CompositeImplicitAutograd", args, kwargs)

        self._watchdog.count_op()
        self._ledger.settle()
        if context.in_backward:
            node = running_node_number()
            if node != self._node:
                self._node = node
                if node is not None:
                    context.on_node(node)

        try:
            if "::" in info.name:  # The op is not aten's.
                result = self._foreign_ops.run_op(info, args, kwargs)
                if result is not NotImplemented:
                    return result
            with no_torch_function():
                result = self._dispatch(info, args, kwargs)
                if context.on_op is not None:
                    context.on_op(info, args, kwargs, result)
                return result
        except Exception as error:
            context.failed_ops.setdefault(str(error), op.name())
            raise

    def _dispatch(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of an op that needs no plan, or else pass the op on to `_run`."""
        name = info.base_name
        context = self._context
        if name == "lift_fresh":  # `torch.tensor(...)` has made a real tensor, and hands it over.
            on_target = context.target.kind != "cuda" or bool(context.new_tensors_on_target)
            return context.adopt(args[0], on_target=context.is_counting and on_target)
        if name == "resize_":
            return self._resize(args[0], torch.empty(args[1], device=META))
        if name == "resize_as_":
            return self._resize(args[0], torch.empty(args[1].shape, device=META))
        if info.is_view:
            if args[0].is_sparse:  # Some ops that view a dense tensor copy a sparse one.
                return sparse.run(context, info, args, kwargs)
            return info.op(*args, **kwargs)
        if kwargs and kwargs.get("device") == META:
            return info.op(*args, **kwargs)
        if name.startswith("profiler::"):
            return info.op(*args, **kwargs)
        if name.startswith(_COLLECTIVE_PREFIXES):
            raise Untraceable("it communicates with other processes")
        if context.makes_real_integers and name == "empty" and kwargs.get("dtype") is torch.int64:
            return info.op(*args, **kwargs)
        return self._run(info, args, kwargs)

    def _run(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the op's result: by its plan where shapes alone decide it, and otherwise from a handler."""
        inputs: list[torch.Tensor] = []
        args_key = signature(args, inputs)
        kwargs_key = signature(kwargs, inputs) if kwargs else None

        if sparse.handles(info, args, kwargs, inputs):
            return sparse.run(self._context, info, args, kwargs)
        if dynamic.handles(info, args):
            return dynamic.run(self._context, info, args, kwargs)
        if info.is_functional_foreach and _can_split_foreach(args):
            return self._run_foreach(info, args, kwargs)

        try:
            plan = self._planner.plan(info, (args_key, kwargs_key), args, kwargs)
        except (NotImplementedError, RuntimeError):
            # The op may have no meta kernel, or one that needs values.
            if not dynamic.can_run_for_real(info, inputs):
                raise
            return dynamic.run_for_real(self._context, info, args, kwargs)
        return self._run_plan(info, plan, inputs, args, kwargs)

    def _run_foreach(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """Run a foreach op on lists of one, so that tensors of one shape share a plan and each keeps its own value."""
        results = []
        for index in range(_foreach_length(args)):
            single_args = [arg[index : index + 1] if isinstance(arg, list | tuple) else arg for arg in args]
            results.append(self._run(info, tuple(single_args), kwargs)[0])
        return results

    def _run_plan(
        self, info: OpInfo, plan: OpPlan, inputs: list[torch.Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make the op's hollow outputs, count them if they are on the target device, and return the op's result."""
        context = self._context
        ledger = self._ledger
        for position, layout in plan.resized:
            self._resize(inputs[position], torch.empty_strided(layout.shape, layout.stride, device=META))

        input_slots = [context.slot(tensor) for tensor in inputs]
        outputs = []
        output_slots = []
        for layout in plan.layouts:
            output, output_slot = ledger.new_tensor(layout)
            outputs.append(output)
            output_slots.append(output_slot)
        remember(info, plan, inputs, input_slots, output_slots, args, kwargs)

        if context.has_read_placeholder:
            for layout, output_slot in zip(plan.layouts, output_slots, strict=True):
                output_slot.guessed_length = inherited_guessed_length(info, inputs, input_slots, layout.shape)
            if info.base_name == "randperm" and outputs:
                alternate_shuffles(context, outputs[0])

        if context.lands_on_target(input_slots):
            if not context.in_backward and ledger.category == "activations":
                context.flops += plan.flops
            first_event = len(ledger.events)
            self._allocate(info, plan, output_slots)
            if context.in_backward and outputs and inputs:
                self._note_possible_reuse(info, inputs[0], input_slots[0], output_slots[0], first_event)

        if type(plan.result_template) is NewTensor:
            return outputs[0]
        return fill_template(plan.result_template, outputs, inputs)

    def _allocate(self, info: OpInfo, plan: OpPlan, output_slots: list[Slot]) -> None:
        """Write the plan's allocations and frees to the ledger."""
        if not plan.steps:
            return
        ledger = self._ledger
        in_backward = self._context.in_backward
        # With gradients on, backward is recomputing a forward pass, or building a graph for a second backward.
        builds_graph_in_backward = in_backward and torch.is_grad_enabled()

        if in_backward and not builds_graph_in_backward:
            source = self._node_sources.get(self._node, "")
        else:
            source = current_line()
            # Autograd has just made this op's node, if the op needs one.
            self._node_sources.setdefault(next_node_number() - 1, source)

        outer_category = ledger.category
        if builds_graph_in_backward:
            ledger.category = "activations"
        live_temporaries: dict[Temporary, Block] = {}
        for step in plan.steps:
            if isinstance(step, Output):
                slot = output_slots[step.position]
                slot.node = self._node if in_backward else None
                ledger.allocate(slot, plan.layouts[step.position], info.base_name, source)
            elif step.size_bytes == 0:
                continue
            elif isinstance(step, Workspace):
                self._use_workspace(step)
            elif step in live_temporaries:
                ledger.events.append(Free(live_temporaries.pop(step)))
            else:
                block = Block(step.size_bytes, "temporaries", ledger.module, info.base_name, source=source)
                block.stream = ledger.stream
                if step.fallback_bytes:
                    block.category = "workspace"
                    block.name = f"{info.base_name} workspace"
                    block.fallback_bytes = step.fallback_bytes
                live_temporaries[step] = block
                ledger.events.append(Alloc(block))
        ledger.category = outer_category

    def _use_workspace(self, workspace: Workspace) -> None:
        """Allocate a library's workspace on its first use, and mark where each later step first needs it."""
        context = self._context
        # Each stream has a workspace of its own, and so does backward's thread.
        key = (workspace.library, context.in_backward, self._ledger.stream)
        block = context.workspaces.get(key)
        if block is None:
            block = Block(workspace.size_bytes, "workspace", name=workspace.library)
            context.workspaces[key] = block
            self._ledger.events.append(Alloc(block))
        elif block not in context.workspaces_of_step:
            self._ledger.events.append(NeedsWorkspace(block))
        context.workspaces_of_step.add(block)

    def _note_possible_reuse(
        self, info: OpInfo, first_input: torch.Tensor, input_slot: Slot, output_slot: Slot, first_event: int
    ) -> None:
        """Tell the ledger if a real backward might have run this op in place on its first input.

        Autograd does that in two cases, but never under a dispatch mode. It adds into a gradient from an earlier node
        that nothing else holds, and it scatters into zeros that the running node has made. `Ledger.settle` decides.
        """
        input_block = input_slot.block
        if input_block is None or torch.is_grad_enabled():
            return
        if input_slot.node == self._node:
            may_reuse_input = info.base_name in _SCATTERING_OPS
        else:
            may_reuse_input = info.name == "add.Tensor" and not is_view(first_input)
        output_block = output_slot.block
        if may_reuse_input and output_block is not None and output_block.size_bytes == input_block.size_bytes:
            self._ledger.maybe_in_place = (input_block, output_slot, first_event)

    def _resize(self, tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """Give `tensor` the shape and strides of `like`, with a new storage of zeros if its own is too small."""
        layout = Layout.of(torch.empty_strided(like.shape, like.stride(), dtype=tensor.dtype, device=META))
        needed_bytes = tensor.storage_offset() * tensor.element_size() + layout.size_bytes
        if needed_bytes <= tensor.untyped_storage().nbytes():
            return tensor.as_strided_(layout.shape, layout.stride)

        old_slot = slot_of(tensor)
        if old_slot is None and tensor.numel() > 0:
            raise Untraceable("it resizes a tensor from outside the module")
        zeros = DeferredCall(torch.ops.aten.zeros.default, (layout.shape,), {"dtype": layout.dtype}, [], (layout,), [])
        larger, slot = self._ledger.new_tensor(layout, CallResult(zeros, 0))
        input_slots = [] if old_slot is None else [old_slot]
        if self._context.lands_on_target(input_slots):
            self._ledger.allocate(slot, layout, "resize_", current_line())
        return tensor.set_(larger)  # type: ignore[call-overload]


def _foreach_length(args: tuple[Any, ...]) -> int:
    """Return the length that all the lists among a foreach op's arguments have."""
    return next(len(arg) for arg in args if isinstance(arg, list | tuple))


def _can_split_foreach(args: tuple[Any, ...]) -> bool:
    """Return whether a foreach op has several elements, and no tensor argument that holds a number for each."""
    if _foreach_length(args) <= 1:
        return False
    return not any(isinstance(arg, torch.Tensor) and arg.dim() > 0 for arg in args)
