"""Sets the hollow module up as a Trainer would: on the device, with its optimizers and callbacks."""

import re
import sys
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from lightning_memsize._compat import lightning_steps
from lightning_memsize._compat.callbacks import taking_memory
from lightning_memsize._compat.classes import is_a, overrides, package_of
from lightning_memsize._compat.lightning_steps import real_optimizers
from lightning_memsize.isolation import seal
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.schedule import DEFAULT_EPOCHS
from lightning_memsize.records.trace import SETUP, Alloc, Trace
from lightning_memsize.rehearsal.edits import edit_module, edit_optimizer
from lightning_memsize.rehearsal.hollowing import Hollower, hollow_scripted
from lightning_memsize.rehearsal.loops.fake_trainer import BATCHES_PER_EPOCH, fake_trainer, take_place_of
from lightning_memsize.rehearsal.loops.hooks import HookRunner, held_by
from lightning_memsize.rehearsal.loops.plain import PlainModule
from lightning_memsize.rehearsal.loops.position import Point, RunPosition
from lightning_memsize.rehearsal.loops.step_runner import StepRunner
from lightning_memsize.rehearsal.options import Inspector
from lightning_memsize.rehearsal.placing import materialise, move
from lightning_memsize.rehearsal.ranks.fsdp_units import UNITS
from lightning_memsize.rehearsal.ranks.rank import Rank
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.device_mode import DeviceMode
from lightning_memsize.rehearsal.tracing.hollow import blocks_of
from lightning_memsize.rehearsal.tracing.labels import Labels

_EXPERTS = re.compile(r"expert|moe|router", re.IGNORECASE)


class ModuleSetUp:
    def __init__(
        self, job: Job, trace: Trace, context: TraceContext, device_mode: DeviceMode, labels: Labels, watchdog: Watchdog
    ) -> None:
        self._job, self._trace = job, trace
        self._context, self._device_mode, self._labels, self._watchdog = context, device_mode, labels, watchdog
        self._package = package_of(job.module)
        self._trainer: Any = None
        self._hooks: HookRunner | None = None

    def set_up(self, rank: Rank, inspector: Inspector | None) -> StepRunner:
        """Make the module hollow, move it to the device and build its optimizers."""
        job, context, labels = self._job, self._context, self._labels
        labels.start(SETUP)
        run_position = _run_position_of(job)
        trainer = self._trainer = fake_trainer(self._package, job, run_position, self._on_hook)
        trainer.state.fn = self._package.trainer.states.TrainerFn(job.stage)
        if job.loop is not None:
            take_place_of(job.module.trainer, trainer)
        hollower = Hollower(context, trainer)
        hollower.unsharded = rank.unsharded
        hollow_scripted(job.module, hollower, context)
        with context.paused():
            root = hollower.hollow(job.module)
            datamodule = hollower.hollow(job.loop and job.loop.datamodule)
            callbacks = hollower.hollow(taking_memory(job.loop.callbacks if job.loop else ()))
            # These two may hold other models.
            known = len(hollower.modules)
            make_optimizer, loss_fn = hollower.hollow((job.optimizer, job.loss_fn))
            held = hollower.modules[known:]
        resident = hollower.resident
        self._trace.counted_addresses |= hollower.addresses
        others = (block for block in job.on_the_gpu if block not in hollower.blocks)
        context.ledger.events += (Alloc(replace(block, category="buffers")) for block in others)
        del hollower  # It would keep tensors alive that the move frees.
        module = (
            root
            if is_a(root, "LightningModule")
            else PlainModule(root, job.stage, make_optimizer, loss_fn, self._trace.note)
        )
        lightning_steps.attach(trainer, module, datamodule, context.device, BATCHES_PER_EPOCH)

        # Without a Trainer nothing else would fetch what the module needs to build itself.
        # What a strategy splits is counted by its model, from the move on.
        counts = job.target.gpu and job.parallelism.keeps_weights_whole
        with nullcontext() if counts else context.uncounted():
            rank.prepare(root)
            if job.loop is None and next(module.parameters(), None) is None:
                module.setup(job.stage)
            elif job.loop is None and overrides(module, "setup"):
                self._trace.note(Omission("setup"))
            if job.progress.reached == "nothing":
                with trainer.precision_plugin.module_init_context():
                    module.configure_model()
            seal.end_access()
            edit_module(root, job, inspector)
            materialise(module)
            trainer.precision_plugin.convert_module(module)
        move(module, resident, context, self._device_mode)
        self._place_held(held, callbacks)
        labels.watch(root, vars(root).get(UNITS, []))
        context.has_experts = any(_EXPERTS.search(f"{name} {kind}") for name, kind in self._trace.modules.items())
        self._trace.frozen_at_first = frozenset(each.name for each in self._trace.parameters if not each.trainable)
        self._hooks = HookRunner(trainer, callbacks, context, self._trace, self._watchdog)
        if job.stage == "fit":
            self._build_optimizers()
        return StepRunner(job, self._trace, context, labels, self._watchdog, self._hooks, run_position)

    def _on_hook(self, name: str, *args: Any) -> None:
        if name == "on_before_optimizer_step":
            self._labels.start("optimizer")
        if self._hooks is not None:
            self._hooks.of_callbacks(name, *args)

    def _place_held(self, models: list[torch.nn.Module], callbacks: list[Any]) -> None:
        """Count the models that a callback or a plain module's `loss_fn` holds, such as an average or a teacher."""
        on_the_cpu = self._job.target.kind == "cpu"
        held = [(type(each).__name__, held_by(each, on_the_cpu=on_the_cpu)) for each in callbacks]
        held += [("loss_fn", [*model.parameters(False), *model.buffers(False)]) for model in models]
        for holder, tensor in ((holder, tensor) for holder, tensors in held for tensor in tensors):
            if not blocks_of(tensor):
                self._context.ledger.place(tensor)
                for block in blocks_of(tensor):
                    block.category, block.name = "buffers", holder
                    if isinstance(tensor, torch.nn.Parameter):
                        self._trace.note(f"The model that {holder} holds is counted under buffers.")

    def _build_optimizers(self) -> None:
        trainer = self._trainer
        trainer.strategy.setup_optimizers(trainer)
        for optimizer in real_optimizers(self._trainer):
            self._trace.optimizers.append(type(optimizer).__name__)
            edit_optimizer(optimizer, self._job)
            self._labels.label_state(optimizer)


def _run_position_of(job: Job) -> RunPosition:
    schedule, loop = job.schedule, job.loop
    epochs = schedule.epochs or (sys.maxsize if schedule.steps else DEFAULT_EPOCHS)
    first, step = Point(loop.epoch if loop else 0), loop.step if loop else 0
    return RunPosition(first, step, schedule.training.length or BATCHES_PER_EPOCH, epochs, schedule.steps)
