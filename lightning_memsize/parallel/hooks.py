"""Find the points in a trace at which FSDP's hooks would fire for each unit."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

from lightning_memsize.trace import Backward, Enter, Event, Exit, Free, GradientReady, Phase, Step, Unit


class Hook(NamedTuple):
    name: Literal["pre_forward", "post_forward", "recompute", "pre_backward", "post_backward"]
    unit: Unit


class EndOfBackward(NamedTuple):
    unfinished: list[Unit]
    """The units that backward worked on to the very end, innermost first."""


def with_hooks(events: list[Event], units: list[Unit], root: Unit | None) -> Iterator[Event | Hook | EndOfBackward]:
    """`root` is a unit that is entered by the step itself, as Lightning arranges for FSDP1, not by a forward call."""
    by_module = {module: unit for unit in units for module in unit.modules}
    by_parameter = {name: unit for unit in units for name in unit.shapes}
    rank = {unit: index for index, unit in enumerate(units)}

    @cache
    def around(module: str) -> tuple[Unit, ...]:
        outer = around(module.rpartition(".")[0]) if module else ()
        return (*outer, by_module[module]) if module in by_module else outer

    def forward(part: list[Event]) -> Iterator[Event | Hook]:
        for event in part:
            unit = by_module.get(event.module) if isinstance(event, Enter | Exit) else None
            if isinstance(event, Exit) and unit and unit is not root and event.module == unit.modules[-1]:
                yield Hook("post_forward", unit)
            yield event
            if isinstance(event, Enter) and unit and unit is not root and event.module == unit.modules[0]:
                yield Hook("pre_forward", unit)
            elif isinstance(event, Step) and root:
                yield Hook("pre_forward", root)

    def backward(part: list[Event]) -> Iterator[Event | Hook | EndOfBackward]:
        # A unit is done when autograd leaves it for the last time, with all its gradients written.
        done_before: dict[Unit, int] = {}
        upcoming = len(part)
        for index, event in reversed(list(enumerate(part))):
            if isinstance(event, Backward):
                for unit in around(event.module):
                    done_before.setdefault(unit, upcoming)
                upcoming = index
            elif isinstance(event, GradientReady) and event.parameter.name in by_parameter:
                done_before.setdefault(by_parameter[event.parameter.name], upcoming)
        done: dict[int, list[Unit]] = {}
        for unit in sorted(done_before, key=rank.__getitem__):
            done.setdefault(len(part) if unit is root else done_before[unit], []).append(unit)
        started: set[Unit] = set()
        for index, event in enumerate(part):
            yield from (Hook("post_backward", unit) for unit in done.get(index, ()))
            yield event
            if isinstance(event, Backward):
                yield from (Hook("pre_backward", unit) for unit in around(event.module) if unit not in started)
                started.update(around(event.module))
            elif isinstance(event, Enter) and event.module in by_module:
                yield Hook("recompute", by_module[event.module])
        yield EndOfBackward(done.get(len(part), []))

    phase = ""
    starts = [index for index, event in enumerate(events) if index == 0 or isinstance(event, Phase | Step)]
    for start, stop in pairwise([*starts, len(events)]):
        part = events[start:stop]
        phase = part[0].name if isinstance(part[0], Phase) else phase
        marks = [index for index, event in enumerate(part) if isinstance(event, Backward | GradientReady)]
        if not marks:
            yield from forward(part)
            continue
        # A bare `loss.backward()` or `autograd.grad` runs inside another phase.
        end = len(part) if phase == "backward" else marks[-1] + 1
        yield from forward(part[: marks[0]])
        if root:
            yield Hook("post_forward", root)
        yield from backward(_frees_first(part[marks[0] : end]))
        yield from forward(part[end:])


def _frees_first(events: list[Event]) -> list[Event]:
    """Move each GradientReady past the frees that follow it, among them the gradient just added to an older one."""
    ordered: list[Event] = []
    waiting: list[Event] = []
    for event in events:
        if isinstance(event, GradientReady):
            waiting.append(event)
            continue
        if not isinstance(event, Free) or event.block.category == "gradients":
            ordered += waiting
            waiting = []
        ordered.append(event)
    return ordered + waiting
