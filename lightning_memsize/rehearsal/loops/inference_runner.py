"""Rehearsing a loop without gradients: the validation of one epoch, or the whole of another stage."""

import math
from itertools import pairwise
from typing import Any

from lightning_memsize.records.job import LoopSettings
from lightning_memsize.records.trace import MAIN_PHASES, Free, Section
from lightning_memsize.rehearsal.growth import MANY_BATCHES, BatchGain, StandIns
from lightning_memsize.rehearsal.loops.changing_loaders import ChangingLoaders
from lightning_memsize.rehearsal.loops.containers import keep_net_effect
from lightning_memsize.rehearsal.loops.growth_tracker import GrowthTracker
from lightning_memsize.rehearsal.loops.loop_end import end_loop
from lightning_memsize.rehearsal.loops.step_runner import StepRunner


class InferenceRunner:
    """Runs the batches of a validation, test or prediction loop that can hold its peak.

    A pass over the loaders runs the start hooks and the first batch of each loader. If the rehearsal looks ahead, the
    pass goes on with the other extremes of the batch's values and of any random choice, with the last batch on top of
    what all others leave behind, and with the end hooks.
    """

    def __init__(
        self, steps: StepRunner, stand_ins: StandIns, changing_loaders: ChangingLoaders, *, covers_whole_run: bool
    ) -> None:
        job = steps.job
        self._steps = steps
        self._job = job
        self._covers_whole_run = covers_whole_run
        self._is_in_fit = job.stage == "fit"
        self._batches = job.validation_batches if self._is_in_fit else job.batches
        self._loaders = job.schedule.inference
        self._events = steps.context.ledger.events
        self._changing_loaders = changing_loaders
        self._has_run = False
        self.phase = "validation" if self._is_in_fit else MAIN_PHASES[job.stage][0]
        self.tracker = GrowthTracker(self.phase, steps, stand_ins)
        self.tried_other_values = False
        """Whether the step has read values of its batch, and was therefore also given batches with other values."""

    def run(self, epoch: int) -> int:
        """Rehearse the loop as it is in this epoch. Return the position among the events of the pass that counts."""
        steps = self._steps
        start = steps.mark_boundary()
        if not self._batches:
            return start
        is_first_validation = not self._has_run
        self._has_run = True
        templates = self._templates_at(epoch)
        self._run_pass(epoch, templates)
        if self._needs_second_pass():
            with steps.noting_failure("A second validation"):
                second_start = steps.mark_boundary()
                self.tracker.prepare_second_pass()
                self._run_pass(epoch, templates)
                # If the start hooks have cleared what the first pass left, both passes are as a real run has them.
                if self.tracker.started_uncleared:
                    start = second_start
                elif is_first_validation:
                    self._add_what_the_sanity_check_leaves(freed_at=start)
        steps.mark_boundary()
        return start

    def _templates_at(self, epoch: int) -> list[Any]:
        """Return a template for each loader's worst batch in this epoch."""
        templates = []
        batches = self._changing_loaders.batches() or self._batches
        for batch, loader in zip(batches, self._loaders, strict=True):
            templates.append(self._steps.template(loader.at(epoch) or batch))
        return templates

    def _needs_second_pass(self) -> bool:
        """Return whether the pass has just shown that nothing clears what validation leaves.

        What the sanity check and the epoch's other validations leave then shows only in a second pass.
        """
        tracker = self.tracker
        if not self._is_in_fit or tracker.growth is None:
            return False
        return tracker.is_uncleared() and not tracker.started_uncleared

    def _add_what_the_sanity_check_leaves(self, freed_at: int) -> None:
        """Have the first epoch train on top of the sanity check's outputs, until the validation at this position."""
        if self._job.progress.reached == "main loop":
            return
        blocks = self.tracker.stand_ins_for(min(self._job.sanity_batches, max(self._loader_lengths())))
        self.tracker.left_by_skipped_epochs += blocks
        self._events[freed_at:freed_at] = map(Free, blocks)

    def leaves_growth_for_training(self) -> bool:
        """Return whether validation comes in the middle of an epoch, and keeps its outputs until the next one starts.

        A leak is left out, since the tracker has put its earlier passes under the epoch's training already.
        """
        if self.tracker.started_uncleared:
            return False
        loop = self._job.loop
        if loop is None or self.tracker.growth is None or not self.tracker.is_uncleared():
            return False
        if loop.batches_between_validations is None:
            return loop.validations_per_epoch > 1
        run_position = self._steps.run_position
        return loop.batches_between_validations <= run_position.last.batch

    def _run_pass(self, epoch: int, templates: list[Any]) -> None:
        steps = self._steps
        phase = self.phase
        steps.labels.emit(Section("inference"))
        if self._is_in_fit and not self._may_interrupt_accumulation():
            steps.module.on_validation_model_zero_grad()
        with steps.evaluating(phase):
            # A real run of another stage may be past these hooks already.
            if self._is_in_fit or self._job.progress.reached in ("nothing", "set-up"):
                steps.run_hooks(phase, f"on_{phase}_start", f"on_{phase}_epoch_start")
            self.tracker.start(epoch)
            steps.context.inputs_read.clear()
            with self.tracker.measuring():
                steps.infer(phase, templates, 0, steady=True)
            if not self._covers_whole_run:
                return
            steps.labels.emit(Section("inference end"))
            with steps.noting_failure(f"A later {phase} batch"):
                self._run_other_extremes(templates)
                self._run_last_batch(epoch, templates)
            end_loop(steps, phase, [f"on_{phase}_epoch_end", f"on_{phase}_end"], self.tracker)

    def _may_interrupt_accumulation(self) -> bool:
        """Return whether validation can come in the middle of gradient accumulation. The gradients then stay."""
        loop = self._job.loop
        if loop is None or loop.validates_between_steps:
            return False
        return self._steps.trainer.accumulate_grad_batches != 1

    def _run_other_extremes(self, templates: list[Any]) -> None:
        """Run the extremes of the values in the batch that the step has read, and the lowest of its random choices."""
        steps = self._steps
        for loader_index, loader in enumerate(self._loaders):
            for recipe in steps.batches_with_extreme_values(loader):
                varied_templates = list(templates)
                varied_templates[loader_index] = steps.template(recipe)
                self.tried_other_values = True
                steps.infer(self.phase, varied_templates, 1)
        if steps.random_choices.has_drawn:
            with steps.random_choices.lowest():
                steps.infer(self.phase, templates, 1)

    def _run_last_batch(self, epoch: int, templates: list[Any]) -> None:
        """If batches leave enough behind, add what all others leave, and run the last on top of that."""
        steps = self._steps
        lengths = self._loader_lengths()
        passes = self._passes_by(epoch, max(lengths))
        batches = max(lengths) * passes
        # The first batch was measured without running all of its micro-batches.
        cut = self._job.validation_cut or self._job.cut
        micro_batches = 1 if cut is None else cut.micro_batches
        if batches < 2 or not self.tracker.matters(batches * micro_batches):
            return

        def run_batch(index: int) -> list[int]:
            return steps.infer(self.phase, templates, index, all_micro_batches=True)

        since = steps.mark_boundary()
        with self.tracker.measuring():
            loader_starts = run_batch(1)
        loop_length = self._combined_length(lengths, loader_starts)
        keep_net_effect(self._events, since)
        if not all(loader.length for loader in self._loaders):
            self.tracker.note_unknown_length(loop_length)
        elif self.tracker.extrapolate(loop_length, passes, batches_to_come=1, run_batch=run_batch):
            steps.mark_boundary()
            run_batch(loop_length - 1)

    def _loader_lengths(self) -> list[int]:
        """Return the number of batches that a pass takes from each loader."""
        lengths = [loader.length or MANY_BATCHES for loader in self._loaders]
        loop = self._job.loop
        if not self._is_in_fit or loop is None:
            return lengths
        all_epochs = self._steps.run_position.last.epoch + 1
        if self._validations_in(all_epochs, loop) >= 1:
            return lengths
        # The run ends before its first validation, so the sanity check is the only pass.
        return [min(length, self._job.sanity_batches) or 1 for length in lengths]

    def _combined_length(self, lengths: list[int], loader_starts: list[int]) -> int:
        """Return the length of one loop that leaves as much as all loaders, if its every batch is one of each.

        That is the mean of their lengths, weighted by what a batch of each leaves. `loader_starts` are the positions at
        which the events of each loader's latest batch start.
        """
        weights = []
        for start, end in pairwise([*loader_starts, len(self._events)]):
            gain = BatchGain.of(self._events[start:end], on_a_gpu=False)
            # The extra byte keeps the sum of the weights above zero.
            weights.append(max(gain.size_bytes, 0) + 1)
        weighted_sum = sum(weight * length for weight, length in zip(weights, lengths, strict=True))
        return math.ceil(weighted_sum / sum(weights))

    def _passes_by(self, epoch: int, loop_length: int) -> float:
        """Return how many passes have added up by the end of this epoch, if nothing clears what they leave."""
        loop = self._job.loop
        if not self._is_in_fit or loop is None:
            return 1
        validations = self._validations_in(self.tracker.epochs_counted(epoch), loop)
        sanity_check_share = min(self._job.sanity_batches / loop_length, 1)
        return max(validations, 1) + sanity_check_share

    def _validations_in(self, epochs: int, loop: LoopSettings) -> int:
        """Return how often validation runs in so many epochs."""
        if loop.batches_between_validations is None:
            per_epoch = loop.validations_per_epoch
        else:
            per_epoch = self._steps.run_position.batches_per_epoch / loop.batches_between_validations
        # Rounding first keeps a product such as 49 * (1 / 49) from falling short of a whole number.
        return int(round(epochs * per_epoch, 6))

    def may_leak_over(self, epochs: int) -> bool:
        """Return whether what the latest pass left is still there, and would matter after so many passes."""
        longest = max((loader.length or 0 for loader in self._loaders), default=0)
        return self.tracker.matters(longest * epochs) and self.tracker.is_uncleared()
