"""Settings that Lightning's strategies and FSDP's policies keep under private names, with no public getter."""

from functools import partial
from typing import Any

import torch


def ddp_arguments(strategy: Any) -> dict[str, Any]:
    """Return the keyword arguments that a DDPStrategy passes on to DistributedDataParallel."""
    return dict(strategy._ddp_kwargs)


def ddp_comm_hook(strategy: Any) -> Any:
    """Return the communication hook that a DDPStrategy was given, or None."""
    return strategy._ddp_comm_hook


def timeout_seconds(strategy: Any) -> float | None:
    """Return how long a strategy's ranks wait for each other in a collective, or None if it has no such setting."""
    timeout = getattr(strategy, "_timeout", None)
    return None if timeout is None else float(timeout.total_seconds())


def checkpointing_policy(strategy: Any) -> Any:
    """Return an FSDPStrategy's activation checkpointing as a wrap policy, or None if it has none."""
    from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

    arguments = strategy._activation_checkpointing_kwargs
    # The deprecated argument `activation_checkpointing` is kept as a predicate on modules.
    if "check_fn" in arguments:
        return partial(lambda_auto_wrap_policy, lambda_fn=arguments["check_fn"])
    return arguments.get("auto_wrap_policy")


def saves_whole(strategy: Any) -> bool:
    """Return whether an FSDPStrategy gathers its checkpoints into one file."""
    return bool(strategy._state_dict_type == "full")


def mesh_sizes(strategy: Any) -> tuple[int | str, int | str]:
    """Return a ModelParallelStrategy's data-parallel and tensor-parallel sizes, each a number or "auto".

    The strategy's public mesh needs a process group.
    """
    return strategy._data_parallel_size, strategy._tensor_parallel_size


def policy_targets(policy: Any, root: torch.nn.Module) -> dict[torch.nn.Module, dict[str, Any]] | None:
    """Return the modules that a wrap policy picks, each with the arguments that it overrides for them.

    The result is None for a policy that is a function. A `CustomPolicy` cannot be called, and `_run_policy` is the only
    way to ask it without wrapping anything.
    """
    if not hasattr(policy, "_run_policy"):
        return None
    return policy._run_policy(root, ignored_modules=set(), root_kwargs={})


def full_precision_classes(mixed_precision: Any) -> tuple[type, ...]:
    """Return the classes that FSDP wraps on their own and keeps out of mixed precision: batch norms, by default."""
    return tuple(mixed_precision._module_classes_to_ignore)


def deepspeed_config(strategy: Any) -> dict[str, Any] | None:
    """Return a DeepSpeedStrategy's config, with the batch size and gradient accumulation in it, or None if it has none.

    Lightning adds those two once, at a time that depends on the module. If it has not yet, it is made to now.
    """
    has_config = isinstance(getattr(strategy, "config", None), dict)
    if not has_config or not hasattr(strategy, "_init_config_if_needed"):
        return None
    strategy._init_config_if_needed()
    return strategy.config
