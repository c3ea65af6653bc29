import os
import sys

from lightning_memsize._compat.python import pathlib_functions


def test_only_the_oldest_pathlib_keeps_its_own_functions():
    kept = pathlib_functions()
    assert (kept is not None and kept.mkdir is os.mkdir) == (sys.version_info < (3, 11))
