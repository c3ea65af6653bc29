"""Each test fails when Python changes a private name in _compat/python.py."""

import os
import subprocess
import sys

from lightning_memsize._compat.python import FILE_FUNCTION_HOLDERS, kept_file_functions, windows_copy


def test_the_places_where_python_keeps_file_functions_are_found():
    replaced = {os.unlink: "unlink", os.scandir: "scandir"}
    places = list(kept_file_functions(lambda value: replaced.get(value, value) if callable(value) else value))
    # Windows itself deletes a temporary file, where Python before 3.12 has no other way.
    if sys.platform != "win32" or sys.version_info >= (3, 12):
        assert any(name == "__defaults__" and "unlink" in value for _, name, value in places)
    if sys.version_info[:2] in ((3, 10), (3, 13)):
        assert "scandir" in [name for _, name, _ in places]


def test_copy2_has_a_system_call_of_its_own_only_on_windows():
    assert hasattr(*windows_copy()) == (sys.platform == "win32" and sys.version_info >= (3, 12))


HOLDERS = """
import bz2, codecs, dbm.dumb, fileinput, glob, gzip, io, logging.handlers, lzma, os, pathlib, shelve, shutil, sys
import tarfile, tempfile, tokenize, wave, zipfile
functions = [open, io.FileIO, os.open, os.stat, os.listdir, os.scandir, os.mkdir, os.unlink, os.rename, os.replace]
for name, module in list(sys.modules.items()):
    if any(value is function for value in vars(module).values() for function in functions):
        print(name)
"""


def test_no_other_module_for_files_in_the_standard_library_keeps_a_file_function():
    holders = subprocess.check_output([sys.executable, "-S", "-c", HOLDERS], text=True).split()
    assert "tarfile" in holders
    assert set(holders) <= {"builtins", "os", *FILE_FUNCTION_HOLDERS}
