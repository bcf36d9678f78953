"""An HTTP client for one origin: libcurl's multi interface, driven by an event loop.

libcurl may not be called from its own callbacks. So those only take notes, and `_drive` acts on them afterwards.
"""

from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

import pycurl

from plugbox_bridge import urls
from plugbox_bridge.http import dialing
from plugbox_bridge.http.transfer import Transfer
from plugbox_bridge.loop import Alarm, Loop
from plugbox_bridge.remote import Auth, Rejection, Remote, Route

#: Runs a coroutine function, and later calls back on the client's loop with its result or its exception.
Spawn = Callable[[Callable[[], Awaitable[Any]], Callable[[Any], None]], None]

_MAX_REDIRECTS = 5
#: For one request: a token may be stale, and its successor may lack a scope.
_MAX_RENEWALS = 2
_ROUTE_S = 30
_MAX_IDLE = 64
#: libcurl would keep any number. They are counted now and then, and past this all are dropped.
_MAX_COOKIES, _COUNT_COOKIES_EVERY = 200, 64
_REDIRECTS = {"GET": (301, 302, 303, 307, 308), "POST": (307, 308), "DELETE": (307, 308)}


class Client:
    """Runs transfers to one origin, over pooled connections. No method calls a transfer back before it has returned."""

    def __init__(self, loop: Loop, remote: Remote, spawn: Spawn) -> None:
        self._loop, self.remote, self._spawn, self._origin, self._auth = loop, remote, spawn, remote.origin, remote.auth
        self._limit = remote.max_message_bytes
        self._options = dialing.fixed_options(remote.ca_bundle)
        #: The cookies of this client alone. It talks to one origin, so they go to no other.
        self._cookies = pycurl.CurlShare()
        self._cookies.setopt(pycurl.SH_SHARE, pycurl.LOCK_DATA_COOKIE)
        self._options |= {pycurl.SHARE: self._cookies, pycurl.COOKIEFILE: ""}
        headers = remote.sent_headers()
        if cookie := headers.pop("cookie", None):  # so that libcurl sends it in one header with the server's
            self._options[pycurl.COOKIE] = cookie.partition(b": ")[2]
        self._headers = [*headers.values(), b"Expect:"]
        self._headers_beside_token = [line for line in self._headers if line != headers.get("authorization")]
        #: The newest token, and the one before it.
        self._token = self._old_token = ""
        self._dials = None if remote.route else dialing.unrouted_dials(self._origin)
        self._unrouted: list[Transfer] = []
        self._active: dict[pycurl.Curl, Transfer] = {}
        self._idle: list[pycurl.Curl] = []
        self._arrived: dict[Transfer, None] = {}
        self._stalled: list[Transfer] = []
        self._watched: dict[int, int] = {}
        self._alarm = Alarm(loop)
        self._started = 0
        self._woken = self._closed = self.paused = False
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, _MAX_IDLE)
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._on_socket)
        self._multi.setopt(pycurl.M_TIMERFUNCTION, self._on_timer)

    def start(self, transfer: Transfer) -> None:
        if self._dials is None:
            self._unrouted.append(transfer)
            if len(self._unrouted) == 1:
                self._spawn(self._find_route, self._on_route)
            return
        if self._auth and transfer.token is None:
            transfer.token = self._auth.token()
            if transfer.token is None and transfer.verb != "DELETE":  # The end of a session is worth no refresh.
                self._spawn(partial(self._auth.renew, None), partial(self._on_token, transfer))
                return
            transfer.token = self._token if transfer.token is None else transfer.token
        headers = self._headers
        if token := transfer.token:
            headers = [*self._headers_beside_token, f"Authorization: Bearer {token}".encode()]
            if token != self._token:
                self._token, self._old_token = token, self._token
        curl = transfer.curl = self._idle.pop() if self._idle else self._new_handle()
        setopt = curl.setopt
        self._started += 1
        if not self._started % _COUNT_COOKIES_EVERY and len(curl.getinfo_raw(pycurl.INFO_COOKIELIST)) > _MAX_COOKIES:
            setopt(pycurl.COOKIELIST, "ALL")
        transfer.dial = self._dials[0]
        for option, value in self._dials[0].items():
            setopt(option, value)
        setopt(pycurl.URL, transfer.url)
        setopt(pycurl.HTTPHEADER, headers + transfer.headers)
        if transfer.verb == "POST":
            setopt(pycurl.POSTFIELDS, transfer.body)
        else:
            setopt(pycurl.HTTPGET, 1)
            setopt(pycurl.CUSTOMREQUEST, transfer.verb)
        setopt(pycurl.PREREQFUNCTION, transfer.before_sending)
        setopt(pycurl.HEADERFUNCTION, transfer.head.append)
        setopt(pycurl.WRITEFUNCTION, partial(self._on_data, transfer))
        self._active[curl] = transfer
        self._multi.add_handle(curl)

    def cancel(self, transfer: Transfer) -> None:
        """Close the transfer's connection. It is not called back again."""
        transfer.over = True
        self._release(transfer)

    def redact(self, text: str) -> str:
        """A server's words, without the secrets that it has been sent."""
        with closing(pycurl.Curl()) as curl:
            curl.setopt(pycurl.SHARE, self._cookies)
            cookies = [line.rpartition(b"\t")[2].decode("latin-1") for line in curl.getinfo_raw(pycurl.INFO_COOKIELIST)]
        return self.remote.redact(text, self._token, self._old_token, *cookies)

    def resume(self) -> None:
        self.paused = False
        stalled, self._stalled = self._stalled, []
        for transfer in stalled:
            if transfer.curl:
                with suppress(pycurl.error):  # the transfer then ends with that error
                    transfer.curl.pause(pycurl.PAUSE_CONT)
                self._wake()

    def close(self) -> None:
        self._closed = True
        for transfer in [*self._active.values(), *self._unrouted]:
            self.cancel(transfer)
        for fd in list(self._watched):
            self._on_socket(pycurl.POLL_REMOVE, fd)
        self._alarm.clear()
        self._multi.close()
        while self._idle:
            self._idle.pop().close()

    def _new_handle(self) -> pycurl.Curl:
        curl = pycurl.Curl()
        for option, value in self._options.items():
            curl.setopt(option, value)
        return curl

    def _release(self, transfer: Transfer) -> None:
        if curl := transfer.curl:
            transfer.curl = None
            del self._active[curl]
            self._multi.remove_handle(curl)
            # An idle handle keeps its last transfer alive, so only those of small, complete POSTs are kept.
            light = transfer.verb == "POST" and len(transfer.body) < 16384 and not transfer.over
            if light and len(self._idle) < _MAX_IDLE:
                self._idle.append(curl)
            else:
                curl.close()

    async def _find_route(self) -> Route:
        import asyncio

        assert self.remote.route
        async with asyncio.timeout(_ROUTE_S):
            return await self.remote.route(self._origin.host, self._origin.port)

    def _on_token(self, transfer: Transfer, token: str | Exception) -> None:
        if transfer.over or self._closed:
            return
        if isinstance(token, Exception):
            transfer.auth_error = str(token) or type(token).__name__
            transfer.end(transfer.auth_error)
        else:
            transfer.token = token
            transfer.restart(transfer.url)
            self.start(transfer)

    def _on_route(self, route: Route | Exception) -> None:
        waiting, self._unrouted = self._unrouted, []
        if not isinstance(route, Exception):
            try:
                self._dials = dialing.routed_dials(route, self._origin.port)
            except ValueError as error:
                route = error
        for transfer in waiting:
            if transfer.over:
                continue
            if isinstance(route, Exception):
                transfer.end(f"cannot connect to {self._origin}: {str(route) or type(route).__name__}")
            else:
                self.start(transfer)

    def _on_socket(self, wanted: int, fd: int, *_: object) -> None:
        before = self._watched.pop(fd, 0)
        if wanted == pycurl.POLL_REMOVE or self._closed:
            wanted = 0
        else:
            self._watched[fd] = wanted
        added, removed = wanted & ~before, before & ~wanted
        if added & pycurl.POLL_IN:
            self._loop.add_reader(fd, partial(self._drive, fd, pycurl.CSELECT_IN))
        if added & pycurl.POLL_OUT:
            self._loop.add_writer(fd, partial(self._drive, fd, pycurl.CSELECT_OUT))
        if removed & pycurl.POLL_IN:
            self._loop.remove_reader(fd)
        if removed & pycurl.POLL_OUT:
            self._loop.remove_writer(fd)

    def _on_timer(self, milliseconds: int) -> None:
        if milliseconds > 0 and not self._closed:
            self._alarm.set(milliseconds / 1000, self._on_wake)
            return
        self._alarm.clear()
        if milliseconds == 0:
            self._wake()

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            self._loop.call_soon(self._on_wake)

    def _on_wake(self) -> None:
        self._woken = False
        self._drive(pycurl.SOCKET_TIMEOUT, 0)

    def _on_data(self, transfer: Transfer, chunk: bytes) -> int | None:
        if transfer.behind or (self.paused and transfer.on_event):
            self._stalled.append(transfer)
            return pycurl.WRITEFUNC_PAUSE
        self._arrived[transfer] = None
        transfer.chunks.append(chunk)
        return None

    def _drive(self, fd: int, events: int) -> None:
        if self._closed:
            return
        self._multi.socket_action(fd, events)
        _, done, failed = self._multi.info_read()
        for curl in done:
            transfer = self._active[curl]
            transfer.curl_result, self._arrived[transfer] = (0, ""), None
        for curl, code, detail in failed:
            transfer = self._active[curl]
            transfer.curl_result, self._arrived[transfer] = (code, detail), None
        if not self._arrived:
            return
        arrived, self._arrived = self._arrived, {}
        for transfer in arrived:
            if transfer.curl and transfer.chunks:
                self._read(transfer, transfer.curl)
        for transfer in arrived:
            if transfer.curl and transfer.curl_result and not transfer.chunks and not transfer.over:
                self._finish(transfer, transfer.curl, *transfer.curl_result)

    def _read(self, transfer: Transfer, curl: pycurl.Curl) -> None:
        if not transfer.status:
            transfer.read_head(curl, self._limit)
        if not transfer.read_chunks(self._limit):
            transfer.curl_result = transfer.curl_result or (0, "")
        was_behind, transfer.behind = transfer.behind, bool(transfer.chunks)
        if transfer.behind:
            self._arrived[transfer] = None
            self._wake()
        elif was_behind and not self.paused:
            self.resume()

    def _finish(self, transfer: Transfer, curl: pycurl.Curl, code: int, detail: str) -> None:
        if not transfer.status:
            transfer.read_head(curl, self._limit)
        error = None
        if code and transfer.sent:
            silent = code in (pycurl.E_ABORTED_BY_CALLBACK, pycurl.E_COULDNT_CONNECT, pycurl.E_GOT_NOTHING)
            error = f"the connection to {self._origin} was cut " + ("before any reply" if silent else f"({detail})")
        elif code:
            error = f"cannot connect to {self._origin}: {dialing.explain(curl, code, detail)}"
        self._release(transfer)
        if code and not transfer.sent and self._try_next_dial(transfer):
            return
        if not error and transfer.status in _REDIRECTS[transfer.verb] and (place := transfer.header(b"location")):
            error = self._redirect(transfer, place)
            if not error:
                return
        if not (self._auth and transfer.status and self._renew_if_rejected(transfer, self._auth)):
            transfer.end(error)

    def _renew_if_rejected(self, transfer: Transfer, auth: Auth) -> bool:
        challenge = transfer.challenge if transfer.status >= 400 else ""
        rejected = auth.rejects(transfer.status, challenge)
        if not rejected or transfer.renewals == _MAX_RENEWALS or transfer.verb == "DELETE":
            return False
        transfer.renewals += 1
        rejection = Rejection(transfer.status, challenge, transfer.token or "", transfer.verb)
        self._spawn(partial(auth.renew, rejection), partial(self._on_token, transfer))
        return True

    def _try_next_dial(self, transfer: Transfer) -> bool:
        transfer.failed_dials += 1
        if self._dials and transfer.failed_dials < len(self._dials):
            if self._dials[0] is transfer.dial:
                self._dials.append(self._dials.pop(0))
            transfer.restart(transfer.url)
            self.start(transfer)
            return True
        if self.remote.route:
            self._dials = None
        return False

    def _redirect(self, transfer: Transfer, place: bytes) -> str | None:
        transfer.redirects += 1
        if transfer.redirects > _MAX_REDIRECTS:
            return f"{self._origin} redirected more than {_MAX_REDIRECTS} times"
        try:
            transfer.restart(urls.within_origin(transfer.url, place))
        except ValueError as error:
            return f"refused a redirect from {self._origin}: {error}"
        self.start(transfer)
        return None
