"""macOS's protection against writes: a sandbox profile that a process applies to itself, for good.

Apple has deprecated `sandbox_init` and documents no profile language, but Firefox and Chromium both rely on them.
"""

import ctypes
import os

_LIBRARY = "/usr/lib/libSystem.B.dylib"
_PROFILE_IS_TEXT = 0  # The flag for a named profile is SANDBOX_NAMED, in sandbox.h.
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/dtracehelper")


def forbid_writes(scratch: str, *, network: bool = False) -> None:
    """Deny this process and its children writes outside `scratch`, and signals to other processes.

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
    text = os.fsencode(profile(scratch, network=network))
    error = ctypes.c_char_p()
    if library.sandbox_init(text, ctypes.c_uint64(_PROFILE_IS_TEXT), ctypes.byref(error)) != 0:
        message = os.fsdecode(error.value or b"no reason given")
        library.sandbox_free_error(error)
        raise OSError(f"sandbox_init failed: {message}")


def profile(scratch: str, *, network: bool) -> str:
    """Return the sandbox's rules, of which the last one that matches decides."""
    # The kernel compares resolved paths, and the temporary folder is behind the link /var.
    folder = os.path.realpath(scratch).replace("\\", "\\\\").replace('"', '\\"')
    devices = " ".join(f'(literal "{device}")' for device in _DEVICES)
    rules = [
        "(version 1)",
        "(allow default)",
        "(deny file-write*)",
        f'(allow file-write* (subpath "{folder}"))',
        f"(allow file-write-data {devices})",
        # Denying only `(target others)` would leave the rest of the process group, and so the parent, within reach.
        "(deny signal)",
        "(allow signal (target self) (target same-sandbox))",
    ]
    if not network:
        rules.append("(deny network*)")
    return "\n".join(rules)
