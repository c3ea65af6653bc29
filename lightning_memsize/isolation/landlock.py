"""This module applies Landlock, with which a Linux process gives up its own right to change files.

Landlock needs no privileges. A *ruleset* names the rights that are taken away, and each of its rules gives them back
below one path.

The numbers are from include/uapi/linux/landlock.h, and the system calls have the same ones on every processor.
"""

import os
import struct
from collections.abc import Iterable

from lightning_memsize.isolation.linux import forbid_new_privileges, system_call

# The system calls, and the arguments that select what they do.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_FOR_VERSION = 1
_PATH_BENEATH = 1
_ALL_THREADS = 1 << 3

# The rights over files.
_WRITE_FILE = 1 << 1
# From LANDLOCK_ACCESS_FS_REMOVE_DIR to LANDLOCK_ACCESS_FS_MAKE_SYM.
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_MOVE_BETWEEN_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14

_SCOPE_SIGNAL = 1 << 1

# The first version of Landlock that has each of these.
_MOVES_VERSION = 2
_TRUNCATE_VERSION = 3
SIGNALS_VERSION = 6
_ALL_THREADS_VERSION = 8

_WRITABLE_DEVICES = ("/dev/null", "/dev/zero")


def version() -> int:
    """Return the kernel's version of Landlock, or 0 if the kernel has none or has it switched off."""
    try:
        return system_call(_CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    except OSError:
        return 0


def restrict(folders: Iterable[str]) -> None:
    """Let this process and all that it starts change files only below these folders.

    From version 6 on, their signals also reach only one another. Before version 8, the other threads that are running
    already are left alone. A later call can only take more rights away.

    Raises:
        OSError: If the kernel refuses.
    """
    landlock_version = version()
    # A rule for a single file may name only the rights that apply to a file.
    file_rights = _WRITE_FILE
    if landlock_version >= _TRUNCATE_VERSION:
        file_rights |= _TRUNCATE
    folder_rights = file_rights | _REMOVE_AND_MAKE
    if landlock_version >= _MOVES_VERSION:
        folder_rights |= _MOVE_BETWEEN_FOLDERS
    scopes = _SCOPE_SIGNAL if landlock_version >= SIGNALS_VERSION else 0
    restrict_flags = _ALL_THREADS if landlock_version >= _ALL_THREADS_VERSION else 0

    ruleset = _create_ruleset(folder_rights, scopes)
    try:
        for folder in filter(os.path.isdir, folders):
            _allow(ruleset, folder, folder_rights)
        for device in filter(os.path.exists, _WRITABLE_DEVICES):
            _allow(ruleset, device, file_rights)
        forbid_new_privileges()
        system_call(_RESTRICT_SELF, ruleset, restrict_flags)
    finally:
        os.close(ruleset)


def _create_ruleset(file_system_rights: int, scopes: int) -> int:
    """Return the descriptor of a new ruleset that takes these rights away, and leaves the network alone."""
    network_rights = 0
    # This is a struct landlock_ruleset_attr. An older kernel accepts the fields that it does not know if they are zero.
    attributes = struct.pack("=QQQ", file_system_rights, network_rights, scopes)
    return system_call(_CREATE_RULESET, attributes, len(attributes), 0)


def _allow(ruleset: int, path: str, rights: int) -> None:
    """Add a rule that gives these rights back at a path and below it."""
    descriptor = os.open(path, os.O_PATH)
    try:
        attributes = struct.pack("=Qi", rights, descriptor)  # This is a struct landlock_path_beneath_attr.
        system_call(_ADD_RULE, ruleset, _PATH_BENEATH, attributes, 0)
    finally:
        os.close(descriptor)
