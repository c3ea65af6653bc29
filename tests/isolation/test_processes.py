"""The processes that planning starts: how they begin, how they fail, and that they end.

A test that signals or kills the user's process runs that in a fork of one server, which has imported Lightning already.
"""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from multiprocessing import forkserver
from operator import methodcaller
from pathlib import Path

import numpy as np
import psutil
import pytest
import threadpoolctl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_memsize import MemSizeCallback, MemSizeWarning, estimate, is_rehearsing
from lightning_memsize._compat.torch_fork import mutex_of
from lightning_memsize.isolation import child, forking, landlock, seal, spawning
from lightning_memsize.isolation.child import ChildFailed
from lightning_memsize.isolation.sealed import Sealed, run_sealed
from lightning_memsize.isolation.side_by_side import run_side_by_side
from tests.plan.trainer.runs import Net, Validated, batch_of, dataset, memsize_warnings, scaler, trainer_with, weights
from tests.witness import Witness

ROOT = Path(__file__).parents[2]
WAIT_SECONDS = 120
FOREVER_SECONDS = 600


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    """Checks after each test that no scratch folder is left."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert scratch_folders(folder) == []


def scratch_folders(folder):
    return list(folder.glob("lightning-memsize-*"))


def fit(module, *callbacks, data=None):
    trainer = trainer_with(*callbacks)
    validation = DataLoader(dataset(8), 8) if isinstance(module, Validated) else None
    trainer.fit(module, DataLoader(data or dataset(32), 16), validation)
    return trainer


def planned(module, data=None, **options):
    callback = MemSizeCallback(verbose=False, time_limit=None, **options)
    assert fit(module, callback, data=data).global_step == 2
    return callback.estimate


def wait_until(condition):
    last_moment = time.monotonic() + WAIT_SECONDS
    while not condition():
        assert time.monotonic() < last_moment
        time.sleep(0.01)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


# A new process in place of a fork.


class Unpicklable(Validated):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
        self.numbers = (number for number in range(3))
        self.seen = Witness()

    def on_train_start(self):
        if is_rehearsing():
            Path("made_up").write_text("This is redirected.")
            self.seen.append((psutil.Process().cmdline(), ctypes.CDLL(None).mkdir(b"made_up_in_c", 0o755)))


@pytest.mark.slow
def test_a_spawned_child_is_sealed_and_scales_a_run_as_a_fork_does(monkeypatch):
    forked = scaler(5)
    spawned = scaler(5)
    first = Unpicklable()
    fit(first, forked)
    monkeypatch.setattr(forking, "IS_SUPPORTED", False)
    second = Unpicklable()
    fit(second, spawned)
    assert spawned.estimate == forked.estimate
    assert (spawned.estimate.method, spawned.estimate.batch_size, max(second.sizes)) == ("traced", 4, 4)
    assert torch.equal(weights(second), weights(first))
    command, result = second.seen[0]
    assert command != psutil.Process().cmdline()
    assert result == -1
    assert os.listdir() == ["temporary"]
    assert next(second.numbers) == 0


@pytest.mark.slow
def test_estimate_is_the_same_from_a_spawned_child(monkeypatch):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    module.lock = threading.Lock()
    options = {"budget": "1GiB", "advice": True}
    call = partial(estimate, module, (4, 3, 32, 32), loss_fn=lambda module, batch: module(batch).sum(), **options)
    forked = call()
    monkeypatch.setattr(forking, "IS_SUPPORTED", False)
    assert call() == forked
    assert forked.method == "traced"


# Crashes and stalls.


def segfault():
    ctypes.string_at(0)


def stall():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()


ACCIDENTS = {
    # On Windows, ctypes turns the fault into an OSError.
    "segfault": (segfault, "access violation" if sys.platform == "win32" else "was ended by SIGSEGV"),
    "exit": (partial(os._exit, 3), "exited with status 3"),
    "stall": (stall, "it waited for 2 s"),
}


@pytest.fixture(params=ACCIDENTS)
def accident(request, monkeypatch):
    """Yields what goes wrong, and the words that tell of it."""
    if request.param == "stall":
        monkeypatch.setattr(child, "IDLE_SECONDS", 2.0)
    return ACCIDENTS[request.param]


class Acting(Net):
    """Calls `act` in each step that is rehearsed."""

    def __init__(self, act):
        super().__init__()
        self.act = act

    def training_step(self, batch, batch_idx):
        if is_rehearsing():
            self.act()
        return super().training_step(batch, batch_idx)


def test_a_step_that_ends_its_process_gives_a_partial_estimate(accident):
    act, words = accident
    plain = Net()
    fit(plain)
    module = Acting(act)
    with memsize_warnings() as warned:
        result = planned(module)
    assert (result.method, result.fits) == ("partial", None)
    assert result.breakdown["parameters"] >= weights(module).nbytes
    assert len(warned) == 1
    assert words in warned[0]
    assert torch.equal(weights(module), weights(plain))


@pytest.mark.forks
def test_estimate_is_partial_after_a_crash_under_seccomp_alone(monkeypatch):
    monkeypatch.setattr(landlock, "version", lambda: 0)
    with pytest.warns(MemSizeWarning, match="was ended by SIG"):
        assert estimate(Acting(os.abort), batch_of(4)).method == "partial"


def test_after_data_code_has_ended_the_first_child_the_first_batch_is_planned(accident):
    act, _ = accident

    class Samples(Dataset):
        def __len__(self):
            return 32

        def __getitem__(self, index):
            if seal.current() is not None:
                act()
            return dataset(1)[0]

    callback = MemSizeCallback(verbose=False, time_limit=None)
    assert fit(Net(), callback, data=Samples()).global_step == 2
    assert (callback.estimate.method, callback.estimate.batch_size) == ("traced", 16)


class Locking(Dataset):
    """Takes a lock to read a sample in a sealed process."""

    def __init__(self):
        self.lock = threading.Lock()

    def __len__(self):
        return 32

    def __getitem__(self, index):
        with self.lock if seal.current() is not None else nullcontext():
            return dataset(1)[0]


@pytest.mark.forks
def test_data_whose_lock_was_held_at_the_fork_is_read_in_a_new_process(monkeypatch):
    data = Locking()
    unhindered = planned(Net(), data=data, budget="1GiB")
    monkeypatch.setattr(child, "IDLE_SECONDS", 2.0)
    with data.lock, memsize_warnings() as warned:
        assert planned(Net(), data=data, budget="1GiB") == unhindered
    assert warned == []


@pytest.mark.forks
def test_a_stalled_fork_that_cannot_be_replaced_tells_of_the_stall(monkeypatch):
    def out_of_memory(**options):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(child, "IDLE_SECONDS", 1.0)
    monkeypatch.setattr(spawning, "spawn", out_of_memory)
    with pytest.raises(ChildFailed, match="it waited for 1 s"):
        run_sealed(stall)


@pytest.mark.forks
def test_a_fork_that_stalls_in_a_later_call_is_not_replaced_by_a_process_without_its_state(monkeypatch):
    monkeypatch.setattr(child, "IDLE_SECONDS", 1.0)
    with Sealed(threading.Lock()) as lock:
        assert lock.call(methodcaller("acquire"))
        with pytest.raises(ChildFailed, match="it waited for 1 s"):
            lock.call(methodcaller("acquire"))


@pytest.mark.forks
def test_a_fork_can_draw_random_numbers_although_another_thread_holds_the_generators(monkeypatch):
    monkeypatch.delattr(spawning, "spawn")  # No new process may take the place of a stalled fork.
    libc = ctypes.CDLL(None)
    torch_mutex = mutex_of(torch.default_generator)
    numpy_lock = np.random.get_bit_generator().lock

    def draw():
        return len(torch.randn(1000)), len(np.random.randn(1000))

    with ThreadPoolExecutor(1) as holder:
        holder.submit(libc.pthread_mutex_lock, torch_mutex).result()
        holder.submit(numpy_lock.acquire).result()
        try:
            assert run_sealed(draw) == (1000, 1000)
        finally:
            holder.submit(libc.pthread_mutex_unlock, torch_mutex)
            holder.submit(numpy_lock.release)


@pytest.mark.forks
def test_a_fork_goes_on_from_the_random_states_of_its_parent():
    def draw():
        return torch.rand(3).tolist(), np.random.rand(3).tolist()

    draw()
    assert run_sealed(draw) == draw()


@pytest.mark.slow
def test_a_child_that_computes_is_not_taken_for_stalled(monkeypatch):
    monkeypatch.setattr(child, "IDLE_SECONDS", 1.5)

    def compute():
        last_moment = time.monotonic() + 2.5
        while time.monotonic() < last_moment:
            pass
        return "done"

    assert run_sealed(partial(run_sealed, compute)) == "done"


def test_the_users_code_finds_no_exception_in_flight():
    assert run_sealed(lambda: repr(sys.exc_info()[1])) == "None"


@pytest.mark.forks
def test_a_fork_that_fails_gives_a_partial_estimate(monkeypatch):
    def out_of_memory(function):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(forking, "fork_with", out_of_memory)
    with memsize_warnings() as warned:
        assert planned(Net()).method == "partial"
    assert "Cannot allocate memory" in warned[0]


def start_programs():
    """Start programs that would wait for long, two of which try to leave the process group."""
    command = ["sleep", str(FOREVER_SECONDS)]
    ways = ({}, {"start_new_session": True}, {"preexec_fn": os.setpgrp})
    return [subprocess.Popen(command, **options).pid for options in ways]


@pytest.mark.parametrize("has_landlock", [True, False])
@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("ending", [int, segfault])
@pytest.mark.forks
def test_what_a_child_has_started_ends_with_it(monkeypatch, has_landlock, is_inner, ending):
    if not has_landlock:
        monkeypatch.setattr(landlock, "version", lambda: 0)
    started = Witness()

    def start():
        started.extend((pid, psutil.Process(pid).create_time()) for pid in (os.getpid(), *start_programs()))
        ending()

    def running():
        found = (each for each in psutil.process_iter(["create_time"]) if is_running(each))
        return [each for each in found if (each.pid, each.info["create_time"]) in started]

    with suppress(ChildFailed):
        run_sealed(partial(run_sealed, start) if is_inner else start)
    assert len(started) == 4
    try:
        wait_until(lambda: not running())
    finally:
        for process in running():
            process.kill()


@pytest.mark.forks
def test_no_descriptor_and_no_zombie_is_left():
    process = psutil.Process()
    run_sealed(int)
    before = (process.num_fds(), set(process.children()))
    run_sealed(int)
    with pytest.raises(ChildFailed):
        run_sealed(segfault)
    assert process.num_fds() <= before[0]
    assert set(process.children()) <= before[1]


@pytest.mark.forks
def test_works_run_side_by_side_and_the_first_error_ends_them_all(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    results = run_side_by_side([lambda name=name: (name, os.getpid()) for name in "abc"], 2**40)
    names, pids = zip(*results, strict=True)
    assert names == ("a", "b", "c") and len({*pids, os.getpid()}) == 4
    assert run_side_by_side([os.getpid] * 2, free_bytes=0) == [os.getpid()] * 2

    children_before = psutil.Process().children()
    with pytest.raises(ZeroDivisionError):
        run_side_by_side([partial(time.sleep, FOREVER_SECONDS), lambda: 1 / 0], 2**40)
    assert psutil.Process().children() == children_before


def test_two_trainers_plan_at_once_in_two_threads():
    devices = ("L4", "T4")
    alone = [planned(Acting(int), device=device) for device in devices]
    arrived = Witness()

    def meet(device):
        arrived.append(device)
        wait_until(Path(device).exists)

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(planned, Acting(partial(meet, device)), device=device) for device in devices]
        wait_until(lambda: set(arrived) == set(devices) or any(future.done() for future in futures))
        # They train in turn, since Lightning's own patching of DataLoader fails in two threads at once.
        for device, future in zip(devices, futures, strict=True):
            Path(device).touch()
            wait([future])
    together = [future.result() for future in futures]
    assert together == alone


# The user's process as a whole.


@pytest.fixture(scope="module")
def server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "lightning_memsize.callback", "lightning_memsize.rehearsal.attempt"])
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        forkserver.ensure_running()
    return context


def as_a_job(program, args, temporary, connection):
    """Run a program as a scheduler or a shell would, in a process group of its own."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tempfile.tempdir = temporary
    connection.send(program(*args))


@pytest.fixture
def job(server, temporary_folder):
    @contextmanager
    def running(program, *args):
        ours, theirs = server.Pipe()
        process = server.Process(target=as_a_job, args=(program, args, str(temporary_folder), theirs))
        process.start()
        theirs.close()
        try:
            yield process, ours
        finally:
            process.kill()
            process.join()

    return running


def result_of(job, program, *args):
    with job(program, *args) as (_, connection):
        assert connection.poll(WAIT_SECONDS)
        return connection.recv()


def sleepers_of(process):
    found = []
    for descendant in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if descendant.name() == "sleep":
                found.append(descendant)
    return found


def family_in_mid_rehearsal(process):
    wait_until(lambda: len(sleepers_of(process)) == 3)
    return psutil.Process(process.pid).children(recursive=True)


def start_programs_and_wait():
    start_programs()
    stall()


def plan_for_ever(start="fork"):
    """Nothing but a signal ends this: the child has no time limit, and is never taken for stalled."""
    child.IDLE_SECONDS = FOREVER_SECONDS
    if start == "spawn":
        forking.IS_SUPPORTED = False
    if start == "seccomp":
        landlock.version = lambda: 0
    planned(Acting(start_programs_and_wait))


def kill_group(pid, number):
    os.killpg(pid, number)


class Preempted(Exception):
    pass


def save_on_signal(number, ending):
    def save(*_):
        with open("saved", "a") as file:
            file.write(f"{os.getpid()}\n")
        raise ending

    signal.signal(number, save)
    try:
        plan_for_ever()
    except Preempted:
        sys.exit(75)


@pytest.mark.parametrize(
    ("number", "send", "ending", "status"),
    [
        (signal.SIGTERM, os.kill, SystemExit(143), 143),
        (signal.SIGTERM, kill_group, SystemExit(143), 143),
        (signal.SIGINT, kill_group, SystemExit(130), 130),
        (getattr(signal, "SIGUSR1", None), os.kill, Preempted(), 75),  # Windows has none.
    ],
    ids=["SIGTERM", "SIGTERM to the group", "Ctrl-C", "a handler that raises an Exception"],
)
@pytest.mark.forks
def test_a_signal_reaches_the_users_handler_during_planning(job, number, send, ending, status):
    with job(save_on_signal, number, ending) as (process, _):
        family = family_in_mid_rehearsal(process)
        send(process.pid, number)
        process.join(WAIT_SECONDS)
        assert process.exitcode == status
    assert Path("saved").read_text() == f"{process.pid}\n"
    wait_until(lambda: not any(map(is_running, family)))


def interrupted_estimate():
    child.IDLE_SECONDS = FOREVER_SECONDS
    try:
        estimate(Acting(start_programs_and_wait), batch_of(4))
    except KeyboardInterrupt:
        return estimate(Net(), batch_of(4)).method


@pytest.mark.forks
def test_ctrl_c_ends_an_estimate_and_the_next_one_works(job):
    with job(interrupted_estimate) as (process, connection):
        family = family_in_mid_rehearsal(process)
        os.killpg(process.pid, signal.SIGINT)
        assert connection.poll(WAIT_SECONDS)
        assert connection.recv() == "traced"
        wait_until(lambda: not any(map(is_running, family)))


def wait_for_the_handler():
    if not os.path.exists("saved"):
        start_programs()
    wait_until(Path("saved").exists)


def go_on_after_a_signal():
    signal.signal(signal.SIGTERM, lambda *_: Path("saved").write_text(f"{os.getpid()}\n"))
    return planned(Acting(wait_for_the_handler)).method


@pytest.mark.forks
def test_planning_goes_on_after_a_handled_signal_to_every_process_of_the_job(job):
    with job(go_on_after_a_signal) as (process, connection):
        for member in family_in_mid_rehearsal(process):
            member.terminate()
        os.kill(process.pid, signal.SIGTERM)
        assert connection.poll(WAIT_SECONDS)
        assert connection.recv() == "traced"
    assert Path("saved").read_text() == f"{process.pid}\n"


def plan_for_ever_with_a_handler(start):
    signal.signal(signal.SIGUSR1, lambda *_: None)
    plan_for_ever(start)


@pytest.mark.parametrize("start", ["fork", "seccomp", "spawn"])
@pytest.mark.forks
def test_nothing_outlives_a_parent_that_is_killed(job, temporary_folder, start):
    with job(plan_for_ever_with_a_handler, start) as (process, _):
        family = family_in_mid_rehearsal(process)
        for member in family:
            status = Path(f"/proc/{member.pid}/status").read_text()
            ignored = int(status.partition("SigIgn:")[2].split()[0], 16)
            assert ignored & 1 << (signal.SIGUSR1 - 1)
        process.kill()
    assert len(family) >= 4
    try:
        wait_until(lambda: not any(map(is_running, family)))
    finally:
        for member in filter(is_running, family):
            member.kill()
    # Nobody is left to remove the scratch folder, until planning starts again.
    assert len(scratch_folders(temporary_folder)) == 1
    run_sealed(int)


@pytest.mark.forks
def test_the_scratch_folder_of_a_living_process_stays_until_ctrl_c(job, temporary_folder):
    with job(plan_for_ever) as (process, _):
        family_in_mid_rehearsal(process)
        before = scratch_folders(temporary_folder)
        run_sealed(int)
        assert scratch_folders(temporary_folder) == before != []
        os.killpg(process.pid, signal.SIGINT)
        process.join(WAIT_SECONDS)
        assert process.exitcode == 1  # That is how Lightning ends after Ctrl-C.


def ignore_children():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with memsize_warnings() as warned:
        methods = [planned(Net()).method, estimate(Acting(segfault), batch_of(4)).method]
    with pytest.raises(ChildFailed):
        run_sealed(segfault)
    return methods, warned


@pytest.mark.forks
def test_a_program_may_ignore_sigchld(job):
    methods, warned = result_of(job, ignore_children)
    assert methods == ["traced", "partial"]
    assert "was ended by SIGSEGV" in warned[0]


def use_thread_pools():
    matrix = np.ones((512, 512))
    tensor = torch.ones(512, 512, device="cpu")
    return float((matrix @ matrix)[0, 0]), float((tensor @ tensor)[0, 0]), float(torch.ones(1 << 20).exp().log().mean())


def estimate_after_using_threads(skips_handlers):
    forking._skips_handlers = skips_handlers
    module = nn.Conv2d(3, 4, 5, stride=2, dilation=2)
    peaks = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        threadpoolctl.threadpool_limits(threads)
        expected = use_thread_pools()
        assert run_sealed(use_thread_pools) == run_sealed(partial(run_sealed, use_thread_pools)) == expected
        assert run_sealed(lambda: torch.get_num_threads()) == threads
        peaks.append(estimate(module, (4, 3, 64, 64)).peak_bytes)
        assert use_thread_pools() == expected
    return peaks, psutil.Process().num_threads(), torch.get_num_threads()


@pytest.mark.parametrize("skips_handlers", [False, True], ids=["fork", "_Fork"])
@pytest.mark.forks
def test_a_fork_computes_after_its_parents_thread_pools_have_been_used(job, skips_handlers):
    peaks, running_threads, threads = result_of(job, estimate_after_using_threads, skips_handlers)
    assert running_threads > 1
    assert threads == 2
    assert peaks[1] > peaks[0]


def fork_beside_new_threads_and_an_audit_hook(skips_handlers):
    def start_threads():
        while True:
            thread = threading.Thread(target=int)
            thread.start()
            thread.join()

    def let_other_threads_run(event, _):
        if event.startswith("ctypes."):
            time.sleep(0.001)

    forking._skips_handlers = skips_handlers
    sys.addaudithook(let_other_threads_run)
    threading.Thread(target=start_threads, daemon=True).start()
    return [run_sealed(os.getppid) for _ in range(10)] == [os.getpid()] * 10


@pytest.mark.parametrize("skips_handlers", [False, True], ids=["fork", "_Fork"])
@pytest.mark.forks
def test_an_audit_hook_cannot_hand_over_the_gil_in_the_middle_of_a_fork(job, skips_handlers):
    """From Python 3.14 on, each call through ctypes is audited."""
    assert result_of(job, fork_beside_new_threads_and_an_audit_hook, skips_handlers)


def children_left_by_a_stuck_fork():
    child.IDLE_SECONDS = 2
    os.register_at_fork(after_in_child=partial(time.sleep, FOREVER_SECONDS))
    assert run_sealed(partial(int, "7")) == 7
    return len(psutil.Process().children())


@pytest.mark.forks
def test_a_fork_that_is_stuck_in_a_fork_handler_is_killed_and_replaced(job):
    assert result_of(job, children_left_by_a_stuck_fork) == 0


def threads_set_in_each_fork():
    calls = []
    set_num_threads = torch.set_num_threads

    def recording(count):
        calls.append((os.getpid(), count))
        set_num_threads(count)

    torch.set_num_threads = recording
    return run_sealed(partial(run_sealed, lambda: (calls, [(os.getppid(), 1), (os.getpid(), 1)])))


@pytest.mark.forks
def test_a_fork_of_a_fork_rebuilds_torchs_pool_before_any_thread_can_race_for_it(job):
    calls, expected = result_of(job, threads_set_in_each_fork)
    assert calls == expected
