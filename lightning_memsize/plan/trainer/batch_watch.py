"""This module words the warning for a batch that is larger than planned and will not fit, before the batch runs."""

from typing import Any

from lightning_memsize.inputs.batches import tensor_shapes, tensors_in
from lightning_memsize.micro_batches.chooser import Chooser, Loads
from lightning_memsize.plan.search.batch_size import required_at
from lightning_memsize.plan.workload import VALIDATION
from lightning_memsize.records.step_plan import SampleSize, StepInputs
from lightning_memsize.report import messages
from lightning_memsize.result import Estimate


def is_too_large(chooser: Chooser, loads: Loads) -> bool:
    """Return whether a whole batch is above both the limit and the planned batch, in a run that was planned to fit."""
    load = loads.total
    return chooser.plan.fits and load > chooser.limit.value and load > chooser.planned_load


def warning_for(role: str, batch: Any, chooser: Chooser, estimate: Estimate) -> str | None:
    """Return the warning for a batch that `is_too_large`, or None if a rehearsal of it shows that it fits after all."""
    loads = chooser.loads_of(batch, exactly=True)
    required_bytes = required_if_oversized(chooser, loads.total, estimate)
    if required_bytes is None or not is_too_large(chooser, loads):
        return None
    assert chooser.plan.planned is not None
    shape = _shape_to_name(batch, loads, chooser.plan.planned)
    return messages.larger_batch(shape, required_bytes, estimate.budget_bytes, in_validation=role == VALIDATION)


def required_if_oversized(chooser: Chooser, load: float, estimate: Estimate) -> float | None:
    """Return what a run needs for a step of this load, if that is above both the plan's load and the budget."""
    required_bytes = required_at(estimate, chooser.plan.resident_bytes + load)
    is_oversized = chooser.plan.fits and load > chooser.planned_load and required_bytes > estimate.budget_bytes
    return required_bytes if is_oversized else None


def _shape_to_name(batch: Any, loads: Loads, planned: StepInputs) -> tuple[int, ...]:
    """Return the shape of the batch's tensor that is furthest beyond the plan, or else that of its largest tensor.

    Loads know only numbers of elements, so the tensor is found again by its number of elements.
    """
    shapes = zip(tensors_in(batch), tensor_shapes(batch), strict=True)
    shape_by_numel = {tensor.numel(): shape for tensor, shape in shapes}
    if not shape_by_numel:
        return ()
    numel = _numel_of_most_grown_tensor(loads, planned)
    if numel is None or numel not in shape_by_numel:
        numel = max(shape_by_numel)
    return shape_by_numel[numel]


def _numel_of_most_grown_tensor(loads: Loads, planned: StepInputs) -> int | None:
    """Return the number of elements in the tensor whose samples are the largest multiple of the planned ones."""
    planned_size = _largest_sample(planned)
    growth_by_numel: dict[int, tuple[float, int]] = {}
    for sample_count, sample_size in loads.samples:
        samples_per_tensor = sample_count if loads.form == "stacked" else 1
        for elements, planned_elements in zip(sample_size, planned_size, strict=False):
            # Of two tensors that have grown alike, the larger is named.
            growth_by_numel[elements * samples_per_tensor] = (elements / planned_elements, elements)
    return max(growth_by_numel, key=lambda numel: growth_by_numel[numel], default=None)


def _largest_sample(planned: StepInputs) -> SampleSize:
    """Return, for each tensor of a sample, the most elements that it has in any planned sample, and at least 1."""
    sample_sizes: list[SampleSize] = []
    for micro_batch in planned.micro_batches:
        sample_sizes.extend(sample_size for _, sample_size in micro_batch)
    return tuple(max(*elements, 1) for elements in zip(*sample_sizes, strict=False))
