"""The `[kubernetes]` table."""

from typing import Annotated, Any

from msgspec import Meta, field

from plugbox.settings.section import MIB, Amount, Count, Section


class Kubernetes(Section, frozen=True, kw_only=True):
    """Where the Kubernetes back end runs its pods, and what they are made of."""

    #: Unset means the pod's own service account, and outside a pod the file that `kubectl` would use.
    kubeconfig: str | None = None
    #: Where the sessions' pods, claims and Leases are.
    namespace: Annotated[str, Meta(pattern="^[a-z0-9][a-z0-9-]*$")] = "plugbox-sessions"
    #: An image with Python 3.9 or later, and `cat`.
    image: str | None = None
    storage_class: str | None = None
    runtime_class: str | None = None
    node_selector: dict[str, str] = field(default_factory=dict)
    #: Spelled as in a pod's spec.
    tolerations: tuple[dict[str, Any], ...] = ()
    #: What the scheduler sets aside for a session. The most that it may use is in `[limits]`.
    request_cpus: Amount = 0.05
    request_memory_bytes: Count = 256 * MIB
    #: How long a pod may wait for a node, a volume and its image.
    start_seconds: Amount = 300
    #: How long a worker may be silent before another takes its sessions over.
    lease_seconds: Annotated[int, Meta(ge=4)] = 20
    #: Whether each new pod must show that it is cut off from the network.
    check_isolation: bool = True
    #: The IP address at which other workers reach this one. Setting it makes the worker one of several.
    address: str | None = None
