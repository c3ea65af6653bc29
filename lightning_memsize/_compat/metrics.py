"""Private names of torchmetrics, for logging a Metric later than the step did."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def step_value_of(metric: Any) -> Any:
    """Return what the metric's latest call returned, which Lightning logs as the value of the step."""
    return metric._forward_cache


@contextmanager
def with_step_value(metric: Any, value: Any) -> Iterator[None]:
    latest, metric._forward_cache = metric._forward_cache, value
    try:
        yield
    finally:
        metric._forward_cache = latest


def local_and_empty(metric: Any) -> Any:
    """Reset the metric, and keep its `compute` from gathering the other ranks' states."""
    metric.reset()
    metric.sync_on_compute = metric._to_sync = False
    return metric
