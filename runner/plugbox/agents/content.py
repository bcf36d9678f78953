"""Conversions that adapters share: prompts, tool results and token counts."""

from plugbox.agents.events import Usage


def plain_prompt(prompt: str) -> str:
    """A prompt that no client takes for one of its own commands, such as `/clear` or `!ls`."""
    return f"The user writes:\n{prompt}" if prompt.lstrip().startswith(("/", "!", "$")) else prompt


def content_text(content: object) -> str:
    """MCP content as text. A part that has none, such as an image, leaves its type in brackets."""
    lines = []
    for part in content if isinstance(content, list) else []:
        match part:
            case {"text": str(text)} | {"resource": {"text": str(text)}}:
                lines.append(text)
            case {"type": str(kind)}:
                lines.append(f"[{kind}]")
    return "\n".join(lines)


def usage(counts: dict[str, object], *keys: str, input_has_cache: bool = True) -> Usage:
    """`keys` name the input, output, cache-read and cache-write tokens in `counts`."""
    sent, output, read, written = (n if type(n := counts.get(key)) is int and 0 < n < 1 << 40 else 0 for key in keys)
    return Usage(max(sent - read - written, 0) if input_has_cache else sent, output, read, written)
