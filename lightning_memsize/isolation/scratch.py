"""The temporary folder of a sealed child. Its parent removes it or, if that is killed, the next process that plans."""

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
    """Yield the path of a new folder, which is locked for as long as it is in use."""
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
    """Raise OSError if the folder is locked already."""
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
    """This file says that the folder has been locked, and by which host: a network drive may show others no lock."""
    return Path(folder, f"locked-by-{platform.node()}")


def _remove_abandoned(*, beside: str) -> None:
    owner = os.stat(beside).st_uid
    for folder in Path(beside).parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == owner and _marker_in(folder).exists():
                with _locked(str(folder)):
                    _remove(str(folder))


def _remove(folder: str) -> None:
    """`shutil.rmtree` alone would leave the copies of read-only folders behind."""
    try:
        Disk(None).remove_tree(folder)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
