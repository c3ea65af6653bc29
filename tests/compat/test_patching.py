"""Tests of _compat/patching.py, and that _compat/effects.py lists what the package really does."""

import builtins
import logging
import pickle
import re
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import lightning_memsize
from lightning_memsize import estimate
from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import Patch, answer, patch
from tests.witness import Witness

SOURCES = {path: path.read_text() for path in Path(lightning_memsize.__file__).parent.rglob("*.py")}


class Greeter:
    def greet(self):
        return "hello"


def loudly(original, *args):
    return original(*args).upper()


def on_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize(("effect", "elsewhere"), [(Effect.INLINE_THREADS, "hello"), (Effect.PROFILER, "HELLO")])
def test_a_patch_reaches_as_far_as_its_effect_says_and_is_undone(effect, elsewhere):
    original = Greeter.greet
    with pytest.raises(KeyError), patch(effect, Greeter, "greet", loudly):
        assert (Greeter().greet(), on_another_thread(Greeter().greet)) == ("HELLO", elsewhere)
        raise KeyError
    assert Greeter.greet is original


def test_a_patched_object_pickles_and_others_of_its_class_are_left_alone():
    greeter = Greeter()
    with patch(Effect.SCALING, greeter, "greet", loudly):
        assert (pickle.loads(pickle.dumps(greeter)).greet(), Greeter().greet()) == ("HELLO", "hello")
    assert vars(greeter) == {}


def test_another_patch_on_top_stays_and_no_longer_goes_through_ours(monkeypatch):
    monkeypatch.setattr(Greeter, "greet", Greeter.greet)
    with patch(Effect.SILENCE, Greeter, "greet", answer("ours")):
        below = Greeter.greet
        Greeter.greet = lambda self: below(self) + "!"
    assert Greeter().greet() == "hello!"


def test_every_listed_effect_is_used_and_every_used_one_is_listed():
    used = {name for text in SOURCES.values() for name in re.findall(r"\bEffect\.([A-Z_]+)", text)}
    assert used == set(Effect.__members__)


def callables():
    """The functions of torch, logging and builtins, and the methods of their classes."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    owners = [builtins, logging, *modules]
    owners += {id(item): item for owner in owners for item in vars(owner).values() if type(item) is type}.values()
    return {(id(owner), name): item for owner in owners for name, item in list(vars(owner).items()) if callable(item)}


@pytest.mark.slow
def test_a_rehearsal_replaces_functions_only_through_patches_and_leaves_none(monkeypatch):
    seen = Witness()
    patched = []
    construct = Patch.__init__

    def loss_fn(module, batch):
        seen[:] = [{key: id(item) for key, item in callables().items()}, set(patched)]
        return module(batch).sum()

    def run():
        estimate(nn.Linear(4, 4), (2, 4), device="L4", strategy="ddp", devices=2, loss_fn=loss_fn)

    def recording(self, effect, owner, name, *args):
        patched.append((id(owner), name))
        construct(self, effect, owner, name, *args)

    # torch makes lasting patches of its own on first use, such as to an optimizer's `step`.
    torch.optim.AdamW([torch.ones(1)])
    run()
    monkeypatch.setattr(Patch, "__init__", recording)
    before = callables()
    run()
    during, patched_in_child = seen
    changed = {key for key, item in before.items() if during.get(key) != id(item)}
    assert (id(torch), "save") in changed
    # Effect.FAKE_GROUP goes through torch's own calls, which change no function.
    assert [name for _, name in changed - patched_in_child] == []
    after = callables()
    assert [key[1] for key, item in before.items() if after.get(key) is not item] == []


def test_an_object_that_makes_its_attributes_up_still_has_one_after_a_patch():
    logger = Mock()
    before = logger.log_metrics
    patch(Effect.MUTED_LOGGERS, logger, "log_metrics", print).undo()
    assert logger.log_metrics is before


def test_a_patch_that_was_pickled_with_its_object_can_be_undone():
    greeter = Greeter()
    with patch(Effect.SCALING, greeter, "greet", loudly) as change:
        copied_greeter, copied_change = pickle.loads(pickle.dumps((greeter, change)))
    copied_change.undo()
    assert vars(copied_greeter) == {}
