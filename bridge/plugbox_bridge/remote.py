"""Where a remote server is, and how to reach it."""

import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol
from urllib.parse import unquote, unquote_plus, urlsplit

import msgspec

from plugbox_bridge import urls

MAX_MESSAGE_BYTES = 64 << 20
HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
#: The transport sets these. A configured value would break it, or name another host than the one that was dialled.
_OWN_HEADER = re.compile(
    r"accept(-encoding)?|connection|content-(length|type)|expect|host|last-event-id|transfer-encoding|upgrade"
    r"|mcp-(method|name|param-.*|protocol-version|session-id)"
)


class Route(Protocol):
    """The way to a host, as the caller's network policy judged it."""

    @property
    def addresses(self) -> Sequence[str]:
        """The only IP addresses to dial. If there are none, the proxy resolves the name."""

    @property
    def proxy(self) -> str | None:
        """The URL of a proxy to go through."""


class Rejection(NamedTuple):
    """A response that asks for other credentials."""

    status: int
    #: Its `WWW-Authenticate` headers.
    challenge: str
    #: The token that the request had, or "" for none.
    token: str = ""
    verb: str = "POST"


class Auth(Protocol):
    """Gives each request its bearer token, and sees each response."""

    def token(self) -> str | None:
        """The token for the next request, without waiting: "" for none, or None if `renew` must be asked."""

    def rejects(self, status: int, challenge: str) -> bool:
        """Whether a response means that its request did not run, and is to be sent again after `renew`."""

    async def renew(self, rejection: Rejection | None) -> str:
        """The token for one request. An exception fails that request with its text."""


class Remote(msgspec.Struct, frozen=True):
    """A remote MCP server. Raises ValueError for a URL, header or limit that cannot work."""

    url: str
    transport: Literal["http", "sse"] = "http"
    headers: Mapping[str, str] = {}
    max_message_bytes: int = MAX_MESSAGE_BYTES
    #: A PEM file of the only certificate authorities to trust.
    ca_bundle: str | os.PathLike[str] | None = None
    #: Asked before the first connection, and again after one has failed. It replaces the proxy variables.
    route: Callable[[str, int], Awaitable[Route]] | None = None
    #: A token from it takes the place of an `Authorization` in `headers`.
    auth: Auth | None = None

    def __post_init__(self) -> None:
        urls.parse(self.url)
        if self.transport not in ("http", "sse"):
            raise ValueError(f"the transport must be 'http' or 'sse', not {self.transport!r}")
        if self.max_message_bytes < 1:
            raise ValueError("the message limit must be at least one byte")
        seen = set()
        for name, value in self.headers.items():
            if not HEADER_NAME.fullmatch(name):
                # Not quoted: the usual slip is a whole "Name: secret" in the place of the name.
                raise ValueError("a header name is empty, or holds a character such as a space or a colon")
            if not isinstance(value, str) or not value.replace("\t", " ").isprintable():
                raise ValueError(f"the value of the header {name} must be a string without control characters")
            if name.lower() in seen:
                raise ValueError(f"the header {name} is given twice")
            seen.add(name.lower())

    def __repr__(self) -> str:
        return f"<Remote {self.transport} {self.origin}>"

    @property
    def origin(self) -> urls.Origin:
        return urls.parse(self.url)[0]

    def sent_headers(self) -> dict[str, bytes]:
        """The configured headers that are sent, as libcurl takes them, by their names in lower case."""
        sent = (item for item in self.headers.items() if not _OWN_HEADER.fullmatch(item[0].lower()))
        return {name.lower(): header_line(name, value.strip()) for name, value in sent}

    def redact(self, text: str, *secrets: str) -> str:
        """A server's words, without the header values, the query and the `secrets` that it may have echoed."""
        query = urlsplit(self.url).query
        values = [query, *(pair.split("=", 1)[-1] for pair in query.split("&"))]
        values += [decode(value) for value in values for decode in (unquote, unquote_plus)]
        values += secrets
        values += [part for value in self.headers.values() for part in (value, *value.split()[1:])]
        for value in sorted(set(values), key=len, reverse=True):
            if len(value) > 3:
                text = text.replace(value, "[hidden]")
        return text


def has_credentials(headers: Mapping[str, str]) -> bool:
    """Whether they have an `Authorization` with more in it than the `Bearer` that an empty variable leaves."""
    found = (value for name, value in headers.items() if name.lower() == "authorization")
    return next(found, "").strip().lower() not in ("", "bearer")


def header_line(name: str, value: str) -> bytes:
    # To libcurl "Name:" means "leave it out", and "Name;" an empty value.
    return (f"{name}: {value}" if value else f"{name};").encode()
