"""The models that validate the requests to the worker's own routes, and that describe their answers."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from pydantic import BaseModel, Field, GetPydanticSchema, SkipValidation, model_validator
from pydantic_core import core_schema

from plugbox.agents.events import Event
from plugbox.agents.model import Api
from plugbox.plugins.configuration.composition import NetworkRequest
from plugbox.plugins.model import Finding, RemoteServer
from plugbox.sandbox import layout
from plugbox.sessions.data.files import Entry
from plugbox.sessions.report import Report
from plugbox.worker.stored import Blob
from plugbox.worker.transcript import TurnSummary
from plugbox.worker.usage import MonthlyUsage

T = TypeVar("T")
_MOST_FIELDS = 1000
Seconds = Annotated[float, Field(gt=0, lt=1 << 31)]
# One error is reported, so a million wrong items must not make a million.
Items = Annotated[list[T], Field(fail_fast=True)]
Texts = Annotated[dict[str, str], Field(fail_fast=True)]


def _struct_schema(shape: Any, _: object) -> core_schema.CoreSchema:
    """The library's values are msgspec structs. They pass through pydantic, with the schema that msgspec gives."""
    [schema], named = msgspec.json.schema_components([shape], ref_template="{name}")

    def inlined(value: Any) -> Any:
        if isinstance(value, dict):
            fields = value | named.get(value.get("$ref", ""), {})
            return {key: inlined(each) for key, each in fields.items() if key not in ("$ref", "discriminator")}
        return list(map(inlined, value)) if isinstance(value, list) else value

    return core_schema.any_schema(
        serialization=core_schema.plain_serializer_function_ser_schema(msgspec.to_builtins),
        metadata={"pydantic_js_functions": [lambda *_: inlined(schema)]},
    )


Library = Annotated[T, GetPydanticSchema(_struct_schema)]


class Body(BaseModel, strict=True):
    """A request's JSON object. No value is converted to another type."""

    @model_validator(mode="before")
    @classmethod
    def _bounded(cls, value: object) -> object:
        if isinstance(value, dict) and len(value) > _MOST_FIELDS:
            raise ValueError(f"it has over {_MOST_FIELDS} fields")
        return value


class Problem(BaseModel):
    """UHP's error object."""

    type: str
    code: str
    message: str
    param: str | None
    detail: dict[str, Any] | None


class Envelope(BaseModel):
    """The body of every refusal."""

    error: Problem


class PackageFile(BaseModel):
    """One file of a package. Text goes in `content`, and other bytes in `content_b64`."""

    path: str
    content: str = ""
    content_b64: str = ""


class Package(BaseModel):
    """A plugin or a skill, by its `files` or by the `blob` of files sent before. A skill needs its `name`."""

    name: str = ""
    enabled: bool = True
    files: list[PackageFile] = []
    blob: str = ""


class Configuration(Body, extra="allow"):
    """A configuration, as in a UHP harness. The package loader checks its entries, and gives UHP's error codes."""

    plugins: list[SkipValidation[Package]] | None = None
    mcpServers: list[Library[RemoteServer]] | None = None
    skills: list[SkipValidation[Package]] | None = None
    disabledTools: Items[str] | None = None
    network: Library[NetworkRequest] | None = None

    def given(self) -> dict[str, Any]:
        """The fields that were sent, as JSON values."""
        return {name: value for name, value in self if name in self.model_fields_set}


class SessionRequest(Configuration):
    """A configuration, or the id of a `harness` alone."""

    harness: str | None = None


class SessionReport(Report, frozen=True, kw_only=True):
    """A session's report. One that is not `running` lists no servers; its next use starts them."""

    id: str
    running: bool
    harness: str | None
    blobs: dict[Literal["plugins", "skills"], tuple[Blob, ...]]


class SessionEntry(BaseModel):
    """One session of a list. Times are Unix seconds."""

    id: str
    running: bool
    created: float
    used: float


class SessionList(BaseModel):
    """The caller's sessions, by id."""

    sessions: list[SessionEntry]


class Deleted(BaseModel):
    """Names what was deleted."""

    id: str
    deleted: bool = True


class ModelChoice(Body, extra="forbid"):
    """The model for a turn. A `base_url` needs its own `key`, and must pass the network policy."""

    name: str | None = None
    api: Api | None = None
    base_url: str | None = None
    key: str | None = Field(default=None, repr=False)


class TurnRequest(Body, extra="forbid"):
    """A turn to start. Without `configuration` or `harness`, the session keeps its own. A harness gives defaults."""

    prompt: str
    agent: str | None = None
    model: str | ModelChoice | None = None
    configuration: SessionRequest | None = None
    harness: str | None = None
    system_prompt: str | None = None
    run_as: str | None = None
    images: Items[str] | None = None
    files: Texts | None = Field(default=None, description="Base64 by path, written into the workspace first.")
    env: Texts | None = None
    secret_env: Items[str] | None = None
    resume: bool | str | None = None
    max_steps: int | None = None
    timeout_seconds: Seconds | None = None


TurnEvent = Library[Event]


class TurnList(BaseModel):
    """A session's turns, oldest first."""

    turns: list[Library[TurnSummary]]


class UsageReport(BaseModel):
    """The caller's limits and usage. A limit that is null is no limit. The operator's `principal` is null."""

    principal: str | None
    limits: dict[str, int | None]
    usage: list[Library[MonthlyUsage]]


class ExecRequest(Body, extra="forbid"):
    """A command to run. No shell reads it."""

    command: Items[str]
    stdin: str = ""
    env: Texts = {}
    cwd: str = layout.WORKSPACE
    plugin: str | None = Field(default=None, description="Confine the command as this plugin's programs are.")
    timeout_seconds: Seconds = 600


class ExecResult(BaseModel):
    """How a command ended. `status` is negative for a signal. Output that is not UTF-8 shows as U+FFFD."""

    status: int
    stdout: str
    stderr: str
    timed_out: bool
    truncated: bool


class FileList(BaseModel):
    """Entries of a workspace."""

    files: list[Library[Entry]]


class FileWritten(BaseModel):
    """A file that was written, and its size in bytes."""

    path: str
    size: int


class PluginObject(Package):
    """A plugin with its components (UHP Plugins §2)."""

    manifest: dict[str, Any]
    mcpServers: list[dict[str, Any]]
    skills: list[dict[str, str]]
    skipped: list[Library[Finding]]
    warnings: list[Library[Finding]]


class HarnessRequest(Configuration):
    """A harness to store. A field may also be in snake_case. A new one needs its `base`, which is an agent's name."""

    name: str | None = None
    base: str | None = None
    baseLabel: str | None = None
    defaultModel: str | None = None
    systemPrompt: str | None = None
    maxStep: int | None = None
    timeoutSeconds: int | None = None


class HarnessObject(HarnessRequest):
    """A stored harness, with whole plugin objects. It has no `auth`, and no value of a header or a URL's query."""

    id: str
    object: Literal["harness"]
    createdAt: int


class HarnessList(BaseModel):
    """The caller's harnesses, oldest first."""

    harnesses: list[HarnessObject]
