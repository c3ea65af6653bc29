"""A whole run in few steps: which epochs to visit, and what the worst of them says."""

import time
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile

import torch

from lightning_memsize._compat.lightning_steps import real_optimizers
from lightning_memsize.isolation.state import CutOff, Untraceable
from lightning_memsize.memory.trace_reading import TRAINING
from lightning_memsize.records.notes import LatePeak
from lightning_memsize.records.trace import HOOKS, Section
from lightning_memsize.rehearsal.loops.containers import counters_in
from lightning_memsize.rehearsal.loops.epoch_runner import EpochRunner
from lightning_memsize.rehearsal.loops.position import Point
from lightning_memsize.rehearsal.loops.rehearsed_epochs import CandidateRun, RehearsedEpoch, least_steps, worst_route
from lightning_memsize.rehearsal.loops.step_runner import StepRunner
from lightning_memsize.rehearsal.tracing.source_lines import definition_line

LBFGS = (
    "LBFGS{} decides from the loss (aten::_local_scalar_dense) how often to repeat the step "
    "and how much history to keep"
)
_MOST_VISITS = 8
# For the hooks of the epochs that lie between two visits.
_WALKING_SECONDS = 2.0
_START_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start")
_START_HOOKS_LEFT = {
    "nothing": _START_HOOKS,
    "set-up": _START_HOOKS,
    "sanity check": _START_HOOKS[1:],
    "main loop": (),
}
_END_HOOKS = ("on_validation_epoch_end", "on_train_epoch_end")


class EpochPlanner:
    def __init__(self, steps: StepRunner, *, looks_ahead: bool) -> None:
        self._looks_ahead = looks_ahead
        self.has_trained = False
        """The main stage was traced, whatever becomes of validation."""
        self._steps, self._job, self._trace, self._run_position = steps, steps.job, steps.trace, steps.run_position
        self._epochs, self._events = EpochRunner(steps, looks_ahead=looks_ahead), steps.context.ledger.events
        self._visits: list[RehearsedEpoch] = []
        self._micro_batches = self._job.cut.micro_batches if self._job.cut and self._job.accumulates else 1
        self._change: LatePeak | None = None
        """The latest that the start of an epoch made."""
        self._counts_epochs = False
        """The hooks at an epoch's end keep a count."""

    def run(self) -> None:
        with self._steps.random_choices.installed():
            self._first_visit()
            while (epoch := self._next_epoch()) is not None:
                with self._epochs.later(f"Epoch {epoch:,}"):
                    self._later_visit(epoch)
                if self._visits[-1].epoch != epoch:
                    break
            route = worst_route(self._events[:], self._visits, self._epochs.stand_ins)
            self._describe(route)
            if self._job.target.gpu and not (route.visit.why and route.visit.why.cause == "loader"):
                self._add_smaller_batches(route)

    def _first_visit(self) -> None:
        job, steps, epochs = self._job, self._steps, self._epochs
        visit = RehearsedEpoch(self._run_position.first.epoch, epochs.here(), None)
        if job.stage == "fit":
            if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in real_optimizers(steps.trainer)):
                line = definition_line(job.optimizer or type(steps.module).configure_optimizers)
                raise Untraceable(LBFGS.format(f" ({line})"))
            steps.trainer.training = True
            self._start_epoch(visit.epoch, *_START_HOOKS_LEFT[job.progress.reached])
            self._change = None
            epochs.begin(visit)
            self._trace.events, self.has_trained = self._events[:], True
        self._finish(visit)

    def _later_visit(self, epoch: int) -> None:
        self._steps.module.zero_grad()
        self._walk_to(epoch)
        self._run_position.start_epoch()
        visit = RehearsedEpoch(epoch, self._epochs.here(), None)
        self._start_epoch(epoch, *_START_HOOKS[-1:])
        visit.why = self._change or LatePeak("epoch", epoch)
        if reloads := [first for first in self._reloads() if first <= epoch]:
            visit.why = max(
                LatePeak("loader", max(reloads)), self._change or LatePeak("loader"), key=lambda why: why.number
            )
        self._epochs.begin(visit)
        self._finish(visit)

    def _finish(self, visit: RehearsedEpoch) -> None:
        epochs, run_position = self._epochs, self._run_position
        if self._job.stage == "fit" and self._looks_ahead:
            epochs.go_on(
                visit, to_the_end=run_position.drifts and visit.epoch == run_position.last.epoch and self._has_an_end
            )
        counters = counters_in(epochs.owners)
        epochs.evaluate(visit)
        epochs.end(visit)
        changed = (value != counters.get(key) and value for key, value in counters_in(epochs.owners).items())
        self._counts_epochs |= any(changed) and self._steps.hooks.exist(*_END_HOOKS)
        visit.accumulation, visit.parameters = self._steps.trainer.accumulate_grad_batches, self._trace.parameters[:]
        self._visits.append(visit)

    def _start_epoch(self, epoch: int, *names: str) -> None:
        """Run these hooks, and notice what they change."""
        steps, trainer = self._steps, self._steps.trainer
        self._run_position.move(Point(epoch), trainer.steps_done)
        accumulation = trainer.accumulate_grad_batches = max(trainer.accumulate_grad_batches // self._micro_batches, 1)
        if steps.hooks.exist(*names):
            frozen = [(name, each) for name, each in steps.module.named_parameters() if not each.requires_grad]
            counters = counters_in(self._epochs.owners)
            self._epochs.run_hooks(HOOKS, *names)
            now = counters_in(self._epochs.owners)
            self._counts_epochs |= any(value and value != counters.get(key, value) for key, value in now.items())
            if thawed := [name.rpartition(".")[0] for name, each in frozen if each.requires_grad]:
                self._change = LatePeak("unfreezing", epoch, _common_owner(thawed))
            elif trainer.accumulate_grad_batches > accumulation == 1:
                self._change = LatePeak("accumulation", epoch)
        if steps.module.automatic_optimization:
            self._run_position.steps_per_batch = 1 / trainer.accumulate_grad_batches
        trainer.accumulate_grad_batches *= self._micro_batches

    @property
    def _has_an_end(self) -> bool:
        return self._job.loop is not None

    @property
    def _keeps_changing(self) -> bool:
        return self._run_position.follows_every_epoch or self._counts_epochs or self._change is not None

    def _reloads(self) -> list[int]:
        schedule = self._job.schedule
        return [first for loader in (schedule.training, *schedule.inference) for first, _ in loader.reloaded]

    def _next_epoch(self) -> int | None:
        run_position, epochs, now = self._run_position, self._epochs, self._visits[-1].epoch
        if self._job.stage != "fit" or not self._looks_ahead or now >= (last := run_position.last.epoch):
            return None
        mark = run_position.next_after(Point(now, run_position.batches))
        wanted = [first for first in (*self._reloads(), mark.epoch if mark else now) if now < first <= last]
        if self._has_an_end and (self._keeps_changing or epochs.ticks or epochs.may_leak(last - now)):
            wanted.append(last)
        return None if not wanted else min(wanted) if len(self._visits) < _MOST_VISITS - 1 else last

    def _walk_to(self, epoch: int) -> None:
        """Call the hooks of the epochs in between, which may change a little each time."""
        hooks, notes, deadline = self._steps.hooks, self._trace.notes[:], time.monotonic() + _WALKING_SECONDS
        names = (*_START_HOOKS[-1:], *(_END_HOOKS if self._counts_epochs else ()))
        for skipped in range(self._visits[-1].epoch + 1, epoch) if self._keeps_changing and hooks.exist(*names) else ():
            self._start_epoch(skipped, *names)
            if time.monotonic() > deadline:
                break
        # They ran with no batch before them.
        self._trace.notes[:] = notes

    def _describe(self, route: CandidateRun) -> None:
        trace, visit, steps = self._trace, route.visit, self._steps
        trace.events, trace.parameters = route.events, visit.parameters
        trace.accumulation = visit.accumulation * (visit.accumulation != self._job.accumulate_grad_batches)
        trace.least_share, trace.least_events = least_steps(self._events, self._visits, route)
        section = max(route.peaks, key=route.peaks.__getitem__)
        ends = {"inference end": self._epochs.phase, "epoch end": "training"}
        is_at_end = section in ends and route.peak_bytes > 1.01 * max(
            route.peaks[TRAINING], route.peaks.get("inference", 0)
        )
        is_at_a_step = route.why is not None and route.why.cause == "step"
        whys = [None if is_at_a_step else visit.why, route.why or self._epochs.chance]
        leaks = (each for one in self._visits for each in one.growths if each.is_leak)
        growths = {(each.phase, each.holder): each for each in (*visit.growths, *leaks)}
        notes = [*whys, LatePeak("end", subject=ends[section]) if is_at_end else None, *growths.values()]
        trace.notes[:0] = filter(None, notes)
        if any(steps.labels.optimizer_steps[key] == count for key, count in steps.assumed.items()):
            trace.note("An optimizer did not step twice in the rehearsal, so its steps are assumed.")

    def _add_smaller_batches(self, route: CandidateRun) -> None:
        """Where a loader also yields smaller batches than the planned one, run one of those."""
        job, steps, schedule = self._job, self._steps, self._job.schedule
        phase, planned = self._epochs.phase, job.validation_batches if job.stage == "fit" else job.batches

        def infer() -> None:
            pairs = zip(schedule.inference, planned, strict=True)
            templates = [steps.template(each.smaller or batch) for each, batch in pairs]
            with steps.evaluating(phase):
                steps.infer(phase, templates, 1)

        def train() -> None:
            assert schedule.training.smaller is not None
            steps.cycle(steps.template(schedule.training.smaller), 1, steady=False)

        self._run_position.move(Point(route.visit.epoch), steps.trainer.steps_done)
        if any(each.smaller for each in schedule.inference):
            self._add(Section("smaller inference"), infer)
        if schedule.training.smaller:
            self._add(Section("smaller training"), train)

    def _add(self, section: Section, run: Callable[[], None]) -> None:
        """Without these steps, how a tensor shrinks with the batch is taken from its category."""
        notes, start = self._trace.notes[:], self._epochs.here()
        with suppress(Exception, CutOff):
            run()
            self._trace.events += [section, *self._events[start:]]
        self._trace.notes[:] = notes


def _common_owner(names: list[str]) -> str:
    """The innermost module that holds all of these, or nothing if only the root does."""
    paths = (name.split(".") for name in names)
    return ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))
