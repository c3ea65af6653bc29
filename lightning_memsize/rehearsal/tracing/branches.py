"""The branches that a step takes on values which depend on the weights, such as `if loss > 1`."""

import torch


class Branches:
    """Collects the lines at which a step reads a single truth value from placeholders, and can answer the opposite.

    Only a line's first answer in each batch is turned round, so that a loop which waits for a value still ends.
    """

    def __init__(self, *, takes_the_other: bool) -> None:
        self.lines: list[str] = []
        """The ``file:line`` of each branch, in the order in which they were first reached."""
        self._takes_the_other = takes_the_other
        self._lines_of_batch: set[str] = set()

    def start_batch(self) -> None:
        """Have each line's next answer count as its first."""
        self._lines_of_batch.clear()

    def answer(self, truth: torch.Tensor, line: str) -> torch.Tensor:
        """Return what this line is to be told, given the truth value that the placeholders lead to."""
        if line not in self.lines:
            self.lines.append(line)
        is_first = line not in self._lines_of_batch
        self._lines_of_batch.add(line)
        return ~truth if self._takes_the_other and is_first else truth
