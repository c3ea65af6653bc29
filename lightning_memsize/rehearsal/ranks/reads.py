"""Noticing that the user's code asks which rank it is, and so may need other memory on another."""

from types import FrameType

from lightning_memsize._compat.origins import Origin, origin_of
from lightning_memsize.records.trace import Trace

# Code that asks for its rank's number is rehearsed as so many of the first ranks, and as the last.
_FIRST_RANKS = 8


class RankReads:
    """Adds to a trace's `other_ranks` those that the user's code could tell from the first."""

    def __init__(self, trace: Trace, world_size: int) -> None:
        self._trace = trace
        self._world_size = world_size

    def note_whether_first(self, reader: FrameType | None) -> None:
        """Record that a frame has asked whether this is rank 0. All other ranks get the same answer."""
        if self._world_size > 1 and is_users(reader):
            self._trace.other_ranks.add(self._world_size - 1)

    def note_number(self, reader: FrameType | None) -> None:
        """Record that a frame has asked for the rank's number."""
        self.note_whether_first(reader)
        if is_users(reader):
            self._trace.other_ranks.update(range(1, min(self._world_size, _FIRST_RANKS)))


def is_users(frame: FrameType | None) -> bool:
    """Return whether a frame is of anyone's code but torch's, Lightning's and this package's."""
    return frame is not None and origin_of(frame.f_code.co_filename) in (Origin.USER, Origin.LIBRARY)
