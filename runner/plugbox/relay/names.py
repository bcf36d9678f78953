"""Names for servers and tools that every client and model API passes on unchanged, and keeps distinct."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from hashlib import sha256

#: Model APIs take 64 characters and some clients 63, of which they spend seven on `mcp__SERVER__TOOL`.
_BOTH = 56
_SERVER = 24
#: An editor puts `mcp__plugbox__` before the hub's `SERVER__TOOL`.
_IN_HUB = 47
_IS_SLUG = re.compile("[A-Za-z0-9]+(?:_[A-Za-z0-9]+)*").fullmatch


def server_names(names: Iterable[str], reserved: Collection[str] = (), folded: bool = False) -> dict[str, str]:
    """`folded` names have no `_`, so that one `_` can part them from a tool's."""
    joint = "" if folded else "_"
    return _distinct(
        {name: slug(name).lower().replace("_", joint) for name in names}, _SERVER, "server", joint, reserved
    )


def tool_names(server: str, names: Iterable[str], folded: bool = False) -> dict[str, str]:
    """`server` is the name that the client knows. `folded` names are lower-case, and do not repeat that name."""
    slugs = {name: slug(name) for name in names}
    if folded:
        slugs = {name: re.sub(f"^(?:{server}_)+", "", short.lower()) for name, short in slugs.items()}
    return _distinct(slugs, _BOTH - len(server), "tool", "" if folded else "_")


def hub_names(server: str, names: Iterable[str]) -> dict[str, str]:
    """Return `SERVER__NAME` for each of a server's tools or prompts. `server` is from `server_names`."""
    chosen = _distinct({name: slug(name) for name in names}, _IN_HUB - len(server), "tool", "_")
    return {name: f"{server}__{short}" for name, short in chosen.items()}


def server_spellings(server: str, others: Collection[str] = ()) -> set[str]:
    """Return each name under which a client may show a server, in a session that also has `others`."""
    shown = (server_names({server, *rest}, folded=folded)[server] for folded in (False, True) for rest in ((), others))
    return {server, re.sub(r"[^A-Za-z0-9_-]", "_", server), *shown}


def tools_spelled(spellings: set[str], server: str, names: Collection[str]) -> set[str]:
    """Return those of a server's tools that some client shows under one of these spellings."""
    plain, folded = (server_names([server], folded=it)[server] for it in (False, True))
    in_hub = {name: it.removeprefix(f"{plain}__") for name, it in hub_names(plain, names).items()}
    ways = tool_names(plain, names), tool_names(folded, names, folded=True), in_hub
    return {name for way in ways for name, shown in way.items() if shown in spellings}


def slug(name: str) -> str:
    """Return a name's ASCII letters and digits, with one `_` between their runs."""
    if _IS_SLUG(name):
        return name
    unaccented = (letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    return "_".join(re.findall("[A-Za-z0-9]+", "".join(unaccented)))


def _distinct(
    slugs: dict[str, str], limit: int, kind: str, joint: str, reserved: Collection[str] = ()
) -> dict[str, str]:
    """A slug stands if it fits, and is either the name itself or no other name's slug. Else it gets a hash."""
    uses = Counter(slugs.values())
    chosen = {
        name: short
        for name, short in slugs.items()
        if 0 < len(short) <= limit and short not in reserved and (uses[short] == 1 or short == name)
    }
    taken = set(chosen.values())
    for name in sorted(slugs.keys() - chosen.keys()):
        stem, digest = slugs[name][: limit - 7].rstrip("_") or kind, sha256(name.encode(errors="surrogatepass"))
        while (shown := f"{stem}{joint}{digest.hexdigest()[:6]}") in taken:
            digest.update(b"again")
        chosen[name] = shown
        taken.add(shown)
    return chosen
