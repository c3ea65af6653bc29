"""Save and load with real libraries under a redirection: python saving_libraries.py FOLDER DIR_FD.

It runs once with that directory descriptor and once without. Most libraries are imported before the redirection is
installed, as in a callback's child, and h5py and datasets afterwards.
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torch import load, save
from torch.utils.tensorboard import SummaryWriter
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lightning_memsize.isolation.files.redirection import Redirection


def tensors():
    ones = torch.ones(3)
    save(ones, "c")
    assert load("c").equal(ones)
    assert load(Path("c"), mmap=True).equal(ones)
    if hasattr(torch.jit, "trace"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TorchScript is deprecated.
            torch.jit.save(torch.jit.trace(torch.nn.ReLU(), ones), "traced.pt")
            torch.jit.load("traced.pt").save("again.pt")
            assert torch.jit.load("again.pt")(ones).equal(ones)
    ones.numpy().tofile("raw")
    assert torch.from_file("raw", shared=True, size=3).equal(ones)
    save_file({"ones": ones}, "a/model.safetensors", metadata={"format": "pt"})
    assert load_file("a/model.safetensors")["ones"].equal(ones)
    with safe_open("a/model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
    np.savetxt("a/b", ones.numpy())
    assert np.loadtxt("a/b").tolist() == [1, 1, 1]


def logs():
    with SummaryWriter("runs/new") as writer:
        writer.add_scalar("loss", 1.0)
    assert b"loss" in next(Path("runs/new").iterdir()).read_bytes()
    for version, kind in enumerate([CSVLogger, TensorBoardLogger]):
        logger = kind("logs")
        logger.log_hyperparams({"rate": 0.1})
        logger.log_metrics({"loss": 1.0}, step=0)
        logger.finalize("success")
        assert logger.version == version
    assert "loss" in Path("logs/lightning_logs/version_0/metrics.csv").read_text()


def tokenizer():
    words = Tokenizer(models.WordLevel({"?": 0, "word": 1}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("tokenizer")
    assert AutoTokenizer.from_pretrained("tokenizer")("word")["input_ids"] == [1]


def tables(redirection):
    import datasets
    import h5py
    from pyarrow import parquet

    rows = datasets.load_dataset("json", data_files="rows.jsonl", split="train")
    redirection.end_direct_writes()
    rows = rows.map(lambda row: {"y": 2 * row["x"]})
    rows.save_to_disk("saved")
    assert datasets.load_from_disk("saved")[:]["y"] == [2, 4]
    parquet.write_table(rows.data.table, "rows.parquet")
    assert parquet.read_table("rows.parquet")["y"].to_pylist() == [2, 4]
    for mode, name in [("w", "first"), ("a", "second")]:
        with h5py.File("store.h5", mode) as store:
            store[name] = [1]
    with h5py.File("store.h5") as store:
        assert list(store) == ["first", "second"]


def run(folder, dir_fd):
    scratch = folder / f"scratch-{dir_fd}"
    (scratch / "tmp").mkdir(parents=True)
    tempfile.tempdir = str(scratch / "tmp")
    os.environ["HF_HOME"] = str(folder / "hub" / str(dir_fd))
    redirection = Redirection(str(scratch), direct_folders=[os.environ["HF_HOME"]], dir_fd=dir_fd)
    redirection.install()
    tensors()
    logs()
    tokenizer()
    tables(redirection)


if __name__ == "__main__":
    child = os.fork()
    run(Path(sys.argv[1]), int(sys.argv[2]) if child else None)
    if child:
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
