"""The state of one trace, which the recorder, its handlers and the device mode share."""

import contextlib
import os
from collections.abc import Callable, Iterator

import torch

from lightning_memsize._compat.torch_dispatch import real_kernels
from lightning_memsize._compat.torch_tensors import has_storage, inner_tensors, no_torch_function
from lightning_memsize.isolation import seal
from lightning_memsize.records.notes import Note
from lightning_memsize.records.target import Target
from lightning_memsize.records.trace import Block, Free
from lightning_memsize.rehearsal.tracing.hollow import Ledger, Slot, slot_of
from lightning_memsize.rehearsal.tracing.real_tensors import RealTensors
from lightning_memsize.rehearsal.tracing.source_lines import current_line
from lightning_memsize.rehearsal.tracing.values import (
    Call,
    Contents,
    Evaluator,
    Layout,
    Ref,
    Result,
    Source,
    Value,
    values_behind,
)


class LeavesTheDevice(Exception):
    """A hook plots, or takes a large tensor to NumPy or Python. It would spend long on values that are made up."""


class TraceContext:
    """Says where tensors are, what they hold, and whether new ones count."""

    def __init__(
        self,
        target: Target,
        device: torch.device,
        note: Callable[[Note], None],
        *,
        thresholds_pass: bool,
        ledger: Ledger | None = None,
    ) -> None:
        self.target, self.note = target, note
        self.device = device
        """The one that hollow tensors claim to be on."""
        self.ledger = ledger or Ledger()
        self.real_tensors = RealTensors(self.ledger, target)
        self.evaluator = Evaluator(thresholds_pass=thresholds_pass)
        self.recording: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        """The recorder's mode. A handler enters it again to spell an op out in others."""
        self.showing_devices: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        """Enters the device mode again."""
        self.hollowing: Callable[[], contextlib.AbstractContextManager[object]] | None = None
        """While a script sets itself up, when tensors are real unless they are made inside this."""
        self.counting = True
        self.placement: bool | None = None
        """Whether new tensors go on the target device. None means that they follow their inputs."""
        self.real_integers = False
        """Give uninitialised integer tensors real memory, for a C++ function that fills them without an op."""
        self.compiling = False
        """Dynamo or Inductor is at work, on fake tensors that are on the card themselves."""
        self.in_backward = False
        self.on_node: Callable[[int], None] = lambda number: None
        self.on_progress: Callable[[], None] = lambda: None
        """For a loop that is known to end, and so may outlast the time limit of a batch."""
        self.flops = 0
        self.workspaces: dict[tuple[str, bool, int], Block] = {}
        """By library, whether backward uses it, and stream."""
        self.workspaces_of_step: set[Block] = set()
        self.guessed = False
        """The step has read a placeholder value."""
        self.guessed_shapes = False
        """A shape was worked out from one."""
        self.branched = False
        """The step was given a single answer, as a branch asks for, that only holds for generous placeholders."""
        self.has_experts = False
        self.in_hook = False
        self.reads_little = False
        """Reading a large tensor raises LeavesTheDevice, as it does in a hook."""
        self.paged_bytes = 0
        self.failed_ops: dict[str, str] = {}
        """The op that raised, by the message of its error."""
        self.inputs: dict[int, tuple[int, Value]] = {}
        """The contents of the batch's tensors, by their ids, each with its position."""
        self.inputs_read: set[int] = set()
        """The positions of those whose values the step has asked for."""
        self.full_selections: dict[int, int] = {}
        """By the length of each selection in which everything was assumed to pass, how often it was shuffled."""

    def drop_workspaces(self) -> None:
        self.ledger.events.extend(map(Free, self.workspaces.values()))
        self.workspaces.clear()

    def note_guessed_shapes(self) -> None:
        self.guessed_shapes = True
        experts = " and every expert to get tokens" if self.has_experts else ""
        self.note(
            f"Some shapes depend on the weights: every score is assumed to pass its threshold{experts}, with 5% added."
        )

    def lands_on_target(self, inputs: list[Slot]) -> bool:
        if not self.counting:
            return False
        if self.placement is not None:
            return self.placement
        # A factory call that did not come through `DeviceMode` is torch's own, beside a tensor that it was given.
        return self.target.kind != "cuda" or not inputs or any(slot.on_target for slot in inputs)

    def slot(self, tensor: torch.Tensor) -> Slot:
        return slot_of(tensor) or self.real_tensors.slot(tensor)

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
            used = values_behind(ref) & self.inputs.keys() if self.inputs else set()
            contents = self.evaluator.contents(ref)
            self.guessed |= contents.guessed
            if contents.guessed:
                seal.end_real_writes()
            # torchmetrics reads its targets only to check them.
            if used and not contents.guessed and f"{os.sep}torchmetrics{os.sep}" not in current_line():
                self.inputs_read.update(self.inputs[key][0] for key in used)
            return ref.over(contents), contents

    def on_target(self, tensor: torch.Tensor) -> bool:
        if self.compiling:
            return tensor.is_cuda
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
    def as_the_step_sees_it(self) -> Iterator[None]:
        """For other packages' Python that is called from inside an op, where torch has switched both modes off."""
        with self.recording, self.showing_devices():
            yield

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """Count nothing, as for work that the real run does before the weights or the batch reach the device."""
        self.counting = False
        try:
            yield
        finally:
            self.counting = True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Run real ops, for our own bookkeeping."""
        with real_kernels(), no_torch_function():
            yield
