"""Lists and shares the sessions that tasks have made."""

import secrets
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Row, select, tuple_

from plugbox.errors import InvalidInput, SessionNotFound
from plugbox.worker.recorder import Recorder
from plugbox.worker.session_rows import SessionRows
from plugbox.worker.store.tables import task_sessions, turns
from plugbox.worker.transcript import TurnSummary


class TaskSession(NamedTuple):
    """A session of tasks. `id` includes the principal. `latest` is None once that task's response is deleted."""

    id: str
    harness: str
    title: str
    created: float
    share: str | None
    latest: TurnSummary | None

    @property
    def name(self) -> str:
        return self.id.partition("@")[0]


class TaskSessions:
    """Reads the sessions of every principal. A session's whole id says whose it is."""

    def __init__(self, rows: SessionRows, recorder: Recorder) -> None:
        self._rows, self._recorder = rows, recorder

    async def get(self, session_id: str) -> TaskSession:
        return await self._one(task_sessions.c.id == session_id)

    async def shared_as(self, share: str) -> TaskSession:
        return await self._one(task_sessions.c.share == share)

    async def page(
        self, principal: str, harness: str | None, cursor: str | None, limit: int
    ) -> tuple[list[TaskSession], str | None]:
        """The newest first, and the cursor of the next page if there is one."""
        where = [task_sessions.c.principal == principal, *([task_sessions.c.harness == harness] if harness else [])]
        if cursor:
            created, _, name = cursor.partition("-")
            try:
                where.append(tuple_(task_sessions.c.created, task_sessions.c.id) < (float(created), name))
            except ValueError:
                raise InvalidInput("The cursor is not one that a page gave.", param="cursor") from None
        rows = await self._select(*where, limit=limit + 1)
        page = [await self._read(row) for row in rows[:limit] if self._rows.exist(row.name)]
        return page, f"{rows[limit - 1].began!r}-{rows[limit - 1].name}" if len(rows) > limit else None

    async def share(self, session: TaskSession) -> TaskSession:
        """Give the session a link, unless it has one."""
        update = task_sessions.update().filter_by(id=session.id, share=None)
        await self._rows.database.change(update.values(share=f"shr_{secrets.token_urlsafe(24)}"))
        return await self.get(session.id)

    async def unshare(self, session: TaskSession) -> None:
        await self._rows.database.change(task_sessions.update().filter_by(id=session.id).values(share=None))

    async def _one(self, where: ColumnElement[bool]) -> TaskSession:
        for row in await self._select(where, limit=1):
            if self._rows.exist(row.name):
                return await self._read(row)
        raise SessionNotFound("There is no such session.")

    async def _select(self, *where: ColumnElement[bool], limit: int) -> list[Row[Any]]:
        own = task_sessions.c
        query = (
            select(own.id.label("name"), own.created.label("began"), own.harness, own.title, own.share, turns)
            .select_from(task_sessions.outerjoin(turns, (turns.c.session == own.id) & (turns.c.id == own.turn)))
            .where(*where)
        )
        return await self._rows.database.rows(query.order_by(own.created.desc(), own.id.desc()).limit(limit))

    async def _read(self, row: Row[Any]) -> TaskSession:
        latest = await self._recorder.summary_in(row) if row.id else None
        return TaskSession(row.name, row.harness, row.title, row.began, row.share, latest)
