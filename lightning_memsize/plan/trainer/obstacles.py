"""This module finds what keeps a loader from being resized. It reads data, so it runs only in a sealed process."""

from lightning_memsize.inputs.data.reading import reading_data
from lightning_memsize.inputs.data.resizing import obstacle_in
from lightning_memsize.plan.trainer.planner_results import Choices
from lightning_memsize.plan.trainer.sizing import Sizer
from lightning_memsize.plan.trainer.user_hooks import has_callback
from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.notes import describe


def obstacle_to_resizing(sizer: Sizer, loader_sizes: Choices) -> str | None:
    """Return why the loaders cannot take these sizes, as the end of a sentence, or None if they can."""
    for role, choice in loader_sizes.items():
        obstacle = None
        if role == "fit":
            obstacle = _obstacle_in_trainer(sizer, choice)
        if obstacle is None:
            obstacle = _obstacle_in_loaders(sizer, role, choice)
        if obstacle is None:
            continue
        # The user of such a run would expect micro-batches, and is told why there are none.
        is_shrinking = choice.ratio < 1
        if is_shrinking and sizer.workload.job.accumulates and not sizer.can_cut(role):
            return f"{obstacle}, and its batches cannot be cut"
        return obstacle
    return None


def _obstacle_in_trainer(sizer: Sizer, choice: BatchChoice) -> str | None:
    """Return what in the Trainer or its checkpoint rules out this size for the training loaders, if anything does."""
    trainer = sizer.trainer
    needs_more_accumulation = choice.factor > 1
    if needs_more_accumulation:
        if not sizer.workload.job.accumulates:
            return "manual optimization ignores accumulate_grad_batches"
        if has_callback(trainer, "GradientAccumulationScheduler"):
            return "a GradientAccumulationScheduler sets the accumulation"
        if trainer.strategy.handles_gradient_accumulation:
            return "DeepSpeed counts the accumulation itself"
    if has_callback(trainer, "BatchSizeFinder"):
        return "a BatchSizeFinder sets the batch size"
    if trainer.train_dataloader is not None:
        return "setup() has already counted the steps of this run"
    if sizer.resume is not None and sizer.resume.has_loader_position:
        return "the checkpoint holds the loader's position at this batch size"
    return None


def _obstacle_in_loaders(sizer: Sizer, role: str, choice: BatchChoice) -> str | None:
    """Try a resized copy of each of a role's loaders, and return the first reason why one will not do."""
    if role not in sizer.workload.loaders:
        return "its loader has no batch size that can be set"
    loaders = sizer.workload.loaders[role].each
    shapes_vary = sizer.batch_sources[role].varies
    for loader in loaders:
        try:
            with reading_data():
                obstacle = obstacle_in(
                    loader, choice, alone=len(loaders) == 1, shapes_vary=shapes_vary, training=role == "fit"
                )
        except Exception as error:
            return f"a resized copy of its loader fails with {describe(error)}"
        if obstacle is not None:
            return obstacle
    return None
