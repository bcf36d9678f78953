"""Does kube-proxy's work for the workers' namespace of the throwaway cluster, and lets its pods connect."""

import json
import subprocess
import threading
from contextlib import contextmanager

from tests.support.kubernetes import WORKERS, until
from tests.support.needs import tool


def _rules(services, pods):
    """As kube-proxy's: each new connection goes to a ready pod at random, and then stays with that pod."""
    for service in services:
        spec, port = service["spec"], service["spec"]["ports"][0]["port"]
        ready = [
            it["status"]["podIP"]
            for it in pods
            if it["metadata"].get("labels") and spec["selector"].items() <= it["metadata"]["labels"].items()
            if "deletionTimestamp" not in it["metadata"]
            if any((each["type"], each["status"]) == ("Ready", "True") for each in it["status"]["conditions"])
        ]
        match = f"-d {spec['clusterIP']} -p tcp --dport {port}"
        for number, address in enumerate(ready):
            chance = f"-m statistic --mode random --probability {1 / (len(ready) - number)}"
            yield from (f"-A {chain} {match} {chance} -j DNAT --to {address}" for chain in ("PREROUTING", "OUTPUT"))
    yield "-A POSTROUTING -m conntrack --ctstate DNAT -j MASQUERADE"


@contextmanager
def serving(cluster):
    """Follows the pods, during the block. The Services must exist."""
    services, pods = until(lambda: cluster.list("services", namespace=WORKERS)), {}

    def program():
        live = [it for it in pods.values() if it["status"]["phase"] != "Failed" and "podIP" in it["status"]]
        cluster.enforce(but=[it["status"]["podIP"] for it in live])  # This checks whose rules they are.
        lines = ["*nat", *_rules(services, live), "COMMIT", ""]
        subprocess.run(["iptables-restore"], input="\n".join(lines), text=True, check=True)

    def follow():
        for event in map(json.loads, watch.stdout):
            pods[uid := event["object"]["metadata"]["uid"]] = event["object"]
            if event["type"] == "DELETED":
                del pods[uid]
            program()

    path = f"/api/v1/namespaces/{WORKERS}/pods?watch=1&timeoutSeconds=86400"
    command = [tool("cluster-clients/conda/bin/kubectl"), "--kubeconfig", cluster.kubeconfig, "get", "--raw", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
        (following := threading.Thread(target=follow)).start()
        try:
            yield
        finally:
            watch.terminate()
            following.join()
            pods.clear()
            program()
