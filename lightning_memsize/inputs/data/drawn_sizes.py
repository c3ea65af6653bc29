"""This module finds the largest batch of a `collate_fn` that draws a size for each, as for multi-scale training.

The function is simply called again and again, so it may take its sizes from any generator, or from a count of its
calls.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from lightning_memsize.inputs.batches import shapes_in, tensor_bytes, tensors_in
from lightning_memsize.inputs.data.building import build_batch
from lightning_memsize.inputs.data.loader_profile import LoaderProfile, SizeSpread
from lightning_memsize.inputs.data.scan_order import until
from lightning_memsize.records.batch_recipes import Collated, Resized

_DRAWS_TO_NOTICE = 64
_DRAWS = 256
# The sizes are learnt from batches of so few samples, which are quick to make.
_FEW_SAMPLES = 4
# A full batch is drawn until it has this share of the largest size that was learnt.
_CLOSE_SHARE = 0.99


def draws_sizes(collate_fn: Any, samples: list[Any], deadline: float) -> bool:
    """Return whether a `collate_fn` makes batches of different shapes from the same samples."""
    recipe = Collated(collate_fn, samples, filler=None, size=None)
    try:
        first_shapes = shapes_in(tensors_in(build_batch(recipe)))
        draws = until(deadline, range(_DRAWS_TO_NOTICE))
        return any(shapes_in(tensors_in(build_batch(recipe))) != first_shapes for _ in draws)
    except Exception:
        return False  # It may need more samples. If it fails on a whole batch too, the rehearsal says so.


def with_largest_draw(profile: LoaderProfile, size: int, deadline: float) -> LoaderProfile:
    """Return the profile with the largest batch that its `collate_fn` was seen to make of the worst samples."""
    few = min(size, _FEW_SAMPLES)
    sizes_bytes = []
    smallest = None
    for _ in until(deadline, range(_DRAWS)):
        batch = build_batch(profile.worst(few))
        sizes_bytes.append(max(tensor_bytes(batch), 1))
        if sizes_bytes[-1] == min(sizes_bytes):
            smallest = batch

    wanted_bytes = _CLOSE_SHARE * max(sizes_bytes) * size / few
    largest = build_batch(profile.worst(size))
    for _ in range(4 * len(sizes_bytes)):
        if tensor_bytes(largest) >= wanted_bytes:
            break
        largest = max(largest, build_batch(profile.worst(size)), key=tensor_bytes)

    smallest_recipe = partial(Resized, smallest, few, few)
    return replace(
        profile,
        worst=partial(Resized, largest, size, size),
        input_bytes=tensor_bytes(largest),
        spread=SizeSpread(tuple(sizes_bytes), "batches", smallest_recipe),
        first=profile.first or profile.worst,
        rivals=(),
        # The function sets the sizes, whatever those of the samples are.
        tail=None,
    )
