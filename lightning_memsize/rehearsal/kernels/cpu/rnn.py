"""oneDNN's LSTM, whose workspace is most of what such a model holds. Other CPU RNNs are made of ordinary ops.

Follows aten/src/ATen/native/mkldnn/RNN.cpp, and src/cpu/rnn/rnn_utils.{hpp,cpp} of oneDNN 3.5 to 3.12. One call is
one direction of one layer.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from lightning_memsize.rehearsal.kernels.cpu.instructions import lanes, multiplies_bf16, note_other_processors
from lightning_memsize.rehearsal.kernels.layouts import contiguous
from lightning_memsize.rehearsal.kernels.registry import OpCall, ScratchStep, Temporary, outputs, scratch
from lightning_memsize.units import FP32_BYTES, round_up

_GATES = 4
_PAGE_BYTES = 4096
# From this batch size on, forward computes the gates one time step at a time.
_LARGE_BATCH = 128
# It brought oneDNN 3.10. Before 3.9, the hidden states were kept three times and the gates' scratch was booked twice.
_LEAN_SINCE = (2, 11)


def _row(length: int, itemsize: int) -> int:
    """Elements in a padded row: whole cache lines, and never a multiple of 256 (get_good_ld)."""
    line = 64 // itemsize
    padded = round_up(length, line)
    return padded + line * (padded % 256 == 0)


def _pages(*sizes: int) -> int:
    return sum(round_up(size, _PAGE_BYTES) for size in sizes)


class _Layer(NamedTuple):
    steps: int
    batch: int
    inputs: int
    hidden: int
    itemsize: int
    lean: bool

    @classmethod
    def of(cls, call: OpCall) -> _Layer:
        steps, batch, inputs = call["input"].shape
        lean = call.target.torch_version >= _LEAN_SINCE
        return cls(steps, batch, inputs, call["hidden_size"], call["input"].element_size(), lean)

    def rows_bytes(self, count: int, length: int, itemsize: int) -> int:
        return count * self.batch * _row(length, itemsize) * itemsize

    def workspace_bytes(self, training: bool) -> int:
        # States are kept for the layer's input as well as its output, and for one step more than there are.
        slots, widest = 2 * (self.steps + 1), max(self.inputs, self.hidden)
        cells = slots * self.batch * self.hidden
        sizes = [self.rows_bytes(slots, widest, self.itemsize)] * (1 if self.lean else 3) + [cells * self.itemsize]
        if training:
            sizes += [self.rows_bytes(self.steps, each * self.hidden, self.itemsize) for each in (_GATES, 1)]
            sizes += [self.rows_bytes(slots, widest, FP32_BYTES)] * 2 + [cells * FP32_BYTES]
        return _pages(*sizes)

    def gates_bytes(self, all_steps: bool, itemsize: int) -> int:
        gates = self.rows_bytes(self.steps if all_steps else 1, _GATES * self.hidden, itemsize)
        states = [self.rows_bytes(1, self.hidden, size) for size in (self.itemsize, FP32_BYTES)]
        return _pages(gates, *states, 1) + (0 if self.lean else gates * itemsize + sum(states) * self.itemsize)

    def padded_weights(self, by_gate: bool, itemsize: int) -> Iterator[Temporary]:
        """Both weights as matrices with padded rows. torch stores them `by_gate`, so that needs no copy unpadded."""
        gates = _GATES * self.hidden
        for width in (self.inputs, self.hidden):
            rows, length = (gates, width) if by_gate else (width, gates)
            if not by_gate or _row(length, itemsize) != length:
                yield Temporary(rows * _row(length, itemsize) * itemsize)

    def blocked_weights(self, forward: bool) -> Iterator[Temporary]:
        block, pair = 2 * lanes(), FP32_BYTES // self.itemsize
        for width in (self.inputs, self.hidden):
            blocked, paired = (self.hidden, width) if forward else (width, self.hidden)
            yield Temporary(_GATES * round_up(blocked, block) * round_up(paired, pair) * self.itemsize)


@outputs("cpu", "mkldnn_rnn_layer")
def lstm_results(call: OpCall) -> tuple[torch.Tensor | None, ...]:
    """The meta kernel leaves the workspace empty."""
    layer, sequence = _Layer.of(call), call["input"]
    workspace = sequence.new_empty(layer.workspace_bytes(training=True), dtype=torch.uint8)
    shapes = (layer.steps, layer.batch, layer.hidden), call["hx_"].shape, call["cx_"].shape
    return (*map(sequence.new_empty, shapes), workspace if torch.is_grad_enabled() else None)


@scratch("cpu", "mkldnn_rnn_layer")
def lstm(call: OpCall) -> Iterator[ScratchStep]:
    note_other_processors(call)
    layer, training = _Layer.of(call), torch.is_grad_enabled()
    if multiplies_bf16() if layer.itemsize == 2 else not training:
        yield from layer.blocked_weights(forward=True)
        gates = layer.gates_bytes(False, FP32_BYTES)
    else:
        yield from layer.padded_weights(False, layer.itemsize)
        gates = layer.gates_bytes(layer.batch < _LARGE_BATCH, FP32_BYTES)
    yield Temporary(gates + (0 if training else layer.workspace_bytes(training=False)))


@outputs("cpu", "mkldnn_rnn_layer_backward")
def lstm_gradients(call: OpCall) -> tuple[torch.Tensor, ...]:
    """Always in fp32. Autograd casts them afterwards."""
    gates = (_GATES * call["hidden_size"],)
    shapes = (call["input"].shape, call["weight1"].shape, call["weight2"].shape, gates, gates)
    return tuple(
        call["input"].new_empty(shape, dtype=torch.float32)
        for shape in (*shapes, call["hx_"].shape, call["cx_tmp"].shape)
    )


@scratch("cpu", "mkldnn_rnn_layer_backward")
def lstm_backward(call: OpCall) -> Iterator[ScratchStep]:
    layer = _Layer.of(call)
    for gradient, result in (("grad_output", "output"), ("grad_hy", "hy_"), ("grad_cy", "cy_")):
        yield Temporary(call[result].nbytes) if call[gradient] is None else contiguous(call[gradient])
        yield Temporary(call[result].numel() * FP32_BYTES if layer.itemsize == 2 else 0)
    blocked = layer.itemsize == 2 and multiplies_bf16()
    yield from layer.blocked_weights(forward=False) if blocked else layer.padded_weights(True, layer.itemsize)
    yield from layer.padded_weights(False, FP32_BYTES)
    yield Temporary(layer.gates_bytes(not blocked, layer.itemsize))
