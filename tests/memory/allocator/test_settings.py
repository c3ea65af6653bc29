import pytest
import torch

from lightning_memsize.memory.allocator.settings import AllocatorSettings, config_from, parse_settings
from lightning_memsize.units import MIB

OLD, HIP, NEW = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


@pytest.mark.parametrize(
    "config",
    [
        "expandable_segments:True,max_split_size_mb:128",
        " max_split_size_mb : 128 , expandable_segments: True,",
        "backend:native,pinned_num_register_threads:8,max_split_size_mb:128MB,expandable_segments:True",
        "expandable_segments:False,max_split_size_mb:128,expandable_segments:True",
    ],
)
def test_spellings_of_the_same_settings(config):
    assert parse_settings(config) == AllocatorSettings(expandable_segments=True, max_split_bytes=128 * MIB)


def test_a_list_of_divisions_does_not_swallow_the_next_setting():
    settings = parse_settings("roundup_power2_divisions:[256:1,512:2,1024:4,>:8],expandable_segments:True")
    assert settings == AllocatorSettings(expandable_segments=True, divisions=(1,) * 9 + (2, 4) + (8,) * 5)


@pytest.mark.parametrize(
    "config",
    [
        "expandable_segments:true",
        "expandable_segments=True",
        "max_split_size_mb:0",
        "max_split_size:128",
        "roundup_power2_divisions:3",
        "roundup_power2_divisions:[256]",
        "per_process_memory_fraction:2",
        "backend:cudaMallocAsync",
    ],
)
def test_what_is_not_modelled_is_left_out_and_named(config):
    settings = parse_settings(config)
    (note,) = settings.notes
    assert config in note
    assert settings == AllocatorSettings(notes=(note,))


@pytest.mark.cuda(card="L4")
def test_sizes_are_refused_where_torch_refuses_them():
    torch.cuda.init()
    sizes = (10, 11, 19, 20, 21, 64)
    configs = [f"{key}:{size}" for key in ("max_split_size_mb", "max_non_split_rounding_mb") for size in sizes]
    configs += [f"large_segment_size_mb:{size}" for size in sizes]
    configs += [f"large_segment_size_mb:{large},max_split_size_mb:{size}" for large in (12, 40) for size in sizes]
    for config in configs:
        try:
            torch._C._accelerator_setAllocatorSettings(config)
        except (RuntimeError, ValueError):
            assert parse_settings(config).notes, config
        else:
            assert not parse_settings(config).notes, config


@pytest.mark.parametrize(
    ("environment", "rocm", "config", "notes"),
    [
        ({HIP: "h"}, True, "h", []),
        ({HIP: "h"}, False, "", []),
        ({HIP: "h", NEW: "b"}, True, "h", [f"{NEW} is not applied, because {HIP} takes precedence."]),
        ({HIP: "h", OLD: "a"}, True, "a", [f"{HIP} is not applied, because {OLD} takes precedence."]),
    ],
)
def test_rocm_has_a_variable_of_its_own(environment, rocm, config, notes):
    assert config_from(environment, (2, 14), rocm=rocm) == (config, notes)


def test_garbage_collection_is_noted():
    assert "garbage_collection_threshold" in parse_settings("garbage_collection_threshold:0.8").notes[0]


@pytest.mark.parametrize(
    ("environment", "version", "config", "noted"),
    [
        ({}, (2, 13), "", None),
        ({OLD: "a"}, (2, 6), "a", None),
        ({NEW: "b"}, (2, 13), "b", None),
        ({OLD: "a", NEW: "a"}, (2, 6), "a", None),
        ({NEW: "b"}, (2, 9), "", f"needs {OLD}"),
        ({OLD: "a", NEW: "b"}, (2, 14), "a", "precedence"),
        ({OLD: "", NEW: "b"}, (2, 14), "", "precedence"),
        ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, (2, 13), "", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
        ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "0"}, (2, 13), "", None),
    ],
)
def test_which_variable_is_obeyed(environment, version, config, noted):
    found, notes = config_from(environment, version)
    assert found == config
    assert [noted in note for note in notes] == ([True] if noted else [])
