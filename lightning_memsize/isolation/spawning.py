"""This module starts a child as a new Python process, where a fork is not possible.

Such a child has none of the user's objects, so `sealed.py` sends it a pickle of those that it works on.
"""

import multiprocessing.connection
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from typing import Any

from lightning_memsize.isolation import windows
from lightning_memsize.isolation.child import LONGEST_EXIT_SECONDS, Child, handled_signals
from lightning_memsize.isolation.kill_pipe import KillPipe

# The child's program, whose arguments are the parent's `sys.path`. The package is imported only once the child has
# that search path, which need not be a new process's own. The import takes seconds, so the signals that the parent
# handles are ignored before it. The garbage collector would only slow it down.
_PROGRAM = """
import gc, signal, sys
for number in {ignored_signals}:
    signal.signal(number, signal.SIG_IGN)
if hasattr(signal, "SIGCHLD"):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
sys.path[:] = sys.argv[1:]
gc.disable()
from lightning_memsize.isolation.sealed import serve_in_new_process
gc.freeze()
gc.enable()
serve_in_new_process({connection_handle}, {kill_pipe_end})
"""


def spawn(*, keeps_terminal: bool) -> Child:
    """Start a new Python process that runs `sealed.serve_in_new_process`, and return it.

    A child that `keeps_terminal` shares this process's standard streams and environment, and is never taken for
    stalled. Any other child has the null device for its streams, and sees no GPU.
    """
    parent_connection, child_connection = multiprocessing.connection.Pipe()
    with child_connection:
        process = _SpawnedProcess(child_connection.fileno(), keeps_terminal)
        return Child(process, parent_connection, may_idle=keeps_terminal)


def connection_from(handle: int) -> Any:
    """In the child, open the connection to the parent from the handle or descriptor that the child was given."""
    if sys.platform == "win32":
        return multiprocessing.connection.PipeConnection(handle)
    return multiprocessing.connection.Connection(handle)


class _SpawnedProcess:
    """The `ProcessHandle` of a new Python process, which the constructor starts."""

    def __init__(self, connection_handle: int, keeps_terminal: bool) -> None:
        self._kill_on_close = ExitStack()
        """Closing this stack kills the child and all that it has started. So does the death of this process."""
        stream = None if keeps_terminal else subprocess.DEVNULL
        options: dict[str, Any] = {"stdin": stream, "stdout": stream, "stderr": stream}
        options["env"] = _environment(keeps_terminal)
        if sys.platform == "win32":
            os.set_handle_inheritable(connection_handle, True)
            options["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [connection_handle]})
            options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
            self._popen = _start_python(connection_handle, None, options)
            job_object = windows.kill_with_this_process(self._popen)
            self._kill_on_close.callback(job_object.close)
        else:
            kill_pipe = KillPipe()
            self._kill_on_close.callback(kill_pipe.trigger)
            options["pass_fds"] = (connection_handle, kill_pipe.child_end)
            options["start_new_session"] = True
            try:
                self._popen = _start_python(connection_handle, kill_pipe.child_end, options)
            except BaseException:
                kill_pipe.trigger()
                raise
        self.pid = self._popen.pid

    def poll(self) -> int | None:
        return self._popen.poll()

    def kill(self) -> None:
        if sys.platform != "win32" and self.poll() is None:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        self._kill_on_close.close()
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(LONGEST_EXIT_SECONDS)


def _environment(keeps_terminal: bool) -> dict[str, str]:
    """Return the variables of a new child."""
    if not keeps_terminal:
        return {**os.environ, "CUDA_VISIBLE_DEVICES": "-1"}
    if sys.platform == "darwin":
        # A script's process forks at its loop, where backward asks for the MPS device. Objective-C would abort a fork
        # that is the first to use one of its classes, and reads this variable only when a process starts.
        return {**os.environ, "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES"}
    return dict(os.environ)


def _start_python(
    connection_handle: int, kill_pipe_end: int | None, popen_options: dict[str, Any]
) -> "subprocess.Popen[bytes]":
    search_path = [os.fspath(folder) for folder in sys.path]
    program = _PROGRAM.format(
        ignored_signals=handled_signals(), connection_handle=connection_handle, kill_pipe_end=kill_pipe_end
    )
    return subprocess.Popen([sys.executable, "-c", program, *search_path], **popen_options)
