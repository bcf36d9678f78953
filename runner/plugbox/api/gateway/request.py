"""Translates a gateway's turn into the library's turn options."""

import re
from typing import Any

from pydantic import Field

from plugbox.agents import catalogue
from plugbox.agents.model import Api, Model
from plugbox.api.http.decoding import file_content
from plugbox.api.schemas import Body, Items, Texts
from plugbox.errors import InvalidInput, UnsupportedBase
from plugbox.plugins.configuration.precomposed import compose_lists
from plugbox.plugins.packages.store import Store
from plugbox.sessions.turns.options import TurnOptions
from plugbox.settings import Limits

#: Each provider, and the wire APIs of which an agent must speak one.
_OPENAI = ("responses", "chat")
PROVIDERS = {"openai": _OPENAI, "anthropic": ("anthropic",), "google": ("gemini",), "azure": _OPENAI}
PROVIDERS |= {"tokenrouter": (*_OPENAI, "anthropic", "gemini"), "openai-api": _OPENAI}
#: The others have no address of their own, and their key must not go to one of these.
_WELL_KNOWN = ("openai", "anthropic", "google")
_FORMATS: dict[str, Api] = {"openai": "chat", "chat": "chat", "responses": "responses", "anthropic": "anthropic"}
_ENDPOINTS = re.compile(r"/(?:responses|chat/completions|messages)/?(?=\?|$)")
#: OpenAI's reasoning models, by their own names or a router's, such as `openai/gpt-5`.
_NEEDS_RESPONSES = re.compile(r"(?i)\b(?:gpt-[5-9]|o[1-9]\b|codex)")
_VERSION = re.compile(r"[^/]/v\d|\?")
#: A gateway's users choose these, and the protocol has the runner drop those that would redirect or alter the agent.
_RESERVED = re.compile(
    r"(?:HARNESS|PLUGBOX|OPENAI|ANTHROPIC|GEMINI|GOOGLE|AWS|AZURE|XDG|LD|DYLD)_.*"
    r"|(?:CODEX|GOOSE|PI|CLAUDE|QWEN|CLINE|OMP|DSH|BUN)_.*"
    r"|PATH|HOME|USER|LOGNAME|SHELL|PWD|TMPDIR|IFS|ENV|BASH_ENV|(?i:(?:HTTPS?|ALL|NO)_PROXY)"
    r"|SSL_CERT_(?:FILE|DIR)|(?:REQUESTS|CURL)_CA_BUNDLE|NODE_(?:OPTIONS|PATH|EXTRA_CA_CERTS)"
    r"|PYTHON(?:PATH|HOME|STARTUP)"
)


class ModelAuth(Body):
    """A turn's model key, and where that is valid."""

    api_key: str | None = Field(default=None, repr=False)
    base_url: str | None = None
    wire_api: str | None = None
    api_format: str | None = None
    full_url: str | bool | None = None


class InputFile(Body):
    """A file to write into the workspace before the turn."""

    filename: str
    content_b64: str | None = None


class GatewayTurn(Body):
    """The body of `POST /turn`. Unknown fields are ignored, since gateways keep adding them."""

    prompt: str
    backend: str | None = None
    provider: str | None = None
    model: str | None = None
    auth: ModelAuth | None = None
    max_turns: int | None = None
    timeout_seconds: float | None = None
    resume_session_id: str | None = None
    idempotency_key: str | None = None
    agent_doc: str | None = None
    files: Items[InputFile] | None = None
    plugins: list[Any] | None = None
    mcp_servers: list[Any] | None = None
    skills: list[Any] | None = None
    skills_suppressed: Items[str] | None = None
    tools_disabled: Items[str] | None = None
    env: Texts | None = None
    env_secret: Items[str] | None = None
    environment: dict[str, Any] | None = None

    @property
    def is_from_later_gateway(self) -> bool:
        return not self.model_fields_set.isdisjoint(("plugins", "env", "env_secret"))

    @property
    def agent(self) -> str:
        return self.backend or "claude"

    def options(self, limits: Limits, store: Store) -> TurnOptions:
        """This blocks."""
        if self.environment:
            raise InvalidInput("This runner has no prebuilt environments.", param="environment")
        return TurnOptions(
            agent=self.agent,
            model=model_of(self),
            configuration=compose_lists(
                plugins=self.plugins,
                mcp_servers=self.mcp_servers,
                skills=self.skills,
                disabled_tools=self.tools_disabled,
                suppressed_skills=self.skills_suppressed,
                limits=limits,
                store=store,
            ),
            system_prompt=self.agent_doc,
            files={file.filename: file_content(file.filename, file.content_b64 or "") for file in self.files or ()},
            env={name: value for name, value in (self.env or {}).items() if may_set(name)},
            secret_env=self.env_secret,
            resume=self.resume_session_id or False,
            max_steps=self.max_turns or None,
            timeout_seconds=self.timeout_seconds or None,
        )


def may_set(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not _RESERVED.fullmatch(name)


def providers_of(agent: str) -> list[str]:
    apis = catalogue.find(agent).apis
    return [name for name, offered in PROVIDERS.items() if any(api in offered for api in apis)]


def model_of(turn: GatewayTurn) -> Model:
    auth, known = turn.auth or ModelAuth(), providers_of(turn.agent)
    if turn.provider and turn.provider not in known:
        message = f"`{turn.agent}` has no provider `{turn.provider}` here, only {', '.join(known)}."
        raise UnsupportedBase(message, param="provider", supported=known)
    if turn.provider and turn.provider not in _WELL_KNOWN and not auth.base_url:
        raise InvalidInput(f"The provider `{turn.provider}` needs a base URL.", param="auth.base_url")
    url = auth.base_url or None
    if url and auth.full_url in ("1", True):
        url = _ENDPOINTS.sub("", url, count=1)
    elif url and turn.agent in ("pi", "omp", "dsh") and not _VERSION.search(url):
        url = f"{url.rstrip('/')}/v1"  # Gateways count on the runner to add it.
    return Model(turn.model or None, _api(turn, auth), url, auth.api_key or None)


def _api(turn: GatewayTurn, auth: ModelAuth) -> Api | None:
    """None leaves it to the library: Messages for a Claude model, and else the client's first choice."""
    if auth.api_format in _FORMATS:
        return _FORMATS[auth.api_format]
    if turn.provider == "anthropic":
        return "anthropic"
    if turn.agent == "codex":  # `wire_api` is a setting of Codex.
        return _FORMATS.get(auth.wire_api or "")
    if turn.agent == "goose":
        return "chat"
    if len(apis := catalogue.find(turn.agent).apis) == 1:
        return None
    if "responses" in apis and (turn.provider in ("azure", "openai") or _NEEDS_RESPONSES.search(turn.model or "")):
        return "responses"
    if turn.provider == "tokenrouter" and "claude" in (turn.model or "").lower():
        return "anthropic"
    return "chat" if turn.provider else None
