"""One training batch in micro-batches, each with its own backward pass."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_memsize._compat import ranks_live
from lightning_memsize._compat.autograd_graph import has_been_edited, has_gradient_hooks, release_graph
from lightning_memsize._compat.classes import package_of
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_steps import StepParts, hook_callers
from lightning_memsize._compat.out_of_memory import is_out_of_memory
from lightning_memsize._compat.patching import Patch, patches
from lightning_memsize.inputs.batches import detached
from lightning_memsize.micro_batches import gpu_room
from lightning_memsize.micro_batches.batch_run import BatchRun, MicroBatch
from lightning_memsize.micro_batches.chooser import Span
from lightning_memsize.micro_batches.gradients import GradientFilter, GradientMarks, announce
from lightning_memsize.micro_batches.loop import LoopState
from lightning_memsize.records.additivity import Caveat

_AROUND_BACKWARD = ("on_before_backward", "on_after_backward")
_MOST_SETBACKS = 2


class TrainingRun(BatchRun):
    """Takes the place of Lightning's closure: the step, `zero_grad` and backward, in that order.

    `zero_grad` follows the first micro-batch's forward pass. The logs and the hooks around backward come with the last,
    whose loss is given the value of the whole batch's.

    When a backward pass runs out of memory, its forward pass stands, with all that it has logged and changed. Only the
    gradient is then computed again, in smaller micro-batches whose other effects are undone.
    """

    def __init__(self, loop: LoopState, parts: StepParts) -> None:
        super().__init__(loop, parts.batch)
        self._parts = parts
        self._filter: GradientFilter | None = None
        self._is_diverted = False
        self._losses: list[Tensor] = []
        """Weighted and detached, of the micro-batches so far."""
        self._freed_leaves: set[Tensor] | None = None
        """Set if the running micro-batch's graph had to go before its backward pass began."""
        self._backward_has_begun = self._has_recomputed = False
        self._setbacks = 0
        """How often memory has run out even with the graph gone."""
        plugin = loop.trainer.precision_plugin
        self._plugin, self._plugin_backward = plugin, plugin.backward

    @torch.enable_grad()
    def train(self) -> Any:
        """Return Lightning's result for the whole batch."""
        waiting = self.first_micro_batches()
        zero_grad, results = self._parts.zero_grad, {}
        while waiting:
            micro = waiting.popleft()
            is_last = not waiting
            with nullcontext() if is_last else self._without_reducing():
                if not self.forward(micro, self._parts.step):
                    waiting = self.after_failure(micro, waiting)
                    continue
                self._freed_leaves = None
                result = self._insist(micro, partial(self._parts.result_of, micro.output))
                if not micro.is_spare:
                    self.done.append(micro)
                    results[micro] = result
                if is_last:
                    self._log(micro)
                if zero_grad is not None:
                    self._insist(micro, zero_grad)
                    zero_grad = None
                    # New gradients would otherwise settle in the large blocks that the forward pass has freed.
                    self.empty_cache_if_needed()
                self._backward(micro, result.closure_loss, is_last=is_last)
            self.undo_if_spare(micro)
            if not is_last:
                self._end_micro_batch(micro, result)
            if waiting and self._has_recomputed:
                waiting = self._cut_the_rest(waiting)
        whole = self._whole_result([results[micro] for micro in self.in_order])
        ddp = self.loop.ranks.ddp
        if ddp is not None and ddp.require_backward_grad_sync:
            self.loop.ranks.end_reducing_batch()
        self.finish()
        return whole

    def _end_micro_batch(self, micro: MicroBatch, result: Any) -> None:
        """Drop the graph of one that has had no backward pass, and any part of it that has not been used."""
        micro.output = result.closure_loss = None
        result.extra = detached(result.extra)
        if self.loop.ranks.ddp or self.loop.ranks.is_sharded:
            # These strategies pass gradients between streams, which holds their memory until the device has caught up.
            # Moving a batch waits for that in an ordinary run, and without it they would pile up.
            gpu_room.wait_for(self.loop.device)

    def _cut_the_rest(self, waiting: deque[MicroBatch]) -> deque[MicroBatch]:
        """After a backward pass has failed, those that are as large would too."""
        self._has_recomputed = False
        runs: list[Span] = []
        for span in sorted(micro.span for micro in waiting):
            runs.append(Span(runs.pop().start, span.end) if runs and runs[-1].end == span.start else span)
        return deque(map(MicroBatch, self.ordered([span for run in runs for span in self.cut_again(run)])))

    def ordered(self, spans: list[Span]) -> list[Span]:
        """One with no tokens has no backward pass, and so must not be the last, in which ranks reduce."""
        if len(spans) == 1 or self.additivity.loss != "tokens":
            return spans
        empty = [span for span in spans if not self._weight(span)]
        # Ranks that keep step run backward in each, and so have a spare in place of each of these.
        return [*([] if self.loop.ranks.keep_step else empty), *(span for span in spans if span not in empty)]

    def _weight(self, span: Span) -> float:
        """Return a micro-batch's share of the loss."""
        if span == self.whole or self.additivity.loss == "sum":
            return 1.0
        if self.additivity.loss == "tokens" and (tokens := self.tokens_in(self.whole)):
            return (self.tokens_in(span) or 0) / tokens
        return span.size / self.whole.size

    @contextmanager
    def _without_reducing(self) -> Iterator[None]:
        ddp = self.loop.ranks.ddp
        # With a static graph, DDP fails if its first backward pass does not reduce.
        is_first = ddp is not None and ranks_live.is_timing_its_graph(ddp)
        with self._diverted() if is_first else self.loop.ranks.without_reducing():
            yield

    @contextmanager
    def _diverted(self) -> Iterator[None]:
        earlier, self._is_diverted = self._is_diverted, True
        try:
            with self.loop.ranks.bypassing_ddp(), self._gradients.diverted():
                yield
        finally:
            self._is_diverted = earlier

    @property
    def _gradients(self) -> GradientFilter:
        if self._filter is None:
            self._filter = GradientFilter(self.loop.weights)
        return self._filter

    def _insist(self, micro: MicroBatch, work: Callable[[], Any]) -> Any:
        """Do a little work between forward and backward, where memory is fullest. If need be, the graph makes room."""
        self._backward_has_begun = False
        while True:
            try:
                return work()
            except Exception as error:
                if self._backward_has_begun or not is_out_of_memory(error) or self._setbacks == _MOST_SETBACKS:
                    raise
                if self._freed_leaves is None:
                    self.raise_unless_repeatable(error, micro.span, in_backward=True)
                else:
                    self._setbacks += 1
            if self._freed_leaves is None:
                loss = micro.output.get("loss") if hasattr(micro.output, "get") else micro.output
                self._freed_leaves = set() if loss is None else release_graph(loss)
            self.free_memory()

    def _log(self, micro: MicroBatch) -> None:
        for entry in self._insist(micro, self.whole_logs):
            if self.communicates_in(entry):
                self.log(entry)
            else:
                self._insist(micro, partial(self.log, entry))

    def _backward(self, micro: MicroBatch, loss: Tensor | None, *, is_last: bool) -> None:
        weight = 0.0 if micro.is_spare else self._weight(micro.span)
        if loss is None or self._parts.backward is None or not (weight or micro.is_spare):
            if not micro.is_spare:
                self.passed(micro)
            return

        def run() -> None:
            weighted = loss if weight == 1 else loss * weight
            own = weighted.detach()
            if is_last and self._losses:
                weighted = weighted + sum(self._losses)
            if self.loop.loss_weight != 1:
                weighted = weighted * self.loop.loss_weight
            with self._guarded(micro), nullcontext() if is_last else self._quietly():
                self._call_backward(micro, weighted)
            if not micro.is_repeat:
                self._losses.append(own)

        self._insist(micro, run)

    def _call_backward(self, micro: MicroBatch, loss: Tensor) -> None:
        trainer = self.loop.trainer
        if micro.is_repeat:
            # This is inside Lightning's own call, which its profiler cannot time twice at once.
            trainer.strategy.backward(loss, trainer.optimizers[0])
        elif self._parts.backward is not None:
            self._parts.backward(loss)

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """Inside this, only the monitor hears of a backward pass."""
        self.loop.observer.before_backward()
        callers = hook_callers(package_of(self.loop.trainer))
        with patches(Effect.MUTED_HOOKS, dict.fromkeys(callers, _unless_around_backward)):
            yield
        self.loop.observer.between_micro_batches()

    def _guarded(self, micro: MicroBatch) -> AbstractContextManager[object]:
        return Patch(Effect.CUTTING, self._plugin, "backward", partial(self._backward_or_recompute, micro))

    def _backward_or_recompute(self, micro: MicroBatch, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Stands between the hooks around backward, so that each fires once whatever happens here."""
        self._backward_has_begun = True
        ddp = self.loop.ranks.ddp
        is_reducing = ddp is not None and ddp.require_backward_grad_sync and not self._is_diverted
        can_recompute = not (ddp is not None and is_reducing and ranks_live.is_timing_its_graph(ddp))
        marks = GradientMarks(() if self.loop.ranks.is_sharded else self.loop.weights)
        is_edited = has_been_edited(loss)
        leaves = self._freed_leaves
        if self._filter is not None:
            self._filter.start_backward()
        if leaves is None:
            try:
                self._plugin_backward(loss, *args, **kwargs)
            except Exception as error:
                obstacle = None if can_recompute else "DDP's static_graph cannot repeat its first backward pass"
                self.raise_unless_repeatable(error, micro.span, in_backward=True, obstacle=obstacle)
                leaves = set()
        if is_edited and (leaves is not None or micro.span != self.whole):
            self.caveats.append(Caveat("edited_loss"))
        if leaves is None:
            if not micro.is_spare:
                self.passed(micro)
            return
        leaves |= release_graph(loss)
        self._complete_gradient(micro, marks.reached(drops_new=not is_reducing), leaves, is_reducing=is_reducing)
        self._backward_has_begun = True

    def _complete_gradient(
        self, micro: MicroBatch, reached: set[Tensor], used: set[Tensor], *, is_reducing: bool
    ) -> None:
        """Give the micro-batch's gradient to the weights that its backward pass has not `reached`.

        If DDP has begun to reduce, the other ranks are waiting for the next of its buckets. It is kept from noticing
        the new backward passes, and is then told of the remaining weights, as if the first pass had only been slow.
        """
        ddp = self.loop.ranks.ddp
        missing: list[Tensor] = []
        if ddp is not None and is_reducing:
            if ddp.find_unused_parameters or ddp.static_graph:
                reached |= {weight for weight in ranks_live.reduced_weights(ddp) if weight not in used}
            missing = [weight for weight in ranks_live.reduced_weights(ddp) if weight not in reached]
        with ExitStack() as stack:
            if is_reducing:
                stack.enter_context(self._diverted())
            stack.enter_context(self._gradients.skipping(reached))
            self._recompute(micro)
        if self._gradients.has_lost_a_part:
            self.caveats.append(Caveat("shared_gradient"))
        if ddp is not None and is_reducing:
            announce(missing)
            ranks_live.check_reduced(ddp)

    def _recompute(self, micro: MicroBatch) -> None:
        assert micro.before is not None
        self.free_memory()
        after = self.surely(partial(self.snapshot, self.inputs_to_save(self.batch)))
        self.undo(micro.before, counters_matter=False)
        waiting = deque(MicroBatch(span, is_repeat=True) for span in self.smaller(micro.span, []))
        while waiting:
            part = waiting.popleft()
            if self.forward(part, self._parts.step):
                self._freed_leaves = None
                result = self._insist(part, partial(self._parts.result_of, part.output))
                self._backward(part, result.closure_loss, is_last=False)
                self._end_micro_batch(part, result)
            else:
                waiting = self.after_failure(part, waiting)
        self.surely(after.restore)
        self._has_recomputed = True
        micro.before = None

    def _whole_result(self, results: list[Any]) -> Any:
        last = results[-1]
        if len(results) == 1 and self.done[0].span == self.whole:
            return last
        has_loss = [result.loss is not None for result in results]
        if any(has_loss) and not all(has_loss):
            self.caveats.append(Caveat("skipped"))
        if any(map(has_gradient_hooks, self.loop.weights)) and not self.loop.ranks.is_sharded:
            self.caveats.append(Caveat("gradient_hooks"))
        last.extra = self.whole_output([result.extra for result in results])
        last.loss = self.surely(partial(sum, self._losses)) if self._losses else None
        return last


def _unless_around_backward(call: Callable[..., Any], trainer: Any, hook: str, *args: Any, **kwargs: Any) -> Any:
    return None if hook in _AROUND_BACKWARD else call(trainer, hook, *args, **kwargs)
