"""A stand-in for Windows' low integrity level, which Wine does not have.

Without it a sealed process finds that it can still write, and rehearses no hook, so most tests would see only that.
`tests/wine.py` has each Python process import this file. It refuses only what Python itself reports to an audit hook,
and so says nothing about the real protection.
"""

import ctypes
import errno
import os
import sys

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# For each event, how many of its first arguments are paths that it changes.
CHANGED_PATHS = {"os.mkdir": 1, "os.rmdir": 1, "os.remove": 1, "os.rename": 2, "os.truncate": 1, "os.utime": 1}
writable_folder = None


def label_low(folder, *arguments):
    """Take the place of SetNamedSecurityInfoW, which in Wine 8 opens the folder with too few rights for a label."""
    global writable_folder
    writable_folder = os.path.normcase(folder)
    sys.addaudithook(refuse_writes)
    return 0


def refuse_writes(event, arguments):
    count = CHANGED_PATHS.get(event, 0)
    if event == "open" and arguments[2] & WRITING_FLAGS:
        # `open` reports its path even if an opener decides which file that is. The opener's own call is reported too.
        has_opener = sys._getframe(1).f_code.co_name in ("_open_file", "_open_raw_file")
        count = 0 if has_opener else 1
    for path in arguments[:count]:
        if not isinstance(path, int) and not is_writable(os.fsdecode(path)):
            raise PermissionError(errno.EACCES, "Access is denied", path)


def is_writable(path):
    whole_path = os.path.normcase(os.path.abspath(path))
    is_a_device = whole_path.startswith("\\\\.\\")
    return is_a_device or whole_path.removeprefix("\\\\?\\").startswith(writable_folder)


if os.environ.get("WINE_INTEGRITY"):
    ctypes.WinDLL.SetNamedSecurityInfoW = staticmethod(label_low)
