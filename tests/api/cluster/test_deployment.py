"""The workers of `deploy/`, in their pods."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.api.cluster.calls import begin, call, notes
from tests.support.kubernetes import SESSIONS, WORKERS, until
from tests.support.worker import TOKEN, ok

pytestmark = pytest.mark.kubernetes
NAMES = [f"s{number}" for number in range(20)]


@pytest.fixture
def workers(settings, own_cluster):
    """Each worker's pod, by the address that the Service has for it."""
    cluster = own_cluster
    entries = {"PLUGBOX_TOKEN": TOKEN, "PLUGBOX_KUBERNETES__NAMESPACE": SESSIONS}
    entries["PLUGBOX_KUBERNETES__REQUEST_CPUS"] = str(settings.kubernetes.request_cpus)
    # This cluster has no kube-proxy, so no Service's own address works, the API server's included.
    entries |= {"KUBERNETES_SERVICE_HOST": "10.88.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "plugbox"}, "stringData": entries}
    cluster.apply([secret, *cluster.deployable("workers")], WORKERS)

    def pods():
        found = {it["status"].get("podIP"): it for it in cluster.list("pods", namespace=WORKERS)}
        return len(found) == 2 and None not in found and found

    def served():
        slices = cluster.list("endpointslices", namespace=WORKERS)
        return {end["addresses"][0] for it in slices for end in it["endpoints"] or () if end["conditions"]["ready"]}

    with cluster.enforcing(but=(addresses := set(until(pods)))):
        try:
            until(lambda: served() == addresses, 180)
            yield pods()
            print(cluster("logs", "--selector", "plugbox/role=worker", "--tail", "50", namespace=WORKERS))
        finally:
            cluster("delete", "deployment", "plugbox-worker", "--cascade=foreground", namespace=WORKERS)


def test_twenty_sessions_outlive_a_worker_and_a_pod(workers, own_cluster):
    cluster, headers = own_cluster, {"Authorization": f"Bearer {TOKEN}"}
    clients = [
        httpx.Client(base_url=f"http://{it}:8080", headers=headers, timeout=300, trust_env=False) for it in workers
    ]
    doomed, survivor = clients

    def write(number, name):
        begin(clients[number % 2], name)
        ok(call(clients[1 - number % 2], name, "add", text=f"<{name}>"))

    def read(name):
        # A request may go out on a connection to the dead worker, and its caller is then told to try again.
        if (response := call(survivor, name, "list")).status_code == 503:
            assert "was lost during the request" in response.text
            response = call(survivor, name, "list")
        assert response.status_code in (200, 409), response.text
        if response.status_code == 409:
            assert response.json()["error"]["code"] == "plugbox_configuration_lost"
            begin(survivor, name)
        assert f"<{name}>" in (listed := notes(survivor, name)) and listed.count("<") == 1
        return response.status_code

    with doomed, survivor, ThreadPoolExecutor(10) as threads:
        list(threads.map(write, range(len(NAMES)), NAMES))

        pod = next(iter(workers.values()))
        container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        ctr = ["ctr", "--address", cluster.folder / "containerd.sock", "--namespace", "k8s.io"]
        subprocess.run([*ctr, "task", "kill", "--signal", "SIGKILL", container], check=True)
        cluster("delete", "pod", pod["metadata"]["name"], "--grace-period=1", namespace=WORKERS)
        [claim] = (it for it in cluster.list("pvc", "plugbox/session") if '"id":"s1"' in str(it["metadata"]))
        cluster("delete", "pod", claim["metadata"]["name"])

        assert list(threads.map(read, NAMES)) == [409, 200] * 10
    assert len(cluster.names("pvc", "plugbox/session")) == len(NAMES)
    until(lambda: len({it["metadata"]["labels"].get("plugbox/runner") for it in cluster.list("pvc")} - {None}) == 1)
