"""Validates a task's request, and turns its input into a prompt, instructions and files."""

import asyncio
import mimetypes
from hashlib import sha256
from typing import Annotated, Any, Literal
from urllib.parse import unquote_to_bytes

import msgspec
from pydantic import Field, field_validator

from plugbox.api.http.decoding import file_content
from plugbox.api.schemas import Body, Items
from plugbox.errors import FileTooLarge, InvalidInput, PlugboxError
from plugbox.sessions.data.files import checked_path
from plugbox.sessions.data.transfer import Content
from plugbox.worker.tasks.uploads import Uploads

_Budget = Annotated[int, Field(gt=0, lt=1 << 31)]
_METADATA_BYTES = 64 << 10
#: A client that keeps the conversation itself sends these back. The agent does not get them.
_OUTPUT_ONLY = ("reasoning", "function_call", "function_call_output")


class Part(Body):
    """Text, a file or an image. A file or image comes as a data URL, or as the id of an upload."""

    type: Literal["input_text", "output_text", "input_file", "input_image"]
    text: str | None = None
    filename: str | None = None
    file_id: str | None = None
    file_data: str | None = None
    image_url: str | None = None


class Item(Part):
    """A message with its `role` and `content`, or one part of the user's message."""

    type: Literal[
        "message", "input_text", "input_file", "input_image", "reasoning", "function_call", "function_call_output"
    ] = "message"  # type: ignore[assignment]
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: str | Items[Part] | None = None


class TaskRequest(Body, extra="allow"):
    """A field that is not listed here has no effect, and is named in the response's `metadata.ignored_fields`."""

    input: str | Annotated[Items[Item], Field(max_length=10_000)]
    model: str | None = None
    metadata: dict[str, Any] | None = Field(default=None, description="`harness_id` names the harness.")
    previous_response_id: str | None = None
    instructions: str | None = None
    stream: bool | None = None
    background: bool | None = None
    store: bool | None = Field(default=None, description="Every response is stored until it is deleted.")
    max_step: _Budget | None = None
    timeout_seconds: _Budget | None = None

    @field_validator("metadata")
    @classmethod
    def _check_metadata(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        if value and not isinstance(value.get("harness_id"), str | None):
            raise ValueError("harness_id must be a string")
        if len(text := msgspec.json.encode(value)) > _METADATA_BYTES or text.count(b"[") + text.count(b"{") > 200:
            raise ValueError(f"it may have {_METADATA_BYTES} bytes, and 200 lists and objects")
        return value

    @property
    def ignored(self) -> list[str]:
        unknown = [name[:100] for name, value in (self.model_extra or {}).items() if value is not None]
        return unknown + ["store"] * (self.store is False)

    def digest(self) -> str:
        """The same for two requests that ask for the same work, however they want the answer."""
        return sha256(
            msgspec.json.encode(self.model_dump(exclude={"stream", "background"}), order="sorted")
        ).hexdigest()


class Input:
    """What the agent gets of a task's `input`. Call `read` once."""

    def __init__(self, response_id: str, uploads: Uploads, max_file_bytes: int) -> None:
        self._id, self._uploads, self._max_bytes = response_id.removeprefix("resp_"), uploads, max_file_bytes
        self.files: dict[str, Content] = {}
        self.images: list[str] = []
        self.instructions: list[str] = []
        #: The input as it is read back, and the places of the items that had no effect.
        self.items: list[dict[str, Any]] = []
        self.ignored: list[str] = []
        self._messages: list[tuple[str, str]] = []

    async def read(self, given: str | list[Item]) -> None:
        for index, item in enumerate([Item(content=given)] if isinstance(given, str) else given):
            if item.type in _OUTPUT_ONLY:
                self.ignored.append(f"input.{index}")
                continue
            try:
                await self._read_message(item.role, _parts(item))
            except PlugboxError as error:
                error.param = f"input.{index}"
                raise
        if not (self.text.strip() or self.files):
            raise InvalidInput("The input must end with a message of the user's that is not empty.", param="input")

    @property
    def text(self) -> str:
        """The user's own message."""
        return "\n\n".join(text for _, text in self._messages[len(self._earlier) :] if text)

    @property
    def prompt(self) -> str:
        earlier = "".join(f"<{role}>\n{text}\n</{role}>\n" for role, text in self._earlier)
        attached = [path for path in self.files if path not in self.images]
        parts = (
            earlier and f"The conversation so far:\n{earlier}\nThe user's next message:",
            self.text or "See what is attached.",
            attached and f"Attached, in the working directory: {msgspec.json.encode(attached).decode()}",
        )
        return "\n\n".join(part for part in parts if part)

    @property
    def _earlier(self) -> list[tuple[str, str]]:
        answers = [place for place, (role, _) in enumerate(self._messages, 1) if role == "assistant"]
        return self._messages[: max(answers, default=0)]

    async def _read_message(self, role: str, parts: list[Part]) -> None:
        shown = [await self._read_part(part) for part in parts]
        text = "\n".join(part["text"] for part in shown if "text" in part)
        if role in ("system", "developer"):
            self.instructions.append(text)
        else:
            self._messages.append((role, text))
        self.items.append(
            {"id": f"msg_{self._id}_in{len(self.items)}", "type": "message", "role": role, "content": shown}
        )

    async def _read_part(self, part: Part) -> dict[str, Any]:
        if part.type in ("input_text", "output_text"):
            if part.text is None:
                raise InvalidInput(f"A part of type {part.type} needs its `text`.")
            return {"type": part.type, "text": part.text}
        content: Content
        name, is_image = part.filename, part.type == "input_image"
        if part.file_id:
            upload = await self._uploads.get(part.file_id)
            name, content = name or upload.filename, self._uploads.content(upload)
            media_type = mimetypes.guess_type(f"/{name}")[0] or ""
        elif data := (part.image_url if is_image else None) or part.file_data:
            media_type, content = await asyncio.to_thread(_decoded, name or "the image", data)
            if len(content) > self._max_bytes:
                raise FileTooLarge(f"A file may have {self._max_bytes} bytes.", max_bytes=self._max_bytes)
        else:
            raise InvalidInput("Give a file or image as a data URL, or by its `file_id`; the worker fetches no URL.")
        if is_image:
            if media_type not in ("image/png", "image/jpeg", "image/gif", "image/webp"):
                raise InvalidInput("An image must be PNG, JPEG, GIF or WebP, by its data URL or its file's name.")
            self.images.append(name := f"image-{self._id[:6]}-{len(self.images) + 1}.{media_type.partition('/')[2]}")
        elif not name:
            raise InvalidInput("A file needs its `filename`.")
        if (path := checked_path(name)) in self.files:
            raise InvalidInput(f"Two files are named `{path}`; give one another `filename`.")
        self.files[path] = content
        return {"type": part.type, "filename": path, "file_id": part.file_id}


def _parts(item: Item) -> list[Part]:
    if item.type != "message":
        return [item]
    if item.content is None:
        raise InvalidInput("A message needs its `content`.")
    return [Part(type="input_text", text=item.content)] if isinstance(item.content, str) else item.content


def _decoded(name: str, data: str) -> tuple[str, bytes]:
    """The media type and the bytes of a data URL. OpenAI's clients also send a file as bare Base64."""
    if data[:8].lower().startswith(("http://", "https://")):
        raise InvalidInput("The worker fetches no URL; send a data URL, or upload the file.")
    if data[:5].lower() != "data:":
        return "", file_content(name, data)
    head, comma, text = data[5:].partition(",")
    if not comma:
        raise InvalidInput(f"The data URL of `{name[:200]}` has no comma before its data.")
    media_type, *parameters = head.lower().split(";")
    return media_type, file_content(name, text) if "base64" in parameters else unquote_to_bytes(text)
