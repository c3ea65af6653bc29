"""Landlock, with which a Linux process gives up its own right to change files. It needs no privileges.

The numbers are from include/uapi/linux/landlock.h, and the system calls have the same ones on every processor.
"""

import os
import struct
from collections.abc import Iterable

from lightning_memsize.isolation.linux import forbid_new_privileges, system_call

_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_FOR_VERSION = 1
_PATH_BENEATH = 1

_WRITE_FILE = 1 << 1
# From LANDLOCK_ACCESS_FS_REMOVE_DIR to LANDLOCK_ACCESS_FS_MAKE_SYM.
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_MOVE_BETWEEN_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14
_SCOPE_SIGNAL = 1 << 1
_ALL_THREADS = 1 << 3

# The first version of Landlock that has each of these.
_MOVES_VERSION = 2
_TRUNCATE_VERSION = 3
SIGNALS_VERSION = 6
_ALL_THREADS_VERSION = 8

_DEVICES = ("/dev/null", "/dev/zero")


def version() -> int:
    """Return the kernel's version of Landlock, or 0 if it has none or has it switched off."""
    try:
        return system_call(_CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    except OSError:
        return 0


def restrict(folders: Iterable[str]) -> None:
    """From now on, files can be changed only below these folders, and signals reach only this process's descendants.

    A later call can only take rights away. Before version 8 it leaves the threads that are running already alone.
    """
    found = version()
    file_rights = _WRITE_FILE
    if found >= _TRUNCATE_VERSION:
        file_rights |= _TRUNCATE
    rights = file_rights | _REMOVE_AND_MAKE
    if found >= _MOVES_VERSION:
        rights |= _MOVE_BETWEEN_FOLDERS
    scopes = _SCOPE_SIGNAL if found >= SIGNALS_VERSION else 0
    # An older kernel accepts the fields that it does not know, as long as they are zero.
    attributes = struct.pack("=QQQ", rights, 0, scopes)
    ruleset = system_call(_CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for folder in filter(os.path.isdir, folders):
            _allow(ruleset, folder, rights)
        for device in filter(os.path.exists, _DEVICES):
            _allow(ruleset, device, file_rights)
        forbid_new_privileges()
        system_call(_RESTRICT_SELF, ruleset, _ALL_THREADS if found >= _ALL_THREADS_VERSION else 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        system_call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)
