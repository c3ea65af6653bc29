"""The stages that keep the weights whole: stage 0, after runtime/fp16/, and stages 1 and 2, after stage_1_and_2.py."""

from lightning_memsize.memory.parallel.deepspeed.engine import NORM_ITEMSIZE, Engine
from lightning_memsize.memory.parallel.ranks import ElementRange, distinct_ranks, numels_in_shard
from lightning_memsize.records.job import Job
from lightning_memsize.records.parallelism import Zero
from lightning_memsize.records.trace import Block, EmptyCache, Parameter, Trace
from lightning_memsize.units import FP32_BYTES, round_up

# Each partition starts at a multiple of this many elements (nccl_start_alignment_factor).
_ALIGNMENT_NUMEL = 2


class Stage0(Engine):
    """DeepSpeed without ZeRO: every rank keeps everything, with an fp32 copy of 16-bit weights."""

    def set_up(self, weights: list[Block]) -> None:
        for block in weights:
            self.hold_block("weights", block)
        if self.itemsize != FP32_BYTES:
            self.hold("fp32 weights", self.trainable_numel * FP32_BYTES, "optimizer_state")

    def on_gradient(self, parameter: Parameter) -> None:
        """Leave the gradient where it is until the optimizer's step."""

    def end_backward(self) -> None:
        if self.syncs:
            bucket_numel = min(self.trainable_numel, self.zero.reduce_bucket_size)
            self.hold_briefly("reduce bucket", bucket_numel * self.itemsize, "communication")

    def step_optimizer(self) -> None:
        if self.itemsize != FP32_BYTES:
            self.hold("fp32 gradients", self.trainable_numel * FP32_BYTES, "gradients")
        self.update_flat_parameter(self.trainable_numel)
        self.release("fp32 gradients")
        for parameter in self.trainable:
            self.release("gradient", parameter)


class Stages1And2(Engine):
    """ZeRO's stages 1 and 2: the trainable weights are one flat tensor, of which each rank updates an equal shard.

    Gradients are copied into a bucket, which is reduced whenever the next one would not fit. A rank then keeps those of
    the parameters that reach into its shard. Stage 2 does this during every backward. Stage 1 accumulates whole
    gradients, and reduces them only in a batch that syncs: during backward under `overlap_comm`, and otherwise after
    it.
    """

    def __init__(self, trace: Trace, job: Job, zero: Zero) -> None:
        super().__init__(trace, job, zero)
        self._shard_numel = round_up(self.trainable_numel, _ALIGNMENT_NUMEL * self.world_size) // self.world_size
        self._ranges = _ranges_in_flat_tensor(self.trainable)
        ranks = distinct_ranks([(self._ranges.values(), self._shard_numel)], self.world_size)
        shards = (numels_in_shard(self._ranges, rank, self._shard_numel) for rank in ranks)
        # The number of elements that the fullest rank has of each parameter that reaches into its shard.
        self._local_numels = max(shards, key=_bytes_that_differ_by_rank)

        self._bucket: list[Parameter] = []
        self._bucket_numel = 0
        # Each backward makes a gradient shard, and later ones are added to the first.
        self._backward_has_made_shard = False

    def set_up(self, weights: list[Block]) -> None:
        trainable_names = {parameter.name for parameter in self.trainable}
        for block in weights:
            label = "weights to flatten" if block.name in trainable_names else "weights"
            self.hold_block(label, block)
        if self.trainable:
            self._flatten_weights()
            self._set_up_optimizer()

    def _flatten_weights(self) -> None:
        flat_bytes = self._shard_numel * self.world_size * self.itemsize
        # Where there is no room for both the weights and their flat copy, they are flattened on the host.
        flat_copy = Block(flat_bytes, "parameters", name="ZeRO flat weights", fallback_bytes=(0,))
        self.hold_block("weights to flatten", flat_copy)
        self.release("weights to flatten")
        self.events.append(EmptyCache())
        self.hold("flat weights", flat_bytes, "parameters")

    def _set_up_optimizer(self) -> None:
        """Copy the rank's shard of the weights for the optimizer, in fp32, on the device or on the host."""
        if self.zero.offload_optimizer:
            self.hold_briefly("weight shard", self._shard_numel * self.itemsize)
            largest_numel = max(parameter.numel for parameter in self.trainable)
            self.hold("offload buffer", largest_numel * self.itemsize, "communication")
            return
        if self.itemsize != FP32_BYTES:
            self.hold("weight shard", self._shard_numel * self.itemsize, "temporaries")
        self.hold("fp32 weight shard", self._shard_numel * FP32_BYTES, "optimizer_state")
        self.release("weight shard")
        self.hold_briefly("fp32 gradient shard", self._shard_numel * FP32_BYTES)

    def on_gradient(self, parameter: Parameter) -> None:
        if not self.holds("reduce bucket"):
            # A bucket has its full size however small the model is. Of two, one is filled while the other is sent.
            bucket_count = 2 if self.zero.overlap_comm else 1
            for _ in range(bucket_count):
                self.hold("reduce bucket", self.zero.reduce_bucket_size * self.itemsize, "communication")
        reduces_during_backward = self.zero.stage == 2 or (self.syncs and self.zero.overlap_comm)
        if reduces_during_backward:
            self._add_to_bucket(parameter)

    def end_backward(self) -> None:
        if self.zero.stage == 1:
            if not self.syncs:
                return
            if not self.zero.overlap_comm:
                for parameter in self.trainable:
                    self._add_to_bucket(parameter)
        self._reduce_bucket()
        self.release("reduce bucket")
        self.release("new gradient shard")
        self._backward_has_made_shard = False
        for parameter in self.trainable:
            self.release("gradient", parameter)

    def step_optimizer(self) -> None:
        if self.zero.offload_optimizer:
            return
        self.hold_briefly("norm", max(self._local_numels.values()) * NORM_ITEMSIZE)
        self.flatten_gradients(self._shard_numel)
        self.release("gradient shard")
        self.update_flat_parameter(self._shard_numel)
        self.release("fp32 gradient shard")

    def _add_to_bucket(self, parameter: Parameter) -> None:
        if self._bucket_numel + parameter.numel > self.zero.reduce_bucket_size:
            self._reduce_bucket()
        self._bucket.append(parameter)
        self._bucket_numel += parameter.numel
        # A gradient that is larger than the bucket is not copied, and is reduced where it is.
        if parameter.numel <= self.zero.reduce_bucket_size:
            self.release("gradient", parameter)

    def _reduce_bucket(self) -> None:
        # The bucket is cut into a slice for each rank that it has something for, and several are joined again.
        if self._bucket_is_for_several_ranks():
            self.hold_briefly("joined slices", self._bucket_numel * self.itemsize, "communication", self.reduce_stream)
        for parameter in self._bucket:
            is_local = parameter in self._local_numels
            if is_local:
                self._keep_gradient(parameter)
            if is_local or self.zero.stage == 2:
                self.release("gradient", parameter)
        self._bucket = []
        self._bucket_numel = 0

    def _bucket_is_for_several_ranks(self) -> bool:
        ranks = set()
        for parameter in self._bucket:
            if parameter in self._ranges:
                start, end = self._ranges[parameter]
                ranks.add(start // self._shard_numel)
                ranks.add((end - 1) // self._shard_numel)
        return len(ranks) > 1

    def _keep_gradient(self, parameter: Parameter) -> None:
        """Move a reduced gradient to the host, or into one tensor that has room for all that the rank keeps."""
        if self.zero.offload_optimizer:
            if self.syncs:
                self.hold_briefly("norm", self._local_numels[parameter] * NORM_ITEMSIZE, stream=self.reduce_stream)
        elif not self._backward_has_made_shard:
            label = "new gradient shard" if self.holds("gradient shard") else "gradient shard"
            size_bytes = sum(local_parameter.size_bytes for local_parameter in self._local_numels)
            self.hold(label, size_bytes, "gradients", stream=self.reduce_stream)
            self._backward_has_made_shard = True


def _ranges_in_flat_tensor(parameters: list[Parameter]) -> dict[Parameter, ElementRange]:
    ranges = {}
    start = 0
    for parameter in parameters:
        ranges[parameter] = (start, start + parameter.numel)
        start += parameter.numel
    return ranges


def _bytes_that_differ_by_rank(local_numels: dict[Parameter, int]) -> int:
    """Return the memory that depends on which parameters reach into a rank's shard, and by how many elements.

    A rank keeps the whole gradient of each such parameter, and takes the norm of its own part of one at a time.
    """
    gradient_bytes = sum(parameter.size_bytes for parameter in local_numels)
    norm_bytes = NORM_ITEMSIZE * max(local_numels.values(), default=0)
    return gradient_bytes + norm_bytes
