"""An npm registry and a Python index, which serve packages that are installed on this machine."""

import io
import json
import re
import tarfile
import zipfile
from functools import partial
from importlib.metadata import distributions
from urllib.parse import quote

CACHED = {"Cache_Control": "max-age=600"}


def serve_npm(web, url, node_modules):
    """At `/npm/`. Tarballs are under `/files/`."""
    documents = {}
    for manifest in node_modules.rglob("package.json"):
        if not re.search(r"/node_modules/(@[^/]+/)?[^/]+$", str(manifest.parent)):
            continue
        package = json.loads(manifest.read_text())
        name, version = package["name"], package["version"]
        path = f"/files/{name}-{version}.tgz"
        web.pages[path] = partial(_send_tarball, manifest.parent)
        document = documents.setdefault(name, {"name": name, "dist-tags": {"latest": version}, "versions": {}})
        document["versions"][version] = package | {"dist": {"tarball": url + path}}
    for name, document in documents.items():
        page = partial(_send, json.dumps(document).encode(), "application/json")
        web.pages[f"/npm/{name.replace('/', '%2f')}"] = web.pages[f"/npm/{quote(name, '@')}"] = page


def serve_python(web, url, site_packages):
    """At `/simple/`. Wheels are under `/files/`."""
    for distribution in distributions(path=[str(site_packages)]):
        name = re.sub(r"[-_.]+", "-", distribution.name).lower()
        tag = re.findall(r"(?m)^Tag: (\S+)", distribution.read_text("WHEEL"))[-1]
        wheel = f"{name.replace('-', '_')}-{distribution.version}-{tag}.whl"
        web.pages[f"/files/{wheel}"] = partial(_send_wheel, distribution)
        link = f'<!DOCTYPE html><a href="{url}/files/{wheel}">{wheel}</a>'
        web.pages[f"/simple/{name}/"] = partial(_send, link.encode(), "text/html")


def downloads(web):
    return [seen.target for seen in web.seen if seen.target.startswith("/files/")]


def _send(body, kind, handler):
    handler.answer(body, Content_Type=kind, **CACHED)


def _send_tarball(folder, handler):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
        needless = ("/node_modules", ".map", ".ts", ".cts", ".mts")
        archive.add(folder, "package", filter=lambda entry: None if entry.name.endswith(needless) else entry)
    _send(packed.getvalue(), "application/octet-stream", handler)


def _send_wheel(distribution, handler):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for file in distribution.files:
            if file.parts[0] != ".." and file.suffix != ".pyc" and file.name not in ("INSTALLER", "REQUESTED"):
                archive.writestr(str(file), file.read_binary())
    _send(packed.getvalue(), "application/octet-stream", handler)
