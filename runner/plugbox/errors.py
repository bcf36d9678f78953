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
