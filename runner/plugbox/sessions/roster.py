"""The sessions whose sandboxes run, and the limit on their number."""

from typing import Protocol

from plugbox.errors import AtCapacity


class Member(Protocol):
    @property
    def idle_since(self) -> float | None: ...

    async def stop_if_idle(self) -> None: ...

    async def retire(self, reason: str) -> None: ...


class Roster:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.members: set[Member] = set()
        self._leaving: set[Member] = set()

    async def admit(self, newcomer: Member) -> None:
        """Make room by stopping the session that has been idle for longest."""
        while len(self.members) >= self._capacity:
            idle = {each: since for each in self.members - self._leaving if (since := each.idle_since) is not None}
            if not idle:
                raise AtCapacity(f"All {self._capacity} sandboxes are busy; try again shortly.", retry_after_ms=1000)
            oldest = min(idle, key=idle.__getitem__)
            self._leaving.add(oldest)
            try:
                await oldest.stop_if_idle()
            finally:
                self._leaving.discard(oldest)
        self.members.add(newcomer)
