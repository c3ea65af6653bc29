"""The rules of thumb that people check an estimate against. docs/memory.md defines them."""

from itertools import pairwise

from lightning_memsize.memory.analysis.forward_pass import ForwardPass, steady_forward
from lightning_memsize.memory.trace_reading import peak_bytes_of
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import Alloc, Enter, Exit, Trace


def formulas_of(trace: Trace, job: Job) -> dict[str, int]:
    """Bytes by rule, from one device's unsharded trace. Rules that need a forward pass are left out without one."""
    weight_bytes = sum(parameter.size_bytes for parameter in trace.parameters)
    formulas = {"weights": weight_bytes}
    forward = steady_forward(trace)
    traced = trace.failure is None
    if traced:
        output_bytes = _layer_output_bytes(forward)
        formulas["layer_sum"] = trace.input_bytes + weight_bytes + 2 * output_bytes
        formulas["cs231n"] = 3 * weight_bytes + 2 * output_bytes + trace.input_bytes
    if job.stage != "fit":
        formulas["components"] = weight_bytes
    elif traced:
        gradient_bytes = sum(parameter.size_bytes for parameter in trace.parameters if parameter.trainable)
        formulas["components"] = (
            weight_bytes
            + _forward_bytes(forward, mixed=job.precision.endswith("-mixed"))
            + (2 if job.parallelism.kind == "ddp" else 1) * gradient_bytes
            + _moments(trace, gradient_bytes) * weight_bytes
        )
    return formulas


def _layer_output_bytes(forward: ForwardPass) -> int:
    """Outputs of the calls that call no other module, for the whole batch."""
    calls = (event for event in forward.events if not isinstance(event, Alloc))
    return sum(last.output_bytes for first, last in pairwise(calls) if type(first) is Enter and type(last) is Exit)


def _forward_bytes(forward: ForwardPass, *, mixed: bool) -> int:
    """The rule halves a 32-bit pass, so what autocast has already halved is not halved again."""
    return sum(
        block.size_bytes // 2 if mixed and "float16" not in block.dtype else block.size_bytes for block in forward.kept
    )


def _moments(trace: Trace, gradient_bytes: int) -> int:
    """Values that the optimizer holds for each trainable one: 2 for Adam, 1 for SGD with momentum, 0 without."""
    return round(peak_bytes_of(trace, "optimizer_state") / gradient_bytes) if gradient_bytes else 0
