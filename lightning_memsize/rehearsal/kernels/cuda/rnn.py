"""Recurrent layers on a GPU: cuDNN for whole sequences, and fused kernels for single cells.

Follows aten/src/ATen/native/RNN.cpp, native/cudnn/RNN.cpp, native/cuda/RNN.cu and cudnn/AutocastRNN.cpp.
"""

from collections.abc import Iterator
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize.calibration import CUDNN_RNN_SAVED_VECTORS
from lightning_memsize.rehearsal.kernels.layouts import contiguous
from lightning_memsize.rehearsal.kernels.registry import (
    OpCall,
    Output,
    Proceed,
    ScratchStep,
    Temporary,
    composite,
    decomposition,
    outputs,
    scratch,
)

# The kinds of cell in the order of cudnnRNNMode_t, so that the `mode` of `_cudnn_rnn` is an index into them.
_CELLS = ("rnn_relu", "rnn_tanh", "lstm", "gru")
_GATES = {"rnn_relu": 1, "rnn_tanh": 1, "lstm": 4, "gru": 3}


# Whole sequences, through cuDNN.


@composite("cuda", *(f"{cell}.input" for cell in _CELLS))
@composite("cuda", *(f"{cell}.data" for cell in _CELLS))
def recurrent(call: OpCall, proceed: Proceed) -> tuple[torch.Tensor, ...]:
    """Call `_cudnn_rnn`, as torch does on a GPU. The overloads named "data" take a packed sequence."""
    cell, _, overload = call.name.partition(".")
    is_packed = overload == "data"
    sequence = call["data"] if is_packed else call["input"]
    if not _cudnn_serves(call, sequence.dtype):
        call.note("A recurrent layer runs without cuDNN. It is counted as on a CPU, which may differ from the GPU.")
        return proceed()
    call.note("cuDNN does not document the memory of its recurrent layers, so that part is approximate.")

    weights = list(call["params"])
    # An LSTM has a hidden state and a cell state. The other cells have only the first.
    states = list(call["hx"]) if cell == "lstm" else [call["hx"]]
    if torch.is_autocast_enabled("cuda") and sequence.dtype is not torch.float64:
        # The cast is to fp16 even under bf16 autocast, and uses no cache.
        weights = [weight.half() for weight in weights]
        states = [state.half() for state in states]
        sequence = sequence.half()

    # An LSTM with projections has a narrower hidden state than its cell state.
    hidden_size = states[-1].size(2)
    output_size = states[0].size(2)
    # nn.RNN does not keep bf16 weights in one buffer, so each call makes one. An empty tensor stands for any other's.
    weight_buffer = None if sequence.dtype is torch.bfloat16 else sequence.new_empty(0)
    results = call_aten(
        "_cudnn_rnn",
        input=sequence,
        weight=weights,
        weight_stride0=len(weights) // states[0].size(0),
        weight_buf=weight_buffer,
        hx=states[0],
        cx=states[1] if cell == "lstm" else None,
        mode=_CELLS.index(cell),
        hidden_size=hidden_size,
        proj_size=0 if output_size == hidden_size else output_size,
        num_layers=call["num_layers"],
        batch_first=False if is_packed else call["batch_first"],
        dropout=call["dropout"],
        train=call["train"],
        bidirectional=call["bidirectional"],
        batch_sizes=call["batch_sizes"].tolist() if is_packed else [],
        dropout_state=None,
    )
    return tuple(results[: 1 + len(states)])


def _cudnn_serves(call: OpCall, dtype: torch.dtype) -> bool:
    if not torch.backends.cudnn.enabled:
        return False
    if dtype is torch.bfloat16:
        # bf16 needs cuDNN 9.13, which the wheels bundle from torch 2.11.
        return call.target.torch_version >= (2, 11) and call.gpu.capability >= (8, 0)
    return True


def _time_first(call: OpCall, tensor: torch.Tensor) -> torch.Tensor:
    """Return a view with the time step outermost, as cuDNN wants it. Applied to such a view, it restores the order."""
    if call["batch_first"]:
        return tensor.transpose(0, 1)
    return tensor


def _directions(call: OpCall) -> int:
    return 2 if call["bidirectional"] else 1


def _layer_bytes(call: OpCall) -> int:
    """Return the size of one vector of the hidden size for each sample, step and direction."""
    sequence = call["input"]
    vectors = sequence.shape[:-1].numel() * _directions(call)
    return int(vectors * call["hidden_size"] * sequence.element_size())


def _workspace(call: OpCall) -> Temporary:
    """Return cuDNN's workspace, which is taken to hold the weights, transposed, and the gates of one layer."""
    weights_bytes = sum(weight.nbytes for weight in call["weight"])
    cell = _CELLS[call["mode"]]
    return Temporary(weights_bytes + _GATES[cell] * _layer_bytes(call))


def _reserve_bytes(call: OpCall) -> int:
    """Return the size of cuDNN's reserve: what each layer keeps for backward, and the outputs between layers."""
    if not call["train"]:
        return 0
    layers = call["num_layers"]
    cell = _CELLS[call["mode"]]
    vectors_between_layers = 2 if call["dropout"] else 1
    vectors = CUDNN_RNN_SAVED_VECTORS[cell] * layers + vectors_between_layers * (layers - 1)
    return int(vectors * _layer_bytes(call))


@outputs("cuda", "_cudnn_rnn")
def sequence_outputs(call: OpCall) -> tuple[torch.Tensor, ...]:
    """Return the output, the last hidden and cell states, the reserve, and any new buffer of weights.

    torch's meta kernel leaves the reserve empty, though it is most of what training keeps.
    """
    sequence = _time_first(call, call["input"])
    hidden = call["hx"]
    output = sequence.new_empty((*sequence.shape[:-1], hidden.size(2) * _directions(call)))
    cell_state_shape = (0,) if call["cx"] is None else call["cx"].shape
    new_buffer_numel = 0
    if call["weight_buf"] is None:
        new_buffer_numel = sum(weight.numel() for weight in call["weight"])
    return (
        _time_first(call, output),
        hidden.new_empty(hidden.shape),
        hidden.new_empty(cell_state_shape),
        sequence.new_empty(_reserve_bytes(call), dtype=torch.uint8),
        sequence.new_empty(new_buffer_numel),
    )


@scratch("cuda", "_cudnn_rnn")
def sequence_forward(call: OpCall) -> Iterator[ScratchStep]:
    """The input is made contiguous with time first, and the workspace is allocated just before the reserve."""
    output, hidden_state, cell_state, reserve, weight_buffer = map(Output, range(5))
    yield contiguous(_time_first(call, call["input"]))
    yield from (output, hidden_state, cell_state, weight_buffer)
    yield _workspace(call)
    yield reserve


@outputs("cuda", "_cudnn_rnn_backward")
def sequence_gradients(call: OpCall) -> tuple[Any, ...]:
    """Return the gradients of the input, of the two states, and, if they are asked for, of the weights."""
    sequence = _time_first(call, call["input"])
    input_gradient = _time_first(call, sequence.new_empty(sequence.shape))
    hidden_gradient = torch.empty_like(call["hx"])
    cell_gradient = None if call["cx"] is None else torch.empty_like(call["cx"])
    weight_gradients = []
    wants_weights = call["output_mask"][3]
    if wants_weights:
        weight_gradients = [torch.empty_like(weight) for weight in call["weight"]]
    return input_gradient, hidden_gradient, cell_gradient, weight_gradients


@scratch("cuda", "_cudnn_rnn_backward")
def sequence_backward(call: OpCall) -> Iterator[ScratchStep]:
    """The input and the incoming gradient are made contiguous with time first, and cuDNN takes its workspace."""
    yield contiguous(_time_first(call, call["input"]))
    if call["grad_output"] is None:  # Zeros take its place.
        yield Temporary(call["output"].nbytes)
    else:
        yield contiguous(_time_first(call, call["grad_output"]))
    yield _workspace(call)


# Single cells, through torch's fused kernels.


def _gates(call: OpCall, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the input's and the hidden state's terms of a cell's gates, without their biases."""
    input_gates = torch.matmul(call["input"], call["w_ih"].t())
    hidden_gates = torch.matmul(hidden, call["w_hh"].t())
    return input_gates, hidden_gates


@composite("cuda", "lstm_cell")
def lstm_cell(call: OpCall, proceed: Proceed) -> tuple[torch.Tensor, ...]:
    """Return the new hidden and cell states, from two matmuls and one fused kernel."""
    hidden, cell_state = call["hx"]
    gates = _gates(call, hidden)
    results = call_aten("_thnn_fused_lstm_cell", *gates, cell_state, call["b_ih"], call["b_hh"])
    return tuple(results[:2])


@composite("cuda", "gru_cell")
def gru_cell(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Return the new hidden state, from two matmuls and one fused kernel."""
    gates = _gates(call, call["hx"])
    results = call_aten("_thnn_fused_gru_cell", *gates, call["hx"], call["b_ih"], call["b_hh"])
    return results[0]


@outputs("cuda", "_thnn_fused_lstm_cell")
def lstm_cell_outputs(call: OpCall) -> tuple[torch.Tensor, ...]:
    """Return the new hidden and cell states, and a workspace that keeps the gates for backward."""
    state = call["cx"]
    gates = call["input_gates"]
    return state.new_empty(state.shape), state.new_empty(state.shape), gates.new_empty(gates.shape)


@decomposition("cuda", "_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(call: OpCall, proceed: Proceed) -> tuple[torch.Tensor | None, ...]:
    """Return the gradients of the gates, the cell state and the bias. The last is a sum down columns."""
    gates_gradient = torch.empty_like(call["workspace"])
    state_gradient = call["cx"].new_empty(call["cx"].shape)
    bias_gradient = gates_gradient.sum(0) if call["has_bias"] else None
    return gates_gradient, state_gradient, bias_gradient


@outputs("cuda", "_thnn_fused_gru_cell")
def gru_cell_outputs(call: OpCall) -> tuple[torch.Tensor, ...]:
    """Return the new hidden state, and a workspace that keeps five vectors of that size for backward."""
    hidden = call["hx"]
    batch, hidden_size = hidden.shape
    return hidden.new_empty((batch, hidden_size)), hidden.new_empty((batch, 5 * hidden_size))


@decomposition("cuda", "_thnn_fused_gru_cell_backward")
def gru_cell_backward(call: OpCall, proceed: Proceed) -> tuple[torch.Tensor | None, ...]:
    """Return the gradients of the gates' two terms, of the hidden state, and of the two biases."""
    workspace = call["workspace"]
    batch, hidden_size = call["grad_hy"].shape
    gates_shape = (batch, _GATES["gru"] * hidden_size)
    input_gates_gradient = workspace.new_empty(gates_shape)
    hidden_gates_gradient = workspace.new_empty(gates_shape)
    hidden_gradient = workspace.new_empty((batch, hidden_size))
    gradients = (input_gates_gradient, hidden_gates_gradient, hidden_gradient)
    if not call["has_bias"]:
        return *gradients, None, None
    return *gradients, input_gates_gradient.sum(0), hidden_gates_gradient.sum(0)
