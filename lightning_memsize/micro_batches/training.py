"""Running one training batch in micro-batches, each with its own backward pass."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_memsize._compat import ranks_live
from lightning_memsize._compat.autograd_graph import has_been_edited, has_gradient_hooks, release_graph
from lightning_memsize._compat.classes import package_of
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_steps import StepParts, hook_callers
from lightning_memsize._compat.out_of_memory import is_out_of_memory
from lightning_memsize._compat.patching import Patch, patches
from lightning_memsize.inputs.batches import detached
from lightning_memsize.micro_batches import gpu_memory
from lightning_memsize.micro_batches.batch_run import BatchRun, MicroBatch
from lightning_memsize.micro_batches.gradients import GradientFilter, GradientMarks, announce_to_ddp
from lightning_memsize.micro_batches.loop import LoopState
from lightning_memsize.micro_batches.sample_range import SampleRange, merge_adjacent
from lightning_memsize.records.additivity import Caveat

T = TypeVar("T")

_HOOKS_AROUND_BACKWARD = ("on_before_backward", "on_after_backward")
# How often in one batch the work between forward and backward is tried again after failing even with the graph gone.
_MOST_FAILURES_WITHOUT_GRAPH = 2


class TrainingRun(BatchRun):
    """Takes the place of Lightning's closure: the step, `zero_grad` and backward, in that order.

    Each micro-batch's loss is weighted by its share of the batch, and the gradients accumulate. `zero_grad` follows the
    first micro-batch's forward pass. The logs, the hooks around backward and DDP's reduction come with the last, whose
    loss is given the value of the whole batch's.

    When a backward pass runs out of memory, its forward pass stands, with all that it has logged and changed. Only the
    gradient is then computed again, in smaller micro-batches whose other effects are undone. That happens inside
    Lightning's call of backward, so the hooks around it do not notice.

    For example, a batch of 32 samples with a mean loss is cut into A = 0..16 and B = 16..32:

    1. A runs forward, and `zero_grad` follows. Half of A's loss runs backward, with the hooks muted and no reduction.
    2. B runs forward, and the logs of A and B are joined and logged. `on_before_backward` sees the whole batch's loss.
    3. B's backward pass runs out of memory halfway. The last layers now have B's gradient, and the first do not.
    4. B's graph is freed. The module's state is saved, and then set back to what it was before B.
    5. The recomputations 16..24 and 24..32 run forward and backward, each with a quarter of its loss. Their logs and
       outputs are dropped, and a `GradientFilter` keeps their gradients from the last layers.
    6. The state from step 4 is restored, and `on_after_backward` sees the whole gradient.
    7. Lightning gets the loss of the whole batch, with the joined outputs of A and B.

    A recomputation may fail in turn, and is then treated in the same way.
    """

    def __init__(self, loop: LoopState, parts: StepParts) -> None:
        super().__init__(loop, parts.batch)
        self._parts = parts
        self._precision_plugin = loop.trainer.precision_plugin
        self._unpatched_backward = self._precision_plugin.backward
        self._weighted_losses: list[Tensor] = []
        """The detached share of the batch's loss from each micro-batch that has had its backward pass."""
        self._filter: GradientFilter | None = None
        """The gradient filter, once one has been needed."""
        self._is_hidden_from_ddp = False
        self._leaves_of_released_graph: set[Tensor] | None = None
        """The leaves of the running micro-batch's graph, if that had to be freed before its backward pass began."""
        self._backward_has_begun = False
        """Whether an error now comes from within the backward pass, which handles its own failures."""
        self._has_recomputed = False
        """Whether a gradient has been recomputed since the queue was last cut."""
        self._failures_without_graph = 0

    @torch.enable_grad()
    def train(self) -> Any:
        """Run the batch, and return Lightning's result for the whole of it."""
        if not self.loop.chooser.fits_whole(self.loads):
            self.loop.defragment_if_worthwhile()
        queue = self.first_queue()
        pending_zero_grad = self._parts.zero_grad
        if pending_zero_grad is not None and self.loop.savings.current.clears_gradients:
            pending_zero_grad()
            pending_zero_grad = None
        results: dict[MicroBatch, Any] = {}
        while queue:
            micro_batch = queue.popleft()
            is_last = not queue
            with nullcontext() if is_last else self._without_reducing():
                if not self.forward(micro_batch, self._parts.step):
                    queue = self.queue_after_failure(micro_batch, queue)
                    continue
                result = self._result_of(micro_batch)
                if not micro_batch.is_spare:
                    self.done.append(micro_batch)
                    results[micro_batch] = result
                if is_last:
                    self._log_whole_batch(micro_batch)
                if pending_zero_grad is not None:
                    self._between_passes(micro_batch, pending_zero_grad)
                    pending_zero_grad = None
                    # New gradients would otherwise be allocated in the large blocks that the forward pass has freed.
                    self.empty_cache_if_needed()
                self._backward(micro_batch, result.closure_loss, is_last=is_last)

            if micro_batch.is_spare:
                self.undo_spare(micro_batch)
            if not is_last:
                self._release(micro_batch, result)
                if self._has_recomputed:
                    queue = self._cut_queue_again(queue)

        whole_result = self._joined_result([results[micro_batch] for micro_batch in self.done_in_order])
        ddp = self.loop.ranks.ddp
        if ddp is not None and ddp.require_backward_grad_sync:
            self.loop.ranks.end_reducing_batch()
        self.finish()
        return whole_result

    # The queue.

    def in_running_order(self, ranges: list[SampleRange]) -> list[SampleRange]:
        """Return the micro-batches with those that have no tokens first.

        Such a micro-batch has no backward pass, and so must not be the last, in which the ranks reduce.
        """
        if len(ranges) == 1 or self.additivity.loss != "tokens":
            return ranges
        without_tokens = []
        with_tokens = []
        for samples in ranges:
            if self._loss_share(samples) == 0:
                without_tokens.append(samples)
            else:
                with_tokens.append(samples)
        if self.loop.ranks.in_lockstep:
            # These ranks must run backward in every micro-batch, so a spare takes the place of each one with no tokens.
            if without_tokens:
                self.caveats.append(Caveat("no_tokens"))
            return with_tokens
        return [*without_tokens, *with_tokens]

    def _cut_queue_again(self, queue: deque[MicroBatch]) -> deque[MicroBatch]:
        """Return smaller micro-batches for the waiting samples, which would fail in backward as one has just done."""
        self._has_recomputed = False
        ranges = []
        for samples in merge_adjacent(micro_batch.samples for micro_batch in queue):
            ranges += self.cut_again(samples)
        return deque(map(MicroBatch, self.in_running_order(ranges)))

    def _loss_share(self, samples: SampleRange) -> float:
        """Return the factor with which the loss of these samples enters that of the whole batch."""
        if samples == self.whole or self.additivity.loss == "sum":
            return 1.0
        if self.additivity.loss == "tokens":
            all_tokens = self.tokens_in(self.whole)
            if all_tokens > 0:
                return self.tokens_in(samples) / all_tokens
        return samples.size / self.whole.size

    # Between the forward and the backward pass.

    def _result_of(self, micro_batch: MicroBatch) -> Any:
        """Return Lightning's result, with `closure_loss`, `loss` and `extra`, for a forward pass that has just run."""
        self._leaves_of_released_graph = None
        return self._between_passes(micro_batch, partial(self._parts.result_of, micro_batch.output))

    def _log_whole_batch(self, last: MicroBatch) -> None:
        for call in self._between_passes(last, self.joined_log_calls):
            if self.reaches_other_ranks(call):
                self.log(call)
            else:
                self._between_passes(last, partial(self.log, call))

    def _between_passes(self, micro_batch: MicroBatch, work: Callable[[], T]) -> T:
        """Do a little work between a micro-batch's forward and backward passes, where memory is fullest.

        If the work runs out of memory, the micro-batch's graph is freed and the work is done again. That counts as a
        failure of the backward pass, and `_backward_or_recompute` later finds that it must recompute the gradient.
        """
        self._backward_has_begun = False
        while True:
            try:
                return work()
            except Exception as error:
                if self._backward_has_begun or not is_out_of_memory(error):
                    raise
                if self._failures_without_graph == _MOST_FAILURES_WITHOUT_GRAPH:
                    raise
                if self._leaves_of_released_graph is None:
                    self.raise_unless_recoverable(error, micro_batch.samples, in_backward=True)
                else:
                    self._failures_without_graph += 1
            # Only here, after the handler, has the traceback let go of its tensors.
            if self._leaves_of_released_graph is None:
                self._leaves_of_released_graph = _release_graph_of(micro_batch.output)
            self.free_memory()

    # The backward pass.

    def _backward(self, micro_batch: MicroBatch, loss: Tensor | None, *, is_last: bool) -> None:
        """Add a micro-batch's share to the gradients, if it has one."""
        if micro_batch.is_spare:
            # A spare adds nothing, but its backward pass has the collectives that the other ranks wait in.
            if loss is not None and self._parts.backward is not None:
                self._between_passes(micro_batch, partial(self._weighted_backward, micro_batch, loss, 0.0, is_last))
            return
        share = self._loss_share(micro_batch.samples)
        if loss is None or self._parts.backward is None or share == 0:
            self.mark_completed(micro_batch)
        else:
            self._between_passes(micro_batch, partial(self._weighted_backward, micro_batch, loss, share, is_last))

    def _weighted_backward(self, micro_batch: MicroBatch, loss: Tensor, share: float, is_last: bool) -> None:
        """Call Lightning's backward on this share of the loss. The hooks around it fire only for the last one."""
        weighted_loss = loss if share == 1 else loss * share
        contribution = weighted_loss.detach()
        if is_last and self._weighted_losses:
            # The earlier losses are detached, so they change the value that the hooks see, and not the gradient.
            weighted_loss = weighted_loss + sum(self._weighted_losses)
        if self.loop.loss_weight != 1:
            weighted_loss = weighted_loss * self.loop.loss_weight

        with self._recovering_in_backward(micro_batch), nullcontext() if is_last else self._with_hooks_muted():
            self._call_lightnings_backward(micro_batch, weighted_loss)
        if not micro_batch.is_recomputation:
            self._weighted_losses.append(contribution)

    def _call_lightnings_backward(self, micro_batch: MicroBatch, loss: Tensor) -> None:
        if micro_batch.is_recomputation:
            # This is inside Lightning's own call, which its profiler cannot time twice at once.
            trainer = self.loop.trainer
            trainer.strategy.backward(loss, trainer.optimizers[0])
        elif self._parts.backward is not None:
            self._parts.backward(loss)

    @contextmanager
    def _with_hooks_muted(self) -> Iterator[None]:
        """Keep the hooks around backward from firing inside the block. Only the monitor is told of the pass."""
        self.loop.observer.before_backward()
        callers = hook_callers(package_of(self.loop.trainer))
        with patches(Effect.MUTED_HOOKS, dict.fromkeys(callers, _call_unless_around_backward)):
            yield
        self.loop.observer.between_micro_batches()

    def _recovering_in_backward(self, micro_batch: MicroBatch) -> AbstractContextManager[object]:
        """Put `_backward_or_recompute` in place of the precision plugin's backward, until the returned context ends."""
        replacement = partial(self._backward_or_recompute, micro_batch)
        return Patch(Effect.CUTTING, self._precision_plugin, "backward", replacement)

    def _backward_or_recompute(self, micro_batch: MicroBatch, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the real backward pass, and if that runs out of memory, complete the gradient by recomputing.

        Lightning calls this between the hooks around backward, so each of them fires once whatever happens here.
        """
        self._backward_has_begun = True
        ranks = self.loop.ranks
        reducing_ddp = None
        obstacle = None
        if ranks.ddp is not None and ranks.ddp.require_backward_grad_sync and not self._is_hidden_from_ddp:
            reducing_ddp = ranks.ddp
            if ranks_live.is_first_static_graph_step(reducing_ddp):
                obstacle = "DDP's static_graph cannot repeat its first backward pass"
        marks = GradientMarks(() if ranks.is_sharded else self.loop.weights)
        is_loss_edited = has_been_edited(loss)
        if self._filter is not None:
            self._filter.start_backward()

        released_leaves = self._leaves_of_released_graph
        must_recompute = released_leaves is not None
        if not must_recompute:
            try:
                self._unpatched_backward(loss, *args, **kwargs)
            except Exception as error:
                self.raise_unless_recoverable(error, micro_batch.samples, in_backward=True, obstacle=obstacle)
                must_recompute = True

        # A hook's change to the loss reaches neither the other micro-batches nor a recomputation.
        if is_loss_edited and (must_recompute or micro_batch.samples != self.whole):
            self.caveats.append(Caveat("edited_loss"))
        if not must_recompute:
            if not micro_batch.is_spare:
                self.mark_completed(micro_batch)
            return

        # Only here, after the handler, has the traceback let go of its tensors.
        used_weights = release_graph(loss)
        if released_leaves is not None:
            used_weights |= released_leaves
        if micro_batch.is_spare:
            # Its gradient is zero, and a rank that may go on after this failure is not waited for in a collective.
            self.free_memory()
        elif reducing_ddp is None:
            self._complete_gradient(micro_batch, marks.reached_weights(drops_new=True))
        else:
            reached = marks.reached_weights(drops_new=False)  # DDP may already have sent the new gradients.
            self._complete_gradient_while_reducing(micro_batch, reducing_ddp, reached, used_weights)
        self._backward_has_begun = True  # The recomputations have cleared it.

    def _release(self, micro_batch: MicroBatch, result: Any) -> None:
        """Let go of a micro-batch's graph before the next one runs.

        A graph is still there if it has had no backward pass, and so is any part of it that the loss has not used.
        """
        micro_batch.output = None
        result.closure_loss = None
        result.extra = detached(result.extra)
        if self.loop.ranks.ddp is not None or self.loop.ranks.is_sharded:
            # These strategies pass gradients between streams, which holds their memory until the device has caught up.
            # Moving a batch waits for that in an ordinary run, and without a wait they would add up.
            gpu_memory.wait_for_current_stream(self.loop.device)

    # Recomputing the gradient of a backward pass that has failed.

    def _complete_gradient(self, failed: MicroBatch, reached: set[Tensor]) -> None:
        """Give a micro-batch's gradient to the weights that its failed backward pass has not `reached`."""
        with self._gradient_filter.skipping(reached):
            self._recompute(failed)
        if self._gradient_filter.may_have_lost_a_part:
            self.caveats.append(Caveat("shared_gradient"))

    def _complete_gradient_while_reducing(
        self, failed: MicroBatch, ddp: DistributedDataParallel, reached: set[Tensor], used_weights: set[Tensor]
    ) -> None:
        """Complete the gradient after DDP has begun to reduce, with the other ranks waiting for its next bucket.

        DDP is kept from noticing the new backward passes, and is then told of the remaining weights, as if the first
        pass had only been slow. `used_weights` are the leaves of the failed pass's graph.
        """
        ddp_weights = ranks_live.reduced_weights(ddp)
        if ddp.find_unused_parameters or ddp.static_graph:
            # In these modes DDP does not wait for a weight that the graph has not used.
            reached |= {weight for weight in ddp_weights if weight not in used_weights}
        awaited = [weight for weight in ddp_weights if weight not in reached]
        with self._hidden_from_ddp():
            self._complete_gradient(failed, reached)
        announce_to_ddp(awaited)
        ranks_live.check_reduced(ddp)

    def _recompute(self, failed: MicroBatch) -> None:
        """Run a micro-batch's samples again in smaller ones, from the state that it found, and keep only gradients."""
        assert failed.snapshot is not None
        self.free_memory()
        after_forward = self.with_retries(partial(self.take_snapshot, self.batch))
        self.undo(failed.snapshot, reports_numbers=False)

        ranges = self.cut_after_failure(failed.samples, waiting=[])
        queue = deque(MicroBatch(samples, is_recomputation=True) for samples in ranges)
        while queue:
            micro_batch = queue.popleft()
            if self.forward(micro_batch, self._parts.step):
                result = self._result_of(micro_batch)
                self._backward(micro_batch, result.closure_loss, is_last=False)
                self._release(micro_batch, result)
            else:
                queue = self.queue_after_failure(micro_batch, queue)

        self.with_retries(after_forward.restore)
        self._has_recomputed = True
        failed.snapshot = None

    @property
    def _gradient_filter(self) -> GradientFilter:
        if self._filter is None:
            self._filter = GradientFilter(self.loop.weights)
        return self._filter

    # Holding back the reduction.

    @contextmanager
    def _without_reducing(self) -> Iterator[None]:
        """Hold back the ranks' reduction of gradients inside the block, for a micro-batch that is not the last."""
        ddp = self.loop.ranks.ddp
        context: AbstractContextManager[object]
        if ddp is not None and ranks_live.is_first_static_graph_step(ddp):
            # With a static graph, DDP fails if the first backward pass that it notices does not reduce.
            context = self._hidden_from_ddp()
        else:
            context = self.loop.ranks.without_reducing()
        with context:
            yield

    @contextmanager
    def _hidden_from_ddp(self) -> Iterator[None]:
        """Keep DDP from noticing any forward or backward pass inside the block."""
        was_hidden = self._is_hidden_from_ddp
        self._is_hidden_from_ddp = True
        try:
            with self.loop.ranks.bypassing_ddp(), self._gradient_filter.hidden_from_ddp():
                yield
        finally:
            self._is_hidden_from_ddp = was_hidden

    # The result.

    def _joined_result(self, results: list[Any]) -> Any:
        """Return Lightning's result for the whole batch, made from the last of its micro-batches' results."""
        whole_result = results[-1]
        if len(results) == 1 and self.done[0].samples == self.whole:
            return whole_result
        has_loss = [result.loss is not None for result in results]
        if any(has_loss) and not all(has_loss):
            self.caveats.append(Caveat("skipped"))
        if any(map(has_gradient_hooks, self.loop.weights)) and not self.loop.ranks.is_sharded:
            self.caveats.append(Caveat("gradient_hooks"))
        whole_result.extra = self.joined_output([result.extra for result in results])
        if self._weighted_losses:
            whole_result.loss = self.with_retries(partial(sum, self._weighted_losses))
        else:
            whole_result.loss = None
        return whole_result


def _release_graph_of(output: Any) -> set[Tensor]:
    """Free the graph of a training step's output, which is a loss, a mapping with one, or None. Return its leaves."""
    loss = output.get("loss") if hasattr(output, "get") else output
    return set() if loss is None else release_graph(loss)


def _call_unless_around_backward(
    call_hook: Callable[..., Any], trainer: Any, hook_name: str, *args: Any, **kwargs: Any
) -> Any:
    if hook_name in _HOOKS_AROUND_BACKWARD:
        return None
    return call_hook(trainer, hook_name, *args, **kwargs)
