"""This package redirects a sealed process's file operations, so that code can save files and read them back.

The redirection protects nothing: the operating system does that (see `isolation/seal.py`). Without the redirection,
every write would fail, and ordinary code that saves a checkpoint or a log would stop there.

Each module builds on those before it:

- `disk.py` calls the real, unpatched functions of `os`.
- `lookup.py` resolves a path in the layers of changes that lie over the real file system.
- `overlay.py` changes files by copy-on-write, into the top layer.
- `replacements.py` patches a function under all of its names, and `scandir.py` imitates the result of `os.scandir`.
- `native_calls.py`, `native_handlers.py` and `native_libraries.py` cover libraries that open files from C.
- `redirection.py` is the entry point. It patches `open` and the functions of `os` to use the overlay.
"""
