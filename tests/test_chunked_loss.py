import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_memsize import chunk_loss
from tests.truth import allocator_peak

CLASSES = 512
LABELS = torch.arange(4 * 33).view(4, 33).masked_fill(torch.arange(33) > 28, -100)


def flat(logits, **options):
    return cross_entropy(logits.view(-1, logits.size(-1)), LABELS.view(-1), **options)


def changed_after_a_view(logits):
    view = logits.view(-1, CLASSES)
    logits.mul_(2)
    return cross_entropy(view, LABELS.view(-1))


def looked_at_without_gradients(logits):
    with torch.no_grad():
        view = logits.view(-1, CLASSES)
        accuracy = (view.argmax(-1) == 0).sum()
    return flat(logits) + accuracy


CHUNKED = {
    "flat": flat,
    "summed and smoothed": lambda logits: flat(logits, reduction="sum", label_smoothing=0.1),
    "for each token": lambda logits: flat(logits, reduction="none").square().sum(),
    "shifted": lambda logits: nn.CrossEntropyLoss()(
        logits[..., :-1, :].contiguous().float().flatten(0, 1), LABELS[:, 1:].flatten()
    ),
}
WHOLE = {
    "cast with a layout": lambda logits: flat(logits.float(memory_format=torch.preserve_format)),
    "empty index": lambda logits: flat(logits[()]),
    "capped": lambda logits: flat(logits.tanh()),
    "some classes": lambda logits: flat(logits[..., :200].contiguous()),
    "classes second": lambda logits: cross_entropy(logits.transpose(1, 2), LABELS),
    "weighted": lambda logits: flat(logits, weight=torch.linspace(0, 1, CLASSES)),
    "used again": lambda logits: flat(logits) + logits.logsumexp(-1).mean(),
    "changed after a view": changed_after_a_view,
    "looked at without gradients": looked_at_without_gradients,
}


def model_of(*, chunked):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES))
    if chunked:
        chunk_loss(model[1], rows=10)
    return model


def results_of(model, loss_of, *, autocast=False):
    with allocator_peak() as peak:
        with torch.autocast("cpu", enabled=autocast):
            loss = loss_of(model(LABELS.abs()))
        loss.backward()
    return [loss, *(weight.grad for weight in model.parameters())], peak.bytes


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("use", [*CHUNKED, *WHOLE])
def test_the_loss_and_the_gradients_stay_the_same(use, autocast):
    loss_of = {**CHUNKED, **WHOLE}[use]
    (expected, whole_bytes), (found, size_bytes) = (
        results_of(model_of(chunked=chunked), loss_of, autocast=autocast) for chunked in (False, True)
    )
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=theirs.abs().max().item() * (0.02 if autocast else 1e-5))
    assert size_bytes < whole_bytes / 3 or use in WHOLE


def test_a_copy_of_the_model_uses_its_own_weights_and_has_the_same_state():
    model = model_of(chunked=True)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        flat(duplicate(LABELS.abs())).backward()
        assert duplicate[1].weight.grad is not None and model[1].weight.grad is None
    assert model.state_dict().keys() == model_of(chunked=False).state_dict().keys()


def test_a_custom_function_cannot_lose_the_gradients_unnoticed():
    class Summed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, logits: logits.sum())
        backward = staticmethod(lambda ctx, gradient: gradient.expand(4, 33, CLASSES))

    with pytest.raises(RuntimeError, match="custom autograd function"):
        Summed.apply(model_of(chunked=True)(LABELS.abs())).backward()


def test_wrong_arguments():
    with pytest.raises(TypeError, match="not a Sequential"):
        chunk_loss(model_of(chunked=False))
    with pytest.raises(ValueError, match="rows=0"):
        chunk_loss(nn.Linear(1, 1), rows=0)
