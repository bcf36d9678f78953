"""A sandboxed runner for agent plugins. The names here are the library; each loads when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plugbox.agents import events as events
    from plugbox.agents.acp import AcpAdapter as AcpAdapter
    from plugbox.agents.adapter import Adapter as Adapter
    from plugbox.agents.model import Model as Model
    from plugbox.errors import InvalidInput as InvalidInput
    from plugbox.errors import LoginFailed as LoginFailed
    from plugbox.errors import LoginRequired as LoginRequired
    from plugbox.errors import PlugboxError as PlugboxError
    from plugbox.errors import ServerFailed as ServerFailed
    from plugbox.errors import SessionBusy as SessionBusy
    from plugbox.errors import SessionNotFound as SessionNotFound
    from plugbox.plugins.config_file import read_configuration as read_configuration
    from plugbox.plugins.configuration.composition import Composition as Composition
    from plugbox.plugins.configuration.composition import Configuration as Configuration
    from plugbox.plugins.configuration.composition import NetworkRequest as NetworkRequest
    from plugbox.plugins.configuration.composition import compose as compose
    from plugbox.plugins.configuration.parsing import parse_configuration as parse_configuration
    from plugbox.plugins.configuration.precomposed import compose_lists as compose_lists
    from plugbox.plugins.loading import load as load
    from plugbox.plugins.loading import load_files as load_files
    from plugbox.plugins.loading import load_skill as load_skill
    from plugbox.plugins.model import Agent as Agent
    from plugbox.plugins.model import Command as Command
    from plugbox.plugins.model import Hook as Hook
    from plugbox.plugins.model import OAuthClient as OAuthClient
    from plugbox.plugins.model import Plugin as Plugin
    from plugbox.plugins.model import RemoteServer as RemoteServer
    from plugbox.plugins.model import Skill as Skill
    from plugbox.sandbox.backend import Workspace as Workspace
    from plugbox.servers.logins import LoggedIn as LoggedIn
    from plugbox.servers.logins import Logins as Logins
    from plugbox.sessions.report import Report as Report
    from plugbox.sessions.runner import Runner as Runner
    from plugbox.sessions.session import Session as Session
    from plugbox.sessions.turns.turn import Turn as Turn
    from plugbox.settings import Limits as Limits
    from plugbox.settings import Network as Network
    from plugbox.settings import Settings as Settings
    from plugbox.settings.oauth import OAuth as OAuth
    from plugbox.settings.oauth import OAuthServer as OAuthServer
else:
    _MODULES = {
        "agents": ["events"],
        "agents.acp": ["AcpAdapter"],
        "agents.adapter": ["Adapter"],
        "agents.model": ["Model"],
        "errors": [
            "InvalidInput",
            "LoginFailed",
            "LoginRequired",
            "PlugboxError",
            "ServerFailed",
            "SessionBusy",
            "SessionNotFound",
        ],
        "plugins.config_file": ["read_configuration"],
        "plugins.configuration.composition": ["Composition", "Configuration", "NetworkRequest", "compose"],
        "plugins.configuration.parsing": ["parse_configuration"],
        "plugins.configuration.precomposed": ["compose_lists"],
        "plugins.loading": ["load", "load_files", "load_skill"],
        "plugins.model": ["Agent", "Command", "Hook", "OAuthClient", "Plugin", "RemoteServer", "Skill"],
        "sandbox.backend": ["Workspace"],
        "servers.logins": ["LoggedIn", "Logins"],
        "sessions.report": ["Report"],
        "sessions.runner": ["Runner"],
        "sessions.session": ["Session"],
        "sessions.turns.turn": ["Turn"],
        "settings": ["Limits", "Network", "Settings"],
        "settings.oauth": ["OAuth", "OAuthServer"],
    }
    __all__ = [name for names in _MODULES.values() for name in names]

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"plugbox.{module}"), name)
        raise AttributeError(f"module 'plugbox' has no attribute {name!r}")
