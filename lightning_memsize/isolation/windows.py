"""This module has Windows' protection against writes, and its way to end a child together with its parent.

A process of low integrity may write only to what is labelled low, and an object without a label counts as medium.
Any process may lower its own level, as those in Chromium's sandbox do, and none can raise it again.
"""

import ctypes
import subprocess
import sys
from contextlib import ExitStack
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

# A mandatory label that files and folders inherit, with the policy "no write up" and the level "low".
_LOW_LABEL = "S:(ML;OICI;NW;;;LW)"
_LOW_SID = "S-1-16-4096"
_SDDL_REVISION_1 = 1  # sddl.h
_SE_FILE_OBJECT = 1  # accctrl.h
# The rest are from winnt.h.
_LABEL_SECURITY_INFORMATION = 0x10
_TOKEN_ADJUST_DEFAULT = 0x80
_TOKEN_INTEGRITY_LEVEL = 25
_SE_GROUP_INTEGRITY = 0x20
_PROCESS_TERMINATE = 0x1
_PROCESS_SET_QUOTA = 0x100
_JOB_OBJECT_EXTENDED_LIMIT_INFORMATION = 9
_JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE = 0x2000


class _TokenMandatoryLabel(ctypes.Structure):
    """The struct TOKEN_MANDATORY_LABEL of winnt.h."""

    _fields_ = (("Sid", c_void_p), ("Attributes", c_uint32))


class _BasicLimits(ctypes.Structure):
    """The struct JOBOBJECT_BASIC_LIMIT_INFORMATION of winnt.h."""

    _fields_ = (
        ("PerProcessUserTimeLimit", c_int64),
        ("PerJobUserTimeLimit", c_int64),
        ("LimitFlags", c_uint32),
        ("MinimumWorkingSetSize", c_size_t),
        ("MaximumWorkingSetSize", c_size_t),
        ("ActiveProcessLimit", c_uint32),
        ("Affinity", c_size_t),
        ("PriorityClass", c_uint32),
        ("SchedulingClass", c_uint32),
    )


class _ExtendedLimits(ctypes.Structure):
    """The struct JOBOBJECT_EXTENDED_LIMIT_INFORMATION of winnt.h."""

    _fields_ = (
        ("BasicLimitInformation", _BasicLimits),
        ("IoInfo", c_uint64 * 6),
        ("ProcessMemoryLimit", c_size_t),
        ("JobMemoryLimit", c_size_t),
        ("PeakProcessMemoryUsed", c_size_t),
        ("PeakJobMemoryUsed", c_size_t),
    )


def forbid_writes(scratch: str) -> None:
    """Deny this process and its children writes outside `scratch`, by lowering its integrity level.

    Handles that are open already stay writable, and so do the few folders that Windows labels low, such as LocalLow,
    and drives that keep no labels, such as FAT ones and network shares. The network stays open.

    Raises:
        OSError: If the folder cannot be labelled, or the level cannot be lowered.
    """
    _label_low(scratch)
    _lower_own_level()


def kill_with_this_process(child: subprocess.Popen[Any]) -> ExitStack:
    """Have Windows kill a child, and the processes that it starts from now on, when this process ends.

    The child is put in a job object that kills its members when its last handle is closed. Only this process has one.

    Returns:
        An object whose `close()` closes that handle, and so kills the processes at once.

    Raises:
        OSError: If the child cannot be put in a job object.
    """
    kernel = _library("kernel32")
    kernel.CreateJobObjectW.restype = c_void_p
    kernel.OpenProcess.restype = c_void_p
    with ExitStack() as stack:
        job = c_void_p(_checked(kernel.CreateJobObjectW(None, None)))
        stack.callback(kernel.CloseHandle, job)
        limits = _ExtendedLimits()
        limits.BasicLimitInformation.LimitFlags = _JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        size_bytes = ctypes.sizeof(limits)
        _checked(kernel.SetInformationJobObject(job, _JOB_OBJECT_EXTENDED_LIMIT_INFORMATION, byref(limits), size_bytes))
        rights_to_assign = _PROCESS_SET_QUOTA | _PROCESS_TERMINATE
        process = c_void_p(_checked(kernel.OpenProcess(rights_to_assign, False, child.pid)))
        try:
            _checked(kernel.AssignProcessToJobObject(job, process))
        finally:
            kernel.CloseHandle(process)
        return stack.pop_all()


def _label_low(folder: str) -> None:
    """Label a folder and all that is in it as low, so that a process of low integrity may write there."""
    kernel = _library("kernel32")
    security = _library("advapi32")
    descriptor = c_void_p()
    parse_descriptor = security.ConvertStringSecurityDescriptorToSecurityDescriptorW
    _checked(parse_descriptor(_LOW_LABEL, _SDDL_REVISION_1, byref(descriptor), None))
    try:
        label = c_void_p()
        is_present = c_int32()
        is_defaulted = c_int32()
        _checked(security.GetSecurityDescriptorSacl(descriptor, byref(is_present), byref(label), byref(is_defaulted)))
        # This function returns its error, and also labels what the folder holds already.
        error_code = security.SetNamedSecurityInfoW(
            folder, _SE_FILE_OBJECT, _LABEL_SECURITY_INFORMATION, None, None, None, label
        )
        if error_code != 0:
            raise OSError(f"Windows error {error_code} while labelling {folder}")
    finally:
        kernel.LocalFree(descriptor)


def _lower_own_level() -> None:
    """Set the integrity level in this process's access token to low."""
    kernel = _library("kernel32")
    security = _library("advapi32")
    kernel.GetCurrentProcess.restype = c_void_p
    with ExitStack() as stack:
        this_process = c_void_p(kernel.GetCurrentProcess())
        token = c_void_p()
        _checked(security.OpenProcessToken(this_process, _TOKEN_ADJUST_DEFAULT, byref(token)))
        stack.callback(kernel.CloseHandle, token)
        sid = c_void_p()
        _checked(security.ConvertStringSidToSidW(_LOW_SID, byref(sid)))
        stack.callback(kernel.LocalFree, sid)
        label = _TokenMandatoryLabel(sid, _SE_GROUP_INTEGRITY)
        size_bytes = ctypes.sizeof(label) + security.GetLengthSid(sid)
        _checked(security.SetTokenInformation(token, _TOKEN_INTEGRITY_LEVEL, byref(label), size_bytes))


def _library(name: str) -> Any:
    """Load a private instance of a system library, so that the result types set on it reach nobody else."""
    if sys.platform == "win32":
        return ctypes.WinDLL(name, use_last_error=True)
    raise OSError(f"{name} exists only on Windows")


def _checked(result: Any) -> Any:
    """Return a call's result, or raise its error if the result is false or a null handle."""
    if sys.platform == "win32" and not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
