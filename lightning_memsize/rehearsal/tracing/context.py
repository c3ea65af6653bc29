"""The state of one trace, which the recorder, its handlers and the device mode share."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from lightning_memsize._compat.torch_dispatch import real_kernels
from lightning_memsize._compat.torch_tensors import has_storage, inner_tensors, no_torch_function
from lightning_memsize.isolation import seal
from lightning_memsize.records.notes import Note
from lightning_memsize.records.target import Target
from lightning_memsize.records.trace import Block, Free
from lightning_memsize.rehearsal.tracing.branches import Branches
from lightning_memsize.rehearsal.tracing.deferred import (
    CallResult,
    Contents,
    DeferredCall,
    Layout,
    RealData,
    TensorRef,
    Value,
    calls_needed_for,
    value_ids_behind,
)
from lightning_memsize.rehearsal.tracing.hollow import Ledger, Slot, slot_of
from lightning_memsize.rehearsal.tracing.real_tensors import RealTensors
from lightning_memsize.rehearsal.tracing.source_lines import current_line
from lightning_memsize.rehearsal.tracing.values import Evaluator

_CHECKING_OPS = ("_is_all_true", "isnan", "isinf")


class LeavesTheDevice(Exception):
    """A hook plots, or takes a large tensor to NumPy or Python, and so would spend long on placeholder values."""


class TraceContext:
    """Says where tensors are, what they hold, and whether new ones count.

    The parts of a trace run at different levels of torch's dispatcher, and cannot pass arguments to each other. They
    meet here instead. For example, `DeviceMode` sees `device="cuda"` in a call and sets `new_tensors_on_target`, and
    the `Recorder` reads that when the call has become an op. The context also collects what the step has done that
    limits the estimate, such as reading a placeholder, for the report.
    """

    def __init__(
        self,
        target: Target,
        device: torch.device,
        note: Callable[[Note], None],
        *,
        thresholds_pass: bool,
        ledger: Ledger | None = None,
    ) -> None:
        self.target = target
        self.note = note
        """Adds a note to the report."""
        self.device = device
        """The device that hollow tensors on the target claim to be on."""
        self.ledger = ledger or Ledger()
        self.real_tensors = RealTensors(self.ledger, target)
        self.evaluator = Evaluator(thresholds_pass=thresholds_pass)

        # Ways to reach the other parts, which those set when they are made.
        self.recorder: AbstractContextManager[object] = nullcontext()
        """The recorder's mode. A handler enters it again to have the ops that it calls recorded."""
        self.resume_device_mode: Callable[[], AbstractContextManager[object]] = nullcontext
        """Returns a context inside which the device mode is active."""
        self.hollowing: Callable[[], AbstractContextManager[object]] | None = None
        """Returns a context inside which new tensors are hollow. Set only while a script sets itself up."""
        self.on_node: Callable[[int], None] = lambda number: None
        """Called with the number of each autograd node, when backward runs the node's first op."""
        self.on_op: Callable[..., None] | None = None
        """Called after each of aten's ops with its OpInfo, arguments, keyword arguments and result, if it is set."""
        self.on_progress: Callable[[], None] = lambda: None
        """Restarts the time limit of a batch. A loop that is known to end calls this, and so may outlast the limit."""

        # What is running now.
        self.is_counting = True
        """New tensors may count on the target device. False inside `uncounted`."""
        self.new_tensors_on_target: bool | None = None
        """Whether new tensors go on the target device. None means that they follow their inputs."""
        self.makes_real_integers = False
        """Give uninitialised int64 tensors real memory, for a C++ function that fills them without an op."""
        self.compiling = False
        """Dynamo or Inductor is at work, on fake tensors that are on the GPU themselves."""
        self.in_backward = False
        """Autograd's engine is running."""
        self.in_hook = False
        """A hook is running, in which reading a large tensor raises LeavesTheDevice."""
        self.in_python_kernel = False
        """Another package's Python kernel is running, in which reading a large tensor raises LeavesTheDevice too."""

        # What the step has used.
        self.flops = 0
        """The floating-point operations of all forward passes so far."""
        self.paged_bytes = 0
        """The optimizer state in unified memory, which is no part of the ledger."""
        self.workspaces: dict[tuple[str, bool, int], Block] = {}
        """The workspaces that libraries hold, by library, by whether backward uses them, and by stream."""
        self.workspaces_of_step: set[Block] = set()
        """The workspaces that the current step has used."""
        self.failed_ops: dict[str, str] = {}
        """The name of each op that has raised, by the message of its error."""

        # What the step has read.
        self.has_read_placeholder = False
        """The step has read a placeholder value."""
        self.guessed_shape_line: str | None = None
        """The first line at which a shape was worked out from placeholder values, if any was."""
        self.deciding_line: str | None = None
        """The first line at which the step has read a truth value or an integer that follows from placeholders.

        A single truth value does not count if the step is to be rehearsed with the opposite one too.
        """
        self.branches: Branches | None = None
        """The step's branches on placeholders, if it is rehearsed both ways."""
        self.branched = False
        """The step was given a single answer, as a branch asks for, that depends on `thresholds_pass`."""
        self.has_experts = False
        """The model seems to be a mixture of experts, which the note on guessed shapes then mentions."""
        self.inputs: dict[int, tuple[int, Value]] = {}
        """The position in the batch and the value of each of the batch's tensors, by the id of that value."""
        self.inputs_read: set[int] = set()
        """The positions of the batch's tensors whose contents the step has asked for."""
        self.full_selection_shuffles: dict[int, int] = {}
        """How often a selection in which every element was assumed to pass has been shuffled, by its length."""

    def slot(self, tensor: torch.Tensor) -> Slot:
        """Return the slot of the tensor's storage, whether that is hollow or real."""
        return slot_of(tensor) or self.real_tensors.slot(tensor)

    def on_target(self, tensor: torch.Tensor) -> bool:
        """Return whether the tensor, or any part of it, is on the target device."""
        if self.compiling:
            return tensor.is_cuda
        with no_torch_function():
            for part in inner_tensors(tensor):
                # A tensor that `torch.func` wraps has no storage to ask, and is taken to be on the target.
                if not has_storage(part) or self.slot(part).on_target:
                    return True
        return False

    def lands_on_target(self, input_slots: list[Slot]) -> bool:
        """Return whether the outputs of an op with these inputs count on the target device."""
        if not self.is_counting:
            return False
        if self.new_tensors_on_target is not None:
            return self.new_tensors_on_target
        if self.target.kind != "cuda":
            return True
        if not input_slots:
            # A factory call that did not come through `DeviceMode` is torch's own, beside a tensor that it was given.
            return True
        return any(slot.on_target for slot in input_slots)

    def adopt(self, real: torch.Tensor, on_target: bool = False) -> torch.Tensor:
        """Return a new hollow tensor with the contents of `real`, which may itself be hollow, or on the meta device."""
        layout = Layout.of(torch.empty_like(real, device="meta"))
        tensor, slot = self.ledger.new_tensor(layout, _value_of_copy(real, layout))
        if on_target:
            self.ledger.allocate(slot, layout, "tensor", current_line())
        return tensor

    def read(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Contents]:
        """Return a real tensor with the contents of `tensor`, and the record of how those were computed.

        The real tensor must not be written to.
        """
        with self.paused():
            ref = TensorRef(tensor, self.slot(tensor).value)
            # This comes first, since computing the contents caches calls, which hides what lies behind them.
            input_positions = self._inputs_behind(ref)
            branches = None
            if ref.dtype is torch.bool and tensor.numel() == 1 and not self.in_hook:
                branches = self.branches
            may_decide = (branches is not None or self.deciding_line is None) and _may_decide_something(ref)
            contents = self.evaluator.contents(ref)
            real = ref.view_of(contents)
            if contents.guessed:
                self.has_read_placeholder = True
                if may_decide and branches is not None:
                    real = branches.answer(real, current_line())
                elif may_decide:
                    self.deciding_line = current_line()
                seal.end_real_writes()
            elif input_positions and not _is_called_by_torchmetrics():
                # torchmetrics is left out, since it reads its targets only to check them.
                self.inputs_read.update(input_positions)
            return real, contents

    def _inputs_behind(self, ref: TensorRef) -> list[int]:
        """Return the positions of the batch's tensors that computing the contents of `ref` would look at."""
        if not self.inputs:
            return []
        value_ids = value_ids_behind(ref) & self.inputs.keys()
        return [self.inputs[value_id][0] for value_id in value_ids]

    def note_guessed_shapes(self) -> None:
        """Record that a shape was worked out from placeholder values."""
        # torchmetrics counts the distinct values of its inputs, only to check them.
        if self.guessed_shape_line is None and not self.in_hook and not _is_called_by_torchmetrics():
            self.guessed_shape_line = current_line()

    def drop_workspaces(self) -> None:
        """Free every library's workspace. The next op that needs one allocates it anew."""
        self.ledger.events.extend(map(Free, self.workspaces.values()))
        self.workspaces.clear()

    @contextmanager
    def placing(self, on_target: bool) -> Iterator[None]:
        """Put new tensors on the target device, or keep them off it, wherever their inputs are."""
        outer_on_target = self.new_tensors_on_target
        self.new_tensors_on_target = on_target
        try:
            yield
        finally:
            self.new_tensors_on_target = outer_on_target

    @contextmanager
    def modes_resumed(self) -> Iterator[None]:
        """Enter the recorder and the device mode again, so that code sees tensors as the step does.

        Other packages' Python needs this when it is called from inside an op, where torch has switched both modes off.
        """
        with self.recorder, self.resume_device_mode():
            yield

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Count nothing, as for work that the real run does before the weights or the batch reach the device."""
        was_counting = self.is_counting
        self.is_counting = False
        try:
            yield
        finally:
            self.is_counting = was_counting

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Switch every mode off, so that ops run their real kernels, for our own bookkeeping."""
        with real_kernels(), no_torch_function():
            yield


def _value_of_copy(tensor: torch.Tensor, layout: Layout) -> Value | None:
    """Return the value that a copy of the tensor with this layout has, or None if its contents are unknown."""
    slot = slot_of(tensor)
    if slot is None:
        if tensor.is_meta:
            return None
        return RealData(tensor.detach(), layout)
    if slot.value is None:
        return None
    ref = TensorRef(tensor, slot.value)
    clone = DeferredCall(torch.ops.aten.clone.default, (ref,), {}, inputs=[ref], layouts=(layout,), written=[])
    return CallResult(clone, 0)


def _may_decide_something(ref: TensorRef) -> bool:
    """Return whether a value that is read may choose a branch or a size.

    A float is mostly read to be logged, and a metric's or a check's values decide only whether to raise an error.
    """
    if ref.dtype.is_floating_point or _is_called_by_torchmetrics():
        return False
    return not any(map(_is_a_check, calls_needed_for(ref)))


def _is_a_check(call: DeferredCall) -> bool:
    name = call.op.overloadpacket.__name__
    # `isfinite` is made of other ops, among them this comparison.
    compares_with_infinity = name == "ne" and isinstance(call.args[-1], float) and math.isinf(call.args[-1])
    return name in _CHECKING_OPS or compares_with_infinity


def _is_called_by_torchmetrics() -> bool:
    return f"{os.sep}torchmetrics{os.sep}" in current_line()
