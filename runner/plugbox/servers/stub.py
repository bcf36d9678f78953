"""How an agent CLI inside the sandbox reaches a relay: a unix socket, and a program that copies bytes to it."""

import hashlib

from plugbox.sandbox.layout import RUN

#: An agent and each of its sub-agents has one connection to a server. Each costs the worker memory.
MAX_CONNECTIONS = 32
#: A killed agent looks like one that has only finished writing. Its calls are cancelled after this long.
LINGER_SECONDS = 2.0

# Only built-in modules, which cost nothing to import. It has no `$`, `!` or `~`, which clients would expand.
_PROGRAM = """\
import _socket,_thread,posix,sys
s=_socket.socket(_socket.AF_UNIX)
try:s.connect(sys.argv[1])
except OSError:sys.exit('This MCP server is not part of the Plugbox session now.')
def up():
 try:
  while d:=posix.read(0,65536):s.sendall(d)
  s.shutdown(1)
 except OSError:pass
_thread.start_new_thread(up,())
try:
 while d:=s.recv(262144):
  while d:d=d[posix.write(1,d):]
finally:posix._exit(0)"""


def socket_path(*names: str) -> str:
    return f"{RUN}/mcp-{hashlib.sha256(ascii(names).encode()).hexdigest()[:24]}"


def command(python: str, socket: str) -> list[str]:
    """The command that joins its stdio to a socket, on one line: not every client's configuration keeps line breaks."""
    return [python, "-I", "-S", "-c", f"exec({_PROGRAM!r})", socket]
