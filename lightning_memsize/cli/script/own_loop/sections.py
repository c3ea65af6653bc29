"""From the events of a script's own loop to those of a Trace: steps, validation, and what each leaves behind."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from lightning_memsize.cli.script.own_loop.batches import PASS_BATCHES, LoaderKey
from lightning_memsize.memory.trace_reading import net_effect
from lightning_memsize.records.notes import Growth
from lightning_memsize.records.schedule import EpochProfile
from lightning_memsize.records.trace import Alloc, Block, Enter, Event, Free, Phase, Section, Step
from lightning_memsize.rehearsal.loops.containers import bytes_in, kind_of, left_by
from lightning_memsize.rehearsal.loops.epoch_runner import MANY_BATCHES
from lightning_memsize.units import MIB

_JOINING = ("cat", "stack")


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
    return bytes_in(left_by(events), on_a_gpu=True)


class Sections:
    def __init__(self, events: list[Event]) -> None:
        self.growths: list[Growth] = []
        self._events = events
        self._before: defaultdict[int, list[Event]] = defaultdict(list)
        self._ties: defaultdict[Block, list[Block]] = defaultdict(list)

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
        left, unit_bytes = left_by(part), bytes_left(part)
        if unit_bytes * (length or MANY_BATCHES) < MIB:
            return
        made = (event.block for event in net_effect(part) if type(event) is Alloc)
        anchor = max((block for block in made if left[kind_of(block)] > 0), key=lambda block: block.size_bytes)
        is_leak = may_leak and not any(type(event) is Free and event.block is anchor for event in self._events[end:])
        uncounted = MANY_BATCHES * (is_leak or not length)
        self.growths.append(
            Growth(phase, "", anchor.source, unit_bytes, 0, length or 0, uncounted, is_leak and bool(length))
        )
        if length and length > run:
            for position, count in ((end, length - run - bool(one_after)), (one_after or end, bool(one_after))):
                rest = replace(anchor, size_bytes=unit_bytes * count, category="buffers", unit_bytes=unit_bytes)
                self._ties[anchor].append(rest)
                self._before[position].insert(0, Alloc(rest))
            sizes = {origin[-1] for origin in left if left[origin]}
            self._enlarge_joined(
                end, length / run, {more - less for more in sizes for less in (0, *sizes) if more > less}
            )

    def _enlarge_joined(self, since: int, scale: float, units: set[int]) -> None:
        """Give their true size to the tensors that join what was left, and to those that are made from them.

        What a batch leaves has one of the sizes in `units`.
        """
        blocks = [(at, event.block) for at, event in enumerate(self._events) if type(event) is Alloc]
        usual = {kind_of(block) for at, block in blocks if at < since}
        new = [block for at, block in blocks if at >= since and block.shape and kind_of(block) not in usual]
        new = [block for block in new if not block.module]
        joined = [each for each in new if each.name in _JOINING and any(each.size_bytes % unit == 0 for unit in units)]
        most = {block.source: block.shape[0] for block in sorted(joined, key=lambda block: block.shape[0])}
        # A tensor that is lengthened by each batch ends as long as the last that its line makes.
        scales = {block.shape[0]: scale * most[block.source] / block.shape[0] for block in joined}
        for block in new:
            block.size_bytes = int(block.size_bytes * scales.get(block.shape[0], 1))

    def joined(self) -> list[Event]:
        events: list[Event] = []
        for position, event in enumerate(self._events):
            events += self._before.get(position, ())
            events.append(event)
            if type(event) is Free:
                events += map(Free, self._ties.get(event.block, ()))
        return events
