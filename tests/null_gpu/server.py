"""Calls functions on a new emulated device each, in forks of one process that has imported torch already."""

import gc
import importlib
import multiprocessing.connection
import os
import socket
import subprocess
import sys
import traceback

from tests.null_gpu import library

PRELOADED = ("torch", "torch._dynamo", "lightning.pytorch", "pytorch_lightning", "torch.distributed.fsdp")


class Emulator:
    def __init__(self, *modules):
        """`modules` are imported once for all calls, and so must not start CUDA."""
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-m", __name__, str(theirs.fileno()), *modules]
        with theirs:
            options = {"env": library.environment(), "cwd": library.HERE.parents[1], "pass_fds": [theirs.fileno()]}
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
        self._connection = multiprocessing.connection.Connection(ours.detach())

    def call(self, function, *args, **device):
        """`function(*args)`, all of which must pickle, on a device with these `library.settings`."""
        self._connection.send(library.settings(**device))
        self._connection.send((function, args))
        answers = list(iter(self._connection.recv, None))
        succeeded, result = answers[0]
        if not succeeded:
            raise RuntimeError(f"On the emulated GPU: {result}")
        return result

    def close(self):
        self._connection.close()
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def _serve(connection, modules):
    for name in (*PRELOADED, *modules):
        importlib.import_module(name)
    gc.freeze()  # Or each child's first collection would copy every page.
    while True:
        try:
            os.environ.update(connection.recv())
        except EOFError:
            os._exit(0)
        if not (child := os.fork()):
            _answer(connection)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            connection.send((False, f"the process ended with status {status}"))
        connection.send(None)


def _answer(connection):
    """Only the child reads the call, since importing its module may start CUDA."""
    try:
        function, args = connection.recv()
        connection.send((True, function(*args)))
    except BaseException:
        connection.send((False, traceback.format_exc()))
    finally:
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    _serve(multiprocessing.connection.Connection(int(sys.argv[1])), sys.argv[2:])
