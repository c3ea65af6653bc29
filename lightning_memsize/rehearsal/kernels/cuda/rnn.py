"""Recurrent layers on a GPU: cuDNN for whole sequences, and fused kernels for single cells.

Follows aten/src/ATen/native/RNN.cpp, native/cudnn/RNN.cpp, native/cuda/RNN.cu and cudnn/AutocastRNN.cpp.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize.calibration import CUDNN_RNN_SAVED_VECTORS
from lightning_memsize.rehearsal.kernels.layouts import contiguous
from lightning_memsize.rehearsal.kernels.registry import (
    OpCall,
    Output,
    ScratchStep,
    Temporary,
    composite,
    outputs,
    scratch,
    spelled,
)


class _Cell(NamedTuple):
    name: str
    gates: int


# In the order of cudnnRNNMode_t.
_CELLS = (_Cell("rnn_relu", 1), _Cell("rnn_tanh", 1), _Cell("lstm", 4), _Cell("gru", 3))


def _cudnn_serves(call: OpCall, dtype: torch.dtype) -> bool:
    # bf16 needs cuDNN 9.13, which the wheels bundle from torch 2.11.
    has_bfloat16 = call.target.torch_version >= (2, 11) and call.gpu.capability >= (8, 0)
    return torch.backends.cudnn.enabled and (dtype is not torch.bfloat16 or has_bfloat16)


@composite("cuda", *(f"{cell.name}.{form}" for cell in _CELLS for form in ("input", "data")))
def recurrent(call: OpCall, proceed: Callable[[], Any]) -> tuple[torch.Tensor, ...]:
    name, _, form = call.name.partition(".")
    tensor, weights = call[form], list(call["params"])
    if not _cudnn_serves(call, tensor.dtype):
        call.note("A recurrent layer runs without cuDNN. It is counted as on a CPU, which may differ from the GPU.")
        return proceed()
    call.note("cuDNN does not document the memory of its recurrent layers, so that part is approximate.")
    states = list(call["hx"]) if name == "lstm" else [call["hx"]]
    if torch.is_autocast_enabled("cuda") and tensor.dtype is not torch.float64:
        # To fp16 even under bf16 autocast, and with no cache.
        weights, states, tensor = [item.half() for item in weights], [item.half() for item in states], tensor.half()
    hidden_size, output_size = states[-1].size(2), states[0].size(2)
    # nn.RNN does not keep bf16 weights in one buffer, so each call makes one.
    flat = None if tensor.dtype is torch.bfloat16 else tensor.new_empty(0)
    result = call_aten(
        "_cudnn_rnn",
        tensor,
        weights,
        len(weights) // states[0].size(0),
        flat,
        states[0],
        states[1] if name == "lstm" else None,
        [cell.name for cell in _CELLS].index(name),
        hidden_size,
        0 if output_size == hidden_size else output_size,
        call["num_layers"],
        form == "input" and call["batch_first"],
        call["dropout"],
        call["train"],
        call["bidirectional"],
        call["batch_sizes"].tolist() if form == "data" else [],
        None,
    )
    return tuple(result[: 1 + len(states)])


def _by_step(call: OpCall, tensor: torch.Tensor) -> torch.Tensor:
    """cuDNN wants the time step outermost. Transposing twice undoes it."""
    return tensor.transpose(0, 1) if call["batch_first"] else tensor


def _layer_bytes(call: OpCall) -> int:
    """One vector of the hidden size for each step and direction."""
    tensor = call["input"]
    return int(tensor.shape[:-1].numel() * call["hidden_size"] * (1 + call["bidirectional"]) * tensor.element_size())


def _workspace(call: OpCall) -> Temporary:
    """Taken to hold the weights, transposed, and the gates of one layer."""
    return Temporary(sum(weight.nbytes for weight in call["weight"]) + _CELLS[call["mode"]].gates * _layer_bytes(call))


@outputs("cuda", "_cudnn_rnn")
def sequence_outputs(call: OpCall) -> tuple[torch.Tensor, ...]:
    """torch's meta kernel leaves the reserve empty, though it is most of what training keeps."""
    tensor, hidden, layers = _by_step(call, call["input"]), call["hx"], call["num_layers"]
    output = tensor.new_empty((*tensor.shape[:-1], hidden.size(2) * (1 + call["bidirectional"])))
    between_layers = (layers - 1) * (2 if call["dropout"] else 1)
    vectors = CUDNN_RNN_SAVED_VECTORS[_CELLS[call["mode"]].name] * layers + between_layers if call["train"] else 0
    return (
        _by_step(call, output),
        hidden.new_empty(hidden.shape),
        hidden.new_empty(0 if call["cx"] is None else call["cx"].shape),
        tensor.new_empty(vectors * _layer_bytes(call), dtype=torch.uint8),
        tensor.new_empty(sum(weight.numel() for weight in call["weight"]) if call["weight_buf"] is None else 0),
    )


@scratch("cuda", "_cudnn_rnn")
def sequence(call: OpCall) -> Iterator[ScratchStep]:
    yield contiguous(_by_step(call, call["input"]))
    yield from map(Output, (0, 1, 2, 4))
    yield _workspace(call)
    yield Output(3)


@outputs("cuda", "_cudnn_rnn_backward")
def sequence_gradients(call: OpCall) -> tuple[Any, ...]:
    tensor = _by_step(call, call["input"])
    return (
        _by_step(call, tensor.new_empty(tensor.shape)),
        torch.empty_like(call["hx"]),
        None if call["cx"] is None else torch.empty_like(call["cx"]),
        [torch.empty_like(weight) for weight in call["weight"] if call["output_mask"][3]],
    )


@scratch("cuda", "_cudnn_rnn_backward")
def sequence_backward(call: OpCall) -> Iterator[ScratchStep]:
    gradient = call["grad_output"]
    yield contiguous(_by_step(call, call["input"]))
    yield Temporary(call["output"].nbytes) if gradient is None else contiguous(_by_step(call, gradient))
    yield _workspace(call)


@composite("cuda", "lstm_cell", "gru_cell")
def cell(call: OpCall, proceed: Callable[[], Any]) -> Any:
    is_lstm = call.name == "lstm_cell"
    hidden, state = call["hx"] if is_lstm else (call["hx"], call["hx"])
    gates = torch.matmul(call["input"], call["w_ih"].t()), torch.matmul(hidden, call["w_hh"].t())
    result = call_aten(f"_thnn_fused_{call.name}", *gates, state, call["b_ih"], call["b_hh"])
    return tuple(result[:2]) if is_lstm else result[0]


@outputs("cuda", "_thnn_fused_lstm_cell")
def lstm_cell(call: OpCall) -> tuple[torch.Tensor, ...]:
    return tuple(call[name].new_empty(call[name].shape) for name in ("cx", "cx", "input_gates"))


@spelled("cuda", "_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(call: OpCall, proceed: Callable[[], Any]) -> tuple[torch.Tensor | None, ...]:
    gates, state = torch.empty_like(call["workspace"]), call["cx"].new_empty(call["cx"].shape)
    return gates, state, gates.sum(0) if call["has_bias"] else None


@outputs("cuda", "_thnn_fused_gru_cell")
def gru_cell(call: OpCall) -> tuple[torch.Tensor, ...]:
    batch, width = call["hx"].shape
    return call["hx"].new_empty((batch, width)), call["hx"].new_empty((batch, 5 * width))


@spelled("cuda", "_thnn_fused_gru_cell_backward")
def gru_cell_backward(call: OpCall, proceed: Callable[[], Any]) -> tuple[torch.Tensor | None, ...]:
    (batch, width), new = call["grad_hy"].shape, call["workspace"].new_empty
    gates, state = [new((batch, 3 * width)) for _ in range(2)], new((batch, width))
    return *gates, state, *(part.sum(0) if call["has_bias"] else None for part in gates)
