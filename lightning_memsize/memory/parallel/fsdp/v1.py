"""FullyShardedDataParallel, after torch/distributed/fsdp/_runtime_utils.py and _flat_param.py (2.6 to 2.14)."""

from collections import deque
from functools import partial
from itertools import pairwise
from math import prod

from lightning_memsize.memory.parallel.fsdp.base import COPY_STREAM, GATHER_STREAM, REDUCE_STREAM, Sharding
from lightning_memsize.memory.parallel.ranks import distinct_ranks
from lightning_memsize.records.job import Job
from lightning_memsize.records.parallelism import Fsdp
from lightning_memsize.records.trace import Enter, FsdpUnit, Trace
from lightning_memsize.units import round_up

# Each parameter starts at a multiple of this in the flat one (_get_aligned_numel).
_ALIGNMENT_BYTES = 16
# With this many frees of gathered weights outstanding, the host waits for the oldest (_limiter_utils.py).
_FREES_IN_FLIGHT = 2


class Fsdp1(Sharding):
    """Each unit is one flat parameter, cut into equal shards. Under accumulation its gradient stays whole."""

    step_is_forward = True

    def __init__(self, trace: Trace, units: list[FsdpUnit], job: Job, options: Fsdp) -> None:
        super().__init__(trace, units, job)
        self.options = options
        self._spans = {unit: _spans(unit) for unit in units}
        cuts = ((self._spans[unit].values(), self.shard_numel(unit)) for unit in units if unit.shards > 1)
        self._rank = max(distinct_ranks(cuts, options.shards), key=self._trainable_numel)
        by_module = {unit.modules[0]: unit for unit in units if unit.shapes}
        entered = (event.module for event in trace.events if isinstance(event, Enter))
        order = [by_module[name] for name in dict.fromkeys(entered) if name in by_module]
        self._next_forward = dict(pairwise(order)) if options.forward_prefetch else {}
        self.prefetched_by = {later: earlier for earlier, later in self._next_forward.items()}
        self._awaiting_backward: dict[FsdpUnit, FsdpUnit | None] = {}
        self._last_forward: FsdpUnit | None = None
        self._prefetched: set[FsdpUnit] = set()
        self._frees: deque[int] = deque()

    def _trainable_numel(self, rank: int) -> int:
        overlaps = (item for unit in self.units for item in self._overlaps(unit, rank).items())
        return sum(numel for name, numel in overlaps if self.parameters[name].trainable)

    def _overlaps(self, unit: FsdpUnit, rank: int) -> dict[str, int]:
        size = self.shard_numel(unit)
        low = rank % unit.shards * size
        return {name: max(0, min(b, low + size) - max(a, low)) for name, (a, b) in self._spans[unit].items()}

    def local_numel(self, unit: FsdpUnit) -> dict[str, int]:
        return self._overlaps(unit, self._rank)

    def shard_sizes(self, unit: FsdpUnit) -> dict[str, int]:
        _, end = next(reversed(self._spans[unit].values()), (0, 0))
        return {"FSDP shard": round_up(end, unit.shards) // unit.shards} if end else {}

    def wrap(self, unit: FsdpUnit) -> None:
        if unit.shards == 1 and not self.offloads(unit):
            self.keep_shard(unit)
            self.release("weights to wrap", unit)
            return
        self.hold("flat weights", unit, self.whole_numel(unit) * unit.stored_itemsize, category="parameters")
        self.keep_shard(unit)
        if self.offloads(unit) and unit.shards > 1:
            self._touch("shard for the host", unit, self.shard_numel(unit) * unit.stored_itemsize)
        self.release("flat weights", unit)
        self.release("weights to wrap", unit)

    def start_step(self) -> None:
        self._awaiting_backward.clear()
        self._prefetched.clear()
        self._last_forward = None

    def pre_forward(self, unit: FsdpUnit) -> None:
        if unit not in self._prefetched:
            self._unshard(unit)
        self._prefetch(self._next_forward.get(unit))

    def post_forward(self, unit: FsdpUnit) -> None:
        if not unit.shapes:
            return
        self._awaiting_backward.setdefault(unit, self._last_forward)
        self._last_forward = unit
        self._reshard(unit, free=unit.reshard_after_forward is None and unit.modules != ("",))

    def recompute(self, unit: FsdpUnit) -> None:
        if unit.shards > 1 and not self.holds("gathered weights", unit):
            self._unshard(unit)

    def pre_backward(self, unit: FsdpUnit) -> None:
        if unit not in self._prefetched:
            self._unshard(unit)
        if self.options.backward_prefetch == "BACKWARD_PRE":
            self._prefetch_previous(unit)

    def post_backward(self, unit: FsdpUnit) -> None:
        written = self.take_written(unit)
        if written:
            self._flatten_gradients(unit, written)
            # This hook runs on the stream that gathered the weights, so nothing else can be using them.
            if self._frees_in_backward(unit):
                self.release("gathered weights", unit)
        self._reshard(unit, free=self._frees_in_backward(unit))
        if self.options.backward_prefetch == "BACKWARD_POST":
            self._prefetch_previous(unit)
        self._awaiting_backward.pop(unit, None)
        if self.syncs and self.holds("flat gradient", unit):
            if unit.reduce_itemsize != unit.compute_itemsize and unit.shards > 1:
                self.hold("gradient to send", unit, self.whole_numel(unit) * unit.reduce_itemsize, stream=REDUCE_STREAM)
            self.keep_gradient_shard(unit, self.shard_numel(unit))
            self.release("gradient to send", unit)
            self.retire("flat gradient", unit)

    def _flatten_gradients(self, unit: FsdpUnit, written: list[str]) -> None:
        """The backward of the split into views fills in zeros for the frozen and the unused, and concatenates.

        It runs where the split did, on the stream that gathers.
        """
        hold = partial(self.hold, unit=unit, category="gradients", stream=GATHER_STREAM)
        size_bytes = self.whole_numel(unit) * unit.compute_itemsize
        for name in [name for name in unit.shapes if name not in written]:
            hold("zeros", size_bytes=self.parameters[name].size_bytes)
        role = "gradient shard" if _reduces_in_place(unit) else "flat gradient"
        # On a CPU the batches between the first and the last are not rehearsed. They add to a gradient, and keep it.
        for_middle = self.job.target.kind != "cuda" and not self.syncs and self.job.accumulate_grad_batches > 2
        adds = self.holds(role, unit) or for_middle
        if not self.holds(role, unit):
            hold(role, size_bytes=size_bytes)
        if adds:
            hold("gradient to add", size_bytes=size_bytes)
        self.release("zeros", unit)
        self.retire("whole gradients", unit)
        self.release("gradient to add", unit)

    def _frees_in_backward(self, unit: FsdpUnit) -> bool:
        return self.syncs or unit.reshard_after_forward is None

    def end_backward(self, unfinished: list[FsdpUnit]) -> None:
        for unit in unfinished:
            self.post_backward(unit)
        if self.syncs and any(map(self.offloads, self.units)):
            self.wait()
        for unit in self.units:
            if self.holds("gathered weights", unit):
                self._reshard(unit, free=self._frees_in_backward(unit))
            # Although copied to the host at once, it stays in `_saved_grad_shard` until the final callback.
            if self.offloads(unit):
                self.release("gradient shard", unit)

    def drop_gradient_shard(self, unit: FsdpUnit) -> None:
        on_two_streams = _reduces_in_place(unit) or "HYBRID" in self.options.sharding_strategy
        (self.retire if on_two_streams else self.release)("gradient shard", unit)

    def initialise(self) -> None:
        """`init_flat_param_attributes` makes each tensor that it will gather into, and then frees its storage."""
        for unit in [*self.units[-1:], *self.units[:-1]]:
            if unit.shards > 1:
                for itemsize in dict.fromkeys([unit.compute_itemsize, unit.stored_itemsize]):
                    self._touch("space to gather in", unit, self.whole_numel(unit) * itemsize)

    def _touch(self, role: str, unit: FsdpUnit, size_bytes: int, stream: int = 0) -> None:
        self.hold(role, unit, size_bytes, stream=stream)
        self.release(role, unit)

    def _prefetch_previous(self, unit: FsdpUnit) -> None:
        previous = self._awaiting_backward.get(unit)
        if previous in self._awaiting_backward:
            self._prefetch(previous)

    def _prefetch(self, unit: FsdpUnit | None) -> None:
        if unit and unit not in self._prefetched:
            self._unshard(unit)
            self._prefetched.add(unit)

    def _unshard(self, unit: FsdpUnit) -> None:
        if not unit.shapes:
            return
        numel = self.shard_numel(unit)
        casts = unit.compute_itemsize != unit.stored_itemsize
        gathers = unit.shards > 1 and not self.holds("gathered weights", unit)
        copies = self.offloads(unit) or (casts and (gathers or unit.shards == 1))
        if copies and not self.holds("shard to send", unit):
            # Without sharding there is nothing to gather, and this copy is what forward uses.
            self.hold("shard to send", unit, numel * unit.compute_itemsize, stream=COPY_STREAM)
            if casts and self.offloads(unit):
                self._touch("shard from the host", unit, numel * unit.stored_itemsize, COPY_STREAM)
        if len(self._frees) >= _FREES_IN_FLIGHT:
            self.wait(self._frees.popleft())
        if gathers:
            whole_bytes = self.whole_numel(unit) * unit.compute_itemsize
            self.hold("gathered weights", unit, whole_bytes, stream=GATHER_STREAM)
            self.collective(unit, whole_bytes)
        # A cast shard goes at once. The original parameters are views of any other until the unit is resharded.
        if casts and unit.shards > 1:
            self.retire("shard to send", unit)

    def _reshard(self, unit: FsdpUnit, *, free: bool) -> None:
        self._prefetched.discard(unit)
        self.retire("shard to send", unit)
        if free and unit.shapes and unit.shards > 1:
            self.retire("gathered weights", unit)
            if self.options.limit_all_gathers:
                self._frees.append(self.retirements)


def _reduces_in_place(unit: FsdpUnit) -> bool:
    return unit.shards == 1 and unit.compute_itemsize == unit.reduce_itemsize == unit.stored_itemsize


def _spans(unit: FsdpUnit) -> dict[str, tuple[int, int]]:
    """Where each parameter lies in the flat one."""
    spans, end = {}, 0
    for name, shape in unit.shapes.items():
        start = round_up(end, max(1, _ALIGNMENT_BYTES // unit.compute_itemsize))
        end = start + prod(shape)
        spans[name] = (start, end)
    return spans
