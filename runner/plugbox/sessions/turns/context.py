"""What the parts of one running turn share."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from plugbox.agents.adapter import Adapter, ModelEndpoint
from plugbox.agents.model import ResolvedModel
from plugbox.gate.model.route import CredentialRoute, Watcher
from plugbox.plugins.configuration.composition import Composition
from plugbox.plugins.formats.placeholders import Places
from plugbox.plugins.model import Plugin, Skill
from plugbox.sessions.data.files import Files
from plugbox.sessions.interface import SessionInterface
from plugbox.sessions.live import Live
from plugbox.sessions.placement import places_of
from plugbox.sessions.turns.agent_home import AgentHome


class TurnSession(SessionInterface, Protocol):
    """What a turn needs of its session."""

    @property
    def files(self) -> Files: ...


class TurnContext(Struct, frozen=True, kw_only=True):
    """The running session, and the client and model that the caller chose."""

    session_id: str
    live: Live
    composition: Composition
    #: The adapter's name.
    agent: str
    adapter: Adapter
    home: AgentHome
    model: ResolvedModel
    #: More variables for the client.
    env: dict[str, str]

    def places(self, owner: Plugin | Skill) -> Places:
        return replace(places_of(owner, self.composition), session=self.session_id)

    def plugin(self, name: str) -> Plugin:
        return next(plugin for plugin in self.composition.plugins if plugin.name == name)

    def model_route(
        self, watcher: Watcher | None, reuse: CredentialRoute | None = None
    ) -> AbstractAsyncContextManager[CredentialRoute]:
        model = self.model
        return self.live.gate.credential_route(
            self.live.sandbox,
            model.base_url,
            model.key,
            api=model.dialect,
            trusted=model.trusted,
            watcher=watcher,
            reuse=reuse,
        )

    def endpoint(self, route: CredentialRoute) -> ModelEndpoint:
        return ModelEndpoint(self.model.name, self.model.api, route.base_url, route.placeholder)
