"""Stores a large request's packages in a process of its own, so that the worker reads only their digests.

Decoding JSON and Base64 holds the GIL, which on a thread would stop every session for as long as it takes.
"""

import asyncio
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any

from msgspec import Struct, json, msgpack

from plugbox.api.http.decoding import decode
from plugbox.errors import PlugboxError
from plugbox.plugins.configuration.objects import parse_plugin, parse_skill
from plugbox.plugins.packages.store import Store
from plugbox.settings import Limits, Settings
from plugbox.tasks import in_spare_thread
from plugbox.worker.stored import shelf_of

_REMEMBERED = 256


class _Arguments(Struct):
    """What the worker tells the process."""

    home: str
    shelf: str
    limits: Limits
    #: The digests of packages that came before, by the hash of their entries. A gateway sends them on every turn.
    known: dict[str, str]


class UploadProcess:
    """Runs this module for one body at a time, and remembers the packages that it stored."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._known: dict[str, str] = {}

    async def store_packages(self, body: IO[bytes], principal: str) -> bytes | None:
        """The request with a `blob` for each valid package's `files`. None leaves all of it to the caller."""
        arguments = json.encode(
            _Arguments(str(self._settings.home), shelf_of(principal), self._settings.limits, self._known)
        )
        command = [sys.executable, "-P", "-m", __name__, arguments.decode()]
        try:
            process = await asyncio.to_thread(lambda: Popen(command, stdin=body, stdout=PIPE, stderr=DEVNULL))
        except OSError:
            return None
        try:
            output, _ = await in_spare_thread(process.communicate)
        finally:
            process.kill()
        if process.returncode:
            return None
        digests, _, request = output.partition(b"\n")
        self._known = dict([*(self._known | json.decode(digests)).items()][-_REMEMBERED:])
        return request


def _replace_packages(request: dict[str, Any], arguments: _Arguments) -> dict[str, str]:
    """Change the request in place, and return the digests of its packages. What is invalid stays, to be refused."""
    store, digests = Store(Settings(home=Path(arguments.home)), arguments.shelf), {}
    parsers: dict[str, Callable[..., Any]] = {"plugins": partial(parse_plugin, strict=False), "skills": parse_skill}
    for holder in request, request.get("configuration"):
        for field, parse in parsers.items():
            entries = holder.get(field) if isinstance(holder, dict) else None
            for entry in entries if isinstance(entries, list) else ():
                # A gateway's copy of a plugin's skill is compared with that plugin's, file by file.
                if isinstance(entry, dict) and entry.get("files") and not entry.get("plugin"):
                    key = sha256(msgpack.encode((field, entry))).hexdigest()
                    with suppress(PlugboxError):
                        if not store.touch(digest := arguments.known.get(key, "")):
                            digest = store.put(parse(entry, limits=arguments.limits).package).digest
                        entry["blob"] = digests[key] = digest
                        del entry["files"]
    return digests


if __name__ == "__main__":
    os.nice(10)
    request = decode(sys.stdin.buffer.read())
    if not (digests := _replace_packages(request, json.decode(sys.argv[1], type=_Arguments))):
        sys.exit(1)
    sys.stdout.buffer.writelines([json.encode(digests), b"\n", json.encode(request)])
