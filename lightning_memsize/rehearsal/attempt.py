"""One rehearsal from start to finish: put the machinery on, run the loop, take it off and leave nothing behind."""

import contextlib
import traceback
from typing import Any, Literal

import torch
from lightning.pytorch import __version__ as lightning_version

from lightning_memsize._compat.torch_dispatch import preload
from lightning_memsize.isolation import sandbox
from lightning_memsize.isolation.journal import Journal
from lightning_memsize.isolation.sandbox import Watchdog, isolated
from lightning_memsize.isolation.state import CutOff, Escape, Untraceable, fence
from lightning_memsize.kernels import device_rules
from lightning_memsize.kernels.cuda.autocast import CudaAutocast
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Failure, Omission, describe
from lightning_memsize.records.trace import Trace
from lightning_memsize.rehearsal.compiling import following, noting_compile
from lightning_memsize.rehearsal.devices import run_device, visible_device
from lightning_memsize.rehearsal.loops.lightning import Loop
from lightning_memsize.rehearsal.loops.tour import Tour
from lightning_memsize.rehearsal.ranks.rank import single_rank
from lightning_memsize.tracing.context import Context
from lightning_memsize.tracing.device_mode import DeviceMode
from lightning_memsize.tracing.dynamic import direct_readers
from lightning_memsize.tracing.fake_cuda import fake_cuda, idle_accelerator
from lightning_memsize.tracing.fake_streams import fake_streams
from lightning_memsize.tracing.labels import Labels
from lightning_memsize.tracing.libraries import adapted_libraries
from lightning_memsize.tracing.real_tensors import fill_survivors
from lightning_memsize.tracing.recorder import Recorder
from lightning_memsize.tracing.source_lines import failing_library, failing_line

_LONGEST_MESSAGE = 220
Static = Literal["alone", "and the step"] | None


class Attempt:
    """One try at tracing a job, with one choice of placeholder values."""

    def __init__(self, job: Job, *, static: Static = None, generous: bool = True, compiles: bool = False) -> None:
        self._compiles = compiles
        self._job, self._static, self._generous = job, static, generous
        self.trace = Trace()
        self.misled = False
        """It failed after reading a made-up value, so other made-up values might get it through."""
        self.branched = False
        """It took a branch that other made-up values would not, and the other one might need more memory."""
        self._trained = False
        """The main stage was traced, whatever became of validation."""

    def run(self) -> Trace:
        preload()
        watchdog = Watchdog()
        with isolated() as journal:
            context = Context(self._job.target, visible_device(self._job), self.trace.note, generous=self._generous)
            recorder = Recorder(context, watchdog)
            try:
                self._record(context, recorder, watchdog, journal)
            except KeyboardInterrupt as error:
                traceback.clear_frames(error.__traceback__)  # They hold the copy, for as long as a notebook does.
                raise
            except BaseException as error:
                self.trace.failure = self._failure(error, context.failed_ops.get(str(error), ""))
                self.misled = context.guessed and not isinstance(error, CutOff)
            finally:
                with fence(up=False):
                    journal.close()
                    context.close()
                    fill_survivors(context.ledger, run_device(self._job))
        self.branched, self.trace.paged_bytes = context.branched, context.paged_bytes
        if context.guessed and not context.guessed_shapes:
            self.trace.note("The step reads values that depend on the weights, and was given placeholders for them.")
        return self.trace

    def _record(self, context: Context, recorder: Recorder, watchdog: Watchdog, journal: Journal) -> None:
        job, trace, target = self._job, self.trace, self._job.target
        device_mode = DeviceMode(context)
        labels = Labels(context, device_mode, trace, sees_all_modules=not self._compiles)
        loop = Loop(job, trace, context, device_mode, labels, watchdog)
        autocast = CudaAutocast(target.torch_version, context.on_target) if target.card else None
        with contextlib.ExitStack() as stack:
            rank = stack.enter_context(single_rank(job, trace))
            stack.enter_context(idle_accelerator())
            if target.card and autocast:
                stack.enter_context(fake_cuda(target.card, context.device.index, context.ledger, autocast))
                stack.enter_context(fake_streams(context))
            stack.enter_context(
                device_rules(target, trace.note, autocast, direct_readers(context), lambda: context.compiling)
            )
            for layer in (device_mode.unnoticed(), device_mode.hollow_wrappers(), adapted_libraries(context)):
                stack.enter_context(layer)
            stack.enter_context(following(job, context, watchdog) if self._compiles else noting_compile(trace))
            for layer in (labels.installed(), recorder, device_mode, watchdog):
                stack.enter_context(layer)
            steps = loop.set_up(rank, journal)
            if self._static:
                try:
                    steps.hold_static_terms()
                except Exception:
                    trace.note(Omission("optimizer_state"))
                if self._static == "and the step":
                    # Up to where it fails, on top of the state that a long run has by then.
                    with contextlib.suppress(Exception, CutOff, SystemExit):
                        steps.start_a_step()
                trace.events = list(context.ledger.events)
            else:
                tour = Tour(steps)
                try:
                    tour.run()
                finally:
                    self._trained = tour.has_trained
            trace.used_addresses = context.real_tensors.addresses()

    def _failure(self, error: BaseException, op: str) -> Failure:
        if type(error) is CutOff:
            cause = f"one batch did not end within {sandbox.SECONDS_PER_BATCH} s or {sandbox.OPS_PER_BATCH:,} ops"
        else:
            cause = str(error) if isinstance(error, Untraceable | Escape) else describe(error)[:_LONGEST_MESSAGE]
        line = failing_line(error)
        is_ours = not (op or line or isinstance(error, Untraceable | Escape))
        versions = f"torch {torch.__version__} and Lightning {lightning_version}" if is_ours else ""
        library = "" if isinstance(error, CutOff) else failing_library(error)
        kind: Any = "too_long" if type(error) is CutOff else "untraceable"
        return Failure(kind, cause, op, line, versions, self._trained, library)
