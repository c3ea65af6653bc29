"""The process that has cuDNN loaded. It reads one Convolution from each line of its input, and answers in a line."""

import json
import os
import sys
from contextlib import suppress

from lightning_memsize.cudnn.backend import Backend, Refused
from lightning_memsize.cudnn.convolution import Convolution, workspaces


def serve(library_path: str) -> None:
    """Answer until the input ends."""
    # cuDNN can be told to log to the standard output, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if sys.platform == "win32":
        os.add_dll_directory(os.path.dirname(library_path))
    backend = Backend(library_path)
    for line in sys.stdin:
        convolution = Convolution(*json.loads(line))
        print(json.dumps(falling_workspaces(backend, convolution)), file=answers, flush=True)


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
