"""Noticing, before it runs, a batch that is larger than planned, will not fit, and is not going to be cut."""

from typing import Any

from lightning_memsize.inputs.batches import tensor_shapes, tensors_in
from lightning_memsize.micro_batches.chooser import Chooser, Loads
from lightning_memsize.plan.search.batch_size import required_at
from lightning_memsize.plan.workload import VALIDATION
from lightning_memsize.report import messages
from lightning_memsize.result import Estimate


def is_too_large(chooser: Chooser, loads: Loads) -> bool:
    load = loads.total
    return chooser.plan.fits and load > chooser.limit.value and load > chooser.planned_load


def warning_for(role: str, batch: Any, chooser: Chooser, estimate: Estimate) -> str | None:
    """Return the warning for a batch that `is_too_large`, unless a rehearsal of it shows that it fits after all."""
    loads = chooser.loads_of(batch, exactly=True)
    required_bytes = required_at(estimate, chooser.plan.resident_bytes + loads.total)
    if not is_too_large(chooser, loads) or required_bytes <= estimate.budget_bytes:
        return None
    shape = _grown_shape(batch, chooser, loads)
    return messages.larger_batch(shape, required_bytes, estimate.budget_bytes, in_validation=role == VALIDATION)


def _grown_shape(batch: Any, chooser: Chooser, loads: Loads) -> tuple[int, ...]:
    """Return the shape of the tensor that is furthest beyond the planned ones."""
    assert chooser.plan.planned is not None
    planned = [size for samples in chooser.plan.planned.micro_batches for _, size in samples]
    highest = [max(*column, 1) for column in zip(*planned, strict=False)]
    growth = {
        elements * (count if loads.form == "stacked" else 1): (elements / most, elements)
        for count, size in loads.samples
        for elements, most in zip(size, highest, strict=False)
    }
    shapes = {tensor.numel(): shape for tensor, shape in zip(tensors_in(batch), tensor_shapes(batch), strict=True)}
    return shapes.get(max(growth, key=growth.__getitem__, default=0), shapes[max(shapes)] if shapes else ())
