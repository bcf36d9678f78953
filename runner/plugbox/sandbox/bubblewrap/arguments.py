"""What a bubblewrap sandbox sees of the machine."""

import os
from collections.abc import Callable, Mapping

from plugbox.sandbox import layout
from plugbox.sandbox.backend import LOCALTIME, time_zone
from plugbox.sandbox.bubblewrap.toolchains import SYSTEM, Toolchains, inside
from plugbox.sandbox.wrappers import WRAPPERS

#: Holds a link to each toolchain's commands, and comes first on PATH.
BIN = "/opt/plugbox/bin"

# What programs need of /etc. The rest, with its keys and tokens, stays hidden.
_ETC = (
    *("alternatives", "ld.so.cache", "timezone", "os-release", "services", "protocols", "mime.types", "fonts"),
    *("ssl/certs", "ssl/cert.pem", "ssl/ca-bundle.pem", "ssl/openssl.cnf", "ca-certificates/extracted"),
    *("pki/ca-trust/extracted", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "crypto-policies"),
    "chromium",
)
# Global npm, pip and git settings of tools that were installed under /usr.
_HIDDEN = ("/usr/etc", "/usr/local/etc")
_FILES = {
    "/etc/passwd": f"plugbox:x:{layout.UID}:{layout.UID}::{layout.HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    "/etc/group": f"plugbox:x:{layout.UID}:\nnogroup:x:65534:\n",
    "/etc/hosts": "127.0.0.1 localhost plugbox\n::1 localhost\n",
    "/etc/nsswitch.conf": "hosts: files dns\n",
    "/etc/resolv.conf": f"nameserver {layout.RESOLVER}\n",
    # Of the sandbox's own network namespace. It lets the gate answer on ports 53, 80 and 443.
    "/proc/sys/net/ipv4/ip_unprivileged_port_start": "0",
    # Of the sandbox's own user namespace. All sandboxes of one uid draw on one allowance, often of 128.
    "/proc/sys/user/max_inotify_instances": "32",
}

ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--uid", str(layout.UID), "--gid", str(layout.UID), "--hostname", "plugbox"),
    *("--cap-drop", "ALL", "--new-session", "--as-pid-1", "--chdir", "/"),
)


def file_system(tools: Toolchains, sources: Mapping[str, str], home: str, data: Callable[[bytes], str]) -> list[str]:
    """All but the two lasting folders. `sources` maps a path to where bubblewrap finds it, if that differs."""
    arguments = ["--proc", "/proc", "--proc", layout.ALL_PROCESSES, "--dev", "/dev"]
    for path in ("/tmp", layout.SCRATCH, layout.VIEWS):
        arguments += ["--tmpfs", path]
    for path in SYSTEM:
        if os.path.islink(path):
            arguments += ["--symlink", os.readlink(path), path]
        elif os.path.isdir(path):
            arguments += ["--ro-bind", path, path]
    java = [name for name in os.listdir("/etc") if name.startswith("java")]
    for name in (*_ETC, *java):
        if os.path.exists(path := f"/etc/{name}"):
            arguments += ["--ro-bind", path, path]
    if os.path.isfile(zone := f"/usr/share/zoneinfo/{time_zone()}"):  # Runtimes take the zone's name from the link.
        arguments += ["--symlink", zone, LOCALTIME]
    else:
        arguments += ["--ro-bind-try", LOCALTIME, LOCALTIME]
    for path in tools.paths:
        arguments += ["--ro-bind", sources.get(path, path), path]
    for path in (*filter(os.path.isdir, _HIDDEN), *([home] if inside(home, [*SYSTEM, *tools.paths]) else [])):
        arguments += ["--tmpfs", path, "--remount-ro", path]
    for name, file in tools.commands.items():
        arguments += ["--symlink", file, f"{BIN}/{name}"]
    for link, target in tools.links:
        arguments += ["--symlink", target, link]
    for path, text in _FILES.items():
        arguments += ["--file", data(text.encode()), path]
    for program, path, text in WRAPPERS:
        if program in tools.commands and not inside(path, tools.paths):
            arguments += ["--perms", "0755", "--file", data(text.encode()), path]
    return arguments


def memory_limit(limit: int, cgroup: str, data: Callable[[bytes], str]) -> list[str]:
    """Plain files where runtimes such as Node look for their cgroup's limit, by which they size their heaps."""
    arguments = []
    for name in ("memory.max", "memory.high", "memory/memory.limit_in_bytes", "memory/memory.soft_limit_in_bytes"):
        arguments += ["--file", data(b"%d\n" % limit), f"/sys/fs/cgroup/{name}"]
    # Under v2 the guest moves after its namespace was made, so its path there is `/../NAME` or `/NAME`.
    for folder in ("/sys/fs", "/sys/fs/cgroup"):
        arguments += ["--symlink", "/sys/fs/cgroup", f"{folder}/{cgroup}"]
    return arguments
