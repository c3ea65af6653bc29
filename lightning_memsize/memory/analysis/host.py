"""What a run takes from the host besides the tensors on its device."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_memsize.memory.trace_reading import peak_bytes_of
from lightning_memsize.records.job import Job
from lightning_memsize.records.notes import Growth, Omission
from lightning_memsize.records.schedule import EpochProfile
from lightning_memsize.records.trace import Trace
from lightning_memsize.units import FP32_BYTES, format_bytes


class HostNeeds(NamedTuple):
    """The host memory that one process of a run takes."""

    terms: dict[str, int]
    """The bytes for each purpose that takes any. Only the first process has the term "checkpoint"."""
    shared_bytes: int
    """The part of the term "loaders" that is in /dev/shm."""


class _ModelState(NamedTuple):
    """The size of the whole model's state, before any sharding."""

    weight_bytes: int
    optimizer_bytes: int


class _LoaderMemory(NamedTuple):
    """The host memory of the batches that loaders have ready or are preparing."""

    total_bytes: int
    shared_bytes: int
    """The part of `total_bytes` that is in /dev/shm."""


def host_needs(single: Trace, job: Job) -> HostNeeds:
    """Return what one process takes from the host. `single` is the trace of the whole model on one device."""
    state = _ModelState(peak_bytes_of(single, "parameters"), peak_bytes_of(single, "optimizer_state"))
    loaders = _memory_of_all_loaders(single, job)
    terms = {
        "loaders": loaders.total_bytes,
        "collected": sum(note.host_bytes * note.batches for note in single.notes if isinstance(note, Growth)),
        "offloaded": _offloaded_bytes(single, job, state),
        "paged": single.paged_bytes,
        "checkpoint": _checkpoint_bytes(job, state),
    }
    return HostNeeds({name: size_bytes for name, size_bytes in terms.items() if size_bytes}, loaders.shared_bytes)


def bytes_for_all_ranks(terms: dict[str, int], ranks: int) -> int:
    """Return what these terms of one process come to on a machine with `ranks` processes, of which one saves."""
    total_bytes = 0
    for name, size_bytes in terms.items():
        process_count = 1 if name == "checkpoint" else ranks
        total_bytes += process_count * size_bytes
    return total_bytes


def shortages(needs: HostNeeds, job: Job) -> Iterator[Omission]:
    """Yield a note for each kind of host memory that this machine has too little of.

    On a CPU only shared memory gets a note, since the rest is part of the verdict itself.
    """
    host = job.target.host
    if host is None:
        return
    total_bytes = bytes_for_all_ranks(needs.terms, host.ranks)
    if job.target.kind != "cpu" and total_bytes > host.free_bytes:
        amounts = f"{format_bytes(total_bytes)} and has {format_bytes(host.free_bytes)}"
        largest_term = max(needs.terms, key=lambda name: needs.terms[name])
        yield Omission("host_short", amounts, largest_term)
    shared_bytes = needs.shared_bytes * host.ranks
    if host.shared_bytes is not None and shared_bytes > host.shared_bytes:
        yield Omission("shared_short", format_bytes(shared_bytes), format_bytes(host.shared_bytes))


def _memory_of_all_loaders(single: Trace, job: Job) -> _LoaderMemory:
    """Return the most that the loaders of the main loop and of the other loops hold at once."""
    schedule = job.schedule
    profiles = list(schedule.inference)
    if job.stage == "fit":
        profiles.insert(0, schedule.training)
    if not profiles:
        return _LoaderMemory(0, 0)

    # The trace has the size of a batch of the main loop only.
    main = _memory_of_loop(profiles[0], single.input_bytes, job)
    others = [_memory_of_loop(profile, 0, job) for profile in profiles[1:]]
    other = max(others, default=_LoaderMemory(0, 0))

    # The queues are used up by the end of an epoch, so only validation within an epoch finds those of training full.
    validates_between_epochs = True
    if job.loop is not None:
        validates_between_epochs = job.loop.batches_between_validations is None and job.loop.validations_per_epoch <= 1
    if validates_between_epochs:
        return _LoaderMemory(max(main.total_bytes, other.total_bytes), max(main.shared_bytes, other.shared_bytes))
    return _LoaderMemory(main.total_bytes + other.total_bytes, main.shared_bytes + other.shared_bytes)


def _memory_of_loop(profile: EpochProfile, input_bytes: int, job: Job) -> _LoaderMemory:
    """Return what the loaders of one loop hold, after torch/utils/data/dataloader.py.

    A loader whose batch has no known size is given an equal part of the step's `input_bytes`.
    """
    total_bytes = 0
    shared_bytes = 0
    for queue in profile.queues:
        batch_bytes = queue.batch_bytes or input_bytes // len(profile.queues)
        queued_batches = queue.workers * queue.prefetch + 1
        if profile.batches:
            queued_batches = min(queued_batches, profile.batches)
        busy_workers = min(queue.workers, queued_batches)

        # Each worker also holds the samples that it is collating.
        total_bytes += busy_workers * batch_bytes
        if queue.pinned and job.target.kind == "cuda":
            # A thread moves each batch on to pinned memory, whose blocks are powers of two (CachingHostAllocator.h).
            pinned_batch_bytes = 1 << (batch_bytes - 1).bit_length()
            total_bytes += queued_batches * pinned_batch_bytes + busy_workers * batch_bytes
            shared_bytes += busy_workers * batch_bytes
        elif queue.workers:
            total_bytes += queued_batches * batch_bytes
            shared_bytes += queued_batches * batch_bytes
            if job.target.kind == "cpu":
                # The batch that is in use is the step's input, which the trace has counted.
                total_bytes -= batch_bytes
    return _LoaderMemory(total_bytes, shared_bytes)


def _offloaded_bytes(single: Trace, job: Job, state: _ModelState) -> int:
    """Return the size of the state that DeepSpeed or FSDP keeps on the host for one rank."""
    if job.target.kind == "cpu":
        return 0
    trained = []
    if job.stage == "fit":
        trained = [parameter for parameter in single.parameters if parameter.trainable]
    # The number of values that the optimizer holds for each trained one.
    moments = state.optimizer_bytes / max(sum(parameter.size_bytes for parameter in trained), 1)

    zero = job.parallelism.zero
    if zero is None:
        return _offloaded_by_fsdp(single, {parameter.name for parameter in trained}, moments)

    offloaded_bytes: float = 0
    if zero.offload_optimizer:
        if zero.optimizer:
            # The config builds the optimizer, which is taken to keep two moments as Adam does.
            moments = 2
        # A master copy and its gradient are kept beside the moments, all in fp32.
        offloaded_bytes += sum(parameter.numel for parameter in trained) * FP32_BYTES * (2 + moments)
    if zero.offload_parameters:
        offloaded_bytes += state.weight_bytes
    return int(offloaded_bytes) // job.parallelism.world_size


def _offloaded_by_fsdp(single: Trace, trained_names: set[str], moments: float) -> int:
    """Return the size of one rank's shards of the offloaded weights, with their gradients and optimizer state."""
    if single.units is None:
        return 0
    numels = {parameter.name: parameter.numel for parameter in single.parameters}
    shard_sizes = []
    for unit in single.units:
        if not unit.offload:
            continue
        for name in unit.shapes:
            copies = 2 + moments if name in trained_names else 1
            shard_sizes.append(numels.get(name, 0) * unit.stored_itemsize * copies / unit.shards)
    return int(sum(shard_sizes))


def _checkpoint_bytes(job: Job, state: _ModelState) -> int:
    """Return the memory that saving a checkpoint takes.

    Lightning serialises a checkpoint into memory before it writes it (fabric/utilities/cloud_io.py).
    """
    if job.stage != "fit" or job.loop is None or job.loop.saves == "nothing":
        return 0
    saved_bytes = state.weight_bytes
    if job.loop.saves == "all":
        saved_bytes += state.optimizer_bytes

    if job.parallelism.keeps_weights_whole:
        return saved_bytes
    fsdp = job.parallelism.fsdp
    if fsdp is not None and fsdp.saves_whole:
        # FSDP first gathers the whole state on the host.
        return 2 * saved_bytes
    # Sharded checkpoints go straight to their files.
    return 0
