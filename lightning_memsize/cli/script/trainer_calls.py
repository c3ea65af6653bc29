"""Choosing which of a script's calls of `fit()`, `validate()`, `test()` and `predict()` is planned."""

from typing import Any

from lightning_memsize.cli.script.look_ahead import LookAhead
from lightning_memsize.isolation import seal
from lightning_memsize.records.trace import Stage

_FIT_MAY_FOLLOW = (
    "This is for the script's {}(). If it goes on to fit(), which could not be told, --stage fit plans that."
)


class TrainerCalls:
    """The Trainer calls that a script has made so far, and the choice of the one to plan.

    That is the first call of the stage that `--stage` names. Without the option it is the script's first call, unless
    that is a `validate()` or a `test()` which a `fit()` follows. Calls before the planned one are skipped.
    """

    def __init__(self, wanted: Stage | None, look_ahead: LookAhead) -> None:
        self.entered: Stage | None = None
        """The stage of the latest call that was let through."""
        self.skipped: list[Stage] = []
        self.notes: list[str] = []
        """What the plan must say about the choice."""
        self._wanted = wanted
        self._look_ahead = look_ahead

    def is_to_be_planned(self, stage: Stage) -> bool:
        """Return whether to plan the call that the script is making.

        This may fork in order to look ahead. It then returns in the fork too, where the answer is always no.
        """
        if self._wanted is None and stage in ("validate", "test"):
            self._wanted = self._choose_by_looking_ahead(stage)
        if self._look_ahead.is_in_the_fork:
            return False
        return self._wanted is None or stage == self._wanted

    def _choose_by_looking_ahead(self, stage: Stage) -> Stage:
        next_event = self._look_ahead.next_event()
        if next_event == "fit":
            return "fit"
        if next_event == "unknown":
            self.notes.append(_FIT_MAY_FOLLOW.format(stage))
        return stage

    def skip(self, stage: Stage) -> Any:
        """Note that a call is left out, and return empty results for it."""
        self.skipped.append(stage)
        # The results are made up, and a skipped fit leaves the weights untrained.
        seal.end_real_writes()
        if stage == "fit":
            return None
        if stage == "predict":
            return []
        return [{}]
