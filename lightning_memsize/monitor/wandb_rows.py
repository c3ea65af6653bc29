"""Keeps our values from advancing Weights & Biases' own step, below which it drops what the user logs."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch

# For each logger, W&B's step when we last wrote, and the moment that those values were for.
_open_rows: weakref.WeakKeyDictionary[Any, tuple[int, object]] = weakref.WeakKeyDictionary()


@contextmanager
def joining_next_row(logger: Any, moment: object | None) -> Iterator[None]:
    """Have what a WandbLogger is given wait for the user's next row. Other loggers are left as they are.

    Values of an earlier `moment` that still wait get a row of their own, or these would overwrite them.
    """
    step = _step_of(logger) if is_a(logger, "WandbLogger") else None
    if step is None:
        yield
        return
    run = logger.experiment
    if moment is not None:
        open_step, open_moment = _open_rows.get(logger, (None, None))
        if open_step == step and open_moment != moment:
            run.log({}, commit=True)
            step += 1
        _open_rows[logger] = step, moment
    with patch(Effect.WANDB_ROW, run, "log", _uncommitted):
        yield


def _step_of(logger: Any) -> int | None:
    """None for a run in shared mode, which has no step and raises."""
    try:
        return int(logger.experiment.step)
    except Exception:
        return None


def _uncommitted(log: Callable[..., None], data: Any, step: int | None = None, commit: bool | None = None) -> None:
    log(data, step=step, commit=False)
