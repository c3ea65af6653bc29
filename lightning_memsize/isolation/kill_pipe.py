"""This module kills a child and all that it has started, when their parent is done with them or dies.

The parent holds the writing end of a pipe, and the child arranges for its process group to be killed as soon as the
reading end can be read. That is the case after the parent has written a byte, and also after the parent has died,
since the kernel then closes the writing end. Windows uses a job object instead (see `windows.py`).
"""

import os
import select
import signal
import sys
from threading import Thread


class KillPipe:
    """The parent's side of the pipe that kills a child's process group.

    The parent keeps both ends open. Linux attaches the signal to the open end and not to a process, so the group is
    still killed after the child itself has crashed.
    """

    def __init__(self) -> None:
        self.child_end, self.parent_end = os.pipe()
        self.is_triggered = False
        self._parent_pid = os.getpid()

    def trigger(self) -> None:
        """Have the child's group killed, and close the pipe. In a fork of the parent, only close the fork's ends."""
        if self.is_triggered:
            return
        self.is_triggered = True
        # Closing is not enough while another thread's fork holds the writing end too.
        if os.getpid() == self._parent_pid:
            os.write(self.parent_end, b"\0")
        os.close(self.parent_end)
        os.close(self.child_end)


def arm_kill_pipe(child_end: int) -> None:
    """In the child, have this process's group killed as soon as the pipe is triggered or the parent dies.

    The child must already lead its own process group.
    """
    if sys.platform != "linux":
        Thread(target=_kill_group_when_readable, args=(child_end,), daemon=True).start()
        return
    import fcntl

    # Ask for signal-driven input, with SIGKILL as the signal. A negative owner is a process group.
    fcntl.fcntl(child_end, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(child_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(child_end, fcntl.F_SETFL, os.O_ASYNC)
    # No signal comes if the pipe was triggered, or the parent died, before those calls.
    poller = select.poll()
    poller.register(child_end)
    if poller.poll(0):
        os._exit(1)


def _kill_group_when_readable(child_end: int) -> None:
    os.read(child_end, 1)
    os.killpg(0, signal.SIGKILL)  # Group 0 is the caller's own.
