"""What an HTTP reply means when it is not the answer that was hoped for."""

import re
from typing import Any

from msgspec import Struct

from plugbox_bridge import jsonrpc
from plugbox_bridge.http.client import Client
from plugbox_bridge.http.transfer import Transfer
from plugbox_bridge.lines import Oversized

DENIALS = (401, 403, 407)
#: A request that gets one of these errors has reached its handler, so its session was good.
_DISPATCH_CODES = (jsonrpc.METHOD_NOT_FOUND, jsonrpc.INVALID_PARAMS, jsonrpc.INTERNAL_ERROR)
_MAX_ERROR_BYTES = 1 << 16


class Failure(Struct, frozen=True):
    """Why the bridge answers a request itself."""

    text: str
    status: int | None = None
    code: int = jsonrpc.UNAVAILABLE
    data: dict[str, Any] = {}

    def reply(self, request_id: jsonrpc.Id | None) -> bytes:
        import json  # unlike msgspec, it can write any string

        data = {**self.data, "source": "plugbox-bridge"} | ({"status": self.status} if self.status else {})
        error = {"code": self.code, "message": self.text, "data": data}
        return json.dumps({"jsonrpc": "2.0", "id": request_id, "error": error}).encode()


def _small_body(transfer: Transfer) -> bytes:
    reply = transfer.reply
    return reply if isinstance(reply, bytes) and len(reply) <= _MAX_ERROR_BYTES else b""


def rpc_error(transfer: Transfer) -> tuple[object, dict[str, Any]]:
    """The id and the error object of the JSON-RPC error in a reply. The object is empty if there is none."""
    message = jsonrpc.object_of(_small_body(transfer))
    error = jsonrpc.as_object(message.get("error"))
    return message.get("id"), error if type(error.get("code")) is int else {}


def session_is_gone(transfer: Transfer, request_ids: list[jsonrpc.Id]) -> bool:
    """Whether a request was turned away for its session. The specification says 404; many servers say 400."""
    if transfer.error or transfer.status not in (400, 404, 410):
        return False
    answered, error = rpc_error(transfer)
    if error.get("code") in _DISPATCH_CODES:
        return False
    return names_session(_small_body(transfer)) or (transfer.status != 400 and answered not in request_ids)


def names_session(error: bytes) -> bool:
    return re.search(rb"(?i)session|not (yet )?initiali[sz]ed", error) is not None


def may_be_for_session(transfer: Transfer) -> bool:
    """Whether an HTTP error could be a server's way to refuse a session, rather than an outage or a lack of rights."""
    refusal = 400 <= transfer.status <= 500 and transfer.status not in (408, 429) and not transfer.error
    return refusal and rpc_error(transfer)[1].get("code") != jsonrpc.METHOD_NOT_FOUND


def too_large(what: str, limit: int) -> str:
    return f"{what} is larger than the limit of {limit:,} bytes for one message"


def failure_of(transfer: Transfer, client: Client, expected: str) -> Failure:
    """Name the cause. Of the body only a JSON-RPC error is quoted: other pages echo requests in any encoding."""
    status, server = transfer.status or None, client.remote.origin
    if transfer.auth_error:
        return Failure(transfer.auth_error, status, data={"auth": True})
    if transfer.error and (transfer.ok or transfer.status < 400):
        return Failure(client.redact(transfer.error), status)
    if isinstance(transfer.reply, Oversized) and transfer.ok:
        return Failure(too_large(f"the reply from {server}", client.remote.max_message_bytes), status)
    text = f"{server} answered HTTP {_status_text(transfer.status)}"
    if status in DENIALS:
        return Failure(f"{text}: credentials are missing or were not accepted", status)
    if error := rpc_error(transfer)[1]:
        said = client.redact(str(error.get("message")))[:500]
        # A client of the stateless revision picks another version from this member.
        supported = jsonrpc.as_object(error.get("data")).get("supported")
        return Failure(f"{text}: {said}", status, error["code"], {"supported": supported} if supported else {})
    return Failure(f"{text} with {_content(transfer)}, not {expected}", status)


def _status_text(status: int) -> str:
    from http import HTTPStatus

    return next((f"{status} {known.phrase}" for known in HTTPStatus if known == status), str(status))


def _content(transfer: Transfer) -> str:
    if transfer.events:
        return "an event stream that ended early"
    if transfer.media_type == "text/html":
        return "an HTML page"
    if not transfer.reply:
        return "an empty body"
    named = re.fullmatch(r"[a-z]{1,20}/[-+.a-z0-9]{1,40}", transfer.media_type)
    return f"a body of type {transfer.media_type if named else 'unknown'}"
