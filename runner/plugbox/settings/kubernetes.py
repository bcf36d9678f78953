"""The `[kubernetes]` table."""

from plugbox.settings.section import Section


class Kubernetes(Section, frozen=True, kw_only=True):
    pass
