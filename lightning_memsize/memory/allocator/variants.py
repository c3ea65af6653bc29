"""The ways in which one trace may play out on a GPU, depending on timing and on what libraries choose to allocate."""

from dataclasses import replace
from typing import NamedTuple

from lightning_memsize.records.trace import Alloc, Event, Free, Retire, Section, Trace


class Variant(NamedTuple):
    """One way in which a run may go."""

    trace: Trace
    device_lags: bool = False
    """Whether the host runs through validation before the device has finished the last training batch."""


def variants_of(trace: Trace) -> list[Variant]:
    """Return the trace as it is, and then each other way that it may go. Any of them can fragment memory the most.

    A library may do without its workspace, and another stream or thread may let go of a block at once, or late.
    """
    variants = [Variant(trace)]
    without_workspaces = [event for event in trace.events if not _is_optional(event)]
    # Optional blocks at the very end of the trace do not make a variant, since no event there changes its place.
    if any(kept is not original for kept, original in zip(without_workspaces, trace.events, strict=False)):
        variants.append(Variant(replace(trace, events=without_workspaces)))

    if any(type(event) is Retire for event in trace.events):
        # Each of these blocks is then freed twice, and `sections_of` drops the second Free.
        freed_at_once = [Free(event.block) if type(event) is Retire else event for event in trace.events]
        variants.append(Variant(replace(trace, events=freed_at_once)))
        has_inference = any(type(event) is Section and event.name == "inference" for event in trace.events)
        if has_inference:
            variants.append(Variant(trace, device_lags=True))
    return variants


def _is_optional(event: Event) -> bool:
    return isinstance(event, (Alloc, Free)) and event.block.optional
