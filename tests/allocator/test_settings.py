import pytest

from lightning_memsize.allocator.settings import Settings, config_from, parse_settings
from lightning_memsize.units import MIB

OLD, NEW = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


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
    assert parse_settings(config) == Settings(expandable_segments=True, max_split_bytes=128 * MIB)


def test_a_list_of_divisions_does_not_swallow_the_next_setting():
    settings = parse_settings("roundup_power2_divisions:[256:1,512:2,1024:4,>:8],expandable_segments:True")
    assert settings == Settings(expandable_segments=True, divisions=(1,) * 9 + (2, 4) + (8,) * 5)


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
    assert settings == Settings(notes=(note,))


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
