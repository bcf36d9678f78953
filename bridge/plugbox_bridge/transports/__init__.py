"""MCP's two HTTP transports."""

from plugbox_bridge.link import Link, Transport


def transport_for(link: Link) -> Transport:
    """The transport that a link's server declares. Only that one is imported."""
    if link.remote.transport == "sse":
        from plugbox_bridge.transports.legacy import LegacySse

        return LegacySse(link)
    from plugbox_bridge.transports.streamable import StreamableHttp

    return StreamableHttp(link)
