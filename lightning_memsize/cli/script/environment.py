"""The environment variables that a script finds, and that the processes which it starts inherit."""

import os
import sys
from pathlib import Path


def set_environment(devices: int | None, world_size: int | None) -> None:
    """Set the script's variables for good. With a `world_size`, that includes torchrun's. Effect.SCRIPT_ENVIRONMENT."""
    os.environ["WANDB_MODE"] = "disabled"
    _guard_python_subprocesses()
    if world_size is not None:
        os.environ.update(
            RANK="0",
            LOCAL_RANK="0",
            WORLD_SIZE=str(world_size),
            LOCAL_WORLD_SIZE=str(devices or 1),
            MASTER_ADDR="localhost",
            MASTER_PORT="29500",
        )
    _disable_xet()


def _guard_python_subprocesses() -> None:
    """Have each Python that the script starts import `children/sitecustomize.py`, which keeps it from training."""
    folders = [str(Path(__file__).with_name("children"))]
    if inherited := os.environ.get("PYTHONPATH"):
        folders.append(inherited)
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)


def _disable_xet() -> None:
    """Keep the Hugging Face Hub from downloading with Xet, whose Rust code cannot follow a diverted write."""
    os.environ["HF_HUB_DISABLE_XET"] = "1"
    # Lightning may have imported the hub already, which has then read the variable.
    if hub_settings := sys.modules.get("huggingface_hub.constants"):
        vars(hub_settings)["HF_HUB_DISABLE_XET"] = True
