"""The description of a GPU that cuDNN plans for in place of a real one."""

import json
from typing import NamedTuple

from lightning_memsize.gpus import l2_cache_bytes_of, threads_per_multiprocessor
from lightning_memsize.records.target import GpuSpec
from lightning_memsize.units import KIB


class _Limits(NamedTuple):
    """What the CUDA programming guide's table of compute capabilities gives for one multiprocessor."""

    shared_kib: int
    """The most shared memory that one thread block can ask for."""
    blocks: int
    """The most thread blocks that are resident at once."""


_LIMITS_FROM_CAPABILITY = {
    (0, 0): _Limits(shared_kib=48, blocks=32),
    (7, 0): _Limits(shared_kib=96, blocks=32),
    (7, 5): _Limits(shared_kib=64, blocks=16),
    (8, 0): _Limits(shared_kib=163, blocks=32),
    (8, 6): _Limits(shared_kib=99, blocks=16),
    (8, 7): _Limits(shared_kib=163, blocks=16),
    (8, 9): _Limits(shared_kib=99, blocks=24),
    (9, 0): _Limits(shared_kib=227, blocks=32),
    (11, 0): _Limits(shared_kib=227, blocks=24),
    (12, 0): _Limits(shared_kib=99, blocks=24),
}
_SAME_FOR_ALL_GPUS = {
    "warpSize": 32,
    "maxSharedMemoryPerBlock": 48 * KIB,
    "oversizedSharedMemoryPerBlock": 0,
    "maxRegistersPerSM": 65536,
    "regsPerBlock": 65536,
    "maxThreadsPerBlock": 1024,
    "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "supportCoopLaunch": 1,
}
# These differ between machines, and hardly bear on the choice of a plan. The clocks and bus are an H100's.
_ASSUMED = {
    "smClockRateKHz": 1_980_000,
    "memClockRateKHz": 2_619_000,
    "memoryBusWidth": 5120,
    "pciDeviceId": 0,
    "cudaDeviceId": 0,
    "isTccDriver": 0,
    "driverVer": 13000,
    "totalGlobalMem": 80 * KIB**3,
    "deviceName": "GPU",
}


def describe(gpu: GpuSpec) -> str:
    """Return the GPU as the JSON that cuDNN writes for a real one."""
    major, minor = gpu.capability
    architecture = max(first for first in _LIMITS_FROM_CAPABILITY if first <= gpu.capability)
    limits = _LIMITS_FROM_CAPABILITY[architecture]
    properties = {
        "deviceVer": 100 * major + 10 * minor,
        "multiProcessorCount": gpu.multiprocessors,
        "maxThreadsPerSM": threads_per_multiprocessor(gpu),
        "maxCtasPerSM": limits.blocks,
        "maxSharedMemoryPerBlockOptin": limits.shared_kib * KIB,
        "reservedSharedMemoryPerBlock": KIB if major >= 8 else 0,
        "l2CacheSize": l2_cache_bytes_of(gpu),
    }
    return json.dumps(properties | _SAME_FOR_ALL_GPUS | _ASSUMED)
