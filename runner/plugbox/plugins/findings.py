"""How the loader says what is wrong with a package."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec import Struct

from plugbox.errors import PluginInvalid


class Finding(Struct, frozen=True, omit_defaults=True):
    """An entry of `skipped` or `warnings`."""

    path: str
    reason: str
    plugin: str | None = None
    line: int | None = None
    rule: str | None = None
    fix: str | None = None
    #: The file that `line` is in, where that is not `path` itself.
    file: str | None = None

    @property
    def place(self) -> str:
        return f"{self.plugin}: {self.path}" if self.plugin else self.path

    @property
    def advice(self) -> str:
        """The reason, and the fix if there is one."""
        return f"{self.reason} {self.fix or ''}".rstrip()


class Violation(PluginInvalid):
    """A broken rule. It refuses the package, unless it arises within `Findings.isolating`."""

    def __init__(self, finding: Finding) -> None:
        line = f", line {finding.line}" if finding.line else ""
        super().__init__(f"{finding.path}{line}: {finding.reason}", **msgspec.to_builtins(finding))
        self.finding = finding


class Findings:
    """What one load has found so far."""

    def __init__(self) -> None:
        self.skipped: list[Finding] = []
        self.warnings: list[Finding] = []

    @contextmanager
    def isolating(self) -> Iterator[None]:
        """A violation in this block costs only its own component (Agent Plugins §11.3)."""
        try:
            yield
        except Violation as violation:
            self.skipped.append(violation.finding)


def quoted(text: str) -> str:
    """A stranger's text, made short and printable for a message."""
    return repr(text if len(text) <= 80 else text[:80] + "…")
