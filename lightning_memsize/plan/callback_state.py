"""This module has the stored forms of a callback: its choices in a checkpoint, and the whole of it in a pickle.

A checkpoint holds the dict of `to_state`, under the callback's `state_key`.

A pickle holds the callback's plain attributes, such as `verbose` and those of a subclass, and under `PICKLE_KEY` a
versioned *payload*: a dict with the callback's arguments, estimate and choice. The first release had no payload, and
pickled the callback's private attributes as they were. Its pickles must still open.
"""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_memsize.records.choice import BatchChoice
from lightning_memsize.records.plain_data import check_version
from lightning_memsize.records.savings import NO_SAVINGS, Savings
from lightning_memsize.units import Budget, Share

STATE_VERSION = 2
PICKLE_VERSION = 1
PICKLE_KEY = "_memsize"


# The state in a checkpoint.


def to_state(choice: BatchChoice | None, savings: Savings = NO_SAVINGS) -> dict[str, Any]:
    """Return a loader's size and the savings as a checkpoint holds them. Micro-batches are not stored.

    Version 1 has the size. Version 2 adds "savings", and may lack the size. The lowest version that will do is
    written, and a dict with nothing to say is empty.
    """
    state: dict[str, Any] = {}
    if choice is not None:
        state.update(
            format_version=1,
            requested_batch_size=choice.requested,
            batch_size=choice.batch_size,
            accumulation_factor=choice.factor,
        )
    if savings:
        state["format_version"] = STATE_VERSION
        state["savings"] = {
            "checkpointed_blocks": list(savings.blocks),
            "chunked_head": savings.chunked_head,
            "clears_gradients": savings.clears_gradients,
            "recomputed_share": savings.recomputed_share,
        }
    return state


def from_state(state: Mapping[str, Any] | None) -> tuple[BatchChoice | None, Savings]:
    """Return what `to_state` has stored. A damaged or newer state raises ValueError."""
    if not state:
        return None, NO_SAVINGS
    check_version(state, STATE_VERSION, "It")
    has_savings = state["format_version"] > 1
    savings = _savings_from(state.get("savings")) if has_savings else NO_SAVINGS
    if has_savings and "requested_batch_size" not in state:
        return None, savings
    choice = BatchChoice(
        requested=_positive_integer_in(state, "requested_batch_size"),
        batch_size=_positive_integer_in(state, "batch_size"),
        factor=_positive_integer_in(state, "accumulation_factor"),
    )
    return choice, savings


def _savings_from(stored: Any) -> Savings:
    match stored:
        case {
            "checkpointed_blocks": [*blocks],
            "chunked_head": str() | None as head,
            "clears_gradients": bool() as clears_gradients,
            "recomputed_share": float() as share,
        } if all(isinstance(block, str) for block in blocks):
            return Savings(tuple(blocks), head, clears_gradients, share)
    raise ValueError(f"It is damaged: its savings are {stored!r}.")


def _positive_integer_in(state: Mapping[str, Any], key: str) -> int:
    value = state.get(key)
    if not isinstance(value, int) or value <= 0:
        raise ValueError(f"It is damaged: its {key} is {value!r}.")
    return value


# Pickles.


def read_pickle(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the payload and the plain attributes from the state of a callback that any release has pickled."""
    is_unversioned = "_options" in state and PICKLE_KEY not in state
    if is_unversioned:
        attributes = {name: value for name, value in state.items() if name not in _FIRST_RELEASE_PRIVATE_ATTRIBUTES}
        return _payload_of_unversioned(state), attributes
    check_version(state.get(PICKLE_KEY), PICKLE_VERSION, "This pickled MemSizeCallback")
    attributes = {name: value for name, value in state.items() if name != PICKLE_KEY}
    return state[PICKLE_KEY], attributes


# Pickles of the first release.

# What the first release pickled besides the callback's public attributes and those of a subclass.
_FIRST_RELEASE_PRIVATE_ATTRIBUTES = {
    "_choice",
    "_choice_log",
    "_formulas",
    "_guard",
    "_home",
    "_layers",
    "_loss_weight",
    "_options",
    "_plan_is_live",
    "_planned_for_worst_case",
    "_preflight",
    "_resume",
    "_session",
    "_undo_seam",
}


def _payload_of_unversioned(state: dict[str, Any]) -> dict[str, Any]:
    """Return the payload for a state that holds the callback's private attributes as they were."""
    # A subclass's own `__getstate__` may have returned the attributes of this release, which include the arguments.
    arguments = state.get("_arguments")
    if not arguments:
        arguments = _arguments_of_first_release(state)
    estimate = None
    if state["estimate"] is not None:
        estimate = state["estimate"].to_dict()
    return {"arguments": arguments, "estimate": estimate, "choice": to_state(state["_choice"])}


def _arguments_of_first_release(state: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that give a callback the options that the first release had parsed from its own."""
    options = state["_options"]
    return {
        "action": options.action,
        "budget": _budget_as_argument(options.budget),
        "device": options.device,
        "example_batch": options.example_batch,
        "verbose": state["verbose"],
        "advice": options.advice,
        "layers": state["_layers"],
        "formulas": state["_formulas"],
        "scan_items": options.scan.items,
        "scan_seconds": options.scan.seconds,
        "reset_peaks": state["reset_peaks"],
    }


def _budget_as_argument(budget: Budget | None) -> str | None:
    if budget is None:
        return None
    if isinstance(budget, Share):
        return f"{100 * budget.fraction:.15g}%"
    return f"{budget}B"


class _PickledAttributes:
    """A stand-in for a class that no longer exists. Unpickling gives an instance the attributes of the old object."""


class Address(NamedTuple):
    """The class of the first release's `_home` attribute. It is only unpickled, and the value is then dropped."""

    process: int
    key: int


# The first release's pickles look up `Address` and these three classes by name, in modules that have since moved. So
# this module answers to the old modules' names too (Effect.OLD_MODULES).
Options = _PickledAttributes
Scan = _PickledAttributes
Choice = BatchChoice
_MOVED_MODULES = ("choice", "preflight", "sampling", "spawn")
sys.modules.update({f"lightning_memsize.planning.{name}": sys.modules[__name__] for name in _MOVED_MODULES})
