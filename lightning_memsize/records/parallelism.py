"""The settings of a strategy that memory depends on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from lightning_memsize.records.notes import Note
from lightning_memsize.units import MIB

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecision


@dataclass(frozen=True)
class Fsdp:
    """The arguments of `FSDPStrategy`."""

    shards: int
    sharding_strategy: str = "FULL_SHARD"
    wrap_policy: Any = None
    checkpointing_policy: Any = None
    mixed_precision: MixedPrecision | None = None
    """None leaves it to the Trainer's `precision`."""
    cpu_offload: bool = False
    backward_prefetch: str | None = "BACKWARD_PRE"
    forward_prefetch: bool = False
    limit_all_gathers: bool = True
    saves_whole: bool = True
    ignored: tuple[Any, ...] = ()
    """Modules and parameters that stay whole."""


@dataclass(frozen=True)
class Zero:
    """The part of a DeepSpeed config that memory depends on. Sizes count elements, as they do there."""

    stage: int
    offload_optimizer: bool
    offload_parameters: bool
    reduce_bucket_size: int
    overlap_comm: bool
    prefetch_bucket_size: int
    max_live_parameters: int
    max_reuse_distance: int
    persistence_threshold: int
    sub_group_size: int
    precision: str | None
    """Set when the config itself turns on fp16 or bf16."""
    optimizer: str | None
    """The one that the config builds in place of the module's, in lower case."""


@dataclass(frozen=True)
class Parallelism:
    """How a run is spread over devices. The default is one device."""

    kind: Literal["single", "ddp", "fsdp", "model_parallel", "deepspeed", "unknown"] = "single"
    world_size: int = 1
    name: str = "single device"
    gradient_as_bucket_view: bool = False
    find_unused_parameters: bool = False
    static_graph: bool = False
    bucket_cap_mb: float | None = None
    has_own_stream: bool = True
    """DDP's wrapper is built on a new CUDA stream, as Lightning does it."""
    fsdp: Fsdp | None = None
    zero: Zero | None = None
    mesh_shape: tuple[int, int] = (1, 1)
    """The data-parallel and tensor-parallel sizes of `ModelParallelStrategy`."""
    notes: tuple[Note, ...] = ()

    @property
    def bucket_bytes(self) -> int:
        """The default is that of torch/nn/parallel/distributed.py."""
        return int((25 if self.bucket_cap_mb is None else self.bucket_cap_mb) * MIB)

    @property
    def keeps_weights_whole(self) -> bool:
        return self.kind in ("single", "ddp")

    @property
    def label(self) -> str:
        """What reports call it: ``single device``, ``DDP x 8``."""
        return self.name if self.kind == "single" else f"{self.name} x {self.world_size}"
