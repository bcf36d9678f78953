"""The operator's settings: defaults, then `settings.toml` in the state folder, then `PLUGBOX_*` variables."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field

from plugbox.log import Level
from plugbox.settings.docker import Docker
from plugbox.settings.kubernetes import Kubernetes
from plugbox.settings.limits import Limits
from plugbox.settings.network import Grants, Network
from plugbox.settings.oauth import OAuth
from plugbox.settings.reading import read_settings
from plugbox.settings.section import Count, Section
from plugbox.settings.worker import Worker

__all__ = ["Docker", "Grants", "Kubernetes", "Limits", "Network", "Settings", "Worker"]

BackendName = Literal["bubblewrap", "docker", "kubernetes"]


def _default_home(environ: Mapping[str, str] = os.environ) -> Path:
    data = environ.get("XDG_DATA_HOME") or "~/.local/share"
    return Path(environ.get("PLUGBOX_HOME") or f"{data}/plugbox").expanduser().absolute()


class Settings(Section, frozen=True, kw_only=True):
    """All that the operator can set. `Settings()` holds the defaults, and `Settings.load()` reads the rest."""

    home: Path = field(default_factory=_default_home)
    sandbox: BackendName = "bubblewrap" if sys.platform == "linux" else "docker"
    #: The host uid and gid that a root worker's sandboxes run as.
    sandbox_uid: Count = 65123
    #: More host folders for bubblewrap to show, read-only.
    toolchains: tuple[str, ...] = ()
    #: Sandboxes kept warm for new sessions. Unset means none for the library, and a few for the worker.
    pool_size: Annotated[int, Meta(ge=0)] | None = None
    #: Live sandboxes at once.
    max_sessions: Count = 1000
    #: Where secrets and OAuth tokens are kept: in private files of the state folder, or in the system's keyring.
    secret_store: Literal["file", "keyring"] = "file"
    log_level: Level | None = None
    limits: Limits = field(default_factory=Limits)
    network: Network = field(default_factory=Network)
    grants: Grants = field(default_factory=Grants)
    oauth: OAuth = field(default_factory=OAuth)
    docker: Docker = field(default_factory=Docker)
    kubernetes: Kubernetes = field(default_factory=Kubernetes)
    worker: Worker = field(default_factory=Worker)

    @classmethod
    def load(cls, environ: Mapping[str, str] = os.environ) -> "Settings":
        """`PLUGBOX_LIMITS__PROCESSES=64` sets `processes` in `[limits]`; a list or a table is given as JSON."""
        home = _default_home(environ)
        return read_settings(cls(), home / "settings.toml", environ, home=home)
