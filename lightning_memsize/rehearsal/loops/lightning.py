"""Lightning's loops in miniature: set the module's copy up, then run just enough batches to reach the steady state."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_memsize._compat import lightning_steps
from lightning_memsize._compat.classes import is_a, overrides, package_of
from lightning_memsize._compat.lightning_steps import real_optimizers
from lightning_memsize.batches import batch_size_of, has_dimension, map_arrays, rows_of, tensors_in
from lightning_memsize.isolation.journal import Journal
from lightning_memsize.isolation.sandbox import Watchdog
from lightning_memsize.isolation.state import Untraceable, fence
from lightning_memsize.pieces import joined, pieces_of, sized_for
from lightning_memsize.records.choice import Choice
from lightning_memsize.records.job import Deferred, Job
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.trace import MAIN_PHASES, SETUP, Section, Step, Trace
from lightning_memsize.rehearsal.callbacks import count_callbacks
from lightning_memsize.rehearsal.devices import visible_device
from lightning_memsize.rehearsal.loops.fake_trainer import BATCHES_PER_EPOCH, fake_trainer
from lightning_memsize.rehearsal.loops.plain import PlainModule
from lightning_memsize.rehearsal.module_copy import HollowCopier, copy_scripted
from lightning_memsize.rehearsal.ranks.rank import Rank
from lightning_memsize.tracing import sparse
from lightning_memsize.tracing.context import Context
from lightning_memsize.tracing.device_mode import DeviceMode
from lightning_memsize.tracing.hollow import blocks_of, slot_of
from lightning_memsize.tracing.labels import Labels
from lightning_memsize.tracing.source_lines import definition_line

# Under manual optimization, how long to wait for every optimizer to step twice, as with a GAN's critic ratio.
_MOST_MANUAL_BATCHES = 12


class Loop:
    def __init__(
        self, job: Job, trace: Trace, context: Context, device_mode: DeviceMode, labels: Labels, watchdog: Watchdog
    ) -> None:
        self._job, self._trace = job, trace
        self._context, self._device_mode, self._labels, self._watchdog = context, device_mode, labels, watchdog
        self._package = package_of(job.module)
        self._trainer: Any = None
        self._module: Any = None
        self._loaded: Any = None
        self._steps: list[int] = []
        self._modes: dict[torch.nn.Module, bool] = {}
        self._is_planned_batch = True

    def set_up(self, rank: Rank, journal: Journal) -> None:
        """Copy the module, move it to the device and build its optimizers."""
        job, context, labels = self._job, self._context, self._labels
        labels.start(SETUP)
        trainer = self._trainer = fake_trainer(self._package, job, lambda: labels.start("optimizer"))
        trainer.state.fn = self._package.trainer.states.TrainerFn(job.stage)
        copier = HollowCopier(context, trainer)
        for shared in rank.shared:
            copier.share(shared)
        copy_scripted(job.module, copier, context)
        with context.paused():
            root = copier.copy(job.module)
            datamodule = copier.copy(job.loop and job.loop.datamodule)
            # They may name the module outright, in place of their argument, and may hold other models.
            known = set(copier.memo)
            make_optimizer, loss_fn = copier.redirect(job.optimizer, job.loss_fn)
            held = [new for key, new in copier.memo.items() if key not in known and isinstance(new, torch.nn.Module)]
            copier.guard_the_rest(journal)
            journal.keep(make_optimizer, loss_fn)
        resident = [weakref.ref(tensor) for tensor in copier.resident]
        self._trace.counted_addresses |= copier.addresses
        del copier
        module = self._module = (
            root
            if is_a(root, "LightningModule")
            else PlainModule(root, job.stage, make_optimizer, loss_fn, self._trace.note)
        )
        epoch = job.loop.epoch if job.loop else 0
        lightning_steps.attach(trainer, module, datamodule, visible_device(job), BATCHES_PER_EPOCH, epoch)

        # Without a Trainer nothing else would fetch what the module needs to build itself.
        with context.uncounted(), fence(up=job.loop is not None and not job.run_start_hooks):
            rank.prepare(root)
            if job.loop is None and next(module.parameters(), None) is None:
                module.setup(job.stage)
            elif job.loop is None and overrides(module, "setup"):
                self._trace.note(Omission("setup"))
            if job.loop is None or job.run_start_hooks:
                with trainer.precision_plugin.module_init_context():
                    module.configure_model()
            if job.edit_module is not None:
                job.edit_module(root)
            trainer.precision_plugin.convert_module(module)
        self._move(module)
        for tensor in filter(lambda tensor: tensor is not None, (ref() for ref in resident)):
            context.ledger.place(tensor)  # type: ignore[arg-type]
        self._place_held(held)
        labels.watch(root)
        if job.stage == "fit":
            self._build_optimizers()
            count_callbacks(job, context, self._trace)

    def _move(self, module: torch.nn.Module) -> None:
        self._device_mode.counts_what_moves = True
        module.to(visible_device(self._job))
        self._device_mode.counts_what_moves = False
        with self._context.paused():
            for weight in module.parameters():  # Those made by `configure_model` look like constants so far.
                if type(weight) is torch.nn.Parameter and weight.is_floating_point() and (slot := slot_of(weight)):
                    slot.value = None

    def _place_held(self, models: list[torch.nn.Module]) -> None:
        """Count the models that a plain module's `loss_fn` holds, such as a teacher."""
        for tensor in (tensor for model in models for tensor in (*model.parameters(False), *model.buffers(False))):
            if not blocks_of(tensor):
                self._context.ledger.place(tensor)
                for block in blocks_of(tensor):
                    block.category = "buffers"
                    self._trace.note("The model that loss_fn holds is counted under buffers.")

    def _build_optimizers(self) -> None:
        trainer = self._trainer
        trainer.strategy.setup_optimizers(trainer)
        for optimizer in real_optimizers(self._trainer):
            self._trace.optimizers.append(type(optimizer).__name__)
            if self._job.edit_optimizer is not None:
                self._job.edit_optimizer(optimizer)
            self._labels.label_state(optimizer)

    def run(self) -> None:
        job = self._job
        if job.stage != "fit":
            self._labels.emit(Section("inference"))
            self._infer(MAIN_PHASES[job.stage][0], job.batches)
            return
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in real_optimizers(self._trainer)):
            line = definition_line(job.optimizer or type(self._module).configure_optimizers)
            raise Untraceable(
                f"LBFGS ({line}) decides from the loss (aten::_local_scalar_dense) how often to repeat the step "
                "and how much history to keep"
            )
        self._trainer.training = True
        self._start_hooks("on_fit_start", "on_train_start", "on_train_epoch_start")
        batch = self._template(job.batches[0])
        if self._module.automatic_optimization:
            self._train_automatically(batch)
        else:
            self._train_manually(batch)
        if real_optimizers(self._trainer) and not self._labels.backward_passes:
            raise Untraceable("it never ran backward")
        self._modes = {module: module.training for module in self._module.modules()}

    def validate(self) -> None:
        """Validation inside `fit`, on top of the optimizer's state."""
        job = self._job
        if job.stage == "fit" and job.validation_batches:
            # In the middle of an epoch, it can interrupt accumulation, and then the gradients stay.
            self._labels.emit(Section("inference"))
            if job.loop is None or job.loop.validates_between_steps or job.accumulate_grad_batches == 1:
                self._module.on_validation_model_zero_grad()
            self._infer("validation", job.validation_batches)

    def run_smaller_batches(self) -> None:
        """Where a loader also yields smaller batches than the planned one, run one of those."""
        job, course = self._job, self._job.course
        phase, planned = (
            ("validation", job.validation_batches) if job.stage == "fit" else (MAIN_PHASES[job.stage][0], job.batches)
        )
        self._is_planned_batch = False
        if any(epoch.smaller for epoch in course.inference):
            self._labels.emit(Section("smaller inference"))
            pairs = zip(course.inference, planned, strict=True)
            self._infer(phase, tuple(Deferred(epoch.smaller) if epoch.smaller else batch for epoch, batch in pairs))
        if course.training.smaller:
            self._labels.emit(Section("smaller training"))
            self._trainer.training = True
            for module, mode in self._modes.items():
                module.training = mode
            batch, accumulate = self._template(Deferred(course.training.smaller)), course.accumulate
            for offset in self._offsets(accumulate):
                self._train_on(batch, 2 * accumulate + offset, Step(steady=False, syncs=offset == accumulate - 1))

    def hold_static_terms(self) -> None:
        """Gradients and optimizer state without the step: what any step that trains every weight must hold."""
        if self._job.stage != "fit":
            self._labels.emit(Step(steady=True))
            self._labels.start(MAIN_PHASES[self._job.stage][0])
            return
        self._labels.emit(Step(steady=True, syncs=True))
        self._labels.start("backward")
        self._invent_gradients(list(self._module.parameters())[::-1])
        self._labels.start("optimizer")
        for optimizer in real_optimizers(self._trainer):
            if not isinstance(optimizer, torch.optim.LBFGS):
                optimizer.step()

    def _invent_gradients(self, weights: list[torch.Tensor]) -> None:
        for weight in weights:
            if weight.requires_grad and not torch.nn.parameter.is_lazy(weight) and weight.grad is None:
                weight.grad = torch.empty_like(weight)
                self._labels.gradient_ready(weight)

    def _start_hooks(self, *names: str) -> None:
        for name in names if self._job.run_start_hooks else ():
            getattr(self._module, name)()
        self._labels.take_stock()

    def _template(self, batch: Any) -> Any:
        if isinstance(batch, Deferred):
            with self._context.uncounted():
                return batch.build()
        return batch

    def _fetch(self, template: Any, loader_index: int, main: bool) -> Any:
        """A new batch on the device."""
        context, ledger = self._context, self._context.ledger
        self._watchdog.restart()
        context.workspaces_of_step.clear()
        main = main and self._is_planned_batch
        category, ledger.category = ledger.category, "inputs"
        with context.paused():
            batch = HollowCopier(context).copy(template)
            if main:
                self._trace.batch_size = batch_size_of(batch)
        transferred = main and self._job.transferred
        if transferred or self._job.target.kind != "cuda":
            for tensor in tensors_in(batch):
                ledger.place(tensor)
        # Unlike the training loop, the others hold the loader's batch beside its copy in another precision.
        self._loaded = None if self._trainer.training else batch
        if not transferred:
            batch = lightning_steps.transfer(self._trainer, batch, loader_index)
        ledger.category = category
        if main:
            blocks = {block for tensor in tensors_in(batch) for block in blocks_of(tensor)}
            self._trace.input_bytes = sum(block.size_bytes for block in blocks)
        return batch

    def _train_on(self, template: Any, index: int, step: Step, clear_first: bool = False) -> None:
        module, labels = self._module, self._labels
        self._steps.append(len(self._context.ledger.events))
        labels.emit(step)
        if clear_first:
            module.zero_grad()
        labels.start("forward")
        batch = self._fetch(template, 0, main=True)
        lightning_steps.set_batch_index(self._trainer, index)
        module.on_train_batch_start(batch, index)
        output = self._step(lambda piece: lightning_steps.train_on(self._trainer, piece, index), batch, self._job.cut)
        module.on_train_batch_end(output, batch, index)

    def _step(self, step: Callable[[Any], Any], batch: Any, cut: Choice | None) -> Any:
        """Of a batch that is cut, only the largest piece runs. The outputs of all are held, and then joined."""
        if cut is None:
            with self._labels.step():
                return step(batch)
        first, *others = pieces_of(batch, cut)
        if not first.size or (first.whole != cut.requested and has_dimension(batch, cut.requested)):
            raise Untraceable("not every tensor in its batch has the samples in its first dimension")
        with self._labels.step(), sized_for(first, self._trainer):
            output = step(first.batch)
            held = [map_arrays(rows_of(output, first.size, slice(piece.size)), _copy) for piece in others]
        # A second piece, if what the others left behind could raise its peak.
        if any(tensor.dim() for tensor in tensors_in(held)) and not self._trainer.training:
            del output
            with self._labels.step(), sized_for(first, self._trainer):
                output = step(first.batch)
        return joined([output, *held], [piece.size for piece in (first, *others)])

    def _train_automatically(self, batch: Any) -> None:
        """Two optimizer steps."""
        accumulate, clear = self._job.accumulate_grad_batches, self._job.clear_gradients_first
        for cycle in range(2):
            for offset in self._offsets(accumulate):
                if offset:
                    sparse.accumulate(self._context, self._module.parameters(), offset)
                step = Step(steady=cycle == 1, syncs=offset == accumulate - 1)
                self._train_on(batch, cycle * accumulate + offset, step, clear and offset == 0)

    def _offsets(self, accumulate: int) -> list[int]:
        """Which batches of a step to run. Those in the middle are like the last, unless ranks reduce in that one."""
        middle = min(1, accumulate - 1) if self._job.target.card and self._job.parallelism.world_size > 1 else 0
        return sorted({0, middle, accumulate - 1})

    def _train_manually(self, batch: Any) -> None:
        counts, optimizers = self._labels.optimizer_steps, real_optimizers(self._trainer)
        first_steady = index = 0
        while index < 2 or (index < _MOST_MANUAL_BATCHES and any(counts[id(each)] < 2 for each in optimizers)):
            if not index or any(counts[id(each)] == 0 for each in optimizers) or not optimizers:
                first_steady = min(index + 1, _MOST_MANUAL_BATCHES - 1 if optimizers else 1)
            self._train_on(batch, index, Step(steady=False, syncs=True))
            index += 1
        if idle := [each for each in optimizers if counts[id(each)] < 2]:
            self._trace.note(f"An optimizer did not step twice in {index} batches, so its steps are assumed.")
            for cycle in range(2):
                first_steady = index + cycle
                self._train_on(batch, index + cycle, Step(steady=False, syncs=True))
                for optimizer in idle:
                    self._invent_gradients([weight for group in optimizer.param_groups for weight in group["params"]])
                    optimizer.step()
        events = self._context.ledger.events
        for position in self._steps[first_steady:]:
            events[position] = Step(steady=True, syncs=True)

    def _infer(self, phase: str, batches: tuple[Any, ...]) -> None:
        module, trainer, labels = self._module, self._trainer, self._labels
        setattr(trainer, {"validation": "validating", "test": "testing", "predict": "predicting"}[phase], True)
        getattr(module, f"on_{phase}_model_eval")()
        # Inference mode frees nothing sooner than this, and hides what composite ops are made of.
        with torch.no_grad():
            if self._is_planned_batch:
                self._start_hooks(f"on_{phase}_start", f"on_{phase}_epoch_start")
            for loader_index, template in enumerate(batches):
                template = self._template(template)
                where = (0, loader_index) if len(batches) > 1 else (0,)
                labels.emit(Step(steady=self._is_planned_batch))
                labels.start(phase)
                batch = self._fetch(template, loader_index, main=self._job.stage != "fit" and loader_index == 0)
                getattr(module, f"on_{phase}_batch_start")(batch, *where)
                step = partial(lightning_steps.infer_on, trainer, f"{phase}_step", indices=where)
                output = self._step(
                    step, batch, self._job.validation_cut if self._job.stage == "fit" else self._job.cut
                )
                getattr(module, f"on_{phase}_batch_end")(output, batch, *where)
                del batch, output
        labels.take_stock()
        if phase == "predict" and self._job.loop and self._job.target.kind == "cpu":
            self._trace.note(Omission("predictions"))


def _copy(array: Any) -> Any:
    return array.detach().clone() if isinstance(array, torch.Tensor) else array
