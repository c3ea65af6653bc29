"""Each form in which people batch their samples, cut in a real run and held against the run that is not."""

import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate
from transformers import BatchEncoding

from lightning_memsize import MemSizeCallback, is_rehearsing
from lightning_memsize.inputs.cutting.forms import form_of
from tests.micro_batches.faults import out_of_memory
from tests.plan.trainer.runs import WIDTH, Net, memsize_warnings, trainer_with, weights

Pair = collections.namedtuple("Pair", ["inputs", "targets"])


@dataclasses.dataclass
class Fields:
    inputs: torch.Tensor
    targets: torch.Tensor
    temperature: float = 1.0


def samples(varying):
    picker, generator = random.Random(0), torch.Generator().manual_seed(0)
    lengths = [picker.randint(4, 30) if varying else 8 for _ in range(41)]
    return [
        (torch.randn(length, WIDTH, generator=generator), torch.tensor(at / 41)) for at, length in enumerate(lengths)
    ]


def detector(batch):
    images, labels = zip(*batch, strict=True)
    return list(images), [{"boxes": image[:3], "label": label} for image, label in zip(images, labels, strict=True)]


def nested(batch):
    inputs, targets = default_collate(batch)
    return {"x": {"image": inputs}, "y": targets.numpy(), "paths": [f"{each:.3f}" for each in targets], "mode": "train"}


def from_nested(batch):
    assert batch["paths"] == [f"{each:.3f}" for each in batch["y"]] and batch["mode"] == "train"
    return batch["x"]["image"], torch.from_numpy(batch["y"])


def unzipped(batch):
    return tuple(zip(*batch, strict=True))


# For each form: whether the samples differ in size, the collate_fn, and how the step finds its inputs and targets.
FORMS = {
    "lists of images and targets": (True, detector, lambda batch: (batch[0], [each["label"] for each in batch[1]])),
    "torchvision's zip": (True, unzipped, tuple),
    "a dict of lists": (True, lambda batch: dict(zip("xy", map(list, unzipped(batch)), strict=True)), dict.values),
    "a list beside a tensor": (True, lambda batch: [list(unzipped(batch)[0]), torch.stack(unzipped(batch)[1])], tuple),
    "a list of samples": (True, list, unzipped),
    "nested dicts, an array and texts": (False, nested, from_nested),
    "a named tuple": (False, lambda batch: Pair(*default_collate(batch)), lambda batch: (batch.inputs, batch.targets)),
    "a dataclass": (False, lambda batch: Fields(*default_collate(batch)), lambda batch: (batch.inputs, batch.targets)),
    "a tokenizer's output": (
        False,
        lambda batch: BatchEncoding(dict(zip(("input_ids", "labels"), default_collate(batch), strict=True))),
        lambda batch: (batch.input_ids, batch.labels),
    ),
}


class Unpacking(Net):
    def __init__(self, unpack, most):
        super().__init__()
        self.unpack, self.most = unpack, most

    def training_step(self, batch):
        inputs, targets = self.unpack(batch)
        if len(inputs) > self.most and not is_rehearsing():
            raise out_of_memory()
        self.sizes.append(len(inputs))
        self.order += [float(target) for target in targets]
        return (torch.stack([self.net(each).mean() for each in inputs]) - torch.stack(list(targets))).square().mean()


@pytest.mark.parametrize("form", FORMS)
def test_it_is_cut_and_gives_the_same_weights(form):
    varying, collate, unpack = FORMS[form]
    loader = DataLoader(samples(varying), 16, collate_fn=collate)
    trainer_with().fit(plain := Unpacking(unpack, 16), loader)
    with memsize_warnings() as warned:
        trainer_with(MemSizeCallback(action="scale", verbose=False)).fit(module := Unpacking(unpack, 5), loader)
    assert module.order == plain.order and 1 < max(module.sizes) <= 5
    assert len(warned) == 1 and "differ" not in warned[0], warned
    torch.testing.assert_close(weights(module), weights(plain), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "batch",
    [
        [torch.ones(20, 8, 4), torch.ones(8)],
        [torch.ones(8, 4), torch.ones(8, 8).to_sparse()],
        {"images": torch.ones(8, 3), "boxes of all images": torch.ones(19, 5)},
        {"inputs": torch.ones(8, 4), "weights": np.ones(3)},
        nn.utils.rnn.pack_sequence([torch.ones(3, 4)] * 8),
    ],
    ids=["time first", "sparse", "concatenated", "an array for all", "packed"],
)
def test_a_batch_with_a_part_that_has_no_row_for_each_sample_is_not_cut(batch):
    assert form_of(batch, 8) is None
