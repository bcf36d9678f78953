"""The `[limits]` table."""

from typing import Annotated

from msgspec import Meta

from plugbox.settings.section import GIB, MIB, Amount, Count, Section


class Limits(Section, frozen=True, kw_only=True):
    """What one package, message or sandbox may use. docs/settings.md describes each."""

    package_bytes: Count = 512 * MIB
    package_files: Count = 20_000
    package_depth: Count = 64
    document_bytes: Count = MIB
    document_depth: Count = 64
    message_bytes: Count = 64 * MIB
    server_start_seconds: Amount = 120
    # Below these floors not even the guest starts, and the number was probably meant in other units.
    memory_bytes: Annotated[int, Meta(ge=32 * MIB, lt=1 << 62)] = 2 * GIB
    processes: Annotated[int, Meta(ge=8, le=1 << 22)] = 512
    cpus: Amount = 2
    disk_bytes: Annotated[int, Meta(ge=MIB, lt=1 << 61)] = 10 * GIB
    disk_reserve_bytes: Count = GIB
    idle_seconds: Amount = 600
