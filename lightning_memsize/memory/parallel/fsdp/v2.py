"""`fully_shard`, after torch/distributed/fsdp/_fully_shard/ (2.6 to 2.14)."""

from math import prod

from lightning_memsize.memory.parallel.fsdp.base import GATHER_STREAM, FsdpRewriter
from lightning_memsize.records.job import Job
from lightning_memsize.records.trace import FsdpUnit, Trace
from lightning_memsize.units import round_up


class Fsdp2(FsdpRewriter):
    """The hooks of FSDP2, in which each parameter is cut along its first dimension.

    Collectives go through flat buffers. A unit is gathered into a "gather buffer", from which each parameter is copied
    out, and its gradients are copied into a "reduce buffer". So that a collective can overlap other work, these buffers
    are freed late: a gather buffer in forward once the next gather has started, and a reduce buffer when the next unit
    is about to reduce. Every backward reduces, even under gradient accumulation.
    """

    def __init__(self, trace: Trace, units: list[FsdpUnit], job: Job) -> None:
        super().__init__(trace, units, job)
        self._shard_numels = {unit: _shard_numels_by_parameter(unit) for unit in units}
        # The units whose forward has started and not ended, outermost first.
        self._in_forward: list[FsdpUnit] = []
        # Units share buffers and prefetch only under a common outermost unit, their root.
        self._root_of: dict[FsdpUnit, FsdpUnit] = {}
        self._last_finished_by_root: dict[FsdpUnit, FsdpUnit] = {}
        self._last_reduced_by_root: dict[FsdpUnit, FsdpUnit] = {}
        # For each unit, the one that finished forward just before it, and so comes next in backward.
        self._backward_prefetches: dict[FsdpUnit, FsdpUnit | None] = {}
        # The unit whose gather buffer forward has copied out and not yet freed.
        self._last_copied_out: FsdpUnit | None = None

    def local_numels(self, unit: FsdpUnit) -> dict[str, int]:
        return self._shard_numels[unit]

    def shard_numels(self, unit: FsdpUnit) -> dict[str, int]:
        return self._shard_numels[unit]

    def wrap(self, unit: FsdpUnit) -> None:
        self.keep_weight_shard(unit)
        self.release("weights to wrap", unit)

    def start_batch(self) -> None:
        self._last_finished_by_root.clear()
        self._backward_prefetches.clear()

    def pre_forward(self, unit: FsdpUnit) -> None:
        self._in_forward.append(unit)
        self._root_of.setdefault(unit, self._in_forward[0])
        if self._needs_gathering(unit):
            self._gather_into_buffer(unit)
            # The last buffer is kept until now, so that this gather can overlap the copy out of it.
            self._release_last_copied_out()
            self._copy_out(unit)
            self._last_copied_out = unit

    def post_forward(self, unit: FsdpUnit) -> None:
        if unit in self._in_forward:
            self._in_forward.remove(unit)
        root = self._root_of.get(unit, unit)
        reshards = unit.reshard_after_forward
        if reshards is None:
            reshards = unit is not root
        if reshards:
            self.release("gathered weights", unit)
        if unit.shapes:
            self._backward_prefetches[unit] = self._last_finished_by_root.get(root)
            self._last_finished_by_root[root] = unit
        if not self._in_forward:
            self._release_last_copied_out()

    def ensure_gathered(self, unit: FsdpUnit) -> None:
        if self._needs_gathering(unit):
            self._gather_into_buffer(unit)
            self._copy_out(unit)
            self.release("gather buffer", unit)

    def pre_backward(self, unit: FsdpUnit) -> None:
        self.ensure_gathered(unit)
        next_unit = self._backward_prefetches.get(unit)
        if next_unit is not None and self._needs_gathering(next_unit):
            self._gather_into_buffer(next_unit)

    def post_backward(self, unit: FsdpUnit) -> None:
        if not unit.shapes:
            return
        self.release("gathered weights", unit)
        root = self._root_of.get(unit, unit)
        if root in self._last_reduced_by_root:
            self.release("reduce buffer", self._last_reduced_by_root.pop(root))

        numel = sum(self._shard_numels[unit][name] for name in self.take_names_with_gradients(unit))
        if not numel:
            return
        self.hold("reduce buffer", unit, numel * unit.shards * unit.reduce_itemsize)
        self._last_reduced_by_root[root] = unit
        self.release("whole gradients", unit)
        self.reduce_to_gradient_shard(unit, numel)
        if self.offloads(unit):
            self.release("gradient shard", unit)

    def end_backward(self, unfinished: list[FsdpUnit]) -> None:
        # No input of these units needs a gradient, so they wait for the final callback, which starts from the outside.
        for unit in reversed(unfinished):
            self.post_backward(unit)
        for unit in self.units:
            for label in ("gathered weights", "gather buffer", "reduce buffer"):
                self.release(label, unit)
        self._last_reduced_by_root.clear()

    def _needs_gathering(self, unit: FsdpUnit) -> bool:
        return bool(unit.shapes) and not self.holds("gathered weights", unit)

    def _gather_into_buffer(self, unit: FsdpUnit) -> None:
        """Fill the unit's "gather buffer", unless a prefetch has done so or the unit has only one shard."""
        if unit is self._last_copied_out:
            self._release_last_copied_out()
        if unit.shards == 1 or self.holds("gather buffer", unit):
            return
        whole_bytes = self.whole_numel(unit) * unit.compute_itemsize
        if self.offloads(unit) or unit.compute_itemsize != unit.stored_itemsize:
            self.hold("shard to send", unit, whole_bytes // unit.shards, stream=GATHER_STREAM)
        self.hold("gather buffer", unit, whole_bytes, stream=GATHER_STREAM)
        self.run_collective(unit, whole_bytes)
        self.release("shard to send", unit)

    def _copy_out(self, unit: FsdpUnit) -> None:
        """Give each of the unit's parameters a whole tensor of its own."""
        for numel in self._shard_numels[unit].values():
            self.hold("gathered weights", unit, numel * unit.shards * unit.compute_itemsize)

    def _release_last_copied_out(self) -> None:
        if self._last_copied_out is not None:
            self.release("gather buffer", self._last_copied_out)
            self._last_copied_out = None


def _shard_numels_by_parameter(unit: FsdpUnit) -> dict[str, int]:
    """Return the elements in one rank's shard of each parameter, whose first dimension is padded to divide evenly."""
    numels = {}
    for name, shape in unit.shapes.items():
        row_count = shape[0] if shape else 1
        rows_per_shard = round_up(row_count, unit.shards) // unit.shards
        numels[name] = rows_per_shard * prod(shape[1:])
    return numels
