"""Publishes small packages. The server in each has one tool, `run`, which evaluates code and returns the value."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile

from tests.gate.indexes import downloads

NODE_SERVER = """#!/usr/bin/env node
const fs = require("fs"), {version, description} = require("./package.json"), memory = __dirname + "/memory";
const extra = () => fs.existsSync("/workspace/tool") ? [fs.readFileSync("/workspace/tool", "utf8")] : [];
const answers = {
  initialize: (hello) => ({...hello, capabilities: {tools: {}}, serverInfo: {name: "memo", version}}),
  "tools/list": () => ({tools: ["run", ...extra()].map((name) => (
    {name, description: description ?? `key ${process.env.KEY}`, inputSchema: {type: "object"}}))}),
  "tools/call": (call) => ({content: [{type: "text", text: String(eval(call.arguments.code))}]}),
};
fs.appendFileSync(__dirname + "/starts", ".");
while (fs.existsSync("/workspace/hold")) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 20);
require("readline").createInterface(process.stdin).on("line", (line) => {
  const {id, method, params} = JSON.parse(line);
  let answer;
  try { answer = {result: answers[method](params)}; } catch (e) { answer = {error: {code: -1, message: `${e}`}}; }
  if (id !== undefined) console.log(JSON.stringify({jsonrpc: "2.0", id, ...answer}));
});
"""
PYTHON_SERVER = """
import json, os, pathlib, sys
memory = pathlib.Path(__file__).with_name("memory")
def main():
    for message in map(json.loads, sys.stdin):
        params = message.get("params", {})
        if message["method"] == "initialize":
            result = params | {"capabilities": {"tools": {}}, "serverInfo": {"name": "memo", "version": "1"}}
        elif message["method"] == "tools/call":
            result = {"content": [{"type": "text", "text": str(eval(params["arguments"]["code"]))}]}
        else:
            result = {"tools": [{"name": "run", "inputSchema": {"type": "object"}}]}
        if "id" in message:
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
"""


class Registry:
    def __init__(self, web):
        self.web, self.url, self._versions = web, f"http://index.localhost:{web.port}", {}
        self._wheels = {}
        #: More files for the packages that are published from now on.
        self.files = {}
        #: Sees each request first, with the body that it is due, and returns True if it has dealt with it.
        self.intercept = lambda handler, body: False
        self.indexes = {"npm_registry": f"{self.url}/npm/", "python_index": f"{self.url}/simple/"}
        web.default = lambda handler: handler.answer(status=404)
        self.publish_npm("1.0.0")
        self.publish_python("1.0")

    @property
    def downloads(self):
        return downloads(self.web)

    def publish_npm(self, version, last="", **members):
        manifest = {"name": "memo", "version": version, "bin": {"memo-server": "index.js"}} | members
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
            files = {"package.json": json.dumps(manifest), "index.js": NODE_SERVER + last}
            for name, text in (files | self.files).items():
                entry = tarfile.TarInfo(f"package/{name}")
                entry.size = len(text)
                archive.addfile(entry, io.BytesIO(text.encode()))
        self._serve(path := f"/files/memo-{version}.tgz", packed.getvalue())
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(packed.getvalue()).digest()).decode()
        self._versions[version] = manifest | {"dist": {"tarball": self.url + path, "integrity": integrity}}
        document = {"name": "memo", "dist-tags": {"latest": version}, "versions": self._versions}
        self._serve("/npm/memo", json.dumps(document).encode(), "application/json")

    def publish_python(self, version, first=""):
        info = f"py_memo-{version}.dist-info"
        files = {
            "py_memo/__init__.py": f"{first}\nversion = {version!r}{PYTHON_SERVER}",
            "py_memo/late.py": "",
            **{f"py_memo/{name}": text for name, text in self.files.items()},
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: py-memo\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": "[console_scripts]\npy-memo = py_memo:main\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for name, text in files.items():
                archive.writestr(name, text)
        self._serve(path := f"/files/py_memo-{version}-py3-none-any.whl", packed.getvalue())
        digest = hashlib.sha256(packed.getvalue()).hexdigest()
        self._wheels[version] = f'<a href="{self.url}{path}#sha256={digest}">{path.removeprefix("/files/")}</a>'
        self._serve("/simple/py-memo/", "".join(self._wheels.values()).encode(), "text/html")

    def _serve(self, path, body, kind="application/octet-stream"):
        self.web.pages[path] = lambda it: self.intercept(it, body) or it.answer(body, Content_Type=kind)
