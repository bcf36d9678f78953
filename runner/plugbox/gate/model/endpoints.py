"""Which requests a model's key may be spent on, and how each API takes the key."""

import re
from typing import Literal, NamedTuple

#: `openai-flat` is for a provider without namespaced tools, and `anthropic-bearer` for one that wants a bearer token.
Api = Literal["openai", "openai-flat", "anthropic", "anthropic-bearer", "gemini"]

#: The path of a credential route's local base URL.
PREFIX = "/v1"
#: Any other API takes a bearer token.
KEY_HEADERS: dict[Api, bytes] = {
    "anthropic": b"x-api-key",
    "gemini": b"x-goog-api-key",
}

Purpose = Literal["inference", "counting"]
# No segment starts with a dot and nothing is percent-encoded, so that no server can read a path as another.
_MODEL = r"[A-Za-z0-9][A-Za-z0-9._@-]*"
_VERSION = r"(?:/v1(?:alpha|beta)?)?"
_REQUESTS: dict[str, dict[Purpose, str]] = {
    "openai": {"inference": r"POST /(?:responses|responses/compact|chat/completions)"},
    "anthropic": {"inference": r"POST /messages", "counting": r"POST /messages/count_tokens"},
    "gemini": {
        "inference": rf"POST {_VERSION}/models/{_MODEL}:(?:generateContent|streamGenerateContent)",
        "counting": rf"POST {_VERSION}/models/{_MODEL}:countTokens",
    },
}
#: What clients add to a query. Anything else is dropped: some servers take a method or a key from there.
_PARAMETER = re.compile(r"(?:alt|beta|client_version|api-version)=[A-Za-z0-9._~%=-]*")


class ApiCall(NamedTuple):
    """A request that may be passed on."""

    purpose: Purpose
    #: What follows the base URL.
    path: str
    parameters: list[str]


def recognise(api: Api, method: str, target: str) -> ApiCall | None:
    path, _, query = target.partition("?")
    if not path.startswith(f"{PREFIX}/"):
        return None
    path = path.removeprefix(PREFIX)
    for purpose, pattern in _REQUESTS[api.partition("-")[0]].items():
        if re.fullmatch(pattern, f"{method} {path}"):
            return ApiCall(purpose, path, [each for each in query.split("&") if _PARAMETER.fullmatch(each)])
    return None


def upstream_target(base_path: str, base_query: str, call: ApiCall) -> str:
    """The base URL's own parameters, such as Azure's `api-version`, win over the client's."""
    fixed = [each for each in base_query.split("&") if each]
    names = {each.partition("=")[0] for each in fixed}
    query = "&".join([*fixed, *(each for each in call.parameters if each.partition("=")[0] not in names)])
    return base_path.rstrip("/") + call.path + (f"?{query}" if query else "")
