"""`torch.autograd.grad` in Python, for the fake CUDA tensors that AOTAutograd traces on a host without a driver.

torch's engine asks the driver for the streams of any CUDA tensor, also of a fake one (torch/csrc/autograd/engine.cpp).
This module runs the same nodes in the same order, and asks for no stream.
"""

import heapq
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq


def gradients(
    outputs: Sequence[Tensor], given: Sequence[Tensor], retain: bool, create: bool, inputs: Any, *_: Any, **__: Any
) -> tuple[Tensor | None, ...]:
    """Return the gradient of `outputs` with respect to each of `inputs`, or None for an input that is unused.

    The arguments are those of the engine's `run_backward`: `given` are the gradients of the outputs, and `create` is
    `create_graph`. `retain` and the engine's further options are ignored.
    """
    input_edges = [get_gradient_edge(tensor) for tensor in inputs]
    backward = _BackwardPass()
    with torch.set_grad_enabled(create):
        for output, gradient in zip(outputs, given, strict=True):
            edge = get_gradient_edge(output)
            backward.add_gradient(edge.node, edge.output_nr, gradient)
        backward.run()
    return tuple(backward.gradient_at(edge.node, edge.output_nr) for edge in input_edges)


class _BackwardPass:
    """The state of one backward pass: the gradients that have reached each node, and the nodes that have yet to run.

    Autograd numbers its nodes in the order of the forward pass, so a node's number is lower than that of any node that
    sends it a gradient. The waiting node with the highest number therefore has all of its gradients, and runs next.

    For `y = x.sin(); z = y * y.cos()` the nodes are Sin (0), Cos (1) and Mul (2). Mul runs first, and sends gradients
    to Sin and to Cos. Cos runs next, and adds to Sin's. Only then does Sin run, on the sum.
    """

    def __init__(self) -> None:
        self._sums: dict[Any, dict[int, Tensor]] = {}
        """The sum of the gradients so far, by node and by the position of the output of its forward op."""
        self._queue: list[tuple[int, int, Any]] = []
        """A heap of (the node's negated number, its order of arrival, the node). The order of arrival breaks ties."""

    def add_gradient(self, node: Any, position: int, gradient: Tensor) -> None:
        """Add a gradient to a node's sum, in the shape and dtype that the node expects, as the engine does."""
        expected = node._input_metadata[position]
        has_expected_shape = statically_known_true(sym_eq(tuple(gradient.shape), tuple(expected.shape)))
        if not has_expected_shape:
            gradient = gradient.sum_to_size(expected.shape)
        if gradient.dtype != expected.dtype:
            gradient = gradient.to(expected.dtype)

        if node not in self._sums:
            heapq.heappush(self._queue, (-node._sequence_nr(), len(self._sums), node))
            self._sums[node] = {}
        sums = self._sums[node]
        if position in sums:
            sums[position] = sums[position] + gradient
        else:
            sums[position] = gradient

    def run(self) -> None:
        """Run nodes until none is waiting. The node of a leaf is not run, so no `.grad` is written."""
        while self._queue:
            _, _, node = heapq.heappop(self._queue)
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            if not edges:
                continue
            results = _run_node(node, self._sums[node])
            for (input_node, position), gradient in zip(edges, results, strict=True):
                if gradient is not None:
                    self.add_gradient(input_node, position, gradient)

    def gradient_at(self, node: Any, position: int) -> Tensor | None:
        """Return the sum of the gradients that have reached this position of a node, or None if none has."""
        return self._sums.get(node, {}).get(position)


def _run_node(node: Any, sums: dict[int, Tensor]) -> list[Tensor | None]:
    """Run one autograd node on its summed gradients, and return a gradient for each of its inputs that needs one."""
    is_written_in_python = isinstance(node, BackwardCFunction)
    if is_written_in_python:
        _fill_in_zeros(node, sums)
    arguments = [sums.get(position) for position in range(len(node._input_metadata))]

    if is_written_in_python:
        results = node.apply(*arguments)
        # A Function's `backward` also returns a value for each argument of `forward` that is not a tensor.
        needs_gradient = node.needs_input_grad
    else:
        results = node(*arguments)
        needs_gradient = [input_node is not None for input_node, _ in node.next_functions]

    if not isinstance(results, tuple):
        results = (results,)
    return [result for result, is_needed in zip(results, needs_gradient, strict=False) if is_needed]


def _fill_in_zeros(node: Any, sums: dict[int, Tensor]) -> None:
    """Add zeros for each floating-point output that got no gradient, as a `torch.autograd.Function` expects."""
    for position, expected in enumerate(node._input_metadata):
        if position not in sums and expected.dtype.is_floating_point:
            device = next(iter(sums.values())).device
            sums[position] = torch.zeros(expected.shape, dtype=expected.dtype, device=device)
