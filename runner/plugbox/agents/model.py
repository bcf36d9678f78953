"""Which model a turn uses, where it is, and whose key pays for it."""

from collections.abc import Mapping, Sequence
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from plugbox.errors import InvalidInput, UnsupportedBase
from plugbox.gate.model.endpoints import Api as Dialect

#: OpenAI's Responses, OpenAI's Chat Completions, Anthropic's Messages, or Google's Gemini API.
Api = Literal["responses", "chat", "anthropic", "gemini"]


class Model(Struct, frozen=True, forbid_unknown_fields=True):
    """A caller's choice of model. All of it may come from a request that the operator does not trust."""

    name: str | None = None
    #: By default its makers' API for a Claude or Gemini model, and else the client's first choice.
    api: Api | None = None
    #: With or without `/v1`. It needs its own `key`, and must pass the network policy.
    base_url: str | None = None
    key: str | None = None

    def __repr__(self) -> str:
        return f"Model(name={self.name!r}, api={self.api!r})"


class Provider(Struct, frozen=True):
    """The variables that configure a wire API, and its default URL and model."""

    key_variable: str
    url_variable: str
    base_url: str
    model: str


_OPENAI = Provider("OPENAI_API_KEY", "OPENAI_BASE_URL", "https://api.openai.com/v1", "gpt-6.2-sol")
_ANTHROPIC = Provider("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "https://api.anthropic.com/v1", "claude-opus-5-5")
_GOOGLE = Provider(
    "GEMINI_API_KEY",
    "GOOGLE_GEMINI_BASE_URL",
    "https://generativelanguage.googleapis.com/v1beta",
    "gemini-3.1-pro-preview",
)
PROVIDERS: dict[Api, Provider] = {"responses": _OPENAI, "chat": _OPENAI, "anthropic": _ANTHROPIC, "gemini": _GOOGLE}
#: The API of a model's makers, by the start of its name.
_MAKERS: dict[str, Api] = {"claude": "anthropic", "gemini": "gemini"}


class ResolvedModel(Struct, frozen=True):
    """A `Model` with every default filled in. It holds the real key, so it never enters a sandbox."""

    name: str
    api: Api
    #: What precedes `/responses`, `/chat/completions`, `/messages` or `/models`.
    base_url: str
    key: str
    #: Whether the URL is the operator's, which the network policy does not judge.
    trusted: bool
    #: Whether the key is a token, which Anthropic's API takes in another header.
    bearer: bool = False

    @property
    def dialect(self) -> Dialect:
        """How the gate speaks to the provider."""
        if self.api == "responses":
            host = urlsplit(self.base_url).hostname or ""
            return "openai" if host.endswith((".openai.com", ".azure.com")) else "openai-flat"
        if self.api == "anthropic" and self.bearer:
            return "anthropic-bearer"
        return "openai" if self.api == "chat" else self.api

    def __repr__(self) -> str:
        return f"ResolvedModel(name={self.name!r}, api={self.api!r})"


def resolve(
    model: Model, apis: Sequence[Api], environ: Mapping[str, str], operator_url: str | None = None
) -> ResolvedModel:
    """Complete a choice for a client that speaks `apis`. The operator's key goes only to the operator's URL."""
    api = model.api or _usual_api(model, apis, environ, operator_url)
    if api not in apis:
        raise UnsupportedBase(f"This agent does not speak the {api} API, only {', '.join(apis)}.", param="model.api")
    provider = PROVIDERS[api]
    name = model.name or provider.model
    if model.base_url:
        if not model.key:
            raise InvalidInput("A base URL needs its own key; the operator's is never sent there.", param="model.key")
        return ResolvedModel(name, api, _versioned(model.base_url, api), model.key.strip(), trusted=False)
    own_url = operator_url or environ.get(provider.url_variable)
    key = (model.key or _operator_key(api, environ)).strip()
    if operator_url and not key:  # A gateway has one key for all its APIs, which is customarily in this variable.
        key = _operator_key("chat", environ)
    if not key and not own_url:  # A local model server often needs none.
        raise InvalidInput(f"There is no model key: set {provider.key_variable}, or send one.", param="model.key")
    bearer = key not in ((model.key or "").strip(), environ.get(provider.key_variable, "").strip())
    return ResolvedModel(name, api, _versioned(own_url or provider.base_url, api), key, trusted=True, bearer=bearer)


def _operator_key(api: Api, environ: Mapping[str, str]) -> str:
    token = environ.get("ANTHROPIC_AUTH_TOKEN", "") if api == "anthropic" else ""
    return environ.get(PROVIDERS[api].key_variable, "").strip() or token.strip()


def _usual_api(model: Model, apis: Sequence[Api], environ: Mapping[str, str], operator_url: str | None) -> Api:
    """The API of the model's makers or the client's first, unless the operator has set up only another."""
    paid = [api for api in apis if not model.key and _operator_key(api, environ)]
    if not model.name:
        return (paid or apis)[0]
    usual = next((api for start, api in _MAKERS.items() if model.name.startswith(start) and api in apis), apis[0])
    if usual in paid or (not operator_url and environ.get(PROVIDERS[usual].url_variable)):
        return usual
    # Only a gateway serves a model over another maker's API.
    return next((api for api in paid if operator_url or environ.get(PROVIDERS[api].url_variable)), usual)


def _versioned(url: str, api: Api) -> str:
    """Add the version to a bare origin. Anthropic's and Google's URLs customarily lack it after a path too."""
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.netloc:
        raise InvalidInput("The model's base URL must start with http:// or https://.", param="model.base_url")
    path = parts.path.rstrip("/")
    if not path or (api in ("anthropic", "gemini") and {"v1", "v1alpha", "v1beta"}.isdisjoint(path.split("/"))):
        path += "/v1beta" if api == "gemini" else "/v1"
    return parts._replace(path=path).geturl()
