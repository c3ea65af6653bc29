"""What a script finds before it trains: the GPU that is planned for, and models without their weights."""

from pathlib import Path

import pytest
import torch

import lightning_memsize
from lightning_memsize.isolation import forking
from lightning_memsize.units import MIB
from tests.benchmarks import own_loops
from tests.cli.scripts import files_written

FIT = "pl.Trainer(accelerator='gpu', devices=1).fit(model, loader())"


def test_the_script_sees_the_card(planned):
    body = f"""
assert torch.cuda.is_available() and torch.cuda.device_count() == 2 and torch.accelerator.is_available()
assert torch.cuda.get_device_name() == "T4" and torch.cuda.get_device_capability(0) == (7, 5)
assert torch.cuda.is_bf16_supported() and not torch.cuda.is_bf16_supported(including_emulation=False)
assert 13 < torch.cuda.mem_get_info()[0] / 2**30 < torch.cuda.get_device_properties(0).total_memory / 2**30 < 15
torch.cuda.set_device(0)
pl.seed_everything(0)
model = Model().cuda()
assert model.net[0].weight.device == torch.device("cuda:0")
table = torch.arange(6).to("cuda") * 2
assert table.is_cuda and table.cpu().tolist() == [0, 2, 4, 6, 8, 10] and not table.cpu().is_cuda
with torch.device("cuda"):
    assert torch.zeros(1).is_cuda
torch.set_default_device("cuda")
assert torch.tensor([1]).is_cuda and torch.nn.Linear(1, 1).weight.is_cuda
torch.set_default_device("cpu")
{FIT}
"""
    assert planned(body, "--gpu", "T4", "--devices", "2").device == "T4"
    assert torch.cuda.device_count.__module__ == "torch.cuda" and not hasattr(torch.cuda.device_count, "__wrapped__")


@pytest.mark.parametrize("may_fork", [True, False])
def test_what_the_script_leaves_on_the_card_is_counted_and_its_model_only_once(planned, monkeypatch, may_fork):
    monkeypatch.setattr(forking, "IS_SUPPORTED", forking.IS_SUPPORTED and may_fork)
    torch.save({"table": torch.zeros(4 * MIB)}, "table.pt")
    plain = planned(f"model = Model(2**16)\n{FIT}", "--gpu", "L4")
    body = f"model = Model(2**16).cuda()\nkept = torch.load('table.pt', map_location='cuda')\n{FIT}"
    assert planned(body, "--gpu", "L4").peak_bytes - plain.peak_bytes == pytest.approx(16 * MIB, abs=MIB)


def test_weights_beyond_the_hosts_memory_in_init(planned):
    estimate = planned(f"model = Model(2**30)\n{FIT}", "--gpu", "L4", "--budget", "1TiB")
    assert estimate.breakdown["parameters"] == pytest.approx(18 * 4 * 2**30, rel=0.001)


def test_a_connector_that_the_script_builds_itself(planned):
    body = f"""
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
_AcceleratorConnector(accelerator="gpu", devices=[1])
model = Model()
{FIT}
"""
    assert planned(body).fits


@pytest.mark.forks
def test_a_failure_of_ours_is_not_blamed_on_the_script(command, monkeypatch):
    monkeypatch.setattr("lightning_memsize.rehearsal.tracing.device_mode._as_device", {}.__getitem__)
    status, _, err = command("torch.ones(1).cuda()", "--gpu", "L4")
    assert (status, "lightning-memsize itself raised KeyError" in err) == (2, True)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("torch.ones(2) @ torch.ones(3)", "RuntimeError"),
        ("import not_installed", "ModuleNotFoundError"),
        ("torch.load('absent.pt')", "FileNotFoundError"),
        ("torch.optim.AdamW([])", "ValueError"),
        ("torch.nn.Linear(2, 2)(torch.ones(3))", "RuntimeError"),
        ("list(torch.utils.data.DataLoader([torch.ones(1), torch.ones(2)], 2))", "RuntimeError"),
    ],
)
def test_a_failure_of_the_script_is_not_blamed_on_us(command, body, error):
    status, _, err = command(body, "--gpu", "L4")
    assert (status, f"raised {error}" in err, "itself" in err) == (2, True, False)


@pytest.mark.parametrize(("options", "written"), [((), set()), (("--keep-writes",), {"real.npy"})])
def test_made_up_values_reach_no_file(command, options, written):
    body = """
import numpy
numpy.save("real.npy", torch.ones(2).cuda().cpu().numpy())
net = Model().net.cuda()
torch.save(net.state_dict(), "weights.pt")
numpy.save("features.npy", torch.cat([net(x.cuda()) for (x,) in loader()]).detach().cpu().numpy())
numpy.load("features.npy")
"""
    Path("weights.pt").write_text("precious")
    assert "ended without calling" in command(body, "--gpu", "L4", *options)[2]
    assert (files_written(), Path("weights.pt").read_text()) == ({*written, "weights.pt"}, "precious")


@pytest.mark.slow
def test_from_pretrained_in_init_reads_only_the_config(planned):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 2**16, "intermediate_size": 2**16, "num_hidden_layers": 1, "num_attention_heads": 512}
    transformers.LlamaConfig(**sizes, vocab_size=1024, tie_word_embeddings=True).save_pretrained("config_only")
    body = """
from transformers import AutoModelForCausalLM
class Language(Model):
    def __init__(self):
        super().__init__()
        self.net = AutoModelForCausalLM.from_pretrained("config_only", dtype=torch.bfloat16, device_map="auto")
        assert self.net.device.type == "cuda"
        self.net.save_pretrained("copy")

    def training_step(self, x):
        return self.net(x, labels=x).loss
pl.Trainer(accelerator="gpu").fit(Language(), DataLoader(torch.ones(4, 8, dtype=torch.long)))
"""
    estimate = planned(body, "--gpu", "B300")
    assert estimate.breakdown["parameters"] == pytest.approx(2 * (7 * 2**32 + 1024 * 2**16), rel=0.001)
    assert files_written() == {"config_only", "config_only/config.json"}


@pytest.mark.slow
def test_diffusers_reads_only_the_config_and_is_told_which_blocks_to_checkpoint(planned):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "add_attention": False}
    unet = diffusers.UNet2DModel(block_out_channels=[64], layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("pipeline")
    next(Path("pipeline/unet").glob("*.safetensors")).unlink()
    body = """
from diffusers import DDPMPipeline
unet = DDPMPipeline.from_pretrained("pipeline", torch_dtype=torch.bfloat16, variant="fp16").to("cuda").unet.train()
optimizer = torch.optim.SGD(unet.parameters())
while True:
    unet(torch.ones(4, 3, 64, 64).cuda().bfloat16(), 1).sample.sum().backward()
    optimizer.step()
"""
    estimate = planned(body, "--gpu", "L4", "--advice")
    assert estimate.breakdown["parameters"] == pytest.approx(2 * unet.num_parameters(), rel=0.03)
    assert estimate.advice[0].setting.startswith("lightning_memsize.checkpoint_blocks(model, ")

    def count_saved_tensors():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
            unet(torch.ones(1, 3, 16, 16), 1)
        return len(saved)

    saved_before = count_saved_tensors()
    exec(estimate.advice[0].setting, {"lightning_memsize": lightning_memsize, "model": unet})
    assert count_saved_tensors() < saved_before


@pytest.mark.slow
def test_a_quantized_gpt2_has_the_peak_of_one_that_is_really_loaded(emulator, tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_layer=1)).save_pretrained("gpt2")
    script = [str(own_loops.LOOPS / "pretrained.py"), str(tmp_path / "gpt2"), "loop", "bfloat16", "4bit", "device_map"]
    peak_bytes = emulator.call(own_loops.real_peak, script, card=own_loops.CARD)
    Path("gpt2/model.safetensors").unlink()
    assert own_loops.planned(script)["peak_bytes"] == pytest.approx(peak_bytes, rel=0.02)
