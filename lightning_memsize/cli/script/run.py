"""One run of a script: nothing in it really trains, and it is stopped where a loop of its own begins."""

import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.lightning_loaders import copy_loader
from lightning_memsize._compat.patching import patch, patches
from lightning_memsize._compat.torch_cuda import without_driver
from lightning_memsize._compat.torch_dispatch import backward_entry, forget_default_device
from lightning_memsize.cli.script.own_loop.batches import PASS_BATCHES, LoaderIterator, LoaderKey, key_of, profile_from
from lightning_memsize.cli.script.own_loop.loop import OwnLoopRehearsal
from lightning_memsize.cli.script.own_loop.start import LoopStart, modules_and_loaders
from lightning_memsize.cli.script.ranks import ScriptRanks
from lightning_memsize.cli.script.set_up_mode import SetUpMode
from lightning_memsize.cli.script.stored_weights import stored_weights
from lightning_memsize.inputs.data.loader_profile import LoaderProfile
from lightning_memsize.inputs.strategies import ddp_of
from lightning_memsize.isolation import seal
from lightning_memsize.isolation.forking import Forked
from lightning_memsize.isolation.sealed import settle_inner_fork
from lightning_memsize.isolation.state import flags
from lightning_memsize.memory.trace_reading import net_effect
from lightning_memsize.records.parallelism import Parallelism
from lightning_memsize.records.target import Target
from lightning_memsize.records.trace import Alloc, Block
from lightning_memsize.rehearsal.attempt import faked_device, rehearsing
from lightning_memsize.rehearsal.fake_gpu import Properties, VisibleGpus

# Each costs a fork. From then on only a backward stops the script.
_MOST_PROBES = 12


class ScriptRun:
    def __init__(
        self,
        target: Target,
        gpus: int,
        world_size: int | None,
        on_loop: Callable[[LoopStart], NoReturn],
        on_stray: Callable[[str], NoReturn],
    ) -> None:
        """The script sees `gpus` cards like the target. `on_stray` is told where it trains, if that is out of reach."""
        self.target, self.gpu, self.mode = target, VisibleGpus(gpus), SetUpMode(target)
        self.ranks = ScriptRanks(world_size, self.gpu, self.mode.context.ledger)
        self.fabric_strategy: Any = None
        self.has_a_trainer = False
        """A Lightning Trainer is at work or will be, so the script has no loop to look for."""
        self.loop: OwnLoopRehearsal | None = None
        """Set in a fork."""
        self._on_loop, self._on_stray = on_loop, on_stray
        self._home = os.getpid(), threading.get_ident()
        self._all, self._set_up, self._stepping = ExitStack(), ExitStack(), ExitStack()
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._profiles: dict[LoaderKey, tuple[Any, LoaderProfile | None]] = {}
        self._probed: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self._probes = 0
        self._is_stopped = False

    def __enter__(self) -> "ScriptRun":
        gpu, mode = self.target.gpu, self.mode
        assert gpu is not None
        guards: dict[tuple[Any, str], Callable[..., Any]] = {
            backward_entry(): self._run_backward,
            (torch.Tensor, "backward"): self._before_backward,
            (torch.autograd, "backward"): self._before_backward,
            (torch.optim.Optimizer, "__init__"): self._note_optimizer,
            (DataLoader, "__iter__"): self._iterate,
        }
        for lasting in (
            patches(Effect.SCRIPT_LOOP, guards),
            self.ranks.installed(),
            stored_weights(),
            self._set_up,
        ):
            self._all.enter_context(lasting)
        for layer in (
            without_driver(Properties(gpu), 0),
            faked_device(mode.context, mode.device_mode, mode.autocast),
            self.gpu.installed(),
        ):
            self._set_up.enter_context(layer)
        self._set_up.enter_context(patch(Effect.SCRIPT_LOOP, torch.nn.Module, "__call__", self._call))
        self._set_up.enter_context(torch.compiler.set_stance("force_eager"))
        self._all.enter_context(register_optimizer_step_pre_hook(self._before_update))
        self._all.enter_context(register_optimizer_step_post_hook(lambda *_: self._stepping.close()))
        self._set_up.enter_context(mode)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Take the set-up's machinery off, before a rehearsal puts its own on. What is on the card stays hollow."""
        self.mode.is_off = True
        self._all.close()
        forget_default_device()

    def go_on_in_a_fork(self) -> None:
        """Treat this fork as the script's own process, in which no loop is looked for."""
        self._home = os.getpid(), threading.get_ident()
        self.has_a_trainer = True

    def on_the_gpu(self) -> tuple[Block, ...]:
        gc.collect()
        self.mode.context.drop_workspaces()
        return tuple(event.block for event in net_effect(self.mode.context.ledger.events) if type(event) is Alloc)

    @property
    def parallelism(self) -> Parallelism:
        """Several ranks with no wrapper around the model are taken to reduce their gradients as DDP does."""
        ranks = self.ranks
        plain = replace(ddp_of({}, ranks.world_size), has_own_stream=False) if ranks.world_size > 1 else Parallelism()
        return ranks.decided or ranks.parallelism or plain

    def _note_optimizer(self, construct: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        construct(optimizer, *args, **kwargs)
        self._optimizers.append(weakref.ref(optimizer))

    def _living_optimizers(self) -> list[Any]:
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    @property
    def _is_at_home(self) -> bool:
        return (os.getpid(), threading.get_ident()) == self._home

    @property
    def _is_looking(self) -> bool:
        is_busy = self.loop or self.has_a_trainer or self._is_stopped or self.mode.is_hollowing or flags.rehearsing
        return not is_busy and self._is_at_home

    @property
    def _may_be_training(self) -> bool:
        return (
            self._is_looking
            and self._probes < _MOST_PROBES
            and torch.is_grad_enabled()
            and bool(self._living_optimizers())
        )

    def _iterate(self, original: Callable[..., Any], loader: DataLoader) -> Any:
        is_ours = self._is_looking or (self.loop and not self.loop.is_scanning)
        return (
            LoaderIterator(loader, original, self._fetch)
            if is_ours
            else original(copy_loader(loader, pin_memory=False))
        )

    def _fetch(self, each: LoaderIterator) -> Any:
        if each not in self._probed and self._may_be_training:
            self._probed.add(each)
            self._stop(each.loader)
        if self.loop:
            return self.loop.fetch(each)
        if not each.count:
            each.work_at_start = self.mode.hollow_calls
        elif each.count >= PASS_BATCHES and self.mode.hollow_calls > each.work_at_start:
            raise StopIteration
        return each.next_real()

    def _call(self, original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_at_home or flags.rehearsing:
            return original(module, *args, **kwargs)
        if self._may_be_training and any(weight.requires_grad for weight in module.parameters()):
            self._stop()
        return self.mode.call(original, module, *args, **kwargs)

    def _before_backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Above torch's function modes, where one can still be put on."""
        if self._is_looking:
            self._stop(is_training=True)
        return original(*args, **kwargs)

    def _run_backward(self, engine: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.loop:
            return self.loop.backward(engine, *args, **kwargs)
        with self._without_effect():
            return engine(*args, **kwargs)

    def _before_update(self, *args: Any) -> None:
        if not self.loop:
            self._stepping.enter_context(self._without_effect())

    @contextmanager
    def _without_effect(self) -> Iterator[None]:
        if flags.rehearsing:  # The script asks for an estimate itself.
            yield
            return
        if not self._is_at_home:
            self._on_stray("another thread" if os.getpid() == self._home[0] else "another process")
        seal.end_real_writes()
        with self.mode.hollowing():
            yield

    def _stop(self, loader: DataLoader | None = None, *, is_training: bool = False) -> None:
        """Plan the loop, if it begins here. This returns in each fork, and if the script is to go on."""
        if not hasattr(os, "fork"):
            self._on_stray("a loop of its own, which takes a fork to plan, as on Linux, WSL and macOS")
        self._is_stopped, self._probes = True, self._probes + 1
        gc.collect()
        objects = modules_and_loaders()
        stop = None
        try:
            with self.mode.context.uncounted():
                stop = LoopStart(
                    objects,
                    self._scan(loader, objects),
                    None if loader is None else key_of(loader),
                    self.fabric_strategy,
                )
                del objects
                outcome = stop.probe(self.target, self.parallelism).outcome
                if outcome == "trains" or (is_training and outcome == "not yet"):
                    self._on_loop(stop)
            self.has_a_trainer = outcome == "trainer"
        except Forked as child:
            assert stop is not None
            forked = child.with_traceback(None)
        else:
            return
        finally:
            self._is_stopped = False
        self._go_on(stop, forked)

    def _scan(self, first: DataLoader | None, objects: list[Any]) -> dict[LoaderKey, LoaderProfile]:
        loaders = [each for each in (first, *objects) if isinstance(each, DataLoader) and "dataset" in vars(each)]
        for loader in loaders:
            if key_of(loader) not in self._profiles:
                self._profiles[key_of(loader)] = loader.dataset, profile_from(loader)
        profiles = {key: self._profiles[key][1] for key in map(key_of, loaders)}
        return {key: profile for key, profile in profiles.items() if profile}

    def _go_on(self, stop: LoopStart, child: Forked) -> None:
        """In a fork: swap the set-up's machinery for a rehearsal's."""
        assert stop.request is not None
        grad_enabled = torch.is_grad_enabled()
        self.mode.context.drop_workspaces()  # The rehearsal makes those of its own card.
        loop = self.loop = OwnLoopRehearsal(stop, self.mode.context.ledger, self.ranks, self._living_optimizers)
        try:
            settle_inner_fork(child)
            seal.end_access()
            self.mode.is_off = True
            self._set_up.close()
            gpu = stop.request.job.target.gpu or self.target.gpu
            assert gpu is not None
            self._set_up.enter_context(without_driver(Properties(gpu), self.gpu.count))
            self._set_up.enter_context(self.gpu.installed())
            self._set_up.enter_context(rehearsing())
            loop.start()
            torch.set_grad_enabled(grad_enabled)
        except BaseException as error:
            loop.end(error)


def set_environment(devices: int | None, world_size: int | None) -> None:
    """Set the script's variables, and with a number of devices those of torchrun too. Effect.SCRIPT_ENVIRONMENT."""
    paths = [str(Path(__file__).with_name("children")), *filter(None, [os.environ.get("PYTHONPATH")])]
    values = {"WANDB_MODE": "disabled", "PYTHONPATH": os.pathsep.join(paths)}
    if world_size:
        values |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(devices or 1)}
        values |= {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
    # Xet downloads from Rust, which cannot follow a diverted write. Lightning may have imported the hub already.
    values["HF_HUB_DISABLE_XET"] = "1"
    if hub_settings := sys.modules.get("huggingface_hub.constants"):
        vars(hub_settings)["HF_HUB_DISABLE_XET"] = True
    os.environ.update(values)
