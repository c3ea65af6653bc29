"""These records hold the settings of a strategy that memory depends on. `inputs/strategies.py` reads them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from lightning_memsize.records.notes import Note
from lightning_memsize.units import MIB

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecision

# The default of `bucket_cap_mb` in torch/nn/parallel/distributed.py.
_DEFAULT_BUCKET_CAP_MB = 25


@dataclass(frozen=True)
class Fsdp:
    """The arguments of `FSDPStrategy` that memory depends on."""

    shards: int
    """The number of devices over which each weight is sharded."""
    sharding_strategy: str = "FULL_SHARD"
    """The name of a member of torch's `ShardingStrategy`."""
    wrap_policy: Any = None
    """The `auto_wrap_policy`, which picks the modules that become units of their own."""
    checkpointing_policy: Any = None
    """The policy that picks the modules which run under activation checkpointing."""
    mixed_precision: MixedPrecision | None = None
    """The dtypes that the user has given FSDP. With None, they follow from the Trainer's `precision`."""
    cpu_offload: bool = False
    """Whether the shards are kept on the host."""
    backward_prefetch: str | None = "BACKWARD_PRE"
    """The name of a member of torch's `BackwardPrefetch`, or None if backward gathers no unit ahead."""
    forward_prefetch: bool = False
    """Whether forward gathers the next unit before it runs the current one."""
    limit_all_gathers: bool = True
    """Whether the host waits for the device, so that only a few gathered units exist at a time."""
    saves_whole: bool = True
    """Whether a checkpoint is gathered into one file, as it is with `state_dict_type="full"`."""
    ignored: tuple[Any, ...] = ()
    """The modules and parameters that FSDP ignores, and that so stay whole."""


@dataclass(frozen=True)
class Zero:
    """The part of a DeepSpeed config that memory depends on. Sizes count elements, as they do there."""

    stage: int
    """The stage of ZeRO: 1 partitions the optimizer's state, 2 the gradients too, 3 the weights too, and 0 nothing."""
    offload_optimizer: bool
    """Whether the optimizer's state is kept off the GPU."""
    offload_parameters: bool
    """Whether the partitions of the weights are kept off the GPU, which only stage 3 can do."""
    reduce_bucket_size: int
    """The size of the bucket in which gradients are reduced."""
    overlap_comm: bool
    """Whether gradients are reduced while backward goes on."""
    prefetch_bucket_size: int
    """The most that stage 3 gathers ahead of its use."""
    max_live_parameters: int
    """The limit on what stage 3 holds gathered, at which it stops gathering ahead."""
    max_reuse_distance: int
    """The distance within which stage 3 keeps a gathered weight for its next use, in elements of other weights."""
    persistence_threshold: int
    """The size up to which stage 3 keeps a weight whole."""
    sub_group_size: int
    """The size of the groups of weights that stage 3 updates one after another."""
    precision: str | None
    """The precision "16-true" or "bf16-true" if the config itself turns on fp16 or bf16, and otherwise None."""
    optimizer: str | None
    """The optimizer that the config builds in place of the module's, if it builds one.

    The name is in lower case, and follows "torch's " if the config asks for torch's implementation.
    """


@dataclass(frozen=True)
class Parallelism:
    """How a run is spread over devices. The default is one device."""

    kind: Literal["single", "ddp", "fsdp", "model_parallel", "deepspeed", "unknown"] = "single"
    """The family of the strategy. An "unknown" one is estimated as the whole model on one device."""
    world_size: int = 1
    """The number of ranks, on all machines together."""
    name: str = "single device"
    """What reports call the strategy, without the number of devices."""
    gradient_as_bucket_view: bool = False
    """Whether DDP makes the gradients views of its buckets, which saves a copy of them."""
    find_unused_parameters: bool = False
    """Whether DDP looks in each step for weights that get no gradient."""
    static_graph: bool = False
    """Whether DDP is told that every step uses the same weights in the same order."""
    bucket_cap_mb: float | None = None
    """The size of DDP's buckets in MiB, or None for torch's default."""
    has_own_stream: bool = True
    """Whether DDP's wrapper is built on a new CUDA stream, as Lightning does it."""
    fsdp: Fsdp | None = None
    """The settings of FSDP, when `kind` is "fsdp"."""
    zero: Zero | None = None
    """The settings of DeepSpeed, when `kind` is "deepspeed"."""
    mesh_shape: tuple[int, int] = (1, 1)
    """The data-parallel and tensor-parallel sizes of `ModelParallelStrategy`."""
    notes: tuple[Note, ...] = ()
    """What was assumed about the strategy, and which of its settings are not modelled."""

    @property
    def bucket_bytes(self) -> int:
        """The size of DDP's buckets."""
        cap_mb = _DEFAULT_BUCKET_CAP_MB if self.bucket_cap_mb is None else self.bucket_cap_mb
        return int(cap_mb * MIB)

    @property
    def nccl_groups(self) -> int:
        """The number of process groups that a rank communicates through, each of which has buffers of its own."""
        if self.kind == "deepspeed":
            return 2  # DeepSpeed clones the group of all ranks.
        sizes = self.mesh_shape
        if self.fsdp is not None:
            sizes = (self.world_size // self.fsdp.shards, self.fsdp.shards)
        return 1 + sum(1 < size < self.world_size for size in sizes)

    @property
    def keeps_weights_whole(self) -> bool:
        """Whether the strategy is known to leave every rank all of the weights, as they are."""
        return self.kind in ("single", "ddp")

    @property
    def label(self) -> str:
        """What reports call the strategy with its devices, such as ``single device`` or ``DDP x 8``."""
        if self.kind == "single":
            return self.name
        return f"{self.name} x {self.world_size}"
