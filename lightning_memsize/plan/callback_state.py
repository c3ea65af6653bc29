"""A callback's chosen batch size as checkpoints hold it, and the whole callback as pickles do."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.plain_data import check_version
from lightning_memsize.units import Share

STATE_VERSION = 1
PICKLE_VERSION = 1
PICKLE_KEY = "_memsize"
# In the order of Choice's fields.
_CHOICE_KEYS = ("requested_batch_size", "batch_size", "accumulation_factor")
_MOVED_MODULES = ("choice", "preflight", "sampling", "spawn")
# What the first release pickled besides its public attributes and those of a subclass.
_UNVERSIONED_PRIVATE = {
    *("_options", "_layers", "_formulas", "_choice", "_home", "_guard", "_session", "_preflight", "_resume"),
    *("_plan_is_live", "_planned_for_worst_case", "_undo_seam", "_choice_log", "_loss_weight"),
}


class _Fields:
    """Takes the attributes of any pickled object."""


class Address(NamedTuple):
    process: int
    key: int


# The first release's pickles name these classes in modules that have since moved (Effect.OLD_MODULES).
Options = Scan = _Fields
Choice = BatchChoice
sys.modules.update({f"lightning_memsize.planning.{name}": sys.modules[__name__] for name in _MOVED_MODULES})


def state_of(choice: BatchChoice | None) -> dict[str, int]:
    if choice is None:
        return {}
    sizes = choice.requested, choice.batch_size, choice.factor
    return {"format_version": STATE_VERSION, **dict(zip(_CHOICE_KEYS, sizes, strict=True))}


def choice_in(state: Mapping[str, Any] | None) -> BatchChoice | None:
    """The reverse of `state_of`. A damaged or newer state raises ValueError."""
    if not state:
        return None
    check_version(state, STATE_VERSION, "It")
    for key in _CHOICE_KEYS:
        if not (isinstance(state.get(key), int) and state[key] > 0):
            raise ValueError(f"It is damaged: its {key} is {state.get(key)!r}.")
    return BatchChoice(*(state[key] for key in _CHOICE_KEYS))


def read_pickle(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """From a pickled callback of any release: what now goes under PICKLE_KEY, and the other attributes."""
    if "_options" not in state or PICKLE_KEY in state:
        check_version(state.get(PICKLE_KEY), PICKLE_VERSION, "This pickled MemSizeCallback")
        return state[PICKLE_KEY], {name: value for name, value in state.items() if name != PICKLE_KEY}
    options, budget = state["_options"], state["_options"].budget
    # A subclass's own `__getstate__` may have returned the attributes of this release.
    arguments = state.get("_arguments") or {
        **{name: getattr(options, name) for name in ("action", "device", "example_batch", "advice")},
        **{name: state[name] for name in ("verbose", "reset_peaks")},
        "budget": f"{100 * budget.fraction:.15g}%" if isinstance(budget, Share) else budget and f"{budget}B",
        "layers": state["_layers"],
        "formulas": state["_formulas"],
        "scan_items": options.scan.items,
        "scan_seconds": options.scan.seconds,
    }
    estimate = state["estimate"] and state["estimate"].to_dict()
    own = {"arguments": arguments, "estimate": estimate, "choice": state_of(state["_choice"])}
    return own, {name: value for name, value in state.items() if name not in _UNVERSIONED_PRIVATE}
