"""All of `deploy/` on the throwaway cluster, with a mock model that its workers can reach."""

import subprocess
from contextlib import contextmanager

import httpx
import openai

from tests.support.cluster_network import serving
from tests.support.kubernetes import NODE, SESSIONS, WORKERS, until
from tests.support.postgres import KEY
from tests.support.worker import TOKEN


class Deployment:
    """The workers, as a client of their Service and as an operator see them."""

    def __init__(self, cluster, address):
        self.cluster, self.url = cluster, f"http://{address}:8080"

    def kubectl(self, *arguments):
        return self.cluster(*arguments, namespace=WORKERS)

    def http(self, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=300, trust_env=False)

    def sdk(self, token=TOKEN, **options):
        http_client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=token, http_client=http_client, **options)

    def workers(self):
        """Wait until there are just two, both ready, and return their pods, the older first."""

        def ready():
            pods = self.cluster.list("pods", "plugbox/role=worker", namespace=WORKERS)
            states = [each["ready"] for it in pods for each in it["status"].get("containerStatuses", ())]
            is_settled = states == [True, True] and not any("deletionTimestamp" in it["metadata"] for it in pods)
            return is_settled and sorted(pods, key=lambda it: it["metadata"]["creationTimestamp"])

        return until(ready, 600)

    def kill(self, pod):
        """As the loss of its machine would: with no warning, and with its state folder."""
        container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        subprocess.run([*self.cluster.ctr, "task", "kill", "--signal", "SIGKILL", container], check=True)
        self.kubectl("delete", "pod", pod["metadata"]["name"], "--grace-period=1", "--wait=false")


@contextmanager
def deployed(cluster, postgres_image, model):
    """Leaving the block deletes the workers, the database and the sessions."""
    entries = {"PLUGBOX_TOKEN": TOKEN, "PLUGBOX_WORKER__DATABASE_KEY": KEY, "PGPASSWORD": "p@ss/w:rd%"}
    entries |= {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": model.key, "PLUGBOX_NETWORK__POLICY": "none"}
    entries |= {"PLUGBOX_KUBERNETES__NAMESPACE": SESSIONS, "PLUGBOX_KUBERNETES__REQUEST_CPUS": "0.005"}
    entries |= {"KUBERNETES_SERVICE_HOST": NODE, "KUBERNETES_SERVICE_PORT": "6443"}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "plugbox"}, "stringData": entries}
    objects = {it["kind"]: it for it in cluster.deployable("workers")}
    database = cluster.deployable("postgres")
    [server] = (it for it in database if it["kind"] == "StatefulSet")
    server["spec"]["template"]["spec"]["containers"][0]["image"] = postgres_image
    workers = objects.pop("Deployment")
    cluster.stock_volumes()
    cluster.apply([secret, *objects.values(), *database], WORKERS)
    address = {it["metadata"]["name"]: it["spec"]["clusterIP"] for it in cluster.list("services", namespace=WORKERS)}
    # This cluster has no DNS.
    alias = {"ip": address["plugbox-postgres"], "hostnames": ["plugbox-postgres"]}
    workers["spec"]["template"]["spec"]["hostAliases"] = [alias]
    deployment = Deployment(cluster, address["plugbox"])
    with serving(cluster):
        try:
            cluster.apply([workers], WORKERS)
            deployment.workers()
            yield deployment
        finally:
            print(deployment.kubectl("logs", "--selector", "plugbox/role", "--tail", "40", "--ignore-errors"))
            deployment.kubectl("delete", "deployment,statefulset", "--all")
            deployment.kubectl("delete", "pods,pvc", "--all", "--grace-period=1")
            cluster.clear()
