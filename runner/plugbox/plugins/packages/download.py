"""Downloads one file, within a bound on its size and time."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import httpx2

from plugbox.errors import FetchFailed, FileTooLarge
from plugbox.plugins.packages.sources import is_local, shown_source
from plugbox.plugins.packages.spool import scratch_folder
from plugbox.state import using_state

_SECONDS, _SILENT_SECONDS = 900, 60


def check_url(url: str, *, local: bool) -> None:
    """Only a `local` origin, such as the user, may name this machine, and only there may HTTPS be missing."""
    schemes = (("http://", "https://") if local else ()) if is_local(url) else ("https://",)
    if not url.startswith(schemes):
        raise FetchFailed(f"Cannot fetch {shown_source(url)}: it must be an HTTPS URL of another machine.")


@contextmanager
def downloaded(url: str, home: Path, max_bytes: int, *, local: bool, checksum: str | None = None) -> Iterator[Path]:
    """The file, which lasts for the block. `checksum` is its SHA-256 in hex. This blocks."""
    check_url(url, local=local)
    shown, digest, deadline = shown_source(url), sha256(), time.monotonic() + _SECONDS
    hooks = {"request": [lambda request: check_url(str(request.url), local=is_local(url))]}
    with using_state(), tempfile.TemporaryDirectory(prefix="fetch-", dir=scratch_folder(home)) as folder:
        path = Path(folder, "download")
        try:
            with (
                httpx2.Client(follow_redirects=True, timeout=_SILENT_SECONDS, event_hooks=hooks) as client,
                client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response,
                path.open("wb") as file,
            ):
                if not response.is_success:
                    raise FetchFailed(f"Cannot fetch {shown}: HTTP {response.status_code}.")
                for piece in response.iter_bytes():
                    if file.tell() + len(piece) > max_bytes:
                        raise FileTooLarge(f"{shown} has over {max_bytes:,} bytes.", max_bytes=max_bytes)
                    if time.monotonic() > deadline:
                        raise FetchFailed(f"Cannot fetch {shown}: it did not finish in {_SECONDS} s.")
                    file.write(piece)
                    digest.update(piece)
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise FetchFailed(f"Cannot fetch {shown}: {error}.") from None
        if checksum is not None and checksum.lower() != digest.hexdigest():
            raise FetchFailed(f"{shown} is not the file that was listed: its SHA-256 is {digest.hexdigest()}.")
        yield path
