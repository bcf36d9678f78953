"""The routes that list, read, cancel, share and delete the sessions of tasks."""

from typing import Annotated

from fastapi import Query, Request

from plugbox.api import routing
from plugbox.api.http.access import SHARES
from plugbox.api.http.decoding import decode
from plugbox.api.schemas import Deleted
from plugbox.api.service import service_of, tenant_of
from plugbox.api.uhp.objects import (
    FileObject,
    SessionObject,
    SessionPage,
    SessionTurn,
    SessionTurns,
    SharedSession,
    ShareLink,
)
from plugbox.api.uhp.reading import TaskReader
from plugbox.errors import InvalidInput, SessionNotFound, ShareNotFound
from plugbox.worker.tasks.responses import Task, tasks_of
from plugbox.worker.tasks.sessions import TaskSession

router, public = routing.router("UHP: sessions", "/v1"), routing.router("UHP: sessions", SHARES, public=True)


async def task_session(request: Request, name: str) -> TaskSession:
    """The caller's session of that id."""
    try:
        session_id = tenant_of(request).id_of(name)
    except InvalidInput:
        raise SessionNotFound("There is no such session.") from None
    return await service_of(request).worker.task_sessions.get(session_id)


def _object(session: TaskSession) -> SessionObject:
    latest = session.latest
    return SessionObject(
        id=session.name,
        harness_id=session.harness,
        title=session.title,
        status=latest.status if latest else "completed",
        created_at=int(session.created),
        updated_at=int(latest.ended or latest.created if latest else session.created),
    )


@router.get("/sessions")
async def list_sessions(
    request: Request, limit: Annotated[int, Query(ge=1, le=100)] = 20, cursor: str = "", harness: str = ""
) -> SessionPage:
    """The newest first. `next_cursor` is null on the last page."""
    sessions = service_of(request).worker.task_sessions
    page, following = await sessions.page(tenant_of(request).name, harness, cursor, limit)
    return SessionPage(sessions=list(map(_object, page)), next_cursor=following)


@router.get("/sessions/{id}")
async def read_session(request: Request, id: str) -> SessionObject:
    return _object(await task_session(request, id))


@router.get("/sessions/{id}/turns")
async def list_turns(request: Request, id: str) -> SessionTurns:
    """The session's tasks, oldest first."""
    return SessionTurns(turns=await _turns(request, await task_session(request, id), ("call_id", "name", "arguments")))


async def _turns(request: Request, session: TaskSession, tool_fields: tuple[str, ...]) -> list[SessionTurn]:
    worker = service_of(request).worker

    async def turn(task: Task) -> SessionTurn:
        response = await (reader := TaskReader(worker.database, task)).response()
        said = [item["content"][0]["text"] for item in response.output if item["type"] == "message"]
        calls = [item for item in response.output if item["type"] == "function_call"]
        return SessionTurn(
            id=task.id,
            status=response.status,
            user=task.asked.text,
            assistant=next(filter(None, reversed(said)), ""),
            tools=[{name: call[name] for name in tool_fields} for call in calls],
            files=[FileObject.of(file, session.name) for file in reader.files],
            created_at=response.created_at,
            completed_at=response.completed_at,
        )

    return [await turn(task) for task in await tasks_of(worker.database, worker.turns, session.id)]


@router.post("/sessions/{id}/cancel")
async def cancel_session(request: Request, id: str) -> SessionObject:
    """Stop whatever runs in the session. It can be continued afterwards."""
    session, turns = await task_session(request, id), tenant_of(request).turns
    if turn_id := turns.running_in(session.id):
        await turns.cancel_and_linger(await turns.get(session.id, turn_id))
    return await read_session(request, id)


@router.delete("/sessions/{id}")
@router.delete("/traces/{id}", name="delete_trace", deprecated=True)
async def delete_session(request: Request, id: str) -> Deleted:
    """Cancel its task, and delete its responses, conversation, files and link."""
    await service_of(request).worker.remove((await task_session(request, id)).id)
    return Deleted(id=id)


@router.post("/sessions/{id}/share")
async def share_session(request: Request, id: str) -> ShareLink:
    """Publish a view of the session's turns. A session has one link at a time."""
    session = await task_session(request, id)
    if (body := await service_of(request).bodies.read(request, 4096)) and decode(body) not in (
        None,
        {},
        {"enabled": True},
    ):
        raise InvalidInput("This route takes no options; end a link with DELETE.")
    return _share(await service_of(request).worker.task_sessions.share(session))


@router.get("/sessions/{id}/share")
async def read_share(request: Request, id: str) -> ShareLink:
    return _share(await task_session(request, id))


@router.delete("/sessions/{id}/share")
async def end_share(request: Request, id: str) -> Deleted:
    await service_of(request).worker.task_sessions.unshare(await task_session(request, id))
    return Deleted(id=id)


def _share(session: TaskSession) -> ShareLink:
    if not session.share:
        raise ShareNotFound("The session is not shared.")
    return ShareLink(id=session.share, url=f"{SHARES}/{session.share}")


@public.get("/{id}")
async def view_share(request: Request, id: str) -> SharedSession:
    """What the user and the agent said, and the names of tools and files. It needs no token."""
    session = await service_of(request).worker.task_sessions.shared_as(id)
    turns = await _turns(request, session, ("name",))
    return SharedSession(title=session.title, status=_object(session).status, turns=turns)
