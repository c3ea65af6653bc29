"""Weights & Biases, offline and for real; LitLogger, which needs its service; and accelerators without a meter."""

import json
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import WandbLogger

from lightning_memsize import MemSizeCallback, MemSizeWarning
from tests.monitor.runs import MIB, Net, Rows, batches, fit, monitor, planned

KEY = "memsize/peak_mib/forward"


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    folders = dict.fromkeys(("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in {**settings, **folders}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def history(wandb, module):
    """The rows that a run of six steps stores. Its file is in LevelDB's log format, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    logger = WandbLogger(offline=True, settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True))
    fit(
        module,
        batches(6),
        None,
        monitor(planned({"forward": MIB}, method="partial")),
        logger=logger,
        log_every_n_steps=1,
    )
    folder = Path(logger.experiment.dir).parent
    wandb.finish()
    data, position, pending, rows = next(folder.glob("*.wandb")).read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if (left := 32768 - position % 32768) < 7:
            position += left
            continue
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pending, position = pending + data[position + 7 : position + 7 + size], position + 7 + size
        if kind in (1, 4):
            items, pending = Record.FromString(pending).history.item, b""
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
    return [row for row in rows if row]


class Silent(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch)


@pytest.mark.slow
def test_wandbs_own_step_does_not_run_ahead(wandb):
    class ByHand(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.logger.experiment.log({"own": batch_idx}, step=self.global_step)

    rows = history(wandb, ByHand())
    assert [(row["_step"], row["trainer/global_step"], row["own"]) for row in rows] == [(n, n, n) for n in range(6)]
    assert all({"loss", KEY} <= set(row) for row in rows)
    assert "memsize/report" in rows[0]
    rows = history(wandb, Silent())
    assert [(row["_step"], row["trainer/global_step"]) for row in rows if KEY in row] == [(n, n) for n in range(6)]


def test_litlogger_gets_the_report_as_metadata():
    class LitLogger(Rows):
        def log_metadata(self, params):
            self.metadata = params

    if real := getattr(pl.loggers, "LitLogger", None):
        assert callable(real.log_metadata)
    logger, estimate = LitLogger(), planned({"forward": MIB})
    fit(Net(), batches(1), None, monitor(estimate), logger=logger)
    assert logger.metadata == {"memsize/report": estimate.report()}


class OnTpu(pl.strategies.SingleDeviceStrategy):
    """Names an XLA device to the callbacks' setup, and computes on the CPU."""

    def setup_environment(self):
        super().setup_environment()
        self._root_device = torch.device("xla", 0)

    def setup(self, trainer):
        self._root_device = torch.device("cpu")
        super().setup(trainer)


@pytest.mark.parametrize(("device", "words"), [(None, "neither estimated nor measured"), ("L4", "not measured")])
def test_another_accelerator_gets_one_true_warning_and_trains(device, words):
    callback, module = MemSizeCallback(action="raise", device=device, verbose=False), Net()
    with pytest.warns(MemSizeWarning) as caught:
        fit(module, batches(2), None, callback, strategy=OnTpu())
    messages = [str(item.message) for item in caught if item.category is MemSizeWarning]
    assert [message for message in messages if "xla" in message] == messages[:1]
    assert f"{words} on xla devices" in messages[0]
    assert device or len(messages) == 1
    assert (module.trainer.global_step, callback.measured) == (2, {})
    assert (callback.estimate.device, callback.estimate.peak_bytes > 0) == (device or "xla:0", bool(device))
