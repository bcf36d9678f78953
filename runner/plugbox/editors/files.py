"""A client's config file: its servers, and edits of them that keep the rest of it, comments included."""

import io
import os
import stat
import tomllib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from plugbox.editors import jsonc
from plugbox.editors.clients import Client, Entry
from plugbox.errors import InvalidInput
from plugbox.state import private_folder, replacing

_BOM = "\ufeff"


def read_text(path: Path) -> str | None:
    """The file exactly as it is, or None if there is none."""
    try:
        text = path.read_bytes().decode()
    except FileNotFoundError:
        return None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InvalidInput(f"{path} is not UTF-8. Save it as UTF-8.")
    return text


def write_text(path: Path, text: str | None) -> None:
    """Replace the file whole, or with None delete it. Its mode and owner stay, and so does a link to it."""
    path = path.resolve()
    if text is None:
        path.unlink(missing_ok=True)
        return
    private_folder(path.parent)
    with replacing(path) as file:
        file.write(text.encode())
        with suppress(FileNotFoundError, PermissionError):
            old = path.stat()
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            os.fchown(file.fileno(), old.st_uid, old.st_gid)


def servers_in(text: str, client: Client, path: Path) -> dict[str, Any]:
    servers = _document(text, client, path).get(client.key) or {}
    if not isinstance(servers, dict):
        raise InvalidInput(f"In {path}, `{client.key}` must hold the servers by name.")
    return servers


def edited(text: str, client: Client, path: Path, put: Mapping[str, Entry], remove: Collection[str] = ()) -> str:
    """The file with the servers in `put` and without those in `remove`. Nothing else in it changes meaning."""
    old = servers_in(text, client, path)
    is_crlf = 0 < text.count("\r\n") == text.count("\n")
    plain = (text.replace("\r\n", "\n") if is_crlf else text).removeprefix(_BOM)
    edit = {"json": jsonc.edited, "toml": _edited_toml, "yaml": _edited_yaml}[client.syntax]
    new = edit(plain, client.key, put, [name for name in remove if name in old])
    wanted = {name: entry for name, entry in old.items() if name not in remove} | dict(put)
    with suppress(InvalidInput):
        blank = {client.key: None}
        is_rest_kept = _document(new, client, path) | blank == _document(text, client, path) | blank
        if is_rest_kept and servers_in(new, client, path) == wanted:
            return _BOM * text.startswith(_BOM) + (new.replace("\n", "\r\n") if is_crlf else new)
    raise InvalidInput(f"{path} cannot be edited without changing more of it. Add the entry by hand.")


def _document(text: str, client: Client, path: Path) -> dict[str, Any]:
    """An error gives the line and none of its text, which may hold a key."""
    loaders: dict[str, Callable[[str], Any]] = {"json": jsonc.loads, "toml": tomllib.loads, "yaml": _loaded_yaml}
    try:
        document = loaders[client.syntax](text.removeprefix(_BOM))
    except (ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidInput(f"{path} is not valid {client.syntax.upper()}: {cause}. Nothing was changed.") from None
    if document is None and client.syntax == "yaml":
        return {}
    if not isinstance(document, dict):
        raise InvalidInput(f"{path} must hold an object. Nothing was changed.")
    return document


def _loaded_yaml(text: str) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    try:
        return YAML(typ="safe").load(text)
    except MarkedYAMLError as error:
        raise ValueError(f"see line {error.problem_mark.line + 1}") from None
    except YAMLError as error:
        raise ValueError(str(error)) from None


def _edited_toml(text: str, key: str, put: Mapping[str, Entry], remove: Collection[str]) -> str:
    import tomlkit
    from tomlkit.items import InlineTable

    document = tomlkit.parse(text)
    servers = document.get(key, {})
    for name in [name for name in (*remove, *put) if name in servers]:
        del document[key][name]
    if isinstance(servers, InlineTable):
        servers.update(put)
        put = {}
    new = _with_comments_of(text, tomlkit.dumps(document))
    return f"{new.rstrip()}\n\n{tomlkit.dumps({key: put})}".lstrip("\n") if put else new


def _edited_yaml(text: str, key: str, put: Mapping[str, Entry], remove: Collection[str]) -> str:
    from ruamel.yaml import YAML

    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 1 << 20
    document = yaml.load(text) or {}
    servers = document[key] = document.get(key) or {}
    for name in remove:
        del servers[name]
    servers.update(put)
    yaml.dump(document, written := io.StringIO())
    return _with_comments_of(text, written.getvalue())


def _with_comments_of(old: str, new: str) -> str:
    """Both libraries delete with an entry the comments that follow it, which are about what comes next."""
    before, after = old.split("\n"), new.split("\n")
    lines: list[str] = []
    for change, start, end, new_start, new_end in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        if change != "equal":
            lines += (line for line in before[start:end] if line.lstrip().startswith("#") and line not in after)
        lines += after[new_start:new_end]
    return "\n".join(lines)
