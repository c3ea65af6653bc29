"""From the events of a script's own loop to those of a Trace: steps, validation, and what each leaves behind."""

from collections import defaultdict
from dataclasses import dataclass, field

from lightning_memsize.cli.script.own_loop.batches import PASS_BATCHES, LoaderKey
from lightning_memsize.memory.trace_reading import lasting_blocks
from lightning_memsize.records.notes import Growth
from lightning_memsize.records.schedule import EpochProfile
from lightning_memsize.records.trace import Alloc, Enter, Event, Free, Phase, Section, Step
from lightning_memsize.rehearsal.growth import (
    MANY_BATCHES,
    BatchGain,
    StandIns,
    enlarge_by_joins,
    is_worth_counting,
    kind_of,
)


@dataclass
class UpdateCycle:
    """The work from one step of every optimizer to the next. Positions are among the ledger's events."""

    start: int
    end: int = 0
    backward_ends: list[int] = field(default_factory=list)
    fetches: int = 0
    updates: int = 0

    @property
    def accumulation(self) -> int:
        """The batches whose gradients are summed, if it is a plain accumulation."""
        is_plain = self.updates <= 1 and self.fetches in (0, len(self.backward_ends))
        return max(len(self.backward_ends), 1) if is_plain else 1


@dataclass
class EvaluationPass:
    """A pass over a loader that trains nothing."""

    key: LoaderKey
    length: int | None
    fetches: list[int] = field(default_factory=list)
    end: int = 0


def bytes_left(events: list[Event]) -> int:
    return BatchGain.of(events, on_a_gpu=True).size_bytes


class Sections:
    def __init__(self, events: list[Event]) -> None:
        self.growths: list[Growth] = []
        self._events = events
        self._before: defaultdict[int, list[Event]] = defaultdict(list)
        self._stand_ins = StandIns()

    def train(self, rounds: list[UpdateCycle], steady: int, epoch: EpochProfile, *, is_over: bool) -> None:
        """`steady` is the index of the round that a long run repeats."""
        for each in rounds[: steady + 1]:
            self._add_steps(each, steady=each is rounds[steady])
        first, last = rounds[steady - 1], rounds[steady]
        part = self._events[last.start : last.end]
        if steady < 2 or (unit_bytes := bytes_left(part)) <= 0:
            return
        # A short last batch has the most below it. If it saves more than that, the peak is in the one before.
        made = (
            event.block
            for event in part[: last.backward_ends[0] - last.start if last.backward_ends else 0]
            if type(event) is Alloc
        )
        largest_bytes = max((block.size_bytes for block in made if block.category == "activations"), default=0)
        one_after = last.end if last.accumulation == 1 and largest_bytes * (1 - epoch.last_share) > unit_bytes else None
        length = epoch.batches and epoch.batches // last.accumulation
        self._carry("training", first.start, first.end, length, steady + 1, may_leak=not is_over, one_after=one_after)

    def evaluate(self, evaluations: list[EvaluationPass], since: int) -> None:
        """Training is steady at the position `since`. The first long pass after that is the run's validation."""
        long = [each for each in evaluations if len(each.fetches) >= PASS_BATCHES]
        if first := next((each for each in long if each.fetches[0] >= since), None):
            self._before[since].append(Section("inference"))
            self._before[first.fetches[2]] += [Step(steady=True), Phase("validation")]
            self._before[first.fetches[3]].append(Section("inference end"))
        self._before[(first.end or len(self._events)) if first else since].append(Section("epoch end"))
        for each in long:
            self._carry("validation", each.fetches[2], each.fetches[3], each.length, PASS_BATCHES)

    def _add_steps(self, each: UpdateCycle, *, steady: bool) -> None:
        starts = [each.start, *each.backward_ends[: each.accumulation - 1]]
        for start in starts:
            self._before[start] += [Step(steady, syncs=start == starts[-1]), Phase("forward")]
            piece = self._events[start : each.end]
            # Until a module is called, what reaches the device is the batch.
            for event in piece[: next((at for at, event in enumerate(piece) if type(event) is Enter), 0)]:
                if type(event) is Alloc and event.block.category in ("activations", "temporaries"):
                    event.block.category = "inputs"

    def _carry(
        self,
        phase: str,
        start: int,
        end: int,
        length: int | None,
        run: int,
        *,
        may_leak: bool = False,
        one_after: int | None = None,
    ) -> None:
        """Add what the batches that were not `run` would leave, if the one between these positions leaves anything.

        That of one of them is added only at the position `one_after`.
        """
        part = self._events[start:end]
        gain = BatchGain.of(part, on_a_gpu=True)
        if not is_worth_counting(gain.size_bytes * (length or MANY_BATCHES), self._events[:end]):
            return
        real_blocks = {kind_of(block): block for block in lasting_blocks(part)}
        shares = gain.shares()
        largest = real_blocks[max(shares, key=lambda share: share.kind.size_bytes).kind]
        is_freed = any(type(event) is Free and event.block is largest for event in self._events[end:])
        is_leak = may_leak and not is_freed
        uncounted = MANY_BATCHES if is_leak or not length else 0
        self.growths.append(
            Growth(phase, "", gain.line, gain.size_bytes, 0, length or 0, uncounted, is_leak and bool(length))
        )
        if not length or length <= run:
            return
        batches_by_position = [(end, length - run)] if one_after is None else [(end, length - run - 1), (one_after, 1)]
        for position, batches in batches_by_position:
            for share in shares:
                stand_in = self._stand_ins.add(real_blocks[share.kind], share.unit_bytes, share.blocks * batches)
                self._before[position].insert(0, stand_in)
        enlarge_by_joins(self._events, end, gain, length / run)

    def joined(self) -> list[Event]:
        events: list[Event] = []
        for position, event in enumerate(self._events):
            events += self._before.get(position, ())
            events.append(event)
        return self._stand_ins.with_frees(events)
