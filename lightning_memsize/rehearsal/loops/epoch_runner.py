"""One epoch of a rehearsal: its first steps, the later ones that differ, validation, and its end on the grown state."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

from lightning_memsize._compat.lightning_steps import real_optimizers
from lightning_memsize.isolation.state import Untraceable
from lightning_memsize.records.notes import LatePeak, Omission
from lightning_memsize.records.schedule import EpochProfile
from lightning_memsize.records.trace import HOOKS, MAIN_PHASES, Alloc, Event, Section, Step
from lightning_memsize.rehearsal.growth import MANY_BATCHES, BatchGain, StandIns, enlarge_by_prime
from lightning_memsize.rehearsal.loops.containers import counters_in, squash
from lightning_memsize.rehearsal.loops.growth_tracker import GrowthTracker
from lightning_memsize.rehearsal.loops.hooks import cause_of, needs_tracing
from lightning_memsize.rehearsal.loops.position import Point
from lightning_memsize.rehearsal.loops.rehearsed_epochs import EventRange, RehearsedEpoch
from lightning_memsize.rehearsal.loops.step_runner import StepRunner
from lightning_memsize.rehearsal.tracing.source_lines import failing_line

_MOST_MARKS = 6


class EpochRunner:
    def __init__(self, steps: StepRunner, *, looks_ahead: bool) -> None:
        self._looks_ahead = looks_ahead
        self._steps, self._job, self._run_position, self._hooks = steps, steps.job, steps.run_position, steps.hooks
        self._events, self._schedule = steps.context.ledger.events, steps.job.schedule
        self.phase = "validation" if self._job.stage == "fit" else MAIN_PHASES[self._job.stage][0]
        self.stand_ins = StandIns()
        self.training = GrowthTracker("training", steps.context, steps.places, self.stand_ins)
        self.inference = GrowthTracker(self.phase, steps.context, steps.places, self.stand_ins)
        self.ticks: list[tuple[int, str]] = []
        """The counters of the module and the callbacks that go up with each batch."""
        self.chance: LatePeak | None = None
        """The first steps are the worst of several that the run chooses from."""
        self._template: Any = None
        self._usual: set[tuple[int, ...]] = set()
        self._since: dict[GrowthTracker, int] = {}

    @property
    def owners(self) -> list[Any]:
        return [self._steps.module, *self._hooks.callbacks]

    def here(self) -> int:
        """The position among the events at which something new starts."""
        self._steps.labels.phase = ""
        return self._steps.context.ledger.position()

    @contextmanager
    def later(self, subject: str) -> Iterator[None]:
        """A failure in here costs only this part of the run."""
        try:
            yield
        except BaseException as error:
            kind: Any = "later_untraced" if needs_tracing(error, self._steps.context) else "later_stopped"
            line = failing_line(error)
            self._steps.trace.note(Omission(kind, f"{subject} ({line})" if line else subject, cause_of(error)))
        else:
            return
        gc.collect()

    def begin(self, visit: RehearsedEpoch) -> None:
        """The first two optimizer steps."""
        steps, run_position = self._steps, self._run_position
        self._template = steps.template(_at_epoch(self._job.batches[0], self._schedule.training, visit.epoch))
        self.training.start()
        counters, batches, optimizer_steps = counters_in(self.owners), steps.batches_run, steps.trainer.steps_done
        start, run_position.is_steady = self.here(), False
        count = steps.reach_steady_state(self._template, self.training.measuring)
        if real_optimizers(steps.trainer) and not steps.labels.backward_passes:
            raise Untraceable("it never ran backward")
        visit.training.append(EventRange(start, self.here()))
        self._usual = set(_sizes_by_step(self._events[start:]))
        if not steps.module.automatic_optimization:
            run_position.steps_per_batch = (steps.trainer.steps_done - optimizer_steps) / count
        rises = {key: value - counters.get(key, value) for key, value in counters_in(self.owners).items()}
        self.ticks += [key for key, rise in rises.items() if rise == steps.batches_run - batches]

    def go_on(self, visit: RehearsedEpoch, *, to_the_end: bool) -> None:
        """The batches of this epoch that may differ from its first."""
        steps, run_position = self._steps, self._run_position
        done = run_position.point
        with self.later("Another batch"):
            self._try_others(visit, done)
        with self.later("The end of the epoch"):
            self._carry(visit, done)
        for batch in sorted(run_position.early) if run_position.last.epoch > run_position.first.epoch else ():
            with self.later("The next epoch"):
                self._try(visit, Point(visit.epoch, batch), LatePeak("epoch", visit.epoch + 1))
        run_position.early.clear()
        end = min(Point(visit.epoch, run_position.batches - 1), run_position.last)
        for _ in range(_MOST_MARKS):
            mark = run_position.next_after(done)
            if mark is None or mark.epoch != visit.epoch:
                break
            self._try_at(visit, done := mark)
        else:
            to_the_end = True
        if end > done and (to_the_end or self.ticks):
            for index, name in set(self.ticks):
                vars(self.owners[index])[name] += run_position.batches_to(end)
            self._try_at(visit, end)
        run_position.move(end._replace(batch=end.batch + 1), steps.trainer.steps_done)

    def _try_at(self, visit: RehearsedEpoch, point: Point) -> None:
        step = self._run_position.step_at(point)
        with self.later(f"Step {step:,}"):
            if self._try(visit, point, LatePeak("step", step)):
                self._carry(visit, point, LatePeak("step", step))

    def _try_others(self, visit: RehearsedEpoch, point: Point) -> None:
        """The other extreme of a random choice, and of the values in the batch that the step has asked for."""
        steps, others = self._steps, self._schedule.training.others
        if steps.random_choices.has_drawn:
            why = LatePeak("luck", subject=steps.random_choices.line)
            with steps.random_choices.low():
                self.chance = why if self._try(visit, point, why) else self.chance
        worst_bytes = _total_bytes(self._events[slice(*visit.training[0][:2])])
        for build in [build for at in sorted(steps.context.inputs_read) if at < len(others) for build in others[at]]:
            template = steps.template(build)
            if self._try(visit, point, LatePeak("values"), template):
                self.chance = self.chance or LatePeak("values")
                if (size_bytes := _total_bytes(self._events[visit.training[-1].start :])) > worst_bytes:
                    self._template, worst_bytes = template, size_bytes

    def _try(
        self, visit: RehearsedEpoch, point: Point, why: LatePeak | None, template: Any = None, *, keep: bool = False
    ) -> bool:
        """Run an optimizer step there, and a second if it was like none before or is to `keep`."""
        steps, template = self._steps, self._template if template is None else template
        self._run_position.move(point, steps.trainer.steps_done)
        start = self.here()
        index = steps.cycle(template, point.batch, steady=False)
        if not keep and self._usual.issuperset(_sizes_by_step(self._events[start:])):
            return False
        measuring = {} if self.training.growth else {"around_last": self.training.measuring}
        steps.cycle(template, index, steady=True, **measuring)
        visit.training.append(EventRange(start, self.here(), why))
        self._usual.update(_sizes_by_step(self._events[start:]))
        return True

    def _carry(self, visit: RehearsedEpoch, point: Point, why: LatePeak | None = None) -> None:
        """If batches leave something behind, add all that the epoch's do, and run the steps on top of it."""
        steps, run_position, collector, cut = self._steps, self._run_position, self.training, self._job.cut
        if collector.growth:
            return
        if not (self._schedule.training.length or self._schedule.steps):
            collector.leave_open(MANY_BATCHES)
            return

        def run(index: int) -> None:
            run_position.move(Point(visit.epoch, index), steps.trainer.steps_done)
            steps.train_on(self._template, steps.trainer.accumulate_grad_batches - 1, index, Step(False, syncs=True))

        micro_batches = cut.micro_batches if cut else 1
        end = min(Point(visit.epoch, run_position.batches - 1), run_position.last)
        length = run_position.batches if visit.epoch > run_position.first.epoch else end.batch + 1
        passes = self._epochs_of(collector, visit) - 1 + (end.batch + 1) / length
        accumulate = steps.trainer.accumulate_grad_batches
        periods = {period * times for period in run_position.periods for times in (1, accumulate)}
        with run_position.unheeded():
            is_carried = collector.carry(length * micro_batches, passes, 2 * min(accumulate, 2), run, periods)
        if is_carried:
            self._try(visit, point, why, keep=True)

    def _epochs_of(self, collector: GrowthTracker, visit: RehearsedEpoch) -> int:
        """For how many epochs, with this one, it counts as having grown."""
        if not collector.lasted:
            self._since[collector] = visit.epoch
        epochs = visit.epoch - self._since.get(collector, visit.epoch) + 1
        return min(epochs, 2) if self._job.loop and self._job.loop.may_stop_early else epochs

    def evaluate(self, visit: RehearsedEpoch) -> None:
        """Validation, or the steps of another stage."""
        job = self._job
        visit.closing = EventRange(self.here(), self.here())
        if batches := job.validation_batches if job.stage == "fit" else job.batches:
            pairs = zip(batches, self._schedule.inference, strict=True)
            templates = [self._steps.template(_at_epoch(*pair, visit.epoch)) for pair in pairs]
            self._pass_over(visit, templates)
            # What the sanity check and this epoch's other passes leave shows only in a second one.
            collector = self.inference
            if job.stage == "fit" and collector.growth and collector.lasts and not collector.lasted:
                with self.later("A second validation"):
                    start = self.here()
                    collector.count_anew()
                    self._pass_over(visit, templates)
                    visit.closing = EventRange(start, start)
        visit.closing = visit.closing._replace(end=self.here())

    def _pass_over(self, visit: RehearsedEpoch, templates: list[Any]) -> None:
        steps, job, phase, collector = self._steps, self._job, self.phase, self.inference
        steps.labels.emit(Section("inference"))
        # In the middle of an epoch, validation can interrupt accumulation, and then the gradients stay.
        is_between_steps = job.loop is None or job.loop.validates_between_steps
        if job.stage == "fit" and (is_between_steps or steps.trainer.accumulate_grad_batches == 1):
            steps.module.on_validation_model_zero_grad()
        with steps.evaluating(phase):
            if job.stage == "fit" or job.progress.reached in ("nothing", "set-up"):
                self.run_hooks(phase, f"on_{phase}_start", f"on_{phase}_epoch_start")
            collector.start()
            steps.context.inputs_read.clear()
            with collector.measuring():
                steps.infer(phase, templates, 0, steady=True)
            if self._looks_ahead:
                steps.labels.emit(Section("inference end"))
                with self.later(f"A later {phase} batch"):
                    self._finish_pass(visit, templates)
                self._end(collector, phase, f"on_{phase}_epoch_end", f"on_{phase}_end")

    def _finish_pass(self, visit: RehearsedEpoch, templates: list[Any]) -> None:
        steps, phase, collector, epochs = self._steps, self.phase, self.inference, self._schedule.inference
        for loader, epoch in enumerate(epochs):
            for at in [at for at in sorted(steps.context.inputs_read) if at < len(epoch.others)]:
                for other in (steps.template(build) for build in epoch.others[at]):
                    self.chance = self.chance or LatePeak("values")
                    steps.infer(phase, [*templates[:loader], other, *templates[loader + 1 :]], 1)
        if steps.random_choices.has_drawn:
            with steps.random_choices.low():
                steps.infer(phase, templates, 1)
        lengths = [epoch.length or MANY_BATCHES for epoch in epochs]
        if self._job.stage == "fit" and self._job.loop and self._validations(self._run_position.last.epoch + 1) < 1:
            lengths = [min(length, self._job.sanity_batches) or 1 for length in lengths]
        passes = self._passes(visit, max(lengths))
        micro_batches = cut.micro_batches if (cut := self._job.validation_cut or self._job.cut) else 1
        if max(lengths) * passes < 2 or not collector.matters(max(lengths) * passes * micro_batches):
            return
        since = self.here()
        with collector.measuring():
            starts = [*steps.infer(phase, templates, 1, whole=True), None]
        left = (BatchGain.of(self._events[start:end], on_a_gpu=False) for start, end in pairwise(starts))
        weights = [max(each.size_bytes, 0) + 1 for each in left]
        squash(self._events, since)
        # The loaders count as one, whose every batch leaves as much as one of each.
        length = math.ceil(sum(map(math.prod, zip(weights, lengths, strict=True))) / sum(weights))
        if not all(epoch.length for epoch in epochs):
            collector.leave_open(length)
        elif collector.carry(length, passes, 1, lambda index: steps.infer(phase, templates, index, whole=True)):
            self.here()
            steps.infer(phase, templates, length - 1, whole=True)

    def _passes(self, visit: RehearsedEpoch, length: int) -> float:
        """How often validation has run, if nothing has cleared what it left."""
        loop, epochs = self._job.loop, self._epochs_of(self.inference, visit)
        if loop is None or self._job.stage != "fit":
            return 1
        return max(self._validations(epochs), 1) + min(self._job.sanity_batches / length, 1)

    def _validations(self, epochs: int) -> int:
        each = self._job.loop.validations if self._job.loop else 1
        return int(round(epochs * (each if each > 0 else self._run_position.batches / -each), 6))

    def may_leak(self, epochs: int) -> bool:
        """Whether what the last visit left is still there, and would matter after this many more epochs."""
        validation = max((each.length or 0 for each in self._schedule.inference), default=0)
        lengths = {self.training: self._schedule.training.length or 0, self.inference: validation}
        return any(each.matters(length * (epochs + 1)) and each.lasts for each, length in lengths.items())

    def end(self, visit: RehearsedEpoch) -> None:
        if self._job.stage == "fit" and self._looks_ahead:
            self._steps.labels.emit(Section("epoch end"))
            self._end(self.training, HOOKS, "on_train_epoch_end")
        visit.closing = visit.closing._replace(end=self.here())
        for collector in (self.training, self.inference):
            visit.earlier += collector.earlier
            if growth := collector.growth:
                counted = self._epochs_of(collector, visit)
                epochs = self._run_position.last.epoch - self._since[collector] + 1
                more = growth.batches * (epochs - counted) // counted
                visit.growths.append(replace(growth, uncounted=more) if growth.is_leak else growth)

    def _end(self, collector: GrowthTracker, phase: str, *names: str) -> None:
        """The hooks at the end of a loop, on lists that stand for longer ones."""
        hooks = self._hooks
        collector.finish()
        since, hooks.has_stopped = len(self._events), False
        growths = filter(None, (each.growth for each in {collector, self.inference}))
        hooks.grown_bytes = sum(each.device_bytes * each.batches for each in growths)
        self.run_hooks(phase, *names[:1])
        if hooks.has_metrics:
            self._steps.labels.start(phase)
            hooks.close_metrics()
        self.run_hooks(phase, *names[1:])
        enlarge_by_prime(self._events[since:], max(collector.scale, self.inference.scale))
        hooks.grown_bytes = 0
        if hooks.has_stopped:
            collector.forget()

    def run_hooks(self, phase: str, *names: str) -> None:
        if self._hooks.exist(*names):
            self._steps.labels.start(phase)
            self._hooks.of_all(*names)
            self._steps.labels.take_stock()


def _at_epoch(batch: Any, loader: EpochProfile, epoch: int) -> Any:
    return loader.at(epoch) or batch


def _sizes_by_step(events: Sequence[Event]) -> Iterator[tuple[int, ...]]:
    """What each batch asks for."""
    sizes: list[list[int]] = []
    for event in events:
        if type(event) is Step:
            sizes.append([])
        elif type(event) is Alloc and sizes and event.block.category != "workspace":
            sizes[-1].append(event.block.size_bytes)
    return map(tuple, sizes)


def _total_bytes(events: Sequence[Event]) -> int:
    """What the last batch asks for in all."""
    return sum([(), *_sizes_by_step(events)][-1])
