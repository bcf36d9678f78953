"""Names the owners of a worker's OAuth logins. A login serves one session, or the sessions of one harness."""

from typing import Literal, NamedTuple, cast

from plugbox.servers.logins import Logins
from plugbox.settings import Settings


class Owner(NamedTuple):
    """The session or harness that a login belongs to. `id` is the one that the principal uses."""

    kind: Literal["session", "harness"]
    principal: str
    id: str

    @classmethod
    def of_session(cls, session_id: str) -> "Owner":
        name, _, principal = session_id.partition("@")
        return cls("session", principal, name)

    @classmethod
    def of_logins(cls, logins: Logins) -> "Owner | None":
        """None for the logins of a command."""
        kind, *rest = logins.owner.split("/", 2)
        return cls(cast(Literal["session", "harness"], kind), *rest) if len(rest) == 2 else None

    def __str__(self) -> str:
        return "/".join(self)

    def logins(self, settings: Settings) -> Logins:
        return Logins(settings, str(self), principal=self.principal)
