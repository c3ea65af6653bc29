"""Code as people write it is traced, and matches the CPU allocator over a real fit."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import lightning.pytorch as pl
import peft
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from lightning_memsize import estimate
from tests.rehearsal.cases import Lit, error_of, mlp, rows, squared
from tests.witness import Witness

LLAMA = {"vocab_size": 500, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def tokens(count=8, length=96):
    return torch.randint(500, (count, length), generator=torch.Generator().manual_seed(0))


def language_loss(module, batch):
    return module.net(input_ids=batch, labels=batch).loss


def lora():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    return Lit(peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])), language_loss)


def frozen_backbone():
    net = mlp()
    net[:3].requires_grad_(False)
    return Lit(net, squared)


def checkpointed(reentrant):
    def step(module, batch):
        hidden = module.net[0](batch)
        for block in module.net[1:]:
            hidden = checkpoint(block, hidden, use_reentrant=reentrant)
        return hidden.square().mean()

    return lambda: Lit(nn.Sequential(nn.Linear(128, 128), mlp(), mlp(), mlp()), step)


def reads_values(module, batch):
    keep = int((batch[:, 0] > 0).sum().item())
    widths = (batch[:4, 1] > 0).tolist()
    assert batch.numpy().shape == (1024, 128)
    loss = module.net(batch[:keep]).square().mean()
    if batch.mean() < 10 and not torch.isnan(loss):
        loss = loss + module.net(batch[: 100 + 50 * sum(widths)]).mean()
    module.last = float(loss.detach()), f"{loss:.3f}", loss.detach().cpu().numpy()
    return loss


def boolean_mask(module, batch):
    return module.net(batch)[batch[:, 0] > 0.3].square().mean() + module.net(batch[batch[:, 1] < 0]).mean()


def nonzero_and_unique(module, batch):
    chosen = (batch[:, 0] > 0).nonzero().squeeze(1)
    groups = torch.unique((batch[:, 1].abs() * 100).long())
    picked = torch.masked_select(module.net(batch[groups]), batch[groups] > 0)
    return module.net(batch[chosen]).square().mean() + picked.mean()


def gradient_penalty(module, batch):
    batch = batch.requires_grad_()
    score = module.net(batch)
    (gradient,) = torch.autograd.grad(score.sum(), batch, create_graph=True)
    return score.mean() + (gradient.norm(dim=1) - 1).square().mean()


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value * value.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (value,) = ctx.saved_tensors
        gate = value.sigmoid()
        return gradient * (gate + value * gate * (1 - gate))


def custom_function(module, batch):
    return module.net[2](Swish.apply(module.net[0](batch))).square().mean()


class Gan(pl.LightningModule):
    def __init__(self, critic_steps=1):
        super().__init__()
        self.automatic_optimization, self.critic_steps = False, critic_steps
        self.generator, self.critic = mlp(32, 1024), mlp(outputs=1)

    def training_step(self, batch, batch_idx):
        generating, criticising = self.optimizers()
        noise = torch.randn(len(batch), 32).type_as(batch)
        self.update(criticising, lambda: self.critic(self.generator(noise).detach()).mean() - self.critic(batch).mean())
        if (batch_idx + 1) % self.critic_steps == 0:
            self.update(generating, lambda: -self.critic(self.generator(noise)).mean())

    def update(self, optimizer, loss):
        self.toggle_optimizer(optimizer)
        self.manual_backward(loss())
        optimizer.step()
        optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.critic)]


def with_metrics():
    def step(module, batch):
        logits, labels = module.net(batch), (batch[:, 0] > 0).long()
        module.log_dict(module.metrics(logits, labels))
        module.mean.update(logits.mean())
        module.log("mean", module.mean, on_step=True)
        torchmetrics.functional.accuracy(logits.argmax(1), labels, task="multiclass", num_classes=4)
        torchmetrics.MeanSquaredError()(logits[:, 0].detach(), batch[:, 0])
        return F.cross_entropy(logits, labels)

    module = Lit(mlp(outputs=4), step)
    kinds = (torchmetrics.Accuracy, torchmetrics.F1Score, torchmetrics.AUROC)
    module.metrics = torchmetrics.MetricCollection([kind(task="multiclass", num_classes=4) for kind in kinds])
    module.mean = torchmetrics.MeanMetric()
    return module


def normalised(apply):
    return lambda: Lit(nn.Sequential(apply(nn.Linear(128, 1024)), nn.ReLU(), apply(nn.Linear(1024, 512))), squared)


class BuiltLate(Lit):
    def __init__(self):
        super().__init__(None, squared)

    def configure_model(self):
        if self.net is None:
            self.net = mlp()


class Augmenting(Lit):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[:700]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return torch.cat([batch, -batch])


def tied():
    net = nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512))
    net[2].weight = net[0].weight
    return Lit(net, squared)


def distribution(module, batch):
    mean, spread = module.net(batch).chunk(2, dim=1)
    posterior = torch.distributions.Normal(mean, F.softplus(spread))
    return -posterior.log_prob(posterior.rsample()).mean()


def gathers(module, batch):
    return module.net(batch).log_softmax(1).gather(1, batch[:, :1].abs().long()).mean()


def per_sample_gradients(module, batch):
    def score(row):
        return module.net(row + torch.zeros(128, device=row.device)).sum()

    return torch.func.vmap(torch.func.grad(score))(batch).square().mean()


def under_inference_mode(module, batch):
    with torch.inference_mode():
        target = module.net(batch.repeat(8, 1).view(8, -1, 128).transpose(0, 1)).mean(1)
    return F.mse_loss(module.net(batch), target.clone())


CASES = {
    "torch.func": (lambda: Lit(mlp(), per_sample_gradients), rows()),
    "inference mode": (lambda: Lit(mlp(), under_inference_mode), rows()),
    "lora": (lora, tokens()),
    "frozen backbone": (frozen_backbone, rows()),
    "checkpointing": (checkpointed(False), rows()),
    "reentrant checkpointing": (checkpointed(True), rows()),
    "values and branches": (lambda: Lit(mlp(), reads_values), rows()),
    "boolean mask": (lambda: Lit(mlp(), boolean_mask), rows()),
    "nonzero and unique": (lambda: Lit(mlp(), nonzero_and_unique), rows()),
    "double backward": (lambda: Lit(mlp(), gradient_penalty), rows()),
    "custom function": (lambda: Lit(mlp(), custom_function), rows()),
    "gan": (Gan, rows()),
    "torchmetrics": (with_metrics, rows()),
    "lazy": (lambda: Lit(nn.Sequential(nn.LazyLinear(512), nn.LazyBatchNorm1d(), nn.LazyLinear(512)), squared), rows()),
    "old weight_norm": (normalised(nn.utils.weight_norm), rows()),
    "weight_norm": (normalised(nn.utils.parametrizations.weight_norm), rows()),
    "spectral_norm": (normalised(nn.utils.spectral_norm), rows()),
    "configure_model": (BuiltLate, rows()),
    "transfer hooks": (lambda: Augmenting(mlp(), squared), rows()),
    "tied weights": (tied, rows(64, 512)),
    "distributions": (lambda: Lit(mlp(), distribution), rows()),
    "gather": (lambda: Lit(mlp(outputs=4000), gathers), rows()),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_allocator(name):
    assert abs(error_of(*CASES[name])[1]) < 0.02


@pytest.mark.parametrize("name", CASES)
def test_traces_for_a_gpu(name):
    make, batch = CASES[name]
    result = estimate(make(), batch, device="A100-80GB", precision="bf16-mixed" if "values" not in name else "32")
    assert result.method == "traced", result.notes
    assert result.breakdown["optimizer_state"] > 0


@pytest.mark.slow
def test_waits_for_an_optimizer_that_steps_rarely():
    assert abs(error_of(lambda: Gan(critic_steps=3), rows(), steps=7)[1]) < 0.02


@pytest.mark.slow
def test_assumes_the_step_of_an_optimizer_that_has_not_started():
    always = estimate(Gan(), rows(8))
    for steps, is_assumed in ((1000, False), (10**9, True)):
        late = estimate(Gan(critic_steps=steps), rows(8))
        assert late.breakdown["optimizer_state"] == always.breakdown["optimizer_state"]
        assert any("did not step" in note for note in late.notes) is is_assumed


Pair = namedtuple("Pair", "inputs name")


@dataclass
class Record:
    inputs: torch.Tensor
    name: str


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: {"inputs": x, "name": "a"}, lambda batch: batch.pop("inputs")),
        (lambda x: Pair(x, "a"), lambda batch: batch.inputs),
        (lambda x: Record(x, "a"), lambda batch: batch.inputs),
        (lambda x: transformers.BatchEncoding({"inputs": x}), lambda batch: batch.inputs),
    ],
    ids=["dict", "namedtuple", "dataclass", "BatchEncoding"],
)
def test_batch_containers(wrap, unwrap):
    def make():
        return Lit(mlp(), lambda module, batch: squared(module, unwrap(batch)))

    result, error = error_of(make, wrap(rows()), copy=copy.deepcopy)
    assert abs(error) < 0.02
    assert result.batch_size == 1024
    assert estimate(make(), wrap(rows()), device="T4").breakdown["inputs"] == 1024 * 128 * 4


@pytest.mark.parametrize("what", ["submodule", "in place", "lightning module", "function"])
def test_compiled_modules_get_the_eager_figure(what):
    module = Lit(mlp(), squared)
    eager = estimate(module, rows())
    if what == "submodule":
        module.net = torch.compile(module.net)
    elif what == "in place":
        module.net.compile()
    elif what == "function":
        module.step = torch.compile(squared)
    else:
        module = torch.compile(module)
    result = estimate(module, rows())
    assert (result.method, result.peak_bytes) == ("traced", eager.peak_bytes)
    assert any("eager" in note for note in result.notes)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(128, 4), nn.ModuleList(mlp(hidden=256) for _ in range(4))

    def forward(self, batch):
        weights, chosen = self.router(batch).softmax(-1).topk(2)
        result = torch.zeros_like(batch)
        for index, expert in enumerate(self.experts):
            row, rank = torch.where(chosen == index)
            if len(row):
                result.index_add_(0, row, expert(batch[row]) * weights[row, rank, None])
        return result


def mixtral(implementation):
    config = transformers.MixtralConfig(**LLAMA, num_local_experts=4, experts_implementation=implementation)
    return lambda: Lit(transformers.MixtralForCausalLM(config), language_loss)


def detection_head(module, batch):
    features = module.net[0](batch)
    return module.net[1](features[features[:, 0].sigmoid() > 0.05]).square().mean()


@pytest.mark.parametrize(
    ("make", "batch"),
    [
        (lambda: Lit(Experts(), squared), rows()),
        (mixtral("eager"), tokens()),
        (lambda: Lit(nn.ModuleList([mlp(), mlp()]), detection_head), rows()),
    ],
    ids=["experts", "mixtral", "detection head"],
)
def test_shapes_that_depend_on_weights_err_high(make, batch):
    result, error = error_of(make, batch)
    assert 0 <= error < 0.10
    assert any("depend on the weights" in note for note in result.notes)


def test_grouped_experts():
    assert 0 <= error_of(mixtral("grouped_mm"), tokens())[1] < 0.10


def test_a_check_that_generous_stand_ins_would_trip():
    def step(module, batch):
        variance = module.net(batch).exp()
        if (variance < 0).any():
            raise ValueError("negative variance")
        return variance.mean()

    assert abs(error_of(lambda: Lit(mlp(), step), rows())[1]) < 0.02


def test_layers_that_are_dropped_at_random_are_kept():
    def step(chance):
        def run(module, batch):
            for block in module.net:
                batch = batch if torch.rand([]) < chance else block(batch)
            return batch.mean()

        return Lit(nn.ModuleList(mlp() for _ in range(6)), run)

    assert estimate(step(0.5), rows()).peak_bytes == estimate(step(0), rows()).peak_bytes


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript compiler")
def test_torchscript_gets_the_eager_figure():
    result = estimate(Lit(torch.jit.script(mlp()), squared), rows())
    assert (result.method, result.peak_bytes) == ("traced", estimate(Lit(mlp(), squared), rows()).peak_bytes)
    assert any("TorchScript" in note for note in result.notes)


def test_generation_runs_to_its_full_length():
    lengths = Witness()

    class Writer(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, eos_token_id=0, pad_token_id=1))

        def predict_step(self, batch):
            lengths.append(self.net.generate(batch, max_new_tokens=12).size(1))

    assert estimate(Writer(), tokens(1, 4), stage="predict", device="L4").method == "traced"
    assert lengths == [16]


@pytest.mark.parametrize("device", ["cpu", "L4"])
def test_weights_that_wrap_other_tensors(device):
    layer = nn.Linear(128, 128, bias=False)
    layer.weight = nn.Parameter(TwoTensor(torch.ones(128, 128), torch.ones(128, 128)), requires_grad=False)
    result = estimate(layer, rows(8), stage="predict", device=device)
    assert (result.method, result.breakdown["parameters"]) == ("traced", 2 * 128 * 128 * 4)


def skips_what_exploded(module, batch):
    hidden = module.net(batch)
    return hidden.sum() * 0 if (hidden.abs() > 1e4).any() else module.net(module.net(hidden)).square().mean()


def until(stop):
    def step(module, batch):
        hidden = module.net(batch)
        for _ in range(4):
            previous, hidden = hidden, module.net(hidden + batch.roll(_, 0))
            if stop(previous, hidden):
                break
        return hidden.square().mean()

    return step


def validates_a_covariance(module, batch):
    hidden = module.net(batch)
    normal = torch.distributions.MultivariateNormal(hidden[:, :8], torch.diag_embed(hidden[:, 8:16].exp()))
    return -normal.log_prob(batch[:, :8]).mean()


@pytest.mark.parametrize(
    "step",
    [
        skips_what_exploded,
        until(lambda previous, hidden: (hidden.sigmoid() > 0.99).all()),
        until(torch.allclose),
        until(torch.equal),
        pytest.param(
            validates_a_covariance,
            marks=pytest.mark.skipif(
                "_is_all_true" not in torch.distributions.Distribution.__init__.__code__.co_names,
                reason="this torch's checks look like any other branch, and the estimate is partial",
            ),
        ),
    ],
    ids=["exploded", "confident", "converged", "unchanged", "covariance"],
)
@pytest.mark.slow
def test_stand_ins_do_not_cut_the_step_short(step):
    assert abs(error_of(lambda: Lit(mlp(), step), rows())[1]) < 0.02


def test_samples_of_positives_and_negatives_err_high():
    def sample(features):
        chosen = torch.zeros(len(features), dtype=torch.bool)
        middle = features[:, 0].median()
        for passes in (features[:, 0] > middle, features[:, 0] <= middle):
            (found,) = torch.where(passes)
            chosen[found[torch.randperm(len(found))[:250]]] = True
        return features[chosen]

    def step(module, batch):
        features = torch.cat([sample(half) for half in module.net[0](batch).chunk(2)])
        return module.net[1](features.view(-1, 16)).square().mean()

    _, error = error_of(lambda: Lit(nn.ModuleList([nn.Linear(128, 128), mlp(16, 256, 16)]), step), rows())
    assert 0 <= error < 0.10
