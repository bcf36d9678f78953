"""Runs in a pod, on the image's Python. The first argument names the function.

A node logs all that a container's first process writes, and nothing of an exec. So the worker makes an exec in a
second container, the door, which hands its stdin and stdout to the sandbox's first process.
"""

import os
import socket
import sys
import time

ADDRESS = "\0plugbox"
MEMORY_EVENTS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


def prepare(*folders: str) -> None:
    for folder in folders:
        os.makedirs(folder, exist_ok=True)
        os.chmod(folder, 0o755)


def receive(patience: str) -> None:
    """Take the stream, and run what it brings. Both callers stay connected, and so learn of the sandbox's end."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(ADDRESS)
        listener.listen()
        listener.settimeout(float(patience))
        for _ in range(2):
            caller = listener.accept()[0]
            if stream := socket.recv_fds(caller, 1, 2)[1]:
                for number, descriptor in enumerate(stream):
                    os.dup2(descriptor, number)
                    os.close(descriptor)
            else:
                events = [os.open(path, os.O_RDONLY) for path in MEMORY_EVENTS if os.path.exists(path)]
                socket.send_fds(caller, [b"."], events)
                for descriptor in events:
                    os.close(descriptor)
            caller.detach()
    proceed()


def proceed() -> None:
    exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline() or 0)), globals())


def describe() -> None:
    import json

    print(json.dumps([os.uname().machine, sys.executable, dict(os.environ)]), flush=True)


def reach(address: str, port: int, seconds: float) -> None:
    """Say whether a connection succeeds. There are several tries, so that one lost packet does not look like a rule."""
    reached = False
    for _ in range(3):
        try:
            socket.create_connection((address, port), seconds / 3).close()
        except OSError:
            continue
        reached = True
        break
    print("true" if reached else "false", flush=True)


def confirm(address: str, port: str) -> None:
    reach(address, int(port), 6)


def keep_door(patience: str) -> None:
    """Keep the sandbox's memory events open as descriptor 9, where an exec can read them from outside the sandbox."""
    sandbox = _call(patience)
    sandbox.send(b".")
    for descriptor in socket.recv_fds(sandbox, 1, 1)[1]:
        os.dup2(descriptor, 9)
    _outlast(sandbox)


def hand_over(patience: str) -> None:
    sandbox = _call(patience)
    socket.send_fds(sandbox, [b"."], [0, 1])
    _outlast(sandbox)


def _call(patience: str) -> socket.socket:
    deadline, sandbox = time.monotonic() + float(patience), socket.socket(socket.AF_UNIX)
    while sandbox.connect_ex(ADDRESS):
        if time.monotonic() > deadline:
            sys.exit("the sandbox's container never started")
        time.sleep(0.02)
    return sandbox


def _outlast(sandbox: socket.socket) -> None:
    """`cat` waits in far less memory than Python."""
    os.dup2(sandbox.fileno(), 0)
    os.execvp("cat", ["cat"])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
