"""Small models whose batches cannot be cut without changing their results, and runs of them with and without "auto"."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_memsize import MemSizeCallback, estimate
from tests.plan.trainer.runs import memsize_warnings, trainer_with


def convolution(inputs, outputs):
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Sequential(*convolution(width, width), nn.Dropout(0.1), *convolution(width, width)[:2])

    def forward(self, x):
        out = self.inner(x)
        out += x
        return out.relu_()


class Classifier(pl.LightningModule):
    """`net` makes features from images. Validation runs on the same data."""

    def __init__(self, net=None):
        super().__init__()
        self.net = net or nn.Sequential(*convolution(3, 8), *(Residual(8) for _ in range(5)))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]).mean((2, 3)), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    @staticmethod
    def data(samples=24, side=16):
        return TensorDataset(torch.randn(samples, 3, side, side), torch.randint(8, (samples,)))


def flat():
    return Classifier(nn.Sequential(*convolution(3, 8), *(layer for _ in range(8) for layer in convolution(8, 8))))


class UNet(nn.Module):
    """Its blocks are attributes, and they pass the skip connections to each other in a list."""

    class Down(nn.Sequential):
        def forward(self, x, skips):
            skips.append(super().forward(x))
            return skips[-1]

    class Up(nn.Sequential):
        def forward(self, x, skips):
            return super().forward(torch.cat([x, skips.pop()], 1))

    def __init__(self):
        super().__init__()
        self.down1 = self.Down(*convolution(3, 8), *convolution(8, 8))
        self.down2 = self.Down(*convolution(8, 8), *convolution(8, 8))
        self.middle = Residual(8)
        self.up2 = self.Up(*convolution(16, 8), *convolution(8, 8))
        self.up1 = self.Up(*convolution(16, 8), *convolution(8, 8))

    def forward(self, x):
        skips = []
        x = self.middle(self.down2(self.down1(x, skips), skips))
        return self.up1(self.up2(x, skips), skips)


class Contrastive(Classifier):
    """One encoder sees two views, the second with its dropout switched off."""

    def training_step(self, batch, batch_idx):
        first = self.net(batch[0]).mean((2, 3))
        dropouts = [module for module in self.modules() if isinstance(module, nn.Dropout)]
        for dropout in dropouts:
            dropout.eval()
        second = self.net(batch[0].flip(3)).mean((2, 3))
        for dropout in dropouts:
            dropout.train()
        return F.cross_entropy(first @ second.T, torch.arange(len(first), device=first.device))


class Gan(Classifier):
    def __init__(self):
        super().__init__(nn.Sequential(*convolution(3, 8), Residual(8), Residual(8), Residual(8), nn.Conv2d(8, 3, 1)))
        self.critic = nn.Sequential(*convolution(3, 8), Residual(8), Residual(8))
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        fake = self.net(torch.randn_like(batch[0]))
        for_critic.zero_grad()
        self.manual_backward(self.critic(fake.detach()).mean() - self.critic(batch[0]).mean())
        for_critic.step()
        self.critic.requires_grad_(False)
        loss = -self.critic(fake).mean()
        self.critic.requires_grad_(True)
        for_generator.zero_grad()
        self.manual_backward(loss)
        for_generator.step()
        self.log("loss", loss)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.05) for part in (self.net, self.critic)]


class Language(pl.LightningModule):
    """A Llama of transformers' on one long sample, with the KV cache that it fills by default."""

    def __init__(self, vocabulary=128):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 2}
        self.net = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes))

    def training_step(self, batch, batch_idx):
        loss = self.net(batch[0], labels=batch[0]).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)

    @staticmethod
    def data(samples=3, length=256):
        return TensorDataset(torch.randint(128, (samples, length)))


def seeded(make, batch_size, **data_options):
    torch.manual_seed(0)
    module = make()
    return module, DataLoader(module.data(**data_options), batch_size)


def auto_with(share, make, batch_size=8, precision="32-true", **data_options):
    """Return a callback whose budget is this share of what the run needs."""
    module, loader = seeded(make, batch_size, **data_options)
    needed_bytes = estimate(module, next(iter(loader)), precision=precision).required_bytes
    return MemSizeCallback(action="auto", budget=int(share * needed_bytes), verbose=False)


def fit(make, *callbacks, batch_size=8, data_options=None, **options):
    """Return the trained module, its logged values, and the warnings."""
    module, loader = seeded(make, batch_size, **(data_options or {}))
    trainer = trainer_with(*callbacks, **options)
    with memsize_warnings() as warned:
        trainer.fit(module, loader)
    return module, dict(trainer.callback_metrics), warned


def assert_same_results(make, callback, *others, **options):
    """Return the module of the run with the callback, and its warnings."""
    plain, plain_metrics, _ = fit(make, *others, **options)
    module, metrics, warned = fit(make, callback, *others, **options)
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)
    torch.testing.assert_close(metrics, plain_metrics, rtol=0, atol=1e-6)
    return module, warned


def savings_of(callback):
    return callback.state_dict().get("savings", {"checkpointed_blocks": []})
