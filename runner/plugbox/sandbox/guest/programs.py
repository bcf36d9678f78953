"""Turns a command and a working folder into what `exec` needs, or into an error that names the cause."""

from __future__ import annotations

import os

_BOM = b"\xef\xbb\xbf"
_ADD_IT = "name it in the `toolchains` setting, or with containers use an image that has it"


def enter(cwd: str, within: str | None) -> None:
    """Change to `cwd`. With `within`, it must resolve inside that folder (Agent Plugins §7.2.1), and is made."""
    if within is not None:
        root = os.path.realpath(within)
        if os.path.commonpath([root, os.path.realpath(cwd)]) != root:
            raise OSError(f"the working folder {cwd} leads outside {within}")
        os.makedirs(cwd, exist_ok=True)
    os.chdir(cwd)


def locate(argv: list[str], path: str) -> tuple[str, list[str]]:
    """The file to execute, and its arguments."""
    command = argv[0]
    if "/" not in command:
        found = (os.path.join(folder, command) for folder in path.split(":"))
        command = next((file for file in found if os.path.isfile(file) and os.access(file, os.X_OK)), "")
        if not command:
            fix = f"for the file in {os.getcwd()}, write ./{argv[0]}" if os.path.isfile(argv[0]) else _ADD_IT
            raise OSError(f"no such program is installed in the sandbox; {fix}")
    if not os.path.isfile(command) or not os.access(command, os.R_OK | os.X_OK):
        return command, argv
    with open(command, "rb") as file:
        line = file.readline(256)
    words = [os.fsdecode(word) for word in line.removeprefix(_BOM)[2:].strip().split(None, 1)]
    if not line.startswith((b"#!", _BOM + b"#!")) or not words:
        return command, argv
    if not os.path.exists(words[0]):
        raise OSError(f"its interpreter {words[0]} is not in the sandbox; {_ADD_IT}")
    # Done here because the kernel misreads a `#!` line that was saved with a BOM or CRLF.
    if line.startswith(_BOM) or line.endswith(b"\r\n"):
        return words[0], [*words, command, *argv[1:]]
    return command, argv
