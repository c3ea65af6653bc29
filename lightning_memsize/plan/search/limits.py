"""How far a run can go along each axis: the batch, the length of a sample, the number of devices, and the card."""

from dataclasses import replace
from fractions import Fraction

from lightning_memsize.gpus import KNOWN_GPUS
from lightning_memsize.inputs.batches import extent_of
from lightning_memsize.inputs.data.building import build_batch
from lightning_memsize.inputs.devices import planned
from lightning_memsize.plan.estimator import Evaluation, evaluate
from lightning_memsize.plan.search.batch_size import largest_batch, search
from lightning_memsize.plan.search.changes import sharding
from lightning_memsize.plan.search.structure import Structure, structure_of
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.figures import Limits
from lightning_memsize.records.notes import Devices
from lightning_memsize.records.parallelism import Parallelism
from lightning_memsize.records.trace import PHASES
from lightning_memsize.report.sentences import setting_of

# Any number up to 8 nodes, and whole nodes from there on.
_COUNTS = (*range(2, 65), *range(72, 1025, 8))
_LONGEST_SEQUENCE, _LARGEST_SIDE = 1 << 20, 1 << 14
# Networks halve their images up to five times.
_TOKENS_STEP, _PIXELS_STEP = 64, 32
_MOST_GPUS = 3
_SHARDED = ("parameters", "gradients", "optimizer_state")


def limits_of(workload: Workload, known: Evaluation) -> Limits:
    """Each with all else as it is in `known`."""
    if known.cause is not None:
        return Limits()
    structure, devices = structure_of(known.job, known.options), None
    if known.job.target.gpu:
        devices = fewest_devices(known, structure)
    extent = _largest_extent(known, structure)
    return Limits(
        _largest_batch(workload, known),
        extent[0] if len(extent) == 1 else None,
        (extent[0], extent[1]) if len(extent) == 2 else None,
        devices.count if devices else None,
        setting_of(devices.setting, known.job.framework) if devices and devices.setting else None,
    )


def _largest_batch(workload: Workload, known: Evaluation) -> int | None:
    if workload.main is None or workload.batch_size is None or not workload.main.is_divisible:
        return None
    largest = largest_batch(workload, known)
    return (largest and largest.batch_size) or (0 if known.estimate.fits is False else None)


def _largest_extent(known: Evaluation, structure: Structure) -> tuple[int, ...]:
    """Zeros if not even the smallest fits, and nothing if that cannot be told."""
    job = known.job
    batch = next(iter(job.batches), None)
    if not (extent := extent_of(build_batch(batch))):
        return ()
    step, most = (
        (_TOKENS_STEP, structure.longest or _LONGEST_SEQUENCE) if len(extent) == 1 else (_PIXELS_STEP, _LARGEST_SIDE)
    )
    sizes = sorted({*range(step, most, step), max(most, extent[0]), extent[0]})
    found = search(
        sizes,
        lambda size: evaluate(replace(job, stretch=Fraction(size, extent[0])), known.options),
        extent[0],
        known,
        PHASES,
    )
    return () if found.failure else tuple(round(Fraction(side * (found.size or 0), extent[0])) for side in extent)


def fewest_devices(known: Evaluation, structure: Structure) -> Devices | None:
    """With the same batch on each. None if that cannot be told."""
    job = known.job
    is_single = job.parallelism.kind == "single"
    if job.parallelism.kind not in ("model_parallel", "unknown"):
        alone = known if is_single else evaluate(replace(job, parallelism=Parallelism()), known.options)
        if alone.estimate.fits and not alone.cause:
            return Devices(1)
    if job.stage != "fit" or (widest := sharding(job, structure, _COUNTS[-1])) is None:
        return None
    # What each device needs is linear in its share of the model.
    counts = {(1 << 20) // count: count for count in reversed(_COUNTS)}

    def evaluate_at(share: int) -> Evaluation:
        change = sharding(job, structure, counts[share])
        assert change is not None
        return evaluate(change.apply(job), known.options)

    spread = evaluate_at(min(counts))
    state_bytes = sum(known.estimate.breakdown.get(name, 0) for name in _SHARDED)
    state_bytes *= 1 if job.parallelism.keeps_weights_whole else job.parallelism.world_size
    spare_bytes = spread.estimate.budget_bytes - spread.estimate.required_bytes
    guess = max((share for share, count in counts.items() if state_bytes <= spare_bytes * count), default=None)
    found = search(list(counts), evaluate_at, min(counts), spread, PHASES, guess)
    return None if found.failure else Devices(counts[found.size], widest.setting) if found.size else Devices(0)


def smallest_gpu(known: Evaluation) -> str | None:
    """Of the listed ones that can do what this one can, up to bfloat16."""
    job, own = known.job, known.job.target.gpu
    assert own is not None
    able = (gpu for gpu in KNOWN_GPUS if gpu.capability >= min(own.capability, (8, 0)))
    required_bytes, tries = known.estimate.required_bytes, 0
    for gpu in sorted(able, key=lambda gpu: gpu.total_bytes):
        if gpu.total_bytes < required_bytes or (tries := tries + 1) > _MOST_GPUS:
            continue
        target = replace(planned(gpu), allocator_config=job.target.allocator_config)
        result = evaluate(replace(job, target=target, budget=None), known.options)
        if result.estimate.fits and not result.cause:
            return gpu.name
        required_bytes = max(result.estimate.required_bytes, gpu.total_bytes + 1)
    return None
