"""The system calls that a sandbox may not make, as a classic BPF program."""

import struct
from collections.abc import Iterable
from functools import cache

from plugbox.errors import SandboxError

MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

# Each call's number on x86_64 and on aarch64, from the kernel's unistd headers.
Call = tuple[int | None, int | None]
# fmt: off
_FORBIDDEN: dict[str, Call] = {
    # Mounts and namespaces
    "mount": (165, 40), "umount2": (166, 39), "pivot_root": (155, 41), "chroot": (161, 51), "setns": (308, 268),
    "open_tree": (428, 428), "move_mount": (429, 429), "fsopen": (430, 430), "fsconfig": (431, 431),
    "fsmount": (432, 432), "fspick": (433, 433), "mount_setattr": (442, 442), "open_by_handle_at": (304, 265),
    # Other processes' memory and descriptors
    "ptrace": (101, 117), "process_vm_readv": (310, 270), "process_vm_writev": (311, 271), "kcmp": (312, 272),
    "pidfd_getfd": (438, 438),
    # Not namespaced, or a frequent way into the kernel
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219), "bpf": (321, 280), "syslog": (103, 116),
    "perf_event_open": (298, 241), "userfaultfd": (323, 282), "fanotify_init": (300, 262),
    "modify_ldt": (154, None), "uselib": (134, None),
    # Running the machine
    "kexec_load": (246, 104), "kexec_file_load": (320, 294), "init_module": (175, 105), "finit_module": (313, 273),
    "delete_module": (176, 106), "reboot": (169, 142), "swapon": (167, 224), "swapoff": (168, 225),
    "acct": (163, 89), "quotactl": (179, 60), "quotactl_fd": (443, 443), "iopl": (172, None), "ioperm": (173, None),
}
# A filter cannot see what these do. Programs fall back to older calls when told that they do not exist.
_ABSENT: dict[str, Call] = {
    "clone3": (435, 435),
    "io_uring_setup": (425, 425), "io_uring_enter": (426, 426), "io_uring_register": (427, 427),
}
# Calls that give a file its mode, with the position of that argument.
_CHANGES_MODE: dict[str, tuple[Call, int]] = {
    "chmod": ((90, None), 1), "fchmod": ((91, 52), 1), "fchmodat": ((268, 53), 2), "fchmodat2": ((452, 452), 2),
}
_CREATES_FILE: dict[str, tuple[Call, int]] = {
    "open": ((2, None), 2), "creat": ((85, None), 1), "openat": ((257, 56), 3),
    "mknod": ((133, None), 1), "mknodat": ((259, 33), 2),
}
# A filter cannot see the mode in `openat2`, but the kernel clears set-id bits when the new file is written. It spares
# only set-gid without execution, which an ACL could then turn into a program.
_SETS_ATTRIBUTE: dict[str, Call] = {"setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7)}
# fmt: on
_CLONE, _UNSHARE, _IOCTL, _SET_AFFINITY = (56, 220), (272, 97), (16, 29), (203, 122)
_SOCKET, _SOCKETPAIR = (41, 198), (53, 199)
#: `fchmodat2`. Later calls have not been reviewed; this also shuts out the x32 numbers.
_LAST_KNOWN = 452

_NEW_NAMESPACES = 0x7E020000
_SET_UID, _SET_ID_BITS = 0o4000, 0o6000
_TERMINAL_INPUT = (0x5412, 0x541C)  # TIOCSTI, TIOCLINUX
# Others are left out because no network namespace confines AF_VSOCK, and the rare families are full of bugs.
_FAMILIES = (1, 2, 10, 16)  # AF_UNIX, AF_INET, AF_INET6, AF_NETLINK
# Linux's numbers, since a worker that starts containers may run on another system.
_EPERM, _ENOSYS, _EOPNOTSUPP, _EAFNOSUPPORT = 1, 38, 95, 97

LOAD, IF_EQUAL, _IF_GREATER, IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
ALLOW, ERRNO, _KILL = 0x7FFF0000, 0x00050000, 0x80000000
Instruction = tuple[int, int, int, int]


def verdict(value: int) -> Instruction:
    return (_RETURN, 0, 0, value)


def by_argument(index: int, test: int, values: tuple[int, ...], match: int, otherwise: int) -> list[Instruction]:
    tests = [(test, len(values) - position, 0, value) for position, value in enumerate(values)]
    return [(LOAD, 0, 0, 16 + 8 * index), *tests, verdict(otherwise), verdict(match)]


@cache
def program(machine: str, *, shares_files: bool, pins_cpus: bool, allows_set_gid: bool = False) -> bytes:
    """The sandbox's filter.

    With `shares_files`, no set-id program can be made, except by `chmod g+s` with `allows_set_gid`.
    With `pins_cpus`, changing the affinity has no effect.
    """
    if machine not in MACHINES:
        raise SandboxError(f"Plugbox has no seccomp filter for {machine}; it needs x86_64 or aarch64.")
    denied, absent = ERRNO | _EPERM, ERRNO | _ENOSYS
    families = by_argument(0, IF_EQUAL, _FAMILIES, ALLOW, ERRNO | _EAFNOSUPPORT)
    namespaces = by_argument(0, IF_ANY_BIT, (_NEW_NAMESPACES,), denied, ALLOW)
    rules: list[tuple[Call, list[Instruction]]] = [
        (_IOCTL, by_argument(1, IF_EQUAL, _TERMINAL_INPUT, denied, ALLOW)),
        (_CLONE, namespaces),
        (_UNSHARE, namespaces),
        (_SOCKET, families),
        (_SOCKETPAIR, families),
    ]
    if shares_files:
        for calls, bits in (_CREATES_FILE, _SET_ID_BITS), (_CHANGES_MODE, _SET_UID if allows_set_gid else _SET_ID_BITS):
            rules += [(call, by_argument(index, IF_ANY_BIT, (bits,), denied, ALLOW)) for call, index in calls.values()]
        rules += [(call, [verdict(ERRNO | _EOPNOTSUPP)]) for call in _SETS_ATTRIBUTE.values()]
    if pins_cpus:
        rules.append((_SET_AFFINITY, [verdict(ERRNO)]))
    rules += [(call, [verdict(denied)]) for call in _FORBIDDEN.values()]
    rules += [(call, [verdict(absent)]) for call in _ABSENT.values()]
    return assemble(machine, rules)


def assemble(machine: str, rules: Iterable[tuple[Call, list[Instruction]]]) -> bytes:
    """A filter that runs each call's instructions, and allows the other calls."""
    column, architecture = MACHINES[machine]
    code = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, architecture), verdict(_KILL)]
    code += [(LOAD, 0, 0, 0), (_IF_GREATER, 0, 1, _LAST_KNOWN), verdict(ERRNO | _ENOSYS)]
    for call, body in rules:
        if (number := call[column]) is not None:
            code += [(IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*code, verdict(ALLOW)])
