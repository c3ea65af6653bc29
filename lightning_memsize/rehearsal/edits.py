"""Making the changes that a job asks about to the hollow module and its optimizers."""

import math
from collections.abc import Callable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from typing_extensions import assert_never

from lightning_memsize._compat.classes import overrides
from lightning_memsize._compat.torch_compile import compile_as
from lightning_memsize.checkpointing import checkpoint_blocks
from lightning_memsize.chunked_loss import chunk_loss
from lightning_memsize.inputs.cutting.module_state import batch_size_holders, tensors_by_name
from lightning_memsize.records import edits
from lightning_memsize.records.job import Job
from lightning_memsize.records.savings import Savings
from lightning_memsize.records.trace import STEPS
from lightning_memsize.rehearsal.options import Inspector
from lightning_memsize.rehearsal.ranks.fsdp_units import is_sharded_in_units, wrap_in_units
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.step_savings import call_with_savings

# bitsandbytes keeps the state of smaller weights in fp32, and one scale for each block of the others.
_LEAST_8_BIT_ELEMENTS = 4096
_8_BIT_BLOCK_ELEMENTS = 256


def edit_module(root: torch.nn.Module, job: Job, inspector: Inspector | None, context: TraceContext) -> None:
    """Make the job's edits in their order, show the result to the inspector, and then apply what FSDP changes."""
    _make_edits(root, job)
    if inspector is not None:
        inspector.start(root, context)
    if is_sharded_in_units(job):
        wrap_in_units(root, job)


def _make_edits(root: torch.nn.Module, job: Job) -> None:
    for edit in job.edits:
        match edit:
            case edits.SetBatchSize():
                _set_batch_size(root, edit, job)
            case edits.KeepCopies():
                _keep_copies(root, edit.tensors)
            case edits.CheckpointBlocks():
                checkpoint_blocks(root, *edit.blocks)
            case edits.SaveInSteps():
                _save_in_steps(root, edit.savings)
            case edits.ChunkLoss():
                chunk_loss(root.get_submodule(edit.head))  # type: ignore[arg-type]
            case edits.CompileModules():
                for name in edit.modules:
                    root.get_submodule(name).compile()
            case edits.CompileLike():
                compile_as(edit.wrapper, root)
            case _:
                assert_never(edit)


def edit_optimizer(optimizer: torch.optim.Optimizer, job: Job) -> None:
    """Make the job's edit to one of its optimizers, before that has stepped, if the edit suits it."""
    if job.optimizer_edit == "fused" and "fused" in optimizer.defaults:
        for settings in (optimizer.defaults, *optimizer.param_groups):
            settings.update(fused=True, foreach=None)
    if job.optimizer_edit == "8_bit" and isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        step = torch.optim.Optimizer.profile_hook_step(_step_in_8_bits)
        vars(optimizer)["step"] = MethodType(step, optimizer)


def _set_batch_size(root: torch.nn.Module, edit: edits.SetBatchSize, job: Job) -> None:
    datamodule = None
    if job.loop is not None:
        trainer: Any = root.trainer
        datamodule = trainer.datamodule
    for holder in batch_size_holders(edit.requested, root, datamodule):
        holder["batch_size"] = edit.batch_size


def _save_in_steps(root: torch.nn.Module, savings: Savings) -> None:
    for name in (STEPS["fit"], STEPS["validate"]):
        if overrides(root, name):
            step = getattr(root, name)
            # The step's signature decides which arguments it is given, so the wrapper must show the same.
            setattr(root, name, update_wrapper(partial(call_with_savings, root, savings, step), step))


def _keep_copies(root: torch.nn.Module, names: frozenset[str]) -> None:
    tensors = [tensor for name, tensor in tensors_by_name(root).items() if name in names]
    for index, tensor in enumerate(tensors):
        root.register_buffer(f"kept for micro-batches {index}", tensor.detach().clone(), persistent=False)


def _step_in_8_bits(optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None = None, **scaling: Any) -> Any:
    """Allocate as the Adam of bitsandbytes does, which need not be installed. That one updates in place."""
    loss = closure() if closure else None
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and not optimizer.state[weight]:
                optimizer.state[weight].update(_state_in_8_bits(weight))
    return loss


def _state_in_8_bits(weight: torch.Tensor) -> dict[str, list[torch.Tensor]]:
    if weight.numel() < _LEAST_8_BIT_ELEMENTS:
        return {"moments": [torch.zeros_like(weight, dtype=torch.float32) for _ in range(2)]}
    blocks = math.ceil(weight.numel() / _8_BIT_BLOCK_ELEMENTS)
    moments = [torch.zeros_like(weight, dtype=torch.uint8) for _ in range(2)]
    scales = [weight.new_zeros(blocks, dtype=torch.float32) for _ in range(2)]
    return {"moments": moments, "scales": scales}
