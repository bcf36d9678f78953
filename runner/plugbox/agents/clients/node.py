"""Starts a client that is a Node script."""

import json
from collections.abc import Sequence

from plugbox.agents.adapter import Setup
from plugbox.sandbox import layout

NODE = ("node", "22.19")
# Node saves its compile cache only on a clean exit, which a client seldom gets. This saves it while the model thinks.
_PRELOAD = """
const { enableCompileCache, flushCompileCache } = require("node:module");
const sent = require("node:diagnostics_channel").channel("undici:request:bodySent");
enableCompileCache(%s);
sent.subscribe(function save() {
  sent.unsubscribe(save);
  setImmediate(flushCompileCache);
});
"""
# Gemini CLI and Qwen Code start no MCP server in a workspace that they do not trust, and obey the settings of one that
# they do. This hides files from the functions that load settings, and not from the agent's tools.
_HIDE = """
const fs = require("node:fs"), exists = fs.existsSync, hidden = %s;
const loaders = /loadSettings|reloadScopeFromDisk|findEnvFile/i;
fs.existsSync = (path) => !(hidden.includes(path) && loaders.test(Error().stack)) && exists(path);
require("node:module").syncBuiltinESMExports();
"""


def node_command(setup: Setup, hidden: Sequence[str] = ()) -> tuple[tuple[str, ...], dict[str, str]]:
    """The start of the command line, and the file that it needs. `hidden` are settings files in the workspace."""
    preload = f"{setup.scratch}/preload.cjs"
    node = ("env", "node", "--require", preload) if hidden or setup.program.endswith(".js") else ()
    hide = _HIDE % json.dumps([f"{layout.WORKSPACE}/{path}" for path in hidden]) if hidden else ""
    return (*node, setup.program), {preload: _PRELOAD % json.dumps(setup.cache) + hide}
