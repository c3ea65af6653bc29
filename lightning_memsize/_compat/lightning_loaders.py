"""Where Lightning keeps a run's loaders, and the parts of a DataLoader that a copy must not share."""

import copy
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader


def loop_of(trainer: Trainer, role: str) -> Any:
    """The loop whose `setup_data` builds the loaders of a stage, or with "validation" those inside `fit`."""
    return trainer.fit_loop.epoch_loop.val_loop if role == "validation" else getattr(trainer, _LOOPS[role])


_LOOPS = {"fit": "fit_loop", "validate": "validate_loop", "test": "test_loop", "predict": "predict_loop"}
LIMITS = {
    "fit": "limit_train_batches",
    "validation": "limit_val_batches",
    "validate": "limit_val_batches",
    "test": "limit_test_batches",
    "predict": "limit_predict_batches",
}


def source_of(loop: Any) -> tuple[Any, str | None]:
    """The loaders that were passed in, or the object and the name of the hook that builds them.

    `trainer.train_dataloader` and its like stay None until the loaders have been iterated.
    """
    source = loop._data_source
    return source.instance, source.name if source.is_module() else None


def is_sequential(combined: Any) -> bool:
    """Whether a CombinedLoader's loaders take turns, which it does not say in public."""
    return bool(combined._mode == "sequential")


def count_turns(loop: Any) -> int:
    """How many loaders take turns in a running evaluation or prediction loop."""
    combined = loop._combined_loader
    return len(combined.flattened) if is_sequential(combined) else 1


def declared_batch_size(loop: Any) -> int | None:
    """Return the batch size of a running loop's loaders, if they all have the same one."""
    samplers = (getattr(loader, "batch_sampler", None) for loader in loop._combined_loader.flattened)
    sizes = {size if isinstance(size := getattr(each, "batch_size", None), int) else None for each in samplers}
    return sizes.pop() if len(sizes) == 1 else None


def combined_loader(loop: Any) -> Any:
    """What `trainer.train_dataloader` and its like are read from."""
    return loop._combined_loader


def detach_combined_loader(loop: Any) -> Any:
    """The loop's CombinedLoader, which may be the user's own. The loop keeps a copy, to save checkpoints from."""
    combined = loop._combined_loader
    loop._combined_loader = copy.copy(combined)
    return combined


def gets_distributed_sampler(trainer: Trainer, loader: DataLoader) -> bool:
    """Whether each rank will see only its share. `use_distributed_sampler` is not kept in public."""
    return bool(trainer._data_connector._requires_distributed_sampler(loader))


WITHOUT_WORKERS = {
    "num_workers": 0,
    "prefetch_factor": None,
    "persistent_workers": False,
    "pin_memory": False,
    "timeout": 0,
}
"""The attributes of a loader that reads on the calling thread. DataLoader has no call that takes its workers away."""


def copy_loader(loader: DataLoader, **attributes: Any) -> DataLoader:
    """A shallow copy with other attributes, also those that DataLoader refuses to set once it is built."""
    clone = copy.copy(loader)
    # Persistent workers belong to the iterator of the original.
    vars(clone).update(attributes, _iterator=None)
    return clone


def untracked(batch_sampler: Any) -> Any:
    """The user's batch sampler, without the wrapper in which `predict` records the indices of each batch."""
    return batch_sampler._batch_sampler if _is_tracker(batch_sampler) else batch_sampler


def tracked_like(original: Any, batch_sampler: Any) -> Any:
    """`batch_sampler`, wrapped for `predict` if `original` was, so that prediction writers get the right indices."""
    return type(original)(batch_sampler) if _is_tracker(original) else batch_sampler


def _is_tracker(batch_sampler: Any) -> bool:
    return type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper"


def batch_progress_in(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """The checkpoint's own counters of training batches. Its layout below "loops" is not documented."""
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")


def repeats_last_batch(trainer: Trainer) -> bool:
    """Whether a checkpoint from `on_train_batch_end` resumes with that batch again, as before Lightning 2.5."""
    return not hasattr(type(trainer.fit_loop.epoch_loop), "restarted_on_train_batch_end")


def has_loader_state(checkpoint: dict[str, Any]) -> bool:
    """Whether a stateful training loader saved its position in the checkpoint."""
    return bool(checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader"))
