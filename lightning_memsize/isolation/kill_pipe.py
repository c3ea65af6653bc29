"""The pipe by which a child and all that it has started are killed, when their parent is done with them or dies."""

import os
import select
import signal
import sys
from threading import Thread


class Lifeline:
    """The parent's side of that pipe. The child's process group is killed once `childs_end` can be read.

    The parent keeps both ends open. Linux ties the signal to the open end and not to a process, so the group is still
    killed after the child itself has crashed.
    """

    def __init__(self) -> None:
        self.childs_end, self.parents_end = os.pipe()
        self.is_cut = False
        self._parent = os.getpid()

    def cut(self) -> None:
        if self.is_cut:
            return
        self.is_cut = True
        # Closing is not enough while another thread's fork holds this end too.
        if os.getpid() == self._parent:
            os.write(self.parents_end, b"\0")
        os.close(self.parents_end)
        os.close(self.childs_end)


def hold_lifeline(descriptor: int) -> None:
    """In the child, have this process's group killed as soon as the lifeline is cut or the parent dies."""
    if sys.platform != "linux":
        Thread(target=_kill_group_at_end_of, args=(descriptor,), daemon=True).start()
        return
    import fcntl

    fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    closing = select.poll()
    closing.register(descriptor)
    if closing.poll(0):
        os._exit(1)


def _kill_group_at_end_of(descriptor: int) -> None:
    os.read(descriptor, 1)
    os.killpg(0, signal.SIGKILL)
