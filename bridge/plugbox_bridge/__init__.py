"""A bridge from MCP over SSE or Streamable HTTP to stdio."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plugbox_bridge.bridge import Bridge
    from plugbox_bridge.remote import Auth, Rejection, Remote, Route

__all__ = ["Auth", "Bridge", "Rejection", "Remote", "Route"]


def __getattr__(name: str) -> object:
    """Import on first use: the command does without asyncio, and `lines` without libcurl."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.bridge" if name == "Bridge" else f"{__name__}.remote"), name)
