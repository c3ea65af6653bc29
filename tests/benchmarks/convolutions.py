"""Estimates and verdicts against other people's convolutional runs on real GPUs. It prints convolution_results.md.

    python -m tests.benchmarks.convolutions [PATTERN ...]

A pattern such as "conv3d/*" picks rows of convolutions.json by id. They need the `accuracy` extra, and no GPU.
"""

import argparse
import dataclasses
import fnmatch
import json
import os
from functools import partial
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

from lightning_memsize.memory.allocator.settings import config_from
from lightning_memsize.plan.estimator import evaluate
from tests.benchmarks.accuracy import MIB, percent, table
from tests.benchmarks.loops import Passes, Training
from tests.benchmarks.sources import classify, images, job

ROWS = json.loads(Path(__file__).with_name("convolutions.json").read_text())


class FirstStep(Training):
    """A script that measures one step, in which the optimizer has no state until its end."""

    def on_train_batch_start(self, batch, batch_idx):
        self.kept = None
        self.optimizers().state.clear()


def with_autocast(dtype_name, forward):
    def autocast_forward(*args):
        if dtype_name is None:
            return forward(*args)
        with torch.autocast("cuda", getattr(torch, dtype_name)):
            return forward(*args)

    return autocast_forward


def torchvision_model(name):
    from torchvision.models import get_model

    return get_model(name)


def unet3d(loop, shape, channels, attention, blocks, head, groups, million_weights):
    """MONAI's diffusion U-Net, for which one script takes the output's mean, and another a flow-matching loss."""
    from monai.networks.nets import DiffusionModelUNet

    def mean_of_output(model, batch):
        output = model(batch[0], batch[0].new_zeros(1, dtype=torch.long))
        return output.mean(), output

    def flow_matching(model, batch):
        volume, segmentation = batch
        noise = torch.randn_like(volume)
        share = torch.rand(1, device=volume.device)
        noisy = (1 - share) * volume + share * noise
        model_input = torch.cat([noisy, segmentation], dim=1)
        prediction = model(model_input, timesteps=1000 * share)
        velocity = volume - noise
        return (prediction.float() - velocity).square().mean(), (noise, noisy, model_input, prediction, velocity)

    forward, volumes = {"latent": (mean_of_output, 1), "flow": (flow_matching, 2)}[loop]
    model = DiffusionModelUNet(
        spatial_dims=3,
        in_channels=8 * volumes,
        out_channels=4 * volumes,
        num_res_blocks=blocks,
        channels=channels,
        attention_levels=attention,
        norm_num_groups=groups,
        num_head_channels=head,
    )
    # The sources ran with the larger workspace of cuBLAS that importing MONAI asks for.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    module = FirstStep(model, with_autocast("bfloat16", forward), torch.optim.AdamW)
    return module, [torch.empty(1, *shape) for _ in range(volumes)], {"clear_gradients_first": True}


def conv3d(shape, out, padding, dtype, keeps_last, deterministic=False):
    """One layer's forward pass. With `keeps_last`, the output of the call before is still alive."""

    def run(self):
        with torch.backends.cudnn.flags(enabled=True, deterministic=deterministic, allow_tf32=True):
            _last_output = self.layer(self.volume) if keeps_last else None
            self.layer(self.volume)

    layer = torch.nn.Conv3d(shape[1], out, 3, padding=padding, dtype=getattr(torch, dtype))
    return Passes(run, layer=layer, volume=torch.empty(shape, dtype=layer.weight.dtype)), (), {"stage": "validate"}


def preflight(library, model, batch, side, autocast, optimizer, keeps_output):
    def forward(network, batch):
        loss, logits = classify(network, batch)
        return loss, logits if keeps_output else None

    module = Training(torchvision_model(model), with_autocast(autocast, forward), getattr(torch.optim, optimizer))
    return module, images(batch, side), {"clear_gradients_first": True}


def memsave(model, batch, side):
    """A forward pass that keeps its graph, with the images on the card twice."""

    def run(self):
        F.cross_entropy(self.model(self.pixels), self.labels)

    pixels, labels = images(batch, side)
    return Passes(run, model=torchvision_model(model), pixels=pixels, copy=pixels.clone(), labels=labels), (), {}


def timm(model, mode, layout, side, million_weights, batch):
    """timm's benchmark.py, which makes the batch smaller after any RuntimeError."""
    from timm import create_model

    memory_format = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}[layout]
    with torch.device("cpu"):  # Some work their widths out with tensors.
        network = create_model(model, global_pool="fast").to("meta", memory_format=memory_format)
    pixels, labels = images(batch, side)
    pixels = pixels.contiguous(memory_format=memory_format)
    if mode == "infer":
        run = with_autocast("float16", lambda self: self.model(self.pixels))
        return Passes(run, model=network, pixels=pixels), (), {"stage": "validate"}
    optimizer = partial(torch.optim.SGD, momentum=0.9, nesterov=True, foreach=False)
    module = Training(network, with_autocast("float16", classify), optimizer, zero_in_place=True)
    return module, (pixels, labels), {"clear_gradients_first": True}


BUILDERS = {
    "unet3d": unet3d,
    "conv3d": conv3d,
    "preflight": preflight,
    "gpumemnet": preflight,
    "memsave": memsave,
    "timm": timm,
}


def release_of(row):
    return tuple(int(number) for number in row["torch"].split("."))


def estimate_of(row):
    source = row["id"].partition("/")[0]
    with mock.patch.dict(os.environ), torch.backends.cudnn.flags(enabled=True, benchmark=source == "timm"):
        with torch.device("meta"):
            module, batch, options = BUILDERS[source](**row["params"])
        built = job(module, batch, row["gpu"], release_of(row), **options)
        config, _ = config_from(row.get("environment", {}), release_of(row))
        target = dataclasses.replace(built.target, allocator_config=config)
        estimate = evaluate(dataclasses.replace(built, target=target)).estimate
    if estimate.method != "traced":
        raise RuntimeError(f"{row['id']}: {estimate.notes}")
    return estimate


def estimated_bytes(row, estimate):
    if row["metric"] == "nvidia_smi":
        return estimate.reserved_bytes + estimate.overhead["context"]
    return estimate.peak_bytes


def line_of(row):
    estimate = estimate_of(row)
    verdict = "right"
    if estimate.fits != row["fitted"]:
        verdict = '**a false "Fits"**' if estimate.fits else "**refused**"
    figures = ["", "", "", ""]
    if "measured_bytes" in row:
        measured, estimated = row["measured_bytes"], estimated_bytes(row, estimate)
        metric = row["metric"].replace("_", "-")
        figures = [metric, f"{measured / MIB:,.0f}", f"{estimated / MIB:,.0f}", percent(estimated / measured - 1)]
    release = row["torch"] if row["torch_stated"] else f"{row['torch']}?"
    outcome = "fitted" if row["fitted"] else "failed"
    return [f"[{row['id']}]({row['source_url']})", row["gpu"], release, outcome, verdict, *figures]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    patterns = parser.parse_args().patterns
    rows = [row for row in ROWS if any(fnmatch.fnmatchcase(row["id"], pattern) for pattern in patterns)]
    if not rows:
        parser.error(f"no row's id matches {' '.join(patterns)}. Ids look like {ROWS[0]['id']}.")
    print(f"Rehearsed with torch {version('torch')} and cuDNN {torch.backends.cudnn.version()}.")
    print("A question mark says that the source does not state its release.\n")
    header = ["run", "GPU", "torch", "it", "verdict", "metric", "measured MiB", "estimated MiB", "error"]
    print(table(header, map(line_of, rows)))


if __name__ == "__main__":
    main()
