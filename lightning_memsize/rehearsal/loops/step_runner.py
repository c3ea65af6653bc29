"""Lightning's batches by hand: fetching one, and running the step and the batch hooks on it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from lightning_memsize._compat import lightning_steps
from lightning_memsize._compat.classes import overrides
from lightning_memsize._compat.lightning_steps import real_optimizers
from lightning_memsize._compat.torch_tensors import has_storage
from lightning_memsize.inputs.batches import batch_size_of, map_arrays, on_host, rows_of, stretched, tensors_in
from lightning_memsize.inputs.cutting.joining import Joiner
from lightning_memsize.inputs.cutting.owners import sized_for
from lightning_memsize.inputs.data.building import build_batch
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.records.job import Job, LazyBatch
from lightning_memsize.records.notes import PREDICTIONS
from lightning_memsize.records.step_plan import StepInputs
from lightning_memsize.records.trace import HOOKS, MAIN_PHASES, Step, Trace
from lightning_memsize.rehearsal.hollowing import hollow_copy
from lightning_memsize.rehearsal.loops.containers import ContainerRef, places_in
from lightning_memsize.rehearsal.loops.hooks import HookRunner
from lightning_memsize.rehearsal.loops.micro_batches import MicroBatches, inputs_of
from lightning_memsize.rehearsal.loops.position import RunPosition
from lightning_memsize.rehearsal.loops.random_choices import RandomChoices
from lightning_memsize.rehearsal.tracing import sparse
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.hollow import blocks_of, slot_of
from lightning_memsize.rehearsal.tracing.labels import Labels

# Under manual optimization, how long to wait for every optimizer to step twice, as with a GAN's critic ratio.
_MOST_MANUAL_BATCHES = 12
_MOST_FETCHED = 256
_FLAGS = {"validation": "validating", "test": "testing", "predict": "predicting"}
Around = Callable[[], AbstractContextManager[object]]


class StepRunner:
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
        self.job, self.trace, self.context, self.labels = job, trace, context, labels
        self.hooks, self.run_position, self.random_choices = hooks, run_position, RandomChoices(context.evaluator)
        self.trainer, self.module = hooks.trainer, hooks.trainer.lightning_module
        self.batches_run = 0
        """Of training."""
        self.assumed: dict[int, int] = {}
        """By the id of each optimizer whose steps were made up, how many it then had."""
        self._watchdog = watchdog
        self._results = SimpleNamespace(kept=[])
        self._loaded: Any = None

    def places(self) -> dict[str, tuple[ContainerRef, int]]:
        """Wherever batches may leave something."""
        callbacks = ((type(each).__name__, each) for each in self.hooks.callbacks)
        found = places_in([*self.module.named_modules(prefix="self"), *callbacks])
        results = ContainerRef(PREDICTIONS, vars(self._results), "kept")
        return {**found, PREDICTIONS: (results, results.length)}

    def template(self, batch: Any) -> Any:
        with self.context.uncounted():
            return stretched(build_batch(batch), self.job.stretch)

    def _fetch(self, template: Any, loader_index: int, main: bool, *, moves: bool = True) -> Any:
        """A new batch on the device. The first that is `main` is the one that the trace describes."""
        context, ledger = self.context, self.context.ledger
        self._watchdog.restart()
        self.random_choices.start_batch()
        context.workspaces_of_step.clear()
        is_first = main and not self.trace.input_bytes
        category, ledger.category = ledger.category, "inputs"
        with context.paused():
            batch = hollow_copy(template, context)
            if is_first:
                self.trace.batch_size = batch_size_of(batch)
            slots = (has_storage(tensor) and slot_of(tensor) for tensor in tensors_in(batch))
            values = (slot and slot.value for slot in slots)
            context.inputs = {id(value): (position, value) for position, value in enumerate(values) if value}
        transferred = main and self.job.progress.batch_is_transferred
        if transferred or self.job.target.kind != "cuda":
            for tensor in tensors_in(batch):
                ledger.place(tensor)
        # Unlike the training loop, the others hold the loader's batch beside its copy in another precision.
        self._loaded = None if self.trainer.training else batch
        if moves and not transferred:
            batch = lightning_steps.transfer(self.trainer, batch, loader_index)
        ledger.category = category
        if is_first:
            blocks = {block for tensor in tensors_in(batch) for block in blocks_of(tensor)}
            self.trace.input_bytes = sum(block.size_bytes for block in blocks)
        return batch

    def _iterator(self, template: Any, index: int, loader_index: int, main: bool) -> Iterator[Any]:
        """What a step that takes `dataloader_iter` gets. It moves its batches itself."""
        for number in range(index, index + _MOST_FETCHED):
            yield self._fetch(template, loader_index, main, moves=False), number, loader_index
        raise Untraceable(f"it takes more than {_MOST_FETCHED} batches from dataloader_iter")

    def _step(self, phase: str, step: Callable[[Any], Any], batch: Any, *, whole: bool = False) -> Any:
        """Of a batch that is cut, only the heaviest micro-batches run. The outputs of all are held, and then joined.

        With `whole` it runs once for each micro-batch.
        """
        cut = self.job.validation_cut if self.job.stage == "fit" and phase == "validation" else self.job.cut
        if cut is None:
            self._describe_inputs(phase, batch)
            with self.labels.step():
                return step(batch)
        with self.context.paused():
            micro_batches = MicroBatches(batch, cut)
        self._keep_if_largest(phase, micro_batches.inputs)

        def run(position: int) -> Any:
            size = micro_batches.sizes[position]
            with self.labels.step(), sized_for(size, micro_batches.whole, self.trainer):
                return step(micro_batches.take(position))

        first, *others = micro_batches.heaviest
        for position in others:
            run(position)
        output, size = run(first), micro_batches.sizes[first]
        sizes = [each for position, each in enumerate(micro_batches.sizes) if position != first]
        held = [map_arrays(rows_of(output, size, slice(each)), _copy) for each in sizes]
        # A second one, if what the others left behind could raise its peak.
        is_raised = any(tensor.dim() for tensor in tensors_in(held)) and not self.trainer.training
        for _ in range(len(sizes) if whole else is_raised):
            del output
            output = run(first)
        return Joiner([size, *(min(each, size) for each in sizes)]).join((), [output, *held])

    def _describe_inputs(self, phase: str, batch: Any) -> None:
        if batch is None or self.job.loop is None:
            return
        is_main = self.job.stage != "fit" or phase != "validation"
        first = (self.job.batches if is_main else self.job.validation_batches)[0]
        expected = first.size if isinstance(first, LazyBatch) else self.job.batch_size if is_main else None
        with self.context.paused():
            self._keep_if_largest(phase, inputs_of(batch, expected))

    def _keep_if_largest(self, phase: str, inputs: StepInputs) -> None:
        if phase not in self.trace.inputs or inputs.input_bytes > self.trace.inputs[phase].input_bytes:
            self.trace.inputs[phase] = inputs

    def train_on(self, template: Any, index: int, shown: int, step: Step, clear_first: bool = False) -> None:
        """`index` decides whether the optimizer steps, and the user's code is `shown` the other."""
        module, labels, hooks = self.module, self.labels, self.hooks
        self.batches_run += 1
        labels.emit(step)
        if clear_first:
            module.zero_grad()
        labels.start("forward")
        iterator = self._iterator(template, index, 0, True) if self.job.takes_iterator() else None
        batch = None if iterator else self._fetch(template, 0, main=True)
        lightning_steps.set_batch_index(self.trainer, index)
        shown = self.run_position.start_batch(shown, self.trainer.steps_done)
        hooks.around_the_step("on_train_batch_start", batch, shown)
        output = self._step(
            "forward", lambda samples: lightning_steps.train_on(self.trainer, samples, index, shown, iterator), batch
        )
        if hooks.exist("on_train_batch_end"):
            labels.start(HOOKS)
            hooks.around_the_step("on_train_batch_end", output, batch, shown)

    def cycle(self, template: Any, first: int, *, steady: bool, around_last: Around = nullcontext) -> int:
        """One optimizer step, from the batch with the index `first`. Returns the index after it."""
        job, is_automatic = self.job, self.module.automatic_optimization
        accumulate = self.trainer.accumulate_grad_batches if is_automatic else 1
        # The batches in the middle are like the last, unless ranks reduce in that one.
        middle = min(1, accumulate - 1) if job.target.gpu and job.parallelism.world_size > 1 else 0
        micro_batches = job.cut.micro_batches if job.cut and is_automatic else 1
        for offset in sorted({0, middle, accumulate - 1}):
            if offset:
                sparse.accumulate(self.context, self.module.parameters(), offset)
            step = Step(steady, syncs=offset == accumulate - 1)
            clear = job.clear_gradients_first and is_automatic and not offset
            with around_last() if step.syncs else nullcontext():
                self.train_on(template, offset, first + offset // micro_batches, step, clear)
        return first + max(accumulate // micro_batches, 1)

    def reach_steady_state(self, template: Any, around_last: Around) -> int:
        """Two optimizer steps from the start of an epoch. Returns the index after them."""
        if not self.module.automatic_optimization:
            return self._train_manually(template, around_last)
        index = self.cycle(template, 0, steady=False)
        self.run_position.is_steady = True
        return self.cycle(template, index, steady=True, around_last=around_last)

    def _train_manually(self, template: Any, around: Around) -> int:
        counts, optimizers = self.labels.optimizer_steps, real_optimizers(self.trainer)
        events, starts = self.context.ledger.events, list[int]()

        def run() -> None:
            starts.append(self.context.ledger.position())
            with around() if len(starts) > 1 else nullcontext():
                self.cycle(template, len(starts) - 1, steady=False)

        first_steady = 1
        while len(starts) < 2 or (len(starts) < _MOST_MANUAL_BATCHES and any(counts[id(o)] < 2 for o in optimizers)):
            if any(counts[id(each)] == 0 for each in optimizers):
                first_steady = min(len(starts) + 1, _MOST_MANUAL_BATCHES - 1)
            else:
                self.run_position.is_steady |= bool(starts)
            run()
        idle = [each for each in optimizers if counts[id(each)] < 2]
        for _ in range(2 if idle else 0):
            first_steady = len(starts)
            run()
            for optimizer in idle:
                _invent_gradients(
                    self.labels, [weight for group in optimizer.param_groups for weight in group["params"]]
                )
                optimizer.step()
                self.assumed[id(optimizer)] = counts[id(optimizer)]
        self.run_position.is_steady = True
        for position in range(starts[min(first_steady, len(starts) - 1)], len(events)):
            if type(events[position]) is Step:
                events[position] = Step(steady=True, syncs=True)
        return len(starts)

    @contextmanager
    def evaluating(self, phase: str) -> Iterator[None]:
        modes = [(module, module.training) for module in self.module.modules()]
        setattr(self.trainer, _FLAGS[phase], True)
        getattr(self.module, f"on_{phase}_model_eval")()
        try:
            # Inference mode frees nothing sooner than this, and hides what composite ops are made of.
            with torch.no_grad():
                yield
            self.labels.take_stock()
        finally:
            self.trainer.training = True
            for module, mode in modes:
                module.training = mode
        if phase == "validation" and overrides(self.module, "on_validation_model_train"):
            self.module.on_validation_model_train()

    def infer(
        self, phase: str, templates: Sequence[Any], index: int, *, steady: bool = False, whole: bool = False
    ) -> list[int]:
        """The batch at this index of each loader. Returns where the events of each start."""
        job, hooks, starts = self.job, self.hooks, []
        for loader_index, template in enumerate(templates):
            where = (index, loader_index) if len(templates) > 1 else (index,)
            self.labels.emit(Step(steady))
            starts.append(len(self.context.ledger.events))
            self.labels.start(phase)
            main, fetches = job.stage != "fit" and loader_index == 0, job.takes_iterator(f"{phase}_step")
            iterator = self._iterator(template, index, loader_index, main) if fetches else None
            batch = None if iterator else self._fetch(template, loader_index, main)
            hooks.around_the_step(f"on_{phase}_batch_start", batch, *where)
            step = partial(lightning_steps.infer_on, self.trainer, f"{phase}_step", indices=where, iterator=iterator)
            output = self._step(phase, step, batch, whole=whole)
            hooks.around_the_step(f"on_{phase}_batch_end", output, batch, *where)
            if phase == "predict" and job.loop and job.loop.keeps_predictions:
                self._results.kept.append(on_host(output))
            del batch, output
        self._loaded = None
        return starts

    def hold_static_terms(self) -> None:
        """Gradients and optimizer state without the step: what any step that trains every weight must hold."""
        if self.job.stage != "fit":
            self.labels.emit(Step(steady=True))
            self.labels.start(MAIN_PHASES[self.job.stage][0])
            return
        hold_training_state(self.labels, self.module, real_optimizers(self.trainer))

    def start_a_step(self) -> None:
        """After `hold_static_terms`, one batch of the stage."""
        templates = [self.template(batch) for batch in self.job.batches]
        if self.job.stage == "fit":
            self.trainer.training = True
            self.train_on(templates[0], 0, 0, Step(steady=True, syncs=True), self.job.clear_gradients_first)
        else:
            with self.evaluating(phase := MAIN_PHASES[self.job.stage][0]):
                self.infer(phase, templates, 0, steady=True)


def hold_training_state(labels: Labels, module: torch.nn.Module, optimizers: Iterable[torch.optim.Optimizer]) -> None:
    labels.emit(Step(steady=True, syncs=True))
    labels.start("backward")
    _invent_gradients(labels, list(module.parameters())[::-1])
    labels.start("optimizer")
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step()


def _invent_gradients(labels: Labels, weights: Iterable[torch.Tensor]) -> None:
    for weight in weights:
        if weight.requires_grad and not torch.nn.parameter.is_lazy(weight) and weight.grad is None:
            weight.grad = torch.empty_like(weight)
            labels.gradient_ready(weight)


def _copy(array: Any) -> Any:
    return array.detach().clone() if isinstance(array, torch.Tensor) else array
