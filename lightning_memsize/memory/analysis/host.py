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
    terms: dict[str, int]
    """For one process. Only the first saves a "checkpoint"."""
    shared_bytes: int
    """The part of the "loaders" that is in /dev/shm."""


class _State(NamedTuple):
    weight_bytes: int
    optimizer_bytes: int


def host_needs(single: Trace, job: Job) -> HostNeeds:
    """From the trace of the whole model on one device."""
    state, schedule = (
        _State(peak_bytes_of(single, "parameters"), peak_bytes_of(single, "optimizer_state")),
        job.schedule,
    )
    main, *others = (
        (schedule.training, *schedule.inference) if job.stage == "fit" else schedule.inference or [EpochProfile()]
    )
    queues = [_queued(main, single.input_bytes, job), *(_queued(each, 0, job) for each in others)]
    # The queues are used up by the end of an epoch, so only validation within one finds that of training full.
    overlap = job.loop is not None and not 0 < job.loop.validations <= 1
    held = zip(queues[0], max(queues[1:], default=(0, 0)), strict=True)
    loader_bytes, shared_bytes = map(sum if overlap else max, held)
    terms = {
        "loaders": loader_bytes,
        "collected": sum(note.host_bytes * note.batches for note in single.notes if isinstance(note, Growth)),
        "offloaded": _offloaded(single, job, state) if job.target.kind != "cpu" else 0,
        "paged": single.paged_bytes,
        "checkpoint": _checkpoint(job, state),
    }
    return HostNeeds({name: size_bytes for name, size_bytes in terms.items() if size_bytes}, shared_bytes)


def shortages(needs: HostNeeds, job: Job) -> Iterator[Omission]:
    """What this machine lacks. On a CPU, all but shared memory is part of the verdict itself."""
    if (host := job.target.host) is None:
        return
    total_bytes = sum(size * (1 if name == "checkpoint" else host.ranks) for name, size in needs.terms.items())
    if job.target.kind != "cpu" and total_bytes > host.free_bytes:
        amounts = f"{format_bytes(total_bytes)} and has {format_bytes(host.free_bytes)}"
        yield Omission("host_short", amounts, max(needs.terms, key=needs.terms.__getitem__))
    if host.shared_bytes is not None and (shared_bytes := needs.shared_bytes * host.ranks) > host.shared_bytes:
        yield Omission("shared_short", format_bytes(shared_bytes), format_bytes(host.shared_bytes))


def _queued(epoch: EpochProfile, input_bytes: int, job: Job) -> tuple[int, int]:
    """What a loop's loaders hold, and how much of that is shared (torch/utils/data/dataloader.py)."""
    total_bytes = shared_bytes = 0
    for workers, prefetch, pinned, batch_bytes in epoch.queues:
        batch_bytes = batch_bytes or input_bytes // len(epoch.queues)
        waiting = min(workers * prefetch + 1, epoch.batches or workers * prefetch + 1)
        working = min(workers, waiting)
        # Each worker also holds the samples that it is collating.
        total_bytes += working * batch_bytes
        if pinned and job.target.kind == "cuda":
            # A thread moves each batch on to pinned memory, whose blocks are powers of two (CachingHostAllocator.h).
            total_bytes += waiting * (1 << (batch_bytes - 1).bit_length()) + working * batch_bytes
            shared_bytes += working * batch_bytes
        elif workers:
            # On a CPU, the batch that is in use is the step's input.
            total_bytes += (waiting - (job.target.kind == "cpu")) * batch_bytes
            shared_bytes += waiting * batch_bytes
    return total_bytes, shared_bytes


def _offloaded(trace: Trace, job: Job, state: _State) -> int:
    trained = [each for each in trace.parameters if each.trainable and job.stage == "fit"]
    moments = state.optimizer_bytes / max(sum(each.size_bytes for each in trained), 1)
    if zero := job.parallelism.zero:
        # A master copy and its gradient, beside the moments, all in fp32.
        copies = 2 + (2 if zero.optimizer else moments) if zero.offload_optimizer else 0
        optimizer_bytes = sum(each.numel for each in trained) * FP32_BYTES * copies
        return int(optimizer_bytes + state.weight_bytes * zero.offload_parameters) // job.parallelism.world_size
    names = {each.name for each in trained}
    numel = {each.name: each.numel for each in trace.parameters}
    return int(
        sum(
            numel.get(name, 0) * unit.stored_itemsize * (2 + moments if name in names else 1) / unit.shards
            for unit in trace.units or ()
            for name in (unit.shapes if unit.offload else ())
        )
    )


def _checkpoint(job: Job, state: _State) -> int:
    """Lightning serialises a checkpoint into memory before it writes it (fabric/utilities/cloud_io.py)."""
    if job.stage != "fit" or job.loop is None or job.loop.saves == "nothing":
        return 0
    fsdp = job.parallelism.fsdp
    # FSDP first gathers the whole state on the host. Sharded checkpoints go straight to their files.
    copies = 1 if job.parallelism.keeps_weights_whole else 2 if fsdp and fsdp.saves_whole else 0
    return copies * (state.weight_bytes + state.optimizer_bytes * (job.loop.saves == "all"))
