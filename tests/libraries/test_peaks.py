"""Against the real libraries on the emulated GPU. The benchmark of the same name runs every workload."""

import pytest

from tests.benchmarks.libraries import errors_of

NAMES = [
    *("torchao int8 weights", "torchao int8 activations", "torchao float8 training", "torchao AdamWFp8"),
    *("QLoRA", "LoRA on 8-bit layers", "bitsandbytes PagedAdamW8bit", "BitsandbytesPrecision fp4, late", "Liger"),
    *("flex_attention, eager", "varlen_attn", "offloading on a stream", "seeded sampling", "generate, scores"),
    *(
        "loss parallel, FSDP2",
        "ctc_loss",
        "dataloader_iter",
        "QLoRA in configure_model",
        "jagged tensors, no attention",
    ),
]


@pytest.mark.parametrize("name", NAMES)
def test_both_estimates_are_within_two_percent(emulator, name):
    assert errors_of(emulator, name)[1] == pytest.approx([0, 0], abs=0.02)
