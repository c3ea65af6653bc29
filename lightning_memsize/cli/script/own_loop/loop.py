"""A script's own loop in a fork: it gets a few batches from each loader, and is ended once it would only repeat.

The docstring of this package draws how a fork gets here.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.imports import adapted
from lightning_memsize._compat.patching import patch
from lightning_memsize.cli.script.own_loop.cycles import UpdateCycles
from lightning_memsize.cli.script.own_loop.loaders import BATCHES_PER_EVALUATION, LoaderIterator, LoaderKey
from lightning_memsize.cli.script.own_loop.loop_end import at_end_of_loop
from lightning_memsize.cli.script.own_loop.messages import Findings, ForkRequest
from lightning_memsize.cli.script.own_loop.models import has_weights_on_the_gpu
from lightning_memsize.cli.script.own_loop.passes import LoaderPasses
from lightning_memsize.cli.script.own_loop.preparing import prepare
from lightning_memsize.cli.script.own_loop.sections import Sections
from lightning_memsize.cli.script.own_loop.start import LoopStart
from lightning_memsize.cli.script.own_loop.worst_batches import WorstBatches
from lightning_memsize.cli.script.ranks import ScriptRanks
from lightning_memsize.inputs.batches import batch_size_of
from lightning_memsize.isolation.channel import answer_and_exit
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.schedule import EpochProfile
from lightning_memsize.records.trace import SETUP, Section, Step, Trace
from lightning_memsize.rehearsal.attempt import attempt_result_of, tracing_installed
from lightning_memsize.rehearsal.compiling import fresh_compiler
from lightning_memsize.rehearsal.loops.epoch_planner import LBFGS
from lightning_memsize.rehearsal.loops.hooks import cause_of, needs_tracing
from lightning_memsize.rehearsal.loops.plots_and_profilers import no_plots_or_profilers
from lightning_memsize.rehearsal.loops.step_runner import hold_training_state
from lightning_memsize.rehearsal.options import AttemptResult
from lightning_memsize.rehearsal.tracing.context import LeavesTheDevice, TraceContext
from lightning_memsize.rehearsal.tracing.hollow import Ledger
from lightning_memsize.rehearsal.tracing.source_lines import failing_line

_MOST_BATCHES_PER_CYCLE = 1024
_MOST_CYCLES = 6
_ONLY_ONE_STEP = "The loop ends before its second optimizer step, which often needs more than the first."


class OwnLoopRehearsal:
    """One rehearsal of a script's own loop, in a fork that exits with the answer to its parent.

    The script is in control. This class is called when the script fetches a batch, runs backward or steps an
    optimizer, and has two means of steering it: it can tell the script that a loader has run out, and it can end the
    process. With those it shortens the run to the first update cycles, one validation, and one more cycle. The work is
    shared with `WorstBatches` (what a batch holds), `LoaderPasses` (whether it is for training), `UpdateCycles` (when
    training has become steady) and `Sections` (the marks in the trace).

    Take this script, paused at its first fetch:

        for epoch in range(10):
            for x in train_loader:              # 1,000 batches
                model(x).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                outputs = [model(x) for x in val_loader]    # 200 batches
        torch.save(model.state_dict(), "final.pt")

    1. The first batch makes the optimizer's state, and its step completes the first cycle.
    2. The second cycle leaves nothing behind, so it is the steady one. `at_end_of_loop` now watches `for epoch`.
    3. The third fetch from `train_loader` raises StopIteration, and the script goes on to validate.
    4. `val_loader` gives four batches, and then raises StopIteration too.
    5. The second epoch gets one batch, since it has to train on top of `outputs`. Its step ends the rehearsal.
    6. `Sections` marks the steps and the validation, and adds a block for the 196 outputs that were not computed.

    Without the validation, the rehearsal would end at the first fetch of the second epoch. With a single epoch it would
    end where the script leaves `for epoch`. `torch.save` is not reached in any of these cases.
    """

    def __init__(
        self,
        start: LoopStart,
        request: ForkRequest,
        ledger: Ledger,
        ranks: ScriptRanks,
        living_optimizers: Callable[[], list[Any]],
    ) -> None:
        """`ledger` is that of the script's set-up, and so holds what is on the GPU already."""
        self._start = start
        self._request = request
        self._ledger = ledger
        self._ranks = ranks
        self._living_optimizers = living_optimizers
        self._parallelism_at_pause = ranks.wrapper_parallelism
        self._optimizer_count_at_pause = len(living_optimizers())

        self._trace = Trace()
        self._findings = Findings()
        self._watchdog = Watchdog()
        target = request.job.target
        device = torch.device("cuda", 0) if target.gpu else torch.device("cpu")
        thresholds_pass = request.attempt_options.thresholds_pass
        self._context = TraceContext(target, device, self._trace.note, thresholds_pass=thresholds_pass, ledger=ledger)
        self._batches = WorstBatches(start, request, self._context, self._findings)
        self._passes = LoaderPasses(start, self._findings)
        self._cycles = UpdateCycles(start.root, ledger)
        self._stack = ExitStack()
        """The modes and hooks of the rehearsal. It is never closed, since they last as long as the process."""

        self._is_in_backward = False
        self._has_called_trainable_module = False
        """In the dry run, the script has called a module with trainable weights while gradients were on."""
        self._has_begun_later_pass = False
        """The script has begun a pass over some loader since training became steady."""
        self._is_trying_unreached_loader = False
        """The script has been given a batch of the request's `unreached_loader` in place of a training batch."""

    @property
    def is_scanning(self) -> bool:
        """Whether a loader is being scanned, and must yield its real batches meanwhile."""
        return self._batches.is_scanning

    # Before the script goes on.

    def begin(self) -> None:
        """Put on the modes and hooks, and apply the job. If only the static terms are wanted, answer and exit."""
        job = self._request.job
        attempt_options = self._request.attempt_options
        stack = self._stack
        optimizers = self._living_optimizers()
        if attempt_options.compiles:
            stack.enter_context(fresh_compiler())
        parts = stack.enter_context(
            tracing_installed(job, self._trace, self._context, self._watchdog, compiles=attempt_options.compiles)
        )
        self._labels = parts.labels
        self._labels.phase = SETUP
        if self._request.is_dry_run:
            stack.enter_context(register_module_forward_pre_hook(self._observe_module_call))
        else:
            inspector = self._request.attempt_options.inspector
            prepare(self._start, job, optimizers, self._trace, self._context, parts, inspector)
        self._labels.watch(self._start.root, self._trace.units or [])
        self._trace.frozen_at_first = frozenset(
            parameter.name for parameter in self._trace.parameters if not parameter.trainable
        )
        if attempt_options.is_static:
            self._answer_with_static_terms(optimizers)
        stack.enter_context(register_optimizer_step_pre_hook(self._before_optimizer_step))
        stack.enter_context(register_optimizer_step_post_hook(self._after_optimizer_step))
        stack.enter_context(adapted({"transformers.trainer_callback": [self._evaluating_early]}))
        self._cycles.begin()
        self._labels.start("forward")

    def _answer_with_static_terms(self, optimizers: list[Any]) -> NoReturn:
        """Answer with the weights, the gradients and the optimizers' state, without going on with the script."""
        with suppress(Exception):
            hold_training_state(self._labels, self._start.root, optimizers)
        self._trace.events = list(self._ledger.events)
        self._answer(attempt_result_of(self._trace, self._context))

    def _observe_module_call(self, module: torch.nn.Module, args: Any) -> None:
        """In the dry run, note the autocast and the batch size with which the first steps call their modules."""
        if self._cycles.is_steady or not torch.is_grad_enabled():
            return
        findings = self._findings
        if findings.autocast_dtype is None:
            findings.autocast_dtype = _active_autocast_dtype()
        if not findings.batch_size and any(weight.requires_grad for weight in module.parameters()):
            self._has_called_trainable_module = True
            findings.batch_size = batch_size_of(args)

    def _evaluating_early(self, callback_module: Any) -> AbstractContextManager[object]:
        """Have transformers' Trainer validate once, as soon as training is steady, and not only every so many steps."""

        def on_step_end(original: Callable[..., Any], callback: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
            control = original(callback, args, *rest, **kwargs)
            self._findings.framework = "transformers"
            is_due = self._cycles.is_steady and not self._passes.evaluations
            control.should_evaluate = args.eval_strategy != "no" and is_due
            return control

        return patch(Effect.SCRIPT_LOOP, callback_module.DefaultFlowCallback, "on_step_end", on_step_end)

    # The script's loaders.

    def fetch(self, iterator: LoaderIterator) -> Any:
        """Return the next batch of a pass, or raise StopIteration to cut the pass short, or end the rehearsal."""
        self._watchdog.restart()
        self._context.workspaces_of_step.clear()
        if not iterator.length:
            iterator.length = self._batches.epoch_of(iterator).batches
        flops = self._context.flops
        for_training = self._passes.is_for_training(iterator)
        if iterator.batch_count == 0:
            iterator.work_at_start = flops
            self._begin_pass(for_training)

        if self._has_trained_enough(iterator):
            if self._request.unreached_loader is not None:
                return self._batch_of_unreached_loader(self._request.unreached_loader)
            raise StopIteration
        has_run_the_model = flops > iterator.work_at_start
        if iterator.batch_count >= _batch_limit(iterator, is_evaluation=has_run_the_model and not for_training):
            self._end_pass(iterator, has_run_the_model)
            raise StopIteration

        self._passes.note_fetch(iterator, flops)
        if for_training:
            training_loaders = self._findings.training_loaders
            if not training_loaders or iterator.key == training_loaders[0]:
                self._cycles.current.batch_count += 1
            self._labels.start("forward")
        else:
            self._passes.note_evaluation_batch(iterator, self._ledger.position())
            self._labels.start("validation")
        return self._batches.next_batch(iterator, for_training=for_training)

    def _begin_pass(self, for_training: bool) -> None:
        if not self._cycles.is_steady:
            return
        self._has_begun_later_pass = True
        # The next epoch is like the first, unless validation has left something for it.
        if for_training and not self._passes.evaluations:
            self._finish()

    def _has_trained_enough(self, iterator: LoaderIterator) -> bool:
        """Return whether training has become steady in this very pass, so that the rest of the epoch can be skipped."""
        return self._cycles.is_steady and not self._has_begun_later_pass and iterator in self._passes.training

    def _end_pass(self, iterator: LoaderIterator, has_run_the_model: bool) -> None:
        # A pass that has not run the model may have been read ahead, for steps that are still to come.
        if has_run_the_model:
            self._passes.forget_fetches(iterator)
        evaluation = self._passes.evaluations.get(iterator)
        if evaluation is None:
            return
        evaluation.end = self._ledger.position()
        if not self._passes.training:
            # This evaluation came before training, whose first step follows.
            self._labels.start("forward")

    def _batch_of_unreached_loader(self, key: LoaderKey) -> Any:
        """Turn the script's next training step into a validation step, and return a batch of this loader for it.

        The rehearsal ends when that step comes to its backward.
        """
        self._is_trying_unreached_loader = True
        self._start.root.eval()
        torch.set_grad_enabled(False)
        self._labels.emit(Section("inference"))
        self._labels.emit(Step(steady=True))
        self._labels.start("validation")
        return self._batches.build(key, for_training=False)

    # The script's backward and optimizer steps.

    def backward(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run autograd's `engine` for a call of `backward()` or `autograd.grad()`, and count the call."""
        if self._is_trying_unreached_loader:
            self._finish()
        # A backward of the compiler's, or one inside another as in reentrant checkpointing, is not the loop's.
        if self._context.compiling or self._is_in_backward:
            return engine(*args, **kwargs)
        self._note_training()
        self._is_in_backward = True
        try:
            result = engine(*args, **kwargs)
        finally:
            self._is_in_backward = False
        # `autograd.grad()` returns its gradients, and leaves those of the weights alone.
        if kwargs.get("accumulate_grad"):
            self._after_backward()
        return result

    def _after_backward(self) -> None:
        self._watchdog.restart()
        backward_ends = self._cycles.current.backward_ends
        backward_ends.append(self._ledger.position())
        if len(backward_ends) > _MOST_BATCHES_PER_CYCLE:
            self.end(Untraceable(f"no optimizer steps within {_MOST_BATCHES_PER_CYCLE:,} batches"))
        # A backward can complete a cycle if optimizers step in its hooks, or if the script updates weights by hand.
        if self._cycles.has_stepped or not self._living_optimizers():
            self._complete_cycle_if_due()

    def _before_optimizer_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            self._findings.outcome = "trains"
            self.end(Untraceable(LBFGS.format("")))
        self._cycles.enter_step(optimizer)

    def _after_optimizer_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._cycles.exit_step()
        if self._cycles.is_in_a_step or self._is_in_backward:
            return
        self._cycles.current.step_count += 1
        self._note_training()
        self._complete_cycle_if_due()
        self._labels.start("forward")

    def _note_training(self) -> None:
        """Note that the script is training on the batches that it has last fetched.

        The first time, a dry run answers "not yet" and exits if the script was still setting itself up at the pause.
        """
        findings = self._findings
        if self._passes.unsettled:
            self._passes.settle_as_training()
            if not self._cycles.is_steady:
                findings.training_loaders = list(dict.fromkeys(iterator.key for iterator in self._passes.training))
        if self._request.is_dry_run and findings.outcome != "trains" and self._was_paused_too_early():
            self._answer(AttemptResult(self._trace))
        findings.outcome = "trains"

    def _was_paused_too_early(self) -> bool:
        """Return whether the set-up has gone on since the pause, or the pause was at a loader that trains nothing."""
        start = self._start
        has_moved_the_model = has_weights_on_the_gpu(start.root) != start.is_on_the_gpu
        has_wrapped_the_model = self._ranks.wrapper_parallelism != self._parallelism_at_pause
        has_other_optimizers = len(self._living_optimizers()) != self._optimizer_count_at_pause
        if has_moved_the_model or has_wrapped_the_model or has_other_optimizers:
            return True
        return start.fetched_loader is not None and start.fetched_loader not in self._findings.training_loaders

    def _complete_cycle_if_due(self) -> None:
        """Complete the current cycle if no optimizer is still to step, and end the rehearsal if that was the last."""
        cycles = self._cycles
        idle_optimizers = cycles.idle_among(self._living_optimizers())
        if idle_optimizers and not cycles.has_waited_long_enough():
            return
        for optimizer in idle_optimizers:
            self._trace.note(Omission("optimizer_idle", type(optimizer).__name__))
        self._watchdog.restart()
        cycles.complete_current()
        if self._request.job.clear_gradients_first:
            self._start.root.zero_grad()

        if not cycles.is_steady and cycles.latest_can_be_steady():
            self._become_steady()
        elif self._has_begun_later_pass or len(cycles.completed) >= _MOST_CYCLES:
            self._finish()

    def _become_steady(self) -> None:
        """Take the latest cycle for the one that a long run repeats, and prepare for what follows the first steps."""
        self._cycles.steady_index = len(self._cycles.completed) - 1
        self._findings.prefetches = self._cycles.has_prefetched()
        self._stack.enter_context(no_plots_or_profilers())
        at_end_of_loop(self._end_at_loop_exit)
        if not self._passes.training:
            # Without a loader that can run out, there is no way to bring the script to its validation.
            self._finish()

    # The ways in which a rehearsal ends. Each of them answers the parent and exits.

    def end_at_trainer(self) -> NoReturn:
        """End where the script builds or calls a Trainer. If its loop was not steady yet, the Trainer is planned."""
        if self._cycles.is_steady:
            self._finish(loop_is_over=True)
        self._findings.outcome = "trainer"
        self._answer(AttemptResult(self._trace))

    def _end_at_loop_exit(self, error: BaseException | None) -> NoReturn:
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        self.end(None if is_clean_exit else error)

    def end(self, error: BaseException | None) -> NoReturn:
        """End because the script or its loop is over, with this error or with none.

        An error in the first two cycles, or on the batch of an unreached loader, is a failure of the step. A later one
        at most adds a note.
        """
        if error is None:
            if self._findings.outcome != "trains" or self._is_trying_unreached_loader:
                self._answer(attempt_result_of(self._trace, self._context, Untraceable("it never ran backward")))
        elif len(self._cycles.completed) < 2 or self._is_trying_unreached_loader:
            self._fail(error)
        elif not isinstance(error, LeavesTheDevice):
            self._note_later_error(error)
        self._finish(loop_is_over=True)

    def _fail(self, error: BaseException) -> NoReturn:
        findings = self._findings
        if self._has_called_trainable_module:
            # The dry run has failed in what looks like the first step, so this is the loop to plan and to report on.
            findings.outcome = "trains"
            if not findings.training_loaders and self._passes.unsettled:
                findings.training_loaders = [self._passes.unsettled[0].key]
        self._answer(attempt_result_of(self._trace, self._context, error))

    def _note_later_error(self, error: BaseException) -> None:
        may_hide_memory = self._passes.has_barely_begun_an_evaluation() or needs_tracing(error, self._context)
        kind: Any = "later_untraced" if may_hide_memory else "later_stopped"
        self._trace.note(Omission(kind, f"What follows the first steps ({failing_line(error)})", cause_of(error)))

    def _finish(self, *, loop_is_over: bool = False) -> NoReturn:
        """Answer with the trace of all that has run. `loop_is_over` means that the script has left its loop."""
        try:
            self._complete_trace(loop_is_over)
        except Exception as error:
            # The script must not get to catch an error of ours.
            self._answer(attempt_result_of(self._trace, self._context, error))
        self._answer(attempt_result_of(self._trace, self._context))

    def _complete_trace(self, loop_is_over: bool) -> None:
        """Write the marked events and what the loop has shown into the trace and the findings."""
        trace = self._trace
        end = self._ledger.position()
        cycles = self._cycles.completed
        if not cycles:
            self._cycles.current.end = end
            cycles = [self._cycles.current]
        if len(cycles) < 2 and cycles[0].step_count < 2:
            trace.note(_ONLY_ONE_STEP)
        steady_index = self._cycles.steady_index
        if steady_index is None:
            steady_index = len(cycles) - 1
        steady_cycle = cycles[steady_index]

        sections = Sections(self._ledger.events[:end])
        epoch = EpochProfile()
        if self._passes.training:
            epoch = self._batches.epoch_of(self._passes.training[0])
        evaluations = list(self._passes.evaluations.values())
        sections.mark_training(cycles, steady_index, epoch, loop_is_over=loop_is_over)
        # The batch of an unreached loader has got its marks already.
        if not self._is_trying_unreached_loader:
            sections.mark_evaluations(evaluations, steady_cycle.end)

        trace.events = sections.marked_events()
        trace.accumulation = steady_cycle.accumulation
        trace.notes[:0] = sections.growths
        # Without `no_sync`, every backward reduces its gradients, as under Lightning's manual optimization.
        trace.manual_optimization = not self._ranks.uses_no_sync
        trace.notes += self._ranks.notes
        self._findings.accumulation = steady_cycle.accumulation
        self._findings.evaluated_loaders = [evaluation.key for evaluation in evaluations]

    def _answer(self, result: AttemptResult) -> NoReturn:
        """Send the result and the findings to `LoopStart._run_in_fork` in the parent, and exit."""
        inspector = self._request.attempt_options.inspector
        if inspector is not None:
            result = result._replace(inspected=inspector.result())
        answer_and_exit(lambda: (result, self._findings))


def _batch_limit(iterator: LoaderIterator, *, is_evaluation: bool) -> int:
    """Return how many batches a pass may have. One that only reads data is not cut short like an evaluation."""
    if is_evaluation:
        limit = BATCHES_PER_EVALUATION
    else:
        limit = _MOST_BATCHES_PER_CYCLE * _MOST_CYCLES
    return min(iterator.length or limit, limit)


def _active_autocast_dtype() -> torch.dtype | None:
    for device_type in ("cuda", "cpu"):
        if torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
    return None
