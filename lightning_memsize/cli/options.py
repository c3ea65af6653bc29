"""The command's options. This file imports neither torch nor Lightning, so that `--help` answers at once."""

import argparse
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lightning_memsize.records.trace import STAGES, Stage
from lightning_memsize.units import Budget, parse_budget

_EPILOG = """\
Options go before the script. Everything after it is the script's own.

examples:
  lightning-memsize train.py --lr 3e-4
  lightning-memsize --gpu L4,A100-40GB,H100 --devices 8 --strategy fsdp train.py
  lightning-memsize --gpu H100 --json main.py fit --config config.yaml

exit status:
  0  fits (on every GPU that was named)
  1  does not fit
  2  an error, or a partial estimate that cannot tell
"""
KEEP_WRITES = (
    "The script's writes are thrown away, and programs that it starts can neither see them nor write. "
    "If its set-up must really write, pass --keep-writes."
)
"""The hint that follows an error which the script might not have met if its writes had been real."""


class CommandError(Exception):
    """The command cannot go on. The message says why and what to do, so no traceback is printed."""


@dataclass(frozen=True)
class Options:
    """The parsed command line. The help texts in `parser` describe the fields, and None leaves one to the script."""

    script: str
    """The script's path, or the name of a module if `module` is set."""
    arguments: list[str]
    """Everything after the script's name, which is passed on to the script."""
    module: bool
    gpus: list[str]
    """The names of the devices to plan for, which may include "cpu". The list is empty if none was named."""
    devices: int | None
    num_nodes: int | None
    strategy: str | None
    precision: str | None
    batch_size: int | None
    budget: Budget | None
    stage: Stage | None
    layers: int
    """The depth of the per-layer table. At depth 0 there is no table."""
    formulas: bool
    advice: bool
    table: bool
    plot: Path | None
    snapshot: Path | None
    json: bool
    keep_writes: bool
    time_limit: float | None


def parse(argv: list[str]) -> Options:
    """Return the options on a command line. After `--help` or a usage error, argparse raises SystemExit."""
    command_parser = parser()
    values = vars(command_parser.parse_args(argv))
    script_and_arguments = values.pop("command")
    # argparse keeps a "--" that stands before a remainder.
    if script_and_arguments[:1] == ["--"]:
        script_and_arguments = script_and_arguments[1:]
    if not script_and_arguments or not script_and_arguments[0]:
        command_parser.error("name the training script, as in: lightning-memsize train.py")
    script, *arguments = script_and_arguments
    return Options(script=script, arguments=arguments, **values)


def parser() -> argparse.ArgumentParser:
    """Build the parser of the command line."""
    command = argparse.ArgumentParser(
        prog="lightning-memsize",
        usage="%(prog)s [options] script.py [its arguments]",
        description="Run a script up to its fit() or its own training loop, print the memory that\n"
        "each device will need, and exit without training.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    command.add_argument(
        "--keep-writes",
        "--keep_writes",
        action="store_true",
        help="let the script's set-up really write files (default: its writes are thrown away)",
    )
    command.add_argument(
        "--time-limit",
        "--time_limit",
        metavar="SECONDS",
        type=_seconds,
        help="stop planning after this long, and show what is known; the script's set-up does not count",
    )
    command.add_argument("-m", dest="module", action="store_true", help="the script is a module, as with python -m")
    _add_what_to_plan_for(command)
    _add_what_to_show(command)
    return command


def _add_what_to_plan_for(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("what to plan for (default: what the script asks for)").add_argument
    add(
        "--gpu",
        "--device",
        dest="gpus",
        metavar="NAME",
        type=_names,
        action="extend",
        default=[],
        help="a GPU such as A100-80GB, or cpu or cuda:0; give several, with commas or by repeating, to compare them",
    )
    add("--devices", metavar="N", type=_positive, help="devices on each node")
    add("--num-nodes", "--num_nodes", metavar="N", type=_positive, help="nodes")
    add("--strategy", metavar="NAME", type=str.lower, help="as Trainer takes it: ddp, fsdp, deepspeed_stage_2, ...")
    add("--precision", metavar="NAME", type=str.lower, help="as Trainer takes it: 32-true, bf16-mixed, bf16-true, ...")
    add("--batch-size", "--batch_size", metavar="N", type=_positive, help="samples on each device")
    add("--budget", metavar="SIZE", type=_budget, help="such as 20GiB or 90%% (default: what the device has free)")
    add("--stage", choices=STAGES, help="the Trainer call to stop at; earlier calls are skipped")


def _add_what_to_show(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("what to show").add_argument
    add("--layers", metavar="DEPTH", type=_whole_number, default=0, help="a per-layer table, and the largest tensors")
    add("--formulas", action="store_true", help="the rules of thumb, beside the traced peak")
    add("--advice", action="store_true", help="what would save memory, even if the run fits")
    add("--table", action="store_true", help="the largest batch and sample, and the fewest devices, also for one GPU")
    add("--plot", metavar="FILE", type=_absolute_path, help="save a picture of one step (.png, .svg, .pdf)")
    add("--snapshot", metavar="FILE", type=_absolute_path, help="save the allocations for pytorch.org/memory_viz")
    add("--json", action="store_true", help="print Estimate.to_dict() alone on stdout; a list for several GPUs")


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise argparse.ArgumentTypeError("needs a name, such as A100-80GB")
    return names


def _whole_number(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number, such as 2, and got {text!r}")
    return int(text)


def _positive(text: str) -> int:
    number = _whole_number(text)
    if number == 0:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def _seconds(text: str) -> float:
    with suppress(ValueError):
        seconds = float(text.strip().removesuffix("s"))
        if seconds > 0:
            return seconds
    raise argparse.ArgumentTypeError(f"needs a number of seconds above 0, such as 60, and got {text!r}")


def _budget(text: str) -> Budget:
    try:
        return parse_budget(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _absolute_path(text: str) -> Path:
    """Return the path as an absolute one, because the script may change directory."""
    return Path(text).expanduser().absolute()
