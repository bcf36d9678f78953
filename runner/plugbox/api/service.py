"""What the routes share: the worker, and the state that only HTTP has."""

from starlette.requests import Request

from plugbox.api.http.bodies import Bodies
from plugbox.api.http.tls import load_tls
from plugbox.api.mcp.connections import Connections
from plugbox.api.metrics import Metrics
from plugbox.log import dropped_lines
from plugbox.sessions.turns.options import TIMEOUT_SECONDS
from plugbox.worker.tenant import Tenant
from plugbox.worker.worker import Worker

#: The keys, in a request's scope, of the service and of the tenant whose token the request has.
SERVICE, TENANT = "plugbox.service", "plugbox.tenant"


class Service:
    """A worker, with its request bodies, MCP clients and metrics."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.settings = worker, worker.settings
        self.is_alone = not (self.settings.sandbox == "kubernetes" and self.settings.kubernetes.address)
        #: Several workers that share no database would each know only its own harnesses and tasks.
        self.serves_uhp = self.is_alone or worker.database.shared
        seconds, others_take_over = self.settings.worker.drain_seconds, worker.database.shared and not self.is_alone
        self.drain_seconds = seconds if seconds is not None else TIMEOUT_SECONDS if others_take_over else 20
        self.tls = load_tls(self.settings.worker)
        self.scheme = "https" if self.tls else "http"
        self.bodies = Bodies(self.settings)
        self.mcp = Connections(worker.start)
        self.metrics = metrics = Metrics()
        worker.on_leaving.append(self.mcp.close_all)
        worker.turns.on_end.append(metrics.turn_ended)
        metrics.gauge("sandboxes", "Sessions that have a sandbox now.", lambda: worker.runner.running)
        metrics.gauge("sandboxes_limit", "The setting max_sessions.", lambda: self.settings.max_sessions)
        metrics.gauge("turns_running", "Turns in progress.", lambda: worker.turns.running)
        metrics.gauge("log_lines_dropped", "Log lines that nobody read in time.", dropped_lines)
        metrics.gauge("mcp_connections", "Clients of the MCP route.", lambda: len(self.mcp))


def service_of(request: Request) -> Service:
    service: Service = request.scope[SERVICE]
    return service


def tenant_of(request: Request) -> Tenant:
    tenant: Tenant = request.scope[TENANT]
    return tenant
