"""This module has the seal that a child process puts on itself.

The operating system refuses the process's writes, and those that Python makes are redirected before it comes to that.
The seal is against accidents, and not against code that sets out to break it.
"""

import os
import sys
import tempfile
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from lightning_memsize.isolation import convenience_patches, landlock, macos, seccomp, windows
from lightning_memsize.isolation.access import NO_ACCESS, Access
from lightning_memsize.isolation.files.redirection import Redirection

# Semaphores and the batches of loader workers are files in here.
_SHARED_MEMORY = "/dev/shm"


class Seal:
    """The restrictions that this process is under. Forks inherit the restrictions, which can only get stricter.

    A seal has three parts, which `apply` sets up in this order:

    1. The operating system's restrictions, which alone protect anything: Landlock and seccomp on Linux, a sandbox
       profile on macOS, and a low integrity level on Windows.
    2. The `Redirection` of Python's file operations to the scratch folder, so that ordinary saving code goes on.
    3. The patches of `convenience_patches.py`, with which code that needs the network or workers stops at once or
       does without.

    A process may start with some `Access`, for example to download a model, and give it up later through `narrow`.

    `folder` is a new folder that the parent removes afterwards, and the scratch folder is made inside it. Whether the
    system really refuses writes is found by trying one beside the scratch folder, and never taken on trust.
    """

    def __init__(self, folder: str, access: Access) -> None:
        self.access = access
        self.is_enforced = False
        """Whether the operating system refuses writes outside the scratch folder."""
        self._folder = folder
        self._scratch = os.path.join(folder, "scratch")
        self._has_landlock = sys.platform == "linux" and landlock.version() > 0
        self._system_refuses_connections = False
        # The trial write must not be redirected. As globals of this module, these two would be replaced too.
        self._real_mkdir = os.mkdir
        self._real_rmdir = os.rmdir
        _use_temporary_folder(os.path.join(self._scratch, "tmp"))
        direct_folders = access.folders
        if access.writes_anywhere:
            direct_folders = (os.path.abspath(os.sep),)
        self._redirection = Redirection(
            self._scratch,
            direct_folders=direct_folders,
            dir_fd=seccomp.ALLOW_TOKEN if sys.platform == "linux" else None,
            c_can_write=self._has_landlock,
            searches_all_modules=access.is_a_script,
        )

    def apply(self) -> None:
        """Put the seal on this process, for good."""
        self._restrict()
        self._redirection.install()
        self._patch_what_cannot_work()

    def temporary_files(self) -> AbstractContextManager[None]:
        """Return a context whose redirected writes are dropped at its end, so that no later rehearsal sees them."""
        return self._redirection.temporary_layer()

    def narrow(self, access: Access) -> None:
        """Keep only this access, which must be no wider than the present one and allow no real writes.

        The system's restrictions do not apply to what is open already, so open sockets and files are dealt with first.
        """
        if access == self.access:
            return
        had_real_writes = self.access.keeps_writes
        loses_network = self.access.network and not access.network
        self.access = access
        if loses_network and sys.platform != "win32":
            from lightning_memsize.isolation.inheritance import disconnect_sockets

            disconnect_sockets()
        if had_real_writes:
            self._redirection.end_direct_writes()
            if sys.platform != "win32":
                from lightning_memsize.isolation.inheritance import redirect_open_files

                redirect_open_files(self._redirection.path_to_write)
        self._restrict()
        self._patch_what_cannot_work()

    def _restrict(self) -> None:
        """Ask the system to enforce the present access. A system that cannot do so leaves `is_enforced` false."""
        if self.access.writes_anywhere:
            return
        if sys.platform == "linux":
            self._restrict_with_landlock()
            self._restrict_with_seccomp()
        elif sys.platform == "darwin":
            with suppress(OSError):
                macos.forbid_writes(self._scratch, network=self.access.network)
                self._system_refuses_connections = not self.access.network
        elif sys.platform == "win32":
            with suppress(OSError):
                windows.forbid_writes(self._scratch)
        self.is_enforced = not self._can_write_outside()

    def _restrict_with_landlock(self) -> None:
        if not self._has_landlock:
            return
        writable_folders = [self._scratch, *self.access.folders]
        if self.access.is_a_script:
            writable_folders.append(_SHARED_MEMORY)
        try:
            landlock.restrict(writable_folders)
        except OSError:
            self._has_landlock = False

    def _restrict_with_seccomp(self) -> None:
        """Refuse what Landlock does not. This comes after Landlock, since it depends on whether that has worked."""
        access = self.access
        rules = [*seccomp.METADATA, *seccomp.OTHER_PROCESSES]
        if not self._has_landlock:
            rules += seccomp.FILES
        if not access.network:
            rules += seccomp.NETWORK
        if not access.keeps_writes:
            rules += seccomp.LOCKS
        landlock_limits_signals = self._has_landlock and landlock.version() >= landlock.SIGNALS_VERSION
        # A filter cannot tell a script's own workers, which the script must be able to end, from other processes.
        if not landlock_limits_signals and not access.is_a_script:
            rules += seccomp.SIGNALS
        with suppress(OSError):
            seccomp.restrict(rules)
            self._system_refuses_connections = not access.network

    def _can_write_outside(self) -> bool:
        """Try to make a folder beside the scratch folder, and tell whether the system allowed it."""
        trial_folder = os.path.join(self._folder, f"canary-{os.getpid()}")
        try:
            self._real_mkdir(trial_folder)
        except PermissionError:
            return False
        self._real_rmdir(trial_folder)
        return True

    def _patch_what_cannot_work(self) -> None:
        """Have code that needs the network or loader workers stop with a reason, or do without them."""
        access = self.access
        if not access.network:
            convenience_patches.refuse_network()
            if not self._system_refuses_connections:
                convenience_patches.refuse_subprocesses()
                convenience_patches.refuse_ports()
        can_share_memory = access.writes_anywhere or self._has_landlock
        can_have_workers = access.is_a_script and can_share_memory
        if not can_have_workers:
            convenience_patches.load_without_workers()


def _use_temporary_folder(folder: str) -> None:
    """Make a folder, and have this process and its children keep their temporary files there."""
    os.makedirs(folder)
    tempfile.tempdir = folder
    os.environ.update(TMPDIR=folder, TEMP=folder, TMP=folder)


_current: Seal | None = None


def current() -> Seal | None:
    """Return the seal of this process, which is None in the user's own."""
    return _current


def begin(folder: str, access: Access) -> Seal:
    """Give this process a seal, and a temporary folder inside the scratch folder. The seal has yet to be applied."""
    global _current
    _current = Seal(folder, access)
    return _current


def is_enforced() -> bool:
    """Tell whether this process is sealed, and the operating system really refuses its writes."""
    return _current is not None and _current.is_enforced


def end_access() -> None:
    """Give up the network and every writable folder but the scratch folder. This comes before any step is rehearsed."""
    if _current is not None:
        _current.narrow(NO_ACCESS)


def end_real_writes() -> None:
    """Let no more writes outlast this process, since what is written from here on may be made up."""
    if _current is not None and _current.access.keeps_writes:
        _current.narrow(replace(_current.access, folders=(), writes_anywhere=False))
