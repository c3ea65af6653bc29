"""Micro-batches that do not simply add up to their batch: the result is kept the same, or one warning says why not."""

import copy

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback
from tests.plan.trainer.runs import RESIZED, ROOM, Net, Stream, dataset, memsize_warnings, run, scaler, uncuttable


class Stateful(Net):
    """Its loss is a function of itself, its features and the targets."""

    def __init__(self, loss):
        super().__init__()
        self.function, self.teacher = loss, copy.deepcopy(self.net[2]).requires_grad_(False)
        self.register_buffer("bank", torch.zeros(64, 16))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))
        self.metric, self.decay = torchmetrics.MeanMetric(), torch.ones(())

    def loss(self, batch):
        return self.function(self, self.net(batch[0])[..., 0], batch[1])


def errors(features, targets):
    return (features - targets[:, None]).square()


def labels(targets, ignored=None):
    """One for each of 4 tokens. Later samples have more that are ignored."""
    tokens = torch.arange(4).expand(len(targets), 4)
    return tokens if ignored is None else tokens.masked_fill(tokens < targets[:, None] * 7 % 3, ignored)


def moving_average(update):
    def loss(module, features, targets):
        with torch.no_grad():
            update(module.teacher.bias, module.net[2].bias)
        return errors(features + module.teacher.bias, targets).mean()

    return loss


def decays(module, features, targets):
    loss = errors(features, targets).mean() * module.decay
    module.decay = module.decay * 0.5
    return loss


def keeps_count(module, features, targets):
    module.pointer += len(targets)
    module.metric(targets)
    module.last = features.detach()
    return errors(features, targets).mean()


SAME = {
    "mean with a penalty": lambda m, x, y: errors(x, y).mean() + m.net[0].weight.square().sum() * 0.01,
    "sum": lambda m, x, y: errors(x, y).sum() / 1000,
    "sum by reduction": lambda m, x, y: 0.001 * F.mse_loss(x, y[:, None].expand_as(x), reduction="sum"),
    "sum over the length": lambda m, x, y: errors(x, y).sum() / len(x) / 16,
    "sum times the reciprocal": lambda m, x, y: (errors(x, y) * (1 / x.numel())).sum(),
    "cross entropy": lambda m, x, y: F.cross_entropy(x.reshape(-1, 4), labels(y).flatten()),
    "picked by index": lambda m, x, y: -x.log_softmax(1)[torch.arange(len(x)), (y * 9).long()].mean(),
    "loop and stack": lambda m, x, y: torch.stack([(a - b).square().mean() for a, b in zip(x, y, strict=True)]).mean(),
    "loop and sum": lambda m, x, y: sum((x[at] - y[at]).square().mean() for at in range(len(x))) / len(x),
    "attention over tokens": lambda m, x, y: errors(
        F.scaled_dot_product_attention(*[x[..., None]] * 3)[..., 0], y
    ).mean(),
    "counters and metrics": keeps_count,
    "average in place": moving_average(lambda old, new: old.mul_(0.9).add_(new + 1, alpha=0.1)),
    "average through data": moving_average(lambda old, new: setattr(old, "data", 0.9 * old.data + 0.1 * new.data + 1)),
    "average by foreach": moving_average(lambda old, new: torch._foreach_lerp_([old], [new + 1], 0.1)),
    "attribute that decays": decays,
}


@pytest.mark.parametrize(
    ("name", "data"), [*((name, dataset) for name in SAME), ("sum", Stream), ("attribute that decays", Stream)]
)
def test_the_result_stays_the_same(name, data):
    def make():
        return Stateful(SAME[name]), DataLoader(data(75), 32)

    assert_kept_the_same(make, scaler(ROOM + 2))


def assert_kept_the_same(make, callback, *, is_resized=False, **options):
    plain, _ = run(make, max_epochs=2, **options)
    with memsize_warnings() as warned:
        module, _ = run(make, callback, max_epochs=2, **options)
    assert [RESIZED in text for text in warned] == [True] * is_resized, warned
    assert max(module.sizes) < max(plain.sizes)
    assert is_resized or "effective batch stays" in callback.estimate.notes[0]
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)


def queues(module, features, targets):
    start = int(module.pointer)
    module.bank[start : start + len(features)] = features.detach()
    module.pointer[0] = (start + len(features)) % 32
    return errors(features, targets).mean()


def centres(module, features, targets):
    module.bank.lerp_(features.detach().mean(0), 0.1)
    return errors(features - module.bank[0], targets).mean()


DIFFERENT = {
    "contrastive": (lambda m, x, y: F.cross_entropy(x @ x.T, torch.arange(len(x))), "compares"),
    "normalised over the batch": (lambda m, x, y: errors(x - x.mean(0), y).mean(), "compares"),
    "mixup": (lambda m, x, y: errors(x + x[torch.randperm(len(x))], y).mean(), "compares"),
    "against the first sample": (lambda m, x, y: errors(x - x[0], y).mean(), "compares"),
    "rolled": (lambda m, x, y: errors(x.roll(1, 0), y).mean(), "compares"),
    "softmax over samples": (lambda m, x, y: errors(x.softmax(0), y).mean(), "compares"),
    "covariance": (lambda m, x, y: (x.T @ x).square().mean(), "neither a mean nor a sum"),
    "root mean square": (lambda m, x, y: errors(x, y).mean().sqrt(), "neither a mean nor a sum"),
    "worst sample": (lambda m, x, y: errors(x, y).max(), "neither a mean nor a sum"),
    "class weights": (lambda m, x, y: F.cross_entropy(x, (y * 9).long(), m.bank[0] + 1), "neither a mean nor a sum"),
    "fixed number of draws": (lambda m, x, y: x.flatten()[torch.randint(x.numel(), (64,))].mean(), "selection"),
    "masked": (lambda m, x, y: errors(x, y)[y > 0.1].mean(), "selection"),
    "derived tokens": (lambda m, x, y: F.cross_entropy(x.reshape(-1, 4), labels(y, -100).flatten()), "tokens"),
    "queue": (queues, "`bank` is updated"),
    "centre": (centres, "`bank` is updated"),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_otherwise_one_warning_names_the_line(name):
    loss, cause = DIFFERENT[name]
    with memsize_warnings() as warned:
        module, _ = run(lambda: (Stateful(loss), DataLoader(dataset(), 32)), callback := scaler(ROOM + 2), max_epochs=2)
    assert max(module.sizes) <= 11 and len(warned) == 1 and cause in warned[0]
    assert any(f"{__file__}:{line}" in warned[0] for _, _, line in loss.__code__.co_lines())
    assert warned[0] in callback.estimate.notes and not any("stays" in note for note in callback.estimate.notes)


@pytest.mark.slow
def test_a_sum_beside_a_mean_and_a_step_that_cannot_be_checked_are_warned_of():
    def needs_a_power_of_two(module, features, targets):
        assert len(features) in (1, 2, 4, 8, 16, 32)
        return errors(features, targets).mean()

    for loss, cause in ((lambda m, x, y: x.sum() + x.mean(), "neither"), (needs_a_power_of_two, "not be checked")):
        with memsize_warnings() as warned:
            run(lambda loss=loss: (Stateful(loss), DataLoader(dataset(), 32)), scaler(ROOM + 2))
        assert len(warned) == 1 and cause in warned[0]


def test_an_average_in_a_batch_hook_moves_once_for_each_batch():
    class Hooked(Stateful):
        def on_train_batch_end(self, *args):
            self.teacher.bias.data.lerp_(self.net[2].bias.data + 1, 0.1)

    assert_kept_the_same(lambda: (Hooked(SAME["cross entropy"]), DataLoader(dataset(75), 32)), scaler(ROOM + 2))


class Language(pl.LightningModule):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.net = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **sizes))
        self.loss, self.sizes = loss, []

    def training_step(self, batch):
        self.sizes.append(len(batch["labels"]))
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def sentences():
    generator = torch.Generator().manual_seed(0)
    for index in range(40):
        tokens = torch.randint(2, 512, (24,), generator=generator)
        mask = torch.arange(24) < (0 if 8 <= index < 16 else 3 + index * 5 % 21)
        is_seen = mask | (torch.arange(24) == 0)
        yield {"input_ids": tokens * mask + ~mask, "attention_mask": is_seen, "labels": tokens.masked_fill(~mask, -100)}


def by_token(net, batch):
    return net(batch["input_ids"]).logits.square().mean(2)


TOKEN_LOSSES = {
    "transformers": lambda net, batch: net(**batch).loss,
    "padding id": lambda net, batch: F.cross_entropy(
        net(batch["input_ids"]).logits[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten(), ignore_index=1
    ),
    "mask": lambda net, batch: (by_token(net, batch) * batch["attention_mask"]).sum() / batch["attention_mask"].sum(),
}


def at_a_share(make, share):
    run(make, callback := MemSizeCallback(verbose=False), max_steps=1)
    return MemSizeCallback(action="scale", budget=int(callback.estimate.required_bytes * share), verbose=False)


@pytest.mark.parametrize("name", TOKEN_LOSSES)
@pytest.mark.slow
def test_a_mean_over_tokens_weighs_each_micro_batch_by_its_tokens(name):
    def make():
        return Language(TOKEN_LOSSES[name]), DataLoader(list(sentences()), 16)

    assert_kept_the_same(make, at_a_share(make, 0.5))


@pytest.mark.slow
def test_a_count_that_is_read_as_a_number_is_not_taken_for_a_constant():
    def loss(net, batch):
        return by_token(net, batch).sum() / (sum(map(sum, batch["attention_mask"].tolist())) + 0.5)

    def make():
        return Language(loss), DataLoader(list(sentences()), 16)

    with memsize_warnings() as warned:
        run(make, at_a_share(make, 0.5))
    assert len(warned) == 1 and "tokens" in warned[0]


class Scheduled(Net):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def configure_optimizers(self):
        self.trainer.fit_loop.setup_data()
        counts = {"batches": self.trainer.num_training_batches, "loader": len(self.trainer.train_dataloader)}
        steps, optimizer = counts[self.count] * self.trainer.max_epochs, super().configure_optimizers()
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps), "interval": "step"}
        ]


class WarmsUp(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (self.global_step + 1) / self.trainer.num_training_batches


@pytest.mark.parametrize("collate", [None, uncuttable])
@pytest.mark.parametrize("count", ["batches", "loader"])
def test_schedules_from_the_number_of_batches_stay_the_same(count, collate):
    def make():
        return Scheduled(count), DataLoader(dataset(75), 32, collate_fn=collate)

    assert_kept_the_same(make, scaler(ROOM), is_resized=collate is uncuttable)


@pytest.mark.slow
def test_a_step_that_counts_batches_is_cut_or_else_warned_of():
    assert_kept_the_same(lambda: (WarmsUp(), DataLoader(dataset(75), 32)), scaler(ROOM))
    with memsize_warnings() as warned:
        run(lambda: (WarmsUp(), DataLoader(dataset(75), 32, collate_fn=uncuttable)), scaler(ROOM))
    assert len(warned) == 1 and "counts of batches" in warned[0]


def test_a_batch_whose_samples_come_second_is_never_cut():
    class TimeFirst(WarmsUp):
        def training_step(self, batch, batch_idx):
            return super().training_step([batch[0].transpose(0, 1), batch[1][0]], batch_idx)

    def collate(samples):
        inputs, targets = torch.utils.data.default_collate(samples)
        return inputs.transpose(0, 1), targets.expand(16, -1)

    with memsize_warnings():
        module, _ = run(lambda: (TimeFirst(), DataLoader(dataset(64), 32, collate_fn=collate)), scaler(ROOM))
    assert module.sizes == [8] * 8
