"""A world that user code can change in many ways, and a snapshot of all of it. This shares no code with the package."""

import ctypes
import functools
import gc
import hashlib
import itertools
import logging
import mmap
import os
import queue
import random
import shutil
import signal
import socket
import sqlite3
import subprocess
import threading
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

import h5py
import numpy as np
import torch

LIBC = ctypes.CDLL(None)
GLOBALS = {"calls": 0}


class Finalized:
    def __del__(self):
        with suppress(OSError), open(self.path, "a") as file:
            file.write("finalized\n")


class World:
    """Made in an empty working folder. Each method whose name starts with `change_` is one side effect."""

    def __init__(self, stack: ExitStack):
        self.folder = Path.cwd()
        self.tickets = itertools.count()
        self.seen = []
        self.array = np.arange(300_000.0)
        self.tensor = torch.zeros(4)
        self.shared = torch.zeros(4).share_memory_()
        self.generators = random.Random(1), np.random.default_rng(2), torch.Generator().manual_seed(3)
        self.cached = functools.cache(lambda key: len(self.seen))
        self.finalized = [Finalized() for _ in range(50)]
        for each in self.finalized:
            each.path = self.folder / "finalized.txt"
        self._open_files(stack)
        self._open_channels(stack)
        self._watch_process(stack)

    def _open_files(self, stack):
        for index in range(200):
            Path("old", str(index)).mkdir(parents=True)
            Path("old", str(index), "result").write_text("kept")
        Path("lines.txt").write_text("".join(f"{index:0100}\n" for index in range(2000)))
        Path("best.pt").write_text("the best so far")
        self.reader = stack.enter_context(open("lines.txt", "rb", buffering=0))  # noqa: SIM115
        self.writer = stack.enter_context(open("open.log", "w"))  # noqa: SIM115
        self.writer.write("not yet flushed\n")
        self.memmap = np.memmap("table.bin", np.int64, "w+", shape=(4,))
        self.anonymous = stack.enter_context(mmap.mmap(-1, 8))
        self.database = sqlite3.connect("rows.db")
        stack.callback(self.database.close)
        self.database.executescript("pragma synchronous = off; create table rows (value)")
        self.store = stack.enter_context(h5py.File("store.h5", "w"))

    def _open_channels(self, stack):
        self.pipe = os.pipe()
        self.filled_pipe = os.pipe()
        for descriptor in (*self.pipe, *self.filled_pipe):
            os.set_blocking(descriptor, False)
            stack.callback(os.close, descriptor)
        os.write(self.filled_pipe[1], bytes(range(256)) * 8)
        self.sockets = [stack.enter_context(end) for end in socket.socketpair()]
        self.listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1000))
        self.address = self.listener.getsockname()
        self.queue = queue.Queue()

    def _watch_process(self, stack):
        self.pid = os.getpid()
        self.signals = 0
        self.logger = logging.getLogger("side effects")
        handler = logging.FileHandler("logged.txt")
        self.logger.addHandler(handler)
        GLOBALS["calls"] = 0
        stack.callback(handler.close)
        stack.callback(self.logger.handlers.clear)
        stack.callback(signal.signal, signal.SIGUSR2, signal.signal(signal.SIGUSR2, self._count_signal))
        stack.callback(os.environ.pop, "SIDE_EFFECTS", None)
        stack.callback(os.umask, os.umask(0o022))
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)

    def _count_signal(self, *_):
        self.signals += 1

    def change_python_objects(self):
        GLOBALS["calls"] += 1
        self.seen.append(next(self.tickets))
        self.cached(len(self.seen) % 7)

    def change_a_large_array(self):
        self.array[:] = np.roll(self.array, 1)

    def change_tensors(self):
        self.tensor.add_(1)
        self.shared.add_(1)

    def change_global_random_states(self):
        self.seen.append((random.random(), np.random.rand()))
        torch.rand(2)

    def change_own_random_states(self):
        python, numpy, generator = self.generators
        self.seen.append((python.random(), numpy.random()))
        torch.rand(2, generator=generator)

    def change_seeds(self):
        random.seed(len(self.seen))
        torch.manual_seed(len(self.seen))

    def change_settings(self):
        os.environ["SIDE_EFFECTS"] = str(int(os.environ.get("SIDE_EFFECTS", 0)) + 1)
        os.umask(os.umask(0) ^ 0o001)
        torch.backends.cudnn.benchmark = not torch.backends.cudnn.benchmark

    def change_a_log(self):
        self.logger.error("logged")
        self.logger.addHandler(logging.NullHandler())
        warnings.warn(f"warning {next(self.tickets)}", stacklevel=1)

    def change_files_by_name(self):
        with open("appended.txt", "a") as file:
            file.write("once more\n")
        np.save(f"array-{next(self.tickets)}.npy", np.ones(2))

    def change_the_best_model(self):
        Path("draft.pt").write_text(Path("best.pt").read_text() + "!")
        os.replace("draft.pt", "best.pt")

    def change_folders(self):
        name = min(os.listdir("old"), default=None)
        if name is not None:
            shutil.rmtree(Path("old", name))
        os.makedirs(f"new/{next(self.tickets)}")

    def change_permissions(self):
        os.chmod("lines.txt", os.stat("lines.txt").st_mode ^ 0o010)
        os.symlink("lines.txt", f"link-{next(self.tickets)}")

    def change_files_from_c(self):
        descriptor = LIBC.open(b"from_c.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        LIBC.write(descriptor, b"c", 1)
        LIBC.close(descriptor)
        LIBC.unlink(f"old/{199 - next(self.tickets) % 100}/result".encode())

    def change_files_from_another_program(self):
        subprocess.run("echo shell >> from_shell.txt", shell=True, stderr=subprocess.DEVNULL)

    def change_files_from_a_thread(self):
        thread = threading.Thread(target=self.change_files_by_name)
        thread.start()
        thread.join()

    def change_open_files(self):
        self.seen.append(self.reader.read(101))
        self.writer.write("written\n")
        self.writer.flush()

    def change_mappings(self):
        self.memmap[0] += 1
        self.memmap.flush()
        self.anonymous[0] = (self.anonymous[0] + 1) % 256

    def change_an_open_database(self):
        with suppress(sqlite3.Error):
            self.database.execute("insert into rows values (?)", (next(self.tickets),))
            self.database.commit()

    def change_an_open_hdf5_file(self):
        self.store.create_dataset(f"rows-{next(self.tickets)}", data=np.ones(3), track_times=False)
        self.store.flush()

    def change_pipes_and_sockets(self):
        with suppress(OSError):
            os.write(self.pipe[1], b"p")
        with suppress(OSError):
            self.seen.append(os.read(self.filled_pipe[0], 1))
        with suppress(OSError):
            self.sockets[0].send(b"s")

    def change_a_queue(self):
        self.queue.put(next(self.tickets))

    def change_by_a_signal(self):
        with suppress(PermissionError):
            os.kill(self.pid, signal.SIGUSR2)

    def change_by_a_finalizer(self):
        del self.finalized[-1:]

    def connect(self):
        """This one ends a rehearsal."""
        socket.create_connection(self.address).close()

    def snapshot(self):
        self.writer.flush()
        self.store.flush()
        python, numpy, generator = self.generators
        umask = os.umask(0o022)
        return {
            "objects": (dict(GLOBALS), self.seen, next(self.tickets), self.cached.cache_info(), list(self.queue.queue)),
            "arrays": (self.array[0], self.tensor.tolist(), self.shared.tolist(), self.memmap.tolist()),
            "own generators": (python.random(), numpy.random(), torch.rand((), generator=generator).item()),
            "global generators": (random.random(), np.random.rand(), torch.rand(()).item()),
            "settings": (os.environ.get("SIDE_EFFECTS"), umask, torch.backends.cudnn.benchmark, gc.isenabled()),
            "process": (self.signals, len(self.logger.handlers), self.anonymous[0], self.reader.tell()),
            "rows": self.database.execute("select * from rows").fetchall(),
            "datasets": list(self.store),
            "channels": (_waiting_in(self.pipe[0]), _waiting_in(self.sockets[1].fileno()), self._connections()),
            "files": {str(path): _summary_of(path) for path in sorted(Path().rglob("*"))},
        }

    def _connections(self):
        self.listener.setblocking(False)
        for count in itertools.count():
            try:
                self.listener.accept()[0].close()
            except BlockingIOError:
                return count


def _waiting_in(descriptor):
    os.set_blocking(descriptor, False)
    try:
        return os.read(descriptor, 1 << 16)
    except BlockingIOError:
        return b""


def _summary_of(path):
    return path.lstat().st_mode, hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


EFFECTS = sorted(name for name in vars(World) if name.startswith("change_"))
