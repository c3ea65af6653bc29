"""Diverting the libraries that open files from C, where the patches of `open` and `os` do not reach."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.imports import adapted
from lightning_memsize._compat.numpy_files import numpy_openers
from lightning_memsize._compat.patching import Patch
from lightning_memsize.isolation.files.disk import errors_naming
from lightning_memsize.isolation.files.overlay import Overlay, TooLargeToCopyError
from lightning_memsize.isolation.files.replacements import Replacements

# Options of SQLite's URIs. With "immutable" it makes no lock or journal file.
_IN_MEMORY = {"mode": "memory", "cache": "shared"}
_UNCHANGING = {"mode": "ro", "immutable": "1"}


@dataclass
class _Call:
    """One call of a library's function, whose arguments can be changed before it is made."""

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    path_position: int
    path_name: str

    def get(self, offset: int, name: str, default: Any = None) -> Any:
        """Return the argument with this name, which comes `offset` places after the path."""
        position = self.path_position + offset
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def set(self, offset: int, name: str, value: Any) -> None:
        position = self.path_position + offset
        if position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[name] = value

    @property
    def path(self) -> str:
        return os.fsdecode(self.get(0, self.path_name))

    def run(self, path_or_file: Any) -> Any:
        self.set(0, self.path_name, path_or_file)
        return self.function(*self.args, **self.kwargs)


class NativeFiles:
    """Gives each function in `_FUNCTIONS` the place on disk that its path leads to, once its library is imported.

    Where C code may not open a file for writing at all (`c_can_write` is False), a function gets a Python file object
    if it takes one, or its output is made in memory and written from Python.
    """

    def __init__(self, overlay: Overlay, replacements: Replacements, *, c_can_write: bool) -> None:
        self.c_can_write = c_can_write
        self.databases: dict[str, Any] = {}  # A connection to each SQLite database in memory, which keeps it alive.
        self._overlay = overlay
        self._replacements = replacements
        self._import_hook = ExitStack()
        self._is_installed = False

    def install(self) -> None:
        adapters: dict[str, list[Any]] = {name: [partial(self._adapt, name)] for name in _FUNCTIONS}
        self._import_hook.enter_context(adapted(adapters, Effect.THROWAWAY_FILES))
        self._is_installed = True
        for owner, name, openers in numpy_openers(self._replacements.current):
            Patch(Effect.THROWAWAY_FILES, owner, name, openers)

    def _adapt(self, module_name: str, module: Any) -> AbstractContextManager[None]:
        for dotted_name, position, path_name, handler in _FUNCTIONS[module_name]:
            *owners, name = dotted_name.split(".")
            # A release may lack the function, or keep it in a class that cannot be changed.
            with suppress(AttributeError, TypeError):
                owner = reduce(getattr, owners, module)
                self._replacements.replace(owner, name, partial(self._divert, handler, position, path_name))
        package = module_name.partition(".")[0]
        if package == "torch":  # It has a thousand modules, and exports these functions from the first.
            self._replacements.search_module(package)
        else:
            self._replacements.search_package(package)
        if self._is_installed:  # Before that, the caller of `install` spreads all replacements at once.
            self._replacements.spread()
        return nullcontext()

    def _divert(
        self, handler: Callable[..., Any], position: int, name: str, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        call = _Call(original, list(args), kwargs, position, name)
        is_path = isinstance(call.get(0, name), str | bytes | os.PathLike)
        if not is_path or ("://" in call.path and handler is not _sqlite) or kwargs.get("filesystem") is not None:
            return original(*args, **kwargs)
        return handler(self, call)

    def to_read(self, path: str) -> str:
        """Return the place on disk with a path's contents. A file that was removed raises FileNotFoundError."""
        layers = self._overlay.layers
        if not layers.is_written():
            return path
        with suppress(OSError):
            entry = layers.find_to_read(path)
            if entry.sources:
                return entry.sources[-1]
        if self._overlay.disk.exists(os.path.abspath(path)):
            os.stat(path)
        return path  # The library reports the missing file in its own way, or takes the path for a pattern.

    def to_write(self, path: str, *, keep_contents: bool = True) -> str:
        with errors_naming(path):
            return self._overlay.place_to_write(self._overlay.layers.find(path), keep_contents=keep_contents)


def _reads(files: NativeFiles, call: _Call) -> Any:
    return call.run(files.to_read(call.path))


def _writes(files: NativeFiles, call: _Call) -> Any:
    return call.run(files.to_write(call.path, keep_contents=False))


def _writes_or(from_python: Callable[[_Call, Any], Any], files: NativeFiles, call: _Call) -> Any:
    """Write from C where that is allowed, and otherwise by `from_python(call, file)`."""
    if files.c_can_write:
        return _writes(files, call)
    with open(call.path, "wb") as file:
        return from_python(call, file)


def _streams(files: NativeFiles, call: _Call) -> Any:
    """Divert a writer that keeps its file open after the call."""
    if files.c_can_write:
        return _writes(files, call)
    return call.run(open(call.path, "wb", buffering=0))


def _script_module_bytes(call: _Call, file: Any) -> None:
    file.write(call.args[0].save_to_buffer(**call.kwargs))


def _safetensors_bytes(call: _Call, file: Any) -> None:
    file.write(sys.modules["safetensors"].serialize(call.get(-1, "tensor_dict"), call.get(1, "metadata")))


def _tokenizer_bytes(call: _Call, file: Any) -> None:
    file.write(call.args[0].to_str(call.get(1, "pretty", True)).encode())


def _image_bytes(call: _Call, file: Any) -> bool:
    extension = os.path.splitext(call.path)[1]
    is_encoded, data = sys.modules["cv2"].imencode(extension, call.get(1, "img"), call.get(2, "params", []))
    file.write(data)
    return is_encoded


def _tensor_bytes(call: _Call, file: Any) -> None:
    file.write(call.get(1, "data").numpy())


def _maps_tensor(files: NativeFiles, call: _Call) -> Any:
    """Divert torch's `from_file`. A mapping that cannot be shared with a copy of the file becomes a private one."""
    if call.get(1, "shared"):
        if files.c_can_write:
            with suppress(TooLargeToCopyError):
                return call.run(files.to_write(call.path))
        call.set(1, "shared", False)
    return _reads(files, call)


def _maps_array(files: NativeFiles, call: _Call) -> Any:
    """Map a very large file privately in place of NumPy's default mode, "r+", in which datasets are often read."""
    try:
        return call.function(*call.args, **call.kwargs)
    except TooLargeToCopyError:
        call.set(2, "mode", "c")
        return call.run(call.path)


def _arrow_file(files: NativeFiles, call: _Call) -> Any:
    mode = call.get(1, "mode", "r")
    if mode in ("r", "rb"):
        return _reads(files, call)
    if files.c_can_write:
        return call.run(files.to_write(call.path, keep_contents="w" not in mode))
    return sys.modules["pyarrow"].PythonFile(open(call.path, mode.replace("b", "") + "b"), "w")


def _opens_by_mode(files: NativeFiles, call: _Call) -> Any:
    """Divert h5py's or soundfile's file class. A very large file that is opened for changes can only be read."""
    mode = call.get(1, "mode") or "r"
    if mode in ("r", "rb"):
        return _reads(files, call)
    path = call.path
    is_there = os.path.exists(path)
    is_new = mode.startswith(("w", "x")) or (mode == "a" and not is_there)
    if is_there and (mode == "w-" or "x" in mode):
        raise FileExistsError(f"File exists: {path!r}")
    try:
        place = files.to_write(path, keep_contents=not is_new)
    except TooLargeToCopyError:
        call.set(1, "mode", "r")
        return _reads(files, call)
    if files.c_can_write:
        return call.run(place)
    return call.run(open(path, "w+b" if is_new else "r+b", buffering=0))


def _sqlite(files: NativeFiles, call: _Call) -> Any:
    """Connect to a copy of the database, in memory if C cannot write. One too large to copy can only be read."""
    path = call.path
    options: dict[str, str] = {}
    if call.get(7, "uri") and path.startswith("file:"):
        parts = urlsplit(path)
        options = dict(parse_qsl(parts.query))
        path = unquote(parts.path)
        if os.path.splitdrive(path[1:])[0]:  # file:///C:/runs.db
            path = path[1:]
    if path in ("", ":memory:") or options.get("mode") == "memory" or options.get("vfs") == "memdb":
        return call.run(call.path)
    call.set(7, "uri", True)
    if options.get("mode") == "ro" and (files.c_can_write or _name_in_memory(path) not in files.databases):
        return call.run(_sqlite_uri(files.to_read(path), options))
    try:
        place = files.to_write(path)
        if os.path.exists(path + "-wal"):  # It holds the latest commits.
            files.to_write(path + "-wal")
    except PermissionError:
        return call.run(_sqlite_uri(files.to_read(path), _UNCHANGING))
    except OSError:
        return call.run(_sqlite_uri(path, {"mode": "ro"}))  # This fails with SQLite's own error.
    if files.c_can_write:
        return call.run(_sqlite_uri(place, options))
    open(path, "ab").close()
    name = _name_in_memory(path)
    if name not in files.databases:
        files.databases[name] = call.function(_sqlite_uri(name, _IN_MEMORY), uri=True)
        with closing(call.function(_sqlite_uri(place, _UNCHANGING), uri=True)) as on_disk:
            on_disk.backup(files.databases[name])
    return call.run(_sqlite_uri(name, _IN_MEMORY))


def _sqlite_uri(path: str, options: dict[str, str]) -> str:
    return f"file:{quote(os.fsencode(os.path.abspath(path)))}?{urlencode(options)}"


def _name_in_memory(path: str) -> str:
    """Name a database by its file's identity, so that one that is removed and made again starts empty."""
    if not os.path.exists(path):
        return path
    status = os.stat(path)
    return f"/{status.st_ino}-{status.st_mtime_ns}"


def _lmdb(files: NativeFiles, call: _Call) -> Any:
    """Open a copy of the database, or else the database itself for reading. Locks would need a file beside it."""
    is_folder = call.get(2, "subdir", True)
    is_read_only = call.get(3, "readonly", False)
    if is_folder and not is_read_only and call.get(8, "create", True):
        os.makedirs(call.path, exist_ok=True)
    data = os.path.join(call.path, "data.mdb") if is_folder else call.path
    place = None
    if files.c_can_write and not is_read_only:
        with suppress(TooLargeToCopyError):
            place = files.to_write(data)
    if place is None:
        place = files.to_read(data)
        call.set(3, "readonly", True)
        call.set(15, "lock", False)
    return call.run(os.path.dirname(place) if is_folder else place)


_writes_file = partial(_writes_or, _Call.run)

# For each module: a function, the position and the name of its path among its arguments, and how it is diverted.
_FUNCTIONS: dict[str, list[tuple[str, int, str, Callable[[NativeFiles, _Call], Any]]]] = {
    "torch": [
        ("serialization.save", 1, "f", _writes_file),
        ("from_file", 0, "filename", _maps_tensor),
        ("UntypedStorage.from_file", 0, "filename", _maps_tensor),  # For `torch.load(mmap=True)` too.
        ("jit.load", 0, "f", _reads),
        ("ScriptModule.save", 1, "filename", partial(_writes_or, _script_module_bytes)),
        ("ScriptFunction.save", 1, "filename", partial(_writes_or, _script_module_bytes)),
    ],
    "torchvision.io.image": [
        ("read_file", 0, "path", _reads),
        ("decode_image", 0, "input", _reads),
        ("write_file", 0, "filename", partial(_writes_or, _tensor_bytes)),
    ],
    "numpy": [("memmap.__new__", 1, "filename", _maps_array)],
    "sqlite3": [("connect", 0, "database", _sqlite)],
    "safetensors": [
        ("serialize_file", 1, "filename", partial(_writes_or, _safetensors_bytes)),
        ("safe_open", 0, "filename", _reads),
    ],
    "tokenizers": [
        ("Tokenizer.save", 1, "path", partial(_writes_or, _tokenizer_bytes)),
        ("Tokenizer.from_file", 0, "path", _reads),
    ],
    "pyarrow": [
        ("memory_map", 0, "path", _arrow_file),
        ("OSFile", 0, "path", _arrow_file),
        ("input_stream", 0, "source", _reads),
        ("output_stream", 0, "source", _streams),
        ("ipc.RecordBatchStreamWriter.__init__", 1, "sink", _streams),
        ("ipc.RecordBatchFileWriter.__init__", 1, "sink", _streams),
        ("ipc.RecordBatchStreamReader.__init__", 1, "source", _reads),
        ("ipc.RecordBatchFileReader.__init__", 1, "source", _reads),
    ],
    "pyarrow.parquet": [
        ("ParquetWriter.__init__", 1, "where", _streams),
        ("ParquetFile.__init__", 1, "source", _reads),
        ("read_schema", 0, "where", _reads),
        ("read_metadata", 0, "where", _reads),
        ("ParquetDataset.__init__", 1, "path_or_paths", _reads),
    ],
    "pyarrow.feather": [("write_feather", 1, "dest", _writes_file), ("read_table", 0, "source", _reads)],
    "pyarrow.csv": [("write_csv", 1, "output_file", _writes_file), ("read_csv", 0, "input_file", _reads)],
    "pyarrow.json": [("read_json", 0, "input_file", _reads)],
    "polars": [
        *[(f"DataFrame.write_{kind}", 1, "file", _writes_file) for kind in ("csv", "parquet", "ipc", "json", "ndjson")],
        *[(f"read_{kind}", 0, "source", _reads) for kind in ("csv", "parquet", "ipc", "json", "ndjson")],
        *[(f"scan_{kind}", 0, "source", _reads) for kind in ("csv", "parquet", "ipc", "ndjson")],
    ],
    "h5py": [("File.__init__", 1, "name", _opens_by_mode)],
    "soundfile": [("SoundFile.__init__", 1, "file", _opens_by_mode)],
    "cv2": [
        ("imwrite", 0, "filename", partial(_writes_or, _image_bytes)),
        ("imread", 0, "filename", _reads),
        ("VideoWriter", 0, "filename", _writes),
        ("VideoCapture", 0, "filename", _reads),
    ],
    "lmdb": [("open", 0, "path", _lmdb)],
}
