"""Printing the start of a report from the process that plans, while the slower parts are still being worked out."""

from contextlib import suppress

from lightning_memsize.isolation.channel import in_users_process
from lightning_memsize.records.figures import Figures
from lightning_memsize.report import printing
from lightning_memsize.report.progress import progress_paused


class EarlyReport:
    """The lines of one report that the user has seen so far. Whoever prints the whole report leaves those out."""

    def __init__(self) -> None:
        self.line_count = 0

    def show(self, estimate: Figures) -> None:
        """Print whatever is new of the verdict, the figures and the advice. An error is left to the last printing."""
        with suppress(Exception), progress_paused():
            self.line_count = in_users_process(_print_from, estimate, self.line_count)


def _print_from(estimate: Figures, line_count: int) -> int:
    with progress_paused():
        return printing.show_start(estimate, skipped_lines=line_count)
