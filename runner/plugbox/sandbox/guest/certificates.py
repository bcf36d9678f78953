"""A job that writes the operator's certificate authorities into the sandbox."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader, BufferedWriter


def write(source: BufferedReader, sink: BufferedWriter, files: dict[str, bytes]) -> None:
    for path, content in files.items():
        with open(path, "wb") as file:
            file.write(content)
