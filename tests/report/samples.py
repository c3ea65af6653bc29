"""Estimates written out by hand, so that the reports' tests do not move when the estimator improves."""

from dataclasses import replace

from lightning_memsize.result import Estimate, Fix, Layer, LiveTensor, Moment

MIB, GIB = 2**20, 2**30
RESIDENT = {"parameters": GIB, "optimizer_state": 2 * GIB}

FITS = Estimate(
    peak_bytes=10 * GIB + 16 * MIB,
    reserved_bytes=11 * GIB,
    required_bytes=12 * GIB,
    budget_bytes=22 * GIB,
    fits=True,
    phases={"forward": 10 * GIB + 16 * MIB, "backward": 9 * GIB, "optimizer": 5 * GIB, "validation": 4 * GIB},
    breakdown={**RESIDENT, "buffers": 0, "gradients": GIB, "activations": 6 * GIB, "workspace": 16 * MIB},
    method="traced",
    notes=("Sample shapes vary, so this is for the largest of 256 samples; the first batch needs only 4.10 GiB.",),
    batch_size=64,
    device="L4",
    precision="bf16-mixed",
    overhead={"fragmentation": GIB - 16 * MIB, "context": 512 * MIB, "margin": 512 * MIB},
    layers=(
        Layer("", "Model", 0, 1, (), 2**28, 2**27, GIB, GIB // 2, 6 * GIB, 3 * 10**12),
        Layer("blocks", "ModuleList", 1, 0, (), 2**27, 0, GIB // 2, 0, 5 * GIB, 2 * 10**12),
        Layer("blocks.0", "Block", 2, 12, ((64, 128, 768),), 2**27, 0, GIB // 2, 0, 5 * GIB, 2 * 10**12),
        Layer("head", "Head", 1, 1, ((), (64, 10), (64,)), 2**27, 2**27, GIB // 2, GIB // 2, GIB, 999_600_000),
    ),
    largest_tensors=(
        LiveTensor(GIB, "activations", "softmax", "head", (64, 128, 32768), "float32", "model.py:41"),
        LiveTensor(GIB // 2, "optimizer_state", "head.weight", "head", (4096, 32768), "float32", ""),
    ),
    timeline=(
        Moment("forward", {**RESIDENT, "gradients": GIB}),
        Moment("forward", {**RESIDENT, "gradients": GIB, "activations": 6 * GIB, "workspace": 16 * MIB}),
        Moment("backward", {**RESIDENT, "activations": 6 * GIB}),
        Moment("optimizer", {**RESIDENT, "gradients": GIB, "temporaries": GIB}),
    ),
    formulas={"weights": GIB, "layer_sum": 20 * GIB, "cs231n": 22 * GIB, "components": 8 * GIB},
)
SHORT = replace(
    FITS,
    budget_bytes=8 * GIB,
    fits=False,
    advice=(
        Fix("Smaller batch", "batch_size=16, accumulate_grad_batches=4", 5 * GIB, 7 * GIB, True),
        Fix("Half precision", 'precision="bf16-true"', 7 * GIB, 9 * GIB, False),
    ),
)
PARTIAL = replace(
    FITS,
    peak_bytes=3 * GIB,
    required_bytes=4 * GIB,
    fits=None,
    method="partial",
    phases={},
    breakdown=RESIDENT,
    overhead={"context": GIB},
    notes=("The step could not be traced: custom_op at model.py:7 has no shape-only kernel.",),
    timeline=(),
    largest_tensors=(),
    formulas={"weights": GIB},
)
