"""One batch, run in micro-batches until every sample is through. `training.py` adds backward to this."""

from collections import deque
from collections.abc import Callable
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
from lightning_memsize.inputs.cutting.owners import sized_for
from lightning_memsize.isolation.child import is_interruption
from lightning_memsize.micro_batches import gpu_room
from lightning_memsize.micro_batches.chooser import Span, evenly
from lightning_memsize.micro_batches.held_logs import Entry
from lightning_memsize.micro_batches.loop import LoopState, Passed
from lightning_memsize.micro_batches.random_state import RandomState
from lightning_memsize.micro_batches.snapshot import KeptTensors, Snapshot, copies_of, put_back
from lightning_memsize.records.additivity import Caveat, ValueKey
from lightning_memsize.records.notes import describe
from lightning_memsize.report import micro_batches as words

T = TypeVar("T")
# What cannot be made smaller is tried again this often, as another process may take memory only for a moment.
_MOST_REPEATS = 5
_REPEAT_AFTER_DEFRAGMENTING = 3


@dataclass(eq=False)
class MicroBatch:
    span: Span
    is_spare: bool = False
    """It runs only to keep step with the other ranks, and whatever it does is undone."""
    is_repeat: bool = False
    """Its forward pass has counted already, and it runs again only for the gradient."""
    before: Snapshot | None = None
    output: Any = None
    logs: list[Entry] = field(default_factory=list)


class BatchRun:
    """Runs a step on one batch. A forward pass that runs out of memory is undone, and run again on fewer samples.

    A batch that is not cut reaches the step as it is, and its output comes back as it is.
    """

    def __init__(self, loop: LoopState, batch: Any) -> None:
        self.loop, self.batch = loop, batch
        self.loads = loop.chooser.loads_for(batch, loop.loads)
        self.whole = self.loads.whole
        self.additivity = loop.chooser.plan.additivity
        self.done: list[MicroBatch] = []
        self.caveats: list[Caveat] = []
        self._device = loop.device
        self._template = with_own_containers(batch)
        self._tensors = tensors_in(batch)
        self._versions = [version_of(tensor) for tensor in self._tensors]
        self._kept: KeptTensors | None = None
        self._attempts = 0
        self._passed: list[Span] = []
        self._repeats: dict[Span, int] = {}
        self._failure: str | None = None
        self._refusal: str | None = None
        """The error with which the step refused a part of the batch."""
        self._first_random: RandomState | None = None
        self._is_agreed = self._empties_cache = False
        self._must_defragment = False
        loop.batches += 1
        self.surely(loop.logs.start_batch)

    def infer(self, step: Callable[[Any], Any]) -> Any:
        """Return what the step would have for the whole batch."""
        waiting = self.first_micro_batches()
        while waiting:
            micro = waiting.popleft()
            if not self.forward(micro, step):
                waiting = self.after_failure(micro, waiting)
            elif not self.undo_if_spare(micro):
                self.done.append(micro)
                self.passed(micro)
        for entry in self.surely(self.whole_logs):
            if self.communicates_in(entry):
                self.log(entry)
            else:
                self.surely(partial(self.log, entry))
        output = self.whole_output([micro.output for micro in self.in_order])
        self.finish()
        return output

    @cached_property
    def can_cut(self) -> bool:
        return self.loop.chooser.can_cut(self._template, self.loads)

    def first_micro_batches(self) -> deque[MicroBatch]:
        # Fewer micro-batches change no result of an evaluation, and so are not worth a failure there.
        may_fail = self.loop.role == "fit" and self.loop.ranks.recover_alone
        spans, self._empties_cache = self.loop.chooser.cuts(self.loads, may_fail=may_fail)
        if len(spans) > 1 and not self.can_cut:
            spans = [self.whole]
        return self._in_step_with_ranks(spans)

    def _in_step_with_ranks(self, spans: list[Span]) -> deque[MicroBatch]:
        """Cut as often as the rank that cuts most. One that has too few samples for that repeats some."""
        count = self.loop.ranks.agree_on(len(spans))
        self._is_agreed = count is not None
        if count is not None and count > len(spans) and self.can_cut:
            spans = self._cut_further(spans, count)
        spans = self.ordered(spans)
        spares = count - len(spans) if count else 0
        return deque([*(MicroBatch(spans[-1], is_spare=True) for _ in range(spares)), *map(MicroBatch, spans)])

    def _cut_further(self, spans: list[Span], count: int) -> list[Span]:
        rest = Span(spans[0].start, spans[-1].end)
        if len(self.loads.samples) == 1:
            return evenly(rest, count)
        while len(spans) < min(count, rest.size):
            at = spans.index(max((span for span in spans if span.size > 1), key=self.loads.of))
            spans = [*spans[:at], *evenly(spans[at], 2), *spans[at + 1 :]]
        return spans

    def ordered(self, spans: list[Span]) -> list[Span]:
        """Return the order in which they run."""
        return spans

    def after_failure(self, failed: MicroBatch, waiting: deque[MicroBatch]) -> deque[MicroBatch]:
        """Return what is to run in place of a micro-batch whose forward pass has failed, and of those after it."""
        spans = self.smaller(failed.span, [micro.span for micro in waiting if not micro.is_spare])
        if self.loop.ranks.keep_step:
            return self._in_step_with_ranks(spans)
        self._is_agreed = False
        return deque(MicroBatch(span, is_repeat=failed.is_repeat) for span in self.ordered(spans))

    def smaller(self, failed: Span, others: list[Span]) -> list[Span]:
        """Return new micro-batches for these samples, in their order."""
        others = [span for span in others if span != failed]
        if not self.can_cut:
            return [self.whole]
        end = failed.end
        while following := next((span for span in others if span.start == end), None):
            others.remove(following)
            end = following.end
        spans = self.cut_again(Span(failed.start, end))
        if spans[0].size >= failed.size > 1:
            spans = [*evenly(failed, 2), *(self.cut_again(Span(failed.end, end)) if end > failed.end else ())]
        return sorted([*others, *spans])

    def cut_again(self, span: Span) -> list[Span]:
        return self.loop.chooser.again(self.loads, span, is_emptied=self._empties_cache)

    def empty_cache_if_needed(self) -> None:
        if self._empties_cache:
            gpu_room.empty_cache(self._device)

    def free_memory(self) -> None:
        gpu_room.free_memory(self._device)
        if self._must_defragment:
            self._must_defragment = False
            self.loop.defragment()

    def forward(self, micro: MicroBatch, step: Callable[[Any], Any]) -> bool:
        """Run the step on a micro-batch, and return whether that went through. If not, it has been undone."""
        loop, is_part = self.loop, micro.span != self.whole
        batch, micro.before = self.surely(partial(self._prepare, micro))
        self._first_random = self._first_random or micro.before.random
        self._attempts += 1
        self.empty_cache_if_needed()
        is_whole = not (is_part or micro.is_spare or micro.is_repeat)
        watched_metrics = None if is_whole else () if micro.is_spare or micro.is_repeat else loop.index.metrics
        hook = running_hook(loop.module)
        try:
            with loop.logs.holding(micro.logs, watched_metrics), loop.ranks.watching(), self._sized_for(micro.span):
                micro.output = step(batch)
        except Exception as error:
            set_running_hook(loop.module, hook)
            if self._may_need_its_batch_whole(error, micro):
                loop.chooser.may_cut = self.can_cut = False
                self._refusal = describe(error)
            else:
                self.raise_unless_repeatable(error, micro.span, in_backward=False)
        else:
            self._check_ranks(micro)
            return True
        # Only here, after the handler, has the traceback let go of the activations.
        micro.logs.clear()
        self.undo(micro.before)
        self.free_memory()
        return False

    def _may_need_its_batch_whole(self, error: Exception, micro: MicroBatch) -> bool:
        """Return whether the error may come from cutting the batch, which can then still run as it is."""
        is_first = micro.span != self.whole and not (self.done or self.loop.ranks.keep_step)
        return is_first and not (may_be_out_of_memory(error) or is_interruption(error))

    def _prepare(self, micro: MicroBatch) -> tuple[Any, Snapshot]:
        if micro.span != self.whole or micro.is_spare:
            self._put_back_kept()
        batch = self._samples_of(micro.span)
        return batch, self.snapshot(self.inputs_to_save(batch))

    def surely(self, work: Callable[[], T]) -> T:
        """Do a little work of our own that can be repeated. If even that runs out of memory, it gets the cache."""
        for _ in range(_MOST_REPEATS):
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self.free_memory()
        return work()

    def log(self, entry: Entry) -> None:
        """Make a call of `self.log` that was held back. One that fails leaves no trace."""
        before = copies_of(logged_state(self.loop.index.results))
        try:
            self.loop.logs.log(self.loop.step, entry)
        except Exception:
            put_back(before)
            raise

    def communicates_in(self, entry: Entry) -> bool:
        """Return whether the call may have reached other ranks by the time that it fails, and so cannot be repeated."""
        return bool(entry.options.get("sync_dist")) and self.loop.trainer.world_size > 1

    def inputs_to_save(self, batch: Any) -> list[torch.Tensor]:
        return tensors_in(batch) if self.additivity.writes_batch else []

    def snapshot(self, inputs: list[torch.Tensor]) -> Snapshot:
        return Snapshot(self.loop.index, self._device, inputs)

    def undo(self, snapshot: Snapshot, *, counters_matter: bool = True) -> None:
        counters, tensors = self.surely(snapshot.undo)
        has_copies = self._kept is not None
        lost = [name for name in tensors if not (has_copies and name in self.additivity.kept)]
        self.caveats += [Caveat("not_undone", subject=name) for name in (*(counters * counters_matter), *lost)]
        if not self.additivity.writes_batch and self._versions != [version_of(tensor) for tensor in self._tensors]:
            self.caveats.append(Caveat("not_undone", subject="the batch"))

    def undo_if_spare(self, micro: MicroBatch) -> bool:
        if micro.is_spare and micro.before:
            self.surely(micro.before.undo)
        return micro.is_spare

    def passed(self, micro: MicroBatch) -> None:
        micro.before = None
        self._passed.append(micro.span)

    def _put_back_kept(self) -> None:
        if self._kept is None:
            self._kept = KeptTensors(self.loop.module, self.additivity.kept)
        else:
            self._kept.put_back()

    def _samples_of(self, span: Span) -> Any:
        if span == self.whole:
            return with_own_containers(self._template) if self._attempts else self.batch
        assert self.loads.form is not None
        return take(self._template, self.loads.form, self.whole.size, slice(*span))

    def _sized_for(self, span: Span) -> AbstractContextManager[None]:
        return nullcontext() if span == self.whole else sized_for(span.size, self.whole.size, self.loop.trainer)

    def _check_ranks(self, micro: MicroBatch) -> None:
        """A step that communicates for the first time, on a rank that has cut its batch alone, would hang them all."""
        if self.loop.ranks.communicates and not self._is_agreed and micro.span != self.whole:
            self.loop.ranks.give_up(words.COMMUNICATES_UNFORESEEN)
            raise RuntimeError(words.COMMUNICATES_UNFORESEEN)

    def raise_unless_repeatable(
        self, error: Exception, span: Span, *, in_backward: bool, obstacle: str | None = None
    ) -> None:
        """Call it in the handler. An error that is raised again has the cause as a note."""
        if not may_be_out_of_memory(error):
            raise error
        obstacle = obstacle or self._obstacle_in(span)
        position = self.loop.batches, self._attempts
        obstacle = obstacle or self.loop.ranks.obstacle_to_repeating(in_backward=in_backward, position=position)
        if obstacle:
            self.loop.ranks.give_up(words.not_recovered(obstacle))
            add_note(error, words.not_recovered(obstacle))
            raise error
        self._failure = self._failure or ("backward" if in_backward else "forward")
        self.loop.observer.expect_shortage()
        self.loop.read_room(is_between_steps=False)
        needed_bytes = gpu_room.needed_bytes(error, self._device)
        self.loop.chooser.failed(self.loads.of(span), needed_bytes, was_emptied=self._empties_cache)

    def _obstacle_in(self, span: Span) -> str | None:
        """What cannot be made smaller is tried again as it is: with the cache emptied, and then defragmented."""
        if span.size > 1 and self.can_cut:
            return None
        self._repeats[span] = self._repeats.get(span, 0) + 1
        if self._repeats[span] <= _MOST_REPEATS:
            gpu_room.settle(self._device)
            self._must_defragment = self._repeats[span] == _REPEAT_AFTER_DEFRAGMENTING
            return None
        if self.loop.observer.leak_so_far():
            return words.LEAKING
        return words.ONE_SAMPLE if self.can_cut else words.uncuttable(self._refusal)

    @property
    def in_order(self) -> list[MicroBatch]:
        return sorted(self.done, key=lambda micro: micro.span)

    @cached_property
    def _tokens(self) -> list[int] | None:
        """The number of each sample's tokens that count. Reading it waits for the device."""
        if self.additivity.tokens is None:
            return None
        count = partial(counted_tokens, self._template, self.additivity.tokens)
        return self.surely(lambda: count().reshape(self.whole.size, -1).sum(1).tolist())

    def tokens_in(self, span: Span) -> int | None:
        return None if self._tokens is None or not any(self._tokens) else sum(self._tokens[span.start : span.end])

    def _joiner(self, on_unknown: Callable[[ValueKey], None]) -> Joiner:
        spans = [micro.span for micro in self.in_order]
        tokens = [self.tokens_in(span) or 0 for span in spans]
        keeps_all = self.loop.role == "predict"
        return Joiner([span.size for span in spans], tokens, self.additivity.rules, on_unknown, keeps_all)

    def _warn_of_value(self, key: ValueKey) -> None:
        if key[0] == "log" or self.loop.are_outputs_read:
            self.caveats.append(Caveat("value", subject=words.value_name(key, self.loop.step)))

    def whole_logs(self) -> list[Entry]:
        if len(self.done) == 1:
            return self.done[0].logs
        return self.loop.logs.joined([micro.logs for micro in self.in_order], self._joiner(self._warn_of_value))

    def whole_output(self, outputs: list[Any]) -> Any:
        if len(outputs) == 1:
            return outputs[0]
        with torch.no_grad():
            return self.surely(lambda: self._joiner(self._warn_of_value).join(("output",), outputs))

    def finish(self) -> None:
        loop, spans = self.loop, self._passed
        load = max(map(self.loads.of, spans))
        if load > loop.chooser.planned_load > 0:
            loop.observer.expect_other_peaks()
        if self._failure is None:
            loop.passed = Passed(load, self._empties_cache)
            loop.chooser.passed(load, was_emptied=self._empties_cache)
        loop.observer.count_batch(len(spans), recovered=self._failure is not None)
        if self._refusal:
            loop.warn(words.runs_whole(self._refusal))
        if len(spans) == 1 and self._failure is None:
            return
        caveats = [*(self.additivity.caveats if len(spans) > 1 else ()), *self.caveats]
        if self._failure and len(spans) > 1 and self._first_random and self._first_random.has_moved():
            caveats.append(Caveat("random"))
        loop.tell(caveats, max(span.size for span in spans), self.whole.size, self._failure)
