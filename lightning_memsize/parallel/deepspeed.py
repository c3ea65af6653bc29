"""DeepSpeed ZeRO: model states as DeepSpeed's own estimator counts them, beside the traced activations.

The sources are `estimate_zero2_model_states_mem_needs` (runtime/zero/stage_1_and_2.py) and
`estimate_zero3_model_states_mem_needs` (runtime/zero/stage3.py) of DeepSpeed 0.19. They assume 16-bit weights and
Adam; here the widths, the frozen weights and the number of moments come from the trace.
"""

from collections import Counter
from collections.abc import Iterator

from lightning_memsize.parallel.optimizer_shares import is_static, with_local_optimizer
from lightning_memsize.records.job import Job
from lightning_memsize.records.parallelism import Zero
from lightning_memsize.records.trace import Alloc, Block, Event, Free, GradientReady, Parameter, Trace

_FP32_BYTES = 4
_ADAM_MOMENTS = 2


def rewrite(trace: Trace, job: Job, zero: Zero) -> list[Event]:
    trace.note("DeepSpeed's model states follow its own estimator and its buckets its config: they were not measured.")
    shards = job.parallelism.world_size if zero.stage else 1
    trainable = [parameter for parameter in trace.parameters if parameter.trainable and job.stage == "fit"]
    local_bytes = {p.name: 0 if zero.offload_optimizer else p.numel * _FP32_BYTES // shards for p in trainable}
    resident = [*_weights(trace.parameters, zero, shards), *_training(trace, trainable, zero, shards)]

    replaced = ["parameters"] * (zero.stage == 3) + ["gradients"] * is_static(trace)
    events: list[Event] = []
    dropped: set[Block] = set()
    for event in with_local_optimizer(trace, local_bytes):
        if isinstance(event, Free) and event.block in dropped:
            continue
        if isinstance(event, Alloc) and event.block.category in replaced:
            dropped.add(event.block)
            continue
        events.append(event)
        # Backward writes each gradient whole, and DeepSpeed moves it into the space that is counted as resident.
        block = event.block if isinstance(event, GradientReady) else None
        if block and block.category == "gradients" and block not in dropped:
            dropped.add(block)
            events.append(Free(block))
    # The first event opens the setup phase.
    events[1:1] = [Alloc(block) for block in resident if block.size_bytes]
    return events


def _weights(parameters: list[Parameter], zero: Zero, shards: int) -> Iterator[Block]:
    if zero.stage < 3 or not parameters:
        return
    total_bytes = sum(parameter.size_bytes for parameter in parameters)
    if not zero.offload_parameters:
        yield Block(total_bytes // shards, "parameters", name="ZeRO weight shard")
    largest_bytes = _largest_layer_bytes(parameters)
    yield Block(largest_bytes, "parameters", name="ZeRO largest layer")
    # A layer stays gathered if it is needed again within the reuse distance, which counts the way there and back.
    kept = min(zero.max_live_parameters, zero.max_reuse_distance // 2 + zero.prefetch_bucket_size)
    kept_bytes = kept * total_bytes // max(1, sum(parameter.numel for parameter in parameters))
    yield Block(min(kept_bytes, total_bytes - largest_bytes), "communication", name="ZeRO gathered weights")


def _training(trace: Trace, trainable: list[Parameter], zero: Zero, shards: int) -> Iterator[Block]:
    numel = sum(parameter.numel for parameter in trainable)
    size_bytes = sum(parameter.size_bytes for parameter in trainable)
    if not numel:
        return
    if zero.stage == 3:
        yield Block(_largest_layer_bytes(trainable), "gradients", name="ZeRO largest layer")
    elif zero.stage < 2:
        yield Block(size_bytes, "gradients", name="ZeRO gradients")
    elif not zero.offload_optimizer:
        yield Block(size_bytes // shards, "gradients", name="ZeRO gradient shard")
    if not zero.offload_optimizer:
        shard_bytes = numel * _FP32_BYTES // shards
        yield Block(shard_bytes, "gradients", name="ZeRO fp32 gradient shard")
        yield Block(shard_bytes, "optimizer_state", name="ZeRO fp32 weight shard")
        if zero.builds_optimizer and not trace.optimizers:
            trace.note("The optimizer in the DeepSpeed config is taken to keep two moments, as Adam does.")
            yield Block(_ADAM_MOMENTS * shard_bytes, "optimizer_state", name="ZeRO moments")
    if zero.stage:
        # Allocated at its full size however small the model is; stages 1 and 2 fill one while they send another.
        for _ in range(2 if zero.overlap_comm and zero.stage < 3 else 1):
            yield Block(zero.reduce_bucket_size * size_bytes // numel, "communication", name="ZeRO reduce bucket")


def _largest_layer_bytes(parameters: list[Parameter]) -> int:
    layers: Counter[str] = Counter()
    for parameter in parameters:
        layers.update(dict.fromkeys(parameter.owners, parameter.size_bytes))
    return max(layers.values(), default=0)
