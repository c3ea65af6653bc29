"""The notes that name kernels whose memory no rule counts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_memsize import estimate


@torch.library.custom_op("memsize_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return torch.from_dlpack(x).clone()  # As an extension would, it wants the memory itself.


opaque.register_fake(torch.empty_like)
opaque.register_autograd(lambda context, gradient: gradient)


def notes_of(function, device):
    """Return the notes on uncounted memory for a step that applies `function` to a layer's output."""
    result = estimate(
        nn.Linear(8, 8), torch.zeros(8, 8), device=device, loss_fn=lambda model, x: function(model(x)).sum()
    )
    assert result.method == "traced", result.notes
    assert result.fits
    return [note for note in result.notes if "not counted" in note or "not known" in note]


@pytest.mark.parametrize(
    ("function", "device", "named"),
    [
        (opaque, "L4", "memsize_tests::opaque"),
        (opaque, "cpu", "memsize_tests::opaque"),
        (lambda x: torch.fft.irfft(torch.fft.rfft(x)), "L4", "cuFFT"),
        (lambda x: torch.linalg.svdvals(x) + torch.linalg.inv(x), "L4", "cuSOLVER"),
    ],
)
def test_a_kernel_whose_memory_is_unknown_is_named_once(function, device, named):
    assert [named in note for note in notes_of(function, device)] == [True]


def test_ordinary_ops_get_no_note():
    import torchvision

    def ordinary(x):
        image = F.conv2d(x[None, None], x[None, None, :3, :3])
        pooled = torchvision.ops.roi_align(image, [x.new_zeros(1, 4)], 2)
        return F.layer_norm(x, (8,)).softmax(-1).norm() + pooled.sum() + x.sort().values.sum()

    assert notes_of(ordinary, "L4") == []
    assert notes_of(lambda x: torch.fft.rfft(x).real, "cpu") == []


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("device", ["cpu", "L4"])
def test_ctc_loss_takes_lists_of_lengths(device, reduction):
    def loss(x):
        targets = torch.ones(2, 2, dtype=torch.long, device=x.device)
        return F.ctc_loss(x.view(4, 2, 8).log_softmax(-1), targets, [4, 4], [2, 1], reduction=reduction)

    assert notes_of(loss, device) == []
