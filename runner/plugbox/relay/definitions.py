"""Repairs tool definitions. A client or a model API refuses a whole list for one bad entry."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import UNSET, Raw, Struct, UnsetType, field

from plugbox.relay.names import slug
from plugbox.relay.redaction import Redactor
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import ABSENT

MAX_NAME_LENGTH = 1024
#: Model APIs refuse these at the top of a schema.
_NOT_AT_TOP = ("anyOf", "oneOf", "allOf", "$ref", "not", "enum")
_OPTIONAL = {"description": str, "title": str, "annotations": dict, "icons": list, "execution": dict, "_meta": dict}
_MAX_BRANCHES = 256

Json = dict[str, Any]


class Tool(Struct, gc=False):
    """A usable tool: the server's own name for it, and the definition that clients get."""

    real_name: str
    definition: Raw


class _Object(Struct, gc=False):
    """Any JSON object."""


class _SoundSchema(Struct, gc=False, rename="camel"):
    """An input schema that needs no repair."""

    type: Literal["object"]
    properties: dict[str, _Object] = {}
    required: list[str] = []
    any_of: Raw = ABSENT
    one_of: Raw = ABSENT
    all_of: Raw = ABSENT
    ref: Raw = field(default=ABSENT, name="$ref")
    negation: Raw = field(default=ABSENT, name="not")
    enum: Raw = ABSENT


class _SoundHints(Struct, gc=False, rename="camel"):
    """A tool's annotations that need no repair."""

    title: str = ""
    read_only_hint: bool = False
    destructive_hint: bool = False
    idempotent_hint: bool = False
    open_world_hint: bool = False


class _SoundIcon(Struct, gc=False, rename="camel"):
    """An icon that clients take."""

    src: str
    mime_type: str = ""
    sizes: list[str] = []
    theme: Literal["light", "dark"] = "light"


class _SoundExecution(Struct, gc=False, rename="camel"):
    """A tool's `execution` that clients take."""

    task_support: Literal["forbidden", "optional", "required"] = "forbidden"


class _SoundTool(Struct, gc=False, rename="camel"):
    """The shape of a definition that needs no repair."""

    name: str
    input_schema: _SoundSchema
    output_schema: _Object | UnsetType = UNSET
    description: str = ""
    title: str = ""
    annotations: _SoundHints | UnsetType = UNSET
    icons: list[_SoundIcon] = []
    execution: _SoundExecution | UnsetType = UNSET
    meta: _Object | UnsetType = field(default=UNSET, name="_meta")


def usable(entries: Iterable[Raw], redactor: Redactor) -> tuple[dict[str, Tool], list[str]]:
    """Return the usable tools by the names that clients see, and a warning for each one left out or renamed."""
    found: dict[str, Raw] = {}
    warnings = []
    for number, entry in enumerate(entries, 1):
        try:
            name, definition = _repaired(entry, number)
            if found.setdefault(name, definition) != definition:
                raise ValueError(f"the second tool named {name!r:.80}")
        except ValueError as error:
            warnings.append(f"Left out {error}.")
    tools: dict[str, Tool] = {}
    for real_name, definition in found.items():
        name = redactor.secrets.redact(real_name)
        if name != real_name or not name.isprintable():
            name = slug(name) or "tool"
            while name in found or name in tools:
                name += "_"
            definition = jsonrpc.raw(jsonrpc.members(definition) | {"name": name})
            warnings.append(f"The tool {name!r:.80} was renamed, since its name has a control character or a secret.")
        tools[name] = Tool(real_name, redactor.definition(definition))
    return tools, warnings


def _repaired(entry: Raw, number: int) -> tuple[str, Raw]:
    """Return a tool's name and sound definition, or raise ValueError with a phrase that names it and its fault."""
    text = bytes(entry)
    if (sound := jsonrpc.read(text, _SoundTool)) and 0 < len(sound.name) <= MAX_NAME_LENGTH:
        top = sound.input_schema
        is_plain = not (top.any_of or top.one_of or top.all_of or top.ref or top.negation or top.enum)
        if is_plain and text.count(b'"array"') <= text.count(b'"items"'):
            return sound.name, entry
    tool = jsonrpc.read_small(entry, Json) or {}
    name = tool.get("name")
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"entry {number} of the list of tools: it is no object with a usable `name`")
    tool = {key: it for key, it in tool.items() if isinstance(it, _OPTIONAL.get(key, object))}
    if not isinstance(tool.get("outputSchema"), dict):
        tool.pop("outputSchema", None)
    if "annotations" in tool:
        hints = tool["annotations"].items()
        tool["annotations"] = {key: it for key, it in hints if jsonrpc.read(jsonrpc.raw({key: it}), _SoundHints)}
    if "icons" in tool:
        tool["icons"] = [icon for icon in tool["icons"] if jsonrpc.read(jsonrpc.raw(icon), _SoundIcon)]
    if not jsonrpc.read(jsonrpc.raw(tool.get("execution", {})), _SoundExecution):
        del tool["execution"]
    schema = tool.get("inputSchema") or {}
    if isinstance(schema, str):
        schema = jsonrpc.read(schema.encode(), Json)
    if not isinstance(schema, dict) or not _allows_object(schema):
        raise ValueError(f"the tool {name!r:.80}: its `inputSchema` does not describe an object")
    try:
        _add_items(schema)
        return name, jsonrpc.raw(tool | {"inputSchema": _flattened(schema, schema, iter(range(_MAX_BRANCHES)))})
    except RecursionError:
        raise ValueError(f"the tool {name!r:.80}: its `inputSchema` is nested too deeply") from None


def _allows_object(schema: Json) -> bool:
    kind = schema.get("type") or "object"
    return "object" in [str(it).lower() for it in (kind if isinstance(kind, list) else [kind])]


def _flattened(schema: Json, root: Json, allowance: Iterable[int]) -> Json:
    """Return one object schema that accepts all that `schema` does. The server still checks the arguments."""

    def branches(found: object) -> list[Json]:
        objects = (
            it for it in (found if isinstance(found, list) else []) if isinstance(it, dict) and _allows_object(it)
        )
        return [_flattened(it, root, allowance) for it, _ in zip(objects, allowance, strict=False)]

    own, listed = schema.get("properties"), schema.get("required")
    properties = {key: _as_schema(it) for key, it in own.items()} if isinstance(own, dict) else {}
    required = [it for it in listed if isinstance(it, str)] if isinstance(listed, list) else []
    for part in branches([_target(schema.get("$ref"), root)]) + branches(schema.get("allOf")):
        properties = part.get("properties", {}) | properties
        required += part.get("required", [])
    for choices in filter(None, (branches(schema.get("anyOf")), branches(schema.get("oneOf")))):
        variants: dict[str, list[Json]] = {}
        for choice in choices:
            for key, it in choice.get("properties", {}).items():
                if it not in variants.setdefault(key, []):
                    variants[key].append(it)
        properties = {key: its[0] if len(its) == 1 else {"anyOf": its} for key, its in variants.items()} | properties
        required += [it for it in choices[0].get("required", []) if all(it in c.get("required", []) for c in choices)]
    rest = {key: it for key, it in schema.items() if key not in (*_NOT_AT_TOP, "type", "properties", "required")}
    parts = {"properties": properties, "required": list(dict.fromkeys(required))}
    return {"type": "object"} | {key: it for key, it in parts.items() if it or it == schema.get(key)} | rest


def _as_schema(value: object) -> Json:
    """A property's schema as an object. Some servers write only its type's name."""
    if value in ("string", "number", "integer", "boolean", "object"):
        return {"type": value}
    return value if isinstance(value, dict) else {}


def _target(reference: object, root: Json) -> object:
    found: object = root if isinstance(reference, str) and reference.startswith("#/") else None
    for step in str(reference).split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def _add_items(schema: object) -> None:
    """Give each array schema the `items` that OpenAI's API demands. An empty one allows the same values."""
    if isinstance(schema, dict):
        if schema.get("type") == "array" or (isinstance(schema.get("type"), list) and "array" in schema["type"]):
            schema.setdefault("items", {})
        schema = [it for key, it in schema.items() if key not in ("default", "const", "enum", "examples")]
    for it in schema if isinstance(schema, list) else ():
        _add_items(it)
