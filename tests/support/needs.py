"""What a test needs of the machine. A lack is a named skip, and in CI a failure."""

import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = Path(os.environ.get("PLUGBOX_TEST_TOOLS", ROOT / ".tools"))


def lacking(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI lacks {what}")
    pytest.skip(f"lacks {what}")


def shared(path=""):
    """A path in the reference folder beside the checkout, which holds third-party test input.

    Contributors do not have it, so its lack is a skip even in CI.
    """
    found = ROOT.parent / "shared" / path
    if not found.exists():
        pytest.skip(f"lacks ../shared/{path}")
    return found


def documented(page, *words):
    """The one shell example on a page of the docs that has all these words."""
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / page).read_text())
    [block] = (it for it in blocks if all(word in it for word in words))
    return block


def tool(path):
    """A path in the folder that `scripts/install-tools` fills, such as `servers/node_modules`."""
    found = TOOLS / path
    if not found.exists():
        lacking(f"{path} (install it with scripts/install-tools {Path(path).parts[0]})")
    return found
