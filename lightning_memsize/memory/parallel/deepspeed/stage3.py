"""Stage 3, after stage3.py and partitioned_param_coordinator.py: each module gathers its own weights."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from lightning_memsize.memory.parallel.deepspeed.engine import GATHER_STREAM, NORM_BYTES, Engine
from lightning_memsize.records.job import Job
from lightning_memsize.records.parallelism import Zero
from lightning_memsize.records.trace import Backward, Block, Enter, Event, Exit, Parameter, Phase, Trace, lineage_of
from lightning_memsize.units import FP32_BYTES, round_up


class Hook(NamedTuple):
    module: str
    fetches: bool
    """Otherwise it releases."""


class Stage3(Engine):
    def __init__(self, trace: Trace, job: Job, zero: Zero) -> None:
        super().__init__(trace, job, zero)
        self.owned: dict[str, list[Parameter]] = {}
        for parameter in trace.parameters:
            for owner in parameter.owners:
                self.owned.setdefault(owner, []).append(parameter)
        self._groups = [0]
        for parameter in self.trainable:
            if self._groups[-1] >= zero.sub_group_size:
                self._groups.append(0)
            self._groups[-1] += self._piece(parameter)
        self._bucket: list[Parameter] = []
        self._filled = 0

    def _piece(self, parameter: Parameter) -> int:
        return round_up(parameter.numel, self.ranks) // self.ranks

    def padded_bytes(self, parameter: Parameter) -> int:
        return self._piece(parameter) * self.ranks * parameter.size_bytes // max(parameter.numel, 1)

    def persists(self, parameter: Parameter) -> bool:
        return parameter.numel <= self.zero.persistence_threshold

    def set_up(self, weights: list[Block]) -> None:
        zero, parameters = self.zero, self.trace.parameters
        # `zero.Init` partitions each weight as it is made, in fp32 at first. Any others arrive all together.
        late = [each.numel for each in parameters if each.name not in self.trace.early_weights]
        self.touch("weight to partition", max(late, default=0) * (FP32_BYTES + self.itemsize), "parameters")
        for block in weights:
            if block.name in self.trace.early_weights:
                self.place("weights to partition", block)
        self.release("weights to partition")
        if not zero.offload_parameters:
            self.hold("weight shard", sum(map(self.padded_bytes, parameters)) // self.ranks, "parameters")
        for parameter in filter(self.persists, parameters):
            self.hold("small weights", self.padded_bytes(parameter), "parameters", parameter)
        if not self.numel:
            return
        if not zero.offload_optimizer:
            for numel in self._groups:
                self.hold("fp32 weight shard", numel * FP32_BYTES, "optimizer_state")
                self.touch("copy of the fp32 shard", numel * FP32_BYTES)
        self.hold("reduce bucket", zero.reduce_bucket_size * self.itemsize, "communication")
        if not zero.offload_optimizer:
            self.hold("gradient shard", sum(self._groups) * self.itemsize, "gradients")

    def run_batch(self, events: list[Event]) -> None:
        hooked = list(_with_hooks(events))
        order = [event.module for event in hooked if isinstance(event, Hook) and event.fetches]
        if self.numel and not any(isinstance(event, Backward) for event in events):
            # Validation follows the order that training recorded, so it keeps weights for a backward.
            order += order[::-1]
        coordinator = Coordinator(self, order)
        for event in hooked:
            if isinstance(event, Hook):
                (coordinator.fetch if event.fetches else coordinator.release)(event.module)
            else:
                if isinstance(event, Phase) and event.name == "optimizer":
                    coordinator.release_all()
                self.play(event)
        coordinator.release_all()

    def gradient(self, parameter: Parameter) -> None:
        if self._filled + parameter.numel > self.zero.reduce_bucket_size:
            self._reduce()
        self._bucket.append(parameter)
        self._filled += parameter.numel
        if self._filled <= self.zero.reduce_bucket_size:
            self.release("gradient", parameter)

    def _reduce(self) -> None:
        bucket = self._bucket
        if len(bucket) > 1 or self._filled % self.ranks:
            size_bytes = sum(map(self.padded_bytes, bucket))
            self.hold("gradients to send", size_bytes, "communication", stream=self.reduce_stream)
        if self.zero.offload_optimizer and self.syncs:
            self.touch("norm", max(map(self._piece, bucket), default=0) * NORM_BYTES, stream=self.reduce_stream)
        for parameter in bucket:
            self.release("gradient", parameter)
        self.release("gradients to send")
        self._bucket, self._filled = [], 0

    def end_backward(self) -> None:
        self._reduce()

    def step(self) -> None:
        if self.zero.offload_optimizer:
            return
        self.touch("norm", max(map(self._piece, self.trainable)) * NORM_BYTES)
        for group, numel in enumerate(self._groups):
            self.flatten_gradients(numel)
            self.update(numel, group)
            self.release("fp32 gradient shard")


class Coordinator:
    """Gathers and releases weights in one batch, knowing the order in which its modules run."""

    def __init__(self, engine: Stage3, order: list[str]) -> None:
        self._engine, self._zero = engine, engine.zero
        owned = [engine.owned.get(module, []) for module in order]
        self._queue = [(step, parameter) for step, parameters in enumerate(owned) for parameter in parameters]
        self._passed = [0, *accumulate(sum(each.numel for each in parameters) for parameters in owned)]
        self._uses: dict[Parameter, list[int]] = {}
        for step, parameter in self._queue:
            self._uses.setdefault(parameter, []).append(step)
        self._step = self._queued = self._live = 0
        self._fetched_for: dict[Parameter, int] = {}
        self._available: dict[Parameter, None] = {}
        self._in_flight: dict[Parameter, tuple[Parameter, ...]] = {}
        self._awaited: Counter[tuple[Parameter, ...]] = Counter()
        self._users: Counter[Parameter] = Counter()

    def fetch(self, module: str) -> None:
        parameters = self._engine.owned.get(module, [])
        self._gather([parameter for parameter in parameters if self._is_absent(parameter)])
        for parameter in parameters:
            self._users[parameter] += 1
            self._await(parameter)
        wanted = min(self._zero.max_live_parameters - self._live, self._zero.prefetch_bucket_size)
        ahead: dict[Parameter, None] = {}
        while self._queued < len(self._queue) and (wanted > 0 or self._queue[self._queued][0] <= self._step):
            step, parameter = self._queue[self._queued]
            self._queued += 1
            self._fetched_for[parameter] = step
            if self._is_absent(parameter) and parameter not in ahead:
                ahead[parameter] = None
                wanted -= parameter.numel
        self._gather(list(ahead))
        self._step += 1

    def release(self, module: str) -> None:
        for parameter in self._engine.owned.get(module, []):
            self._users[parameter] -= 1
            uses = self._uses.get(parameter, [])
            index = bisect_left(uses, self._step)
            is_near = index < len(uses) and (
                self._passed[uses[index]] - self._passed[self._step] < self._zero.max_reuse_distance
            )
            is_prefetched = self._fetched_for.get(parameter, 0) > self._step
            if parameter in self._available and not (is_near or is_prefetched or self._users[parameter] > 0):
                self._drop(parameter)

    def release_all(self) -> None:
        for parameter in list(self._available):
            self._await(parameter)
            self._drop(parameter)

    def _is_absent(self, parameter: Parameter) -> bool:
        return parameter not in self._available and not self._engine.persists(parameter)

    def _gather(self, parameters: list[Parameter]) -> None:
        self._available.update(dict.fromkeys(parameters))
        self._live += sum(parameter.numel for parameter in parameters)
        if len(parameters) == 1:
            self._hold(parameters[0])
        elif parameters:
            size_bytes = sum(map(self._engine.padded_bytes, parameters))
            self._engine.hold("gather buffer", size_bytes, "communication", parameters[0], GATHER_STREAM)
            self._in_flight.update(dict.fromkeys(parameters, tuple(parameters)))

    def _await(self, parameter: Parameter) -> None:
        """The first use of a weight in a buffer copies them all out, but the buffer lasts until the last is used."""
        if not (group := self._in_flight.pop(parameter, ())):
            return
        first = group[0]
        if not self._awaited[group]:
            for member in group:
                self._hold(member)
        self._awaited[group] += 1
        if self._awaited[group] == len(group):
            del self._awaited[group]
            self._engine.release("gather buffer", first)

    def _hold(self, parameter: Parameter) -> None:
        size_bytes = self._engine.padded_bytes(parameter)
        self._engine.hold("gathered weights", size_bytes, "communication", parameter, GATHER_STREAM)

    def _drop(self, parameter: Parameter) -> None:
        del self._available[parameter]
        self._live -= parameter.numel
        self._engine.release("gathered weights", parameter)


def _with_hooks(events: list[Event]) -> Iterator[Event | Hook]:
    """A module is fetched as its forward or its backward starts, and released as that ends."""
    inside: list[str] = []
    for event in events:
        yield event
        if isinstance(event, Enter | Exit):
            yield Hook(event.module, isinstance(event, Enter))
        elif isinstance(event, Backward):
            lineage = lineage_of(event.module)
            yield from (Hook(module, False) for module in reversed(inside) if module not in lineage)
            yield from (Hook(module, True) for module in lineage if module not in inside)
            inside = lineage
