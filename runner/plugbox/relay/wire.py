"""The former name of `plugbox_bridge.jsonrpc`."""

from plugbox_bridge.jsonrpc import *  # noqa: F403
