"""Catching the script's Trainer or its own loop, and ending the script with a plan where training would start."""

import importlib
import importlib.util
import logging
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_script import (
    deepspeed_strategy_without_deepspeed,
    hardware_arguments_rewritten,
)
from lightning_memsize._compat.patching import patch
from lightning_memsize.callback import MemSizeCallback
from lightning_memsize.cli.options import CommandError, Options
from lightning_memsize.cli.plan import Row, rows_of
from lightning_memsize.cli.script import execution
from lightning_memsize.cli.script.arguments import ArgumentWatch
from lightning_memsize.cli.script.environment import set_environment
from lightning_memsize.cli.script.fabric import planned_fabric
from lightning_memsize.cli.script.fake_hardware import fake_hardware_arguments
from lightning_memsize.cli.script.hardware import Arguments, Hardware, hardware_of
from lightning_memsize.cli.script.look_ahead import LookAhead
from lightning_memsize.cli.script.no_plan import why_no_plan
from lightning_memsize.cli.script.own_loop.start import LoopStart
from lightning_memsize.cli.script.run import ScriptRun
from lightning_memsize.cli.script.trainer_calls import TrainerCalls
from lightning_memsize.cli.script.workloads import workloads_of_loop, workloads_of_trainer
from lightning_memsize.cli.targets import Targets
from lightning_memsize.cli.terminal import ERROR, complain, print_to_stderr, reset_signals
from lightning_memsize.inputs.arguments import device_indices
from lightning_memsize.isolation.channel import answer_and_exit
from lightning_memsize.isolation.state import flags
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.trace import STAGES, Stage


def plan_script(options: Options, targets: Targets) -> NoReturn:
    """In a sealed process, run the script and send the parent its rows. Raises CommandError if it never trains."""
    print_to_stderr()
    reset_signals()
    Interception(options, targets).run_script()


class Interception:
    """Runs a script with Lightning patched, and makes the plan at the point where the script would start to train.

    The script is in control, and calls back into this class. Building a Trainer leads to `_rewrite_trainer_arguments`,
    which gives it a strategy for fake hardware. Calling `fit()` or another stage leads to `_call_or_skip`. If that
    call is let through, Lightning runs the `setup()` hooks and the strategy then calls `_plan_trainer`. For a loop of
    the script's own, `ScriptRun` calls `_plan_loop`. Both make the estimates on top of the script's stack, send them to
    the command's process and exit, so none of the script's `finally` blocks and exit handlers runs. `run_script` gets
    control back only from a script that has ended without training.

    The same methods also run in two kinds of fork, which go on with the script and must answer their parent instead of
    planning. `self._look_ahead.is_in_the_fork` marks one that looks for a later `fit()`, and `self._run.rehearsal` is
    set in one that rehearses the script's own loop.
    """

    def __init__(self, options: Options, targets: Targets) -> None:
        self._options = options
        self._targets = targets
        self._process_id = os.getpid()
        self._trainer_packages = _installed_packages("lightning.pytorch", "pytorch_lightning")
        self._fabric_packages = _installed_packages("lightning.fabric", "lightning_fabric")
        self._world_size = _requested_world_size(options)
        self._run = ScriptRun(
            targets.shown_gpu,
            targets.shown_gpu_count,
            self._world_size,
            on_loop=self._plan_loop,
            on_out_of_reach=self._refuse_training,
        )
        self._look_ahead = LookAhead()
        self._calls = TrainerCalls(options.stage, self._look_ahead)
        self._argument_watch = ArgumentWatch(options)
        self._hardware_notes: tuple[str, ...] = ()
        """What was assumed about the hardware of the latest Fabric or Trainer."""
        self._is_planning = False
        """The estimates are being made, so a Trainer that is built or called now is not the script's."""

    def run_script(self) -> NoReturn:
        """Run the script until it is planned, which ends this process. Raises CommandError if it ends before that."""
        # This warning would be true of the fake hardware only.
        warnings.filterwarnings("ignore", ".PU available but not used")
        set_environment(self._options.devices, self._world_size)
        with ExitStack() as stack:
            for package in self._trainer_packages:
                self._patch_trainer(package, stack)
            for package in self._fabric_packages:
                self._patch_fabric(package, stack)
            stack.enter_context(self._argument_watch.installed())
            stack.enter_context(self._run)
            ending = execution.run(self._options, self._answer_from_a_fork)
        self._argument_watch.hint_at_misplaced()
        has_hollow_tensors = self._run.mode.has_hollowed
        raise CommandError(why_no_plan(ending, self._calls, self._options, has_hollow_tensors=has_hollow_tensors))

    def _patch_trainer(self, package: ModuleType, stack: ExitStack) -> None:
        rewrite = partial(self._rewrite_trainer_arguments, package)
        stack.enter_context(hardware_arguments_rewritten(package, rewrite, self._show_gpus_to_connector))
        stack.enter_context(deepspeed_strategy_without_deepspeed(package))
        for stage in STAGES:
            call_or_skip = partial(self._call_or_skip, stage)
            stack.enter_context(patch(Effect.SCRIPT_TRAINER, package.Trainer, stage, call_or_skip))
        # Lightning's banners ("GPU available: False") would describe the fake hardware, not the run.
        logging.getLogger(f"{package.__name__}.utilities.rank_zero").setLevel(logging.WARNING)

    def _patch_fabric(self, package: ModuleType, stack: ExitStack) -> None:
        read_hardware = partial(self._read_hardware, package)
        stack.enter_context(planned_fabric(package, self._run, read_hardware, on_a_gpu=self._targets.wants_a_gpu))

    # What the script's calls lead to.

    def _show_gpus_to_connector(self, arguments: Arguments) -> None:
        """Show the GPUs that a connector asks for, if the script builds one itself. It checks that they exist."""
        asks_for_gpus = arguments.get("accelerator") in ("gpu", "cuda")
        if asks_for_gpus or self._run.gpus.count > 0:
            highest_index = max(device_indices(arguments.get("devices", 1)), default=0)
            self._run.gpus.show(highest_index + 1)

    def _read_hardware(self, package: ModuleType, arguments: Arguments) -> Hardware:
        with self._ending_on_errors():
            hardware = hardware_of(arguments, self._options, package, self._targets.real_gpu_count)
            self._hardware_notes = hardware.notes
            return hardware

    def _rewrite_trainer_arguments(self, package: ModuleType, arguments: Arguments) -> Arguments:
        """Return the hardware arguments with which to build a Trainer. Only the script's own Trainers are changed."""
        if self._run.rehearsal is not None:
            self._run.rehearsal.end_at_trainer()
        if self._is_planning or flags.rehearsing:
            return arguments
        hardware = self._read_hardware(package, arguments)
        with self._ending_on_errors():
            return fake_hardware_arguments(arguments, hardware, package, partial(self._plan_trainer, hardware))

    def _call_or_skip(self, stage: Stage, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for `Trainer.fit` and the other stages: let the call to be planned through, and skip any other."""
        if self._run.rehearsal is not None:
            self._run.rehearsal.end_at_trainer()
        if self._is_planning or self._calls.is_to_be_planned(stage):
            self._calls.entered = stage
            self._run.expect_a_trainer()
            return original(*args, **kwargs)
        if self._look_ahead.is_in_the_fork:
            self._run.adopt_this_process()
            self._run.expect_a_trainer()
            return self._look_ahead.skip(stage)
        return self._calls.skip(stage)

    def _answer_from_a_fork(self, error: BaseException | None) -> None:
        """In a fork, tell the parent that the script has ended or raised this, and exit. Elsewhere, do nothing."""
        if self._look_ahead.is_in_the_fork:
            self._look_ahead.report("end" if error is None else "unknown")
        if self._run.rehearsal is not None:
            self._run.rehearsal.end(error)

    def _refuse_training(self, place: str) -> NoReturn:
        """End a script that is about to train where it cannot be planned, such as in "another thread"."""
        if self._look_ahead.is_in_the_fork:
            self._look_ahead.report("unknown")
        message = f"stopped the script, which was about to train in {place}. That cannot be planned."
        if os.getpid() != self._process_id:
            # This is a process that the script has forked, and the answer to the command is not its to give.
            complain(message)
            os._exit(ERROR)
        self._exit_with_error(CommandError(message))

    # Making the plan.

    def _plan_trainer(self, hardware: Hardware, trainer: Any, callback: MemSizeCallback | None) -> NoReturn:
        notes = (*hardware.notes, *self._calls.notes)
        self._plan(
            partial(workloads_of_trainer, trainer, hardware, callback, notes, self._run, self._targets, self._options)
        )

    def _plan_loop(self, start: LoopStart) -> NoReturn:
        notes = self._hardware_notes
        self._plan(partial(workloads_of_loop, start, notes, self._run.ranks.parallelism, self._targets, self._options))

    def _plan(self, build_workloads: Callable[[], list[Workload]]) -> NoReturn:
        """Make the estimates, send the command their rows, and exit."""
        is_for_first_device_only = self._may_depend_on_the_device()
        self._argument_watch.hint_at_misplaced()
        self._is_planning = True
        try:
            with self._ending_on_errors():
                workloads = build_workloads()
                if is_for_first_device_only:
                    workloads = workloads[:1]
                rows = rows_of(workloads, self._options)
        finally:
            # A fork that goes on with the script passes through here.
            self._is_planning = False
        _exit_with_rows(rows)

    def _may_depend_on_the_device(self) -> bool:
        """Return whether the script, which has been shown the first device only, might do something else on another.

        The command then runs the script again for each of the other devices.
        """
        kinds_of_device = {target.kind for target in self._targets.named}
        return self._run.gpus.model_was_asked or len(kinds_of_device) > 1

    @contextmanager
    def _ending_on_errors(self) -> Iterator[None]:
        """End the command with any error that is raised inside, since the script's `except` would take it for its own.

        While looking ahead the error is left to the script, because the parent waits for another kind of answer.
        """
        if self._look_ahead.is_in_the_fork:
            yield
            return
        try:
            yield
        except CommandError as error:
            self._exit_with_error(error)
        except Exception as error:
            is_a_wrong_argument = isinstance(error, ValueError) and not self._is_planning
            if is_a_wrong_argument:
                self._exit_with_error(CommandError(str(error)))
            traceback.print_exc()
            message = "the estimate failed, for the reason above. That is no fault of the script."
            self._exit_with_error(CommandError(message))

    def _exit_with_error(self, error: CommandError) -> NoReturn:
        """Have the command's process raise this error, and end the script at once."""

        def raise_error() -> NoReturn:
            raise error

        self._argument_watch.hint_at_misplaced()
        answer_and_exit(raise_error)


def _exit_with_rows(rows: list[Row]) -> NoReturn:
    """Send the command's process the plan, and end the script at once."""
    answer_and_exit(lambda: rows)


def _requested_world_size(options: Options) -> int | None:
    """Return the number of ranks that `--devices` and `--num-nodes` ask for, or None if neither was given."""
    if options.devices is None and options.num_nodes is None:
        return None
    return (options.devices or 1) * (options.num_nodes or 1)


def _installed_packages(unified_name: str, standalone_name: str) -> list[ModuleType]:
    """Import a part of the `lightning` package, and its standalone twin if that is installed."""
    packages = [importlib.import_module(unified_name)]
    if importlib.util.find_spec(standalone_name):
        packages.append(importlib.import_module(standalone_name))
    return packages
