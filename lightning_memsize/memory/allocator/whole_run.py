"""A whole run for the allocator to replay, put together from the few steps that were rehearsed.

What the allocator can reuse depends on everything that it was asked for before. So the steps come in their real order:
the sanity check, training, a short last batch, validation, and the next epoch.
"""

import itertools
import math
import operator
import random
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_memsize.memory.allocator.allocation_order import AllocationOrder
from lightning_memsize.memory.allocator.caching import segment_bytes
from lightning_memsize.records.schedule import EpochProfile, RunSchedule
from lightning_memsize.records.trace import (
    Alloc,
    Block,
    EmptyCache,
    Event,
    Free,
    NeedsWorkspace,
    Phase,
    Retire,
    Section,
    Step,
    Trace,
)

# Batches that are alike soon repeat one pattern in the allocator, so this many of them stand for any more.
_MOST_EPOCHS, _MOST_STEPS, _MOST_REPEATS = 3, 4, 2
_MOST_STAGES = 5
# Each run has about this many allocations and frees, which bounds the time for a large model.
_CHANGES = 40_000
_SHRINKING = ("activations", "inputs")


class _Piece(NamedTuple):
    """The allocations and frees of one batch, or of what lies between two."""

    step: Step | None
    events: list[Event]


class WholeRun(AllocationOrder):
    """A schedule that grows by pieces, each of which may be played many times and in any order."""

    def __init__(self, lasting: dict[Block, Any], exponents: dict[Any, float]) -> None:
        super().__init__(Trace())
        self._lasting, self._exponents = lasting, exponents
        self._held: defaultdict[Any, deque[int]] = defaultdict(deque)

    def play(self, piece: _Piece, share: float = 1.0, *, update: bool = True) -> None:
        """Without `update`, leave out the optimizer's step."""
        blocks, changes, held = self.blocks, self.changes, self._held
        allocates = True
        # By the time that one is freed, its key may be held by the block that replaces it.
        retired: dict[Block, int | None] = {}
        for event in piece.events:
            if isinstance(event, Phase):
                allocates = update or event.name != "optimizer"
            elif isinstance(event, EmptyCache):
                changes.append(None)
            elif isinstance(event, Retire):
                indices = held[self._lasting.get(event.block, event.block)]
                index = retired[event.block] = indices.popleft() if indices else None
                if event.reclaimable and index is not None:
                    self.retirements.append((len(changes), index))
            elif type(event) is Free and event.block in retired:
                if (index := retired.pop(event.block)) is not None:
                    changes.append(~index)
            elif isinstance(event, Alloc | Free | NeedsWorkspace):
                block = event.block
                key = self._lasting.get(block, block)
                if type(event) is Free:
                    if held[key]:
                        changes.append(~held[key].popleft())
                # A block that is its own key and is still held is one that a run makes only once.
                elif allocates and not (key is block and held[key]):
                    held[key].append(len(blocks))
                    changes.append(len(blocks))
                    blocks.append(_packed(block) if block.unit_bytes else self._shrunk(block, share))

    def hold_back(self) -> list[int]:
        """Take back the latest frees of retired blocks, for the caller to put in later."""
        retired = {~index for _, index in self.retirements}
        frees: list[int] = []
        while self.changes and (change := self.changes[-1]) is not None and change < 0:
            frees.append(change)
            self.changes.pop()
        self.changes += [change for change in frees if change not in retired]
        self.retirements = [(min(at, len(self.changes)), index) for at, index in self.retirements]
        return [change for change in frees if change in retired]

    def _shrunk(self, block: Block, share: float) -> Block:
        exponent = share != 1 and self._exponents.get((*_origin(block), block.size_bytes), block.category in _SHRINKING)
        if not exponent:
            return block
        size_bytes = max(round(block.size_bytes * share**exponent), 1)
        return Block(size_bytes, block.category, stream=block.stream, optional=block.optional)


def _packed(block: Block) -> Block:
    """The segments that its many small blocks would fill."""
    segment = segment_bytes(block.unit_bytes)
    count = math.ceil(block.size_bytes // block.unit_bytes / (segment // block.unit_bytes))
    return replace(block, size_bytes=count * segment)


class Variant(NamedTuple):
    trace: Trace
    lags: bool = False
    """The host runs through validation before the device has finished the last training batch."""


def variants_of(trace: Trace) -> Iterator[Variant]:
    """The trace, and each other way that it may go. Any of them can leave the worst gaps.

    A library may do without its workspace, and another stream or thread may let go of a block at once, or late.
    """
    yield Variant(trace)
    for keep in (_unless_optional, _freed_at_once):
        events = [kept for event in trace.events if (kept := keep(event)) is not None]
        if any(map(operator.is_not, events, trace.events)):
            yield Variant(replace(trace, events=events))
    if Section("inference") in trace.events and any(type(event) is Retire for event in trace.events):
        yield Variant(trace, lags=True)


def _unless_optional(event: Event) -> Event | None:
    return None if isinstance(event, Alloc | Free) and event.block.optional else event


def _freed_at_once(event: Event) -> Event:
    return Free(event.block) if type(event) is Retire else event


def whole_run(variant: Variant, schedule: RunSchedule, before: Sequence[Event] = (), draw: int = 0) -> WholeRun:
    """The run, after the events that came `before` it. If its batches vary at random, each `draw` differs."""
    sections = _sections(variant.trace.events)
    setup, *training = sections["training"]
    clearing, *inference = sections.get("inference", [_Piece(None, [])])
    epochs = [*schedule.inference, *[EpochProfile()] * (len(inference) - len(schedule.inference))]
    steady = [piece for piece in training if piece.step and piece.step.steady]
    exponents = _exponents(steady, sections.get("smaller training", []), schedule.training.smaller_share)
    exponents |= _exponents(steady, [_Piece(None, variant.trace.least_events)], schedule.training.least_share)
    for piece, smaller, epoch in zip(inference, sections.get("smaller inference", [])[1:], epochs, strict=False):
        exponents |= _exponents([piece], [smaller], epoch.smaller_share)
    inference_end, epoch_end = (sections.get(name, []) for name in ("inference end", "epoch end"))
    every_piece = [setup, *training, clearing, *inference, *inference_end, *epoch_end]
    lasting = _lasting(every_piece, [*steady, clearing, *inference])
    affordable = _CHANGES // max(sum(len(piece.events) for piece in steady or inference), 1)

    def evaluate(run: WholeRun, draws: list[Iterator[float]], most: float = math.inf) -> None:
        run.play(clearing)
        late = run.hold_back() if variant.lags else []
        for piece, epoch, shares in zip(inference, epochs, draws, strict=False):
            batches = epoch.batches or _MOST_REPEATS
            limit = max(affordable // (_MOST_EPOCHS * 2 if steady else 1), 2) if epoch.shares else _MOST_REPEATS + 1
            count = int(min(batches, most, limit))
            for index in range(count):
                run.play(piece, next(shares) * (epoch.last_share if index == count - 1 and batches <= most else 1))
        for piece in inference_end:
            run.play(piece)
        run.changes += late

    run = WholeRun(lasting, exponents)
    shares, *draws = (_shares(epoch, draw) for epoch in (schedule.training, *epochs))
    # Lightning empties the cache once the strategy is set up. One that does more after that marks the place.
    emptying = [] if any(isinstance(event, EmptyCache) for event in setup.events) else [EmptyCache()]
    run.play(_Piece(None, [*before, *setup.events, *emptying]))
    if schedule.sanity_batches or not training:
        evaluate(run, draws, schedule.sanity_batches if training else math.inf)
    cycles = itertools.chain([training[: len(training) - len(steady)] or steady], itertools.repeat(steady))
    for steps in _epochs(schedule, affordable, bool(inference)) if training else ():
        for batches, last_share in steps:
            _optimizer_step(run, next(cycles), batches, shares, last_share)
        evaluate(run, draws)
        for piece in epoch_end:
            run.play(piece)
    return run


def _epochs(schedule: RunSchedule, affordable: int, validates: bool) -> Iterator[list[tuple[int, float]]]:
    """For each epoch, its optimizer steps: how many batches each has, and the share of the last of them."""
    epoch, accumulate = schedule.training, schedule.accumulate
    count = min(schedule.epochs or _MOST_EPOCHS, _MOST_EPOCHS if affordable >= _MOST_EPOCHS * 2 else 2)
    count = count if validates or epoch.last_share < 1 else 1
    most = max(affordable // count, 2 if count > 1 else 3)
    most = most if epoch.varies else min(most, _MOST_STEPS * _MOST_EPOCHS // count)
    full, rest = divmod((epoch.batches or most * accumulate) - 1, accumulate)
    steps = [(accumulate, 1.0)] * min(full, most - 1) + [(rest + 1, epoch.last_share)]
    # The rehearsed steps are always played, however short the run is.
    steps = steps if len(steps) * count > 1 else steps * 2
    left = max(schedule.steps or count * (full + 2), 2)
    for _ in range(count):
        yield steps if left > full else [(accumulate, 1.0)] * min(left, most)
        if (left := left - full - 1) <= 0:
            return


def _optimizer_step(
    run: WholeRun, pieces: list[_Piece], batches: int, shares: Iterator[float], last_share: float
) -> None:
    """Under accumulation the pieces are the first batch, perhaps one from the middle, and the last."""
    *earlier, last = pieces
    middle = earlier.pop() if len(earlier) > 1 and not (earlier[-1].step and earlier[-1].step.syncs) else last
    if batches == 1 and len(earlier) == 1 and earlier[0].step and not earlier[0].step.syncs:
        # An epoch's last step may have a single batch, which both replaces the gradients and updates.
        update = itertools.dropwhile(lambda event: type(event) is not Phase or event.name != "optimizer", last.events)
        run.play(_Piece(last.step, [*earlier[0].events, *update]), next(shares) * last_share)
        return
    for piece in earlier:
        run.play(piece, next(shares))
    for _ in range(min(batches - 2, _MOST_REPEATS if middle is last else _MOST_STEPS)):
        run.play(middle, next(shares), update=middle is not last)
    run.play(last, next(shares) * last_share)


def _shares(epoch: EpochProfile, draw: int) -> Iterator[float]:
    """Random batches, each followed by the worst. A long run meets that order sooner or later, and it fails first."""
    picker = random.Random(draw)
    shares = picker.sample(epoch.shares, len(epoch.shares))
    batches = (each for share in itertools.cycle(shares or [1.0]) for each in (share, 1.0))
    if epoch.least_share == 1:
        return batches
    # The stages come first and rise, and what lasts is placed among their blocks.
    stages = [epoch.least_share, *sorted(picker.uniform(epoch.least_share, 1) for _ in range(draw % _MOST_STAGES))]
    return itertools.chain((share for share in stages for _ in range(_MOST_REPEATS)), batches)


def _sections(events: list[Event]) -> dict[str, list[_Piece]]:
    """Each section's pieces. The first is what comes before its first batch."""
    pieces = [_Piece(None, [])]
    sections, freed = {"training": pieces}, set()
    retired: dict[Block, _Piece] = {}
    for event in events:
        if isinstance(event, Section):
            pieces = sections[event.name] = [_Piece(None, [])]
        elif isinstance(event, Step):
            pieces.append(_Piece(event, []))
        elif isinstance(event, Phase | EmptyCache):
            pieces[-1].events.append(event)
        elif isinstance(event, Alloc | Free | NeedsWorkspace | Retire) and event.block.size_bytes:
            if event.block in freed:
                continue
            # Other streams finish with a batch's blocks before the next batch, whatever that is.
            retired.get(event.block, pieces[-1]).events.append(event)
            if isinstance(event, Retire):
                retired[event.block] = pieces[-1]
            elif isinstance(event, Free):
                freed.add(event.block)
    return sections


def _lasting(pieces: list[_Piece], repeated: list[_Piece]) -> dict[Block, Any]:
    """A key for each block that one batch leaves for another to free, which its like in other batches share."""

    def crossing(piece: _Piece, kind: type) -> set[Block]:
        made, freed = ({event.block for event in piece.events if type(event) is each} for each in (Alloc, Free))
        return made - freed if kind is Alloc else freed - made

    def key(block: Block) -> Any:
        return block.category, block.name, block.module, block.size_bytes, block.stream

    replaced = {key(block) for piece in repeated for block in crossing(piece, Free)}
    return {block: key(block) for piece in pieces for block in crossing(piece, Alloc) if key(block) in replaced}


def _origin(block: Block) -> tuple[str, str, str]:
    return block.name, block.module, block.source


def _exponents(planned: list[_Piece], smaller: list[_Piece], share: float) -> dict[Any, float]:
    """By origin and size, the power of the batch's size that a block goes with: 0 for weights, 2 for attention."""
    sizes: list[defaultdict[Any, list[int]]] = [defaultdict(list), defaultdict(list)]
    for pieces, by_origin in zip((planned, smaller), sizes, strict=True):
        for event in itertools.chain.from_iterable(piece.events for piece in pieces):
            if isinstance(event, Alloc):
                by_origin[_origin(event.block)].append(event.block.size_bytes)
    return {
        (*origin, large): max(math.log(small / large, share), 0)
        for origin, larger in sizes[0].items()
        if share < 1 and len(larger) == len(sizes[1][origin])
        for large, small in zip(larger, sizes[1][origin], strict=True)
    }
