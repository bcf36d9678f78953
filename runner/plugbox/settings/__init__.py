"""The operator's settings: defaults, then `settings.toml` in the state folder, then `PLUGBOX_*` variables."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from plugbox.errors import InvalidInput
from plugbox.log import Level
from plugbox.settings.docker import Docker
from plugbox.settings.kubernetes import Kubernetes
from plugbox.settings.limits import Limits
from plugbox.settings.network import Grants, Network
from plugbox.settings.section import Count, Section
from plugbox.settings.worker import Worker

__all__ = ["Docker", "Grants", "Kubernetes", "Limits", "Network", "Settings", "Worker"]

BackendName = Literal["bubblewrap", "docker", "kubernetes"]
_PREFIX = "PLUGBOX_"


def _default_home(environ: Mapping[str, str] = os.environ) -> Path:
    data = environ.get("XDG_DATA_HOME") or "~/.local/share"
    return Path(environ.get("PLUGBOX_HOME") or f"{data}/plugbox").expanduser().absolute()


class Settings(Section, frozen=True, kw_only=True):
    """`Settings()` holds the defaults; `Settings.load()` reads what the operator has set."""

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
    log_level: Level | None = None
    limits: Limits = field(default_factory=Limits)
    network: Network = field(default_factory=Network)
    grants: Grants = field(default_factory=Grants)
    docker: Docker = field(default_factory=Docker)
    kubernetes: Kubernetes = field(default_factory=Kubernetes)
    worker: Worker = field(default_factory=Worker)

    @classmethod
    def load(cls, environ: Mapping[str, str] = os.environ) -> "Settings":
        """`PLUGBOX_LIMITS__PROCESSES=64` sets `processes` in `[limits]`; a list or a table is given as JSON."""
        home = _default_home(environ)
        file = home / "settings.toml"
        try:
            values = msgspec.toml.decode(file.read_text("utf-8-sig")) if file.exists() else {}
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise InvalidInput(f"Cannot read {file}: {error}.") from None
        for name, text in environ.items():
            if name.startswith(_PREFIX) and text:
                _assign(values, name, text)
        try:
            settings = msgspec.convert({**values, "home": home}, cls, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidInput(f"Bad setting in {file} or in a {_PREFIX}* variable: {error}.") from None
        return settings


def _assign(values: dict[str, Any], name: str, text: str) -> None:
    *tables, key = path = name.removeprefix(_PREFIX).lower().split("__")
    if path[0] not in Settings.__struct_fields__:
        return  # PLUGBOX_TOKEN and the bridge's variables share the prefix.
    try:
        for table in tables:
            values = values.setdefault(table, {})
        values[key] = msgspec.json.decode(text) if text[0] in "[{" else text
    except (msgspec.DecodeError, TypeError, AttributeError) as error:
        raise InvalidInput(f"Bad value in {name}: {error}.") from None
