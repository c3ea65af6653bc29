"""Access: what a sealed process may still reach outside its scratch folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Access:
    """The default is nothing at all, which is what every rehearsed step gets."""

    network: bool = False
    folders: tuple[str, ...] = ()
    """Writes below these folders really happen."""
    writes_anywhere: bool = False
    is_a_script: bool = False
    """It runs a script's set-up, and so keeps the terminal, may wait for as long as it likes, and may have workers."""

    @property
    def keeps_writes(self) -> bool:
        return self.writes_anywhere or bool(self.folders)


NO_ACCESS = Access()


def download_caches() -> tuple[str, ...]:
    """Return the folders in which Hugging Face's libraries and torch keep downloads, as far as they exist."""
    return tuple(filter(os.path.isdir, _cache_folders()))


@contextmanager
def download_caches_made() -> Iterator[None]:
    """Make the missing caches, since a process can only be let into a folder that exists. Unused ones go again."""
    made: list[Path] = []
    try:
        for cache in map(Path, _cache_folders()):
            for folder in (*reversed(cache.parents), cache):
                with suppress(OSError):  # It exists, or is out of the user's reach too.
                    folder.mkdir()
                    made.append(folder)
        yield
    finally:
        for folder in reversed(made):
            with suppress(OSError):  # It holds a download.
                folder.rmdir()


def _cache_folders() -> list[str]:
    """Return where the libraries would put downloads. Only Linux can let a process write to chosen folders.

    The cache home itself is not among them, since clusters often keep runs below it too.
    """
    if sys.platform != "linux":
        return []
    cache_home = _folder("XDG_CACHE_HOME", "~/.cache")
    hugging_face = _folder("HF_HOME", os.path.join(cache_home, "huggingface"))
    torch_home = _folder("TORCH_HOME", os.path.join(cache_home, "torch"))
    folders = (
        _folder("HF_HUB_CACHE", os.path.join(hugging_face, "hub")),
        _folder("HF_XET_CACHE", os.path.join(hugging_face, "xet")),
        _folder("HF_MODULES_CACHE", os.path.join(hugging_face, "modules")),
        _folder("HF_DATASETS_CACHE", os.path.join(hugging_face, "datasets")),
        os.path.join(torch_home, "hub"),
    )
    # A variable may name the very folder that the user works in.
    here = os.path.join(os.path.realpath(os.getcwd()), "")
    return [folder for folder in map(os.path.realpath, folders) if not here.startswith(os.path.join(folder, ""))]


def _folder(variable: str, default: str) -> str:
    return os.path.expanduser(os.environ.get(variable) or default)
