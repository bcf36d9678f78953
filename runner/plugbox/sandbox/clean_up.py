"""Makes a folder that a sandbox could write safe for the host again: at its stop, or once Plugbox is killed."""

import json
import os
import stat
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from plugbox.log import log
from plugbox.sandbox import git

#: Waits until its input ends. Only Plugbox holds the other end, and it kills this shell after its own clean-up.
_STANDBY = 'read never; exec "$@"'
#: A sandbox ends when it sees that Plugbox is gone, so it may still write for a moment.
_ENDING_SECONDS = 2


class CleanUp(Struct):
    """What must be known of one shared folder, from before the sandbox started."""

    root: Path
    #: The state folder.
    home: Path
    #: None if the sandbox may write to git's files.
    protected: git.Protected | None = None
    #: Whether an empty `.git` is kept at the top.
    has_placeholder: bool = False
    #: From when the sandbox could set the set-gid bit, if it can.
    set_gid_since: float | None = None

    @contextmanager
    def pending(self) -> Iterator[None]:
        """Clean up when the block ends. If this process dies first, one that stands by does it."""
        plan = json.dumps(msgspec.to_builtins(self, enc_hook=str))  # Unlike msgspec's, this JSON holds any file name.
        with subprocess.Popen(
            ["/bin/sh", "-c", _STANDBY, "plugbox-clean-up", sys.executable, "-P", "-m", __name__, plan],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,  # Editors kill a server's whole process group.
        ) as standby:
            try:
                yield
            finally:
                self.run()
                standby.kill()

    def run(self) -> None:
        if self.protected:
            git.disarm(self.root, self.protected, self.home)
        if self.set_gid_since:
            _clear_set_gid(self.root, self.set_gid_since)


def _clear_set_gid(root: Path, since: float) -> None:
    """Take the bit from each file that has changed since then, so that no set-gid program is left."""
    pending = [str(root)]
    while pending:
        for entry in git.list_folder(pending.pop(), unlock=True):
            try:
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    pending.append(entry.path)
                elif status.st_mode & stat.S_ISGID and status.st_ctime >= since and not entry.is_symlink():
                    os.chmod(entry.path, stat.S_IMODE(status.st_mode) & ~stat.S_ISGID, follow_symlinks=False)
            except FileNotFoundError:
                continue
            except (OSError, NotImplementedError) as error:
                log.warning("set_gid_not_checked", path=entry.path[:500], reason=str(error)[:100])


def _after_kill(plan: Any) -> None:
    clean_up = msgspec.convert(plan, CleanUp, dec_hook=lambda _, text: Path(text))
    with ExitStack() as stack:
        if clean_up.has_placeholder:
            git.hold_placeholder(clean_up.root / ".git", stack)
        clean_up.run()
        time.sleep(_ENDING_SECONDS)
        clean_up.run()


if __name__ == "__main__":
    _after_kill(json.loads(sys.argv[1]))
