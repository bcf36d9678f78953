"""The images that Plugbox builds. Each is named for its inputs, so a new version never finds an old image."""

import io
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec import Struct

from plugbox.sandbox import layout
from plugbox.sandbox.docker.container import PYTHON, User
from plugbox.sandbox.wrappers import WRAPPERS

_HERE = Path(__file__).parent
_FIT = (_HERE / "fit.py").read_text()
_FOLDERS = (layout.WORKSPACE, layout.STATE)


class ImageRecipe(Struct, frozen=True):
    """All the inputs of one image build."""

    kind: str
    #: The build's context, with its `Dockerfile`.
    files: Mapping[str, bytes]
    #: The recipe of the image that `BASE` names.
    base: "ImageRecipe | None" = None
    #: If set, the context also holds `folders.tar`: the lasting folders, which belong to this user.
    owner: User | None = None

    @property
    def tag(self) -> str:
        # Under `localhost`, so that no tool takes it for a name on Docker Hub.
        return f"localhost/plugbox-{self.kind}:{sha256(msgspec.json.encode(self)).hexdigest()[:12]}"

    def context(self) -> io.BytesIO:
        files = dict(self.files)
        if self.owner:
            files["folders.tar"] = _archive(dict.fromkeys(folder[1:] for folder in _FOLDERS), self.owner)
        return io.BytesIO(_archive(files, User(0, 0)))


def _archive(entries: Mapping[str, bytes | None], owner: User) -> bytes:
    """An entry without content is a folder."""
    import tarfile

    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in entries.items():
            entry = tarfile.TarInfo(name)
            entry.uid, entry.gid, entry.size = owner.uid, owner.gid, len(content or b"")
            if content is None:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(entry, io.BytesIO(content or b""))
    return data.getvalue()


@cache
def _source(path: str) -> bytes:
    """A file by its path in the repository. A wheel has a copy in `context`."""
    packed = _HERE / "context" / path
    return (packed if packed.exists() else _HERE.parents[3] / path).read_bytes()


def sandbox() -> ImageRecipe:
    return ImageRecipe("sandbox", {"Dockerfile": _source("images/sandbox/Dockerfile")})


def agents() -> ImageRecipe:
    pins = "scripts/tools/agents/package.json"
    return ImageRecipe("agents", {"Dockerfile": _source("images/agents/Dockerfile"), pins: _source(pins)}, sandbox())


def fitted(image_id: str, user: User, links: Mapping[str, str] | None = None) -> ImageRecipe:
    """A thin layer on any image. A new volume takes its owner from the image's folder, so no sandbox needs root."""
    additions = msgspec.json.encode([WRAPPERS, links or {}]).decode()
    command = [
        "python3",
        "-I",
        "-c",
        _FIT,
        additions,
        str(user.uid),
        str(user.gid),
        PYTHON,
        layout.HOME,
        *_FOLDERS,
    ]
    # ADD, since what RUN does under a folder that the image declares a volume is lost.
    lines = [f"FROM {image_id}", "USER 0:0", f"RUN {msgspec.json.encode(command).decode()}", "ADD folders.tar /"]
    return ImageRecipe("fitted", {"Dockerfile": "\n".join(lines).encode()}, owner=user)
