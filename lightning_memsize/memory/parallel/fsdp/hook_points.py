"""Finding the points in a trace at which FSDP's hooks would fire for each unit."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from lightning_memsize.memory.trace_reading import spans_of
from lightning_memsize.records.trace import Backward, Enter, Event, Exit, Free, FsdpUnit, GradientReady, Phase

HookKind = Literal["pre_forward", "post_forward", "recompute", "pre_backward", "post_backward"]


class UnitHook(NamedTuple):
    """The point at which one of FSDP's hooks fires for a unit."""

    kind: HookKind
    unit: FsdpUnit


class EndOfBackward(NamedTuple):
    """The point at which autograd runs FSDP's final callback."""

    unfinished: list[FsdpUnit]
    """The units that backward worked on to the very end, innermost first. No "post_backward" has come for them."""


class HookFinder:
    """Inserts FSDP's hooks among the events of a single device.

    A unit's forward hooks follow the Enter and the Exit of its modules. Its "pre_backward" follows the first Backward
    inside it, and its "post_backward" comes once autograd has left it for the last time. For a root with the units a
    and b, one batch becomes:

        Enter root, pre_forward root
        Enter a, pre_forward a, Exit a, post_forward a, and the same for b
        Exit root, post_forward root
        Backward b, pre_backward root, pre_backward b, GradientReady
        post_backward b, Backward a, pre_backward a, GradientReady
        EndOfBackward with a and the root

    With `step_is_forward`, the root's forward is the whole step up to backward, as Lightning arranges for FSDP1. A unit
    in `prefetched_by` entered the autograd graph before the unit that prefetched it ran, so backward leaves it later.
    """

    def __init__(
        self, units: list[FsdpUnit], *, step_is_forward: bool, prefetched_by: dict[FsdpUnit, FsdpUnit]
    ) -> None:
        self._units = units
        self._step_is_forward = step_is_forward
        self._prefetched_by = prefetched_by
        self._unit_by_module: dict[str, FsdpUnit] = {}
        self._unit_by_parameter: dict[str, FsdpUnit] = {}
        for unit in units:
            self._unit_by_module.update(dict.fromkeys(unit.modules, unit))
            self._unit_by_parameter.update(dict.fromkeys(unit.shapes, unit))
        self._enclosing_units_cache: dict[str, tuple[FsdpUnit, ...]] = {}

        self._root = self._unit_by_module.get("")
        # The trace enters the root for the step, which spans backward too, and again for any call of its forward.
        self._open_root_calls = 0
        self._root_is_in_forward = False

    def with_hooks(self, events: list[Event]) -> Iterator[Event | UnitHook | EndOfBackward]:
        """Yield the events, with the hooks between them."""
        phase = None
        for part in _cut_at_steps_and_phases(events):
            if isinstance(part[0], Phase):
                phase = part[0].name
            autograd_positions = [
                position for position, event in enumerate(part) if isinstance(event, (Backward, GradientReady))
            ]
            if not autograd_positions:
                yield from self._forward(part)
                continue
            start = autograd_positions[0]
            # A bare `loss.backward()` or `autograd.grad` runs inside another phase, which then goes on.
            end = len(part) if phase == "backward" else autograd_positions[-1] + 1
            yield from self._forward(part[:start])
            yield from self._end_root_forward()
            yield from self._backward(_with_frees_first(part[start:end]))
            yield from self._forward(part[end:])

    def _forward(self, events: list[Event]) -> Iterator[Event | UnitHook]:
        for event in events:
            yield event
            if not isinstance(event, (Enter, Exit)):
                continue
            unit = self._unit_by_module.get(event.module)
            if unit is None:
                continue
            if unit is self._root:
                yield from self._root_hooks(event, unit)
            elif isinstance(event, Enter) and event.module == unit.modules[0]:
                yield UnitHook("pre_forward", unit)
            elif isinstance(event, Exit) and event.module == unit.modules[-1]:
                yield UnitHook("post_forward", unit)

    def _root_hooks(self, event: Enter | Exit, root: FsdpUnit) -> Iterator[UnitHook]:
        if isinstance(event, Enter):
            self._open_root_calls += 1
            if not self._root_is_in_forward:
                self._root_is_in_forward = True
                yield UnitHook("pre_forward", root)
        else:
            self._open_root_calls -= 1
            step_goes_on = self._open_root_calls != 0
            if not (self._step_is_forward and step_goes_on):
                yield from self._end_root_forward()

    def _end_root_forward(self) -> Iterator[UnitHook]:
        if self._root is not None and self._root_is_in_forward:
            self._root_is_in_forward = False
            yield UnitHook("post_forward", self._root)

    def _backward(self, events: list[Event]) -> Iterator[Event | UnitHook | EndOfBackward]:
        finished_before = self._finished_units_by_position(events)
        started: set[FsdpUnit] = set()
        for position, event in enumerate(events):
            for unit in finished_before.get(position, ()):
                yield UnitHook("post_backward", unit)
            yield event
            if isinstance(event, Backward):
                starting = [unit for unit in self._enclosing_units(event.module) if unit not in started]
                started.update(starting)
                for unit in starting:
                    yield UnitHook("pre_backward", unit)
            elif isinstance(event, Enter) and event.module in self._unit_by_module:
                yield UnitHook("recompute", self._unit_by_module[event.module])
        yield EndOfBackward(finished_before.get(len(events), []))

    def _finished_units_by_position(self, events: list[Event]) -> dict[int, list[FsdpUnit]]:
        """Return, by position in one backward pass, the units that finish just before that event, innermost first.

        A unit finishes at the first Backward after both its own last work and its last gradient.
        """
        finish_positions: dict[FsdpUnit, int] = {}
        next_backward = len(events)
        for position in reversed(range(len(events))):
            event = events[position]
            if isinstance(event, Backward):
                for unit in self._enclosing_units(event.module):
                    finish_positions.setdefault(unit, next_backward)
                next_backward = position
            elif isinstance(event, GradientReady) and event.parameter.name in self._unit_by_parameter:
                finish_positions.setdefault(self._unit_by_parameter[event.parameter.name], next_backward)
        if self._root is not None:
            finish_positions[self._root] = len(events)

        units_by_position: dict[int, list[FsdpUnit]] = {}
        for unit in self._units:
            if unit not in finish_positions:
                continue
            position = finish_positions[unit]
            prefetcher = self._prefetched_by.get(unit)
            if prefetcher in finish_positions:
                position = max(position, finish_positions[prefetcher])
            units_by_position.setdefault(position, []).append(unit)
        return units_by_position

    def _enclosing_units(self, module: str) -> tuple[FsdpUnit, ...]:
        """Return the units of a module and of its parents, outermost first."""
        units = self._enclosing_units_cache.get(module)
        if units is None:
            units = ()
            if module:
                parent, _, _ = module.rpartition(".")
                units = self._enclosing_units(parent)
            if module in self._unit_by_module:
                units = (*units, self._unit_by_module[module])
            self._enclosing_units_cache[module] = units
        return units


def _cut_at_steps_and_phases(events: list[Event]) -> Iterator[list[Event]]:
    """Yield the events in parts that are never empty, starting a new part at each Section, Step and Phase."""
    for span in spans_of(events):
        part: list[Event] = []
        for event in events[span.start : span.end]:
            if type(event) is Phase and part:
                yield part
                part = []
            part.append(event)
        if part:
            yield part


def _with_frees_first(events: list[Event]) -> list[Event]:
    """Return the events with each GradientReady moved past the frees that follow it, up to any free of a `.grad`.

    Among those frees is that of a new gradient which has just been added to an older one.
    """
    reordered: list[Event] = []
    waiting: list[Event] = []
    for event in events:
        if isinstance(event, GradientReady):
            waiting.append(event)
            continue
        goes_first = isinstance(event, Free) and event.block.category != "gradients"
        if not goes_first:
            reordered += waiting
            waiting = []
        reordered.append(event)
    return reordered + waiting
