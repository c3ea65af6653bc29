"""This module finds how far a run can go along each axis: batch size, sample size, number of devices, and GPU model.

Each search changes one thing in a baseline evaluation, and leaves all else as it is there.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from lightning_memsize.gpus import KNOWN_GPUS
from lightning_memsize.inputs.batches import extent_of
from lightning_memsize.inputs.data.building import build_batch
from lightning_memsize.inputs.devices import planned
from lightning_memsize.inputs.host_memory import host_memory
from lightning_memsize.isolation.side_by_side import run_side_by_side
from lightning_memsize.plan.estimator import Evaluation, evaluate
from lightning_memsize.plan.search.batch_size import largest_batch, search
from lightning_memsize.plan.search.changes import BFLOAT16_CAPABILITY, sharding
from lightning_memsize.plan.search.structure import Structure, structure_of
from lightning_memsize.plan.workload import Workload
from lightning_memsize.records.figures import Limits
from lightning_memsize.records.notes import Devices
from lightning_memsize.records.parallelism import Parallelism
from lightning_memsize.records.trace import PHASES
from lightning_memsize.report.sentences import setting_of

_LONGEST_SEQUENCE = 1 << 20
_SEQUENCE_STEP = 64
_LARGEST_IMAGE_SIDE = 1 << 14
# Networks halve their images up to five times.
_IMAGE_SIDE_STEP = 32

# Any number of devices is tried up to 8 nodes of 8, and only whole nodes from there on.
_DEVICE_COUNTS = (*range(2, 65), *range(72, 1025, 8))
# `search` needs integer sizes that memory rises with. What a device needs is linear in its share of the model, so that
# share is the size, in units of which the whole model has this many.
_WHOLE_MODEL = 1 << 20
_DEVICE_COUNT_BY_SHARE = {_WHOLE_MODEL // count: count for count in _DEVICE_COUNTS}
_SHARDED_CATEGORIES = ("parameters", "gradients", "optimizer_state")

_MOST_GPUS_TRIED = 3

_Found = dict[str, Any]
"""The fields of `Limits` that one search has found."""


def limits_of(runs: Sequence[tuple[Workload, Evaluation]]) -> list[Limits]:
    """Return the limits of one script's run on each kind of device, given its workload and its estimate there.

    No limit is known where that estimate is partial. The searches are independent, and so run side by side.
    """
    traced = [index for index, (_, baseline) in enumerate(runs) if baseline.cause is None]
    if not traced:
        return [Limits()] * len(runs)
    _, first = runs[traced[0]]
    structure = structure_of(first.job, first.options)

    searches: list[tuple[int, Callable[[], _Found]]] = []
    for index in traced:
        workload, baseline = runs[index]
        searches.append((index, partial(_limit_on_devices, baseline, structure)))
        searches.append((index, partial(_limit_on_samples, baseline, structure)))
        searches.append((index, partial(_limit_on_batch, workload, baseline)))
    if first.options.script is None:
        findings = run_side_by_side([find for _, find in searches], host_memory().available_bytes)
    else:
        # A rehearsal of a script's own loop goes back into the script, which only this process can do.
        findings = [find() for _, find in searches]

    limits = [Limits()] * len(runs)
    for (index, _), found in zip(searches, findings, strict=True):
        limits[index] = replace(limits[index], **found)
    return limits


def _limit_on_devices(baseline: Evaluation, structure: Structure) -> _Found:
    devices = None if baseline.job.target.gpu is None else fewest_devices(baseline, structure)
    if devices is None:
        return {}
    setting = None if devices.setting is None else setting_of(devices.setting, baseline.job.framework)
    return {"fewest_devices": devices.count, "fewest_devices_with": setting}


def _limit_on_samples(baseline: Evaluation, structure: Structure) -> _Found:
    match _largest_extent(baseline, structure):
        case (length,):
            return {"longest_sequence": length}
        case (height, width):
            return {"largest_image": (height, width)}
    return {}


def _limit_on_batch(workload: Workload, baseline: Evaluation) -> _Found:
    return {"largest_batch_size": _largest_batch_size(workload, baseline)}


def _largest_batch_size(workload: Workload, baseline: Evaluation) -> int | None:
    """Return the largest batch size as `Limits` has it: 0 if none fits, and None if that cannot be told."""
    if workload.main is None or workload.batch_size is None or not workload.main.is_divisible:
        return None
    largest = largest_batch(workload, baseline)
    if largest is not None and largest.batch_size:
        return largest.batch_size
    return 0 if baseline.estimate.fits is False else None


def _largest_extent(baseline: Evaluation, structure: Structure) -> tuple[int, ...] | None:
    """Return the longest sequence that fits as (length,), or the largest image as (height, width).

    As in `Limits`, the numbers are 0 if not even the smallest fits. The result is None if that cannot be told, or if
    the batch holds neither sequences nor images. An image keeps its proportions.
    """
    job = baseline.job
    extent = extent_of(build_batch(next(iter(job.batches), None)))
    if not extent:
        return None
    if len(extent) == 1:
        step = _SEQUENCE_STEP
        largest_size = structure.longest_sequence or _LONGEST_SEQUENCE
    else:
        step = _IMAGE_SIDE_STEP
        largest_size = _LARGEST_IMAGE_SIDE
    current_size = extent[0]
    sizes = sorted({*range(step, largest_size, step), max(largest_size, current_size), current_size})

    def evaluate_at(size: int) -> Evaluation:
        return evaluate(replace(job, stretch=Fraction(size, current_size)), baseline.options)

    found = search(sizes, evaluate_at, current_size, baseline, PHASES)
    if found.failure is not None:
        return None
    if found.size is None:
        return (0,) * len(extent)
    return tuple(round(Fraction(side * found.size, current_size)) for side in extent)


def fewest_devices(baseline: Evaluation, structure: Structure) -> Devices | None:
    """Return the fewest devices on which the run fits with the same batch on each, or None if that cannot be told."""
    if _fits_on_one_device(baseline):
        return Devices(1)
    job = baseline.job
    if job.stage != "fit":
        return None
    widest_sharding = sharding(job, structure, max(_DEVICE_COUNTS))
    if widest_sharding is None:
        return None

    def evaluate_at(share: int) -> Evaluation:
        change = sharding(job, structure, _DEVICE_COUNT_BY_SHARE[share])
        assert change is not None
        return evaluate(change.apply(job), baseline.options)

    shares = sorted(_DEVICE_COUNT_BY_SHARE)
    on_most_devices = evaluate_at(shares[0])
    guess = _guess_share(baseline, on_most_devices)
    found = search(shares, evaluate_at, shares[0], on_most_devices, PHASES, guess)
    if found.failure is not None:
        return None
    if found.size is None:
        return Devices(0)  # No number of devices is enough.
    return Devices(_DEVICE_COUNT_BY_SHARE[found.size], widest_sharding.setting)


def _fits_on_one_device(baseline: Evaluation) -> bool:
    """Return whether the run is known to fit without its strategy. Not every strategy can be taken away."""
    job = baseline.job
    if job.parallelism.kind in ("model_parallel", "unknown"):
        return False
    if job.parallelism.kind == "single":
        alone = baseline
    else:
        alone = evaluate(replace(job, parallelism=Parallelism()), baseline.options)
    return alone.cause is None and bool(alone.estimate.fits)


def _guess_share(baseline: Evaluation, on_most_devices: Evaluation) -> int | None:
    """Return the largest share of the model's state that fits into what a device has to spare on the most devices."""
    parallelism = baseline.job.parallelism
    state_bytes = sum(baseline.estimate.breakdown.get(category, 0) for category in _SHARDED_CATEGORIES)
    if not parallelism.keeps_weights_whole:
        state_bytes *= parallelism.world_size
    spare_bytes = on_most_devices.estimate.budget_bytes - on_most_devices.estimate.required_bytes
    shares = [share for share, count in _DEVICE_COUNT_BY_SHARE.items() if state_bytes <= spare_bytes * count]
    return max(shares, default=None)


def smallest_gpu(baseline: Evaluation) -> str | None:
    """Return the name of the smallest listed GPU on which the run fits, or None if a few estimates find none.

    A GPU counts if it has at least the compute capability of the job's own, or is new enough for bfloat16.
    """
    job = baseline.job
    assert job.target.gpu is not None
    least_capability = min(job.target.gpu.capability, BFLOAT16_CAPABILITY)
    capable_gpus = [gpu for gpu in KNOWN_GPUS if gpu.capability >= least_capability]

    least_bytes = baseline.estimate.required_bytes
    tries = 0
    for gpu in sorted(capable_gpus, key=lambda gpu: gpu.total_bytes):
        if gpu.total_bytes < least_bytes:
            continue
        target = replace(planned(gpu), allocator_config=job.target.allocator_config)
        evaluation = evaluate(replace(job, target=target, budget=None), baseline.options)
        if evaluation.cause is None and evaluation.estimate.fits:
            return gpu.name
        tries += 1
        if tries == _MOST_GPUS_TRIED:
            break
        least_bytes = max(evaluation.estimate.required_bytes, gpu.total_bytes + 1)
    return None
