"""Finding, in one device's trace, the gradients that a strategy keeps for longer than that device does."""

from lightning_memsize.records.trace import Block, Event, Free, GradientReady

# The Free of a gradient that was added to another lies within this many events of the GradientReady.
_NEARBY_EVENTS = 2


def added_gradients(events: list[Event]) -> dict[int, Block]:
    """Return each new gradient that was added to an existing `.grad` and freed at once, as under gradient accumulation.

    The trace does not mark such a gradient, so it is taken to be the last block of the parameter's size that is freed
    near the GradientReady. The keys are the `id` of those events, since those of successive batches compare equal.
    """
    added: dict[int, Block] = {}
    existing_gradients: set[Block | None] = set()
    matched: set[Block] = set()
    for position, event in enumerate(events):
        if not isinstance(event, GradientReady):
            continue
        if event.block not in existing_gradients:
            existing_gradients.add(event.block)
            continue
        nearby = events[max(position - _NEARBY_EVENTS, 0) : position + _NEARBY_EVENTS + 1]
        freed_blocks = [neighbour.block for neighbour in nearby if type(neighbour) is Free]
        for block in reversed(freed_blocks):
            if block.size_bytes == event.parameter.size_bytes and block not in matched:
                added[id(event)] = block
                matched.add(block)
                break
    return added
