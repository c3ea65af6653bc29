"""Sets the module's copy up as a Trainer would: on the device, with its optimizers and callbacks."""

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
from lightning_memsize.isolation.journal import Journal
from lightning_memsize.isolation.sandbox import Watchdog
from lightning_memsize.isolation.state import fence
from lightning_memsize.records.course import DEFAULT_EPOCHS
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.trace import SETUP, Alloc, Trace
from lightning_memsize.rehearsal.loops.calendar import Calendar, Point
from lightning_memsize.rehearsal.loops.fake_trainer import BATCHES_PER_EPOCH, fake_trainer
from lightning_memsize.rehearsal.loops.hooks import Hooks, held_by
from lightning_memsize.rehearsal.loops.plain import PlainModule
from lightning_memsize.rehearsal.loops.steps import Steps
from lightning_memsize.rehearsal.module_copy import HollowCopier, copy_scripted
from lightning_memsize.rehearsal.placing import materialise, move
from lightning_memsize.rehearsal.ranks.fsdp_units import UNITS
from lightning_memsize.rehearsal.ranks.rank import Rank
from lightning_memsize.tracing.context import Context
from lightning_memsize.tracing.device_mode import DeviceMode
from lightning_memsize.tracing.hollow import blocks_of
from lightning_memsize.tracing.labels import Labels

_EXPERTS = re.compile(r"expert|moe|router", re.IGNORECASE)


class Loop:
    def __init__(
        self, job: Job, trace: Trace, context: Context, device_mode: DeviceMode, labels: Labels, watchdog: Watchdog
    ) -> None:
        self._job, self._trace = job, trace
        self._context, self._device_mode, self._labels, self._watchdog = context, device_mode, labels, watchdog
        self._package = package_of(job.module)
        self._trainer: Any = None
        self._hooks: Hooks | None = None

    def set_up(self, rank: Rank, journal: Journal) -> Steps:
        """Copy the module, move it to the device and build its optimizers."""
        job, context, labels = self._job, self._context, self._labels
        labels.start(SETUP)
        calendar = _calendar_of(job)
        trainer = self._trainer = fake_trainer(self._package, job, calendar, self._on_hook)
        trainer.state.fn = self._package.trainer.states.TrainerFn(job.stage)
        copier = HollowCopier(context, trainer)
        copier.unsharded = rank.unsharded
        for shared in rank.shared:
            copier.share(shared)
        copy_scripted(job.module, copier, context)
        with context.paused():
            root = copier.copy(job.module)
            datamodule = copier.copy(job.loop and job.loop.datamodule)
            callbacks = self._copy_callbacks(copier)
            # They may name the module outright, in place of their argument, and may hold other models.
            known = set(copier.memo)
            make_optimizer, loss_fn = copier.redirect(job.optimizer, job.loss_fn)
            held = [new for key, new in copier.memo.items() if key not in known and isinstance(new, torch.nn.Module)]
            copier.guard_the_rest(journal)
            journal.keep(make_optimizer, loss_fn)
        resident = copier.resident
        self._trace.counted_addresses |= copier.addresses
        others = (block for block in job.on_the_card if block not in copier.blocks)
        context.ledger.events += (Alloc(replace(block, category="buffers")) for block in others)
        shared_ids = {key for key, each in copier.memo.items() if key == id(each)}
        del copier
        module = (
            root
            if is_a(root, "LightningModule")
            else PlainModule(root, job.stage, make_optimizer, loss_fn, self._trace.note)
        )
        lightning_steps.attach(trainer, module, datamodule, context.device, BATCHES_PER_EPOCH)

        # Without a Trainer nothing else would fetch what the module needs to build itself.
        # What a strategy splits is counted by its model, from the move on.
        counts = job.target.card and job.parallelism.keeps_weights_whole
        with nullcontext() if counts else context.uncounted(), fence(up=job.loop is not None and not job.stands_alone):
            rank.prepare(root)
            if job.loop is None and next(module.parameters(), None) is None:
                module.setup(job.stage)
            elif job.loop is None and overrides(module, "setup"):
                self._trace.note(Omission("setup"))
            if job.loop is None or job.stands_alone:
                with trainer.precision_plugin.module_init_context():
                    module.configure_model()
            if job.edit_module is not None:
                job.edit_module(root)
            materialise(module)
            trainer.precision_plugin.convert_module(module)
        move(module, resident, context, self._device_mode)
        self._place_held(held, callbacks)
        labels.watch(root, vars(root).get(UNITS, []))
        context.has_experts = any(_EXPERTS.search(f"{name} {kind}") for name, kind in self._trace.modules.items())
        self._trace.frozen_at_first = frozenset(each.name for each in self._trace.parameters if not each.trainable)
        self._hooks = Hooks(trainer, callbacks, context, self._trace, self._watchdog)
        if job.stage == "fit":
            self._build_optimizers()
        return Steps(job, self._trace, context, labels, self._watchdog, self._hooks, calendar, shared_ids)

    def _on_hook(self, name: str, *args: Any) -> None:
        if name == "on_before_optimizer_step":
            self._labels.start("optimizer")
        if self._hooks is not None:
            self._hooks.of_callbacks(name, *args)

    def _copy_callbacks(self, copier: HollowCopier) -> list[Any]:
        pairs = [(each, copier.own(each)) for each in taking_memory(self._job.loop.callbacks if self._job.loop else ())]
        if names := [type(original).__name__ for original, duplicate in pairs if duplicate is None]:
            self._trace.note(Omission("callbacks", ", ".join(names)))
        return [duplicate for _, duplicate in pairs if duplicate is not None]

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
            if self._job.edit_optimizer is not None:
                self._job.edit_optimizer(optimizer)
            self._labels.label_state(optimizer)


def _calendar_of(job: Job) -> Calendar:
    course, loop = job.course, job.loop
    epochs = course.epochs or (sys.maxsize if course.steps else DEFAULT_EPOCHS)
    first, step = Point(loop.epoch if loop else 0), loop.step if loop else 0
    return Calendar(first, step, course.training.length or BATCHES_PER_EPOCH, epochs, course.steps)
