"""Know whether a Lightning run fits in memory before it starts, and watch its peaks while it runs."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from lightning_memsize.safe_loading import allow_safe_loading

if TYPE_CHECKING:
    from lightning_memsize.api import estimate
    from lightning_memsize.callback import MemSizeCallback
    from lightning_memsize.checkpointing import checkpoint_blocks
    from lightning_memsize.chunked_loss import chunk_loss
    from lightning_memsize.errors import MemoryBudgetError, MemSizeWarning
    from lightning_memsize.gpus import GPU
    from lightning_memsize.isolation.state import is_rehearsing
    from lightning_memsize.monitor.peak_logger import PeakLogger
    from lightning_memsize.own_ops import describe_op
    from lightning_memsize.result import Estimate

__all__ = [
    "GPU",
    "Estimate",
    "MemSizeCallback",
    "MemSizeWarning",
    "MemoryBudgetError",
    "PeakLogger",
    "checkpoint_blocks",
    "chunk_loss",
    "describe_op",
    "estimate",
    "is_rehearsing",
]

# Imported on first use, so that `lightning-memsize --help` does not wait for torch.
_HOMES = {
    "GPU": "gpus",
    "Estimate": "result",
    "MemSizeCallback": "callback",
    "MemSizeWarning": "errors",
    "MemoryBudgetError": "errors",
    "PeakLogger": "monitor.peak_logger",
    "checkpoint_blocks": "checkpointing",
    "chunk_loss": "chunked_loss",
    "describe_op": "own_ops",
    "estimate": "api",
    "is_rehearsing": "isolation.state",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("MemSizeCallback", "estimate"):
        importlib.import_module(f"{__name__}._compat.one_time").import_both_lightnings()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


allow_safe_loading()
