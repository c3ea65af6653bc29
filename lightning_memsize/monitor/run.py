"""The monitor of one call of fit, validate, test or predict: what is measured, logged and checked, and when."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec

import torch
from lightning.pytorch import Trainer

from lightning_memsize._compat.lightning_run import is_accumulating, logger_step
from lightning_memsize._compat.out_of_memory import add_note, is_killed_worker, is_on_the_host, is_out_of_memory
from lightning_memsize.monitor.diagnosis.budget import BudgetWatch
from lightning_memsize.monitor.diagnosis.evidence import write_evidence
from lightning_memsize.monitor.diagnosis.host_growth import HostWatch
from lightning_memsize.monitor.diagnosis.leaks import LeakWatch
from lightning_memsize.monitor.diagnosis.leftovers import leftover_warnings
from lightning_memsize.monitor.diagnosis.misprediction import Comparison, compare_peaks, misprediction_warning
from lightning_memsize.monitor.diagnosis.oom import OomContext, explain_oom
from lightning_memsize.monitor.files import FOLDER
from lightning_memsize.monitor.guard import MEASURING, Guard, warn
from lightning_memsize.monitor.logs import LogWriter, folder_beside_logs
from lightning_memsize.monitor.meters.accelerators import CudaMeter, MpsMeter
from lightning_memsize.monitor.meters.cpu import CpuMeter
from lightning_memsize.monitor.meters.host import HostUseReader
from lightning_memsize.monitor.meters.protocol import Meter
from lightning_memsize.monitor.meters.rss import ProcessMemory
from lightning_memsize.monitor.peaks import RunPeaks
from lightning_memsize.monitor.phases import MOST_COUNTED_STEPS, SANITY_CHECK, PhaseTracker
from lightning_memsize.monitor.usage import UsageReader
from lightning_memsize.monitor.window import RankExchange, Window
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.notes import describe
from lightning_memsize.records.trace import PHASES
from lightning_memsize.report.lines import print_lines
from lightning_memsize.report.measured import closing_line, closing_table, error_pct
from lightning_memsize.report.wording import has_plenty_of_room
from lightning_memsize.result import Estimate

P = ParamSpec("P")

MONITORING = "Monitoring memory"
"""The name under which a `Guard` runs the monitor as a whole."""
_LOOKING_FOR_LEFTOVERS = "Looking for unexplained memory"
_WATCHING_FOR_LEAKS = "Watching for memory leaks"
_WATCHING_THE_HOST = "Watching the host's memory"
_SHARING_THE_FOLDER = "Telling the other ranks the log folder"

# Memory is steady from the second optimizer step on. The monitor waits for a third, by which DDP has rebuilt its
# buckets, unless the run ends first.
_FIRST_STEADY_STEP = 2
_STEPS_UNTIL_STEADY = 3
# How many more steps it waits with a GradScaler. That skips a step, and so delays the optimizer's state, each time it
# halves its first scale of 2**16.
_GRAD_SCALER_DELAY_STEPS = MOST_COUNTED_STEPS - _STEPS_UNTIL_STEADY


class MonitoredPlan(NamedTuple):
    """The result of planning, which the monitor compares its measurements with."""

    estimate: Estimate | None = None
    live: bool = True
    """Whether the estimate is for the device that is being measured."""
    for_worst_case: bool = False
    """Whether batches vary and the estimate is for the worst, so that lower peaks are to be expected."""
    choice: BatchChoice | None = None
    """The batch size that "scale" or "maximize" chose for training."""
    used_bytes: int = 0
    """The size of the tensors on the GPU that the step uses but the module does not own."""


def _guarded(method: Callable[Concatenate[Monitor, P], None]) -> Callable[Concatenate[Monitor, P], None]:
    """Have an error in a method of `Monitor` switch the whole monitor off, with a warning."""

    @wraps(method)
    def guarded(self: Monitor, /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            if MONITORING not in self._guard.failed:
                method(self, *args, **kwargs)
        except Exception as error:
            self._switch_off(MONITORING, error, self.close)

    return guarded


class Monitor:
    """Measures, logs and diagnoses one run. Each phase's highest peak also goes into `measured`.

    The callback calls a method here from each of Lightning's hooks, and sets `plan` whenever planning has a result. The
    monitor passes each hook on to a `PhaseTracker`, which has the device's meter report the peak of the phase that has
    ended to `RunPeaks`. At each of Lightning's log steps, `_write` sends the peaks since the last one to the loggers.
    The monitor also decides when each check of `diagnosis/` is due, and issues the warnings.

    A training batch with automatic optimization makes these calls:

        batch_arrived           ends whatever ran since the last batch, such as the user's hooks
        begin_batch             starts "forward"
        before_backward         ends "forward", starts "backward"
        before_optimizer_step   ends "backward", starts "optimizer"
        end_training_batch      ends "optimizer", looks for a leak, and logs if this is a log step

    Those methods run in every step, so they make as few calls as they can.

    No failure here may end the run. An error in the meter (`_measure`) switches measuring off, and one in a check or a
    logger (`Guard.run`) only that part. Any other error (`_guarded`) switches the whole monitor off.
    """

    def __init__(self, trainer: Trainer, measured: dict[str, int], guard: Guard, reset_peaks: bool) -> None:
        device = trainer.strategy.root_device
        self.plan = MonitoredPlan()
        self._trainer = trainer
        self._guard = guard
        self._resources = ExitStack()

        self._exchange = _exchange_for(trainer)
        self._log_writer = LogWriter(trainer, guard)
        self._logger_step = 0
        """The step at which the next window is logged."""
        self._has_written_last_window = False

        self._budget = BudgetWatch()
        self._prediction_checked = False
        self._has_larger_steps = False
        """Whether a step has been given a larger batch than the estimate is for."""
        has_grad_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        self._delay_steps = _GRAD_SCALER_DELAY_STEPS if has_grad_scaler else 0
        """How many optimizer steps later than usual memory is sure to be steady."""

        is_autotuned = device.type == "cuda" and torch.backends.cudnn.benchmark
        self._peaks = RunPeaks(measured, self._budget, is_autotuned=is_autotuned)
        self._resources.callback(self._log_writer.close)
        self._process = ProcessMemory(samples=reset_peaks and device.type == "cpu")
        self._resources.callback(self._process.close)
        self._meter = self._meter_for(device, reset_peaks)
        self._resources.callback(self._meter.close)
        self._phases = PhaseTracker(trainer, self._meter)
        self._usage = UsageReader(self._meter, self._process)
        self._leaks = LeakWatch(trainer, self._meter.retained_bytes, self._room_now_bytes)
        host_reader = HostUseReader(self._process.current_bytes)
        self._host = HostWatch(trainer, host_reader, self._host_tensor_rate, self._spare_host_budget_bytes)
        self._measure_within_step: Callable[[Callable[[], None]], None] = self._measure
        """`_measure` for the hooks inside a step. Under manual optimization, it is hidden from torch.compile."""

    def _meter_for(self, device: torch.device, reset_peaks: bool) -> Meter:
        if device.type == "cuda":
            return CudaMeter(device, self._peaks.add, reset_peaks=reset_peaks)
        if device.type == "mps":
            return MpsMeter(self._peaks.add)
        return CpuMeter(self._trainer, self._peaks.add, self._process, self._guard)

    # The start and the end of a run.

    def begin_fit(self) -> None:
        """Handle `on_fit_start`."""
        self._measure(self._phases.begin_fit)

    @_guarded
    def begin_training(self) -> None:
        """Handle `on_train_start`, and warn of memory that is in use but does not belong to the run."""
        self._measure(self._phases.begin_loop, "forward")
        messages = self._guard.run(_LOOKING_FOR_LEFTOVERS, leftover_warnings, self._trainer, self.plan.used_bytes)
        for message in messages or []:
            self._warn(message)
        if not self._trainer.lightning_module.automatic_optimization:
            # manual_backward calls the hooks from inside training_step, where torch.compile would trace into them.
            self._measure_within_step = torch.compiler.disable(self._measure)
            self._guard.run("Watching the optimizers' steps", self._hook_optimizers)

    def _hook_optimizers(self) -> None:
        """Hook the optimizers: manual optimization has no hook after a step, and none around a raw optimizer."""

        def before_step(*_: Any) -> None:
            self._measure_within_step(self._phases.before_optimizer_step)

        def after_step(*_: Any) -> None:
            self._measure_within_step(self._phases.after_optimizer_step)

        for optimizer in self._trainer.optimizers:
            # Wrappers such as DeepSpeed's skip Optimizer.__init__, and so cannot take hooks.
            with suppress(AttributeError):
                self._resources.enter_context(optimizer.register_step_pre_hook(before_step))
                self._resources.enter_context(optimizer.register_step_post_hook(after_step))

    @_guarded
    def end_training(self) -> None:
        """Handle `on_train_end`: make the last write, and the checks that a short run has not come to."""
        self._measure(self._phases.close_open_phases)
        self._warn(self._guard.run(_WATCHING_FOR_LEAKS, self._leaks.warning_at_end))
        has_steady_step = self._phases.optimizer_steps >= _FIRST_STEADY_STEP + self._delay_steps
        self._finish(has_steady_step=has_steady_step)
        self._measure(self._phases.end_loop, "forward")

    def _finish(self, *, has_steady_step: bool) -> None:
        self._write(is_last=True)
        if has_steady_step and not self._prediction_checked:
            self._check_prediction()

    @_guarded
    def end_run(self) -> None:
        """Handle `teardown`. The run's last hooks come after the last write, so only the closing table shows them."""
        self._measure(self._phases.close_open_phases)
        self._check_budget()

    def close(self) -> None:
        """Stop measuring, and release the meter, the sampling thread and the optimizers' hooks."""
        self._guard.failed.add(MEASURING)
        self._guard.run("Ending the memory measurements", self._resources.close)

    @_guarded
    def summarise(self, *, is_brief: bool) -> None:
        """Print the closing table, after the progress bar. With `is_brief`, a run that went as planned gets a line."""
        has_measured_a_step = any(phase in self._peaks.of_run for phase in PHASES)
        if not self._trainer.is_global_zero or not has_measured_a_step:
            return
        estimate = self._live_estimate()
        peaks = self._peaks.settled
        if is_brief and estimate is not None and has_plenty_of_room(max(peaks.values()), estimate):
            print_lines([closing_line(peaks, estimate.peak_bytes)])
            return
        lines = closing_table(
            peaks,
            self.plan.estimate,
            same_device=self.plan.live,
            exact=self._meter.is_exact,
            same_steps=not self._has_larger_steps,
        )
        print_lines(lines)

    @_guarded
    def fail(self, error: BaseException, oversized_batch_bytes: float | None) -> None:
        """Handle `on_exception`: log what was measured, and explain an out-of-memory error in a note and a folder."""
        trainer = self._trainer
        # Closing the phases changes which one is running.
        failed_phase = self._phases.running_phase
        self.expect_shortage()
        self._measure(self._phases.close_open_phases)

        if not self._has_written_last_window:
            self._logger_step = logger_step(trainer)
            # Other ranks may be stuck in a collective, so rank zero waits for none of them.
            if trainer.is_global_zero:
                self._exchange = None
            self._write(is_last=True)

        may_lack_host_memory = is_on_the_host(error) or is_killed_worker(error)
        if may_lack_host_memory and self._host.warning is not None:
            add_note(error, f"MemSize warned of this earlier: {self._host.warning}")
        if is_out_of_memory(error):
            context = OomContext(
                phase=failed_phase,
                rank=trainer.global_rank,
                step=trainer.global_step,
                shapes=self._phases.batch_shapes,
                measured=self._peaks.of_run,
                estimate=self._live_estimate(),
                leak=self.leak_so_far(),
                world_size=trainer.world_size,
                oversized_batch_bytes=oversized_batch_bytes,
            )
            account = explain_oom(error, context, trainer.strategy.root_device)
            add_note(error, f"{account}\n  {self._leave_evidence(error, account)}")

    def _share_folder(self) -> None:
        if self._exchange is not None and (folder := folder_beside_logs(self._trainer)) is not None:
            self._exchange.share_folder(folder)

    def _leave_evidence(self, error: BaseException, account: str) -> str:
        """Write the folder of an out-of-memory error, and return the line that names it or says why there is none."""
        trainer = self._trainer
        try:
            parent = None
            if trainer.is_global_zero:
                parent = folder_beside_logs(trainer)
            elif self._exchange is not None:
                parent = self._exchange.shared_folder()
            if parent is None:
                parent = posixpath.join(trainer.default_root_dir, FOLDER)
            folder = posixpath.join(parent, f"oom-step{trainer.global_step}-rank{trainer.global_rank}")
            write_evidence(folder, account, error, trainer, self._phases.batch_shapes)
        except Exception as failure:
            return f"The largest tensors could not be saved, after {describe(failure)}."
        return f"The largest tensors and their owners are in {folder}"

    # The hooks of a batch.

    def batch_arrived(self, batch: Any) -> None:
        """End whatever ran since the last batch. Call this before planning for the batch, which is not measured."""
        if self._phases.has_open_phase:
            self._measure(self._phases.batch_arrived, batch)

    @_guarded
    def begin_batch(self, kind: str, batch: Any, loader: int = 0) -> None:
        """Start measuring a batch. `kind` is "train" or an evaluation phase, and `loader` is the loader's index."""
        is_first_batch = self._phases.latest_batch is None
        if is_first_batch and self._trainer.is_global_zero:
            self._log_writer.write_report(self.plan.estimate, logger_step(self._trainer))
            self._guard.run(_SHARING_THE_FOLDER, self._share_folder)
        self._measure(self._phases.begin_batch, kind, batch, loader)
        is_first_step = kind == "train" and not self._phases.optimizer_steps
        self._peaks.begin_batch(kind, self._phases.batch_shapes, is_first_step=is_first_step)
        if self._budget.needs_check:
            self._check_budget()

    def before_backward(self) -> None:
        """End a forward pass."""
        self._measure_within_step(self._phases.before_backward)

    def after_backward(self) -> None:
        """End a backward pass under manual optimization. Otherwise it lasts until the optimizer or the batch's end."""
        if not self._phases.has_automatic_optimization:
            self._measure_within_step(self._phases.after_backward)

    def before_optimizer_step(self) -> None:
        """Start the optimizer's phase."""
        self._measure_within_step(self._phases.before_optimizer_step)

    @_guarded
    def end_training_batch(self, outputs: Any, batch: Any) -> None:
        """Handle `on_train_batch_end`: end the batch's last phase, and log and check whatever is due."""
        trainer = self._trainer
        phases = self._phases
        self._measure(phases.end_batch, batch, outputs)
        self._logger_step = logger_step(trainer)

        if phases.latest_batch is not None and MEASURING not in self._guard.failed:
            self._warn(self._guard.run(_WATCHING_FOR_LEAKS, self._leaks.after_batch, phases.latest_batch.size_bytes))

        self._warn(self._guard.run(_WATCHING_THE_HOST, self._host.after_batch))

        # These are the steps at which Lightning logs the user's metrics. An interval of 0 switches that off.
        log_interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_on_interval = log_interval and (self._logger_step + 1) % log_interval == 0
        is_log_step = is_on_interval or trainer.fast_dev_run  # type: ignore[attr-defined]
        if is_log_step and not is_accumulating(trainer):
            self._write()

        if not self._prediction_checked and phases.optimizer_steps >= _STEPS_UNTIL_STEADY + self._delay_steps:
            self._check_prediction()

    def end_evaluation_batch(self, outputs: Any, batch: Any) -> None:
        """End a batch of validation, testing or prediction."""
        self._measure(self._phases.end_batch, batch, outputs)
        if self._trainer.state.fn != "fit" and MONITORING not in self._guard.failed:
            self._warn(self._guard.run(_WATCHING_THE_HOST, self._host.after_batch))

    # The hooks between batches.

    def end_epoch(self) -> None:
        """Handle the end of an epoch of any loop."""
        self._measure(self._phases.end_epoch)

    def begin_evaluation(self, phase: str) -> None:
        """Handle the start of the sanity check, validation, testing or prediction."""
        self._measure(self._phases.begin_loop, phase)

    @_guarded
    def end_evaluation(self, phase: str) -> None:
        """Handle the end of the sanity check, validation, testing or prediction, and log the peak of the last three."""
        self._measure(self._phases.end_loop, phase)
        self._logger_step = logger_step(self._trainer)
        if self._trainer.state.fn != "fit":
            # The loop was the whole run.
            self._finish(has_steady_step=True)
        elif phase != SANITY_CHECK:
            if MEASURING not in self._guard.failed:
                self._warn(self._guard.run(_WATCHING_FOR_LEAKS, self._leaks.after_validation))
            self._write(only_phase=phase)

    def checkpoint_loaded(self, checkpoint: dict[str, Any]) -> None:
        """Handle `on_load_checkpoint`."""
        self._measure(self._phases.checkpoint_loaded, checkpoint)

    def checkpoint_dumped(self, checkpoint: dict[str, Any]) -> None:
        """Handle `on_save_checkpoint`."""
        self._measure(self._phases.checkpoint_dumped, checkpoint)

    # What the code that runs micro-batches tells the monitor, and asks of it.

    def between_micro_batches(self) -> None:
        """End the backward pass of a micro-batch, which the forward pass of another follows."""
        self._measure_within_step(self._phases.after_backward)

    def count_batch(self, micro_batches: int, *, recovered: bool) -> None:
        """Note how many micro-batches a batch ran in, and whether it ran again after running out of memory."""
        unlogged = self._peaks.unlogged
        if micro_batches > unlogged.micro_batches:
            unlogged.micro_batches = micro_batches
        if recovered:
            unlogged.recoveries += 1

    def expect_shortage(self) -> None:
        """Warn no more of the budget or the prediction: the user has been told, or is about to get an error."""
        self._budget.is_done = True
        self._prediction_checked = True

    def expect_larger_steps(self) -> None:
        """Stop comparing the peaks with the estimate, because a step was larger and has a prediction of its own."""
        self._has_larger_steps = True

    def step_peak_bytes(self) -> int | None:
        """Return the peak of the latest batch's forward and backward passes, if the planned GPU's allocator gave it."""
        is_from_cuda_allocator = isinstance(self._meter, CudaMeter) and self._meter.is_exact
        if not is_from_cuda_allocator or not self.plan.live or MEASURING in self._guard.failed:
            return None
        if self._peaks.is_autotuning:
            return None
        return self._peaks.step_peak_bytes

    @property
    def is_steady(self) -> bool:
        """Whether the run already holds everything that it will keep between two steps, such as optimizer state."""
        if self._trainer.state.fn != "fit":
            return True
        return self._phases.optimizer_steps >= _STEPS_UNTIL_STEADY + self._delay_steps

    def leak_so_far(self) -> str | None:
        """Return a description of the leak that may have made the run run out of memory, if there is one."""
        return self._guard.run(_WATCHING_FOR_LEAKS, self._leaks.growth_so_far)

    # Logging.

    def _write(self, *, only_phase: str | None = None, is_last: bool = False) -> None:
        """Log the values since the last write. With `only_phase`, the other phases wait for their own log step."""
        has_autotuning = self._peaks.has_unlogged_autotuning
        window = self._peaks.take_window(only_phase)
        self._guard.run("Reading the device's free memory", self._usage.fill, window, self._live_estimate())
        self._guard.run(_WATCHING_THE_HOST, self._host.fill, window)
        if window.headroom_bytes is not None and not has_autotuning:
            # The allocator gives its cache back before it runs out, so the cache counts as room.
            cached_bytes = window.reserved_bytes - max(window.peaks.values(), default=0)
            self._check_budget(window.headroom_bytes + cached_bytes)

        if self._exchange is not None:
            self._guard.run("Collecting memory peaks from other ranks", self._exchange.gather, window, is_last)
        self._has_written_last_window = is_last
        if not self._trainer.is_global_zero:
            return

        self._peaks.add_gathered(window)
        if only_phase is None:
            self._log_writer.write_choice(self.plan.choice, self._logger_step)
        if window.peaks:
            self._log_window(window)
        if is_last:
            self._log_writer.flush()

    def _log_window(self, window: Window) -> None:
        # The plan for a loader that cannot be read ahead comes with its first batch, which may not be the run's first.
        self._log_writer.write_report(self.plan.estimate, self._logger_step)
        prediction_error_pct = None
        if (comparison := self._comparison()) is not None:
            prediction_error_pct = error_pct(comparison.predicted_bytes, comparison.measured_bytes)
        self._log_writer.write_window(window, self._logger_step, self.plan.estimate, prediction_error_pct)

    # Checks.

    def _live_estimate(self) -> Estimate | None:
        """Return the estimate if it is for the device that is being measured."""
        return self.plan.estimate if self.plan.live else None

    def _room_now_bytes(self) -> int:
        return self._usage.room_now_bytes(self._peaks.unlogged, self._live_estimate())

    def _host_tensor_rate(self) -> float:
        return self._leaks.current_rate() if self._trainer.strategy.root_device.type == "cpu" else 0.0

    def _spare_host_budget_bytes(self) -> int | None:
        estimate = self._live_estimate()
        if estimate is None or not estimate.budget_bytes or self._trainer.strategy.root_device.type != "cpu":
            return None
        return estimate.budget_bytes - estimate.required_bytes

    def _check_budget(self, room_bytes: int | None = None) -> None:
        estimate = self._live_estimate()
        if estimate is not None and not self._budget.is_done:
            self._warn(self._budget.check(estimate, self._trainer.global_step, room_bytes))

    def _comparison(self) -> Comparison | None:
        """Return the predicted and the measured peak, or None if it would be unfair to compare them."""
        estimate = self._live_estimate()
        if estimate is None or estimate.method != "traced":
            return None
        if not self._meter.is_exact or self._has_larger_steps:
            return None
        return compare_peaks(estimate, self._peaks.comparable)

    def _check_prediction(self) -> None:
        self._prediction_checked = True
        estimate = self.plan.estimate
        comparison = self._comparison()
        if estimate is not None and comparison is not None and self._trainer.is_global_zero:
            self._warn(misprediction_warning(estimate, comparison, for_worst_case=self.plan.for_worst_case))

    def _warn(self, message: str | None) -> None:
        """Issue a check's warning, if the check gave one. With several ranks, the warning says whose it is."""
        if message is None:
            return
        if self._trainer.world_size > 1:
            message = f"[rank {self._trainer.global_rank}] {message}"
        warn(message)

    # Containing failures.

    def _measure(self, method: Callable[..., None], /, *args: Any) -> None:
        """Call a method of the `PhaseTracker`, unless measuring is switched off. An error switches it off."""
        try:
            if MEASURING not in self._guard.failed:
                method(*args)
        except Exception as error:
            self._switch_off(MEASURING, error, self._meter.close)

    def _switch_off(self, part: str, error: Exception, close: Callable[[], None]) -> None:
        """Switch a part off and close it, even if the user's filters turn the warning about that into an error."""
        try:
            self._guard.switch_off(part, error)
        finally:
            if part in self._guard.failed:
                close()


def _exchange_for(trainer: Trainer) -> RankExchange | None:
    """Return the exchange among the run's ranks, or None if there is only one rank or no process group."""
    has_process_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if trainer.world_size > 1 and has_process_group:
        return RankExchange(trainer.global_rank, trainer.world_size)
    return None
