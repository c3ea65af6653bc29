"""The command's options. This file imports neither torch nor Lightning, so that `--help` answers at once."""

import argparse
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


class CommandError(Exception):
    """The command cannot go on. The message says why and what to do, so it needs no traceback."""


@dataclass(frozen=True)
class Options:
    script: str
    arguments: list[str]
    module: bool
    gpus: list[str]
    devices: int | None
    num_nodes: int | None
    strategy: str | None
    precision: str | None
    batch_size: int | None
    budget: Budget | None
    stage: Stage | None
    layers: int
    formulas: bool
    advice: bool
    table: bool
    plot: Path | None
    json: bool
    keep_writes: bool


def parse(argv: list[str]) -> Options:
    values = vars(parser().parse_args(argv))
    command = values.pop("command")
    # argparse keeps a "--" that stands before a remainder.
    script, *arguments = (command[1:] if command[:1] == ["--"] else command) or [""]
    if not script:
        parser().error("name the training script, as in: lightning-memsize train.py")
    return Options(script=script, arguments=arguments, **values)


def parser() -> argparse.ArgumentParser:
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
    command.add_argument("-m", dest="module", action="store_true", help="the script is a module, as with python -m")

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

    add = command.add_argument_group("what to show").add_argument
    add("--layers", metavar="DEPTH", type=_depth, default=0, help="a per-layer table, and the largest tensors")
    add("--formulas", action="store_true", help="the rules of thumb, beside the traced peak")
    add("--advice", action="store_true", help="what would save memory, even if the run fits")
    add("--table", action="store_true", help="the largest batch and sample, and the fewest devices, also for one GPU")
    add("--plot", metavar="FILE", type=_path, help="save a picture of one step (.png, .svg, .pdf)")
    add("--json", action="store_true", help="print Estimate.to_dict() alone on stdout; a list for several GPUs")
    return command


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise argparse.ArgumentTypeError("needs a name, such as A100-80GB")
    return names


def _depth(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number, such as 2, and got {text!r}")
    return int(text)


def _positive(text: str) -> int:
    if not (number := _depth(text)):
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def _budget(text: str) -> Budget:
    try:
        return parse_budget(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _path(text: str) -> Path:
    """An absolute path, because the script may change directory."""
    return Path(text).expanduser().absolute()
