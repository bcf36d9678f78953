"""Names for servers and tools that every client and model API passes on unchanged, and keeps distinct."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from hashlib import sha256

#: Model APIs take 64 characters and some clients 63, of which they spend seven on `mcp__SERVER__TOOL`.
_BOTH = 56
_SERVER = 24


def server_names(names: Iterable[str], reserved: Collection[str] = (), folded: bool = False) -> dict[str, str]:
    """`folded` names have no `_`, so that one `_` can part them from a tool's."""
    joint = "" if folded else "_"
    return _distinct(
        {name: _slug(name).lower().replace("_", joint) for name in names}, _SERVER, "server", joint, reserved
    )


def tool_names(server: str, names: Iterable[str], folded: bool = False) -> dict[str, str]:
    """`server` is the name that the client knows. `folded` names are lower-case, and do not repeat that name."""
    slugs = {name: _slug(name) for name in names}
    if folded:
        slugs = {name: re.sub(f"^(?:{server}_)+", "", slug.lower()) for name, slug in slugs.items()}
    return _distinct(slugs, _BOTH - len(server), "tool", "" if folded else "_")


def _slug(name: str) -> str:
    unaccented = (letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    return "_".join(re.findall("[A-Za-z0-9]+", "".join(unaccented)))


def _distinct(
    slugs: dict[str, str], limit: int, kind: str, joint: str, reserved: Collection[str] = ()
) -> dict[str, str]:
    """A slug stands if it fits, and is either the name itself or no other name's slug. Else it gets a hash."""
    uses = Counter(slugs.values())
    chosen = {
        name: slug
        for name, slug in slugs.items()
        if 0 < len(slug) <= limit and slug not in reserved and (uses[slug] == 1 or slug == name)
    }
    taken = set(chosen.values())
    for name in sorted(slugs.keys() - chosen.keys()):
        stem, digest = slugs[name][: limit - 7].rstrip("_") or kind, sha256(name.encode(errors="surrogatepass"))
        while (shown := f"{stem}{joint}{digest.hexdigest()[:6]}") in taken:
            digest.update(b"again")
        chosen[name] = shown
        taken.add(shown)
    return chosen
