"""Typical models by name. Each value is a function that builds a `cpu_models.Case`."""

from functools import partial

import torch
from torch import nn

from tests.rehearsal.kernels import cpu_models as models

# Models without convolutions, recurrent layers or sparse tensors, whose fp32 estimates are held to be exact.
DENSE = {
    "MLP": models.mlp,
    "MLP with norm and dropout": partial(models.mlp, activation=nn.GELU, norm=nn.LayerNorm, dropout=0.1),
    "TransformerEncoder": models.encoder,
    "TransformerEncoder, padded": partial(models.encoder, padded=True, dropout=0.0),
    "GPT, fused attention": models.decoder,
    "GPT, attention by hand": partial(models.decoder, fused=False, dropout=0.1),
    **{f"transformers {name}": partial(models.language_model, name) for name in ("gpt2", "bert", "llama")},
}
CASES = {
    **DENSE,
    "CNN": models.plain_cnn,
    "CNN, 1-D": partial(models.plain_cnn, (32, 12, 1000)),
    "CNN, 3-D": partial(models.plain_cnn, (4, 1, 16, 32, 32), (16, 32)),
    "ResNet": partial(models.resnet, 16, 64, 16),
    "ResNet, channels last": partial(models.resnet, 16, 64, 16, channels_last=True),
    "MobileNet": models.mobilenet,
    "U-Net": models.unet,
    "DCGAN generator": models.generator,
    "LSTM": models.recurrent,
    "LSTM, two layers, both directions": partial(models.recurrent, num_layers=2, bidirectional=True),
    "GRU": partial(models.recurrent, "GRU"),
    "LSTM, packed": partial(models.recurrent, packed=True),
    "GRU, packed": partial(models.recurrent, "GRU", packed=True),
    "sparse Embedding, SGD": partial(models.sparse_embedding, torch.optim.SGD),
    "sparse Embedding, SparseAdam": partial(models.sparse_embedding, torch.optim.SparseAdam),
    "sparse EmbeddingBag, Adagrad": partial(models.sparse_embedding, torch.optim.Adagrad, "mean"),
    "graph network, sparse adjacency": models.graph_network,
}
