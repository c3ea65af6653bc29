"""Builds the emulator's library, and gives the environment in which a process uses it."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from lightning_memsize.cudnn.device import describe
from lightning_memsize.records.target import GpuSpec

HERE = Path(__file__).resolve().parent
PACKAGES = Path(importlib.util.find_spec("torch").origin).parents[1]
CARDS = {  # The name as torch reports it, MiB, compute capability, multiprocessors, MiB of L2 cache.
    "T4": ("Tesla T4", 14930, 75, 40, 4),
    "A100": ("NVIDIA A100-SXM4-80GB", 81038, 80, 108, 40),
    "RTX3060": ("NVIDIA GeForce RTX 3060", 11931, 86, 28, 3),
    "L4": ("NVIDIA L4", 22563, 89, 58, 48),
    "H100": ("NVIDIA H100 80GB HBM3", 81079, 90, 132, 50),
    "B200": ("NVIDIA B200", 182631, 100, 148, 126),
}
LIBRARIES = "cudart", "cublas", "cublasLt", "cudnn", "cufft", "cusparse", "cusolver", "curand", "nccl"
# These need no device, so the real libraries answer them.
LEFT_ALONE = re.compile(
    r"Get(Version|Property|CudartVersion|LastError)|ErrorString|StatusString|CallConfiguration"
    r"|cudnnBackendCreateDescriptor"
)
WORKSPACE_SIZE = re.compile(r"(?:int|size_t)\s*\*\s*([lL]work\w*|workspaceInBytes\w+)")
NVML = (
    *("Init", "Init_v2", "Shutdown", "DeviceGetHandleByPciBusId_v2", "DeviceGetGpuFabricInfoV"),
    *("DeviceGetNvLinkRemoteDeviceType", "DeviceGetNvLinkRemotePciInfo_v2"),
)


def obstacle():
    """Why the emulator cannot run here, or None."""
    if sys.platform != "linux":
        return "the emulated GPU needs Linux"
    if not (shutil.which("gcc") and shutil.which("nm")):
        return "the emulated GPU needs gcc and nm"
    if not any(PACKAGES.glob("nvidia/*/lib/libcudart.so.13")):
        return "the emulated GPU needs a CUDA 13 build of torch"
    return None


def _stubs():
    """C source that answers every other call with success."""
    names = {f"nvml{name}" for name in NVML}
    # Those that are installed: torch 2.16 needs no cuRAND.
    for path in (path for library in LIBRARIES for path in PACKAGES.glob(f"nvidia/*/lib/lib{library}.so.*")):
        names |= set(re.findall(r" [TW] (_*(?:cu|nccl)\w+)", subprocess.check_output(["nm", "-D", path], text=True)))
    header = next(PACKAGES.glob("nvidia/*/include/cuda.h")).read_text()
    names |= set(re.findall(r"CUDAAPI\s+(cu\w+)", header)) | set(re.findall(r"\b(cu[A-Z]\w+_v\d)\b", header))
    wanted = sorted(name for name in names if not LEFT_ALONE.search(name))
    return "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in wanted)


def _solver_queries():
    """C source that answers each of cuSOLVER's questions for a workspace's size with 0. A stub would leave it unset."""
    header = next(PACKAGES.glob("nvidia/*/include/cusolverDn.h")).read_text()
    lines = []
    for name, parameters in re.findall(r"(cusolverDn\w+_bufferSize)\s*\(([^)]*)\)", header):
        # The header cannot be included without the toolkit. Any parameter that is not read is as good as a `long`.
        declared = [
            text if WORKSPACE_SIZE.search(text) or re.match(r"\s*(float|double) +\w", text) else f"long unused{index}"
            for index, text in enumerate(parameters.split(","))
        ]
        answers = "".join(f"*{size} = 0; " for size in WORKSPACE_SIZE.findall(parameters))
        lines.append(f"int {name}({', '.join(declared)}) {{ {answers}return 0; }}")
    return "#include <stddef.h>\n" + "\n".join(lines)


def build():
    """The folder of the library, which is compiled once for each version of the sources and each torch."""
    sources = sorted(HERE.glob("*.c"))
    installed = " ".join(sorted(map(str, PACKAGES.glob("nvidia_*.dist-info")))).encode()
    key = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, Path(__file__)]) + installed)
    home = Path(tempfile.gettempdir()) / f"null-gpu-{os.getuid()}-{key.hexdigest()[:12]}"
    if not home.exists():
        work = Path(tempfile.mkdtemp())
        (work / "stubs.c").write_text(_stubs())
        (work / "solver.c").write_text(_solver_queries())
        includes = [*PACKAGES.glob("nvidia/*/include"), PACKAGES / "triton/backends/nvidia/include"]
        flags = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{path}" for path in includes)]
        subprocess.run(["gcc", *flags, "-o", work / "libcuda.so.1", *sources, *work.glob("*.c")], check=True)
        for alias in "libcuda.so", "libnvidia-ml.so.1":
            (work / alias).symlink_to("libcuda.so.1")
        with suppress(OSError):  # Another process has built it meanwhile.
            work.rename(home)
    return home


def settings(card="A100", mib=None, context_mib=500, count=1, lag=False):
    """The variables that describe the device. They are read at each call, so set them before CUDA starts."""
    name, card_mib, capability, multiprocessors, cache_mib = CARDS[card]
    values = {"NAME": name, "MIB": mib or card_mib, "CAPABILITY": capability, "MULTIPROCESSORS": multiprocessors}
    values |= {"COUNT": count, "CONTEXT_MIB": context_mib, "LAG": int(lag), "CACHE_MIB": cache_mib}
    values["CUDNN_DEVICE"] = describe(GpuSpec(name, card_mib * 2**20, divmod(capability, 10), multiprocessors))
    return {f"NULL_GPU_{key}": str(value) for key, value in values.items()}


def environment(**options):
    home = str(build())
    paths = {"LD_PRELOAD": f"{home}/libcuda.so.1", "LD_LIBRARY_PATH": home, "TRITON_LIBCUDA_PATH": home}
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    # Each of Inductor's workers would import torch again.
    return {"TORCHINDUCTOR_COMPILE_THREADS": "1", **inherited, **settings(**options), **paths}
