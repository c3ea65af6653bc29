"""Code that names "cuda" outright, rehearsed on any host."""

import lightning.pytorch as pl
import pytest
import torch

from lightning_memsize import estimate
from tests.rehearsal.kernels.cuda_traces import saved, saved_bytes, trace_of, weights

SHAPE = (64, 64)
SIZE_BYTES = 64 * 64 * 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(SHAPE).cuda(),
        lambda: torch.ones(SHAPE).cuda(0, non_blocking=True),
        lambda: torch.ones(SHAPE).pin_memory().to("cuda:0", non_blocking=True),
        lambda: torch.ones(SHAPE).to(0),
        lambda: torch.ones(SHAPE, device="cuda"),
        lambda: torch.randn(SHAPE, device=torch.device("cuda", torch.cuda.current_device())),
        lambda: torch.zeros_like(torch.ones(SHAPE), device="cuda"),
        lambda: torch.tensor([[1.0] * 64] * 64, device="cuda"),
        lambda: torch.from_numpy(torch.ones(SHAPE).numpy()).cuda(),
    ],
)
def test_tensors_put_on_the_gpu_count(make):
    def loss(model):
        tensor = make()
        assert tensor.is_cuda and not tensor.is_cpu and tensor.device == model[0].device == torch.device("cuda:0")
        return model[0] * tensor

    initialised = torch.cuda.is_initialized()
    assert saved_bytes(trace_of(weights(SHAPE), loss)) == SIZE_BYTES
    assert torch.cuda.is_initialized() == initialised


@pytest.mark.parametrize(
    "context",
    [lambda: torch.autocast("cuda"), lambda: torch.amp.autocast(device_type="cuda"), lambda: torch.cuda.amp.autocast()],
)
def test_cuda_autocast_is_on_without_a_gpu(context):
    def loss(model):
        with context():
            return model[0] @ model[0]

    assert [block.dtype for block in saved(trace_of(weights(SHAPE), loss))] == ["float16"]


def test_tensors_on_the_host_do_not_count():
    def loss(model):
        on_host = (model[0] * 2).cpu()
        assert on_host.is_cpu and not on_host.is_cuda
        return (on_host.exp() * torch.ones(SHAPE)).cuda()

    assert saved_bytes(trace_of(weights(SHAPE), loss)) == 0


@pytest.mark.parametrize("pinned", [False, True])
def test_save_on_cpu_takes_activations_off_the_gpu(pinned):
    def chain(model):
        return model[0].exp().exp().exp()

    def offloaded(model):
        with torch.autograd.graph.save_on_cpu(pin_memory=pinned):
            return chain(model)

    assert saved_bytes(trace_of(weights(SHAPE), chain)) == 3 * SIZE_BYTES
    assert saved_bytes(trace_of(weights(SHAPE), offloaded)) == 0


class ManualMixedPrecision(pl.LightningModule):
    """A module that uses autocast and a GradScaler itself."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(512, 512)
        self.automatic_optimization = False

    def on_fit_start(self):
        self.scaler = torch.amp.GradScaler("cuda")

    def training_step(self, batch):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        with torch.cuda.device(0), torch.autocast("cuda"):
            loss = self.layer(batch.cuda()).square().mean()
        self.scaler.scale(loss).backward()
        self.scaler.step(optimizer)
        self.scaler.update()
        torch.cuda.synchronize()
        self.log("memory", float(torch.cuda.memory_allocated()))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_a_hand_written_mixed_precision_step():
    result = estimate(ManualMixedPrecision(), torch.ones(8, 512), device="T4")
    assert result.method == "traced", result.notes
    assert result.breakdown["optimizer_state"] == 2 * result.breakdown["parameters"]
