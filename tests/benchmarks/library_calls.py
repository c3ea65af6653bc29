"""Seeded calls of the ops whose memory NVIDIA's libraries decide. This file shares no code with the package.

Each kind has a function that draws a call as plain data, and one that makes its tensors on a device and returns its
passes by name. A pass may use what the one before it has returned.
"""

import contextlib
import math
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence

MOST_ELEMENTS = 2**27
DTYPES = ("float32", "float16", "bfloat16")
CHANNELS = (1, 3, 4, 8, 16, 24, 32, 48, 64, 64, 96, 100, 128, 128, 192, 256, 256, 320, 512, 768, 1024, 2048)
SIDES = {1: (50, 256, 1000, 4096, 16000, 80000), 2: (7, 14, 28, 32, 56, 64, 112, 150, 224, 512), 3: (8, 16, 32, 48, 96)}
LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


def tensor(call, device, *shape):
    layout = LAYOUTS[len(shape)] if call.get("channels_last") else torch.contiguous_format
    return torch.empty(shape, dtype=getattr(torch, call["dtype"]), device=device, memory_format=layout).zero_()


def forward_and_backward(forward, inputs):
    """Return the two passes of a differentiable function. The incoming gradient is made between them."""
    kept = {}

    def run_forward():
        kept["output"] = forward()

    def make_gradient():
        kept["gradient"] = torch.zeros_like(kept["output"])

    def run_backward():
        return torch.autograd.grad(kept["output"], inputs, kept["gradient"])

    return {"forward": run_forward, "gradient": make_gradient, "backward": run_backward}


def draw_convolution(rng):
    dims = rng.choice([1, 2, 2, 2, 2, 3, 3])
    inputs = rng.choice(CHANNELS)
    outputs = rng.choice([inputs, 2 * inputs, rng.choice(CHANNELS)])
    groups = rng.choice([1, 1, 1, 1, 1, math.gcd(inputs, outputs, 32), math.gcd(inputs, outputs)])
    kernel = rng.choice([1, 1, 2, 3, 3, 3, 3, 3, 4, 5] + [7] * (dims < 3))
    side = rng.choice(SIDES[dims])
    call = {
        "dtype": rng.choice(DTYPES * 10 + ("float64",)),
        "shape": [rng.choice([1, 1, 2, 4, 8, 16, 32, 50, 64, 128, 256]), inputs, *[side] * dims],
        "outputs": outputs,
        "groups": groups,
        "kernel": kernel,
        "stride": rng.choice([1, 1, 1, 2]),
        "dilation": rng.choice([1] * 9 + [2]),
        "transposed": rng.random() < 0.15,
        "channels_last": dims > 1 and rng.random() < 0.3,
        "deterministic": rng.random() < 0.15,
        "allow_tf32": rng.random() < 0.85,
    }
    growth = call["stride"] ** dims if call["transposed"] else 1
    elements = call["shape"][0] * max(inputs, outputs * growth) * side**dims
    weights = inputs * outputs // groups * kernel**dims
    products = call["shape"][0] * side**dims * weights
    is_sensible = 2**14 <= elements <= MOST_ELEMENTS and weights <= 2**25 and products <= 2**38
    return call if is_sensible else draw_convolution(rng)


def convolution(call, device):
    _, inputs, *sides = call["shape"]
    dims, groups = len(sides), call["groups"]
    channels = (inputs, call["outputs"] // groups) if call["transposed"] else (call["outputs"], inputs // groups)
    image = tensor(call, device, *call["shape"])
    weight = tensor(call, device, *channels, *[call["kernel"]] * dims)
    padding = call["dilation"] * (call["kernel"] - 1) // 2
    options = [call["stride"]] * dims, [padding] * dims, [call["dilation"]] * dims, call["transposed"], [0] * dims
    kept = {}

    def forward():
        kept["output"] = torch.convolution(image, weight, None, *options, groups)

    def gradient(*mask):
        return lambda: torch.ops.aten.convolution_backward(kept["output"], image, weight, None, *options, groups, mask)

    return {"forward": forward, "input": gradient(True, False, False), "weight": gradient(False, True, False)}


def draw_recurrent(rng):
    cell = rng.choice(["LSTM", "LSTM", "LSTM", "GRU", "GRU", "RNN"])
    hidden = rng.choice([16, 32, 50, 64, 128, 200, 256, 512, 768, 1024, 1500])
    layers = rng.choice([1, 1, 2, 3, 4, 6])
    call = {
        "cell": cell,
        "dtype": rng.choice(DTYPES * 5 + ("float64",)),
        "batch": rng.choice([1, 4, 8, 20, 32, 64, 100, 128, 256, 1024]),
        "steps": rng.choice([1, 5, 16, 35, 100, 128, 300, 1000]),
        "inputs": rng.choice([hidden, hidden, 1, 10, 80, 300, 2048]),
        "hidden": hidden,
        "layers": layers,
        "projection": hidden // 2 if cell == "LSTM" and rng.random() < 0.15 else 0,
        "bidirectional": rng.random() < 0.4,
        "dropout": 0.1 if layers > 1 and rng.random() < 0.4 else 0.0,
        "batch_first": rng.random() < 0.5,
        "packed": rng.random() < 0.2,
        "allow_tf32": rng.random() < 0.9,
    }
    elements = call["batch"] * call["steps"] * max(hidden * layers * (1 + call["bidirectional"]), call["inputs"])
    return call if elements <= MOST_ELEMENTS // 4 else draw_recurrent(rng)


def recurrent(call, device):
    options = {name: call[name] for name in ("bidirectional", "dropout", "batch_first")}
    if call["projection"]:
        options["proj_size"] = call["projection"]
    sizes = call["inputs"], call["hidden"], call["layers"]
    layer = getattr(nn, call["cell"])(*sizes, **options, device=device, dtype=getattr(torch, call["dtype"]))
    outer = (call["batch"], call["steps"]) if call["batch_first"] else (call["steps"], call["batch"])
    sequence = tensor(call, device, *outer, call["inputs"])
    if call["packed"]:
        lengths = torch.linspace(call["steps"], max(call["steps"] // 3, 1), call["batch"], device="cpu").long()
        sequence = pack_padded_sequence(sequence, lengths, batch_first=call["batch_first"])
    data = (sequence.data if call["packed"] else sequence).requires_grad_()

    def forward():
        output = layer(sequence)[0]
        return output.data if call["packed"] else output

    def evaluate():
        layer.eval()
        with torch.no_grad():
            forward()

    return forward_and_backward(forward, [data, *layer.parameters()]) | {"evaluation": evaluate}


def draw_attention(rng):
    heads = rng.choice([4, 8, 12, 16, 32])
    queries = rng.choice([1, 50, 128, 197, 512, 1000, 2048, 8192])
    call = {
        "dtype": rng.choice(DTYPES[1:]),
        "batch": rng.choice([1, 2, 8, 32]),
        "heads": heads,
        "key_heads": rng.choice([heads, heads, heads // 4, 1]),
        "queries": queries,
        "keys": rng.choice([max(queries, 64)] * 3 + [77, 1024]),
        "width": rng.choice([32, 40, 64, 64, 80, 128, 128, 256]),
        "mask": rng.choice([None, None, "causal", "causal", "boolean", "bias"]),
        "dropout": rng.choice([0.0, 0.0, 0.1]),
        "heads_inside": rng.random() < 0.7,
        "only_cudnn": rng.random() < 0.3,
    }
    return call if call["batch"] * heads * queries * call["keys"] <= 2 * MOST_ELEMENTS else draw_attention(rng)


def attention(call, device):
    def operand(heads, length):
        if call["heads_inside"]:
            return tensor(call, device, call["batch"], length, heads, call["width"]).transpose(1, 2).requires_grad_()
        return tensor(call, device, call["batch"], heads, length, call["width"]).requires_grad_()

    operands = [operand(call["heads"], call["queries"]), *(operand(call["key_heads"], call["keys"]) for _ in "kv")]
    mask = None
    if call["mask"] in ("boolean", "bias"):
        mask = tensor(call, device, call["batch"], 1, call["queries"], call["keys"])
        mask = mask == 0 if call["mask"] == "boolean" else mask
    options = {"is_causal": call["mask"] == "causal", "enable_gqa": call["key_heads"] != call["heads"]}

    def forward():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if call["only_cudnn"] else contextlib.nullcontext():
            return F.scaled_dot_product_attention(*operands, mask, call["dropout"], **options)

    return forward_and_backward(forward, operands)


def draw_batch_norm(rng):
    dims = rng.choice([1, 2, 2, 2, 3])
    shape = [rng.choice([2, 8, 32, 64, 256]), rng.choice(CHANNELS), *[rng.choice(SIDES[dims])] * dims]
    call = {"dtype": rng.choice(DTYPES), "shape": shape, "channels_last": dims > 1 and rng.random() < 0.6}
    return call if math.prod(shape) <= MOST_ELEMENTS else draw_batch_norm(rng)


def batch_norm(call, device):
    image = tensor(call, device, *call["shape"]).requires_grad_()
    layer = getattr(nn, f"BatchNorm{image.dim() - 2}d")(image.size(1), device=device)
    return forward_and_backward(lambda: layer(image), [image, *layer.parameters()])


def draw_fourier(rng):
    dims = rng.choice([1, 1, 2, 2, 3])
    sides = {1: (64, 400, 512, 1000, 1021, 4096, 16000, 65536, 100_003), 2: (32, 64, 85, 211, 224, 256, 512)}
    shape = [rng.choice([1, 16, 100, 2048]), *[rng.choice(sides.get(dims, (16, 40, 64, 67, 128)))] * dims]
    call = {"dtype": "float32", "shape": shape, "function": rng.choice(["rfftn", "fftn", "irfftn"])}
    return call if 2**16 <= math.prod(shape) <= MOST_ELEMENTS // 4 else draw_fourier(rng)


def fourier(call, device):
    signal = tensor(call, device, *call["shape"])
    signal = (signal if call["function"] == "rfftn" else signal.to(torch.complex64)).requires_grad_()
    transform = getattr(torch.fft, call["function"])
    return forward_and_backward(lambda: transform(signal, dim=tuple(range(1, signal.dim()))), [signal])


KINDS = {
    "convolution": (draw_convolution, convolution),
    "recurrent": (draw_recurrent, recurrent),
    "attention": (draw_attention, attention),
    "batch_norm": (draw_batch_norm, batch_norm),
    "fourier": (draw_fourier, fourier),
}


def draw(kind, seed):
    return KINDS[kind][0](random.Random(f"{kind} {seed}"))


def passes_of(kind, call, device):
    return KINDS[kind][1](call, device)


def settings_of(call):
    """Return a context in which cuDNN has the settings of this call."""
    defaults = {"benchmark": False, "deterministic": False, "allow_tf32": True}
    return torch.backends.cudnn.flags(enabled=True, **{name: call.get(name, usual) for name, usual in defaults.items()})
