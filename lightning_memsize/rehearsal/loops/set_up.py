"""Setting the hollow module up as a Trainer would: on the device, with its optimizers and callbacks."""

import re
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lightning_memsize._compat import lightning_steps
from lightning_memsize._compat.callbacks import AVERAGING, taking_memory
from lightning_memsize._compat.classes import is_a, overrides, package_of
from lightning_memsize._compat.lightning_steps import real_optimizers
from lightning_memsize.inputs.batches import tensors_in
from lightning_memsize.isolation import seal
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.schedule import DEFAULT_EPOCHS
from lightning_memsize.records.trace import SETUP, Alloc, Trace
from lightning_memsize.rehearsal.edits import edit_module, edit_optimizer
from lightning_memsize.rehearsal.hollowing import Hollower, hollow_scripted
from lightning_memsize.rehearsal.loops.fake_trainer import BATCHES_PER_EPOCH, fake_trainer, take_place_of
from lightning_memsize.rehearsal.loops.hooks import HookRunner
from lightning_memsize.rehearsal.loops.plain import PlainModule
from lightning_memsize.rehearsal.loops.position import Point, RunPosition
from lightning_memsize.rehearsal.loops.step_runner import StepRunner
from lightning_memsize.rehearsal.options import Inspector
from lightning_memsize.rehearsal.placing import materialise, move_to_device
from lightning_memsize.rehearsal.ranks.fsdp_units import UNITS
from lightning_memsize.rehearsal.ranks.rank import Rank
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.device_mode import DeviceMode
from lightning_memsize.rehearsal.tracing.hollow import blocks_of
from lightning_memsize.rehearsal.tracing.labels import Labels

# A module with such a name or class suggests a mixture of experts. That decides only whether the note on shapes that
# depend on the weights mentions experts. No figure depends on it.
_EXPERT_NAMES = re.compile(r"expert|moe|router", re.IGNORECASE)


class _HollowObjects(NamedTuple):
    """The objects of a job, once they are hollow."""

    root: torch.nn.Module
    """The user's module, which need not be a LightningModule."""
    datamodule: Any
    callbacks: list[Any]
    """The Trainer's callbacks that may take memory."""
    make_optimizer: Callable[..., Any] | None
    loss_fn: Callable[..., torch.Tensor] | None
    other_models: list[torch.nn.Module]
    """The modules that only `make_optimizer` or `loss_fn` leads to, such as a teacher."""
    resident_storages: list[weakref.ref[torch.UntypedStorage]]
    """The hollow storages whose real ones are on the device already."""


class ModuleSetUp:
    """Takes the user's objects to where a real run has them just before its first hook, and traces what that takes.

    The order is that of `Trainer.fit`: attach the module to the Trainer, let it configure itself, convert its
    precision, move it to the device, and build its optimizers. Before all that, the objects are made hollow.
    """

    def __init__(
        self, job: Job, trace: Trace, context: TraceContext, device_mode: DeviceMode, labels: Labels, watchdog: Watchdog
    ) -> None:
        self._job = job
        self._trace = trace
        self._context = context
        self._device_mode = device_mode
        self._labels = labels
        self._watchdog = watchdog
        self._hooks: HookRunner | None = None

    def set_up(self, rank: Rank, inspector: Inspector | None) -> StepRunner:
        """Make the module hollow, move it to the device, build its optimizers, and return the runner of its steps."""
        job = self._job
        context = self._context
        self._labels.start(SETUP)
        run_position = _run_position_of(job)
        trainer = self._build_trainer(run_position, rank)

        objects = self._hollow_objects(trainer, rank)
        module: Any = objects.root
        if not is_a(module, "LightningModule"):
            module = PlainModule(objects.root, job.stage, objects.make_optimizer, objects.loss_fn, self._trace.note)
        lightning_steps.attach(trainer, module, objects.datamodule, context.device, BATCHES_PER_EPOCH)

        with self._before_the_move():
            rank.prepare(objects.root)
            self._let_module_build_itself(module, trainer)
            seal.end_access()
            edit_module(objects.root, job, inspector, context)
            materialise(module)
            trainer.precision_plugin.convert_module(module)
        move_to_device(module, objects.resident_storages, context, self._device_mode)
        self._count_other_models(objects)
        self._describe_module(objects.root)

        self._hooks = HookRunner(trainer, objects.callbacks, context, self._trace, self._watchdog)
        if job.stage == "fit":
            self._build_optimizers(trainer)
        return StepRunner(job, self._trace, context, self._labels, self._watchdog, self._hooks, run_position)

    def _build_trainer(self, run_position: RunPosition, rank: Rank) -> Any:
        job = self._job
        package = package_of(job.module)
        trainer = fake_trainer(package, job, run_position, rank.reads, self._on_hook_in_a_step)
        trainer.state.fn = package.trainer.states.TrainerFn(job.stage)
        if job.loop is not None:
            take_place_of(job.module.trainer, trainer)
        return trainer

    def _on_hook_in_a_step(self, name: str, *args: Any) -> None:
        if name == "on_before_optimizer_step":
            self._labels.start("optimizer")
        if self._hooks is not None:
            self._hooks.call_callbacks(name, *args)

    def _hollow_objects(self, trainer: Any, rank: Rank) -> _HollowObjects:
        """Make the job's objects hollow, and count what else a script has put on the GPU.

        The Hollower must not outlive this method, since it would keep tensors alive that the move to the device frees.
        """
        job = self._job
        context = self._context
        hollower = Hollower(context, trainer, rank.unsharded_weights)
        hollow_scripted(job.module, hollower, context)
        datamodule = None
        callbacks = []
        with context.paused():
            root = hollower.hollow(job.module)
            if job.loop is not None:
                datamodule = hollower.hollow(job.loop.datamodule)
                callbacks = hollower.hollow(taking_memory(job.loop.callbacks))
            modules_so_far = len(hollower.modules)
            make_optimizer, loss_fn = hollower.hollow((job.optimizer, job.loss_fn))
            other_models = hollower.modules[modules_so_far:]

        self._trace.counted_addresses |= hollower.resident_addresses
        for block in job.on_the_gpu:
            if block not in hollower.resident_blocks:
                context.ledger.events.append(Alloc(replace(block, category="buffers")))
        return _HollowObjects(
            root, datamodule, callbacks, make_optimizer, loss_fn, other_models, hollower.resident_storages
        )

    def _before_the_move(self) -> AbstractContextManager[None]:
        """Return the context for what the module does before it moves to the device.

        What the module itself puts on a GPU then is counted, unless the strategy splits the weights. The model of such
        a strategy counts them, from the move on.
        """
        if self._job.target.gpu and self._job.parallelism.keeps_weights_whole:
            return nullcontext()
        return self._context.uncounted()

    def _let_module_build_itself(self, module: Any, trainer: Any) -> None:
        """Call those of `setup` and `configure_model` that the module needs and the real run has not called."""
        job = self._job
        if job.loop is None:
            has_weights = next(module.parameters(), None) is not None
            if not has_weights:
                # Without a Trainer, nothing else would fetch what the module needs to build itself.
                module.setup(job.stage)
            elif overrides(module, "setup"):
                self._trace.note(Omission("setup"))
        if job.progress.reached == "nothing":
            with trainer.precision_plugin.module_init_context():
                module.configure_model()

    def _count_other_models(self, objects: _HollowObjects) -> None:
        """Count the models that a callback or a plain module's `loss_fn` holds, such as an average or a teacher."""
        on_the_cpu = self._job.target.kind == "cpu"
        for callback in objects.callbacks:
            self._count_as_buffers(_tensors_on_the_device(callback, on_the_cpu), holder=type(callback).__name__)
        for model in objects.other_models:
            # The submodules are in the list themselves.
            tensors = [*model.parameters(recurse=False), *model.buffers(recurse=False)]
            self._count_as_buffers(tensors, holder="loss_fn")

    def _count_as_buffers(self, tensors: list[torch.Tensor], holder: str) -> None:
        """Count those of these tensors on the device that are not counted there yet."""
        for tensor in tensors:
            if blocks_of(tensor):
                continue
            self._context.ledger.place(tensor)
            for block in blocks_of(tensor):
                block.category = "buffers"
                block.name = holder
                if isinstance(tensor, torch.nn.Parameter):
                    self._trace.note(f"The model that {holder} holds is counted under buffers.")

    def _describe_module(self, root: torch.nn.Module) -> None:
        """Label the module's parts in the trace, and record what follows from them."""
        trace = self._trace
        self._labels.watch(root, vars(root).get(UNITS, []))
        self._context.has_experts = any(
            _EXPERT_NAMES.search(f"{name} {class_name}") for name, class_name in trace.modules.items()
        )
        trace.frozen_at_first = frozenset(parameter.name for parameter in trace.parameters if not parameter.trainable)

    def _build_optimizers(self, trainer: Any) -> None:
        trainer.strategy.setup_optimizers(trainer)
        for optimizer in real_optimizers(trainer):
            edit_optimizer(optimizer, self._job)
            self._labels.label_state(optimizer)


def _tensors_on_the_device(callback: Any, on_the_cpu: bool) -> list[torch.Tensor]:
    """Return the tensors that a callback is taken to keep on the device: its models', and on a CPU all others too."""
    if is_a(callback, *AVERAGING) and not on_the_cpu:
        # Lightning's averages move to the device by themselves.
        return []
    attributes = list(vars(callback).values())
    tensors: list[torch.Tensor] = []
    for attribute in attributes:
        if isinstance(attribute, torch.nn.Module):
            tensors += attribute.parameters()
            tensors += attribute.buffers()
    if on_the_cpu:
        tensors += tensors_in(attributes, objects=False)
    return tensors


def _run_position_of(job: Job) -> RunPosition:
    """Return the position at the start of the job's run, with defaults for the lengths that are not known."""
    schedule = job.schedule
    max_steps = schedule.steps
    if schedule.epochs is not None:
        max_epochs = schedule.epochs
    elif max_steps is not None:
        max_epochs = sys.maxsize
    else:
        max_epochs = DEFAULT_EPOCHS
    first_epoch = 0
    first_step = 0
    if job.loop is not None:
        first_epoch = job.loop.epoch
        first_step = job.loop.step
    batches_per_epoch = schedule.training.length or BATCHES_PER_EPOCH
    return RunPosition(Point(first_epoch), first_step, batches_per_epoch, max_epochs, max_steps)
