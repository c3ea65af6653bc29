"""Shrinking the optimizer's tensors to the part of each parameter that one rank updates."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from lightning_memsize.records.trace import SETUP, Alloc, Block, Event, Free, Parameter, Phase, Trace

_Shape = tuple[int, ...]


def with_local_optimizer(trace: Trace, local_bytes: Mapping[str, int]) -> list[Event]:
    """Return the trace's events as they would be if the optimizer had been given parameters of these sizes.

    `local_bytes` is keyed by the parameters' names. The optimizer's tensors for any other parameter keep their size.
    """
    parameters = {parameter.name: parameter for parameter in trace.parameters if parameter.name in local_bytes}
    # A temporary does not say which parameter it is for, but it has that parameter's shape.
    names_by_shape = _trainable_names_by_shape(trace, parameters, local_bytes)
    # The number of the optimizer's temporaries that are alive, by their op and shape.
    live_temporaries: Counter[tuple[str, _Shape]] = Counter()
    local_blocks: dict[Block, Block] = {}

    events: list[Event] = []
    phase = SETUP
    for event in trace.events:
        if isinstance(event, Phase):
            phase = event.name
        elif isinstance(event, Alloc):
            block = event.block
            if block.category == "optimizer_state" and block.name in parameters:
                local_blocks[block] = _resized(block, parameters[block.name], local_bytes)
            elif phase == "optimizer" and block.category == "temporaries" and block.shape in names_by_shape:
                # A foreach op makes one for each parameter in turn. A loop makes one at a time, so takes the largest.
                names = names_by_shape[block.shape]
                name = names[live_temporaries[block.name, block.shape] % len(names)]
                live_temporaries[block.name, block.shape] += 1
                local_blocks[block] = _resized(block, parameters[name], local_bytes)
        elif isinstance(event, Free) and event.block in local_blocks and event.block.category == "temporaries":
            live_temporaries[event.block.name, event.block.shape] -= 1

        if isinstance(event, (Alloc, Free)) and event.block in local_blocks:
            local_block = local_blocks[event.block]
            if local_block.size_bytes:
                events.append(event._replace(block=local_block))
        else:
            events.append(event)
    return events


def _trainable_names_by_shape(
    trace: Trace, parameters: dict[str, Parameter], local_bytes: Mapping[str, int]
) -> dict[_Shape, list[str]]:
    """Return the names of the trainable ones among these parameters, by shape, with the largest local part first."""
    names_by_shape: dict[_Shape, list[str]] = {}
    for event in trace.events:
        if isinstance(event, Alloc) and event.block.category == "parameters":
            parameter = parameters.get(event.block.name)
            if parameter is not None and parameter.trainable:
                names_by_shape.setdefault(event.block.shape, []).append(parameter.name)
    for names in names_by_shape.values():
        names.sort(key=lambda name: local_bytes[name], reverse=True)
    return names_by_shape


def _resized(block: Block, parameter: Parameter, local_bytes: Mapping[str, int]) -> Block:
    """Return one of the optimizer's blocks for a parameter, scaled to the rank's part of that parameter."""
    if block.size_bytes < parameter.numel:
        # Step counters and factored moments do not grow with the shard.
        return block
    return replace(block, size_bytes=block.size_bytes * local_bytes[parameter.name] // max(parameter.size_bytes, 1))
