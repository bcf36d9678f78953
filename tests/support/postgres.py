"""A real PostgreSQL on a unix socket or in an image, and the worker's settings for it."""

import os
import shutil
import subprocess
import tempfile
from hashlib import sha256
from pathlib import Path

import psycopg
import pytest

from tests.support.needs import lacking, tool

KEY = "0123456789abcdef" * 4
_NOBODY = 65534


class Postgres:
    def __init__(self, folder):
        self.folder = folder
        # It refuses to run as root.
        self._user = {} if os.geteuid() else {"user": _NOBODY, "group": _NOBODY}
        if self._user:
            os.chown(folder, _NOBODY, _NOBODY)
        self.run("initdb", "--pgdata", "data", "--username", "plugbox", "--encoding", "UTF8", "--no-sync")

    def run(self, program, *arguments):
        command = [tool(f"postgres/conda/bin/{program}"), *arguments]
        return subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **self._user).stdout

    def start(self):
        self.run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", f"-c listen_addresses= -k {self.folder}")

    def stop(self):
        """As a crash would."""
        self.run("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def new_database(self):
        name = f"d{os.urandom(6).hex()}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://plugbox@/{name}?host={self.folder}"


def environment_for(url):
    return {"PLUGBOX_WORKER__DATABASE_URL": url, "PLUGBOX_WORKER__DATABASE_KEY": KEY} if url else {}


@pytest.fixture(scope="session")
def postgres():
    server = Postgres(Path(tempfile.mkdtemp(prefix="plugbox-postgres-")))
    server.start()
    yield server
    server.stop()
    shutil.rmtree(server.folder)


@pytest.fixture(scope="session")
def postgres_image(docker_client, tmp_path_factory):
    """The name of an image that stands in for the official one, with the same server as `postgres`."""
    recipe, prefix = Path(__file__).with_name("postgres_image"), Path(tool("postgres/conda/bin/postgres")).parents[1]
    if not docker_client.images(base := "localhost/plugbox-worker:latest"):
        lacking("the worker's image (scripts/prepare-docker builds it)")
    inputs = b"".join(it.read_bytes() for it in (*sorted(recipe.iterdir()), prefix.parent / "stamp"))
    if not docker_client.images(tag := f"localhost/plugbox-test-postgres:{sha256(inputs).hexdigest()[:12]}"):
        context = shutil.copytree(recipe, tmp_path_factory.mktemp("image") / "context")
        shutil.copytree(prefix, context / "conda", symlinks=True, ignore=shutil.ignore_patterns("include", "*.a"))
        arguments = f"--build-arg=BASE={base}", f"--build-arg=PREFIX={prefix.resolve()}"
        subprocess.run(["docker", "build", "--quiet", "--network=none", "--tag", tag, *arguments, context], check=True)
    return tag


@pytest.fixture
def database_url(postgres):
    return postgres.new_database()


@pytest.fixture(params=["sqlite", "postgres"])
def any_database_url(request):
    """Runs a test on each kind of store. It is empty for SQLite."""
    return request.getfixturevalue("database_url") if request.param == "postgres" else ""
