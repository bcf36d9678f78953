"""The exception tree. Each error carries its UHP code and HTTP status."""

from typing import Any, ClassVar


class PlugboxError(Exception):
    """A failure with a cause that a user can act on. Codes that UHP does not list start with `plugbox_`."""

    code: ClassVar[str] = "plugbox_error"
    status: ClassVar[int] = 500

    def __init__(self, message: str, *, param: str | None = None, **detail: Any) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.detail = detail

    def envelope(self) -> dict[str, Any]:
        """The UHP error body."""
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        return {
            "error": {
                "type": kind,
                "code": self.code,
                "message": self.message,
                "param": self.param,
                "detail": self.detail or None,
            }
        }


class InvalidInput(PlugboxError):
    code, status = "invalid_input", 400


class PluginInvalid(PlugboxError):
    """`detail` holds `path` and `reason`."""

    code, status = "plugin_invalid", 422


class UnsupportedPluginSchema(PlugboxError):
    """`detail` holds `supported`."""

    code, status = "unsupported_plugin_schema", 422


class PluginConflict(PlugboxError):
    """`detail` holds `component`, `name` and `between`."""

    code, status = "plugin_conflict", 409


class PluginNotFound(PlugboxError):
    code, status = "plugin_not_found", 404


class FileTooLarge(PlugboxError):
    """`detail` holds `max_bytes`, or the other limit that was passed."""

    code, status = "file_too_large", 413


class FileNotFound(PlugboxError):
    code, status = "file_not_found", 404


class SessionNotFound(PlugboxError):
    code, status = "session_not_found", 404


class SessionBusy(PlugboxError):
    code, status = "session_busy", 409


class UnsupportedBase(PlugboxError):
    """The agent is unknown or not installed, or cannot deliver what was configured."""

    code, status = "unsupported_base", 422


class AtCapacity(PlugboxError):
    code, status = "harness_unavailable", 503


class ServerNotFound(PlugboxError):
    code, status = "plugbox_server_not_found", 404


class ServerFailed(PlugboxError):
    """An MCP server did not start, or answered a request with an error."""

    code, status = "plugbox_server_failed", 502


class EgressRefused(PlugboxError):
    code, status = "plugbox_egress_refused", 403


class SandboxError(PlugboxError):
    """A sandbox did not start, or has ended."""

    code, status = "plugbox_sandbox_failed", 502


class OwnerLost(AtCapacity):
    def __init__(self, session_id: str, what: str) -> None:
        super().__init__(f"The worker that owns session `{session_id}` {what}; try again.", retry_after_ms=1000)


class BranchUnavailable(PlugboxError):
    code, status = "branch_unavailable", 409


class RequestStalled(PlugboxError):
    code, status = "plugbox_request_stalled", 408


class MethodNotAllowed(PlugboxError):
    """`detail` holds `allow`."""

    code, status = "plugbox_method_not_allowed", 405


class RouteNotFound(PlugboxError):
    code, status = "plugbox_route_not_found", 404


class ForeignOrigin(PlugboxError):
    code, status = "plugbox_origin_refused", 403


class InvalidCredential(PlugboxError):
    code, status = "invalid_credential", 401


class MissingCredential(PlugboxError):
    code, status = "missing_credential", 401


class ConnectionNotFound(PlugboxError):
    code, status = "plugbox_mcp_session_not_found", 404

    def __init__(self) -> None:
        super().__init__("The Mcp-Session-Id is unknown or has expired; initialize again without it.")


class UnsupportedVersion(InvalidInput):
    code = "unsupported_protocol_version"


class Declined(PlugboxError):
    code, status = "plugbox_declined", 400


class Unreachable(PlugboxError):
    """The policy has no objection, but the host does not resolve or does not answer."""

    code, status = "plugbox_unreachable", 502


class BadRequest(PlugboxError):
    status = 400


class FetchFailed(PlugboxError):
    code, status = "plugbox_fetch_failed", 502


class PackageNotStored(PluginInvalid):
    def __init__(self) -> None:
        reason = "No package is stored under this blob; send the package again, as files."
        super().__init__(reason, path="blob", reason=reason)


class Refused(SandboxError):
    """The guest could not do what was asked. The sandbox lives on."""


class EngineRefused(SandboxError):
    def __init__(self, http_status: int, reason: str) -> None:
        self.http_status, self.reason = http_status, reason.strip().rstrip(".")
        super().__init__(f"The Docker engine refused: {self.reason}.")


class EngineUnreachable(SandboxError):
    """The engine is absent, denies access or does not answer."""


class ClusterRefused(SandboxError):
    def __init__(self, http_status: int, reason: str) -> None:
        self.http_status = http_status
        super().__init__(f"Kubernetes refused: {reason.strip().rstrip('.')}.")


class JobFailed(SandboxError):
    """A job raised an error. `errno` is that of an `OSError`, else 0."""

    def __init__(self, message: str, errno: int = 0) -> None:
        super().__init__(message)
        self.errno = errno


class SpawnFailed(SandboxError):
    """A program could not be started. The sandbox lives on."""

    code, status = "plugbox_spawn_failed", 422


class BadCheckpoint(InvalidInput):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The checkpoint cannot be restored: {reason}. The session is as it was.")


class StorageFull(PlugboxError):
    code, status = "plugbox_storage_full", 507


class FileConflict(PlugboxError):
    """Something else is in a file's way, or its place is read-only."""

    code, status = "plugbox_file_conflict", 409


class OutsideWorkspace(InvalidInput):
    """A path leads out of the workspace, by itself or by a symlink."""


class DamagedRecord(PlugboxError):
    """A record cannot be read, and so nothing says where that session's data is."""


class StateError(PlugboxError):
    """The state folder cannot be written, or holds a file that this version cannot read."""

    code = "plugbox_state_failed"


class ConfigurationLost(PlugboxError):
    code, status = "plugbox_configuration_lost", 409


class HarnessNotFound(PlugboxError):
    code, status = "harness_not_found", 404


class ShuttingDown(AtCapacity):
    def __init__(self) -> None:
        super().__init__("The worker is shutting down; try again shortly.", retry_after_ms=5000)


class TurnNotFound(PlugboxError):
    code, status = "response_not_found", 404
