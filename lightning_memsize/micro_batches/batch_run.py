"""Running one batch in micro-batches until every sample is through. `training.py` adds backward to this."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from lightning_memsize._compat.lightning_steps import logged_state, running_hook, set_running_hook
from lightning_memsize._compat.out_of_memory import add_note, is_out_of_memory, may_be_out_of_memory
from lightning_memsize._compat.torch_tensors import version_of
from lightning_memsize.inputs.batches import tensors_in
from lightning_memsize.inputs.cutting.forms import take, with_own_containers
from lightning_memsize.inputs.cutting.joining import Joiner, counted_tokens
from lightning_memsize.inputs.cutting.module_state import with_batch_size
from lightning_memsize.isolation.child import is_interruption
from lightning_memsize.micro_batches import gpu_memory
from lightning_memsize.micro_batches.held_logs import LogCall
from lightning_memsize.micro_batches.loop import CompletedBatch, LoopState
from lightning_memsize.micro_batches.random_state import RandomState
from lightning_memsize.micro_batches.sample_range import SampleRange, split_evenly
from lightning_memsize.micro_batches.saved_tensors import KeptTensors
from lightning_memsize.micro_batches.snapshot import Snapshot, copies_of, put_back
from lightning_memsize.records.additivity import Caveat, Tokens, ValueKey
from lightning_memsize.records.notes import describe
from lightning_memsize.report import micro_batches as words

T = TypeVar("T")

# What cannot be made smaller is tried again this often, as another process may take memory only for a moment.
_MOST_RETRIES = 5
# The long-lived tensors are defragmented just before this retry of a micro-batch.
_FIRST_RETRY_AFTER_DEFRAGMENTING = 3


@dataclass(eq=False)
class MicroBatch:
    """One call of the step, on some of the batch's samples."""

    samples: SampleRange
    is_spare: bool = False
    """Whether it runs only to keep this rank in lockstep with the others. Whatever it does is undone."""
    is_recomputation: bool = False
    """Whether the forward pass of its samples has counted already, so that it runs only for the gradient."""
    snapshot: Snapshot | None = None
    """The state from before its forward pass, for as long as that may have to be undone."""
    output: Any = None
    log_calls: list[LogCall] = field(default_factory=list)
    """The calls of `self.log` that were held back."""


class BatchRun:
    """Runs a step on one batch. A forward pass that runs out of memory is undone, and run again on fewer samples.

    The micro-batches wait in a queue, which starts as the loop's Chooser has cut the batch. For each, `forward` takes a
    Snapshot and calls the step. If that runs out of memory, `raise_unless_recoverable` decides whether the run can go
    on, and tells the Chooser. The Snapshot is then put back, and `queue_after_failure` cuts the remaining samples
    finer. When the queue is empty, the logs and outputs of the micro-batches are joined into those of the whole batch.

    A batch that is not cut reaches the step as it is, and its output comes back as it is. That is the usual case, and
    every step pays for its path.

    Two rules keep a retry from failing on the memory of the attempt before it. Memory is freed only after the `except`
    block, since the traceback holds the activations until then. And nothing keeps the error, or a failed micro-batch.
    """

    def __init__(self, loop: LoopState, batch: Any) -> None:
        self.loop = loop
        self.batch = batch
        self.loads = loop.chooser.current_loads(batch, loop.foreseen_loads)
        self.whole = self.loads.whole
        self.additivity = loop.chooser.plan.additivity
        self.done: list[MicroBatch] = []
        """The micro-batches whose forward pass counts, and whose logs and outputs make up those of the batch."""
        self.caveats: list[Caveat] = []
        """The reasons found so far why the result may differ from that of the whole batch."""
        self._device = loop.device

        self._untouched_batch = with_own_containers(batch)
        """A copy of the batch's containers that no step gets, since a step may pop from its batch."""
        self._batch_tensors = tensors_in(batch)
        self._batch_versions = [version_of(tensor) for tensor in self._batch_tensors]
        self._kept_tensors: KeptTensors | None = None
        self._first_random_state: RandomState | None = None

        self._empties_cache = False
        """Whether the cache is emptied before each micro-batch."""
        self._is_count_agreed = False
        """Whether all ranks have agreed on the number of micro-batches in the queue."""
        self._attempts = 0
        """The number of times that the step has been called."""
        self._completed_ranges: list[SampleRange] = []
        """The samples of each micro-batch that has got through, in training with its backward pass."""

        self._first_failed_pass: str | None = None
        """The pass in which memory first ran out, if it has: "forward" or "backward"."""
        self._retries: dict[SampleRange, int] = {}
        """The number of failures of each micro-batch that cannot be made smaller."""
        self._must_defragment = False
        self._repeats_with_reserve = False
        """Whether the latest failure was answered with more checkpointing, so that its samples stay together."""
        self._has_taken_reserve = False
        self._cutting_error: str | None = None
        """A description of the error that the step raised on a part of the batch, if it needs its batch whole."""

        loop.batches_started += 1
        self.with_retries(loop.logs.start_batch)

    def infer(self, step: Callable[[Any], Any]) -> Any:
        """Run an evaluation step, and return what it would have returned for the whole batch."""
        queue = self.first_queue()
        while queue:
            micro_batch = queue.popleft()
            if not self.forward(micro_batch, step):
                queue = self.queue_after_failure(micro_batch, queue)
            elif micro_batch.is_spare:
                self.undo_spare(micro_batch)
            else:
                self.done.append(micro_batch)
                self.mark_completed(micro_batch)

        for call in self.with_retries(self.joined_log_calls):
            if self.reaches_other_ranks(call):
                self.log(call)
            else:
                self.with_retries(partial(self.log, call))
        output = self.joined_output([micro_batch.output for micro_batch in self.done_in_order])
        self.finish()
        return output

    # Filling the queue.

    @cached_property
    def can_cut(self) -> bool:
        """Whether the batch can be cut. Finding out walks the batch, so the usual, whole batch never asks."""
        return self.loop.chooser.can_cut(self._untouched_batch, self.loads)

    def first_queue(self) -> deque[MicroBatch]:
        """Return the micro-batches that the batch starts with."""
        chooser = self.loop.chooser
        trains = self.loop.role == "fit"
        if self.loop.ranks.can_recover_alone:
            # Fewer micro-batches change no result of an evaluation, and so are not worth a failure there.
            ranges, self._empties_cache = chooser.cuts(self.loads, may_fail=trains)
        else:
            ranges, self._empties_cache = chooser.cuts_within_the_plan(self.loads, trains=trains)
        if len(ranges) > 1 and not self.can_cut:
            ranges = [self.whole]
        return self._queue_agreed_with_ranks(ranges)

    def _queue_agreed_with_ranks(self, ranges: list[SampleRange]) -> deque[MicroBatch]:
        """Return a queue for these samples which, if the ranks must agree, is as long as the longest among them.

        A rank with too few samples for that fills up with spare micro-batches. Those run first.
        """
        agreed_count = self.loop.ranks.agree_on(len(ranges))
        self._is_count_agreed = agreed_count is not None
        if agreed_count is None:
            return deque(map(MicroBatch, self.in_running_order(ranges)))

        if agreed_count > len(ranges) and self.can_cut:
            ranges = self._cut_further(ranges, agreed_count)
        ranges = self.in_running_order(ranges)
        spares = [MicroBatch(ranges[-1], is_spare=True) for _ in range(agreed_count - len(ranges))]
        return deque([*spares, *map(MicroBatch, ranges)])

    def _cut_further(self, ranges: list[SampleRange], count: int) -> list[SampleRange]:
        """Return the same samples in `count` micro-batches, or as single samples if there are too few for that."""
        all_samples = SampleRange(ranges[0].start, ranges[-1].end)
        if self.loads.is_uniform:
            return split_evenly(all_samples, count)
        ranges = list(ranges)
        while len(ranges) < min(count, all_samples.size):
            divisible = [samples for samples in ranges if samples.size > 1]
            heaviest = max(divisible, key=self.loads.of)
            position = ranges.index(heaviest)
            ranges[position : position + 1] = split_evenly(heaviest, 2)
        return ranges

    def in_running_order(self, ranges: list[SampleRange]) -> list[SampleRange]:
        """Return the micro-batches in the order in which they run. Only training changes the order."""
        return ranges

    def queue_after_failure(self, failed: MicroBatch, queue: deque[MicroBatch]) -> deque[MicroBatch]:
        """Return the queue that takes the place of a micro-batch whose forward pass has failed, and of the rest."""
        waiting_ranges = [micro_batch.samples for micro_batch in queue if not micro_batch.is_spare]
        ranges = self.cut_after_failure(failed.samples, waiting_ranges)
        if self.loop.ranks.in_lockstep:
            return self._queue_agreed_with_ranks(ranges)
        self._is_count_agreed = False
        ranges = self.in_running_order(ranges)
        return deque(MicroBatch(samples, is_recomputation=failed.is_recomputation) for samples in ranges)

    def cut_after_failure(self, failed: SampleRange, waiting: list[SampleRange]) -> list[SampleRange]:
        """Return new micro-batches for the samples that have failed and those that are waiting, in order.

        The waiting samples that directly follow the failed ones are cut anew together with them. The others stay.
        """
        if self._repeats_with_reserve:
            return sorted({failed, *waiting})
        if not self.can_cut:
            return [self.whole]
        end = failed.end
        unchanged = []
        for samples in sorted(waiting):
            if samples.start == end:
                end = samples.end
            elif samples != failed:  # A spare that has failed has the samples of a waiting micro-batch.
                unchanged.append(samples)

        ranges = self.cut_again(SampleRange(failed.start, end))
        is_no_smaller = ranges[0].size >= failed.size
        if is_no_smaller and failed.size > 1:
            # Whatever the limit says, what has just failed is at least halved.
            ranges = split_evenly(failed, 2)
            if end > failed.end:
                ranges += self.cut_again(SampleRange(failed.end, end))
        return sorted([*unchanged, *ranges])

    def cut_again(self, samples: SampleRange) -> list[SampleRange]:
        """Return micro-batches for these samples that are within the limit as it is after a failure."""
        return self.loop.chooser.cut_again(self.loads, samples, is_emptied=self._empties_cache)

    # The forward pass.

    def forward(self, micro_batch: MicroBatch, step: Callable[[Any], Any]) -> bool:
        """Run the step on a micro-batch, and return whether that went through. If not, it has been undone."""
        loop = self.loop
        inputs, micro_batch.snapshot = self.with_retries(partial(self._prepare, micro_batch))
        if self._first_random_state is None:
            self._first_random_state = micro_batch.snapshot.random
        self._attempts += 1
        self.empty_cache_if_needed()

        # What a spare or a recomputation logs is held and then dropped, so their metrics need no watching.
        is_discarded = micro_batch.is_spare or micro_batch.is_recomputation
        holds_all_logs = is_discarded or micro_batch.samples != self.whole
        watched_metrics: Sequence[Any] = ()
        if holds_all_logs and not is_discarded:
            watched_metrics = loop.state_index.metrics

        hook_name = running_hook(loop.module)
        try:
            with (
                loop.logs.holding(micro_batch.log_calls, watched_metrics, holds_all=holds_all_logs),
                loop.ranks.watching(),
                self._with_batch_size_of(micro_batch.samples),
            ):
                micro_batch.output = step(inputs)
        except Exception as error:
            set_running_hook(loop.module, hook_name)
            if self._may_come_from_cutting(error, micro_batch):
                self._stop_cutting(error)
            else:
                self.raise_unless_recoverable(error, micro_batch.samples, in_backward=False)
        else:
            self._raise_if_ranks_would_hang(micro_batch)
            return True

        # Only here, after the handler, has the traceback let go of the activations.
        micro_batch.output = None
        micro_batch.log_calls.clear()
        self.undo(micro_batch.snapshot)
        self.free_memory()
        return False

    def _prepare(self, micro_batch: MicroBatch) -> tuple[Any, Snapshot]:
        """Return what the step gets as its batch, and a Snapshot by which the call can be undone."""
        if micro_batch.samples != self.whole or micro_batch.is_spare:
            # Each micro-batch must find the tensors that every call of the step updates as the first one did.
            if self._kept_tensors is None:
                self._kept_tensors = KeptTensors(self.loop.module, self.additivity.kept)
            else:
                self._kept_tensors.restore()
        inputs = self._inputs_for(micro_batch.samples)
        return inputs, self.take_snapshot(inputs)

    def _inputs_for(self, samples: SampleRange) -> Any:
        if samples != self.whole:
            assert self.loads.form is not None
            return take(self._untouched_batch, self.loads.form, self.whole.size, slice(samples.start, samples.end))
        if self._attempts == 0:
            return self.batch
        return with_own_containers(self._untouched_batch)

    def _with_batch_size_of(self, samples: SampleRange) -> AbstractContextManager[None]:
        """Return a context in which the module's `batch_size` attribute is the number of these samples."""
        if samples == self.whole:
            return nullcontext()
        return with_batch_size(samples.size, self.whole.size, self.loop.trainer)

    def _may_come_from_cutting(self, error: Exception, micro_batch: MicroBatch) -> bool:
        """Return whether the step may have raised because it got a part of its batch, which can still run whole."""
        if micro_batch.samples == self.whole:
            return False
        is_too_late_to_run_whole = bool(self.done) or self.loop.ranks.in_lockstep
        if is_too_late_to_run_whole:
            return False
        return not (may_be_out_of_memory(error) or is_interruption(error))

    def _stop_cutting(self, error: Exception) -> None:
        """Run this batch whole, and the loop's later batches too."""
        self.loop.chooser.may_cut = False
        self.can_cut = False
        self._cutting_error = describe(error)

    def _raise_if_ranks_would_hang(self, micro_batch: MicroBatch) -> None:
        """Fail on all ranks if the step has communicated for the first time, in a batch that this rank cut alone."""
        differs_from_others = micro_batch.samples != self.whole or self._has_taken_reserve
        if self.loop.ranks.communicates and not self._is_count_agreed and differs_from_others:
            self.loop.ranks.give_up(words.COMMUNICATES_UNFORESEEN)
            raise RuntimeError(words.COMMUNICATES_UNFORESEEN)

    def mark_completed(self, micro_batch: MicroBatch) -> None:
        """Take note that a micro-batch has got through, and let go of its Snapshot."""
        micro_batch.snapshot = None
        self._completed_ranges.append(micro_batch.samples)

    # Undoing a forward pass.

    def take_snapshot(self, inputs: Any) -> Snapshot:
        """Save the module's state, and the values of these inputs if the step is known to change its batch in place."""
        input_tensors = tensors_in(inputs) if self.additivity.writes_batch else []
        return Snapshot(self.loop.state_index, self._device, input_tensors)

    def undo(self, snapshot: Snapshot, *, reports_numbers: bool = True) -> None:
        """Undo what the step has done since the snapshot, and add a caveat for each thing that could not be put back.

        Without `reports_numbers`, the LightningModule's numbers get no caveat, since the caller will put them right.
        """
        not_undone = self.with_retries(snapshot.undo)
        names = list(not_undone.numbers) if reports_numbers else []
        for name in not_undone.tensors:
            has_another_copy = self._kept_tensors is not None and name in self.additivity.kept
            if not has_another_copy:
                names.append(name)
        if not self.additivity.writes_batch and self._has_batch_changed():
            names.append("the batch")
        self.caveats += [Caveat("not_undone", subject=name) for name in names]

    def _has_batch_changed(self) -> bool:
        return self._batch_versions != [version_of(tensor) for tensor in self._batch_tensors]

    def undo_spare(self, spare: MicroBatch) -> None:
        """Undo whatever a spare micro-batch has done."""
        if spare.snapshot is not None:
            self.with_retries(spare.snapshot.undo)

    # Running out of memory.

    def raise_unless_recoverable(
        self, error: Exception, samples: SampleRange, *, in_backward: bool, obstacle: str | None = None
    ) -> None:
        """Raise the error again unless these samples can have another attempt. If they can, lower the limit for that.

        Call this inside the handler. `obstacle` is a reason against another attempt that the caller already knows. An
        out-of-memory error that is raised again has the reason as a note.
        """
        if not may_be_out_of_memory(error):
            raise error
        loop = self.loop
        can_be_made_smaller = samples.size > 1 and self.can_cut
        has_reserve = loop.role == "fit" and loop.savings.has_reserve
        self._repeats_with_reserve = has_reserve and (loop.chooser.plan.avoids_cutting or not can_be_made_smaller)
        if obstacle is None and not (can_be_made_smaller or self._repeats_with_reserve):
            obstacle = self._prepare_unchanged_retry(samples)
        if obstacle is None:
            position = (loop.batches_started, self._attempts)
            obstacle = loop.ranks.prepare_to_repeat(in_backward=in_backward, position=position)
        if obstacle is not None:
            note = words.not_recovered(obstacle)
            loop.ranks.give_up(note)
            add_note(error, note)
            raise error

        if self._first_failed_pass is None:
            self._first_failed_pass = "backward" if in_backward else "forward"
        loop.observer.expect_shortage()
        loop.read_available_memory(is_between_steps=False)
        if self._repeats_with_reserve:
            self._take_reserve()
        else:
            needed_bytes = gpu_memory.needed_bytes(error, self._device)
            loop.chooser.record_failure(self.loads.of(samples), needed_bytes, was_emptied=self._empties_cache)

    def _take_reserve(self) -> None:
        """Checkpoint more from now on, and predict this batch's loads anew."""
        loop = self.loop
        loop.savings.take_reserve()
        self._has_taken_reserve = True
        loop.chooser.expect_lower_peaks(loop.savings.lower_bytes)
        self.loads = loop.chooser.loads_of(self._untouched_batch, may_rehearse=False)

    def _prepare_unchanged_retry(self, samples: SampleRange) -> str | None:
        """Get ready to try these samples again as they are and return None, or else return why the run gives up.

        The first retries only wait for the GPU and have the cache emptied. The later ones follow defragmenting too.
        """
        retry = self._retries.get(samples, 0) + 1
        self._retries[samples] = retry
        if retry <= _MOST_RETRIES:
            gpu_memory.wait_until_idle(self._device)
            self._must_defragment = retry == _FIRST_RETRY_AFTER_DEFRAGMENTING
            return None
        if self.loop.observer.leak_so_far():
            return words.LEAKING
        if self.can_cut:
            return words.ONE_SAMPLE
        return words.uncuttable(self._cutting_error)

    def free_memory(self) -> None:
        """Free what a failed attempt has left behind. Call this after the handler, and never inside it."""
        gpu_memory.free_memory(self._device)
        if self._must_defragment:
            self._must_defragment = False
            self.loop.defragment()

    def empty_cache_if_needed(self) -> None:
        """Empty the allocator's cache, if this batch's micro-batches were chosen to start from an empty one."""
        if self._empties_cache:
            gpu_memory.empty_cache(self._device)

    def with_retries(self, work: Callable[[], T]) -> T:
        """Do a little work of our own that is safe to repeat. If even that runs out of memory, free some and retry."""
        for _ in range(_MOST_RETRIES):
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self.free_memory()
        return work()

    # Joining the results.

    @property
    def done_in_order(self) -> list[MicroBatch]:
        """The micro-batches that are `done`, in the order of their samples."""
        return sorted(self.done, key=lambda micro_batch: micro_batch.samples)

    def tokens_in(self, samples: SampleRange) -> int:
        """Return the number of these samples' tokens that count. None do in a step that takes no mean over tokens."""
        return sum(self._tokens_by_sample[samples.start : samples.end])

    @cached_property
    def _tokens_by_sample(self) -> list[int]:
        """The number of each sample's tokens that count. Reading it waits for the device, so it is read once."""
        if self.additivity.tokens is None:
            return [0] * self.whole.size
        return self.with_retries(partial(self._count_tokens, self.additivity.tokens))

    def _count_tokens(self, tokens: Tokens) -> list[int]:
        return counted_tokens(self._untouched_batch, tokens).reshape(self.whole.size, -1).sum(1).tolist()

    def _make_joiner(self) -> Joiner:
        ranges = [micro_batch.samples for micro_batch in self.done_in_order]
        return Joiner(
            sizes=[samples.size for samples in ranges],
            tokens=[self.tokens_in(samples) for samples in ranges],
            rules=self.additivity.rules,
            on_unknown=self._note_guessed_value,
            keeps_all=self.loop.role == "predict",
        )

    def _note_guessed_value(self, key: ValueKey) -> None:
        """Add a caveat for a value of the whole batch that could only be guessed, unless nobody sees the value."""
        is_logged = key[0] == "log"
        if is_logged or self.loop.are_outputs_read:
            self.caveats.append(Caveat("value", subject=words.value_name(key, self.loop.step_name)))

    def joined_output(self, outputs: list[Any]) -> Any:
        """Return the whole batch's output, from those of the micro-batches in the order of their samples."""
        if len(outputs) == 1:
            return outputs[0]
        with torch.no_grad():
            return self.with_retries(lambda: self._make_joiner().join(("output",), outputs))

    def joined_log_calls(self) -> list[LogCall]:
        """Return the calls of `self.log` that are still to be made, with the values of the whole batch."""
        if len(self.done) == 1:
            return self.done[0].log_calls
        calls_by_micro_batch = [micro_batch.log_calls for micro_batch in self.done_in_order]
        return self.loop.logs.joined(calls_by_micro_batch, self._make_joiner())

    def log(self, call: LogCall) -> None:
        """Make a call of `self.log` that was held back. One that fails leaves the logged values as they were."""
        logged_before = copies_of(logged_state(self.loop.state_index.results))
        try:
            self.loop.logs.log(self.loop.step_name, call)
        except Exception:
            put_back(logged_before)
            raise

    def reaches_other_ranks(self, call: LogCall) -> bool:
        """Return whether the call may have reached other ranks by the time that it fails, and so cannot be repeated."""
        return bool(call.options.get("sync_dist")) and self.loop.trainer.world_size > 1

    # Ending the batch.

    def finish(self) -> None:
        """Tell the chooser and the monitor how the batch went, and the user whatever needs a warning."""
        loop = self.loop
        micro_batch_count = len(self._completed_ranges)
        has_recovered = self._first_failed_pass is not None
        highest_load = max(map(self.loads.of, self._completed_ranges))

        planned_load = loop.chooser.planned_load
        has_planned_load = planned_load > 0
        if has_planned_load and highest_load > planned_load:
            loop.observer.expect_larger_steps()
        if not has_recovered:
            loop.passed = CompletedBatch(highest_load, self._empties_cache)
            loop.chooser.record_success(highest_load, was_emptied=self._empties_cache)
        loop.observer.count_batch(micro_batch_count, recovered=has_recovered)

        if self._cutting_error is not None:
            loop.warn(words.runs_whole(self._cutting_error))
        failed_pass = self._first_failed_pass
        if self._has_taken_reserve and micro_batch_count == 1:
            loop.savings.report(ran_out=True)
            failed_pass = None  # That warning has told of the failure.
        if micro_batch_count > 1 or has_recovered:
            largest_size = max(samples.size for samples in self._completed_ranges)
            loop.report_batch(self._all_caveats(), largest_size, self.whole.size, failed_pass)

    def _all_caveats(self) -> list[Caveat]:
        """Return the caveats of this run and, if the batch was cut, those that hold for any batch that is cut."""
        if len(self._completed_ranges) == 1:
            return self.caveats
        caveats = [*self.additivity.caveats, *self.caveats]
        # Random draws fall differently in any batch that is cut, but only the warning of a recovery names them.
        has_recovered = self._first_failed_pass is not None
        if has_recovered and self._first_random_state is not None and self._first_random_state.has_moved():
            caveats.append(Caveat("random"))
        return caveats
