"""Whatever a step reaches outside its module, the run with the callback leaves it as the run without does."""

import gc
import itertools
import json
import logging
import os
import queue
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.rank_zero import WarningCache
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback, is_rehearsing
from lightning_memsize.isolation import convenience_patches
from tests.plan.trainer.runs import Net, dataset, memsize_warnings, trainer_with

STEPS, SEEN, SETTINGS, TICKETS = 0, [], SimpleNamespace(nested={"calls": 0}), itertools.count()


def fit(act, *callbacks, **attributes):
    """Two real steps, each of which calls `act` with the module."""

    class Acting(Net):
        history, count = [], 0

        def training_step(self, batch, batch_idx):
            act(self)
            return super().training_step(batch, batch_idx)

    module = Acting()
    vars(module).update(attributes)
    trainer_with(*callbacks).fit(module, DataLoader(dataset(), 32))
    return module


def traced(act, **attributes):
    with memsize_warnings() as warned:
        module = fit(act, callback := MemSizeCallback(verbose=False), **attributes)
    assert (warned, callback.estimate.method) == ([], "traced")
    return module


def note_a_step(default=[]):  # noqa: B006
    global STEPS
    STEPS += 1
    SEEN.append(next(TICKETS))
    SETTINGS.nested["calls"] += 1
    default.append(1)
    return default


def test_globals_classes_closures_and_defaults():
    enclosed = 0

    def act(module):
        nonlocal enclosed
        enclosed += 1
        module.history.append(1)
        type(module).count += 1
        os.environ["STEPS_SEEN"] = os.environ.get("STEPS_SEEN", "") + "x"
        note_a_step()

    module = traced(act)
    assert (enclosed, module.history, module.count, os.environ.pop("STEPS_SEEN")) == (2, [1, 1], 2, "xx")
    assert (STEPS, SEEN, SETTINGS.nested, note_a_step.__defaults__) == (2, [0, 1], {"calls": 2}, ([1, 1],))


def test_long_containers_and_large_arrays():
    def act(module):
        module.replay.append({"age": 0})
        module.replay[3]["age"] += 1
        module.table[7].append(1)
        module.array[0] += 1

    replay, table = [{"age": 0} for _ in range(2000)], {key: [] for key in range(2000)}
    module = traced(act, replay=replay, table=table, array=np.zeros(1 << 20))
    assert (len(replay), replay[3], table[7], module.array[0]) == (2002, {"age": 2}, [1, 1], 2)


def test_files_are_written_nowhere_and_can_be_read_back():
    Path("old").mkdir()

    def act(module):
        step = len(module.sizes)
        os.makedirs(f"out/{step}")
        with open("log.txt", "a") as log:
            log.write("step\n")
        Path("draft.json").write_text(json.dumps(step))
        os.replace("draft.json", f"out/{step}/final.json")
        assert json.loads(Path(f"out/{step}/final.json").read_text()) == step
        np.save(f"out/{step}/array.npy", np.ones(2))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "scratch").touch()
        if not step:
            assert Path("old").exists()
            shutil.rmtree("old")

    traced(act)
    assert Path("log.txt").read_text() == "step\n" * 2
    assert sorted(path.name for path in Path("out").rglob("*.*")) == ["array.npy"] * 2 + ["final.json"] * 2


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def connections_to(listener):
    listener.setblocking(False)
    for count in itertools.count():
        try:
            listener.accept()[0].close()
        except BlockingIOError:
            return count


def stopped(act, cause):
    with memsize_warnings() as warned:
        fit(act, callback := MemSizeCallback(verbose=False))
    assert (callback.estimate.method, callback.estimate.fits, len(warned)) == ("partial", None, 1)
    assert cause in warned[0] and any(f"{__file__}:{line}" in warned[0] for _, _, line in act.__code__.co_lines())


def test_a_socket_is_never_reached(server):
    def act(module):
        try:
            socket.create_connection(address).close()
        except Exception:
            pytest.fail("the step's own handler must not get it")

    address = server.getsockname()
    stopped(act, "uses the network")
    assert connections_to(server) == 2
    traced(lambda module: is_rehearsing() or act(module))


@pytest.mark.forks
def test_a_process_that_the_step_starts_changes_nothing():
    traced(lambda module: subprocess.run([sys.executable, "-c", "open('log', 'a').write('x')"]))
    assert Path("log").read_text() == "xx"


def test_a_database_that_the_step_opens_gets_only_the_real_rows():
    def act(module):
        with closing(sqlite3.connect("runs.db")) as database, database:
            database.execute("create table if not exists steps (step)")
            database.execute("insert into steps values (?)", (len(module.sizes),))

    traced(act)
    with closing(sqlite3.connect("runs.db")) as database:
        assert database.execute("select * from steps").fetchall() == [(0,), (1,)]


def test_a_consumer_thread_gets_only_the_real_items():
    items, got = queue.Queue(maxsize=1), []

    def consume():
        while (item := items.get()) is not None:
            got.append(item)

    (consumer := threading.Thread(target=consume)).start()
    with ThreadPoolExecutor(1) as pool:
        traced(lambda module: (items.put(len(module.sizes)), pool.submit(Path("pool").mkdir, exist_ok=True).result()))
    items.put(None)
    consumer.join()
    assert got == [0, 1]


@pytest.mark.slow
def test_waiting_for_another_thread_ends_the_rehearsal(monkeypatch):
    monkeypatch.setattr(convenience_patches, "LONGEST_WAIT_SECONDS", 0.2)
    stopped(lambda module: is_rehearsing() and queue.Queue().get(), "waits for another thread")
    stopped(lambda module: is_rehearsing() and threading.Event().wait(), "waits for another thread")


def test_another_threads_draws_are_neither_repeated_nor_skipped():
    stop, drawn = threading.Event(), []

    def draw():
        while not stop.wait(0.001):
            drawn.append((random.random(), np.random.rand()))

    random.seed(0)
    np.random.seed(0)
    (drawer := threading.Thread(target=draw)).start()
    # Lightning itself rewinds the generators around its sanity check, so the thread stops before that.
    stopper = LambdaCallback(on_fit_start=lambda *_: (stop.set(), drawer.join()))
    fit(lambda module: random.random() + np.random.rand(), callback := MemSizeCallback(verbose=False), stopper)
    assert callback.estimate.method == "traced"
    python, numpy = random.Random(0), np.random.RandomState(0)
    assert len(drawn) > 10 and drawn == [(python.random(), numpy.rand()) for _ in drawn]


def test_one_time_messages_are_not_used_up_and_a_debugger_stops_only_for_real(monkeypatch):
    cache, stops = WarningCache(), []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(is_rehearsing()))

    def act(module):
        cache.warn("only once")
        warnings.warn("once for this line", stacklevel=1)
        breakpoint()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        fit(act, MemSizeCallback(verbose=False))
    texts = [str(warning.message) for warning in caught]
    assert (texts.count("only once"), texts.count("once for this line"), stops) == (1, 1, [False, False])


def test_a_handler_that_the_step_adds_is_added_once():
    logger = logging.getLogger("added in a step")
    traced(lambda module: module.sizes or logger.addHandler(logging.NullHandler()))
    assert len(logger.handlers) == 1


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.slow
def test_importing_the_callback_leaves_lightnings_log_where_it_was(package):
    script = (
        f"import logging, {package} as pl; logging.getLogger('{package}').setLevel('ERROR');"
        "from lightning_memsize import MemSizeCallback; pl.Trainer(accelerator='cpu', callbacks=[MemSizeCallback()])"
    )
    done = subprocess.run([sys.executable, "-Wignore", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_planning_keeps_no_module_alive():
    earlier = weakref.ref(traced(lambda module: None))
    gc.collect()
    assert earlier() is None
