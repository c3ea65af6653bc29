"""The inspector that writes a `StepRecord`: the calls of modules, what autograd saves in them, and their effects."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from lightning_memsize._compat.classes import is_a, package_name
from lightning_memsize._compat.collectives import watching_collectives
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch
from lightning_memsize._compat.torch_dispatch import parameters_of, tree_leaves
from lightning_memsize._compat.torch_tensors import has_forward_hooks, has_storage, inner_tensors, no_torch_function
from lightning_memsize.checkpointing import is_plain_sequential, updates_running_statistics
from lightning_memsize.inputs.batches import tensors_in
from lightning_memsize.records.step_record import Call, Instant, Save, StepRecord, Storage
from lightning_memsize.rehearsal.fingerprints import own_state_of, random_states, shared_state_of, switches_of
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import slot_of
from lightning_memsize.rehearsal.tracing.op_info import OpInfo

# Besides the batch norm ops, torch's norms use their statistics in these. None lets the statistics decide the output.
_OPS_THAT_UPDATE_STATISTICS = ("add_", "copy_", "repeat", "_local_scalar_dense")


class StepInspector:
    """Follows a rehearsal through three kinds of hook, and writes down what they see.

    - Each module's `forward` is wrapped, at the very place where checkpointing would be. The wrapper compares the
      Python state from before and after the call.
    - The recorder reports each op, with the tensors that it reads, writes and makes.
    - Autograd's saved-tensor hooks report what is kept for backward, and when backward asks for it. Checkpointing or
      offloading that the step has already puts its own hooks on top, and so hides those tensors, as it should.

    It holds no tensor, so that everything is freed when it would be in any other rehearsal.
    """

    def __init__(self) -> None:
        self._record = StepRecord()
        self._tick = 0
        self._elements = 0
        """The elements that the ops of forward passes have made so far."""
        self._storages: dict[int, Storage] = {}
        """The record of each storage, by its id. A new storage takes the place of a dead one with the same id."""
        self._running: list[tuple[nn.Module, Call]] = []
        self._called_before: set[str] = set()
        self._switches_seen: list[tuple[Call, type, object]] = []
        """The calls that await backward, each with its module's class and the switches that it found."""

    def start(self, root: nn.Module, context: TraceContext) -> None:
        self._root = root
        self._context = context
        self._hooks = ExitStack()
        for name, module in root.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                is_sequential = is_plain_sequential(module) and "forward" not in vars(module)
                wrapper = partial(self._call, name, module, module.forward, is_sequential)
                module.forward = update_wrapper(wrapper, module.forward, assigned=(), updated=())
            if is_a(module, "LightningModule"):
                patch(Effect.PROBED_STEP, module, "log", self._log)
        context.on_op = self._on_op
        self._hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))
        self._hooks.enter_context(watching_collectives(self._on_collective))

    def result(self) -> StepRecord | None:
        if not hasattr(self, "_context"):
            return None
        self._hooks.close()
        self._record.flops = self._now().flops
        self._record.events = list(self._context.ledger.events)
        return self._record

    def _now(self) -> Instant:
        self._tick += 1
        return Instant(self._tick, self._context.ledger.position(), self._context.flops + self._elements)

    def _storages_of(self, tensors: Any, *, are_new: bool = False) -> list[Storage]:
        """Return the records of the storages behind some tensors. Call this with torch functions off."""
        records = []
        for tensor in tensors:
            for part in filter(has_storage, inner_tensors(tensor)):
                key = id(part.untyped_storage())
                slot = slot_of(part)
                block = None if slot is None else slot.block
                if are_new:
                    self._storages[key] = Storage(self._tick, block)
                elif key not in self._storages or self._storages[key].block is not block:
                    self._storages[key] = Storage(0, block)
                records.append(self._storages[key])
        return records

    # Calls of modules.

    def _call(
        self,
        name: str,
        module: nn.Module,
        forward: Callable[..., Any],
        is_sequential: bool,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        is_outside_the_graph = not torch.is_grad_enabled() and not self._running
        if self._context.in_backward or is_outside_the_graph:
            return forward(*args, **kwargs)

        call = self._begin_call(name, module, (args, kwargs))
        state_before = self._python_state(module)
        if package_name(module) != "torch":
            self._switches_seen.append((call, type(module), switches_of(type(module))))
        self._running.append((module, call))
        try:
            output = forward(*args, **kwargs)
        finally:
            self._running.pop()
        call.end = self._now()

        # A first call may fill a cache. Its recomputation starts from the module's attributes as they were.
        if name in self._called_before and self._python_state(module) != state_before:
            call.can_be_repeated = False
        self._called_before.add(name)
        with no_torch_function():
            call.outputs = self._storages_of(tensors_in((output, args, kwargs)))
        if is_sequential and isinstance(module, nn.Sequential):
            call.are_children_its_layers = len(call.children) == len(module)
        return output

    def _begin_call(self, name: str, module: nn.Module, arguments: Any) -> Call:
        now = self._now()
        leaves = tree_leaves(arguments)
        with no_torch_function():
            inputs = self._storages_of(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
        for storage in inputs:
            # Checkpointing refuses an input that has changed since, even if the block has not used it.
            storage.reads.append(now.tick)
        call = Call(
            name,
            type(module).__name__,
            now,
            now,
            inputs,
            has_forward_hooks(module),
            communicates=isinstance(module, nn.SyncBatchNorm),
        )
        call.can_be_repeated = not any(isinstance(leaf, Iterator) for leaf in leaves)
        if self._running:
            _, caller = self._running[-1]
            caller.children.append(call)
        else:
            self._record.calls.append(call)
        return call

    def _python_state(self, module: nn.Module) -> object:
        """Return a fingerprint of what a module's own code may change, other than the contents of tensors."""
        if package_name(module) == "torch":
            return None
        cls = type(module)
        return own_state_of(module), own_state_of(self._root), shared_state_of([cls.forward], cls), random_states()

    def _forbid_repeating(self) -> None:
        if self._running:
            _, call = self._running[-1]
            call.can_be_repeated = False

    def _log(self, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._forbid_repeating()
        log(*args, **kwargs)

    def _on_collective(self) -> None:
        if self._running:
            _, call = self._running[-1]
            call.communicates = True

    # Ops.

    def _on_op(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if info.is_view:
            return
        self._tick += 1
        arguments = dict(zip(parameters_of(info.op), args, strict=False)) | kwargs
        if arguments.get("generator") is not None:
            # torch saves only the state of the default generators.
            self._forbid_repeating()

        written = [arguments.get(name) for _, name in info.schema.written]
        is_batch_norm = "batch_norm" in info.base_name and "backward" not in info.base_name
        if is_batch_norm and arguments.get("training", "with_update" in info.base_name):
            # The schemas of these ops do not say so.
            written += [arguments.get("running_mean"), arguments.get("running_var")]
        statistics: list[Storage] = []
        if is_batch_norm or info.base_name in _OPS_THAT_UPDATE_STATISTICS:
            statistics = self._statistics_of_running_norm()

        if self._running:
            for storage in self._storages_of(_tensors_among(arguments)):
                if storage not in statistics:
                    storage.reads.append(self._tick)
        for storage in self._storages_of(_tensors_among(written)):
            if not (storage.writes or storage.undone_writes):
                self._record.written.append(storage)
            writes = storage.undone_writes if storage in statistics else storage.writes
            writes.append(self._tick)

        outputs = _tensors_among(result)
        if not info.schema.returns_written:
            self._storages_of(outputs, are_new=True)
        if not self._context.in_backward and self._context.ledger.category == "activations":
            self._elements += sum(output.numel() for output in outputs)

    def _statistics_of_running_norm(self) -> list[Storage]:
        if not self._running:
            return []
        module, _ = self._running[-1]
        if not updates_running_statistics(module):
            return []
        return self._storages_of(module.buffers(recurse=False))

    # What autograd saves.

    def _pack(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Save]:
        with no_torch_function():
            save = Save(self._storages_of([tensor]), self._now())
        if not self._context.in_backward:
            self._record.saves.append(save)
        # An op's own output would otherwise be in a cycle with its node.
        return tensor.detach(), save

    def _unpack(self, packed: tuple[torch.Tensor, Save]) -> torch.Tensor:
        tensor, save = packed
        save.unpacked.append(self._now())
        while self._switches_seen:
            call, cls, switches = self._switches_seen.pop()
            if switches_of(cls) != switches:
                call.can_be_repeated = False
        return tensor


def _tensors_among(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
