"""The `[docker]` table."""

from plugbox.settings.section import Section


class Docker(Section, frozen=True, kw_only=True):
    pass
