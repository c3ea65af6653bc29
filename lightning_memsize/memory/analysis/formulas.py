"""The rules of thumb that people check an estimate against. docs/memory.md defines them."""

from itertools import pairwise

from lightning_memsize.memory.analysis.forward_pass import ForwardPass, steady_forward
from lightning_memsize.memory.trace_reading import peak_bytes_of
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import Alloc, Enter, Exit, Trace


def formulas_of(trace: Trace, job: Job) -> dict[str, int]:
    """Return the bytes that each rule of thumb gives for the unsharded trace of one device.

    If the step could not be traced, the rules that need a forward pass are left out.
    """
    weight_bytes = sum(parameter.size_bytes for parameter in trace.parameters)
    formulas = {"weights": weight_bytes}
    forward = steady_forward(trace)
    is_traced = trace.failure is None
    if is_traced:
        output_bytes = _layer_output_bytes(forward)
        formulas["layer_sum"] = trace.input_bytes + weight_bytes + 2 * output_bytes
        formulas["cs231n"] = 3 * weight_bytes + 2 * output_bytes + trace.input_bytes
    if job.stage != "fit":
        formulas["components"] = weight_bytes
    elif is_traced:
        forward_bytes = _kept_bytes(forward, mixed_precision=job.precision.endswith("-mixed"))
        gradient_bytes = sum(parameter.size_bytes for parameter in trace.parameters if parameter.trainable)
        gradient_copies = 2 if job.parallelism.kind == "ddp" else 1
        moment_bytes = _count_moments(trace, gradient_bytes) * weight_bytes
        formulas["components"] = weight_bytes + forward_bytes + gradient_copies * gradient_bytes + moment_bytes
    return formulas


def _layer_output_bytes(forward: ForwardPass) -> int:
    """Return the size of the outputs of the calls that call no other module, for the whole batch."""
    entries_and_exits = (event for event in forward.events if not isinstance(event, Alloc))
    output_bytes = 0
    for previous, event in pairwise(entries_and_exits):
        if type(previous) is Enter and type(event) is Exit:
            output_bytes += event.output_bytes
    return output_bytes


def _kept_bytes(forward: ForwardPass, *, mixed_precision: bool) -> int:
    """Return the size of what forward keeps for backward, as the rule counts it.

    Under mixed precision the rule halves a 32-bit pass, so what autocast has already halved is not halved again.
    """
    kept_bytes = 0
    for block in forward.kept:
        is_half_precision = "float16" in block.dtype
        if mixed_precision and not is_half_precision:
            kept_bytes += block.size_bytes // 2
        else:
            kept_bytes += block.size_bytes
    return kept_bytes


def _count_moments(trace: Trace, gradient_bytes: int) -> int:
    """Return how many values the optimizer holds for each trainable one: 2 for Adam, 1 for SGD with momentum."""
    if not gradient_bytes:
        return 0
    return round(peak_bytes_of(trace, "optimizer_state") / gradient_bytes)
