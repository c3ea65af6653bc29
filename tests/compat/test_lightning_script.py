"""Each test fails when Lightning changes a private name in _compat/lightning_script.py."""

from lightning.fabric import Fabric
from torch import nn

from lightning_memsize._compat import lightning_script
from tests.truth import QUIET


def test_connector_takes_the_hardware_arguments_by_keyword(package, monkeypatch):
    monkeypatch.setenv("PL_TRAINER_DEVICES", "8")
    seen = {}

    def rewrite(arguments):
        seen.update(arguments)
        return {**arguments, "accelerator": "cpu", "devices": 1}

    with lightning_script.hardware_arguments_rewritten(package, rewrite):
        package.Trainer(accelerator="gpu", logger=False)
    assert (seen["accelerator"], seen["devices"]) == ("gpu", 8)
    assert {"strategy", "num_nodes", "precision", "plugins"} <= set(seen)


def test_barrier_lies_between_setup_and_configure_model(package):
    calls = []

    class Strategy(package.strategies.SingleDeviceStrategy):
        def barrier(self, name=None):
            calls.append(name)

    class Model(package.LightningModule):
        def setup(self, stage):
            calls.append("setup")

        def configure_model(self):
            calls.append("configure_model")

        def predict_step(self, batch):
            pass

    package.Trainer(**QUIET, strategy=Strategy()).predict(Model(), [0])
    assert calls[calls.index("setup") :][:3] == ["setup", lightning_script.AFTER_SETUP_HOOKS, "configure_model"]


def test_own_precision_plugin(package):
    plugin = package.plugins.HalfPrecision()
    assert lightning_script.own_precision_plugin(package.strategies.DDPStrategy(precision_plugin=plugin)) is plugin
    assert lightning_script.own_precision_plugin(package.strategies.DDPStrategy()) is None


def test_deepspeed_strategy_can_be_built(package):
    with lightning_script.deepspeed_strategy_without_deepspeed(package):
        strategy = package.strategies.DeepSpeedStrategy(stage=3)
    assert strategy.config["zero_optimization"]["stage"] == 3


def test_fabric_wraps_a_module_in_this_class():
    assert type(Fabric(accelerator="cpu").setup(nn.Linear(1, 1))).__name__ == lightning_script.FABRIC_WRAPPER
