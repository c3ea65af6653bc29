"""This module applies a seccomp filter, with which a Linux process gives up system calls that Landlock leaves it.

A filter sees a call's numbers but not its paths, so it cannot tell the scratch folder from any other. Where there is
no Landlock it therefore refuses every change to a file, unless the call carries `ALLOW_TOKEN` as its directory
descriptor. Only the redirection of writes (`files/disk.py`) passes that descriptor. It does so with an absolute path
that it has chosen, beside which the kernel ignores the descriptor.

The constants are from include/uapi/linux/{seccomp,audit,bpf_common}.h and each processor's unistd.h.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from lightning_memsize.isolation.files.disk import WRITE_FLAGS
from lightning_memsize.isolation.linux import forbid_new_privileges, system_call

ALLOW_TOKEN = 0x7FFF5EA1
"""An arbitrary number that no real descriptor has, by which the filter recognises a call as our own."""

# The numbers of each call on x86-64 and on ARM64. The latter has only the newer form of some.
NUMBERS: dict[str, tuple[int, int | None]] = {
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "open_by_handle_at": (304, 265),
    "creat": (85, None),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "rmdir": (84, None),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "truncate": (76, 45),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "removexattrat": (466, 466),
    "flock": (73, 32),
    "fcntl": (72, 25),
    "socket": (41, 198),
    "connect": (42, 203),
    "bind": (49, 200),
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_send_signal": (424, 424),
    "pidfd_getfd": (438, 438),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "setpriority": (141, 140),
    "setsid": (112, 157),
    "setpgid": (109, 154),
    "shmget": (29, 194),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "semget": (64, 190),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "semctl": (66, 191),
    "msgget": (68, 186),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "msgctl": (71, 187),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    "mount": (165, 40),
    "umount2": (166, 39),
    "io_uring_setup": (425, 425),
    "seccomp": (317, 277),
}


class _Processor(NamedTuple):
    """A kind of processor whose system calls are known."""

    column: int
    """The position of the processor's numbers in `NUMBERS`."""
    audit_arch: int
    """The AUDIT_ARCH constant by which the kernel names the processor to a filter."""


_PROCESSORS = {
    "x86_64": _Processor(column=0, audit_arch=0xC000003E),
    "aarch64": _Processor(column=1, audit_arch=0xC00000B7),
}
# x86-64's x32 interface has the same AUDIT_ARCH, and numbers its calls from here.
_FIRST_X32_NUMBER = 0x40000000

# The actions that a filter can return. With `_RETURN_ERRNO`, the call is not made and gives the errno in the low bits.
_ALLOW = 0x7FFF0000
_RETURN_ERRNO = 0x00050000
_REFUSE = _RETURN_ERRNO | errno.EACCES
_NOT_IMPLEMENTED = _RETURN_ERRNO | errno.ENOSYS
# With errno 0, the call is not made and reports success. Tools that unpack or copy files then go on.
_SKIP = _RETURN_ERRNO

# The opcodes of classic BPF.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_JUMP_IF_ANY_BIT = 0x45
_RETURN = 0x06

# The layout of struct seccomp_data, which is a filter's input.
_NUMBER_OFFSET = 0
_PROCESSOR_OFFSET = 4
_ARGUMENTS_OFFSET = 16
_ARGUMENT_BYTES = 8

# The arguments of the system call `seccomp`.
_SET_MODE_FILTER = 1
_ALL_THREADS = 1

# The commands of `fcntl` that lock a file: F_SETLK, F_SETLKW, F_OFD_SETLK and F_OFD_SETLKW.
_LOCK_COMMANDS = (6, 7, 37, 38)


class SyscallRule(NamedTuple):
    """What the filter does with one system call: `action`, unless one of three conditions lets the call go ahead.

    Each condition names an argument of the call by its position, and is None if the rule does not have it.
    """

    name: str
    action: int
    token_argument: int | None = None
    """The call goes ahead if this argument is `ALLOW_TOKEN`."""
    open_flags_argument: int | None = None
    """The call goes ahead if this argument has none of the flags that open a file for writing."""
    command_argument: int | None = None
    """The call goes ahead if this argument is not a command that locks a file."""


def _rules(action: int, names: str, *, token_argument: int | None = None) -> list[SyscallRule]:
    """Return the same rule for each of several system calls, whose names are separated by spaces."""
    return [SyscallRule(name, action, token_argument) for name in names.split()]


FILES = [
    *_rules(_REFUSE, "creat mkdir mknod mknodat rmdir unlink rename link symlink open_by_handle_at bind"),
    SyscallRule("open", _REFUSE, open_flags_argument=1),
    SyscallRule("openat", _REFUSE, token_argument=0, open_flags_argument=2),
    # The flags of this call are behind a pointer, which a filter cannot follow.
    SyscallRule("openat2", _NOT_IMPLEMENTED),
    *_rules(_REFUSE, "mkdirat unlinkat renameat renameat2 linkat", token_argument=0),
    SyscallRule("symlinkat", _REFUSE, token_argument=1),
]
"""The rules against the changes to files that Landlock would refuse, for a kernel without Landlock."""

METADATA = [
    SyscallRule("truncate", _REFUSE),
    *_rules(_SKIP, "chmod fchmod chown fchown lchown fchownat utime utimes futimesat"),
    *_rules(_SKIP, "setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr removexattrat"),
    *_rules(_SKIP, "fchmodat fchmodat2 utimensat", token_argument=0),
]
"""The rules against changing a file's size by its path, or its mode, owner, times or extended attributes."""

OTHER_PROCESSES = [
    *_rules(_REFUSE, "ptrace process_vm_writev pidfd_getfd mount umount2 mq_open mq_unlink"),
    *_rules(_REFUSE, "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl"),
    # Requests on an io_uring would pass this filter unseen.
    SyscallRule("io_uring_setup", _NOT_IMPLEMENTED),
    # A process that left its group would not be killed with the group.
    SyscallRule("setsid", _SKIP),
    SyscallRule("setpgid", _SKIP, token_argument=2),
    SyscallRule("setpriority", _SKIP),
]
"""The rules against reaching other processes by any means but signals, and against leaving the process group."""

NETWORK = _rules(_REFUSE, "socket connect")
"""The rules against making a socket or a connection."""

LOCKS = [SyscallRule("flock", _SKIP), SyscallRule("fcntl", _SKIP, command_argument=1)]
"""The rules against taking or releasing a lock on a file, which other processes would see."""

SIGNALS = _rules(_SKIP, "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal")
"""The rules against sending any signal."""


def restrict(rules: list[SyscallRule]) -> None:
    """Apply these rules to every thread of this process and to all that it starts, or raise OSError."""
    instructions = list(_compile_filter(rules, _this_processor()))
    code = ctypes.create_string_buffer(b"".join(instructions))
    # This is a struct sock_fprog. It points into `code`, which must stay alive until the call has been made.
    program = struct.pack("@HP", len(instructions), ctypes.addressof(code))
    forbid_new_privileges()
    # The result is 0, or the id of a thread to which the filter could not be applied.
    result = system_call(_number_of("seccomp"), _SET_MODE_FILTER, _ALL_THREADS, program)
    if result != 0:
        raise OSError(errno.EBUSY, "another thread has a filter of its own")


def start_process_group() -> None:
    """Make this process the leader of a new process group, although the filter skips `setpgid` for other callers."""
    # `setpgid` has two arguments, so only the filter reads the third.
    system_call(_number_of("setpgid"), 0, 0, ALLOW_TOKEN)


def _this_processor() -> _Processor:
    machine = os.uname().machine
    if machine not in _PROCESSORS:
        raise OSError(errno.ENOSYS, f"the system calls of {machine} are not known")
    return _PROCESSORS[machine]


def _number_of(name: str) -> int:
    """Return this processor's number for a system call that both processors have."""
    number = NUMBERS[name][_this_processor().column]
    assert number is not None
    return number


def _compile_filter(rules: list[SyscallRule], processor: _Processor) -> Iterator[bytes]:
    """Yield the instructions, in classic BPF, of a filter with these rules.

    Each rule becomes a test of the call's number, followed by a body that always returns. With the single rule
    `SyscallRule("mkdirat", _REFUSE, token_argument=0)`, the part after the checks of the processor is:

        if the number is not that of mkdirat, skip 4 instructions
            load argument 0
            if that is not ALLOW_TOKEN, skip 1 instruction
            return _ALLOW
            return _REFUSE
        return _ALLOW
    """
    # The numbers mean other calls on another processor or in the x32 interface, so no such call is let through.
    yield _instruction(_LOAD, _PROCESSOR_OFFSET)
    yield _instruction(_JUMP_IF_EQUAL, processor.audit_arch, skip_if_true=1)
    yield _instruction(_RETURN, _NOT_IMPLEMENTED)
    yield _instruction(_LOAD, _NUMBER_OFFSET)
    yield _instruction(_JUMP_IF_AT_LEAST, _FIRST_X32_NUMBER, skip_if_false=1)
    yield _instruction(_RETURN, _NOT_IMPLEMENTED)
    for rule in rules:
        number = NUMBERS[rule.name][processor.column]
        if number is None:
            continue
        body = list(_compile_rule(rule))
        yield _instruction(_JUMP_IF_EQUAL, number, skip_if_false=len(body))
        yield from body
    yield _instruction(_RETURN, _ALLOW)


def _compile_rule(rule: SyscallRule) -> Iterator[bytes]:
    """Yield the body of a rule. Each condition ends in an instruction that allows the call, or jumps over that."""
    if rule.token_argument is not None:
        yield _load_argument(rule.token_argument)
        yield _instruction(_JUMP_IF_EQUAL, ALLOW_TOKEN, skip_if_false=1)
        yield _instruction(_RETURN, _ALLOW)
    if rule.open_flags_argument is not None:
        yield _load_argument(rule.open_flags_argument)
        yield _instruction(_JUMP_IF_ANY_BIT, WRITE_FLAGS, skip_if_true=1)
        yield _instruction(_RETURN, _ALLOW)
    if rule.command_argument is not None:
        yield _load_argument(rule.command_argument)
        for index, command in enumerate(_LOCK_COMMANDS):
            later_tests = len(_LOCK_COMMANDS) - index - 1
            yield _instruction(_JUMP_IF_EQUAL, command, skip_if_true=later_tests + 1)
        yield _instruction(_RETURN, _ALLOW)
    yield _instruction(_RETURN, rule.action)


def _load_argument(position: int) -> bytes:
    """Return the instruction that loads the lower half of an argument, which comes first on both processors."""
    return _instruction(_LOAD, _ARGUMENTS_OFFSET + _ARGUMENT_BYTES * position)


def _instruction(opcode: int, value: int, *, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    """Pack one instruction as a struct sock_filter. A jump says how many instructions to skip in either case."""
    return struct.pack("=HBBI", opcode, skip_if_true, skip_if_false, value)
