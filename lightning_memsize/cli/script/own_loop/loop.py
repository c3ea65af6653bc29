"""A script's own loop in a fork: it gets a few batches from each loader, and is ended once it has shown its course."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.imports import adapted
from lightning_memsize._compat.patching import patch
from lightning_memsize.cli.script.own_loop.batches import PASS_BATCHES, LoaderIterator, LoaderKey
from lightning_memsize.cli.script.own_loop.feeding import Feeder
from lightning_memsize.cli.script.own_loop.loop_end import at_end_of_loop
from lightning_memsize.cli.script.own_loop.preparing import prepare
from lightning_memsize.cli.script.own_loop.sections import EvaluationPass, Sections, UpdateCycle, bytes_left
from lightning_memsize.cli.script.own_loop.start import Findings, LoopStart, has_weights_on_the_gpu
from lightning_memsize.cli.script.ranks import ScriptRanks
from lightning_memsize.inputs.batches import batch_size_of
from lightning_memsize.isolation.channel import answer_and_exit
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.isolation.watchdog import Watchdog
from lightning_memsize.records.notes import Omission
from lightning_memsize.records.schedule import EpochProfile
from lightning_memsize.records.trace import SETUP, Section, Step, Trace
from lightning_memsize.rehearsal.attempt import concluded, machinery
from lightning_memsize.rehearsal.compiling import fresh_compiler
from lightning_memsize.rehearsal.loops.epoch_planner import LBFGS
from lightning_memsize.rehearsal.loops.hooks import cause_of, needs_tracing
from lightning_memsize.rehearsal.loops.plots_and_profilers import no_instruments
from lightning_memsize.rehearsal.loops.step_runner import hold_training_state
from lightning_memsize.rehearsal.options import AttemptResult
from lightning_memsize.rehearsal.tracing.context import LeavesTheDevice, TraceContext
from lightning_memsize.rehearsal.tracing.hollow import Ledger
from lightning_memsize.rehearsal.tracing.source_lines import failing_line

# How many steps one optimizer may take while another has yet to, as with a GAN's critic ratio.
_MOST_WAITED = 12
# Without an optimizer step.
_MOST_BATCHES = 1024
_MOST_ROUNDS = 6


class OwnLoopRehearsal:
    def __init__(
        self, stop: LoopStart, ledger: Ledger, ranks: ScriptRanks, optimizers: Callable[[], list[Any]]
    ) -> None:
        assert stop.request is not None
        self._stop, self._optimizers = stop, optimizers
        self._job, self._attempt_options, self._trial, self._is_probe = stop.request
        self._trace, self._found, self._watchdog = Trace(), Findings(), Watchdog()
        device = torch.device("cuda", 0) if self._job.target.gpu else torch.device("cpu")
        self._context = TraceContext(
            self._job.target,
            device,
            self._trace.note,
            thresholds_pass=self._attempt_options.thresholds_pass,
            ledger=ledger,
        )
        self._feeder = Feeder(stop, self._job, self._context, self._found, places=not self._is_probe)
        self._stack = ExitStack()
        self._rounds: list[UpdateCycle] = []
        self._steady: int | None = None
        """The index of the round that a long run repeats."""
        self._steps: Counter[int] = Counter()
        """Of each optimizer, in this round."""
        self._stepping: list[Any] = []
        self._stepped: set[int] = set()
        self._recent: list[LoaderIterator] = []
        """The passes that the work in hand has its batches from."""
        self._training: list[LoaderIterator] = []
        self._evaluations: dict[LoaderIterator, EvaluationPass] = {}
        self._work_at_fetch = self._fetched = 0
        self._has_called = self._is_in_backward = self._is_in_trial = False
        self._has_gone_on = False
        """Since training became steady, it has started another pass."""
        self._ranks, self._set_up = ranks, (ranks.parallelism, len(optimizers()))

    @property
    def is_scanning(self) -> bool:
        return self._feeder.is_scanning

    def start(self) -> None:
        """Put the machinery on, for as long as this process lives."""
        job, stack, optimizers = self._job, self._stack, self._optimizers()
        if self._attempt_options.compiles:
            stack.enter_context(fresh_compiler())
        parts = stack.enter_context(
            machinery(job, self._trace, self._context, self._watchdog, compiles=self._attempt_options.compiles)
        )
        self._labels = labels = parts.labels
        labels.phase = SETUP
        if self._is_probe:
            stack.enter_context(register_module_forward_pre_hook(self._see_call))
        else:
            prepare(self._stop, job, optimizers, self._trace, self._context, parts)
        labels.watch(self._stop.root, self._trace.units or [])
        self._trace.optimizers = [type(each).__name__ for each in optimizers]
        self._trace.frozen_at_first = frozenset(each.name for each in self._trace.parameters if not each.trainable)
        if self._attempt_options.is_static:
            with suppress(Exception):
                hold_training_state(labels, self._stop.root, optimizers)
            self._trace.events = self._context.ledger.events[:]
            self._reply(concluded(self._trace, self._context))
        stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
        stack.enter_context(register_optimizer_step_post_hook(self._after_update))
        stack.enter_context(adapted({"transformers.trainer_callback": [self._evaluating_early]}))
        self._rounds.append(UpdateCycle(self._context.ledger.position()))
        labels.start("forward")

    def _see_call(self, module: torch.nn.Module, args: Any) -> None:
        found = self._found
        if torch.is_grad_enabled() and self._steady is None:
            kind = next((kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)), None)
            found.autocast = found.autocast or (torch.get_autocast_dtype(kind) if kind else None)
            if not found.batch_size and any(weight.requires_grad for weight in module.parameters()):
                self._has_called, found.batch_size = True, batch_size_of(args)

    def _evaluating_early(self, callbacks: Any) -> AbstractContextManager[object]:
        """transformers' Trainer may validate only every so many steps."""

        def on_step_end(original: Callable[..., Any], flow: Any, args: Any, *rest: Any, **kwargs: Any) -> Any:
            control, self._found.framework = original(flow, args, *rest, **kwargs), "transformers"
            control.should_evaluate = args.eval_strategy != "no" and self._steady is not None and not self._evaluations
            return control

        return patch(Effect.SCRIPT_LOOP, callbacks.DefaultFlowCallback, "on_step_end", on_step_end)

    def fetch(self, each: LoaderIterator) -> Any:
        self._watchdog.restart()
        self._context.workspaces_of_step.clear()
        each.length = each.length or self._feeder.epoch(each).batches
        work, trains = self._context.flops, self._trains(each)
        if not each.count:
            each.work_at_start = work
            self._has_gone_on |= self._steady is not None
            # The next epoch is like the first, unless validation has left something for it.
            if trains and self._has_gone_on and not self._evaluations:
                self._finish()
        has_worked = work > each.work_at_start
        if trains and self._steady is not None and each in self._training and not self._has_gone_on:
            if self._trial:
                return self._try(self._trial)
            raise StopIteration
        most = _MOST_BATCHES * _MOST_ROUNDS if trains or not has_worked else PASS_BATCHES
        if each.count >= min(each.length or most, most):
            self._end(each, has_worked)
            raise StopIteration
        self._recent = [*(self._recent if work == self._work_at_fetch else ()), each]
        self._work_at_fetch = work
        if trains:
            is_first = not self._found.training or each.key == self._found.training[0]
            self._rounds[-1].fetches += is_first
        else:
            evaluation = self._evaluations.setdefault(each, EvaluationPass(each.key, each.length))
            evaluation.fetches.append(self._context.ledger.position())
        self._labels.start("forward" if trains else "validation")
        return self._feeder.batch(each, trains=trains)

    def _trains(self, each: LoaderIterator) -> bool:
        """A guess until its first backward. transformers' Trainer leaves eval mode only once it has a batch."""
        probed = self._stop.findings
        if each in self._training or (each.key in probed.training and each.key not in probed.evaluated):
            return True
        if each in self._evaluations or not (
            torch.is_grad_enabled() and any(part.training for part in self._stop.root.modules())
        ):
            return False
        known = self._found.training or probed.training
        return not known or each.key in known

    def _end(self, each: LoaderIterator, has_worked: bool) -> None:
        if has_worked:
            self._recent = [other for other in self._recent if other is not each]
        if evaluation := self._evaluations.get(each):
            evaluation.end = self._context.ledger.position()
            if not self._training:
                self._labels.start("forward")

    def _try(self, key: LoaderKey) -> Any:
        self._is_in_trial = True
        self._stop.root.eval()
        torch.set_grad_enabled(False)
        for event in (Section("inference"), Step(steady=True)):
            self._labels.emit(event)
        self._labels.start("validation")
        return self._feeder.built(key, trains=False)

    def backward(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_in_trial:
            self._finish()
        if self._context.compiling or self._is_in_backward:
            return engine(*args, **kwargs)
        self._notice_training()
        self._is_in_backward = True
        try:
            result = engine(*args, **kwargs)
        finally:
            self._is_in_backward = False
        if kwargs.get("accumulate_grad"):
            self._watchdog.restart()
            self._rounds[-1].backward_ends.append(self._context.ledger.position())
            if len(self._rounds[-1].backward_ends) > _MOST_BATCHES:
                self.end(Untraceable(f"no optimizer steps within {_MOST_BATCHES:,} batches"))
            if self._steps or not self._optimizers():
                self._end_round_if_due()
        return result

    def _notice_training(self) -> None:
        found, stop = self._found, self._stop
        if self._recent:
            self._training, self._recent = list(dict.fromkeys(self._recent)), []
            for each in self._training:
                self._evaluations.pop(each, None)
            if self._steady is None:
                found.training = list(dict.fromkeys(each.key for each in self._training))
        if self._is_probe and found.outcome != "trains":
            has_moved = has_weights_on_the_gpu(stop.root) != stop.is_on_the_gpu
            if (
                has_moved
                or self._set_up != (self._ranks.parallelism, len(self._optimizers()))
                or stop.trigger not in (None, *found.training)
            ):
                self._reply(AttemptResult(self._trace))
        found.outcome = "trains"

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if isinstance(optimizer, torch.optim.LBFGS):
            self._found.outcome = "trains"
            self.end(Untraceable(LBFGS.format("")))
        self._stepping.append(optimizer)
        self._stepped.add(id(optimizer))

    def _after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._stepping.pop()
        if self._stepping:
            return
        self._steps.update(self._stepped)
        self._stepped.clear()
        if not self._is_in_backward:
            self._rounds[-1].updates += 1
            self._notice_training()
            self._end_round_if_due()
            self._labels.start("forward")

    def _end_round_if_due(self) -> None:
        def weights(optimizer: Any) -> set[int]:
            return {id(each) for group in optimizer.param_groups for each in group["params"] if each.requires_grad}

        optimizers = self._optimizers()
        covered = set().union(*(weights(each) for each in optimizers if self._steps[id(each)]))
        planned = set(map(id, self._stop.root.parameters()))
        idle = [each for each in optimizers if not weights(each) & planned <= covered]
        if idle and max(self._steps.values()) < _MOST_WAITED:
            return
        for optimizer in idle:
            self._trace.note(Omission("optimizer_idle", type(optimizer).__name__))
        self._steps.clear()
        self._watchdog.restart()
        done, events = self._rounds[-1], self._context.ledger.events
        done.end = self._context.ledger.position()
        self._fetched += done.fetches
        self._rounds.append(UpdateCycle(done.end))
        if self._job.clear_gradients_first:
            self._stop.root.zero_grad()
        count = len(self._rounds) - 1
        if self._steady is None and count > 1 and (count > 2 or bytes_left(events[done.start :]) <= 0):
            self._steady = count - 1
            self._found.works_ahead = self._fetched > done.fetches * count
            self._stack.enter_context(no_instruments())
            at_end_of_loop(self._leave_loop)
            self._has_gone_on = False
            if not self._training:
                self._finish()
        elif self._has_gone_on or count >= _MOST_ROUNDS:
            self._finish()

    def reach_trainer(self) -> NoReturn:
        if self._steady is None:
            self._found.outcome = "trainer"
            self._reply(AttemptResult(self._trace))
        self._finish(is_over=True)

    def _leave_loop(self, error: BaseException | None) -> NoReturn:
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        self.end(None if is_clean_exit else error)

    def end(self, error: BaseException | None) -> NoReturn:
        """The script has ended, or raised this."""
        if error is None and self._found.outcome == "trains" and not self._is_in_trial:
            self._finish(is_over=True)
        if error is None or len(self._rounds) < 3 or self._is_in_trial:
            if error is not None and self._has_called:
                self._found.outcome = "trains"
                self._found.training = self._found.training or [each.key for each in self._recent[:1]]
            self._reply(concluded(self._trace, self._context, error or Untraceable("it never ran backward")))
        if not isinstance(error, LeavesTheDevice):
            is_cut_short = any(not each.end and len(each.fetches) < 2 for each in self._evaluations.values())
            kind: Any = "later_untraced" if is_cut_short or needs_tracing(error, self._context) else "later_stopped"
            self._trace.note(Omission(kind, f"What follows the first steps ({failing_line(error)})", cause_of(error)))
        self._finish(is_over=True)

    def _finish(self, *, is_over: bool = False) -> NoReturn:
        try:
            self._describe(is_over)
        except Exception as error:  # Which the script must not get to catch.
            self._reply(concluded(self._trace, self._context, error))
        self._reply(concluded(self._trace, self._context))

    def _describe(self, is_over: bool) -> None:
        trace, found, end = self._trace, self._found, self._context.ledger.position()
        rounds = self._rounds[:-1]
        if not rounds:
            rounds = [self._rounds[0]]
            rounds[0].end = end
        if len(rounds) < 2 and rounds[0].updates < 2:
            trace.note("The loop ends before its second optimizer step, which often needs more than the first.")
        steady = len(rounds) - 1 if self._steady is None else self._steady
        sections = Sections(self._context.ledger.events[:end])
        epoch = self._feeder.epoch(self._training[0]) if self._training else EpochProfile()
        sections.train(rounds, steady, epoch, is_over=is_over)
        if not self._is_in_trial:
            sections.evaluate(list(self._evaluations.values()), rounds[steady].end)
        trace.events, trace.accumulation = sections.joined(), rounds[steady].accumulation
        trace.notes[:0] = sections.growths
        trace.manual_optimization = not self._ranks.holds_back
        trace.notes += self._ranks.notes
        found.accumulation = trace.accumulation
        found.evaluated = [each.key for each in self._evaluations.values()]

    def _reply(self, attempted: AttemptResult) -> NoReturn:
        answer_and_exit(lambda: (attempted, self._found))
