"""Run the user's script as `python` would, and say plainly why it never came to train."""

import os
import runpy
import sys
import traceback
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from lightning_memsize._compat import patching
from lightning_memsize.cli.options import CommandError, Options

# Errors in these are mostly those of the function that the script has called.
_PASSING_ON = (
    "lightning_memsize._compat.patching",
    "lightning_memsize.cli.script.set_up_mode",
    "lightning_memsize.cli.script.run",
    "lightning_memsize.cli.script.own_loop.batches",
    "lightning_memsize.isolation.",
)


class Ending(NamedTuple):
    how: str
    is_our_fault: bool = False


def check_exists(options: Options) -> None:
    if options.module:
        return
    path = Path(options.script).expanduser()
    if path.suffix == ".ipynb":
        raise CommandError(f"{path} is a notebook. Export it first: jupyter nbconvert --to script {path}")
    if path.is_dir() and not (path / "__main__.py").is_file():
        raise CommandError(f"{path} is a directory. Name the training script in it.")
    if not path.exists():
        launcher = path.name.startswith(("python", "torchrun", "srun", "deepspeed")) and not path.suffix
        hint = f" Leave out {path.name}, and name the script itself." if launcher else ""
        raise CommandError(f"The script {path} does not exist (working directory: {Path.cwd()}).{hint}")


def run(options: Options, on_end: Callable[[BaseException | None], object]) -> Ending:
    """Run the script to its end, which a plan keeps it from reaching. `on_end` is given what it raised, if anything."""
    script = options.script if options.module else os.path.expanduser(options.script)
    sys.argv = [script, *options.arguments]
    sys.path.insert(0, os.getcwd() if options.module else os.path.dirname(os.path.realpath(script)))
    try:
        if options.module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(script), run_name="__main__")
    except SystemExit as exit_:
        on_end(exit_ if exit_.code else None)
        if isinstance(exit_.code, int | None):
            return Ending(f"exited with status {exit_.code}" if exit_.code else "ended")
        return Ending(f"exited ({exit_.code})")
    except BaseException as error:
        on_end(error)
        _print_from_the_script_down(error)
        first_line = str(error).strip().partition("\n")[0]
        return Ending(f"raised {type(error).__name__}" + (f" ({first_line})" if first_line else ""), _is_ours(error))
    on_end(None)
    return Ending("ended")


def _is_ours(error: BaseException) -> bool:
    """Whether it came from our code, or from torch's while ours was at work, and not from a call that we passed on."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, module in reversed(list(pairwise(["", *modules]))):
        if module.startswith("lightning_memsize.") and module != __name__:
            # A function that a patch has called stands in front of the one that the script meant to call.
            passes_calls_on = module.startswith(_PASSING_ON) or caller == patching.__name__
            if not passes_calls_on:
                return True
        elif not module.startswith("torch."):
            return False
    return False


def _print_from_the_script_down(error: BaseException) -> None:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
