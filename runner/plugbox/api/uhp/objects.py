"""The objects with which the task API answers. Times are Unix seconds."""

from typing import Any, Literal

from pydantic import BaseModel

from plugbox.agents.events import Status
from plugbox.api.schemas import Problem
from plugbox.worker.tasks.artifacts import Artifact

TaskStatus = Literal["in_progress"] | Status


class TokenUsage(BaseModel):
    """`input_tokens` includes those that were read from, or written to, the provider's cache."""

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
    object: Literal["list"] = "list"
    data: list[FileObject]
    has_more: bool = False


class ArtifactList(BaseModel):
    files: list[FileObject]


class SessionObject(BaseModel):
    """Its `status` is that of its latest task."""

    id: str
    object: Literal["session"] = "session"
    harness_id: str
    title: str
    status: TaskStatus
    created_at: int
    updated_at: int


class SessionPage(BaseModel):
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
    turns: list[SessionTurn]


class Share(BaseModel):
    """Whoever has `url`, which is relative to the worker's, can read the session's turns without a token."""

    id: str
    object: Literal["session.share"] = "session.share"
    url: str


class SharedSession(SessionTurns):
    object: Literal["session.shared"] = "session.shared"
    title: str
    status: TaskStatus


class ModelObject(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "plugbox"
    backend: str
    default: bool
    available: bool


class Backend(BaseModel):
    default: str
    models: list[ModelObject]


class HarnessModels(Backend):
    harness_id: str
    backend: str


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    backends: dict[str, Backend]
    data: list[ModelObject]


def container_of(session_name: str) -> str:
    """The id under which a session's artifacts are downloaded."""
    return session_name.replace("hsess", "cntr_", 1)


def session_in(container: str) -> str:
    return container.replace("cntr_", "hsess", 1)
