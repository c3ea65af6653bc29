"""Find the points in a trace at which FSDP's hooks would fire for each unit."""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

from lightning_memsize.records.trace import (
    Backward,
    Enter,
    Event,
    Exit,
    Free,
    FsdpUnit,
    GradientReady,
    Phase,
    Section,
    Step,
)


class Hook(NamedTuple):
    name: Literal["pre_forward", "post_forward", "recompute", "pre_backward", "post_backward"]
    unit: FsdpUnit


class EndOfBackward(NamedTuple):
    unfinished: list[FsdpUnit]
    """The units that backward worked on to the very end, innermost first."""


def with_hooks(
    events: list[Event], units: list[FsdpUnit], *, step_is_forward: bool, prefetched_by: dict[FsdpUnit, FsdpUnit]
) -> Iterator[Event | Hook | EndOfBackward]:
    """With `step_is_forward`, the root's forward is the whole step, as Lightning arranges for FSDP1.

    A unit in `prefetched_by` entered the autograd graph before that other unit ran, so backward leaves it later.
    """
    by_module = {module: unit for unit in units for module in unit.modules}
    by_parameter = {name: unit for unit in units for name in unit.shapes}
    rank = {unit: index for index, unit in enumerate(units)}
    root = by_module.get("")
    # The trace enters the root for the step, which spans backward too, and again for any call of its forward.
    root_depth, root_runs = 0, False

    def leave_root() -> Iterator[Hook]:
        nonlocal root_runs
        if root and root_runs:
            root_runs = False
            yield Hook("post_forward", root)

    @cache
    def around(module: str) -> tuple[FsdpUnit, ...]:
        outer = around(module.rpartition(".")[0]) if module else ()
        return (*outer, by_module[module]) if module in by_module else outer

    def forward(part: list[Event]) -> Iterator[Event | Hook]:
        nonlocal root_depth, root_runs
        for event in part:
            yield event
            if not isinstance(event, Enter | Exit) or (unit := by_module.get(event.module)) is None:
                continue
            if unit is not root:
                if event.module == unit.modules[0 if isinstance(event, Enter) else -1]:
                    yield Hook("pre_forward" if isinstance(event, Enter) else "post_forward", unit)
            elif isinstance(event, Enter):
                root_depth += 1
                if not root_runs:
                    root_runs = True
                    yield Hook("pre_forward", unit)
            else:
                root_depth -= 1
                if not (step_is_forward and root_depth):
                    yield from leave_root()

    def backward(part: list[Event]) -> Iterator[Event | Hook | EndOfBackward]:
        # A unit is done when autograd leaves it for the last time, with all its gradients written.
        done_before: dict[FsdpUnit, int] = {}
        upcoming = len(part)
        for index, event in reversed(list(enumerate(part))):
            if isinstance(event, Backward):
                for unit in around(event.module):
                    done_before.setdefault(unit, upcoming)
                upcoming = index
            elif isinstance(event, GradientReady) and event.parameter.name in by_parameter:
                done_before.setdefault(by_parameter[event.parameter.name], upcoming)
        done: dict[int, list[FsdpUnit]] = {}
        if root:
            done_before[root] = len(part)
        for unit in sorted(done_before, key=rank.__getitem__):
            index = max(done_before[unit], done_before.get(prefetched_by.get(unit, unit), 0))
            done.setdefault(index, []).append(unit)
        started: set[FsdpUnit] = set()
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
    starts = [index for index, event in enumerate(events) if index == 0 or isinstance(event, Phase | Step | Section)]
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
        yield from leave_root()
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
