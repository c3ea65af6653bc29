"""Logging to Weights & Biases without advancing its step.

W&B collects values in a row, and raises its own step by one each time a row is committed. It drops whatever the user
logs at a lower step than that. So the monitor commits no row where it can, and its values join the user's next row.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch
from lightning_memsize._compat.wandb_run import step_of


class _LastWrite(NamedTuple):
    """The monitor's last write to one logger. Its values are uncommitted for as long as W&B's step stays the same."""

    wandb_step: int
    write_id: object


_last_writes: weakref.WeakKeyDictionary[Any, _LastWrite] = weakref.WeakKeyDictionary()


@contextmanager
def joining_next_row(logger: Any, write_id: object | None) -> Iterator[None]:
    """Have what a WandbLogger is given in this block wait for the user's next row. Other loggers are left as they are.

    `write_id` is equal for values that belong in one row. Values with another id that still wait are committed first,
    or the new ones would overwrite them. Values with an id of None join whichever row is open.
    """
    wandb_step = _wandb_step_of(logger)
    if wandb_step is None:
        yield
        return
    run = logger.experiment
    if write_id is not None:
        last_write = _last_writes.get(logger)
        if last_write is not None and last_write.wandb_step == wandb_step and last_write.write_id != write_id:
            run.log({}, commit=True)
            wandb_step += 1
        _last_writes[logger] = _LastWrite(wandb_step, write_id)
    with patch(Effect.WANDB_ROW, run, "log", _log_without_commit):
        yield


def _wandb_step_of(logger: Any) -> int | None:
    """Return W&B's own step, or None for another kind of logger and for a run that has no step."""
    if not is_a(logger, "WandbLogger"):
        return None
    try:
        return step_of(logger.experiment)
    except Exception:  # What stands in for a run on other ranks, or when W&B is disabled, may have no step.
        return None


def _log_without_commit(
    log: Callable[..., None], data: Any, step: int | None = None, commit: bool | None = None
) -> None:
    log(data, step=step, commit=False)
