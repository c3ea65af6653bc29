"""The ways in which one trace may play out on a GPU, depending on timing and on what libraries choose to allocate."""

from dataclasses import replace
from typing import NamedTuple

from lightning_memsize.records.trace import Alloc, Block, Event, Free, Retire, Section, Trace


class Variant(NamedTuple):
    """One way in which a run may go."""

    trace: Trace
    device_lags: bool = False
    """Whether the host runs through validation before the device has finished the last training batch."""


def variants_of(trace: Trace) -> list[Variant]:
    """Return the trace as it is, and then each other way that it may go. Any of them can fragment memory the most.

    A library may settle for a smaller workspace, and another stream or thread may let go of a block at once, or late.
    """
    variants = [Variant(trace)]
    # Blocks at the very end of the trace do not make a variant, since no event there changes its place.
    last_fixed = max((at for at, event in enumerate(trace.events) if not _has_fallback(event)), default=0)
    if any(map(_has_fallback, trace.events[:last_fixed])):
        variants.append(Variant(replace(trace, events=_with_least_workspaces(trace.events))))

    if any(type(event) is Retire for event in trace.events):
        # Each of these blocks is then freed twice, and `sections_of` drops the second Free.
        freed_at_once = [Free(event.block) if type(event) is Retire else event for event in trace.events]
        variants.append(Variant(replace(trace, events=freed_at_once)))
        has_inference = any(type(event) is Section and event.name == "inference" for event in trace.events)
        if has_inference:
            variants.append(Variant(trace, device_lags=True))
    return variants


def _has_fallback(event: Event) -> bool:
    return isinstance(event, (Alloc, Free)) and bool(event.block.fallback_bytes)


def _with_least_workspaces(events: list[Event]) -> list[Event]:
    """Return the events as they are once each block has fallen back to its least size, or to nothing."""
    least_blocks: dict[Block, Block] = {}
    new_events = []
    for event in events:
        if not isinstance(event, (Alloc, Free)) or not event.block.fallback_bytes:
            new_events.append(event)
        elif event.block.least_bytes > 0:
            block = event.block
            if block not in least_blocks:
                least_blocks[block] = replace(block, size_bytes=block.least_bytes, fallback_bytes=(block.least_bytes,))
            new_events.append(type(event)(least_blocks[block]))
    return new_events
