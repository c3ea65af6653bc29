"""The language model, loss and optimizer of Stanford's CS336, in which everything is spelled out in small ops."""

import math

import torch
from torch import nn

from tests.benchmarks.language_models import LlamaNorm, Residual, split_heads


class Linear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))

    def forward(self, x):
        return torch.einsum("...i,oi->...o", x, self.weight)


class FeedForward(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate, self.down, self.up = Linear(width, inner), Linear(inner, width), Linear(width, inner)

    def forward(self, x):
        gate = self.gate(x)
        return self.down(gate * gate.sigmoid() * self.up(x))


def softmax(x):
    shifted = x - x.max(-1, keepdim=True).values
    powers = shifted.exp()
    return powers / powers.sum(-1, keepdim=True)


def cross_entropy(logits, targets):
    shifted = logits - logits.max(-1, keepdim=True).values
    surprise = -(shifted - shifted.exp().sum(-1, keepdim=True).log())
    return surprise.gather(-1, targets[..., None]).mean()


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.out = (Linear(width, width) for _ in range(4))

    @staticmethod
    def rotate(x):
        even, odd = x.unflatten(-1, (-1, 2)).movedim(-1, 0)
        cos, sin = x.new_ones((2, *even.shape[-2:]), dtype=torch.float32)
        return torch.cat((cos * even - sin * odd, sin * even + cos * odd), -1)

    def forward(self, x):
        q, k, v = (split_heads(layer(x), self.heads) for layer in (self.q, self.k, self.v))
        q, k = self.rotate(q), self.rotate(k)
        steps = torch.arange(x.size(1), device=x.device)
        scores = torch.einsum("...qd,...kd->...qk", q, k) / math.sqrt(q.size(-1))
        scores = torch.where(steps[:, None] >= steps, scores, -math.inf)
        mixed = torch.einsum("...qk,...kd->...qd", softmax(scores), v)
        return self.out(mixed.transpose(1, 2).flatten(2))


class CourseModel(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config["d"]
        self.embedding = nn.Parameter(torch.empty(config["vocab"], width))
        self.layers = nn.Sequential()
        for _ in range(config["layers"]):
            self.layers.append(Residual(LlamaNorm(width), Attention(width, config["heads"])))
            self.layers.append(Residual(LlamaNorm(width), FeedForward(width, config["d_ff"])))
        self.norm, self.head = LlamaNorm(width), Linear(width, config["vocab"])

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embedding[tokens])))


class OutOfPlaceAdamW(torch.optim.Optimizer):
    """One tensor at a time, with new moments for every step."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        closure()
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                state, gradient = self.state[weight], weight.grad
                old_mean = state.get("mean", torch.zeros_like(gradient))
                old_square = state.get("square", torch.zeros_like(gradient))
                mean = 0.9 * old_mean + 0.1 * gradient
                square = 0.999 * old_square + 0.001 * gradient.square()
                weight -= 1e-3 * mean / (square.sqrt() + 1e-8)
                weight -= 1e-5 * weight
                state.update(mean=mean, square=square)
