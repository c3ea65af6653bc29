"""What the changes that save memory need to know of a module."""

from collections import Counter
from typing import Any, NamedTuple

from torch import nn

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.torch_tensors import is_batch_norm
from lightning_memsize.records.job import Job
from lightning_memsize.rehearsal.options import DEFAULT_OPTIONS, RehearsalOptions
from lightning_memsize.rehearsal.ranks.fsdp_requests import picked_by
from lightning_memsize.rehearsal.rehearse import inspect_module

# A layer that widens its input this many times over is taken to make the logits of a vocabulary.
_WIDENING = 4
_LENGTH_LIMITS = ("max_position_embeddings", "block_size")


class Structure(NamedTuple):
    blocks: dict[str, str]
    """The class of each repeated block, by the block's name."""
    switches: dict[str, str]
    """By the name of a model from transformers or diffusers, the method that turns its checkpointing on."""
    switched_on: bool
    parts: list[str]
    """What the step calls: a LightningModule's children that have weights, or a plain module itself."""
    head: str | None
    wraps_the_head: bool
    """The job's FSDP makes it a unit of its own."""
    has_batch_norm: bool
    is_quantized: bool
    longest: int | None
    """The sequence that its config allows."""

    @property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(self.blocks.values()))


def structure_of(job: Job, options: RehearsalOptions = DEFAULT_OPTIONS) -> Structure:
    """Read the module's structure, in a rehearsal if that is where `configure_model` runs."""
    if job.progress.reached == "nothing" and job.script_loop is None:
        structure = inspect_module(job, options, _Reader(job))
        if structure is not None:
            return structure
    return _read(job.module, job)


class _Reader:
    """Reads the structure before the rehearsal changes any dtype, and hands it over afterwards."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._structure: Structure | None = None

    def start(self, module: nn.Module) -> None:
        self._structure = _read(module, self._job)

    def result(self) -> Structure | None:
        return self._structure


def _read(module: nn.Module, job: Job) -> Structure:
    blocks = {name: type(block).__name__ for name, block in _repeated_blocks(module).items()}
    children = [name for name, child in module.named_children() if next(child.parameters(), None) is not None]
    switches = _switches(module)
    trained = {name: switch for name, switch in switches.items() if _is_trained(module.get_submodule(name))}
    switches = trained or switches
    inside = tuple(f"{name}." for name in blocks)
    heads = {
        name: each.out_features
        for name, each in module.named_modules()
        if type(each) is nn.Linear and each.out_features >= _WIDENING * each.in_features and not name.startswith(inside)
    }
    head, policy = (
        max(heads, key=heads.__getitem__, default=None),
        job.parallelism.fsdp and job.parallelism.fsdp.wrap_policy,
    )
    configs = [vars(each).get("config") for each in module.modules()]
    limits = [getattr(config, name, None) for config in configs for name in _LENGTH_LIMITS]
    return Structure(
        blocks,
        switches,
        any(
            getattr(each, "gradient_checkpointing", False)
            for name in switches
            for each in module.get_submodule(name).modules()
        ),
        children if is_a(module, "LightningModule") else [""],
        head,
        bool(head and policy and module.get_submodule(head) in picked_by(policy, module)),
        any(is_batch_norm(each) for each in module.modules()),
        not all(weight.is_floating_point() or weight.is_complex() for weight in module.parameters()),
        min((limit for limit in limits if type(limit) is int and limit > 0), default=None),
    )


def _is_trained(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _switches(module: Any, name: str = "") -> dict[str, str]:
    if getattr(module, "supports_gradient_checkpointing", False):
        return {name: "gradient_checkpointing_enable"}
    if is_a(module, "ModelMixin") and any(hasattr(each, "gradient_checkpointing") for each in module.modules()):
        return {name: "enable_gradient_checkpointing"}
    below = (_switches(child, f"{name}.{key}".lstrip(".")) for key, child in module.named_children())
    return {key: switch for each in below for key, switch in each.items()}


def _repeated_blocks(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The outermost modules that occur several times in a list and are made of smaller ones."""
    composite = {
        name: child
        for name, child in module.named_children()
        if next(child.children(), None) is not None and next(child.parameters(), None) is not None
    }
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    counts = Counter(type(child) for child in composite.values() if not isinstance(child, nn.ModuleList))
    blocks = {}
    for name, child in composite.items():
        if is_list and counts[type(child)] > 1:
            blocks[prefix + name] = child
        else:
            blocks.update(_repeated_blocks(child, f"{prefix}{name}."))
    return blocks
