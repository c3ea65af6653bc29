"""Models whose CPU peak the tests and the benchmark compare with the allocator's. Each builder returns a Case."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.inputs.trainer_settings import loop_settings_of
from lightning_memsize.plan.estimator import evaluate
from lightning_memsize.records.job import Job
from tests.truth import QUIET, fit_peak


class Classifier(pl.LightningModule):
    """The last item of a batch holds the labels, and the others go to the network."""

    def __init__(self, network, optimizer):
        super().__init__()
        self.network, self.make_optimizer = network, optimizer

    def training_step(self, batch):
        scores = self.network(*batch[:-1])
        return scores if scores.dim() == 0 else F.cross_entropy(scores, batch[-1])

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


@dataclass(frozen=True)
class Case:
    network: Callable[[], nn.Module]
    batch: tuple[torch.Tensor, ...]
    optimizer: Callable[[Any], torch.optim.Optimizer] = torch.optim.AdamW

    def takes(self, options):
        """torch cannot clip sparse gradients, and has no sparse products under autocast."""
        parts = list(self.network().modules())
        if "gradient_clip_val" in options:
            return not any(getattr(part, "sparse", False) for part in parts)
        return "precision" not in options or not any(each.is_sparse for each in parts[0].buffers())

    def module(self):
        return Classifier(self.network(), self.optimizer)

    def real_bytes(self, validate=False, **options):
        return fit_peak(self.module, self.batch, steps=2, validate=validate, **options)

    def estimate(self, validate=False, device="cpu", **options):
        module = self.module()
        if "gradient_clip_val" in options:
            module.trainer = pl.Trainer(**QUIET, **options)
        job = Job(
            module,
            (self.batch,),
            resolve_target(device),
            validation_batches=(self.batch,) if validate else (),
            precision=options.get("precision", "32-true"),
            accumulate_grad_batches=options.get("accumulate_grad_batches", 1),
            loop=loop_settings_of(module.trainer) if "gradient_clip_val" in options else None,
        )
        return evaluate(job).estimate

    def error(self, **options):
        """Of the estimate, as a fraction of the real peak."""
        estimate = self.estimate(**options)
        assert estimate.method == "traced", estimate.notes[0]
        return estimate.peak_bytes / self.real_bytes(**options) - 1


class Wired(nn.Module):
    """Named parts, and a function that says how they are connected."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.wiring(self, *inputs)


def labels(*shape):
    return torch.randint(10, shape)


def mlp(batch=256, width=512, depth=3, extra=(), activation=nn.ReLU, norm=nn.Identity, dropout=0.0):
    def network():
        blocks = [(nn.Linear(width, width), norm(width), activation(), nn.Dropout(dropout)) for _ in range(depth)]
        head = nn.Linear(width * torch.Size(extra).numel(), 10)
        return nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten(), head)

    return Case(network, (torch.randn(batch, *extra, width), labels(batch)))


def encoder(batch=8, length=128, width=128, heads=4, depth=2, padded=False, **options):
    batch_first = options.setdefault("batch_first", True)

    def wiring(self, tokens):
        states = self.embed(tokens if batch_first else tokens.t())
        states = self.layers(states, src_key_padding_mask=tokens == 0 if padded else None)
        return self.head(states.mean(int(batch_first)))

    def network():
        layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, heads, 4 * width, **options), depth)
        return Wired(wiring, embed=nn.Embedding(500, width), layers=layers, head=nn.Linear(width, 10))

    tokens = torch.randint(1, 500, (batch, length))
    if padded:
        tokens *= torch.arange(length) < torch.linspace(length, length / 4, batch)[:, None]
    return Case(network, (tokens, labels(batch)))


def decoder(batch=8, length=128, width=128, heads=4, depth=2, vocabulary=1000, fused=True, dropout=0.0):
    """A GPT as people write it by hand."""

    def block(self, states):
        parts = self.qkv(self.first(states)).split(width, dim=2)
        query, key, value = (part.view(batch, length, heads, -1).transpose(1, 2) for part in parts)
        if fused:
            mixed = F.scaled_dot_product_attention(query, key, value, None, dropout * self.training, is_causal=True)
        else:
            scores = query @ key.transpose(-2, -1) * key.size(-1) ** -0.5
            scores = scores.masked_fill(torch.ones(length, length).tril() == 0, float("-inf"))
            mixed = F.dropout(scores.softmax(-1), dropout, self.training) @ value
        states = states + self.out(mixed.transpose(1, 2).contiguous().view(batch, length, width))
        return states + self.mlp(self.second(states))

    def layer():
        return Wired(
            block,
            first=nn.LayerNorm(width),
            qkv=nn.Linear(width, 3 * width),
            out=nn.Linear(width, width),
            second=nn.LayerNorm(width),
            mlp=nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)),
        )

    def network():
        layers = [nn.Embedding(vocabulary, width), *(layer() for _ in range(depth)), nn.Linear(width, vocabulary)]
        return nn.Sequential(*layers, nn.Flatten(0, 1))

    return Case(network, (torch.randint(vocabulary, (batch, length)), labels(batch * length)))


def language_model(family, batch=4, length=128, width=128, depth=2, vocabulary=2000, **options):
    import transformers

    sizes = {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": 4}
    if family != "gpt2":
        sizes["intermediate_size"] = 4 * width
    if family == "llama":
        sizes["num_key_value_heads"] = 2
    builder = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM

    def network():
        config = transformers.AutoConfig.for_model(family, bos_token_id=0, eos_token_id=0, **sizes, **options)
        return Wired(lambda self, tokens: self.model(tokens, labels=tokens).loss, model=builder.from_config(config))

    return Case(network, (torch.randint(1, vocabulary, (batch, length)), labels(batch)))


def _images(layers, features, shape, channels_last=False):
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def network():
        pool = getattr(nn, f"AdaptiveAvgPool{len(shape) - 2}d")(1)
        model = nn.Sequential(*layers(), pool, nn.Flatten(), nn.Linear(features, 10))
        return model.to(memory_format=layout) if channels_last else model

    return Case(network, (torch.randn(shape).contiguous(memory_format=layout), labels(shape[0])))


def _normed(*args, activation=nn.ReLU, **kwargs):
    return nn.Sequential(nn.Conv2d(*args, bias=False, **kwargs), nn.BatchNorm2d(args[1]), activation(inplace=True))


def resnet(batch=8, size=64, width=64, channels_last=False):
    def block(before, after):
        stride = after // before
        body = nn.Sequential(_normed(before, after, 3, stride, 1), _normed(after, after, 3, 1, 1)[:2])
        skip = nn.Identity() if stride == 1 else _normed(before, after, 1, stride)[:2]
        return Wired(lambda self, x: self.body(x).add_(self.skip(x)).relu_(), body=body, skip=skip)

    def layers():
        widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        return [_normed(3, width, 7, 2, 3), nn.MaxPool2d(3, 2, 1), *map(block, widths, widths[1:])]

    return _images(layers, 8 * width, (batch, 3, size, size), channels_last)


def plain_cnn(shape=(64, 1, 28, 28), widths=(32, 64), kernel=3, stride=1, pool_every=1, channels_last=False):
    """VGG-like, in as many dimensions as `shape` has."""
    conv, pool = (getattr(nn, f"{name}{len(shape) - 2}d") for name in ("Conv", "MaxPool"))

    def layers():
        for index, (before, after) in enumerate(zip((shape[1], *widths), widths, strict=False), 1):
            yield from (conv(before, after, kernel, stride, kernel // 2), nn.ReLU())
            if index % pool_every == 0:
                yield pool(2)

    return _images(layers, widths[-1], shape, channels_last)


def mobilenet(batch=8, size=64, widths=(16, 24, 40), channels_last=False):
    def layers():
        yield _normed(3, widths[0], 3, 2, 1)
        for index, (before, after) in enumerate(pairwise(widths)):
            yield _normed(before, 6 * before, 1, activation=nn.ReLU6)
            yield _normed(6 * before, 6 * before, 3, 1 + index % 2, 1, groups=6 * before, activation=nn.Hardswish)
            yield _normed(6 * before, after, 1)[:2]

    return _images(layers, widths[-1], (batch, 3, size, size), channels_last)


def unet(batch=4, size=64, width=16, upsampling="bilinear", channels_last=False):
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def level(before, width, depth):
        down = _normed(before, width, 3, 1, 1)
        if not depth:
            return down
        if upsampling == "transposed":
            up = nn.ConvTranspose2d(2 * width, 2 * width, 2, 2)
        else:
            up = nn.Upsample(scale_factor=2, mode=upsampling)
        inner = nn.Sequential(nn.MaxPool2d(2), level(width, 2 * width, depth - 1), up)
        return Wired(wiring, down=down, inner=inner, merge=_normed(3 * width, width, 3, 1, 1))

    def wiring(self, x):
        x = self.down(x)
        return self.merge(torch.cat([x, self.inner(x)], 1))

    def network():
        return nn.Sequential(level(3, width, 2), nn.Conv2d(width, 10, 1)).to(memory_format=layout)

    return Case(network, (torch.randn(batch, 3, size, size).to(memory_format=layout), labels(batch, size, size)))


def generator(batch=32, width=32):
    """DCGAN's stack of transposed convolutions."""

    def network():
        layers = [nn.ConvTranspose2d(100, 4 * width, 4)]
        for before, after in ((4 * width, 2 * width), (2 * width, width), (width, 3)):
            layers += [nn.BatchNorm2d(before), nn.ReLU(), nn.ConvTranspose2d(before, after, 4, 2, 1)]
        return Wired(lambda self, x, y: F.mse_loss(self.layers(x).tanh(), y), layers=nn.Sequential(*layers))

    return Case(network, (torch.randn(batch, 100, 1, 1), torch.randn(batch, 3, 32, 32), labels(batch)))


def recurrent(kind="LSTM", batch=32, length=50, inputs=64, hidden=128, packed=False, **options):
    batch_first = options.setdefault("batch_first", True)
    features = (options.get("proj_size") or hidden) * (1 + options.get("bidirectional", False))

    def wiring(self, x, lengths):
        x = x if batch_first else x.transpose(0, 1)
        if packed:
            x = pack_padded_sequence(x, lengths.cpu(), batch_first, enforce_sorted=False)
            return self.head(pad_packed_sequence(self.rnn(x)[0], batch_first)[0].mean(int(batch_first)))
        return self.head(self.rnn(x)[0].select(int(batch_first), -1))

    def network():
        return Wired(wiring, rnn=getattr(nn, kind)(inputs, hidden, **options), head=nn.Linear(features, 10))

    lengths = torch.linspace(length // 4 + 1, length, batch).long()
    return Case(network, (torch.randn(batch, length, inputs), lengths, labels(batch)))


def sparse_embedding(optimizer, mode=None, batch=256, length=32, rows=20_000, width=64, **options):
    """With a `mode`, an EmbeddingBag. It has no dense weight, as SparseAdam takes none."""

    def network():
        if mode:
            return nn.EmbeddingBag(rows, width, mode=mode, sparse=True, **options)
        table = nn.Embedding(rows, width, sparse=True, **options)
        return Wired(lambda self, tokens: self.table(tokens).mean(1), table=table)

    return Case(network, (torch.randint(rows, (batch, length)), labels(batch)), optimizer)


def graph_network(nodes=4000, edges=40_000, width=64, coalesced=True):
    """Graph convolutions over a sparse adjacency matrix that is a buffer."""

    def wiring(self, x):
        x = torch.sparse.mm(self.adjacency, self.first(x)).relu()
        return torch.sparse.mm(self.adjacency, self.second(x))

    def network():
        model = Wired(wiring, first=nn.Linear(width, width), second=nn.Linear(width, 10))
        pairs = torch.randint(nodes, (2, edges), generator=torch.Generator().manual_seed(0))
        adjacency = torch.sparse_coo_tensor(pairs, torch.rand(edges), (nodes, nodes), check_invariants=True)
        model.register_buffer("adjacency", adjacency.coalesce() if coalesced else adjacency)
        return model

    return Case(network, (torch.randn(nodes, width), labels(nodes)))
