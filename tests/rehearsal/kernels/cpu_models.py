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
    """Trains a network with cross entropy, or on the scalar loss that the network returns.

    The last item of a batch holds the labels, and the others go to the network.
    """

    def __init__(self, network, optimizer):
        super().__init__()
        self.network = network
        self.make_optimizer = optimizer

    def training_step(self, batch):
        scores = self.network(*batch[:-1])
        if scores.dim() == 0:
            return scores
        return F.cross_entropy(scores, batch[-1])

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


@dataclass(frozen=True)
class Case:
    """A network to build, a batch and an optimizer. The methods' `options` are a Trainer's, and `validate`."""

    network: Callable[[], nn.Module]
    batch: tuple[torch.Tensor, ...]
    optimizer: Callable[[Any], torch.optim.Optimizer] = torch.optim.AdamW

    def takes(self, options):
        """Return whether the case can run with these options.

        torch cannot clip sparse gradients, and has no sparse products under autocast.
        """
        network = self.network()
        if "gradient_clip_val" in options:
            return not any(getattr(layer, "sparse", False) for layer in network.modules())
        if "precision" in options:
            return not any(buffer.is_sparse for buffer in network.buffers())
        return True

    def module(self):
        return Classifier(self.network(), self.optimizer)

    def real_bytes(self, validate=False, **options):
        """Return the allocator's peak over a real fit."""
        return fit_peak(self.module, self.batch, steps=2, validate=validate, **options)

    def estimate(self, validate=False, device="cpu", **options):
        """Return the estimate of the run that `real_bytes` measures."""
        module = self.module()
        loop = None
        if "gradient_clip_val" in options:
            module.trainer = pl.Trainer(**QUIET, **options)
            loop = loop_settings_of(module.trainer)
        job = Job(
            module,
            (self.batch,),
            resolve_target(device),
            validation_batches=(self.batch,) if validate else (),
            precision=options.get("precision", "32-true"),
            accumulate_grad_batches=options.get("accumulate_grad_batches", 1),
            loop=loop,
        )
        return evaluate(job).estimate

    def error(self, **options):
        """Return the error of the estimate, as a fraction of the real peak."""
        estimate = self.estimate(**options)
        assert estimate.method == "traced", estimate.notes[0]
        return estimate.peak_bytes / self.real_bytes(**options) - 1


class Wired(nn.Module):
    """A module made of named parts, whose forward is `wiring(module, *inputs)`."""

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
    """Return a stack of linear layers. `extra` gives the input more dimensions between its batch and its width."""

    def network():
        layers = []
        for _ in range(depth):
            layers += [nn.Linear(width, width), norm(width), activation(), nn.Dropout(dropout)]
        head = nn.Linear(width * torch.Size(extra).numel(), 10)
        return nn.Sequential(*layers, nn.Flatten(), head)

    return Case(network, (torch.randn(batch, *extra, width), labels(batch)))


def encoder(batch=8, length=128, width=128, heads=4, depth=2, padded=False, **options):
    """Return an `nn.TransformerEncoder`. If `padded`, the sequences have different lengths and a mask."""
    batch_first = options.setdefault("batch_first", True)
    time_dim = 1 if batch_first else 0

    def wiring(self, tokens):
        states = self.embed(tokens if batch_first else tokens.t())
        states = self.layers(states, src_key_padding_mask=tokens == 0 if padded else None)
        return self.head(states.mean(time_dim))

    def network():
        layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, heads, 4 * width, **options), depth)
        return Wired(wiring, embed=nn.Embedding(500, width), layers=layers, head=nn.Linear(width, 10))

    tokens = torch.randint(1, 500, (batch, length))
    if padded:
        tokens *= torch.arange(length) < torch.linspace(length, length / 4, batch)[:, None]
    return Case(network, (tokens, labels(batch)))


def decoder(batch=8, length=128, width=128, heads=4, depth=2, vocabulary=1000, fused=True, dropout=0.0):
    """Return a GPT as people write it by hand."""

    def block(self, states):
        parts = self.qkv(self.first(states)).split(width, dim=2)
        query, key, value = (part.view(batch, length, heads, -1).transpose(1, 2) for part in parts)
        if fused:
            dropout_p = dropout if self.training else 0.0
            mixed = F.scaled_dot_product_attention(query, key, value, None, dropout_p, is_causal=True)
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
    """Return a small model of the transformers library."""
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


def image_classifier(layers, features, shape, channels_last=False):
    """Return a case of `layers()`, which end in `features` channels, with pooling and a linear head."""
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def network():
        pool = getattr(nn, f"AdaptiveAvgPool{len(shape) - 2}d")(1)
        model = nn.Sequential(*layers(), pool, nn.Flatten(), nn.Linear(features, 10))
        return model.to(memory_format=layout) if channels_last else model

    return Case(network, (torch.randn(shape).contiguous(memory_format=layout), labels(shape[0])))


def _conv_block(*args, activation=nn.ReLU, **kwargs):
    """Return a convolution, a batch norm and an activation. Slicing with `[:2]` leaves the activation out."""
    return nn.Sequential(nn.Conv2d(*args, bias=False, **kwargs), nn.BatchNorm2d(args[1]), activation(inplace=True))


def resnet(batch=8, size=64, width=64, channels_last=False):
    def block(in_width, out_width):
        stride = out_width // in_width
        body = nn.Sequential(
            _conv_block(in_width, out_width, 3, stride, 1), _conv_block(out_width, out_width, 3, 1, 1)[:2]
        )
        skip = nn.Identity() if stride == 1 else _conv_block(in_width, out_width, 1, stride)[:2]
        return Wired(lambda self, x: self.body(x).add_(self.skip(x)).relu_(), body=body, skip=skip)

    def layers():
        widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        return [_conv_block(3, width, 7, 2, 3), nn.MaxPool2d(3, 2, 1), *map(block, widths, widths[1:])]

    return image_classifier(layers, 8 * width, (batch, 3, size, size), channels_last)


def plain_cnn(shape=(64, 1, 28, 28), widths=(32, 64), kernel=3, stride=1, pool_every=1, channels_last=False):
    """Return a network like VGG, in as many dimensions as `shape` has."""
    conv = getattr(nn, f"Conv{len(shape) - 2}d")
    pool = getattr(nn, f"MaxPool{len(shape) - 2}d")

    def layers():
        for index, (in_width, out_width) in enumerate(pairwise((shape[1], *widths)), 1):
            yield from (conv(in_width, out_width, kernel, stride, kernel // 2), nn.ReLU())
            if index % pool_every == 0:
                yield pool(2)

    return image_classifier(layers, widths[-1], shape, channels_last)


def mobilenet(batch=8, size=64, widths=(16, 24, 40), channels_last=False):
    def layers():
        yield _conv_block(3, widths[0], 3, 2, 1)
        for index, (in_width, out_width) in enumerate(pairwise(widths)):
            expanded = 6 * in_width
            stride = 1 + index % 2
            yield _conv_block(in_width, expanded, 1, activation=nn.ReLU6)
            yield _conv_block(expanded, expanded, 3, stride, 1, groups=expanded, activation=nn.Hardswish)
            yield _conv_block(expanded, out_width, 1)[:2]

    return image_classifier(layers, widths[-1], (batch, 3, size, size), channels_last)


def unet(batch=4, size=64, width=16, upsampling="bilinear", channels_last=False):
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def level(in_width, width, depth):
        down = _conv_block(in_width, width, 3, 1, 1)
        if not depth:
            return down
        if upsampling == "transposed":
            up = nn.ConvTranspose2d(2 * width, 2 * width, 2, 2)
        else:
            up = nn.Upsample(scale_factor=2, mode=upsampling)
        inner = nn.Sequential(nn.MaxPool2d(2), level(width, 2 * width, depth - 1), up)
        return Wired(wiring, down=down, inner=inner, merge=_conv_block(3 * width, width, 3, 1, 1))

    def wiring(self, x):
        x = self.down(x)
        return self.merge(torch.cat([x, self.inner(x)], 1))

    def network():
        return nn.Sequential(level(3, width, 2), nn.Conv2d(width, 10, 1)).to(memory_format=layout)

    return Case(network, (torch.randn(batch, 3, size, size).to(memory_format=layout), labels(batch, size, size)))


def generator(batch=32, width=32):
    """Return DCGAN's stack of transposed convolutions."""

    def network():
        layers = [nn.ConvTranspose2d(100, 4 * width, 4)]
        for in_width, out_width in ((4 * width, 2 * width), (2 * width, width), (width, 3)):
            layers += [nn.BatchNorm2d(in_width), nn.ReLU(), nn.ConvTranspose2d(in_width, out_width, 4, 2, 1)]
        return Wired(lambda self, x, y: F.mse_loss(self.layers(x).tanh(), y), layers=nn.Sequential(*layers))

    return Case(network, (torch.randn(batch, 100, 1, 1), torch.randn(batch, 3, 32, 32), labels(batch)))


def recurrent(kind="LSTM", batch=32, length=50, inputs=64, hidden=128, packed=False, **options):
    """Return a recurrent layer and a head. If `packed`, the sequences have different lengths."""
    batch_first = options.setdefault("batch_first", True)
    time_dim = 1 if batch_first else 0
    directions = 2 if options.get("bidirectional") else 1
    output_size = options.get("proj_size") or hidden
    features = directions * output_size

    def wiring(self, x, lengths):
        x = x if batch_first else x.transpose(0, 1)
        if packed:
            x = pack_padded_sequence(x, lengths.cpu(), batch_first, enforce_sorted=False)
            return self.head(pad_packed_sequence(self.rnn(x)[0], batch_first)[0].mean(time_dim))
        return self.head(self.rnn(x)[0].select(time_dim, -1))

    def network():
        return Wired(wiring, rnn=getattr(nn, kind)(inputs, hidden, **options), head=nn.Linear(features, 10))

    lengths = torch.linspace(length // 4 + 1, length, batch).long()
    return Case(network, (torch.randn(batch, length, inputs), lengths, labels(batch)))


def sparse_embedding(optimizer, mode=None, batch=256, length=32, rows=20_000, width=64, **options):
    """Return a sparse Embedding, or with a `mode` an EmbeddingBag. SparseAdam takes no dense weight beside it."""

    def network():
        if mode:
            return nn.EmbeddingBag(rows, width, mode=mode, sparse=True, **options)
        table = nn.Embedding(rows, width, sparse=True, **options)
        return Wired(lambda self, tokens: self.table(tokens).mean(1), table=table)

    return Case(network, (torch.randint(rows, (batch, length)), labels(batch)), optimizer)


def graph_network(nodes=4000, edges=40_000, width=64, coalesced=True):
    """Return graph convolutions over a sparse adjacency matrix that is a buffer."""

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
