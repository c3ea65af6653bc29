"""What keeps a loader from being resized, and what behaves differently once it is."""

from typing import Any

from lightning_memsize._compat.callbacks import has_hook, taking_memory
from lightning_memsize._compat.classes import is_a, overrides
from lightning_memsize.inputs.data.reading import reading_data
from lightning_memsize.inputs.data.resizing import obstacle_in
from lightning_memsize.plan.trainer.sizing import Choices, Sizer
from lightning_memsize.records.additivity import Caveat
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.notes import describe
from lightning_memsize.records.trace import STEPS

_TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
_BACKWARD_HOOKS = ("on_before_backward", "on_after_backward")
_IN_EVERY_RUN = ("collate_fn", "batch_idx and other counts of batches", "the values that are logged for each step")


def obstacle_to_resizing(sizer: Sizer, choices: Choices) -> str | None:
    """Return why the loaders cannot take these sizes, as the end of a sentence. Call it in a sealed process."""
    for role, choice in choices.items():
        obstacle = (_in_training(sizer, choice) if role == "fit" else None) or _in_loaders(sizer, role, choice)
        if obstacle:
            is_uncuttable = choice.ratio < 1 and sizer.workload.job.accumulates and not sizer.can_cut(role)
            return f"{obstacle}, and its batches cannot be cut" if is_uncuttable else obstacle
    return None


def _in_loaders(sizer: Sizer, role: str, choice: BatchChoice) -> str | None:
    if role not in sizer.workload.loaders:
        return "its loader has no batch size that can be set"
    loaders, varies = sizer.workload.loaders[role].each, sizer.batch_sources[role].varies
    for loader in loaders:
        try:
            with reading_data():
                obstacle = obstacle_in(
                    loader, choice, alone=len(loaders) == 1, shapes_vary=varies, training=role == "fit"
                )
        except Exception as error:
            obstacle = f"a resized copy of its loader fails with {describe(error)}"
        if obstacle:
            return obstacle
    return None


def _in_training(sizer: Sizer, choice: BatchChoice) -> str | None:
    trainer, accumulates_more = sizer.trainer, choice.factor > 1
    obstacles = {
        "manual optimization ignores accumulate_grad_batches": accumulates_more and not sizer.workload.job.accumulates,
        "a GradientAccumulationScheduler sets the accumulation": (
            accumulates_more and has_callback(trainer, "GradientAccumulationScheduler")
        ),
        "DeepSpeed counts the accumulation itself": accumulates_more and trainer.strategy.handles_gradient_accumulation,
        "a BatchSizeFinder sets the batch size": has_callback(trainer, "BatchSizeFinder"),
        "setup() has already counted the steps of this run": trainer.train_dataloader is not None,
        "the checkpoint holds the loader's position at this batch size": sizer.resume and sizer.resume.is_pinned,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def has_callback(trainer: Any, class_name: str) -> bool:
    return any(is_a(callback, class_name) for callback in trainer.callbacks)


def once_for_each_batch(trainer: Any, role: str, choice: BatchChoice) -> list[Caveat]:
    """Return what a loader of this new size makes run more or less often.

    A training batch that is split is meant to give the same result, so there everything is named that cannot.
    """
    module = trainer.lightning_module
    loop = "train" if role == "fit" else STEPS.get(role, "validation_step").removesuffix("_step")
    is_split = role == "fit" and choice.factor > 1
    hooks = [f"on_{loop}_batch_start", f"on_{loop}_batch_end", *(_BACKWARD_HOOKS if is_split else ())]
    names = [f"`{hook}`" for hook in hooks if overrides(module, hook)]
    for callback in taking_memory(trainer.callbacks):
        names += [f"`{type(callback).__name__}.{hook}`" for hook in hooks if has_hook(callback, hook)]
    if is_split:
        owners = [owner for owner in (module, trainer.datamodule) if owner is not None]
        names += [f"`{hook}`" for hook in _TRANSFER_HOOKS if any(overrides(owner, hook) for owner in owners)]
        names += _IN_EVERY_RUN
    return [Caveat("per_batch", subject=name) for name in names]
