"""This module changes attributes of a Trainer and remembers the user's values, so that the next run can restore them.

The changes outlast the run that made them, since they describe the counters that the Trainer still holds. The next run
may have another callback, so the record is kept on the Trainer itself, as plain data.
"""

from typing import Any

from lightning.pytorch import Trainer

# The Trainer's attribute that holds {name of a setting: (the user's value, ours)}.
_RECORD_ATTRIBUTE = "_memsize_originals"


def change_setting(trainer: Trainer, name: str, value: Any) -> None:
    """Set an attribute of the Trainer, and remember the value that the user has given it."""
    requested = requested_setting(trainer, name)
    record = vars(trainer).setdefault(_RECORD_ATTRIBUTE, {})
    record[name] = (requested, value)
    setattr(trainer, name, value)


def requested_setting(trainer: Trainer, name: str) -> Any:
    """Return the user's value of an attribute of the Trainer, or None if the Trainer has no such attribute."""
    record = vars(trainer).get(_RECORD_ATTRIBUTE, {})
    if name not in record:
        return getattr(trainer, name, None)
    requested, _ = record[name]
    return requested


def changed_setting_names(trainer: Trainer) -> list[str]:
    """Return the names of the attributes that `change_setting` has set on this Trainer."""
    return list(vars(trainer).get(_RECORD_ATTRIBUTE, {}))


def restore_settings(trainer: Trainer) -> None:
    """Take back what an earlier run has changed on this Trainer, except what the user has set anew since."""
    record = vars(trainer).pop(_RECORD_ATTRIBUTE, {})
    for name, (requested, changed) in record.items():
        if getattr(trainer, name) == changed:
            setattr(trainer, name, requested)
