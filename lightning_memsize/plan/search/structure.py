"""This module reads from the user's module what is needed to propose changes that save memory."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from lightning_memsize._compat.classes import is_a
from lightning_memsize._compat.torch_tensors import is_batch_norm
from lightning_memsize.records.job import Job
from lightning_memsize.rehearsal.options import RehearsalOptions
from lightning_memsize.rehearsal.ranks.fsdp_requests import picked_by
from lightning_memsize.rehearsal.rehearse import inspect_module

# A linear layer that widens its input at least this many times is taken to make the logits of a vocabulary.
_HEAD_WIDENING = 4
# A model's config gives its longest sequence under one of these names.
_LENGTH_ATTRIBUTES = ("max_position_embeddings", "block_size")


class Structure(NamedTuple):
    """The parts of a module that a change can apply to. Submodules are given by qualified name, and the root by ""."""

    blocks: dict[str, str]
    """The class name of each repeated block, such as the layers of a transformer."""
    called_modules: list[str]
    """The modules that the step is taken to call: a LightningModule's children with weights, or a plain module."""
    head: str | None
    """The linear layer that makes the logits of a vocabulary, if there is one."""
    is_head_wrapped: bool
    """Whether the job's FSDP policy makes the head a unit of its own."""
    has_batch_norm: bool
    is_quantized: bool
    """Whether some weight is stored as integers."""
    longest_sequence: int | None
    """The longest sequence that all the configs in the module allow, if any of them says."""

    @property
    def block_classes(self) -> list[str]:
        """The distinct class names of the repeated blocks, in the module's order."""
        return list(dict.fromkeys(self.blocks.values()))


def structure_of(job: Job, options: RehearsalOptions) -> Structure:
    """Return the structure of the job's module. It is read in a rehearsal if `configure_model` has yet to run."""
    if job.progress.reached == "nothing" and job.script_loop is None:
        structure = inspect_module(job, options, _StructureInspector(job))
        if structure is not None:
            return structure
    return _read_structure(job.module, job)


class _StructureInspector:
    """Reads the structure inside a rehearsal, before that changes any dtype, and hands it over afterwards."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._structure: Structure | None = None

    def start(self, module: nn.Module, context: object) -> None:
        self._structure = _read_structure(module, self._job)

    def result(self) -> Structure | None:
        return self._structure


def _read_structure(root: nn.Module, job: Job) -> Structure:
    blocks = _repeated_blocks(root)
    head = _head_of(root, blocks)
    return Structure(
        blocks=blocks,
        called_modules=_called_modules(root),
        head=head,
        is_head_wrapped=_is_wrapped_by_fsdp(root, head, job),
        has_batch_norm=any(map(is_batch_norm, root.modules())),
        is_quantized=not all(weight.is_floating_point() or weight.is_complex() for weight in root.parameters()),
        longest_sequence=_longest_sequence(root),
    )


def _repeated_blocks(module: nn.Module, prefix: str = "") -> dict[str, str]:
    """Return the class name of each repeated block in a module, by the block's qualified name.

    A block has children and weights, and stands in a ModuleList or Sequential with another of its class. Only the
    outermost blocks count.
    """
    composites = {}
    for name, child in module.named_children():
        has_children = next(child.children(), None) is not None
        if has_children and _has_weights(child):
            composites[name] = child

    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    # A ModuleList cannot be called, so it is never a block itself.
    class_counts = Counter(type(child) for child in composites.values() if not isinstance(child, nn.ModuleList))
    blocks = {}
    for name, child in composites.items():
        if is_list and class_counts[type(child)] > 1:
            blocks[prefix + name] = type(child).__name__
        else:
            blocks.update(_repeated_blocks(child, f"{prefix}{name}."))
    return blocks


def _called_modules(root: nn.Module) -> list[str]:
    if not is_a(root, "LightningModule"):
        return [""]
    return [name for name, child in root.named_children() if _has_weights(child)]


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _head_of(root: nn.Module, blocks: Iterable[str]) -> str | None:
    """Return the name of the widest linear layer outside the blocks that widens its input enough to be a head."""
    block_prefixes = tuple(f"{name}." for name in blocks)
    widths = {}
    for name, layer in root.named_modules():
        if type(layer) is not nn.Linear or name.startswith(block_prefixes):
            continue
        if layer.out_features >= _HEAD_WIDENING * layer.in_features:
            widths[name] = layer.out_features
    return max(widths, key=lambda name: widths[name], default=None)


def _is_wrapped_by_fsdp(root: nn.Module, name: str | None, job: Job) -> bool:
    """Return whether the job has an FSDP policy that makes the submodule of this name a unit of its own."""
    fsdp = job.parallelism.fsdp
    if not name or fsdp is None or not fsdp.wrap_policy:
        return False
    return root.get_submodule(name) in picked_by(fsdp.wrap_policy, root)


def _longest_sequence(root: nn.Module) -> int | None:
    lengths = []
    for module in root.modules():
        config = vars(module).get("config")
        for attribute in _LENGTH_ATTRIBUTES:
            length = getattr(config, attribute, None)
            if type(length) is int and length > 0:
                lengths.append(length)
    return min(lengths, default=None)
