"""The published runs' own language models, rebuilt so that they make and keep the same tensors in the same order."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def split_heads(tensor, heads):
    return tensor.unflatten(-1, (heads, -1)).transpose(1, 2)


class LlamaNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        dtype, x = x.dtype, x.float()
        mean_square = x.pow(2).mean(-1, keepdim=True)
        x = x * torch.rsqrt(mean_square + 1e-6)
        return self.weight * x.to(dtype)


class LlamaFeedForward(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate, self.up, self.down = linear(width, inner), linear(width, inner), linear(inner, width)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class LlamaAttention(nn.Module):
    def __init__(self, width, heads, shared_heads, positions):
        super().__init__()
        self.heads, self.shared_heads, size = heads, shared_heads, width // heads
        self.q, self.k, self.v = (linear(width, count * size) for count in (heads, shared_heads, shared_heads))
        self.out = linear(width, width)
        self.register_buffer("frequencies", torch.ones(size // 2))
        self.register_buffer("cos", torch.ones(positions, size))
        self.register_buffer("sin", torch.ones(positions, size))

    def forward(self, x, mask, positions):
        q, k, v = self.q(x), self.k(x), self.v(x)
        q, k, v = split_heads(q, self.heads), split_heads(k, self.shared_heads), split_heads(v, self.shared_heads)
        cos, sin = self.cos[positions][:, None], self.sin[positions][:, None]
        q, k = (item * cos + self.quarter_turn(item) * sin for item in (q, k))
        cache = k, v
        k, v = (item.repeat_interleave(self.heads // self.shared_heads, 1) for item in cache)
        scores = q @ k.mT / math.sqrt(q.size(-1))
        scores = scores + mask
        scores = scores.softmax(-1)
        mixed = scores @ v
        mixed = mixed.transpose(1, 2).flatten(2)
        return self.out(mixed), cache

    @staticmethod
    def quarter_turn(x):
        half = x.size(-1) // 2
        return torch.cat((-x[..., half:], x[..., :half]), -1)


class LlamaLayer(nn.Module):
    def __init__(self, width, inner, *attention):
        super().__init__()
        self.attention, self.feed_forward = LlamaAttention(width, *attention), LlamaFeedForward(width, inner)
        self.first_norm, self.second_norm = LlamaNorm(width), LlamaNorm(width)

    def forward(self, x, mask, positions):
        update, cache = self.attention(self.first_norm(x), mask, positions)
        x = x + update
        del update
        return x + self.feed_forward(self.second_norm(x)), cache


class Llama(nn.Module):
    """As LlamaForCausalLM was in transformers 4.35: attention by hand, and a key-value cache even in training."""

    def __init__(self, config, checkpointed):
        super().__init__()
        width, self.checkpointed = config["hidden_size"], checkpointed
        names = "intermediate_size", "num_attention_heads", "num_key_value_heads", "max_position_embeddings"
        self.embedding = nn.Embedding(config["vocab_size"], width)
        self.layers = nn.ModuleList(
            LlamaLayer(width, *(config[name] for name in names)) for _ in range(config["num_hidden_layers"])
        )
        self.norm, self.head = LlamaNorm(width), linear(width, config["vocab_size"])

    def trunk(self, tokens):
        positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        x = self.embedding(tokens)
        mask = x.new_zeros(tokens.size(1), tokens.size(1))
        caches = []
        for layer in self.layers:
            arguments = x, mask, positions
            x, cache = checkpoint(layer, *arguments, use_reentrant=False) if self.checkpointed else layer(*arguments)
            caches.append(cache)
        return self.norm(x), caches

    def forward(self, tokens):
        """Compiled, the logits and caches are results of the graph, and get gradients of zeros in backward."""
        x, caches = self.trunk(tokens)
        logits = self.head(x)
        return F.cross_entropy(logits[:, :-1].contiguous().flatten(0, 1), tokens[:, 1:].flatten()), logits, caches


class SpelledOutNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        mean, variance = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, correction=0)
        normal = (x - mean) / (variance + 1e-5).sqrt()
        return self.gain * normal + self.bias


class SpelledOutGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))).tanh())


class BookAttention(nn.Module):
    """Three projections, and scores that are masked in place."""

    def __init__(self, width, heads, length, dropout, stored_mask):
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.q, self.k, self.v = (linear(width, width) for _ in range(3))
        self.out = nn.Linear(width, width)
        self.register_buffer("mask", torch.ones(length, length) if stored_mask else None)

    def forward(self, x):
        k, q, v = (split_heads(layer(x), self.heads) for layer in (self.k, self.q, self.v))
        scores = q @ k.mT
        mask = (x.new_ones(x.size(1), x.size(1)).triu(1) if self.mask is None else self.mask).bool()
        scores.masked_fill_(mask, -math.inf)
        weights = (scores / math.sqrt(q.size(-1))).softmax(-1)
        weights = F.dropout(weights, self.dropout, self.training)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class FusedAttention(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv, self.out = linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout * self.training, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class NanoAttention(nn.Module):
    """One projection, and scores that are scaled and then masked out of place."""

    def __init__(self, width, heads, length):
        super().__init__()
        self.heads, self.qkv, self.out = heads, linear(width, 3 * width), linear(width, width)
        self.register_buffer("mask", torch.ones(length, length))

    def forward(self, x):
        q, k, v = (split_heads(part, self.heads) for part in self.qkv(x).chunk(3, -1))
        scores = (q @ k.mT) * q.size(-1) ** -0.5
        scores = scores.masked_fill(self.mask == 0, -math.inf)
        scores = scores.softmax(-1)
        return self.out((scores @ v).transpose(1, 2).flatten(2))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class GPT(nn.Module):
    def __init__(self, config, attention, norm, gelu, *, bias=True, tied=False):
        super().__init__()
        width, dropout = config["d"], config.get("dropout", 0.0)
        self.tokens, self.positions = nn.Embedding(config["vocab"], width), nn.Embedding(config["ctx"], width)
        self.layers = nn.Sequential(nn.Dropout(dropout))
        for _ in range(config["layers"]):
            feed_forward = nn.Linear(width, 4 * width, bias), gelu(), nn.Linear(4 * width, width, bias)
            self.layers.append(Residual(norm(width), attention(), nn.Dropout(dropout)))
            self.layers.append(Residual(norm(width), *feed_forward, nn.Dropout(dropout)))
        self.norm, self.head = norm(width), linear(width, config["vocab"])
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, tokens):
        embedded = self.tokens(tokens), self.positions(torch.arange(tokens.size(1), device=tokens.device))
        return self.head(self.norm(self.layers(embedded[0] + embedded[1])))
