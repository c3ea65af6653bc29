"""FullyShardedDataParallel, after torch/distributed/fsdp/_runtime_utils.py and _flat_param.py (2.6 to 2.14)."""

from itertools import pairwise
from math import prod

from lightning_memsize.parallel.fsdp.base import COPY_STREAM, GATHER_STREAM, REDUCE_STREAM, Sharding
from lightning_memsize.records.job import Job
from lightning_memsize.records.parallelism import Fsdp
from lightning_memsize.records.trace import Enter, Trace, Unit
from lightning_memsize.units import round_up

# Each parameter starts at a multiple of this in the flat one (_get_aligned_numel).
_ALIGNMENT_BYTES = 16


class Fsdp1(Sharding):
    """Each unit is one flat parameter, cut into equal shards. Lightning reduces its gradient after every batch."""

    step_is_forward = True

    def __init__(self, trace: Trace, units: list[Unit], job: Job, options: Fsdp) -> None:
        super().__init__(trace, units, job)
        self.options = options
        self._spans = {unit: _spans(unit) for unit in units}
        self._rank = max(range(options.shards), key=self._trainable_numel)
        by_module = {unit.modules[0]: unit for unit in units if unit.shapes}
        entered = (event.module for event in trace.events if isinstance(event, Enter))
        order = [by_module[name] for name in dict.fromkeys(entered) if name in by_module]
        self._next_forward = dict(pairwise(order)) if options.forward_prefetch else {}
        self.prefetched_by = {later: earlier for earlier, later in self._next_forward.items()}
        self._awaiting_backward: dict[Unit, Unit | None] = {}
        self._last_forward: Unit | None = None

    def _trainable_numel(self, rank: int) -> int:
        overlaps = (item for unit in self.units for item in self._overlaps(unit, rank).items())
        return sum(numel for name, numel in overlaps if self.parameters[name].trainable)

    def _overlaps(self, unit: Unit, rank: int) -> dict[str, int]:
        size = self.shard_numel(unit)
        low = rank % unit.shards * size
        return {name: max(0, min(b, low + size) - max(a, low)) for name, (a, b) in self._spans[unit].items()}

    def local_numel(self, unit: Unit) -> dict[str, int]:
        return self._overlaps(unit, self._rank)

    def shard_sizes(self, unit: Unit) -> dict[str, int]:
        _, end = next(reversed(self._spans[unit].values()), (0, 0))
        return {"FSDP shard": round_up(end, unit.shards) // unit.shards} if end else {}

    def wrap(self, unit: Unit) -> None:
        if unit.shards == 1 and not self.offloads(unit):
            self.keep_shard(unit)
            self.release("weights to wrap", unit)
            return
        self.hold("flat weights", unit, self.whole_numel(unit) * unit.stored_itemsize, category="parameters")
        self.release("weights to wrap", unit)
        self.keep_shard(unit)
        self.release("flat weights", unit)

    def start_step(self) -> None:
        self._awaiting_backward.clear()
        self._last_forward = None

    def pre_forward(self, unit: Unit) -> None:
        self._gather(unit)
        if unit in self._next_forward:
            self._gather(self._next_forward[unit])

    def post_forward(self, unit: Unit) -> None:
        if not unit.shapes:
            return
        self._awaiting_backward.setdefault(unit, self._last_forward)
        self._last_forward = unit
        if unit.shards == 1 or (unit.reshard_after_forward is None and unit.modules != ("",)):
            self.release("gathered weights", unit)

    def recompute(self, unit: Unit) -> None:
        self._gather(unit)

    def pre_backward(self, unit: Unit) -> None:
        self._gather(unit)
        if self.options.backward_prefetch == "BACKWARD_PRE":
            self._prefetch(unit)

    def post_backward(self, unit: Unit) -> None:
        numel = self.whole_numel(unit)
        written = self.take_written(unit)
        is_shard = unit.shards == 1 and unit.compute_itemsize == unit.reduce_itemsize == unit.stored_itemsize
        keep = is_shard and not self.holds("gradient shard", unit)
        if written:
            # The backward of the split into views fills in zeros for the frozen and the unused, and concatenates.
            for name in unit.shapes.keys() - written:
                self.hold("whole gradients", unit, self.parameters[name].size_bytes, category="gradients")
            role = "gradient shard" if keep else "flat gradient"
            self.hold(role, unit, numel * unit.compute_itemsize, category="gradients")
            self.release("whole gradients", unit)
        self.release("gathered weights", unit)
        if self.options.backward_prefetch == "BACKWARD_POST":
            self._prefetch(unit)
        self._awaiting_backward.pop(unit, None)
        if written and not is_shard:
            if unit.reduce_itemsize != unit.compute_itemsize and unit.shards > 1:
                self.hold("flat gradient", unit, numel * unit.reduce_itemsize, stream=REDUCE_STREAM)
            self.keep_gradient_shard(unit, self.shard_numel(unit))
        self.release("flat gradient", unit)

    def end_backward(self, unfinished: list[Unit]) -> None:
        for unit in unfinished:
            self.post_backward(unit)
        for unit in self.units:
            self.release("gathered weights", unit)
            # Although copied to the host at once, it stays in `_saved_grad_shard` until the final callback.
            if self.offloads(unit):
                self.release("gradient shard", unit)

    def _prefetch(self, unit: Unit) -> None:
        previous = self._awaiting_backward.get(unit)
        if previous and previous in self._awaiting_backward:
            self._gather(previous)

    def _gather(self, unit: Unit) -> None:
        if self.holds("gathered weights", unit):
            return
        numel = self.shard_numel(unit)
        copies = self.offloads(unit) or unit.compute_itemsize != unit.stored_itemsize
        if copies:
            # Without sharding there is nothing to gather, and this copy is what forward uses.
            role = "shard to send" if unit.shards > 1 else "gathered weights"
            self.hold(role, unit, numel * unit.compute_itemsize, stream=COPY_STREAM)
        if self.offloads(unit) and unit.compute_itemsize != unit.stored_itemsize:
            self.hold("shard from the host", unit, numel * unit.stored_itemsize, stream=COPY_STREAM)
            self.release("shard from the host", unit)
        if unit.shards > 1:
            whole_bytes = self.whole_numel(unit) * unit.compute_itemsize
            self.hold("gathered weights", unit, whole_bytes, stream=GATHER_STREAM)
            self.collective(unit, whole_bytes)
            self.release("shard to send", unit)


def _spans(unit: Unit) -> dict[str, tuple[int, int]]:
    """Where each parameter lies in the flat one."""
    spans, end = {}, 0
    for name, shape in unit.shapes.items():
        start = round_up(end, max(1, _ALIGNMENT_BYTES // unit.compute_itemsize))
        end = start + prod(shape)
        spans[name] = (start, end)
    return spans
