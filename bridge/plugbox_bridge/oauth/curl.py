"""Carries the SDK's OAuth requests on libcurl, so that they are routed, pinned and verified as the bridge's own are."""

import asyncio
from contextlib import closing

import httpx2
import pycurl
from mcp.client.oauth import OAuthUnavailableError

from plugbox_bridge import urls
from plugbox_bridge.http import dialing
from plugbox_bridge.oauth.login import Login

_MAX_BODY_BYTES = 256 << 10


async def dials_to(login: Login, url: str) -> list[dialing.Options]:
    """How a URL that a server has named may be dialled. Raises the network policy's refusal as the SDK's error."""
    try:
        origin = urls.parse(url)[0]
        if login.route is None:
            return dialing.unrouted_dials(origin)
        return dialing.routed_dials(await login.route(origin), origin.port)
    except Exception as error:
        raise OAuthUnavailableError(str(error), reason="no_route") from error


class CurlTransport(httpx2.AsyncBaseTransport):
    """Sends each request on a connection of its own, to an address that the login's `route` has allowed."""

    def __init__(self, login: Login) -> None:
        self._login = login

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        dials = await dials_to(self._login, str(request.url))
        return await asyncio.to_thread(self._send, request, await request.aread(), dials)

    def _send(self, request: httpx2.Request, content: bytes, dials: list[dialing.Options]) -> httpx2.Response:
        origin, url = urls.parse(str(request.url))
        sent = [name + b": " + value for name, value in request.headers.raw if name.lower() != b"host"]
        head: list[bytes] = []
        body = bytearray()

        def on_data(chunk: bytes) -> int | None:
            """Returning 0 ends the transfer. Of an event stream, which may never end, the SDK reads only the head."""
            body.extend(chunk)
            return 0 if len(body) > _MAX_BODY_BYTES or b"text/event-stream" in b"".join(head) else None

        options = dialing.fixed_options(self._login.ca_bundle) | {
            pycurl.URL: url,
            pycurl.HTTPHEADER: [*sent, b"Expect:"],
            pycurl.TIMEOUT: int(request.extensions["timeout"]["read"]),
            pycurl.HEADERFUNCTION: head.append,
            pycurl.WRITEFUNCTION: on_data,
            **({pycurl.POSTFIELDS: content} if request.method == "POST" else {}),
        }
        for dial in dials:
            with closing(pycurl.Curl()) as curl:
                for option, value in (options | dial).items():
                    curl.setopt(option, value)
                try:
                    curl.perform()
                except pycurl.error as error:
                    if error.args[0] != pycurl.E_WRITE_ERROR:
                        cause = dialing.explain(curl, *error.args)
                        if curl.getinfo(pycurl.HTTP_CONNECTCODE) >= 300:  # The proxy may reach the next address.
                            continue
                        break
                status = curl.getinfo(pycurl.RESPONSE_CODE)
            fields = (line.partition(b":") for line in head)
            headers = [(name, value.strip()) for name, colon, value in fields if colon]
            return httpx2.Response(status, headers=headers, stream=httpx2.ByteStream(bytes(body)))
        raise OAuthUnavailableError(f"The request to {origin} failed: {cause}", reason="network_error")
