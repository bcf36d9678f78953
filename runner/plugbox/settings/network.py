"""The `[network]` and `[grants]` tables."""

from typing import Literal

from plugbox.settings.section import Section


class Network(Section, frozen=True, kw_only=True):
    policy: Literal["public", "allowlist", "none"] = "public"
    allow_hosts: tuple[str, ...] = ()


class Grants(Section, frozen=True, kw_only=True):
    """Secrets that the operator gives to one URL origin, or to one server of a named source."""
