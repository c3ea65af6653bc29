import ctypes
import functools
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from lightning_memsize import MemSizeWarning, describe_op, estimate
from tests.libraries.workloads import WORKLOADS, Inference, Task, llama, llama_config, own_loss, tokens
from tests.witness import Witness

MIB = 2**20
GENERATED = Witness()


pytestmark = pytest.mark.usefixtures("lasting_workspaces")


def on_l4(loss, module=None, **options):
    module = nn.Linear(256, 256) if module is None else module
    return estimate(module, torch.ones(1024, 256), device="L4", loss_fn=lambda model, x: loss(model(x)), **options)


def extra_mib(loss):
    """In forward, beside a step that only sums."""
    return (on_l4(loss).phases["forward"] - on_l4(torch.sum).phases["forward"]) / MIB


class Packed(torch.Tensor):
    """A wrapper that says nothing of what it holds, and ignores requests to move."""

    @staticmethod
    def __new__(cls, bits):
        return torch.Tensor._make_wrapper_subclass(cls, bits.shape, dtype=torch.float32, device=bits.device)

    def __init__(self, bits):
        self.bits = bits

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            return Packed(args[0].bits)
        return op(*tree_map_only(Packed, lambda packed: packed.bits.float(), args), **(kwargs or {}))

    __torch_function__ = torch._C._disabled_torch_function_impl


def test_an_unknown_subclass_counts_as_what_it_holds():
    frozen = nn.Linear(256, 4096, bias=False)
    frozen.weight = nn.Parameter(Packed(torch.zeros(4096, 256, dtype=torch.int8)), requires_grad=False)
    result = on_l4(torch.sum, nn.Sequential(nn.Linear(256, 256, bias=False), frozen))
    assert result.method == "traced"
    assert result.breakdown["parameters"] == MIB + MIB // 4


def test_quantized_weights_on_the_meta_device_count_in_full():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    with torch.device("meta"):
        base = nn.Sequential(*(nn.Linear(2**15, 2**15, bias=False) for _ in range(24))).requires_grad_(False)
        quantize_(base, Int8WeightOnlyConfig())
        result = on_l4(torch.sum, nn.Sequential(nn.Linear(256, 2**15), base))
    assert (result.method, result.fits) == ("traced", False)
    assert result.breakdown["parameters"] == pytest.approx(24 * 2**30, rel=0.01)


def test_paged_state_is_named_and_counted_on_the_host():
    run = WORKLOADS["bitsandbytes PagedAdamW32bit"]()
    result = estimate(run.module, run.batch, device="L4")
    assert result.host["paged"] == 2 * 4 * 4 * 2048**2
    assert any("paged out" in note for note in result.notes)


@pytest.mark.forks
def test_a_kernel_in_python_is_traced():
    @torch.library.custom_op("memsize_tests::in_python", mutates_args=())
    def in_python(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(16, 1).sum()

    in_python.register_autograd(lambda context, gradient: gradient.expand(1024, 256))
    assert extra_mib(in_python) == pytest.approx(16, abs=0.1)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its Triton needs a driver to define such a kernel")
def test_a_triton_kernel_that_autotunes_empties_the_cache_once():
    triton = pytest.importorskip("triton")

    @triton.autotune([triton.Config({}, num_warps=count) for count in (2, 4)], key=[], restore_value=["pointer"])
    @triton.jit
    def kernel(pointer):
        pass

    def loss(x):
        kernel[(1,)](x)
        return x.sum()

    assert on_l4(loss).peak_bytes / MIB == pytest.approx(256 + 8.125 + 0.25 + 3, abs=0.1)


def extension(x):
    ctypes.memset(x.data_ptr(), 0, 4)
    return x.clone()


def with_scratch(x):
    _scratch = torch.empty(32 * MIB, dtype=torch.uint8, device=x.device)
    return torch.empty_like(x)


def test_a_described_function_is_traced_and_still_runs_for_real():
    described = describe_op(extension, with_scratch)
    assert extra_mib(lambda x: x.sum() + described(x).sum()) == pytest.approx(33, abs=0.1)
    assert described(torch.ones(2)).tolist() == [0, 1]


@pytest.mark.parametrize("form", ["function", "packet", "overload"])
@pytest.mark.forks
def test_a_described_op_is_traced_wherever_it_is_called(form):
    op = torch.library.custom_op(f"memsize_tests::{form}", extension, mutates_args=(), schema="(Tensor x) -> Tensor")
    packet = getattr(torch.ops.memsize_tests, form)
    describe_op({"function": op, "packet": packet, "overload": packet.default}[form], with_scratch)
    assert extra_mib(lambda x: x.sum() + op(x.detach()).sum()) == pytest.approx(33, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [(("mine::op", len), TypeError), ((len, 1024), TypeError), ((torch.ops.aten.mm, len), ValueError)],
)
def test_describe_op_refuses_what_it_cannot_use(arguments, error):
    with pytest.raises(error, match=r"must be a function|torch's own"):
        describe_op(*arguments)


def test_a_failure_names_the_library_and_keeps_what_was_traced():
    import bitsandbytes

    def loss(x):
        held = x.repeat(64, 1)
        bitsandbytes.functional.get_ptr(held)

    with pytest.warns(MemSizeWarning, match=r"in bitsandbytes at .*test_without_a_gpu.py:\d+.*describe_op"):
        result = on_l4(loss)
    assert (result.method, result.fits) == ("partial", None)
    assert result.phases["forward"] > 64 * MIB


@functools.cache
def cached():
    return torch.cuda.is_available()


def test_a_cached_answer_is_about_the_target_and_is_not_kept():
    answers = Witness()

    def loss(x):
        answers.append((torch.cuda.is_available(), cached()))
        return x.sum()

    on_l4(loss)
    assert set(answers) == {(True, True)}
    assert cached() == torch.cuda.is_available()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.slow
def test_flash_attention_without_the_package_takes_what_torchs_copy_does(padded):
    if padded and torch.__version__ < "2.7":
        pytest.skip("torch's kernel for sequences of several lengths cannot be traced")

    def peak_bytes(attention):
        def loss(model, batch):
            return model(batch, attention_mask=(batch > 0) if padded else None, labels=batch, use_cache=False).loss

        def build(task):
            task.model = llama(attention=attention)

        batch = tokens(4, 2048)
        batch[0, -1] *= not padded
        return estimate(Task(None, loss, configure=build), batch, device="L4").peak_bytes

    batch_without_padding = estimate(Task(llama(), own_loss), tokens(4, 2048), device="L4").peak_bytes
    assert peak_bytes("flash_attention_2") == pytest.approx(batch_without_padding, rel=0.08 if padded else 0.001)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "eos_token_id": list(range(3, 8000))}])
@pytest.mark.slow
def test_generate_reaches_its_full_length_in_a_few_steps_of_the_model(options):
    model = llama()
    GENERATED.clear()

    def generate(model, batch):
        calls = []
        with model.model.register_forward_hook(lambda *arguments: calls.append(None)):
            tokens = model.generate(batch, max_new_tokens=60, pad_token_id=1, **options)
        GENERATED.append((tokens.size(1), len(calls)))

    result = estimate(Inference(model, generate), tokens(2, 8), device="L4", stage="validate")
    sequences, cached = 2 * options.get("num_beams", 1), 67
    assert result.breakdown["activations"] >= sequences * cached * 2 * 2 * 4 * 128 * 2
    length, steps = GENERATED[0]
    assert length == 68
    assert 0 < steps < 10


@pytest.mark.parametrize(
    ("stored", "options", "weight_bytes"),
    [
        ({}, {}, 4),
        ({"dtype": "bfloat16"}, {"device_map": "auto"}, 2),
        ({"dtype": "bfloat16"}, {"dtype": torch.float32, "attn_implementation": "eager"}, 4),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, {}, 0.5 + 4 / 64),
    ],
)
def test_from_pretrained_needs_only_the_config(tmp_path, stored, options, weight_bytes):
    from transformers import AutoModelForCausalLM

    llama_config(vocab_size=8, tie_word_embeddings=True, **stored).save_pretrained(tmp_path)

    def load(task):
        task.model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)

    result = estimate(Task(None, own_loss, configure=load), torch.ones(2, 8).long(), device="L4")
    assert result.method == "traced"
    assert result.breakdown["parameters"] == pytest.approx(2 * 12 * 1024**2 * weight_bytes, rel=0.01)


@functools.cache
def cached_model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)


def test_no_model_without_weights_stays_in_a_cache(tmp_path):
    (real := llama(num_hidden_layers=1, vocab_size=8)).save_pretrained(tmp_path)

    def load(task):
        task.model = cached_model(tmp_path)

    assert estimate(Task(None, own_loss, configure=load), torch.ones(2, 8).long(), device="L4").method == "traced"
    assert torch.equal(cached_model(tmp_path).lm_head.weight, real.lm_head.weight)


@pytest.mark.slow
def test_no_library_is_imported_that_the_user_did_not():
    script = (
        "import sys, torch, lightning_memsize as m; from lightning_memsize import estimate; before = set(sys.modules); "
        "estimate(torch.nn.Linear(4, 4), (2, 4), device='L4'); print(*set(sys.modules) - before)"
    )
    imported = {
        name.partition(".")[0] for name in subprocess.check_output([sys.executable, "-c", script], text=True).split()
    }
    assert imported.isdisjoint({"bitsandbytes", "torchao", "transformers", "liger_kernel"})


@pytest.mark.slow
def test_the_example_plans_qlora_of_an_8b_model_for_a_24_gb_card(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "plan_qlora.py"), run_name="__main__")
    report = capsys.readouterr().out
    assert report.startswith("Fits: ")
    # 7.0 billion weights at 4.13 bits, and 1.09 billion in the embeddings and adapters at 32.
    assert "parameters      7.42 GiB" in report
