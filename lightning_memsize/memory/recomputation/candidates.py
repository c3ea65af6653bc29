"""The blocks of a `StepRecord` that may be checkpointed, each with its effect on memory and its cost."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from lightning_memsize.memory.trace_reading import LiveBytes
from lightning_memsize.records.block_names import span_name
from lightning_memsize.records.step_record import Call, Save, StepRecord
from lightning_memsize.records.trace import Block, Event, Free

# The layers of a Sequential are tried in runs of up to this length, or of twice the root of their number.
_LONGEST_SPAN = 12
# A block that drops less than this share of the peak is not worth its place in the search.
_LEAST_DROPPED_SHARE = 0.0002


class Shift(NamedTuple):
    """A change of the allocated memory that lasts from one of the ledger's positions until just before another."""

    start: int
    end: int
    size_bytes: int


@dataclass
class Candidate:
    """A block, with what checkpointing all of its calls would do."""

    name: str
    shifts: list[Shift] = field(default_factory=list)
    flops: int = 0
    """What backward would compute again."""
    ticks: list[tuple[int, int]] = field(default_factory=list)
    """The first and the last tick of each call. Blocks whose calls overlap are not checkpointed together."""
    classes: frozenset[str] = frozenset()
    """The names of the classes of the modules that it runs."""


class _Run(NamedTuple):
    """One call of a block: that of a module, or those of some layers of a Sequential."""

    name: str
    calls: Sequence[Call]
    is_span: bool


def levels_of(record: StepRecord, rank_events: Sequence[Event]) -> np.ndarray:
    """Return the memory that a rank has allocated at each of the ledger's positions.

    `rank_events` are those of the finished trace with the strategy applied. What they add counts at the last of the
    ledger's events before it. A workspace counts at the least that its library can do with, as it does in a verdict.
    """
    positions = {id(event): position for position, event in enumerate(record.events)}
    levels: list[int | None] = [None] * (len(record.events) + 1)
    live = LiveBytes(size_of=attrgetter("least_bytes"))
    position = 0
    for event in rank_events:
        position = positions.get(id(event), position)
        live.add((event,))
        levels[position] = max(levels[position] or 0, live.level_bytes)

    filled = [0]
    for level in levels:
        filled.append(filled[-1] if level is None else level)
    return np.array(filled[1:], dtype=np.int64)


def candidates_of(
    record: StepRecord, levels: np.ndarray, *, kept_outside: Collection[str], may_communicate: bool
) -> list[Candidate]:
    """Return the blocks that would save memory, and all of whose calls can be repeated without a trace.

    No block calls one of the modules that are `kept_outside`. Without `may_communicate`, none talks to other ranks.
    """
    reader = _Reader(record, levels, kept_outside, may_communicate)
    candidates: dict[str, Candidate] = {}
    refused_names = {""}
    for run in _runs_in(record.calls):
        if run.name in refused_names:
            continue
        if reader.can_repeat(run):
            reader.add_effect(run, candidates.setdefault(run.name, Candidate(run.name)))
        else:
            refused_names.add(run.name)

    least_bytes = _LEAST_DROPPED_SHARE * levels.max()
    useful = []
    for name, candidate in candidates.items():
        drops_enough = any(-shift.size_bytes > least_bytes for shift in candidate.shifts)
        if drops_enough and name not in refused_names:
            useful.append(candidate)
    return useful


def flops_of(record: StepRecord, module_name: str) -> int:
    """Return the FLOPs of all calls of a module."""
    calls = [run.calls[0] for run in _runs_in(record.calls) if run.name == module_name]
    return sum(call.end.flops - call.start.flops for call in calls)


def _runs_in(calls: Sequence[Call]) -> Iterator[_Run]:
    for call in calls:
        yield _Run(call.name, [call], is_span=False)
        layer_count = len(call.children) if call.are_children_its_layers else 0
        longest = min(max(_LONGEST_SPAN, 2 * math.isqrt(layer_count)), layer_count - 1)
        for start in range(layer_count):
            for stop in range(start + 2, min(start + longest, layer_count) + 1):
                yield _Run(span_name(call.name, range(start, stop)), call.children[start:stop], is_span=True)
        yield from _runs_in(call.children)


class _Reader:
    """Looks up what happened during a run of calls, and afterwards to what it has saved."""

    def __init__(
        self, record: StepRecord, levels: np.ndarray, kept_outside: Collection[str], may_communicate: bool
    ) -> None:
        self._record = record
        self._levels = levels
        self._kept_outside = kept_outside
        self._may_communicate = may_communicate
        self._save_ticks = [save.saved.tick for save in record.saves]
        self._free_positions: dict[Block | None, int] = {
            event.block: position for position, event in enumerate(record.events) if type(event) is Free
        }
        self._is_clean: dict[Call, bool] = {}
        self._classes: dict[Call, frozenset[str]] = {}

        writes = sorted((tick, storage.created) for storage in record.written for tick in storage.writes)
        self._write_ticks, self._write_births = np.array(writes, dtype=np.int64).reshape(-1, 2).T
        overwritten_reads = []
        for storage in record.written:
            all_writes = sorted((*storage.writes, *storage.undone_writes))
            for tick in storage.reads:
                if (index := bisect_left(all_writes, tick)) < len(all_writes):
                    overwritten_reads.append((tick, storage.created, all_writes[index]))
        self._read_ticks, self._read_births, self._next_writes = (
            np.array(sorted(overwritten_reads), dtype=np.int64).reshape(-1, 3).T
        )

    def _saves_in(self, run: _Run) -> list[Save]:
        first = bisect_left(self._save_ticks, run.calls[0].start.tick)
        return self._record.saves[first : bisect_left(self._save_ticks, run.calls[-1].end.tick)]

    # Whether a recomputation would be exact.

    def can_repeat(self, run: _Run) -> bool:
        """Return whether running these calls again in backward would give the same tensors, and do nothing else."""
        if run.is_span:
            is_clean = all(map(self._can_be_called_inside, run.calls))
        else:
            is_clean = self._has_no_effect(run.calls[0])
        if not is_clean:
            return False

        start, end = run.calls[0].start.tick, run.calls[-1].end.tick
        writes = slice(*self._write_ticks.searchsorted([start, end]))
        writes_older_tensor = (self._write_births[writes] < start).any()
        last_need = max((instant.tick for save in self._saves_in(run) for instant in save.unpacked), default=end)
        reads = slice(*self._read_ticks.searchsorted([start, end]))
        reads_what_changes = ((self._read_births[reads] < start) & (self._next_writes[reads] < last_need)).any()
        return not (writes_older_tensor or reads_what_changes)

    def _has_no_effect(self, call: Call) -> bool:
        if call not in self._is_clean:
            is_quiet = call.can_be_repeated and (self._may_communicate or not call.communicates)
            self._is_clean[call] = is_quiet and all(map(self._can_be_called_inside, call.children))
        return self._is_clean[call]

    def _can_be_called_inside(self, call: Call) -> bool:
        return not call.has_hooks and call.name not in self._kept_outside and self._has_no_effect(call)

    def _classes_in(self, call: Call) -> frozenset[str]:
        if call not in self._classes:
            self._classes[call] = frozenset({call.class_name}).union(*map(self._classes_in, call.children))
        return self._classes[call]

    # What checkpointing would do.

    def add_effect(self, run: _Run, candidate: Candidate) -> None:
        """Add to a candidate what checkpointing one of its runs changes.

        What the run has made and saved is dropped at its end, and is back when backward first needs any of it. In
        exchange, the run's inputs stay until backward has passed it.
        """
        first, last = run.calls[0], run.calls[-1]
        candidate.ticks.append((first.start.tick, last.end.tick))
        candidate.classes = candidate.classes.union(*map(self._classes_in, run.calls))
        saves = self._saves_in(run)
        if not saves:
            return
        never = len(self._levels) - 1
        saved = {storage for save in saves for storage in save.storages if storage.block is not None}
        needs = [instant.position for save in saves for instant in save.unpacked]
        if needs:
            # A level is that after the event at its position, and the recomputation comes before that event.
            recomputed_at, passed_at = min(needs) - 1, max(needs)
            # The recomputation stops at the last tensor that is saved, and runs once for each backward pass.
            passes = max(len(save.unpacked) for save in saves)
            candidate.flops += passes * (saves[-1].saved.flops - first.start.flops)
            during = self._levels[first.start.position - 1 : last.end.position]
            candidate.shifts.append(Shift(recomputed_at, recomputed_at + 1, int(during.max() - during[-1])))
        else:
            # The graph is dropped with no backward pass.
            own_frees = [
                self._free_positions.get(each.block, never) for each in saved if each.created > first.start.tick
            ]
            recomputed_at = passed_at = max(own_frees, default=last.end.position)

        dropped_bytes = 0
        for storage in saved.difference(last.outputs):
            assert storage.block is not None
            lasts = self._free_positions.get(storage.block, never) > recomputed_at
            if storage.created > first.start.tick and (lasts or not needs):
                dropped_bytes += storage.block.size_bytes
        candidate.shifts.append(Shift(last.end.position, recomputed_at, -dropped_bytes))
        for storage in set(first.inputs):
            freed_at = self._free_positions.get(storage.block, never)
            if storage.block is not None and freed_at < passed_at:
                candidate.shifts.append(Shift(freed_at, passed_at, storage.block.size_bytes))
