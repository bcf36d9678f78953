"""The connections that have an `Mcp-Session-Id`: bounded in number, and forgotten when unused."""

import asyncio
import time

from plugbox.api.mcp.connection import Connection
from plugbox.errors import AtCapacity, ConnectionNotFound
from plugbox.sessions.session import Session
from plugbox.worker.background import Start

IDLE_SECONDS = 24 * 3600
PER_SESSION, IN_ALL = 256, 16_384


class Connections:
    """The MCP clients of every session, by their `Mcp-Session-Id`."""

    def __init__(self, start: Start) -> None:
        self._kept: dict[str, dict[str, Connection]] = {}
        self._expiry: dict[Connection, asyncio.TimerHandle] = {}
        self._start = start

    def __len__(self) -> int:
        return len(self._expiry)

    def open(self, session: Session, server: str) -> Connection:
        """A connection that the caller must `keep` or close."""
        return Connection(session, server, self._start)

    def keep(self, connection: Connection) -> None:
        """Keep it for later requests. At a limit, this closes the one that was least recently used."""
        siblings = self._kept.get(connection.session.id, {}).values()
        if rivals := siblings if len(siblings) >= PER_SESSION else self._expiry if len(self) >= IN_ALL else None:
            if not (oldest := min((it for it in rivals if not it.in_use), key=lambda it: it.last_used, default=None)):
                raise AtCapacity("Too many MCP clients are connected; try again shortly.", retry_after_ms=1000)
            self.close(oldest)
        self._kept.setdefault(connection.session.id, {})[connection.id] = connection
        self._expire(connection)

    def find(self, session_id: str, server: str, connection_id: str) -> Connection:
        connection = self._kept.get(session_id, {}).get(connection_id)
        if not connection or connection.server != server:
            raise ConnectionNotFound
        return connection

    def close(self, connection: Connection) -> None:
        connection.close()
        if timer := self._expiry.pop(connection, None):
            timer.cancel()
            siblings = self._kept[connection.session.id]
            del siblings[connection.id]
            if not siblings:
                del self._kept[connection.session.id]

    def close_all(self, session_id: str) -> None:
        for connection in list(self._kept.get(session_id, {}).values()):
            self.close(connection)

    def stop_listening(self) -> None:
        """End the GET streams, which would keep a worker from stopping."""
        for connection in self._expiry:
            connection.listen().end()

    def _expire(self, connection: Connection) -> None:
        left = IDLE_SECONDS - (0 if connection.in_use else time.monotonic() - connection.last_used)
        if left > 0:
            self._expiry[connection] = asyncio.get_running_loop().call_later(left, self._expire, connection)
        else:
            self.close(connection)
