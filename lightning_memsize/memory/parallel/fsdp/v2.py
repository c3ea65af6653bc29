"""`fully_shard`, after torch/distributed/fsdp/_fully_shard/ (2.6 to 2.14)."""

from math import prod

from lightning_memsize.memory.parallel.fsdp.base import GATHER_STREAM, Sharding
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import FsdpUnit, Trace
from lightning_memsize.units import round_up


class Fsdp2(Sharding):
    """Each parameter is cut along its first dimension. Collectives go through flat buffers, which are freed late."""

    def __init__(self, trace: Trace, units: list[FsdpUnit], job: Job) -> None:
        super().__init__(trace, units, job)
        self._sizes = {
            unit: {name: _shard(shape, unit.shards) for name, shape in unit.shapes.items()} for unit in units
        }
        self._running: list[FsdpUnit] = []
        # Units share buffers and prefetch only under a common outermost unit.
        self._root_of: dict[FsdpUnit, FsdpUnit] = {}
        self._finished: dict[FsdpUnit, FsdpUnit] = {}
        self._previous: dict[FsdpUnit, FsdpUnit | None] = {}
        self._reducing: dict[FsdpUnit, FsdpUnit] = {}
        self._copied_out: FsdpUnit | None = None

    def local_numel(self, unit: FsdpUnit) -> dict[str, int]:
        return self._sizes[unit]

    def shard_sizes(self, unit: FsdpUnit) -> dict[str, int]:
        return self._sizes[unit]

    def wrap(self, unit: FsdpUnit) -> None:
        self.keep_shard(unit)
        self.release("weights to wrap", unit)

    def start_step(self) -> None:
        self._finished.clear()
        self._previous.clear()

    def pre_forward(self, unit: FsdpUnit) -> None:
        self._running.append(unit)
        self._root_of.setdefault(unit, self._running[0])
        if self._start_gather(unit):
            # The last buffer is kept until now, so that this gather can overlap the copy out of it.
            self._release_copied_out()
            self._copy_out(unit)
            self._copied_out = unit

    def post_forward(self, unit: FsdpUnit) -> None:
        if unit in self._running:
            self._running.remove(unit)
        root = self._root_of.get(unit, unit)
        if unit.reshard_after_forward or (unit.reshard_after_forward is None and unit is not root):
            self.release("gathered weights", unit)
        if unit.shapes:
            self._previous[unit] = self._finished.get(root)
            self._finished[root] = unit
        if not self._running:
            self._release_copied_out()

    def recompute(self, unit: FsdpUnit) -> None:
        if self._start_gather(unit):
            self._copy_out(unit)
            self.release("gather buffer", unit)

    def pre_backward(self, unit: FsdpUnit) -> None:
        self.recompute(unit)
        if previous := self._previous.get(unit):
            self._start_gather(previous)

    def post_backward(self, unit: FsdpUnit) -> None:
        if not unit.shapes:
            return
        self.release("gathered weights", unit)
        root = self._root_of.get(unit, unit)
        if root in self._reducing:
            self.release("reduce buffer", self._reducing.pop(root))
        if numel := sum(self._sizes[unit][name] for name in self.take_written(unit)):
            self.hold("reduce buffer", unit, numel * unit.shards * unit.reduce_itemsize)
            self._reducing[root] = unit
            self.release("whole gradients", unit)
            self.keep_gradient_shard(unit, numel)
            if self.offloads(unit):
                self.release("gradient shard", unit)

    def end_backward(self, unfinished: list[FsdpUnit]) -> None:
        # No input of these needs a gradient, so they wait for the final callback, which starts from the outside.
        for unit in reversed(unfinished):
            self.post_backward(unit)
        for unit in self.units:
            for role in ("gathered weights", "gather buffer", "reduce buffer"):
                self.release(role, unit)
        self._reducing.clear()

    def _start_gather(self, unit: FsdpUnit) -> bool:
        """Gather into a buffer, and return whether there is anything to copy out."""
        if not unit.shapes or self.holds("gathered weights", unit):
            return False
        if unit is self._copied_out:
            self._release_copied_out()
        if unit.shards > 1 and not self.holds("gather buffer", unit):
            whole_bytes = self.whole_numel(unit) * unit.compute_itemsize
            if self.offloads(unit) or unit.compute_itemsize != unit.stored_itemsize:
                self.hold("shard to send", unit, whole_bytes // unit.shards, stream=GATHER_STREAM)
            self.hold("gather buffer", unit, whole_bytes, stream=GATHER_STREAM)
            self.collective(unit, whole_bytes)
            self.release("shard to send", unit)
        return True

    def _copy_out(self, unit: FsdpUnit) -> None:
        for numel in self._sizes[unit].values():
            self.hold("gathered weights", unit, numel * unit.shards * unit.compute_itemsize)

    def _release_copied_out(self) -> None:
        if self._copied_out:
            self.release("gather buffer", self._copied_out)
            self._copied_out = None


def _shard(shape: tuple[int, ...], shards: int) -> int:
    return round_up(prod(shape[:1]), shards) // shards * prod(shape[1:])
