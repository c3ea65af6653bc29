"""This module describes what a sealed process may still reach outside its scratch folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Access:
    """The rights that a sealed process keeps. The default is none at all, which is what every rehearsed step gets."""

    network: bool = False
    """Whether the process may use the network."""
    folders: tuple[str, ...] = ()
    """The folders below which writes really happen."""
    writes_anywhere: bool = False
    """Whether every write really happens. The operating system then restricts the process in no way."""
    is_a_script: bool = False
    """Whether the process runs a script's set-up, and so keeps the terminal, may idle, and may have loader workers."""

    @property
    def keeps_writes(self) -> bool:
        """Tell whether any of the process's writes outlast it."""
        return self.writes_anywhere or bool(self.folders)


NO_ACCESS = Access()


def download_caches() -> tuple[str, ...]:
    """Return the folders in which Hugging Face's libraries and torch keep downloads, as far as they exist."""
    return tuple(folder for folder in _cache_folders() if os.path.isdir(folder))


@contextmanager
def download_caches_made() -> Iterator[None]:
    """Make the missing cache folders for the length of a `with` block, and then remove those that are still empty.

    A sealed process can only be given access to a folder that exists.
    """
    made_folders: list[Path] = []
    try:
        for cache in map(Path, _cache_folders()):
            for folder in (*reversed(cache.parents), cache):
                with suppress(OSError):  # The folder exists, or the user could not make it either.
                    folder.mkdir()
                    made_folders.append(folder)
        yield
    finally:
        for folder in reversed(made_folders):
            with suppress(OSError):  # The folder holds a download.
                folder.rmdir()


def _cache_folders() -> list[str]:
    """Return the folders in which the libraries would put downloads, whether they exist or not.

    Only Linux can let a process write to chosen folders, so elsewhere there are none. The cache home itself is not
    among them, since clusters often keep runs below it too.
    """
    if sys.platform != "linux":
        return []
    cache_home = _folder_from_environment("XDG_CACHE_HOME", "~/.cache")
    hugging_face_home = _folder_from_environment("HF_HOME", os.path.join(cache_home, "huggingface"))
    torch_home = _folder_from_environment("TORCH_HOME", os.path.join(cache_home, "torch"))
    candidates = (
        _folder_from_environment("HF_HUB_CACHE", os.path.join(hugging_face_home, "hub")),
        _folder_from_environment("HF_XET_CACHE", os.path.join(hugging_face_home, "xet")),
        _folder_from_environment("HF_MODULES_CACHE", os.path.join(hugging_face_home, "modules")),
        _folder_from_environment("HF_DATASETS_CACHE", os.path.join(hugging_face_home, "datasets")),
        os.path.join(torch_home, "hub"),
    )
    working_folder = os.path.join(os.path.realpath(os.getcwd()), "")
    folders = []
    for folder in map(os.path.realpath, candidates):
        # A variable may name the very folder that the user works in, whose files must stay protected.
        contains_working_folder = working_folder.startswith(os.path.join(folder, ""))
        if not contains_working_folder:
            folders.append(folder)
    return folders


def _folder_from_environment(variable: str, default: str) -> str:
    return os.path.expanduser(os.environ.get(variable) or default)
