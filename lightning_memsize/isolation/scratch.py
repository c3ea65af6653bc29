"""This module makes the temporary folder of a sealed child, and removes it.

The child's parent removes the folder. A parent that is killed cannot, so each parent holds a lock on its folder, and
the next process that plans removes the folders whose locks are free.
"""

import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lightning_memsize.isolation.files.disk import Disk

_PREFIX = "lightning-memsize-"


@contextmanager
def scratch_folder() -> Iterator[str]:
    """Yield the path of a new folder, which is locked during the `with` block and removed at its end."""
    folder = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
    with ExitStack() as locks:
        try:
            with suppress(OSError):  # Not every system can lock a folder.
                locks.enter_context(_locked(folder))
                _marker_in(folder).touch()
                _remove_abandoned(beside=folder)
            yield folder
        finally:
            _remove(folder)


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Hold the lock of a folder. Raise OSError if the folder is locked already, or cannot be locked."""
    if sys.platform == "win32":
        raise OSError("Windows cannot lock a folder")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _marker_in(folder: str | Path) -> Path:
    """Return the path of the file which says that a process on this host has locked the folder.

    The name includes the host, because a network drive may show other hosts no lock.
    """
    return Path(folder, f"locked-by-{platform.node()}")


def _remove_abandoned(*, beside: str) -> None:
    """Remove the neighbours of a folder that the same user once locked on this host, and that nobody locks now."""
    user_id = os.stat(beside).st_uid
    for folder in Path(beside).parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # The folder is still in use, or has gone meanwhile.
            is_same_user = folder.lstat().st_uid == user_id
            if is_same_user and _marker_in(folder).exists():
                with _locked(str(folder)):
                    _remove(str(folder))


def _remove(folder: str) -> None:
    """Remove as much of a folder as possible. `shutil.rmtree` alone would leave the copies of read-only folders."""
    try:
        Disk(dir_fd=None).remove_tree(folder)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
