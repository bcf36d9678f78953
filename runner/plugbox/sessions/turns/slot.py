"""What one turn leaves in a running sandbox for the next: the model's address, a client, and cached work."""

from msgspec import Struct

from plugbox.agents.adapter import Setup
from plugbox.agents.process import ClientProcess
from plugbox.gate.model.route import CredentialRoute
from plugbox.plugins.configuration.composition import Composition
from plugbox.plugins.model import Hook, Skill
from plugbox.sessions.live import Live
from plugbox.sessions.turns.agent_home import LastTurn
from plugbox.tasks import uninterrupted


class ClientInputs(Struct, frozen=True):
    """All that a running client depends on. If any of it changes, the client is started again."""

    record: LastTurn | None
    setup: Setup
    composition: Composition
    env: dict[str, str]


class AgentSlot:
    """Keeps a client and its cached work between turns, for as long as the sandbox runs."""

    def __init__(self) -> None:
        #: Closed. The next turn's route takes over its address and placeholder, which a kept client has.
        self.route: CredentialRoute | None = None
        #: The conversation whose SessionStart hooks have run in this sandbox, and those hooks.
        self.started: tuple[str, tuple[Hook, ...]] | None = None
        #: Whether a hook's regular expression is found in each of some names.
        self.matches: dict[tuple[str, tuple[str, ...]], bytes] = {}
        #: The composition that was last used, and the file of each skill that the model is told of.
        self.skills: tuple[Composition, dict[str, Skill]] | None = None
        self._client: ClientProcess | None = None
        self._inputs: ClientInputs | None = None

    @staticmethod
    def of(live: Live) -> "AgentSlot":
        slot: AgentSlot = live.slots.setdefault("agent", AgentSlot())
        return slot

    def keep(self, client: ClientProcess, inputs: ClientInputs) -> None:
        self._client, self._inputs = client, inputs

    async def take(self, inputs: ClientInputs | None) -> ClientProcess | None:
        """The kept client, if it still runs and nothing has changed. Any other is ended."""
        client, self._client = self._client, None
        if client and (inputs != self._inputs or client.process.status is not None):
            await uninterrupted(client.aclose())
            return None
        return client
