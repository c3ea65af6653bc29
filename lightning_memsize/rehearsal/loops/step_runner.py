"""Lightning's batches by hand: fetching one, and running the step and the batch hooks on it."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from lightning_memsize._compat import lightning_steps
from lightning_memsize._compat.classes import is_a, overrides
from lightning_memsize._compat.lightning_steps import real_optimizers
from lightning_memsize._compat.torch_tensors import has_storage
from lightning_memsize.inputs.batches import batch_size_of, map_arrays, on_host, rows_of, stretched, tensors_in
from lightning_memsize.inputs.cutting.joining import Joiner
from lightning_memsize.inputs.cutting.module_state import with_batch_size
from lightning_memsize.inputs.data.building import build_batch
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.records.batch_recipes import BatchRecipe
from lightning_memsize.records.job import Job, LazyBatch
from lightning_memsize.records.notes import PREDICTIONS, Omission
from lightning_memsize.records.schedule import EpochProfile
from lightning_memsize.records.step_plan import StepInputs
from lightning_memsize.records.trace import HOOKS, MAIN_PHASES, Block, Step, Trace
from lightning_memsize.rehearsal.hollowing import hollow_copy
from lightning_memsize.rehearsal.loops.containers import ContainerRef, find_containers
from lightning_memsize.rehearsal.loops.counters import CounterRef, numbers_in
from lightning_memsize.rehearsal.loops.hooks import HookRunner, cause_of, needs_tracing, with_failing_line
from lightning_memsize.rehearsal.loops.micro_batches import MicroBatches, inputs_of
from lightning_memsize.rehearsal.loops.position import RunPosition
from lightning_memsize.rehearsal.loops.random_choices import RandomChoices
from lightning_memsize.rehearsal.tracing import sparse
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.deferred import Value
from lightning_memsize.rehearsal.tracing.hollow import blocks_of, slot_of
from lightning_memsize.rehearsal.tracing.labels import Labels

# Under manual optimization, how long to wait for every optimizer to step twice, as with a GAN's critic ratio.
_MOST_MANUAL_BATCHES = 12
# The most batches that one step may take from its `dataloader_iter`.
_MOST_FETCHED_BATCHES = 256
# The attribute of the Trainer that is true during each phase of inference.
_TRAINER_FLAGS = {"validation": "validating", "test": "testing", "predict": "predicting"}

Around = Callable[[], AbstractContextManager[object]]
"""A function that returns a context to run a batch in, such as `GrowthTracker.measuring`."""


class StepRunner:
    """Runs single batches and optimizer steps on the hollow module, in the order of Lightning's loops.

    The caller builds a *template* of a batch once. Each batch that runs is a new hollow copy of that template, which is
    moved to the device, passed through the batch hooks and the step, and dropped when Lightning would drop it. The
    runner also holds what all loops share: the job, the trace, the fake Trainer, the hooks and the position in the run.

    Batches that would only repeat others are left out. For example, with `accumulate_grad_batches=8` on one device,
    `reach_steady_state` runs four batches in place of sixteen:

    - `batch_idx` 0 makes the gradients.
    - `batch_idx` 7 adds to them, and the optimizer steps and makes its state.
    - `batch_idx` 8 and 15 do the same on top of that state. They are marked as steady: a long run repeats them.

    Likewise, of a batch that is cut into micro-batches, only the heaviest micro-batches run.
    """

    def __init__(
        self,
        job: Job,
        trace: Trace,
        context: TraceContext,
        labels: Labels,
        watchdog: Watchdog,
        hooks: HookRunner,
        run_position: RunPosition,
    ) -> None:
        self.job = job
        self.trace = trace
        self.context = context
        self.labels = labels
        self.hooks = hooks
        self.run_position = run_position
        self.random_choices = RandomChoices(context.evaluator)
        self.trainer = hooks.trainer
        self.module = hooks.trainer.lightning_module
        self.training_batches_run = 0
        self.batch_dimensions: set[int] = set()
        """The lengths that tensors have had outside the hooks that end a loop, as far as `end_loop` has looked."""
        self.last_loop_end = 0
        """The position in the ledger up to which it has looked."""
        self._watchdog = watchdog
        self._steps_after_assuming: dict[int, int] = {}
        """By the id of each optimizer whose steps were made up, the number of steps that it had taken after those."""
        self._predictions: dict[str, list[Any]] = {PREDICTIONS: []}
        """What `Trainer.predict` collects. The list is in a dict so that a ContainerRef can point at it."""
        self._batch_from_loader: Any = None
        """The current batch of inference as the loader gave it. This attribute only keeps the batch alive."""

    # What the loops share.

    @property
    def hook_owners(self) -> list[Any]:
        """The callbacks that are rehearsed, and then the module with its submodules, apart from metrics."""
        modules = [module for module in self.module.modules() if not is_a(module, "Metric")]
        return [*self.hooks.callbacks, *modules]

    def numbers(self) -> dict[CounterRef, float]:
        """Return the numbers that the `hook_owners` keep, any of which may count batches or epochs."""
        return numbers_in(self.hook_owners, self.context)

    def containers(self) -> dict[str, ContainerRef]:
        """Return every container in which batches may leave something, by name."""
        owners = list(self.module.named_modules(prefix="self"))
        owners += [(type(callback).__name__, callback) for callback in self.hooks.callbacks]
        containers = find_containers(owners)
        containers[PREDICTIONS] = ContainerRef(PREDICTIONS, self._predictions, PREDICTIONS)
        return containers

    def mark_boundary(self) -> int:
        """Return the position of the next event, as a place at which the ledger can be cut.

        The next phase gets a Phase event even if it is the current one, so that what follows can stand alone.
        """
        self.labels.phase = ""
        return self.context.ledger.position()

    @contextmanager
    def noting_failure(self, subject: str) -> Iterator[None]:
        """Turn a failure inside into a note on `subject`, so that it costs only this part of the run."""
        try:
            yield
        except BaseException as error:
            kind: Any = "later_untraced" if needs_tracing(error, self.context) else "later_stopped"
            self.trace.note(Omission(kind, with_failing_line(subject, error), cause_of(error)))
        else:
            return
        # The failed step may have left tensors in reference cycles.
        gc.collect()

    def run_hooks(self, phase: str, *names: str) -> None:
        """Run the named hooks of the callbacks and the module in this phase, and label any weights that they add."""
        if self.hooks.exist(*names):
            self.labels.start(phase)
            self.hooks.call_all(*names)
            self.labels.label_module()

    # Making batches.

    def template(self, batch: Any) -> Any:
        """Return the template for one of a job's batches, or for a recipe. It takes no memory on the device."""
        with self.context.uncounted():
            return stretched(build_batch(batch), self.job.stretch)

    def batches_with_extreme_values(self, loader: EpochProfile) -> list[BatchRecipe]:
        """Return the loader's batches in which the tensors whose values the step has read are at their extremes."""
        recipes: list[BatchRecipe] = []
        for tensor_position in sorted(self.context.inputs_read):
            if tensor_position < len(loader.others):
                recipes += loader.others[tensor_position]
        return recipes

    def _fetch(self, template: Any, loader_index: int, *, is_main_loader: bool, transfers: bool = True) -> Any:
        """Return a new batch like the template, on the device unless `transfers` is false.

        The main loader is that of training, or the first of another stage. The trace describes its first batch.
        """
        context = self.context
        ledger = context.ledger
        self._watchdog.restart()
        self.random_choices.start_batch()
        if context.branches is not None:
            context.branches.start_batch()
        context.workspaces_of_step.clear()
        is_described = is_main_loader and not self.trace.input_bytes
        previous_category = ledger.category
        ledger.category = "inputs"

        with context.paused():
            batch = hollow_copy(template, context)
            if is_described:
                self.trace.batch_size = batch_size_of(batch)
            context.inputs = _values_of(batch)
        is_transferred = is_main_loader and self.job.progress.batch_is_transferred
        if is_transferred or self.job.target.kind != "cuda":
            for tensor in tensors_in(batch):
                ledger.place(tensor)
        # Unlike the training loop, the others hold the loader's batch beside its copy in another precision.
        self._batch_from_loader = None if self.trainer.training else batch
        if transfers and not is_transferred:
            batch = lightning_steps.transfer(self.trainer, batch, loader_index)

        ledger.category = previous_category
        if is_described:
            self.trace.input_bytes = _device_bytes_of(batch)
        return batch

    def _dataloader_iter(self, template: Any, index: int, loader_index: int, *, is_main_loader: bool) -> Iterator[Any]:
        """Yield what a step that takes `dataloader_iter` gets. Such a step moves its batches to the device itself."""
        for batch_index in range(index, index + _MOST_FETCHED_BATCHES):
            # A variable for the batch would keep it alive until the next is fetched.
            yield (
                self._fetch(template, loader_index, is_main_loader=is_main_loader, transfers=False),
                batch_index,
                loader_index,
            )
        raise Untraceable(f"it takes more than {_MOST_FETCHED_BATCHES} batches from dataloader_iter")

    # Calling the step, on a whole batch or on micro-batches.

    def _call_step(self, phase: str, step: Callable[[Any], Any], batch: Any, *, all_micro_batches: bool = False) -> Any:
        """Call the step on the batch, or on its micro-batches if the job cuts it, and return the output."""
        cut = self.job.validation_cut if self._is_validation_in_fit(phase) else self.job.cut
        if cut is None:
            self._describe_whole_batch(phase, batch)
            with self.labels.step():
                return step(batch)
        with self.context.paused():
            micro_batches = MicroBatches(batch, cut)
        self._keep_if_largest(phase, micro_batches.inputs)
        return self._call_on_micro_batches(step, micro_batches, all_micro_batches)

    def _call_on_micro_batches(
        self, step: Callable[[Any], Any], micro_batches: MicroBatches, all_micro_batches: bool
    ) -> Any:
        """Call the step on the heaviest micro-batches, hold an output for every micro-batch, and return those joined.

        With `all_micro_batches`, the heaviest runs once more for each other micro-batch, so that the step leaves as
        much behind as it does in a real batch.
        """

        def run(position: int) -> Any:
            size = micro_batches.sizes[position]
            with self.labels.step(), with_batch_size(size, micro_batches.batch_size, self.trainer):
                return step(micro_batches.take(position))

        heaviest, *also_heavy = micro_batches.heaviest
        for position in also_heavy:
            run(position)
        output = run(heaviest)

        # Copies of that output stand for the outputs of the other micro-batches.
        heaviest_size = micro_batches.sizes[heaviest]
        other_sizes = [size for position, size in enumerate(micro_batches.sizes) if position != heaviest]
        other_outputs = [map_arrays(rows_of(output, heaviest_size, slice(size)), _copy) for size in other_sizes]
        holds_more_than_scalars = any(tensor.dim() > 0 for tensor in tensors_in(other_outputs))
        if all_micro_batches:
            repeats = len(other_sizes)
        elif holds_more_than_scalars and not self.trainer.training:
            # The last micro-batch runs on top of all other outputs, which may raise its peak.
            repeats = 1
        else:
            repeats = 0
        for _ in range(repeats):
            del output  # It would otherwise live until the step returns.
            output = run(heaviest)

        output_sizes = [heaviest_size] + [min(size, heaviest_size) for size in other_sizes]
        return Joiner(output_sizes).join((), [output, *other_outputs])

    def _is_validation_in_fit(self, phase: str) -> bool:
        return self.job.stage == "fit" and phase == "validation"

    def _describe_whole_batch(self, phase: str, batch: Any) -> None:
        """Record the samples of a batch that is not cut, for a live run to compare its own batches with."""
        job = self.job
        if batch is None or job.loop is None:
            return
        if self._is_validation_in_fit(phase):
            planned_batch = job.validation_batches[0]
            expected_size = None
        else:
            planned_batch = job.batches[0]
            expected_size = job.batch_size
        if isinstance(planned_batch, LazyBatch):
            expected_size = planned_batch.size
        with self.context.paused():
            self._keep_if_largest(phase, inputs_of(batch, expected_size))

    def _keep_if_largest(self, phase: str, inputs: StepInputs) -> None:
        largest = self.trace.inputs.get(phase)
        if largest is None or inputs.input_bytes > largest.input_bytes:
            self.trace.inputs[phase] = inputs

    # Training.

    def train_on(self, template: Any, offset: int, index: int, step: Step, *, clears_gradients: bool = False) -> None:
        """Run one training batch with its hooks.

        `offset` is the batch's place in gradient accumulation, which decides whether the optimizer steps. `index` is
        the `batch_idx` that the user's code is shown, and `step` the event that starts the batch.
        """
        self.training_batches_run += 1
        self.labels.emit(step)
        if clears_gradients:
            self.module.zero_grad()
        self.labels.start("forward")
        if self.job.takes_iterator():
            iterator = self._dataloader_iter(template, offset, 0, is_main_loader=True)
            batch = None
        else:
            iterator = None
            batch = self._fetch(template, 0, is_main_loader=True)
        lightning_steps.set_batch_index(self.trainer, offset)
        batch_idx = self.run_position.start_batch(index, self.trainer.steps_done)

        def training_step(samples: Any) -> Any:
            return lightning_steps.train_on(self.trainer, samples, offset, batch_idx, iterator)

        self.hooks.call_batch_hook("on_train_batch_start", batch, batch_idx)
        output = self._call_step("forward", training_step, batch)
        if self.hooks.exist("on_train_batch_end"):
            self.labels.start(HOOKS)
            self.hooks.call_batch_hook("on_train_batch_end", output, batch, batch_idx)

    def run_optimizer_step(
        self, template: Any, first_index: int, *, steady: bool, around_last_batch: Around = nullcontext
    ) -> int:
        """Run the batches of one optimizer step from the `batch_idx` `first_index` on, and return the next index.

        Under manual optimization that is one batch, whatever its step does.
        """
        job = self.job
        is_automatic = self.module.automatic_optimization
        # If the job cuts its batches, accumulation counts micro-batches, and several of them share a `batch_idx`.
        accumulation = self.trainer.accumulate_grad_batches if is_automatic else 1
        micro_batches = 1
        if job.cut is not None and is_automatic:
            micro_batches = job.cut.micro_batches

        last_offset = accumulation - 1
        offsets = {0, last_offset}
        # The batches in the middle are like the last, unless ranks reduce their gradients in the last.
        if job.target.gpu and job.parallelism.world_size > 1:
            offsets.add(min(1, last_offset))

        for offset in sorted(offsets):
            is_first = offset == 0
            is_last = offset == last_offset
            if not is_first:
                sparse.accumulate(self.context, self.module.parameters(), offset)
            index = first_index + offset // micro_batches
            clears_gradients = job.clear_gradients_first and is_automatic and is_first
            around_batch = around_last_batch if is_last else nullcontext
            with around_batch():
                self.train_on(template, offset, index, Step(steady, syncs=is_last), clears_gradients=clears_gradients)
        return first_index + max(accumulation // micro_batches, 1)

    def reach_steady_state(self, template: Any, around_last_batch: Around) -> int:
        """Train from the start of an epoch until every optimizer has stepped twice, and return the next `batch_idx`."""
        if not self.module.automatic_optimization:
            return self._reach_steady_state_manually(template, around_last_batch)
        next_index = self.run_optimizer_step(template, 0, steady=False)
        self.run_position.is_steady = True
        return self.run_optimizer_step(template, next_index, steady=True, around_last_batch=around_last_batch)

    def _reach_steady_state_manually(self, template: Any, around_last_batch: Around) -> int:
        """Do the work of `reach_steady_state` for a step that decides for itself when each optimizer steps.

        Which batches are the steady ones is known only afterwards, so they are marked then. For the same reason, every
        batch but the first runs inside `around_last_batch`.
        """
        optimizers = real_optimizers(self.trainer)
        batch_starts: list[int] = []

        def run_batch() -> None:
            index = len(batch_starts)
            batch_starts.append(self.context.ledger.position())
            around_batch = around_last_batch if index > 0 else nullcontext
            with around_batch():
                self.run_optimizer_step(template, index, steady=False)

        def with_fewer_steps_than(count: int) -> list[torch.optim.Optimizer]:
            return [optimizer for optimizer in optimizers if self.labels.optimizer_steps[id(optimizer)] < count]

        first_steady_index = 1
        for index in range(_MOST_MANUAL_BATCHES):
            if index >= 2 and not with_fewer_steps_than(2):
                break
            if with_fewer_steps_than(1):
                # Some optimizer has no state yet, so the next batch is the earliest that can be steady.
                first_steady_index = min(index + 1, _MOST_MANUAL_BATCHES - 1)
            elif index > 0:
                self.run_position.is_steady = True
            run_batch()

        if idle_optimizers := with_fewer_steps_than(2):
            for _ in range(2):
                first_steady_index = len(batch_starts)
                run_batch()
                for optimizer in idle_optimizers:
                    self._assume_step(optimizer)

        self.run_position.is_steady = True
        first_steady_index = min(first_steady_index, len(batch_starts) - 1)
        self._mark_batches_as_steady(since=batch_starts[first_steady_index])
        return len(batch_starts)

    def _assume_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Step an optimizer that the user's code has not, on gradients that are made up."""
        for group in optimizer.param_groups:
            _invent_gradients(self.labels, group["params"])
        optimizer.step()
        self._steps_after_assuming[id(optimizer)] = self.labels.optimizer_steps[id(optimizer)]

    def has_idle_optimizer(self) -> bool:
        """Return whether some optimizer's steps were made up, and the user's code has not stepped it since."""
        steps_now = self.labels.optimizer_steps
        return any(steps_now[optimizer_id] == steps for optimizer_id, steps in self._steps_after_assuming.items())

    def _mark_batches_as_steady(self, since: int) -> None:
        events = self.context.ledger.events
        for position in range(since, len(events)):
            if type(events[position]) is Step:
                events[position] = Step(steady=True, syncs=True)

    # Inference.

    @contextmanager
    def evaluating(self, phase: str) -> Iterator[None]:
        """Inside this, the Trainer and the module are in this phase of inference, and gradients are off."""
        training_modes = [(module, module.training) for module in self.module.modules()]
        setattr(self.trainer, _TRAINER_FLAGS[phase], True)
        getattr(self.module, f"on_{phase}_model_eval")()
        try:
            # Inference mode frees nothing sooner than this, and hides what composite ops are made of.
            with torch.no_grad():
                yield
            self.labels.label_module()
        finally:
            self.trainer.training = True
            for module, was_training in training_modes:
                module.training = was_training
        if phase == "validation" and overrides(self.module, "on_validation_model_train"):
            self.module.on_validation_model_train()

    def infer(
        self, phase: str, templates: Sequence[Any], index: int, *, steady: bool = False, all_micro_batches: bool = False
    ) -> list[int]:
        """Run the batch with this index of each loader, and return the position at which each batch's events start.

        Call this inside `evaluating`, with one template for each loader.
        """
        starts = []
        for loader_index, template in enumerate(templates):
            self.labels.emit(Step(steady))
            starts.append(len(self.context.ledger.events))
            # Lightning passes `dataloader_idx` only if there are several loaders.
            indices = (index, loader_index) if len(templates) > 1 else (index,)
            self._infer_on(phase, template, loader_index, indices, all_micro_batches)
        self._batch_from_loader = None
        return starts

    def _infer_on(
        self, phase: str, template: Any, loader_index: int, indices: tuple[int, ...], all_micro_batches: bool
    ) -> None:
        """Run one batch of inference with its hooks. The batch and its output die when this returns."""
        job = self.job
        step_name = f"{phase}_step"
        self.labels.start(phase)
        is_main_loader = job.stage != "fit" and loader_index == 0
        if job.takes_iterator(step_name):
            iterator = self._dataloader_iter(template, indices[0], loader_index, is_main_loader=is_main_loader)
            batch = None
        else:
            iterator = None
            batch = self._fetch(template, loader_index, is_main_loader=is_main_loader)
        step = partial(lightning_steps.infer_on, self.trainer, step_name, indices=indices, iterator=iterator)

        self.hooks.call_batch_hook(f"on_{phase}_batch_start", batch, *indices)
        output = self._call_step(phase, step, batch, all_micro_batches=all_micro_batches)
        self.hooks.call_batch_hook(f"on_{phase}_batch_end", output, batch, *indices)
        if phase == "predict" and job.loop is not None and job.loop.keeps_predictions:
            self._predictions[PREDICTIONS].append(on_host(output))

    # What is left to count when the step cannot be traced.

    def hold_static_terms(self) -> None:
        """Allocate what the stage must hold whatever its step does, which in `fit` is gradients and optimizer state."""
        if self.job.stage == "fit":
            hold_training_state(self.labels, self.module, real_optimizers(self.trainer))
        else:
            self.labels.emit(Step(steady=True))
            self.labels.start(MAIN_PHASES[self.job.stage][0])

    def run_one_batch(self) -> None:
        """Run one steady batch of the stage. Call this after `hold_static_terms`."""
        job = self.job
        templates = [self.template(batch) for batch in job.batches]
        if job.stage == "fit":
            self.trainer.training = True
            step = Step(steady=True, syncs=True)
            self.train_on(templates[0], 0, 0, step, clears_gradients=job.clear_gradients_first)
        else:
            phase = MAIN_PHASES[job.stage][0]
            with self.evaluating(phase):
                self.infer(phase, templates, 0, steady=True)


def hold_training_state(labels: Labels, module: torch.nn.Module, optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """Allocate gradients and optimizer state without the step, as any step that trains every weight must."""
    labels.emit(Step(steady=True, syncs=True))
    labels.start("backward")
    # Backward reaches the last layers first.
    _invent_gradients(labels, reversed(list(module.parameters())))
    labels.start("optimizer")
    for optimizer in optimizers:
        # LBFGS cannot step without a closure.
        if not isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step()


def _invent_gradients(labels: Labels, weights: Iterable[torch.Tensor]) -> None:
    """Give a gradient to each of these weights that needs one and has none."""
    for weight in weights:
        if weight.requires_grad and not torch.nn.parameter.is_lazy(weight) and weight.grad is None:
            weight.grad = torch.empty_like(weight)
            labels.gradient_ready(weight)


def _values_of(batch: Any) -> dict[int, tuple[int, Value]]:
    """Return the contents of a hollow batch's tensors, where they are known, in the form of `TraceContext.inputs`."""
    values = {}
    for position, tensor in enumerate(tensors_in(batch)):
        slot = slot_of(tensor) if has_storage(tensor) else None
        if slot is not None and slot.value is not None:
            values[id(slot.value)] = (position, slot.value)
    return values


def _device_bytes_of(batch: Any) -> int:
    """Return the size of a batch on the device. Tensors that share a storage count once."""
    blocks: set[Block] = set()
    for tensor in tensors_in(batch):
        blocks.update(blocks_of(tensor))
    return sum(block.size_bytes for block in blocks)


def _copy(array: Any) -> Any:
    """Return a copy of a tensor, without its graph. A NumPy array is returned as it is."""
    if isinstance(array, torch.Tensor):
        return array.detach().clone()
    return array
