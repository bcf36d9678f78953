"""Reads settings from their file and from variables, and words what is wrong with them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from plugbox.errors import InvalidInput
from plugbox.settings.section import Section

S = TypeVar("S", bound=Section)
_PREFIX = "PLUGBOX_"


def read_settings(defaults: S, file: Path, environ: Mapping[str, str], **fixed: object) -> S:
    """Each source is checked as it is added, so that an error names the one at fault."""
    values = _read_file(file)
    for key, value in fixed.items():
        if values.get(key, str(value)) != str(value):
            raise InvalidInput(f"Bad setting in {file}: {key} cannot be set there. Set {_PREFIX}{key.upper()}.")
    values |= fixed
    settings = _checked(values, type(defaults), str(file))
    for name in sorted(name for name in environ if name.startswith(_PREFIX) and environ[name]):
        path = _path_of(name, defaults)
        if path and path[0] not in fixed:
            _assign(values, path, name, environ[name])
            settings = _checked(values, type(defaults), name)
    return settings


def _read_file(file: Path) -> dict[str, Any]:
    try:
        return msgspec.toml.decode(file.read_text("utf-8-sig"), type=dict) if file.exists() else {}
    except UnicodeError:
        raise InvalidInput(f"{file} is not UTF-8. Save it as UTF-8.") from None
    except (OSError, msgspec.DecodeError) as error:
        raise InvalidInput(f"Cannot read {file}: {error}.") from None


def _paths(section: Section) -> Iterator[list[str]]:
    for key, value in msgspec.structs.asdict(section).items():
        yield from ([key, *rest] for rest in _paths(value)) if isinstance(value, Section) else [[key]]


def _path_of(name: str, defaults: Section) -> list[str] | None:
    """None for a variable that only shares the prefix, as PLUGBOX_TOKEN does. A near miss may be a guard left off."""
    path = name.removeprefix(_PREFIX).lower().split("__")
    if len(path) > 1 or path[0] in defaults.__struct_fields__:
        return path
    for meant in _paths(defaults):
        if path[0] == "_".join(meant):
            raise InvalidInput(f"{name} is not a setting; write {_PREFIX}{'__'.join(meant).upper()}.")
    return None


def _assign(values: dict[str, Any], path: list[str], name: str, text: str) -> None:
    try:
        for table in path[:-1]:
            values = values.setdefault(table, {})
        values[path[-1]] = msgspec.json.decode(text) if text[0] in "[{" else text
    except (msgspec.DecodeError, TypeError, AttributeError) as error:
        raise InvalidInput(f"Bad setting in {name}: {error}. A list or a table is written as JSON.") from None


def _checked(values: dict[str, Any], kind: type[S], source: str) -> S:
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        key = where.rstrip("`")
        raise InvalidInput(f"Bad setting in {source}: {key and key + ': '}{problem}.{_choices(kind, key)}") from None


def _choices(kind: type[Section], key: str) -> str:
    from msgspec import inspect

    node = inspect.type_info(kind)
    for name in re.findall(r"[a-z_]+|\[", key):
        if isinstance(node, inspect.StructType):
            node = next((field.type for field in node.fields if field.name == name), node)
        elif isinstance(node, inspect.VarTupleType):
            node = node.item_type
    match node.types[0] if isinstance(node, inspect.UnionType) else node:
        case inspect.StructType(fields=fields):
            return f" The keys there are {', '.join(field.name for field in fields if field.name != 'home')}."
        case inspect.LiteralType(values=values):
            return f" It is one of {', '.join(map(str, values))}."
        case inspect.IntType() | inspect.FloatType():
            return " Write a plain number, with no unit."
    return ""
