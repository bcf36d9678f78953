"""The dialogue with a client that speaks the Agent Client Protocol, version 1.

The protocol has no field for a tool's name, and the clients leave out tokens and a cut-off answer. So each adapter
names the tools, and the rest is read at the gate.
"""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from typing import Any, ClassVar

import msgspec

from plugbox.agents.adapter import Adapter, ClientStreams, ConversationLost, Setup
from plugbox.agents.content import content_text, plain_prompt
from plugbox.agents.events import Conversation, Event, Finished, Notice, Reasoning, Text, ToolCall, ToolResult
from plugbox.agents.rpc import ask, error_text, messages, request
from plugbox.sandbox import layout


class AcpAdapter(Adapter):
    """The base of adapters for ACP clients. A subclass writes `launch` and `tool_call`."""

    stays = True
    overheard = True
    #: Words of the error with which the client answers a conversation that it does not have.
    unknown_conversation: ClassVar[tuple[str, ...]]

    @abstractmethod
    def tool_call(self, setup: Setup, update: dict[str, Any], client: ClientStreams) -> ToolCall | None:
        """The call that an update is about, or None while its arguments are not known."""

    def tool_result(self, update: dict[str, Any]) -> ToolResult:
        parts = update.get("content")
        content = [part.get("content", part) for part in parts if type(part) is dict] if type(parts) is list else []
        return ToolResult(update["toolCallId"], _unwrapped(content_text(content)), update["status"] == "failed")

    def literal(self, prompt: str) -> str:
        """What to send, so that the model gets the prompt as it is."""
        return plain_prompt(prompt)

    def choices(self, setup: Setup) -> dict[str, dict[str, str]]:
        """Requests to make once the conversation is open, by method."""
        return {}

    async def converse(self, setup: Setup, prompt: str, client: ClientStreams) -> AsyncGenerator[Event, None]:
        conversation = setup.conversation
        if not client.warm:
            match await self._open(setup, client):
                case {"result": {"sessionId": str(conversation)}}:
                    pass
                case {"error": error}:
                    yield Finished.failed(f"The agent cannot open the conversation: {error_text(error)}")
                    return
                case _:
                    return
        text = {"type": "text", "text": self.literal(prompt)}
        images = ({"type": "image", "data": each.base64, "mimeType": each.media_type} for each in client.images)
        request(client, "session/prompt", {"sessionId": conversation, "prompt": [text, *images]})
        yield Conversation(conversation)
        running: set[str] = set()
        async for line in messages(client):
            match line:
                case {"method": "session/update", "params": {"update": dict(update)}}:
                    for event in self._events(setup, update, client, running):
                        yield event
                case {"id": "session/prompt", "error": error}:
                    yield Finished.failed(error_text(error))
                case {"id": "session/prompt", "result": {"stopReason": reason}}:
                    yield _finished(reason)

    async def _open(self, setup: Setup, client: ClientStreams) -> dict[str, Any]:
        """An answer as to `session/new`. The servers are in the client's config, which alone can set their timers."""
        await ask(client, "initialize", {"protocolVersion": 1, "clientCapabilities": {}})
        place = {"cwd": layout.WORKSPACE, "mcpServers": []}
        known = {"sessionId": setup.conversation} if setup.resume else {}
        match answer := await ask(client, "session/load" if known else "session/new", place | known):
            case {"error": error} if known and any(words in error_text(error) for words in self.unknown_conversation):
                raise ConversationLost
            case {"result": result}:
                conversation = {"sessionId": (known or result or {}).get("sessionId")}
                for method, params in self.choices(setup).items():
                    if "result" not in (answer := await ask(client, method, conversation | params)):
                        return answer
                return {"result": conversation}
        return answer

    def _events(
        self, setup: Setup, update: dict[str, Any], client: ClientStreams, running: set[str]
    ) -> Iterator[Event]:
        match update:
            case {"sessionUpdate": "agent_thought_chunk", "_meta": {"retry": True}}:
                yield Notice("The model's answer broke off. Trying again.")
            case {"sessionUpdate": "agent_message_chunk", "content": {"text": str(text)}} if text:
                yield Text(text)
            case {"sessionUpdate": "agent_thought_chunk", "content": {"text": str(text)}}:
                yield Reasoning(text.removeprefix("****\n"))  # Gemini CLI's heading, where a thought has none.
            case {"sessionUpdate": "tool_call" | "tool_call_update", "toolCallId": str(call)}:
                if call not in running and (event := self.tool_call(setup, update, client)):
                    running.add(call)
                    yield event
                if call in running and update.get("status") in ("completed", "failed"):
                    running.remove(call)
                    yield self.tool_result(update)


def _unwrapped(output: str) -> str:
    """An MCP tool's own error. Gemini CLI, and Qwen Code after it, bury that in a dump of the exchange."""
    if output.startswith("MCP tool '") and (start := output.rfind(' with response: [{"functionResponse"')) > 0:
        with suppress(msgspec.DecodeError, RecursionError):
            match msgspec.json.decode(output[output.index("[", start) :]):
                case [{"functionResponse": {"response": {"content": content} | {"error": {"content": content}}}}]:
                    return content_text(content)
    return output


def _finished(reason: object) -> Finished:
    match reason:
        case "end_turn" | "refusal":
            return Finished("completed")
        case "max_tokens":
            return Finished("incomplete", "max_output_tokens")
        case "max_turn_requests":
            return Finished("incomplete", "max_steps")
    return Finished.failed("The agent broke the turn off.")
