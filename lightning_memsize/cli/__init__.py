"""`lightning-memsize train.py`: run a script up to where it would train, print the plan, and exit without training.

The command's own process parses the options (`options.py`) and describes the devices (`targets.py`). The script runs in
a sealed process (`script/`), which makes an estimate for each device and sends those back to be printed (`plan.py`).

This module and what it imports at its top load neither torch nor Lightning, so that `--help` answers at once.
"""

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
    if argv is None:
        argv = sys.argv[1:]
    options = parse(list(argv))
    try:
        with exiting_on_signals():
            return _run(options)
    except KeyboardInterrupt:
        return SIGNALLED + signal.SIGINT
    except CommandError as error:
        complain(str(error))
    except Exception:
        # Python's own status for an uncaught error is 1, which here means "does not fit".
        traceback.print_exc()
    return ERROR


def _run(options: Options) -> int:
    execution.check_exists(options)
    with progress("Loading torch and Lightning"):
        from lightning_memsize.cli.plan import check_options, show_plan
        from lightning_memsize.cli.script.sealed import rows_for_script

        check_options(options)
    return show_plan(rows_for_script(options), options)
