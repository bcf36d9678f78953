"""Builds packages in each form that the loader takes. A package is a dict from path to text, bytes, JSON or `Link`."""

import base64
import io
import json
import os
import stat
import subprocess
import tarfile
import zipfile

import pytest

from plugbox.plugins.formats.manifest import MANIFEST_SCHEMA
from plugbox.plugins.formats.mcp_json import MCP_SCHEMA
from plugbox.plugins.loading import load

STDIO = {"type": "stdio", "command": "node"}
HTTP = {"type": "streamable-http", "url": "https://example.com/mcp"}


class Link(str):
    """The target of a symlink."""


def manifest(**fields):
    return {"$schema": MANIFEST_SCHEMA, "name": "demo"} | fields


def mcp(**servers):
    return {"$schema": MCP_SCHEMA, "mcpServers": servers}


def skill(name, description="Does one thing.", more=""):
    return f"---\nname: {name}\ndescription: {description}\n{more}---\nThe steps.\n"


def whole(changes=None):
    """A package with the server `good` and the skill `good`. A change to None removes that file."""
    files = {"plugin.json": manifest(), "mcp.json": mcp(good=STDIO), "skills/good/SKILL.md": skill("good")}
    return {path: content for path, content in (files | (changes or {})).items() if content is not None}


def as_bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content, indent=2)).encode()


def write(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Link):
            (root / path).symlink_to(content)
        elif path.endswith("/"):
            (root / path).mkdir()
        else:
            (root / path).write_bytes(as_bytes(content))
    return root


def listed(files):
    return [{"path": path, "content_b64": base64.b64encode(as_bytes(it)).decode()} for path, it in files.items()]


def zipped(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = (stat.S_IFLNK if isinstance(content, Link) else stat.S_IFREG) << 16
            archive.writestr(member, as_bytes(content), zipfile.ZIP_DEFLATED)
    return path


def tarred(path, files, compression="gz"):
    with tarfile.open(path, f"w:{compression}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, Link):
                member.type, member.linkname = tarfile.SYMTYPE, str(content)
            elif name.endswith("/"):
                member.type = tarfile.DIRTYPE
            else:
                member.size = len(as_bytes(content))
            archive.addfile(member, io.BytesIO(as_bytes(content)))
    return path


def git(folder, *arguments):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], env=env, text=True).strip()


def committed(root, files):
    write(root, files)
    git(root, "init", "-q", "-b", "main")
    git(root, "add", "-Af")
    git(root, "commit", "-qm", "Change")
    return f"file://{root}"


def contents(package):
    return {file.path: b"".join(package.read(file)) for file in package.files}


def names(items):
    return [item.name for item in items]


def paths(items):
    return [item.path for item in items]


@pytest.fixture
def loaded(tmp_path, settings):
    """Writes a package to `tmp_path / "package"` and loads it."""
    return lambda files, **options: load(write(tmp_path / "package", files), settings=settings, **options)
