"""What the bubblewrap back end needs of the machine, and the narrow fix for each lack."""

import os
import subprocess
from math import ceil
from pathlib import Path

from plugbox.errors import SandboxError
from plugbox.sandbox.backend import Check
from plugbox.sandbox.bubblewrap import ownership
from plugbox.sandbox.bubblewrap.cgroups import Hierarchy
from plugbox.sandbox.bubblewrap.launch import INSTALL, OUTDATED, find_bwrap
from plugbox.settings import Limits

_SCOPE = "For limits that the kernel holds, start Plugbox with `systemd-run --user --scope -p Delegate=yes plugbox …`."


def diagnose(limits: Limits, hierarchy: Hierarchy, storages: Path) -> list[Check]:
    try:
        bwrap = find_bwrap()
    except SandboxError:
        return [Check("bubblewrap", False, "not installed", f"Please {INSTALL}.")]
    version = subprocess.run([bwrap, "--version"], capture_output=True, text=True, timeout=10).stdout.strip()
    is_recent = b"--ro-bind-fd" in subprocess.run([bwrap, "--help"], capture_output=True, timeout=10).stdout
    probe = [bwrap, "--unshare-user", "--unshare-pid", "--unshare-net", "--ro-bind", "/", "/", "--proc", "/proc"]
    tried = subprocess.run([*probe, "true"], capture_output=True, text=True, timeout=10)
    namespaces = Check("namespaces", True, "user, PID, mount, IPC and network")
    if tried.returncode:
        namespaces = Check("namespaces", False, tried.stderr.strip(), namespace_fix(bwrap, Path("/proc/sys")))

    def limit(name: str, controller: str, amount: str, fallback: str) -> Check:
        if controller in hierarchy.parents:
            return Check(name, True, f"{amount}, held by cgroup v{hierarchy.version}")
        return Check(name, True, f"{amount}, held by {fallback}", _SCOPE if controller == "memory" else None)

    cores = limits.cpus if "cpu" in hierarchy.parents else ceil(limits.cpus)
    return [
        Check("bubblewrap", is_recent, f"{version} at {bwrap}", None if is_recent else f"Update it: {OUTDATED}."),
        namespaces,
        *ownership.check(storages),
        limit("memory limit", "memory", f"{limits.memory_bytes >> 20} MiB", "the watchdog"),
        limit("process limit", "pids", str(limits.processes), "RLIMIT_NPROC"),
        limit("CPU limit", "cpu", f"{cores:g} core(s)", "CPU affinity"),
    ]


def namespace_fix(bwrap: str, sysctl: Path) -> str:
    """What to change on a system that has denied bubblewrap its namespaces."""

    def reads(name: str, value: str) -> bool:
        return (sysctl / name).exists() and (sysctl / name).read_text().strip() == value

    if reads("user/max_user_namespaces", "0"):
        return "User namespaces are switched off. Run `sudo sysctl -w user.max_user_namespaces=15000`."
    if reads("kernel/unprivileged_userns_clone", "0"):
        return "Only root may make user namespaces. Run `sudo sysctl -w kernel.unprivileged_userns_clone=1`."
    if reads("kernel/apparmor_restrict_unprivileged_userns", "1"):
        return (
            "AppArmor denies user namespaces. Allow them for bubblewrap alone: put "
            f'`abi <abi/4.0>, profile bwrap "{bwrap}" flags=(unconfined) {{ userns, }}` in /etc/apparmor.d/bwrap, '
            "and run `sudo apparmor_parser -r /etc/apparmor.d/bwrap`."
        )
    where = "This container" if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv") else "The system"
    return f"{where} denies new namespaces. Run Plugbox outside it, or use --sandbox docker."
