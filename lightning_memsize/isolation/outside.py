"""Stops a rehearsal before it reaches a socket, another process, the keyboard, or a file past `files.py`."""

import bdb
import functools
import multiprocessing.connection
import multiprocessing.process
import multiprocessing.queues
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_memsize.isolation.files import WRITE_FLAGS
from lightning_memsize.isolation.state import Escape, fenced_patch, flags, refuse
from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import ignore, patches

_NETWORK, _PROCESS, _FILE = "uses the network", "starts or signals a process", "changes a file"
_SOCKET_CALLS = ("bind", "connect", "sendto", "sendmsg", "getaddrinfo", "gethostbyname", "gethostbyaddr", "getnameinfo")
_PROCESS_CALLS = ("system", "exec", "fork", "forkpty", "posix_spawn", "spawn", "startfile", "kill", "killpg")
_FILE_CALLS = ("mkdir", "remove", "rename", "rmdir", "truncate", "link", "symlink", "chmod", "chown", "utime")
# By the name of Python's audit event.
_ACTS = {
    **{f"socket.{name}": _NETWORK for name in _SOCKET_CALLS},
    **{f"os.{name}": _PROCESS for name in _PROCESS_CALLS},
    **dict.fromkeys(("subprocess.Popen", "_winapi.CreateProcess", "webbrowser.open", "signal.pthread_kill"), _PROCESS),
    **{f"os.{name}": _FILE for name in _FILE_CALLS},
    "open": _FILE,
    "os.chdir": "changes the working directory",
    "sqlite3.connect": "opens a database",
    "builtins.input": "waits for input",
}
TRACKERS = ("wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "tensorboardX")
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd", "pudb")


def _audit(event: str, args: tuple[Any, ...]) -> None:
    # The hook outlives this module's globals at exit.
    if not _ACTS or event not in _ACTS or not flags.fenced:
        return
    if event != "open" or (args[2] & WRITE_FLAGS and not isinstance(args[0], int)):
        raise Escape(_ACTS[event])


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)  # Effect.AUDIT_HOOK


@contextmanager
def no_way_out() -> Iterator[None]:
    _listen()
    connection = multiprocessing.connection.Connection
    # Python has no audit event for what is open already, nor for a process that is spawned.
    places: dict[tuple[Any, str], Callable[..., Any]] = {
        **{(socket.socket, name): refuse(_NETWORK) for name in ("send", "sendall", "recv", "recv_into")},
        **{(connection, name): refuse("talks to another process") for name in ("send", "send_bytes", "recv")},
        (multiprocessing.process.BaseProcess, "start"): refuse(_PROCESS),
        (multiprocessing.queues.Queue, "put"): ignore,
        (multiprocessing.queues.JoinableQueue, "put"): ignore,
        (multiprocessing.queues.Queue, "get"): refuse("waits for another process"),
        (bdb.Bdb, "set_trace"): ignore,
        (sys, "breakpointhook"): ignore,
    }
    if ssl := sys.modules.get("ssl"):
        places |= {(ssl.SSLSocket, name): refuse(_NETWORK) for name in ("send", "write", "read")}
    if asyncio := sys.modules.get("asyncio"):
        places[asyncio.BaseEventLoop, "call_soon_threadsafe"] = refuse("hands work to an event loop")
    for tracker in filter(None, map(sys.modules.get, TRACKERS)):
        for owner in filter(None, (tracker, vars(tracker).get("Run"))):
            calls = (name for name, value in vars(owner).items() if callable(value) and not isinstance(value, type))
            places |= {(owner, name): ignore for name in calls if name.startswith(("log", "watch", "save", "alert"))}
    with patches(Effect.NO_WAY_OUT, places, fenced_patch), _own_environment(), ExitStack() as stack:
        tracer = sys.gettrace()
        if str(getattr(tracer, "__module__", "")).startswith(_DEBUGGERS):
            stack.callback(sys.settrace, tracer)
            sys.settrace(None)
        yield


@contextmanager
def _own_environment() -> Iterator[None]:
    """Put back the environment variables that this thread sets."""
    before: dict[str, str | None] = {}

    def noting(original: Callable[..., None], environment: Any, name: str, *value: str) -> None:
        before.setdefault(name, os.environ.get(name))
        original(environment, name, *value)

    places = {(type(os.environ), name): noting for name in ("__setitem__", "__delitem__")}
    try:
        with patches(Effect.NO_WAY_OUT, places, fenced_patch):
            yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
