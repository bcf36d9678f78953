"""Servers on the host's loopback that record what reaches them."""

import select
import socket
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

import trustme

from tests.support.loopback import LoopbackServer


class Seen(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.seen.append(Seen(self.command, self.path, headers, self._body()))
        self.server.pages.get(self.path.partition("?")[0], self.server.default)(self)

    do_POST = do_PUT = do_HEAD = do_DELETE = do_CONNECT = do_GET

    def _body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def answer(self, body=b"hello", status=200, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Web(LoopbackServer):
    """Answers `hello`, or as the function in `pages` for that path does."""

    request_queue_size = 512

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.port, self.tls = self.server_address[1], tls
        self.seen, self.pages, self.default, self.connections = [], {}, Handler.answer, 0

    def finish_request(self, request, address):
        self.connections += 1
        with suppress(OSError), self.tls.wrap_socket(request, server_side=True) if self.tls else request as stream:
            super().finish_request(stream, address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def company_tls(folder, *names):
    """A server's TLS context, and the file of the authority that signed it."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(*names).configure_cert(context)
    file = folder / "company.pem"
    file.write_bytes(authority.private_key_pem.bytes() + authority.cert_pem.bytes())
    return context, str(file)


def act_as_proxy(handler):
    """Tunnels to the port asked for, always on loopback, and answers plain requests itself."""
    if handler.command != "CONNECT":
        return handler.answer(b"from the proxy")
    with socket.create_connection(("127.0.0.1", int(handler.path.rpartition(":")[2]))) as server:
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        other = {server: handler.connection, handler.connection: server}
        while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
            other[source].sendall(data)
    handler.close_connection = True
    return None
