"""The stages that keep the weights whole: none of ZeRO (runtime/fp16/), and stage_1_and_2.py."""

from itertools import accumulate

from lightning_memsize.memory.parallel.deepspeed.engine import NORM_BYTES, Engine
from lightning_memsize.memory.parallel.ranks import distinct_ranks
from lightning_memsize.records.job import Job
from lightning_memsize.records.parallelism import Zero
from lightning_memsize.records.trace import Block, EmptyCache, Parameter, Trace
from lightning_memsize.units import FP32_BYTES, round_up

# Each partition starts at a multiple of this many elements (nccl_start_alignment_factor).
_ALIGNMENT = 2


class Stage0(Engine):
    """Every rank keeps everything, with an fp32 copy of 16-bit weights."""

    def set_up(self, weights: list[Block]) -> None:
        for block in weights:
            self.place("weights", block)
        if self.itemsize != FP32_BYTES:
            self.hold("fp32 weights", self.numel * FP32_BYTES, "optimizer_state")

    def gradient(self, parameter: Parameter) -> None:
        pass

    def end_backward(self) -> None:
        if self.syncs:
            self.touch("reduce bucket", min(self.numel, self.zero.reduce_bucket_size) * self.itemsize, "communication")

    def step(self) -> None:
        if self.itemsize != FP32_BYTES:
            self.hold("fp32 gradients", self.numel * FP32_BYTES, "gradients")
        self.update(self.numel)
        self.release("fp32 gradients")
        for parameter in self.trainable:
            self.release("gradient", parameter)


class Stages1And2(Engine):
    """The trainable weights are one flat tensor, of which each rank updates an equal stretch."""

    def __init__(self, trace: Trace, job: Job, zero: Zero) -> None:
        super().__init__(trace, job, zero)
        self._shard = round_up(self.numel, _ALIGNMENT * self.ranks) // self.ranks
        ends = accumulate(parameter.numel for parameter in self.trainable)
        self._spans = {each: (end - each.numel, end) for each, end in zip(self.trainable, ends, strict=True)}
        ranks = distinct_ranks([(self._spans.values(), self._shard)], self.ranks)
        self._pieces = max(map(self._pieces_of, ranks), key=self._cost)
        self._bucket: list[Parameter] = []
        self._filled = 0
        # Each backward makes a shard, and later ones are added to the first.
        self._has_shard = False

    def _pieces_of(self, rank: int) -> dict[Parameter, int]:
        low, high = rank * self._shard, (rank + 1) * self._shard
        return {each: min(b, high) - max(a, low) for each, (a, b) in self._spans.items() if a < high and b > low}

    def _cost(self, pieces: dict[Parameter, int]) -> int:
        """A rank keeps the whole gradient of each parameter that it has a piece of."""
        return sum(parameter.size_bytes for parameter in pieces) + NORM_BYTES * max(pieces.values(), default=0)

    def set_up(self, weights: list[Block]) -> None:
        names = {parameter.name for parameter in self.trainable}
        for block in weights:
            self.place("weights to flatten" if block.name in names else "weights", block)
        if not self.numel:
            return
        # Where there is no room for both, the weights are flattened on the host.
        flat_bytes = self._shard * self.ranks * self.itemsize
        self.place("weights to flatten", Block(flat_bytes, "parameters", name="ZeRO flat weights", optional=True))
        self.release("weights to flatten")
        self.events.append(EmptyCache())
        self.hold("flat weights", flat_bytes, "parameters")
        if self.itemsize != FP32_BYTES or self.zero.offload_optimizer:
            self.hold("weight shard", self._shard * self.itemsize, "temporaries")
        if not self.zero.offload_optimizer:
            self.hold("fp32 weight shard", self._shard * FP32_BYTES, "optimizer_state")
        self.release("weight shard")
        if self.zero.offload_optimizer:
            self.hold("offload buffer", max(each.numel for each in self.trainable) * self.itemsize, "communication")
        else:
            self.touch("fp32 gradient shard", self._shard * FP32_BYTES)

    def gradient(self, parameter: Parameter) -> None:
        if not self.holds("reduce bucket"):
            # At its full size however small the model is. One is filled while the other is sent.
            for _ in range(1 + self.zero.overlap_comm):
                self.hold("reduce bucket", self.zero.reduce_bucket_size * self.itemsize, "communication")
        if self.zero.stage == 2 or (self.syncs and self.zero.overlap_comm):
            self._add(parameter)

    def _add(self, parameter: Parameter) -> None:
        if self._filled + parameter.numel > self.zero.reduce_bucket_size:
            self._reduce()
        self._bucket.append(parameter)
        self._filled += parameter.numel
        if parameter.numel <= self.zero.reduce_bucket_size:
            self.release("gradient", parameter)

    def _reduce(self) -> None:
        spans = [self._spans[parameter] for parameter in self._bucket if parameter in self._spans]
        # The bucket is cut into a slice for each rank that it has something for, and several are joined again.
        if len({edge // self._shard for start, end in spans for edge in (start, end - 1)}) > 1:
            self.touch("joined slices", self._filled * self.itemsize, "communication", self.reduce_stream)
        for parameter in self._bucket:
            if parameter in self._pieces:
                self._keep(parameter)
            if parameter in self._pieces or self.zero.stage == 2:
                self.release("gradient", parameter)
        self._bucket, self._filled = [], 0

    def _keep(self, parameter: Parameter) -> None:
        if self.zero.offload_optimizer:
            if self.syncs:
                self.touch("norm", self._pieces[parameter] * NORM_BYTES, stream=self.reduce_stream)
        elif not self._has_shard:
            role = "new gradient shard" if self.holds("gradient shard") else "gradient shard"
            size_bytes = sum(each.size_bytes for each in self._pieces)
            self.hold(role, size_bytes, "gradients", stream=self.reduce_stream)
            self._has_shard = True

    def end_backward(self) -> None:
        if self.zero.stage == 1 and not self.syncs:
            return
        if self.zero.stage == 1 and not self.zero.overlap_comm:
            for parameter in self.trainable:
                self._add(parameter)
        self._reduce()
        self.release("reduce bucket")
        self.release("new gradient shard")
        self._has_shard = False
        for parameter in self.trainable:
            self.release("gradient", parameter)

    def step(self) -> None:
        if self.zero.offload_optimizer:
            return
        self.touch("norm", max(self._pieces.values()) * NORM_BYTES)
        self.flatten_gradients(self._shard)
        self.release("gradient shard")
        self.update(self._shard)
        self.release("fp32 gradient shard")
