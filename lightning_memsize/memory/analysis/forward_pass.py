"""The one forward pass of a trace that the per-layer table and the rules of thumb describe."""

from dataclasses import dataclass, field

from lightning_memsize.memory.trace_reading import spans_of
from lightning_memsize.records.trace import SETUP, Alloc, Block, Enter, Event, Exit, Free, Phase, Trace

_FORWARD_PHASES = ("forward", "validation", "test", "predict")
# The batch, a cuBLAS workspace or a replaced buffer may also outlive forward, but not for backward's sake.
_CATEGORIES_KEPT_FOR_BACKWARD = ("activations", "temporaries")


@dataclass
class ForwardPass:
    """The module calls and allocations of one batch's forward work."""

    events: list[Enter | Exit | Alloc] = field(default_factory=list)
    kept: set[Block] = field(default_factory=set)
    """The blocks that this pass allocates, and that are still alive when a backward pass starts."""
    is_training: bool = False


def steady_forward(trace: Trace) -> ForwardPass:
    """Return the forward work of the last steady training batch, or else that of the first inference loader.

    Under manual optimization a batch may go forward and backward several times, and all of those count. A trace with no
    such work gives an empty pass.
    """
    reader = _ForwardReader()
    passes = []
    for span in spans_of(trace.events):
        events = trace.events[span.start : span.end]
        if span.step is not None and span.step.steady:
            passes.append(reader.read(events))
        else:
            reader.skip(events)

    for forward in reversed(passes):
        if forward.is_training:
            return forward
    for forward in passes:
        if forward.events:
            return forward
    return ForwardPass()


class _ForwardReader:
    """Picks the forward work out of one batch after another. A phase lasts until the next, even across batches."""

    def __init__(self) -> None:
        self._phase = SETUP
        # The number of open calls of the root that began outside forward, as recomputation makes them.
        self._open_recomputations = 0

    def skip(self, events: list[Event]) -> None:
        """Pass over events, noting only the phase that they end in."""
        for event in events:
            if type(event) is Phase:
                self._phase = event.name

    def read(self, events: list[Event]) -> ForwardPass:
        """Return the forward work among the events of one batch."""
        forward = ForwardPass()
        alive: set[Block] = set()
        for event in events:
            if isinstance(event, Phase):
                self._phase = event.name
                if event.name == "backward":
                    forward.kept |= alive
                    alive.clear()
            elif isinstance(event, Free):
                alive.discard(event.block)
            elif not isinstance(event, (Enter, Exit, Alloc)):
                continue
            elif self._phase in _FORWARD_PHASES:
                forward.events.append(event)
                if self._phase == "forward":
                    forward.is_training = True
                    if isinstance(event, Alloc) and event.block.category in _CATEGORIES_KEPT_FOR_BACKWARD:
                        alive.add(event.block)
            elif not isinstance(event, Alloc) and event.module == "":
                self._follow_root_outside_forward(event, forward)
        return forward

    def _follow_root_outside_forward(self, event: Enter | Exit, forward: ForwardPass) -> None:
        """Keep the Exit of the root's outermost call, which is the whole step and so ends after forward does."""
        if isinstance(event, Enter):
            self._open_recomputations += 1
        elif self._open_recomputations:
            self._open_recomputations -= 1
        else:
            forward.events.append(event)
