"""Each test fails when a private torch name in _compat/torch_cpu.py stops meaning what we rely on."""

import platform
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lightning_memsize._compat import torch_cpu


@pytest.mark.skipif(platform.system() != "Linux", reason="the truth is /proc/cpuinfo")
def test_instructions_are_those_of_the_processor():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert torch_cpu.has_avx512() == ({"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= flags)
    assert torch_cpu.has_avx512_bf16() == ("avx512_bf16" in flags)


def test_onednn_is_asked_about_half_precision():
    assert isinstance(torch_cpu.onednn_computes_in(torch.bfloat16), bool)
    assert not torch_cpu.onednn_computes_in(torch.float32)
    with torch.backends.mkldnn.flags(enabled=False):
        assert not torch_cpu.onednn_computes_in(torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_convolution_backend_is_the_one_that_runs(dtype):
    image = torch.ones(4, 8, 32, 32, dtype=dtype)
    weight = torch.ones(8, 8, 3, 3, dtype=dtype)
    with torch.profiler.profile() as profiler:
        F.conv2d(image, weight)
    ran = {event.name for event in profiler.events()}
    backend = torch_cpu.convolution_backend(image, weight, ([1, 1], [0, 0], [1, 1], False, [0, 0], 1))
    assert {"Mkldnn": "aten::mkldnn_convolution", "Slow2d": "aten::_slow_conv2d_forward"}[backend] in ran
