"""Finding the one thing that keeps a run from fitting, where a smaller batch or another precision is no answer."""

from collections.abc import Sequence

from lightning_memsize.calibration import DOMINANT_GROWTH_SHARE, NCCL_BYTES, NOTABLE_CAUSE_SHARE
from lightning_memsize.memory.analysis.footprint import context_bytes
from lightning_memsize.records.figures import Figures
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Growth, LatePeak, Note
from lightning_memsize.report.messages import held_by_others
from lightning_memsize.report.sentences import as_main_cause

_PRECAUTIONS = ("context", "nccl", "margin")
"""The terms of a live GPU's `overhead` that are room for what may happen, and not memory that the step needs."""


def main_cause_of(estimate: Figures, notes: Sequence[Note], job: Job) -> str:
    """Return the cause with its remedy. That is empty if the run fits, or simply needs more than there is."""
    lacking_bytes = estimate.required_bytes - estimate.budget_bytes
    if lacking_bytes <= 0:
        return ""

    growths = [note for note in notes if isinstance(note, Growth)]
    if largest := max(growths, key=_grown_bytes, default=None):
        share = _grown_bytes(largest) / estimate.peak_bytes
        if share >= DOMINANT_GROWTH_SHARE or (share >= NOTABLE_CAUSE_SHARE and _grown_bytes(largest) >= lacking_bytes):
            return as_main_cause(largest)
    for note in notes:
        if isinstance(note, LatePeak) and note.cause in ("hook", "growing_model"):
            return as_main_cause(note)
    return _other_processes(lacking_bytes, estimate, job)


def _grown_bytes(growth: Growth) -> int:
    return growth.device_bytes * growth.batches


def _other_processes(lacking_bytes: int, estimate: Figures, job: Job) -> str:
    target = job.target
    is_limited_by_free_memory = target.live and estimate.budget_bytes + target.outside_bytes >= target.total_bytes
    if target.gpu is None or not is_limited_by_free_memory:
        return ""
    # The driver gives only the sum, in which this process's context and NCCL's buffers have to be assumed.
    beyond_context_bytes = target.outside_bytes - context_bytes(target.gpu)
    others_bytes = beyond_context_bytes - (NCCL_BYTES if target.has_nccl else 0)
    if others_bytes < NOTABLE_CAUSE_SHARE * target.total_bytes:
        return ""
    # A run that alone would lack only some of the room that is kept to be safe would most likely finish alone.
    precaution_bytes = sum(estimate.overhead.get(term, 0) for term in _PRECAUTIONS)
    if beyond_context_bytes < lacking_bytes - precaution_bytes:
        return ""
    return held_by_others(target.outside_bytes, has_ranks=job.parallelism.world_size > 1)
