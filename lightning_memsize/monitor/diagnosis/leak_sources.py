"""Finding the attribute behind memory that grows, and saying what to do about it."""

from collections.abc import Mapping

from lightning.pytorch import Trainer

from lightning_memsize._compat.callbacks import has_hooks, taking_memory
from lightning_memsize._compat.lightning_run import logged_metrics
from lightning_memsize.monitor.census import Census, TensorHolder
from lightning_memsize.units import format_bytes

# The hooks in which collected outputs are usually cleared.
_EPOCH_HOOKS = ("on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end")
_MOST_NAMED = 3


def find_holders(trainer: Trainer) -> list[TensorHolder]:
    """Return the attributes and globals that hold tensors on the run's device, other than the training state."""
    census = Census(trainer.strategy.root_device)
    census.add_training_state(trainer)
    return census.add_attributes(trainer) + census.add_globals(trainer)


def sizes_by_name(holders: list[TensorHolder]) -> dict[str, int]:
    """Return each holder's size in bytes, to compare with later."""
    return {holder.name: holder.size_bytes for holder in holders}


def growth_bytes(holder: TensorHolder, earlier_sizes: Mapping[str, int]) -> int:
    """Return how much a holder has grown since `sizes_by_name` gave `earlier_sizes`."""
    return holder.size_bytes - earlier_sizes.get(holder.name, 0)


def may_be_cleared_each_epoch(trainer: Trainer, holder: TensorHolder) -> bool:
    """Return whether the holder belongs to a metric that Lightning resets, or a hook between epochs may clear it."""
    callbacks = taking_memory(trainer.callbacks)  # type: ignore[attr-defined]
    return _is_in_logged_metric(trainer, holder) or has_hooks(trainer.lightning_module, callbacks, *_EPOCH_HOOKS)


def _is_in_logged_metric(trainer: Trainer, holder: TensorHolder) -> bool:
    metric_ids = set(map(id, logged_metrics(trainer)))
    for name, submodule in trainer.lightning_module.named_modules(prefix="self"):
        if id(submodule) in metric_ids and holder.name.startswith(f"{name}."):
            return True
    return False


def advice_for_holder(holder: TensorHolder) -> str:
    """Return the sentences that name the holder of a leak and say how to end the leak."""
    if holder.is_in_metric:
        metric, _, _ = holder.name.rpartition(".")
        fix = f"Call {metric}.reset() after each epoch, or pass the metric to self.log."
    elif holder.graph_count:
        fix = "Store .detach() or .item() instead, and clear it when you are done with it."
    else:
        fix = "Clear it when you are done with it, or keep less in it."
    graphs = "their autograd graph" if holder.graph_count else "no autograd graph"
    return f"{holder.name} holds {format_bytes(holder.size_bytes)} of tensors, which keep {graphs}. {fix}"


def advice_without_holder(holders: list[TensorHolder]) -> str:
    """Return the sentences that say where to look for a leak which no holder's own tensors explain."""
    elsewhere = "look for a global, a closure or a hook that keeps tensors from every step."
    names_with_graphs = [holder.name for holder in holders if holder.graph_count]
    if not names_with_graphs:
        return f"No attribute of the module or of a callback holds it: {elsewhere}"
    return (
        f"An autograd graph is kept by {', '.join(names_with_graphs[:_MOST_NAMED])}. A running total keeps that of "
        f"every step, so add .detach() or .item() to it instead. Otherwise, {elsewhere}"
    )
