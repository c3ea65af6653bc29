"""This module has the handlers that redirect calls of libraries which open files from C.

`native_libraries.py` says which function gets which handler. Most handlers only replace the path with a disk path.
Where C code may not open a file for writing at all (`files.c_can_write` is false), the function gets a Python file
object if it takes one, or its output is made in memory and written from Python.
"""

import os
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from lightning_memsize.isolation.files.native_calls import Handler, LibraryCall, NativeFiles
from lightning_memsize.isolation.files.overlay import TooLargeToCopyError

_READ_MODES = ("r", "rb")
# Options of SQLite's URIs. With "immutable", SQLite makes no lock or journal file.
_SQLITE_IN_MEMORY = {"mode": "memory", "cache": "shared"}
_SQLITE_IMMUTABLE = {"mode": "ro", "immutable": "1"}
# The position of `uri` among the parameters of `sqlite3.connect`, of which the database is the first.
_SQLITE_URI_OFFSET = 7


# Functions that only read, or that write a whole file.


def read(files: NativeFiles, call: LibraryCall) -> Any:
    """Redirect a function that only reads."""
    return call.run_with(files.path_to_read(call.path))


def write_from_c(files: NativeFiles, call: LibraryCall) -> Any:
    """Redirect a function that overwrites a file. If C code cannot write, the function fails in its own way."""
    return call.run_with(files.path_to_write(call.path, keep_contents=False))


def write_stream(files: NativeFiles, call: LibraryCall) -> Any:
    """Redirect a writer that also takes a file object, and keeps its file open after the call."""
    if files.c_can_write:
        return write_from_c(files, call)
    return call.run_with(open(call.path, "wb", buffering=0))


def _writer_with_fallback(write_from_python: Callable[[LibraryCall, Any], Any]) -> Handler:
    """Return a handler that writes from C where that is allowed, and otherwise by `write_from_python(call, file)`."""

    def write(files: NativeFiles, call: LibraryCall) -> Any:
        if files.c_can_write:
            return write_from_c(files, call)
        with open(call.path, "wb") as file:
            return write_from_python(call, file)

    return write


def _write_script_from_python(call: LibraryCall, file: Any) -> None:
    script = call.args[0]
    file.write(script.save_to_buffer(**call.kwargs))


def _write_safetensors_from_python(call: LibraryCall, file: Any) -> None:
    tensors = call.argument("tensor_dict", offset=-1)
    metadata = call.argument("metadata", offset=1)
    file.write(sys.modules["safetensors"].serialize(tensors, metadata))


def _write_tokenizer_from_python(call: LibraryCall, file: Any) -> None:
    tokenizer = call.args[0]
    is_pretty = call.argument("pretty", offset=1, default=True)
    file.write(tokenizer.to_str(is_pretty).encode())


def _write_opencv_image_from_python(call: LibraryCall, file: Any) -> bool:
    extension = os.path.splitext(call.path)[1]
    image = call.argument("img", offset=1)
    encoder_options = call.argument("params", offset=2, default=[])
    is_encoded, data = sys.modules["cv2"].imencode(extension, image, encoder_options)
    file.write(data)
    return is_encoded


def _write_byte_tensor_from_python(call: LibraryCall, file: Any) -> None:
    tensor = call.argument("data", offset=1)
    file.write(tensor.numpy())


write_file = _writer_with_fallback(LibraryCall.run_with)
"""The handler for a function that writes a whole file, and also takes a file object."""
write_script = _writer_with_fallback(_write_script_from_python)
write_safetensors = _writer_with_fallback(_write_safetensors_from_python)
write_tokenizer = _writer_with_fallback(_write_tokenizer_from_python)
write_opencv_image = _writer_with_fallback(_write_opencv_image_from_python)
write_byte_tensor = _writer_with_fallback(_write_byte_tensor_from_python)


# Functions whose arguments say whether they write.


def map_tensor(files: NativeFiles, call: LibraryCall) -> Any:
    """Redirect torch's `from_file`. A mapping that cannot be shared with a copy of the file becomes a private one."""
    if call.argument("shared", offset=1):
        if files.c_can_write:
            with suppress(TooLargeToCopyError):
                return call.run_with(files.path_to_write(call.path))
        call.set_argument("shared", offset=1, value=False)
    return read(files, call)


def map_array(files: NativeFiles, call: LibraryCall) -> Any:
    """Have `numpy.memmap` map a file privately if it is too large to copy.

    NumPy opens the file from Python, which is redirected already. But its default mode is "r+", which needs a copy,
    and large datasets are often read in that mode.
    """
    try:
        return call.function(*call.args, **call.kwargs)
    except TooLargeToCopyError:
        call.set_argument("mode", offset=2, value="c")
        return call.run_with(call.path)


def open_arrow_file(files: NativeFiles, call: LibraryCall) -> Any:
    """Redirect pyarrow's `memory_map` or `OSFile`."""
    mode = call.argument("mode", offset=1, default="r")
    if mode in _READ_MODES:
        return read(files, call)
    if files.c_can_write:
        return call.run_with(files.path_to_write(call.path, keep_contents="w" not in mode))
    binary_mode = mode.replace("b", "") + "b"
    return sys.modules["pyarrow"].PythonFile(open(call.path, binary_mode), "w")


def open_by_mode(files: NativeFiles, call: LibraryCall) -> Any:
    """Redirect h5py's or soundfile's file class. A very large file that is opened for changes can only be read."""
    mode = call.argument("mode", offset=1) or "r"
    if mode in _READ_MODES:
        return read(files, call)
    path = call.path
    exists = os.path.exists(path)
    must_be_new = mode == "w-" or "x" in mode
    if exists and must_be_new:
        raise FileExistsError(f"File exists: {path!r}")
    appends_to_missing_file = mode == "a" and not exists
    starts_empty = mode.startswith(("w", "x")) or appends_to_missing_file
    try:
        disk_path = files.path_to_write(path, keep_contents=not starts_empty)
    except TooLargeToCopyError:
        call.set_argument("mode", offset=1, value="r")
        return read(files, call)
    if files.c_can_write:
        return call.run_with(disk_path)
    python_mode = "w+b" if starts_empty else "r+b"
    return call.run_with(open(path, python_mode, buffering=0))


# Databases.


def open_lmdb(files: NativeFiles, call: LibraryCall) -> Any:
    """Open a copy of an LMDB database, or else the database itself for reading.

    The latter is opened without locks, which would need a file beside it.
    """
    is_folder = call.argument("subdir", offset=2, default=True)
    is_read_only = call.argument("readonly", offset=3, default=False)
    may_create = call.argument("create", offset=8, default=True)
    if is_folder and may_create and not is_read_only:
        os.makedirs(call.path, exist_ok=True)
    data_file = os.path.join(call.path, "data.mdb") if is_folder else call.path
    disk_path = None
    if files.c_can_write and not is_read_only:
        with suppress(TooLargeToCopyError):
            disk_path = files.path_to_write(data_file)
    if disk_path is None:
        disk_path = files.path_to_read(data_file)
        call.set_argument("readonly", offset=3, value=True)
        call.set_argument("lock", offset=15, value=False)
    if is_folder:
        return call.run_with(os.path.dirname(disk_path))
    return call.run_with(disk_path)


def connect_sqlite(files: NativeFiles, call: LibraryCall) -> Any:
    """Connect to a copy of an SQLite database, in memory if C cannot write. One too large to copy can only be read."""
    path, options = _sqlite_path_and_options(call)
    if _has_no_file(path, options):
        return call.run_with(call.path)
    call.set_argument("uri", offset=_SQLITE_URI_OFFSET, value=True)
    if options.get("mode") == "ro" and not _has_copy_in_memory(files, path):
        return call.run_with(_sqlite_uri(files.path_to_read(path), options))
    try:
        disk_path = files.path_to_write(path)
        write_ahead_log = path + "-wal"  # This file holds the latest commits.
        if os.path.exists(write_ahead_log):
            files.path_to_write(write_ahead_log)
    except PermissionError:  # The database is too large to copy, or the user may not write it.
        return call.run_with(_sqlite_uri(files.path_to_read(path), _SQLITE_IMMUTABLE))
    except OSError:
        return call.run_with(_sqlite_uri(path, {"mode": "ro"}))  # This fails with SQLite's own error.
    if files.c_can_write:
        return call.run_with(_sqlite_uri(disk_path, options))
    return _connect_to_copy_in_memory(files, call, path, disk_path)


def _sqlite_path_and_options(call: LibraryCall) -> tuple[str, dict[str, str]]:
    """Return the path of the database, and the options in its URI if the caller has given one."""
    database = call.path
    is_uri = call.argument("uri", offset=_SQLITE_URI_OFFSET) and database.startswith("file:")
    if not is_uri:
        return database, {}
    uri = urlsplit(database)
    path = unquote(uri.path)
    drive, _ = os.path.splitdrive(path[1:])
    if drive:  # The path of file:///C:/runs.db is "/C:/runs.db".
        path = path[1:]
    return path, dict(parse_qsl(uri.query))


def _has_no_file(path: str, options: dict[str, str]) -> bool:
    """Tell whether an SQLite database is a temporary one or is in memory."""
    return path in ("", ":memory:") or options.get("mode") == "memory" or options.get("vfs") == "memdb"


def _has_copy_in_memory(files: NativeFiles, path: str) -> bool:
    if files.c_can_write:
        return False
    return _name_in_memory(path) in files.memory_databases


def _connect_to_copy_in_memory(files: NativeFiles, call: LibraryCall, path: str, disk_path: str) -> Any:
    """Connect to the copy of an SQLite database in memory, which the first connection makes and later ones share."""
    open(path, "ab").close()  # A new database gets an empty file, by which it is named.
    name = _name_in_memory(path)
    memory_uri = _sqlite_uri(name, _SQLITE_IN_MEMORY)
    if name not in files.memory_databases:
        connect = call.function
        files.memory_databases[name] = connect(memory_uri, uri=True)
        with closing(connect(_sqlite_uri(disk_path, _SQLITE_IMMUTABLE), uri=True)) as on_disk:
            on_disk.backup(files.memory_databases[name])
    return call.run_with(memory_uri)


def _name_in_memory(path: str) -> str:
    """Name a database by its file's identity, so that one that is removed and made again starts empty."""
    if not os.path.exists(path):
        return path
    status = os.stat(path)
    return f"/{status.st_ino}-{status.st_mtime_ns}"


def _sqlite_uri(path: str, options: dict[str, str]) -> str:
    quoted_path = quote(os.fsencode(os.path.abspath(path)))
    return f"file:{quoted_path}?{urlencode(options)}"
