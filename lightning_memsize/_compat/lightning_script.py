"""What the command line needs in order to run a script that was written for hardware that is not here."""

from __future__ import annotations

import atexit
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

import torch

# Trainer names this barrier in trainer/call.py (2.4 to 2.6). It follows every setup() hook, and precedes
# configure_model and the restoring of a checkpoint, which may both need more memory than this machine has.
AFTER_SETUP_HOOKS = "post_setup"


@contextmanager
def hardware_arguments_rewritten(
    package: ModuleType, rewrite: Callable[[dict[str, Any]], dict[str, Any]]
) -> Iterator[None]:
    """Pass every new Trainer's accelerator, devices, strategy, precision and plugins through `rewrite`.

    The connector sees them after Trainer subclasses and the PL_TRAINER_* variables have had their say, and patching
    it leaves alone the signature of Trainer, which LightningCLI reads.
    """
    connector = importlib.import_module(f"{package.__name__}.trainer.connectors.accelerator_connector")
    original = connector._AcceleratorConnector.__init__

    def __init__(self: Any, **arguments: Any) -> None:
        original(self, **rewrite(arguments))

    with mock.patch.object(connector._AcceleratorConnector, "__init__", __init__):
        yield


@contextmanager
def deepspeed_strategy_without_deepspeed(package: ModuleType) -> Iterator[None]:
    """Let a script build a DeepSpeedStrategy on a laptop. Its constructor needs DeepSpeed only to set a log level."""
    module: Any = importlib.import_module(f"{package.__name__}.strategies.deepspeed")
    if module._DEEPSPEED_AVAILABLE:
        yield
        return
    original = module.DeepSpeedStrategy.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        # Lightning 2.6 checks the version too, under a second name with this prefix.
        checks = {name: True for name in vars(module) if name.startswith("_DEEPSPEED_")}
        sys.modules["deepspeed"] = mock.Mock()
        try:
            with mock.patch.multiple(module, **checks):  # type: ignore[call-overload]
                original(self, *args, **kwargs)
        finally:
            del sys.modules["deepspeed"]

    with mock.patch.object(module.DeepSpeedStrategy, "__init__", __init__):
        yield


def own_precision_plugin(strategy: object) -> Any:
    """The plugin that a strategy object was given. The public property makes one up when there is none."""
    return getattr(strategy, "_precision_plugin", None)


@contextmanager
def imaginary_ranks(world_size: int) -> Iterator[None]:
    """Be rank 0 of a process group with no other process and no socket, for `DistributedSampler` and its like."""
    if not torch.distributed.is_available() or torch.distributed.is_initialized():
        yield
        return
    # Importing this module is what registers the backend.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    try:
        yield
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def run_exit_handlers() -> None:
    """What `os._exit` skips: removing temporary directories and stopping daemon processes."""
    atexit._run_exitfuncs()
