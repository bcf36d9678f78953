"""The base of the tests' HTTP servers."""

from http.server import ThreadingHTTPServer
from socketserver import TCPServer


class LoopbackServer(ThreadingHTTPServer):
    def server_bind(self):
        TCPServer.server_bind(self)  # The HTTP server's own would look the machine's name up.
        self.server_name, self.server_port = self.server_address[:2]
