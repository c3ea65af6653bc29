"""Checking whether a script's own training loop begins at the point where the script has been paused."""

import gc
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_memsize._compat.objects import live_instances
from lightning_memsize.cli.script.own_loop.loaders import LoaderKey, key_of, scan_loader
from lightning_memsize.cli.script.own_loop.messages import ForkRequest
from lightning_memsize.cli.script.own_loop.start import LoopStart
from lightning_memsize.inputs.data.loader_profile import LoaderProfile
from lightning_memsize.isolation.forking import Forked
from lightning_memsize.records.parallelism import Parallelism
from lightning_memsize.records.target import Target
from lightning_memsize.rehearsal.tracing.context import TraceContext

# Each dry run costs a fork. After so many, only a backward pauses the script.
_MOST_DRY_RUNS = 12


class NewFork(NamedTuple):
    """What a fork that has got back to the pause needs in order to go on with the script."""

    start: LoopStart
    request: ForkRequest
    forked: Forked


class _ScannedLoader(NamedTuple):
    dataset: Any
    """The dataset is kept alive, so that no other gets the id in the loader's key."""
    profile: LoaderProfile | None


class LoopFinder:
    """Decides by a dry run whether a loop begins at a pause, and has the loop planned if it does.

    A fetch from a loader or a call of a module may begin the training loop, but may as well be a look at the data or a
    test of the model. Only what follows can tell. So a fork, the dry run, goes on with the script up to its first
    backward, and reports whether the script was fully set up at the pause.
    """

    def __init__(self, target: Target, context: TraceContext, on_loop: Callable[[LoopStart], NoReturn]) -> None:
        """`context` is that of the set-up, and `on_loop` must plan the loop and exit."""
        self.expects_a_trainer = False
        """A Lightning Trainer is at work or will be, so the script has no loop to look for."""
        self.is_checking = False
        """`check` is running, so whatever reads a loader or calls a module now is our own code."""
        self._target = target
        self._context = context
        self._on_loop = on_loop
        self._dry_run_count = 0
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._scanned: dict[LoaderKey, _ScannedLoader] = {}

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Note an optimizer that the script has built, without keeping it alive."""
        self._optimizers.append(weakref.ref(optimizer))

    def living_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return the optimizers that the script still has, oldest first."""
        optimizers = [reference() for reference in self._optimizers]
        return [optimizer for optimizer in optimizers if optimizer is not None]

    def is_worth_checking(self) -> bool:
        """Return whether a fetch or a module call might begin a loop now, and there are dry runs left to tell."""
        if self._dry_run_count >= _MOST_DRY_RUNS:
            return False
        return torch.is_grad_enabled() and bool(self.living_optimizers())

    def check(
        self, loader: DataLoader | None, parallelism: Parallelism, fabric_strategy: Any, *, is_at_backward: bool
    ) -> NewFork | None:
        """Make a dry run, and have its loop planned if that begins here. `loader` is the one being fetched from.

        In the script's own process this returns None if no loop begins here, and otherwise never returns. In the
        dry run, and in each fork that the planning makes, it returns a NewFork.
        """
        self.is_checking = True
        self._dry_run_count += 1
        # A model that the script has dropped must not be found.
        gc.collect()
        start = None
        try:
            with self._context.uncounted():
                start = self._describe_script(loader, fabric_strategy)
                outcome = start.dry_run(self._target, parallelism).outcome
                # At a backward the script is training already, even if its set-up goes on afterwards.
                if outcome == "trains" or (is_at_backward and outcome == "not yet"):
                    self._on_loop(start)
        except Forked as forked:
            assert start is not None and start.request is not None
            # The traceback would keep the planner's frames alive, and every tensor that they refer to.
            return NewFork(start, start.request, forked.with_traceback(None))
        finally:
            self.is_checking = False
        self.expects_a_trainer = outcome == "trainer"
        return None

    def _describe_script(self, fetched_loader: DataLoader | None, fabric_strategy: Any) -> LoopStart:
        """Gather the modules and loaders that the script has built, and scan the loaders."""
        objects = _modules_and_loaders()
        modules = [module for module in objects if isinstance(module, nn.Module)]
        loaders = [loader for loader in objects if isinstance(loader, DataLoader)]
        if fetched_loader is None:
            return LoopStart(modules, loaders, self._profiles_of(loaders), None, fabric_strategy)
        profiles = self._profiles_of([fetched_loader, *loaders])
        return LoopStart(modules, loaders, profiles, key_of(fetched_loader), fabric_strategy)

    def _profiles_of(self, loaders: list[DataLoader]) -> dict[LoaderKey, LoaderProfile]:
        """Return the profiles of the loaders that can be read, in their order. No loader is scanned twice."""
        profiles = {}
        for loader in loaders:
            is_initialised = "dataset" in vars(loader)
            if not is_initialised:
                continue
            key = key_of(loader)
            if key not in self._scanned:
                self._scanned[key] = _ScannedLoader(loader.dataset, scan_loader(loader))
            profile = self._scanned[key].profile
            if profile is not None:
                profiles[key] = profile
        return profiles


def _modules_and_loaders() -> list[Any]:
    """Return the modules and loaders that the script has built.

    The command's own are not among them: a fork has frozen its parent's objects, which hides them from `gc`.
    """
    return live_instances(nn.Module, DataLoader)
