"""Which of the hub's servers has a resource."""

from collections import Counter

from msgspec import Raw, Struct

from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Members

_WRAPPER = "plugbox://"
MAX_LINKS = 4096


class _Embedded(Struct):
    """A resource within a content block."""

    uri: str = ""


class _Block(Struct):
    """A content block, as far as it names a resource."""

    uri: str = ""
    resource: _Embedded | None = None


class _Result(Struct):
    """A tool's result, as far as it names resources."""

    content: list[_Block]


class ResourceRoutes:
    """A URI stays as its server wrote it, since results quote it. One that two servers list gets a prefix for each."""

    def __init__(self) -> None:
        #: For `resources` and `resourceTemplates`: each server and its own URI or template, by the one that is shown.
        self._listed: dict[str, dict[str, tuple[str, str]]] = {"resources": {}, "resourceTemplates": {}}
        #: The server whose result last named a URI.
        self._linked: dict[str, str] = {}

    def listed(self, member: str, lists: dict[str, list[Members]]) -> dict[str, list[Members]]:
        """Note each server's list, and return them with the URIs that clients see."""
        key = "uri" if member == "resources" else "uriTemplate"
        by_uri = {
            server: {uri: entry for entry in entries if (uri := jsonrpc.read(entry.get(key), str))}
            for server, entries in lists.items()
        }
        claims = Counter(stem for entries in by_uri.values() for stem in {*map(_stem, entries)})
        routes = self._listed[member] = {}
        shown_lists: dict[str, list[Members]] = {}
        for server, entries in by_uri.items():
            for uri, entry in entries.items():
                # A template that starts with a variable would claim every URI.
                is_own = claims[_stem(uri)] == 1 and ":" in _stem(uri) and not uri.startswith(_WRAPPER)
                routes[shown := uri if is_own else f"{_WRAPPER}{server}/{uri}"] = server, uri
                shown_lists.setdefault(server, []).append(entry | {key: jsonrpc.raw(shown)})
        return shown_lists

    def note_links(self, server: str, result: Raw) -> None:
        """Note the resources that a tool's result links to or embeds, which no list need have."""
        if b'"uri"' in bytes(result) and (found := jsonrpc.read_small(result, _Result)):
            for uri in filter(None, (it.resource.uri if it.resource else it.uri for it in found.content)):
                self._linked[uri[:8192]] = server
            while len(self._linked) > MAX_LINKS:
                del self._linked[next(iter(self._linked))]

    def owner(self, uri: str) -> tuple[str, str] | None:
        """Return the server that has this URI, and its own spelling of it."""
        if uri.startswith(_WRAPPER):
            server, _, real = uri.removeprefix(_WRAPPER).partition("/")
            return server, real
        if listed := self._listed["resources"].get(uri):
            return listed
        if uri in self._linked:
            return self._linked[uri], uri
        templates = self._listed["resourceTemplates"]
        best = max((it for it in templates if uri.startswith(_stem(it))), key=lambda it: len(_stem(it)), default=None)
        return (templates[best][0], uri) if best else None

    def shown(self, server: str, uri: str) -> str:
        """Return the URI by which clients know a server's resource."""
        wrapped = f"{_WRAPPER}{server}/{uri}"
        is_wrapped = wrapped in self._listed["resources"] or any(
            it.startswith(_WRAPPER) and wrapped.startswith(_stem(it)) for it in self._listed["resourceTemplates"]
        )
        return wrapped if is_wrapped else uri


def _stem(uri: str) -> str:
    """A URI, or the part of a template before its first variable."""
    return uri.partition("{")[0]
