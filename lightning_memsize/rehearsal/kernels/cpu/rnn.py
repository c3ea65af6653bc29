"""oneDNN's LSTM, whose workspace is most of what such a model holds. Other CPU RNNs are made of ordinary ops.

Follows aten/src/ATen/native/mkldnn/RNN.cpp, and src/cpu/rnn/rnn_utils.{hpp,cpp} of oneDNN 3.5 to 3.12. One call is
one direction of one layer.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from lightning_memsize.rehearsal.kernels.cpu.instructions import (
    CACHE_LINE_BYTES,
    lanes,
    multiplies_bf16,
    note_other_processors,
)
from lightning_memsize.rehearsal.kernels.layouts import contiguous
from lightning_memsize.rehearsal.kernels.registry import OpCall, ScratchStep, Temporary, outputs, scratch
from lightning_memsize.units import FP32_BYTES, round_up

_GATES = 4
_PAGE_BYTES = 4096
# From this batch size on, forward computes the gates one time step at a time.
_LARGE_BATCH = 128
# This release of torch brought oneDNN 3.10.
_FIRST_TORCH_WITH_NEW_ONEDNN = (2, 11)


def _padded_length(length: int, itemsize: int) -> int:
    """Return the elements in a padded row: whole cache lines, and never a multiple of 256 (`get_good_ld`)."""
    cache_line = CACHE_LINE_BYTES // itemsize
    padded = round_up(length, cache_line)
    if padded % 256 == 0:
        return padded + cache_line
    return padded


def _page_aligned_bytes(sizes: list[int]) -> int:
    """Return the total size of buffers that each take whole pages."""
    return sum(round_up(size_bytes, _PAGE_BYTES) for size_bytes in sizes)


class _Layer(NamedTuple):
    """The sizes of one direction of one LSTM layer, and of the buffers that oneDNN needs for it.

    oneDNN takes three kinds of memory: the workspace, which backward reads, a scratchpad for the gates, and copies of
    the two weights in its own layout, which is either padded or blocked.
    """

    steps: int
    batch: int
    input_size: int
    hidden_size: int
    itemsize: int
    is_old_onednn: bool
    """Whether oneDNN is older than 3.9, and so keeps the hidden states three times and books the gates twice."""

    @classmethod
    def of(cls, call: OpCall) -> _Layer:
        steps, batch, input_size = call["input"].shape
        is_old_onednn = call.target.torch_version < _FIRST_TORCH_WITH_NEW_ONEDNN
        return cls(steps, batch, input_size, call["hidden_size"], call["input"].element_size(), is_old_onednn)

    @property
    def is_half(self) -> bool:
        """Whether the tensors hold 16-bit numbers."""
        return self.itemsize == 2

    def rows_bytes(self, rows: int, length: int, itemsize: int) -> int:
        """Return the size of so many padded rows for each sample."""
        return rows * self.batch * _padded_length(length, itemsize) * itemsize

    def workspace_bytes(self, *, training: bool) -> int:
        """Return the size of the workspace: the states, and in training also the gates and the states' gradients."""
        # States are kept for the layer's input as well as its output, and for one step more than there are.
        state_rows = 2 * (self.steps + 1)
        state_size = max(self.input_size, self.hidden_size)
        hidden_states_bytes = self.rows_bytes(state_rows, state_size, self.itemsize)
        cell_state_numel = state_rows * self.batch * self.hidden_size

        sizes = [hidden_states_bytes, cell_state_numel * self.itemsize]
        if self.is_old_onednn:
            sizes += [hidden_states_bytes, hidden_states_bytes]
        if training:
            gates_bytes = self.rows_bytes(self.steps, _GATES * self.hidden_size, self.itemsize)
            outputs_bytes = self.rows_bytes(self.steps, self.hidden_size, self.itemsize)
            hidden_gradients_bytes = self.rows_bytes(state_rows, state_size, FP32_BYTES)
            sizes += [gates_bytes, outputs_bytes]
            sizes += [hidden_gradients_bytes, hidden_gradients_bytes, cell_state_numel * FP32_BYTES]
        return _page_aligned_bytes(sizes)

    def scratchpad_bytes(self, gate_itemsize: int, *, all_steps: bool) -> int:
        """Return the size of the scratchpad: the gates of all steps or of one, and two hidden states."""
        steps = self.steps if all_steps else 1
        gates_bytes = self.rows_bytes(steps, _GATES * self.hidden_size, gate_itemsize)
        state_bytes = self.rows_bytes(1, self.hidden_size, self.itemsize)
        fp32_state_bytes = self.rows_bytes(1, self.hidden_size, FP32_BYTES)
        size_bytes = _page_aligned_bytes([gates_bytes, state_bytes, fp32_state_bytes]) + _PAGE_BYTES
        if self.is_old_onednn:
            size_bytes += gates_bytes * gate_itemsize + (state_bytes + fp32_state_bytes) * self.itemsize
        return size_bytes

    def padded_weights(self) -> Iterator[Temporary]:
        """Yield copies of both weights with padded rows. A weight whose rows need no padding is not copied."""
        for width in (self.input_size, self.hidden_size):
            padded_width = _padded_length(width, self.itemsize)
            if padded_width != width:
                yield Temporary(_GATES * self.hidden_size * padded_width * self.itemsize)

    def transposed_weights(self, itemsize: int) -> Iterator[Temporary]:
        """Yield transposed copies of both weights, with padded rows."""
        row_bytes = _padded_length(_GATES * self.hidden_size, itemsize) * itemsize
        for width in (self.input_size, self.hidden_size):
            yield Temporary(width * row_bytes)

    def blocked_weights(self, *, forward: bool) -> Iterator[Temporary]:
        """Yield copies of both weights in blocks: of two vectors along one side, and of 32 bits along the other."""
        block = 2 * lanes()
        numbers_per_word = FP32_BYTES // self.itemsize
        for width in (self.input_size, self.hidden_size):
            if forward:
                gate_numel = round_up(self.hidden_size, block) * round_up(width, numbers_per_word)
            else:
                gate_numel = round_up(width, block) * round_up(self.hidden_size, numbers_per_word)
            yield Temporary(_GATES * gate_numel * self.itemsize)


@outputs("cpu", "mkldnn_rnn_layer")
def lstm_results(call: OpCall) -> tuple[torch.Tensor | None, ...]:
    """Return the output, the last hidden and cell states, and the workspace, which the meta kernel leaves empty."""
    layer = _Layer.of(call)
    sequence = call["input"]
    workspace = None
    if torch.is_grad_enabled():
        workspace = sequence.new_empty(layer.workspace_bytes(training=True), dtype=torch.uint8)
    return (
        sequence.new_empty((layer.steps, layer.batch, layer.hidden_size)),
        sequence.new_empty(call["hx_"].shape),
        sequence.new_empty(call["cx_"].shape),
        workspace,
    )


@scratch("cpu", "mkldnn_rnn_layer")
def lstm(call: OpCall) -> Iterator[ScratchStep]:
    """Forward copies the weights and takes a scratchpad, which in inference also holds the workspace."""
    note_other_processors(call)
    layer = _Layer.of(call)
    training = torch.is_grad_enabled()
    uses_blocked_weights = multiplies_bf16() if layer.is_half else not training
    if uses_blocked_weights:
        yield from layer.blocked_weights(forward=True)
        scratchpad_bytes = layer.scratchpad_bytes(FP32_BYTES, all_steps=False)
    else:
        yield from layer.transposed_weights(layer.itemsize)
        scratchpad_bytes = layer.scratchpad_bytes(FP32_BYTES, all_steps=layer.batch < _LARGE_BATCH)
    if not training:
        scratchpad_bytes += layer.workspace_bytes(training=False)
    yield Temporary(scratchpad_bytes)


@outputs("cpu", "mkldnn_rnn_layer_backward")
def lstm_gradients(call: OpCall) -> tuple[torch.Tensor, ...]:
    """The gradients are always in fp32. Autograd casts them afterwards."""
    bias_shape = (_GATES * call["hidden_size"],)
    shapes = (
        call["input"].shape,
        call["weight1"].shape,
        call["weight2"].shape,
        bias_shape,
        bias_shape,
        call["hx_"].shape,
        call["cx_tmp"].shape,
    )
    return tuple(call["input"].new_empty(shape, dtype=torch.float32) for shape in shapes)


@scratch("cpu", "mkldnn_rnn_layer_backward")
def lstm_backward(call: OpCall) -> Iterator[ScratchStep]:
    """Backward needs the incoming gradients dense and in fp32, copies of the weights, and a scratchpad."""
    layer = _Layer.of(call)
    results_and_gradients = (
        (call["output"], call["grad_output"]),
        (call["hy_"], call["grad_hy"]),
        (call["cy_"], call["grad_cy"]),
    )
    for result, gradient in results_and_gradients:
        if gradient is None:  # Zeros take its place.
            yield Temporary(result.nbytes)
        else:
            yield contiguous(gradient)
        if layer.is_half:
            yield Temporary(result.numel() * FP32_BYTES)

    uses_blocked_weights = layer.is_half and multiplies_bf16()
    if uses_blocked_weights:
        yield from layer.blocked_weights(forward=False)
    else:
        yield from layer.padded_weights()
    yield from layer.transposed_weights(FP32_BYTES)  # The weights' gradients, in oneDNN's layout.
    yield Temporary(layer.scratchpad_bytes(layer.itemsize, all_steps=not uses_blocked_weights))
