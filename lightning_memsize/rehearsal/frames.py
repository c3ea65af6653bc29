"""Finding the code that has called one of the rehearsal's replacements."""

import inspect
from types import FrameType


def caller_frame(depth: int) -> FrameType | None:
    """Return the frame that is `depth` calls above the function that asks, or None if the stack is not that deep.

    A depth of 1 gives that function's own caller. Moving a call of `caller_frame` into a helper changes its result.
    """
    frame = inspect.currentframe()
    for _ in range(depth + 1):
        if frame is None:
            return None
        frame = frame.f_back
    return frame


def reader_of(name: str) -> FrameType | None:
    """Return the frame above the calling method of this name, and above the properties that lead to that."""
    reader = caller_frame(1)
    while reader is not None and reader.f_code.co_name == name:
        reader = reader.f_back
    return reader
