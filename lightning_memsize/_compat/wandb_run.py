"""The private counter of a Weights & Biases run."""

from typing import Any


def step_of(run: Any) -> int | None:
    """Return the step of the run's next row, or None for a run in shared mode, which has no steps.

    The public `run.step` of newer releases asks W&B's service, and waits up to 30 seconds if that is busy.
    """
    if run.settings.mode == "shared":
        return None
    if hasattr(run, "_local_step"):
        return int(run._local_step)
    return int(run.step)
