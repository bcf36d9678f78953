"""A program that changes a running sandbox from outside: its mounts, and its routes. `views.py` starts it.

It needs no privilege: whoever made a user namespace has every capability on entering it. The sandbox's own processes
have none, and never see this one. It imports nothing once it has entered a sandbox, and follows no link in there.

Its arguments are an action, the descriptor of a namespace, the mount point or network, and the action's own.
"""

import _socket
import ctypes
import fcntl
import os
import struct
import sys

_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWNET, _NS_GET_USERNS = 0x20000, 0x10000000, 0x40000000, 0xB701
_OPEN_TREE, _MOVE_MOUNT = 428, 429
_OPEN_TREE_CLONE, _AT_EMPTY_PATH, _MOVE_MOUNT_BY_DESCRIPTORS = 1, 0x1000, 0x44
_MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REMOUNT, _MNT_DETACH = 2, 4, 8, 32, 2
# From linux/rtnetlink.h: a request's header, the route, and its attributes RTA_DST and RTA_OIF.
_ROUTE_REQUEST, _NEW_ROUTE, _CREATE_OR_REPLACE_AND_ANSWER = struct.Struct("=IHH8x BBxx4s4x HH4s HHI"), 24, 0x505
_LOCAL_ROUTE = bytes([255, 4, 254, 2])  # RT_TABLE_LOCAL, RTPROT_STATIC, RT_SCOPE_HOST, RTN_LOCAL
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _become_owner(namespace: int) -> None:
    """Enter the user namespace that owns another namespace, as the one user that it maps."""
    if not os.geteuid():
        os.setgroups([])
    _checked(_libc.setns(fcntl.ioctl(namespace, _NS_GET_USERNS), _CLONE_NEWUSER))
    with open("/proc/self/uid_map", "rb") as users, open("/proc/self/gid_map", "rb") as groups:
        uid, gid = int(users.read().split()[0]), int(groups.read().split()[0])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def _enter(namespace: int) -> None:
    _checked(_libc.setns(namespace, _CLONE_NEWNS))


def _folder(path: str) -> int:
    """Open a folder of the sandbox, and make it if it is missing."""
    folder = os.open("/", os.O_PATH)
    for name in path.strip("/").split("/"):
        if not os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False):
            _libc.mkdirat(folder, os.fsencode(name), 0o755)  # Another mounter may be making it too.
        folder = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
    return folder


def _clone(folder: int) -> int:
    """A mount of the folder that is attached nowhere yet, and so can be taken to another namespace."""
    return _checked(_libc.syscall(_OPEN_TREE, folder, b"", _OPEN_TREE_CLONE | _AT_EMPTY_PATH))


def _attach(mount: int, path: str) -> None:
    _checked(_libc.syscall(_MOVE_MOUNT, mount, b"", _folder(path), b"", _MOVE_MOUNT_BY_DESCRIPTORS))


def bind(namespace: int, _: str, folder: str) -> int:
    """A second mount of a folder that the sandbox has."""
    _become_owner(namespace)
    _enter(namespace)
    return _clone(_folder(folder))


def overlay(namespace: int, _: str, install: str, changes: str, work: str) -> int:
    """A new overlay. `install` is a folder of the host, and the other two are the sandbox's."""
    os.chdir(install)
    _become_owner(namespace)
    _checked(_libc.unshare(_CLONE_NEWNS))
    lower = _clone(os.open(".", os.O_PATH))
    _enter(namespace)
    _checked(_libc.unshare(_CLONE_NEWNS))  # The install itself is writable, so only this private copy ever has it.
    _attach(lower, "/tmp")
    _folder(work)
    os.fchdir(_folder(changes))
    options = os.fsencode(f"lowerdir=/tmp,upperdir=.,workdir={work},userxattr,index=off")
    _checked(_libc.mount(b"overlay", b"/tmp", b"overlay", _MS_NOSUID | _MS_NODEV, options))
    return _clone(_folder("/tmp"))


def join(namespace: int, root: str, other: str) -> int:
    """The overlay that another sandbox has. A process cannot leave a user namespace, so a child fetches it."""
    here, there = _socket.socketpair()
    if not os.fork():
        mount = bind(int(other), root, root).to_bytes(4, sys.byteorder)
        there.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, mount)])
        os._exit(0)
    there.close()
    passed = here.recvmsg(1, _socket.CMSG_LEN(4))[1]
    os.wait()
    if not passed:
        raise OSError("the other sandbox's view cannot be reached")
    _become_owner(namespace)
    return int.from_bytes(passed[0][2], sys.byteorder)


def hide(namespace: int, proc: str) -> None:
    """Let each process see in `proc` only those that it may inspect, which under Landlock are its own."""
    _become_owner(namespace)
    _enter(namespace)
    flags = _MS_REMOUNT | _MS_NOSUID | _MS_NODEV | _MS_NOEXEC
    _checked(_libc.mount(None, proc.encode(), None, flags, b"hidepid=ptraceable"))


def route(namespace: int, network: str) -> None:
    """Do as `ip route replace local NETWORK dev lo`, in a network namespace."""
    address, length = network.split("/")
    _become_owner(namespace)
    _checked(_libc.setns(namespace, _CLONE_NEWNET))
    kernel = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, _socket.NETLINK_ROUTE)
    header = _ROUTE_REQUEST.size, _NEW_ROUTE, _CREATE_OR_REPLACE_AND_ANSWER
    destination, device = (8, 1, _socket.inet_aton(address)), (8, 4, _socket.if_nametoindex("lo"))
    kernel.send(_ROUTE_REQUEST.pack(*header, _socket.AF_INET, int(length), _LOCAL_ROUTE, *destination, *device))
    if error := -struct.unpack_from("=16xi", kernel.recv(4096))[0]:
        raise OSError(error, os.strerror(error))


def main(action: str, descriptor: str, root: str, *arguments: str) -> None:
    if (mount := globals()[action](namespace := int(descriptor), root, *arguments)) is not None:
        _enter(namespace)
        os.fchdir(_folder(root))
        _libc.umount2(b".", _MNT_DETACH)  # An earlier version, if there is one.
        _attach(mount, root)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BaseException as error:
        os.write(2, repr(error).encode())
        os._exit(1)
    os._exit(0)
