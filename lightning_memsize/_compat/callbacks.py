"""Which of a Trainer's callbacks may take memory, and which hooks they define."""

from collections.abc import Iterable
from typing import Any

from lightning_memsize._compat.classes import is_a, overrides, package_name

AVERAGING = ("WeightAveraging", "StochasticWeightAveraging")
"""The names of Lightning's callbacks that keep an averaged copy of the model."""

_LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning")

# Of Lightning's own callbacks, only these may change what a run holds. The others exist for their side effects.
_TAKE_MEMORY = (
    *AVERAGING,
    "BaseFinetuning",
    "GradientAccumulationScheduler",
    "ModelPruning",
    "LambdaCallback",
)

# Anyone else's callback may take memory, unless it is a subclass of one of these, which exist for their side effects.
_TAKE_NO_MEMORY = (
    "MemSizeCallback",
    "Checkpoint",
    "ProgressBar",
    "ModelSummary",
    "EarlyStopping",
    "BasePredictionWriter",
    "BatchSizeFinder",
    "LearningRateFinder",
    "LearningRateMonitor",
    "DeviceStatsMonitor",
    "ThroughputMonitor",
)


def taking_memory(callbacks: Iterable[Any]) -> list[Any]:
    """Return the callbacks that may change how much memory a run takes, in their order."""
    return [callback for callback in callbacks if _may_take_memory(callback)]


def _may_take_memory(callback: Any) -> bool:
    if package_name(callback) in _LIGHTNING_PACKAGES:
        return is_a(callback, *_TAKE_MEMORY)
    return not is_a(callback, *_TAKE_NO_MEMORY)


def has_hook(callback: Any, name: str) -> bool:
    """Return whether a callback defines this hook, and does not just inherit the empty one of Lightning's Callback."""
    if name in vars(callback):
        return True
    for cls in type(callback).__mro__:
        if name in vars(cls):
            return not _is_lightnings_base_class(cls)
    return False


def _is_lightnings_base_class(cls: type) -> bool:
    """Return whether a class is Lightning's `Callback`. A user's own class may have that name too."""
    return cls.__name__ == "Callback" and cls.__module__.partition(".")[0] in _LIGHTNING_PACKAGES


def has_hooks(module: Any, callbacks: Iterable[Any], *names: str) -> bool:
    """Return whether the LightningModule or one of the callbacks defines any of the named hooks."""
    for name in names:
        if overrides(module, name):
            return True
        if any(has_hook(callback, name) for callback in callbacks):
            return True
    return False
