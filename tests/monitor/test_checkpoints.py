import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from lightning_memsize.errors import MemSizeWarning
from lightning_memsize.monitor.diagnosis import checkpoints
from tests.monitor.runs import Net, Rows, batches, fit, monitor, trainer_with

WIDTH = 2200  # 18.7 MiB of weights


def frozen():
    model = Net(WIDTH, torch.optim.SGD)
    model.layers[2].requires_grad_(False)
    return model


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_checkpoint_that_is_still_referenced_is_reported_until_it_is_deleted(accelerator):
    model = frozen()
    torch.save({"state_dict": model.state_dict()}, "saved.ckpt")
    model.loaded = torch.load("saved.ckpt", map_location=accelerator)
    with pytest.warns(MemSizeWarning, match=r"still referenced, and holds 18.7 MiB .*`del self.loaded`"):
        fit(model, batches(1), accelerator=accelerator, devices=1)
    del model.loaded
    fit(model, batches(1), accelerator=accelerator, devices=1)


def test_a_local_plain_dict_of_weights_is_reported():
    model = frozen()
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.warns(MemSizeWarning, match=r"holds 18.7 MiB on cpu"):
        fit(model, batches(1))
    assert weights


def test_a_small_models_later_fits_look_again_only_once_the_process_has_grown(monkeypatch):
    fit(Net(), batches(1))
    gc.collect()
    with mock.patch.object(checkpoints, "_checkpoint_like_dicts", wraps=checkpoints._checkpoint_like_dicts) as search:
        checkpoints._growth_since_search.reset()
        fit(Net(), batches(1))
    assert not search.called
    anothers = torch.nn.Linear(4096, 4096).state_dict()
    with pytest.warns(MemSizeWarning, match=r"still referenced, and holds 64.0 MiB on cpu"):
        fit(Net(), batches(1))
    assert anothers


def test_the_search_does_not_break_a_tuple_that_another_thread_is_building():
    """Python raises SystemError in a thread whose unfinished tuple is held by anyone else, as by `gc.get_objects`."""
    is_done = threading.Event()

    def build_tuples():
        while not is_done.is_set():
            tuple(time.sleep(0) for _ in range(3))

    _slow_to_search = [[] for _ in range(1_000_000)]
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(build_tuples)
        try:
            for _ in range(3):
                fit(frozen(), batches(1))
        finally:
            is_done.set()
    assert building.exception() is None


def test_a_state_dict_that_shares_the_weights_costs_nothing():
    model = frozen()
    state = model.state_dict()
    fit(model, batches(1))
    assert state


@pytest.mark.cuda(count=2)
def test_memory_on_another_gpu_is_reported():
    stray = torch.ones(32 << 20, dtype=torch.uint8, device="cuda:1")
    with pytest.warns(MemSizeWarning, match=r"32.0 MiB on cuda:1.*map_location"):
        fit(Net(), batches(1), accelerator="cuda", devices=[0])
    del stray


def test_saving_and_restoring_are_measured_when_they_happen():
    logger, saving = Rows(), monitor()
    trainer = trainer_with(saving, enable_checkpointing=True, logger=logger)
    trainer.fit(model := Net(256), batches(2))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert "checkpoint_restore" not in saving.measured
    # Weights, gradients and Adam's two moments: the checkpoint shares them all.
    assert saving.measured["checkpoint_save"] == pytest.approx(4 * weights, rel=0.01)
    assert logger.steps("memsize/peak_mib/checkpoint_save") == [1]

    restoring, path = monitor(), trainer.checkpoint_callback.best_model_path
    trainer_with(restoring, max_epochs=2).fit(Net(256), batches(2), ckpt_path=path)
    assert "checkpoint_save" not in restoring.measured
    # The new weights, and the file's weights and moments.
    assert restoring.measured["checkpoint_restore"] == pytest.approx(4 * weights, rel=0.01)
