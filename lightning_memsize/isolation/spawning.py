"""Starting a child as a new Python process, where no fork can be had. It is sent a pickle of what it works on."""

import multiprocessing.connection
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from typing import Any

from lightning_memsize.isolation import windows
from lightning_memsize.isolation.child import Child
from lightning_memsize.isolation.forking import handled_signals
from lightning_memsize.isolation.kill_pipe import Lifeline

# The package is imported only once the child has the parent's search path, which need not be a new process's own.
# That takes seconds, so the signals that the parent handles are ignored before it.
_PROGRAM = """
import signal, sys
for number in sys.argv[3].split():
    signal.signal(int(number), signal.SIG_IGN)
if hasattr(signal, "SIGCHLD"):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
sys.path[:] = sys.argv[4:]
from lightning_memsize.isolation.sealed import serve_in_new_process
serve_in_new_process(int(sys.argv[1]), int(sys.argv[2]))
"""
_LONGEST_EXIT_SECONDS = 5.0


def spawn(*, keeps_terminal: bool) -> Child:
    ours, theirs = multiprocessing.connection.Pipe()
    with theirs:
        return Child(_Spawned(theirs.fileno(), keeps_terminal), ours, may_idle=keeps_terminal)


def connection_from(handle: int) -> Any:
    """In the child, open the end of the pipe that it was given."""
    if sys.platform == "win32":
        return multiprocessing.connection.PipeConnection(handle)
    return multiprocessing.connection.Connection(handle)


class _Spawned:
    def __init__(self, handle: int, keeps_terminal: bool) -> None:
        self._lifeline = ExitStack()
        stream = None if keeps_terminal else subprocess.DEVNULL
        options: dict[str, Any] = {"stdin": stream, "stdout": stream, "stderr": stream}
        if not keeps_terminal:
            options["env"] = {**os.environ, "CUDA_VISIBLE_DEVICES": "-1"}
        if sys.platform == "win32":
            os.set_handle_inheritable(handle, True)
            options["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
            self._popen = _start(handle, -1, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP, **options)
            self._lifeline.callback(windows.kill_with_this_process(self._popen).close)
        else:
            lifeline = Lifeline()
            self._lifeline.callback(lifeline.cut)
            passed = (handle, lifeline.childs_end)
            try:
                self._popen = _start(*passed, pass_fds=passed, start_new_session=True, **options)
            except BaseException:
                lifeline.cut()
                raise
        self.pid = self._popen.pid

    def poll(self) -> int | None:
        return self._popen.poll()

    def end(self) -> None:
        if sys.platform != "win32" and self.poll() is None:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        self._lifeline.close()
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(_LONGEST_EXIT_SECONDS)


def _start(handle: int, lifeline: int, **options: Any) -> "subprocess.Popen[bytes]":
    search_path = [os.fspath(entry) for entry in sys.path]
    ignored = " ".join(map(str, handled_signals()))
    arguments = [str(handle), str(lifeline), ignored, *search_path]
    return subprocess.Popen([sys.executable, "-c", _PROGRAM, *arguments], **options)
