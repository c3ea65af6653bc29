"""action="scale" on other people's streams. Run with -m zoo."""

import importlib

import pytest
import torch
from torch.utils.data import DataLoader

from tests.plan.trainer.runs import Net, assert_same_experiment, dataset

pytestmark = pytest.mark.zoo
SAMPLES = [(inputs.clone(), target.clone()) for inputs, target in zip(*dataset(75).tensors, strict=True)]


def webdataset():
    library = importlib.import_module("webdataset")
    with library.TarWriter("shard.tar") as writer:
        for index, (inputs, target) in enumerate(SAMPLES):
            writer.write({"__key__": f"{index:03}", "x.pth": inputs, "y.pth": target})
    samples = library.WebDataset("shard.tar", shardshuffle=False).decode().to_tuple("x.pth", "y.pth")
    return lambda: library.WebLoader(samples.batched(32), batch_size=None)


def litdata():
    library = importlib.import_module("litdata")
    cache = importlib.import_module("litdata.streaming").Cache("chunks", chunk_size=20)
    for index, (inputs, target) in enumerate(SAMPLES):
        cache[index] = inputs, target.item()
    cache.done()
    cache.merge()
    return lambda: library.StreamingDataLoader(library.StreamingDataset("chunks"), batch_size=32)


def datasets():
    columns = {"x": [inputs.tolist() for inputs, _ in SAMPLES], "y": [target.item() for _, target in SAMPLES]}
    rows = importlib.import_module("datasets").Dataset.from_dict(columns).to_iterable_dataset().with_format("torch")
    return lambda: DataLoader(rows, 32, collate_fn=lambda batch: [*torch.utils.data.default_collate(batch).values()])


@pytest.mark.parametrize("library", [webdataset, litdata, datasets])
def test_a_stream_is_scaled_to_the_weights_of_the_unscaled_run(library):
    loader = library()
    assert_same_experiment(lambda: (Net(), loader()), fitting=10, max_epochs=2)
