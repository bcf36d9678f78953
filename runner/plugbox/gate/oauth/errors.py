"""What can go wrong with a login."""

from collections.abc import Callable

from plugbox.errors import PlugboxError, ServerFailed


class LoginRequired(ServerFailed):
    """A remote server needs a login. `login_changed` says, cheaply, whether one has been stored since."""

    code = "plugbox_login_required"

    def __init__(self, message: str, login_changed: Callable[[], bool], **detail: str) -> None:
        super().__init__(message, param=None, **detail)
        self.login_changed = login_changed


class LoginFailed(PlugboxError):
    """A login or logout that did not come about. The stored login is as it was."""

    code, status = "plugbox_login_failed", 400
