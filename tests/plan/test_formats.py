"""Every format that a release wrote still opens. The v0 files are the unversioned pickles of bd27c1d."""

import copy
import dataclasses
import io
import json
import os
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import lightning_memsize
from lightning_memsize import GPU, Estimate, MemSizeCallback
from tests.plan.trainer.runs import Net, dataset, scaler, trainer_with

SAMPLES = Path(__file__).parents[1] / "samples"
ARGUMENTS = {
    "action": "scale",
    "budget": "90%",
    "device": GPU("Tiny", memory="700MiB", capability="8.6"),
    "verbose": False,
    "advice": True,
    "layers": 2,
    "formulas": True,
    "scan_items": 7,
    "scan_seconds": 1.5,
    "reset_peaks": False,
}


def read(name):
    data = (SAMPLES / name).read_bytes()
    return json.loads(data) if name.endswith(".json") else pickle.loads(data)


def holds(opened, stored):
    """Everything that was stored is there. Later releases may add keys at any depth."""
    if isinstance(stored, dict):
        return all(key in opened and holds(opened[key], item) for key, item in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


def test_json_of_format_1_opens_whole():
    assert holds(Estimate.from_dict(read("estimate-v1.json")).to_dict(), read("estimate-v1.json"))


def test_json_of_format_1_opens_after_fields_are_added():
    @dataclasses.dataclass(frozen=True)
    class Later(Estimate):
        host_bytes: int = 7
        stages: tuple[str, ...] = dataclasses.field(default_factory=tuple)

    opened = Later.from_dict(read("estimate-v1.json"))
    assert (opened.host_bytes, opened.stages, opened.peak_bytes) == (7, (), 79963648)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.update(format_version=99), "newer release.*upgrade"),
        (lambda data: data.pop("format_version"), "damaged.*format_version is None"),
        (lambda data: data.update(format_version="1"), "damaged.*format_version is '1'"),
        (lambda data: data.pop("peak_bytes"), "damaged: peak_bytes is missing"),
        (lambda data: data.pop("device"), "damaged: device is missing"),
        (lambda data: data["layers"][0].pop("calls"), r"damaged: layers\[0\].calls is missing"),
        (lambda data: data.update(fits="no"), "damaged: fits cannot be 'no'"),
        (lambda data: data.update(notes="one"), "damaged: notes cannot be 'one'"),
        (lambda data: data.update(method="guessed"), "damaged: method cannot be 'guessed'"),
        (lambda data: data["phases"].update(forward=None), r"damaged: phases\['forward'\] cannot be None"),
    ],
)
def test_a_damaged_or_newer_estimate_is_refused_with_the_cause(damage, message):
    damage(data := read("estimate-v1.json"))
    with pytest.raises(ValueError, match=message):
        Estimate.from_dict(data)


@pytest.mark.parametrize("data", ["{}", [], None])
def test_what_is_not_a_dict_is_refused(data):
    with pytest.raises(ValueError, match=f"it is a {type(data).__name__}"):
        Estimate.from_dict(data)


@pytest.mark.parametrize("name", ["estimate-v0.pickle", "estimate-v1.pickle"])
def test_a_pickled_estimate_opens_whole(name):
    opened = read(name)
    assert holds(opened.to_dict(), read("estimate-v0.expected.json"))
    assert opened.advice[0].setting in opened.report(layers=1, formulas=True)


@pytest.mark.parametrize("name", ["callback-v0.pickle", "callback-v1.pickle"])
def test_a_pickled_callback_opens_whole_and_runs(name):
    callback, expected = read(name), read("callback-v0.expected.json")
    assert holds(callback.estimate.to_dict(), expected["estimate"])
    assert (callback.measured, callback.state_dict()) == (expected["measured"], expected["state_dict"])
    arguments = dict(callback.__getstate__()["_memsize"]["arguments"])
    assert torch.equal(arguments.pop("example_batch"), torch.ones(4, 32))
    assert arguments == {**ARGUMENTS, "time_limit": 300, "max_batch_size": None}

    class Taking(Net):
        def training_step(self, batch, batch_idx):
            return self.net(batch.view(-1, 4)).sum()

    trainer_with(callback).fit(Taking(), DataLoader(torch.ones(8, 32), 4))
    assert (callback.estimate.device, callback.estimate.budget_bytes) == ("Tiny", 630 << 20)
    assert callback.estimate.batch_size == 4


def test_a_newer_pickled_callback_is_refused():
    state = MemSizeCallback().__getstate__()
    state["_memsize"]["format_version"] = 99
    with pytest.raises(ValueError, match="newer release"):
        MemSizeCallback().__setstate__(state)


def test_a_callback_pickles_as_its_arguments_and_results_only():
    trainer_with(callback := scaler(8)).fit(Net(), DataLoader(dataset(), 32))
    texts = [argument for _, argument, _ in pickletools.genops(pickle.dumps(callback)) if isinstance(argument, str)]
    assert [text for text in texts if text.startswith(("lightning", "tests.", "torch"))] == [
        "lightning_memsize.callback"
    ]
    torch.save(callback, file := io.BytesIO())
    with torch.serialization.safe_globals([MemSizeCallback]):
        opened = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (opened.estimate, opened.measured) == (callback.estimate, callback.measured)
    assert opened.state_dict() == callback.state_dict() != {}


class Labelled(MemSizeCallback):
    def __init__(self, label):
        super().__init__(action="raise")
        self._label = label


def test_a_copy_keeps_what_a_subclass_and_the_user_have_set():
    callback = Labelled("mine")
    callback.verbose = False
    for duplicate in (copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))):
        assert (type(duplicate), duplicate._label, duplicate.verbose) == (Labelled, "mine", False)


class Holding(Net):
    def __init__(self, callback):
        super().__init__()
        self.save_hyperparameters(logger=False)


def test_a_callback_among_the_hyperparameters_comes_back_from_a_checkpoint():
    callback = read("callback-v0.pickle")
    trainer = trainer_with()
    trainer.fit(Holding(callback), DataLoader(dataset(), 32))
    trainer.save_checkpoint("run.ckpt")
    opened = torch.load("run.ckpt", weights_only=False)["hyper_parameters"]["callback"]
    assert (opened.estimate, opened.state_dict()) == (callback.estimate, callback.state_dict())


LOAD_SAFELY = """
import {first}
import {second}
callback, estimate = torch.load("saved.pt", weights_only=True)
print(type(callback).__name__, callback.estimate == estimate, estimate.device)
"""


@pytest.mark.parametrize("order", [("lightning_memsize", "torch"), ("torch", "lightning_memsize")])
@pytest.mark.slow
def test_a_checkpoint_with_the_callback_loads_with_weights_only_once_the_package_is_imported(order):
    card = GPU("Mine", memory="8GiB", capability=(8, 6))
    callback = MemSizeCallback(device=card, budget="90%", example_batch=torch.ones(2))
    callback.estimate = lightning_memsize.estimate(torch.nn.Linear(2, 2), (1, 2), device=card)
    torch.save([callback, callback.estimate], "saved.pt")
    code = LOAD_SAFELY.format(first=order[0], second=order[1])
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
    assert printed.split() == ["MemSizeCallback", "True", "Mine"]
