"""Runs UHP's tasks as turns, and keeps what a response has besides its turn's events."""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, literal, select

from plugbox.errors import DamagedRecord, DatabaseAway, KeyReused, PlugboxError, SessionExpired, TurnNotFound
from plugbox.log import log
from plugbox.sessions.session import Session
from plugbox.sessions.turns.options import TurnOptions
from plugbox.worker.harness import Harness
from plugbox.worker.recorder import Extras, Recorder
from plugbox.worker.store.database import Database
from plugbox.worker.store.tables import expired_responses, responses, task_sessions
from plugbox.worker.tasks.artifacts import Artifact, update_artifacts
from plugbox.worker.tenant import Tenant
from plugbox.worker.transcript import Transcript, TurnSummary

_TITLE_CHARACTERS = 80
_EXPIRED_SECONDS = 90 * 24 * 3600


class Asked(Struct, frozen=True):
    """What a task's request said, without the content of its files."""

    harness: str
    previous: str | None
    #: The user's own message.
    text: str
    instructions: str | None
    background: bool
    metadata: dict[str, Any]
    input_items: list[dict[str, Any]]


class Task(NamedTuple):
    """A response: what was asked, and the turn that answers it."""

    id: str
    asked: Asked
    transcript: Transcript

    @property
    def session_name(self) -> str:
        return self.transcript.summary.session


def response_id_for(principal: str, key: str | None) -> str:
    """The id follows from the idempotency key, so the response itself is the record that the key was used."""
    seed = f"{principal}/{key}".encode(errors="backslashreplace") if key else os.urandom(32)
    return f"resp_{sha256(seed).hexdigest()[:32]}"


def first_session_of(response_id: str) -> str:
    """The session that a task makes. Repeats of a key lead to the same one, and so to the same worker."""
    return f"hsess{sha256(response_id.encode()).hexdigest()[:32]}"


def _turn_of(response_id: str) -> str:
    return response_id.replace("resp_", "turn")


class Responses:
    """The responses of one principal."""

    def __init__(self, tenant: Tenant) -> None:
        self._tenant, self._database = tenant, tenant.database

    async def start(
        self,
        session: Session,
        harness: Harness,
        response_id: str,
        request_digest: str,
        asked: Asked,
        prompt: str,
        options: TurnOptions,
    ) -> Task:
        """Return once the task has begun. A refusal is raised, and stores nothing."""
        turn_id, principal, inputs = _turn_of(response_id), self._tenant.name, {*(options.get("files") or ())}

        def at_start(connection: Connection) -> None:
            common = {"principal": principal, "created": time.time()}
            if not connection.execute(task_sessions.update().filter_by(id=session.id).values(turn=turn_id)).rowcount:
                title = " ".join(asked.text[:1000].split())[:_TITLE_CHARACTERS]
                row = {"id": session.id, "harness": harness.id, "title": title, "turn": turn_id}
                connection.execute(task_sessions.insert(), common | row)
            row = {"id": response_id, "session": session.id, "request_digest": request_digest}
            connection.execute(responses.insert(), common | row | {"document": msgspec.json.encode(asked)})

        extras = Extras(at_start, lambda summary: self._cite(session, response_id, inputs, summary))
        effective = await self._tenant.configurations.load(harness.configuration, session)
        transcript, _ = await self._tenant.start_turn(session, turn_id, prompt, options, effective, extras)
        return Task(response_id, asked, transcript)

    async def repeated(self, response_id: str, request_digest: str) -> Task | None:
        """The task that an idempotency key has started, if any."""
        for row in await self._database.rows(select(responses).filter_by(id=response_id)):
            if not self._tenant.rows.exist(row.session):
                await self._tenant.rows.delete(row.session)
            elif row.request_digest != request_digest or not row.document:
                raise KeyReused("This Idempotency-Key was used for another request, or its response has been deleted.")
            else:
                return await _task(self._tenant.turns, row)
        return None

    async def get(self, response_id: str, *, to_continue: bool = False) -> Task:
        own = {"id": response_id, "principal": self._tenant.name}
        for row in await self._database.rows(select(responses).filter_by(**own)):
            if row.document and self._tenant.rows.exist(row.session):
                # A shared database has a session's rows for a moment after the session has gone.
                is_noted = to_continue and self._database.shared and await self._has_expired(own)
                if is_noted and not await self._tenant.runner.registry.find(row.session):
                    break
                return await _task(self._tenant.turns, row)
        if to_continue and await self._has_expired(own):
            raise SessionExpired("That response's session has expired; start a new one.", param="previous_response_id")
        raise TurnNotFound("There is no such response.", param="previous_response_id" if to_continue else None)

    async def _has_expired(self, own: dict[str, str]) -> bool:
        return bool(await self._database.rows(select(expired_responses).filter_by(**own)))

    async def delete(self, response_id: str) -> None:
        """Delete what was asked and the events. A task that runs goes on, and its events go once it has ended."""
        transcript = (await self.get(response_id)).transcript
        await self._database.change(responses.update().filter_by(id=response_id).values(document=None, cited=None))
        await self._tenant.turns.delete(transcript)

    async def _cite(self, session: Session, response_id: str, inputs: Collection[str], turn: TurnSummary) -> None:
        try:
            found = await session.files.produced()
        except PlugboxError as error:  # The next task finds them.
            session.log.warning("artifacts_not_listed", cause=error.message)
            return

        def store(connection: Connection) -> None:
            cited = msgspec.json.encode(update_artifacts(connection, session.id, found, inputs, turn.created))
            connection.execute(responses.update().filter_by(id=response_id).values(cited=cited))

        with suppress(DatabaseAway):  # The next task finds them.
            await self._database.write(store, synced=False)


async def tasks_of(database: Database, turns: Recorder, session_id: str) -> list[Task]:
    """A session's tasks, oldest first. A damaged one does not hide the others."""
    query = select(responses).where(responses.c.session == session_id, responses.c.document.is_not(None))
    tasks = []
    for row in await database.rows(query.order_by(responses.c.created)):
        with suppress(DamagedRecord, TurnNotFound):
            tasks.append(await _task(turns, row))
    return tasks


async def cited_by(database: Database, task: Task) -> list[Artifact]:
    """The files that a task made or changed. They are known once its turn has ended."""
    rows = await database.rows(select(responses.c.cited).filter_by(id=task.id))
    return msgspec.json.decode(rows[0].cited, type=list[Artifact]) if rows and rows[0].cited else []


async def note_expiry(database: Database, session_id: str) -> None:
    """Remember for 90 days which responses a session had, before it is deleted for its age."""
    gone = expired_responses.c.expired < time.time() - _EXPIRED_SECONDS
    own = select(responses.c.id, responses.c.principal, literal(time.time())).filter_by(session=session_id)

    def note(connection: Connection) -> None:
        connection.execute(
            expired_responses.delete().where(gone | expired_responses.c.id.in_(own.with_only_columns(responses.c.id)))
        )
        connection.execute(expired_responses.insert().from_select(["id", "principal", "expired"], own))

    await database.write(note)


async def _task(turns: Recorder, row: Any) -> Task:
    try:
        asked = msgspec.json.decode(row.document, type=Asked)
    except (msgspec.DecodeError, UnicodeError):
        log.warning("record_damaged", session=row.session, response=row.id)
        raise DamagedRecord(f"The stored response `{row.id}` is damaged.") from None
    return Task(row.id, asked, await turns.get(row.session, _turn_of(row.id)))
