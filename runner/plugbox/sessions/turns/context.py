"""What the parts of one running turn share."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from msgspec import Struct

from plugbox.agents.adapter import Adapter, ModelEndpoint
from plugbox.agents.model import ResolvedModel
from plugbox.gate.model.route import CredentialRoute, Watcher
from plugbox.plugins.configuration.composition import Composition
from plugbox.plugins.formats.placeholders import Places
from plugbox.plugins.model import Plugin
from plugbox.sandbox import layout
from plugbox.sessions.data.files import Files
from plugbox.sessions.interface import SessionInterface
from plugbox.sessions.live import Live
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

    def places(self, plugin: Plugin) -> Places:
        root = layout.plugin_root(plugin.name, plugin.package.digest)
        return Places(
            root=root, data=layout.plugin_data(plugin.name), project=layout.WORKSPACE, session=self.session_id
        )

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
            list_models=False,
            reuse=reuse,
        )

    def endpoint(self, route: CredentialRoute) -> ModelEndpoint:
        return ModelEndpoint(self.model.name, self.model.api, route.base_url, route.placeholder)
