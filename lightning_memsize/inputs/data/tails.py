"""This module extrapolates the largest sample of a dataset from those that were read, and makes up one of that size.

For example, say that 4,096 of 100,000 texts were read, and that the longest of them has 900 tokens. The sizes of the
longest 128 show how quickly long texts become rare. By that, the longest of all is likely to have 1,500 tokens,
and the chance is 1% that it has over 2,600. So the text of 900 is repeated up to each of those lengths, and goes
through `collate_fn` like any other.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import torch

from lightning_memsize.calibration import (
    CHANCE_OF_A_LARGER_SAMPLE,
    FEWEST_SAMPLES_AT_A_CAP,
    FEWEST_SAMPLES_FOR_A_TAIL,
    MOST_EXTRAPOLATED_GROWTH,
)
from lightning_memsize.inputs.batches import ENTER, elements_in, is_flat, map_parts, shapes_in
from lightning_memsize.inputs.data.loader_profile import Extrapolation, RecipeAtSize, Tail

_NORMAL = NormalDist()
# A sample that is made up takes real memory, and so may have no more elements than this.
_MOST_ELEMENTS = 1 << 26


def tail_of(sizes: Collection[int], total: int, batch_with: Callable[[float], RecipeAtSize | None]) -> Tail | None:
    """Return the tail of `total` items, or None if none can be expected to exceed these sizes of some of them.

    `batch_with` makes up the worst batch, given how many times as large the largest item is to be.
    """
    largest = max(sizes)
    most_growth = largest_to_expect(sizes, total) / largest
    if most_growth <= 1:
        return None
    likely_growth = 1.0
    if len(sizes) >= FEWEST_SAMPLES_FOR_A_TAIL:
        likely_growth = largest_to_expect(sizes, total, chance=0.5) / largest
    likely = Extrapolation(likely_growth, batch_with(likely_growth))
    return Tail(likely, at_most=Extrapolation(most_growth, batch_with(most_growth)))


def largest_to_expect(sizes: Collection[int], total: int, chance: float = CHANCE_OF_A_LARGER_SAMPLE) -> float:
    """Return the size that one of `total` items exceeds with this chance, from the sizes of a random choice of them.

    The largest sizes are fitted by the tail of a log-normal distribution, as the lengths of texts and recordings have.
    """
    descending = sorted(sizes, reverse=True)
    largest = descending[0]
    unread = total - len(descending)
    if unread <= 0 or largest == descending[-1] or _is_capped(descending):
        return largest
    tail = descending[: math.ceil(2 * math.sqrt(len(descending)))]
    quantiles = [-_NORMAL.inv_cdf((rank + 0.5) / len(descending)) for rank in range(len(tail))]
    slope, intercept = np.polyfit(quantiles, np.log(tail), deg=1)
    extreme_quantile = _NORMAL.inv_cdf((1 - chance) ** (1 / unread))
    log_growth = intercept + slope * extreme_quantile - math.log(largest)
    return largest * math.exp(np.clip(log_growth, 0, math.log(MOST_EXTRAPOLATED_GROWTH)))


def _is_capped(descending: Sequence[int]) -> bool:
    """Return whether sizes pile up at the largest, as they do where longer samples were truncated."""
    at_largest, at_next, *_ = Counter(descending).values()
    return at_largest >= FEWEST_SAMPLES_AT_A_CAP and at_largest > at_next


def enlarged(value: Any, others: Sequence[Any], growth: float) -> Any | None:
    """Return a sample or a batch with about `growth` times its elements, or None if none can be made.

    It grows in the dimensions in which the `others` differ from it, by repeating itself. A length stays a multiple of
    what divides all of theirs.
    """
    other_shapes = [shapes_in(other) for other in others]
    divisors: dict[tuple[int, ...], dict[int, int]] = {}
    for path, shape in shapes_in(value).items():
        comparable = [shapes[path] for shapes in other_shapes if len(shapes.get(path, ())) == len(shape)]
        for dimension, lengths in enumerate(zip(shape, *comparable, strict=True)):
            if len(set(lengths)) > 1 and all(shape):
                divisors.setdefault(shape, {})[dimension] = math.gcd(*lengths)
    if not divisors or elements_in(shapes_in(value)) * growth > _MOST_ELEMENTS:
        return None
    # An image grows in two dimensions at once, and so by less in each.
    ratio = growth ** (1 / len(divisors[max(divisors, key=math.prod)]))

    def convert(part: Any) -> Any:
        if not (isinstance(part, torch.Tensor | np.ndarray | str | bytes) or is_flat(part)):
            return ENTER
        shape = shapes_in(part)[()]
        for dimension, divisor in divisors.get(shape, {}).items():
            part = _repeated(part, dimension, math.ceil(shape[dimension] * ratio / divisor) * divisor)
        return part

    try:
        return map_parts(value, convert)
    except Exception:
        return None  # The sample has a part that cannot be repeated, such as a sparse tensor.


def _repeated(leaf: Any, dimension: int, length: int) -> Any:
    """Return a tensor, an array, a text or a list, repeated up to this length in one dimension."""
    if isinstance(leaf, torch.Tensor):
        return leaf.index_select(dimension, torch.arange(length) % leaf.shape[dimension])
    if isinstance(leaf, np.ndarray):
        return leaf.take(range(length), dimension, mode="wrap")
    if isinstance(leaf, dict):
        return leaf
    return (leaf * math.ceil(length / len(leaf)))[:length]
