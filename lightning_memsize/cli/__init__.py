"""`lightning-memsize train.py`: run a script up to its `fit()`, print the plan, and exit without training."""

import signal
import sys
import traceback
from collections.abc import Sequence

from lightning_memsize.cli.options import CommandError, Options, parse
from lightning_memsize.cli.script import execution
from lightning_memsize.cli.terminal import ERROR, SIGNALLED, complain, exiting_on_signals
from lightning_memsize.report.progress import progress

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = parse(list(sys.argv[1:] if argv is None else argv))
    try:
        with exiting_on_signals():
            return _run(options)
    except KeyboardInterrupt:
        return SIGNALLED + signal.SIGINT
    except CommandError as error:
        complain(str(error))
    except Exception:
        # Python's own status for this is 1, which here means "does not fit".
        traceback.print_exc()
    return ERROR


def _run(options: Options) -> int:
    execution.check_exists(options)
    with progress("Loading torch and Lightning"):
        from lightning_memsize.cli.plan import check_options, show_plan
        from lightning_memsize.cli.script.sealed import rows_for_script

        check_options(options)
    return show_plan(rows_for_script(options), options)
