"""The exception tree. Each error carries its UHP code and HTTP status.

All are below `PlugboxError`, and the subclasses of each stand in brackets:

    Input      InvalidInput (UnsupportedVersion, BadCheckpoint, OutsideWorkspace), FileTooLarge, Declined
    Packages   PluginInvalid (PackageNotStored), UnsupportedPluginSchema, PluginConflict, PluginNotFound, FetchFailed,
               LockMismatch
    Sessions   SessionNotFound, SessionBusy, SessionExpired, AtCapacity (OwnerLost, ShuttingDown, DatabaseAway),
               StateError, DamagedRecord, ConfigurationLost
    Files      FileNotFound, FileConflict, StorageFull
    Sandboxes  SandboxError (Refused, EngineRefused, EngineUnreachable, ClusterRefused, JobFailed, SpawnFailed)
    Servers    ServerNotFound, ServerFailed (LoginRequired), InstallFailed, LoginFailed
    Network    EgressRefused, Unreachable, BadRequest
    Turns      UnsupportedBase, ModelUnavailable, ModelNotFound, TurnNotFound, KeyReused, HarnessNotFound,
               HarnessMismatch
    Callers    MissingCredential, InvalidCredential, ForeignOrigin, RateLimited, QuotaExhausted
    Routes     RouteNotFound, MethodNotAllowed, RequestStalled, ConnectionNotFound, ShareNotFound, PreviewUnavailable,
               BranchUnavailable
"""

from collections.abc import Callable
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
    """An argument, a flag, a setting or a request is wrong. `param` may name which."""

    code, status = "invalid_input", 400


class UnsupportedVersion(InvalidInput):
    """A request names a version of UHP that the worker does not serve."""

    code = "unsupported_protocol_version"


class BadCheckpoint(InvalidInput):
    """An archive is damaged, or is no checkpoint."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The checkpoint cannot be restored: {reason}. The session is as it was.")


class OutsideWorkspace(InvalidInput):
    """A path leads out of the workspace, by itself or by a symlink."""


class FileTooLarge(PlugboxError):
    """An input passes a limit. `detail` holds `max_bytes`, or the other limit."""

    code, status = "file_too_large", 413


class Declined(PlugboxError):
    """The user has said no at a prompt."""

    code, status = "plugbox_declined", 400


class PluginInvalid(PlugboxError):
    """A package breaks a rule. `detail` holds `path` and `reason`."""

    code, status = "plugin_invalid", 422


class PackageNotStored(PluginInvalid):
    """A request names a package by a digest that the store does not have."""

    def __init__(self) -> None:
        reason = "No package is stored under this blob; send the package again, as files."
        super().__init__(reason, path="blob", reason=reason)


class UnsupportedPluginSchema(PlugboxError):
    """A package names an unknown version of Agent Plugins. `detail` holds `supported`."""

    code, status = "unsupported_plugin_schema", 422


class PluginConflict(PlugboxError):
    """Two parts have one name. `detail` holds `component`, `name` and `between`."""

    code, status = "plugin_conflict", 409


class PluginNotFound(PlugboxError):
    """No plugin has that name, or a source does not exist."""

    code, status = "plugin_not_found", 404


class FetchFailed(PlugboxError):
    """A package or a catalogue could not be downloaded."""

    code, status = "plugbox_fetch_failed", 502


class LockMismatch(PlugboxError):
    """What would run is not what the lock file has. `detail` holds `differences`."""

    code, status = "plugbox_lock_mismatch", 409


class SessionNotFound(PlugboxError):
    """The session does not exist, or has been removed."""

    code, status = "session_not_found", 404


class SessionBusy(PlugboxError):
    """A turn, a restore or another command has the session."""

    code, status = "session_busy", 409


class SessionExpired(PlugboxError):
    """The session was deleted for its age."""

    code, status = "session_expired", 404


class AtCapacity(PlugboxError):
    """The worker cannot take this now. `detail` holds `retry_after_ms`."""

    code, status = "harness_unavailable", 503


class OwnerLost(AtCapacity):
    """The worker that owns a session does not answer."""

    def __init__(self, session_id: str, what: str) -> None:
        super().__init__(f"The worker that owns session `{session_id}` {what}; try again.", retry_after_ms=1000)


class ShuttingDown(AtCapacity):
    """The worker is draining, and takes no new work."""

    def __init__(self) -> None:
        super().__init__("The worker is shutting down; try again shortly.", retry_after_ms=5000)


class DatabaseAway(AtCapacity):
    """The database does not answer now, and may later."""

    def __init__(self) -> None:
        super().__init__("The worker's database does not answer; try again shortly.", retry_after_ms=2000)


class StateError(PlugboxError):
    """The state folder cannot be written, or holds a file that this version cannot read."""

    code = "plugbox_state_failed"


class DamagedRecord(PlugboxError):
    """One of a session's records cannot be read."""


class ConfigurationLost(PlugboxError):
    """The session's stored configuration is not to be had; it must be sent again."""

    code, status = "plugbox_configuration_lost", 409


class FileNotFound(PlugboxError):
    """The workspace has no such file."""

    code, status = "file_not_found", 404


class FileConflict(PlugboxError):
    """Something else is in a file's way, or its place is read-only."""

    code, status = "plugbox_file_conflict", 409


class StorageFull(PlugboxError):
    """The session's storage has no room."""

    code, status = "plugbox_storage_full", 507


class SandboxError(PlugboxError):
    """A sandbox did not start, or has ended."""

    code, status = "plugbox_sandbox_failed", 502


class Refused(SandboxError):
    """The guest could not do what was asked. The sandbox lives on."""


class EngineRefused(SandboxError):
    """The Docker engine has answered with an error."""

    def __init__(self, http_status: int, reason: str) -> None:
        self.http_status, self.reason = http_status, reason.strip().rstrip(".")
        super().__init__(f"The Docker engine refused: {self.reason}.")


class EngineUnreachable(SandboxError):
    """The engine is absent, denies access or does not answer."""


class ClusterRefused(SandboxError):
    """Kubernetes' API server has answered with an error."""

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


class ServerNotFound(PlugboxError):
    """The session has no server of that name."""

    code, status = "plugbox_server_not_found", 404


class ServerFailed(PlugboxError):
    """An MCP server did not start, or answered a request with an error."""

    code, status = "plugbox_server_failed", 502


class LoginRequired(ServerFailed):
    """A remote server needs a login. `login_changed` says, cheaply, whether one has been stored since."""

    code = "plugbox_login_required"

    def __init__(self, message: str, login_changed: Callable[[], bool], **detail: str) -> None:
        super().__init__(message, param=None, **detail)
        self.login_changed = login_changed


class InstallFailed(PlugboxError):
    """An install did not succeed. `refused` in `detail` says that the network policy stood in its way."""

    code, status = "plugbox_install_failed", 502


class LoginFailed(PlugboxError):
    """A login or logout that did not come about. The stored login is as it was."""

    code, status = "plugbox_login_failed", 400


class EgressRefused(PlugboxError):
    """The network policy forbids a host."""

    code, status = "plugbox_egress_refused", 403


class Unreachable(PlugboxError):
    """The policy has no objection, but the host does not resolve or does not answer."""

    code, status = "plugbox_unreachable", 502


class BadRequest(PlugboxError):
    """A program has sent the gate's proxy a request that it cannot use."""

    status = 400


class UnsupportedBase(PlugboxError):
    """The agent is unknown or not installed, or cannot deliver what was configured."""

    code, status = "unsupported_base", 422


class ModelUnavailable(PlugboxError):
    """There is no key for the model's provider."""

    code, status = "model_unavailable", 422


class ModelNotFound(PlugboxError):
    """No model of that name is listed."""

    code, status = "plugbox_model_not_found", 404


class TurnNotFound(PlugboxError):
    """The caller has no turn or response with that id."""

    code, status = "response_not_found", 404


class KeyReused(PlugboxError):
    """An idempotency key came again with another request."""

    code, status = "plugbox_idempotency_key_reused", 409


class HarnessNotFound(PlugboxError):
    """The caller has no harness with that id."""

    code, status = "harness_not_found", 404


class HarnessMismatch(PlugboxError):
    """A task names another harness than that of the session which it continues."""

    code, status = "harness_mismatch", 409


class MissingCredential(PlugboxError):
    """A request has no token."""

    code, status = "missing_credential", 401


class InvalidCredential(PlugboxError):
    """The token is unknown, or has been revoked."""

    code, status = "invalid_credential", 401


class ForeignOrigin(PlugboxError):
    """A request has a `Host` or an `Origin` that is not allowed."""

    code, status = "plugbox_origin_refused", 403


class RateLimited(PlugboxError):
    """A tenant has passed one of its limits for now. `detail` holds `retry_after_ms`."""

    code, status = "rate_limited", 429


class QuotaExhausted(PlugboxError):
    """A principal has used all that it may; waiting a moment does not help."""

    code, status = "quota_exhausted", 429


class RouteNotFound(PlugboxError):
    """The worker has no such route."""

    code, status = "plugbox_route_not_found", 404


class MethodNotAllowed(PlugboxError):
    """The route does not take that method. `detail` holds `allow`."""

    code, status = "plugbox_method_not_allowed", 405


class RequestStalled(PlugboxError):
    """A request's body has stopped arriving."""

    code, status = "plugbox_request_stalled", 408


class ConnectionNotFound(PlugboxError):
    """An `Mcp-Session-Id` is unknown."""

    code, status = "plugbox_mcp_session_not_found", 404

    def __init__(self) -> None:
        super().__init__("The Mcp-Session-Id is unknown or has expired; initialize again without it.")


class ShareNotFound(PlugboxError):
    """The session has no link."""

    code, status = "plugbox_share_not_found", 404


class PreviewUnavailable(PlugboxError):
    """The worker makes no preview of a file."""

    code, status = "preview_unavailable", 501


class BranchUnavailable(PlugboxError):
    """A gateway asks to branch from a commit, and checkpoints hold no history."""

    code, status = "branch_unavailable", 409
