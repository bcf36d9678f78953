"""What can be judged without a cluster: specs, reasons, the Role and the manifests."""

import ast
import shutil
import subprocess
import sys
from collections import defaultdict

import pytest
from kubernetes_asyncio.client import models

from plugbox.errors import InvalidInput, SandboxError
from plugbox.sandbox.backend import Mounts, PluginFolder, Workspace, new_storage, open_backend
from plugbox.sandbox.kubernetes import cluster, heartbeat, isolation, objects, reasons
from plugbox.settings import Kubernetes, Settings
from tests.support.kubernetes import kubectl, manifests
from tests.support.needs import ROOT

CHOSEN = Kubernetes(
    image="registry.example/agents:1",
    storage_class="fast",
    runtime_class="gvisor",
    node_selector={"pool": "plugins"},
    tolerations=({"key": "plugins", "operator": "Exists"},),
)
SETTINGS = Settings(sandbox="kubernetes", kubernetes=CHOSEN)
POD = objects.pod(SETTINGS, "0" * 24, "runner", prepared=False)
CLAIM = objects.claim(SETTINGS, "0" * 24, {})


@pytest.fixture(scope="module")
def deployed():
    """By kind, and then by name."""
    found = defaultdict(dict)
    for it in manifests():
        found[it["kind"]][it["metadata"]["name"]] = it
    return found


def assert_restricted(spec):
    """kubernetes.io/docs/concepts/security/pod-security-standards"""
    assert not spec.keys() & {"hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace"}
    for volume in spec.get("volumes", ()):
        assert volume.keys() <= {"name", "emptyDir", "downwardAPI", "persistentVolumeClaim"}
    context = spec["securityContext"]
    assert context["runAsNonRoot"] and context["runAsUser"] > 0
    assert context["seccompProfile"] == {"type": "RuntimeDefault"}
    assert {it["name"] for it in context.get("sysctls", ())} <= {"net.ipv4.ip_unprivileged_port_start"}
    assert spec["enableServiceLinks"] is False
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        }
        assert all("hostPort" not in port for port in container.get("ports", ()))
        assert all(container["resources"][kind].keys() == {"cpu", "memory"} for kind in ("requests", "limits"))


def assert_schema(value, kind, path):
    """Each field must be one that the client's models, made from Kubernetes' OpenAPI document, have."""
    kind = kind.lower() if kind.startswith(("List[", "Dict[")) and "V1" not in kind else kind
    if value is None or kind == "object":
        return
    if kind.lower().startswith("list["):
        assert isinstance(value, list), path
        for item in value:
            assert_schema(item, kind[5:-1], path)
    elif kind.lower().startswith("dict"):
        assert all(isinstance(it, str) for it in value.values()), path
    elif model := getattr(models, kind, None):
        fields = {name: model.openapi_types[attribute] for attribute, name in model.attribute_map.items()}
        for name, item in value.items():
            assert name in fields, f"{path}.{name}"
            assert_schema(item, fields[name], f"{path}.{name}")
    else:
        assert type(value).__name__ == kind, path


def test_a_sandboxes_pod_is_restricted_and_has_no_token():
    assert_restricted(POD["spec"])
    assert POD["spec"]["automountServiceAccountToken"] is False
    assert POD["spec"]["terminationGracePeriodSeconds"] > 0
    # Kubernetes would expand these in a command.
    assert all("$" not in word for word in objects.command("receive"))


def test_the_settings_reach_the_pod_and_the_claim():
    spec = POD["spec"]
    assert {it["image"] for it in spec["containers"] + spec["initContainers"]} == {CHOSEN.image}
    assert (spec["runtimeClassName"], spec["nodeSelector"]) == ("gvisor", {"pool": "plugins"})
    assert spec["tolerations"] == list(CHOSEN.tolerations)
    assert spec["containers"][0]["resources"] == {
        "requests": {"cpu": "50m", "memory": str(256 << 20)},
        "limits": {"cpu": "2000m", "memory": str(2 << 30)},
    }
    assert CLAIM["spec"]["storageClassName"] == "fast"


def test_every_object_fits_the_schema_of_its_kind(deployed):
    for it in (POD, CLAIM, *(it for named in deployed.values() for it in named.values())):
        assert_schema(it, f"V1{it['kind']}", it["kind"])
    with pytest.raises(AssertionError, match=r"Pod\.spec\.hostName"):
        assert_schema({"spec": {"hostName": "x"}}, "V1Pod", "Pod")


def test_the_manifests_are_restricted_and_fit_together(deployed):
    for namespace in deployed["Namespace"].values():
        assert namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] == "restricted"
    worker, witness = (deployed["Deployment"][f"plugbox-{name}"] for name in ("worker", "witness"))
    for deployment in worker, witness, deployed["StatefulSet"]["plugbox-postgres"]:
        assert_restricted(deployment["spec"]["template"]["spec"])
    template = worker["spec"]["template"]
    assert deployed["Service"]["plugbox"]["spec"]["selector"] == template["metadata"]["labels"]
    [subject] = deployed["RoleBinding"]["plugbox-worker"]["subjects"]
    assert subject["name"] == template["spec"]["serviceAccountName"]
    assert subject["namespace"] == worker["metadata"]["namespace"] != Kubernetes().namespace
    assert deployed["Role"]["plugbox-runner"]["metadata"]["namespace"] == Kubernetes().namespace
    variables = {it["name"]: it.get("value", "x") for it in template["spec"]["containers"][0]["env"]}
    assert Settings.load(variables | {"PLUGBOX_HOME": "/nonexistent"}).kubernetes.address


def test_the_database_admits_only_the_workers_and_never_gets_their_key(deployed):
    [policy] = (it for it in deployed["NetworkPolicy"].values() if it["metadata"]["namespace"] == "plugbox")
    server = deployed["StatefulSet"]["plugbox-postgres"]["spec"]["template"]
    workers = deployed["Service"]["plugbox"]["spec"]["selector"]
    assert policy["spec"]["podSelector"]["matchLabels"] == server["metadata"]["labels"]
    assert [rule["from"] for rule in policy["spec"]["ingress"]] == [[{"podSelector": {"matchLabels": workers}}]]
    assert "envFrom" not in str(server) and "DATABASE_KEY" not in str(server)


def test_the_policies_open_nothing_but_the_witness(deployed):
    policies = {name: it for name, it in deployed["NetworkPolicy"].items() if name != "plugbox-postgres"}
    assert {it["metadata"]["namespace"] for it in policies.values()} == {Kubernetes().namespace}
    assert [it["spec"] for it in policies.values()] == [
        {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
        {
            "podSelector": {"matchLabels": {objects.ROLE: "witness"}},
            "policyTypes": ["Ingress"],
            "ingress": [{"ports": [{"port": isolation.PORT}]}],
        },
    ]


def test_the_role_holds_just_what_the_code_uses(deployed):
    used = set()
    for file in (ROOT / "runner").rglob("*.py"):
        if "cluster." not in (source := file.read_text()):
            continue
        for call in ast.walk(ast.parse(source)):
            match call:
                case ast.Call(ast.Attribute(ast.Attribute(attr="cluster" | "_cluster"), "execute" | "output")):
                    used |= {("pods/exec", "get"), ("pods/exec", "create")}
                case ast.Call(ast.Attribute(ast.Attribute(attr="cluster" | "_cluster"), verb), [ast.Name(kind), *_]):
                    used |= {(getattr(cluster, kind), verb)} if kind.isupper() else set()
                case ast.Call(ast.Attribute(attr="orphans"), [ast.Name(kind)]):
                    used.add((getattr(cluster, kind), "list"))
    rules = deployed["Role"]["plugbox-runner"]["rules"]
    assert used == {(kind, verb) for rule in rules for kind in rule["resources"] for verb in rule["verbs"]}
    assert "ClusterRole" not in deployed


def state(name="sandbox", **state):
    return {"containerStatuses": [{"name": name, "state": state}]}


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        ({"phase": "Pending"}, None),
        (state(waiting={"reason": "ContainerCreating"}), None),
        (state(waiting={"reason": "ErrImagePull", "message": "pull QPS exceeded"}), None),
        (state(waiting={"reason": "ImagePullBackOff", "message": 'Back-off pulling image "a/denied"'}), None),
        (state(waiting={"reason": "InvalidImageName"}), "its pod cannot start (InvalidImageName)"),
        (state(running={}), None),
        (state("door", terminated={"exitCode": 0}), None),
        (
            {"reason": "Evicted", "message": "The node was low on resource: memory. "},
            "its pod was stopped (Evicted: The node was low on resource: memory)",
        ),
        (
            {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]},
            "its pod was evicted (PreemptionByScheduler)",
        ),
        (
            state(waiting={"reason": "ErrImagePull", "message": "not\nfound"}),
            "its pod cannot start (ErrImagePull: not found)",
        ),
        (state(terminated={"exitCode": 137, "reason": "OOMKilled"}), "it ran out of memory (OOMKilled)"),
        (
            state(terminated={"exitCode": 128, "reason": "StartError", "message": "no python3"}),
            "its container `sandbox` ended with status 128 (StartError: no python3)",
        ),
    ],
)
def test_an_ending_is_told_in_kubernetes_own_words(status, reason):
    assert reasons.ending({"metadata": {}, "status": status}) == reason


def test_a_pull_that_is_still_failing_is_named_as_the_delay():
    status = state(waiting={"reason": "ErrImagePull", "message": "pull QPS exceeded"})
    assert reasons.delay({"status": status}) == "ErrImagePull: pull QPS exceeded"


def test_a_missing_extra_names_its_install_command():
    code = "import sys; sys.modules['aiohttp'] = None; import plugbox.sandbox.kubernetes"
    assert (
        "pip install '.[kubernetes]'"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_a_lease_expires_by_the_api_servers_clock():
    lease = {
        "metadata": {"managedFields": [{"time": "1970-01-01T00:01:40Z"}]},
        "spec": {"renewTime": "2999-01-01T00:00:00.000000Z", "leaseDurationSeconds": 20},
    }
    assert heartbeat.expiry(lease) == 121


async def test_what_the_back_end_lacks_is_named(home, tmp_path):
    table = Kubernetes(kubeconfig=str(tmp_path / "missing"), image="x")
    backend = open_backend(Settings(home=home, sandbox="kubernetes", kubernetes=table))
    with pytest.raises(InvalidInput, match="leave out --workspace"):
        await backend.start(new_storage(), Mounts(Workspace(tmp_path)))
    with pytest.raises(InvalidInput, match="a folder of plugin `notes`"):
        await backend.start(new_storage(), Mounts(folders=[PluginFolder("notes", tmp_path)]))
    with pytest.raises(SandboxError, match="No Kubernetes cluster is configured"):
        await backend.start(new_storage(), Mounts())
    [check] = await backend.diagnose()
    assert not check.ok and "KUBECONFIG" in check.fix
    await backend.aclose()


def test_the_manuals_overlay_renames_every_image(tmp_path):
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    (tmp_path / "overlay").mkdir()
    overlay = (ROOT / "docs" / "kubernetes.md").read_text().partition("```yaml")[2].partition("```")[0]
    (tmp_path / "overlay" / "kustomization.yaml").write_text(overlay)
    built = kubectl("kustomize", tmp_path / "overlay")
    assert "localhost/" not in built and built.count("registry.example/") == 3
