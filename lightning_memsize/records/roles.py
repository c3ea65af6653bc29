"""The names that Lightning gives to the step and the hooks of each role, which is one loop of a run."""

from lightning_memsize.records.trace import STEPS


def step_name_of(role: str) -> str:
    """Return the name of the LightningModule's step for a role. The validation within a fit has a role of its own."""
    return STEPS.get(role, "validation_step")


def batch_hooks_of(role: str) -> tuple[str, str]:
    """Return the names of the hooks that Lightning calls before and after each batch of a role."""
    if role == "fit":
        loop_name = "train"
    else:
        loop_name = step_name_of(role).removesuffix("_step")
    return f"on_{loop_name}_batch_start", f"on_{loop_name}_batch_end"
