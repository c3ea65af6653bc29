"""Typical models by name, each with the error that it may have in fp32."""

from functools import partial

import torch
from torch import nn

from tests.kernels import cpu_models as models

CASES = {
    "MLP": (models.mlp, 0.01),
    "MLP with norm and dropout": (partial(models.mlp, activation=nn.GELU, norm=nn.LayerNorm, dropout=0.1), 0.01),
    "TransformerEncoder": (models.encoder, 0.01),
    "TransformerEncoder, padded": (partial(models.encoder, padded=True, dropout=0.0), 0.01),
    "GPT, fused attention": (models.decoder, 0.01),
    "GPT, attention by hand": (partial(models.decoder, fused=False, dropout=0.1), 0.01),
    **{f"transformers {name}": (partial(models.language_model, name), 0.01) for name in ("gpt2", "bert", "llama")},
    "CNN": (models.plain_cnn, 0.03),
    "CNN, 1-D": (partial(models.plain_cnn, (32, 12, 1000)), 0.03),
    "CNN, 3-D": (partial(models.plain_cnn, (4, 1, 16, 32, 32), (16, 32)), 0.03),
    "ResNet": (partial(models.resnet, 16, 64, 16), 0.03),
    "ResNet, channels last": (partial(models.resnet, 16, 64, 16, channels_last=True), 0.03),
    "MobileNet": (models.mobilenet, 0.03),
    "U-Net": (models.unet, 0.03),
    "DCGAN generator": (models.generator, 0.03),
    "LSTM": (models.recurrent, 0.03),
    "LSTM, two layers, both directions": (partial(models.recurrent, num_layers=2, bidirectional=True), 0.03),
    "GRU": (partial(models.recurrent, "GRU"), 0.03),
    "LSTM, packed": (partial(models.recurrent, packed=True), 0.05),
    "GRU, packed": (partial(models.recurrent, "GRU", packed=True), 0.05),
    "sparse Embedding, SGD": (partial(models.sparse_embedding, torch.optim.SGD), 0.02),
    "sparse Embedding, SparseAdam": (partial(models.sparse_embedding, torch.optim.SparseAdam), 0.02),
    "sparse EmbeddingBag, Adagrad": (partial(models.sparse_embedding, torch.optim.Adagrad, "mean"), 0.02),
    "graph network, sparse adjacency": (models.graph_network, 0.02),
}
