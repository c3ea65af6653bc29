"""Which of a Trainer's callbacks and hooks may take memory."""

from collections.abc import Iterable
from typing import Any

from lightning_memsize._compat.classes import is_a, overrides, package_name

AVERAGING = ("WeightAveraging", "StochasticWeightAveraging")
_LIGHTNING = ("lightning", "pytorch_lightning")
# Lightning's other callbacks exist for their side effects, and so do the subclasses of the second group.
_TAKE_MEMORY = (*AVERAGING, "BaseFinetuning", "GradientAccumulationScheduler", "ModelPruning", "LambdaCallback")
_TAKE_NONE = (
    *("MemSizeCallback", "Checkpoint", "ProgressBar", "ModelSummary", "EarlyStopping", "BasePredictionWriter"),
    *("BatchSizeFinder", "LearningRateFinder", "LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor"),
)


def taking_memory(callbacks: Iterable[Any]) -> list[Any]:
    return [
        each
        for each in callbacks
        if (is_a(each, *_TAKE_MEMORY) if package_name(each) in _LIGHTNING else not is_a(each, *_TAKE_NONE))
    ]


def has_hook(callback: Any, name: str) -> bool:
    owner = next((cls for cls in type(callback).__mro__ if name in vars(cls)), None)
    return name in vars(callback) or (owner is not None and not _is_the_base_class(owner))


def _is_the_base_class(cls: type) -> bool:
    """A user's own class may be called Callback too."""
    return cls.__name__ == "Callback" and cls.__module__.partition(".")[0] in _LIGHTNING


def has_hooks(module: Any, callbacks: Iterable[Any], *names: str) -> bool:
    """Whether the module or one of the callbacks has any of these."""
    return any(overrides(module, name) or any(has_hook(each, name) for each in callbacks) for name in names)
