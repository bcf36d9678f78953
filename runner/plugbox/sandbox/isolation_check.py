"""Finds out how far plugins are kept apart in a sandbox, by having one try to reach another."""

from plugbox.sandbox import layout
from plugbox.sandbox.backend import Check
from plugbox.sandbox.identity import PluginIdentity
from plugbox.sandbox.sandbox import Sandbox

_NAME = "plugins apart"
#: Each attempt takes the other plugin's folder and pid.
_ATTEMPTS = {
    "read its files": "os.listdir(folder)",
    "read its environment": "open(f'/proc/{pid}/environ')",
    "change the modes of its files": "os.chmod(folder, 0o755)",
    "signal its processes": "os.kill(pid, 0)",
    "read its command lines": "open(f'/proc/{pid}/cmdline')",
}
_TRY_EACH = f"""
import os, sys
folder, pid = sys.argv[1], int(sys.argv[2])
for index, attempt in enumerate({list(_ATTEMPTS.values())!r}):
    try:
        exec(attempt)
        print(index)
    except OSError:
        pass
"""


async def check_isolation(sandbox: Sandbox) -> Check:
    """What is open is a note and no failure, since plugins that were configured apart never share a session then."""
    if not sandbox.landlock:
        detail = "only by session, since the kernel has no Landlock; plugins that run together can reach each other"
        return Check(_NAME, True, detail, "Use Linux 5.19 or later, with `landlock` in its `lsm=` list.")
    one, other = (PluginIdentity(name, layout.plugin_root(name, "0")) for name in ("one", "other"))
    python = [sandbox.python, "-I", "-S", "-c"]
    with await sandbox.spawn([*python, "import os; print(os.getpid(), flush=True); input()"], identity=one) as target:
        pid = (await target.stdio.read())[:20].decode(errors="replace")
        with await sandbox.spawn([*python, _TRY_EACH, layout.plugin_data(one.name), pid], identity=other) as prober:
            if await prober.wait():
                return Check(_NAME, False, "a confined program cannot run", "Run `plugbox exec -p PLUGIN -- true`.")
            said = (await prober.stdio.read()).split()
    detail = f"by Landlock {sandbox.landlock}"
    if possible := [name for index, name in enumerate(_ATTEMPTS) if b"%d" % index in said]:
        fix = "Keep keys out of arguments, and run a plugin that you distrust in its own --session."
        return Check(_NAME, True, f"{detail}, but another plugin can {', '.join(possible)}", fix)
    return Check(_NAME, True, detail)
