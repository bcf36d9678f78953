"""The objects with which the task API answers. Times are Unix seconds."""

from typing import Any, Literal

from pydantic import BaseModel

from plugbox.agents.events import Status
from plugbox.api.schemas import Problem
from plugbox.worker.tasks.artifacts import Artifact

TaskStatus = Literal["in_progress"] | Status


class TokenUsage(BaseModel):
    """A task's tokens. `input_tokens` includes those that were read from, or written to, the provider's cache."""

    input_tokens: int
    output_tokens: int
    total_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    input_tokens_details: dict[str, int]


class ResponseObject(BaseModel):
    """A task, and its output so far."""

    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: TaskStatus = "in_progress"
    error: Problem | None = None
    incomplete_details: dict[str, str | None] | None = None
    previous_response_id: str | None
    model: str
    instructions: str | None
    background: bool
    output: list[dict[str, Any]] = []
    store: bool = True
    usage: TokenUsage | None = None
    metadata: dict[str, Any]


class ItemList(BaseModel):
    """A task's input items, on one page."""

    object: Literal["list"] = "list"
    data: list[dict[str, Any]]
    has_more: bool = False


class FileObject(BaseModel):
    """An upload, or with `container_id` an artifact."""

    id: str
    object: Literal["file"] = "file"
    filename: str
    bytes: int
    created_at: int
    purpose: str = "assistants_output"
    status: Literal["processed"] = "processed"
    container_id: str | None = None

    @classmethod
    def of(cls, file: Artifact, session_name: str) -> "FileObject":
        container = container_of(session_name)
        return cls(
            id=file.id, filename=file.path, bytes=file.size, created_at=int(file.modified), container_id=container
        )


class UploadList(BaseModel):
    """The caller's uploads, on one page."""

    object: Literal["list"] = "list"
    data: list[FileObject]
    has_more: bool = False


class ArtifactList(BaseModel):
    """The files that a session's tasks have made."""

    files: list[FileObject]


class SessionObject(BaseModel):
    """A session of tasks. Its `status` is that of its latest task."""

    id: str
    object: Literal["session"] = "session"
    harness_id: str
    title: str
    status: TaskStatus
    created_at: int
    updated_at: int


class SessionPage(BaseModel):
    """One page of sessions. `next_cursor` is null on the last."""

    sessions: list[SessionObject]
    next_cursor: str | None


class SessionTurn(BaseModel):
    """One task of a session. Its `id` is the response's."""

    id: str
    status: TaskStatus
    user: str
    assistant: str
    tools: list[dict[str, str]]
    files: list[FileObject]
    created_at: int
    completed_at: int | None


class SessionTurns(BaseModel):
    """A session's tasks, oldest first."""

    turns: list[SessionTurn]


class ShareLink(BaseModel):
    """A session's link. Whoever has `url`, which is relative to the worker's, can read its turns without a token."""

    id: str
    object: Literal["session.share"] = "session.share"
    url: str


class SharedSession(SessionTurns):
    """What a session's link shows."""

    object: Literal["session.shared"] = "session.shared"
    title: str
    status: TaskStatus


class ModelObject(BaseModel):
    """A model, and whether its agent can run it now."""

    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "plugbox"
    backend: str
    default: bool
    available: bool


class AgentModels(BaseModel):
    """The models of one agent."""

    default: str
    models: list[ModelObject]


class HarnessModels(AgentModels):
    """The models of a harness's agent."""

    harness_id: str
    backend: str


class ModelList(BaseModel):
    """The models by agent, and in `data` those that can run now."""

    object: Literal["list"] = "list"
    backends: dict[str, AgentModels]
    data: list[ModelObject]


def container_of(session_name: str) -> str:
    """The id under which a session's artifacts are downloaded."""
    return session_name.replace("hsess", "cntr_", 1)


def session_in(container: str) -> str:
    return container.replace("cntr_", "hsess", 1)
