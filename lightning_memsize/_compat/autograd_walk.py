"""`torch.autograd.grad` in Python, for the fake CUDA tensors that AOTAutograd traces on a host without a driver.

torch's engine asks the driver for the streams of any CUDA tensor, also of a fake one (torch/csrc/autograd/engine.cpp).
This runs the same nodes in the same order.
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
    """Takes the arguments of the engine."""
    wanted = [get_gradient_edge(each)[:2] for each in inputs]
    arrived: dict[Any, dict[int, Tensor]] = {}
    waiting: list[tuple[int, int, Any]] = []

    def deliver(node: Any, position: int, gradient: Tensor) -> None:
        expected = node._input_metadata[position]
        if not statically_known_true(sym_eq(tuple(gradient.shape), tuple(expected.shape))):
            gradient = gradient.sum_to_size(expected.shape)
        if gradient.dtype != expected.dtype:
            gradient = gradient.to(expected.dtype)
        if node not in arrived:
            # A node is numbered after those that feed it, so by its turn all of its gradients are there.
            heapq.heappush(waiting, (-node._sequence_nr(), len(arrived), node))
        sums = arrived.setdefault(node, {})
        sums[position] = sums[position] + gradient if position in sums else gradient

    with torch.set_grad_enabled(create):
        for output, gradient in zip(outputs, given, strict=True):
            deliver(*get_gradient_edge(output)[:2], gradient)
        while waiting:
            node = heapq.heappop(waiting)[2]
            if edges := [edge for edge in node.next_functions if edge[0] is not None]:
                for (earlier, position), result in zip(edges, _run(node, arrived[node]), strict=True):
                    if result is not None:
                        deliver(earlier, position, result)
    return tuple(arrived.get(node, {}).get(position) for node, position in wanted)


def _run(node: Any, sums: dict[int, Tensor]) -> list[Tensor | None]:
    """The gradient for each of the node's inputs that needs one."""
    is_python, incoming = isinstance(node, BackwardCFunction), []
    for position, expected in enumerate(node._input_metadata):
        if is_python and position not in sums and expected.dtype.is_floating_point:
            sums[position] = torch.zeros(expected.shape, dtype=expected.dtype, device=next(iter(sums.values())).device)
        incoming.append(sums.get(position))
    results = node.apply(*incoming) if is_python else node(*incoming)
    needed = node.needs_input_grad if is_python else [edge[0] is not None for edge in node.next_functions]
    results = results if isinstance(results, tuple) else (results,)
    return [result for result, is_needed in zip(results, needed, strict=False) if is_needed]
