"""The seal that a child process puts on itself: the system refuses its writes, and Python's are diverted first."""

import os
import sys
import tempfile
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from lightning_memsize.isolation import landlock, macos, outside, seccomp, windows
from lightning_memsize.isolation.access import NO_ACCESS, Access
from lightning_memsize.isolation.files.redirection import Diversion

# Semaphores and the batches of loader workers are files in here.
_SHARED_MEMORY = "/dev/shm"


class Seal:
    """The restrictions that this process is under. Its forks inherit them, and they can only get stricter.

    `folder` is a new one that the parent removes afterwards. The scratch folder is inside it. Whether the system really
    refuses writes is found by trying one beside the scratch folder, and never taken on trust.
    """

    def __init__(self, folder: str, access: Access) -> None:
        self.access = access
        self.is_enforced = False
        """The operating system refuses writes outside the scratch folder."""
        self._folder = folder
        self._scratch = os.path.join(folder, "scratch")
        self._has_landlock = sys.platform == "linux" and landlock.version() > 0
        self._refuses_connections = False
        # These two stay undiverted. As names in a module, they would be replaced too.
        self._make_folder = os.mkdir
        self._remove_folder = os.rmdir
        temporary = os.path.join(self._scratch, "tmp")
        os.makedirs(temporary)
        tempfile.tempdir = temporary
        os.environ.update(TMPDIR=temporary, TEMP=temporary, TMP=temporary)
        direct = (os.path.abspath(os.sep),) if access.writes_anywhere else access.folders
        vetted = seccomp.VETTED if sys.platform == "linux" else None
        self._diversion = Diversion(
            self._scratch, direct=direct, dir_fd=vetted, c_can_write=self._has_landlock, is_thorough=access.is_a_script
        )

    def apply(self) -> None:
        self._restrict()
        self._diversion.install()
        self._explain_refusals()

    def own_files(self) -> AbstractContextManager[None]:
        """What is written inside this is not there for the next rehearsal."""
        return self._diversion.layer()

    def narrow(self, access: Access) -> None:
        if access == self.access:
            return
        kept_writes = self.access.keeps_writes
        loses_network = self.access.network and not access.network
        self.access = access
        if loses_network and sys.platform != "win32":
            from lightning_memsize.isolation.inheritance import hang_up

            hang_up()
        if kept_writes:
            self._diversion.end_direct_writes()
        if kept_writes and sys.platform != "win32":
            from lightning_memsize.isolation.inheritance import follow_diversion

            follow_diversion(self._diversion.path_to_write)
        self._restrict()
        self._explain_refusals()

    def _restrict(self) -> None:
        if self.access.writes_anywhere:
            return
        if sys.platform == "linux":
            self._restrict_on_linux()
        elif sys.platform == "darwin":
            with suppress(OSError):
                macos.forbid_writes(self._scratch, network=self.access.network)
                self._refuses_connections = not self.access.network
        elif sys.platform == "win32":
            with suppress(OSError):
                windows.forbid_writes(self._scratch)
        self.is_enforced = not self._can_write_outside()

    def _restrict_on_linux(self) -> None:
        access = self.access
        if self._has_landlock:
            shared_memory = [_SHARED_MEMORY] if access.is_a_script else []
            try:
                landlock.restrict([self._scratch, *access.folders, *shared_memory])
            except OSError:
                self._has_landlock = False
        rules = [*seccomp.METADATA, *seccomp.OTHER_PROCESSES]
        if not self._has_landlock:
            rules += seccomp.FILES
        if not access.network:
            rules += seccomp.NETWORK
        if not access.keeps_writes:
            rules += seccomp.LOCKS
        # A filter cannot tell a script's own workers, which it must be able to end, from other processes.
        scopes_signals = self._has_landlock and landlock.version() >= landlock.SIGNALS_VERSION
        if not (scopes_signals or access.is_a_script):
            rules += seccomp.SIGNALS
        with suppress(OSError):
            seccomp.restrict(rules)
            self._refuses_connections = not access.network

    def _can_write_outside(self) -> bool:
        canary = os.path.join(self._folder, f"canary-{os.getpid()}")
        try:
            self._make_folder(canary)
        except PermissionError:
            return False
        self._remove_folder(canary)
        return True

    def _explain_refusals(self) -> None:
        access = self.access
        if not access.network:
            outside.stay_offline()
        if not (access.network or self._refuses_connections):
            outside.start_no_processes()
        has_shared_memory = access.writes_anywhere or self._has_landlock
        if not (access.is_a_script and has_shared_memory):
            outside.load_without_workers()


_current: Seal | None = None


def current() -> Seal | None:
    """Return the seal of this process, which is None in the user's own."""
    return _current


def begin(folder: str, access: Access) -> Seal:
    """Give this process a seal, and a temporary folder inside the scratch folder. It has yet to be applied."""
    global _current
    _current = Seal(folder, access)
    return _current


def is_enforced() -> bool:
    return _current is not None and _current.is_enforced


def end_access() -> None:
    """Give up the network and every folder. This comes before any step is rehearsed."""
    if _current is not None:
        _current.narrow(NO_ACCESS)


def end_real_writes() -> None:
    """Let no more writes last, since what is written from here on may be made up."""
    if _current is not None and _current.access.keeps_writes:
        _current.narrow(replace(_current.access, folders=(), writes_anywhere=False))
