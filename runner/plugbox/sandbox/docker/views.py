"""Shows installs in a container, as an overlay that the engine mounts as a volume.

The engine mounts as root, and by path. So each layer is the top folder of a volume, which no sandbox can replace with
a link: the installs' volumes lie below, and the session's own state volume on top.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from plugbox.sandbox import layout
from plugbox.sandbox.backend import Install
from plugbox.sandbox.docker import container

if TYPE_CHECKING:
    from docker import APIClient

#: A mount's options must fit one page. Further installs are copied.
_MAX_LAYERS = 24


class Views(Struct, frozen=True):
    """What a container has at `layout.VIEWS`. With no installs, that is the state volume itself."""

    storage: str
    installs: Sequence[Install] = ()
    #: The options of the overlay, if its volume has yet to be made.
    options: str | None = None

    @property
    def label(self) -> str:
        return msgspec.json.encode(self.installs).decode()

    def mount(self, labels: dict[str, str]) -> dict[str, Any]:
        source = container.volumes(self.storage)[layout.VIEWS if self.installs else layout.STATE]
        volume: dict[str, Any] = {"NoCopy": True, "Labels": labels}
        if self.options:
            driver = {"type": "overlay", "device": "overlay", "o": self.options}
            volume["DriverConfig"] = {"Name": "local", "Options": driver}
        return {"Type": "volume", "Source": source, "Target": layout.VIEWS, "VolumeOptions": volume}


def choose(storage: str, wanted: Sequence[Install], user: container.User, client: "APIClient") -> Views:
    """All containers of one storage get the same mount, since two overlays would not see each other's writes."""
    from docker.errors import NotFound

    for other in client.containers(all=True, filters={"label": f"{container.STORAGE_LABEL}={storage}"}):
        return Views(storage, msgspec.json.decode(other["Labels"].get(container.VIEWS_LABEL, "[]"), type=list[Install]))
    layers: dict[Install, PurePosixPath] = {}
    for install in list({install.root: install for install in wanted}.values())[:_MAX_LAYERS]:
        with suppress(NotFound):
            volume = client.inspect_volume(container.volumes(install.id)[layout.STATE])
            if (volume["Labels"] or {}).get(container.USER_LABEL) == str(user):  # Else its files could not be changed.
                layers[install] = PurePosixPath(volume["Mountpoint"])
    if not layers:
        return Views(storage)
    names = container.volumes(storage)
    with suppress(NotFound):
        client.remove_volume(names[layout.VIEWS])
    # The `local` driver keeps each volume in NAME/_data. The overlay's scratch folder goes beside its own mount point.
    data = next(iter(layers.values()))
    upper, work = data.parents[1] / names[layout.STATE] / data.name, data.parents[1] / names[layout.VIEWS]
    lower = ":".join(map(str, layers.values()))
    options = f"nosuid,nodev,lowerdir={lower},upperdir={upper},workdir={work},index=off,metacopy=off,redirect_dir=off"
    return Views(storage, list(layers), options)
