"""Each test fails when a private torch name in _compat/autograd_graph.py stops meaning what we rely on."""

import weakref

import pytest
import torch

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
