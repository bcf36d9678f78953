"""A principal's packages. With a shared database they are kept there, and the state folder only has copies."""

import re
from collections.abc import Iterable

from plugbox.errors import PackageNotStored
from plugbox.plugins.packages.store import Store
from plugbox.plugins.packages.tree import Tree
from plugbox.settings import Settings
from plugbox.state import private_folder, replacing, using_state
from plugbox.worker.store import blobs
from plugbox.worker.store.database import Database
from plugbox.worker.stored import shelf_of


class Packages(Store):
    """A package store that fetches from the shared database what this machine lacks."""

    def __init__(self, settings: Settings, database: Database, principal: str) -> None:
        super().__init__(settings, shelf_of(principal))
        self._database, self._prefix = database, self._folder.relative_to(settings.home).as_posix()

    def name_of(self, digest: str) -> str:
        """The package's name among the database's blobs."""
        return f"{self._prefix}/{digest}"

    def get(self, digest: str) -> Tree:
        if self._database.shared and re.fullmatch("[0-9a-f]{64}", digest) and not self.touch(digest):
            with using_state(), replacing(private_folder(self._folder) / digest) as file:
                file.writelines(blobs.parts(self._database, self.name_of(digest), PackageNotStored))
        return super().get(digest)

    async def share(self, digests: Iterable[str]) -> None:
        """Call this before a record that names these packages is stored."""
        for digest in digests if self._database.shared else ():
            await blobs.put_file(self._database, self.name_of(digest), self._folder / digest)
