"""The process that has cuDNN loaded. It reads one Convolution from each line of its input, and answers in a line."""

import ctypes
import json
import os
import sys
import tempfile
from contextlib import suppress

from lightning_memsize.cudnn.backend import Backend, Refused
from lightning_memsize.cudnn.convolution import Convolution, workspaces

_PART_THAT_NEEDS_A_DRIVER = "libcudnn_engines_runtime_compiled.so.9"


def serve(library_path: str) -> None:
    """Answer until the input ends."""
    if sys.platform == "linux":
        _do_without_a_driver(library_path)
    # cuDNN can be told to log to the standard output, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if sys.platform == "win32":
        os.add_dll_directory(os.path.dirname(library_path))
    backend = Backend(library_path)
    for line in sys.stdin:
        convolution = Convolution(*json.loads(line))
        print(json.dumps(falling_workspaces(backend, convolution)), file=answers, flush=True)


def _do_without_a_driver(library_path: str) -> None:
    """Start this program anew with a stand-in for the GPU's driver, if a part of cuDNN cannot be loaded as it is.

    In cuDNN 9.28 that part links to the driver, which planning never calls. So any library will do under the driver's
    name, if the part is preloaded: its functions are then looked up only when they are called.
    """
    part_path = os.path.join(os.path.dirname(library_path), _PART_THAT_NEEDS_A_DRIVER)
    if "LD_PRELOAD" in os.environ or not os.path.exists(part_path):
        return
    try:
        ctypes.CDLL(part_path)
    except OSError:
        folder = tempfile.mkdtemp()  # It is inside the seal's folder, and is removed with that.
        os.symlink(library_path, os.path.join(folder, "libcuda.so.1"))
        # The part is found by its name, since LD_PRELOAD cannot hold a path with a space.
        folders = [os.path.dirname(library_path), folder, os.environ.get("LD_LIBRARY_PATH")]
        search_path = os.pathsep.join(filter(None, folders))
        environment = {**os.environ, "LD_LIBRARY_PATH": search_path, "LD_PRELOAD": _PART_THAT_NEEDS_A_DRIVER}
        os.execve(sys.executable, sys.orig_argv, environment)


def falling_workspaces(backend: Backend, convolution: Convolution) -> list[int]:
    """Return the first plan's workspace, and each later one that is smaller than all before it.

    torch moves on only when a workspace does not fit, and then no larger one would. Without a plan the list is empty.
    """
    sizes: list[int] = []
    with backend.scope(), suppress(Refused):
        for size_bytes in workspaces(backend, convolution):
            if not sizes or size_bytes < sizes[-1]:
                sizes.append(size_bytes)
            if size_bytes == 0:
                break
    return sizes
