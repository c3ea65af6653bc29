"""From where a script was stopped, at its Trainer or at a loop of its own, to one workload for each device."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_memsize._compat.classes import package_of
from lightning_memsize.callback import MemSizeCallback, options_of
from lightning_memsize.cli.options import KEEP_WRITES, CommandError, Options
from lightning_memsize.cli.script.hardware import Hardware
from lightning_memsize.cli.script.own_loop.start import LoopStart
from lightning_memsize.cli.script.run import ScriptRun
from lightning_memsize.cli.targets import ASSUMED_GPU, ASSUMED_GPU_NOTE, Targets, target_for
from lightning_memsize.cli.terminal import complain
from lightning_memsize.inputs.arguments import parse_precision
from lightning_memsize.inputs.data.scan_order import ScanLimits
from lightning_memsize.inputs.devices import Device
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.plan.resident import bytes_on_host
from lightning_memsize.plan.workload import Workload, workload_of
from lightning_memsize.records.job import RunProgress
from lightning_memsize.records.parallelism import Parallelism
from lightning_memsize.records.target import Target
from lightning_memsize.report.progress import progress
from lightning_memsize.report.sentences import sentence

_LEFT_ON_THE_CPU = "The script keeps its model on the CPU. These figures are for all of its tensors on the GPU."
_NO_LOADER = "The loop takes its batches from no DataLoader, so the batch that it makes itself is all that was tried."


def workloads_of_trainer(
    trainer: Any,
    hardware: Hardware,
    callback: MemSizeCallback | None,
    notes: Sequence[str],
    run: ScriptRun,
    targets: Targets,
    options: Options,
) -> list[Workload]:
    """Read the data of a Trainer whose `setup()` hooks have run, close the `run`, and return a workload per device.

    The script's own `callback` gives the defaults for the device, the budget and the reading of the data.
    """
    if callback is None:
        callback = MemSizeCallback()
    all_notes = [*notes, *_notes_on_batch_size(trainer, callback)]
    scripts_device = options_of(callback).device or hardware.device
    devices: list[Device]
    if targets.names:
        devices = list(targets.names)
    elif scripts_device:
        devices = [scripts_device]
    else:
        devices = [ASSUMED_GPU]
        all_notes.insert(0, ASSUMED_GPU_NOTE)

    workload = _read_data(trainer, callback, run, options)
    workload = workload.replace(
        parallelism=hardware.parallelism,
        ranks=None,
        notes=(*all_notes, *workload.job.notes),
        # The script was stopped before `configure_model`.
        progress=RunProgress("nothing"),
        on_the_gpu=run.blocks_on_the_gpu(),
    )
    workload = workload.with_options(follows_compile="always")
    run.close()
    resident_bytes = bytes_on_host(trainer.lightning_module)
    return [workload.replace(target=target_for(device, resident_bytes, hardware.devices)) for device in devices]


def _notes_on_batch_size(trainer: Any, callback: MemSizeCallback) -> list[str]:
    """Return a note for each callback that would change the batch size in the real run."""
    notes = []
    callback_options = options_of(callback)
    if callback_options.scales:
        action = callback_options.action
        notes.append(f'This is for the batch size as requested, before the callback\'s action="{action}".')
    finder_class = package_of(trainer).callbacks.BatchSizeFinder
    if any(isinstance(other_callback, finder_class) for other_callback in trainer.callbacks):
        notes.append("This is for the batch size as requested. Lightning's batch size finder was not run.")
    return notes


def _read_data(trainer: Any, callback: MemSizeCallback, run: ScriptRun, options: Options) -> Workload:
    """Return the Trainer's workload for the GPU that the script is shown."""
    callback_options = options_of(callback)
    scan = callback_options.scan
    if scan.items == 0:
        # Nothing will train, so a loader that the callback must leave alone may be read.
        scan = ScanLimits()
    with progress("Reading the data"), warnings.catch_warnings(), run.mode.context.uncounted():
        # Lightning's loaders use torch calls that are deprecated, which is no news about this plan.
        warnings.simplefilter("ignore", FutureWarning)
        workload = workload_of(
            trainer,
            run.target,
            budget=options.budget or callback_options.budget,
            example_batch=callback_options.example_batch,
            consume_streams=True,
            scan=scan,
        )
    failure = workload.job.unread
    if failure and failure.kind == "unreadable" and not options.keep_writes:
        complain(f"the data could not be read. {KEEP_WRITES}")
    if options.batch_size is not None and workload.batch_size is None:
        cause = sentence(failure or "The batch holds no tensor.")
        raise CommandError(f"--batch-size cannot be applied. {cause}")
    return workload


def workloads_of_loop(
    start: LoopStart, notes: Sequence[str], parallelism: Parallelism, targets: Targets, options: Options
) -> list[Workload]:
    """Return a workload per device for a script's own loop. Raises CommandError for an option that cannot apply."""
    # A Fabric was built with the strategy of the options already.
    if options.strategy and not start.has_fabric:
        parallelism = replace(parallelism_of(options.strategy, parallelism.world_size), has_own_stream=False)
    loop_targets = _targets_of_loop(start, targets)
    workload = start.workload(loop_targets[0], parallelism)
    precision = _precision_of_loop(start, options)
    if options.batch_size is not None and workload.batch_size is None:
        raise CommandError("--batch-size cannot be applied. The script's loop takes its batches from no DataLoader.")
    if options.stage not in (None, "fit"):
        raise CommandError(f"--stage {options.stage} is for Lightning's Trainer, and the script has a loop of its own.")
    workload = workload.replace(precision=precision, budget=options.budget)
    workload = workload.with_options(follows_compile="always")

    common_notes = list(notes)
    if start.is_on_the_gpu and not targets.named and targets.real_gpu_count == 0:
        common_notes.insert(0, ASSUMED_GPU_NOTE)
    if workload.main is None:
        common_notes.append(_NO_LOADER)

    local_ranks = options.devices or parallelism.world_size
    resident_bytes = bytes_on_host(start.root)
    workloads = []
    for target in loop_targets:
        target_notes = list(common_notes)
        if target.gpu and not start.is_on_the_gpu:
            target_notes.append(_LEFT_ON_THE_CPU)
        if target.kind == "cpu":
            # The CPU's budget depends on the weights and the ranks, which were not known when it was first described.
            target = target_for("cpu", resident_bytes, local_ranks)
        workloads.append(workload.replace(target=target, notes=tuple(target_notes)))
    return workloads


def _targets_of_loop(start: LoopStart, targets: Targets) -> list[Target]:
    """Return the devices that the user has named, or else the one that the script has put its model on."""
    if targets.named:
        first = targets.named[0]
        if start.is_on_the_gpu and not first.gpu:
            raise CommandError(f"The script moves its model to a GPU, so it cannot be planned for {first.name}.")
        return targets.named
    if start.is_on_the_gpu:
        return [targets.shown_gpu]
    return [target_for("cpu")]


def _precision_of_loop(start: LoopStart, options: Options) -> str:
    """Return the precision to plan for. A Fabric was built with that of the options already."""
    if not options.precision or start.has_fabric:
        return start.precision
    precision = parse_precision(options.precision)
    if precision != start.precision and precision not in start.possible_precisions:
        raise CommandError(
            f"--precision {precision} cannot be applied to the script's own loop, which runs in {start.precision}."
        )
    return precision
