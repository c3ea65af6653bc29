"""Running the script in a sealed process, from its first line on, and getting its plan back."""

import sys
from dataclasses import replace
from functools import partial

from lightning_memsize.cli.options import CommandError, Options
from lightning_memsize.cli.plan import Row
from lightning_memsize.cli.script.interception import plan_script
from lightning_memsize.cli.targets import Targets, distinct_devices
from lightning_memsize.isolation.access import Access, download_caches, download_caches_made
from lightning_memsize.isolation.child import ChildFailed
from lightning_memsize.isolation.sealed import run_sealed
from lightning_memsize.rehearsal.rehearse import preload


def rows_for_script(options: Options) -> list[Row]:
    """Return a row for each named device, or one row for the script's own device if none is named.

    One run of the script usually gives every row. If the script might do something else on another device, that run
    gives only the first row, and the script is run again for each of the other devices.
    """
    names = distinct_devices(options.gpus)
    if len(names) > 1:
        options = replace(options, table=True)
    with download_caches_made():
        rows = _run_script_once(options, names)
        remaining_names = names[len(rows) :]
        for name in remaining_names:
            rows += _run_script_once(options, [name])
    return rows


def _run_script_once(options: Options, names: list[str]) -> list[Row]:
    access = Access(network=True, folders=download_caches(), writes_anywhere=options.keep_writes, is_a_script=True)
    targets = Targets(options, names)
    preload()
    # A fork would write what is buffered a second time.
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        return run_sealed(partial(plan_script, options, targets), access)
    except ChildFailed as error:
        raise CommandError(f"{options.script} could not be planned: {error}.") from None
