"""Where Lightning keeps a run's loaders, and the parts of a DataLoader that a copy must not share.

A role names a loop: "fit", "validate", "test" or "predict" for the loop of that call of the Trainer, and "validation"
for the validation inside `fit`.
"""

import copy
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

LIMITS = {
    "fit": "limit_train_batches",
    "validation": "limit_val_batches",
    "validate": "limit_val_batches",
    "test": "limit_test_batches",
    "predict": "limit_predict_batches",
}
"""The Trainer's attribute that limits the number of batches, for each role."""

WITHOUT_WORKERS = {
    "num_workers": 0,
    "prefetch_factor": None,
    "persistent_workers": False,
    "pin_memory": False,
    "timeout": 0,
}
"""The attributes of a loader that reads on the calling thread. DataLoader has no call that takes its workers away."""

_LOOP_ATTRIBUTES = {"fit": "fit_loop", "validate": "validate_loop", "test": "test_loop", "predict": "predict_loop"}


# Loops and their loaders.


def loop_of(trainer: Trainer, role: str) -> Any:
    """Return the loop whose `setup_data` builds the loaders for a role."""
    if role == "validation":
        return trainer.fit_loop.epoch_loop.val_loop
    return getattr(trainer, _LOOP_ATTRIBUTES[role])


def source_of(loop: Any) -> tuple[Any, str | None]:
    """Return where a loop gets its loaders: (the loaders that were passed in, None), or (an object, its hook's name).

    `trainer.train_dataloader` and its like stay None until the loaders have been iterated.
    """
    source = loop._data_source
    if source.is_module():
        return source.instance, source.name
    return source.instance, None


def combined_loader(loop: Any) -> Any:
    """Return a loop's CombinedLoader, which `trainer.train_dataloader` and its like read, or None before its set-up."""
    return loop._combined_loader


def detach_combined_loader(loop: Any) -> Any:
    """Take a loop's CombinedLoader, which may be the user's own. The loop keeps a copy, to save checkpoints from."""
    combined = loop._combined_loader
    loop._combined_loader = copy.copy(combined)
    return combined


def is_sequential(combined: Any) -> bool:
    """Return whether a CombinedLoader runs its loaders one after another. Its mode has no public getter."""
    return bool(combined._mode == "sequential")


def sequential_loader_count(loop: Any) -> int:
    """Return how many loaders a running evaluation or prediction loop goes through one after another."""
    combined = loop._combined_loader
    if is_sequential(combined):
        return len(combined.flattened)
    return 1


def declared_batch_size(loop: Any) -> int | None:
    """Return the batch size of a running loop's loaders, or None unless they all declare the same one."""
    batch_sizes = set()
    for loader in loop._combined_loader.flattened:
        batch_sampler = getattr(loader, "batch_sampler", None)
        batch_size = getattr(batch_sampler, "batch_size", None)
        if not isinstance(batch_size, int):
            return None
        batch_sizes.add(batch_size)
    if len(batch_sizes) != 1:
        return None
    return batch_sizes.pop()


def gets_distributed_sampler(trainer: Trainer, loader: DataLoader) -> bool:
    """Return whether Lightning will give each rank only its share of a loader.

    The Trainer keeps its `use_distributed_sampler` argument in no public attribute.
    """
    return bool(trainer._data_connector._requires_distributed_sampler(loader))


# Copies of loaders.


def copy_loader(loader: DataLoader, **attributes: Any) -> DataLoader:
    """Return a shallow copy of a loader with other attributes, also ones that DataLoader refuses to set once built."""
    clone = copy.copy(loader)
    # Persistent workers belong to the iterator of the original.
    vars(clone).update(attributes, _iterator=None)
    return clone


def untracked(batch_sampler: Any) -> Any:
    """Return the user's batch sampler, without the wrapper in which `predict` records the indices of each batch."""
    if _is_index_tracker(batch_sampler):
        return batch_sampler._batch_sampler
    return batch_sampler


def tracked_like(original: Any, batch_sampler: Any) -> Any:
    """Return `batch_sampler`, wrapped for `predict` if `original` was, so that prediction writers get right indices."""
    if _is_index_tracker(original):
        return type(original)(batch_sampler)
    return batch_sampler


def _is_index_tracker(batch_sampler: Any) -> bool:
    return type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper"


# A loader's position in a checkpoint.


def batch_progress_in(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """Return the dict in which a checkpoint counts training batches, not a copy, or None if it has none."""
    return _fit_loop_state(checkpoint).get("epoch_loop.batch_progress")


def has_loader_state(checkpoint: dict[str, Any]) -> bool:
    """Return whether a stateful training loader saved its position in the checkpoint."""
    loop_state = _fit_loop_state(checkpoint).get("state_dict", {})
    return bool(loop_state.get("combined_loader"))


def _fit_loop_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the fit loop's part of a checkpoint. The layout below "loops" is not documented."""
    return checkpoint.get("loops", {}).get("fit_loop", {})


def repeats_last_batch(trainer: Trainer) -> bool:
    """Return whether a checkpoint from `on_train_batch_end` resumes with that batch again, as before Lightning 2.5."""
    return not hasattr(type(trainer.fit_loop.epoch_loop), "restarted_on_train_batch_end")
