"""Shrink the optimizer's tensors to the part of each parameter that one rank updates."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from lightning_memsize.records.trace import Alloc, Block, Enter, Event, Free, Phase, Trace


def is_static(trace: Trace) -> bool:
    """Whether the trace holds no step. A failure alone does not say so, as that may be of validation only."""
    return not any(isinstance(event, Enter) for event in trace.events)


def with_local_optimizer(trace: Trace, local_bytes: Mapping[str, int]) -> Iterator[Event]:
    """The events, had the optimizer been given parameters of these sizes. Those left out keep their size."""
    parameters = {parameter.name: parameter for parameter in trace.parameters if parameter.name in local_bytes}
    # A temporary does not say which parameter it is for, but it has that parameter's shape.
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for event in trace.events:
        if isinstance(event, Alloc) and event.block.category == "parameters":
            parameter = parameters.get(event.block.name)
            if parameter and parameter.trainable:
                by_shape.setdefault(event.block.shape, []).append(parameter.name)
    for names in by_shape.values():
        names.sort(key=local_bytes.__getitem__, reverse=True)

    def resized(block: Block, name: str) -> Block:
        parameter = parameters[name]
        if block.size_bytes < parameter.numel:
            # Step counters and factored moments do not grow with the shard.
            return block
        return replace(block, size_bytes=block.size_bytes * local_bytes[name] // max(parameter.size_bytes, 1))

    phase = ""
    local: dict[Block, Block] = {}
    alive: Counter[tuple[str, tuple[int, ...]]] = Counter()
    for event in trace.events:
        if isinstance(event, Phase):
            phase = event.name
        elif isinstance(event, Alloc):
            block = event.block
            if block.category == "optimizer_state" and block.name in parameters:
                local[block] = resized(block, block.name)
            elif phase == "optimizer" and block.category == "temporaries" and block.shape in by_shape:
                # A foreach op makes one for each parameter in turn. A loop makes one at a time, so takes the largest.
                names = by_shape[block.shape]
                local[block] = resized(block, names[alive[block.name, block.shape] % len(names)])
                alive[block.name, block.shape] += 1
        if isinstance(event, Alloc | Free) and event.block in local:
            if isinstance(event, Free) and event.block.category == "temporaries":
                alive[event.block.name, event.block.shape] -= 1
            if local[event.block].size_bytes:
                yield type(event)(local[event.block])
        else:
            yield event
