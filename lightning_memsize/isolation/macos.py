"""This module has the calls that only macOS needs, above all the sandbox profile that a process applies to itself.

Apple has deprecated `sandbox_init` and documents no profile language, but Firefox and Chromium both rely on them.
"""

import ctypes
import os
import sys

_LIBRARY = "/usr/lib/libSystem.B.dylib"
_PROFILE_IS_TEXT = 0  # The flag for a named profile is SANDBOX_NAMED, in sandbox.h.
_WRITABLE_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/dtracehelper")
_LONGEST_PATH_BYTES = 1024  # MAXPATHLEN in sys/param.h.


def forbid_writes(scratch: str, *, network: bool = False) -> None:
    """Deny this process and its children writes outside `scratch`, and signals to other processes, for good.

    Descriptors that are open already stay writable.

    Args:
        scratch: The one folder that stays writable.
        network: Whether the network stays allowed.

    Raises:
        OSError: If the system has no sandbox or refuses the profile, as it does inside another sandbox.
    """
    library = ctypes.CDLL(_LIBRARY)
    if not hasattr(library, "sandbox_init"):
        raise OSError("this system has no sandbox_init")
    profile_text = os.fsencode(profile(scratch, network=network))
    error = ctypes.c_char_p()
    result = library.sandbox_init(profile_text, ctypes.c_uint64(_PROFILE_IS_TEXT), ctypes.byref(error))
    if result != 0:
        message = os.fsdecode(error.value or b"no reason given")
        library.sandbox_free_error(error)
        raise OSError(f"sandbox_init failed: {message}")


def profile(scratch: str, *, network: bool) -> str:
    """Return the sandbox's rules, of which the last one that matches decides."""
    # The kernel compares resolved paths, and the temporary folder is behind the link /var.
    folder = os.path.realpath(scratch)
    escaped_folder = folder.replace("\\", "\\\\").replace('"', '\\"')
    devices = " ".join(f'(literal "{device}")' for device in _WRITABLE_DEVICES)
    rules = [
        "(version 1)",
        "(allow default)",
        "(deny file-write*)",
        f'(allow file-write* (subpath "{escaped_folder}"))',
        f"(allow file-write-data {devices})",
        # Denying only `(target others)` would leave the rest of the process group, and so the parent, within reach.
        "(deny signal)",
        "(allow signal (target self) (target same-sandbox))",
    ]
    if not network:
        rules.append("(deny network*)")
    return "\n".join(rules)


def path_of(descriptor: int) -> str:
    """Return the path of an open file or folder. macOS has no /proc in which to look it up."""
    if sys.platform != "darwin":
        raise OSError("F_GETPATH exists only on macOS")
    import fcntl

    padded_path = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_LONGEST_PATH_BYTES))
    return os.fsdecode(padded_path.rstrip(b"\0"))
