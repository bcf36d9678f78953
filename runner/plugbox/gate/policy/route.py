"""The gate's permission for a connection that the worker makes itself."""

from msgspec import Struct


class Route(Struct, frozen=True):
    """Where the worker may dial one host."""

    #: The judged addresses, best first. Dial these and never the name, which may resolve differently next time.
    #: There are none only if `proxy` is to resolve the name.
    addresses: tuple[str, ...]
    #: The URL of the operator's upstream proxy, with its credentials.
    proxy: str | None = None
