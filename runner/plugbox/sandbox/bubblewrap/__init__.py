"""The bubblewrap back end: Linux namespaces, with no daemon."""

from plugbox.sandbox.bubblewrap.backend import Bubblewrap as create

__all__ = ["create"]
