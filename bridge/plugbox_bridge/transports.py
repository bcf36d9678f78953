"""The link for each declared transport."""

from plugbox_bridge.link import Link


def link_class(transport: str) -> type[Link]:
    if transport == "sse":
        from plugbox_bridge.legacy import LegacyLink

        return LegacyLink
    from plugbox_bridge.stateless import StatelessLink

    return StatelessLink
