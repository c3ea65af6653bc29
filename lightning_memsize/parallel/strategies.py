"""Read a Parallelism from a strategy's name or object."""

from __future__ import annotations

from lightning_memsize.parallel.settings import Parallelism


def parallelism_of(strategy: object, world_size: int) -> Parallelism:
    """Read a strategy as Trainer takes it, without changing it."""
    from lightning.pytorch.strategies import StrategyRegistry

    if isinstance(strategy, str):
        if strategy == "auto":
            return parallelism_of("ddp", world_size) if world_size > 1 else Parallelism()
        if strategy not in StrategyRegistry:
            raise ValueError(f"strategy={strategy!r} is not known. Choose from auto, {', '.join(StrategyRegistry)}.")
        cls = StrategyRegistry[strategy]["strategy"]
    else:
        cls = type(strategy)
    names = [base.__name__ for base in cls.__mro__]
    if "SingleDeviceStrategy" in names:
        return Parallelism()
    if "DDPStrategy" in names and "DeepSpeedStrategy" not in names:
        view = getattr(strategy, "_ddp_kwargs", {}).get("gradient_as_bucket_view", False)
        return Parallelism("ddp", world_size, "DDP", gradient_as_bucket_view=view)
    return Parallelism("unknown", world_size, names[0], gaps=(f"{names[0]} is not modelled.",))
