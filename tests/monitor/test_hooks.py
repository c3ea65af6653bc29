import copy
import pickle
import random

import lightning.pytorch
import numpy
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Callback

from lightning_memsize.errors import MemSizeWarning
from lightning_memsize.monitor.meters.cpu import CpuMeter
from tests.monitor.runs import Net, batches, fit, monitor, trainer_with
from tests.truth import QUIET


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
@pytest.mark.parametrize("in_list", [True, False])
def test_both_packages(package, in_list):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(32, 2)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    callback = monitor()
    package.Trainer(**QUIET, max_epochs=1, callbacks=[callback] if in_list else callback).fit(Module(), batches(2))
    assert set(callback.measured) == {"forward", "backward", "optimizer"}


def test_weights_and_random_states_are_bit_identical():
    def run(*callbacks):
        lightning.pytorch.seed_everything(0, verbose=False)
        model = Net()
        model.layers.append(torch.nn.Dropout())
        loader = torch.utils.data.DataLoader(torch.randn(96, 32), batch_size=8, shuffle=True)
        trainer_with(*callbacks, max_epochs=2, accumulate_grad_batches=2).fit(model, loader, batches(2))
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
        return weights, random.random(), numpy.random.rand(), torch.rand(1).item(), set(vars(model))

    assert run(monitor()) == run()


def test_it_can_be_copied_in_the_middle_of_a_step():
    copies = []

    class Copying(Callback):
        def on_before_backward(self, trainer, pl_module, loss):
            copies.extend([pickle.loads(pickle.dumps(callback)), copy.deepcopy(callback)])

    callback = monitor()
    trainer_with(callback, Copying()).fit(Net(), batches(2))
    for duplicate in copies[-2:]:
        assert duplicate.measured["backward"] > 0
        assert fit(Net(256), batches(2), None, duplicate).measured["backward"] > callback.measured["backward"]


@pytest.mark.parametrize(
    "method", ["__init__", "begin_batch", "read_peak", "end_batch", "retained_bytes", "room_bytes"]
)
def test_an_error_inside_warns_once_and_the_run_goes_on(method, monkeypatch):
    def broken(*args):
        raise KeyError("broken")

    monkeypatch.setattr(CpuMeter, method, broken)
    trainer = trainer_with(monitor(), log_every_n_steps=1)
    with pytest.warns(MemSizeWarning, match="switched off.*broken") as caught:
        trainer.fit(Net(), batches(12))
    assert sum(issubclass(item.category, MemSizeWarning) for item in caught) == 1
    assert trainer.global_step == 12
    assert not torch.autograd._profiler_enabled()


def test_an_epoch_that_is_cut_short_ends_the_recording():
    class Cutting(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 1 else None

        def on_train_epoch_end(self):
            assert not torch.autograd._profiler_enabled()

    assert fit(Cutting(), batches(3), max_epochs=2).measured["optimizer"] > 0


def test_ctrl_c_ends_the_recording(monkeypatch):
    class Interrupted(Net):
        def loss(self, batch):
            raise KeyboardInterrupt

    # Lightning ignores SIGINT from then on, which would outlast this test.
    monkeypatch.setattr("signal.signal", lambda *args: None)
    with pytest.raises((SystemExit, NameError)):  # Lightning 2.4 calls an `exit` that may not be defined.
        fit(Interrupted(), batches(3))
    assert not torch.autograd._profiler_enabled()


@pytest.mark.slow
def test_a_compiled_step_with_manual_optimization_is_measured():
    class Manual(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    callback = fit(torch.compile(Manual(), backend="eager"), batches(3))
    assert set(callback.measured) == {"forward", "backward", "optimizer"}
