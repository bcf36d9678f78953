"""The `[docker]` table."""

from plugbox.settings.section import Section


class Docker(Section, frozen=True, kw_only=True):
    """The image and the runtime of the Docker back end's containers."""

    #: An image with Python 3.9 or later, pulled if it is missing. Unset means Plugbox's own, built if it is missing.
    image: str | None = None
    #: Whether Plugbox's own image is the larger one, with Codex, Goose and Pi. Commands that run turns set this.
    agents: bool = False
    #: An OCI runtime that the engine knows, such as gVisor's `runsc`.
    runtime: str | None = None
