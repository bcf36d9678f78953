"""Names the parts of a package that only its own client can run."""

import posixpath
from collections.abc import Iterator

from plugbox.plugins.formats.declarations import Declarations
from plugbox.plugins.model import Finding

NOT_RUN = "Not run here"
FRONTMATTER_HOOK = "A hook in frontmatter needs the plugin's own client"
#: For each manifest field: where such parts are by default, and why they cannot run.
UNSUPPORTED_FIELDS: dict[str, tuple[tuple[str, ...], str]] = {
    "lspServers": ((".lsp.json", "lsp.json", ".github/lsp.json"), "An LSP server needs a client that speaks LSP"),
    "outputStyles": (("output-styles",), "An output style is a setting of Claude Code's own interface"),
    "themes": ((), "A theme is a setting of Claude Code's own interface"),
    "monitors": (("monitors",), "A monitor reports into Claude Code's own interface"),
    "channels": ((), "A channel pushes messages into Claude Code's own interface"),
    "workflows": (("workflows",), "A workflow is a script for Claude Code's own engine"),
    "experimental": ((), "An experimental component needs Claude Code itself"),
    "settings": ((), "Settings apply to Claude Code's own interface"),
    "dependencies": ((), "The plugins that it depends on are not installed with it"),
    "apps": ((".app.json",), "An app is a connector of a ChatGPT account"),
    "rules": (("rules",), "A rule is attached to files by Cursor's editor"),
}


def not_run(path: str, why: str) -> Finding:
    return Finding(path, f"{why}, so this is not run.", rule=NOT_RUN, fix="Use the plugin's own client for this part.")


def unsupported_parts(declared: Declarations) -> Iterator[Finding]:
    tree = declared.tree
    for field, (defaults, why) in UNSUPPORTED_FIELDS.items():
        named = [f"{manifest.path}#/{field}" for manifest, value in declared.values(field) if value]
        for path in dict.fromkeys(named) or (path for path in defaults if path in tree):
            yield not_run(path, why)
    for folder in ("extensions", *tree.subfolders.get("extensions", ())):
        if posixpath.join(folder, "extension.mjs") in tree.by_path:
            yield not_run(folder, "A UI extension draws inside Copilot's own window")
