"""Planning from a Mac or from Windows, as far as Linux can show it."""

import mmap
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_memsize import estimate
from lightning_memsize._compat import zeros
from lightning_memsize._compat.transformers_host import accelerator_flags
from lightning_memsize.units import GIB
from tests.witness import Witness


@pytest.mark.parametrize("flag", ["_is_torch_mps_available", "_is_torch_xpu_available"])
def test_transformers_takes_the_cards_path_whatever_this_machine_has(flag, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations import sdpa_attention

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 50}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_attention_heads=8, num_key_value_heads=1, **sizes))
    batch = {"input_ids": torch.ones(4, 512, dtype=torch.long), "attention_mask": torch.ones(4, 512).triu().long()}
    options = {"device": "L4", "loss_fn": lambda module, batch: module(**batch).last_hidden_state.sum()}
    plain = estimate(model, batch, **options)
    monkeypatch.setattr(sdpa_attention, flag, True)
    assert estimate(model, batch, **options).peak_bytes == plain.peak_bytes
    assert (sdpa_attention, flag) in accelerator_flags()


def test_a_step_that_picks_this_machines_mps_is_counted_on_the_card():
    def peak(name):
        def loss_fn(module, batch):
            return module(batch).sum() + torch.ones(1 << 26, device=name).sum()

        return estimate(nn.Linear(4, 4), (2, 4), device="L4", loss_fn=loss_fn).peak_bytes

    assert peak("mps") == peak("cuda") > GIB // 4


@pytest.mark.skipif(sys.platform != "linux", reason="counts blocks on disk")
def test_without_private_mappings_the_zeros_are_a_sparse_file(monkeypatch):
    sizes = Witness()

    def recording(descriptor, size_bytes, **options):
        sizes.append((size_bytes, os.fstat(descriptor).st_blocks * 512))
        return mmap.mmap(descriptor, size_bytes, **options)

    as_on_windows = SimpleNamespace(mmap=recording, ACCESS_READ=mmap.ACCESS_READ, ACCESS_WRITE=mmap.ACCESS_WRITE)
    monkeypatch.setattr(zeros, "mmap", as_on_windows)
    layer = nn.Linear(1 << 16, 17 << 12, device="meta")
    assert estimate(layer, (2, 1 << 16), device="L4").method == "traced"
    mapped_bytes, disk_bytes = max(sizes)
    assert mapped_bytes >= 17 * GIB
    assert disk_bytes < 1 << 20
    assert zeros.map_zeros(GIB)[GIB - 2 :] == b"\0\0"


def test_without_sparse_files_the_zeros_are_still_there(monkeypatch):
    def refuse(descriptor):
        raise OSError

    monkeypatch.delattr(mmap, "MAP_PRIVATE", raising=False)
    monkeypatch.setattr(zeros, "_make_sparse", refuse)
    assert zeros.map_zeros(4096)[:] == bytes(4096)
