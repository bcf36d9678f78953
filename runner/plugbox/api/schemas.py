"""The JSON that the routes take and give, where the library has no model for it."""

from typing import Annotated, Any, Literal, Required, TypedDict

from msgspec import Meta, Struct

from plugbox.agents.model import Model
from plugbox.plugins.configuration.composition import NetworkRequest
from plugbox.plugins.model import Finding, RemoteServer
from plugbox.sandbox import layout
from plugbox.sessions.data.files import Entry
from plugbox.sessions.report import Report
from plugbox.worker.configurations import Blob
from plugbox.worker.transcript import TurnSummary

Seconds = Annotated[float, Meta(gt=0, lt=1 << 31)]


class Problem(Struct):
    type: str
    code: str
    message: str
    param: str | None
    detail: dict[str, Any] | None


class Envelope(Struct):
    """The body of every refusal."""

    error: Problem


class PackageFile(TypedDict, total=False):
    """Text goes in `content`, and other bytes in `content_b64`."""

    path: Required[str]
    content: str
    content_b64: str


class Package(TypedDict, total=False):
    """A plugin or a skill, by its `files` or by the `blob` of files sent before. A skill needs its `name`."""

    name: str
    enabled: bool
    files: list[PackageFile]
    blob: str


class Configuration(TypedDict, total=False):
    """As in a UHP harness."""

    plugins: list[Package]
    mcpServers: list[RemoteServer]
    skills: list[Package]
    disabledTools: list[str]
    network: NetworkRequest | None


class SessionRequest(Configuration, total=False):
    """A configuration, or the id of a `harness` alone."""

    harness: str


class Blobs(Struct):
    plugins: tuple[Blob, ...]
    skills: tuple[Blob, ...]


class SessionReport(Report, frozen=True):
    """A session that is not `running` lists no servers. Its next use starts them."""

    id: str
    running: bool
    harness: str | None
    blobs: Blobs


class SessionEntry(Struct):
    """Times are Unix seconds."""

    id: str
    running: bool
    created: float
    used: float


class SessionList(Struct):
    sessions: list[SessionEntry]


class Deleted(Struct):
    id: str
    deleted: bool = True


class TurnRequest(Struct, forbid_unknown_fields=True):
    """Without `configuration` or `harness`, the session keeps the one it has. A harness gives the other defaults."""

    prompt: str
    agent: str | None = None
    model: str | Model | None = None
    configuration: Annotated[
        dict[str, Any] | None, Meta(extra_json_schema={"anyOf": [{"$ref": "#/components/schemas/Configuration"}]})
    ] = None
    harness: str | None = None
    system_prompt: str | None = None
    files: Annotated[dict[str, bytes], Meta(description="Written into the workspace first, by path.")] | None = None
    env: dict[str, str] | None = None
    secret_env: list[str] | None = None
    resume: bool | str | None = None
    max_steps: int | None = None
    timeout_seconds: Seconds | None = None


class TurnList(Struct):
    turns: list[TurnSummary]


class ExecRequest(Struct, forbid_unknown_fields=True):
    """No shell reads the command."""

    command: list[str]
    stdin: str = ""
    env: dict[str, str] = {}
    cwd: str = layout.WORKSPACE
    timeout_seconds: Seconds = 600


class ExecResult(Struct):
    """`status` is negative for a signal. Output that is not UTF-8 shows as U+FFFD."""

    status: int
    stdout: str
    stderr: str
    timed_out: bool
    truncated: bool


class FileList(Struct):
    files: list[Entry]


class FileWritten(Struct):
    path: str
    size: int


class PackageFiles(TypedDict):
    files: list[PackageFile]


class PluginObject(Package, total=False):
    """UHP Plugins §2."""

    manifest: dict[str, Any]
    mcpServers: list[dict[str, Any]]
    skills: list[dict[str, str]]
    skipped: list[Finding]
    warnings: list[Finding]


class HarnessRequest(Configuration, total=False):
    """Each field may also be spelled in snake_case. A new harness needs its `base`, which is an agent's name."""

    name: str
    base: str
    baseLabel: str
    defaultModel: str
    systemPrompt: str
    maxStep: int | None
    timeoutSeconds: int | None


class HarnessObject(HarnessRequest):
    """Its plugins are whole plugin objects. No `auth` is read back, and no header's value."""

    id: str
    object: Literal["harness"]
    createdAt: int


class HarnessList(TypedDict):
    harnesses: list[HarnessObject]
