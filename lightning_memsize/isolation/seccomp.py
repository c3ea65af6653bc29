"""A seccomp filter, with which a Linux process gives up system calls. It covers what Landlock does not.

A filter sees a call's numbers but not its paths, so it cannot tell the scratch folder from any other. Where there is
no Landlock it therefore refuses every change to a file, unless the call carries `VETTED` as its directory descriptor.
Only the diversion of writes passes that, with an absolute path that it has chosen, beside which the kernel ignores it.

The constants are from include/uapi/linux/{seccomp,audit,bpf_common}.h and each processor's unistd.h.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from lightning_memsize.isolation.linux import forbid_new_privileges, system_call

VETTED = 0x7FFF5EA1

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
# Each processor's column in that table, and its AUDIT_ARCH.
_PROCESSORS = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_FIRST_X32_NUMBER = 0x40000000

_ALLOW = 0x7FFF0000
_ERROR = 0x00050000
_REFUSE = _ERROR | errno.EACCES
_UNKNOWN = _ERROR | errno.ENOSYS
# The call is not made, and reports success. Tools that unpack or copy files then go on.
_SKIP = _ERROR

_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_JUMP_IF_ANY_BIT = 0x45
_RETURN = 0x06
# Offsets in struct seccomp_data.
_NUMBER_OFFSET = 0
_PROCESSOR_OFFSET = 4
_ARGUMENTS_OFFSET = 16

_SET_MODE_FILTER = 1
_ALL_THREADS = 1
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# F_SETLK, F_SETLKW, F_OFD_SETLK and F_OFD_SETLKW.
_LOCKING = (6, 7, 37, 38)


class Rule(NamedTuple):
    """What becomes of one system call. The three conditions name an argument by its position."""

    name: str
    action: int
    unless_vetted: int | None = None
    """The call goes ahead if this argument is `VETTED`."""
    if_writing: int | None = None
    """The call goes ahead unless this argument has the flags that open a file for writing."""
    if_locking: int | None = None
    """The call goes ahead unless this argument is a command that locks a file."""


def _rules(action: int, names: str) -> list[Rule]:
    return [Rule(name, action) for name in names.split()]


FILES = [
    *_rules(_REFUSE, "creat mkdir mknod mknodat rmdir unlink rename link symlink open_by_handle_at bind"),
    Rule("open", _REFUSE, if_writing=1),
    Rule("openat", _REFUSE, unless_vetted=0, if_writing=2),
    Rule("openat2", _UNKNOWN),
    *(Rule(name, _REFUSE, unless_vetted=0) for name in ("mkdirat", "unlinkat", "renameat", "renameat2", "linkat")),
    Rule("symlinkat", _REFUSE, unless_vetted=1),
]
"""What Landlock would refuse, for a kernel without it."""
METADATA = [
    Rule("truncate", _REFUSE),
    *_rules(_SKIP, "chmod fchmod chown fchown lchown fchownat utime utimes futimesat"),
    *_rules(_SKIP, "setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr removexattrat"),
    *(Rule(name, _SKIP, unless_vetted=0) for name in ("fchmodat", "fchmodat2", "utimensat")),
]
OTHER_PROCESSES = [
    *_rules(_REFUSE, "ptrace process_vm_writev pidfd_getfd mount umount2 mq_open mq_unlink"),
    *_rules(_REFUSE, "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl"),
    # Requests on its ring would pass this filter unseen.
    Rule("io_uring_setup", _UNKNOWN),
    # A process that left the group would outlive it.
    Rule("setsid", _SKIP),
    Rule("setpgid", _SKIP, unless_vetted=2),
    Rule("setpriority", _SKIP),
]
NETWORK = _rules(_REFUSE, "socket connect")
LOCKS = [Rule("flock", _SKIP), Rule("fcntl", _SKIP, if_locking=1)]
SIGNALS = _rules(_SKIP, "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal")


def restrict(rules: list[Rule]) -> None:
    """Apply these rules to every thread of this process and to all that it starts, or raise OSError."""
    column, processor = _this_processor()
    instructions = list(_program(rules, column, processor))
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = struct.pack("@HP", len(instructions), ctypes.addressof(code))
    forbid_new_privileges()
    if system_call(_number_of("seccomp"), _SET_MODE_FILTER, _ALL_THREADS, program):
        raise OSError(errno.EBUSY, "another thread has a filter of its own")


def lead_a_group() -> None:
    """Start a process group under the filter. `setpgid` has two arguments, so only the filter reads a third."""
    system_call(_number_of("setpgid"), 0, 0, VETTED)


def _this_processor() -> tuple[int, int]:
    machine = os.uname().machine
    if machine not in _PROCESSORS:
        raise OSError(errno.ENOSYS, f"the system calls of {machine} are not known")
    return _PROCESSORS[machine]


def _number_of(name: str) -> int:
    column, _ = _this_processor()
    number = NUMBERS[name][column]
    assert number is not None
    return number


def _program(rules: list[Rule], column: int, processor: int) -> Iterator[bytes]:
    """Compile the rules to classic BPF: a test of the call's number for each, with its body after it."""
    yield _instruction(_LOAD, _PROCESSOR_OFFSET)
    yield _instruction(_JUMP_IF_EQUAL, processor, if_true=1)
    yield _instruction(_RETURN, _UNKNOWN)
    yield _instruction(_LOAD, _NUMBER_OFFSET)
    yield _instruction(_JUMP_IF_AT_LEAST, _FIRST_X32_NUMBER, if_false=1)
    yield _instruction(_RETURN, _UNKNOWN)
    for rule in rules:
        number = NUMBERS[rule.name][column]
        if number is not None:
            body = list(_body(rule))
            yield _instruction(_JUMP_IF_EQUAL, number, if_false=len(body))
            yield from body
    yield _instruction(_RETURN, _ALLOW)


def _body(rule: Rule) -> Iterator[bytes]:
    """Each condition ends in an instruction that allows the call, and jumps over that if the rule applies."""
    if rule.unless_vetted is not None:
        yield _load_argument(rule.unless_vetted)
        yield _instruction(_JUMP_IF_EQUAL, VETTED, if_false=1)
        yield _instruction(_RETURN, _ALLOW)
    if rule.if_writing is not None:
        yield _load_argument(rule.if_writing)
        yield _instruction(_JUMP_IF_ANY_BIT, _WRITING, if_true=1)
        yield _instruction(_RETURN, _ALLOW)
    if rule.if_locking is not None:
        yield _load_argument(rule.if_locking)
        for position, command in enumerate(_LOCKING):
            yield _instruction(_JUMP_IF_EQUAL, command, if_true=len(_LOCKING) - position)
        yield _instruction(_RETURN, _ALLOW)
    yield _instruction(_RETURN, rule.action)


def _load_argument(position: int) -> bytes:
    """Load its lower half, which comes first on both processors."""
    return _instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * position)


def _instruction(code: int, value: int, *, if_true: int = 0, if_false: int = 0) -> bytes:
    """Pack a struct sock_filter. A jump says how many instructions to pass over."""
    return struct.pack("=HBBI", code, if_true, if_false, value)
