"""This module reads a Parallelism from a DeepSpeed config. It does not need DeepSpeed to be installed."""

import inspect
import json
import os
from pathlib import Path
from typing import Any

from lightning.pytorch.strategies import DeepSpeedStrategy

from lightning_memsize.records.notes import Omission
from lightning_memsize.records.parallelism import Parallelism, Zero

# The sections of a config that are not modelled.
_UNMODELLED_SECTIONS = ("pipeline", "tensor_parallel")
# The options of ZeRO that are not modelled if they are above 1.
_UNMODELLED_GROUP_SIZES = ("zero_hpz_partition_size", "mics_shard_size")
# The options of ZeRO that are not modelled if they are set.
_UNMODELLED_ZERO_OPTIONS = (
    "zenflow",
    "reflow",
    "leaf_module",
    "module_granularity_threshold",
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "zero_quantized_gradients",
)


def config_from_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the config that `DeepSpeedStrategy(**arguments)` would use. Building that strategy needs DeepSpeed."""
    if path := os.environ.get(DeepSpeedStrategy.DEEPSPEED_ENV_VAR):
        return json.loads(Path(path).read_text())
    parameters = inspect.signature(DeepSpeedStrategy).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    values = defaults | arguments
    options = {
        "stage": values["stage"],
        "reduce_bucket_size": values["reduce_bucket_size"],
        "overlap_comm": values["overlap_comm"],
        "sub_group_size": values["sub_group_size"],
        "offload_optimizer": {"device": "cpu" if values["offload_optimizer"] else "none"},
        "offload_param": {"device": "cpu" if values["offload_parameters"] else "none"},
    }
    return {"zero_optimization": options}


def parallelism_of_config(config: dict[str, Any], world_size: int) -> Parallelism:
    """Return the parallelism of a DeepSpeed config, with a note for each setting that is not modelled."""
    options = _zero_options(config)
    zero = _zero_of(config, options)
    name = f"DeepSpeed ZeRO-{zero.stage}"
    if zero.offload_optimizer or zero.offload_parameters:
        name += " with offload"
    notes = tuple(Omission("setting", f"DeepSpeed's {key} setting") for key in _unmodelled_settings(config, options))
    return Parallelism("deepspeed", world_size, name, zero=zero, notes=notes)


def _zero_options(config: dict[str, Any]) -> dict[str, Any]:
    """Return the options of ZeRO that the config sets. One that is "auto" is left out, and so gets its default."""
    section = config.get("zero_optimization") or {}
    if section is True:
        return {"stage": 1}
    # Stage 3's sizes may be written without their prefix.
    return {key.removeprefix("stage3_"): value for key, value in section.items() if value != "auto"}


def _zero_of(config: dict[str, Any], options: dict[str, Any]) -> Zero:
    """Return the settings that memory depends on. The defaults are those of deepspeed/runtime/zero/config.py, 0.20."""
    stage = int(options.get("stage", 0))
    return Zero(
        stage=stage,
        offload_optimizer=stage > 0 and _offloads_optimizer(options),
        offload_parameters=stage == 3 and _names_a_device(options.get("offload_param")),
        reduce_bucket_size=int(options.get("reduce_bucket_size", 5e8)),
        overlap_comm=bool(options.get("overlap_comm", stage == 3)),
        prefetch_bucket_size=int(options.get("prefetch_bucket_size", 5e7)),
        max_live_parameters=int(options.get("max_live_parameters", 1e9)),
        max_reuse_distance=int(options.get("max_reuse_distance", 1e9)),
        persistence_threshold=int(options.get("param_persistence_threshold", 1e5)),
        sub_group_size=int(options.get("sub_group_size", 1e9)),
        precision=_precision_of(config),
        optimizer=_optimizer_of(config),
    )


def _offloads_optimizer(options: dict[str, Any]) -> bool:
    # "cpu_offload" is the older name of the option.
    return _names_a_device(options.get("offload_optimizer")) or bool(options.get("cpu_offload"))


def _names_a_device(offload_section: dict[str, Any] | None) -> bool:
    if not offload_section:
        return False
    return offload_section.get("device", "none") != "none"


def _precision_of(config: dict[str, Any]) -> str | None:
    """Return the precision that the config itself turns on. Where it says "auto", the Trainer's applies."""
    if config.get("fp16", {}).get("enabled") is True:
        return "16-true"
    if config.get("bf16", {}).get("enabled") is True:
        return "bf16-true"
    return None


def _optimizer_of(config: dict[str, Any]) -> str | None:
    """Return the name of the optimizer that the config builds, as `Zero.optimizer` has it."""
    if "optimizer" not in config:
        return None
    section = config["optimizer"]
    name = str(section.get("type", "")).lower()
    if section.get("params", {}).get("torch_adam"):
        return f"torch's {name}"
    return name


def _unmodelled_settings(config: dict[str, Any], options: dict[str, Any]) -> list[str]:
    """Return the keys of the settings that change memory in a way that is not modelled."""
    keys = [key for key in _UNMODELLED_SECTIONS if config.get(key)]
    keys += [key for key in _UNMODELLED_GROUP_SIZES if options.get(key, 1) > 1]
    keys += [key for key in _UNMODELLED_ZERO_OPTIONS if options.get(key)]
    if options.get("contiguous_gradients") is False:
        keys.append("contiguous_gradients")
    if config.get("data_types", {}).get("grad_accum_dtype"):
        keys.append("grad_accum_dtype")
    if config.get("torch_autocast", {}).get("enabled"):
        keys.append("torch_autocast")
    return keys
