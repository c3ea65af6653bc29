"""FullyShardedDataParallel, after torch/distributed/fsdp/_runtime_utils.py and _flat_param.py (2.6 to 2.14)."""

from collections import deque
from itertools import pairwise
from math import prod

from lightning_memsize.memory.parallel.fsdp.base import COPY_STREAM, GATHER_STREAM, REDUCE_STREAM, FsdpRewriter
from lightning_memsize.memory.parallel.ranks import ElementRange, distinct_ranks, numels_in_shard
from lightning_memsize.records.job import Job
from lightning_memsize.records.parallelism import Fsdp
from lightning_memsize.records.trace import Enter, FsdpUnit, Trace
from lightning_memsize.units import round_up

# Each parameter starts at a multiple of this in the flat one (_get_aligned_numel).
_ALIGNMENT_BYTES = 16
# With this many frees of gathered weights outstanding, the host waits for the oldest (_limiter_utils.py).
_FREES_IN_FLIGHT = 2


class Fsdp1(FsdpRewriter):
    """The hooks of FSDP1, in which each unit is one flat parameter that is cut into equal shards.

    A unit is unsharded before its forward and its backward, unless a neighbour has prefetched it, and resharded after
    them. Backward concatenates the unit's gradients into a "flat gradient". Under gradient accumulation that stays
    whole, and only a batch that syncs reduces it to a shard.

    Most of these tensors are used on two streams, so they are retired and not freed. With `limit_all_gathers`, the host
    waits for the device before it gets more than two units ahead, which lets their memory be reused within a batch.
    """

    step_is_forward = True

    def __init__(self, trace: Trace, units: list[FsdpUnit], job: Job, options: Fsdp) -> None:
        super().__init__(trace, units, job)
        self._options = options
        self._ranges = {unit: _ranges_in_flat_parameter(unit) for unit in units}
        self._fullest_rank = self._find_fullest_rank()

        self._forward_prefetches: dict[FsdpUnit, FsdpUnit] = {}
        if options.forward_prefetch:
            for unit, next_unit in pairwise(self._units_in_forward_order()):
                self._forward_prefetches[unit] = next_unit
                self.prefetched_by[next_unit] = unit

        # The units that have finished forward but not backward, each with the unit that finished forward before it.
        self._awaiting_backward: dict[FsdpUnit, FsdpUnit | None] = {}
        self._last_finished_forward: FsdpUnit | None = None
        self._prefetched: set[FsdpUnit] = set()
        # For each free of gathered weights that the host has not waited for, the `retired_count` just after it.
        self._frees_in_flight: deque[int] = deque()

    def _find_fullest_rank(self) -> int:
        """Return the first of the ranks that update the most elements. Padding and frozen weights make ranks differ."""
        sharded_units = [unit for unit in self.units if unit.shards > 1]
        flat_tensors = [(self._ranges[unit].values(), self.shard_numel(unit)) for unit in sharded_units]
        return max(distinct_ranks(flat_tensors, self._options.shards), key=self._trainable_numel_of_rank)

    def _trainable_numel_of_rank(self, rank: int) -> int:
        total = 0
        for unit in self.units:
            for name, numel in self._numels_of_rank(unit, rank).items():
                if self.parameters[name].trainable:
                    total += numel
        return total

    def _numels_of_rank(self, unit: FsdpUnit, rank: int) -> dict[str, int]:
        return numels_in_shard(self._ranges[unit], rank % unit.shards, self.shard_numel(unit))

    def _units_in_forward_order(self) -> list[FsdpUnit]:
        """Return the units that have parameters, in the order in which the trace first enters them."""
        unit_by_module = {unit.modules[0]: unit for unit in self.units if unit.shapes}
        entered_modules = dict.fromkeys(event.module for event in self.trace.events if isinstance(event, Enter))
        return [unit_by_module[module] for module in entered_modules if module in unit_by_module]

    def local_numels(self, unit: FsdpUnit) -> dict[str, int]:
        return dict.fromkeys(unit.shapes, 0) | self._numels_of_rank(unit, self._fullest_rank)

    def shard_numels(self, unit: FsdpUnit) -> dict[str, int]:
        ranges = self._ranges[unit]
        if not ranges:
            return {}
        _, flat_numel = next(reversed(ranges.values()))
        if not flat_numel:
            return {}
        return {"FSDP shard": round_up(flat_numel, unit.shards) // unit.shards}

    def wrap(self, unit: FsdpUnit) -> None:
        flat_parameter_is_the_shard = unit.shards == 1 and not self.offloads(unit)
        if not flat_parameter_is_the_shard:
            self.hold("flat weights", unit, self.whole_numel(unit) * unit.stored_itemsize, category="parameters")
        self.keep_weight_shard(unit)
        if self.offloads(unit) and unit.shards > 1:
            self.hold_briefly("shard for the host", unit, self.shard_numel(unit) * unit.stored_itemsize)
        self.release("flat weights", unit)
        self.release("weights to wrap", unit)

    def after_wrapping(self) -> None:
        """Make each tensor that will be gathered into and free its storage, as `init_flat_param_attributes` does."""
        *inner_units, outermost = self.units
        for unit in [outermost, *inner_units]:
            if unit.shards > 1:
                self.hold_briefly("space to gather in", unit, self.whole_numel(unit) * unit.compute_itemsize)
                if _casts_weights(unit):
                    self.hold_briefly("space to gather in", unit, self.whole_numel(unit) * unit.stored_itemsize)

    def start_batch(self) -> None:
        self._awaiting_backward.clear()
        self._prefetched.clear()
        self._last_finished_forward = None

    def pre_forward(self, unit: FsdpUnit) -> None:
        if unit not in self._prefetched:
            self._unshard(unit)
        if unit in self._forward_prefetches:
            self._prefetch(self._forward_prefetches[unit])

    def post_forward(self, unit: FsdpUnit) -> None:
        if not unit.shapes:
            return
        self._awaiting_backward.setdefault(unit, self._last_finished_forward)
        self._last_finished_forward = unit
        is_root = unit.modules == ("",)
        self._reshard(unit, frees_weights=_is_fully_sharded(unit) and not is_root)

    def ensure_gathered(self, unit: FsdpUnit) -> None:
        if unit.shards > 1 and not self.holds("gathered weights", unit):
            self._unshard(unit)

    def pre_backward(self, unit: FsdpUnit) -> None:
        if unit not in self._prefetched:
            self._unshard(unit)
        if self._options.backward_prefetch == "BACKWARD_PRE":
            self._prefetch_for_backward(unit)

    def post_backward(self, unit: FsdpUnit) -> None:
        frees_weights = self._frees_weights_after_backward(unit)
        names_with_gradients = self.take_names_with_gradients(unit)
        if names_with_gradients:
            self._flatten_gradients(unit, names_with_gradients)
            # This hook runs on the stream that gathered the weights, so nothing else can be using them.
            if frees_weights:
                self.release("gathered weights", unit)
        self._reshard(unit, frees_weights=frees_weights)
        if self._options.backward_prefetch == "BACKWARD_POST":
            self._prefetch_for_backward(unit)
        self._awaiting_backward.pop(unit, None)
        if self.syncs and self.holds("flat gradient", unit):
            self._reduce_flat_gradient(unit)

    def end_backward(self, unfinished: list[FsdpUnit]) -> None:
        for unit in unfinished:
            self.post_backward(unit)
        if self.syncs and any(map(self.offloads, self.units)):
            self.wait_for_device()
        for unit in self.units:
            if self.holds("gathered weights", unit):
                self._reshard(unit, frees_weights=self._frees_weights_after_backward(unit))
            # The shard is copied to the host at once, but stays in `_saved_grad_shard` until this final callback.
            if self.offloads(unit):
                self.release("gradient shard", unit)

    def drop_gradient_shard(self, unit: FsdpUnit) -> None:
        is_used_on_two_streams = _reduces_in_place(unit) or "HYBRID" in self._options.sharding_strategy
        if is_used_on_two_streams:
            self.retire("gradient shard", unit)
        else:
            self.release("gradient shard", unit)

    def _frees_weights_after_backward(self, unit: FsdpUnit) -> bool:
        """Return whether the unit's gathered weights go. Unless it is fully sharded, they stay during accumulation."""
        return self.syncs or _is_fully_sharded(unit)

    def _flatten_gradients(self, unit: FsdpUnit, names_with_gradients: set[str]) -> None:
        """Concatenate the unit's gradients, with zeros for the parameters that are frozen or unused.

        This is the backward of splitting the flat parameter into views. It runs where the split did, on the stream that
        gathers.
        """

        def hold_gradient(label: str, size_bytes: int) -> None:
            self.hold(label, unit, size_bytes, category="gradients", stream=GATHER_STREAM)

        for name in unit.shapes:
            if name not in names_with_gradients:
                hold_gradient("zeros", self.parameters[name].size_bytes)

        flat_bytes = self.whole_numel(unit) * unit.compute_itemsize
        flat_role = "gradient shard" if _reduces_in_place(unit) else "flat gradient"
        has_earlier_gradient = self.holds(flat_role, unit)
        # On a CPU the batches between the first and the last are not rehearsed. They add to a gradient, and keep it.
        skips_middle_batches = self.job.target.kind != "cuda" and self.job.accumulate_grad_batches > 2
        stands_for_middle_batch = skips_middle_batches and not self.syncs
        if not has_earlier_gradient:
            hold_gradient(flat_role, flat_bytes)
        if has_earlier_gradient or stands_for_middle_batch:
            hold_gradient("gradient to add", flat_bytes)
        self.release("zeros", unit)
        self.retire("whole gradients", unit)
        self.release("gradient to add", unit)

    def _reduce_flat_gradient(self, unit: FsdpUnit) -> None:
        if unit.reduce_itemsize != unit.compute_itemsize and unit.shards > 1:
            self.hold("gradient to send", unit, self.whole_numel(unit) * unit.reduce_itemsize, stream=REDUCE_STREAM)
        self.reduce_to_gradient_shard(unit, self.shard_numel(unit))
        self.release("gradient to send", unit)
        self.retire("flat gradient", unit)

    def _prefetch_for_backward(self, unit: FsdpUnit) -> None:
        """Prefetch the unit that finished forward just before this one, unless its backward is over already."""
        previous = self._awaiting_backward.get(unit)
        if previous is not None and previous in self._awaiting_backward:
            self._prefetch(previous)

    def _prefetch(self, unit: FsdpUnit) -> None:
        if unit not in self._prefetched:
            self._unshard(unit)
            self._prefetched.add(unit)

    def _unshard(self, unit: FsdpUnit) -> None:
        """Make the unit's weights whole, on the device and in the dtype that it computes in."""
        if not unit.shapes:
            return
        is_sharded = unit.shards > 1
        gathers = is_sharded and not self.holds("gathered weights", unit)
        # Without sharding there is nothing to gather, and the copy of the shard is what forward uses.
        needs_cast = _casts_weights(unit) and (gathers or not is_sharded)
        if needs_cast or self.offloads(unit):
            self._copy_shard(unit)

        if len(self._frees_in_flight) >= _FREES_IN_FLIGHT:
            self.wait_for_device(until_retired_count=self._frees_in_flight.popleft())
        if gathers:
            whole_bytes = self.whole_numel(unit) * unit.compute_itemsize
            self.hold("gathered weights", unit, whole_bytes, stream=GATHER_STREAM)
            self.run_collective(unit, whole_bytes)
        # A cast shard goes at once. The original parameters are views of any other copy until the unit is resharded.
        if _casts_weights(unit) and is_sharded:
            self.retire("shard to send", unit)

    def _copy_shard(self, unit: FsdpUnit) -> None:
        """Hold a copy of the unit's shard on the device, in the dtype that the unit computes in."""
        if self.holds("shard to send", unit):
            return
        numel = self.shard_numel(unit)
        self.hold("shard to send", unit, numel * unit.compute_itemsize, stream=COPY_STREAM)
        if _casts_weights(unit) and self.offloads(unit):
            self.hold_briefly("shard from the host", unit, numel * unit.stored_itemsize, stream=COPY_STREAM)

    def _reshard(self, unit: FsdpUnit, *, frees_weights: bool) -> None:
        """Let go of the copy of the unit's shard and, if it `frees_weights`, of its gathered weights."""
        self._prefetched.discard(unit)
        self.retire("shard to send", unit)
        if frees_weights and unit.shapes and unit.shards > 1:
            self.retire("gathered weights", unit)
            if self._options.limit_all_gathers:
                self._frees_in_flight.append(self.retired_count)


def _is_fully_sharded(unit: FsdpUnit) -> bool:
    """Return whether the unit has FSDP's default of resharding after forward, as under FULL_SHARD."""
    return unit.reshard_after_forward is None


def _casts_weights(unit: FsdpUnit) -> bool:
    return unit.compute_itemsize != unit.stored_itemsize


def _reduces_in_place(unit: FsdpUnit) -> bool:
    """Return whether the flat gradient itself becomes the gradient shard, as it does with no sharding and no cast."""
    return unit.shards == 1 and unit.compute_itemsize == unit.reduce_itemsize == unit.stored_itemsize


def _ranges_in_flat_parameter(unit: FsdpUnit) -> dict[str, ElementRange]:
    """Return where each of the unit's parameters lies in the flat one, by name."""
    alignment_numel = max(_ALIGNMENT_BYTES // unit.compute_itemsize, 1)
    ranges = {}
    end = 0
    for name, shape in unit.shapes.items():
        start = round_up(end, alignment_numel)
        end = start + prod(shape)
        ranges[name] = (start, end)
    return ranges
