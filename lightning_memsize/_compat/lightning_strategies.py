"""Settings that Lightning's strategies and FSDP's policies keep under private names, with no public getter."""

from functools import partial
from typing import Any

import torch


def ddp_arguments(strategy: Any) -> dict[str, Any]:
    """What a DDPStrategy passes on to DistributedDataParallel."""
    return dict(strategy._ddp_kwargs)


def ddp_comm_hook(strategy: Any) -> Any:
    return strategy._ddp_comm_hook


def checkpointing_policy(strategy: Any) -> Any:
    """An FSDPStrategy's activation checkpointing as a wrap policy, whichever argument it came from."""
    from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

    arguments = strategy._activation_checkpointing_kwargs
    if "check_fn" in arguments:
        return partial(lambda_auto_wrap_policy, lambda_fn=arguments["check_fn"])
    return arguments.get("auto_wrap_policy")


def saves_whole(strategy: Any) -> bool:
    """Whether an FSDPStrategy gathers its checkpoints into one file."""
    return bool(strategy._state_dict_type == "full")


def mesh_sizes(strategy: Any) -> tuple[int | str, int | str]:
    """A ModelParallelStrategy's data-parallel and tensor-parallel sizes. Its mesh needs a process group."""
    return strategy._data_parallel_size, strategy._tensor_parallel_size


def policy_targets(policy: Any, root: torch.nn.Module) -> dict[torch.nn.Module, dict[str, Any]] | None:
    """The modules that a policy object picks, with the arguments it overrides; None for a policy that is a function.

    `CustomPolicy` cannot be called, and `_run_policy` is the only way to ask it without wrapping anything.
    """
    if not hasattr(policy, "_run_policy"):
        return None
    return policy._run_policy(root, ignored_modules=set(), root_kwargs={})


def full_precision_classes(mixed_precision: Any) -> tuple[type, ...]:
    """The modules that FSDP wraps on their own and keeps out of mixed precision: batch norms, by default."""
    return tuple(mixed_precision._module_classes_to_ignore)


def deepspeed_config(strategy: Any) -> dict[str, Any] | None:
    """With the batch size and accumulation in it. Lightning adds those once, at a time that depends on the module."""
    if not isinstance(getattr(strategy, "config", None), dict) or not hasattr(strategy, "_init_config_if_needed"):
        return None
    strategy._init_config_if_needed()
    return strategy.config
