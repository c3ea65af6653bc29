"""Putting questions to the process that has cuDNN loaded, and remembering its answers.

The server is a child of the outermost sealed process. So it is under the seal and the time limit, serves all rehearsals
of one plan, and is killed with them. The user's process only keeps the answers, for later plans.
"""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil

from lightning_memsize._compat.patching import original_of
from lightning_memsize._compat.torch_cuda import cudnn_version
from lightning_memsize.cudnn.convolution import Convolution
from lightning_memsize.isolation.channel import in_outermost_child, in_users_process
from lightning_memsize.records.target import GpuSpec

# The first version that plans for a described GPU, and the first that has no kernels for those before Turing.
_FIRST_WITHOUT_A_GPU = 90800
_FIRST_WITHOUT_VOLTA = 91100
_TURING = (7, 5)
_LIBRARY_NAME = re.compile(r"libcudnn\.so\.9[.\d]*|cudnn64_9\.dll")
_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from {package}.server import serve; serve(sys.argv[2])"
# Once this many servers have died, cuDNN is asked no more.
_MOST_SERVERS = 3

_answers: dict[Convolution, tuple[int, ...]] = {}
"""What cuDNN has said in this process, or in the one that this was forked from."""


def can_plan_for(gpu: GpuSpec) -> bool:
    """Return whether torch has a cuDNN that can be asked about this GPU."""
    version = cudnn_version()
    if version is None or version < _FIRST_WITHOUT_A_GPU:
        return False
    return gpu.capability >= _TURING or version < _FIRST_WITHOUT_VOLTA


def workspaces_of(convolution: Convolution) -> tuple[int, ...]:
    """Return the workspace that torch asks for first, and then each smaller one that it would settle for.

    The result is empty if cuDNN gives no answer.
    """
    if convolution not in _answers:
        _answers[convolution] = in_outermost_child(_ask, convolution)
    return _answers[convolution]


def _ask(convolution: Convolution) -> tuple[int, ...]:
    if convolution not in _answers:
        _answers[convolution] = _server_of(os.getpid()).ask(convolution)
        if _answers[convolution]:
            in_users_process(_remember, convolution, _answers[convolution])
    return _answers[convolution]


def _remember(convolution: Convolution, sizes: tuple[int, ...]) -> None:
    _answers[convolution] = sizes


class _Server:
    """The process that runs `server.py`. It starts at the first question, and again if it has died."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._starts = 0

    def ask(self, convolution: Convolution) -> tuple[int, ...]:
        if self._process is None and self._starts == _MOST_SERVERS:
            return ()
        try:
            if self._process is None:
                self._starts += 1
                self._process = _start_server()
            assert self._process.stdin is not None and self._process.stdout is not None
            print(json.dumps(convolution), file=self._process.stdin, flush=True)
            return tuple(json.loads(self._process.stdout.readline()))
        except (OSError, json.JSONDecodeError):
            self._process = None
            return ()


@functools.cache
def _server_of(pid: int) -> _Server:
    """Return the server of this process. A fork must not write to its parent's."""
    return _Server()


def _start_server() -> "subprocess.Popen[str]":
    library_path = _loaded_library()
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    environment["CUDA_VISIBLE_DEVICES"] = "-1"
    # On Windows, cuDNN looks there for its other parts.
    environment["PATH"] = os.pathsep.join([os.path.dirname(library_path), environment.get("PATH", "")])
    import_folder = Path(__file__).parents[2]
    # The options keep out the environment's Python settings and site-packages, and write no bytecode.
    command = [sys.executable, "-I", "-S", "-B", "-c", _PROGRAM.format(package=__package__)]

    # Some seals refuse new processes to the user's code, by patching this constructor.
    process: subprocess.Popen[str] = object.__new__(subprocess.Popen)
    original_of(subprocess.Popen.__init__)(
        process,
        [*command, str(import_folder), library_path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
        text=True,
    )
    return process


def _loaded_library() -> str:
    """Return the path of the cuDNN that torch has loaded, wherever that was installed."""
    for mapping in psutil.Process().memory_maps():
        if _LIBRARY_NAME.fullmatch(os.path.basename(mapping.path)):
            return str(mapping.path)
    raise FileNotFoundError("torch has no cuDNN as a library of its own")
