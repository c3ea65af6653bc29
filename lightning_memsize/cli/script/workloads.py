"""From where a script was stopped, at its Trainer or at a loop of its own, to one workload for each device."""

import warnings
from dataclasses import replace
from typing import Any

from lightning_memsize._compat.classes import package_of
from lightning_memsize.callback import MemSizeCallback, options_of
from lightning_memsize.cli.options import KEEP_WRITES, CommandError, Options
from lightning_memsize.cli.script.hardware import Hardware
from lightning_memsize.cli.script.own_loop.start import LoopStart
from lightning_memsize.cli.script.run import ScriptRun
from lightning_memsize.cli.targets import ASSUMED, ASSUMED_GPU, Targets, resolved
from lightning_memsize.cli.terminal import complain
from lightning_memsize.inputs.arguments import parse_precision
from lightning_memsize.inputs.data.scan import ScanLimits
from lightning_memsize.inputs.devices import Device
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.plan.resident import bytes_on_host
from lightning_memsize.plan.workload import Workload, workload_of
from lightning_memsize.records.job import RunProgress
from lightning_memsize.report.progress import progress
from lightning_memsize.report.sentences import sentence

_LEFT_ON_THE_CPU = "The script keeps its model on the CPU. These figures are for all of its tensors on the GPU."
_NO_LOADER = "The loop takes its batches from no DataLoader, so the batch that it makes itself is all that was tried."


def of_trainer(
    trainer: Any,
    hardware: Hardware,
    callback: MemSizeCallback | None,
    run: ScriptRun,
    targets: Targets,
    options: Options,
) -> list[Workload]:
    """The script's own `callback` gives the defaults. This ends the `run`."""
    own = options_of(callback or MemSizeCallback())
    notes = list(hardware.guesses)
    devices: list[Device] = [*targets.names] or [own.device or hardware.device or ASSUMED_GPU]
    if not (options.gpus or own.device or hardware.device):
        notes.insert(0, ASSUMED)
    if own.scales:
        notes.append(f'This is for the batch size as requested, before the callback\'s action="{own.action}".')
    if any(isinstance(each, package_of(trainer).callbacks.BatchSizeFinder) for each in trainer.callbacks):
        notes.append("This is for the batch size as requested. Lightning's batch size finder was not run.")
    with progress("Reading the data"), warnings.catch_warnings(), run.mode.context.uncounted():
        # Lightning's loaders use torch calls that are deprecated, which is no news about this plan.
        warnings.simplefilter("ignore", FutureWarning)
        workload = workload_of(
            trainer,
            run.target,
            budget=options.budget or own.budget,
            example_batch=own.example_batch,
            consume_streams=True,
            # Nothing will train, so a loader that the callback must leave alone may be read.
            scan=own.scan if own.scan.items else ScanLimits(),
        )
    if workload.job.unread and workload.job.unread.kind == "unreadable" and not options.keep_writes:
        complain(f"the data could not be read. {KEEP_WRITES}")
    if options.batch_size and workload.batch_size is None:
        cause = sentence(workload.job.unread or "The batch holds no tensor.")
        raise CommandError(f"--batch-size cannot be applied. {cause}")
    workload = workload.replace(parallelism=hardware.parallelism, notes=(*notes, *workload.job.notes))
    # The script was stopped before `configure_model`.
    workload = workload.replace(progress=RunProgress("nothing"), on_the_gpu=run.on_the_gpu())
    workload = workload.with_options(follows_compile="always")
    run.close()
    resident_bytes = bytes_on_host(trainer.lightning_module)
    return [workload.replace(target=resolved(device, resident_bytes, hardware.devices)) for device in devices]


def of_loop(
    stop: LoopStart, guesses: tuple[str, ...], run: ScriptRun, targets: Targets, options: Options
) -> list[Workload]:
    parallelism = run.parallelism
    if options.strategy and not stop.strategy:
        parallelism = replace(parallelism_of(options.strategy, parallelism.world_size), has_own_stream=False)
    devices = targets.named or [targets.shown if stop.is_on_the_gpu else resolved("cpu")]
    if stop.is_on_the_gpu and not devices[0].gpu:
        raise CommandError(f"The script moves its model to a GPU, so it cannot be planned for {devices[0].name}.")
    workload = stop.workload(devices[0], parallelism)
    precision = parse_precision(options.precision) if options.precision and not stop.strategy else stop.precision
    if precision not in (stop.precision, *stop.precisions):
        raise CommandError(
            f"--precision {precision} cannot be applied to the script's own loop, which runs in {stop.precision}."
        )
    if options.batch_size and workload.batch_size is None:
        raise CommandError("--batch-size cannot be applied. The script's loop takes its batches from no DataLoader.")
    if options.stage not in (None, "fit"):
        raise CommandError(f"--stage {options.stage} is for Lightning's Trainer, and the script has a loop of its own.")
    notes = [ASSUMED] * (stop.is_on_the_gpu and not targets.named and not targets.real_gpus)
    notes += [*guesses, *[_NO_LOADER] * (workload.main is None)]
    workload = workload.replace(precision=precision, budget=options.budget).with_options(follows_compile="always")
    ranks, resident_bytes = options.devices or parallelism.world_size, bytes_on_host(stop.root)
    return [
        workload.replace(
            target=resolved("cpu", resident_bytes, ranks) if target.kind == "cpu" else target,
            notes=(*notes, *[_LEFT_ON_THE_CPU] * bool(target.gpu and not stop.is_on_the_gpu)),
        )
        for target in devices
    ]
