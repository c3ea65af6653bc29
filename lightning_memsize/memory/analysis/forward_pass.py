"""The one forward pass of a trace that the per-layer table and the rules of thumb describe."""

from dataclasses import dataclass, field

from lightning_memsize.records.trace import SETUP, Alloc, Block, Enter, Exit, Free, Phase, Section, Step, Trace

_INFERENCE = ("validation", "test", "predict")
# The batch, a cuBLAS workspace or a replaced buffer may also outlive forward, but not for backward's sake.
_MADE_BY_FORWARD = ("activations", "temporaries")


@dataclass
class ForwardPass:
    events: list[Enter | Exit | Alloc] = field(default_factory=list)
    kept: set[Block] = field(default_factory=set)
    """Allocated by this pass and still alive when a backward pass starts."""
    trains: bool = False


def steady_forward(trace: Trace) -> ForwardPass:
    """The last steady training batch's forward work, or else the first loader's inference pass.

    Under manual optimization a batch may go forward and backward several times, and all of them count.
    """
    passes: list[ForwardPass] = []
    alive: set[Block] = set()
    phase, steady = SETUP, False
    recomputing = 0
    for event in trace.events:
        if isinstance(event, Step):
            steady = event.steady
            passes.append(ForwardPass())
            alive.clear()
        elif isinstance(event, Section):
            steady = False
        elif isinstance(event, Phase):
            phase = event.name
            if steady and phase == "backward":
                passes[-1].kept |= alive
                alive.clear()
        elif isinstance(event, Free):
            alive.discard(event.block)
        elif not steady or not isinstance(event, Enter | Exit | Alloc):
            continue
        elif phase != "forward" and phase not in _INFERENCE:
            # The root's outermost call is the whole step, which ends after forward does. Recomputation is left out.
            if isinstance(event, Exit) and not event.module and not recomputing:
                passes[-1].events.append(event)
            elif isinstance(event, Enter | Exit) and not event.module:
                recomputing += 1 if isinstance(event, Enter) else -1
        else:
            passes[-1].events.append(event)
            if phase == "forward":
                passes[-1].trains = True
                if isinstance(event, Alloc) and event.block.category in _MADE_BY_FORWARD:
                    alive.add(event.block)
    candidates = [one for one in reversed(passes) if one.trains] or [one for one in passes if one.events]
    return candidates[0] if candidates else ForwardPass()
