"""The `[worker]` table."""

from plugbox.settings.section import Section


class Worker(Section, frozen=True, kw_only=True):
    pass
