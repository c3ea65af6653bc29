"""One run of a script: nothing in it really trains, and it is paused where a loop of its own begins."""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.patching import patch, patches
from lightning_memsize._compat.torch_cuda import without_driver
from lightning_memsize._compat.torch_dispatch import backward_entry, forget_default_device
from lightning_memsize.cli.script.own_loop.finder import LoopFinder, NewFork
from lightning_memsize.cli.script.own_loop.loaders import BATCHES_PER_EVALUATION, LoaderIterator, unpinned_and_forking
from lightning_memsize.cli.script.own_loop.loop import OwnLoopRehearsal
from lightning_memsize.cli.script.own_loop.start import LoopStart
from lightning_memsize.cli.script.ranks import ScriptRanks
from lightning_memsize.cli.script.set_up_mode import SetUpMode
from lightning_memsize.cli.script.stored_weights import guarded_loading_and_saving
from lightning_memsize.isolation import seal
from lightning_memsize.isolation.sealed import detach_inner_fork
from lightning_memsize.isolation.state import flags
from lightning_memsize.memory.trace_reading import lasting_blocks
from lightning_memsize.records.target import Target
from lightning_memsize.records.trace import Block
from lightning_memsize.rehearsal.attempt import faked_device, rehearsing
from lightning_memsize.rehearsal.fake_gpu import Properties, VisibleGpus


class ScriptRun:
    """The context in which a script runs: a fake GPU, fake ranks, and hooks on all that training consists of.

    The hooks are on iterating over a DataLoader, calling a module, backward and an optimizer's step. What they do
    depends on the process:

    - In the script's own process they keep the set-up from training. Backward and optimizer steps run on hollow
      tensors, and so change no real weight. Wherever a training loop might begin, they pause the script and let the
      `LoopFinder` check.
    - A fork that the finder has made goes on with the script from such a pause. There `_resume_in_fork` swaps the
      set-up's modes for a rehearsal's, and the hooks pass batches and backward on to `rehearsal`.
    - In any other thread or process, backward or an optimizer's step ends the script, through `on_out_of_reach`.

    The docstring of `own_loop` draws the path from a pause to a fork.
    """

    def __init__(
        self,
        target: Target,
        gpu_count: int,
        world_size: int | None,
        *,
        on_loop: Callable[[LoopStart], NoReturn],
        on_out_of_reach: Callable[[str], NoReturn],
    ) -> None:
        """The script finds `gpu_count` GPUs like the target. A `world_size` that is not None overrules its own.

        `on_loop` must plan the script's own loop, once that has been found. `on_out_of_reach` is told where the script
        is about to train, if it cannot be planned there.
        """
        self.target = target
        self.gpus = VisibleGpus(gpu_count)
        self.mode = SetUpMode(target)
        self.ranks = ScriptRanks(world_size, self.gpus, self.mode.context.ledger)
        self.fabric_strategy: Any = None
        """The strategy of the latest Fabric that the script has built."""
        self.rehearsal: OwnLoopRehearsal | None = None
        """The rehearsal that this process was forked for. In the script's own process there is none."""
        self._finder = LoopFinder(target, self.mode.context, on_loop)
        self._on_out_of_reach = on_out_of_reach
        self._process_id = os.getpid()
        self._thread_id = threading.get_ident()
        self._whole_run = ExitStack()
        """Everything that `close` undoes, with `_device_layers` among it."""
        self._device_layers = ExitStack()
        """The fake GPU and the modes of the set-up, which a fork replaces."""
        self._optimizer_step = ExitStack()
        """What keeps the running optimizer step from having an effect."""

    def __enter__(self) -> "ScriptRun":
        hooks: dict[tuple[Any, str], Callable[..., Any]] = {
            backward_entry(): self._run_backward,
            (torch.Tensor, "backward"): self._before_backward,
            (torch.autograd, "backward"): self._before_backward,
            (torch.optim.Optimizer, "__init__"): self._init_optimizer,
            (DataLoader, "__iter__"): self._iterate,
        }
        self._whole_run.enter_context(patches(Effect.SCRIPT_LOOP, hooks))
        self._whole_run.enter_context(self.ranks.installed())
        self._whole_run.enter_context(guarded_loading_and_saving())
        self._whole_run.enter_context(self._device_layers)
        self._whole_run.enter_context(register_optimizer_step_pre_hook(self._before_optimizer_step))
        self._whole_run.enter_context(register_optimizer_step_post_hook(self._after_optimizer_step))
        self._enter_set_up_layers()
        return self

    def _enter_set_up_layers(self) -> None:
        assert self.target.gpu is not None
        layers = self._device_layers
        layers.enter_context(without_driver(Properties(self.target.gpu), 0))
        layers.enter_context(faked_device(self.mode.context, self.mode.device_mode, self.mode.autocast))
        layers.enter_context(self.gpus.installed())
        layers.enter_context(patch(Effect.SCRIPT_LOOP, torch.nn.Module, "__call__", self._call_module))
        layers.enter_context(torch.compiler.set_stance("force_eager"))
        layers.enter_context(self.mode)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Undo every patch and mode, before a rehearsal puts on its own. What is on the fake GPU stays hollow."""
        self.mode.is_off = True
        self._whole_run.close()
        forget_default_device()

    def expect_a_trainer(self) -> None:
        """Stop looking for a loop of the script's own, since a Lightning Trainer is at work."""
        self._finder.expects_a_trainer = True

    def adopt_this_process(self) -> None:
        """Treat the calling process and thread as the script's own, as in a fork that looks ahead."""
        self._process_id = os.getpid()
        self._thread_id = threading.get_ident()

    def blocks_on_the_gpu(self) -> tuple[Block, ...]:
        """Return what the script holds on the GPU, once its garbage and the libraries' workspaces are freed."""
        gc.collect()
        self.mode.context.drop_workspaces()
        return tuple(lasting_blocks(self.mode.context.ledger.events))

    @property
    def _is_scripts_own_thread(self) -> bool:
        return os.getpid() == self._process_id and threading.get_ident() == self._thread_id

    @property
    def _is_looking_for_a_loop(self) -> bool:
        """Whether the running code is the script's set-up, which may still come to a loop of its own."""
        if self.rehearsal is not None or self._finder.expects_a_trainer:
            return False
        is_our_own_work = self._finder.is_checking or self.mode.is_hollowing or flags.rehearsing
        return not is_our_own_work and self._is_scripts_own_thread

    # The hooks.

    def _init_optimizer(self, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._finder.add_optimizer(optimizer)

    def _iterate(self, original: Callable[..., Any], loader: DataLoader) -> Any:
        """Stand in for `DataLoader.__iter__`. The iterator asks `_fetch` for its batches, if they may be a loop's."""
        is_for_rehearsed_loop = self.rehearsal is not None and not self.rehearsal.is_scanning
        if is_for_rehearsed_loop or self._is_looking_for_a_loop:
            return LoaderIterator(loader, original, self._fetch)
        return original(unpinned_and_forking(loader))

    def _fetch(self, iterator: LoaderIterator) -> Any:
        """Return the next batch of a pass over a loader. The script is paused at most once in each pass."""
        if not iterator.was_checked and self._is_looking_for_a_loop and self._finder.is_worth_checking():
            iterator.was_checked = True
            self._pause(iterator.loader)
        # This may be a fork by now.
        if self.rehearsal is not None:
            return self.rehearsal.fetch(iterator)

        if iterator.batch_count == 0:
            iterator.work_at_start = self.mode.hollow_module_calls
        runs_a_hollow_model = self.mode.hollow_module_calls > iterator.work_at_start
        if runs_a_hollow_model and iterator.batch_count >= BATCHES_PER_EVALUATION:
            # The results of this pass are made up, so the rest of it would only take time.
            raise StopIteration
        return iterator.next_real_batch()

    def _call_module(self, original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for `Module.__call__` during the set-up. A loop without a DataLoader begins with such a call."""
        if not self._is_scripts_own_thread or flags.rehearsing:
            return original(module, *args, **kwargs)
        may_begin_a_loop = self._is_looking_for_a_loop and self._finder.is_worth_checking()
        if may_begin_a_loop and any(weight.requires_grad for weight in module.parameters()):
            self._pause()
        return self.mode.call_module(original, module, *args, **kwargs)

    def _before_backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Pause at a backward that no earlier pause has explained, as in a loop without an optimizer.

        This hook is above torch's function modes, where a fork can still put on one of its own. `_run_backward` is not.
        """
        if self._is_looking_for_a_loop:
            self._pause(is_at_backward=True)
        return original(*args, **kwargs)

    def _run_backward(self, engine: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.rehearsal is not None:
            return self.rehearsal.backward(engine, *args, **kwargs)
        with self._without_effect():
            return engine(*args, **kwargs)

    def _before_optimizer_step(self, *hook_arguments: Any) -> None:
        if self.rehearsal is None:
            self._optimizer_step.enter_context(self._without_effect())

    def _after_optimizer_step(self, *hook_arguments: Any) -> None:
        self._optimizer_step.close()

    @contextmanager
    def _without_effect(self) -> Iterator[None]:
        """Run a backward or an optimizer step of the set-up on hollow tensors, so that it trains nothing."""
        if flags.rehearsing:
            # The script has asked for an estimate itself, and this is that estimate's rehearsal.
            yield
            return
        if os.getpid() != self._process_id:
            self._on_out_of_reach("another process")
        if threading.get_ident() != self._thread_id:
            self._on_out_of_reach("another thread")
        seal.end_real_writes()
        with self.mode.hollowing():
            yield

    # Pausing the script, and resuming it in a fork.

    def _pause(self, loader: DataLoader | None = None, *, is_at_backward: bool = False) -> None:
        """Have the script's loop planned, if it begins here. `loader` is given if the script is fetching from one.

        In the script's own process this returns only if no loop begins here. It also returns in each fork that is made
        meanwhile, with `rehearsal` set.
        """
        if not hasattr(os, "fork"):
            self._on_out_of_reach("a loop of its own, which takes a fork to plan, as on Linux, WSL and macOS")
        fork = self._finder.check(loader, self.ranks.parallelism, self.fabric_strategy, is_at_backward=is_at_backward)
        if fork is not None:
            self._resume_in_fork(fork)

    def _resume_in_fork(self, fork: NewFork) -> None:
        """Swap the set-up's fake GPU and modes for those of a rehearsal, for as long as this process lives."""
        grad_was_enabled = torch.is_grad_enabled()
        # The rehearsal makes the workspaces of its own GPU, which may be another.
        self.mode.context.drop_workspaces()
        ledger = self.mode.context.ledger
        self.rehearsal = OwnLoopRehearsal(fork.start, fork.request, ledger, self.ranks, self._finder.living_optimizers)
        try:
            detach_inner_fork(fork.forked)
            seal.end_access()
            self.mode.is_off = True
            layers = self._device_layers
            layers.close()
            gpu = fork.request.job.target.gpu or self.target.gpu
            assert gpu is not None
            layers.enter_context(without_driver(Properties(gpu), self.gpus.count))
            layers.enter_context(self.gpus.installed())
            layers.enter_context(rehearsing())
            self.rehearsal.begin()
            # `rehearsing` has turned gradients on.
            torch.set_grad_enabled(grad_was_enabled)
        except BaseException as error:
            self.rehearsal.end(error)
