"""Stage 3, after stage3.py and partitioned_param_coordinator.py: each module gathers its own weights."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from lightning_memsize.memory.parallel.deepspeed.engine import GATHER_STREAM, NORM_ITEMSIZE, Engine
from lightning_memsize.records.job import Job
from lightning_memsize.records.parallelism import Zero
from lightning_memsize.records.trace import Backward, Block, Enter, Event, Exit, Parameter, Phase, Trace, lineage_of
from lightning_memsize.units import FP32_BYTES, round_up


class _FetchModule(NamedTuple):
    """The point at which a module's forward or backward starts, and needs the module's weights."""

    module: str


class _ReleaseModule(NamedTuple):
    """The point at which a module's forward or backward ends."""

    module: str


class Stage3(Engine):
    """ZeRO's stage 3: each rank keeps an equal partition of every weight, and of its gradient and optimizer state.

    Small weights also stay whole on every rank. The others are gathered around each module's forward and backward, by a
    `_Coordinator` for each batch. Gradients are reduced through one lasting bucket, and the optimizer updates the
    partitions in groups of about `sub_group_size` elements.
    """

    def __init__(self, trace: Trace, job: Job, zero: Zero) -> None:
        super().__init__(trace, job, zero)
        self._parameters_by_module: dict[str, list[Parameter]] = {}
        for parameter in trace.parameters:
            for owner in parameter.owners:
                self._parameters_by_module.setdefault(owner, []).append(parameter)

        self._group_numels = [0]
        for parameter in self.trainable:
            if self._group_numels[-1] >= zero.sub_group_size:
                self._group_numels.append(0)
            self._group_numels[-1] += self._partition_numel(parameter)

        self._bucket: list[Parameter] = []
        self._bucket_numel = 0

    def parameters_of(self, module: str) -> list[Parameter]:
        """Return the parameters that a module holds directly."""
        return self._parameters_by_module.get(module, [])

    def padded_bytes(self, parameter: Parameter) -> int:
        """Return the size of a gathered weight, which is padded to divide evenly among the ranks."""
        padded_numel = round_up(parameter.numel, self.world_size)
        return padded_numel * parameter.size_bytes // max(parameter.numel, 1)

    def persists(self, parameter: Parameter) -> bool:
        """Return whether a weight is small enough to stay gathered for the whole run."""
        return parameter.numel <= self.zero.persistence_threshold

    def _partition_numel(self, parameter: Parameter) -> int:
        return round_up(parameter.numel, self.world_size) // self.world_size

    def set_up(self, weights: list[Block]) -> None:
        self._partition_weights(weights)
        if not self.trainable:
            return
        optimizer_is_on_device = not self.zero.offload_optimizer
        if optimizer_is_on_device:
            for numel in self._group_numels:
                self.hold("fp32 weight shard", numel * FP32_BYTES, "optimizer_state")
                self.hold_briefly("copy of the fp32 shard", numel * FP32_BYTES)
        self.hold("reduce bucket", self.zero.reduce_bucket_size * self.itemsize, "communication")
        if optimizer_is_on_device:
            self.hold("gradient shard", sum(self._group_numels) * self.itemsize, "gradients")

    def _partition_weights(self, weights: list[Block]) -> None:
        parameters = self.trace.parameters
        early_names = self.trace.early_weights
        # `zero.Init` partitions each weight as it is made, in fp32 at first.
        late_numels = [parameter.numel for parameter in parameters if parameter.name not in early_names]
        largest_late_bytes = max(late_numels, default=0) * (FP32_BYTES + self.itemsize)
        self.hold_briefly("weight to partition", largest_late_bytes, "parameters")
        # The weights that were made before the strategy was set up arrive all together.
        for block in weights:
            if block.name in early_names:
                self.hold_block("weights to partition", block)
        self.release("weights to partition")

        if not self.zero.offload_parameters:
            self.hold("weight shard", sum(map(self.padded_bytes, parameters)) // self.world_size, "parameters")
        for parameter in parameters:
            if self.persists(parameter):
                self.hold("small weights", self.padded_bytes(parameter), "parameters", parameter)

    def play_batch(self, events: list[Event]) -> None:
        hooked_events = list(_with_hooks(events))
        fetched_modules = [event.module for event in hooked_events if isinstance(event, _FetchModule)]
        has_backward = any(isinstance(event, Backward) for event in events)
        if self.trainable and not has_backward:
            # Validation follows the sequence that training recorded, so it keeps weights for a backward.
            fetched_modules += fetched_modules[::-1]

        coordinator = _Coordinator(self, fetched_modules)
        for event in hooked_events:
            if isinstance(event, _FetchModule):
                coordinator.fetch(event.module)
            elif isinstance(event, _ReleaseModule):
                coordinator.release(event.module)
            else:
                if isinstance(event, Phase) and event.name == "optimizer":
                    coordinator.release_all()
                self.play(event)
        coordinator.release_all()

    def on_gradient(self, parameter: Parameter) -> None:
        if self._bucket_numel + parameter.numel > self.zero.reduce_bucket_size:
            self._reduce_bucket()
        self._bucket.append(parameter)
        self._bucket_numel += parameter.numel
        # A gradient that is larger than the bucket is not copied, and stays until it has been reduced.
        if self._bucket_numel <= self.zero.reduce_bucket_size:
            self.release("gradient", parameter)

    def end_backward(self) -> None:
        self._reduce_bucket()

    def step_optimizer(self) -> None:
        if self.zero.offload_optimizer:
            return
        self.hold_briefly("norm", self._norm_bytes(self.trainable))
        for group, numel in enumerate(self._group_numels):
            self.flatten_gradients(numel)
            self.update_flat_parameter(numel, group)
            self.release("fp32 gradient shard")

    def _reduce_bucket(self) -> None:
        # Only a lone gradient that needs no padding is sent without being copied.
        needs_padding = self._bucket_numel % self.world_size != 0
        if len(self._bucket) > 1 or needs_padding:
            size_bytes = sum(map(self.padded_bytes, self._bucket))
            self.hold("gradients to send", size_bytes, "communication", stream=self.reduce_stream)
        if self.zero.offload_optimizer and self.syncs:
            self.hold_briefly("norm", self._norm_bytes(self._bucket), stream=self.reduce_stream)
        for parameter in self._bucket:
            self.release("gradient", parameter)
        self.release("gradients to send")
        self._bucket = []
        self._bucket_numel = 0

    def _norm_bytes(self, parameters: list[Parameter]) -> int:
        """Return the memory for taking the norms of the parameters' gradient partitions, one at a time."""
        return max(map(self._partition_numel, parameters), default=0) * NORM_ITEMSIZE


class _Coordinator:
    """Gathers and releases the weights during one batch, knowing the sequence in which its modules will be fetched.

    Each fetch gathers what its module lacks, and then prefetches the weights of the next modules until it has about
    `prefetch_bucket_size` more elements, or `max_live_parameters` in all. A release drops a weight unless it is still
    in use, has been prefetched for a later fetch, or is needed again within `max_reuse_distance` elements.

    Take three layers of 100 elements, fetched as a, b, c for forward and c, b, a for backward, with a prefetch size of
    100 and a reuse distance of 150. Fetching a gathers a and prefetches b. Releasing a drops it, since 400 elements are
    fetched before it is needed again. Fetching b prefetches c. Releasing c keeps it, since it is the very next to be
    used.
    """

    def __init__(self, engine: Stage3, fetched_modules: list[str]) -> None:
        self._engine = engine
        self._zero = engine.zero

        # The batch's fetches are numbered from 0. These are all uses of a weight, each with the number of its fetch.
        self._uses: list[tuple[int, Parameter]] = []
        self._fetches_using: dict[Parameter, list[int]] = {}
        # For each fetch, the number of elements that all earlier fetches use.
        self._numel_before = [0]
        for fetch, module in enumerate(fetched_modules):
            parameters = engine.parameters_of(module)
            for parameter in parameters:
                self._uses.append((fetch, parameter))
                self._fetches_using.setdefault(parameter, []).append(fetch)
            self._numel_before.append(self._numel_before[-1] + sum(parameter.numel for parameter in parameters))

        self._next_fetch = 0
        # The index in `_uses` up to which prefetching has looked, and for each weight the last fetch that it has seen.
        self._next_use = 0
        self._prefetched_for: dict[Parameter, int] = {}
        # The weights that are gathered or being gathered, oldest first, and their number of elements.
        self._gathered: dict[Parameter, None] = {}
        self._gathered_numel = 0
        # For each weight that has not been awaited since it was gathered into a shared buffer, all of that buffer's.
        self._in_flight: dict[Parameter, tuple[Parameter, ...]] = {}
        self._awaited_counts: Counter[tuple[Parameter, ...]] = Counter()
        # The number of modules that have fetched each weight and not yet released it.
        self._user_counts: Counter[Parameter] = Counter()

    def fetch(self, module: str) -> None:
        """Make the module's weights whole, and start gathering those that come next."""
        parameters = self._engine.parameters_of(module)
        self._gather([parameter for parameter in parameters if self._needs_gathering(parameter)])
        for parameter in parameters:
            self._user_counts[parameter] += 1
            self._await(parameter)
        self._prefetch()
        self._next_fetch += 1

    def release(self, module: str) -> None:
        """Drop those of the module's weights that are not needed again soon."""
        for parameter in self._engine.parameters_of(module):
            self._user_counts[parameter] -= 1
            if parameter in self._gathered and not self._is_worth_keeping(parameter):
                self._drop(parameter)

    def release_all(self) -> None:
        """Drop every gathered weight, as before the optimizer's step."""
        for parameter in list(self._gathered):
            self._await(parameter)
            self._drop(parameter)

    def _prefetch(self) -> None:
        room_numel = self._zero.max_live_parameters - self._gathered_numel
        wanted_numel = min(room_numel, self._zero.prefetch_bucket_size)
        upcoming: dict[Parameter, None] = {}
        while self._next_use < len(self._uses):
            fetch, parameter = self._uses[self._next_use]
            # The uses up to the current fetch are always consumed, even with nothing to be prefetched.
            if wanted_numel <= 0 and fetch > self._next_fetch:
                break
            self._next_use += 1
            self._prefetched_for[parameter] = fetch
            if self._needs_gathering(parameter) and parameter not in upcoming:
                upcoming[parameter] = None
                wanted_numel -= parameter.numel
        self._gather(list(upcoming))

    def _needs_gathering(self, parameter: Parameter) -> bool:
        return parameter not in self._gathered and not self._engine.persists(parameter)

    def _is_worth_keeping(self, parameter: Parameter) -> bool:
        if self._user_counts[parameter] > 0:
            return True
        prefetched_for = self._prefetched_for.get(parameter)
        if prefetched_for is not None and prefetched_for > self._next_fetch:
            return True
        fetches = self._fetches_using.get(parameter, [])
        index = bisect_left(fetches, self._next_fetch)
        if index == len(fetches):
            return False
        reuse_distance = self._numel_before[fetches[index]] - self._numel_before[self._next_fetch]
        return reuse_distance < self._zero.max_reuse_distance

    def _gather(self, parameters: list[Parameter]) -> None:
        """Start gathering weights. A lone one goes straight into its own tensor, and several into a shared buffer."""
        self._gathered.update(dict.fromkeys(parameters))
        self._gathered_numel += sum(parameter.numel for parameter in parameters)
        if len(parameters) == 1:
            self._hold_whole(parameters[0])
        elif parameters:
            size_bytes = sum(map(self._engine.padded_bytes, parameters))
            self._engine.hold("gather buffer", size_bytes, "communication", parameters[0], GATHER_STREAM)
            self._in_flight.update(dict.fromkeys(parameters, tuple(parameters)))

    def _await(self, parameter: Parameter) -> None:
        """Finish gathering a weight that may be in a shared buffer.

        The first weight to be awaited copies them all out, but the buffer lasts until the last has been awaited.
        """
        group = self._in_flight.pop(parameter, None)
        if group is None:
            return
        if not self._awaited_counts[group]:
            for member in group:
                self._hold_whole(member)
        self._awaited_counts[group] += 1
        if self._awaited_counts[group] == len(group):
            del self._awaited_counts[group]
            self._engine.release("gather buffer", group[0])

    def _hold_whole(self, parameter: Parameter) -> None:
        size_bytes = self._engine.padded_bytes(parameter)
        self._engine.hold("gathered weights", size_bytes, "communication", parameter, GATHER_STREAM)

    def _drop(self, parameter: Parameter) -> None:
        del self._gathered[parameter]
        self._gathered_numel -= parameter.numel
        self._engine.release("gathered weights", parameter)


def _with_hooks(events: list[Event]) -> Iterator[Event | _FetchModule | _ReleaseModule]:
    """Yield the events, with a fetch where each module's forward or backward starts and a release where it ends."""
    # The modules that backward is working in, outermost first.
    open_modules: list[str] = []
    for event in events:
        yield event
        if isinstance(event, Enter):
            yield _FetchModule(event.module)
        elif isinstance(event, Exit):
            yield _ReleaseModule(event.module)
        elif isinstance(event, Backward):
            lineage = lineage_of(event.module)
            for module in reversed(open_modules):
                if module not in lineage:
                    yield _ReleaseModule(module)
            for module in lineage:
                if module not in open_modules:
                    yield _FetchModule(module)
            open_modules = lineage
