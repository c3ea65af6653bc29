"""Private names of torchmetrics, for logging a Metric later than the step did."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def step_value_of(metric: Any) -> Any:
    """Return what the metric's latest call returned, which Lightning logs as the value of the step."""
    return metric._forward_cache


@contextmanager
def with_step_value(metric: Any, value: Any) -> Iterator[None]:
    """Have Lightning log `value` as the metric's value of the step, inside this context."""
    latest_value = metric._forward_cache
    metric._forward_cache = value
    try:
        yield
    finally:
        metric._forward_cache = latest_value


def local_and_empty(metric: Any) -> Any:
    """Reset the metric, keep its `compute` from gathering the other ranks' states, and return the metric."""
    metric.reset()
    metric.sync_on_compute = False
    # `compute` reads this private copy of the setting.
    metric._to_sync = False
    return metric
