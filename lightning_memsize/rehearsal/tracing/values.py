"""The contents of hollow tensors, computed only when the step asks for them.

Each op whose result does not depend on the weights is remembered, not run. `.item()`, a boolean mask or a branch
then runs just the ops that lead to its answer. Floats that depend on the weights get placeholder values, and integers
derived from those (an expert's index, say) are computed from them, so that they are at least consistent.
"""

from collections import Counter
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import tree_leaves
from lightning_memsize.isolation.device_memory import storage_on_host, tensor_on_host
from lightning_memsize.rehearsal.tracing.deferred import (
    UNINITIALISED_OPS,
    CallResult,
    Contents,
    DeferredCall,
    Layout,
    TensorRef,
    calls_needed_for,
    map_arguments,
    uncached_parents,
)
from lightning_memsize.units import MIB

LARGEST_BYTES = 64 * MIB
"""The size above which no single tensor is ever computed during a rehearsal."""
_LARGEST_CACHED_BYTES = MIB

_THRESHOLD_OPS = {"gt", "ge", "lt", "le"}
# torch's own checks, such as a distribution's of its parameters, end in this op. Placeholders must not fail them.
_ASSERTION_OP = "_is_all_true"
# The usual answer of these ops, on healthy tensors that are too large to compute, is True.
_USUALLY_TRUE_OPS = {"all", _ASSERTION_OP, "isfinite", *_THRESHOLD_OPS}

# Every element of a floating-point tensor that is too large to compute has this value.
_FLOAT_FILL = 0.5
# `torch.rand` gives one of these two values when it is asked for a single number.
_LOW_DRAW = 0.01
_HIGH_DRAW = 0.99
# A single number from one of these ops is the highest or the lowest of so many draws.
_OTHER_DRAWS = {"bernoulli", "bernoulli_", "uniform_", "random_", "multinomial", "randn", "normal_"}
_DRAWS = 200


class Evaluator:
    """Computes the contents of hollow tensors. Call it with all torch modes switched off.

    To answer for one tensor, the evaluator finds the deferred calls that lead to it, and runs them in order on real
    CPU tensors. Small results are cached on their calls, and others are dropped once no later call needs them. An
    input without a value, such as a float that depends on the weights, gets placeholders, and whatever is computed
    from those is marked as `guessed`. A tensor above `largest_bytes` is not computed, and nor is anything that follows
    from it: all of its elements are taken to have one value.

    For example, with `tokens` from the batch:

        mask = tokens != 0        # Deferred, since the contents of `tokens` are known.
        length = mask.sum()       # Deferred.
        scores = router(tokens)   # Floats that depend on the weights, so `scores` has no value.
        best = scores.argmax(-1)  # Deferred all the same, since the result holds integers.

        length.item()             # Runs `ne` and `sum` on the real tokens, and gives the true answer.
        best.tolist()             # Runs `argmax` on placeholders for `scores`, and gives a guessed answer.

    Three kinds of result are overruled, so that the step goes on and takes its larger branches. torch's own assertions
    pass on placeholders. Placeholder scores pass their thresholds, if `thresholds_pass`. A single random number takes
    an extreme, which `draws_high` chooses.
    """

    def __init__(self, *, thresholds_pass: bool) -> None:
        self.thresholds_pass = thresholds_pass
        """Let every placeholder score pass its threshold, which mostly takes the branch that needs more memory."""
        self.has_overruled = False
        """`thresholds_pass` has changed the result of a comparison."""
        self.largest_bytes = LARGEST_BYTES
        """The size above which a tensor is not computed."""
        self.draws_high = True
        """Which extreme a single random number takes. A draw that may skip a layer keeps the layer when it is high."""
        self.has_drawn = False
        """A single random number has been computed, so `draws_high` may matter."""

    def contents(self, ref: TensorRef) -> Contents:
        """Return the contents of the storage behind `ref`, running whatever calls that takes."""
        calls = calls_needed_for(ref)
        reads_left: Counter[DeferredCall] = Counter()
        for call in calls:
            reads_left.update(uncached_parents(call))

        results: dict[DeferredCall, list[Contents]] = {}
        for call in calls:
            results[call] = self._run(call, [self._look_up(input_ref, results) for input_ref in call.inputs])
            if all(map(_is_worth_caching, results[call])):
                call.cached = results[call]
            for parent in uncached_parents(call):
                reads_left[parent] -= 1
                if reads_left[parent] == 0:
                    results.pop(parent, None)
        return self._look_up(ref, results)

    def _look_up(self, ref: TensorRef, results: dict[DeferredCall, list[Contents]]) -> Contents:
        """Return the contents behind `ref`. If a call makes them, that call must be cached or in `results`."""
        value = ref.value
        if isinstance(value, CallResult):
            call_results = value.call.cached or results[value.call]
            return call_results[value.position]

        # A real storage on the host is read where it is, so its size costs nothing.
        is_host_storage = value is not None and value.layout is None and value.data.device.type == "cpu"
        if ref.storage_bytes > self.largest_bytes and not is_host_storage:
            fill = _FLOAT_FILL if ref.dtype.is_floating_point else 0.0
            return Contents(None, fill, guessed=True)
        if value is None:
            return Contents(_placeholder_storage(ref), guessed=True)
        if isinstance(value.data, torch.Tensor):
            assert value.layout is not None
            return Contents(_storage_in_layout(tensor_on_host(value.data.detach()), value.layout))
        return Contents(storage_on_host(value.data))

    def _run(self, call: DeferredCall, inputs: list[Contents]) -> list[Contents]:
        """Return the results of one call, given the contents of its inputs."""
        name = call.op.overloadpacket.__name__
        if self._is_too_large(call, inputs):
            return _uncomputed_results(call, name)

        guessed = call.guessed or any(contents.guessed for contents in inputs)
        if guessed and name == _ASSERTION_OP:
            return [Contents(torch.tensor(True).untyped_storage(), guessed=True)]

        contents_by_ref = dict(zip(call.inputs, inputs, strict=True))
        reads_guessed_floats = any(contents_by_ref[ref].guessed and ref.dtype.is_floating_point for ref in call.inputs)
        compares_guess = reads_guessed_floats and name in _THRESHOLD_OPS

        args, kwargs = _real_arguments(call, contents_by_ref)
        outputs = [leaf for leaf in tree_leaves(call.op(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
        if name in UNINITIALISED_OPS:
            outputs[0].zero_()
        elif name in ("rand", "randint") and outputs[0].numel() == 1:
            outputs[0].fill_(self._extreme_draw(name, args))
            self.has_drawn = True
            guessed = name == "rand"
        elif name in _OTHER_DRAWS and outputs[0].numel() == 1:
            draws = [call.op(*args, **kwargs).item() for _ in range(_DRAWS)]
            outputs[0].fill_(max(draws) if self.draws_high else min(draws))
            self.has_drawn = True
        elif compares_guess and self.thresholds_pass and outputs[0].numel() > 1:
            if not outputs[0].all():
                self.has_overruled = True
            outputs[0].fill_(True)

        rounds_guess = reads_guessed_floats and name == "_to_copy" and outputs[0].dtype in (torch.int32, torch.int64)
        rounded = rounds_guess or any(contents.rounded for contents in inputs)
        thresholded = compares_guess or any(contents.thresholded for contents in inputs)

        new_storages = list(map(_storage_in_layout, outputs, call.layouts))
        written_storages = [contents_by_ref[ref].storage for ref in call.written]
        return [
            Contents(storage, guessed=guessed, thresholded=thresholded, rounded=rounded)
            for storage in (*new_storages, *written_storages)
        ]

    def _is_too_large(self, call: DeferredCall, inputs: list[Contents]) -> bool:
        """Return whether an input of the call was too large to compute, or one of its results would be."""
        if any(contents.storage is None for contents in inputs):
            return True
        new_sizes = [layout.size_bytes for layout in call.layouts]
        written_sizes = [ref.storage_bytes for ref in call.written]
        return max(new_sizes + written_sizes, default=0) > self.largest_bytes

    def _extreme_draw(self, name: str, args: tuple[Any, ...]) -> float:
        """Return the number that takes the place of a single draw of `rand` or `randint`."""
        if name == "rand":
            return _HIGH_DRAW if self.draws_high else _LOW_DRAW
        # The arguments are (end, size) or (start, end, size).
        *bounds, _size = args
        if self.draws_high:
            return bounds[-1] - 1
        return bounds[0] if len(bounds) == 2 else 0


def _is_worth_caching(contents: Contents) -> bool:
    return contents.storage is None or contents.storage.nbytes() <= _LARGEST_CACHED_BYTES


def _uncomputed_results(call: DeferredCall, name: str) -> list[Contents]:
    """Return the results of a call that is too large to run: one value for all the elements of each."""
    fills = []
    for layout in call.layouts:
        if layout.dtype.is_floating_point:
            fills.append(_FLOAT_FILL)
        elif name in _USUALLY_TRUE_OPS:
            fills.append(1.0)
        else:
            fills.append(0.0)
    fills += [0.0] * len(call.written)
    return [Contents(None, fill, guessed=True, thresholded=True) for fill in fills]


def _real_arguments(
    call: DeferredCall, contents_by_ref: dict[TensorRef, Contents]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the call's arguments with real tensors in them.

    Each input that the call writes to is first replaced in `contents_by_ref` by a copy, since other calls may still
    read what it held.
    """
    for ref in call.written:
        storage = contents_by_ref[ref].storage
        assert storage is not None
        contents_by_ref[ref] = Contents(storage.clone())
    args, kwargs = map_arguments(TensorRef, lambda ref: ref.view_of(contents_by_ref[ref]), call.args, call.kwargs)
    for keyword in ("generator", "pin_memory"):
        if keyword in kwargs:
            kwargs[keyword] = None
    return args, kwargs


def _storage_in_layout(tensor: torch.Tensor, layout: Layout) -> torch.UntypedStorage:
    """Return a storage that reads as `tensor` when it is viewed with `layout`."""
    has_layout = tensor.stride() == layout.stride and tensor.dtype == layout.dtype and tensor.storage_offset() == 0
    if not has_layout:
        tensor = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype).copy_(tensor)
    return tensor.untyped_storage()


def _placeholder_storage(ref: TensorRef) -> torch.UntypedStorage:
    """Return placeholder contents for a tensor without a value.

    Floats lie between 0.25 and 0.75, and so are valid as scores and as probabilities. Any other dtype gets zeros.
    """
    count = ref.storage_bytes // ref.dtype.itemsize
    if not ref.dtype.is_floating_point:
        return torch.zeros(count, dtype=ref.dtype).untyped_storage()

    generator = torch.Generator().manual_seed(count)
    values = torch.rand(count, generator=generator)
    has_rows = count > 0 and len(ref.shape) > 1 and ref.shape[-1] > 0
    if has_rows and count % ref.shape[-1] == 0:
        values = _skewed_scores(values.view(-1, ref.shape[-1]))
    return values.mul_(0.5).add_(0.25).to(ref.dtype).untyped_storage()


def _skewed_scores(rows: torch.Tensor) -> torch.Tensor:
    """Turn rows of uniform random numbers into scores between 0 and 1 that resemble a model's."""
    width = rows.size(1)
    # As router scores, these load experts unevenly, as real ones do, yet leave none of them idle.
    rows.mul_(0.5).add_(torch.linspace(0.45, 0, width))
    rows.diagonal().fill_(1)
    # As logits, they favour the middle of the vocabulary, away from the tokens that would end a generation.
    return rows.roll(width // 2, dims=1)
