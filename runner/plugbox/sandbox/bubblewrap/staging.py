"""Lets a root worker hand folders to a bubblewrap that is no longer root.

bubblewrap runs as the sandbox's unprivileged uid, which cannot walk through `/root` or the state folder. So the
thread that starts it takes a mount namespace of its own, and shows each folder under a path that is open to it.
"""

import ctypes
import os
import struct
import subprocess
from collections.abc import Collection, Sequence
from contextlib import ExitStack

from plugbox.errors import SandboxError
from plugbox.sandbox.bubblewrap.workspace import open_without_links

#: The mount covers this folder for the thread, so it must be one that holds no code and no data.
_STAGE = "/dev/pts"
_CLONE_FS, _CLONE_NEWNS = 0x200, 0x20000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _AT_EMPTY_PATH, _MOUNT_ATTR_IDMAP = 1, 4, 0x1000, 0x100000
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def stage(paths: Sequence[str], users_folders: Collection[str], uid: int) -> dict[str, str]:
    """Map each path to where bubblewrap finds it. Only a thread that ends afterwards may call this."""
    with ExitStack() as stack:
        try:
            _checked(_libc.unshare(_CLONE_FS | _CLONE_NEWNS))
            _checked(_libc.mount(None, b"/", None, _MS_REC | _MS_SLAVE, None))
        except OSError as error:
            raise SandboxError(
                f"Root may not make a mount namespace here ({error.strerror}); run Plugbox as an ordinary user, "
                "or use --sandbox docker."
            ) from None
        sources = {}
        for path in {*paths, *users_folders}:
            sources[path] = open_without_links(path) if path in users_folders else os.open(path, os.O_PATH)
            stack.callback(os.close, sources[path])
        _checked(_libc.mount(b"tmpfs", _STAGE.encode(), b"tmpfs", 0, b"mode=755"))
        staged = {path: f"{_STAGE}/{index}" for index, path in enumerate(sources)}
        for path, fd in sources.items():
            source, target = f"/proc/self/fd/{fd}", staged[path]
            (os.mkdir if os.path.isdir(source) else os.mknod)(target)
            if path in users_folders:
                _mount_as_owner(fd, path, target, uid)
            else:
                _checked(_libc.mount(source.encode(), target.encode(), None, _MS_BIND | _MS_REC, None))
        return staged


def _mount_as_owner(folder: int, name: str, target: str, uid: int) -> None:
    """Mount so that the sandbox's uid stands for the folder's owner: what it makes there belongs to that user."""
    owner = os.fstat(folder)
    holder = subprocess.Popen(["unshare", "--user", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    with holder, ExitStack() as stack:
        assert holder.stdin and holder.stdout
        try:
            holder.stdin.write(b".")
            holder.stdout.read(1)  # The echo shows that the namespace exists.
            for file, theirs in (("uid_map", owner.st_uid), ("gid_map", owner.st_gid)):
                with open(f"/proc/{holder.pid}/{file}", "w") as mapping:
                    mapping.write(f"{theirs} {uid} 1")
            stack.callback(os.close, users := os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY))
            flags = _OPEN_TREE_CLONE | _AT_EMPTY_PATH | os.O_CLOEXEC
            stack.callback(os.close, tree := _checked(_libc.syscall(_OPEN_TREE, folder, b"", flags)))
            change = struct.pack("4Q", _MOUNT_ATTR_IDMAP, 0, 0, users)
            _checked(_libc.syscall(_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH, change, ctypes.c_size_t(len(change))))
            _checked(_libc.syscall(_MOVE_MOUNT, tree, b"", -1, target.encode(), _MOVE_MOUNT_F_EMPTY_PATH))
        except OSError as error:
            raise SandboxError(
                f"Root cannot share {name} with an unprivileged sandbox, since its file system takes no "
                f"id-mapped mount ({error.strerror}); run Plugbox as the folder's owner."
            ) from None
