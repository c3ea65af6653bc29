"""Catch the script's Trainer or its own loop, and end the script where training would start."""

import functools
import importlib
import importlib.util
import logging
import os
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any, NoReturn

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_script import (
    deepspeed_strategy_without_deepspeed,
    hardware_arguments_rewritten,
)
from lightning_memsize._compat.patching import patch
from lightning_memsize.cli.options import KEEP_WRITES, CommandError, Options
from lightning_memsize.cli.plan import Row, row_of
from lightning_memsize.cli.script import execution
from lightning_memsize.cli.script.arguments import ArgumentWatch
from lightning_memsize.cli.script.fabric import planned_fabric
from lightning_memsize.cli.script.fake_hardware import fake_hardware_arguments
from lightning_memsize.cli.script.hardware import Hardware, hardware_of
from lightning_memsize.cli.script.look_ahead import LookAhead, made_up_metrics
from lightning_memsize.cli.script.own_loop.start import LoopStart
from lightning_memsize.cli.script.run import ScriptRun, set_environment
from lightning_memsize.cli.script.workloads import of_loop, of_trainer
from lightning_memsize.cli.targets import Targets
from lightning_memsize.cli.terminal import ERROR, complain, print_to_stderr, reset_signals
from lightning_memsize.inputs.arguments import device_indices
from lightning_memsize.isolation import seal
from lightning_memsize.isolation.channel import answer_and_exit
from lightning_memsize.isolation.state import is_rehearsing
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.trace import STAGES, Stage

_TRAINERS, _FABRICS = ("lightning.pytorch", "pytorch_lightning"), ("lightning.fabric", "lightning_fabric")
_OUR_FAULT = (
    "{} could not be followed: lightning-memsize itself {}, which may well be no fault of the script. "
    "lightning_memsize.estimate() plans a model without running a script."
)
_NOT_FOLLOWED = (
    "This is for the script's {}(). If it goes on to fit(), which could not be told, --stage fit plans that."
)


def plan_script(options: Options, targets: Targets) -> NoReturn:
    """In a sealed process, run the script and answer with its rows. Raises CommandError if it never comes to train."""
    print_to_stderr()
    reset_signals()
    Interception(options, targets).run_script()


class Interception:
    def __init__(self, options: Options, targets: Targets) -> None:
        self._options = options
        self._process = os.getpid()
        self._packages, self._fabrics = (list(_installed(*names)) for names in (_TRAINERS, _FABRICS))
        self._targets = targets
        is_given = options.devices or options.num_nodes
        self._world_size = (options.devices or 1) * (options.num_nodes or 1) if is_given else None
        self._run = ScriptRun(targets.shown, targets.shown_count, self._world_size, self._plan_loop, self._stray)
        self._guesses: tuple[str, ...] = ()
        self._planning = False
        self._entered: Stage | None = None
        self._skipped: list[Stage] = []
        self._wanted: Stage | None = options.stage
        self._look_ahead = LookAhead()
        self._notes: list[str] = []
        self._arguments = ArgumentWatch(options)

    def run_script(self) -> NoReturn:
        # True of the fake hardware only.
        warnings.filterwarnings("ignore", ".PU available but not used")
        set_environment(self._options.devices, self._world_size)
        with ExitStack() as patches:
            for package in self._packages:
                self._patch(package, patches)
            for package in self._fabrics:
                read = functools.partial(self._read, package)
                patches.enter_context(planned_fabric(package, self._run, read, on_a_gpu=self._targets.wants_a_gpu))
            patches.enter_context(self._arguments.installed())
            patches.enter_context(self._run)
            ending = execution.run(self._options, self._on_end)
        self._arguments.hint_at_misplaced()
        if ending.is_our_fault:
            raise CommandError(_OUR_FAULT.format(self._options.script, ending.how))
        message = f"{self._options.script} {ending.how} {self._why_no_plan(ending.how)}"
        may_lack_writes = ending.how != "ended" and not self._options.keep_writes
        raise CommandError(f"{message} {KEEP_WRITES}" if may_lack_writes else message)

    def _why_no_plan(self, ending: str) -> str:
        if self._entered:
            caught = " The script must have caught an error from it." if ending == "ended" else ""
            return f"before Trainer.{self._entered}() had finished its setup.{caught}"
        call = f"Trainer.{self._options.stage or 'fit'}(){'' if self._skipped else ' or backward()'}."
        place = f"without calling {call}" if ending == "ended" else f"before calling {call}"
        if self._skipped:
            return (
                f"{place} Its {self._skipped[0]}() was skipped, with no results: --stage {self._skipped[0]} plans it."
            )
        if ending == "ended":
            return f"{place} Check its arguments. If it starts another script to train, name that one."
        if re.search(r"RANK|WORLD_SIZE", ending):
            return f"{place} If it is meant for torchrun, give the number of devices with --devices."
        if self._run.mode.has_hollowed:
            return f"{place} If it runs without this command, the cause is that weights and GPU are not real here."
        return place

    def _patch(self, package: ModuleType, patches: ExitStack) -> None:
        rewrite = functools.partial(self._rewrite, package)
        patches.enter_context(hardware_arguments_rewritten(package, rewrite, self._show_gpus))
        patches.enter_context(deepspeed_strategy_without_deepspeed(package))
        for stage in STAGES:
            call = functools.partial(self._call_or_skip, stage)
            patches.enter_context(patch(Effect.SCRIPT_TRAINER, package.Trainer, stage, call))
        # Its banners ("GPU available: False") would describe the fake hardware, not the run.
        logging.getLogger(f"{package.__name__}.utilities.rank_zero").setLevel(logging.WARNING)

    def _show_gpus(self, arguments: dict[str, Any]) -> None:
        """For a connector that the script builds itself, which checks that the devices exist."""
        if arguments.get("accelerator") in ("gpu", "cuda") or self._run.gpu.count:
            self._run.gpu.show(max(device_indices(arguments.get("devices", 1)), default=0) + 1)

    def _read(self, package: ModuleType, arguments: dict[str, Any]) -> Hardware:
        with self._ending_on_errors():
            hardware = hardware_of(arguments, self._options, package, self._targets.real_gpus)
            self._guesses = hardware.guesses
            return hardware

    def _rewrite(self, package: ModuleType, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._run.loop:
            self._run.loop.reach_trainer()
        if self._planning or is_rehearsing():
            return arguments
        hardware = self._read(package, arguments)
        with self._ending_on_errors():
            return fake_hardware_arguments(
                arguments, hardware, package, functools.partial(self._plan_trainer, hardware)
            )

    def _call_or_skip(self, stage: Stage, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._run.loop:
            self._run.loop.reach_trainer()
        wanted = self._wanted_at(stage)
        if self._look_ahead.is_in_the_fork:
            return self._skip_in_the_look_ahead(stage)
        if self._planning or stage == wanted:
            self._entered, self._run.has_a_trainer = stage, True
            return method(*args, **kwargs)
        self._skipped.append(stage)
        seal.end_real_writes()  # Its results are made up, and a skipped fit leaves the weights untrained.
        return {"fit": None, "predict": []}.get(stage, [{}])

    def _wanted_at(self, stage: Stage) -> Stage:
        """Return the stage to plan, now that the script calls this one. That is the first, or a fit that follows it."""
        if self._wanted is not None:
            return self._wanted
        if stage not in ("validate", "test") or self._planning:
            return stage
        sequel = self._look_ahead.sequel()
        if sequel == "unknown":
            self._notes.append(_NOT_FOLLOWED.format(stage))
        self._wanted = "fit" if sequel == "fit" else stage
        return self._wanted

    def _skip_in_the_look_ahead(self, stage: Stage) -> Any:
        if stage == "fit":
            self._look_ahead.report("fit")
        self._run.go_on_in_a_fork()
        return [] if stage == "predict" else made_up_metrics()

    def _on_end(self, error: BaseException | None) -> None:
        """In a fork, give the parent its answer now that the script has ended or raised this."""
        if self._look_ahead.is_in_the_fork:
            self._look_ahead.report("end" if error is None else "unknown")
        if self._run.loop:
            self._run.loop.end(error)

    def _plan_trainer(self, hardware: Hardware, trainer: Any, callback: Any) -> NoReturn:
        hardware = replace(hardware, guesses=(*hardware.guesses, *self._notes))
        self._plan(lambda: of_trainer(trainer, hardware, callback, self._run, self._targets, self._options))

    def _plan_loop(self, stop: LoopStart) -> NoReturn:
        self._plan(lambda: of_loop(stop, self._guesses, self._run, self._targets, self._options))

    def _plan(self, workloads: Callable[[], list[Workload]]) -> NoReturn:
        """The script has seen only the first device. If it took any notice of that, it is run again for each other."""
        took_notice = self._run.gpu.model_was_asked or len({each.kind for each in self._targets.named}) > 1
        self._arguments.hint_at_misplaced()
        self._planning = True
        try:
            with self._ending_on_errors():
                planned = workloads()[:1] if took_notice else workloads()
                rows = [row_of(workload, self._options) for workload in planned]
        finally:
            self._planning = False  # A fork that goes on with the script passes through here.
        _finish(rows)

    def _stray(self, place: str) -> NoReturn:
        if self._look_ahead.is_in_the_fork:
            self._look_ahead.report("unknown")
        message = f"stopped the script, which was about to train in {place}. That cannot be planned."
        if os.getpid() != self._process:
            complain(message)
            os._exit(ERROR)
        self._arguments.hint_at_misplaced()
        _finish(CommandError(message))

    @contextmanager
    def _ending_on_errors(self) -> Iterator[None]:
        """Past the script's own `except`, which would take our errors for its own."""
        if self._look_ahead.is_in_the_fork:
            yield
            return
        try:
            yield
        except CommandError as error:
            self._arguments.hint_at_misplaced()
            _finish(error)
        except Exception as error:
            self._arguments.hint_at_misplaced()
            if isinstance(error, ValueError) and not self._planning:
                _finish(CommandError(str(error)))
            traceback.print_exc()
            _finish(CommandError("the estimate failed, for the reason above. That is no fault of the script."))


def _finish(outcome: list[Row] | CommandError) -> NoReturn:
    """End the script at once, so that none of its `finally` blocks and exit handlers runs."""

    def rows() -> list[Row]:
        if isinstance(outcome, CommandError):
            raise outcome
        return outcome

    answer_and_exit(rows)


def _installed(unified: str, standalone: str) -> Iterator[ModuleType]:
    yield importlib.import_module(unified)
    if importlib.util.find_spec(standalone):
        yield importlib.import_module(standalone)
