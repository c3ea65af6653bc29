"""Finding, in one device's trace, the gradients that a strategy keeps for longer."""

from lightning_memsize.records.trace import Block, Event, Free, GradientReady


def added_gradients(events: list[Event]) -> dict[int, Block]:
    """By the id of a GradientReady, the new gradient that was added to an earlier one and freed at once."""
    added, written, taken = {}, set(), set()
    for index, event in enumerate(events):
        if isinstance(event, GradientReady):
            near = (each.block for each in events[max(index - 2, 0) : index + 3] if type(each) is Free)
            alike = [block for block in near if block.size_bytes == event.parameter.size_bytes and block not in taken]
            if event.block in written and alike:
                added[id(event)] = alike[-1]
                taken.add(alike[-1])
            written.add(event.block)
    return added
