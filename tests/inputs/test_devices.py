"""The stand-in for torch.cuda here tests logic. Only the test marked cuda touches a real card."""

import dataclasses
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_memsize.gpus import KNOWN_GPUS
from lightning_memsize.inputs import devices
from lightning_memsize.inputs.devices import GPU, Device, check_device, resolve_budget, resolve_target
from lightning_memsize.inputs.host_memory import HostMemory
from lightning_memsize.records.target import GpuSpec
from lightning_memsize.units import GIB, Share
from tests import null_gpu


@pytest.fixture(autouse=True)
def plain_host(request, monkeypatch):
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"):
        monkeypatch.delenv(name, raising=False)
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def two_cards(monkeypatch):
    state = SimpleNamespace(fraction=1.0)
    cards = [("NVIDIA GeForce RTX 4060 Ti", 16, 9, 34), ("NVIDIA GeForce RTX 3060", 8, 6, 28)]
    properties = [
        SimpleNamespace(name=name, total_memory=size * GIB, major=8, minor=minor, multi_processor_count=count)
        for name, size, minor, count in cards
    ]
    for name, function in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 0,
        "get_device_properties": properties.__getitem__,
        "mem_get_info": lambda index: ((10, 3)[index] * GIB, properties[index].total_memory),
        "memory_reserved": lambda index: (2, 1)[index] * GIB,
        "memory_allocated": lambda index: (1, 0)[index] * GIB,
        "memory_snapshot": list,
        "get_allocator_backend": lambda: "native",
        "get_per_process_memory_fraction": lambda index: state.fraction,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return state


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        *((spelling, card.name) for card in KNOWN_GPUS for spelling in (card.name, f" {card.name.lower()} ")),
        ("Tesla T4", "T4"),
        ("V100", "V100-16GB"),
        ("Tesla V100-SXM2-16GB", "V100-16GB"),
        ("Tesla V100-PCIE-32GB", "V100-32GB"),
        ("NVIDIA A10G", "A10G"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB"),
        ("NVIDIA A100-PCIE-40GB", "A100-40GB"),
        ("a100 80 gb", "A100-80GB"),
        ("A100_40G", "A100-40GB"),
        ("A100\N{NO-BREAK SPACE}(80 GiB)", "A100-80GB"),
        ("A800-SXM4-80GB", "A800-80GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("H100-80GB", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("rtx-4090", "RTX 4090"),
        ("RTX3060 12GB", "RTX 3060"),
        ("NVIDIA RTX A6000", "RTX A6000"),
        ("NVIDIA A10", "A10"),
        ("NVIDIA L40", "L40"),
        ("NVIDIA H20", "H20"),
        ("NVIDIA H100 NVL", "H100 NVL"),
        ("H100 94GB", "H100 NVL"),
        ("H200 141GB", "H200"),
        ("Tesla P100-PCIE-16GB", "P100"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000"),
        ("4060 ti 16gb", "RTX 4060 Ti-16GB"),
        ("RTX 4070 Ti", "RTX 4070 Ti"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti SUPER"),
    ],
)
def test_names_as_people_type_them(typed, name):
    target = resolve_target(typed)
    assert (target.kind, target.name, target.live) == ("cuda", name, False)
    assert target.free_bytes == target.total_bytes == target.gpu.total_bytes


@pytest.mark.parametrize(
    "typed",
    [
        *("RTX 3060 8GB", "RTX 4090 D", "NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 6000", "RTX 4070 Laptop GPU"),
        *("T400", "V100S", "A100-20GB", "A100 40GB 80GB", "A10M", "L40G", "H800 PCIe", "GH200 144GB", "P100 12GB"),
        *("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "", "gpu", "cuda:-1", "cuda:x", torch.device("meta")),
    ],
)
def test_another_card_never_matches_a_near_one(typed):
    with pytest.raises(ValueError, match=r"not a known device.*(nearest|RTX 4090).*GPU\("):
        check_device(typed)


@pytest.mark.parametrize("typed", ["A100", "nvidia a100 sxm4"])
def test_an_ambiguous_name_is_refused_with_its_choices(typed):
    with pytest.raises(ValueError, match=r'"A100-40GB" or "A100-80GB"\.$'):
        check_device(typed)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 'nearest: "RTX 4090"'),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 'nearest: "A100-40GB"'),
        ("RTX 4009", '"RTX 4090"'),
        ("RTX 4060 Ti", '"RTX 4060 Ti-8GB" or "RTX 4060 Ti-16GB"'),
        ("xla:0", "xla devices are not modelled"),
    ],
)
def test_a_refusal_points_the_way(typed, words):
    with pytest.raises(ValueError, match=words):
        check_device(typed)


def test_the_docs_list_every_card_as_it_is():
    text = (Path(__file__).parents[1] / "benchmarks/card_sources.md").read_text()
    manual = (Path(__file__).parents[2] / "docs/devices.md").read_text()
    for card in KNOWN_GPUS:
        assert f"{card.name}," in manual or f"{card.name}." in manual
        major, minor = card.capability
        assert f"| {card.name} | {card.total_bytes >> 20} | {major}.{minor} | {card.multiprocessors} |" in text


def test_plain_v100_says_which_it_took():
    assert "V100-32GB" in resolve_target("V100").notes[0]
    assert resolve_target("V100 16GB").notes == ()


@pytest.mark.parametrize("device", [0, None, ["cuda"]])
def test_other_types_are_refused(device):
    with pytest.raises(TypeError, match="cuda:0"):
        check_device(device)


def test_checking_does_not_touch_cuda(monkeypatch):
    monkeypatch.setattr(torch, "cuda", None)
    for device in ("cuda", " CUDA:3", torch.device("cuda", 1), "mps", "H100", GPU("x", "8GiB", "8.6")):
        check_device(device)


def test_cuda_without_a_gpu_says_to_name_one():
    with pytest.raises(ValueError, match="name the GPU"):
        resolve_target("cuda")


@pytest.mark.parametrize("capability", [(8, 6), [8, 6], "8.6", " 8.6 ", 8.6, "sm_86"])
def test_a_described_card(capability):
    gpu = GPU("mine", memory="24 GiB", capability=capability, multiprocessors=82)
    assert gpu == GPU("mine", 24 * GIB, (8, 6), 82) == pickle.loads(pickle.dumps(gpu))
    assert resolve_target(gpu).gpu == GpuSpec("mine", 24 * GIB, (8, 6), 82)
    with pytest.raises(dataclasses.FrozenInstanceError):
        gpu.memory = 1


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("memory", value) for value in (24, 24564, "90%", "lots")),
        *(("capability", value) for value in (86, "8", (8,), (8, 6, 0), None)),
        *(("multiprocessors", value) for value in (0, 1.5, True)),
        ("name", " "),
    ],
)
def test_a_bad_description_names_its_field(field, value):
    with pytest.raises(ValueError, match=f"^{field}="):
        GPU(**{"name": "mine", "memory": "24GiB", "capability": "8.6", field: value})


@pytest.mark.parametrize("capability", ["8.9", "'8.9'", "[8, 9]"])
def test_a_card_described_in_yaml(capability):
    """jsonargparse is what LightningCLI reads its YAML with."""
    jsonargparse = pytest.importorskip("jsonargparse")
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--device", type=Device | None)
    config = parser.parse_string(f"device:\n  name: RTX 4080\n  memory: 15.5GiB\n  capability: {capability}")
    instantiate = getattr(parser, "instantiate", None) or parser.instantiate_classes
    assert instantiate(config).device == GPU("RTX 4080", "15.5GiB", (8, 9))


def test_a_live_budget_is_free_plus_own_reserved(two_cards):
    first, second = resolve_target("cuda"), resolve_target(torch.device("cuda:1"))
    assert (first.live, first.free_bytes, second.free_bytes) == (True, 12 * GIB, 4 * GIB)
    assert first.gpu == GpuSpec("NVIDIA GeForce RTX 4060 Ti", 16 * GIB, (8, 9), 34)
    two_cards.fraction = 0.5
    assert (resolve_target("cuda").free_bytes, resolve_target("cuda:1").free_bytes) == (8 * GIB, 4 * GIB)
    with pytest.raises(ValueError, match='"cuda:1"'):
        resolve_target("cuda:2")


def test_a_live_card_wins_over_the_table_only_if_it_is_that_card(two_cards):
    assert resolve_target("RTX 3060").total_bytes == 8 * GIB
    assert resolve_target("RTX 4060").gpu in KNOWN_GPUS


def test_allocator_settings_come_from_the_environment(two_cards, monkeypatch):
    config = "expandable_segments:True,per_process_memory_fraction:0.5"
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", config)
    named = resolve_target("H100")
    assert (named.allocator_config, named.free_bytes) == (config, named.total_bytes // 2)
    assert torch.__version__.startswith("{}.{}.".format(*named.torch_version))
    monkeypatch.setattr(sys, "platform", "linux")
    assert resolve_target("cuda").allocator_config == config
    monkeypatch.setattr(sys, "platform", "win32")
    assert resolve_target("cuda").allocator_config.endswith(",expandable_segments:False")


def test_the_cpu_budget_gets_resident_tensors_back_and_is_shared_by_ranks(monkeypatch):
    monkeypatch.setattr(devices, "host_memory", lambda: HostMemory(16 * GIB, 8 * GIB))
    assert resolve_target("cpu").free_bytes == 8 * GIB
    assert resolve_target("cpu", resident_bytes=GIB).free_bytes == 9 * GIB
    assert resolve_target("cpu", resident_bytes=GIB, local_ranks=4).free_bytes == 3 * GIB
    assert resolve_target("cpu", resident_bytes=99 * GIB).free_bytes == 16 * GIB


def test_mps(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ValueError, match="Mac"):
        resolve_target("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 11 * GIB)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: GIB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 2 * GIB)
    monkeypatch.setattr(devices, "host_memory", lambda: HostMemory(32 * GIB, 20 * GIB))
    assert resolve_target("mps").free_bytes == 10 * GIB
    monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", "0.5")
    assert resolve_target("mps").free_bytes == 4.5 * GIB
    monkeypatch.setattr(devices, "host_memory", lambda: HostMemory(32 * GIB, 2 * GIB))
    assert resolve_target("mps").free_bytes == 3 * GIB


def test_a_share_is_of_the_total_not_of_what_is_free(two_cards):
    target = resolve_target("cuda")
    assert [resolve_budget(budget, target) for budget in (None, 5, Share(0.5))] == [12 * GIB, 5, 8 * GIB]


@pytest.mark.cuda
def test_a_real_card_s_budget_keeps_this_process_s_own_memory():
    before = resolve_target("cuda")
    held = torch.empty(GIB // 2, dtype=torch.uint8, device="cuda")
    assert resolve_target("cuda").free_bytes == pytest.approx(before.free_bytes, abs=held.numel() // 4)
    assert 0 < before.free_bytes < before.total_bytes


@pytest.mark.cuda(card="L4", mib=8000)
def test_no_budget_exceeds_what_a_live_card_has_free():
    null_gpu.occupy(5000 << 20)
    target = resolve_target("cuda")
    assert [resolve_budget(budget, target) >> 20 for budget in (None, Share(0.9), 20 * GIB, GIB)] == [2500] * 3 + [1024]
    assert resolve_budget(100 * GIB, resolve_target("H100")) == 100 * GIB
