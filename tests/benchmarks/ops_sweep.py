"""Cases made from torch's own list of ops (`op_db`), with its samples enlarged until a kernel's own memory shows.

For each op, up to three samples are taken, and the first again with its inputs transposed in memory. A case trains the
op's arguments or, since a backward pass hides what forward takes, only runs the op on the batch.
Importing the list needs `expecttest`.
"""

import functools
import itertools
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tests.benchmarks.ops_steps import Case

ELEMENTS = 2**21
MOST_ELEMENTS = 2**26


@functools.cache
def all_ops():
    # Asking for CUDA would forbid the forks in which the cases run.
    with mock.patch.object(torch.cuda, "is_available", lambda: False):
        from torch.testing._internal.common_methods_invocations import op_db
    return {op.full_name: op for op in op_db if torch.float32 in op.dtypes}


def differentiable_ops():
    return {name: op for name, op in all_ops().items() if op.supports_autograd}


def _enlargements(tensors):
    """Shapes for the tensors: with every dimension longer, or only those as long as one of the first tensor's."""
    first = tensors[0]
    for lengths in (range(2, ELEMENTS), first.shape[:1], first.shape[-1:]):
        for most_dims in (None, 1):
            growing = [[dim for dim, size in enumerate(item.shape) if size in lengths][:most_dims] for item in tensors]
            if growing[0]:
                factor = round((ELEMENTS / first.numel()) ** (1 / len(growing[0])))
                yield [
                    tuple(size * factor if dim in dims else size for dim, size in enumerate(item.shape))
                    for item, dims in zip(tensors, growing, strict=True)
                ]


def _case(op, leaves, structure, tensors, shapes, transposed):
    """Floating-point arguments become weights, and the others are tiled into the batch."""
    pairs = list(zip(tensors, shapes, strict=True))

    def batch():
        others = [(item, shape) for item, shape in pairs if not item.is_floating_point()]
        tiled = [
            item.repeat([new // old for new, old in zip(shape, item.shape, strict=True)]) for item, shape in others
        ]
        return [*tiled, torch.zeros(1)]

    def call(layer, batch, *weights):
        weights = (weight.permute(list(range(weight.dim()))[::-1]) if transposed else weight for weight in weights)
        sources = iter(batch), weights
        filled = [next(sources[item.is_floating_point()]) if torch.is_tensor(item) else item for item in leaves]
        first, args, kwargs = tree_unflatten(filled, structure)
        output = next(item for item in tree_leaves(op.op(first, *args, **kwargs)) if item.requires_grad)
        return torch.view_as_real(output.resolve_conj()) if output.is_complex() else output

    weights = tuple(shape[::-1] if transposed else shape for item, shape in pairs if item.is_floating_point())
    return Case(call, weights, batch=batch)


def _forward_case(op, leaves, structure, tensors, shapes, transposed):
    """All arguments are tiled into the batch, and only one tiny weight is trained."""

    def reversed_dims(tensor):
        return tensor.permute(list(range(tensor.dim()))[::-1]) if transposed else tensor

    def batch():
        tiled = []
        for item, shape in zip(tensors, shapes, strict=True):
            repeats = [new // old for new, old in zip(shape, item.shape, strict=True)]
            tiled.append(reversed_dims(item.repeat(repeats)).contiguous())
        return tiled

    def call(layer, batch, weight):
        arguments = map(reversed_dims, batch)
        filled = [next(arguments) if torch.is_tensor(item) else item for item in leaves]
        first, args, kwargs = tree_unflatten(filled, structure)
        outputs = [item for item in tree_leaves(op.op(first, *args, **kwargs)) if torch.is_tensor(item)]
        if any(output.numel() > MOST_ELEMENTS for output in outputs):
            raise RuntimeError("The result is too large.")
        return weight

    return Case(call, ((1,),), batch=batch)


def _runs(case):
    """Whether the op accepts these shapes on this process's device."""
    try:
        weights = [torch.empty(shape, device="cuda", requires_grad=True) for shape in case.shapes]
        output = case.call(None, [item.cuda() for item in case.batch()], *weights)
        output.sum().backward()
    except Exception:
        return False
    return output.numel() <= MOST_ELEMENTS


def cases_of(name, *, forward_only=False):
    """By name. There are none if no sample can be enlarged."""
    op, found = all_ops()[name], []
    for sample in itertools.islice(op.sample_inputs("cpu", torch.float32), 40):
        leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = [item for item in leaves if torch.is_tensor(item)]
        if (
            tensors
            and tensors[0].numel() > 1
            and all(item.numel() and item.layout is torch.strided for item in tensors)
        ):
            found.append((leaves, structure, tensors))
    cases = {}
    for index in sorted({0, len(found) // 2, len(found) - 1} if found else ()):
        for shapes in _enlargements(found[index][2]):
            make = functools.partial(_forward_case if forward_only else _case, op, *found[index], shapes)
            if max(torch.Size(shape).numel() for shape in shapes) <= MOST_ELEMENTS and _runs(make(False)):
                cases[f"{name}#{index}"] = make(False)
                if len(shapes[0]) > 1 and not any(key.endswith("T") for key in cases) and _runs(make(True)):
                    cases[f"{name}#{index}T"] = make(True)
                break
    return cases
