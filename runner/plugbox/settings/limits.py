"""The `[limits]` table."""

from plugbox.settings.section import GIB, MIB, Amount, Count, Section


class Limits(Section, frozen=True, kw_only=True):
    package_bytes: Count = 512 * MIB
    package_files: Count = 20_000
    package_depth: Count = 64
    document_bytes: Count = MIB
    document_depth: Count = 64
    message_bytes: Count = 64 * MIB
    server_start_seconds: Amount = 120
    memory_bytes: Count = 2 * GIB
    processes: Count = 512
    cpus: Amount = 2
    disk_bytes: Count = 10 * GIB
    disk_reserve_bytes: Count = GIB
    idle_seconds: Amount = 600
