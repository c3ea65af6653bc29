"""`checkpoint_blocks` saves memory, and changes nothing else."""

import copy
import pickle

import pytest
import torch
from torch import nn

from lightning_memsize import checkpoint_blocks
from lightning_memsize.records.block_names import expand, shorten
from tests.auto.models import Classifier, UNet, flat
from tests.truth import allocator_peak


class Flagged(nn.Module):
    """It goes by a flag, the default dtype and a cache of its own, which its caller changes before backward."""

    def __init__(self):
        super().__init__()
        self.linear, self.scale, self.cache = nn.Linear(16, 16), 1.0, {}

    def forward(self, x, debug=None):
        self.cache["calls"] = self.cache.get("calls", 0) + 1
        return (self.linear(x) * self.scale * self.cache["calls"] + torch.tensor(0.1) * debug).sin().tanh()


class Switching(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Flagged()

    def forward(self, x):
        torch.set_default_dtype(torch.bfloat16)
        try:
            x = self.block(x=x, debug=x)
        finally:
            torch.set_default_dtype(torch.float32)
        self.block.scale *= 2
        return self.block(x, x)


CASES = {
    "blocks": (lambda: Classifier().net, ["{3..7}"]),
    "spans": (lambda: flat().net, ["[:6]", "[6:15]"]),
    "a span in a block": (lambda: Classifier().net, ["4", "4.inner[0:3]", "5.inner"]),
    "a list of skips": (UNet, ["down{1,2}", "up{1..2}"]),
    "switches": (Switching, ["block"]),
}


def trained(make, names, passes=1):
    torch.manual_seed(0)
    model = make()
    if names:
        checkpoint_blocks(model, *names)
    with allocator_peak() as peak:
        for _ in range(2):
            loss = model(torch.randn(8, 3, 16, 16)).square().mean()
            for index in range(passes):
                loss.backward(retain_graph=index + 1 < passes)
    return model, peak.bytes


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_gradients_and_statistics_are_the_very_same(name, passes):
    make, names = CASES[name]
    plain, plain_bytes = trained(make, (), passes)
    random_state = torch.get_rng_state()
    model, peak_bytes = trained(make, names, passes)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(*([each.grad for each in net.parameters()] for net in (model, plain)), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert peak_bytes < plain_bytes or name == "switches"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_its_own_weights(duplicate):
    model = Classifier().net
    checkpoint_blocks(model, "[0:4]", "5")
    other = duplicate(model)
    other(torch.randn(2, 3, 8, 8)).sum().backward()
    assert all(weight.grad is None for weight in model.parameters())
    assert all(weight.grad is not None for weight in other.parameters())


@pytest.mark.slow
def test_it_can_be_compiled_and_exported():
    plain, model = (trained(CASES["blocks"][0], names)[0].eval() for names in ((), ["[0:4]", "5"]))
    images = torch.randn(2, 3, 8, 8)
    forms = [torch.compile(model, backend="aot_eager")]
    # torch 2.6 does not tell that it is exporting, and its export that is not strict takes no partial as `forward`.
    is_oldest = torch.__version__ < "2.7"
    with torch.set_grad_enabled(not is_oldest):
        for strict in [True] if is_oldest else [True, False]:
            forms.append(torch.export.export(model, (images,), strict=strict).module())
    for form in forms:
        torch.testing.assert_close(form(images), plain(images))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("layers.9", "no submodule 'layers.9'"),
        ("layers", r"never called. Name its items, as in 'layers.\{0..1\}'"),
        ("layers[0:2]", "needs an nn.Sequential"),
        ("layers.0[0:7]", "some of the 2 layers"),
        ("layers.{1..0}", "rising ranges"),
        ("layers.{a}", "must hold numbers"),
    ],
)
def test_a_wrong_name_is_refused_and_changes_nothing(name, message):
    model = nn.ModuleDict({"layers": nn.ModuleList(nn.Sequential(nn.Linear(2, 2), nn.ReLU()) for _ in range(2))})
    with pytest.raises(ValueError, match=message):
        checkpoint_blocks(model, "layers.1", name)
    assert not any("forward" in vars(module) for module in model.modules())


def test_modules_in_place_of_names_are_refused():
    model = Classifier().net
    with pytest.raises(TypeError, match="Name the blocks"):
        checkpoint_blocks(model, model[3])


def test_the_short_form_stands_for_the_same_names():
    names = ["a.0.b", "a.1.b", "a.2.b", "a.7.b", "a.3", "c1.10[0:2]", "c1.11[0:2]", "head", "0.x.01"]
    assert shorten(names) == ["a.{0..2,7}.b", "a.3", "c1.{10..11}[0:2]", "head", "0.x.01"]
    assert [name for short in shorten(names) for name in expand(short)] == names
    assert expand(" a.{ 0 .. 1, 3 } ") == ["a.0", "a.1", "a.3"]
