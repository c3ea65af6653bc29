"""The folder that an out-of-memory error leaves: the account, the largest tensors, the batch, and a snapshot."""

import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_memsize._compat.origins import Origin, origin_of
from lightning_memsize._compat.torch_cuda import allocator_snapshot
from lightning_memsize.memory.analysis.snapshot import Snapshot, as_file, event, frame
from lightning_memsize.monitor.census import Census, named_attributes
from lightning_memsize.monitor.files import write_files
from lightning_memsize.units import format_bytes

_MOST_LISTED = 40
_UNNAMED = "no variable: saved for backward, or held by a library"


class _Owned(NamedTuple):
    """One storage that is alive, and the first name that leads to it."""

    size_bytes: int
    owner: str
    description: str = ""
    """The shape and dtype, if the name is that of a tensor itself."""


def write_evidence(
    folder: str, account: str, error: BaseException, trainer: Trainer, shapes: Sequence[Sequence[int]]
) -> None:
    """Write the files. Call this while the error is being handled, since its traceback keeps the step's tensors.

    `shapes` are those of the batch's tensors.
    """
    device = trainer.strategy.root_device
    owned = _owned_storages(error, trainer)
    files = {"account.txt": f"{type(error).__name__}: {error}\n\n{account}\n".encode()}
    if device.type == "cuda" and torch.cuda.get_allocator_backend() == "native":
        snapshot = allocator_snapshot()
        _name_blocks(snapshot, owned, device.index)
        files["snapshot.pickle"] = as_file(snapshot)
    files["tensors.txt"] = _table_of(list(owned.values())).encode()
    files["batch.txt"] = "".join(f"{list(shape)}\n" for shape in shapes).encode()
    write_files(folder, files)


def _owned_storages(error: BaseException, trainer: Trainer) -> dict[int, _Owned]:
    """Return each storage on the run's device that some name leads to, by its address."""
    census = Census(trainer.strategy.root_device)
    census.leave_out_parts_of(trainer)
    owned = {}
    for name, value in _named_values(error, trainer):
        description = f"{list(value.shape)} {value.dtype}" if type(value) in (torch.Tensor, torch.nn.Parameter) else ""
        for storage in census.new_storages_in(value):
            owned[storage.data_ptr()] = _Owned(storage.nbytes(), name, description.replace("torch.", ""))
    return owned


def _named_values(error: BaseException, trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """Yield the training state, the attributes, and then the variables of the user's functions that were running."""
    for name, weight in trainer.lightning_module.named_parameters(prefix="self"):
        yield name, weight
        if weight.is_leaf:
            yield f"{name}.grad", weight.grad
        for optimizer in trainer.optimizers:
            for key, value in optimizer.state.get(weight, {}).items():
                yield f"{key} of {name}", value
    yield from named_attributes(trainer)
    for running, line in traceback.walk_tb(error.__traceback__):
        code = running.f_code
        if origin_of(code.co_filename) is not Origin.FRAMEWORK:
            for name, value in list(running.f_locals.items()):
                yield f"{name} in {code.co_name} ({code.co_filename}:{line})", value


def _name_blocks(snapshot: Snapshot, owned: dict[int, _Owned], device_index: int) -> None:
    """Put each live block's owner into the snapshot, and add the blocks that have none to `owned`.

    Unless the user has had torch record a history, the live blocks become one, so that the viewer's timeline has them.
    """
    history = []
    for segment in snapshot["segments"]:
        if segment["device"] != device_index:
            continue
        history.append(event("segment_alloc", segment["address"], segment["total_size"], segment["stream"]))
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                entry = owned.setdefault(address, _Owned(block["requested_size"], _UNNAMED))
                block["frames"] = [frame(f"{entry.owner} {entry.description}".strip()), *block.get("frames", ())]
                history.append(event("alloc", address, block["requested_size"], segment["stream"], block["frames"]))
            address += block["size"]
    if not snapshot["device_traces"][device_index]:
        snapshot["device_traces"][device_index] = history


def _table_of(storages: list[_Owned]) -> str:
    """Return the owners that hold the most. An owner of several storages, such as a list, has one row."""
    by_owner: dict[str, list[_Owned]] = {}
    for storage in storages:
        by_owner.setdefault(storage.owner, []).append(storage)
    sizes = {owner: sum(storage.size_bytes for storage in group) for owner, group in by_owner.items()}

    lines = [f"{format_bytes(sum(sizes.values()))} was alive after the failure. The largest owners:", ""]
    for owner in sorted(sizes, key=lambda owner: sizes[owner], reverse=True)[:_MOST_LISTED]:
        group = by_owner[owner]
        description = group[0].description
        if len(group) > 1:
            description = f"{len(group):,} tensors of up to {format_bytes(max(group).size_bytes)}"
        lines.append(f"{format_bytes(sizes[owner]):>10}  {owner}  {description}".rstrip())
    return "\n".join(lines) + "\n"
