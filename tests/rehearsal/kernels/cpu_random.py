"""Random small models, each with the options of a run, from a seed.

`pick` chooses one item of a list. The order of the picks decides which model a seed means, and so the recorded results.
"""

import random
from functools import partial

import torch
from torch import nn

from tests.rehearsal.kernels import cpu_models as models

OPTIMIZERS = [torch.optim.AdamW, torch.optim.SGD, partial(torch.optim.SGD, momentum=0.9), torch.optim.RMSprop]


def _mlp(pick):
    return models.mlp(
        batch=pick([32, 200, 1024]),
        width=pick([200, 256, 384]),
        depth=pick([1, 2, 4]),
        extra=pick([(), (), (3,)]),
        activation=pick([nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.LeakyReLU]),
        norm=pick([nn.Identity, nn.LayerNorm, nn.RMSNorm]),
        dropout=pick([0.0, 0.1]),
    )


def _transformer(pick):
    sizes = {
        "batch": pick([2, 5, 8]),
        "length": pick([32, 100, 200]),
        "width": pick([64, 96]),
        "depth": pick([1, 2]),
        "heads": pick([2, 4]),
        "dropout": pick([0.0, 0.1]),
    }
    flags = {name: pick([True, False]) for name in ("batch_first", "norm_first", "padded")}
    if pick([True, False]):
        return models.encoder(**sizes, **flags, activation=pick(["relu", "gelu"]))
    return models.decoder(**sizes, vocabulary=pick([64, 500]), fused=pick([True, False]))


def _cnn(pick):
    batch = pick([4, 8, 16])
    channels_last = pick([False, False, True])
    widths = tuple(pick([6, 8, 16, 24, 32, 64]) for _ in range(2))
    plain = partial(models.plain_cnn, widths=widths, kernel=pick([3, 3, 5]), stride=pick([1, 1, 2]))
    builders = [
        partial(plain, (2 * batch, pick([1, 3]), 40, 40), pool_every=pick([1, 2]), channels_last=channels_last),
        partial(plain, (2 * batch, pick([1, 12, 32]), 1000)),
        partial(plain, (batch, pick([1, 4]), 16, 20, 20), kernel=3),
        partial(models.resnet, batch, pick([32, 48]), pick([8, 12]), channels_last),
        partial(models.mobilenet, batch, pick([32, 48]), (8, *widths), channels_last),
        partial(models.unet, batch, 32, pick([8, 12]), pick(["nearest", "bilinear", "transposed"]), channels_last),
        partial(models.generator, 2 * batch, pick([12, 16, 32])),
    ]
    return pick(builders)()


def _rnn(pick):
    kind = pick(["LSTM", "LSTM", "LSTM", "GRU", "RNN"])
    layers = pick([1, 2])
    options = {name: pick([True, False]) for name in ("batch_first", "bidirectional")}
    dropout = pick([0.0, 0.2])
    options["num_layers"] = layers
    options["dropout"] = dropout if layers > 1 else 0.0
    options["bias"] = pick([True, True, False])
    if kind == "LSTM":
        options["proj_size"] = pick([0, 0, 0, 32])
    return models.recurrent(
        kind,
        batch=pick([16, 50, 130]),
        length=pick([8, 20]),
        inputs=pick([10, 64, 200]),
        hidden=pick([64, 100, 256]),
        packed=pick([False, False, True]),
        **options,
    )


FAMILIES = {"mlp": _mlp, "transformer": _transformer, "cnn": _cnn, "rnn": _rnn}


def random_run(family, seed):
    """Return a case from one of the `FAMILIES`, and the options to run it with."""
    pick = random.Random(f"{family} {seed}").choice
    case = FAMILIES[family](pick)
    options = {"precision": pick(["32-true"] * 4 + ["bf16-mixed"] * 2 + ["bf16-true", "64-true"])}
    options |= pick([{}, {}, {"accumulate_grad_batches": 3}, {"gradient_clip_val": 1.0}, {"validate": True}])
    return models.Case(case.network, case.batch, pick(OPTIMIZERS)), options
