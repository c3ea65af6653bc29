"""A whole run in few steps: choosing the epochs to rehearse, and writing the worst of them into the trace."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import torch

from lightning_memsize._compat.lightning_steps import real_optimizers
from lightning_memsize.isolation.state import CutOff, Untraceable, flags
from lightning_memsize.memory.trace_reading import TRAINING
from lightning_memsize.records.notes import Growth, LatePeak, Note, Omission
from lightning_memsize.records.trace import HOOKS, Section
from lightning_memsize.rehearsal.loops.epoch_runner import EpochRunner
from lightning_memsize.rehearsal.loops.position import Point
from lightning_memsize.rehearsal.loops.rehearsed_epochs import CandidateRun, RehearsedEpoch, smallest_steps, worst_run
from lightning_memsize.rehearsal.loops.step_runner import StepRunner
from lightning_memsize.rehearsal.tracing.source_lines import definition_line

LBFGS = (
    "LBFGS{} decides from the loss (aten::_local_scalar_dense) how often to repeat the step "
    "and how much history to keep"
)
"""Why a run with this optimizer cannot be traced. The field is for the line that builds the optimizer."""

_MOST_REHEARSED_EPOCHS = 8
# The share of the time left for planning that the hooks of the epochs between two rehearsed ones may take.
_SKIPPED_EPOCHS_TIME_SHARE = 0.1
# A note says that the peak comes at the end of a loop only if it is this many times that of the steps.
_NOTABLE_END_PEAK_RATIO = 1.01

_EPOCH_START_HOOKS = ("on_train_epoch_start",)
_EPOCH_END_HOOKS = ("on_validation_epoch_end", "on_train_epoch_end")
_HOOKS_BETWEEN_EPOCHS = (
    *_EPOCH_START_HOOKS,
    *_EPOCH_END_HOOKS,
    "on_validation_start",
    "on_validation_epoch_start",
    "on_validation_end",
)
# The hooks that are still to run before the first batch, by how far the real run has come.
_START_HOOKS_LEFT = {
    "nothing": ("on_fit_start", "on_train_start", "on_train_epoch_start"),
    "set-up": ("on_fit_start", "on_train_start", "on_train_epoch_start"),
    "sanity check": ("on_train_start", "on_train_epoch_start"),
    "main loop": (),
}


class EpochPlanner:
    """Rehearses the few epochs of a run that may differ from one another, and keeps the worst as the trace.

    The first epoch is always rehearsed. What its code does decides which comes next: the earliest epoch in which a
    comparison of the epoch or the step has another result, or in which a loader is built again and differs. The last
    epoch is rehearsed too, unless nothing could tell it from the first: no hook between epochs, no look at the epoch or
    the step, and no leak. The run's last batch always is. The epochs in between run no batch, and at most their hooks.

    For example, take a run of ten epochs, with a callback that unfreezes the backbone `if trainer.current_epoch == 3`:

    1. Epoch 0 is rehearsed. The `RunPosition` learns that the comparison changes at epoch 3.
    2. Epoch 3 is rehearsed. Its start hook makes frozen weights trainable, which is noted as the reason for that epoch.
    3. Since the hooks have changed the model once, they may do so again. The start hooks of epochs 4 to 8 run, and
       epoch 9 is rehearsed.
    4. Epochs 3 and 9 have the same peak, so the earlier is taken. The trace gets the set-up, the net effect of
       epoch 0, all of epoch 3, and the note "The peak comes from epoch 3, when backbone is unfrozen."

    A stage other than `fit` is one epoch with no training.
    """

    def __init__(self, steps: StepRunner, *, covers_whole_run: bool) -> None:
        """Unless it `covers_whole_run`, the planner runs only the first steps of training and of inference."""
        self.has_trained = False
        """Whether the first training steps are in the trace, whatever becomes of validation."""
        self._steps = steps
        self._job = steps.job
        self._trace = steps.trace
        self._run_position = steps.run_position
        self._events = steps.context.ledger.events
        self._runner = EpochRunner(steps, covers_whole_run=covers_whole_run)
        self._looks_ahead_in_training = covers_whole_run and self._job.stage == "fit"
        self._rehearsed_epochs: list[RehearsedEpoch] = []
        self._micro_batches = 1
        """The number of micro-batches that the job's `accumulate_grad_batches` counts for each batch."""
        if self._job.cut is not None and self._job.accumulates:
            self._micro_batches = self._job.cut.micro_batches
        self._latest_hook_change: LatePeak | None = None
        """The latest change that hooks have made after the first epoch's start: unfreezing, or accumulation."""
        self._hooks_keep_a_count = False
        """Whether the hooks at an epoch's start or end change a number among the attributes, as a count of epochs."""

    def run(self) -> None:
        """Rehearse the run, and write its events and notes into the trace."""
        steps = self._steps
        with steps.random_choices.installed(steps.hook_owners):
            self._rehearse_first_epoch()
            while (epoch := self._next_epoch()) is not None:
                with steps.noting_failure(f"Epoch {epoch:,}"):
                    self._rehearse_later_epoch(epoch)
                has_failed = self._rehearsed_epochs[-1].epoch != epoch
                if has_failed:
                    break
            if self._looks_ahead_in_training and self._has_a_last_epoch:
                self._train_after_validation()
                self._runner.end_run(self._rehearsed_epochs[-1])
            # The ledger is copied, since a tensor that dies meanwhile would add to it.
            worst = worst_run(list(self._events), self._rehearsed_epochs, self._runner.stand_ins)
            self._write_trace(worst)
            # The smaller batches are those of the first loaders, and say nothing about one that was built again.
            reason = worst.rehearsed.reason
            has_another_loader = reason is not None and reason.cause == "loader"
            if self._job.target.gpu and not has_another_loader:
                self._add_smaller_batches(worst.rehearsed.epoch)

    # Rehearsing an epoch.

    def _rehearse_first_epoch(self) -> None:
        steps = self._steps
        rehearsed = RehearsedEpoch(self._run_position.first.epoch, start=steps.mark_boundary())
        if self._job.stage == "fit":
            self._refuse_lbfgs()
            steps.trainer.training = True
            self._enter_epoch(rehearsed.epoch, _START_HOOKS_LEFT[self._job.progress.reached])
            # What the hooks change before the first batch holds for the whole run.
            self._latest_hook_change = None
            self._runner.run_first_steps(rehearsed)
            # If validation fails, these events are the result.
            self._trace.events = list(self._events)
            self.has_trained = True
        self._complete_epoch(rehearsed)

    def _refuse_lbfgs(self) -> None:
        optimizers = real_optimizers(self._steps.trainer)
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
            line = definition_line(self._job.optimizer or type(self._steps.module).configure_optimizers)
            raise Untraceable(LBFGS.format(f" ({line})"))

    def _rehearse_later_epoch(self, epoch: int) -> None:
        self._steps.module.zero_grad()
        self._run_hooks_of_skipped_epochs(epoch)
        self._run_position.start_epoch()
        rehearsed = RehearsedEpoch(epoch, start=self._steps.mark_boundary())
        self._enter_epoch(epoch, _EPOCH_START_HOOKS)
        rehearsed.reason = self._reason_for(epoch)
        self._runner.run_first_steps(rehearsed)
        self._complete_epoch(rehearsed)

    def _train_after_validation(self) -> None:
        """Rehearse a run's only epoch again, if its later batches train on top of what a validation has left."""
        if len(self._rehearsed_epochs) > 1 or not self._runner.inference.leaves_growth_for_training():
            return
        steps = self._steps
        with steps.noting_failure("Training after a validation"):
            steps.module.zero_grad()
            rehearsed = RehearsedEpoch(self._rehearsed_epochs[0].epoch, start=steps.mark_boundary())
            self._enter_epoch(rehearsed.epoch, hook_names=())
            self._runner.run_first_steps(rehearsed)
            self._complete_epoch(rehearsed)

    def _reason_for(self, epoch: int) -> LatePeak:
        """Return the note on why a later epoch may hold the peak, which names the latest change up to that epoch."""
        hook_change = self._latest_hook_change
        latest_reload = max((reload for reload in self._reload_epochs() if reload <= epoch), default=None)
        if latest_reload is None:
            return hook_change or LatePeak("epoch", epoch)
        if hook_change is not None and hook_change.number > latest_reload:
            return hook_change
        return LatePeak("loader", latest_reload)

    def _complete_epoch(self, rehearsed: RehearsedEpoch) -> None:
        """Run all that follows an epoch's first steps, and add the epoch to those that were rehearsed."""
        steps = self._steps
        if self._looks_ahead_in_training:
            self._runner.run_later_steps(rehearsed, needs_last_batch=partial(self._stands_for_last_epoch, rehearsed))

        with self._noticing_changes(rehearsed.epoch + 1) if steps.hooks.exist(*_EPOCH_END_HOOKS) else nullcontext():
            self._runner.run_inference(rehearsed)
            self._runner.end(rehearsed)

        rehearsed.accumulate_grad_batches = steps.trainer.accumulate_grad_batches
        rehearsed.parameters = list(self._trace.parameters)
        self._rehearsed_epochs.append(rehearsed)

    def _enter_epoch(self, epoch: int, hook_names: Sequence[str]) -> None:
        """Move to the start of an epoch, and run these hooks there."""
        steps = self._steps
        trainer = steps.trainer
        self._run_position.move(Point(epoch), trainer.steps_done)
        # A hook may read or set the accumulation, and means whole batches by it. The steps count micro-batches.
        trainer.accumulate_grad_batches = max(trainer.accumulate_grad_batches // self._micro_batches, 1)
        if steps.hooks.exist(*hook_names):
            with self._noticing_changes(epoch):
                steps.run_hooks(HOOKS, *hook_names)
        if steps.module.automatic_optimization:
            self._run_position.steps_per_batch = 1 / trainer.accumulate_grad_batches
        trainer.accumulate_grad_batches *= self._micro_batches

    @contextmanager
    def _noticing_changes(self, epoch: int) -> Iterator[None]:
        """Notice if the hooks inside keep a count, unfreeze weights or start gradient accumulation for this epoch."""
        steps = self._steps
        frozen = {name: weight for name, weight in steps.module.named_parameters() if not weight.requires_grad}
        counters_before = steps.numbers()
        accumulation_before = steps.trainer.accumulate_grad_batches

        yield

        for counter, value in steps.numbers().items():
            # A counter that is new was only set up, and one that is now 0 was only reset.
            if counter in counters_before and value not in (0, counters_before[counter]):
                self._hooks_keep_a_count = True
        unfrozen_modules = [name.rpartition(".")[0] for name, weight in frozen.items() if weight.requires_grad]
        if unfrozen_modules:
            self._latest_hook_change = LatePeak("unfreezing", epoch, _common_ancestor(unfrozen_modules))
        elif accumulation_before == 1 and steps.trainer.accumulate_grad_batches > 1:
            self._latest_hook_change = LatePeak("accumulation", epoch)

    def _run_hooks_of_skipped_epochs(self, next_epoch: int) -> None:
        """Run the hooks of the epochs before the next rehearsed one, if those may change a little each time."""
        hook_names: tuple[str, ...] = _EPOCH_START_HOOKS
        if self._hooks_keep_a_count:
            hook_names += _EPOCH_END_HOOKS
        if not (self._may_change_every_epoch and self._steps.hooks.exist(*hook_names)):
            return
        notes_before = list(self._trace.notes)
        now = time.monotonic()
        deadline = now + _SKIPPED_EPOCHS_TIME_SHARE * (flags.deadline - now)
        for epoch in range(self._rehearsed_epochs[-1].epoch + 1, next_epoch):
            if time.monotonic() > deadline:
                subject = f"What the hooks change from epoch {epoch:,} on"
                notes_before.append(Omission("later_untraced", subject, "that would take too much of time_limit"))
                break
            settings_before = self._steps.numbers()
            self._enter_epoch(epoch, hook_names)
            may_go_by_the_epoch = self._run_position.may_change_every_epoch or self._latest_hook_change is not None
            if not may_go_by_the_epoch and self._steps.numbers() == settings_before:
                break  # The numbers that the hooks had changed have come to rest.
        # These hooks ran with no batch before them, so their failures say nothing about a real run.
        self._trace.notes[:] = notes_before

    # Choosing the next epoch.

    def _next_epoch(self) -> int | None:
        """Return the next epoch that may differ from those rehearsed, or None if there is none."""
        if not self._looks_ahead_in_training:
            return None
        run_position = self._run_position
        current = self._rehearsed_epochs[-1].epoch
        last = run_position.last.epoch
        if current >= last or self._runner.has_followed_the_model:
            return None

        candidates = self._reload_epochs()
        end_of_current = Point(current, run_position.batches_per_epoch)
        if point_of_change := run_position.next_change_after(end_of_current):
            candidates.append(point_of_change.epoch)
        if self._last_epoch_may_differ(epochs_left=last - current):
            candidates.append(last)
        candidates = [epoch for epoch in candidates if current < epoch <= last]

        if not candidates:
            return None
        if len(self._rehearsed_epochs) >= _MOST_REHEARSED_EPOCHS - 1:
            # Only one more may run, and the last comes after every change.
            return last
        return min(candidates)

    def _last_epoch_may_differ(self, epochs_left: int) -> bool:
        """Return whether anything could tell the last epoch from the latest that was rehearsed."""
        if not self._has_a_last_epoch:
            return False
        has_hooks = self._steps.hooks.exist(*_HOOKS_BETWEEN_EPOCHS)
        if has_hooks or self._run_position.was_read or self._runner.batch_counters:
            return True
        return self._runner.may_leak(epochs_left)

    def _stands_for_last_epoch(self, rehearsed: RehearsedEpoch) -> bool:
        """Return whether an epoch is the run's last, or the last that is likely to be rehearsed."""
        if not self._has_a_last_epoch:
            return False
        epochs_left = self._run_position.last.epoch - rehearsed.epoch
        return epochs_left <= 0 or not self._last_epoch_may_differ(epochs_left)

    @property
    def _has_a_last_epoch(self) -> bool:
        """Whether a Trainer sets the run's length. Without one, the `RunPosition` has only Lightning's default."""
        return self._job.loop is not None

    @property
    def _may_change_every_epoch(self) -> bool:
        if self._run_position.may_change_every_epoch or self._hooks_keep_a_count:
            return True
        return self._latest_hook_change is not None

    def _reload_epochs(self) -> list[int]:
        """Return the epochs in which some loader is built again and differs."""
        schedule = self._job.schedule
        epochs = []
        for loader in (schedule.training, *schedule.inference):
            epochs += [first_epoch for first_epoch, _ in loader.reloaded]
        return epochs

    # Writing the trace.

    def _write_trace(self, run: CandidateRun) -> None:
        trace = self._trace
        rehearsed = run.rehearsed
        trace.events = run.events
        trace.parameters = rehearsed.parameters
        if rehearsed.accumulate_grad_batches != self._job.accumulate_grad_batches:
            trace.accumulation = rehearsed.accumulate_grad_batches
        trace.least_share, trace.smallest_steps_events = smallest_steps(self._events, self._rehearsed_epochs, run)
        # These notes explain the figures, so they come before those on assumptions.
        trace.notes[:0] = [*self._notes_on_the_peak(run), *self._notes_on_growth(rehearsed)]
        if self._steps.has_idle_optimizer():
            trace.note("An optimizer did not step twice in the rehearsal, so its steps are assumed.")

    def _notes_on_the_peak(self, run: CandidateRun) -> list[Note]:
        """Return the notes that say when the run's peak comes, if that is not simply in its first steps."""
        notes: list[Note] = []
        epoch_reason = run.rehearsed.reason
        step_reason = None if run.step_range is None else run.step_range.reason
        # The number of a step says more than that of its epoch.
        names_a_step = step_reason is not None and step_reason.cause in ("step", "growing_model")
        if epoch_reason is not None and not names_a_step:
            notes.append(epoch_reason)
        if reason := step_reason or self._runner.variation:
            notes.append(reason)

        peaks = run.section_peaks
        peak_section = max(peaks, key=lambda section: peaks[section])
        loop_by_end_section = {"inference end": self._runner.inference.phase, "epoch end": "training"}
        steps_peak_bytes = max(peaks[TRAINING], peaks.get("inference", 0))
        if peak_section in loop_by_end_section and run.peak_bytes > _NOTABLE_END_PEAK_RATIO * steps_peak_bytes:
            hook = run.rehearsed.heaviest_end_hook
            if peak_section == "epoch end" and hook is not None:
                # The epoch in which the hook happened to be rehearsed is beside the point.
                return [LatePeak("hook", subject=hook)]
            notes.append(LatePeak("end", subject=loop_by_end_section[peak_section]))
        return notes

    def _notes_on_growth(self, worst_epoch: RehearsedEpoch) -> list[Growth]:
        """Return the growth of the worst epoch and the leaks of any epoch, with the latest note for each container."""
        growths = list(worst_epoch.growths)
        for rehearsed in self._rehearsed_epochs:
            growths += [growth for growth in rehearsed.growths if growth.is_leak]
        by_container = {(growth.phase, growth.holder): growth for growth in growths}
        return list(by_container.values())

    # Smaller batches.

    def _add_smaller_batches(self, epoch: int) -> None:
        """Where a loader also yields smaller batches than the planned one, add one of those to the trace.

        Those steps show how each tensor shrinks with the batch, which the allocator's fragmentation depends on.
        """
        schedule = self._job.schedule
        self._run_position.move(Point(epoch), self._steps.trainer.steps_done)
        if any(loader.smaller for loader in schedule.inference):
            self._add_section(Section("smaller inference"), self._infer_on_smaller_batches)
        if schedule.training.smaller:
            self._add_section(Section("smaller training"), self._train_on_smaller_batch)

    def _infer_on_smaller_batches(self) -> None:
        job = self._job
        steps = self._steps
        phase = self._runner.inference.phase
        planned_batches = job.validation_batches if job.stage == "fit" else job.batches
        templates = []
        for loader, planned_batch in zip(job.schedule.inference, planned_batches, strict=True):
            templates.append(steps.template(loader.smaller or planned_batch))
        with steps.evaluating(phase):
            steps.infer(phase, templates, 1)

    def _train_on_smaller_batch(self) -> None:
        template = self._steps.template(self._job.schedule.training.smaller)
        self._steps.run_optimizer_step(template, 1, steady=False)

    def _add_section(self, section: Section, run_steps: Callable[[], None]) -> None:
        """Add the events of these steps to the trace, unless the steps fail. They add no notes in either case.

        Without the section, how a tensor shrinks with the batch is taken from its category.
        """
        notes_before = list(self._trace.notes)
        start = self._steps.mark_boundary()
        with suppress(Exception, CutOff):
            run_steps()
            self._trace.events += [section, *self._events[start:]]
        self._trace.notes[:] = notes_before


def _common_ancestor(module_names: list[str]) -> str:
    """Return the name of the innermost module that holds all of these. The root's name is the empty string."""
    paths = [name.split(".") for name in module_names]
    common_path = []
    for names_at_this_level in zip(*paths, strict=False):
        if len(set(names_at_this_level)) > 1:
            break
        common_path.append(names_at_this_level[0])
    return ".".join(common_path)
