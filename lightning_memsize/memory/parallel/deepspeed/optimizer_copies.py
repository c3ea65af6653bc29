"""How much memory an optimizer takes, as multiples of the parameter that it updates.

DeepSpeed gives the optimizer flat fp32 shards in place of the module's parameters, so the optimizer's blocks in the
trace have the wrong sizes. Only their proportions carry over.
"""

import math
from typing import NamedTuple

from lightning_memsize.memory.trace_reading import LiveBytes
from lightning_memsize.records.parallelism import Zero
from lightning_memsize.records.trace import SETUP, Alloc, Event, Free, Parameter, Phase, Trace


class OptimizerCopies(NamedTuple):
    """The numbers of tensors, each the size of a parameter, that an optimizer makes for that parameter."""

    moments: int
    """The number that it keeps from step to step."""
    temporaries: int
    """The number that its step has alive at once besides those."""


# The optimizers that a DeepSpeed config can name. Any other is taken to be like torch's Adam.
_CONFIGURED_OPTIMIZERS = {
    "adam": OptimizerCopies(moments=2, temporaries=0),
    "adamw": OptimizerCopies(moments=2, temporaries=0),
    "lion": OptimizerCopies(moments=1, temporaries=0),
}
_TORCH_ADAM = OptimizerCopies(moments=2, temporaries=1)


def optimizer_copies(trace: Trace, zero: Zero, trainable: list[Parameter]) -> OptimizerCopies:
    """Return the copies of the optimizer that the config builds, or else of the module's own. A guess adds a note."""
    if zero.optimizer is None:
        return _copies_in_trace(trace.events, trainable)
    if zero.optimizer in _CONFIGURED_OPTIMIZERS:
        return _CONFIGURED_OPTIMIZERS[zero.optimizer]
    trace.note("The optimizer in the DeepSpeed config is taken to use memory as torch's Adam does.")
    return _TORCH_ADAM


def _copies_in_trace(events: list[Event], trainable: list[Parameter]) -> OptimizerCopies:
    if not trainable:
        return OptimizerCopies(moments=0, temporaries=0)
    largest = max(trainable, key=lambda parameter: parameter.size_bytes)
    state_bytes = 0
    # The allocations of the step's temporaries, among all frees.
    temporary_events: list[Event] = []
    uses_foreach = False
    phase = SETUP
    for event in events:
        if isinstance(event, Phase):
            phase = event.name
        elif isinstance(event, Free):
            temporary_events.append(event)
        elif isinstance(event, Alloc):
            block = event.block
            if block.category == "optimizer_state" and block.name == largest.name:
                state_bytes += block.size_bytes
            elif block.category == "temporaries" and phase == "optimizer":
                temporary_events.append(event)
                if "foreach" in block.name:
                    uses_foreach = True
    temporaries = LiveBytes()
    temporaries.add(temporary_events)

    # A foreach op makes a temporary for every parameter at once. A loop is at its peak on the largest parameter.
    trainable_bytes = sum(parameter.size_bytes for parameter in trainable)
    updated_at_once_bytes = trainable_bytes if uses_foreach else largest.size_bytes
    return OptimizerCopies(
        moments=_count_copies(state_bytes, largest.size_bytes),
        temporaries=_count_copies(temporaries.peak_bytes, updated_at_once_bytes),
    )


def _count_copies(total_bytes: int, copy_bytes: int) -> int:
    """Return how many copies make up a total. A part of one counts as whole, but the few bytes of a counter do not."""
    return math.ceil(round(total_bytes / copy_bytes, 1))
