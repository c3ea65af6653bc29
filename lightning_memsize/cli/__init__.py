"""`lightning-memsize train.py`: run a script up to its `fit()`, print the plan, and exit without training."""

import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TextIO

from lightning_memsize.cli import script
from lightning_memsize.cli.options import CommandError, Options, parse
from lightning_memsize.cli.terminal import ERROR, INTERRUPTED, complain, reserve_stdout
from lightning_memsize.progress import progress

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Without `argv` this is the program itself, which ends the process once the plan is printed."""
    options = parse(list(sys.argv[1:] if argv is None else argv))
    stdout = reserve_stdout() if argv is None else sys.stdout
    try:
        with redirect_stdout(sys.stderr):
            return _run(options, stdout, owns_process=argv is None)
    except KeyboardInterrupt:
        return INTERRUPTED
    except CommandError as error:
        complain(str(error))
    except Exception:
        # Python's own status for this is 1, which here means "does not fit".
        traceback.print_exc()
    return ERROR


def _run(options: Options, stdout: TextIO, *, owns_process: bool) -> int:
    script.check_exists(options)
    if misplaced := script.misplaced_options(options):
        complain(f"passing {', '.join(misplaced)} to the script. Options of lightning-memsize go before its name.")
    with progress("Loading torch and Lightning"):
        from lightning_memsize.cli.interception import Interception
        from lightning_memsize.cli.plan import check_options

        check_options(options)
        interception = Interception(options, stdout, owns_process=owns_process)
    return interception.run_script()
