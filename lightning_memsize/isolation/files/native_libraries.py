"""This module patches the libraries that open files from C, where the patches of `open` and `os` do not reach.

To cover another function, add it to `_FILE_FUNCTIONS` with one of the handlers in `native_handlers.py`.
"""

from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial, reduce
from typing import Any, NamedTuple

from lightning_memsize._compat.effects import Effect
from lightning_memsize._compat.imports import adapted
from lightning_memsize._compat.numpy_files import numpy_openers
from lightning_memsize._compat.patching import Patch
from lightning_memsize.isolation.files import native_handlers as handlers
from lightning_memsize.isolation.files.native_calls import Handler, LibraryCall, NativeFiles
from lightning_memsize.isolation.files.replacements import Replacements


class _FileFunction(NamedTuple):
    """A library's function or class that takes a path, and how its calls are redirected."""

    dotted_name: str
    """The name within the library's module."""
    path_position: int
    """The position of the path among the arguments. A method's `self` counts."""
    path_keyword: str
    handler: Handler
    handles_urls: bool = False
    """Whether the handler also gets a path with "://" in it. Otherwise such a path is taken to be remote."""


class NativeLibraries:
    """The patches of the functions in `_FILE_FUNCTIONS`. Each library is patched as soon as it is imported."""

    def __init__(self, files: NativeFiles, replacements: Replacements) -> None:
        self._files = files
        self._replacements = replacements
        self._import_hook = ExitStack()
        self._is_installed = False

    def install(self) -> None:
        """Patch the libraries that are imported already, and hook into later imports, for good.

        The caller must then call `patch_aliases`, which for a later import is done here.
        """
        adapters: dict[str, list[Any]] = {name: [partial(self._patch_module, name)] for name in _FILE_FUNCTIONS}
        self._import_hook.enter_context(adapted(adapters, Effect.THROWAWAY_FILES))
        self._is_installed = True
        for owner, name, openers in numpy_openers(self._replacements.current):
            Patch(Effect.THROWAWAY_FILES, owner, name, openers)

    def _patch_module(self, module_name: str, module: Any) -> AbstractContextManager[None]:
        """Patch the listed functions of one module. `adapted` wants a context back, but there is nothing to undo."""
        for function in _FILE_FUNCTIONS[module_name]:
            *owner_names, name = function.dotted_name.split(".")
            # A release may lack the function, or keep it in a class that cannot be changed.
            with suppress(AttributeError, TypeError):
                owner = reduce(getattr, owner_names, module)
                self._replacements.replace(owner, name, partial(self._redirect_call, function))
        package = module_name.partition(".")[0]
        if package == "torch":  # torch has a thousand modules, and exports these functions from the first.
            self._replacements.add_module(package)
        else:
            self._replacements.add_package(package)
        if self._is_installed:
            self._replacements.patch_aliases()
        return nullcontext()

    def _redirect_call(self, function: _FileFunction, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Give a call to the function's handler if it is about a local path, and otherwise make it unchanged."""
        call = LibraryCall(original, list(args), kwargs, function.path_position, function.path_keyword)
        if not call.has_path():
            return original(*args, **kwargs)
        is_remote = "://" in call.path and not function.handles_urls
        has_own_file_system = kwargs.get("filesystem") is not None  # pyarrow takes this argument.
        if is_remote or has_own_file_system:
            return original(*args, **kwargs)
        return function.handler(self._files, call)


def _polars_functions() -> list[_FileFunction]:
    functions = []
    for file_format in ("csv", "parquet", "ipc", "json", "ndjson"):
        functions.append(_FileFunction(f"DataFrame.write_{file_format}", 1, "file", handlers.write_file))
        functions.append(_FileFunction(f"read_{file_format}", 0, "source", handlers.read))
    for file_format in ("csv", "parquet", "ipc", "ndjson"):
        functions.append(_FileFunction(f"scan_{file_format}", 0, "source", handlers.read))
    return functions


# The functions to patch, by the module that has them.
_FILE_FUNCTIONS: dict[str, list[_FileFunction]] = {
    "torch": [
        _FileFunction("serialization.save", 1, "f", handlers.write_file),
        _FileFunction("from_file", 0, "filename", handlers.map_tensor),
        # `torch.load(mmap=True)` calls this one too.
        _FileFunction("UntypedStorage.from_file", 0, "filename", handlers.map_tensor),
        _FileFunction("jit.load", 0, "f", handlers.read),
        _FileFunction("ScriptModule.save", 1, "filename", handlers.write_script),
        _FileFunction("ScriptFunction.save", 1, "filename", handlers.write_script),
    ],
    "torchvision.io.image": [
        _FileFunction("read_file", 0, "path", handlers.read),
        _FileFunction("decode_image", 0, "input", handlers.read),
        _FileFunction("write_file", 0, "filename", handlers.write_byte_tensor),
    ],
    "numpy": [_FileFunction("memmap.__new__", 1, "filename", handlers.map_array)],
    "sqlite3": [_FileFunction("connect", 0, "database", handlers.connect_sqlite, handles_urls=True)],
    "safetensors": [
        _FileFunction("serialize_file", 1, "filename", handlers.write_safetensors),
        _FileFunction("safe_open", 0, "filename", handlers.read),
    ],
    "tokenizers": [
        _FileFunction("Tokenizer.save", 1, "path", handlers.write_tokenizer),
        _FileFunction("Tokenizer.from_file", 0, "path", handlers.read),
    ],
    "pyarrow": [
        _FileFunction("memory_map", 0, "path", handlers.open_arrow_file),
        _FileFunction("OSFile", 0, "path", handlers.open_arrow_file),
        _FileFunction("input_stream", 0, "source", handlers.read),
        _FileFunction("output_stream", 0, "source", handlers.write_stream),
        _FileFunction("ipc.RecordBatchStreamWriter.__init__", 1, "sink", handlers.write_stream),
        _FileFunction("ipc.RecordBatchFileWriter.__init__", 1, "sink", handlers.write_stream),
        _FileFunction("ipc.RecordBatchStreamReader.__init__", 1, "source", handlers.read),
        _FileFunction("ipc.RecordBatchFileReader.__init__", 1, "source", handlers.read),
    ],
    "pyarrow.parquet": [
        _FileFunction("ParquetWriter.__init__", 1, "where", handlers.write_stream),
        _FileFunction("ParquetFile.__init__", 1, "source", handlers.read),
        _FileFunction("read_schema", 0, "where", handlers.read),
        _FileFunction("read_metadata", 0, "where", handlers.read),
        _FileFunction("ParquetDataset.__init__", 1, "path_or_paths", handlers.read),
    ],
    "pyarrow.feather": [
        _FileFunction("write_feather", 1, "dest", handlers.write_file),
        _FileFunction("read_table", 0, "source", handlers.read),
    ],
    "pyarrow.csv": [
        _FileFunction("write_csv", 1, "output_file", handlers.write_file),
        _FileFunction("read_csv", 0, "input_file", handlers.read),
    ],
    "pyarrow.json": [_FileFunction("read_json", 0, "input_file", handlers.read)],
    "polars": _polars_functions(),
    "h5py": [_FileFunction("File.__init__", 1, "name", handlers.open_by_mode)],
    "soundfile": [_FileFunction("SoundFile.__init__", 1, "file", handlers.open_by_mode)],
    "cv2": [
        _FileFunction("imwrite", 0, "filename", handlers.write_opencv_image),
        _FileFunction("imread", 0, "filename", handlers.read),
        _FileFunction("VideoWriter", 0, "filename", handlers.write_from_c),
        _FileFunction("VideoCapture", 0, "filename", handlers.read),
    ],
    "lmdb": [_FileFunction("open", 0, "path", handlers.open_lmdb)],
}
