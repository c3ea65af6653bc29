"""One call of fit, validate, test or predict: what is measured, logged and checked, and when."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec

import torch
from lightning.pytorch import Trainer

from lightning_memsize._compat.lightning_run import is_accumulating, logger_step
from lightning_memsize._compat.out_of_memory import add_note, is_out_of_memory
from lightning_memsize.monitor.diagnosis import oom
from lightning_memsize.monitor.diagnosis.budget import BudgetWatch
from lightning_memsize.monitor.diagnosis.leaks import LeakWatch
from lightning_memsize.monitor.diagnosis.leftovers import leftovers
from lightning_memsize.monitor.diagnosis.misprediction import misprediction, peaks_to_compare, timing_bytes
from lightning_memsize.monitor.guard import Guard, warn
from lightning_memsize.monitor.logs import Logs
from lightning_memsize.monitor.meters.accelerators import CudaMeter, MpsMeter
from lightning_memsize.monitor.meters.cpu import CpuMeter
from lightning_memsize.monitor.meters.protocol import Meter
from lightning_memsize.monitor.meters.rss import ProcessMemory
from lightning_memsize.monitor.phases import SANITY_CHECK, SETTLED_STEPS, Phases
from lightning_memsize.monitor.window import Exchange, Window, raise_to
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.figures import COMPILE
from lightning_memsize.records.trace import PHASES
from lightning_memsize.report.lines import write
from lightning_memsize.report.measured import error_pct, summary
from lightning_memsize.result import Estimate

P = ParamSpec("P")
MONITORING = "Monitoring memory"
_MEASURING = "Measuring memory"
_IN_THE_STEP = frozenset({*PHASES, SANITY_CHECK} - {"optimizer"})
_LEAKS = "Watching for memory leaks"
# Memory is steady from the second optimizer step, and the third leaves DDP's rebuilding behind.
_STEADY_STEPS = 3
# GradScaler skips a step, and so delays the optimizer's state, each time it halves its first scale of 2**16.
_SCALER_STEPS = SETTLED_STEPS - _STEADY_STEPS


class MonitoredPlan(NamedTuple):
    """What the measurements are held against."""

    estimate: Estimate | None = None
    live: bool = True
    """It is for the device that is being measured."""
    for_worst_case: bool = False
    choice: BatchChoice | None = None
    used_bytes: int = 0


def _guarded(event: Callable[Concatenate[Monitor, P], None]) -> Callable[Concatenate[Monitor, P], None]:
    """Have an error in this method switch the monitor off, with a warning."""

    @wraps(event)
    def guarded(self: Monitor, /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            if MONITORING not in self._guard.failed:
                event(self, *args, **kwargs)
        except Exception as error:
            self._switch_off(MONITORING, error, self.close)

    return guarded


class Monitor:
    """Measures, logs and diagnoses one run. Each phase's highest peak also goes into `measured`."""

    def __init__(self, trainer: Trainer, measured: dict[str, int], guard: Guard, reset_peaks: bool) -> None:
        self.plan = MonitoredPlan()
        self._trainer = trainer
        self._measured_ever = measured
        self._guard = guard
        self._resources = ExitStack()
        distributed = trainer.world_size > 1 and torch.distributed.is_available() and torch.distributed.is_initialized()
        self._exchange = Exchange(trainer.global_rank, trainer.world_size) if distributed else None
        self._window = Window()
        self._budget = BudgetWatch()
        self._measured: dict[str, int] = {}
        self._highest_reserved_bytes = 0
        self._compared: dict[str, int] = {}
        self._prediction_checked = self._has_other_peaks = False
        self._delay_steps = 0 if getattr(trainer.precision_plugin, "scaler", None) is None else _SCALER_STEPS
        # cudnn.benchmark tries each algorithm on the first batch, with workspaces that no later step needs.
        self._autotuning = trainer.strategy.root_device.type == "cuda" and torch.backends.cudnn.benchmark
        self._finished = False
        self._step = 0
        self._step_peak_bytes = 0
        self._micro_batches = self._recoveries = 0
        """The most that a batch has had since the last write, and those since the run began."""
        self._process = ProcessMemory(samples=reset_peaks and trainer.strategy.root_device.type == "cpu")
        self._resources.callback(self._process.close)
        self._meter = self._meter_for(trainer.strategy.root_device, reset_peaks)
        self._resources.callback(self._meter.close)
        self._phases = Phases(trainer, self._meter)
        self._logs = Logs(trainer, guard)
        self._leaks = LeakWatch(trainer, self._meter.resident_bytes, self._room_now_bytes)
        self._measure_within_step: Callable[[Callable[[], None]], None] = self._measure

    def _meter_for(self, device: torch.device, reset_peaks: bool) -> Meter:
        if device.type == "cuda":
            return CudaMeter(device, self._record, reset_peaks=reset_peaks)
        if device.type == "mps":
            return MpsMeter(self._record)
        return CpuMeter(self._trainer, self._record, self._process, self._guard)

    def close(self) -> None:
        self._guard.failed.add(_MEASURING)
        self._guard.run("Ending the memory measurements", self._resources.close)

    def _measure(self, event: Callable[..., None], /, *args: Any) -> None:
        """Call a method of Phases, unless the meter has failed."""
        try:
            if _MEASURING not in self._guard.failed:
                event(*args)
        except Exception as error:
            self._switch_off(_MEASURING, error, self._meter.close)

    def _switch_off(self, part: str, error: Exception, close: Callable[[], None]) -> None:
        try:
            self._guard.switch_off(part, error)
        finally:
            if part in self._guard.failed:
                close()

    def _record(self, phase: str, peak_bytes: int) -> None:
        if phase in _IN_THE_STEP and peak_bytes > self._step_peak_bytes:
            self._step_peak_bytes = peak_bytes
        # Most steps set no record.
        if (
            peak_bytes <= self._window.peaks.get(phase, -1)
            and peak_bytes <= self._compared.get(phase, -1)
            and peak_bytes <= self._measured_ever.get(phase, -1)
        ):
            return
        self._budget.see(phase, peak_bytes)
        # The sanity check runs before there is optimizer state, so it says little about validation.
        if phase == SANITY_CHECK:
            return
        for peaks in (self._window.peaks, self._measured, self._measured_ever):
            raise_to(peaks, phase, peak_bytes)
        if not self._autotuning or self._phases.optimizer_steps:
            raise_to(self._compared, phase, peak_bytes)

    @_guarded
    def begin_training(self) -> None:
        self._measure(self._phases.begin_loop, "forward")
        findings = leftovers(self._trainer, self.plan.used_bytes)
        for finding in self._guard.run("Looking for unexplained memory", list, findings) or ():
            self._warn(finding)
        if not self._trainer.lightning_module.automatic_optimization:
            # manual_backward calls the hooks from inside training_step, where torch.compile would trace into them.
            self._measure_within_step = torch.compiler.disable(self._measure)
            self._guard.run("Watching the optimizers' steps", self._watch_optimizers)

    def _watch_optimizers(self) -> None:
        """Hook the optimizers: manual optimization has no hook after a step, and none around a raw optimizer."""
        for optimizer in self._trainer.optimizers:
            # Wrappers such as DeepSpeed's skip Optimizer.__init__, and so cannot take hooks.
            with suppress(AttributeError):
                for register, event in (
                    (optimizer.register_step_pre_hook, self._phases.before_optimizer_step),
                    (optimizer.register_step_post_hook, self._phases.after_optimizer_step),
                ):
                    self._resources.enter_context(register(lambda *_, event=event: self._measure_within_step(event)))

    def batch_arrived(self, batch: Any) -> None:
        """Call it before any planning, which is no part of what is measured."""
        if self._phases.is_open:
            self._measure(self._phases.batch_arrived, batch)

    @_guarded
    def begin_batch(self, kind: str, batch: Any, loader: int = 0) -> None:
        if self._phases.batch is None and self._trainer.is_global_zero:
            self._logs.write_report(self.plan.estimate, logger_step(self._trainer))
        self._measure(self._phases.begin_batch, kind, batch, loader)
        self._step_peak_bytes = 0
        if self._budget.has_news:
            self._check_budget()

    @_guarded
    def end_training_batch(self, outputs: Any, batch: Any) -> None:
        self._measure(self._phases.end_batch, batch, outputs)
        trainer = self._trainer
        self._step = logger_step(trainer)
        if self._phases.batch is not None and _MEASURING not in self._guard.failed:
            self._warn(self._guard.run(_LEAKS, self._leaks.after_batch, self._phases.batch.size_bytes))
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        due = (every and (self._step + 1) % every == 0) or trainer.fast_dev_run  # type: ignore[attr-defined]
        if due and not is_accumulating(trainer):
            self._write()
        if not self._prediction_checked and self._phases.optimizer_steps >= _STEADY_STEPS + self._delay_steps:
            self._check_prediction()

    def before_backward(self) -> None:
        self._measure_within_step(self._phases.before_backward)

    def after_backward(self) -> None:
        if not self._phases.is_automatic:
            self._measure_within_step(self._phases.after_backward)

    def between_micro_batches(self) -> None:
        self._measure_within_step(self._phases.after_backward)

    def count_batch(self, micro_batches: int, *, recovered: bool) -> None:
        self._micro_batches = max(self._micro_batches, micro_batches)
        self._recoveries += recovered

    def step_peak_bytes(self) -> int | None:
        """Return the peak of the latest batch's forward and backward passes, if the planned GPU's allocator gave it."""
        is_exact = isinstance(self._meter, CudaMeter) and self._meter.exact and _MEASURING not in self._guard.failed
        is_tuning = self._autotuning and not self._phases.optimizer_steps
        return self._step_peak_bytes if is_exact and self.plan.live and not is_tuning else None

    @property
    def is_steady(self) -> bool:
        """Whether the run holds all that it will between two steps."""
        return self._trainer.state.fn != "fit" or self._phases.optimizer_steps >= _STEADY_STEPS + self._delay_steps

    def leak_so_far(self) -> str | None:
        return self._guard.run(_LEAKS, self._leaks.growth_so_far)

    def before_optimizer_step(self) -> None:
        self._measure_within_step(self._phases.before_optimizer_step)

    def begin_fit(self) -> None:
        self._measure(self._phases.begin_fit)

    def end_epoch(self) -> None:
        self._measure(self._phases.end_epoch)

    def checkpoint_loaded(self, checkpoint: dict[str, Any]) -> None:
        self._measure(self._phases.checkpoint_loaded, checkpoint)

    def checkpoint_dumped(self, checkpoint: dict[str, Any]) -> None:
        self._measure(self._phases.checkpoint_dumped, checkpoint)

    def begin_evaluation(self, phase: str) -> None:
        self._measure(self._phases.begin_loop, phase)

    def end_evaluation_batch(self, outputs: Any, batch: Any) -> None:
        self._measure(self._phases.end_batch, batch, outputs)

    @_guarded
    def end_training(self) -> None:
        self._measure(self._phases.settle)
        self._warn(self._guard.run(_LEAKS, self._leaks.unreported_growth))
        self._finish(steady=self._phases.optimizer_steps >= 2 + self._delay_steps)
        self._measure(self._phases.end_loop, "forward")

    @_guarded
    def end_run(self) -> None:
        """The last hooks come after the last write, so they show only in the summary."""
        self._measure(self._phases.settle)
        self._check_budget()

    def expect_shortage(self) -> None:
        """Say no more of the budget or the prediction: the user has been told, or is about to get an error."""
        self._budget.is_done = self._prediction_checked = True

    def expect_other_peaks(self) -> None:
        """Do not judge the estimate by a larger step than its own, which has been predicted separately."""
        self._has_other_peaks = True

    def _check_budget(self, room_bytes: int | None = None) -> None:
        estimate = self._live_estimate()
        if estimate is not None and not self._budget.is_done:
            self._warn(self._budget.check(estimate, self._trainer.global_step, room_bytes))

    @_guarded
    def end_evaluation(self, phase: str) -> None:
        self._measure(self._phases.end_loop, phase)
        self._step = logger_step(self._trainer)
        if phase != SANITY_CHECK and self._trainer.state.fn == "fit" and _MEASURING not in self._guard.failed:
            self._warn(self._guard.run(_LEAKS, self._leaks.after_validation))
        if self._trainer.state.fn != "fit":
            self._finish(steady=True)
        elif phase != SANITY_CHECK:
            self._write(only=phase)

    def _finish(self, *, steady: bool) -> None:
        self._write(last=True)
        if steady and not self._prediction_checked:
            self._check_prediction()

    @_guarded
    def summarise(self) -> None:
        """Print the closing table. Call it once the progress bar is gone."""
        if self._trainer.is_global_zero and not self._measured.keys().isdisjoint(PHASES):
            grounds = {
                "same_device": self.plan.live,
                "exact": self._meter.exact,
                "same_steps": not self._has_other_peaks,
            }
            write(summary(self._measured, self.plan.estimate, **grounds))

    @_guarded
    def fail(self, error: BaseException) -> None:
        phase, shapes = self._phases.name, self._phases.shapes
        self.expect_shortage()
        self._measure(self._phases.settle)
        if not self._finished:
            self._step = logger_step(self._trainer)
            # Other ranks may be stuck in a collective, so nobody is waited for.
            if self._trainer.is_global_zero:
                self._exchange = None
            self._write(last=True)
        if not is_out_of_memory(error):
            return
        scene = oom.OomContext(
            phase,
            self._trainer.global_rank,
            self._trainer.global_step,
            shapes,
            self._measured,
            self._live_estimate(),
            self.leak_so_far(),
            self._trainer.world_size,
        )
        add_note(error, oom.account(error, scene, self._trainer.strategy.root_device))

    def _write(self, *, only: str | None = None, last: bool = False) -> None:
        """Log the window, or `only` one phase of it while the others wait for their own log step."""
        peaks = self._window.peaks
        window = Window({phase: peaks.pop(phase) for phase in list(peaks) if only in (None, phase)})
        window.micro_batches, self._micro_batches = self._micro_batches, 0
        window.recoveries = self._recoveries
        self._guard.run("Reading the device's free memory", self._fill, window)
        if window.headroom_bytes is not None:
            # The allocator gives its cache back before it runs out.
            cached_bytes = window.reserved_bytes - max(window.peaks.values(), default=0)
            self._check_budget(window.headroom_bytes + cached_bytes)
        if self._exchange is not None:
            self._guard.run("Collecting memory peaks from other ranks", self._exchange.gather, window, last)
        self._finished = last
        if not self._trainer.is_global_zero:
            return
        for phase, peak_bytes in window.peaks.items():
            raise_to(self._measured, phase, peak_bytes)
            raise_to(self._measured_ever, phase, peak_bytes)
            if not self._autotuning:
                raise_to(self._compared, phase, peak_bytes)
        if only is None:
            self._logs.write_choice(self.plan.choice, self._step)
        if window.peaks:
            # The plan for a stream arrives with its first batch, which may be later than the run's first.
            self._logs.write_report(self.plan.estimate, self._step)
            pair = self._pair()
            self._logs.write(window, self._step, self.plan.estimate, pair and error_pct(*pair))
        if last:
            self._logs.flush()

    def _fill(self, window: Window) -> None:
        window.reserved_bytes = max([self._meter.take_reserved_bytes(), *window.peaks.values()])
        self._highest_reserved_bytes = window.reserved_bytes
        self._process.new_high_bytes()
        window.host_rss_bytes = self._process.highest_bytes()
        window.headroom_bytes = self._room_bytes(window.reserved_bytes)
        self._process.forget()

    def _room_bytes(self, reserved_bytes: int) -> int:
        room_bytes = self._meter.room_bytes(reserved_bytes)
        estimate = self._live_estimate()
        return room_bytes if estimate is None else min(room_bytes, estimate.budget_bytes - reserved_bytes)

    def _room_now_bytes(self) -> int:
        return self._room_bytes(max([self._highest_reserved_bytes, *self._window.peaks.values()]))

    def _live_estimate(self) -> Estimate | None:
        return self.plan.estimate if self.plan.live else None

    def _pair(self) -> tuple[int, int] | None:
        estimate = self._live_estimate()
        if estimate is None or estimate.method != "traced" or not self._meter.exact or self._has_other_peaks:
            return None
        return peaks_to_compare(estimate, self._compared)

    def _check_prediction(self) -> None:
        self._prediction_checked = True
        pair, estimate = self._pair(), self.plan.estimate
        if pair and estimate and self._trainer.is_global_zero and COMPILE not in estimate.overhead:
            late_bytes = timing_bytes(estimate)
            self._warn(misprediction(*pair, for_worst_case=self.plan.for_worst_case, late_bytes=late_bytes))

    def _warn(self, message: str | None) -> None:
        if message is not None:
            warn(f"[rank {self._trainer.global_rank}] {message}" if self._trainer.world_size > 1 else message)
