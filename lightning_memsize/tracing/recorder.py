"""The dispatch mode that stands in for every kernel: it makes hollow outputs and records what they would cost."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import (
    DispatchMode,
    Op,
    next_node_number,
    real_kernels,
    run_kernel,
    running_node_number,
)
from lightning_memsize._compat.torch_tensors import (
    has_storage,
    inner_tensors,
    intercepts_dispatch,
    is_view,
    no_torch_function,
)
from lightning_memsize.isolation.sandbox import Untraceable, Watchdog
from lightning_memsize.kernels.registry import Output, Temporary
from lightning_memsize.records.target import Target
from lightning_memsize.records.trace import Alloc, Block, Free
from lightning_memsize.tracing import dynamic, sparse
from lightning_memsize.tracing.hollow import Layout, Ledger, Slot, slot_of
from lightning_memsize.tracing.op_plans import Fresh, Given, OpInfo, Plan, Planner, signature
from lightning_memsize.tracing.real_tensors import Outside
from lightning_memsize.tracing.remembering import remember
from lightning_memsize.tracing.source_lines import current_line
from lightning_memsize.tracing.values import Call, Contents, Evaluator, Ref, Result, Source, Value

# Backward formulas run these in place on a fresh tensor of zeros, except under a dispatch mode.
_REALLY_IN_PLACE = {"index_put", "scatter", "scatter_add", "index_add", "masked_scatter"}
_COLLECTIVES = ("c10d::", "_c10d_functional")


class Recorder(DispatchMode):
    def __init__(self, target: Target, note: Callable[[str], None], watchdog: Watchdog, *, generous: bool) -> None:
        super().__init__()
        self.target, self.note = target, note
        self.ledger = Ledger()
        self.outside = Outside(self.ledger, target)
        self.planner = Planner(target, note)
        self.evaluator = Evaluator(generous=generous)
        self.placement: bool | None = None
        """Whether new tensors go on the target device. None means that they follow their inputs."""
        self.real_integers = False
        """Give uninitialised integer tensors real memory, for a C++ function that fills them without an op."""
        self.in_backward = False
        self.on_node: Callable[[int], None] = lambda number: None
        self.flops = 0
        self.guessed = False
        self.branched = False
        """The step was given a single answer, as a branch asks for, that only holds for generous stand-ins."""
        self.full_selections: dict[int, int] = {}
        """By the length of each selection in which everything was assumed to pass, how often it was shuffled."""
        self.failed_ops: dict[str, str] = {}
        """The op that raised, by the message of its error."""
        self._counting = True
        self._watchdog = watchdog
        self._infos: dict[Op, OpInfo] = {}
        self._node: int | None = None
        self._node_sources: dict[int | None, str] = {}
        self._workspaces: set[tuple[str, bool]] = set()
        self._maybe_in_place: tuple[Block, Slot, int] | None = None

    def __torch_dispatch__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(map(intercepts_dispatch, types)):
            return NotImplemented
        info = self.info(op)
        if info.schema.composite:  # Only under inference mode, which skips the level that splits these up.
            with self:
                return run_kernel(op, "CompositeImplicitAutograd", args, kwargs)
        self._watchdog.count_op()
        self.settle()
        if self.in_backward and (node := running_node_number()) != self._node:
            self._node = node
            if node is not None:
                self.on_node(node)
        try:
            with no_torch_function():
                return self._dispatch(info, args, kwargs)
        except Exception as error:
            self.failed_ops[str(error)] = op.name()
            raise

    def _dispatch(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = info.base_name
        if name == "lift_fresh":  # torch.tensor(...) has made a real tensor, and hands it over.
            return self.adopt(args[0], self._counting and (self.target.kind != "cuda" or bool(self.placement)))
        if name in ("resize_", "resize_as_"):
            return self._resize(args[0], torch.empty(args[1].shape if name == "resize_as_" else args[1], device="meta"))
        if info.is_view and args[0].is_sparse:  # Some of these copy.
            return sparse.run(self, info, args, kwargs)
        if info.is_view or name.startswith("profiler::") or kwargs.get("device") == torch.device("meta"):
            return info.op(*args, **kwargs)
        if name.startswith(_COLLECTIVES):
            raise Untraceable("it communicates with other processes")
        if self.real_integers and name == "empty" and kwargs.get("dtype") is torch.int64:
            return info.op(*args, **kwargs)
        return self.run(info, args, kwargs)

    def run(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors: list[torch.Tensor] = []
        key = (signature(args, tensors), signature(kwargs, tensors) if kwargs else None)
        if sparse.applies(info, args, kwargs, tensors):
            return sparse.run(self, info, args, kwargs)
        if info.is_foreach:
            # One by one, so that tensors of one shape share a plan and each keeps its own value.
            columns = [arg if isinstance(arg, list | tuple) else None for arg in args]
            count = next(len(column) for column in columns if column is not None)
            rows = [
                tuple(arg if column is None else [column[index]] for arg, column in zip(args, columns, strict=True))
                for index in range(count)
            ]
            if len(rows) > 1 and not any(isinstance(arg, torch.Tensor) and arg.dim() for arg in args):
                return [self.run(info, row, kwargs)[0] for row in rows]
        if dynamic.applies(info, args):
            return dynamic.run(self, info, args, kwargs)
        try:
            plan = self.planner.plan(info, key, args, kwargs)
        except (NotImplementedError, RuntimeError):
            if not dynamic.can_run_for_real(info, tensors):
                raise
            return dynamic.run_for_real(self, info, args, kwargs)
        return self.carry_out(info, plan, tensors, args, kwargs)

    def carry_out(
        self, info: OpInfo, plan: Plan, tensors: list[torch.Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        for index, layout in plan.resized:
            self._resize(tensors[index], torch.empty_strided(layout.shape, layout.stride, device="meta"))
        slots = [self.slot(tensor) for tensor in tensors]
        made = [self.ledger.hollow(layout) for layout in plan.layouts]
        remember(info, plan, tensors, slots, [slot for _, slot in made], args, kwargs)
        if self.guessed:
            for layout, (_, slot) in zip(plan.layouts, made, strict=True):
                slot.guessed_rows = dynamic.guessed_rows(info, tensors, slots, layout.shape)
            if info.base_name == "randperm" and made:
                dynamic.keep_samples_apart(self, made[0][0])
        if self.lands_on_target(slots):
            if not self.in_backward and self.ledger.category == "activations":
                self.flops += plan.flops
            since = len(self.ledger.events)
            self._allocate(info, plan, [slot for _, slot in made])
            if self.in_backward and made:
                self._watch_for_reuse(info, tensors, slots, made[0], since)
        result = plan.result
        if type(result) is Fresh:
            return made[0][0]
        return _fill(result, [tensor for tensor, _ in made], tensors)

    def lands_on_target(self, inputs: list[Slot]) -> bool:
        if not self._counting:
            return False
        if self.placement is not None:
            return self.placement
        # A factory call that did not come through `Surface` is torch's own, beside a tensor that it was given.
        return self.target.kind != "cuda" or not inputs or any(slot.on_target for slot in inputs)

    def _allocate(self, info: OpInfo, plan: Plan, outputs: list[Slot]) -> None:
        if not plan.steps:
            return
        ledger = self.ledger
        if self.in_backward and not torch.is_grad_enabled():
            source = self._node_sources.get(self._node, "")
        else:  # Autograd has just made this op's node, if it needs one.
            source = current_line()
            self._node_sources.setdefault(next_node_number() - 1, source)
        category = ledger.category
        if self.in_backward and torch.is_grad_enabled():  # Recomputation, or a graph for a second backward.
            ledger.category = "activations"
        held: dict[Temporary, Block] = {}
        for step in plan.steps:
            if isinstance(step, Output):
                outputs[step.position].node = self._node if self.in_backward else None
                ledger.allocate(outputs[step.position], plan.layouts[step.position], info.base_name, source)
            elif not step.size_bytes:
                continue
            elif isinstance(step, Temporary):
                if step in held:
                    ledger.events.append(Free(held.pop(step)))
                else:
                    block = Block(step.size_bytes, "temporaries", ledger.module, info.base_name, source=source)
                    if step.optional:
                        block.category, block.optional = "workspace", True
                    held[step] = block
                    ledger.events.append(Alloc(block))
            elif (step.library, self.in_backward) not in self._workspaces:  # Backward has a thread of its own.
                self._workspaces.add((step.library, self.in_backward))
                ledger.events.append(Alloc(Block(step.size_bytes, "workspace", name=step.library)))
        ledger.category = category

    def _watch_for_reuse(
        self, info: OpInfo, tensors: list[torch.Tensor], slots: list[Slot], made: tuple[torch.Tensor, Slot], since: int
    ) -> None:
        """Autograd sums a gradient into one that nothing else holds, but under a dispatch mode it makes a new one."""
        if not slots or (old := slots[0].block) is None or torch.is_grad_enabled():
            return
        summed = info.name == "add.Tensor" and slots[0].node != self._node and not is_view(tensors[0])
        scattered = info.base_name in _REALLY_IN_PLACE and slots[0].node == self._node
        if (summed or scattered) and made[1].block and old.size_bytes == made[1].block.size_bytes:
            self._maybe_in_place = (old, made[1], since)

    def settle(self) -> None:
        """Decide whether the last op really ran in place, now that its input has had the chance to die."""
        if self._maybe_in_place is not None:
            self.ledger.reuse(*self._maybe_in_place)
            self._maybe_in_place = None

    def _resize(self, tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        layout = Layout.of(torch.empty_strided(like.shape, like.stride(), dtype=tensor.dtype, device="meta"))
        if layout.size_bytes + tensor.storage_offset() * tensor.element_size() <= tensor.untyped_storage().nbytes():
            return tensor.as_strided_(layout.shape, layout.stride)
        old = slot_of(tensor)
        if old is None and tensor.numel():
            raise Untraceable("it resizes a tensor from outside the module")
        blank = Call(torch.ops.aten.zeros.default, (layout.shape,), {"dtype": layout.dtype}, [], (layout,), [])
        larger, slot = self.ledger.hollow(layout, Result(blank, 0))
        if self.lands_on_target([old] if old else []):
            self.ledger.allocate(slot, layout, "resize_", current_line())
        return tensor.set_(larger)  # type: ignore[call-overload]

    def close(self) -> None:
        """Let go of the stand-in, and hand real tensors back as they were."""
        self.on_node = lambda number: None
        self._maybe_in_place = None
        self.outside.restore()

    def info(self, op: Op) -> OpInfo:
        return self._infos.get(op) or self._infos.setdefault(op, OpInfo(op))

    def slot(self, tensor: torch.Tensor) -> Slot:
        return slot_of(tensor) or self.outside.slot(tensor)

    def adopt(self, real: torch.Tensor, on_target: bool = False) -> torch.Tensor:
        """A hollow tensor with the contents of `real`, which may itself be hollow, or on the meta device."""
        layout = Layout.of(torch.empty_like(real, device="meta"))
        value: Value | None = None
        if (source := slot_of(real)) is None:
            value = None if real.is_meta else Source(real.detach(), layout)
        elif source.value is not None:
            ref = Ref(real, source.value)
            value = Result(Call(torch.ops.aten.clone.default, (ref,), {}, [ref], (layout,), []), 0)
        tensor, slot = self.ledger.hollow(layout, value)
        if on_target:
            self.ledger.allocate(slot, layout, "tensor", current_line())
        return tensor

    def read(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Contents]:
        """A real tensor with the contents of `tensor`. It must not be written to."""
        with self.paused():
            ref = Ref(tensor, self.slot(tensor).value)
            contents = self.evaluator.contents(ref)
            self.guessed |= contents.guessed
            return ref.over(contents), contents

    def on_target(self, tensor: torch.Tensor) -> bool:
        with no_torch_function():
            # What `torch.func` wraps has no storage to ask.
            return any(not has_storage(part) or self.slot(part).on_target for part in inner_tensors(tensor))

    @contextlib.contextmanager
    def placing(self, on_target: bool) -> Iterator[None]:
        before, self.placement = self.placement, on_target
        try:
            yield
        finally:
            self.placement = before

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """For work that the real run does before the weights or the batch reach the device."""
        self._counting = False
        try:
            yield
        finally:
            self._counting = True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Run real ops, for our own bookkeeping."""
        with real_kernels(), no_torch_function():
            yield


def _fill(template: Any, fresh: list[torch.Tensor], given: list[torch.Tensor]) -> Any:
    kind = type(template)
    if kind is Fresh or kind is Given:
        return (fresh if kind is Fresh else given)[template.position]
    if kind is tuple or kind is list:
        return kind(_fill(item, fresh, given) for item in template)
    return template
