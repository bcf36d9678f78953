"""The workers and the PostgreSQL of `deploy/`, in their pods."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.cluster.calls import CONFIGURATION, begin, call, notes, path
from tests.support.kubernetes import WORKERS, until
from tests.support.model import Call, Say
from tests.support.needs import documented, tool
from tests.support.worker import ok

pytestmark = pytest.mark.kubernetes
NAMES = [f"s{number}" for number in range(8)]


def test_sessions_outlive_a_worker_a_pod_and_the_databases_pod(deploy, own_cluster):
    def write(name):
        begin(http, name)
        ok(call(http, name, "add", text=f"<{name}>"))

    def read(name):
        # A request may go out on a connection to the dead worker, and its caller is then told to try again.
        with deployment.http() as http:
            until(lambda: call(http, name, "list").status_code != 503, 180)
            return notes(http, name)

    cluster = own_cluster
    with deploy() as deployment, deployment.http() as http, ThreadPoolExecutor(4) as threads:
        assert "witness" in deployment.kubectl("exec", "deploy/plugbox-worker", "--", "plugbox", "doctor")
        list(threads.map(write, NAMES))
        deployment.kubectl("delete", "pod", "plugbox-postgres-0")
        deployment.kubectl("rollout", "status", "statefulset/plugbox-postgres")
        deployment.kill(deployment.workers()[0])
        [claim] = (it for it in cluster.list("pvc", "plugbox/session") if '"id":"s1"' in str(it["metadata"]))
        cluster("delete", "pod", claim["metadata"]["name"], "--ignore-not-found")
        deployment.workers()

        assert list(threads.map(read, NAMES)) == [f"<{name}>" for name in NAMES]
        assert len(cluster.names("pvc", "plugbox/session")) == len(NAMES)
        until(lambda: len({it["metadata"]["labels"].get("plugbox/runner") for it in cluster.list("pvc")} - {None}) == 2)


def test_the_documented_backup_brings_back_a_deployment_that_was_deleted(deploy, own_cluster, node_model, tmp_path):
    def run_documented(words):
        kubectl = f"{tool('cluster-clients/conda/bin/kubectl')} --kubeconfig {own_cluster.kubeconfig} -n {WORKERS} "
        script = documented("docs/store.md", "kubectl", words).replace("kubectl -n plugbox ", kubectl)
        subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)

    with deploy() as deployment:
        with deployment.http() as http:
            begin(http, "stopped")
            ok(call(http, "stopped", "add", text="kept"))
        deployment.kubectl("rollout", "restart", "deployment/plugbox-worker")
        deployment.kubectl("rollout", "status", "deployment/plugbox-worker")
        deployment.workers()
        made = deployment.kubectl(
            "exec", "deploy/plugbox-worker", "--", "plugbox", "tokens", "create", "acme", "--json"
        )
        token = json.loads(made)["token"]
        with deployment.sdk(token) as client:
            body = {"base": "codex", "defaultModel": "mock"} | CONFIGURATION
            harness = client.post("/harnesses", body=body, cast_to=object)["id"]
            node_model.script(Call("add", {"text": "a tenant's"}, server="notes"), Say("Saved it."))
            first = client.responses.create(input="Hello", metadata={"harness_id": harness})
        for number, pod in enumerate(deployment.workers()):  # So that one session runs on the worker that is not asked.
            with deployment.http(token) as http:
                http.base_url = f"http://{pod['status']['podIP']}:8080"
                assert http.put(path(f"on{number}", "/files/a"), content=b"file").is_success
        run_documented("backup save")
    next(tmp_path.glob("backup-*.zip")).rename(tmp_path / "backup.zip")
    until(lambda: not own_cluster.list("pvc"))

    with deploy() as deployment:
        run_documented("backup restore")
        deployment.workers()
        with deployment.http() as operator, deployment.http(token) as http, deployment.sdk(token) as client:
            assert client.responses.retrieve(first.id) == first
            node_model.script(Say("Going on."))
            assert client.responses.create(input="And?", previous_response_id=first.id).output_text == "Going on."
            assert "Saved it." in node_model.requests[0].text
            assert (notes(operator, "stopped"), notes(http, first.metadata["session_id"])) == ("kept", "a tenant's")
            assert [http.get(path(f"on{number}", "/files/a")).content for number in range(2)] == [b"file"] * 2
