"""What a callback turns on at one point of the run is not on before it, nor twice."""

import cProfile
import gc
import signal
import sys
import threading
import time
import tracemalloc

import lightning.pytorch as pl
import matplotlib
import pytest
import torch

from lightning_memsize import MemSizeCallback, estimate, is_rehearsing
from tests.whole_run.cases import Base, Run, samples
from tests.witness import Witness


def fit(**hooks):
    callback = MemSizeCallback(verbose=False)
    Run(Base(16), samples(2)).start(pl.callbacks.LambdaCallback(**hooks), callback)
    return callback.estimate


def switches():
    return gc.isenabled(), torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark


def test_switches_for_a_later_epoch_do_not_last():
    def turn(trainer, module):
        if is_rehearsing() and trainer.current_epoch == 2:
            gc.disable()
            torch.set_num_threads(torch.get_num_threads() + 1)
            torch.set_float32_matmul_precision("medium")
            torch.backends.cudnn.benchmark = True
            torch.nn.modules.module.register_module_forward_hook(lambda *_: None if is_rehearsing() else 1 / 0)
            torch.ones(2**20)

    before = switches()
    assert "epoch 2" in fit(on_train_epoch_start=turn).notes[0]
    assert switches() == before


@pytest.mark.parametrize("kind", ["torch", "cProfile", "tracemalloc"])
def test_the_real_run_finds_no_profiler_started(kind):
    def start(trainer, module):
        assert not (tracemalloc.is_tracing() or sys.getprofile())
        module.profiler = {"torch": torch.profiler.profile, "cProfile": cProfile.Profile}.get(
            kind, lambda: tracemalloc
        )()
        (module.profiler.enable if kind == "cProfile" else module.profiler.start)()

    def stop(trainer, module):
        (module.profiler.disable if kind == "cProfile" else module.profiler.stop)()

    result = fit(on_train_start=start, on_train_end=stop)
    assert result.fits
    assert ("starts a profiler" in " ".join(result.notes)) == (kind == "torch")


def test_only_the_real_run_draws():
    matplotlib.use("agg")
    from matplotlib import pyplot

    axes = pyplot.gca()
    assert fit(on_train_epoch_end=lambda *_: pyplot.plot([0, 1])).fits
    assert len(axes.lines) == 3
    pyplot.close(axes.figure)


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_batch_start"])
def test_a_run_that_interrupts_itself_gets_that_far(hook, monkeypatch):
    def interrupt(self, *args):
        if self.current_epoch == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr("signal.signal", lambda *args: None)  # Lightning ignores SIGINT from then on.
    module = type("Module", (Base,), {hook: interrupt})(16)
    with pytest.raises((SystemExit, NameError)):
        Run(module, samples(2)).start(MemSizeCallback(verbose=False))
    assert module.trainer.global_step >= 2


def test_ctrl_c_in_a_rehearsed_hook_is_not_swallowed(request):
    reached = Witness()

    def press_ctrl_c():
        while not reached:
            time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)

    class Module(Base):
        def on_train_epoch_end(self):
            reached.append(True)
            while True:
                time.sleep(1)

    # A job in the background starts with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        estimate(Module(16), torch.ones(2, 16))
