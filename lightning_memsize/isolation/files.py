"""Files during a rehearsal: it writes to a folder that is thrown away, and reads back from there what it wrote."""

import builtins
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from lightning_memsize._compat.python import pathlib_functions
from lightning_memsize.isolation.state import fence, fenced_patch, flags
from lightning_memsize.process.effects import Effect
from lightning_memsize.process.patching import ignore, patches
from lightning_memsize.units import MIB

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_LARGEST_COPIED_BYTES = 64 * MIB
_READERS = ("stat", "lstat", "access", "listdir", "scandir")
_METADATA = ("chmod", "chown", "utime", "truncate", "link", "symlink", "setxattr")
# These open files from C, unseen by Python. Each with the position and the name of its path, and of its mode if any.
_NATIVE_WRITERS = {
    ("cv2", "imwrite"): (0, "filename", None),
    ("cv2", "VideoWriter"): (0, "filename", None),
    ("h5py", "File"): (0, "name", "mode"),
    ("soundfile", "write"): (0, "file", None),
    ("safetensors.torch", "save_file"): (1, "filename", None),
    ("safetensors.numpy", "save_file"): (1, "filename", None),
    ("pyarrow.parquet", "write_table"): (1, "where", None),
}


def _is_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _is_cache(path: str) -> bool:
    """Libraries make their caches once and count on them, and a second copy would be the same."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return path.startswith(os.path.join(home, "")) or f"{os.sep}torchinductor_" in path


class _Overlay:
    """Its methods run with the fence down."""

    def __init__(self, stack: ExitStack, folder: str | None) -> None:
        self._stack, self._folder, self._root = stack, folder, ""

    def _shadow(self, path: Any) -> str:
        whole = os.path.abspath(os.fsdecode(path))
        if whole.startswith(self._root) or _is_cache(whole):
            return whole
        return os.path.join(self._root, whole.replace(":", "").lstrip("/\\"))

    def to_read(self, path: Any) -> Any:
        if not (self._root and _is_path(path)) or os.path.isdir(path):
            return path
        return shadow if os.path.lexists(shadow := self._shadow(path)) else path

    def to_write(self, path: Any, *, reads_too: bool = False) -> Any:
        if not _is_path(path):
            return path
        if not self._root:
            self._root = tempfile.mkdtemp(prefix="lightning-memsize-", dir=self._folder)
            self._stack.callback(shutil.rmtree, self._root, ignore_errors=True)
        shadow = self._shadow(path)
        os.makedirs(os.path.dirname(shadow), exist_ok=True)
        is_small = os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_COPIED_BYTES
        if reads_too and is_small and not os.path.exists(shadow):
            shutil.copyfile(path, shadow)
        return shadow

    def open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = any(letter in mode for letter in "wax+")
        # An opener is given a path that need not be the file's, as by tempfile, and goes through `os.open` itself.
        if len(args) > 5 or kwargs.get("opener"):
            opener = args[5] if len(args) > 5 else kwargs.pop("opener")
            return original(file, mode, *args[:5], **kwargs, opener=fence(up=False, diverted=True)(opener))
        file = self.to_write(file, reads_too="+" in mode and "w" not in mode) if writes else self.to_read(file)
        return original(file, mode, *args, **kwargs)

    def open_descriptor(self, original: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if not flags & WRITE_FLAGS:
            return original(path if kwargs.get("dir_fd") else self.to_read(path), flags, *args, **kwargs)
        is_nameless = os.path.isdir(path)  # O_TMPFILE
        return original(path if is_nameless else self.to_write(path, reads_too=not flags & os.O_TRUNC), flags, *args)

    def look(self, original: Callable[..., Any], path: Any = ".", *args: Any, **kwargs: Any) -> Any:
        return original(path if kwargs.get("dir_fd") else self.to_read(path), *args, **kwargs)

    def make_folder(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if os.path.exists(path):
            raise FileExistsError(os.fspath(path))
        original(self.to_write(path))

    def remove(self, original: Callable[..., Any], path: Any, **kwargs: Any) -> None:
        if self._root and not kwargs.get("dir_fd") and (shadow := self._shadow(path)).startswith(self._root):
            with suppress(OSError):
                original(shadow)

    def rename(self, original: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> None:
        if self._root and os.path.lexists(shadow := self._shadow(src)):
            os.replace(shadow, self.to_write(dst))

    def native(
        self, where: tuple[int, str, str | None], original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        (position, name, mode_name), given = where, list(args)
        mode = (given[position + 1 :] or [kwargs.get(mode_name, "r")])[0] if mode_name else "w"
        holder, key = (given, position) if len(given) > position else (kwargs, name)
        with suppress(KeyError):
            path = holder[key]  # type: ignore[index]
            holder[key] = self.to_read(path) if mode == "r" else self.to_write(path, reads_too=mode in ("a", "r+"))  # type: ignore[index]
        return original(*given, **kwargs)


def _if_diverted(replacement: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not flags.diverted:
        return original(*args, **kwargs)
    with fence(up=False):
        return replacement(original, *args, **kwargs)


@contextmanager
def throwaway_files(folder: str | None = None) -> Iterator[None]:
    """Writes go to a new temporary folder, which is made inside this one."""
    with ExitStack() as stack:
        overlay = _Overlay(stack.enter_context(ExitStack()), folder)
        places: dict[tuple[Any, str], Callable[..., Any]] = {
            **dict.fromkeys([(builtins, "open"), (io, "open")], overlay.open),
            (os, "open"): overlay.open_descriptor,
            (os, "mkdir"): overlay.make_folder,
            **{(os, name): overlay.look for name in _READERS},
            **{(os, name): overlay.remove for name in ("remove", "unlink", "rmdir")},
            **{(os, name): overlay.rename for name in ("rename", "replace")},
            **{(os, name): ignore for name in _METADATA if hasattr(os, name)},
        }
        if kept := pathlib_functions():
            places |= {
                (kept, name): places[io if name == "open" else os, name] for _, name in places if hasattr(kept, name)
            }
        for (module, name), (position, *names) in _NATIVE_WRITERS.items():
            owner = sys.modules.get(module)
            if isinstance(writer := getattr(owner, name, None), type) and "__dict__" in dir(writer):
                places[writer, "__init__"] = partial(overlay.native, (position + 1, *names))  # type: ignore[arg-type]
            elif writer is not None:
                places[owner, name] = partial(overlay.native, (position, *names))  # type: ignore[arg-type]
        with patches(Effect.THROWAWAY_FILES, {place: partial(_if_diverted, each) for place, each in places.items()}):
            yield


def mute(file: Any, stack: ExitStack) -> None:
    """Have a file that is open already drop what this thread writes."""
    for name in ("write", "writelines", "truncate", "seek", "close"):
        with suppress(AttributeError, TypeError):  # Not every stream has these, or takes attributes.
            stack.enter_context(fenced_patch(Effect.THROWAWAY_FILES, file, name, _dropped))


def _dropped(original: Any, data: Any = b"", *args: Any) -> int:
    return len(data) if isinstance(data, str | bytes | bytearray | memoryview) else 0
