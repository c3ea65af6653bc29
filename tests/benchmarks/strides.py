"""The strides of results in a rehearsal against those on an emulated GPU, over torch's own list of ops.

    python -m tests.benchmarks.strides [pattern]

Each op gets images at a batch size of one, in several layouts, and its own samples of three or more dimensions, also
transposed. Importing the list needs `expecttest`.
"""

import itertools
import re
import sys

import torch
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_memsize import estimate
from tests.benchmarks import ops
from tests.benchmarks.ops_sweep import differentiable_ops
from tests.null_gpu.server import Emulator

SHAPE = (1, 4, 6, 6)
# Contiguous, channels last, and both with the stride that a reshape or a transposition leaves to the batch.
IMAGE_STRIDES = [(144, 36, 6, 1), (144, 1, 24, 4), (4, 1, 24, 4), (1, 36, 6, 1)]


def calls_of(op):
    """Return the arguments of each call, on the CPU."""
    calls = []
    for sample in itertools.islice(op.sample_inputs("cpu", torch.float32), 30):
        first = sample.input
        if not torch.is_tensor(first) or first.layout is not torch.strided:
            continue
        rest = sample.args, sample.kwargs
        if first.dim() >= 3 and first.numel():
            calls += [(first, *rest), (first.transpose(1, -1).contiguous().transpose(1, -1), *rest)]
        for strides in IMAGE_STRIDES:
            image = torch.ones(SHAPE).as_strided(SHAPE, strides)
            calls.append(tree_map_only(torch.Tensor, _in_place_of(first, image), (first, *rest)))
    return calls


def _in_place_of(first, image):
    return lambda tensor: image if (tensor.shape, tensor.dtype) == (first.shape, first.dtype) else tensor


def _on_the_gpu(tensor):
    if tensor.is_floating_point() and tensor.layout is torch.strided:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")
    return tensor.cuda()


def layouts_of(op, call):
    """Return what later ops go by: each result's strides where it has more than one element, and its memory format."""
    first, args, kwargs = tree_map_only(torch.Tensor, _on_the_gpu, call)
    results = [item for item in tree_leaves(op.op(first, *args, **kwargs)) if torch.is_tensor(item)]
    return [
        (
            [stride for size, stride in zip(item.shape, item.stride(), strict=True) if size > 1],
            suggest_memory_format(item),
        )
        for item in results
        if item.layout is torch.strided and item.numel()
    ]


def rows_of(name):
    """Return one row of the op's name, its number of calls, and what differs. There is none if no call runs."""
    op, real = differentiable_ops()[name], []
    for call in calls_of(op):
        try:
            real.append((call, layouts_of(op, call)))
        except Exception:  # Most ops take only some of the images.
            continue

    class Compares(torch.nn.Linear):
        def forward(self, x):
            wrong = [(call, layouts) for call, layouts in real if layouts_of(op, call) != layouts]
            if wrong:
                call, layouts = wrong[0]
                example = f"{tuple(call[0].shape)} {call[0].stride()}: {layouts_of(op, call)[:1]} for {layouts[:1]}"
                raise AssertionError(f"{len(wrong)} differ, as {example}")
            return x

    if not real:
        return []
    result = estimate(Compares(1, 1), (1, 1), stage="predict", device="A100-40GB")
    return [
        (name, len(real), None if result.method == "traced" else re.sub(r".*?Error: |torch\.", "", result.notes[0]))
    ]


def main():
    from tests.benchmarks import strides  # The emulator's process cannot import functions of __main__.

    with Emulator() as emulator:
        rows, left_out = emulator.call(ops.sweep, "".join(sys.argv[1:]), strides.rows_of, card="A100")
    for name, count, difference in rows:
        if difference:
            print(f"{name}, {count} calls: {difference[:200]}")
    agreeing = sum(difference is None for _, _, difference in rows)
    print(f"{agreeing} of {len(rows)} ops agree in all of their calls, of {sum(row[1] for row in rows):,} in all.")
    print(f"{len(left_out)} ops have no call that runs here.")


if __name__ == "__main__":
    main()
