"""What every group of settings has in common."""

from typing import Annotated

from msgspec import Meta, Struct

MIB = 1 << 20
GIB = 1 << 30
Count = Annotated[int, Meta(gt=0, lt=1 << 62)]
#: The upper bound refuses `inf`, and what would overflow a timer or a cgroup's file.
Amount = Annotated[float, Meta(gt=0, le=1e9)]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of the settings file. A misspelt key is an error, since it may be a limit that does not hold."""
