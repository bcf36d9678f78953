"""Fixtures for the Kubernetes back end. They use only the cluster that `scripts/test-kubernetes` names."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest
import yaml

from plugbox.settings import Kubernetes, Settings
from tests.support.needs import ROOT, lacking, tool

SESSIONS, WORKERS = "plugbox-test-sessions", "plugbox-test"
IMAGE = os.environ.get("PLUGBOX_TEST_IMAGE", "localhost/plugbox-agents")
#: The node and the pods of `scripts/engine`.
NODE, _POD_NETWORK = "10.88.0.1", "10.88.0.0/24"
_CHAIN = "PLUGBOX-POLICY"
#: As it was before any test, since some name a proxy in it.
_ENVIRONMENT = dict(os.environ)


def kubectl(*arguments, input=None):
    command = [tool("cluster-clients/conda/bin/kubectl"), *map(str, arguments)]
    done = subprocess.run(command, input=input, env=_ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def manifests(folder=""):
    """The objects that a folder of `deploy/` makes."""
    return list(yaml.safe_load_all(kubectl("kustomize", ROOT / "deploy" / folder)))


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.3)
    return result


def with_kubernetes(settings, **changes):
    return msgspec.structs.replace(settings, kubernetes=msgspec.structs.replace(settings.kubernetes, **changes))


class Administrator:
    """Drives a cluster with kubectl. `folder` is that of `scripts/engine`, or None for a user's own cluster."""

    def __init__(self, kubeconfig, folder):
        self.kubeconfig, self.folder = kubeconfig, folder

    def __call__(self, *arguments, namespace=SESSIONS, input=None):
        return kubectl("--kubeconfig", self.kubeconfig, "--namespace", namespace, *arguments, input=input)

    @property
    def ctr(self):
        """The command for the throwaway cluster's containerd."""
        return ["ctr", "--address", self.folder / "containerd.sock", "--namespace", "k8s.io"]

    def list(self, kind, selector="", namespace=SESSIONS):
        return json.loads(self("get", kind, "--selector", selector, "--output", "json", namespace=namespace))["items"]

    def names(self, kind, selector=""):
        """Of the objects that are not being deleted."""
        found = [it["metadata"] for it in self.list(kind, selector)]
        return {it["name"] for it in found if "deletionTimestamp" not in it}

    def apply(self, objects, namespace=SESSIONS):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self("apply", "--filename", "-", input=listed, namespace=namespace)

    def deployable(self, folder):
        """A folder of `deploy/`, in the tests' own namespaces and with their images."""
        renamed = {"plugbox-sessions": SESSIONS, "plugbox": WORKERS}
        text = json.dumps(manifests(folder)).replace('"localhost/plugbox-agents"', json.dumps(IMAGE))
        for it in (objects := json.loads(text)):
            if it["kind"] == "Namespace":
                it["metadata"]["name"] = renamed[it["metadata"]["name"]]
            for holder in (it["metadata"], *it.get("subjects", ())):
                if "namespace" in holder:
                    holder["namespace"] = renamed[holder["namespace"]]
        return objects

    def set_up(self, kubeconfig):
        """Make the sessions' namespace, and write a kubeconfig that has the workers' Role and no more."""
        self.apply(self.deployable("sessions"))
        self.apply([it for it in self.deployable("workers") if it["kind"] in ("Namespace", "ServiceAccount")], WORKERS)
        self("rollout", "status", "deployment/plugbox-witness")
        self.enforce()
        config = json.loads(self("config", "view", "--minify", "--flatten", "--output", "json"))
        token = self("create", "token", "plugbox-worker", "--duration", "2h", namespace=WORKERS)
        config["users"][0]["user"] = {"token": token.strip()}
        kubeconfig.write_text(json.dumps(config))
        return Kubernetes(kubeconfig=str(kubeconfig), namespace=SESSIONS, image=IMAGE, request_cpus=0.01)

    def enforce(self, verdict="DROP", but=()):
        """Do a network plugin's work on the throwaway cluster: no pod starts a connection, `but` those addresses."""
        if not self.folder:
            return
        # This must never touch the machine's own rules.
        assert os.readlink("/proc/self/ns/net") == os.readlink(
            f"/proc/{(self.folder / 'pid').read_text().strip()}/ns/net"
        )
        rules = [
            "-m conntrack --ctstate ESTABLISHED -j ACCEPT",
            *(f"-s {address} -j ACCEPT" for address in but),
            f"-i node0 -s {_POD_NETWORK} -j {verdict}",
        ]
        lines = ["*filter", f":{_CHAIN} -", *(f"-A {chain} -j {_CHAIN}" for chain in ("INPUT", "FORWARD"))]
        lines += [*(f"-A {_CHAIN} {rule}" for rule in rules), "COMMIT", ""]
        subprocess.run(["iptables-restore"], input="\n".join(lines), text=True, check=True)

    @contextmanager
    def enforcing(self, verdict="DROP", but=()):
        self.enforce(verdict, but)
        try:
            yield
        finally:
            self.enforce()

    def stock_volumes(self, wanted=40):
        """Do a provisioner's work on the throwaway cluster."""
        if not self.folder:
            return
        spare = sum("claimRef" not in it["spec"] for it in self.list("persistentvolumes"))
        if spare < wanted - 10:
            self.apply([self._volume(os.urandom(6).hex()) for _ in range(wanted - spare)])

    def clear(self):
        kinds, ours = "pods,persistentvolumeclaims,leases", "plugbox/role,plugbox/role!=witness"
        self("delete", kinds, "--selector", ours, "--wait=false", "--ignore-not-found")

    def _volume(self, name):
        (path := self.folder / "volumes" / name).mkdir(parents=True)
        node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
        spec = {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Ti"},
            "local": {"path": str(path)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [node]}},
        }
        return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}


def named_cluster():
    """None unless `scripts/test-kubernetes` has named one. KUBECONFIG alone is never taken as consent."""
    kubeconfig, folder = os.environ.get("PLUGBOX_TEST_KUBECONFIG"), os.environ.get("PLUGBOX_TEST_CLUSTER")
    return Administrator(kubeconfig, Path(folder) if folder else None) if kubeconfig else None


@pytest.fixture(scope="session")
def cluster():
    return named_cluster() or lacking("a Kubernetes cluster (scripts/test-kubernetes starts one)")


@pytest.fixture
def own_cluster(cluster):
    """For a test that changes the cluster's network, or reads its node's files."""
    if not cluster.folder:
        pytest.skip("needs the throwaway cluster")
    return cluster


@pytest.fixture(scope="session")
def kubernetes_table(cluster, tmp_path_factory):
    return cluster.set_up(tmp_path_factory.mktemp("kubernetes") / "kubeconfig")


@pytest.fixture
def kubernetes_settings(cluster, kubernetes_table, home):
    """Tests share one namespace, so they run one at a time."""
    cluster.stock_volumes()
    yield Settings(home=home, sandbox="kubernetes", kubernetes=kubernetes_table)
    cluster.clear()
