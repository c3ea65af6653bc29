"""Running the user's script as `python` would, and telling how it has ended and whose fault that was."""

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

# The prefixes of our modules that pass the script's calls on to torch or to the system. An error in one of them is
# mostly that of the function which the script has called.
_PASSING_ON = (
    "lightning_memsize._compat.patching",
    "lightning_memsize.cli.script.set_up_mode",
    "lightning_memsize.cli.script.run",
    "lightning_memsize.cli.script.own_loop.loaders",
    "lightning_memsize.isolation.",
)
_LAUNCHERS = ("python", "torchrun", "srun", "deepspeed")


class Ending(NamedTuple):
    """How a script has ended without a plan."""

    description: str
    """The words that follow the script's name in a message, such as "raised KeyError ('lr')"."""
    is_normal: bool = False
    """The script has run to its end, or exited with status 0."""
    is_our_fault: bool = False
    """The script has failed with an error from this package."""


_NORMAL_ENDING = Ending("ended", is_normal=True)


def check_exists(options: Options) -> None:
    """Raise CommandError if the script's path is nothing that Python could run. A module's name is not checked."""
    if options.module:
        return
    path = Path(options.script).expanduser()
    if path.suffix == ".ipynb":
        raise CommandError(f"{path} is a notebook. Export it first: jupyter nbconvert --to script {path}")
    if path.is_dir() and not (path / "__main__.py").is_file():
        raise CommandError(f"{path} is a directory. Name the training script in it.")
    if not path.exists():
        message = f"The script {path} does not exist (working directory: {Path.cwd()})."
        if path.name.startswith(_LAUNCHERS) and not path.suffix:
            message += f" Leave out {path.name}, and name the script itself."
        raise CommandError(message)


def run(options: Options, on_end: Callable[[BaseException | None], object]) -> Ending:
    """Run the script, and return how it has ended. A script that is planned never gets that far: its process exits.

    As soon as the script is over, `on_end` is given what it has raised, or None after a normal end.
    """
    try:
        _run_as_main(options)
    except SystemExit as system_exit:
        on_end(system_exit if system_exit.code else None)
        return _ending_by_exit(system_exit.code)
    except BaseException as error:
        on_end(error)
        _print_from_the_script_down(error)
        return _ending_by_error(error)
    on_end(None)
    return _NORMAL_ENDING


def _run_as_main(options: Options) -> None:
    if options.module:
        sys.argv = [options.script, *options.arguments]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(options.script, run_name="__main__", alter_sys=True)
    else:
        path = os.path.expanduser(options.script)
        sys.argv = [path, *options.arguments]
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        runpy.run_path(os.path.abspath(path), run_name="__main__")


def _ending_by_exit(code: object) -> Ending:
    if not isinstance(code, int | None):
        return Ending(f"exited ({code})")
    if code:
        return Ending(f"exited with status {code}")
    return _NORMAL_ENDING


def _ending_by_error(error: BaseException) -> Ending:
    description = f"raised {type(error).__name__}"
    if first_line := str(error).strip().partition("\n")[0]:
        description += f" ({first_line})"
    return Ending(description, is_our_fault=_is_ours(error))


def _is_ours(error: BaseException) -> bool:
    """Return whether an error came from our code, or from torch's while ours was at work.

    The traceback is read from the innermost frame outwards. Frames of torch are skipped, and so are those of ours that
    only pass a call on. The first other frame decides.
    """
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    # The outermost frame is that of `run`, which is never at fault.
    calls = list(pairwise(modules))
    for caller, module in reversed(calls):
        if module.startswith("torch."):
            continue
        if module == __name__ or not module.startswith("lightning_memsize."):
            return False
        # A function that a patch has called stands in front of the one that the script meant to call.
        passes_call_on = module.startswith(_PASSING_ON) or caller == patching.__name__
        if not passes_call_on:
            return True
    return False


def _print_from_the_script_down(error: BaseException) -> None:
    """Print the traceback without the frames that have started the script."""
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        entry = entry.tb_next
    traceback.print_exception(type(error), error, entry)
