"""The end of a training epoch or of a pass of inference, whose hooks work on what the batches have left behind."""

from collections.abc import Sequence

from lightning_memsize.records.trace import Alloc
from lightning_memsize.rehearsal.growth import enlarge_by_prime
from lightning_memsize.rehearsal.loops.growth_tracker import GrowthTracker
from lightning_memsize.rehearsal.loops.step_runner import StepRunner


def end_loop(
    steps: StepRunner,
    phase: str,
    hook_names: Sequence[str],
    tracker: GrowthTracker,
    inner_tracker: GrowthTracker | None = None,
) -> None:
    """Finish the tracker's pass, and run the hooks that end its loop on lists that may stand for longer ones.

    The logged metrics are computed after the first of the hooks, as in Lightning. `inner_tracker` is that of a loop
    that has run inside this one, as validation does in a training epoch. The hooks may work on its lists too.
    """
    hooks = steps.hooks
    events = steps.context.ledger.events
    trackers = [tracker] if inner_tracker is None else [tracker, inner_tracker]
    for event in events[steps.last_loop_end :]:
        if type(event) is Alloc:
            steps.batch_dimensions.update(event.block.shape)
    tracker.finish()
    since = len(events)

    hooks.has_stopped = False
    hooks.grown_bytes = sum(_grown_bytes(grown) for grown in trackers)
    steps.run_hooks(phase, hook_names[0])
    if hooks.has_metrics:
        steps.labels.start(phase)
        hooks.close_metrics()
    steps.run_hooks(phase, *hook_names[1:])
    hooks.grown_bytes = 0

    enlarge_by_prime(events[since:], max(grown.list_scale for grown in trackers), steps.batch_dimensions)
    steps.last_loop_end = len(events)
    if hooks.has_stopped:
        tracker.assume_cleared()


def _grown_bytes(tracker: GrowthTracker) -> int:
    """Return how much the batches that a tracker has counted leave on the device."""
    if tracker.growth is None:
        return 0
    return tracker.growth.device_bytes * tracker.growth.batches
