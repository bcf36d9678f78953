"""A session's refused connections. A sandbox can cause them without end, so they are bounded."""

from plugbox.plugins.model import Finding

_MOST = 32
_OVERFLOW = Finding("network", f"More than {_MOST} hosts were refused.", fix="The log has each, at level info.")


class Refusals:
    """Keeps the first refusals for the session report, each once."""

    def __init__(self) -> None:
        self._kept: dict[Finding, None] = {}

    def add(self, finding: Finding) -> bool:
        """Whether it is new, and was kept."""
        if finding in self._kept:
            return False
        has_room = len(self._kept) < _MOST
        self._kept[finding if has_room else _OVERFLOW] = None
        return has_room

    def all(self) -> list[Finding]:
        return list(self._kept)
