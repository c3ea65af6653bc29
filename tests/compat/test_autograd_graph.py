"""Each test fails when a private torch name in _compat/autograd_graph.py stops meaning what we rely on."""

import gc
import weakref
from contextlib import suppress

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lightning_memsize._compat import autograd_graph


def test_a_graph_lets_go_of_what_it_saved():
    weight = torch.ones(3, requires_grad=True)
    hidden = weight * 2
    storage = weakref.ref(hidden.untyped_storage())
    loss = hidden.sin().sum()
    del hidden
    assert storage() is not None
    assert autograd_graph.release_graph(loss) == {weight}
    assert storage() is None
    with pytest.raises(RuntimeError, match="was freed"):
        loss.backward()


def test_a_graph_lets_go_of_a_list_of_saved_tensors():
    weight = torch.ones(3, requires_grad=True)
    indices = torch.tensor([0, 2])
    storage = weakref.ref(indices.untyped_storage())
    loss = weight[indices].sum()
    del indices
    assert storage() is not None
    autograd_graph.release_graph(loss)
    assert storage() is None


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its saved tensors do not show their hooks")
@pytest.mark.parametrize("kind", ["plain", "debug", "nested"])
def test_a_graph_lets_go_of_what_a_checkpoint_has_kept_and_recomputed(kind):
    storages = []

    def noted(tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def fail(_):
        raise MemoryError

    def block(hidden, *, scale):
        inner = noted(noted(hidden * scale).sin())
        inner.register_hook(fail)
        return inner.cos()

    def nested(hidden, *, scale):
        return checkpoint(block, noted(hidden.exp()), scale=scale, use_reentrant=False)

    weight = torch.ones(3, requires_grad=True)
    options = {"scale": noted(torch.ones(3)), "use_reentrant": False, "debug": kind == "debug"}
    loss = checkpoint(nested if kind == "nested" else block, noted(weight * 2), **options).sum()
    del options
    with suppress(MemoryError):
        loss.backward()
    gc.collect()
    assert sum(storage() is not None for storage in storages) >= 3
    assert autograd_graph.release_graph(loss) == {weight}
    gc.collect()
    assert [storage() for storage in storages] == [None] * len(storages)


def test_a_graph_lets_go_of_the_tensors_that_a_function_has_kept_as_attributes():
    class Keeping(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            context.mask, context.parts, context.size = tensor > 0, (tensor + 1, None), 3
            return tensor * 2

    output = Keeping.apply(torch.ones(3, requires_grad=True))
    storages = [weakref.ref(each.untyped_storage()) for each in (output.grad_fn.mask, output.grad_fn.parts[0])]
    autograd_graph.release_graph(output.sum())
    assert [storage() for storage in storages] == [None, None]
    assert output.grad_fn.size == 3


@pytest.mark.parametrize("edit", [lambda loss: loss.mul_(2), lambda loss: loss.register_hook(abs)])
def test_an_edited_loss_shows(edit):
    loss = torch.ones((), requires_grad=True) * 1
    assert not autograd_graph.has_been_edited(loss)
    edit(loss)
    assert autograd_graph.has_been_edited(loss)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_weights_hooks_show(register):
    weight = torch.ones(3, requires_grad=True)
    with getattr(weight, register)(abs):
        assert autograd_graph.has_gradient_hooks(weight)
    assert not autograd_graph.has_gradient_hooks(weight)
