"""One epoch of a rehearsal: its first steps, the later ones that differ, validation, and its end on the grown state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch.nn.parameter import is_lazy

from lightning_memsize._compat.lightning_steps import real_optimizers
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.records.notes import LatePeak
from lightning_memsize.records.trace import HOOKS, Alloc, Event, Free, Section, Step
from lightning_memsize.rehearsal.growth import MANY_BATCHES, StandIns
from lightning_memsize.rehearsal.loops.changing_loaders import watch_loaders
from lightning_memsize.rehearsal.loops.counters import CounterRef, advance
from lightning_memsize.rehearsal.loops.growth_tracker import GrowthTracker
from lightning_memsize.rehearsal.loops.inference_runner import InferenceRunner
from lightning_memsize.rehearsal.loops.loop_end import end_loop
from lightning_memsize.rehearsal.loops.position import Point
from lightning_memsize.rehearsal.loops.rehearsed_epochs import RehearsedEpoch, StepRange
from lightning_memsize.rehearsal.loops.step_runner import Around, StepRunner

# The most points of change that are rehearsed in one epoch. After that many, the epoch's last batch is too.
_MOST_POINTS_OF_CHANGE = 6
_MOST_GROWTHS_OF_THE_MODEL = 200
_HOOKS_THAT_MAY_CHANGE_DATA = (
    "on_fit_start",
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_epoch_start",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
)


class EpochRunner:
    """Runs those batches of an epoch that may allocate differently from one another.

    `EpochPlanner` calls `run_first_steps`, `run_later_steps`, `run_inference` and `end` for each epoch that it chooses.
    They note in a `RehearsedEpoch` where their events are, so that the worst steps can be picked afterwards.

    The first two optimizer steps are always kept. Every later point is a trial: one optimizer step runs there, and the
    sizes that its batches allocate are compared with those of all steps that were kept. Only if they are new does a
    second step run, in the steady state, and the two are kept as a `StepRange`.

    For example, take an epoch of 500 batches. Its step adds a second loss `if batch_idx >= 100`, and logs a scalar
    that it already has `if batch_idx == 300`:

    1. Batches 0 and 1 run and are kept. Their comparisons tell the `RunPosition` of the points 100 and 300.
    2. Batch 100 allocates new sizes, so batch 101 runs too, and both are kept.
    3. Batch 300 allocates what batch 101 did, so it is left out of the trace, apart from its net effect.
    4. Validation and `on_train_epoch_end` run.
    """

    def __init__(self, steps: StepRunner, *, covers_whole_run: bool) -> None:
        """Unless it `covers_whole_run`, the runner leaves out the later batches of inference and the end hooks."""
        self.stand_ins = StandIns()
        has_hooks = covers_whole_run and steps.hooks.exist(*_HOOKS_THAT_MAY_CHANGE_DATA)
        self.training_loaders = watch_loaders(steps.job, "fit", steps.context, has_hooks=has_hooks)
        validation_loaders = watch_loaders(steps.job, "validation", steps.context, has_hooks=has_hooks)
        self.inference = InferenceRunner(steps, self.stand_ins, validation_loaders, covers_whole_run=covers_whole_run)
        self.batch_counters: set[CounterRef] = set()
        """The attributes of the module and the callbacks that go up by one with each training batch."""
        self.has_followed_the_model = False
        """Whether the model grows at some period, and has been taken to its size at the end of the run."""
        self._steps = steps
        self._job = steps.job
        self._schedule = steps.job.schedule
        self._run_position = steps.run_position
        self._events = steps.context.ledger.events
        self._covers_whole_run = covers_whole_run
        self._tracker = GrowthTracker("training", steps, self.stand_ins)
        self._template: Any = None
        """The worst training batch that is known for this epoch."""
        self._kept_sizes: set[tuple[int, ...]] = set()
        """The sizes that each kept batch of this epoch has allocated."""
        self._variation: LatePeak | None = None

    @property
    def variation(self) -> LatePeak | None:
        """The note on why steps differ at any point of the run: by a random choice, or by the values in a batch."""
        if self._variation is None and self.inference.tried_other_values:
            return LatePeak("values")
        return self._variation

    def may_leak(self, more_epochs: int) -> bool:
        """Return whether what the latest epoch left is still there, and would matter after so many more."""
        epochs = more_epochs + 1
        training_batches = (self._schedule.training.length or 0) * epochs
        if self._tracker.matters(training_batches) and self._tracker.is_uncleared():
            return True
        return self.inference.may_leak_over(epochs)

    # The first steps.

    def run_first_steps(self, rehearsed: RehearsedEpoch) -> None:
        """Run the epoch's first two optimizer steps, and measure what the last batch leaves behind."""
        steps = self._steps
        worst_batch = self._schedule.training.at(rehearsed.epoch)
        if worst_batch is None and (changed_batches := self.training_loaders.batches()):
            worst_batch = changed_batches[0].recipe
            rehearsed.reason = LatePeak("loader", rehearsed.epoch)
        self._template = steps.template(worst_batch or self._job.batches[0])
        self._tracker.start(rehearsed.epoch)
        counters_before = steps.numbers()
        batches_before = steps.training_batches_run
        optimizer_steps_before = steps.trainer.steps_done

        start = steps.mark_boundary()
        self._run_position.is_steady = False
        next_index = steps.reach_steady_state(self._template, self._tracker.measuring)
        if real_optimizers(steps.trainer) and not steps.labels.backward_passes:
            raise Untraceable("it never ran backward")
        rehearsed.training.append(StepRange(start, steps.mark_boundary()))
        self._kept_sizes = set(_sizes_by_batch(self._events[start:]))

        if not steps.module.automatic_optimization:
            optimizer_steps = steps.trainer.steps_done - optimizer_steps_before
            self._run_position.steps_per_batch = optimizer_steps / next_index
        batches_run = steps.training_batches_run - batches_before
        for counter, value in steps.numbers().items():
            # A counter that the step has set up for itself starts from nothing.
            if value - counters_before.get(counter, 0) == batches_run:
                self.batch_counters.add(counter)

    # The later steps.

    def run_later_steps(self, rehearsed: RehearsedEpoch, *, needs_last_batch: Callable[[], bool]) -> None:
        """Try the batches of this epoch that may differ from its first, and move to the epoch's end.

        The answer of `needs_last_batch` may change with what those batches do.
        """
        steps = self._steps
        run_position = self._run_position
        done = run_position.point
        with steps.noting_failure("Another batch"):
            self._try_lowest_random_choices(rehearsed, done)
            self._try_extreme_values(rehearsed, done)
        last = run_position.last_in(rehearsed.epoch)
        has_only_the_last_to_try = not self.batch_counters and run_position.next_change_after(done) is None
        tries_last_first = has_only_the_last_to_try and last > done and needs_last_batch()
        if tries_last_first:
            # The growth that is added next allows for the batches that have run by then.
            self._try_later_point(rehearsed, last)
        with steps.noting_failure("The end of the epoch"):
            self._add_growth(rehearsed, done, reason=None)
        self._try_early_batches(rehearsed)

        has_more_points = False
        for _ in range(_MOST_POINTS_OF_CHANGE):
            point = run_position.next_change_after(done)
            if point is None or point.epoch != rehearsed.epoch:
                break
            self._try_later_point(rehearsed, point)
            done = point
            if self.has_followed_the_model:
                # The run has been followed to its end. Any further step might grow the model once too often.
                return
        else:
            # There may be more points of change, and the last batch comes after all of them.
            has_more_points = True

        is_last_untried = last > done and not tries_last_first
        if is_last_untried and (has_more_points or self.batch_counters or needs_last_batch()):
            self._advance_batch_counters(run_position.batches_before(last))
            self._try_later_point(rehearsed, last)
        run_position.move(Point(last.epoch, last.batch + 1), steps.trainer.steps_done)

    def _try_lowest_random_choices(self, rehearsed: RehearsedEpoch, point: Point) -> None:
        """Try the other extreme of the step's random choices, if it makes any. So far they gave their highest."""
        random_choices = self._steps.random_choices
        if not random_choices.has_drawn:
            return
        reason = LatePeak("random_choice", subject=random_choices.first_line or "")
        with random_choices.lowest():
            if self._try_step(rehearsed, point, reason, self._template):
                self._variation = reason

    def _try_extreme_values(self, rehearsed: RehearsedEpoch, point: Point) -> None:
        """Try the extremes of the values in the batch that the step has read. Later trials use the worst batch."""
        first_steps = rehearsed.training[0]
        worst_bytes = _bytes_of_last_batch(self._events[first_steps.start : first_steps.end])
        reason = LatePeak("values")
        for recipe in self._steps.batches_with_extreme_values(self._schedule.training):
            template = self._steps.template(recipe)
            if not self._try_step(rehearsed, point, reason, template):
                continue
            if self._variation is None:
                self._variation = reason
            size_bytes = _bytes_of_last_batch(self._events[rehearsed.training[-1].start :])
            if size_bytes > worst_bytes:
                self._template = template
                worst_bytes = size_bytes

    def _try_early_batches(self, rehearsed: RehearsedEpoch) -> None:
        """Try the batches that the code singled out before the optimizer had state, as the next epoch runs them."""
        run_position = self._run_position
        has_several_epochs = run_position.last.epoch > run_position.first.epoch
        if has_several_epochs:
            reason = LatePeak("epoch", rehearsed.epoch + 1)
            for index in sorted(run_position.early_batches):
                with self._steps.noting_failure("The next epoch"):
                    self._try_step(rehearsed, Point(rehearsed.epoch, index), reason, self._template)
        run_position.early_batches.clear()

    def _advance_batch_counters(self, batches: int) -> None:
        """Add so many batches to the user's own counts of batches, whose comparisons cannot be followed."""
        owners = self._steps.hook_owners
        for counter in self.batch_counters:
            advance(owners, counter, batches)

    def _try_later_point(self, rehearsed: RehearsedEpoch, point: Point) -> None:
        """Try a step at this point. If it is of a new kind, it may also be the first to leave something behind."""
        step = self._run_position.step_at(point)
        reason = LatePeak("step", step)
        with self._steps.noting_failure(f"Step {step:,}"):
            weights_before = self._weight_count()
            if self._try_step(rehearsed, point, reason, self._template):
                self._add_growth(rehearsed, point, reason)
            if self._weight_count() > weights_before:
                self._follow_growing_model(rehearsed, step)

    def _follow_growing_model(self, rehearsed: RehearsedEpoch, step: int) -> None:
        """The model has grown at this step. If it does so at some period, let it grow as often as the run would."""
        steps = self._steps
        run_position = self._run_position
        last_step = run_position.step_at(run_position.last)
        for period in sorted(run_position.periods):
            grown_at = None
            # The two steps that are kept below must not be among these.
            for count, later_step in enumerate(range(step + period, last_step - 1, period)):
                if count == _MOST_GROWTHS_OF_THE_MODEL:
                    raise Untraceable(f"the model grows every {period:,} steps, and was followed only {count} times")
                steps.labels.label_module()
                weights_before = self._weight_count()
                point = run_position.point_of_step(later_step)
                run_position.move(point, steps.trainer.steps_done)
                steps.run_optimizer_step(self._template, point.batch, steady=False)
                if self._weight_count() <= weights_before:
                    break
                grown_at = later_step
            if grown_at is not None:
                reason = LatePeak("growing_model", grown_at)
                steps.labels.label_module()
                point = run_position.point_of_step(grown_at + 1)
                self._try_step(rehearsed, point, reason, self._template, always_keep=True)
                self.has_followed_the_model = True
                return

    def _weight_count(self) -> int:
        weights = self._steps.module.parameters()
        return sum(weight.numel() for weight in weights if not is_lazy(weight))

    def _try_step(
        self,
        rehearsed: RehearsedEpoch,
        point: Point,
        reason: LatePeak | None,
        template: Any,
        *,
        always_keep: bool = False,
    ) -> bool:
        """Run an optimizer step at this point. If it allocates new sizes, run a second, keep both and return True.

        `reason` is the note for the case that these steps hold the run's peak.
        """
        steps = self._steps
        self._run_position.move(point, steps.trainer.steps_done)
        start = steps.mark_boundary()
        next_index = steps.run_optimizer_step(template, point.batch, steady=False)
        if not always_keep and self._kept_sizes.issuperset(_sizes_by_batch(self._events[start:])):
            return False
        around_last_batch: Around = nullcontext
        if self._tracker.growth is None:
            around_last_batch = self._tracker.measuring
        steps.run_optimizer_step(template, next_index, steady=True, around_last_batch=around_last_batch)
        rehearsed.training.append(StepRange(start, steps.mark_boundary(), reason))
        self._kept_sizes.update(_sizes_by_batch(self._events[start:]))
        return True

    def _add_growth(self, rehearsed: RehearsedEpoch, point: Point, reason: LatePeak | None) -> None:
        """If batches leave enough behind, add what all of the epoch's do, and keep two steps on top of that."""
        if self._tracker.growth is not None:
            return
        has_a_known_end = self._schedule.training.length or self._schedule.steps
        if not has_a_known_end:
            self._tracker.note_unknown_length(MANY_BATCHES)
        elif self._extrapolate(rehearsed.epoch):
            self._try_step(rehearsed, point, reason, self._template, always_keep=True)

    def _extrapolate(self, epoch: int) -> bool:
        """Add the growth up to two optimizer steps before the epoch's end, and return True, if it matters."""
        steps = self._steps
        run_position = self._run_position

        def run_batch(index: int) -> None:
            run_position.move(Point(epoch, index), steps.trainer.steps_done)
            last_offset = steps.trainer.accumulate_grad_batches - 1
            steps.train_on(self._template, last_offset, index, Step(steady=False, syncs=True))

        # The limit on steps may cut this epoch short. It is then a fraction of a pass, if whole ones came before it.
        batches_in_this_epoch = run_position.last_in(epoch).batch + 1
        if epoch > run_position.first.epoch:
            batches_per_pass = run_position.batches_per_epoch
        else:
            batches_per_pass = batches_in_this_epoch
        passes = self._tracker.epochs_counted(epoch) - 1 + batches_in_this_epoch / batches_per_pass

        # If the job cuts its batches, each rehearsed batch stands for one micro-batch.
        cut = self._job.cut
        loop_length = batches_per_pass * (1 if cut is None else cut.micro_batches)
        # Two optimizer steps are to come, each of which runs its first and its last batch.
        accumulation = steps.trainer.accumulate_grad_batches
        batches_to_come = 2 * min(accumulation, 2)
        # A period may be one of batches or one of optimizer steps.
        periods = run_position.periods | {period * accumulation for period in run_position.periods}
        with run_position.discarding_comparisons():
            return self._tracker.extrapolate(loop_length, passes, batches_to_come, run_batch, periods)

    # Inference and the end of the epoch.

    def run_inference(self, rehearsed: RehearsedEpoch) -> None:
        """Run the epoch's validation, or the steps of a stage other than `fit`."""
        rehearsed.inference_start = self.inference.run(rehearsed.epoch)

    def end(self, rehearsed: RehearsedEpoch) -> None:
        """Run the hooks that end a training epoch, and record what has grown in the epoch."""
        steps = self._steps
        if self._job.stage == "fit" and self._covers_whole_run:
            steps.labels.emit(Section("epoch end"))
            rehearsed.end_hooks_start = steps.mark_boundary()
            end_loop(steps, HOOKS, ["on_train_epoch_end"], self._tracker, inner_tracker=self.inference.tracker)
            self._save_checkpoint(rehearsed)
        rehearsed.end = steps.mark_boundary()
        for tracker in (self._tracker, self.inference.tracker):
            rehearsed.left_by_skipped_epochs += tracker.left_by_skipped_epochs
            if growth := tracker.note_for(rehearsed.epoch):
                rehearsed.growths.append(growth)

    def _save_checkpoint(self, rehearsed: RehearsedEpoch) -> None:
        """Run the hooks that add to a checkpoint, if the run saves any. What they add is held until all have run."""
        steps = self._steps
        loop = self._job.loop
        if loop is None or loop.saves == "nothing" or not steps.hooks.exist("on_save_checkpoint"):
            return
        with self._as_last_hook(rehearsed, "on_save_checkpoint"):
            steps.hooks.call_save_hooks(loop.saves)

    def end_run(self, rehearsed: RehearsedEpoch) -> None:
        """Run `on_train_end`, as a part of the end of the last epoch that was rehearsed."""
        if self._steps.hooks.exist("on_train_end"):
            with self._as_last_hook(rehearsed, "on_train_end"):
                self._steps.hooks.call_all("on_train_end")
            rehearsed.end = self._steps.mark_boundary()

    @contextmanager
    def _as_last_hook(self, rehearsed: RehearsedEpoch, name: str) -> Iterator[None]:
        """Run a hook after the others that end the epoch, and note its name if it takes more than they did."""
        peak_before = _highest_rise(self._events[rehearsed.end_hooks_start :])
        self._steps.labels.start(HOOKS)
        yield
        if _highest_rise(self._events[rehearsed.end_hooks_start :]) > peak_before:
            rehearsed.heaviest_end_hook = name


def _highest_rise(events: Sequence[Event]) -> int:
    """Return the most by which these events raise the memory in use."""
    level_bytes = 0
    highest_bytes = 0
    for event in events:
        if type(event) is Alloc:
            level_bytes += event.block.size_bytes
            highest_bytes = max(highest_bytes, level_bytes)
        elif type(event) is Free:
            level_bytes -= event.block.size_bytes
    return highest_bytes


def _sizes_by_batch(events: Sequence[Event]) -> list[tuple[int, ...]]:
    """Return the sizes that each batch among these events allocates, in order and without libraries' workspaces."""
    batches: list[list[int]] = []
    for event in events:
        if type(event) is Step:
            batches.append([])
        elif type(event) is Alloc and batches and event.block.category != "workspace":
            batches[-1].append(event.block.size_bytes)
    return [tuple(sizes) for sizes in batches]


def _bytes_of_last_batch(events: Sequence[Event]) -> int:
    """Return the sum of the sizes that the last batch among these events allocates."""
    batches = _sizes_by_batch(events)
    return sum(batches[-1]) if batches else 0
