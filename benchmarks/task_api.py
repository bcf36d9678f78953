"""The task API with a usual history and with ten times that, on Codex and an instant model. It has only HTTP.

The floor is a request that reads nothing from the store.
"""

import asyncio
import io
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from benchmarks.growth import Trial, compare, rows, timed
from benchmarks.harness import Result, put_clients_on_path
from plugbox import Network, Settings
from tests.support.model import MockModel, Shell
from tests.support.worker import RunningWorker, ok

FLOOR = "a request that reads nothing"


def measure(rounds: int) -> list[Result]:
    put_clients_on_path()
    with TemporaryDirectory() as folder, MockModel() as model, ExitStack() as stack:
        tenants = {}
        for scale in 1, 10:
            settings = Settings(home=Path(folder, str(scale)), network=Network(policy="none"))
            worker = RunningWorker(settings, {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": model.key})
            stack.callback(worker.stop)
            tenants[scale] = Tenant(worker, model)
        return asyncio.run(_measure(rounds, tenants))


async def _measure(rounds: int, tenants: dict[int, "Tenant"]) -> list[Result]:
    results = []
    for case, usual, trial in (
        ("A request as one of {} tenants", 5, Tenant.usage),
        ("List {} sessions", 3, Tenant.sessions),
        ("List a session's {} tasks", 10, Tenant.turns),
        ("Continue a response after {} tasks", 10, Tenant.continued),
        ("List a session's {:,} files", 100, Tenant.files),
        ("A zip of {:,} files", 100, Tenant.archive),
        ("Upload {} MB", 2, Tenant.upload),
        ("A task that is given {} uploads", 5, Tenant.with_uploads),
    ):
        trials = {usual * scale: {"HTTP": trial(it, usual * scale), FLOOR: it.floor} for scale, it in tenants.items()}
        results += rows(case, await compare(rounds, trials), FLOOR)
    return results


class Tenant:
    """One tenant of a worker. Each method makes a history of that size, and gives the trial."""

    def __init__(self, worker: RunningWorker, model: MockModel) -> None:
        self._worker, self._model, self._http = worker, model, worker.tenant("own")
        self.floor = timed(lambda: self._http.get("/v1/uhp").status_code, 200)

    def _task(self, **body: object) -> dict:
        response = ok(self._http.post("/v1/responses", json={"input": "Go on.", "model": "mock"} | body))
        if response["status"] != "completed":
            raise RuntimeError(f"a task ended as {response}")
        return response

    def _continue(self, **body: object) -> bool:
        self._latest = self._task(previous_response_id=self._latest["id"], **body)
        return True

    def _listing(self, path: str, field: str, size: int) -> Trial:
        return timed(lambda: len(ok(self._http.get(path))[field]), size)

    @property
    def _session(self) -> str:
        return f"/v1/sessions/{self._latest['metadata']['session_id']}"

    def usage(self, size: int) -> Trial:
        for number in range(1, size):
            self._worker.tenant(f"other{number}")
        return timed(lambda: self._http.get("/runner/v1/usage").status_code, 200)

    def sessions(self, size: int) -> Trial:
        for _ in range(size):
            self._latest = self._task()
        return self._listing("/v1/sessions?limit=100", "sessions", size)

    def turns(self, size: int) -> Trial:
        for _ in range(1, size):
            self._continue()
        return self._listing(f"{self._session}/turns", "turns", size)

    def files(self, size: int) -> Trial:
        self._model.script(Shell(f"for n in $(seq {size}); do echo $n > $n.txt; done"))
        self._continue()
        return self._listing(f"{self._session}/files", "files", size)

    def archive(self, size: int) -> Trial:
        url = f"{self._session}/files/archive"
        return timed(lambda: len(ZipFile(io.BytesIO(self._http.get(url).content)).namelist()), size)

    def _upload(self, name: str, content: bytes) -> dict:
        return ok(self._http.post("/v1/files", files={"file": (name, content)}))

    def upload(self, size: int) -> Trial:
        content = os.urandom(size * 10**6)
        return timed(lambda: self._upload("data", content)["bytes"], len(content))

    def with_uploads(self, size: int) -> Trial:
        parts = [{"type": "input_file", "file_id": self._upload(f"{n}.in", bytes(1000))["id"]} for n in range(size)]
        return timed(partial(self._continue, input=[{"role": "user", "content": parts}]))

    def continued(self, size: int) -> Trial:
        return timed(self._continue)
