"""Catch the script's Trainer as it is built, and end the script where training would start."""

import functools
import importlib
import importlib.util
import inspect
import linecache
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any, NoReturn, TextIO

from lightning_memsize._compat.lightning_script import (
    deepspeed_strategy_without_deepspeed,
    hardware_arguments_rewritten,
    run_exit_handlers,
)
from lightning_memsize.cli import script
from lightning_memsize.cli.fake_hardware import fake_hardware_arguments
from lightning_memsize.cli.hardware import Hardware, hardware_of
from lightning_memsize.cli.options import CommandError, Options
from lightning_memsize.cli.plan import plan
from lightning_memsize.cli.terminal import ERROR, INTERRUPTED, complain
from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import patch
from lightning_memsize.records.trace import STAGES, Stage


class _Stop(BaseException):
    """Unwinds the script, past its ``except Exception``, when the process is not ours to end."""


class Interception:
    def __init__(self, options: Options, stdout: TextIO, *, owns_process: bool) -> None:
        self._options = options
        self._stdout = stdout
        self._owns_process = owns_process
        names = ["lightning.pytorch", *(["pytorch_lightning"] if importlib.util.find_spec("pytorch_lightning") else [])]
        self._packages = [importlib.import_module(name) for name in names]
        self._planning = False
        self._status: int | None = None
        self._entered: Stage | None = None
        self._skipped: list[Stage] = []

    def run_script(self) -> int:
        with ExitStack() as patches, suppress(_Stop), warnings.catch_warnings():
            # True of the fake hardware only.
            warnings.filterwarnings("ignore", ".PU available but not used")
            for package in self._packages:
                self._patch(package, patches)
            ending = script.run(self._options)
        if self._status is not None:
            return self._status
        raise CommandError(f"{self._options.script} {ending} {self._why_no_plan(ending)}")

    def _why_no_plan(self, ending: str) -> str:
        if self._entered:
            caught = " The script must have caught an error from it." if ending == "ended" else ""
            return f"before Trainer.{self._entered}() had finished its setup.{caught}"
        call = f"Trainer.{self._options.stage or 'fit'}()."
        place = f"without calling {call}" if ending == "ended" else f"before calling {call}"
        if self._skipped:
            return (
                f"{place} Its {self._skipped[0]}() was skipped, with no results: --stage {self._skipped[0]} plans it."
            )
        if ending == "ended":
            return f"{place} Check its arguments. For Fabric or a loop of your own, use lightning_memsize.estimate()."
        if "CUDA" in ending or "NVIDIA" in ending:
            return f"{place} Until then it runs on this machine, so leave moving to the GPU to the Trainer."
        return place

    def _patch(self, package: ModuleType, patches: ExitStack) -> None:
        patches.enter_context(hardware_arguments_rewritten(package, functools.partial(self._rewrite, package)))
        patches.enter_context(deepspeed_strategy_without_deepspeed(package))
        for stage in STAGES:
            call = functools.partial(self._call_or_skip, stage)
            patches.enter_context(patch(Effect.SCRIPT_TRAINER, package.Trainer, stage, call))
        # Its banners ("GPU available: False") would describe the fake hardware, not the run.
        banners = logging.getLogger(f"{package.__name__}.utilities.rank_zero")
        patches.callback(banners.setLevel, banners.level)
        banners.setLevel(logging.WARNING)

    def _rewrite(self, package: ModuleType, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._planning:
            return arguments
        try:
            hardware = hardware_of(arguments, self._options, package)
        except (CommandError, ValueError) as error:
            complain(str(error))
            self._finish(ERROR)
        return fake_hardware_arguments(arguments, hardware, package, functools.partial(self._plan, hardware))

    def _call_or_skip(self, stage: Stage, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._status is not None:
            raise _Stop
        wanted = self._options.stage or ("fit" if stage in ("validate", "test") and _fit_comes_later() else stage)
        if self._planning or stage == wanted:
            self._entered = stage
            return method(*args, **kwargs)
        self._skipped.append(stage)
        return {"fit": None, "predict": []}.get(stage, [{}])

    def _plan(self, hardware: Hardware, trainer: Any, callback: Any) -> NoReturn:
        self._planning = True
        try:
            status = plan(trainer, hardware, callback, self._options, self._stdout)
        except KeyboardInterrupt:
            status = INTERRUPTED
        except CommandError as error:
            complain(str(error))
            status = ERROR
        except Exception:
            traceback.print_exc()
            complain("the estimate failed, for the reason above.")
            status = ERROR
        finally:
            self._planning = False
        self._finish(status)

    def _finish(self, status: int) -> NoReturn:
        """End the script at once. Unwinding would run its ``finally: trainer.save_checkpoint(...)`` over a real one."""
        self._status = status
        if not self._owns_process:
            raise _Stop
        try:
            run_exit_handlers()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)  # Effect.OWN_PROCESS


def _fit_comes_later() -> bool:
    """Whether the file that made this Trainer call goes on to call fit(), as after measuring a baseline."""
    frames = ((frame, frame.frame.f_globals.get("__name__", "").partition(".")[0]) for frame in inspect.stack(0))
    caller, package = next(pair for pair in frames if pair[1] != "lightning_memsize")
    if package in ("lightning", "pytorch_lightning"):
        return False
    return any(".fit(" in line.partition("#")[0] for line in linecache.getlines(caller.filename)[caller.lineno :])
